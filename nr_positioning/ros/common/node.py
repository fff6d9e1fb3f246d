"""The base class and the main loop of every node: validated parameters, diagnostics, start-up and shutdown."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, cast

import rclpy
import rclpy.node
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.clock import Clock
from rclpy.clock_type import ClockType
from rclpy.event_handler import PublisherEventCallbacks
from rclpy.exceptions import ParameterException
from rclpy.executors import SingleThreadedExecutor
from rclpy.logging import get_logger
from rclpy.publisher import Publisher
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rclpy.utilities import try_shutdown
from threadpoolctl import threadpool_limits

from nr_positioning.core.errors import ConfigurationError, Refusal
from nr_positioning.core.site import Site
from nr_positioning.ros.common.argument_validation import validate_ros_arguments
from nr_positioning.ros.common.subscription import QOS_DEPTH
from nr_positioning.site_file import read_site

DIAGNOSTICS_PERIOD_S = 1.0  # Assumed.
DIAGNOSTICS_QOS_DEPTH = 10  # Assumed.
LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)  # late subscribers get the last message
SIGNAL_POLL_PERIOD_S = 0.25  # The longest delay of an idle node's shutdown. Assumed.
SHUTDOWN_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DESCRIPTION_BY_TYPE = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string, in quotes",
    list: "a list",
}


class DiagnosticLevel(Enum):
    """The levels of diagnostic_msgs/DiagnosticStatus. A larger value is more severe."""

    OK = DiagnosticStatus.OK
    WARN = DiagnosticStatus.WARN
    ERROR = DiagnosticStatus.ERROR


@dataclass(frozen=True)
class NodeStatus:
    """A node's entry in /diagnostics. Every change of `message` is logged, so counters belong in `values`."""

    level: DiagnosticLevel
    message: str
    values: Mapping[str, object] = field(default_factory=dict)


