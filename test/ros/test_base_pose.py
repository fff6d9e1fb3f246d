"""The base_pose node over real rclpy, without robot_localization."""

import math
import subprocess
import sys
from dataclasses import replace
from typing import override

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped, TwistWithCovarianceStamped
from lifecycle_msgs.srv import GetState
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Fix, Measurement, Paths
from positioned_fixes import generate_positioned_fixes
from rclpy.lifecycle import LifecycleNode, TransitionCallbackReturn
from rosgraph_msgs.msg import Clock
from simulated_scenario import SimulatedScenario
from std_msgs.msg import UInt8

from nr_positioning.core.error_budget import RangeOrigin
from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import Reason
from nr_positioning.localization.models.fix_decoding import get_error_budget
from nr_positioning.ros.base_pose.ekf_lifecycle import POLL_PERIOD_S
from nr_positioning.ros.base_pose.node import BasePoseNode
from nr_positioning.ros.common.conversions import (
    create_fix_message,
    create_header,
    create_measurement_message,
    create_pose_message,
    get_stamp_ns,
    parse_planar_pose,
)
from nr_positioning.ros.common.node import LATCHED_QOS
from nr_positioning.site_file import dump_site

SCENARIO = SimulatedScenario.from_simulation(1)
FIX = generate_positioned_fixes(SCENARIO)[0]
TRUE_POSE = SCENARIO.reference.pose[0]
NOW_NS = FIX.stamp_ns
FAR_FUTURE_NS = NOW_NS + 10**15


@pytest.fixture
def start_base_pose(ros, tmp_path):
    """Provide a function that starts the node with its simulated clock at NOW_NS."""

    def start_node(**parameters):
        site_path = tmp_path / "site.yaml"
        site_path.write_text(dump_site(SCENARIO.site))
        node = ros.start_node(BasePoseNode, site=site_path, use_sim_time=True, **parameters)
        ros.create_publisher(Clock, "/clock").publish(Clock(clock=create_header(NOW_NS, "").stamp))
        ros.wait_until(lambda: node.get_time_ns() == NOW_NS)

    return start_node


def create_filter_output(frame="map"):
    pose = create_pose_message(NOW_NS, frame, TRUE_POSE[:2], np.diag([1, 1, 0.01]), TRUE_POSE[2])
    return Odometry(header=pose.header, pose=pose.pose)


def create_odometry(age_ms):
    return Odometry(header=create_header(NOW_NS - age_ms * 10**6, "odom"))


def publish_initial_pose(ros):
    publisher = ros.create_publisher(PoseWithCovarianceStamped, "initialpose")
    publisher.publish(create_pose_message(NOW_NS, "map", TRUE_POSE[:2], np.eye(3)))


def initialize_filter(ros):
    """Publish an initial pose and wait until the node forwards it to the filter."""
    starting_poses = ros.subscribe(PoseWithCovarianceStamped, "fused/set_pose")
    publish_initial_pose(ros)
    ros.wait_for_messages(starting_poses)


def test_base_pose_uses_external_filter_heading_and_rejects_future_stamps(ros, start_base_pose):
    start_base_pose()
    poses = ros.subscribe(PoseWithCovarianceStamped, "base_pose")
    fix_publisher = ros.create_publisher(Fix, "nr_fix")
    filter_publisher = ros.create_publisher(Odometry, "fused/odometry")

    filter_publisher.publish(create_filter_output(frame="odom"))
    status = ros.wait_for_status("/base_pose", lambda status: status.level == DiagnosticStatus.ERROR)
    assert "must be in 'map'" in status.message

    filter_publisher.publish(create_filter_output())
    ros.wait_for_status("/base_pose", lambda status: status.level != DiagnosticStatus.ERROR)
    fix_publisher.publish(create_fix_message(replace(FIX, stamp_ns=FAR_FUTURE_NS)))
    fix_publisher.publish(create_fix_message(FIX))
    (pose,) = ros.wait_for_messages(poses)
    assert (pose.header.frame_id, get_stamp_ns(pose)) == ("map", NOW_NS)
    assert math.dist(parse_planar_pose(pose)[:2], TRUE_POSE[:2]) < 0.25


