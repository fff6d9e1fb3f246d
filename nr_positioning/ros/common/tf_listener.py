"""A buffer of the recent transforms on /tf_static and /tf."""

from collections.abc import Callable

from geometry_msgs.msg import TransformStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.serialization import serialize_message
from tf2_msgs.msg import TFMessage

from nr_positioning.core.pose_buffer import MAX_POSE_GAP_NS
from nr_positioning.core.tf.transform_tree import TransformHistory, add_tf_message
from nr_positioning.ros.common.clock_jump import MAX_BACKWARD_JUMP_NS
from nr_positioning.ros.common.node import BaseNode
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage

# The transforms that are kept of one edge. A history is trimmed at twice this length, to amortize the cost. Assumed.
HISTORY_LENGTH = 1000
MAX_EDGE_COUNT = 1000  # Assumed: bounds the memory if an object detector publishes a new frame for every detection.
_STATIC_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)  # the same as in tf2_ros

type TfCallback = Callable[[str, bytes, bool], None]  # takes the topic, the serialized message and is_static


class TfListener:
    """Listens to /tf_static, and on request also to /tf, whose high rate is costly. `on_message` gets each message."""

    def __init__(self, node: BaseNode, on_message: TfCallback = lambda *_: None) -> None:
        self.topic: str = node.resolve_topic_name("/tf")
        self.static_topic: str = node.resolve_topic_name("/tf_static")
        self.subscription: AdaptiveQosSubscription | None = None  # to /tf
        self.static_messages: dict[frozenset[str], bytes] = {}  # the latest for each set of child frames, serialized
        self.transform_callbacks: list[Callable[[TransformStamped, bool], None]] = []  # take an edge and is_static
        self._node = node
        self._on_message = on_message
        self._static_histories: dict[tuple[str, str], TransformHistory] = {}  # by parent and child frame
        self._dynamic_histories: dict[tuple[str, str], TransformHistory] = {}
        node.create_subscription(TFMessage, "/tf_static", self._handle_static_message, _STATIC_QOS)

    @property
    def histories(self) -> list[TransformHistory]:
        """The history of each edge in the tf tree, without those whose child frame has since got another parent."""
        static_histories = {history.child_frame: history for history in self._static_histories.values()}
        last_stamps_ns = {
            history: int(history.stamp_and_log_time_ns[0, -1]) for history in self._dynamic_histories.values()
        }
        newest_stamps_ns: dict[str, int] = {}  # by child frame
        for history, stamp_ns in last_stamps_ns.items():
            newest_stamps_ns[history.child_frame] = max(stamp_ns, newest_stamps_ns.get(history.child_frame, stamp_ns))
        dynamic_histories = [
            history
            for history, stamp_ns in last_stamps_ns.items()
            if newest_stamps_ns[history.child_frame] - stamp_ns <= MAX_POSE_GAP_NS
        ]
        return [*static_histories.values(), *dynamic_histories]

    def subscribe_to_dynamic_tf(self) -> None:
        """Subscribe to /tf, unless that has been done."""
        if self.subscription is None:
            self.subscription = AdaptiveQosSubscription(self._node, TFMessage, "/tf", self._handle_dynamic_message)

    def drain_messages(self) -> None:
        """Store all queued messages from /tf, which otherwise fall behind slower topics while the node is busy."""
        if self.subscription:
            self.subscription.drain_messages()

    def _handle_static_message(self, message: TFMessage) -> None:
        """Store `message` from /tf_static, and pass it to the callback."""
        child_frames = frozenset(edge.child_frame_id for edge in message.transforms)
        data = serialize_message(message)
        self.static_messages[child_frames] = data
        self._store_transforms(message, is_static=True)
        self._on_message(self.static_topic, data, True)

    def _handle_dynamic_message(self, received: ReceivedMessage) -> None:
        """Store the transforms in `received` as dynamic, and pass its bytes to the `on_message` callback."""
        self._store_transforms(received.message, is_static=False)
        self._on_message(self.topic, received.serialized_data, False)

    def _store_transforms(self, message: TFMessage, is_static: bool) -> None:
        """Append the transforms in `message` to their histories, and restart a history whose stamps jump backwards."""
        histories = self._static_histories if is_static else self._dynamic_histories
        if len(histories) > MAX_EDGE_COUNT:
            histories.clear()
        arrival_time_ns = 0  # not recorded
        for history in add_tf_message(histories, message, arrival_time_ns, is_static=is_static):
            if history.last_interval_ns < -MAX_BACKWARD_JUMP_NS:
                history.retain_latest(1)
            elif len(history) > 2 * HISTORY_LENGTH:
                history.retain_latest(HISTORY_LENGTH)
        for callback in self.transform_callbacks:
            for edge in message.transforms:
                callback(edge, is_static)
