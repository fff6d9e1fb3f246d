"""The recorder node, which writes bags for training and evaluation, and reports coverage and position error live."""

import math
from pathlib import Path
from typing import Any, override

import numpy as np
from nr_positioning_msgs.msg import Csi
from nr_positioning_msgs.msg import Fix as FixMessage
from std_msgs.msg import String
from std_srvs.srv import Trigger

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.tf.transform_tree import TransformChain
from nr_positioning.evaluation.trajectory_comparison import ReportedTrajectory
from nr_positioning.recordings import msg
from nr_positioning.recordings.csi_message import get_gnb_name
from nr_positioning.recordings.rosbag.storage import CALIBRATION_TOPIC
from nr_positioning.ros.common.clock_jump import MAX_BACKWARD_JUMP_NS
from nr_positioning.ros.common.conversions import get_stamp_ns, parse_fix_message, parse_planar_pose
from nr_positioning.ros.common.fix_subscription import FixSubscription
from nr_positioning.ros.common.input_timeout import InputTimeout
from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode, DiagnosticLevel, NodeStatus, run_node
from nr_positioning.ros.common.pose_stream import BasePoseStream, diagnose_pose_stream
from nr_positioning.ros.common.pose_subscription import POSE_MESSAGE_TYPES, PoseSubscription
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage
from nr_positioning.ros.common.tf_listener import TfListener
from nr_positioning.ros.common.ue_selection import UeSelector, declare_ue_parameter
from nr_positioning.ros.recorder.bag_session import BagSession
from nr_positioning.ros.recorder.coverage_publisher import CSI_TIMEOUT_S, CoveragePublisher
from nr_positioning.ros.recorder.graph_inspection import may_depend_on_fixes
from nr_positioning.ros.recorder.reference_selector import PoseSource, PoseSourcePriority, ReferenceSelector
from nr_positioning.ros.recorder.score_publisher import ScorePublisher

# The node's periods and limits. All are assumed, as are the defaults of split_mb and min_free_mb.
POLL_PERIOD_S = 0.1  # for new publishers of pose topics, and for queued messages
VALIDATION_PERIOD_S = 1.0  # of the pose sources and the recording's state
STOP_TIMEOUT_S = 2.0  # how long the stop service waits for a slow disk before it responds
SPLIT_LIMITS_MB = (1, 100_000)  # of the parameter split_mb
MIN_FREE_LIMITS_MB = (0, 10**9)  # of the parameter min_free_mb


