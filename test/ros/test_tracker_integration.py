"""The tracker node among a robot's other nodes: tf, Nav2's clients, and a supervisor that reads its status."""

import math
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from geometry_msgs.msg import PoseWithCovarianceStamped
from lifecycle_msgs.srv import GetState
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Fix, LocalizationStatus
from simulated_scenario import SimulatedScenario
from std_srvs.srv import Empty
from tf2_msgs.msg import TFMessage
from tf_messages import LATCHED_QOS, create_planar_tf_message

from nr_positioning.core.fix import Reason
from nr_positioning.core.se2 import compose_poses, subtract_states
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.ros.common.conversions import (
    convert_to_planar_pose,
    create_fix_message,
    create_header,
    create_pose_message,
    get_stamp_ns,
    set_pose,
)
from nr_positioning.ros.common.node import DiagnosticLevel
from nr_positioning.ros.common.tf_listener import TfListener
from nr_positioning.ros.tracker import TrackerNode
from nr_positioning.site_file import dump_site

SCENARIO = SimulatedScenario.from_simulation(12, seed=1, start_ns=10**18)
FIXES = SCENARIO.generate_fixes()
LOCALIZED_INDEX = 30  # from a given pose, the fixes before this one verify it
ODOMETRY_DRIFT = np.array([0.6, -0.4, 0.15])  # the drift between a local EKF and the raw wheel odometry


def create_odometry(stamp_ns, pose):
    message = Odometry(header=create_header(stamp_ns, "odom"), child_frame_id="base_link")
    set_pose(message.pose.pose, pose[:2], pose[2])
    return message


class MockRobot:
    """Runs a tracker with `parameters` in the namespace /agv, and publishes SCENARIO with its tf on `tf_topic`."""

    def __init__(self, ros, tmp_path, tf_topic="/tf", site=SCENARIO.site, **parameters):
        site_path = tmp_path / "site.yaml"
        site_path.write_text(dump_site(site))
        self.pose_path = tmp_path / "pose.json"
        self.node = ros.start_node(
            TrackerNode, "agv", site=site_path, map_to_odom=True, pose_file=self.pose_path, **parameters
        )
        self.statuses = ros.subscribe(LocalizationStatus, "/agv/nr_status")
        self.poses = ros.subscribe(PoseWithCovarianceStamped, "/agv/nr_tracked_pose")
        self.tf_messages = ros.subscribe(TFMessage, tf_topic)
        self.odometry_publisher = ros.create_publisher(Odometry, "/agv/odom")
        self.fix_publisher = ros.create_publisher(Fix, "/agv/nr_fix")
        self.tf_publisher = ros.create_publisher(TFMessage, tf_topic, subscriber_count=2 if tf_topic == "/tf" else 1)
        self._initial_pose_publisher = ros.create_publisher(PoseWithCovarianceStamped, "/agv/initialpose")
        self._ros = ros
        self._next_index = 0

    def publish_initial_pose(self, offset=(0, 0, 0), variance=0.0):
        """Publish the true pose plus `offset`, in the frame /map as older clients name it."""
        pose = SCENARIO.reference.pose[self._next_index] + offset
        self._initial_pose_publisher.publish(create_pose_message(0, "/map", pose[:2], variance * np.eye(3), pose[2]))
        self._ros.spin_for(0.05)

    def publish_steps(self, step_count, has_fixes=True, has_tf=True, publish_more=lambda _stamp_ns, _pose: None):
        """Publish the next `step_count` steps, and return the next status. `publish_more` gets each odometry pose."""
        for index in range(self._next_index, self._next_index + step_count):
            stamp_ns = FIXES[index].stamp_ns
            pose = SCENARIO.odometry.pose[index]
            self.odometry_publisher.publish(create_odometry(stamp_ns, pose))
            if has_fixes:
                self.fix_publisher.publish(create_fix_message(FIXES[index]))
            self._ros.spin_for(0.005)
            if has_tf:  # after the odometry, so that tf lags
                tf_pose = compose_poses(ODOMETRY_DRIFT, pose)
                self.tf_publisher.publish(create_planar_tf_message(stamp_ns, "odom", "base_link", tf_pose))
            publish_more(stamp_ns, pose)
            self._ros.spin_for(0.002)
        self._next_index += step_count
        return self.wait_for_status()

    def start_from_true_pose(self, **options):
        """Start from the true pose, and return the status once the fixes have had time to verify it."""
        self.publish_initial_pose()
        return self.publish_steps(LOCALIZED_INDEX, **options)

    def wait_for_status(self):
        """Return a heartbeat from after all published messages."""
        return self._ros.wait_for_messages(self.statuses, len(self.statuses) + 2)[-1]

    @property
    def map_transforms(self):
        """The received transforms from the map."""
        return [edge for message in self.tf_messages for edge in message.transforms if edge.header.frame_id == "map"]


