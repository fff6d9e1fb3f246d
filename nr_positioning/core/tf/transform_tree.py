"""A tf buffer that needs no ROS, for both bags and live topics. Unlike tf2, it never interpolates across a gap."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.site import Frames
from nr_positioning.core.tf.feedback_detection import DERIVED_MARKER_FRAME, has_package_signature
from nr_positioning.core.tf.frame_names import is_base_frame, is_odometry_frame, strip_frame_prefix
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.core.zero_positions import compute_valid_pose_mask

_CONVENTIONAL_BASE_FRAMES = ("base", "base_link", "base_footprint", "body")  # taken as the base if tf lacks them
_MAX_MAGNITUDE = 1e9  # of a valid coordinate or velocity; the comparison also rejects NaN and infinity. Assumed.
_QUATERNION_TOLERANCE = 1e-6  # a quaternion with no larger component is unset. Assumed.
_IDENTITY_QUATERNION = (0, 0, 0, 1)
_COVARIANCE_INDICES = (0, 1, 7, 35)  # xx, xy, yy and yaw-yaw in a row-major 6×6 covariance

# The columns of a row, which TransformHistory stores for each message.
_POSITION = slice(0, 3)
_QUATERNION = slice(3, 7)  # x, y, z, w
_TRANSFORM = slice(0, 7)
_COVARIANCE = slice(7, 11)
_ROW_SIZE = 11
_TWIST_SIZE = 6
_INVALID_TRANSFORM = (np.nan,) * 7
_UNKNOWN_COVARIANCE = (np.nan,) * 4

type HistoriesByFrames = dict[tuple[str, str], TransformHistory]  # by parent frame and child frame


class Transform(NamedTuple):
    """The pose of a child frame in its parent, x_parent = R x_child + t, at one time or at several."""

    rotation: Rotation
    translation_m: FloatArray  # [3] or [stamps, 3]


class _ValidSamples(NamedTuple):
    stamp_ns: IntArray  # [poses], strictly ascending
    rows: FloatArray  # [poses, _ROW_SIZE]


@dataclass(eq=False)
class TransformHistory:
    """The poses of a child frame in its parent frame over time: one edge of tf, or the messages of a pose topic.

    Its length counts all messages. `stamp_ns`, `position_m` and `covariance_entries` cover only the valid poses,
    sorted by stamp.
    """

    parent_frame: str
    child_frame: str
    is_static: bool = False
    is_published_by_this_package: bool = False
    has_covariance: bool = False  # true for all pose messages but PoseStamped
    has_twist: bool = False  # true for Odometry messages
    are_zeros_valid: bool = False  # whether an all-zero position always counts as a pose
    # Flat arrays in order of arrival, since a bag can hold millions of messages.
    _times_ns: array[int] = field(default_factory=lambda: array("q"))  # two values per message: stamp, log time
    _rows: array[float] = field(default_factory=lambda: array("d"))
    _twists: array[float] | None = field(default_factory=lambda: array("d"))  # None once the position has changed
    _first_position_m: tuple[float, ...] | None = None
    _has_nonzero_twist: bool = False
    _cached_samples: _ValidSamples | None = None

    def add_transform(
        self, stamp_ns: int, log_ns: int, point: Any, orientation: Any, covariance_entries: Iterable[float] = ()
    ) -> bool:
        """Append the pose at `stamp_ns` that was received at `log_ns`, and return whether it is valid.

        `point` has the attributes x, y and z, and `orientation` also w. A non-zero position with a zero quaternion is
        valid, and gets the identity rotation. `covariance_entries` are xx, xy, yy and the yaw variance, if known.
        """
        position_m = (point.x, point.y, point.z)
        quaternion = (orientation.x, orientation.y, orientation.z, orientation.w)
        has_orientation = max(map(abs, quaternion)) > _QUATERNION_TOLERANCE
        is_finite = all(abs(value) < _MAX_MAGNITUDE for value in (*position_m, *quaternion))
        is_valid = is_finite and (has_orientation or any(position_m))

        self._times_ns.extend((stamp_ns, log_ns))
        if is_valid:
            self._rows.extend(position_m)
            self._rows.extend(quaternion if has_orientation else _IDENTITY_QUATERNION)
            if self._first_position_m is None:
                self._first_position_m = position_m
            elif position_m != self._first_position_m:
                self._twists = None
        else:
            self._rows.extend(_INVALID_TRANSFORM)
        self._rows.extend(tuple(covariance_entries) or _UNKNOWN_COVARIANCE)
        self._cached_samples = None
        return is_valid

    def add_pose_message(self, message: Any, log_ns: int) -> bool:
        """Append `message`, which was received at `log_ns`, and return whether its pose is valid.

        It is an Odometry, PoseStamped or PoseWithCovarianceStamped, of rclpy or of rosbags.
        """
        pose = message.pose
        covariance_entries = []
        self.has_covariance = hasattr(pose, "covariance")
        self.has_twist = hasattr(message, "twist")
        if self.has_covariance:
            covariance = pose.covariance.tolist()
            covariance_entries = [covariance[index] for index in _COVARIANCE_INDICES]
            if has_package_signature(covariance):
                self.is_published_by_this_package = True
            pose = pose.pose
        if self._twists is not None and self.has_twist:
            twist = _parse_twist(message.twist.twist)
            self._twists.extend(twist)
            if any(twist):
                self._has_nonzero_twist = True
        stamp_ns = get_header_stamp_ns(message.header)
        return self.add_transform(stamp_ns, log_ns, pose.position, pose.orientation, covariance_entries)

    def retain_latest(self, count: int) -> None:
        """Discard all but the latest `count` messages. `count` must be positive."""
        del self._times_ns[: -2 * count]
        del self._rows[: -_ROW_SIZE * count]
        if self._twists is not None:
            del self._twists[: -_TWIST_SIZE * count]
        self._cached_samples = None

    def __len__(self) -> int:
        return len(self._times_ns) // 2

    @property
    def stamp_and_log_time_ns(self) -> IntArray:
        """The stamps and the log times of all messages in order of arrival, [2, messages]."""
        return np.array(self._times_ns).reshape(-1, 2).T

    @property
    def last_interval_ns(self) -> int:
        """The last message's stamp minus that of the one before, or 0 with fewer than two messages."""
        if len(self) < 2:
            return 0
        previous_stamp_ns, _, last_stamp_ns, _ = self._times_ns[-4:]  # stamps alternate with log times
        return last_stamp_ns - previous_stamp_ns

    @property
    def latest_transform(self) -> FloatArray:
        """The last message's position and quaternion, [7]; NaN if it is invalid."""
        return np.array(self._rows[-_ROW_SIZE:][_TRANSFORM])

    @property
    def is_twist_only(self) -> bool:
        """Whether the twist has reported motion although the position has never changed."""
        return self._has_nonzero_twist and self._twists is not None

    @property
    def twists(self) -> FloatArray:
        """The linear and angular velocities, [messages, 6]. They are available only if `is_twist_only`."""
        return np.array(self._twists).reshape(-1, _TWIST_SIZE)

    @property
    def stamp_ns(self) -> IntArray:
        """The stamps of the valid poses, [poses], strictly ascending."""
        return self._get_valid_samples().stamp_ns

    @property
    def position_m(self) -> FloatArray:
        """The positions of the valid poses, [poses, 3]."""
        return self._get_valid_samples().rows[:, _POSITION]

    @property
    def covariance_entries(self) -> FloatArray:
        """The entries xx, xy, yy (m²) and the yaw variance (rad²), [poses, 4]; NaN if the messages have none."""
        return self._get_valid_samples().rows[:, _COVARIANCE]

    def interpolate_transform(self, stamp_ns: IntArray | None) -> Transform:
        """Interpolate the transform at `stamp_ns`, [stamps], which must lie within the span of the valid poses.

        The translation is interpolated linearly and the rotation by slerp. If `stamp_ns` is None or there is only
        one pose, the result is the single latest transform.
        """
        sample_ns, rows = self._get_valid_samples()
        if len(rows) == 1 or stamp_ns is None:
            return Transform(Rotation.from_quat(rows[-1, _QUATERNION]), rows[-1, _POSITION])
        # Only the poses around `stamp_ns` are converted, which keeps a single lookup in a long history quick.
        first_index, last_index = np.searchsorted(sample_ns, [stamp_ns.min(), stamp_ns.max()])
        span = slice(max(first_index - 1, 0), last_index + 2)
        sample_ns = sample_ns[span]
        rows = rows[span]
        query_s = (stamp_ns - sample_ns[0]) / 1e9
        # Slerp needs strictly ascending times, and distinct stamps can round to the same float.
        sample_s, indices = np.unique((sample_ns - sample_ns[0]) / 1e9, return_index=True)
        translation_m = np.column_stack([np.interp(query_s, sample_s, axis) for axis in rows[indices, _POSITION].T])
        rotation = Slerp(sample_s, Rotation.from_quat(rows[indices, _QUATERNION]))(query_s)
        return Transform(rotation, translation_m)

    def _get_valid_samples(self) -> _ValidSamples:
        """Return the first valid pose at each stamp or, of a static transform, only the last one received.

        All-zero positions that `compute_valid_pose_mask` rejects are omitted. The result is cached until a change.
        """
        if self._cached_samples is None:
            stamp_ns = self.stamp_and_log_time_ns[0]
            rows = np.array(self._rows).reshape(-1, _ROW_SIZE)
            indices = np.flatnonzero(np.isfinite(rows[:, 0]))
            if self.is_static:
                indices = indices[-1:]
            else:
                _, unique_indices = np.unique(stamp_ns[indices], return_index=True)
                indices = indices[unique_indices]
            if not self.are_zeros_valid:
                indices = indices[compute_valid_pose_mask(rows[indices, _POSITION])]
            self._cached_samples = _ValidSamples(stamp_ns[indices], rows[indices])
        return self._cached_samples


