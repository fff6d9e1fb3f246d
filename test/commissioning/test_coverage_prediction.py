"""The coverage prediction against closed forms and the simulator's blockage, and the `plan` command."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.plan import rasterize_environment
from nr_positioning.cli.main import app
from nr_positioning.commissioning.coverage_prediction import (
    COVERAGE_PREDICTION_PARAMETERS,
    Visibility,
    compute_p90_radius,
    predict_coverage,
)
from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, UNKNOWN, OccupancyMap
from nr_positioning.core.errors import Refusal
from nr_positioning.core.se2 import compose_poses, invert_pose, transform_points
from nr_positioning.core.site import Gnb, Robot, Site
from nr_positioning.core.snapshot import Timing
from nr_positioning.simulation.environments import build_layout
from nr_positioning.simulation.scenario import Environment, Scenario
from nr_positioning.simulation.simulator import simulate_recording

CONFIG_DIRECTORY = Path(__file__).parents[2] / "config"


def create_empty_map():
    """Create a free square of 20 m, centred on the origin."""
    return OccupancyMap(np.full((200, 200), FREE, np.uint8), 0.1, np.array([-10.0, -10, 0]))


def create_site(*gnb_poses, antenna_height_m=1.0):
    """Create a site with gNBs named "0", "1", ... at a height of 1 m."""
    gnbs = {str(index): Gnb(1.0, pose_in_map=pose) for index, pose in enumerate(gnb_poses)}
    return Site(gnbs, Robot(antenna_height_m))


def sample_grid(prediction, grid, position_m):
    pixel = np.rint(prediction.coarse_map.convert_to_pixel(np.array(position_m))).astype(int)
    return grid[tuple(pixel.T)]


def get_positions(prediction, mask):
    return prediction.coarse_map.convert_to_position(np.argwhere(mask))


@pytest.fixture(scope="module")
def warehouse():
    """Return the large warehouse's map and site, and the median of its predicted p90."""
    occupancy_map, obstacle_height_m = rasterize_environment(Environment.LARGE_WAREHOUSE)
    site = simulate_recording(Scenario(hall=Environment.LARGE_WAREHOUSE)).site
    prediction = predict_coverage(occupancy_map, site, Timing.UNKNOWN, obstacle_height_m)
    return occupancy_map, site, np.nanmedian(prediction.p90_m)


@pytest.mark.parametrize("minor_std", [0.02, 1, 2], ids=["line", "ellipse", "circle"])
def test_p90_radius_matches_sampled_quantile(minor_std):
    std = np.array([2.0, minor_std])
    errors = np.random.default_rng(0).normal(size=(100_000, 2)) * std

    (radius,) = compute_p90_radius(np.diag(std**-2)[None])

    assert radius == pytest.approx(np.quantile(np.hypot(*errors.T), 0.9), rel=0.015)


def test_empty_map_gives_sector_area_and_rayleigh_error():
    range_std_m = COVERAGE_PREDICTION_PARAMETERS.toa_range_std_m
    isotropic_range_m = range_std_m / COVERAGE_PREDICTION_PARAMETERS.direction_cosine_std

    prediction = predict_coverage(create_empty_map(), create_site((0, 0, 0)), Timing.ONE_WAY)

    sector_fraction = (200 - 100 * math.tan(math.pi / 6)) / 400
    assert prediction.compute_area_fraction(prediction.p90_m < 1) == pytest.approx(sector_fraction, abs=0.01)
    rayleigh_p90_m = math.sqrt(-2 * math.log(0.1)) * range_std_m
    assert sample_grid(prediction, prediction.p90_m, [isotropic_range_m, 0]) == pytest.approx(rayleigh_p90_m, rel=0.08)


