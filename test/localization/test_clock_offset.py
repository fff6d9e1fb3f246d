"""The position that a late fix measures, and the tracker with a gNB clock that steps."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario
from tracker_harness import compute_tracking_errors, find_misleading_poses

from nr_positioning.core.pose_buffer import OdometrySample
from nr_positioning.core.se2 import compose_poses, transform_points
from nr_positioning.localization.filter.clock_offset import TrackHistory, compute_measured_positions
from nr_positioning.localization.filter.gaussian_mixture import CLOCK_OFFSET, CLOCK_OFFSET_STD_S, GaussianMixture
from nr_positioning.localization.filter.tracker import Tracker

ANTENNA_IN_BASE = np.array([0.4, -0.2])
ODOMETRY_IN_MAP = np.array([3.0, -7.0, 1.1])
END_TIME_S = 6.0


def compute_circle_pose(time_s):
    """Return the odometry's pose at `time_s` on a circle with a radius of 5 m, at 1 m/s."""
    yaw_rad = time_s / 5
    return np.array([5 * np.sin(yaw_rad), 5 - 5 * np.cos(yaw_rad), yaw_rad])


def create_mixture_and_track(clock_offset_s):
    """Return one component at the antenna's true pose at END_TIME_S, with `clock_offset_s`, and the antenna's track."""
    history = TrackHistory(ANTENNA_IN_BASE)
    for time_s in np.linspace(0, END_TIME_S, 61):
        track_m = history.add_sample(OdometrySample(round(time_s * 1e9), compute_circle_pose(time_s)))
    base_in_map = compose_poses(ODOMETRY_IN_MAP, compute_circle_pose(END_TIME_S))
    mixture = GaussianMixture.from_poses(compose_poses(base_in_map, np.append(ANTENNA_IN_BASE, 0))[None], np.eye(3))
    mixture.mean[:, CLOCK_OFFSET] = clock_offset_s / CLOCK_OFFSET_STD_S
    return mixture, track_m


@pytest.mark.parametrize("clock_offset_s", [-0.2, 0.0, 0.7, 3.1])
def test_late_fix_measures_the_earlier_position(clock_offset_s):
    positions = compute_measured_positions(*create_mixture_and_track(clock_offset_s))

    earlier_base_in_map = compose_poses(ODOMETRY_IN_MAP, compute_circle_pose(END_TIME_S - clock_offset_s))
    expected_m = transform_points(earlier_base_in_map, ANTENNA_IN_BASE)
    np.testing.assert_allclose(positions.position_m[0], expected_m, atol=0.02)


def test_jacobian_matches_finite_differences():
    step = 1e-6
    mixture, track_m = create_mixture_and_track(1.3)
    perturbed = replace(mixture, mean=mixture.mean + step * np.eye(mixture.state_count))

    positions = compute_measured_positions(mixture, track_m)

    differences = compute_measured_positions(perturbed, track_m).position_m - positions.position_m
    np.testing.assert_allclose(positions.jacobian[0], differences.T / step, atol=1e-5)


def test_clock_step_is_reported_and_does_not_mislead(monkeypatch):
    step_index = 300
    delay_count = 20  # 2 s
    scenario = SimulatedScenario.from_simulation(55, seed=1)
    fixes = scenario.generate_fixes()
    late_fixes = [
        replace(fixes[index - delay_count], stamp_ns=fixes[index].stamp_ns) for index in range(step_index, len(fixes))
    ]
    tracker = Tracker(scenario.site)
    monkeypatch.setattr("nr_positioning.evaluation.tracker_replay.Tracker", lambda *arguments: tracker)

    errors = compute_tracking_errors(scenario, fixes[:step_index] + late_fixes)

    status = tracker.get_status()
    assert find_misleading_poses(errors).sum() <= 30
    assert status.excluded_sources == ["clock"]
    assert status.clock_offset_s == pytest.approx(2, abs=0.2)
