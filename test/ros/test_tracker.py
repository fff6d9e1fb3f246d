"""The tracker node, fed by a mock robot that publishes simulated odometry and fixes."""

import itertools
import math
from dataclasses import replace
from typing import override

import numpy as np
import pytest
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Fix, Paths
from simulated_scenario import SimulatedScenario
from std_msgs.msg import String, UInt8
from tf2_msgs.msg import TFMessage
from tf_messages import LATCHED_QOS, create_planar_tf_message

from nr_positioning.core.fix import Multipath
from nr_positioning.core.se2 import compose_poses, wrap_angle
from nr_positioning.ros.common.conversions import (
    create_fix_message,
    create_header,
    create_paths_message,
    create_pose_message,
    get_stamp_ns,
    parse_planar_pose,
    set_pose,
)
from nr_positioning.ros.tracker import TrackerNode
from nr_positioning.site_file import dump_site

START_NS = 10**18
FIX_PERIOD_NS = 10**8
SCENARIO = SimulatedScenario.from_simulation(12, seed=1, start_ns=START_NS)
CAMERA_IN_BASE = np.array([-0.4, 0.1, np.pi])


@pytest.fixture
def site_path(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text(dump_site(SCENARIO.site))
    return path


class MockRobot:
    """Publishes the tracker's inputs, and collects its output in `tracked_poses`."""

    def __init__(self, ros, namespace=""):
        self._ros = ros
        self.tracked_poses = ros.subscribe(PoseWithCovarianceStamped, f"{namespace}/nr_tracked_pose")
        self.odometry_publisher = ros.create_publisher(Odometry, f"{namespace}/odom")
        self.fix_publisher = ros.create_publisher(Fix, f"{namespace}/nr_fix")

    def create_odometry(self, stamp_ns, odometry_pose):
        """Create the Odometry message for the base at `odometry_pose`, (x, y, yaw)."""
        message = Odometry(header=create_header(stamp_ns, "odom"))
        set_pose(message.pose.pose, odometry_pose[:2], odometry_pose[2])
        return message

    def publish_measurements(self, fix, odometry_pose):
        """Publish `fix`, and `odometry_pose` with the same stamp."""
        self.odometry_publisher.publish(self.create_odometry(fix.stamp_ns, odometry_pose))
        self.fix_publisher.publish(create_fix_message(fix))
        self._ros.spin_for(0.005)

    def play_scenario(self):
        """Publish SCENARIO, and return the tracked pose at its last stamp."""
        self.tracked_poses.clear()
        for fix, odometry_pose in zip(SCENARIO.generate_fixes(), SCENARIO.odometry.pose, strict=True):
            self.publish_measurements(fix, odometry_pose)
        end_ns = SCENARIO.odometry.stamp_ns[-1]
        self._ros.wait_until(lambda: self.tracked_poses and get_stamp_ns(self.tracked_poses[-1]) == end_ns)
        return self.tracked_poses[-1]


class CameraOdometryRobot(MockRobot):
    """A robot whose odometry describes its camera, not its base."""

    @override
    def create_odometry(self, stamp_ns, odometry_pose):
        message = super().create_odometry(stamp_ns, compose_poses(odometry_pose, CAMERA_IN_BASE))
        message.child_frame_id = "camera"
        return message


class TwistOnlyRobot(MockRobot):
    """A robot whose odometry has a twist, by central differences, and no pose."""

    @override
    def create_odometry(self, stamp_ns, odometry_pose):
        trajectory = SCENARIO.odometry
        neighbour_stamps_ns = np.clip(stamp_ns + np.array([-1, 1]) * FIX_PERIOD_NS, *trajectory.stamp_ns[[0, -1]])
        previous_pose, next_pose = trajectory.interpolate_pose(neighbour_stamps_ns)
        interval_s = 2 * FIX_PERIOD_NS / 1e9
        message = Odometry(header=create_header(stamp_ns, "odom"))
        message.twist.twist.linear.x = math.dist(previous_pose[:2], next_pose[:2]) / interval_s
        message.twist.twist.angular.z = wrap_angle(next_pose - previous_pose)[2] / interval_s
        return message


def assert_pose_error_below(message, tolerance, scenario=SCENARIO):
    """Assert that the errors of the pose `message`, in metres and in radians, are both below `tolerance`."""
    (true_pose,) = scenario.reference.interpolate_pose(np.array([get_stamp_ns(message)]))
    x_error_m, y_error_m, yaw_error_rad = parse_planar_pose(message) - true_pose
    assert math.hypot(x_error_m, y_error_m) < tolerance
    assert abs(wrap_angle(yaw_error_rad)) < tolerance


def test_tracks_in_map_frame_on_each_pass_of_looped_bag(ros, site_path):
    ros.start_node(TrackerNode, namespace="agv", site=site_path)
    robot = MockRobot(ros, "/agv")

    for _ in range(2):
        final_pose = robot.play_scenario()

        assert_pose_error_below(final_pose, 0.15)
        assert (np.diff([get_stamp_ns(pose) for pose in robot.tracked_poses]) > 0).all()
        assert final_pose.header.frame_id == "map"
        assert np.linalg.eigvalsh(final_pose.pose.covariance.reshape(6, 6)).min() > 0


def test_sensor_odometry_is_rejected_until_tf_has_its_transform(ros, site_path):
    ros.start_node(TrackerNode, site=site_path)
    robot = CameraOdometryRobot(ros)
    robot.publish_measurements(SCENARIO.generate_fixes()[0], SCENARIO.odometry.pose[0])
    ros.wait_for_status_text("/tracker", "child_frame_id of /odom is 'camera'")

    tf_publisher = ros.create_publisher(TFMessage, "/tf_static", LATCHED_QOS)
    tf_publisher.publish(create_planar_tf_message(0, "base_link", "camera", CAMERA_IN_BASE))

    assert_pose_error_below(robot.play_scenario(), 0.15)


def test_twist_only_odometry_is_integrated(ros, site_path):
    ros.start_node(TrackerNode, site=site_path)
    assert_pose_error_below(TwistOnlyRobot(ros).play_scenario(), 0.15)


def test_future_stamp_does_not_block_later_inputs(ros, site_path):
    ros.start_node(TrackerNode, site=site_path)
    robot = MockRobot(ros)

    robot.publish_measurements(replace(SCENARIO.generate_fixes()[0], stamp_ns=2 * START_NS), np.zeros(3))

    assert_pose_error_below(robot.play_scenario(), 0.15)


@pytest.mark.parametrize(
    ("fix_overrides", "expected_text"),
    [
        pytest.param({"stamp_ns": 5}, "clock_offset_s", id="clock_offset"),
        pytest.param({"gnb": "other"}, "site file lists only", id="unknown_gnb"),
        pytest.param({"ue_id": "another"}, "no valid fix of this robot", id="other_ue"),
        pytest.param({}, "drive a few metres", id="stationary"),
    ],
)
def test_diagnostics_name_cause_of_missing_pose(ros, site_path, fix_overrides, expected_text):
    node = ros.start_node(TrackerNode, site=site_path, ue_id="agv")
    assert "no odometry" in ros.wait_for_status("/tracker").message
    robot = MockRobot(ros)
    fix = SCENARIO.generate_fixes()[0]
    stamps_ns = itertools.count(fix.stamp_ns, FIX_PERIOD_NS)

    def publish_inputs():
        stamp_ns = next(stamps_ns)
        robot.odometry_publisher.publish(Odometry(header=create_header(stamp_ns, "odom")))
        robot.fix_publisher.publish(create_fix_message(replace(fix, **{"stamp_ns": stamp_ns, **fix_overrides})))

    ros.publish_until(publish_inputs, lambda: expected_text in node.status().message, period_s=0.02)

    assert not robot.tracked_poses


def test_executable_starts_and_exits_cleanly(ros, site_path):
    process = ros.spawn_node("tracker", site=site_path)

    assert "no odometry" in ros.wait_for_status("/tracker").message
    process.interrupt()


def test_paths_messages_replace_fixes_despite_non_finite_reflections(ros, site_path):
    ros.start_node(TrackerNode, site=site_path)
    robot = MockRobot(ros)
    paths_publisher = ros.create_publisher(Paths, "nr_paths")
    reflections = np.array([[3, 0.5, 1], [np.nan, 9, np.inf]])
    multipath = Multipath(math.nan, math.inf, reflections)

    for fix, odometry_pose in zip(SCENARIO.generate_fixes(), SCENARIO.odometry.pose, strict=True):
        paths_publisher.publish(create_paths_message(replace(fix, paths=multipath)))
        unusable_fix = replace(fix, ue_id="agv", angle_std_rad=-1)
        robot.publish_measurements(unusable_fix, odometry_pose)

    assert_pose_error_below(ros.wait_for_messages(robot.tracked_poses)[-1], 0.2)


def test_initial_pose_gives_map_to_odom_and_is_restored_after_restart(ros, site_path, tmp_path):
    scenario = SimulatedScenario.from_simulation(2, park_at_s=0, start_ns=START_NS)
    parameters = {"site": site_path, "map_to_odom": True, "pose_file": tmp_path / "pose.json"}
    true_pose = scenario.reference.pose[0]
    odometry_pose = np.array([5.0, -2.0, 1.0])
    tf_messages = ros.subscribe(TFMessage, "/tf")
    first_node = ros.start_node(TrackerNode, namespace="before", **parameters)
    states = ros.subscribe(String, "/before/nr_state", LATCHED_QOS)
    robot = MockRobot(ros, "/before")
    ros.wait_for_messages(states)

    initial_pose_publisher = ros.create_publisher(PoseWithCovarianceStamped, "/before/initialpose")
    initial_pose_publisher.publish(create_pose_message(0, "map", true_pose[:2], np.zeros((3, 3)), true_pose[2]))
    twist_only_odometry = Odometry(header=create_header(START_NS - FIX_PERIOD_NS, "odom"))  # its pose comes later
    twist_only_odometry.twist.twist.linear.x = 0.1
    robot.odometry_publisher.publish(twist_only_odometry)
    for fix in scenario.generate_fixes():
        robot.publish_measurements(fix, odometry_pose)

    (stamped,) = ros.wait_for_messages(tf_messages)[-1].transforms
    translation = stamped.transform.translation
    yaw_rad = 2 * math.atan2(stamped.transform.rotation.z, stamped.transform.rotation.w)
    odom_in_map = np.array([translation.x, translation.y, yaw_rad])
    assert (stamped.header.frame_id, stamped.child_frame_id) == ("map", "odom")
    assert compose_poses(odom_in_map, odometry_pose) == pytest.approx(true_pose, abs=0.3)
    assert [state.data for state in ros.wait_for_messages(states, 2)] == ["searching", "degraded"]  # it is parked

    ros.stop_node(first_node)
    ros.start_node(TrackerNode, namespace="after", **parameters)
    robot = MockRobot(ros, "/after")
    tf_messages.clear()
    for fix in scenario.generate_fixes():
        robot.publish_measurements(fix, np.zeros(3))

    assert_pose_error_below(ros.wait_for_messages(robot.tracked_poses)[-1], 0.5, scenario)
    assert ros.wait_for_messages(tf_messages, 11)  # although the odometry is all zeros


def test_lost_tracker_stops_map_to_odom_and_deletes_pose_file(ros, site_path, tmp_path):
    scenario = SimulatedScenario.from_simulation(4, park_at_s=0, start_ns=START_NS)
    pose_path = tmp_path / "pose.json"
    pose_path.write_text("{")
    tf_messages = ros.subscribe(TFMessage, "/tf")
    node = ros.start_node(TrackerNode, site=site_path, map_to_odom=True, pose_file=pose_path)
    states = ros.subscribe(String, "nr_state", LATCHED_QOS)
    robot = MockRobot(ros)
    wrong_pose = create_pose_message(0, "map", np.array([15.0, 3]), np.zeros((3, 3)))

    ros.create_publisher(PoseWithCovarianceStamped, "initialpose").publish(wrong_pose)
    for fix in scenario.generate_fixes():
        robot.publish_measurements(fix, np.zeros(3))
    ros.wait_until(lambda: states[-1].data == "lost")
    node.close()

    assert len(tf_messages) < 20
    assert not pose_path.exists()


def test_odometry_noise_level_is_latched(ros, site_path):
    ros.start_node(TrackerNode, site=site_path)
    MockRobot(ros).play_scenario()

    noise_levels = ros.subscribe(UInt8, "nr_wheel_noise", LATCHED_QOS)

    assert ros.wait_for_messages(noise_levels)[-1].data <= 3


def test_state_becomes_lost_after_odometry_timeout(ros, site_path):
    ros.start_node(TrackerNode, site=site_path)
    states = ros.subscribe(String, "nr_state", LATCHED_QOS)

    MockRobot(ros).play_scenario()

    assert [state.data for state in ros.wait_for_messages(states, 3)] == ["searching", "localized", "lost"]
