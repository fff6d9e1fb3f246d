"""The aerial_bridge node against a mock E3 agent on the loopback interface."""

import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from aerial_agent import TAI_OFFSET_NS, MockAgent, encode_row
from diagnostic_msgs.msg import DiagnosticStatus
from nr_positioning_msgs.msg import Csi, Fix
from nr_positioning_msgs.srv import BindUe
from srs_signals import SoundingUe, create_cell_parameters, measure_path

from nr_positioning.recordings.csi_message import parse_csi_message
from nr_positioning.ros.aerial_bridge import AerialBridgeNode
from nr_positioning.ros.common.conversions import get_stamp_ns
from nr_positioning.ros.positioning.node import PositioningNode

BRIDGE = "/aerial_bridge"
CELL_PARAMETERS = create_cell_parameters(273)
UE = SoundingUe(comb=2, bandwidth_config=63, first_block=0, port_count=2)
ROW = encode_row([UE], 273)


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setattr("nr_positioning.sources.client.RECONNECT_DELAY_S", 0.05)
    with closing(MockAgent()) as agent:
        yield agent


def start_bridge(ros, agent, **parameters):
    return ros.start_node(AerialBridgeNode, **agent.bridge_parameters, **CELL_PARAMETERS, **parameters)


def test_simulated_trajectory_gives_positions(ros, agent, recording, snapshots, sim_site_path):
    fixes = ros.subscribe(Fix, "nr_fix")
    start_bridge(ros, agent, single_ue="agv", timing="one_way", site=sim_site_path)
    ros.start_node(PositioningNode, site=sim_site_path)
    ros.publish_until(lambda: agent.send_slot([UE], 273, row=ROW), lambda: fixes)
    true_positions_m = recording.compute_true_positions(recording.stamp_ns)

    errors_m = []
    for snapshot, true_position_m in zip(snapshots[::3], true_positions_m[::3], strict=True):
        stamp_ns = time.time_ns()
        agent.send_slot([replace(UE, channel=snapshot.csi / abs(snapshot.csi).max())], 273, stamp_ns)
        ros.wait_until(lambda stamp_ns=stamp_ns: get_stamp_ns(fixes[-1]) == stamp_ns)
        if fixes[-1].valid:
            errors_m.append(np.hypot(*true_position_m - [fixes[-1].position.x, fixes[-1].position.y]))

    assert len(errors_m) >= 15
    assert np.median(errors_m) < 0.5


def test_restart_clears_bindings_and_publishing_resumes(ros, agent):
    csi_messages = ros.subscribe(Csi, "csi")
    start_bridge(ros, agent)
    ros.wait_for_status_text(BRIDGE, "no SRS arrives")
    ros.call_service(BindUe, f"{BRIDGE}/bind_ue", rnti=UE.rnti, ue_id="tug")
    ros.publish_until(lambda: agent.send_slot([UE], 273, row=ROW), lambda: csi_messages)

    agent.simulate_restart()
    ros.wait_until(lambda: agent.has_subscriber)
    agent.send_slot([UE], 273, row=ROW)
    status = ros.wait_for_status(BRIDGE, lambda status: status.values["unknown_rntis"] == "0x4601")
    ros.call_service(BindUe, f"{BRIDGE}/bind_ue", rnti=UE.rnti, ue_id="lift")
    agent.send_slot([replace(UE, angle_deg=-20)], 273)
    ros.wait_until(lambda: csi_messages[-1].ue_id == "lift")

    assert (status.values["connections"], status.values["bindings"]) == ("2", "")
    assert measure_path(parse_csi_message(csi_messages[-1])) == pytest.approx((-20, 80), abs=0.1)


@pytest.mark.parametrize("host_offset_ns", [0, TAI_OFFSET_NS], ids=["host_keeps_utc", "host_keeps_tai"])
def test_tai_offset_is_no_clock_error(ros, agent, host_offset_ns):
    bridge = start_bridge(ros, agent, single_ue="agv", max_clock_error_s=5.0)

    ros.publish_until(
        lambda: agent.send_slot([UE], 273, time.time_ns() - host_offset_ns, ROW),
        lambda: bridge.status().level.value == DiagnosticStatus.OK,
    )

    assert abs(float(bridge.status().values["measured_clock_offset_s"])) < 5


def test_hopping_ue_is_reported_and_prevents_single_ue_binding(ros, agent):
    hopping_ue = replace(UE, rnti=0x4602, first_symbol=12, bandwidth_index=1)
    bridge = start_bridge(ros, agent, single_ue="agv")

    ros.publish_until(
        lambda: agent.send_slot([UE, hopping_ue], 273, row=ROW),
        lambda: bridge.status().values["dropped_frequency_hopping"] >= 4,
    )

    status = bridge.status()
    assert "frequency hopping" in status.message
    assert (status.values["published"], status.values["unknown_rntis"]) == (0, "0x4601, 0x4602")


def test_cell_launch_file_selects_the_source(ros, agent):
    pytest.importorskip("ros2launch")
    arguments = CELL_PARAMETERS | agent.bridge_parameters | {"source": "aerial", "single_ue": "agv"}
    launch = ros.run_launch_file("cell.launch.py", *(f"{name}:={value}" for name, value in arguments.items()))
    fixes = ros.subscribe(Fix, "nr_fix")

    ros.publish_until(lambda: agent.send_slot([UE], 273, row=ROW), lambda: fixes)

    assert fixes[0].ue_id == "agv"
    launch.interrupt()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["source:=ocudu", "host:=gnb"], "host applies with source:=oai"),
        (["source:=arial"], "did you mean aerial?"),
        (["source:=aerial", "comb:=4"], "comb applies with source:=oai"),
    ],
)
def test_cell_launch_file_rejects_unusable_source(ros, arguments, expected_text):
    pytest.importorskip("ros2launch")
    launch = ros.run_launch_file("cell.launch.py", *arguments)

    assert launch.wait_for_exit() != 0
    assert expected_text in launch.read_log()
