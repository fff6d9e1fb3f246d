"""`evaluate --target-m` on a tracked run, against a reference and against checkpoints with known errors."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner
from warehouse_scenarios import HANDOVER_SCENARIO

from nr_positioning.cli.main import app
from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.simulator import simulate_gnb_recordings

MAP_PATH = Path(__file__).parents[2] / "config/large_warehouse.yaml"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return the path of a bag with handovers, and its reference."""
    recording, *other_gnb_recordings = simulate_gnb_recordings(HANDOVER_SCENARIO)
    bag_path = tmp_path_factory.mktemp("acceptance") / "bag"
    write_recording(recording, bag_path, other_gnb_recordings)
    return bag_path, recording.reference


def run_acceptance_test(bag_path, output_directory, *options):
    """Return the exit status and metrics.json of a test with a target of 1 m."""
    arguments = ["evaluate", bag_path, "--track", "--skip-s", 20, "--target-m", 1, "--out", output_directory, *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, json.loads((output_directory / "metrics.json").read_text())


def test_run_passes_against_its_reference(run, tmp_path):
    bag_path, _ = run

    exit_status, metrics = run_acceptance_test(bag_path, tmp_path, "--map", MAP_PATH)

    acceptance = metrics["acceptance"]
    assert (exit_status, acceptance["passed"], acceptance["samples"]) == (0, True, 200)
    assert acceptance["p90_m"] == pytest.approx(metrics["p90_m"], abs=0.05)
    assert acceptance["p90_m"] <= acceptance["p99_m"] <= acceptance["max_m"] < 2
    assert acceptance["heading_p90_deg"] < 10


def test_run_fails_against_displaced_checkpoints(run, tmp_path):
    bag_path, reference = run
    stamp_ns = HANDOVER_SCENARIO.start_ns + np.array([25_110, 37_030, 51_420, 66_870]) * 10**6
    x_m, y_m, yaw_rad = (reference.interpolate_pose(stamp_ns) + np.array([3, 0, np.radians(20)])).T
    zeros = np.zeros(4)
    rows = np.column_stack([stamp_ns / 1e9, x_m, y_m, zeros, zeros, zeros, np.sin(yaw_rad / 2), np.cos(yaw_rad / 2)])
    np.savetxt(tmp_path / "marks.tum", rows)

    exit_status, metrics = run_acceptance_test(bag_path, tmp_path / "out", "--reference", tmp_path / "marks.tum")

    acceptance = metrics["acceptance"]
    assert (exit_status, acceptance["passed"], acceptance["samples"], metrics["scored"]) == (3, False, 4, 4)
    assert acceptance["p50_m"] == pytest.approx(3, abs=0.5)
    assert acceptance["heading_p90_deg"] == pytest.approx(20, abs=8)
