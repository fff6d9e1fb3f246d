"""The services and the topic that Nav2's clients expect of a localizer."""

from collections.abc import Callable

from geometry_msgs.msg import PoseWithCovarianceStamped
from lifecycle_msgs.msg import State
from lifecycle_msgs.srv import GetState
from std_srvs.srv import Empty

from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode


class Nav2Interface:
    """Serves `reinitialize_global_localization` on `node` by calling `restart_search`.

    With the parameter `amcl_interface`, it also offers what nav2_simple_commander waits for: `amcl/get_state` and the
    latched `amcl_pose`. That is optional, because it would answer the lifecycle manager in place of a running AMCL.
    """

    def __init__(self, node: BaseNode, restart_search: Callable[[], None]) -> None:
        should_replace_amcl = node.declare_and_get_parameter(
            "amcl_interface", False, "Offer amcl/get_state and amcl_pose to Nav2's clients. AMCL must not be running."
        )
        self._restart_search = restart_search
        self._pose_publisher = None
        node.create_service(Empty, "reinitialize_global_localization", self._handle_reinitialization)
        if should_replace_amcl:
            node.create_service(GetState, "amcl/get_state", _handle_state_request)
            self._pose_publisher = node.create_publisher(PoseWithCovarianceStamped, "amcl_pose", LATCHED_QOS)

    def publish_pose(self, message: PoseWithCovarianceStamped) -> None:
        """Publish the tracker's `message` on `amcl_pose`, if that topic is enabled."""
        if self._pose_publisher:
            self._pose_publisher.publish(message)

    def _handle_reinitialization(self, _request: Empty.Request, response: Empty.Response) -> Empty.Response:
        """Restart the search, and return the empty `response`."""
        self._restart_search()
        return response


def _handle_state_request(_request: GetState.Request, response: GetState.Response) -> GetState.Response:
    """Report `active` in `response` even without a pose, since a client sends its initial pose only after that."""
    response.current_state = State(id=State.PRIMARY_STATE_ACTIVE, label="active")
    return response
