"""What all nodes share: parameters, diagnostics and the subscription that adapts its QoS to the publishers."""

import math
import time
from array import array
from typing import override

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import Point
from nr_positioning_msgs.msg import Csi
from rclpy.event_handler import PublisherEventCallbacks
from rclpy.qos import qos_profile_sensor_data
from rclpy.serialization import serialize_message

from benchmarks.harness import count_reliable_subscribers
from nr_positioning.core.errors import Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.ros.common.conversions import create_csi_message, get_stamp_ns
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus
from nr_positioning.ros.common.subscription import MAX_MESSAGE_BYTES, QOS_DEPTH, AdaptiveQosSubscription

RADIO = Radio.create_uniform()
DISCOVERY_TIMEOUT_S = 60


class ExampleNode(BaseNode):
    """A node with three parameters, which records the stamps of the CSI that it receives."""

    def __init__(self, **options):
        super().__init__("example", **options)
        self.rate_hz = self.declare_and_get_parameter("rate_hz", 10.0, "A rate.", (1, 100))
        self.declare_and_get_parameter("count", 1, "A count.", (0, 5))
        self.declare_and_get_parameter("colour", "red", "A choice.", choices=["red", "blue"])
        self.stamps_ns = []
        self.csi_subscription = AdaptiveQosSubscription(self, Csi, "csi", self._on_csi)

    @override
    def status(self):
        return NodeStatus(DiagnosticLevel.WARN, "waiting", {"received": len(self.stamps_ns)})

    def _on_csi(self, received):
        self.stamps_ns.append(get_stamp_ns(received.message))


def create_constant_csi(stamp_ns, radio=RADIO):
    return create_csi_message(Snapshot(stamp_ns, np.ones(radio.shape, np.complex64), radio))


def test_parameter_has_descriptor_and_accepts_integer_for_float(ros):
    node = ros.start_node(ExampleNode, rate_hz=20, rate=5)

    descriptor = node.describe_parameter("rate_hz")
    assert node.rate_hz == 20.0
    assert descriptor.description == "A rate."
    assert descriptor.floating_point_range[0].to_value == 100
    assert node.find_unknown_parameters() == ["rate"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("rate_hz", 0.5), ("rate_hz", math.nan), ("rate_hz", "fast"), ("count", True), ("colour", "x"), ("colour", 7)],
)
def test_invalid_parameter_is_rejected_by_name(ros, name, value):
    with pytest.raises(Refusal, match=f"parameter {name} is"):
        ros.start_node(ExampleNode, **{name: value})


def test_diagnostics_are_published_while_simulated_time_is_paused(ros):
    ros.start_node(ExampleNode, namespace="agv1", use_sim_time=True)

    status = ros.wait_for_status("/agv1/example")

    assert (status.level, status.message, status.values) == (DiagnosticStatus.WARN, "waiting", {"received": "0"})


@pytest.mark.parametrize("is_node_first", [True, False], ids=["node_first", "publisher_first"])
def test_best_effort_publisher_is_received_without_qos_warning(ros, is_node_first):
    qos_events = []
    callbacks = PublisherEventCallbacks(incompatible_qos=qos_events.append)
    if is_node_first:
        node = ros.start_node(ExampleNode)
    publisher = ros.node.create_publisher(Csi, "csi", qos_profile_sensor_data, event_callbacks=callbacks)
    if not is_node_first:
        node = ros.start_node(ExampleNode)
    ros.wait_until(publisher.get_subscription_count)

    publisher.publish(create_constant_csi(1))
    ros.wait_for_messages(node.stamps_ns)
    ros.spin_for(0.3)

    assert node.stamps_ns == [1]
    assert not qos_events


