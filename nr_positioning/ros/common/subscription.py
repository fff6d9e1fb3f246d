"""A subscription for measurement streams that adapts its reliability to the publishers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from rclpy.subscription import Subscription

from nr_positioning.recordings.limits import MAX_MESSAGE_BYTES

QOS_DEPTH = 256  # The messages that a publisher or a subscription queues. Assumed.
DUPLICATE_WINDOW_LENGTH = 4 * QOS_DEPTH  # In messages. Assumed: longer than both subscriptions' queues together.
_RELIABLE = ReliabilityPolicy.RELIABLE
_BEST_EFFORT = ReliabilityPolicy.BEST_EFFORT


@dataclass(eq=False, slots=True)
class ReceivedMessage:
    """A message in decoded and in serialized form."""

    message: Any  # the decoder's result
    serialized_data: bytes
    source_timestamp_ns: int  # when it was published, on the publisher's system clock


def try_deserialize_message(message_type: Any, data: bytes) -> Any:
    """Return `data` as a `message_type`, or None if it is malformed or longer than MAX_MESSAGE_BYTES."""
    if len(data) > MAX_MESSAGE_BYTES:
        return None
    try:
        return deserialize_message(data, message_type)
    except (RuntimeError, MemoryError):
        return None


class AdaptiveQosSubscription:
    """Passes each message on `topic` to `callback` once, from reliable and best-effort publishers alike.

    Neither policy suffices alone. A best-effort subscription loses a large message if any fragment is lost. A
    reliable one never matches a best-effort publisher, which then logs a QoS warning. So this class starts with a
    best-effort subscription, adds a reliable one for reliable publishers, and discards the duplicates.

    `decoder` replaces the deserialization as `message_type`. It returns None for unreadable data.

    With `is_urgent`, the best-effort subscription always stays, so messages may arrive out of order. A reliable one
    alone holds back everything after a lost message until that is resent, which takes Fast DDS 3 s for each attempt.
    """

    def __init__(
        self,
        node: Node,
        message_type: Any,
        topic: str,
        callback: Callable[[ReceivedMessage], None],
        decoder: Callable[[bytes], Any] | None = None,
        is_urgent: bool = False,
    ) -> None:
        self.topic: str = node.resolve_topic_name(topic)
        self.lost_count = 0  # lost in transit or by queue overflow; counted only while `can_count_losses`
        self.unreadable_count = 0  # too large, or not of this type
        self._node = node
        self._message_type = message_type
        self._unresolved_name = topic
        self._callback = callback
        self._is_urgent = is_urgent
        self._decoder = decoder or partial(try_deserialize_message, message_type)

        self._recent_message_ids: dict[tuple[int, int], None] = {}  # an ordered set of (timestamp, sequence number)
        self._last_sequence_number = 0  # 0 if unknown
        self._has_received_duplicate = False
        self._offered_policies: set[ReliabilityPolicy] = set()
        self._subscriptions: dict[ReliabilityPolicy, Subscription] = {}
        self._add_subscription(_BEST_EFFORT)
        self._match_publishers()

    @property
    def publisher_count(self) -> int:
        """The number of matched publishers."""
        return max(subscription.get_publisher_count() for subscription in self._subscriptions.values())

    @property
    def can_count_losses(self) -> bool:
        """Whether `lost_count` is current. It needs one publisher, and sequence numbers, which Cyclone DDS lacks."""
        return self._last_sequence_number > 0

    def drain_messages(self) -> None:
        """Pass all queued messages to the callback now. The executor would take only one in each iteration."""
        self._drain_subscription(_BEST_EFFORT)
        self._drain_subscription(_RELIABLE)
        self._remove_redundant_subscription()

    def pop_missed_count(self) -> int:
        """Return the sum of `lost_count` and `unreadable_count`, and reset both to zero."""
        missed_count = self.lost_count + self.unreadable_count
        self.lost_count = 0
        self.unreadable_count = 0
        return missed_count

    def close(self) -> None:
        """Destroy the underlying subscriptions."""
        for subscription in self._subscriptions.values():
            self._node.destroy_subscription(subscription)

    def _drain_subscription(self, reliability: ReliabilityPolicy) -> None:
        """Handle up to QOS_DEPTH queued messages of the subscription with `reliability`, if it exists."""
        for _ in range(QOS_DEPTH):
            subscription = self._subscriptions.get(reliability)  # the callback may have removed it
            if subscription is None:
                return
            with subscription.handle:
                data_and_info = subscription.handle.take_message(self._message_type, True)  # True: serialized
            if not data_and_info:
                return
            self._handle_message(*data_and_info)

    def _add_subscription(self, reliability: ReliabilityPolicy) -> None:
        """Subscribe to the serialized messages with `reliability`."""
        event_callbacks = SubscriptionEventCallbacks(
            matched=self._match_publishers, incompatible_qos=self._match_publishers, use_default_callbacks=False
        )
        qos = QoSProfile(depth=QOS_DEPTH, reliability=reliability)
        # rclpy's type annotations omit callbacks that take the message info.
        callback: Callable[..., None] = (
            self._handle_reliable_message if reliability == _RELIABLE else self._handle_message
        )
        self._subscriptions[reliability] = self._node.create_subscription(
            self._message_type, self._unresolved_name, callback, qos, raw=True, event_callbacks=event_callbacks
        )

    def _match_publishers(self, _event: object = None) -> None:
        """Add a subscription for each reliability policy that a publisher offers. Any QoS `_event` triggers this."""
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        self._offered_policies = {publisher.qos_profile.reliability for publisher in publishers}
        for reliability in (_BEST_EFFORT, _RELIABLE):
            if reliability in self._offered_policies and reliability not in self._subscriptions:
                self._add_subscription(reliability)

    def _remove_redundant_subscription(self) -> None:
        """Remove the best-effort subscription once all publishers are reliable and a duplicate has arrived.

        The duplicate proves that the reliable subscription has taken over without a gap. From then on, the second
        copy only loads the network.
        """
        if self._is_urgent:
            return
        has_both_subscriptions = len(self._subscriptions) == 2
        if has_both_subscriptions and self._has_received_duplicate and self._offered_policies == {_RELIABLE}:
            self._node.destroy_subscription(self._subscriptions.pop(_BEST_EFFORT))

    def _handle_reliable_message(self, data: bytes, info: dict[str, Any]) -> None:
        """Handle `data` and its `info` after the best-effort queue, which may hold older messages."""
        self._drain_subscription(_BEST_EFFORT)
        self._handle_message(data, info)
        self._remove_redundant_subscription()

    def _handle_message(self, data: bytes, info: dict[str, Any]) -> None:
        """Decode `data` and pass it to the callback, unless rmw's message `info` identifies it as a duplicate."""
        source_timestamp_ns = info["source_timestamp"]
        sequence_number = info["publication_sequence_number"] or 0
        message_id = (source_timestamp_ns, sequence_number)
        if message_id in self._recent_message_ids:
            self._has_received_duplicate = True
            return
        self._recent_message_ids[message_id] = None
        if len(self._recent_message_ids) > DUPLICATE_WINDOW_LENGTH:
            oldest_id = next(iter(self._recent_message_ids))
            del self._recent_message_ids[oldest_id]

        self._count_lost_messages(sequence_number)
        message = self._decoder(data)
        if message is None:
            self.unreadable_count += 1
        else:
            self._callback(ReceivedMessage(message, data, source_timestamp_ns))

    def _count_lost_messages(self, sequence_number: int) -> None:
        """Add the gap before `sequence_number` to `lost_count`. Several publishers' numbers are not comparable."""
        is_consecutive = self.can_count_losses and sequence_number == self._last_sequence_number + 1
        if not is_consecutive and self.publisher_count != 1:  # the count is a call into the middleware
            self._last_sequence_number = 0
            return
        if self._last_sequence_number:
            self.lost_count += max(sequence_number - self._last_sequence_number - 1, 0)
        self._last_sequence_number = sequence_number
