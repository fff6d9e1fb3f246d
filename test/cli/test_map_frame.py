"""Test of `train` with a map or with floor marks, and of `locate --frame map`, on simulated CSI."""

import math
from dataclasses import replace

import numpy as np
import pytest
from command_line import run_command
from drawn_maps import draw_room, write_map

from nr_positioning.core.radio import Radio
from nr_positioning.core.se2 import transform_points
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.evaluation.metrics import CHI2_95
from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import DEFAULT_GNB_IN_MAP, simulate_recording

SCENARIO = Scenario(
    duration_s=200, rate_hz=3, radio=Radio.create_uniform(tone_count=204, tone_spacing_hz=480e3), timing=Timing.UNKNOWN
)
ROOM_IN_GNB_M = np.array([[-0.5, -13], [19, -13], [19, 15], [-0.5, 15]])
MEASURED_SITE = """
gnbs: {gnb: {height_m: 2.5, pose_in_map: {x_m: 2.15, y_m: 0.85, yaw_deg: 32}}}
robot: {antenna_height_m: 0.6}
"""
CONVERGENCE_ROW_COUNT = 90


@pytest.fixture(scope="module")
def recording():
    return simulate_recording(SCENARIO)


@pytest.fixture(scope="module")
def directory(recording, tmp_path_factory):
    """Return a directory with a run without ground truth, a measured site file, a map and floor marks."""
    path = tmp_path_factory.mktemp("site")
    write_recording(replace(recording, reference=None), path / "run")
    (path / "tape.yaml").write_text(MEASURED_SITE)
    write_map(draw_room(transform_points(np.array(DEFAULT_GNB_IN_MAP), ROOM_IN_GNB_M)), path / "map.yaml")
    marks = zip(recording.reference.stamp_ns[30::120], recording.reference.pose[30::120], strict=True)
    (path / "marks.tum").write_text("".join(f"{stamp_ns / 1e9} {x} {y} 0 0 0 0 1\n" for stamp_ns, (x, y, _) in marks))
    return path


@pytest.mark.parametrize(
    ("option", "file_name", "expected_text"),
    [
        pytest.param("--map", "map.yaml", "walls of the map", id="walls"),
        pytest.param("--reference", "marks.tum", "positions of the reference", id="floor_marks"),
    ],
)
def test_registered_site_tracks_in_the_map(recording, directory, tmp_path, option, file_name, expected_text):
    run = directory / "run"
    model = tmp_path / "site.model"

    output = run_command(
        "train", run, "--site", directory / "tape.yaml", option, directory / file_name, "--effort", 0.01, "--out", model
    )
    options = ["--site", tmp_path / "site.site.yaml", "--model", model, "--track", "--frame", "map"]
    run_command("locate", run, *options, "--out", tmp_path / "fixes.csv")

    fixes = np.loadtxt(tmp_path / "fixes.csv", delimiter=",", skiprows=1, usecols=range(1, 6))
    errors_m = (fixes[:, :2] - recording.reference.pose[:, :2])[CONVERGENCE_ROW_COUNT:]
    information = np.linalg.inv(fixes[CONVERGENCE_ROW_COUNT:, [2, 3, 3, 4]].reshape(-1, 2, 2))
    origin = load_model(model).origins["gnb"]
    assert math.dist(origin.measured_pose_in_map[:2], origin.pose_in_map[:2]) > 0.05
    assert (len(origin.reflection_points_m) > 100) == (option == "--map")  # they are only drawn on a map
    assert expected_text in output
    assert np.quantile(np.linalg.norm(errors_m, axis=1), 0.9) < 0.3  # the measured pose alone gives 0.7 m
    assert np.mean(np.einsum("ni,nij,nj->n", errors_m, information, errors_m) < CHI2_95) > 0.9
