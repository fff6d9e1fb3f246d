"""Running nodes take a new model, and report a model that differs from their input's or from the site file."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
from nr_positioning_msgs.msg import Csi, Fix
from rcl_interfaces.srv import SetParameters
from rclpy.parameter import Parameter

from nr_positioning.core.fix import Fix as LibraryFix
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.ros.common.conversions import create_csi_message, create_fix_message
from nr_positioning.ros.positioning.node import PositioningNode
from nr_positioning.ros.tracker import TrackerNode
from nr_positioning.site_file import read_site

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
SITE_MODEL_PATH = RELEASED_DIRECTORY / "warehouse.model"


@pytest.fixture
def other_model_path(tmp_path):
    """Return the path of a model that supports any radio, and whose id differs from the default model's."""
    save_model(Model(replace(load_model().pretrained, max_range_m=50.0)), tmp_path / "other.model")
    return tmp_path / "other.model"


def set_model(ros, node_name, path):
    parameters = [Parameter("model", value=str(path)).to_parameter_msg()]
    return ros.call_service(SetParameters, f"{node_name}/set_parameters", parameters=parameters).results[0]


def test_positioning_changes_only_to_a_model_that_supports_its_csi(ros, sim_site_path, snapshots, other_model_path):
    ros.start_node(PositioningNode, site=sim_site_path, max_age_s=600, require_calibration=False)
    fixes = ros.subscribe(Fix, "nr_fix")
    publisher = ros.create_publisher(Csi, "csi")

    def locate_next_snapshot():
        count = len(fixes)
        publisher.publish(create_csi_message(snapshots[count]))
        return ros.wait_for_messages(fixes, count + 1)[-1]

    assert locate_next_snapshot().valid
    assert "trained for gNB 'west'" in set_model(ros, "/positioning", SITE_MODEL_PATH).reason
    assert "corrupt" in set_model(ros, "/positioning", sim_site_path).reason
    assert locate_next_snapshot().model_id == load_model().id

    assert set_model(ros, "/positioning", other_model_path).successful
    fix = locate_next_snapshot()
    assert (fix.valid, fix.model_id) == (True, load_model(other_model_path).id)


def test_tracker_reports_another_model_until_it_has_that_one(ros, other_model_path):
    ros.start_node(TrackerNode, site=RELEASED_DIRECTORY / "warehouse_site.yaml", model=other_model_path)
    model_id = load_model(SITE_MODEL_PATH).id
    publisher = ros.create_publisher(Fix, "nr_fix")
    fix = LibraryFix(10**18, "agv", "west", angle_rad=0.1, angle_std_rad=0.01, model_id=model_id, site_trained=True)
    publisher.publish(create_fix_message(fix))

    ros.wait_for_status_text("/tracker", f"the fixes come from model {model_id}")
    assert set_model(ros, "/tracker", SITE_MODEL_PATH).successful
    status = ros.wait_for_status("/tracker", lambda status: status.values["model"] == model_id)
    assert "model" not in status.message


@pytest.mark.parametrize(("node_class", "name"), [(PositioningNode, "/positioning"), (TrackerNode, "/tracker")])
def test_site_file_with_another_tilt_is_reported(ros, tmp_path, node_class, name):
    site_path = tmp_path / "site.yaml"
    site_path.write_text((RELEASED_DIRECTORY / "warehouse_site.yaml").read_text().replace("deg: 8.0", "deg: 12"))

    ros.start_node(node_class, site=site_path, model=SITE_MODEL_PATH)

    assert "the tilt_deg of 'west' is 12, and was 8" in ros.wait_for_status_text(name, "does not fit").message


@pytest.mark.parametrize(("node_class", "name"), [(PositioningNode, "/positioning"), (TrackerNode, "/tracker")])
def test_model_for_another_gnb_yaw_is_rejected(ros, tmp_path, node_class, name):
    site_path = RELEASED_DIRECTORY / "warehouse_site.yaml"
    gnb = read_site(site_path).get_gnb("west")
    x_m, y_m, yaw_rad = gnb.pose_in_map
    replaced_gnb = replace(gnb, pose_in_map=(x_m, y_m, yaw_rad + math.radians(0.8)), yaw_std_rad=math.radians(0.5))
    origins = {"west": GnbOrigin.from_configuration(replaced_gnb, ())}
    save_model(replace(load_model(SITE_MODEL_PATH), origins=origins), tmp_path / "replaced.model")
    ros.start_node(node_class, site=site_path, model=SITE_MODEL_PATH)

    result = set_model(ros, name, tmp_path / "replaced.model")

    assert not result.successful
    assert "the pose_in_map of 'west' differs by 0.00 m and 0.8°. Restart the nodes" in result.reason
