"""The map to odom transform, and the checks that it reaches the robot unopposed."""

from collections import deque

import numpy as np
from geometry_msgs.msg import TransformStamped
from tf2_msgs.msg import TFMessage

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.pose_buffer import MAX_POSE_GAP_NS, POSE_BUFFER_DURATION_NS
from nr_positioning.core.se2 import compose_poses, invert_pose
from nr_positioning.core.site import Frames
from nr_positioning.core.tf.transform_tree import TransformChain, project_to_planar_trajectory
from nr_positioning.ros.common.conversions import convert_to_planar_pose, create_tf_message, get_stamp_ns
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.interleaving_monitor import InterleavingMonitor
from nr_positioning.ros.common.node import BaseNode
from nr_positioning.ros.common.pose_stream import BasePoseStream
from nr_positioning.ros.common.subscription import DUPLICATE_WINDOW_LENGTH, QOS_DEPTH
from nr_positioning.ros.common.tf_listener import TfListener

# The timing of the transform. All values are assumed, as is the default of transform_tolerance_s.
MAX_TRANSFORM_TOLERANCE_S = 5  # the upper limit of that parameter
UPDATE_PERIOD_NS = 50_000_000  # the transform is recomputed at most this often, which is faster than fixes are used
CHAIN_LOOKUP_PERIOD_NS = 500_000_000  # between two searches in tf for the path from the odom frame to the base
CONFLICT_TIMEOUT_S = 3.0  # after the last transform of another publisher

PACKAGE_TF_LISTENER_NAMES = ("tracker", "base_pose", "recorder")  # this package's nodes that subscribe to tf


def declare_tolerance_parameter(node: BaseNode) -> float:
    """Declare `transform_tolerance_s` on `node`, and return its value."""
    return node.declare_and_get_parameter(
        "transform_tolerance_s", 0.3, "Time by which the transform is post-dated.", (0, MAX_TRANSFORM_TOLERANCE_S)
    )