def test_map_to_odom_is_computed_from_tf_and_not_from_odometry_topic(ros, tmp_path):
    robot = MockRobot(ros, tmp_path)

    status = robot.start_from_true_pose()

    transform = robot.map_transforms[-1].transform
    base_in_odom = compose_poses(ODOMETRY_DRIFT, SCENARIO.odometry.pose[LOCALIZED_INDEX - 1])
    base_in_map = compose_poses(convert_to_planar_pose(transform.translation, transform.rotation), base_in_odom)
    error = subtract_states(base_in_map, SCENARIO.reference.pose[LOCALIZED_INDEX - 1])
    assert abs(error).max() < 0.12
    assert math.hypot(*error[:2]) < status.protection_level_m < status.alert_limit_m == 1
    assert (status.state, status.reason, status.header.frame_id) == (LocalizationStatus.LOCALIZED, "", "map")
    assert abs(get_stamp_ns(status) - robot.node.get_time_ns()) < 5 * 10**9
    assert robot.node.status().level is DiagnosticLevel.OK


def test_backlog_of_tf_is_not_taken_for_stopped_tf(ros, tmp_path):
    robot = MockRobot(ros, tmp_path)
    robot.start_from_true_pose()

    for index in range(LOCALIZED_INDEX, LOCALIZED_INDEX + 50):  # the node runs no callback meanwhile
        stamp_ns = FIXES[index].stamp_ns
        pose = SCENARIO.odometry.pose[index]
        for child_frame in ("left_wheel", "right_wheel", "mast"):
            robot.tf_publisher.publish(create_planar_tf_message(stamp_ns, "base_link", child_frame, (1, 0, 0)))
        robot.tf_publisher.publish(
            create_planar_tf_message(stamp_ns, "odom", "base_link", compose_poses(ODOMETRY_DRIFT, pose))
        )
        robot.odometry_publisher.publish(create_odometry(stamp_ns, pose))
    ros.wait_until(lambda: get_stamp_ns(robot.poses[-1]) == stamp_ns)

    assert LocalizationStatus.LOST not in {status.state for status in robot.statuses}


def test_stopped_tf_stops_map_to_odom(ros, tmp_path):
    robot = MockRobot(ros, tmp_path)
    robot.start_from_true_pose()

    status = robot.publish_steps(40, has_tf=False)

    assert status.state == LocalizationStatus.LOST
    assert "has stopped" in status.reason
    assert get_stamp_ns(robot.map_transforms[-1]) < FIXES[LOCALIZED_INDEX + 15].stamp_ns


@pytest.mark.parametrize("topic", ["/tf", "/tf_static"])
def test_second_publisher_of_map_to_odom_is_an_error(ros, tmp_path, topic):
    robot = MockRobot(ros, tmp_path)
    publisher = robot.tf_publisher if topic == "/tf" else ros.create_publisher(TFMessage, topic, LATCHED_QOS)
    robot.start_from_true_pose()

    publisher.publish(create_planar_tf_message(FIXES[LOCALIZED_INDEX].stamp_ns, "map", "odom", (0, 0, 0)))
    status = robot.publish_steps(1)

    assert status.state == LocalizationStatus.LOST
    assert f"another node publishes map to odom on {topic}:" in status.reason


