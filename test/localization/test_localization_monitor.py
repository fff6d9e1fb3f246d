"""NLOS bursts, kidnapping and initial poses, through the tracker. Scenarios have 10 samples a second."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario
from tracker_harness import (
    compute_bearing_direction,
    compute_tracking_errors,
    create_initialized_tracker,
    find_misleading_poses,
    generate_factory_fixes,
    inject_nlos_bursts,
    mirror_fixes,
    parametrize_has_range,
    replay_measurements,
    set_calibration_std,
)

from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.evaluation.metrics import CHI2_95, CHI2_999
from nr_positioning.localization.filter.gaussian_sum_filter import GaussianSumFilter
from nr_positioning.localization.filter.localization_monitor import LocalizationMonitor
from nr_positioning.localization.filter.parameters import LOCALIZATION_PARAMETERS
from nr_positioning.localization.filter.state_machine import State
from nr_positioning.localization.filter.tracker import Tracker


def slow_down_trajectory(trajectory, factor):
    start_ns = trajectory.stamp_ns[0]
    return replace(trajectory, stamp_ns=start_ns + factor * (trajectory.stamp_ns - start_ns))


def test_tracks_through_nlos_burst_and_outage():
    scenario = SimulatedScenario.from_simulation(80, seed=3)
    fixes = inject_nlos_bursts(scenario.generate_fixes(), slice(300, 390))
    outage = slice(500, 650)
    fixes[outage] = [Fix(fix.stamp_ns, reason=Reason.NO_SIGNAL) for fix in fixes[outage]]

    errors = compute_tracking_errors(scenario, fixes)

    assert errors.position_m[scenario.time_s > 20].max() < 0.8
    assert np.mean(errors.nees[outage] < CHI2_95) > 0.9


def test_repeated_nlos_bursts_do_not_interrupt_tracking():
    scenario = SimulatedScenario.from_simulation(60, seed=1)
    bursts = [slice(start, start + 35) for start in range(150, 600, 50)]
    fixes = inject_nlos_bursts(scenario.generate_fixes(), *bursts)

    errors = replay_measurements(Tracker(scenario.site), scenario, fixes)

    assert errors[150:].max() < 0.4


@pytest.mark.parametrize("seed", [1, 2])
def test_nlos_burst_at_small_angle_is_not_attributed_to_wheel_slip(seed):
    scenario = SimulatedScenario.from_simulation(60, seed=seed)
    bursts = [slice(start, start + 35) for start in range(250, 600, 100)]
    fixes = inject_nlos_bursts(scenario.generate_fixes(), *bursts, angle_error_rad=0.12)

    errors = compute_tracking_errors(scenario, fixes)

    assert errors.position_m[250:].max() < 0.5


def test_stationary_robot_is_lost_until_long_nlos_burst_ends():
    scenario = SimulatedScenario.from_simulation(90, seed=1, park_at_s=30)
    fixes = inject_nlos_bursts(scenario.generate_fixes(), slice(400, 700))

    errors = replay_measurements(Tracker(scenario.site), scenario, fixes)

    assert errors[480].max() < 0.3
    assert np.isinf(errors[510:700]).all()
    assert errors[-1].max() < 0.3


def test_slow_robot_is_lost_in_long_nlos_burst_without_following_it():
    scenario = SimulatedScenario.from_simulation(24, seed=1, rate_hz=40)
    scenario = SimulatedScenario(
        scenario.site, slow_down_trajectory(scenario.odometry, 4), slow_down_trajectory(scenario.reference, 4)
    )
    burst = slice(500, 750)
    burst_distance_m = np.linalg.norm(np.diff(scenario.compute_true_positions()[burst], axis=0), axis=1).sum()
    assert burst_distance_m < LOCALIZATION_PARAMETERS.max_nlos_burst_distance_m
    fixes = scenario.generate_fixes()
    fixes[burst] = scenario.replace_gnb(pose_in_map=(2.0, 1.0, 0.8)).generate_fixes()[burst]

    errors = replay_measurements(Tracker(scenario.site), scenario, fixes)

    assert np.isinf(errors[740]).all()
    converged_errors = errors[400:]
    assert converged_errors[np.isfinite(converged_errors)].max() < 0.3
    assert errors[-1].max() < 0.3


@pytest.mark.parametrize("burst_duration_s", [3, 6, 12])
def test_mislocalization_odds_grow_exponentially_during_nlos_burst(burst_duration_s):
    scenario = SimulatedScenario.from_simulation(15 + burst_duration_s, seed=1, park_at_s=12)
    tracker = Tracker(scenario.site)
    expected_odds = np.exp(burst_duration_s / LOCALIZATION_PARAMETERS.mean_nlos_burst_duration_s) / 30

    replay_measurements(tracker, scenario, inject_nlos_bursts(scenario.generate_fixes(), slice(150, None)))

    probability = tracker.localization_monitor.mislocalization_probability
    assert probability / (1 - probability) == pytest.approx(expected_odds, rel=0.25)


@pytest.mark.parametrize(
    ("has_range", "max_recovery_s"),
    [pytest.param(True, 25, id="with_range"), pytest.param(False, 30, id="bearing_only")],
)
def test_kidnapped_robot_is_relocalized(has_range, max_recovery_s):
    scenario = SimulatedScenario.from_simulation(80, seed=0, carry_at_s=40)

    errors = compute_tracking_errors(scenario, scenario.generate_fixes(has_range))

    assert errors.position_m[400] > 2
    assert find_misleading_poses(errors).sum() <= 10
    assert errors.position_m[scenario.time_s > 40 + max_recovery_s].max() < 0.7


@pytest.mark.parametrize("displacement_m", [-2, 3.8], ids=["towards_gnb", "away_from_gnb"])
def test_kidnapping_along_bearing_is_not_attributed_to_delay_offset(displacement_m):
    scenario = SimulatedScenario.from_simulation(60)
    scenario.reference.pose[300:, :2] += displacement_m * compute_bearing_direction(scenario, 300)

    errors = compute_tracking_errors(scenario, scenario.generate_fixes())

    assert not find_misleading_poses(errors)[305:].any()
    assert errors.position_m[-1] < 0.3


def test_frozen_odometry_invalidates_pose():
    scenario = SimulatedScenario.from_simulation(60, seed=1)
    odometry = replace(scenario.odometry, pose=scenario.odometry.pose[np.minimum(np.arange(600), 300)])

    errors = compute_tracking_errors(scenario, scenario.generate_fixes(), odometry)

    assert errors.is_valid[300]
    assert not errors.is_valid[450:].any()


@pytest.mark.parametrize(
    ("calibration_std_rad", "is_localized_with_fixes", "is_localized_afterwards"),
    [
        pytest.param(0.0, True, True, id="confirmed"),
        pytest.param(0.12, True, False, id="unconfirmed"),
        pytest.param(0.45, False, False, id="faulty"),
    ],
)
def test_dead_reckoning_requires_confirmed_calibration(
    calibration_std_rad, is_localized_with_fixes, is_localized_afterwards
):
    scenario = SimulatedScenario.from_simulation(40)
    fixes = set_calibration_std(scenario.generate_fixes(), calibration_std_rad)
    fixes[300:] = [Fix(fix.stamp_ns, "agv", "gnb", Reason.MIRRORED) for fix in fixes[300:]]

    errors = compute_tracking_errors(scenario, fixes)

    assert errors.is_valid[:300].any() == is_localized_with_fixes
    assert errors.is_valid[-1] == is_localized_afterwards


def test_confirmed_pose_ignores_the_fixes_of_a_suspect_calibration():
    scenario = SimulatedScenario.from_simulation(30, rate_hz=5)
    fixes = scenario.generate_fixes()
    rotated_fixes = [replace(fix, angle_rad=fix.angle_rad + 0.35, angle_std_rad=0.55) for fix in fixes[100:]]
    suspect_fixes = set_calibration_std([replace(fix, rotation_std_rad=0.549) for fix in rotated_fixes], 0.549)
    tracker = Tracker(scenario.site)

    errors = replay_measurements(tracker, scenario, fixes[:100] + suspect_fixes)

    dead_reckoning_errors = replay_measurements(Tracker(scenario.site), scenario, fixes[:100])
    np.testing.assert_allclose(errors[-1], dead_reckoning_errors[-1], atol=0.01)
    assert tracker.get_status().last_fix_age_s == pytest.approx(10)


def test_replacement_of_a_verified_pose_covers_that_pose_and_both_uncertainties():
    def create_filter(x_m):
        return GaussianSumFilter.from_pose(PoseWithCovariance2D(np.array([x_m, 0, 0]), np.diag([0.02, 0.02, 0.01])))

    monitor = LocalizationMonitor(create_filter(0.0))
    monitor.mark_localized()

    variance_m2 = monitor.compute_inherited_variance(create_filter(1.0))

    assert (1.0 + 0.2 + 0.2) ** 2 / variance_m2 == pytest.approx(CHI2_95, rel=0.01)


def test_fault_report_ends_relocalization_from_that_gnbs_fixes():
    scenario = SimulatedScenario.from_simulation(40)
    fixes = inject_nlos_bursts(scenario.generate_fixes(), slice(300, 340))
    fault = Fix(fixes[340].stamp_ns, "agv", "gnb", Reason.PHASES_CHANGED)
    tracker = Tracker(scenario.site)
    for index, fix in enumerate(fixes[:340]):
        tracker.add_odometry(fix.stamp_ns, scenario.odometry.pose[index])
        tracker.add_fix(fix)
    contradicted_pose = tracker.estimate_pose(fixes[339].stamp_ns)

    tracker.add_fix(fault)

    pose = tracker.estimate_pose(fixes[339].stamp_ns)
    assert np.trace(contradicted_pose.covariance[:2, :2]) > 1
    assert np.trace(pose.covariance[:2, :2]) < 0.5
    assert np.linalg.norm(pose.pose[:2] - scenario.reference.pose[339, :2]) < 0.3


@parametrize_has_range
def test_initial_pose_localizes_stationary_robot(has_range):
    scenario = SimulatedScenario.from_simulation(20, park_at_s=0)

    errors = replay_measurements(create_initialized_tracker(scenario), scenario, scenario.generate_fixes(has_range))

    assert errors.max() < 0.5


@pytest.mark.parametrize("burst_fix_count", [10, 20, 50])
def test_initial_pose_survives_nlos_burst_at_standstill(burst_fix_count):
    scenario = SimulatedScenario.from_simulation(20, park_at_s=0)
    fixes = inject_nlos_bursts(scenario.generate_fixes(), slice(50, 50 + burst_fix_count))

    errors = replay_measurements(create_initialized_tracker(scenario), scenario, fixes)

    assert errors[np.isfinite(errors)].max() < 0.3
    assert errors[-1].max() < 0.3


@pytest.mark.parametrize(
    ("fix_count", "has_range", "calibration_std_rad", "expected_state", "expected_localization_count"),
    [
        pytest.param(1, False, 0.0, State.LOST, 1, id="single_bearing"),
        pytest.param(400, True, 0.2, State.LOCALIZED, 2, id="unconfirmed_calibration"),  # lost, then relocalized
        pytest.param(400, True, 0.45, State.LOST, 1, id="faulty_calibration"),
    ],
)
def test_unverified_initial_pose_expires(
    fix_count, has_range, calibration_std_rad, expected_state, expected_localization_count
):
    scenario = SimulatedScenario.from_simulation(40, seed=2)
    fixes = set_calibration_std(scenario.generate_fixes(has_range)[:fix_count], calibration_std_rad)
    tracker = create_initialized_tracker(scenario)

    replay_measurements(tracker, scenario, fixes)

    assert tracker.state is expected_state
    assert tracker.get_status().localization_count == expected_localization_count


def test_initial_pose_verified_by_bearings_survives_outage():
    scenario = SimulatedScenario.from_simulation(45, seed=2)
    bearings = generate_factory_fixes(scenario, has_range=False)[:200]

    errors = replay_measurements(create_initialized_tracker(scenario), scenario, bearings)

    assert errors.max() < 1.5


def test_initial_pose_contradicted_by_ranges_is_lost():
    scenario = SimulatedScenario.from_simulation(3, park_at_s=0)
    tracker = create_initialized_tracker(scenario, initial_range_error_m=3.8)

    replay_measurements(tracker, scenario, scenario.generate_fixes())

    assert tracker.state is State.LOST


def test_covariance_covers_initial_range_error_that_bearings_cannot_observe():
    scenario = SimulatedScenario.from_simulation(5, park_at_s=0)
    tracker = create_initialized_tracker(scenario, initial_range_error_m=3.8)

    replay_measurements(tracker, scenario, scenario.generate_fixes(has_range=False))

    estimate = tracker.estimate_pose(int(scenario.odometry.stamp_ns[-1]))
    error_m = estimate.pose[:2] - scenario.reference.pose[-1, :2]
    assert error_m @ np.linalg.solve(estimate.covariance[:2, :2], error_m) < CHI2_999


def test_initial_range_error_is_corrected_by_bearings_in_motion():
    scenario = SimulatedScenario.from_simulation(50)
    tracker = create_initialized_tracker(scenario, initial_range_error_m=3.8)

    errors = replay_measurements(tracker, scenario, scenario.generate_fixes(has_range=False))

    assert errors[-1].max() < 0.6


def test_initial_pose_without_fixes_has_inflated_covariance_and_expires():
    range_error_m = 5
    scenario = SimulatedScenario.from_simulation(40, seed=2)
    tracker = create_initialized_tracker(scenario, range_error_m)
    first_stamp_ns = int(scenario.odometry.stamp_ns[0])

    tracker.add_odometry(first_stamp_ns, scenario.odometry.pose[0])
    initial_covariance = tracker.estimate_pose(first_stamp_ns).covariance
    replay_measurements(tracker, scenario)

    assert np.linalg.eigvalsh(initial_covariance[:2, :2]).min() > range_error_m**2 / CHI2_999
    assert tracker.state is State.LOST


def test_initial_pose_does_not_mask_mirrored_array():
    scenario = SimulatedScenario.from_simulation(30, seed=2)
    fixes = mirror_fixes(generate_factory_fixes(scenario))

    position_errors_m = replay_measurements(create_initialized_tracker(scenario), scenario, fixes)[:, :2]

    assert position_errors_m[np.isfinite(position_errors_m)].max() < 1.5
    assert np.isinf(position_errors_m[-1]).all()
