"""The covered area of a training run, and the recommendations for continuing it."""

import numpy as np
import pytest

from nr_positioning.commissioning.occupancy_map import FREE, OCCUPIED, OccupancyMap
from nr_positioning.commissioning.plots import is_replaceable_plot, write_survey_coverage_plot
from nr_positioning.commissioning.survey_coverage import MapOverlay, PassCount, SurveyRoute, assess_survey_coverage
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.se2 import transform_points
from nr_positioning.estimation.model.coverage import COVERAGE_RADIUS_M, CoverageMap

LAP = [(15, -5), (15, 5), (5, 5), (5, -5)]  # the corners of a square with a perimeter of 40 m
MOUNTING = Mounting(-2)
FACING_ROUTE = (np.zeros(3), MOUNTING)
FACING_AWAY = (np.array([0, 0, np.pi]), MOUNTING)


def create_route(waypoints, frame_pose=(0, 0, 0), step_m=0.09):
    """Create a route from the end of `LAP` through `waypoints`, which are in a frame at `frame_pose`."""
    corners_m = np.array([LAP[-1], *waypoints], float)
    corner_distance_m = np.r_[0, np.linalg.norm(np.diff(corners_m, axis=0), axis=1).cumsum()]
    distance_m = np.arange(0, corner_distance_m[-1], step_m)
    positions_m = np.column_stack([np.interp(distance_m, corner_distance_m, axis) for axis in corners_m.T])
    route = SurveyRoute("map")
    for x_m, y_m in transform_points(np.array(frame_pose, float), positions_m).tolist():
        route.add_position(x_m, y_m, ["gnb"])
    return route


@pytest.mark.parametrize("step_m", [0.01, 1.0])
def test_six_laps_are_sufficient_at_any_pose_rate(step_m):
    single_lap = assess_survey_coverage(create_route(LAP, step_m=step_m), {})
    six_laps = assess_survey_coverage(create_route(LAP * 6, step_m=step_m), {})

    assert "m further in view of gnb" in single_lap.recommendation
    assert six_laps.recommendation == ""
    expected_area_m2 = 40 * 2 * COVERAGE_RADIUS_M - (4 - np.pi) * COVERAGE_RADIUS_M**2
    assert six_laps.covered_area_m2 == pytest.approx(expected_area_m2, rel=0.1)


def test_distance_before_localization_counts():
    route = create_route(LAP * 3)

    assert "m further" in assess_survey_coverage(route, {}).recommendation
    assert assess_survey_coverage(route, {}, complete_route=create_route(LAP * 6)).recommendation == ""


def test_tolerance_factor_accepts_slightly_short_route():
    route = create_route(LAP * 4 + LAP[:2])

    assert "go 40 m further" in assess_survey_coverage(route, {}).recommendation
    assert assess_survey_coverage(route, {}, tolerance_factor=1.25).recommendation == ""


def test_goal_is_middle_of_single_pass_segment():
    single_pass = assess_survey_coverage(create_route([*LAP * 6, (5, -45)]), {})
    repeated = assess_survey_coverage(create_route(LAP * 6 + [(5, -45), (5, -5)] * 2), {})

    assert single_pass.goal_m == pytest.approx([5, -27], abs=3)
    assert "go again to x 5 m, y -2" in single_pass.recommendation
    assert repeated.recommendation == ""


def test_plot_accepts_goal_empty_route_and_dollar_signs(tmp_path):
    routes = [create_route([*LAP * 6, (5, -45)]), SurveyRoute("$\\a$")]
    path = tmp_path / "coverage.png"

    write_survey_coverage_plot([assess_survey_coverage(route, {}) for route in routes], path)

    assert path.exists()
    assert is_replaceable_plot(path)


def test_straight_line_is_insufficient():
    coverage = assess_survey_coverage(create_route([(30, -5), (5, -5)] * 5), {})

    assert "leave the straight line" in coverage.recommendation


def test_gnb_without_samples_is_named():
    coverage = assess_survey_coverage(create_route(LAP * 6), {"gnb": None, "south": None})

    assert "200 m further in view of south" in coverage.recommendation


def test_jitter_and_jumps_are_not_motion():
    route = SurveyRoute("odom")
    for x_m, y_m in [*np.random.default_rng(0).normal(0, 0.02, (5000, 2)).tolist(), (50, 0)]:
        route.add_position(x_m, y_m, ["gnb"])

    coverage = assess_survey_coverage(route, {})

    assert route.distance_m == 0
    assert not coverage.pass_grid.any()
    assert "200 m further" in coverage.recommendation


def test_route_behind_gnb_is_not_covered():
    coverage = assess_survey_coverage(create_route(LAP * 6), {"gnb": FACING_AWAY})

    assert not coverage.pass_grid.any()
    assert "in front of gnb" in coverage.recommendation


def test_gnb_facing_away_is_named_although_another_covers_the_route():
    route = create_route(LAP * 6)
    route.samples_by_gnb["south"] = route.samples_by_gnb["gnb"]

    both_facing = assess_survey_coverage(route, {"gnb": FACING_ROUTE, "south": FACING_ROUTE})
    south_facing_away = assess_survey_coverage(route, {"gnb": FACING_ROUTE, "south": FACING_AWAY})

    assert both_facing.recommendation == ""
    assert "in front of south" in south_facing_away.recommendation


@pytest.mark.parametrize("seed", range(3))
def test_covered_area_matches_site_model_at_any_gnb_pose(seed):
    gnb_pose = np.random.default_rng(seed).uniform(-50, 50, 3)
    training_positions_m = assess_survey_coverage(create_route(LAP * 2), {}).positions_m
    coverage_map = CoverageMap.from_polar_positions(*MOUNTING.compute_angle_and_range(training_positions_m))
    query_m = np.random.default_rng(0).uniform([4, -6], [16, 6], (1000, 2))
    expected_is_covered = np.vectorize(coverage_map.get_std_inflation)(*MOUNTING.compute_angle_and_range(query_m)) > 0

    coverage = assess_survey_coverage(create_route(LAP * 2, gnb_pose), {"gnb": (gnb_pose, MOUNTING)})

    columns, rows = ((transform_points(gnb_pose, query_m) - coverage.origin_m) // coverage.resolution_m).astype(int).T
    is_covered = coverage.pass_grid[rows, columns] > PassCount.NONE
    assert np.mean(is_covered == expected_is_covered) > 0.93
    assert not is_covered.all()


def test_obstacles_of_the_map_do_not_count_as_covered(tmp_path):
    occupancy = np.full((300, 300), FREE, np.uint8)
    occupancy[90:100, 60:140] = OCCUPIED  # a rack of 8 m², beside the route
    occupancy_map = OccupancyMap(occupancy, 0.1, np.array([0.0, -15, 0]))
    overlay = MapOverlay(
        occupancy_map, [np.array([6 - 5j, 14 - 5j])], np.array([9 - 5j]), {"gnb": np.array([0, 0, 0.1])}
    )
    coverage = assess_survey_coverage(create_route(LAP * 6), {"gnb": (np.array([-20.0, 0, 0]), MOUNTING)})

    coverage_on_map = coverage.add_overlay(overlay)
    write_survey_coverage_plot([coverage_on_map], tmp_path / "plot.png")

    assert coverage.covered_area_m2 - coverage_on_map.covered_area_m2 == pytest.approx(8, abs=2)
    assert is_replaceable_plot(tmp_path / "plot.png")