@pytest.mark.parametrize("seed", range(3))
def test_nlos_matches_simulator_in_any_map_frame(warehouse, seed):
    occupancy_map, site, expected_median_p90_m = warehouse
    rng = np.random.default_rng(seed)
    transform = rng.uniform(-50, 50, 3)
    layout = build_layout(Environment.LARGE_WAREHOUSE, rng)
    moved_map = replace(occupancy_map, origin=compose_poses(transform, occupancy_map.origin))
    moved_gnbs = {
        name: replace(gnb, pose_in_map=compose_poses(transform, np.array(gnb.pose_in_map)))
        for name, gnb in site.gnbs.items()
    }

    prediction = predict_coverage(moved_map, replace(site, gnbs=moved_gnbs), Timing.UNKNOWN, obstacle_height_m=2.2)

    assert set(layout.gnbs) == {"west", "south"}
    map_in_layout = invert_pose(prediction.gnb_poses["west"])
    for name, gnb_pose in layout.gnbs.items():
        is_in_coverage = prediction.visibility[name] > Visibility.OUT_OF_COVERAGE
        offset_m = transform_points(map_in_layout, get_positions(prediction, is_in_coverage)) - gnb_pose[:2]
        ue_positions_m = np.c_[offset_m, np.full(len(offset_m), -5.4)]
        is_blocked = layout.shift_origin(np.array(gnb_pose[:2])).compute_blockage_loss_db(ue_positions_m) > 0
        is_nlos = prediction.visibility[name][is_in_coverage] == Visibility.NLOS
        assert is_blocked.mean() > 0.2
        assert np.mean(is_blocked == is_nlos) > 0.97
    assert np.nanmedian(prediction.p90_m) == pytest.approx(expected_median_p90_m, rel=1e-3)


def test_diagonal_wall_blocks_but_small_obstacle_and_mounting_wall_do_not():
    occupancy_map = replace(create_empty_map(), resolution_m=0.05, origin=np.zeros(3))
    occupancy_map.occupancy[np.arange(200), 199 - np.arange(200)] = OCCUPIED  # along x + y = 10 m
    occupancy_map.occupancy[20, 20] = OCCUPIED
    occupancy_map.occupancy[:2, :6] = OCCUPIED

    prediction = predict_coverage(occupancy_map, create_site((0, 0, math.pi / 4)), Timing.UNKNOWN)

    visibility = prediction.visibility["0"]
    assert get_positions(prediction, visibility == Visibility.LOS).sum(axis=1).max() < 10.1
    assert get_positions(prediction, visibility == Visibility.NLOS).sum(axis=1).min() > 9.9


def create_two_rooms(wall=OCCUPIED, exterior=UNKNOWN):
    """Create rooms over x = 0 to 6 m and 6.1 to 10 m, both over y = 0 to 5 m, with 5 m of `exterior` around them."""
    occupancy = np.full((150, 200), exterior, np.uint8)
    occupancy[49:101, 49:151] = wall
    occupancy[50:100, 50:150] = FREE
    occupancy[50:100, 110] = wall
    return OccupancyMap(occupancy, 0.1, np.array([-5.0, -5, 0]))


@pytest.mark.parametrize(
    "gnb_pose",
    [
        pytest.param((5.9, 0.1, 1.8), id="corner"),
        pytest.param((5.95, 0.1, math.pi / 2), id="along_wall"),
        pytest.param((6.05, -0.05, 2.0), id="inside_corner"),
        pytest.param((5.8, -0.2, 1.8), id="behind_mounting_wall"),
    ],
)
def test_wall_beside_gnb_blocks_but_mounting_wall_does_not(gnb_pose):
    prediction = predict_coverage(create_two_rooms(), create_site(gnb_pose), Timing.UNKNOWN)

    visibility = prediction.visibility["0"]
    assert get_positions(prediction, visibility == Visibility.LOS)[:, 0].max() < 6
    assert sample_grid(prediction, visibility, [3, 4]) == Visibility.LOS


@pytest.mark.parametrize(
    ("wall", "exterior", "expected_hidden_fraction", "expected_exterior_m2"),
    [
        pytest.param(OCCUPIED, UNKNOWN, 0, 0, id="slam_map"),
        pytest.param(UNKNOWN, UNKNOWN, 0.4, 0, id="grey_walls"),
        pytest.param(OCCUPIED, FREE, 0, 300 - 10.2 * 5.2, id="white_page"),
    ],
)
def test_colours_of_walls_and_exterior_do_not_change_coverage(
    wall, exterior, expected_hidden_fraction, expected_exterior_m2
):
    prediction = predict_coverage(create_two_rooms(wall, exterior), create_site((0.1, 2.5, 0)), Timing.UNKNOWN)

    los_area_m2 = 30 - 2.5**2 * math.tan(math.pi / 6) - 0.5  # without the corners and the strip behind the gNB
    assert prediction.free_area_m2 == pytest.approx(50, rel=0.03)
    assert prediction.compute_area_fraction(prediction.p90_m < 1) == pytest.approx(los_area_m2 / 50, abs=0.03)
    hidden_fraction = prediction.compute_area_fraction(prediction.is_hidden_by_unknown)
    assert hidden_fraction == pytest.approx(expected_hidden_fraction, abs=0.02)
    assert prediction.exterior_area_m2 == pytest.approx(expected_exterior_m2)
    assert prediction.unenclosed_fraction == 0


