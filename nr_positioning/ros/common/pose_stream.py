"""Conversion of a live pose topic to planar poses of the robot's base, by the rules that apply to a bag."""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from nr_positioning.core import clock_validation
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import Refusal
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.se2 import compose_poses, invert_pose
from nr_positioning.core.site import Site
from nr_positioning.core.tf.frame_names import is_odometry_frame
from nr_positioning.core.tf.transform_tree import (
    TransformChain,
    TransformHistory,
    find_chain_to_base,
    project_to_planar_trajectory,
)
from nr_positioning.core.tf.twist_integration import integrate_twists
from nr_positioning.core.trajectory import MAX_POSE_GAP_S, NOT_Z_UP_MESSAGE, Trajectory
from nr_positioning.core.zero_positions import ORIGIN_TOLERANCE_M, ZeroPositionFilter
from nr_positioning.evaluation.kinematic_validation import DECIMATION_PERIOD_NS
from nr_positioning.evaluation.pose_validation import diagnose_pose_error
from nr_positioning.evaluation.trajectory_comparison import ReportedTrajectory
from nr_positioning.ros.common.conversions import get_stamp_ns, parse_planar_pose
from nr_positioning.ros.common.interleaving_monitor import InterleavingMonitor
from nr_positioning.ros.common.tf_listener import TfListener

MESSAGE_HISTORY_LENGTH = 32  # Messages whose stamps are validated. Assumed.
POSE_HISTORY_LENGTH = 300  # Decimated poses whose motion is validated. Assumed.
TF_LOOKUP_PERIOD_S = 1.0  # Between two searches in tf for the transforms of the topic's frames. Assumed.
ORIGIN_TOLERANCE_RAD = 0.15  # A smaller yaw counts as no rotation. Assumed.


class _PoseSample(NamedTuple):
    stamp_ns: int
    pose: FloatArray  # [3] x, y, yaw
    height_m: float


def diagnose_pose_stream(reported: ReportedTrajectory, histories: list[TransformHistory]) -> str:
    """Return why the `reported` trajectory cannot be right, or "" if no error is detectable without fixes.

    `histories` are the transforms from which it was computed. Their stamps are compared with their arrival times.
    """
    for history in histories:
        stamps_ns, arrival_times_ns = history.stamp_and_log_time_ns
        arrival_span_ns = float(np.ptp(arrival_times_ns))
        if stamp_error := clock_validation.diagnose_stamps(stamps_ns, arrival_span_ns):
            return f"the stamps of {reported.name} {stamp_error}"
    if not reported.trajectory.is_z_up:
        return f"{reported.name} {NOT_Z_UP_MESSAGE}"
    # Without fixes only the kinematic checks apply, so the mounting is a placeholder.
    return str(diagnose_pose_error([], Mounting(0), reported) or "")


