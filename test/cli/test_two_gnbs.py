"""Test of `train` and `locate --track` with one bag from each of two gNBs."""

from dataclasses import replace

import numpy as np
from command_line import run_command
from warehouse_scenarios import TWO_GNB_SCENARIO

from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.simulator import simulate_gnb_recordings

CONVERGENCE_ROW_COUNT = 90


def test_two_bags_give_one_track_in_first_gnb_frame(tmp_path):
    recordings = simulate_gnb_recordings(replace(TWO_GNB_SCENARIO, duration_s=240))
    for recording in recordings:
        write_recording(recording, tmp_path / recording.gnb)
    bag_paths = [tmp_path / recording.gnb for recording in recordings]
    model_path = tmp_path / "site.model"
    fixes_path = tmp_path / "fixes.csv"

    run_command("train", *bag_paths, "--reference", "none", "--effort", "0.01", "--out", model_path)
    run_command("locate", *bag_paths, "--model", model_path, "--track", "--out", fixes_path)

    fixes = np.genfromtxt(fixes_path, delimiter=",", names=True, dtype=None, encoding="utf-8")[CONVERGENCE_ROW_COUNT:]
    true_m = recordings[0].compute_true_positions(fixes["stamp_ns"])
    error_m = np.linalg.norm(np.column_stack([fixes["x"], fixes["y"]]) - true_m, axis=1)
    assert len(fixes) == recordings[0].snapshot_count - CONVERGENCE_ROW_COUNT
    assert fixes["valid"].all()
    assert np.quantile(error_m, 0.9) < 0.4
