"""The inputs of the bundled robot_localization EKF other than the fixes, and its map to odom transform."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseWithCovarianceStamped, TwistWithCovarianceStamped
from nav_msgs.msg import Odometry
from rclpy.task import Future
from std_msgs.msg import UInt8
from std_srvs.srv import Empty

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import Refusal
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.site import Site
from nr_positioning.localization.ekf_adapter.ekf_state import (
    MAX_INPUT_VARIANCE,
    MAX_STAMP_LEAD_NS,
    EkfInitializer,
    EkfState,
    is_ekf_initialized,
    is_stamp_in_window,
    limit_covariance,
)
from nr_positioning.localization.ekf_adapter.position_converter import BasePositionConverter, ConversionOutcome
from nr_positioning.localization.ekf_adapter.tracker_coupling import TrackerCoupling
from nr_positioning.localization.ekf_adapter.twist_converter import OdometryTwist, OdometryTwistConverter
from nr_positioning.localization.models.odometry_model import INITIAL_NOISE_LEVEL, ODOMETRY_NOISE_LEVELS
from nr_positioning.ros.base_pose.ekf_lifecycle import FILTER_NODE_NAME, FilterLifecycle
from nr_positioning.ros.common.conversions import (
    COVARIANCE_SHAPE,
    PLANAR_INDICES,
    create_header,
    create_pose_message,
    get_stamp_ns,
    parse_initial_pose,
    parse_pose_with_covariance,
)
from nr_positioning.ros.common.input_timeout import INPUT_TIMEOUT_S, InputTimeout
from nr_positioning.ros.common.map_transform import MapTransformPublisher
from nr_positioning.ros.common.node import LATCHED_QOS, BaseNode
from nr_positioning.ros.common.pose_stream import BasePoseStream
from nr_positioning.ros.common.subscription import AdaptiveQosSubscription, ReceivedMessage
from nr_positioning.ros.common.tf_listener import TfListener

# The limits of the EKF's inputs. All values are assumed.
STEP_HISTORY_LENGTH = 64  # ends of twists; enough for the oldest fix that the EKF accepts
MAX_VELOCITY = 1e3  # m/s or rad/s; a message with a larger value is corrupt
UNUSED_AXIS_VARIANCE = 1.0  # of the twist's z, roll and pitch rates, which the EKF is configured to ignore


class EkfClient:
    """Initializes and resets the EKF from `node`, and sends it the odometry as twists, and the tracker's poses.

    The EKF receives no measurement before an initial pose with a heading, so it cannot publish a wrong pose until then.
    Its latest output is read from `converter`. `check_clock` is called before each message is handled, and must call
    `handle_clock_jump` if the clock has jumped backwards. `publish_pose` takes a stamp and a measurement for the EKF.
    Unless `transform_tolerance_s` is None, the EKF's output is also published as the map to odom transform.

    The EKF is configured never to extrapolate, so its outputs have the odometry's stamps, and stop when that stops.
    """

    def __init__(
        self,
        node: BaseNode,
        site: Site,
        converter: BasePositionConverter,
        check_clock: Callable[[], None],
        publish_pose: Callable[[int, PoseWithCovariance2D], None],
        transform_tolerance_s: float | None,
    ) -> None:
        self.initialization_count = 0  # of initial poses sent
        self._node = node
        self._frames = site.frames
        self._converter = converter
        self._check_clock = check_clock
        self._publish_pose = publish_pose
        self._coupling = TrackerCoupling()
        self._step_ends_ns: deque[int] = deque(maxlen=STEP_HISTORY_LENGTH)
        self._odometry_noise = ODOMETRY_NOISE_LEVELS[INITIAL_NOISE_LEVEL]
        self._twist_converter = OdometryTwistConverter()
        self._initializer = EkfInitializer()
        self._odometry_timeout = InputTimeout(INPUT_TIMEOUT_S)
        self._is_sending_twists = False
        self._needs_reset = False
        self._reset_response: Future | None = None

        self._twist_publisher = node.create_reliable_publisher(TwistWithCovarianceStamped, "fused/twist")
        self._set_pose_publisher = node.create_reliable_publisher(PoseWithCovarianceStamped, "fused/set_pose")
        self._reset_client = node.create_client(Empty, "fused/reset")
        self._lifecycle = FilterLifecycle(node, self._suspend_inputs)
        self._odometry_subscription = AdaptiveQosSubscription(node, Odometry, "odom", self._handle_odometry)
        tf_listener = TfListener(node)
        self._odometry_stream = BasePoseStream(self._odometry_subscription.topic, site, tf_listener, is_odometry=True)
        self._transform_publisher: MapTransformPublisher | None = None
        if transform_tolerance_s is not None:
            self._transform_publisher = MapTransformPublisher(
                node, site.frames, tf_listener, self._odometry_stream, transform_tolerance_s
            )
        self._initial_pose_subscription = AdaptiveQosSubscription(
            node, PoseWithCovarianceStamped, "initialpose", self._handle_initial_pose
        )
        AdaptiveQosSubscription(node, PoseWithCovarianceStamped, "nr_tracked_pose", self._handle_tracked_pose)
        node.create_subscription(UInt8, "nr_wheel_noise", self._handle_noise_level, LATCHED_QOS)

    @property
    def is_following_tracker(self) -> bool:
        """Whether the EKF gets the tracker's poses, in place of the fixes."""
        return self._coupling.is_active

    def find_nearest_step_end(self, stamp_ns: int) -> int | None:
        """Return the end of a recent twist that is nearest to `stamp_ns`, or None if no twist has been sent.

        A measurement at any other stamp would make the EKF extrapolate, and add its velocity's process noise.
        """
        return min(self._step_ends_ns, key=lambda end_ns: abs(end_ns - stamp_ns), default=None)

    def publish_transform(self, output: EkfState) -> None:
        """Publish map to odom for the EKF's `output`, if requested, unless the tracker is lost or contradicts it."""
        is_supported = not self._coupling.is_active or self._coupling.has_recent_agreement(output.stamp_ns)
        if self._transform_publisher and is_ekf_initialized(output) and is_supported:
            self._transform_publisher.publish_transform(output.stamp_ns, output.pose)

    def get_error_message(self) -> str:
        """Return why the requested map to odom transform is not published, or ""."""
        return self._transform_publisher.get_error_message() if self._transform_publisher else ""

    def handle_clock_jump(self) -> None:
        """Discard all state, and schedule a reset of the EKF, which drops measurements older than its last one."""
        self._twist_converter = OdometryTwistConverter()
        self._initializer = EkfInitializer()
        self._coupling = TrackerCoupling()
        self._step_ends_ns.clear()
        self._is_sending_twists = False
        self._needs_reset = True
        self._reset_response = None

    def get_warning_message(self) -> str:
        """Return the first reason why the EKF is not running or its transform does not reach the robot, or ""."""
        if odometry_error := self._odometry_stream.get_error_message():
            return odometry_error
        if self._odometry_timeout.has_expired():
            topic = self._odometry_subscription.topic
            return f"no odometry is arriving on {topic}, or its stamps are not on this clock"
        if state := self._lifecycle.inactive_state:
            return f"the lifecycle state of {FILTER_NODE_NAME} is {state!r}, not 'active': see its log"
        if not self._set_pose_publisher.get_subscription_count():
            return f"no filter subscribes to {self._set_pose_publisher.topic_name}"
        if not is_ekf_initialized(self._get_ekf_state(self._node.get_time_ns())):
            topic = self._initial_pose_subscription.topic
            return f"the filter has no initial pose: drive a few metres with a turn, or publish {topic}"
        if self._coupling.is_active and not self._coupling.has_recent_agreement(self._step_ends_ns[-1]):
            return "the tracker has no pose, or contradicts the filter: see its diagnostics"
        return self._transform_publisher.get_warning_message() if self._transform_publisher else ""

    def _get_ekf_state(self, stamp_ns: int) -> EkfState | None:
        """Return the state of the EKF at `stamp_ns`, or None if it has no recent output."""
        return self._converter.ekf_state_buffer.get_state(stamp_ns)

    def _suspend_inputs(self) -> None:
        """Stop twists and fixes until the next initial pose, because deactivation resets the EKF to the origin."""
        self._is_sending_twists = False
        self._converter.reset_state()

    def _handle_odometry(self, received: ReceivedMessage) -> None:
        """Convert the `received` odometry pose to a twist, and publish that once the EKF is initialized."""
        self._check_clock()
        pose = self._odometry_stream.process_message(received.message)
        stamp_ns = get_stamp_ns(received.message)
        if pose is None or not is_stamp_in_window(stamp_ns, self._node.get_time_ns()):
            return
        if self._transform_publisher:
            self._transform_publisher.add_odometry(stamp_ns)
        ekf_state = self._get_ekf_state(stamp_ns)
        if is_ekf_initialized(ekf_state):  # also if another node has set its pose, or this node has restarted
            self._is_sending_twists = True
        if twist := self._twist_converter.convert_pose(stamp_ns, pose, self._odometry_noise, ekf_state):
            self._odometry_timeout.record_input()
            self._initializer.add_odometry_step(twist.displacement)
            if self._is_sending_twists:
                self._publish_step(twist)
        self._update_initialization()

    def _publish_step(self, twist: OdometryTwist) -> None:
        """Publish `twist` at its start, and again without information at its end, so that the EKF predicts to there."""
        duration_s = (twist.end_stamp_ns - twist.stamp_ns) / 1e9
        covariance = np.diag(twist.variance) + self._coupling.compute_velocity_covariance(duration_s)
        self._publish_twist(twist.stamp_ns, twist.velocity, limit_covariance(covariance))
        self._publish_twist(twist.end_stamp_ns, twist.velocity, MAX_INPUT_VARIANCE * np.eye(3))
        self._step_ends_ns.append(twist.end_stamp_ns)

    def _publish_twist(self, stamp_ns: int, velocity: FloatArray, covariance: FloatArray) -> None:
        """Publish the base's `velocity`, [3] forward, left and yaw rate, at `stamp_ns` with `covariance`, [3, 3]."""
        message = TwistWithCovarianceStamped(header=create_header(stamp_ns, self._frames.base))
        twist = message.twist.twist
        twist.linear.x, twist.linear.y, twist.angular.z = velocity.tolist()
        full_covariance = UNUSED_AXIS_VARIANCE * np.eye(*COVARIANCE_SHAPE)  # x, y, z, roll, pitch, yaw
        full_covariance[np.ix_(PLANAR_INDICES, PLANAR_INDICES)] = covariance
        message.twist.covariance = full_covariance.ravel()
        self._twist_publisher.publish(message)

    def _handle_initial_pose(self, received: ReceivedMessage) -> None:
        """Initialize the EKF at the `received` pose, or log why that pose is invalid.

        The EKF never gets its stamp, because a stamp from another clock would make it drop every measurement.
        While a tracker is active, a pose whose std reaches the convergence limits is ignored: the tracker receives it
        too, and its output then initializes the EKF.
        """
        self._check_clock()
        try:
            initial = parse_initial_pose(received.message, self._initial_pose_subscription.topic, self._frames.map)
        except Refusal as error:
            self._node.get_logger().warning(str(error))
            return
        initial_state = EkfState(initial.pose, initial.covariance, self._node.get_time_ns(), velocity=np.zeros(3))
        if self._coupling.is_active and initial_state.normalized_std >= 1:
            return
        self._initializer.set_initial_pose(initial_state)
        self._update_initialization()

    def _handle_tracked_pose(self, received: ReceivedMessage) -> None:
        """Send the tracker's `received` pose to the EKF, as a measurement or, if it needs one, as an initial pose."""
        self._check_clock()
        if received.message.header.frame_id != self._frames.map:
            return
        tracked_state = parse_ekf_state(received.message)
        if tracked_state is None or not is_stamp_in_window(tracked_state.stamp_ns, self._node.get_time_ns()):
            return
        self._odometry_subscription.drain_messages()  # the twist that leads to this pose must precede it
        ekf_state = self._get_ekf_state(tracked_state.stamp_ns)
        is_covered_by_twists = bool(self._step_ends_ns) and tracked_state.stamp_ns <= self._step_ends_ns[-1]
        if ekf_state and is_ekf_initialized(ekf_state) and is_covered_by_twists:
            measurement = self._coupling.convert_pose(tracked_state, ekf_state)
            if measurement:
                self._publish_pose(tracked_state.stamp_ns, measurement)
                self._converter.outcome_counts[ConversionOutcome.PUBLISHED] += 1
        self._initializer.add_tracker_pose(tracked_state, ekf_state)
        self._update_initialization()

    def _handle_noise_level(self, level: UInt8) -> None:
        """Use the tracker's `level`, an index into ODOMETRY_NOISE_LEVELS, for the variance of later twists."""
        self._odometry_noise = ODOMETRY_NOISE_LEVELS[min(level.data, len(ODOMETRY_NOISE_LEVELS) - 1)]

    def _update_initialization(self) -> None:
        """Complete any scheduled reset, and then send a pending initial pose if the EKF is ready for it."""
        if self._needs_reset:
            self._poll_reset()
        now_ns = self._node.get_time_ns()
        is_ekf_ready = (
            not self._needs_reset
            and not self._lifecycle.inactive_state
            and self._set_pose_publisher.get_subscription_count() > 0
        )
        if not is_ekf_ready or now_ns == 0:  # 0: simulated time has not started
            return
        initial = self._initializer.poll_initial_pose(now_ns, self._get_ekf_state(now_ns))
        if initial is None:
            return
        initial = self._twist_converter.propagate_state(initial)  # the tracker lags most while it searches

        # The EKF drops measurements that are older than its initial pose, so back-date it for the twist in progress.
        stamp_ns = max(now_ns - MAX_STAMP_LEAD_NS, 0)
        message = create_pose_message(stamp_ns, self._frames.map, initial.pose[:2], initial.covariance, initial.pose[2])
        self._set_pose_publisher.publish(message)
        self._converter.reset_state()
        self._is_sending_twists = True
        self.initialization_count += 1

    def _poll_reset(self) -> None:
        """Call the EKF's reset service once it is available, and clear `_needs_reset` when it has responded."""
        if self._reset_response is None and self._reset_client.service_is_ready():
            self._reset_response = self._reset_client.call_async(Empty.Request())
        if self._reset_response is not None and self._reset_response.done():
            self._needs_reset = False


def parse_ekf_state(message: Any) -> EkfState | None:
    """Convert `message`, an Odometry or a PoseWithCovarianceStamped, or return None if its values are invalid.

    The velocity is zero for a message without a twist.
    """
    velocity = np.zeros(3)
    if isinstance(message, Odometry):
        twist = message.twist.twist
        velocity = np.array([twist.linear.x, twist.linear.y, twist.angular.z])
    parsed = parse_pose_with_covariance(message)
    if parsed is None or not (abs(velocity) < MAX_VELOCITY).all():
        return None
    return EkfState(parsed.pose, parsed.covariance, get_stamp_ns(message), velocity)