def test_tf_in_namespace_without_local_tf_is_reported(ros, tmp_path):
    robot = MockRobot(ros, tmp_path, tf_topic="/agv/tf")

    robot.start_from_true_pose()

    assert "/tf has no transform from odom to base_link: set local_tf" in robot.node.status().message


def test_tf_without_listener_is_reported(ros, tmp_path):
    robot = MockRobot(ros, tmp_path)
    ros.node.destroy_subscription(next(entry for entry in ros.node.subscriptions if entry.topic_name == "/tf"))

    robot.start_from_true_pose()

    assert robot.node.status().message.startswith("no other node listens to /tf")


@pytest.mark.parametrize("source", ["/agv/odom", "the transform from odom on /tf"])
def test_two_odometry_sources_stop_the_pose(ros, tmp_path, source):
    robot = MockRobot(ros, tmp_path)
    robot.start_from_true_pose()

    def publish_second_source(stamp_ns, pose):
        second_pose = compose_poses(np.array([0.1, 0.1, 0.05]), pose)
        if source == "/agv/odom":
            robot.odometry_publisher.publish(create_odometry(stamp_ns + 10**7, second_pose))
        else:
            robot.tf_publisher.publish(create_planar_tf_message(stamp_ns + 10**7, "odom", "base_link", second_pose))

    robot.publish_steps(25, publish_more=publish_second_source)
    ros.wait_for_status_text("/agv/tracker", "keeps jumping")
    status = robot.publish_steps(5, publish_more=publish_second_source)

    assert status.state in (LocalizationStatus.SEARCHING, LocalizationStatus.LOST)
    assert status.reason.startswith(f"{source} keeps jumping")
    assert get_stamp_ns(robot.poses[-1]) < FIXES[LOCALIZED_INDEX + 25].stamp_ns


@pytest.mark.parametrize(
    ("offset_m", "expected_state"),
    [
        pytest.param(0, LocalizationStatus.LOCALIZED, id="agrees"),
        pytest.param(9, LocalizationStatus.SEARCHING, id="contradicts"),
    ],
)
def test_wide_initial_pose_discards_only_a_pose_that_it_contradicts(ros, tmp_path, offset_m, expected_state):
    robot = MockRobot(ros, tmp_path)
    robot.start_from_true_pose()

    robot.publish_initial_pose((offset_m, 0, 0), variance=1.0)
    status = robot.publish_steps(2)

    assert status.state == expected_state
    assert ("too uncertain" in status.reason) == (expected_state == LocalizationStatus.SEARCHING)


def test_wrong_initial_pose_is_degraded_until_it_is_lost(ros, tmp_path):
    robot = MockRobot(ros, tmp_path, alert_limit_m=100.0)

    robot.publish_initial_pose((9, 0, 0))
    robot.publish_steps(10)

    assert robot.poses
    states = [state for state, _ in groupby(status.state for status in robot.statuses)]
    assert states[states.index(LocalizationStatus.DEGRADED) + 1] == LocalizationStatus.LOST
    assert states.index(LocalizationStatus.DEGRADED) <= 1  # after SEARCHING, if that was received


def test_gap_without_fixes_is_degraded_with_pose_and_names_faulty_gnb(ros, tmp_path):
    robot = MockRobot(ros, tmp_path, alert_limit_m=100.0, max_fix_age_s=2.0)
    robot.start_from_true_pose()

    robot.fix_publisher.publish(create_fix_message(replace(FIXES[LOCALIZED_INDEX], reason=Reason.MOVED)))
    status = robot.publish_steps(25, has_fixes=False)

    assert status.state == LocalizationStatus.DEGRADED
    assert status.last_fix_age_s > 2.5
    assert status.excluded_sources == [FIXES[0].gnb]
    assert get_stamp_ns(robot.poses[-1]) == FIXES[LOCALIZED_INDEX + 24].stamp_ns
    assert robot.publish_steps(5).state == LocalizationStatus.LOCALIZED