def get_header_stamp_ns(header: Any) -> int:
    """Return the stamp of the std_msgs `header` in nanoseconds."""
    return int(header.stamp.sec * 10**9 + header.stamp.nanosec)


def _parse_twist(twist: Any) -> list[float]:
    """Return the linear and angular velocity of the Twist message `twist`, [6], with 0 for an invalid component."""
    components = (twist.linear.x, twist.linear.y, twist.linear.z, twist.angular.x, twist.angular.y, twist.angular.z)
    return [value if abs(value) < _MAX_MAGNITUDE else 0 for value in components]


def get_or_create_history(
    histories: HistoriesByFrames, parent_frame: str, child_frame: str, is_static: bool = False
) -> TransformHistory:
    """Return the entry of `histories` for `parent_frame` and `child_frame`, adding it with `is_static` if it is new.

    Leading slashes, which ROS 1 allowed, are removed from the frame names.
    """
    key = (parent_frame.lstrip("/"), child_frame.lstrip("/"))
    if key not in histories:
        histories[key] = TransformHistory(*key, is_static)
    return histories[key]


def add_tf_message(histories: HistoriesByFrames, message: Any, log_ns: int, is_static: bool) -> list[TransformHistory]:
    """Add the TFMessage `message`, received at `log_ns`, to `histories`, and return those that it extended.

    `is_static` tells whether the message is from tf_static.
    """
    extended_histories = []
    for edge in message.transforms:
        history = get_or_create_history(histories, edge.header.frame_id, edge.child_frame_id, is_static)
        stamp_ns = get_header_stamp_ns(edge.header)
        history.add_transform(stamp_ns, log_ns, edge.transform.translation, edge.transform.rotation)
        extended_histories.append(history)
    return extended_histories