class BasePoseStream:
    """Converts the messages of the pose topic `topic` to poses of the robot's base.

    A message gives the pose of its child frame in its parent frame. With transforms from `tf_listener`,

        base_in_output = parent_in_output · child_in_parent · base_in_child.

    A reference is output in the map if static transforms lead there. With `is_odometry`, only the increments
    between output poses are meaningful, and odometry that has a twist but a constant position is integrated.
    """

    def __init__(self, topic: str, site: Site, tf_listener: TfListener, is_odometry: bool) -> None:
        self.history = TransformHistory("", "")  # the latest messages
        self.topic = topic
        self._site = site
        self._tf_listener = tf_listener
        self._is_odometry = is_odometry

        self._output_to_parent = TransformChain("")
        self._child_to_base = TransformChain("")
        self._lookup_error = ""
        self._last_lookup_s = -math.inf

        self._output_pose: FloatArray | None = None  # the last result of `process_message`
        self._reported_pose: FloatArray | None = None  # the last base pose from a message's pose field
        self._twist_offset: FloatArray = np.zeros(3)  # keeps the output continuous when twist integration ends
        self._has_left_origin = False  # stays set when twist integration restarts after a gap
        self._zero_position_filter = ZeroPositionFilter(is_odometry)
        self._recent_samples: deque[_PoseSample] = deque(maxlen=POSE_HISTORY_LENGTH)
        self._interleaving_monitor = InterleavingMonitor(topic)

    @property
    def frame(self) -> str:
        """The frame of the poses that `process_message` returns."""
        return self._output_to_parent.parent_frame

    @property
    def base_frame(self) -> str:
        """The name that the robot gives its base, which may differ from `frames.base`, such as by a prefix."""
        if not self._child_to_base.steps:
            return self.history.child_frame or self._site.frames.base
        last_edge, is_inverted = self._child_to_base.steps[-1]
        return last_edge.parent_frame if is_inverted else last_edge.child_frame

    @property
    def has_two_sources(self) -> bool:
        """Whether the poses alternate between two publishers. `process_message` then returns none."""
        return bool(self._interleaving_monitor.error_message)

    def get_reported_pose(self, frame: str) -> FloatArray | None:
        """Return the last base pose ([3]) that the messages' pose field gave in `frame`.

        Return None if the messages are in another frame, or if only their twist shows that the robot has moved.
        """
        if self.history.parent_frame != frame.lstrip("/"):
            return None
        if self.history.is_twist_only and (self._output_pose is None or self._has_left_origin):
            return None
        return self._reported_pose

    def process_message(self, message: Any) -> FloatArray | None:
        """Return the base pose ([3] x, y, yaw) for `message`, or None if it has no usable pose or tf is missing.

        The result is also None while `has_two_sources`.

        For odometry that has only twists, the pose is their integral. If poses then begin, they are offset so that the
        result stays continuous. The result is also stored for the checks of `get_error_message`.
        """
        self._reset_history_if_frames_changed(message)
        history = self.history
        stamp_ns = get_stamp_ns(message)
        was_twist_only = history.is_twist_only
        has_pose = history.add_pose_message(message, time.monotonic_ns())
        history.retain_latest(MESSAGE_HISTORY_LENGTH)

        if self._lookup_error or time.monotonic() - self._last_lookup_s > TF_LOOKUP_PERIOD_S:
            self._update_transform_chains()
        if self._lookup_error:
            return None

        has_twist_integration_ended = was_twist_only and not history.is_twist_only
        if has_twist_integration_ended and self._output_pose is not None and self._reported_pose is not None:
            self._twist_offset = compose_poses(self._output_pose, invert_pose(self._reported_pose))

        reported_pose = None
        height_m = 0.0
        if has_pose and self._zero_position_filter.accept_position(stamp_ns, history.latest_transform[:3]):
            reported_pose, height_m = self._compute_base_pose(message)
        if reported_pose is not None:
            self._reported_pose = reported_pose
            self._interleaving_monitor.add_pose(stamp_ns, reported_pose)
        if self.has_two_sources:
            self._recent_samples.clear()
            return None

        if history.is_twist_only and self._is_odometry:
            self._output_pose = self._integrate_latest_twist()
        elif reported_pose is not None:
            self._output_pose = compose_poses(self._twist_offset, reported_pose)
        else:
            return None
        x_m, y_m, yaw_rad = self._output_pose
        if max(abs(x_m), abs(y_m)) > ORIGIN_TOLERANCE_M or abs(yaw_rad) > ORIGIN_TOLERANCE_RAD:
            self._has_left_origin = True
        self._store_sample(_PoseSample(stamp_ns, self._output_pose, height_m))
        return self._output_pose

    def get_error_message(self) -> str:
        """Return why the topic's poses are unusable (missing tf, two sources, bad stamps or motion), or ""."""
        if self._lookup_error or not self._recent_samples:
            return self._lookup_error or self._interleaving_monitor.error_message
        stamps_ns, poses, heights_m = map(np.array, zip(*self._recent_samples, strict=True))
        trajectory = Trajectory(stamps_ns, poses, self.frame, heights_m)
        antenna_in_base = np.array(self._site.robot.antenna_in_base)
        reported = ReportedTrajectory(self.topic, trajectory, antenna_in_base, has_drift=self._is_odometry)
        return diagnose_pose_stream(reported, [self.history])

    def _reset_history_if_frames_changed(self, message: Any) -> None:
        """Start a new history and force a tf lookup if `message` has other frames than its predecessor."""
        parent_frame = message.header.frame_id.lstrip("/")
        child_frame = getattr(message, "child_frame_id", "").lstrip("/")
        if (parent_frame, child_frame) != (self.history.parent_frame, self.history.child_frame):
            self.history = TransformHistory(parent_frame, child_frame)
            self._last_lookup_s = -math.inf

    def _update_transform_chains(self) -> None:
        """Look up the transforms on both sides of the messages. If the base is unreachable, listen to /tf too."""
        self._last_lookup_s = time.monotonic()
        self._lookup_error = ""
        frames = self._site.frames
        parent_frame = self.history.parent_frame
        tf_histories = self._tf_listener.histories

        map_to_parent = None
        if not (self._is_odometry or parent_frame in self._site.gnbs or is_odometry_frame(parent_frame, frames)):
            static_histories = [history for history in tf_histories if history.is_static]
            map_to_parent = TransformChain.find_between(static_histories, frames.map, parent_frame or frames.map)
        self._output_to_parent = map_to_parent or TransformChain(parent_frame)

        try:
            self._child_to_base = find_chain_to_base(self.history, tf_histories, frames, self.topic)
        except Refusal as error:
            self._lookup_error = str(error)
            self._tf_listener.subscribe_to_dynamic_tf()

    def _compute_base_pose(self, message: Any) -> tuple[FloatArray | None, float]:
        """Return the base's planar pose ([3]) and its height in m in the output frame, for the latest `message`."""
        transform = self.history.latest_transform  # [7] the position, then the quaternion
        child_position_m = transform[:3]
        if not self._output_to_parent.steps and not self._child_to_base.steps:
            return parse_planar_pose(message), child_position_m[2]

        parent_rotation, parent_position_m = self._output_to_parent.interpolate_transform()
        base_rotation_in_child, lever_arm_m = self._child_to_base.interpolate_transform()
        child_rotation = parent_rotation * Rotation.from_quat(transform[3:])
        position_m = parent_position_m + parent_rotation.apply(child_position_m) + child_rotation.apply(lever_arm_m)
        rotation = child_rotation * base_rotation_in_child
        unused_stamps_ns = np.zeros(1, np.int64)
        trajectory = project_to_planar_trajectory(unused_stamps_ns, rotation, position_m, "")
        return trajectory.pose[0], position_m[2]

    def _integrate_latest_twist(self) -> FloatArray:
        """Return the output pose ([3]) advanced by the last two twists.

        After a gap it restarts at the origin, for the reason that `integrate_twists` gives.
        """
        stamps_ns, _ = self.history.stamp_and_log_time_ns
        step: FloatArray = integrate_twists(stamps_ns[-2:], self.history.twists[-2:], self._child_to_base)[-1]
        has_gap = abs(self.history.last_interval_ns) > MAX_POSE_GAP_S * 1e9
        if self._output_pose is None or has_gap:
            return step
        return compose_poses(self._output_pose, step)

    def _store_sample(self, sample: _PoseSample) -> None:
        """Add `sample` to the decimated history, which is cleared when the stamps jump backwards."""
        samples = self._recent_samples
        if samples and sample.stamp_ns < samples[-1].stamp_ns - MAX_POSE_GAP_S * 1e9:
            samples.clear()
        if not samples or sample.stamp_ns - samples[-1].stamp_ns >= DECIMATION_PERIOD_NS:
            samples.append(sample)
