"""The two cell.launch.py commands of docs/operation.md, against one mock OAI gNB for each cell."""

from contextlib import closing

import numpy as np
import pytest
from nr_positioning_msgs.msg import Csi, Fix
from nr_positioning_msgs.srv import BindUe
from oai_gnb import CELL_PARAMETERS, MockGnb

from nr_positioning.core.radio import Radio

SITE_YAML = """
gnbs:
  west: {height_m: 2.5, calibrated: true, pose_in_map: {x_m: 0, y_m: 10, yaw_deg: 0}}
  south: {height_m: 2.5, calibrated: true, pose_in_map: {x_m: 10, y_m: 0, yaw_deg: 90}}
robot: {antenna_height_m: 0.5}
fleet: {tug: {namespace: /tug}}
"""
RNTI_BY_GNB = {"west": 0x4601, "south": 0x4602}
PLANE_WAVE_CSI = 1000 * Radio.create_uniform().compute_steering_vector(np.full((1632, 2), (0.5, 0))).T


def test_fixes_follow_the_serving_cell(ros, tmp_path):
    pytest.importorskip("ros2launch")
    (tmp_path / "site.yaml").write_text(SITE_YAML)
    common_arguments = CELL_PARAMETERS | {
        "host": "127.0.0.1",
        "csi_topic": "/csi",
        "fleet": "true",
        "site": "site.yaml",
    }
    csi_messages = ros.subscribe(Csi, "/csi")
    fixes = ros.subscribe(Fix, "/tug/nr_fix")

    def serve_ue(name, gnb):
        """Send SRS occasions from `gnb` until its cell, `name`, has given a fix."""
        ros.call_service(BindUe, f"/{name}/oai_bridge/bind_ue", rnti=RNTI_BY_GNB[name], ue_id="tug")
        ros.publish_until(
            lambda: gnb.send_srs_occasion(PLANE_WAVE_CSI, RNTI_BY_GNB[name]),
            lambda: any(fix.header.frame_id == name for fix in fixes),
        )

    with closing(MockGnb()) as west, closing(MockGnb()) as south:
        gnbs = {"west": west, "south": south}
        launches = []
        for name, gnb in gnbs.items():
            arguments = common_arguments | {"namespace": name, "gnb": name, "port": gnb.port}
            assignments = [f"{key}:={value}" for key, value in arguments.items()]
            launches.append(ros.run_launch_file("cell.launch.py", *assignments))
        for name, gnb in gnbs.items():
            serve_ue(name, gnb)
        for launch in launches:
            launch.interrupt()

    stamps = [(fix.header.stamp.sec, fix.header.stamp.nanosec) for fix in fixes]
    assert len(set(stamps)) == len(stamps)  # each positioning node ignores the other cell's CSI
    assert {message.ue_id for message in csi_messages} == {"tug"}
    assert {fix.header.frame_id for fix in fixes} == {"west", "south"}