def test_base_pose_is_weighted_by_error_budget_of_measurement(ros, start_base_pose):
    start_base_pose()
    poses = ros.subscribe(PoseWithCovarianceStamped, "base_pose")
    measurement_publisher = ros.create_publisher(Measurement, "nr_measurement")
    ros.create_publisher(Odometry, "fused/odometry").publish(create_filter_output())
    ros.spin_for(0.2)
    budget = replace(get_error_budget(FIX), range_origin=RangeOrigin.NONE)  # the Fix message alone implies a range

    measurement_publisher.publish(create_measurement_message(replace(FIX, error_budget=budget)))

    (pose,) = ros.wait_for_messages(poses)
    cross_range_variance_m2, range_variance_m2 = np.linalg.eigvalsh(pose.pose.covariance.reshape(6, 6)[:2, :2])
    assert cross_range_variance_m2 < 1
    assert 100 < range_variance_m2 < 1000  # robot_localization warns of a larger value


def test_paths_are_not_subscribed_while_measurements_are_invalid(ros, start_base_pose):
    start_base_pose(ue_id=FIX.ue_id)
    paths_publisher = ros.create_publisher(Paths, "nr_paths")
    measurement_publisher = ros.create_publisher(Measurement, "nr_measurement")
    message = create_measurement_message(replace(FIX, reason=Reason.NO_DIRECT_PATH, error_budget=get_error_budget(FIX)))

    ros.publish_until(
        lambda: measurement_publisher.publish(message), lambda: paths_publisher.get_subscription_count() == 0
    )


def test_filter_receives_no_input_before_valid_initial_pose(ros, start_base_pose):
    start_base_pose(drive_filter=True)
    poses = ros.subscribe(PoseWithCovarianceStamped, "base_pose")
    twists = ros.subscribe(TwistWithCovarianceStamped, "fused/twist")
    starting_poses = ros.subscribe(PoseWithCovarianceStamped, "fused/set_pose")
    ros.create_publisher(Fix, "nr_fix").publish(create_fix_message(FIX))
    odometry_publisher = ros.create_publisher(Odometry, "odom")
    initial_pose_publisher = ros.create_publisher(PoseWithCovarianceStamped, "initialpose")

    for age_ms in (200, 100, 0):
        odometry_publisher.publish(create_odometry(age_ms))
    ros.wait_for_status_text("/base_pose", "no initial pose")
    assert not poses
    assert not twists

    invalid_cases = [("odom", [1, 1], 1), ("map", [math.nan, 1], 1), ("map", [1, 1], -1)]
    for frame, position_m, variance in [*invalid_cases, ("map", [3, 4], 0)]:
        message = create_pose_message(FAR_FUTURE_NS, frame, np.array(position_m), variance * np.eye(3), 1.0)
        initial_pose_publisher.publish(message)
    (starting_pose,) = ros.wait_for_messages(starting_poses)
    assert NOW_NS - 10**9 < get_stamp_ns(starting_pose) <= NOW_NS
    assert parse_planar_pose(starting_pose) == pytest.approx([3, 4, 1])
    assert starting_pose.pose.covariance[0] == pytest.approx(0.25)


def test_filter_receives_velocity_of_twist_only_odometry(ros, start_base_pose):
    start_base_pose(drive_filter=True)
    twists = ros.subscribe(TwistWithCovarianceStamped, "fused/twist")
    odometry_publisher = ros.create_publisher(Odometry, "odom")
    initialize_filter(ros)

    for age_ms in (200, 100, 0):
        message = create_odometry(age_ms)
        message.twist.twist.linear.x = 0.8
        message.twist.twist.angular.z = 0.3
        odometry_publisher.publish(message)
    ros.wait_until(lambda: len(twists) == 4)  # at the start and the end of each step

    twist = twists[-2].twist
    assert (twist.twist.linear.x, twist.twist.angular.z) == pytest.approx((0.8, 0.3), abs=1e-3)
    assert twist.covariance[0] > 1e-4