class BaseNode(rclpy.node.Node):
    """A node with validated parameters that publishes its status on /diagnostics.

    A subclass passes its `**options` on to rclpy, raises Refusal if it cannot start, and implements `status`.
    """

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self.is_finished = False  # a subclass sets this to make `run_node` return
        self._last_logged_message = ""
        self._diagnostics_publisher = self.create_publisher(DiagnosticArray, "/diagnostics", DIAGNOSTICS_QOS_DEPTH)
        self.create_steady_timer(DIAGNOSTICS_PERIOD_S, self._publish_diagnostics)

    def status(self) -> NodeStatus:
        """Return the node's current status. It is called every DIAGNOSTICS_PERIOD_S."""
        raise NotImplementedError

    def close(self) -> None:
        """Release files, sockets and threads. It is called once, while the node can still publish and log."""

    def declare_and_get_parameter[Value: (bool, int, float, str, list[str])](
        self,
        name: str,
        default: Value,
        description: str,
        limits: tuple[float, float] | None = None,
        choices: Collection[str] = (),
        is_writable: bool = False,
    ) -> Value:
        """Declare the parameter `name` with its `description`, read-only unless `is_writable`, and return its value.

        Raise Refusal unless the value has the type of `default`, lies within the inclusive `limits` and is among
        `choices`. Unlike rclpy, accept an integer for a float.
        """
        value_type: Any = type(default)
        value = self._parameter_overrides[name].value if name in self._parameter_overrides else default
        if value_type is float and type(value) is int:
            value = float(value)

        is_unexpected_bool = isinstance(value, bool) and value_type is not bool  # bool is a subclass of int
        if not isinstance(value, value_type) or is_unexpected_bool:
            raise ConfigurationError(
                f"parameter {name} is {value!r}, but must be {_DESCRIPTION_BY_TYPE[value_type]}", parameter=name
            )
        if limits and not limits[0] <= value <= limits[1]:
            raise ConfigurationError(
                f"parameter {name} is {value}, but must lie between {limits[0]} and {limits[1]}", parameter=name
            )
        if choices and value not in choices:
            raise ConfigurationError(
                f"parameter {name} is {value!r}, but must be one of {', '.join(choices)}", parameter=name
            )

        descriptor = ParameterDescriptor(
            description=description, additional_constraints=" | ".join(choices), read_only=not is_writable
        )
        if limits:
            minimum, maximum = limits
            if value_type is int:
                descriptor.integer_range = [IntegerRange(from_value=int(minimum), to_value=int(maximum))]
            else:
                float_range = FloatingPointRange(from_value=float(minimum), to_value=float(maximum))
                descriptor.floating_point_range = [float_range]
        self.declare_parameter(name, value, descriptor, ignore_override=True)
        return cast(Value, value)

    def load_site(self) -> Site:
        """Declare the parameter `site` and read the file that it names. If it is empty, return the default site."""
        path = self.declare_and_get_parameter(
            "site", "", "Path of the site file. Without it, fixes have angles but no positions."
        )
        return read_site(path) if path else Site()

    def find_unknown_parameters(self) -> list[str]:
        """Return the names of the parameters that were set but never declared, such as misspelt names."""
        return sorted(name for name in self._parameter_overrides if not self.has_parameter(name))

    def create_reliable_publisher(self, message_type: Any, topic: str, qos: QoSProfile | int = QOS_DEPTH) -> Publisher:
        """Create a reliable publisher of `message_type` on `topic`, with the profile or the queue depth `qos`.

        It has no default QoS event handler, because the executor would poll that for every publisher of a fleet.
        """
        event_callbacks = PublisherEventCallbacks(use_default_callbacks=False)
        return self.create_publisher(message_type, topic, qos, event_callbacks=event_callbacks)

    def resolve_robot_topic(self, namespace: str, name: str) -> str:
        """Apply this node's remapping to the topic `name`, and move the result into a robot's `namespace`.

        For example, with nr_pose remapped to radio/pose, ("tug", "nr_pose") gives /tug/radio/pose.
        """
        node_prefix = self.get_namespace().rstrip("/") + "/"
        relative_name = self.resolve_topic_name(name).removeprefix(node_prefix).lstrip("/")
        return f"/{namespace.strip('/')}/{relative_name}".replace("//", "/")

    def resolve_state_path(self, configured_path: str, file_name: str) -> Path:
        """Return `configured_path`, or if it is empty, $ROS_HOME/nr_positioning/<namespace>/`file_name`."""
        ros_home = os.environ.get("ROS_HOME", "~/.ros")
        default_path = Path(ros_home, "nr_positioning", self.get_namespace().strip("/"), file_name)
        return Path(configured_path or default_path).expanduser()

    def create_steady_timer(self, period_s: float, callback: Callable[[], object]) -> None:
        """Call `callback` every `period_s` of steady time, also while simulated time is paused or jumps."""
        self.create_timer(period_s, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def get_time_ns(self) -> int:
        """Return the ROS time. With use_sim_time, it is 0 until the first /clock message."""
        return int(self.get_clock().now().nanoseconds)

    def _publish_diagnostics(self) -> None:
        """Publish the node's status, and log its message if that has changed."""
        status = self.status()
        if status.message != self._last_logged_message:
            self._last_logged_message = status.message
            if status.level is DiagnosticLevel.OK:
                self.get_logger().info(status.message)
            else:
                self.get_logger().warning(status.message)
        entry = DiagnosticStatus(
            level=status.level.value,
            name=self.get_fully_qualified_name(),
            message=status.message,
            hardware_id="nr_positioning",
            values=[KeyValue(key=key, value=str(value)) for key, value in status.values.items()],
        )
        diagnostics = DiagnosticArray(status=[entry])
        diagnostics.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics_publisher.publish(diagnostics)


def run_node(node_class: Callable[[], BaseNode]) -> None:
    """Create a `node_class`, and spin it until it finishes or the process receives SIGINT or SIGTERM.

    On a Refusal or an invalid parameter, log one line and exit with status 1.
    """
    # These handlers replace rclpy's, which would shut down the context in the middle of a callback.
    received_signals: list[int] = []
    for signal_number in SHUTDOWN_SIGNALS:
        signal.signal(signal_number, lambda number, _frame: received_signals.append(number))
    threadpool_limits(1)
    try:
        validate_ros_arguments(sys.argv)
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        node = node_class()
        if unknown_names := node.find_unknown_parameters():
            node.get_logger().warning(f"ignoring unknown parameters: {', '.join(unknown_names)}")
        node.create_steady_timer(SIGNAL_POLL_PERIOD_S, lambda: None)  # signal handlers run only when the executor wakes
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        gc.freeze()  # a garbage collection that scans the libraries' objects would stall the callbacks
        try:
            while not received_signals and not node.is_finished:
                executor.spin_once()
        finally:
            for signal_number in SHUTDOWN_SIGNALS:  # ros2 launch forwards the terminal's Ctrl-C, so it arrives twice
                signal.signal(signal_number, signal.SIG_IGN)
            node.close()
            node.destroy_node()
    except (Refusal, ParameterException) as error:  # rclpy raises the latter for an invalid use_sim_time
        get_logger("nr_positioning").fatal(str(error))
        sys.exit(1)
    finally:
        try_shutdown()
        # The interpreter's final garbage collection over Numba's objects takes 0.5 s of CPU time. On a busy host, that
        # exceeds the 5 s after which ros2 launch sends SIGTERM.
        gc.freeze()