class MapTransformPublisher:
    """Publishes odom_in_map = base_in_map · base_in_odom⁻¹ from `node`, post-dated by `tolerance_s`.

    As in AMCL, base_in_odom comes from `tf_listener`, because that is what the robot composes the result with. The
    poses of `odometry_stream` may differ from it, and are used only if tf does not connect the two `frames`.
    """

    def __init__(
        self,
        node: BaseNode,
        frames: Frames,
        tf_listener: TfListener,
        odometry_stream: BasePoseStream,
        tolerance_s: float,
    ) -> None:
        self._node = node
        self._frames = frames
        self._tf_listener = tf_listener
        self._odometry_stream = odometry_stream
        self._tolerance_ns = round(tolerance_s * 1e9)

        self._odom_to_base: TransformChain | None = None
        self._lookup_stamp_ns: int | None = None  # of the odometry; None forces the next lookup
        self._lookup_error = ""
        self._topic_poses: deque[tuple[int, FloatArray]] = deque(maxlen=QOS_DEPTH)  # stamps and base_in_odom
        self._map_poses: deque[tuple[int, FloatArray]] = deque(maxlen=QOS_DEPTH)  # stamps and base_in_map
        self._odom_in_map: FloatArray | None = None
        self._odom_in_map_stamp_ns = 0

        self._sent_keys: deque[tuple[int, float]] = deque(maxlen=DUPLICATE_WINDOW_LENGTH)  # see `_get_key`
        self._conflict_timeout = InputTimeout(CONFLICT_TIMEOUT_S)
        self._has_static_conflict = False
        self._interleaving_monitor = InterleavingMonitor(f"the transform from {frames.odom} on {tf_listener.topic}")

        self._publisher = node.create_reliable_publisher(TFMessage, "/tf")
        tf_listener.transform_callbacks.append(self._inspect_transform)
        tf_listener.subscribe_to_dynamic_tf()

    def add_odometry(self, stamp_ns: int) -> None:
        """Register that the odometry stream has accepted a message at `stamp_ns`, and check that tf keeps up."""
        self._tf_listener.drain_messages()
        topic_pose = self._odometry_stream.get_reported_pose(self._frames.odom)
        if topic_pose is not None:
            self._topic_poses.append((stamp_ns, topic_pose))
        if self._lookup_stamp_ns is None or abs(stamp_ns - self._lookup_stamp_ns) >= CHAIN_LOOKUP_PERIOD_NS:
            self._lookup_stamp_ns = stamp_ns
            self._odom_to_base = self._find_odometry_chain()
            self._lookup_error = self._diagnose_odometry(stamp_ns, has_topic_pose=topic_pose is not None)

    def publish_transform(self, stamp_ns: int, base_in_map: FloatArray) -> None:
        """Publish the transform for `base_in_map`, [3], at `stamp_ns`, unless there is an error.

        If tf has not reached `stamp_ns` yet, the transform is that of the newest pose which it has reached.
        """
        self._map_poses.append((stamp_ns, base_in_map))
        if self.get_error_message():
            return
        if self._odom_in_map is None or abs(stamp_ns - self._odom_in_map_stamp_ns) >= UPDATE_PERIOD_NS:
            self._update_transform()
        if self._odom_in_map is None or abs(stamp_ns - self._odom_in_map_stamp_ns) > MAX_POSE_GAP_NS:
            return
        frames = self._frames
        message = create_tf_message(stamp_ns + self._tolerance_ns, frames.map, frames.odom, self._odom_in_map)
        self._sent_keys.append(_get_key(message.transforms[0]))
        self._publisher.publish(message)

    def get_error_message(self) -> str:
        """Return why the robot cannot get its pose through this transform, or ""."""
        conflict = f"another node publishes {self._frames.map} to {self._frames.odom} on"
        if self._has_static_conflict:  # a listener keeps a static transform even after its publisher has ended
            topic = self._tf_listener.static_topic
            return f"{conflict} {topic}: remove that static transform, and restart the nodes that listen to tf"
        if not self._conflict_timeout.has_expired():
            topic = self._tf_listener.topic
            return f"{conflict} {topic}: stop it, set AMCL's tf_broadcast to false, or give each robot local_tf:=true"
        return self._interleaving_monitor.error_message or self._lookup_error

    def get_warning_message(self) -> str:
        """Return why the transform seems not to reach the robot's tf tree, or ""."""
        frames = self._frames
        topic = self._tf_listener.topic
        remedy = "set local_tf:=true if the robot has tf in its namespace, and otherwise false"
        if self._odom_to_base is None:
            return f"{topic} has no transform from {frames.odom} to {frames.base}: {remedy}"
        subscribers = self._node.get_subscriptions_info_by_topic(topic)
        if all(subscriber.node_name in PACKAGE_TF_LISTENER_NAMES for subscriber in subscribers):
            return f"no other node listens to {topic}: start Nav2, or {remedy}"
        return ""

    def _find_odometry_chain(self) -> TransformChain | None:
        """Return the path in tf from the odom frame down to the base, or None if there is none."""
        histories = self._tf_listener.histories
        chain = TransformChain.find_between(histories, self._frames.odom, self._odometry_stream.base_frame)
        if chain is None or chain.parent_frame != self._frames.odom or any(step.is_inverted for step in chain.steps):
            return None
        for history in chain.dynamic_histories:
            history.are_zeros_valid = True  # tf2 takes them literally, as after a restart of the base's driver
        return chain

    def _diagnose_odometry(self, stamp_ns: int, has_topic_pose: bool) -> str:
        """Return why base_in_odom is unknown near `stamp_ns`, or "". `has_topic_pose`: the odometry topic gives it."""
        frames = self._frames
        tf_topic = self._tf_listener.topic
        if self._odom_to_base is None:
            if has_topic_pose:
                return ""
            return (
                f"map_to_odom needs poses in the frame {frames.odom!r} on {tf_topic} or {self._odometry_stream.topic}: "
                "see frames.odom and local_tf"
            )
        start_ns, end_ns = self._odom_to_base.get_time_span()
        if not start_ns - POSE_BUFFER_DURATION_NS <= stamp_ns <= end_ns + POSE_BUFFER_DURATION_NS:
            return (
                f"the transform from {frames.odom} to {frames.base} on {tf_topic} has stopped, or its stamps are not "
                f"on the clock of {self._odometry_stream.topic}"
            )
        return ""

    def _update_transform(self) -> None:
        """Compute the transform from the newest pose in the map at whose stamp base_in_odom is known."""
        for stamp_ns, base_in_map in reversed(self._map_poses):
            base_in_odom = self._look_up_base_pose(stamp_ns)
            if base_in_odom is not None:
                self._odom_in_map = compose_poses(base_in_map, invert_pose(base_in_odom))
                self._odom_in_map_stamp_ns = stamp_ns
                return

    def _look_up_base_pose(self, stamp_ns: int) -> FloatArray | None:
        """Return base_in_odom, [3], at `stamp_ns`, or None if that would need an extrapolation."""
        if self._odom_to_base is None:
            return next((pose for pose_ns, pose in reversed(self._topic_poses) if pose_ns == stamp_ns), None)
        start_ns, end_ns = self._odom_to_base.get_time_span()
        if not start_ns <= stamp_ns <= end_ns:
            return None
        stamps_ns = np.array([stamp_ns])
        rotation, position_m = self._odom_to_base.interpolate_transform(stamps_ns)
        return np.asarray(project_to_planar_trajectory(stamps_ns, rotation, position_m, self._frames.odom).pose[0])

    def _inspect_transform(self, edge: TransformStamped, is_static: bool) -> None:
        """Check whether the received `edge` is from a second publisher above or below the odom frame."""
        parent_frame = edge.header.frame_id.lstrip("/")
        child_frame = edge.child_frame_id.lstrip("/")
        if child_frame == self._frames.odom:
            if is_static:
                self._has_static_conflict = True
            elif _get_key(edge) not in reversed(self._sent_keys):
                self._conflict_timeout.record_input()
        elif parent_frame == self._frames.odom and not is_static:
            if self._odom_to_base is None:
                self._lookup_stamp_ns = None
            elif child_frame == self._odom_to_base.steps[0].history.child_frame:
                pose = convert_to_planar_pose(edge.transform.translation, edge.transform.rotation)
                if pose is not None:
                    self._interleaving_monitor.add_pose(get_stamp_ns(edge), pose)


def _get_key(edge: TransformStamped) -> tuple[int, float]:
    """Return the stamp and x of `edge`, by which a node recognizes its own transforms. rclpy names no publisher."""
    return get_stamp_ns(edge), edge.transform.translation.x