@pytest.mark.parametrize(
    ("alert_limit_m", "position_std_m", "expected_text"),
    [
        pytest.param(0.05, 0.0, "drive across", id="small_limit"),
        pytest.param(1.0, 0.5, "pose_in_map is uncertain", id="uncertain_gnb_pose"),
    ],
)
def test_protection_level_over_alert_limit_is_degraded(ros, tmp_path, alert_limit_m, position_std_m, expected_text):
    site = SCENARIO.replace_gnb(position_std_m=position_std_m).site
    robot = MockRobot(ros, tmp_path, site=site, alert_limit_m=alert_limit_m)

    status = robot.start_from_true_pose()

    assert status.state == LocalizationStatus.DEGRADED
    assert alert_limit_m <= status.protection_level_m < math.inf
    assert expected_text in status.reason
    assert robot.node.status().message == status.reason
    assert robot.map_transforms


def test_reinitialization_service_discards_pose_and_pose_file(ros, tmp_path):
    robot = MockRobot(ros, tmp_path)
    robot.start_from_true_pose()
    ros.wait_until(robot.pose_path.exists)

    ros.call_service(Empty, "/agv/reinitialize_global_localization")

    status = robot.wait_for_status()
    assert (status.state, status.protection_level_m) == (LocalizationStatus.SEARCHING, math.inf)
    ros.wait_until(lambda: not robot.pose_path.exists())
    assert ros.node.count_publishers("/agv/amcl_pose") == 0


def test_amcl_interface_is_active_without_pose_and_then_latches_pose(ros, tmp_path):
    robot = MockRobot(ros, tmp_path, amcl_interface=True)
    assert ros.call_service(GetState, "/agv/amcl/get_state").current_state.label == "active"

    robot.publish_initial_pose()
    robot.publish_steps(1)

    poses = ros.subscribe(PoseWithCovarianceStamped, "/agv/amcl_pose", LATCHED_QOS)
    assert ros.wait_for_messages(poses) == robot.poses


def test_listener_drops_edge_to_former_parent(ros, tmp_path):
    robot = MockRobot(ros, tmp_path)
    listener = TfListener(robot.node)

    for index in range(130):
        parent_frame = "odom" if index < 100 else "wheels"
        listener._store_transforms(create_planar_tf_message(index * 10**8, parent_frame, "base_link", (1, 0, 0)), False)

    assert [history.parent_frame for history in listener.histories] == ["wheels"]


@pytest.mark.parametrize(("yaw_change_deg", "expected_state"), [(0, "localized"), (3, "degraded")])
def test_gnb_pose_that_contradicts_the_model_is_an_integrity_alert(ros, tmp_path, yaw_change_deg, expected_state):
    gnb = SCENARIO.site.get_gnb("gnb")
    x_m, y_m, yaw_rad = gnb.pose_in_map
    trained_gnb = replace(gnb, pose_in_map=(x_m, y_m, yaw_rad + math.radians(yaw_change_deg)))
    (gnb_model,) = load_model(Path(__file__).parents[1] / "released" / "hall.model").gnb_models.values()
    layer = replace(gnb_model.height_layers[0], mounting=SCENARIO.site.get_mounting("gnb"))
    model = Model.from_gnb_models([replace(gnb_model, gnb="gnb", height_layers=(layer,))])
    save_model(replace(model, origins={"gnb": GnbOrigin.from_configuration(trained_gnb, ())}), tmp_path / "site.model")
    robot = MockRobot(ros, tmp_path, model=tmp_path / "site.model", alert_limit_m=10.0)

    status = robot.start_from_true_pose()

    assert status.state == expected_state
    assert ("the pose_in_map of 'gnb' differs" in status.reason) == (expected_state == "degraded")
