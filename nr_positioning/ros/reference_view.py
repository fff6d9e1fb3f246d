"""The reference_view node, which republishes the reference pose for RViz.

An RViz display has a fixed message type. If it subscribed to the reference itself, that topic could have two types,
and rosbag2 would not record it.
"""

from typing import Any, override

from geometry_msgs.msg import PoseStamped

from nr_positioning.ros.common.conversions import get_pose_field
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus, run_node
from nr_positioning.ros.common.pose_subscription import PoseSubscription
from nr_positioning.ros.common.subscription import ReceivedMessage

DISCOVERY_PERIOD_S = 0.5  # Between two searches for a publisher of `reference`. Assumed.


class ReferenceViewNode(BaseNode):
    """Republishes `reference`, of any supported pose type, as a PoseStamped on `nr_reference_view`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("reference_view", **options)
        self._publisher = self.create_reliable_publisher(PoseStamped, "nr_reference_view")
        self._reference = PoseSubscription(self, "reference", self._republish_pose)
        self.create_steady_timer(DISCOVERY_PERIOD_S, self._reference.try_subscribe)

    @override
    def status(self) -> NodeStatus:
        message = f"showing {self._reference.topic}" if self._reference.subscription else "no reference"
        return NodeStatus(DiagnosticLevel.OK, message)

    def _republish_pose(self, _source: PoseSubscription, received: ReceivedMessage) -> None:
        """Publish the header and the pose of the `received` message as a PoseStamped."""
        self._publisher.publish(PoseStamped(header=received.message.header, pose=get_pose_field(received.message)))


def main() -> None:
    """Run the reference_view node."""
    run_node(ReferenceViewNode)
