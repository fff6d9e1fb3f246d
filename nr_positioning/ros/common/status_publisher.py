"""The localization state on `nr_state`, the heartbeat on `nr_status`, and the limits that make a pose degraded."""

from nr_positioning_msgs.msg import LocalizationStatus
from std_msgs.msg import String

from nr_positioning.localization.filter.protection_level import DEFAULT_ALERT_LIMIT_M, INTEGRITY_RISK
from nr_positioning.localization.filter.state_machine import State
from nr_positioning.localization.filter.tracker import TrackerStatus
from nr_positioning.ros.common.conversions import create_header
from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode

HEARTBEAT_PERIOD_S = 0.2  # Of `nr_status`. Assumed.
ALERT_LIMIT_LIMITS_M = (0.01, 1000)  # Of the parameter alert_limit_m. Assumed.
FIX_AGE_LIMITS_S = (0.1, 86_400)  # Of the parameter max_fix_age_s. Assumed.


class StatusPublisher:
    """Declares the parameters `alert_limit_m` and `max_fix_age_s` on `node`, and publishes its state."""

    def __init__(self, node: BaseNode) -> None:
        self.alert_limit_m = node.declare_and_get_parameter(
            "alert_limit_m",
            DEFAULT_ALERT_LIMIT_M,
            "The state is degraded from this protection level on.",
            ALERT_LIMIT_LIMITS_M,
        )
        # The default is assumed. It outlasts a handover or a passing vehicle. Without fixes, the covariance does not
        # show that the wheels have slipped or that the robot was pushed.
        self.max_fix_age_s = node.declare_and_get_parameter(
            "max_fix_age_s", 10.0, "The state is degraded after this time without an accepted fix.", FIX_AGE_LIMITS_S
        )
        self.published_state: State | None = None
        self._node = node
        self._state_publisher = node.create_publisher(String, "nr_state", LATCHED_QOS)
        self._status_publisher = node.create_reliable_publisher(LocalizationStatus, "nr_status")

    def has_integrity_alert(self, status: TrackerStatus) -> bool:
        """Return whether the pose that `status` describes is unverified, or violates a limit."""
        is_within_limits = (
            status.protection_level_m < self.alert_limit_m and status.last_fix_age_s <= self.max_fix_age_s
        )
        return status.has_unverified_initial_pose or not is_within_limits

    def publish_status(self, state: State, reason: str, status: TrackerStatus) -> None:
        """Publish `state`, its `reason` and the tracker's `status` on `nr_status`, and a new state on `nr_state`."""
        if state is not self.published_state:
            self.published_state = state
            self._state_publisher.publish(String(data=state.value))
        message = LocalizationStatus(
            header=create_header(self._node.get_time_ns(), status.frame),
            state=state.value,
            reason=reason,
            integrity_risk=INTEGRITY_RISK,
            alert_limit_m=self.alert_limit_m,
            protection_level_m=status.protection_level_m,
            last_fix_age_s=status.last_fix_age_s,
            excluded_sources=sorted([*status.excluded_gnbs, *status.excluded_sources]),
        )
        self._status_publisher.publish(message)
