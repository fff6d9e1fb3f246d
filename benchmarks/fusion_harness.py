"""Run ekf_node with this package's nodes on a simulated clock, which advances as soon as the filter has published."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import rclpy
from ament_index_python import get_package_prefix
from geometry_msgs.msg import PoseWithCovarianceStamped, TwistWithCovarianceStamped
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Fix as FixMessage
from nr_positioning_msgs.msg import Measurement
from rclpy.context import Context
from rclpy.executors import SingleThreadedExecutor
from rclpy.impl.logging_severity import LoggingSeverity
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.task import Future
from rosgraph_msgs.msg import Clock

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.ekf_adapter.ekf_state import EkfState, is_ekf_initialized
from nr_positioning.ros.base_pose.ekf_client import parse_ekf_state
from nr_positioning.ros.base_pose.node import BasePoseNode
from nr_positioning.ros.common.conversions import (
    create_fix_message,
    create_header,
    create_measurement_message,
    create_pose_message,
    get_stamp_ns,
    set_pose,
)
from nr_positioning.ros.tracker import TrackerNode

EKF_CONFIG_PATH = Path(__file__).parents[1] / "config/ekf_node.yaml"
INPUT_MESSAGE_TYPES = {
    "clock": Clock,
    "nr_measurement": Measurement,
    "nr_fix": FixMessage,
    "odom": Odometry,
    "initialpose": PoseWithCovarianceStamped,
}
QUEUE_DEPTH = 100
TICK_NS = 50_000_000
TRAILING_TICK_COUNT = 3  # after the last event, so that the filter publishes its effect
LATENCY_NS = 20_000_000  # of fixes and odometry; delivery at the next tick adds to it
CONNECTION_TIMEOUT_S = 60.0
# The filter's timer may fire before it has read a twist, so the clock advances in small steps until it has published.
FILTER_PERIOD_NS = 1_000_000
OUTPUT_TIMEOUTS_S = (0.002, 0.004, 0.008, 0.016, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0)  # after each of those steps
SPIN_TIMEOUT_S = 0.05
CALLBACK_SPIN_DURATION_S = 0.1


@dataclass(frozen=True)
class MessageEvent:
    """A message to publish when the simulated clock reaches `arrival_ns`."""

    arrival_ns: int
    topic: str
    message: Any


def create_fix_events(fixes: Iterable[Fix], latency_ns: int = LATENCY_NS) -> list[MessageEvent]:
    """Create events for `fixes`, each arriving `latency_ns` after its stamp."""
    events = []
    for fix in fixes:
        if fix.paths:
            events.append(MessageEvent(fix.stamp_ns + latency_ns, "nr_measurement", create_measurement_message(fix)))
        events.append(MessageEvent(fix.stamp_ns + latency_ns, "nr_fix", create_fix_message(fix)))
    return events


def create_odometry_events(odometry: Trajectory) -> list[MessageEvent]:
    """Create events for the poses of `odometry`, with neither a twist nor a covariance."""
    events = []
    for stamp_ns, pose in zip(odometry.stamp_ns.tolist(), odometry.pose, strict=True):
        message = Odometry(header=create_header(stamp_ns, "odom"), child_frame_id="base_link")
        set_pose(message.pose.pose, pose[:2], pose[2])
        events.append(MessageEvent(stamp_ns + LATENCY_NS, "odom", message))
    return events


def create_initial_pose_event(arrival_ns: int, pose: FloatArray) -> MessageEvent:
    """Create an event at `arrival_ns` for `pose` (x, y, yaw), without stamp or covariance, as from `ros2 topic pub`."""
    return MessageEvent(arrival_ns, "initialpose", create_pose_message(0, "map", pose[:2], np.zeros((3, 3)), pose[2]))


class EventPlayer:
    """Publishes the simulated clock and `MessageEvent`s from `node`, on the topics of `message_types`."""

    def __init__(self, node: Node, message_types: Mapping[str, Any] = INPUT_MESSAGE_TYPES) -> None:
        self.publishers = {
            topic: node.create_publisher(message_type, topic, QUEUE_DEPTH)
            for topic, message_type in message_types.items()
        }

    def publish_clock(self, now_ns: int) -> None:
        """Set the simulated clock to `now_ns`."""
        self.publishers["clock"].publish(Clock(clock=create_header(now_ns, "").stamp))

    def publish_due_events(self, pending_events: deque[MessageEvent], now_ns: int) -> None:
        """Publish and remove those of `pending_events`, which are in order of arrival, that arrive by `now_ns`."""
        while pending_events and pending_events[0].arrival_ns <= now_ns:
            event = pending_events.popleft()
            self.publishers[event.topic].publish(event.message)


class FusionHarness:
    """A context manager for the nodes that fuse:=true launches, with the site file `site`.

    ekf_node runs as a subprocess. base_pose runs in this process, as does the tracker if `track` is set, with the site
    model at `model`. `tracked_poses` collects the tracker's output.
    """

    def __init__(self, site: Path, track: bool = True, model: Path | None = None) -> None:
        self._context = Context()
        rclpy.init(args=[], context=self._context)
        self._namespace = f"/harness_{os.getpid()}_{time.monotonic_ns()}"
        self._clock_topic = f"{self._namespace}/clock"

        self._package_executor = SingleThreadedExecutor(context=self._context)
        self.base_pose_node = self._create_package_node(BasePoseNode, site=str(site), drive_filter=True)
        self._package_nodes = [self.base_pose_node]
        if track:
            self._package_nodes.append(self._create_package_node(TrackerNode, site=str(site), model=str(model or "")))

        self._harness_node = rclpy.create_node("harness", context=self._context, namespace=self._namespace)
        self._harness_executor = SingleThreadedExecutor(context=self._context)
        self._harness_executor.add_node(self._harness_node)
        self._player = EventPlayer(self._harness_node)
        self._outputs: list[EkfState] = []
        self._output_subscription = self._harness_node.create_subscription(
            Odometry, "fused/odometry", self._record_output, QUEUE_DEPTH
        )
        self.tracked_poses: list[EkfState] = []
        self._harness_node.create_subscription(
            PoseWithCovarianceStamped, "nr_tracked_pose", self._record_tracked_pose, QUEUE_DEPTH
        )
        self._awaited_stamp_ns: int | None = None  # of the last twist, until the filter has published for it
        self._harness_node.create_subscription(
            TwistWithCovarianceStamped, "fused/twist", self._record_twist, QUEUE_DEPTH
        )
        self._filter_process = self._start_filter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._filter_process.kill()
        self._filter_process.wait()
        for node in (*self._package_nodes, self._harness_node):
            node.destroy_node()
        rclpy.shutdown(context=self._context)

    def replay_events(self, events: Sequence[MessageEvent], tick_ns: int = TICK_NS) -> list[EkfState]:
        """Publish `events` while advancing the clock in steps of `tick_ns`, and return the filter's outputs.

        An initialized filter publishes once per twist. A further call with earlier events rewinds the clock.
        """
        pending_events = deque(sorted(events, key=lambda event: event.arrival_ns))
        start_ns = pending_events[0].arrival_ns
        end_ns = pending_events[-1].arrival_ns + TRAILING_TICK_COUNT * tick_ns
        self._wait_for_filter(start_ns - tick_ns)
        self._outputs = []
        for now_ns in range(start_ns, end_ns, tick_ns):
            self._player.publish_clock(now_ns)
            self._dispatch_messages()
            self._player.publish_due_events(pending_events, now_ns)
            self._dispatch_messages()
            self._wait_for_output(now_ns)
        return self._outputs

    def _create_package_node(self, node_class: Any, **parameters: Any) -> Any:
        """Create a `node_class` with `parameters`, in the harness's namespace and on its clock."""
        overrides = [Parameter(name, value=value) for name, value in {**parameters, "use_sim_time": True}.items()]
        remapping = ["--ros-args", "-r", f"/clock:={self._clock_topic}"]
        node = node_class(
            context=self._context, namespace=self._namespace, cli_args=remapping, parameter_overrides=overrides
        )
        node.get_logger().set_level(LoggingSeverity.ERROR)
        self._package_executor.add_node(node)
        return node

    def _start_filter(self) -> subprocess.Popen[bytes]:
        """Start ekf_node in the harness's namespace and on its clock."""
        remappings = {
            "__ns": self._namespace,
            "__node": "fused_filter",
            "/clock": self._clock_topic,
            "odometry/filtered": "fused/odometry",
            "set_pose": "fused/set_pose",
            "reset": "fused/reset",
        }
        command = [f"{get_package_prefix('robot_localization')}/lib/robot_localization/ekf_node", "--ros-args"]
        command += ["--params-file", str(EKF_CONFIG_PATH), "-p", "use_sim_time:=true", "--log-level", "fatal"]
        command += ["-p", f"frequency:={1e9 / FILTER_PERIOD_NS}"]
        for source, target in remappings.items():
            command += ["-r", f"{source}:={target}"]
        return subprocess.Popen(command)

    def _wait_for_filter(self, clock_ns: int) -> None:
        """Spin until the filter is connected. A lifecycle filter needs a clock, here `clock_ns`, to activate."""
        deadline_s = time.monotonic() + CONNECTION_TIMEOUT_S
        while not self._is_connected():
            assert time.monotonic() < deadline_s, f"ekf_node did not connect within {CONNECTION_TIMEOUT_S} s"
            self._player.publish_clock(clock_ns)
            self._harness_executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)
            self._spin_package_nodes()
        self._spin_package_nodes()

    def _spin_package_nodes(self) -> None:
        """Run the package nodes' timers and service responses for CALLBACK_SPIN_DURATION_S."""
        self._package_executor.spin_until_future_complete(Future(), timeout_sec=CALLBACK_SPIN_DURATION_S)

    def _is_connected(self) -> bool:
        """Return whether all topics have matched, including the filter's subscription to the clock."""
        publishers = [
            publisher for publisher in self.base_pose_node.publishers if self._namespace in publisher.topic_name
        ]
        (twist_publisher,) = (publisher for publisher in publishers if publisher.topic_name.endswith("/fused/twist"))
        publishers += self._player.publishers.values()
        # Each package node subscribes to the clock too, so the filter's subscription is one more than theirs.
        return (
            all(publisher.get_subscription_count() for publisher in publishers)
            and twist_publisher.get_subscription_count() > 1  # the harness is one of them
            and self._player.publishers["clock"].get_subscription_count() > len(self._package_nodes)
            and self._output_subscription.get_publisher_count() > 0
        )

    def _wait_for_output(self, now_ns: int) -> None:
        """Advance the clock from `now_ns` by periods of the filter, until that has published for the last twist."""
        if self._awaited_stamp_ns is None:
            self._package_executor.spin_once(timeout_sec=0)  # receives the response of the reset service
        for step_count, timeout_s in enumerate(OUTPUT_TIMEOUTS_S, start=1):
            if self._awaited_stamp_ns is None:
                break
            self._player.publish_clock(now_ns + step_count * FILTER_PERIOD_NS)
            self._harness_executor.spin_once(timeout_sec=timeout_s)
            self._dispatch_messages()
        self._awaited_stamp_ns = None

    def _dispatch_messages(self) -> None:
        """Call the package nodes' subscription callbacks directly, at a tenth of the executor's cost.

        Each callback gets all its queued messages. The tracker goes first, so that base_pose receives its output in the
        same call.
        """
        for node in (*reversed(self._package_nodes), self._harness_node):
            for subscription in node.subscriptions:
                with subscription.handle:
                    while received := subscription.handle.take_message(subscription.msg_type, subscription.raw):
                        message, message_info = received
                        if subscription.raw:  # this package's raw callbacks also take the message info
                            subscription.callback(message, message_info)
                        else:
                            subscription.callback(message)

    def _record_twist(self, message: TwistWithCovarianceStamped) -> None:
        self._awaited_stamp_ns = get_stamp_ns(message)

    def _record_tracked_pose(self, message: PoseWithCovarianceStamped) -> None:
        tracked_pose = parse_ekf_state(message)
        assert tracked_pose, "the tracker's pose is not finite, or its covariance is invalid"
        self.tracked_poses.append(tracked_pose)

    def _record_output(self, message: Odometry) -> None:
        """Store the filter's output `message` if the filter is initialized."""
        output = parse_ekf_state(message)
        assert output, "the filter's output is not finite, or its covariance is invalid"
        if self._awaited_stamp_ns is not None and output.stamp_ns >= self._awaited_stamp_ns:
            self._awaited_stamp_ns = None
        if is_ekf_initialized(output):
            self._outputs.append(output)
