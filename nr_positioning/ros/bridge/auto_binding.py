"""The ROS side of automatic RNTI binding: subscriptions to the tracked poses of the robots that have no RNTI."""

import math
import time
from collections import deque
from functools import partial

from geometry_msgs.msg import PoseWithCovarianceStamped

from nr_positioning.core.snapshot import Snapshot
from nr_positioning.ros.common.conversions import get_stamp_ns, parse_pose_with_covariance
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import BaseNode
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage
from nr_positioning.sources.association.associator import RntiAssociator
from nr_positioning.sources.association.rnti_table import RrcConnection, format_rnti

# The timing of automatic binding. All are assumed.
SNAPSHOT_POLL_PERIOD_S = 0.1
MIN_MATCHING_PERIOD_S = 1.0
# The matching period is at least this multiple of the last matching's duration, which leaves time to publish CSI.
MATCHING_PERIOD_FACTOR = 3
POSE_TIMEOUT_S = 3.0  # without a tracked pose, after which the diagnostics list a robot as untracked


class AutoBinder:
    """Passes `unbound_snapshots` and the robots' tracked poses to `associator`, and runs its matching periodically.

    `node` subscribes to a robot's pose, in its namespace from `namespace_by_ue`, only while that robot has no RNTI.
    This saves radio bandwidth and CPU time.
    """

    def __init__(
        self,
        node: BaseNode,
        associator: RntiAssociator,
        unbound_snapshots: deque[tuple[RrcConnection, Snapshot]],
        namespace_by_ue: dict[str, str],
    ) -> None:
        self._node = node
        self._associator = associator
        self._unbound_snapshots = unbound_snapshots
        self._namespace_by_ue = namespace_by_ue
        self._binding_count = 0
        self._next_matching_s = -math.inf
        self._subscription_by_ue: dict[str, AdaptiveQosSubscription] = {}
        self._pose_timeout = InputTimeout(POSE_TIMEOUT_S)  # by UE
        node.create_steady_timer(SNAPSHOT_POLL_PERIOD_S, self._process_snapshots)

    def get_diagnostic_values(self) -> dict[str, object]:
        """Return the number of bindings made, the robots without an RNTI and what delays them, by diagnostics key."""
        missing_ue_ids = self._associator.missing_ue_ids
        tracked_ue_ids = {
            ue_id for ue_id in self._associator.matcher.tracked_ue_ids if not self._pose_timeout.has_expired(ue_id)
        }
        return {
            "bound_automatically": self._binding_count,
            "missing_robots": ", ".join(sorted(missing_ue_ids)),
            "untracked_robots": ", ".join(sorted(missing_ue_ids - tracked_ue_ids)),
            "matching_waits_for": self._associator.invalid_fix_message if missing_ue_ids else "",
        }

    def _process_snapshots(self) -> None:
        """Pass the queued snapshots to the associator, and run the matching if its period has elapsed."""
        snapshots = [self._unbound_snapshots.popleft() for _ in range(len(self._unbound_snapshots))]
        self._associator.process_snapshots(snapshots)
        start_s = time.monotonic()
        if start_s > self._next_matching_s:
            self._bind_matches()
            self._update_subscriptions()
            duration_s = time.monotonic() - start_s
            self._next_matching_s = start_s + max(MIN_MATCHING_PERIOD_S, MATCHING_PERIOD_FACTOR * duration_s)

    def _bind_matches(self) -> None:
        """Bind and log each RNTI whose fixes match one robot's trajectory."""
        for connection, ue_id in self._associator.bind_matched_connections():
            self._binding_count += 1
            rnti = format_rnti(connection.rnti)
            self._node.get_logger().info(f"RNTI {rnti} is now {ue_id}, whose tracked poses match its fixes")

    def _update_subscriptions(self) -> None:
        """Subscribe to the poses of the robots without an RNTI, and unsubscribe from the others."""
        missing_ue_ids = self._associator.missing_ue_ids & self._namespace_by_ue.keys()
        for ue_id in self._subscription_by_ue.keys() - missing_ue_ids:
            self._subscription_by_ue.pop(ue_id).close()
        for ue_id in missing_ue_ids - self._subscription_by_ue.keys():
            topic = self._node.resolve_robot_topic(self._namespace_by_ue[ue_id], "nr_tracked_pose")
            self._subscription_by_ue[ue_id] = AdaptiveQosSubscription(
                self._node, PoseWithCovarianceStamped, topic, partial(self._handle_tracked_pose, ue_id)
            )

    def _handle_tracked_pose(self, ue_id: str, received: ReceivedMessage) -> None:
        """Pass the `received` pose of the robot with `ue_id` to the matcher, if it is valid."""
        message = received.message
        if parsed := parse_pose_with_covariance(message):
            self._pose_timeout.record_input(ue_id)
            frame = message.header.frame_id
            self._associator.matcher.add_pose(ue_id, get_stamp_ns(message), frame, parsed.pose, parsed.covariance)
