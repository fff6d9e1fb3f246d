"""Test of `train` and `locate` with two gNBs, of which one has unstable RF chain phases."""

from dataclasses import replace

import numpy as np
import pytest
from command_line import run_command
from training_runs import replace_snapshots, skip_fine_tuning
from warehouse_scenarios import TWO_GNB_SCENARIO

from nr_positioning import Refusal
from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.simulator import simulate_gnb_recordings
from nr_positioning.site_file import dump_site

CONVERGENCE_ROW_COUNT = 90


def randomize_chain_phases(recording):
    rng = np.random.default_rng(0)
    snapshots = [
        replace(snapshot, csi=snapshot.csi * np.exp(2j * np.pi * rng.random((4, 1))).astype(np.complex64))
        for snapshot in recording.read_raw_snapshots()
    ]
    return replace_snapshots(recording, snapshots)


@skip_fine_tuning()
def run_train(*arguments):
    return run_command("train", *arguments)


def locate_recordings(directory, names, *options):
    paths = [directory / f"{name}.npz" for name in names]
    run_command("locate", *paths, "--model", directory / "site.model", "--out", directory / "fixes.csv", *options)
    return np.genfromtxt(directory / "fixes.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")


@pytest.fixture(scope="module")
def recordings():
    nominal_recording, faulty_recording = simulate_gnb_recordings(TWO_GNB_SCENARIO)
    return {"nominal": nominal_recording, "faulty": randomize_chain_phases(faulty_recording)}


@pytest.fixture(scope="module")
def directory(recordings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("faulty_gnb")
    for name, recording in recordings.items():
        write_recording(recording, directory / f"{name}.npz")
    output = run_train(directory / "nominal.npz", directory / "faulty.npz", "--out", directory / "site.model")
    (directory / "train.txt").write_text(output, encoding="utf-8")
    return directory


def test_faulty_gnb_is_left_out_by_name_with_its_cause(recordings, directory):
    output = (directory / "train.txt").read_text(encoding="utf-8")

    assert f"gNB {recordings['faulty'].gnb} is left out: labels and radio disagree on the angles" in output
    assert "(--site)" in output


def test_faulty_gnb_is_left_out_of_labelling_from_odometry(recordings, directory):
    paths = [directory / "faulty.npz", directory / "nominal.npz"]

    output = run_train(*paths, "--reference", "none", "--out", directory / "odometry.model")

    assert f"gNB {recordings['faulty'].gnb} is left out" in output
    assert "Labels from the fixes and the odometry" in output


def test_training_fails_if_no_gnb_is_left(tmp_path):
    recordings = simulate_gnb_recordings(replace(TWO_GNB_SCENARIO, duration_s=40))
    paths = [tmp_path / f"{recording.gnb}.npz" for recording in recordings]
    for recording, path in zip(recordings, paths, strict=True):
        write_recording(randomize_chain_phases(recording), path)

    with pytest.raises(Refusal, match="no gNB can be trained") as error:
        run_train(*paths, "--out", tmp_path / "none.model")

    assert all(f"\n{recording.gnb}: labels" in str(error.value) for recording in recordings)
    assert not (tmp_path / "none.model").exists()


def test_fixes_of_the_excluded_gnb_are_invalid(directory):
    assert set(locate_recordings(directory, ["faulty"])["reason"]) == {"excluded_gnb"}


@pytest.mark.parametrize("names", [("nominal", "faulty"), ("faulty", "nominal")], ids=["nominal_first", "faulty_first"])
def test_tracker_uses_the_other_gnb(recordings, directory, names):
    fixes = locate_recordings(directory, names, "--track")[CONVERGENCE_ROW_COUNT:]

    true_m = recordings[names[0]].compute_true_positions(fixes["stamp_ns"])
    error_m = np.linalg.norm(np.column_stack([fixes["x"], fixes["y"]]) - true_m, axis=1)
    assert fixes["valid"].all()
    assert np.quantile(error_m, 0.9) < 0.5


def test_excluded_gnb_needs_no_pose(recordings, directory):
    site = recordings["nominal"].site
    gnbs = {recording.gnb: recording.site.get_gnb(recording.gnb) for recording in recordings.values()}
    gnbs[recordings["faulty"].gnb] = replace(gnbs[recordings["faulty"].gnb], pose_in_map=None)
    (directory / "site.yaml").write_text(dump_site(replace(site, gnbs=gnbs)), encoding="utf-8")

    fixes = locate_recordings(directory, ["nominal", "faulty"], "--track", "--site", directory / "site.yaml")

    assert fixes["valid"][CONVERGENCE_ROW_COUNT:].all()