class ChainStep(NamedTuple):
    """One edge of a TransformChain."""

    history: TransformHistory
    is_inverted: bool  # whether the edge is traversed from its child to its parent


@dataclass(frozen=True)
class TransformChain:
    """A path through the tf tree, whose product is the pose of its last frame in `parent_frame`."""

    parent_frame: str
    steps: tuple[ChainStep, ...] = ()

    @classmethod
    def find_between(cls, histories: Iterable[TransformHistory], parent: str, child: str) -> Self | None:
        """Return the path through `histories` from the frame `parent` to the frame `child`, or None.

        It leads up to their common ancestor and then down. If a frame has several parents, only those that connect
        `parent` and `child` count, and of those the edge that covers the longest time, whatever its rate.
        """
        valid_edges = [history for history in histories if len(history.stamp_ns)]
        edges_by_child: dict[str, list[TransformHistory]] = {}
        for edge in sorted(valid_edges, key=lambda edge: int(edge.stamp_ns[0] - edge.stamp_ns[-1])):
            edges_by_child.setdefault(edge.child_frame, []).append(edge)
        known_frames = {*edges_by_child, *(edge.parent_frame for edge in valid_edges)}
        start_frame = _resolve_frame_prefix(parent, known_frames)
        paths_from_parent = _find_paths_to_ancestors(edges_by_child, start_frame)
        paths_from_child = _find_paths_to_ancestors(edges_by_child, _resolve_frame_prefix(child, known_frames))
        for ancestor, child_edges in paths_from_child.items():
            if ancestor in paths_from_parent:
                steps = [ChainStep(edge, is_inverted=True) for edge in paths_from_parent[ancestor]]
                steps += [ChainStep(edge, is_inverted=False) for edge in reversed(child_edges)]
                return cls(start_frame, tuple(steps))
        return None

    @classmethod
    def from_history(cls, history: TransformHistory) -> Self:
        """Return the chain that consists of `history` alone."""
        return cls(history.parent_frame, (ChainStep(history, is_inverted=False),))

    def __add__(self, continuation: TransformChain) -> TransformChain:
        """Return this chain followed by `continuation`, which must start at this chain's last frame."""
        return TransformChain(self.parent_frame, self.steps + continuation.steps)

    @property
    def dynamic_histories(self) -> list[TransformHistory]:
        """The edges that are not static."""
        return [step.history for step in self.steps if not step.history.is_static]

    def get_time_span(self) -> tuple[float, float]:
        """Return the first and the last stamp in ns that all dynamic edges cover; infinite if there are none."""
        stamps_ns = [history.stamp_ns for history in self.dynamic_histories]
        start_ns = max((int(stamp_ns[0]) for stamp_ns in stamps_ns if len(stamp_ns)), default=-np.inf)
        end_ns = min((int(stamp_ns[-1]) if len(stamp_ns) else -np.inf for stamp_ns in stamps_ns), default=np.inf)
        return start_ns, end_ns

    def depends_on_fixes(self, histories: Iterable[TransformHistory]) -> bool:
        """Return whether a marker frame in `histories` shows that this package's EKF or tracker publishes an edge."""
        marked_frames = {history.parent_frame for history in histories if history.child_frame == DERIVED_MARKER_FRAME}
        return any(history.child_frame in marked_frames for history in self.dynamic_histories)

    def is_odometry_only(self, frames: Frames) -> bool:
        """Return whether the parent of every dynamic edge is an odometry frame according to `frames`."""
        return all(is_odometry_frame(history.parent_frame, frames) for history in self.dynamic_histories)

    def interpolate_transform(self, stamp_ns: IntArray | None = None) -> Transform:
        """Return the product of the edges at `stamp_ns`, [stamps], or of their latest transforms if it is None."""
        rotation = Rotation.identity()
        translation_m = np.zeros(3)
        for history, is_inverted in self.steps:
            step_rotation, step_translation_m = history.interpolate_transform(stamp_ns)
            if is_inverted:
                step_rotation = step_rotation.inv()
                step_translation_m = -step_rotation.apply(step_translation_m)
            translation_m = translation_m + rotation.apply(step_translation_m)
            rotation = rotation * step_rotation
        return Transform(rotation, translation_m)

    def compute_trajectory(self, after_ns: float = -np.inf) -> Trajectory:
        """Return the planar poses after `after_ns`, at the stamps of the dynamic edge with the most messages.

        Stamps outside the span of any dynamic edge, or inside one of its gaps, are omitted.
        """
        stamp_ns = max(self.dynamic_histories, key=len).stamp_ns
        stamp_ns = stamp_ns[stamp_ns > after_ns]
        for history in self.dynamic_histories:
            # Trajectory implements the gap rule. Only the NaN pattern is used, so z can stand in for the yaw.
            interpolated = Trajectory(history.stamp_ns, history.position_m).interpolate_pose(stamp_ns)
            stamp_ns = stamp_ns[np.isfinite(interpolated[:, 0])]
        if not len(stamp_ns):
            return Trajectory(stamp_ns, np.empty((0, 3)), self.parent_frame)
        rotation, translation_m = self.interpolate_transform(stamp_ns)
        return project_to_planar_trajectory(stamp_ns, rotation, translation_m, self.parent_frame)