def test_switch_to_reliable_subscription_loses_no_message(ros):
    node = ros.start_node(ExampleNode)
    publisher = ros.node.create_publisher(Csi, "csi", 100)
    deadline_s = time.monotonic() + DISCOVERY_TIMEOUT_S
    while not publisher.get_subscription_count():  # without spinning, so that the subscription stays best-effort
        assert time.monotonic() < deadline_s
        time.sleep(0.01)

    for stamp_ns in range(40):
        publisher.publish(create_constant_csi(stamp_ns))
        if stamp_ns > 20:
            ros.executor.spin_once(0.01)

    assert ros.wait_for_messages(node.stamps_ns, 40) == list(range(40))
    assert node.csi_subscription.lost_count == 0
    ros.publish_until(
        lambda: publisher.publish(create_constant_csi(40)), lambda: ros.node.count_subscribers("/csi") == 1
    )
    assert count_reliable_subscribers(ros.node, publisher) == 1


def test_messages_of_reliable_and_best_effort_publishers_are_received_once(ros):
    node = ros.start_node(ExampleNode)
    reliable_publisher = ros.create_publisher(Csi, "csi")
    reliable_publisher.publish(create_constant_csi(0))
    ros.wait_until(lambda: node.stamps_ns and reliable_publisher.get_subscription_count() == 1)
    best_effort_publisher = ros.create_publisher(Csi, "csi", qos_profile_sensor_data)

    for stamp_ns in range(1, 100):
        reliable_publisher.publish(create_constant_csi(stamp_ns))
    best_effort_publisher.publish(create_constant_csi(100))
    ros.wait_for_messages(node.stamps_ns, 101)
    ros.spin_for(0.1)

    assert sorted(node.stamps_ns) == list(range(101))


def test_queue_overflow_is_counted(ros):
    node = ros.start_node(ExampleNode)
    publisher = ros.create_publisher(Csi, "csi")
    publisher.publish(create_constant_csi(0))
    ros.wait_for_messages(node.stamps_ns)

    for stamp_ns in range(1, QOS_DEPTH + 11):
        publisher.publish(create_constant_csi(stamp_ns))
    ros.wait_until(lambda: node.stamps_ns[-1] == QOS_DEPTH + 10)

    assert node.csi_subscription.lost_count == 10
    assert node.csi_subscription.can_count_losses
    assert len(node.stamps_ns) == QOS_DEPTH + 1


def test_losses_are_unknown_without_sequence_numbers(ros):
    node = ros.start_node(ExampleNode)
    ros.create_publisher(Csi, "csi")

    for stamp_ns in (1, 2):
        info = {"source_timestamp": stamp_ns, "publication_sequence_number": None}  # as rclpy gives it for Cyclone DDS
        node.csi_subscription._handle_message(serialize_message(create_constant_csi(stamp_ns)), info)

    assert node.stamps_ns == [1, 2]
    assert not node.csi_subscription.can_count_losses


def test_size_limit_exceeds_csi_of_64_antennas_and_8192_irregular_tones():
    message = Csi(
        run_offset_hz=[0.0] * 8192, run_length=[1] * 8192, antenna_positions=[Point()] * 64, iq=array("f", bytes(2**22))
    )
    assert 64 * 8192 * 8 < len(serialize_message(message)) < MAX_MESSAGE_BYTES


def test_oversized_and_truncated_messages_are_counted_and_dropped(ros):
    node = ros.start_node(ExampleNode)
    publisher = ros.create_publisher(Csi, "csi")
    irregular_frequencies_hz = 3.5e9 + np.cumsum(np.random.default_rng(0).uniform(1e3, 2e4, 8192))
    large_radio = Radio(irregular_frequencies_hz, Radio.create_uniform(column_count=16).antenna_position_m)

    publisher.publish(serialize_message(create_constant_csi(0)) + bytes(MAX_MESSAGE_BYTES))
    publisher.publish(serialize_message(create_constant_csi(1))[:1000])
    publisher.publish(create_constant_csi(2, large_radio))

    assert ros.wait_for_messages(node.stamps_ns) == [2]
    assert node.csi_subscription.unreadable_count == 2