class RecorderNode(BaseNode):
    """Connects the subscriptions to a `BagSession`, a `ReferenceSelector` and the score and coverage publishers."""

    def __init__(self, **options: Any) -> None:
        super().__init__("recorder", **options)
        self._site = self.load_site()
        self._configured_ue_ids = declare_ue_parameter(self, self._site)
        should_record = self.declare_and_get_parameter(
            "record", False, "Record from the start, without waiting for the start service."
        )
        self._has_csi_standby = self.declare_and_get_parameter(
            "csi_standby",
            True,
            "Subscribe to CSI between recordings too. Disable it if CSI would cross the radio link.",
        )
        self._should_check_graph = self.declare_and_get_parameter(
            "check_graph", True, "Exclude odometry or a reference whose publisher subscribes to this package's output."
        )
        extra_topics = self.declare_and_get_parameter(
            "pose_topics", ["fused/odometry", "nr_tracked_pose"], "Additional pose topics to record."
        )
        self._session = self._create_bag_session()
        self._ue_selector = UeSelector(self._configured_ue_ids)
        self._score_publisher = ScorePublisher(self, self._site)
        self._coverage_publisher = CoveragePublisher(self, self._site)

        self._csi_timeout = InputTimeout(CSI_TIMEOUT_S)
        self._csi_subscription = self._subscribe_to_csi() if self._has_csi_standby else None
        self._fix_subscription = AdaptiveQosSubscription(self, FixMessage, "nr_fix", self._handle_fix)
        self._scored_fix_subscription = FixSubscription(self, self._score_fix, CSI_TIMEOUT_S)  # has the error budget
        self.create_subscription(String, "nr_calibration", self._record_corrections, LATCHED_QOS, raw=True)
        self._tf_listener = TfListener(self, self._record_tf)
        self._tf_listener.subscribe_to_dynamic_tf()
        self._tf_chain: TransformChain | None = None  # from the map to the base, while it is usable as a reference
        self._last_tf_stamp_ns: float = -math.inf  # of the last pose that was read from that chain

        tf_topic = self._tf_listener.topic
        reference_topic = self.resolve_topic_name("reference")
        self._tracked_pose_topic = self.resolve_topic_name("nr_tracked_pose")
        self._selector = ReferenceSelector(
            self._site.frames, reference_topic, tf_topic, self._score_publisher.set_source
        )
        source_subscriptions = [
            PoseSubscription(self, name, self._handle_source_pose) for name in ("odom", "reference")
        ]
        extra_subscriptions = [PoseSubscription(self, name, self._handle_extra_pose) for name in extra_topics if name]
        # Each topic is subscribed to once, and a pose source takes precedence. The tf listener already records tf.
        self._pose_subscriptions = {
            subscription.topic: subscription
            for subscription in (*extra_subscriptions, *source_subscriptions)
            if subscription.topic != tf_topic
        }
        source_topics = [subscription.topic for subscription in source_subscriptions]
        self._pose_streams = {
            topic: BasePoseStream(topic, self._site, self._tf_listener, is_odometry=topic != reference_topic)
            for topic in source_topics
        }

        self.create_steady_timer(POLL_PERIOD_S, self._poll_subscriptions)
        self.create_steady_timer(VALIDATION_PERIOD_S, self._run_periodic_checks)
        self.create_service(Trigger, "~/start", self._handle_start_request)
        self.create_service(Trigger, "~/stop", self._handle_stop_request)
        if should_record:
            self._start_recording()

    @override
    def close(self) -> None:
        """Finish the open bag, and log the latest bag's message counts and coverage."""
        self._stop_recording(timeout_s=None)
        bag = self._session.latest_bag
        if bag is None:
            return
        self.get_logger().info(f"{bag.path} holds {bag.written_count} messages and lost {bag.dropped_count}")
        self._coverage_publisher.update_coverage(force=True)
        if coverage_status := self._coverage_publisher.get_status():
            self.get_logger().info(coverage_status.message)

    @override
    def status(self) -> NodeStatus:
        """Combine the statuses of the bag, the pose sources, the coverage and the score, at their worst level."""
        statuses = [self._get_bag_status()]
        statuses += [NodeStatus(DiagnosticLevel.WARN, message) for message in self._get_warning_messages()]
        if coverage_status := self._coverage_publisher.get_status():
            statuses.append(coverage_status)
        statuses.append(self._score_publisher.get_status())

        worst_level = max((status.level for status in statuses), key=lambda level: level.value)
        values = {name: value for status in statuses for name, value in status.values.items()}
        return NodeStatus(worst_level, "; ".join(status.message for status in statuses), values)

    def _create_bag_session(self) -> BagSession:
        """Declare the parameters of the bag, and create the session from them."""
        bag_path = self.declare_and_get_parameter(
            "bag", "", "The bag's directory, which is numbered if it exists. If empty, drive_<date>_<time>."
        )
        split_mb = self.declare_and_get_parameter(
            "split_mb", 1000, "Size at which a bag continues in a new file.", SPLIT_LIMITS_MB
        )
        min_free_mb = self.declare_and_get_parameter(
            "min_free_mb", 500, "Free disk space at which recording stops.", MIN_FREE_LIMITS_MB
        )
        return BagSession(self._site, bag_path, split_mb, min_free_mb)

    def _subscribe_to_csi(self) -> AdaptiveQosSubscription:
        """Create and return the subscription to `csi`."""
        return AdaptiveQosSubscription(self, Csi, "csi", self._handle_csi)

    def _get_subscriptions(self) -> list[AdaptiveQosSubscription]:
        """Return the subscriptions that currently exist, except that to /tf_static."""
        subscriptions = [self._csi_subscription, self._fix_subscription, self._tf_listener.subscription]
        subscriptions += [pose_subscription.subscription for pose_subscription in self._pose_subscriptions.values()]
        return [subscription for subscription in subscriptions if subscription]

    # Incoming messages

    def _poll_subscriptions(self) -> None:
        """Subscribe to pose topics that have appeared, handle all queued messages, and read the new poses from tf."""
        for pose_subscription in self._pose_subscriptions.values():
            has_subscribed = pose_subscription.try_subscribe()
            if has_subscribed:
                self._run_periodic_checks()  # so that a derived topic is excluded before its first message
        for subscription in self._get_subscriptions():
            subscription.drain_messages()  # after a burst, this costs far less than the executor's dispatch
        self._read_tf_poses()

    def _handle_csi(self, received: ReceivedMessage) -> None:
        """Record the `received` CSI. Unless a UE is configured, record every UE, so that one can be chosen later."""
        is_selected = not self._configured_ue_ids or received.message.ue_id in self._configured_ue_ids
        if self._csi_subscription and is_selected:
            self._csi_timeout.record_input()
            self._record_message(self._csi_subscription.topic, msg.CSI, received)
            self._coverage_publisher.add_csi(get_gnb_name(received.message))

    def _handle_fix(self, received: ReceivedMessage) -> None:
        """Record the `received` fix if it is from this robot's UE."""
        fix = parse_fix_message(received.message)
        is_accepted = self._ue_selector.accept_ue(fix.ue_id, fix.valid)
        if is_accepted:
            self._record_message(self._fix_subscription.topic, msg.FIX, received)
            self._coverage_publisher.add_fix(fix)

    def _score_fix(self, fix: Fix) -> bool:
        """Score `fix` if it is from this robot's UE, and return whether it is."""
        is_accepted = self._ue_selector.accept_ue(fix.ue_id, fix.valid)
        if is_accepted:
            self._score_publisher.add_fix(fix)
        return is_accepted

    def _handle_extra_pose(self, subscription: PoseSubscription, received: ReceivedMessage) -> None:
        """Record the pose `received` by a `subscription` of `pose_topics`. The tracker's pose also adds coverage."""
        self._record_message(subscription.topic, subscription.type_name, received)
        if subscription.topic != self._tracked_pose_topic or not self._session.is_recording:
            return
        pose = parse_planar_pose(received.message)
        if pose is not None:
            self._coverage_publisher.add_pose(PoseSourcePriority.TRACKER, received.message.header.frame_id, pose)

    def _handle_source_pose(self, subscription: PoseSubscription, received: ReceivedMessage) -> None:
        """Record the odometry or reference pose `received` by `subscription`, and use it unless it is excluded."""
        topic = subscription.topic
        self._record_message(topic, subscription.type_name, received)
        stream = self._pose_streams[topic]
        pose = stream.process_message(received.message)
        if stream.history.is_published_by_this_package:
            self._mark_as_derived(topic)
        source = self._selector.classify_source(topic, stream.history, stream.frame)
        if pose is not None and source is not None:
            self._add_source_pose(source, get_stamp_ns(received.message), pose)

    def _read_tf_poses(self) -> None:
        """Use the poses that the tf chain has gained since the last call, or all of them after a backward jump."""
        chain = self._tf_chain
        if chain is None:
            return
        stamps_by_edge_ns = [history.stamp_and_log_time_ns[0] for history in chain.dynamic_histories]
        chain_end_ns = min(stamps_ns[-1] for stamps_ns in stamps_by_edge_ns)  # the latest time that every edge covers
        if chain_end_ns < self._last_tf_stamp_ns - MAX_BACKWARD_JUMP_NS:
            self._last_tf_stamp_ns = -math.inf
        trajectory = chain.compute_trajectory(self._last_tf_stamp_ns)
        source = PoseSource(self._tf_listener.topic, trajectory.frame, PoseSourcePriority.TF)
        for stamp_ns, pose in zip(trajectory.stamp_ns.tolist(), trajectory.pose, strict=True):
            self._add_source_pose(source, stamp_ns, pose)
            self._last_tf_stamp_ns = stamp_ns

    def _add_source_pose(self, source: PoseSource, stamp_ns: int, pose: FloatArray) -> None:
        """Pass the base's `pose` ([3]) at `stamp_ns` to the coverage, and to the score if `source` is selected."""
        is_selected = self._selector.offer_source(source)
        if is_selected:
            self._score_publisher.add_pose(stamp_ns, pose)
        if self._session.is_recording:
            self._coverage_publisher.add_pose(source.priority, source.frame, pose)

    def _record_message(self, topic: str, type_name: str, received: ReceivedMessage) -> None:
        """While recording, write the bytes of `received`, of type `type_name`, to `topic` at the current ROS time."""
        self._session.write_message(topic, type_name, self.get_time_ns(), received.serialized_data)

    def _record_corrections(self, data: bytes) -> None:
        """While recording, write the serialized String `data` with the positioning node's calibration corrections."""
        self._session.write_message(CALIBRATION_TOPIC, msg.STRING, self.get_time_ns(), data, is_latched=True)

    def _record_tf(self, topic: str, data: bytes, is_static: bool) -> None:
        """While recording, write the serialized TFMessage `data` to `topic`, as latched if `is_static`."""
        self._session.write_message(topic, msg.TF, self.get_time_ns(), data, is_latched=is_static)

    # Validation

    def _run_periodic_checks(self) -> None:
        """Validate the pose sources, update the coverage, and stop a recording that has failed."""
        if self._should_check_graph:
            for topic in (self._tf_listener.topic, *self._pose_subscriptions):
                if not self._selector.is_derived(topic) and may_depend_on_fixes(self, topic):
                    self._mark_as_derived(topic)
        self._validate_pose_sources()
        self._coverage_publisher.update_coverage()
        if self._session.has_failed:
            self._stop_recording(STOP_TIMEOUT_S)

    def _validate_pose_sources(self) -> None:
        """Pass the errors of the pose topics and of tf to the selector, and update the usable tf chain."""
        tf_topic = self._tf_listener.topic
        error_by_topic = {topic: stream.get_error_message() for topic, stream in self._pose_streams.items()}
        chain = self._selector.find_tf_chain(self._tf_listener.histories)
        if chain is not None:
            antenna_in_base = np.array(self._site.robot.antenna_in_base)
            reported = ReportedTrajectory(tf_topic, chain.compute_trajectory(), antenna_in_base)
            error_by_topic[tf_topic] = diagnose_pose_stream(reported, chain.dynamic_histories)
        self._selector.set_errors(error_by_topic)

        self._tf_chain = None if self._selector.has_error(tf_topic) else chain
        if self._tf_chain is None:
            self._selector.discard_source(tf_topic)

    def _mark_as_derived(self, topic: str) -> None:
        """Exclude `topic` as ground truth, both for the live score and in the bags."""
        self._selector.mark_as_derived(topic)
        self._session.mark_as_derived(topic)

    # Starting and stopping

    def _handle_start_request(self, _request: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        """Start recording, and put the bag's path or the error into `response`."""
        try:
            response.message = str(self._start_recording())
            response.success = True
        except Refusal as error:
            response.message = str(error)
        return response

    def _handle_stop_request(self, _request: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        """Stop recording, and put the bag's path or the error into `response`."""
        bag = self._session.latest_bag
        if bag is None or not self._session.is_recording:
            response.message = "not recording"
            return response
        self._stop_recording(STOP_TIMEOUT_S)
        suffix = " (still being written)" if bag.is_writing else ""
        response.success = not bag.error_message
        response.message = bag.error_message or f"{bag.path}{suffix}"
        return response

    def _start_recording(self) -> Path:
        """Start a bag with the static transforms received so far, and return its path. Raise Refusal on failure."""
        if self._session.has_failed:
            self._stop_recording(STOP_TIMEOUT_S)
        self._transfer_loss_counts()  # so that earlier losses are not attributed to the new bag
        requested_path = self._session.resolve_path()
        path = self._session.start_recording(requested_path)
        if path != requested_path:
            self.get_logger().warning(f"{requested_path} exists and is left as it is: recording to {path}")

        self._coverage_publisher.reset_coverage()
        if self._csi_subscription is None:
            self._csi_subscription = self._subscribe_to_csi()
        for data in self._tf_listener.static_messages.values():
            self._record_tf(self._tf_listener.static_topic, data, is_static=True)
        return path

    def _stop_recording(self, timeout_s: float | None) -> None:
        """Record the queued messages and close the bag. Wait for the disk up to `timeout_s`, or without limit."""
        for subscription in self._get_subscriptions():
            subscription.drain_messages()
        self._transfer_loss_counts()
        if self._csi_subscription and not self._has_csi_standby:
            self._csi_subscription.close()
            self._csi_subscription = None
        self._session.stop_recording(timeout_s)

    def _transfer_loss_counts(self) -> None:
        """Move the subscriptions' counts of missed messages to the open bag, or discard them if there is none."""
        for subscription in self._get_subscriptions():
            missed_count = subscription.pop_missed_count()
            self._session.count_lost_messages(subscription.topic, missed_count)

    # Diagnostics

    def _get_bag_status(self) -> NodeStatus:
        """Return the state of the recording, with the latest bag's message counts."""
        bag = self._session.latest_bag
        if bag is None:
            return NodeStatus(DiagnosticLevel.OK, "not recording")
        self._transfer_loss_counts()
        has_new_drops = self._session.poll_new_drops()
        values = {"bag": bag.path, "written": bag.written_count, "dropped": bag.dropped_count}
        if bag.error_message:
            return NodeStatus(DiagnosticLevel.ERROR, f"recording stopped: {bag.error_message}", values)
        if not self._session.is_recording:
            return NodeStatus(DiagnosticLevel.OK, "not recording", values)
        if has_new_drops:
            message = f"recording to {bag.path} drops messages: the disk or the network is too slow"
            return NodeStatus(DiagnosticLevel.WARN, message, values)
        if self._csi_subscription and self._csi_timeout.has_expired():
            message = f"recording to {bag.path}, but no CSI arrives on {self._csi_subscription.topic}"
            return NodeStatus(DiagnosticLevel.WARN, message, values)
        return NodeStatus(DiagnosticLevel.OK, f"recording to {bag.path}", values)

    def _get_warning_messages(self) -> list[str]:
        """Return a message for each pose topic that cannot be used, and for an ambiguous UE."""
        selector = self._selector
        tf_topic = self._tf_listener.topic
        messages = [
            f"{topic} depends on the 5G fixes, so nothing is scored against it"
            for topic in sorted(self._pose_streams)
            if topic != tf_topic and selector.is_derived(topic)
        ]
        if selector.is_tf_declared_reference and self._tf_chain is None and not selector.has_error(tf_topic):
            messages.append("tf has no chain from the map to the base, or the chain depends on the 5G fixes")
        messages += selector.error_messages
        for topic, pose_subscription in self._pose_subscriptions.items():
            if pose_subscription.type_name and pose_subscription.subscription is None:
                supported_types = ", ".join(POSE_MESSAGE_TYPES)
                messages.append(f"{topic} is a {pose_subscription.type_name}, but must be one of {supported_types}")
        if ambiguity_message := self._ue_selector.ambiguity_message:
            messages.append(ambiguity_message)
        return messages


def main() -> None:
    """Run the recorder node."""
    run_node(RecorderNode)
