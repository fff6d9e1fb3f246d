"""The replay_start node, which resumes a paused bag player once the nodes are running, so that they miss nothing."""

from collections import Counter
from typing import Any, override

from diagnostic_msgs.msg import DiagnosticArray
from rclpy.task import Future
from rosbag2_interfaces.srv import Resume

from nr_positioning.ros.common.node import DIAGNOSTICS_QOS_DEPTH, BaseNode, DiagnosticLevel, NodeStatus, run_node

# The statuses that each node must send after the player has appeared. Assumed: leaves time for their discovery.
MIN_STATUS_COUNT = 2


class ReplayStartNode(BaseNode):
    """Calls the player's resume service once all `nodes` report on /diagnostics, and then exits."""

    def __init__(self, **options: Any) -> None:
        super().__init__("replay_start", **options)
        names = self.declare_and_get_parameter("nodes", ["positioning"], "The nodes to wait for, in this namespace.")
        self._awaited_nodes = [self.resolve_topic_name(name) for name in names]
        self._status_counts: Counter[str] = Counter()
        self._resume_client = self.create_client(Resume, "rosbag2_player/resume")
        self.create_subscription(DiagnosticArray, "/diagnostics", self._handle_diagnostics, DIAGNOSTICS_QOS_DEPTH)

    @override
    def status(self) -> NodeStatus:
        message = "waiting for the player and the nodes" if self._awaited_nodes else "playing"
        return NodeStatus(DiagnosticLevel.OK, message)

    def _handle_diagnostics(self, diagnostics: DiagnosticArray) -> None:
        """Count the statuses in `diagnostics`, and resume the player once every node has sent MIN_STATUS_COUNT."""
        if not self._awaited_nodes or not self._resume_client.service_is_ready():
            return
        self._status_counts.update(status.name for status in diagnostics.status)
        if all(self._status_counts[name] >= MIN_STATUS_COUNT for name in self._awaited_nodes):
            self._awaited_nodes = []
            self._resume_client.call_async(Resume.Request()).add_done_callback(self._handle_resume_response)

    def _handle_resume_response(self, _response: Future) -> None:
        """Make the node exit, now that the player has resumed."""
        self.is_finished = True


def main() -> None:
    """Run the replay_start node."""
    run_node(ReplayStartNode)
