"""The ocudu_bridge node against a mock gNB that writes its files to a tmpfs."""

import time
from contextlib import closing
from dataclasses import replace

import pytest
from nr_positioning_msgs.msg import Csi, Fix
from ocudu_files import MockOcudu
from srs_signals import SoundingUe, create_cell_parameters, measure_path

from nr_positioning.recordings.csi_message import parse_csi_message
from nr_positioning.ros.ocudu_bridge import OcuduBridgeNode

CELL_PARAMETERS = create_cell_parameters(51)
UE = SoundingUe(port_count=2)


@pytest.fixture
def gnb(monkeypatch):
    monkeypatch.setattr("nr_positioning.sources.client.RECONNECT_DELAY_S", 0.05)
    with closing(MockOcudu()) as gnb:
        yield gnb


def test_publishing_resumes_after_a_restart(ros, gnb):
    csi_messages = ros.subscribe(Csi, "csi")
    bridge = ros.start_node(OcuduBridgeNode, **gnb.bridge_parameters, **CELL_PARAMETERS, single_ue="agv")
    ros.publish_until(lambda: gnb.send_slot([UE]), lambda: csi_messages)

    gnb.simulate_restart()
    ros.publish_until(
        lambda: gnb.send_slot([replace(UE, rnti=0x4602, angle_deg=-20)]),
        lambda: measure_path(parse_csi_message(csi_messages[-1]))[0] < 0,
    )

    status = bridge.status()
    assert (status.values["connections"], status.values["bindings"]) == (2, "0x4602=agv")
    assert "clock" not in status.message
    assert measure_path(parse_csi_message(csi_messages[-1])) == pytest.approx((-20, 80), abs=0.2)


def test_cell_launch_file_selects_the_source(ros, gnb):
    pytest.importorskip("ros2launch")
    arguments = CELL_PARAMETERS | gnb.bridge_parameters | {"source": "ocudu", "single_ue": "agv"}
    launch = ros.run_launch_file("cell.launch.py", *(f"{name}:={value}" for name, value in arguments.items()))
    fixes = ros.subscribe(Fix, "nr_fix")

    ros.publish_until(lambda: gnb.send_slot([UE], time.time_ns()), lambda: fixes)

    assert fixes[0].ue_id == "agv"
    launch.interrupt()
