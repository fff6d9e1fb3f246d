"""The tracker node, which estimates the pose of the robot's base from fixes and odometry."""

import math
from dataclasses import replace
from typing import Any, override

from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from std_msgs.msg import UInt8

from nr_positioning.core.errors import ConfigurationError, Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.pose_buffer import POSE_BUFFER_DURATION_NS
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.localization.ekf_adapter.ekf_state import MAHALANOBIS_GATE
from nr_positioning.localization.filter.gaussian_mixture import CLOCK_SOURCE_NAME
from nr_positioning.localization.filter.map_staleness import describe_stale_areas
from nr_positioning.localization.filter.parameters import LOCALIZATION_PARAMETERS
from nr_positioning.localization.filter.protection_level import compute_protection_level
from nr_positioning.localization.filter.state_machine import State, select_reported_state
from nr_positioning.localization.filter.tracker import Tracker, TrackerStatus
from nr_positioning.localization.filter.warm_up import warm_up_filter
from nr_positioning.ros.common.conversions import create_pose_message, get_stamp_ns, parse_initial_pose
from nr_positioning.ros.common.fix_subscription import FixSubscription
from nr_positioning.ros.common.input_timeout import INPUT_TIMEOUT_S, InputTimeout
from nr_positioning.ros.common.map_transform import MapTransformPublisher, declare_tolerance_parameter
from nr_positioning.ros.common.nav2_interface import Nav2Interface
from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode, DiagnosticLevel, NodeStatus, run_node
from nr_positioning.ros.common.pose_store import PoseStore, create_restored_pose
from nr_positioning.ros.common.pose_stream import BasePoseStream
from nr_positioning.ros.common.status_publisher import HEARTBEAT_PERIOD_S, StatusPublisher
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage
from nr_positioning.ros.common.tf_listener import TfListener
from nr_positioning.ros.common.tracker_model import TrackerModel
from nr_positioning.ros.common.ue_selection import UeSelector, declare_ue_parameter

POSE_SAVE_PERIOD_S = 1.0  # Between two updates of the pose file. Assumed.
MIRROR_WARNING_PROBABILITY = 0.99  # Assumed: warn only when a mirrored array is nearly certain
STATES_WITH_POSE = (State.LOCALIZED, State.DEGRADED)


