"""The simulator node, its scenario parameters, and the files that list the nodes' parameters."""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import yaml
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Csi, Fix
from rosgraph_msgs.msg import Clock
from tf2_msgs.msg import TFMessage

from nr_positioning.recordings.csi_message import parse_csi_message
from nr_positioning.ros.common.conversions import create_header, get_stamp_ns, parse_planar_pose
from nr_positioning.ros.positioning.node import PositioningNode
from nr_positioning.ros.recorder.node import RecorderNode
from nr_positioning.ros.simulator.node import SimulatorNode
from nr_positioning.ros.simulator.parameters import SCENARIO_PARAMETERS, build_scenario
from nr_positioning.ros.tracker import TrackerNode
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.site_file import dump_site, read_site

REPOSITORY_ROOT = Path(__file__).parents[2]
DEFAULT_PARAMETERS = {name: parameter.default for name, parameter in SCENARIO_PARAMETERS.items()}


def test_node_publishes_scenario_on_simulated_time(ros):
    parameters = {"duration_s": 3.0, "timing": "unknown", "restart_at_s": 1.0, "odometry_reset_at_s": 2.0, "tones": 64}
    expected = simulate_recording(build_scenario(DEFAULT_PARAMETERS | parameters))
    start_ns = 100 * 10**9
    node = ros.start_node(SimulatorNode, use_sim_time=True, clock_offset_s=0.5, **parameters)
    csi_messages = ros.subscribe(Csi, "sim/csi")
    odometry = ros.subscribe(Odometry, "sim/odom")
    tf_messages = ros.subscribe(TFMessage, "sim/tf")
    reference_poses = ros.subscribe(PoseStamped, "sim/reference")
    clock_publisher = ros.create_publisher(Clock, "/clock")
    assert ros.wait_for_status("/simulator").message == "waiting for /clock"

    for elapsed_s, expected_count in enumerate([1, 11, 21, 30]):
        clock_publisher.publish(Clock(clock=create_header(start_ns + elapsed_s * 10**9, "").stamp))
        for messages in (csi_messages, odometry, reference_poses, tf_messages):
            assert len(ros.wait_for_messages(messages, expected_count)) == expected_count

    assert node.is_finished
    assert [get_stamp_ns(message) - start_ns for message in odometry] == expected.odometry.stamp_ns.tolist()
    assert get_stamp_ns(csi_messages[0]) == start_ns - 500_000_000
    np.testing.assert_array_equal(
        [parse_csi_message(message).csi for message in csi_messages],
        [snapshot.csi for snapshot in expected.read_raw_snapshots()],
    )
    np.testing.assert_allclose(list(map(parse_planar_pose, reference_poses)), expected.reference.pose, atol=1e-9)

    (stamped,) = tf_messages[-1].transforms
    assert (stamped.header, stamped.child_frame_id) == (odometry[-1].header, "base_link")
    assert (stamped.transform.translation.x, stamped.transform.translation.y) == tuple(expected.odometry.pose[-1, :2])
    assert stamped.transform.rotation == odometry[-1].pose.pose.orientation

    speeds_m_per_s = [abs(message.twist.twist.linear.x) for message in odometry]
    assert max(speeds_m_per_s) == pytest.approx(0.9, abs=0.1)
    assert speeds_m_per_s[20] == 0  # the odometry reset is not a motion

    topics = {topic for topic, _ in node.get_publisher_names_and_types_by_node("simulator", "/")}
    global_topics = {topic for topic in topics if not topic.startswith("/sim/")}
    assert global_topics == {"/diagnostics", "/rosout", "/parameter_events"}


def test_one_positioning_node_processes_both_gnbs_of_large_warehouse(ros, tmp_path):
    parameters = {"hall": "large_warehouse", "duration_s": 2.0}
    site_path = tmp_path / "site.yaml"
    site_path.write_text(dump_site(simulate_recording(build_scenario(DEFAULT_PARAMETERS | parameters)).site))
    ros.start_node(PositioningNode, "sim", site=site_path, method="first-path", max_age_s=60.0)
    fixes = ros.subscribe(Fix, "sim/nr_fix")
    reference_poses = ros.subscribe(PoseStamped, "sim/reference")

    ros.start_node(SimulatorNode, await_subscribers=1, truth=False, **parameters)

    assert ros.wait_until(lambda: {fix.header.frame_id for fix in fixes if fix.snr_db > -20} == {"west", "south"})
    assert not reference_poses


def test_every_scenario_field_has_a_parameter():
    parameters = {name: value * 2 + 1 for name, value in DEFAULT_PARAMETERS.items() if not isinstance(value, str)}
    parameters |= {name: 5.0 for name in DEFAULT_PARAMETERS if name.endswith("_at_s")}
    parameters |= {"hall": "warehouse", "timing": "unknown", "gnb": "north", "ue_id": "tug"}
    parameters |= {"polarisations": 2, "trouble": "bumped", "moved_fraction": 0.5}

    scenario = build_scenario(parameters)

    default_scenario = Scenario()
    field_names = [field.name for field in fields(Scenario)]
    assert [name for name in field_names if getattr(scenario, name) == getattr(default_scenario, name)] == []


def test_sim_site_file_matches_default_scenario(sim_site_path):
    expected_site = simulate_recording(build_scenario(DEFAULT_PARAMETERS)).site
    assert dump_site(read_site(sim_site_path)) == dump_site(expected_site)


@pytest.mark.parametrize("node_class", [PositioningNode, RecorderNode, SimulatorNode, TrackerNode])
def test_config_and_docs_list_every_parameter(ros, node_class):
    node = ros.start_node(node_class)
    defaults = {name: parameter.value for name, parameter in node.get_parameters_by_prefix("").items()}
    del defaults["use_sim_time"], defaults["start_type_description_service"]

    config = yaml.safe_load((REPOSITORY_ROOT / f"config/{node.get_name()}.yaml").read_text())
    reference_page = (REPOSITORY_ROOT / "docs/ros-reference.md").read_text()

    assert config == {f"/**/{node.get_name()}": {"ros__parameters": defaults}}
    assert [name for name in defaults if f"`{name}`" not in reference_page] == []
