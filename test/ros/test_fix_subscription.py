"""The tracker's choice among nr_measurement, nr_paths and nr_fix, over real DDS."""

from dataclasses import replace

import numpy as np
import pytest
from nr_positioning_msgs.msg import Fix as FixMessage
from nr_positioning_msgs.msg import Measurement, Paths
from rclpy.qos import ReliabilityPolicy

from nr_positioning.core.error_budget import ErrorBudget, RangeOrigin
from nr_positioning.core.fix import Fix, Multipath
from nr_positioning.ros.common.conversions import create_fix_message, create_measurement_message, create_paths_message
from nr_positioning.ros.common.fix_subscription import FixSubscription
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus

TIMEOUT_S = 30.0  # so long that no topic counts as silent
FIX_COUNT = 20
BUDGET = ErrorBudget(range_origin=RangeOrigin.TOA, noise_u_std=0.01, noise_range_std_m=0.2)
FIX = Fix(0, angle_rad=0.0, angle_std_rad=0.01, paths=Multipath(0.0, 1.0, np.zeros((0, 3))), error_budget=BUDGET)
MESSAGE_TYPES = {"nr_measurement": Measurement, "nr_paths": Paths, "nr_fix": FixMessage}
MESSAGE_FACTORIES = {
    "nr_measurement": create_measurement_message,
    "nr_paths": create_paths_message,
    "nr_fix": create_fix_message,
}


class CollectorNode(BaseNode):
    """Collects the fixes of a `FixSubscription`."""

    def __init__(self, **options):
        super().__init__("collector", **options)
        self.fixes = []
        FixSubscription(self, self.add_fix, TIMEOUT_S)

    def add_fix(self, fix):
        self.fixes.append(fix)
        return True

    def status(self):
        return NodeStatus(DiagnosticLevel.OK, "collecting", {})


@pytest.fixture
def node(ros, monkeypatch):
    monkeypatch.setattr("nr_positioning.ros.common.fix_subscription.SUBSCRIPTION_UPDATE_PERIOD_S", 0.1)
    return ros.start_node(CollectorNode)


@pytest.fixture
def publishers(ros, node):
    return {topic: ros.create_publisher(message_type, topic) for topic, message_type in MESSAGE_TYPES.items()}


def publish_fix(publishers, topics, fix):
    for topic in topics:
        publishers[topic].publish(MESSAGE_FACTORIES[topic](fix))


def get_source_topic(fix):
    if fix.error_budget == BUDGET:
        return "nr_measurement"
    return "nr_paths" if fix.paths else "nr_fix"


@pytest.mark.parametrize(
    "topics",
    [["nr_measurement", "nr_paths", "nr_fix"], ["nr_paths", "nr_fix"], ["nr_fix"]],
    ids=lambda topics: topics[0],
)
def test_each_fix_arrives_once_from_best_topic(ros, node, publishers, topics):
    for stamp_ns in range(FIX_COUNT):
        publish_fix(publishers, topics, replace(FIX, stamp_ns=stamp_ns))

    ros.wait_for_messages(node.fixes, FIX_COUNT)
    ros.spin_for(0.2)  # for duplicates

    assert [fix.stamp_ns for fix in node.fixes] == list(range(FIX_COUNT))
    assert {get_source_topic(fix) for fix in node.fixes} == {topics[0]}


def test_paths_are_subscribed_only_while_a_gnb_needs_them(ros, node, publishers):
    publish_fix(publishers, MESSAGE_TYPES, FIX)
    ros.wait_until(lambda: publishers["nr_paths"].get_subscription_count() == 0)

    ros.publish_until(
        lambda: publish_fix(publishers, ["nr_paths", "nr_fix"], replace(FIX, gnb="older")),
        lambda: get_source_topic(node.fixes[-1]) == "nr_paths",
    )

    assert node.fixes[-1].gnb == "older"


def test_best_effort_subscription_stays_so_that_a_lost_fix_blocks_no_other(ros):
    node = ros.start_node(CollectorNode)
    publisher = ros.create_publisher(Measurement, "nr_measurement")

    for _ in range(5):  # each arrives twice, after which another stream would drop that subscription
        publisher.publish(Measurement())
        ros.spin_for(0.05)

    policies = {entry.qos_profile.reliability for entry in node.subscriptions if entry.topic_name == "/nr_measurement"}
    assert policies == {ReliabilityPolicy.BEST_EFFORT, ReliabilityPolicy.RELIABLE}