class TrackerNode(BaseNode):
    """Runs a `Tracker`, and publishes its pose, its state and optionally the map to odom transform."""

    def __init__(self, **options: Any) -> None:
        super().__init__("tracker", **options)
        self._site = self.load_site()
        self._site_model = TrackerModel(self, self._site, lambda model: self._tracker.replace_model(model))
        ue_ids = declare_ue_parameter(self, self._site)
        should_publish_transform = self.declare_and_get_parameter(
            "map_to_odom", False, "Publish the map to odom transform, and save the pose for the next start."
        )
        should_remember_pose = self.declare_and_get_parameter(
            "remember_pose", False, "Save the pose for the next start, even without map_to_odom."
        )
        transform_tolerance_s = declare_tolerance_parameter(self)
        pose_path = self.declare_and_get_parameter(
            "pose_file", "", "Path of the file in which to save the pose. If empty, it is under ROS_HOME."
        )

        warm_up_filter()
        self._ue_selector = UeSelector(ue_ids)
        self._ue_id = ue_ids[0] if ue_ids else ""
        self._tracker = Tracker(self._site, self._ue_id, self._site_model.model)
        gnb_poses = self._tracker.get_status().gnb_poses
        if should_publish_transform and not gnb_poses:
            raise ConfigurationError("map_to_odom needs the gNB's pose_in_map in the site file")

        self._fix_error = ""  # why the tracker rejected the last fix with a Refusal
        self._storage_error = ""
        self._initial_pose_error = ""  # why the last initial pose was not used; cleared once there is a pose
        self._odometry_stamp_ns: int | None = None  # of the last accepted message
        self._odometry_timeout = InputTimeout(INPUT_TIMEOUT_S)
        self._fix_timeout = InputTimeout(INPUT_TIMEOUT_S)
        self._synchronized_fix_timeout = InputTimeout(INPUT_TIMEOUT_S)  # of fixes stamped close to the odometry
        self._published_noise_level: int | None = None

        self._pose_publisher = self.create_reliable_publisher(PoseWithCovarianceStamped, "nr_tracked_pose")
        self._status_publisher = StatusPublisher(self)
        self._nav2_interface = Nav2Interface(self, self._restart_search)
        self._noise_level_publisher = self.create_publisher(UInt8, "nr_wheel_noise", LATCHED_QOS)
        self._fix_subscription = FixSubscription(self, self._process_fix, INPUT_TIMEOUT_S)
        self._odometry_subscription = AdaptiveQosSubscription(self, Odometry, "odom", self._handle_odometry)
        self._initial_pose_subscription = AdaptiveQosSubscription(
            self, PoseWithCovarianceStamped, "initialpose", self._handle_initial_pose
        )
        tf_listener = TfListener(self)
        self._odometry_stream = BasePoseStream(
            self._odometry_subscription.topic, self._site, tf_listener, is_odometry=True
        )
        self._transform_publisher: MapTransformPublisher | None = None
        if should_publish_transform:
            self._transform_publisher = MapTransformPublisher(
                self, self._site.frames, tf_listener, self._odometry_stream, transform_tolerance_s
            )

        self._pose_store: PoseStore | None = None
        if should_publish_transform or should_remember_pose or pose_path:
            self._pose_store = PoseStore(self.resolve_state_path(pose_path, "pose.json"), dict(gnb_poses))
            if stored_pose := self._pose_store.load_pose():
                self._tracker.set_initial_pose(stored_pose)

        self.create_steady_timer(POSE_SAVE_PERIOD_S, self._update_pose_file)
        self.create_steady_timer(HEARTBEAT_PERIOD_S, self._publish_status)
        self._publish_status()

    @override
    def close(self) -> None:
        """Update the pose file before the node exits."""
        self._update_pose_file()

    @override
    def status(self) -> NodeStatus:
        """Return the tracker's state and counters, with the most important error or warning."""
        status = self._tracker.get_status()
        state = self._get_reported_state(status)
        values = {
            "state": State.LOCALIZED if state is State.DEGRADED else state,  # this key keeps its three released values
            "degraded": state is State.DEGRADED,
            "protection level": f"{status.protection_level_m:.2f}",
            "last fix age": f"{self._get_last_fix_age_s(status):.1f}",
            "excluded sources": ", ".join(status.excluded_sources),
            "frame": status.frame,
            "model": self._site_model.model.id if self._site_model.model else "",
            "found": status.localization_count,
            "fixes used": status.used_fix_count,
            "fixes rejected": status.rejected_fix_count,
            "fixes without odometry": status.out_of_window_count,
            "odometry resets": status.odometry_reset_count,
        }
        if error_message := self._get_error_message():
            return NodeStatus(DiagnosticLevel.ERROR, error_message, values)
        warnings = [
            self._get_warning_message(status, state),
            *(
                describe_stale_areas(gnb, centres_m, self._site.get_gnb(gnb).pose_in_map)
                for gnb, centres_m in status.stale_areas_m.items()
            ),
        ]
        if warning_message := "; ".join(filter(None, warnings)):
            return NodeStatus(DiagnosticLevel.WARN, warning_message, values)
        return NodeStatus(DiagnosticLevel.OK, "tracking", values)

    def _get_reported_state(self, status: TrackerStatus) -> State:
        """Return the state to report for the tracker's `status`, given the condition of this node's inputs."""
        has_output_stopped = self._odometry_timeout.has_expired() or bool(self._get_transform_error())
        has_integrity_alert = self._status_publisher.has_integrity_alert(status) or self._site_model.has_gnb_mismatch
        return select_reported_state(
            status.state, self._ue_selector.is_ambiguous, has_output_stopped, has_integrity_alert
        )

    def _get_last_fix_age_s(self, status: TrackerStatus) -> float:
        """Return the present age of the last accepted fix. That in `status` stops growing when the odometry stops."""
        return status.last_fix_age_s + self._odometry_timeout.get_age_s()

    def _get_error_message(self) -> str:
        """Return the most important error of the configuration or the inputs, or ""."""
        return (
            self._ue_selector.ambiguity_message
            or self._fix_error
            or self._odometry_stream.get_error_message()
            or self._get_transform_error()
        )

    def _get_transform_error(self) -> str:
        """Return why the requested map to odom transform is not published, or ""."""
        return self._transform_publisher.get_error_message() if self._transform_publisher else ""

    def _get_warning_message(self, status: TrackerStatus, state: State) -> str:
        """Return the warnings for the tracker's `status` and the reported `state`, or ""."""
        if self._odometry_timeout.has_expired():
            topic = self._odometry_subscription.topic
            warnings = [f"no odometry is arriving on {topic}, or its stamps do not advance at 1 Hz or more"]
        else:
            transform_warning = self._transform_publisher.get_warning_message() if self._transform_publisher else ""
            warnings = [self._get_fix_warning(status) or self._get_pose_warning(status, state), transform_warning]
        # The model and the storage are reported with any state, since each has its own remedy.
        warnings += [self._site_model.get_warning_message(self._ue_id), self._storage_error]
        return "; ".join(filter(None, warnings))

    def _get_fix_warning(self, status: TrackerStatus) -> str:
        """Return the most important warning about the fixes for the tracker's `status`, or ""."""
        if self._fix_timeout.has_expired():
            causes = "".join(f"; {gnb}: {reason.explanation}" for gnb, reason in status.excluded_gnbs.items())
            return f"no valid fix of this robot is arriving on {self._fix_subscription.fix_topic}{causes}"
        if self._synchronized_fix_timeout.has_expired():
            return "the stamps of fixes and odometry differ by seconds: check the gNB's clock and clock_offset_s"
        if CLOCK_SOURCE_NAME in status.excluded_sources:
            return (
                f"the fixes are stamped {status.clock_offset_s:+.1f} s from the odometry of the same instant: "
                "synchronize the clocks of the gNB and the robot, or correct clock_offset_s"
            )
        if status.mirror_probability > MIRROR_WARNING_PROBABILITY:
            return "the fixes are the mirror image of the trajectory: check the antenna order and the gNB's orientation"
        return ""

    def _get_pose_warning(self, status: TrackerStatus, state: State) -> str:
        """Return why the tracker's `status` gives the reported `state`, or "" if that is LOCALIZED."""
        limits = self._status_publisher
        if status.has_unverified_initial_pose and status.state is State.LOCALIZED:
            return f"{state}: the fixes have not verified the initial pose yet: drive a few metres"
        if status.state is not State.LOCALIZED:
            topic = self._initial_pose_subscription.topic
            remedy = f"drive a few metres, with a turn, or publish {topic}"
            return f"{status.state}: {self._initial_pose_error or remedy}"
        if state is not State.DEGRADED or status.odometry_stamp_ns is None:
            return ""
        if status.last_fix_age_s > limits.max_fix_age_s:
            return (
                f"degraded: the tracker has accepted no fix within max_fix_age_s, {limits.max_fix_age_s:g} s. The "
                "fixes contradict the pose, or their gNB's calibration is suspect: see its diagnostics"
            )
        if self._site_model.has_gnb_mismatch:
            return "degraded: a gNB's mounting is in doubt"  # the model's warning has the details
        message = f"degraded: the protection level is not under alert_limit_m, {limits.alert_limit_m:g} m"
        if status.excluded_sources:
            return f"{message}, because the other sources contradict {' and '.join(status.excluded_sources)}"
        if (
            compute_protection_level(self._tracker.estimate_relative_pose(status.odometry_stamp_ns))
            < limits.alert_limit_m
        ):
            return f"{message}, because pose_in_map is uncertain: fit or measure it better, and state its accuracy"
        return f"{message}: drive across the gNB's bearing, in its line of sight"

    def _update_pose_file(self) -> None:
        """Save the pose while it is published, and delete it once the tracker has lost or discarded it."""
        if self._pose_store is None:
            return
        status = self._tracker.get_status()
        has_pose = self._get_reported_state(status) in STATES_WITH_POSE
        latest_pose = self._tracker.estimate_latest_pose() if has_pose else None
        was_pose_discarded = status.state is not State.LOCALIZED and status.localization_count > 0
        try:
            if status.state is State.LOST or was_pose_discarded:
                self._pose_store.delete_pose()
            elif latest_pose:
                self._pose_store.save_pose(latest_pose)
            self._storage_error = ""
        except OSError as error:
            self._storage_error = f"the pose cannot be saved ({error}): set pose_file to a writable path"

    def _process_fix(self, fix: Fix) -> bool:
        """Pass `fix` to the tracker if it is from this robot's UE. Return whether that happened without an error.

        If the tracker was created for another UE id, it is first replaced by one that starts from its latest pose.
        """
        is_accepted = self._ue_selector.accept_ue(fix.ue_id, fix.valid)
        if not is_accepted or not self._ue_selector.ue_ids:
            return False
        if fix.ue_id != self._ue_id:  # the tracker needs this UE's antenna mounting
            latest_pose = self._tracker.estimate_latest_pose()
            self._ue_id = fix.ue_id
            self._tracker = Tracker(self._site, fix.ue_id, self._site_model.model)
            if latest_pose:
                self._tracker.set_initial_pose(create_restored_pose(latest_pose.pose))

        self._site_model.record_fix(fix)
        if fix.valid:
            self._fix_timeout.record_input()
            odometry_stamp_ns = self._odometry_stamp_ns
            if odometry_stamp_ns is not None and abs(fix.stamp_ns - odometry_stamp_ns) < POSE_BUFFER_DURATION_NS:
                self._synchronized_fix_timeout.record_input()
        try:
            self._tracker.add_fix(fix)
        except Refusal as error:
            self._fix_error = str(error)
            return False
        self._fix_error = ""
        return True

    def _restart_search(self) -> None:
        """Discard the pose, and publish that it is unknown."""
        self._tracker.restart_search()
        self._publish_status()

    def _handle_initial_pose(self, received: ReceivedMessage) -> None:
        """Restart the tracker at the `received` pose, or report why that pose is rejected.

        A pose that is too uncertain to track from discards the current one only if it contradicts it.
        """
        topic = self._initial_pose_subscription.topic
        try:
            initial = PoseWithCovariance2D(*parse_initial_pose(received.message, topic, self._tracker.frame))
        except Refusal as error:
            self._reject_initial_pose(str(error))
            return
        if initial.normalized_std < LOCALIZATION_PARAMETERS.diverged_normalized_std:
            self._initial_pose_error = ""
            self._tracker.set_initial_pose(initial)
            return

        self._reject_initial_pose(
            f"the pose on {topic} is too uncertain to track from: "
            "give it a smaller covariance, such as RViz's 0.5 m and 15°, or drive a few metres, with a turn"
        )
        current = self._tracker.estimate_latest_pose()
        if current and current.compute_mahalanobis_distance(initial) > MAHALANOBIS_GATE:
            self._restart_search()

    def _reject_initial_pose(self, message: str) -> None:
        """Log `message`, and show it in the diagnostics while the tracker has no pose."""
        self._initial_pose_error = message
        self.get_logger().warning(message)

    def _handle_odometry(self, received: ReceivedMessage) -> None:
        """Pass the `received` odometry to the tracker, and publish the estimate at its stamp if there is one."""
        odometry_pose = self._odometry_stream.process_message(received.message)
        if self._odometry_stream.has_two_sources:  # the filter has integrated their jumps
            self._tracker.restart_search()
        if odometry_pose is None:
            return
        stamp_ns = get_stamp_ns(received.message)
        was_accepted = self._tracker.add_odometry(stamp_ns, odometry_pose)
        if not was_accepted:
            return

        self._odometry_stamp_ns = stamp_ns
        self._odometry_timeout.record_input()
        if self._transform_publisher:
            self._transform_publisher.add_odometry(stamp_ns)
        status = self._tracker.get_status()
        state = self._get_reported_state(status)
        if state is not self._status_publisher.published_state:
            self._publish_status()
        estimate = self._tracker.estimate_pose(stamp_ns) if state in STATES_WITH_POSE else None
        if estimate:
            self._initial_pose_error = ""
            self._publish_pose(stamp_ns, status.frame, estimate)
            self._publish_noise_level(status.odometry_noise_level)

    def _publish_pose(self, stamp_ns: int, map_frame: str, estimate: PoseWithCovariance2D) -> None:
        """Publish the base's `estimate` in `map_frame` at `stamp_ns`, and if requested the map to odom transform."""
        message = create_pose_message(stamp_ns, map_frame, estimate.pose[:2], estimate.covariance, estimate.pose[2])
        self._pose_publisher.publish(message)
        self._nav2_interface.publish_pose(message)
        if self._transform_publisher:
            self._transform_publisher.publish_transform(stamp_ns, estimate.pose)

    def _publish_noise_level(self, noise_level: int | None) -> None:
        """Publish the odometry's `noise_level` if it is known and has changed."""
        if noise_level is not None and noise_level != self._published_noise_level:
            self._published_noise_level = noise_level
            self._noise_level_publisher.publish(UInt8(data=noise_level))

    def _publish_status(self) -> None:
        """Publish the current state, which can also change without any input, and its reason."""
        status = self._tracker.get_status()
        state = self._get_reported_state(status)
        reason = ""
        if state is not State.LOCALIZED:
            reason = self._get_error_message() or self._get_warning_message(status, state)
        if state not in STATES_WITH_POSE:
            status = replace(status, protection_level_m=math.inf)
        status = replace(status, last_fix_age_s=self._get_last_fix_age_s(status))
        self._status_publisher.publish_status(state, reason, status)


def main() -> None:
    """Run the tracker node."""
    run_node(TrackerNode)
