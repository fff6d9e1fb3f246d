"""The tracker's input of fixes, from the most complete of three topics that each gNB offers."""

from collections.abc import Callable

from nr_positioning_msgs.msg import Fix as FixMessage
from nr_positioning_msgs.msg import Measurement, Paths

from nr_positioning.core.fix import Fix
from nr_positioning.core.gnb_faults import GNB_FAULT_REASONS
from nr_positioning.ros.common.conversions import parse_fix_message, parse_measurement_message, parse_paths_message
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import BaseNode
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage

SUBSCRIPTION_UPDATE_PERIOD_S = 1.0  # Between two checks whether `nr_paths` is needed. Assumed.


class FixSubscription:
    """Passes each fix to `callback`, from `nr_measurement`, or else from `nr_paths`, or else from `nr_fix`.

    A gNB's topic is used until it has been silent for `timeout_s`. The last two serve stored bags and older positioning
    nodes. `callback` returns whether it accepted the fix, so that another robot's or an unknown gNB's selects no topic.

    Before a message is handled, those queued on better topics are, because the executor takes them in any order.
    """

    def __init__(self, node: BaseNode, callback: Callable[[Fix], bool], timeout_s: float) -> None:
        self._node = node
        self._callback = callback
        self._measurement_timeout = InputTimeout(timeout_s)  # by gNB
        self._paths_timeout = InputTimeout(timeout_s)  # by gNB
        self._fallback_timeout = InputTimeout(timeout_s)  # of the fixes of any gNB that sends no Measurement
        self._measurement_subscription = AdaptiveQosSubscription(
            node, Measurement, "nr_measurement", self._handle_measurement, is_urgent=True
        )
        self._paths_subscription: AdaptiveQosSubscription | None = None
        self._update_paths_subscription()
        self.fix_topic = AdaptiveQosSubscription(node, FixMessage, "nr_fix", self._handle_fix, is_urgent=True).topic
        node.create_steady_timer(SUBSCRIPTION_UPDATE_PERIOD_S, self._update_paths_subscription)

    def _update_paths_subscription(self) -> None:
        """Subscribe to `nr_paths` except while all gNBs send Measurement messages, to spare the robot's radio link."""
        is_redundant = bool(self._measurement_timeout.get_active_keys()) and self._fallback_timeout.has_expired()
        if is_redundant and self._paths_subscription:
            self._paths_subscription.close()
            self._paths_subscription = None
        elif not is_redundant and self._paths_subscription is None:
            self._paths_subscription = AdaptiveQosSubscription(
                self._node, Paths, "nr_paths", self._handle_paths, is_urgent=True
            )

    def _handle_measurement(self, received: ReceivedMessage) -> None:
        """Pass on the fix in the `received` Measurement message."""
        fix = parse_measurement_message(received.message)
        was_accepted = self._callback(fix)
        if was_accepted:
            self._measurement_timeout.record_input(fix.gnb)

    def _handle_paths(self, received: ReceivedMessage) -> None:
        """Pass on the fix in the `received` Paths message, if its gNB sends no Measurement messages."""
        self._measurement_subscription.drain_messages()
        fix = parse_paths_message(received.message)
        if not self._measurement_timeout.has_expired(fix.gnb):
            return
        was_accepted = self._callback(fix)
        if was_accepted:
            self._paths_timeout.record_input(fix.gnb)
            self._fallback_timeout.record_input()

    def _handle_fix(self, received: ReceivedMessage) -> None:
        """Pass on the `received` fix if it is valid and its gNB sends neither of the other messages.

        A fix that reports a fault of its gNB is passed on in any case, since the other topics are then silent.
        """
        self._measurement_subscription.drain_messages()
        if self._paths_subscription:
            self._paths_subscription.drain_messages()
        fix = parse_fix_message(received.message)
        if fix.reason in GNB_FAULT_REASONS:
            self._callback(fix)
        is_only_source = self._measurement_timeout.has_expired(fix.gnb) and self._paths_timeout.has_expired(fix.gnb)
        if not (fix.valid and is_only_source):
            return
        was_accepted = self._callback(fix)
        if was_accepted:
            self._fallback_timeout.record_input()
