"""Activates robot_localization's ekf_node in the releases where it is a lifecycle node."""

import time
from collections.abc import Callable
from typing import Any

from lifecycle_msgs.msg import State, Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rclpy.client import Client
from rclpy.task import Future

from nr_positioning.ros.common.node import BaseNode

FILTER_NODE_NAME = "fused_filter"
POLL_PERIOD_S = 0.5  # Of the filter's lifecycle state. Assumed.
# Fast DDS drops a response that is sent before the server has discovered the client.
# Assumed: far longer than a transition, which takes milliseconds.
RESPONSE_TIMEOUT_S = 5.0
NEXT_TRANSITION = {
    State.PRIMARY_STATE_UNCONFIGURED: Transition.TRANSITION_CONFIGURE,
    State.PRIMARY_STATE_INACTIVE: Transition.TRANSITION_ACTIVATE,
}


class FilterLifecycle:
    """Polls the filter's lifecycle state, and requests the transitions that lead to `active`.

    A plain node has no lifecycle services, so it receives no request, and `inactive_state` stays None.
    """

    def __init__(self, node: BaseNode, on_inactive: Callable[[], None]) -> None:
        """Poll from `node`. Call `on_inactive` when the filter reports any state but `active`, before a transition."""
        self.inactive_state: str | None = None  # the label of the last reported state, unless that was `active`
        self._on_inactive = on_inactive
        self._state_client = node.create_client(GetState, f"{FILTER_NODE_NAME}/get_state")
        self._transition_client = node.create_client(ChangeState, f"{FILTER_NODE_NAME}/change_state")
        self._pending_response: Future | None = None
        self._deadline_s = 0.0
        node.create_steady_timer(POLL_PERIOD_S, self._poll_state)

    def _poll_state(self) -> None:
        """Request the filter's state, unless an earlier request is pending and within RESPONSE_TIMEOUT_S."""
        if self._pending_response is not None:
            if time.monotonic() < self._deadline_s:
                return
            expired_response = self._pending_response
            self._pending_response = None  # first, because cancel() runs the future's callbacks
            expired_response.cancel()
        if self._state_client.service_is_ready() and self._transition_client.service_is_ready():
            self._send_request(self._state_client, GetState.Request(), self._handle_state)

    def _handle_state(self, response: GetState.Response) -> None:
        """Record the state in `response`, and request the next transition if there is one."""
        state = response.current_state
        if state.id == State.PRIMARY_STATE_ACTIVE:
            self.inactive_state = None
            return
        self.inactive_state = state.label
        self._on_inactive()
        if state.id in NEXT_TRANSITION:
            request = ChangeState.Request(transition=Transition(id=NEXT_TRANSITION[state.id]))
            self._send_request(self._transition_client, request, self._handle_transition)

    def _handle_transition(self, response: ChangeState.Response) -> None:
        """Continue at once if `response` reports success. The next poll retries a failed transition."""
        if response.success:
            self._poll_state()

    def _send_request(self, client: Client, request: Any, handle_response: Callable[[Any], None]) -> None:
        """Send `request` through `client`, and pass the response to `handle_response` unless it times out."""

        def finish_request(future: Future) -> None:
            """Pass on the response in `future`, unless its request is no longer the pending one."""
            if future is self._pending_response:
                self._pending_response = None
                handle_response(future.result())

        self._deadline_s = time.monotonic() + RESPONSE_TIMEOUT_S
        self._pending_response = client.call_async(request)
        self._pending_response.add_done_callback(finish_request)
