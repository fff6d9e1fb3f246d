"""One bridge and one positioning node for each of two gNBs, and a UE that is handed over between them."""

import numpy as np
from nr_positioning_msgs.msg import Fix
from oai_gnb import CELL_PARAMETERS, MockGnb

from nr_positioning.core.radio import Radio
from nr_positioning.ros.oai_bridge import OaiBridgeNode
from nr_positioning.ros.positioning.node import PositioningNode

SITE_YAML = """
gnbs: {west: {height_m: 2.5, calibrated: true}, south: {height_m: 2.5, calibrated: true}}
robot: {antenna_height_m: 0.5}
fleet: {agv: {namespace: /tug}}
"""


def create_csi(sine, rng):
    plane_wave = Radio.create_uniform().compute_steering_vector(np.full((1632, 2), (sine, 0))).T
    return 1000 * plane_wave + 30 * rng.normal(size=(4, 3264)).view(complex)


def test_robot_gets_fixes_from_its_serving_cell(ros, tmp_path):
    site_path = tmp_path / "site.yaml"
    site_path.write_text(SITE_YAML)
    rng = np.random.default_rng(0)
    fixes = ros.subscribe(Fix, "/tug/nr_fix")
    gnbs = {"west": MockGnb(), "south": MockGnb()}
    try:
        for name, gnb in gnbs.items():
            common = {"namespace": name, "remappings": {"csi": "/csi"}, "site": site_path, "gnb": name}
            ros.start_node(OaiBridgeNode, **common, host="127.0.0.1", port=gnb.port, single_ue="agv", **CELL_PARAMETERS)
            ros.start_node(PositioningNode, **common, fleet=True, method="first-path")
            ros.wait_until(gnb.tracing_started.is_set)

        for name, sine in (("west", 0.5), ("south", -0.3), ("west", 0.1)):
            ros.publish_until(
                lambda name=name, sine=sine: gnbs[name].send_srs_occasion(create_csi(sine, rng)),
                lambda name=name: fixes and fixes[-1].header.frame_id == name,
            )
            assert fixes[-1].valid
            assert abs(np.sin(fixes[-1].angle_rad) - sine) < 0.02
    finally:
        for gnb in gnbs.values():
            gnb.close()

    sources = [(fix.header.frame_id, fix.header.stamp.sec, fix.header.stamp.nanosec) for fix in fixes]
    assert len(set(sources)) == len(sources)
