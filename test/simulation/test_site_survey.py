"""Tests of the simulated site's map and measured poses, and of the simulated changes to a site."""

import math
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from nr_positioning.cli.main import app
from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, UNKNOWN, read_occupancy_map
from nr_positioning.core.errors import Refusal
from nr_positioning.core.se2 import transform_points
from nr_positioning.recordings.reader import open_recording
from nr_positioning.recordings.selection import SourceSelection
from nr_positioning.simulation.environments import build_layout
from nr_positioning.simulation.scenario import Environment, Scenario
from nr_positioning.simulation.simulator import DEFAULT_GNB_IN_MAP, simulate_recording


def run_simulate(*arguments):
    command = ["simulate", "--duration-s", "1", "--tones", "64", *map(str, arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def test_map_shows_walls_and_racks_in_map_frame(tmp_path):
    run_simulate(tmp_path / "run", "--hall", "warehouse", "--map-out", tmp_path / "map.yaml")

    expected_by_position = {  # in the gNB frame; the walls are at x = 22 m and y = -10 m
        (21.9, 0): FREE,
        (22.1, 0): OCCUPIED,
        (22.3, 0): UNKNOWN,
        (5, -9.9): FREE,
        (5, -10.1): OCCUPIED,
        (12, 1.5): OCCUPIED,  # a rack
        (12, 3): FREE,  # an aisle
    }
    position_m = transform_points(np.array(DEFAULT_GNB_IN_MAP), np.array(list(expected_by_position)))
    occupancy = read_occupancy_map(tmp_path / "map.yaml").sample_occupancy(position_m)
    assert occupancy.tolist() == list(expected_by_position.values())


@pytest.mark.parametrize("existing_name", ["map.yaml", "map.png"])
def test_existing_map_is_not_replaced(tmp_path, existing_name):
    (tmp_path / existing_name).write_text("the user's map")

    with pytest.raises(Refusal, match="exists already"):
        run_simulate(tmp_path / "run", "--map-out", tmp_path / "map.yaml")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["the user's map"]


def test_pose_errors_change_site_file_but_not_reference(tmp_path):
    run_simulate(tmp_path / "run", "--hall", "large_warehouse", "--pose-errors")

    recording = open_recording(tmp_path / "run", selection=SourceSelection(gnb="west"))
    gnbs = recording.site.gnbs
    assert gnbs["west"].pose_in_map == pytest.approx((0.7, 9.8, math.radians(2.5)))
    assert gnbs["south"].pose_in_map == pytest.approx((24.8, 0.7, math.radians(87.5)))
    assert (gnbs["west"].position_std_m, gnbs["west"].yaw_std_rad) == pytest.approx((0.2, math.radians(2.5)))
    assert recording.reference.pose[0] == pytest.approx([7.5, 10, 0])


def test_moved_fraction_moves_only_that_fraction_of_scatterers():
    layout = build_layout(Environment.WAREHOUSE, np.random.default_rng(0))

    moved_layout = layout.move_scatterers(np.random.default_rng(1), 0.25)

    has_moved = (moved_layout.room.scatterer_m != layout.room.scatterer_m).any(axis=-1)
    assert (has_moved.sum(), has_moved.size) == (4, 16)


def test_moved_fraction_changes_csi():
    scenario = Scenario(duration_s=0.2)

    snapshot = next(simulate_recording(scenario).read_raw_snapshots())
    moved_snapshot = next(simulate_recording(replace(scenario, moved_fraction=1)).read_raw_snapshots())

    correlation = abs(np.vdot(snapshot.csi, moved_snapshot.csi)) / np.vdot(snapshot.csi, snapshot.csi).real
    assert not np.allclose(snapshot.csi, moved_snapshot.csi)
    assert correlation > 0.5  # the direct path and the array are the same