def test_exterior_behind_an_open_door_is_reported():
    occupancy_map = create_two_rooms(exterior=FREE)
    occupancy_map.occupancy[100, 70:80] = FREE

    prediction = predict_coverage(occupancy_map, create_site((0.1, 2.5, 0)), Timing.UNKNOWN)

    assert prediction.unenclosed_fraction == pytest.approx(5 / 6, abs=0.01)


def test_antenna_above_gnb_has_los_only_if_path_clears_obstacle():
    occupancy_map = create_empty_map()
    occupancy_map.occupancy[:, 120] = OCCUPIED  # at x = 2 m
    site = create_site((0, 0, 0), antenna_height_m=3.0)

    prediction = predict_coverage(occupancy_map, site, Timing.UNKNOWN, obstacle_height_m=2.0)

    assert sample_grid(prediction, prediction.visibility["0"], [3, 0]) == Visibility.LOS
    assert sample_grid(prediction, prediction.visibility["0"], [6, 0]) == Visibility.NLOS


def test_pose_uncertainty_adds_to_the_error_and_a_baseline_bounds_that_of_the_yaw():
    def predict_p90_m(*gnb_poses):
        gnbs = create_site(*gnb_poses).gnbs
        gnbs = {name: replace(gnb, position_std_m=0.2, yaw_std_rad=0.1) for name, gnb in gnbs.items()}
        prediction = predict_coverage(create_empty_map(), Site(gnbs, Robot(1.0)), Timing.ONE_WAY)
        return sample_grid(prediction, prediction.p90_m, [5, 0])

    assert predict_p90_m((-10, 0, 0)) == pytest.approx(1.645 * math.hypot(0.1 * 15, 0.2), rel=0.03)
    assert 1.645 * 0.2 < predict_p90_m((-10, 0, 0), (-10, 100, 0)) < 0.55


def test_second_gnb_reduces_error_only_within_range():
    distant = predict_coverage(create_empty_map(), create_site((-10, 0, 0), (500, 0, 3)), Timing.UNKNOWN)
    nearby = predict_coverage(create_empty_map(), create_site((-10, 0, 0), (5, -10, math.pi / 2)), Timing.UNKNOWN)

    assert distant.is_on_map("0")
    assert not distant.is_on_map("1")
    assert Visibility.LOS not in distant.visibility["1"]
    assert sample_grid(nearby, nearby.p90_m, [5, 0]) < 0.7 * sample_grid(distant, distant.p90_m, [5, 0])


@pytest.mark.parametrize(
    ("site", "expected_message"),
    [
        pytest.param(Site(), "no gNB", id="no_gnb"),
        pytest.param(Site({"a": Gnb(3)}), "where 'a' is mounted", id="no_pose"),
        pytest.param(create_site((0, 0, 0), antenna_height_m=None), "antenna_height_m", id="no_antenna_height"),
    ],
)
def test_incomplete_site_is_rejected(site, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        predict_coverage(create_empty_map(), site, Timing.UNKNOWN)


def test_plan_command_replaces_its_plot_but_not_the_map_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in CONFIG_DIRECTORY.glob("large_warehouse.*"):
        shutil.copy(source, tmp_path)
    Path("site.yaml").write_text(
        "gnbs: {west: {height_m: 6, pose_in_map: {x_m: 0.5, y_m: 10, yaw_deg: 0}}}\nrobot: {antenna_height_m: 0.6}"
    )
    command = ["plan", "large_warehouse.yaml", "--site", "site.yaml", "--out"]

    first_run = CliRunner().invoke(app, [*command, "plan.png"])
    run_without_obstacles = CliRunner().invoke(app, [*command, "plan.png", "--obstacle-height-m", "0"])
    run_onto_map_image = CliRunner().invoke(app, [*command, "large_warehouse.png"])

    assert "of 586 m² of floor" in first_run.output
    assert "; 0% is blocked (NLOS)" in run_without_obstacles.output
    assert "not a plot written by" in str(run_onto_map_image.exception)