def _resolve_frame_prefix(frame: str, known_frames: Collection[str]) -> str:
    """Return `frame`, or if it is not in `known_frames`, its only prefixed form there, such as robot1/base_link."""
    prefixed_frames = [name for name in known_frames if name.endswith(f"/{frame}")]
    return prefixed_frames[0] if frame not in known_frames and len(prefixed_frames) == 1 else frame


def _find_paths_to_ancestors(
    edges_by_child: Mapping[str, list[TransformHistory]], frame: str
) -> dict[str, list[TransformHistory]]:
    """Return the edges from `frame` up to itself and to each ancestor, depth first in the order of `edges_by_child`."""
    paths: dict[str, list[TransformHistory]] = {}
    stack: list[tuple[str, list[TransformHistory]]] = [(frame, [])]
    while stack:
        ancestor, path = stack.pop()
        if ancestor not in paths:
            paths[ancestor] = path
            stack += [(edge.parent_frame, [*path, edge]) for edge in reversed(edges_by_child.get(ancestor, []))]
    return paths


def project_to_planar_trajectory(
    stamp_ns: IntArray, rotation: Rotation, position_m: FloatArray, frame: str
) -> Trajectory:
    """Project the poses `rotation` and `position_m` at `stamp_ns` onto the x-y plane of `frame`.

    There is either one pose, or one for each stamp. The yaw is the unwrapped azimuth of the body's x axis. The
    result also has z and the up vector, for the plausibility checks of Trajectory.
    """
    position_m = np.broadcast_to(position_m, (len(stamp_ns), 3))
    x_axis = np.broadcast_to(rotation.apply([1, 0, 0]), position_m.shape)
    yaw_rad = np.unwrap(np.arctan2(x_axis[:, 1], x_axis[:, 0]))
    up_vector = np.broadcast_to(rotation.apply([0, 0, 1], inverse=True), position_m.shape)
    return Trajectory(stamp_ns, np.column_stack([position_m[:, :2], yaw_rad]), frame, position_m[:, 2], up_vector)