@pytest.mark.parametrize(
    ("noise_level", "expected_heading_std_rad"),
    [
        pytest.param(None, 0.025, id="default"),
        pytest.param(0, 0.002, id="lowest"),
        pytest.param(4, 0.09, id="highest"),
        pytest.param(255, 0.09, id="out_of_range"),
    ],
)
def test_twist_covariance_follows_odometry_noise_level(ros, start_base_pose, noise_level, expected_heading_std_rad):
    start_base_pose(drive_filter=True)
    if noise_level is not None:
        ros.create_publisher(UInt8, "nr_wheel_noise", LATCHED_QOS).publish(UInt8(data=noise_level))
    twists = ros.subscribe(TwistWithCovarianceStamped, "fused/twist")
    odometry_publisher = ros.create_publisher(Odometry, "odom")
    initialize_filter(ros)

    for age_ms, x_m in ((200, 1.0), (100, 1.1), (0, 1.2)):
        message = create_odometry(age_ms)
        message.pose.pose.position.x = x_m
        odometry_publisher.publish(message)

    yaw_rate_variance = ros.wait_for_messages(twists)[0].twist.covariance[35]
    assert yaw_rate_variance == pytest.approx(expected_heading_std_rad**2 / 5 + 1e-8, rel=1e-3)


class RecordingLifecycleNode(LifecycleNode):
    """A lifecycle node with the filter's name, which records its successful transitions."""

    def __init__(self, context):
        super().__init__("fused_filter", context=context)
        self.transitions = []
        self.can_activate = True

    @override
    def on_configure(self, state):
        self.transitions.append("configure")
        return TransitionCallbackReturn.SUCCESS

    @override
    def on_activate(self, state):
        if not self.can_activate:
            return TransitionCallbackReturn.FAILURE
        self.transitions.append("activate")
        return TransitionCallbackReturn.SUCCESS


@pytest.fixture
def lifecycle_node(ros):
    node = RecordingLifecycleNode(ros.context)
    ros.executor.add_node(node)
    yield node
    ros.executor.remove_node(node)
    node.destroy_node()


def test_lifecycle_filter_is_configured_and_activated_once(ros, start_base_pose, lifecycle_node):
    start_base_pose(drive_filter=True)

    ros.wait_until(lambda: "activate" in lifecycle_node.transitions)
    ros.spin_for(2 * POLL_PERIOD_S)

    assert lifecycle_node.transitions == ["configure", "activate"]


def test_lifecycle_request_is_repeated_after_timeout(ros, start_base_pose, lifecycle_node, monkeypatch):
    monkeypatch.setattr("nr_positioning.ros.base_pose.ekf_lifecycle.RESPONSE_TIMEOUT_S", POLL_PERIOD_S)
    ros.executor.remove_node(lifecycle_node)
    (state_service,) = (service for service in lifecycle_node.services if service.srv_name.endswith("/get_state"))
    start_base_pose(drive_filter=True)

    ros.wait_until(lambda: state_service.handle.service_take_request(GetState.Request)[0] is not None)  # no response
    ros.executor.add_node(lifecycle_node)
    ros.wait_until(lambda: "activate" in lifecycle_node.transitions)

    assert lifecycle_node.transitions == ["configure", "activate"]


