"""The base_pose node, which converts fixes of the antenna to positions of the base for robot_localization."""

from typing import Any, override

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry

from nr_positioning.core.errors import ConfigurationError, Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.localization.ekf_adapter.ekf_state import (
    MAX_INPUT_VARIANCE,
    is_ekf_initialized,
    is_stamp_in_window,
    limit_covariance,
)
from nr_positioning.localization.ekf_adapter.position_converter import (
    BasePosition,
    BasePositionConverter,
    ConversionOutcome,
)
from nr_positioning.ros.base_pose.ekf_client import EkfClient, parse_ekf_state
from nr_positioning.ros.common.clock_jump import ClockJumpDetector
from nr_positioning.ros.common.conversions import create_pose_message
from nr_positioning.ros.common.fix_subscription import FixSubscription
from nr_positioning.ros.common.input_timeout import INPUT_TIMEOUT_S, InputTimeout
from nr_positioning.ros.common.map_transform import declare_tolerance_parameter
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus, run_node
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage
from nr_positioning.ros.common.ue_selection import UeSelector, declare_ue_parameter

CLOCK_CHECK_PERIOD_S = 1.0  # Assumed: keeps the clock's last reading current while no message arrives.


class BasePoseNode(BaseNode):
    """Publishes `base_pose` from the fixes and the EKF's output. With `drive_filter`, it also runs an `EkfClient`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("base_pose", **options)
        site = self.load_site()
        self._ue_selector = UeSelector(declare_ue_parameter(self, site))
        should_control_ekf = self.declare_and_get_parameter(
            "drive_filter", False, "Send the bundled EKF its odometry twists, initial poses and resets."
        )
        should_publish_transform = self.declare_and_get_parameter(
            "map_to_odom", False, "With drive_filter, publish the EKF's pose as the map to odom transform."
        )
        transform_tolerance_s = declare_tolerance_parameter(self)
        if should_publish_transform and not should_control_ekf:
            raise ConfigurationError(
                "map_to_odom needs drive_filter: your own filter must publish its transform itself"
            )

        self._map_frame = site.frames.map
        self._converter = BasePositionConverter(site)
        self._clock_jump_detector = ClockJumpDetector()
        self._ekf_client: EkfClient | None = None
        if should_control_ekf:
            tolerance_s = transform_tolerance_s if should_publish_transform else None
            self._ekf_client = EkfClient(
                self, site, self._converter, self._check_clock, self._publish_pose, tolerance_s
            )
        self._frame_error = ""
        self._conversion_error = ""
        self._conversion_error_timeout = InputTimeout(INPUT_TIMEOUT_S)
        self._fix_timeout = InputTimeout(INPUT_TIMEOUT_S)
        self._synchronized_fix_timeout = InputTimeout(INPUT_TIMEOUT_S)  # of fixes stamped close to the ROS time

        self._pose_publisher = self.create_reliable_publisher(PoseWithCovarianceStamped, "base_pose")
        self._fix_subscription = FixSubscription(self, self._process_fix, INPUT_TIMEOUT_S)
        self._ekf_subscription = AdaptiveQosSubscription(self, Odometry, "fused/odometry", self._handle_ekf_output)
        self.create_steady_timer(CLOCK_CHECK_PERIOD_S, self._check_clock)

    def handle_clock_jump(self) -> None:
        """Discard all state that is stamped on the clock from before a backward jump."""
        self._converter.reset_state()
        if self._ekf_client:
            self._ekf_client.handle_clock_jump()

    @override
    def status(self) -> NodeStatus:
        """Return the count of each `ConversionOutcome`, with the most important error or warning."""
        values = {outcome.value: self._converter.outcome_counts[outcome] for outcome in ConversionOutcome}
        if self._ekf_client:
            values["starts"] = self._ekf_client.initialization_count
        conversion_error = "" if self._conversion_error_timeout.has_expired() else self._conversion_error
        transform_error = self._ekf_client.get_error_message() if self._ekf_client else ""
        error_message = self._ue_selector.ambiguity_message or conversion_error or self._frame_error or transform_error
        if error_message:
            return NodeStatus(DiagnosticLevel.ERROR, error_message, values)
        if warning_message := self._get_warning_message():
            return NodeStatus(DiagnosticLevel.WARN, warning_message, values)
        return NodeStatus(DiagnosticLevel.OK, "feeding the filter", values)

    def _get_warning_message(self) -> str:
        """Return the most important warning, or "" if there is none."""
        if self._ekf_client and (client_warning := self._ekf_client.get_warning_message()):
            return client_warning
        if self._fix_timeout.has_expired():
            return f"no fix with a position is arriving on {self._fix_subscription.fix_topic}"
        if self._synchronized_fix_timeout.has_expired():
            return "the fixes' stamps are not on this clock: check clock_offset_s, or use_sim_time for a bag"
        ekf_state = self._converter.ekf_state_buffer.get_state(self.get_time_ns())
        if ekf_state is None:
            return (
                f"the filter's output is not arriving on {self._ekf_subscription.topic}: "
                "fixes are published at 1 Hz, and bearing-only fixes are dropped"
            )
        if self._converter.is_inconsistent:
            return "the fixes contradict the filter: check the line of sight, the initial pose and pose_in_map"
        if not ekf_state.has_heading:
            return "the filter has no heading, so the covariance includes the antenna's whole lever arm"
        return ""

    def _check_clock(self) -> None:
        """Call `handle_clock_jump` if the clock has jumped backwards. Handlers of stamped input call this first."""
        has_jumped = self._clock_jump_detector.detect_backward_jump(self.get_time_ns())
        if has_jumped:
            self.handle_clock_jump()

    def _process_fix(self, fix: Fix) -> bool:
        """Send `fix` to the EKF if that is initialized and is not following the tracker.

        Return whether `fix`, valid or not, is from this robot's UE and has caused no conversion error.
        """
        self._check_clock()
        now_ns = self.get_time_ns()
        is_accepted = self._ue_selector.accept_ue(fix.ue_id, fix.valid)
        if not is_accepted or not self._ue_selector.ue_ids:
            return False
        if not fix.has_valid_position:
            return True
        self._fix_timeout.record_input()
        if is_stamp_in_window(fix.stamp_ns, now_ns):
            self._synchronized_fix_timeout.record_input()

        target_stamp_ns = None
        if self._ekf_client:
            # A first measurement would initialize the EKF without a heading.
            is_initialized = is_ekf_initialized(self._converter.ekf_state_buffer.get_state(now_ns))
            if self._ekf_client.is_following_tracker or not is_initialized:
                return True
            target_stamp_ns = self._ekf_client.find_nearest_step_end(fix.stamp_ns)
        try:
            base_position = self._converter.convert_fix(fix, now_ns, target_stamp_ns)
        except Refusal as error:
            self._conversion_error = str(error)
            self._conversion_error_timeout.record_input()
            return False
        if base_position:
            self._publish_position(base_position)
        return True

    def _publish_position(self, position: BasePosition) -> None:
        """Publish `position` with the EKF's own heading and no information on it, since the bundled EKF fuses yaw."""
        ekf_state = self._converter.ekf_state_buffer.get_state(position.stamp_ns)
        pose = np.append(position.position_m, ekf_state.pose[2] if ekf_state else 0.0)
        covariance = MAX_INPUT_VARIANCE * np.eye(3)
        covariance[:2, :2] = position.covariance_m2
        self._publish_pose(position.stamp_ns, PoseWithCovariance2D(pose, covariance))

    def _publish_pose(self, stamp_ns: int, measurement: PoseWithCovariance2D) -> None:
        """Publish `measurement` of the base in the map at `stamp_ns`."""
        pose = measurement.pose
        covariance = limit_covariance(measurement.covariance)
        self._pose_publisher.publish(create_pose_message(stamp_ns, self._map_frame, pose[:2], covariance, pose[2]))

    def _handle_ekf_output(self, received: ReceivedMessage) -> None:
        """Store the EKF's `received` output if it is valid, in the map frame and stamped close to the ROS time."""
        self._check_clock()
        frame = received.message.header.frame_id
        if frame != self._map_frame:
            self._frame_error = f"{self._ekf_subscription.topic} must be in {self._map_frame!r}, not {frame!r}"
            return
        self._frame_error = ""
        ekf_state = parse_ekf_state(received.message)
        if ekf_state and is_stamp_in_window(ekf_state.stamp_ns, self.get_time_ns()):
            self._converter.ekf_state_buffer.add_state(ekf_state)
            if self._ekf_client:
                self._ekf_client.publish_transform(ekf_state)


def main() -> None:
    """Run the base_pose node."""
    run_node(BasePoseNode)