def find_chain_to_base(
    pose_history: TransformHistory, tf_histories: Collection[TransformHistory], frames: Frames, topic: str
) -> TransformChain:
    """Return the chain in `tf_histories` from the child frame of `pose_history` to the base in `frames`.

    Only transforms on the robot are used: a path through the map or an odometry frame would substitute tf's estimate
    of the robot's pose for that of the topic. The chain is empty if the child frame is the base, or has no path to it
    but is one of `_CONVENTIONAL_BASE_FRAMES`. For any other frame without a path, raise a `Refusal` that names `topic`.
    """
    sensor_frame = pose_history.child_frame
    if is_base_frame(sensor_frame, frames):
        return TransformChain(sensor_frame)

    world_frames = {strip_frame_prefix(pose_history.parent_frame), strip_frame_prefix(frames.map)}
    onboard_edges = [
        edge
        for edge in tf_histories
        if strip_frame_prefix(edge.parent_frame) not in world_frames
        and not is_odometry_frame(edge.parent_frame, frames)
    ]
    onboard_frames = {frame for edge in onboard_edges for frame in (edge.parent_frame, edge.child_frame)}
    base_name = strip_frame_prefix(frames.base)
    for base_frame in sorted(frame for frame in onboard_frames if strip_frame_prefix(frame) == base_name):
        if chain := TransformChain.find_between(onboard_edges, sensor_frame, base_frame):
            return chain

    if strip_frame_prefix(sensor_frame) in _CONVENTIONAL_BASE_FRAMES:
        return TransformChain(sensor_frame)
    raise ConfigurationError(
        f"the child_frame_id of {topic} is {sensor_frame!r}, and no transform joins that frame to {frames.base!r}: "
        f"publish and record one on /tf_static or, if it is the robot's base, set frames.base: {sensor_frame} in the "
        "site file"
    )