def test_starting_pose_is_deferred_until_lifecycle_filter_is_active(ros, start_base_pose, lifecycle_node, monkeypatch):
    # The clock stands still, so no later twist renews the odometry's timeout, whose warning would hide the lifecycle's.
    monkeypatch.setattr("nr_positioning.ros.base_pose.ekf_client.INPUT_TIMEOUT_S", math.inf)
    lifecycle_node.can_activate = False
    start_base_pose(drive_filter=True)
    starting_poses = ros.subscribe(PoseWithCovarianceStamped, "fused/set_pose")
    odometry_publisher = ros.create_publisher(Odometry, "odom")
    ros.node.create_timer(0.05, lambda: odometry_publisher.publish(create_odometry(age_ms=0)))
    for age_ms in (200, 100):
        odometry_publisher.publish(create_odometry(age_ms))
    assert ros.wait_for_status_text("/base_pose", "'inactive'").level == DiagnosticStatus.WARN

    publish_initial_pose(ros)
    ros.spin_for(POLL_PERIOD_S)
    assert not starting_poses

    lifecycle_node.can_activate = True
    (starting_pose,) = ros.wait_for_messages(starting_poses)
    assert parse_planar_pose(starting_pose)[:2] == pytest.approx(TRUE_POSE[:2])


def test_reactivated_filter_receives_no_twist_without_new_starting_pose(ros, start_base_pose, lifecycle_node):
    start_base_pose(drive_filter=True)
    twists = ros.subscribe(TwistWithCovarianceStamped, "fused/twist")
    odometry_publisher = ros.create_publisher(Odometry, "odom")
    ros.wait_until(lambda: "activate" in lifecycle_node.transitions)
    ros.spin_for(2 * POLL_PERIOD_S)
    initialize_filter(ros)
    ros.create_publisher(Odometry, "fused/odometry").publish(create_filter_output())
    for age_ms in (300, 200):
        odometry_publisher.publish(create_odometry(age_ms))
    ros.wait_for_messages(twists, 2)

    lifecycle_node.trigger_deactivate()
    ros.wait_until(lambda: lifecycle_node.transitions == ["configure", "activate", "activate"])
    for age_ms in (100, 0):
        odometry_publisher.publish(create_odometry(age_ms))
    ros.spin_for(POLL_PERIOD_S)

    assert len(twists) == 2


def test_fuzzed_inputs_produce_only_valid_poses(ros, start_base_pose):
    start_base_pose()
    poses = ros.subscribe(PoseWithCovarianceStamped, "base_pose")
    fix_publisher = ros.create_publisher(Fix, "nr_fix")
    filter_publisher = ros.create_publisher(Odometry, "fused/odometry")
    rng = np.random.default_rng(0)
    extreme_values = [math.nan, math.inf, -1.0, 0.0, 1e-300, 1e8, -1e8, 1e300]
    field_names = ["angle_rad", "angle_std_rad", "rotation_std_rad", "range_m", "range_std_m", "snr_db"]

    for step in range(200):
        fix = create_fix_message(replace(FIX, stamp_ns=NOW_NS - step % 2 * 10**9))
        fix.bearing_only = step % 3 == 0
        setattr(fix, rng.choice(field_names), float(rng.choice(extreme_values)))
        filter_output = create_filter_output()
        filter_output.pose.covariance[rng.choice([0, 1, 7, 14, 35])] = rng.choice(extreme_values)
        filter_output.twist.twist.linear.x = float(rng.choice([0, 0, 0, 0, *extreme_values]))
        filter_publisher.publish(filter_output)
        fix_publisher.publish(fix)
        ros.spin_for(0.002)

    for pose in ros.wait_for_messages(poses):
        assert parse_planar_pose(pose) is not None
        assert np.linalg.eigvalsh(pose.pose.covariance.reshape(6, 6)).min() > 0


def test_node_does_not_import_numba():
    """Numba would double the memory of the process."""
    code = "import sys, nr_positioning.ros.base_pose.node; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_site_without_gnb_pose_is_rejected(ros):
    with pytest.raises(Refusal, match="pose_in_map"):
        ros.start_node(BasePoseNode)
