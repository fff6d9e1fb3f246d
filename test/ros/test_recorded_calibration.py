"""A bag holds the calibration corrections that the positioning node started with, and replays start from them."""

import json
from pathlib import Path

import numpy as np
import pytest
from monitored_sites import get_site_model, simulate_site
from nr_positioning_msgs.msg import Csi, Fix

from nr_positioning import Locator
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.correction_store import CorrectionStore, format_corrections
from nr_positioning.estimation.model.model_file import save_model
from nr_positioning.evaluation.replay import locate_recordings
from nr_positioning.recordings import msg
from nr_positioning.recordings.reader import open_recording, read_initial_corrections
from nr_positioning.recordings.rosbag.bag_writer import BagWriter
from nr_positioning.recordings.rosbag.serialization import serialize_string
from nr_positioning.recordings.selection import DEFAULT_SELECTION
from nr_positioning.recordings.writer import write_recording
from nr_positioning.ros.common.conversions import create_csi_message, parse_fix_message
from nr_positioning.ros.describe_bag import DescribeBagNode
from nr_positioning.ros.positioning.node import PositioningNode
from nr_positioning.ros.recorder.node import RecorderNode
from nr_positioning.simulation.fault_injection import InjectedFault
from nr_positioning.site_file import read_site

RAMP_CORRECTION = CalibrationCorrection(np.radians([0, 30, 60, 90]), np.zeros(4))


def record_run_with_saved_correction(ros, site_path, directory):
    """Record 6 s of a node that starts with `RAMP_CORRECTION` to `directory`/bag, and return the node's fixes."""
    model = get_site_model("one_way")
    save_model(model, directory / "site.model")
    calibration_path = directory / "saved.json"
    calibration_path.write_text(format_corrections({"gnb": RAMP_CORRECTION}, model, ["gnb"]))
    recorder = ros.start_node(RecorderNode, site=site_path, record=True, bag=directory / "bag")
    parameters = {"model": directory / "site.model", "calibration_file": calibration_path, "max_age_s": 600}
    ros.start_node(PositioningNode, site=site_path, **parameters)
    fix_messages = ros.subscribe(Fix, "nr_fix")
    publisher = ros.create_publisher(Csi, "csi")
    ros.spin_for(0.3)

    snapshots = list(simulate_site("one_way", duration_s=6, injected_fault=InjectedFault.RAMP).iterate_snapshots())
    for snapshot in snapshots:
        publisher.publish(create_csi_message(snapshot))
    ros.wait_for_messages(fix_messages, len(snapshots))
    ros.wait_for_status("/recorder", lambda status: int(status.values.get("written", 0)) > 2 * len(snapshots))
    ros.stop_node(recorder)
    return [parse_fix_message(message) for message in fix_messages]


def test_replays_give_live_fixes_after_start_from_saved_correction(ros, sim_site_path, tmp_path):
    model = get_site_model("one_way")
    live_fixes = record_run_with_saved_correction(ros, sim_site_path, tmp_path)
    write_recording(open_recording(tmp_path / "bag"), tmp_path / "converted")

    assert live_fixes[-1].valid
    for paths in ([tmp_path / "bag"], [tmp_path / "converted"], [tmp_path / "bag", tmp_path / "converted"]):
        fixes = list(locate_recordings(paths, Locator(model), None, DEFAULT_SELECTION, use_tracker=False))
        assert [fix.reason for fix in fixes] == [fix.reason for fix in live_fixes]
        assert fixes[-1].position_m == pytest.approx(live_fixes[-1].position_m, abs=1e-3)

    ros.start_node(DescribeBagNode, answer=tmp_path / "answer.json", bag=tmp_path / "bag")
    calibration_path = Path(json.loads((tmp_path / "answer.json").read_text())["calibration_file"])
    correction = CorrectionStore(calibration_path, model).corrections["gnb"]
    assert correction.chain_phase_rad == pytest.approx(RAMP_CORRECTION.chain_phase_rad)


def test_first_intact_entry_of_each_gnb_is_read(sim_site_path, tmp_path):
    documents = [
        "{",
        '{"model": "a", "corrections": 3}',
        '{"model": "a", "corrections": {"west": null}}',
        '{"model": "b", "corrections": {"south": 1}}',
        '{"model": "a", "corrections": {"west": 2, "south": 3}}',
    ]
    with BagWriter(tmp_path / "bag", read_site(sim_site_path)) as bag:
        for index, document in enumerate(documents):
            bag.write_message("/tug/nr_calibration", msg.STRING, 10**9 + index, serialize_string(document))

    initial = json.loads(read_initial_corrections(tmp_path / "bag"))

    assert initial == {"model": "a", "corrections": {"west": None, "south": 3}}
