"""The tracker's time alignment, input validation and status. Scenarios have 10 samples a second unless stated."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario, select_poses
from tracker_harness import (
    compute_pose_error,
    compute_tracking_errors,
    create_initialized_tracker,
    inject_nlos_bursts,
    replay_measurements,
)

from nr_positioning.core.errors import Refusal
from nr_positioning.core.se2 import subtract_states
from nr_positioning.core.site import Site
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.localization.filter.state_machine import State
from nr_positioning.localization.filter.tracker import Tracker
from nr_positioning.simulation.scenario import Environment


def test_output_does_not_depend_on_later_input():
    scenario = SimulatedScenario.from_simulation(20, seed=2)
    fixes = [replace(fix, stamp_ns=fix.stamp_ns + 30_000_000) for fix in scenario.generate_fixes()]

    full_output = list(track_fixes(fixes, scenario.odometry, scenario.site))
    truncated_output = list(track_fixes(fixes[:150], select_poses(scenario.odometry, slice(150)), scenario.site))

    assert truncated_output[-1].valid
    np.testing.assert_array_equal(
        [fix.position_m for fix in truncated_output], [fix.position_m for fix in full_output[:150]]
    )


def test_odometry_reset_does_not_interrupt_tracking():
    scenario = SimulatedScenario.from_simulation(50, seed=4, odometry_reset_at_s=30)

    errors = compute_tracking_errors(scenario, scenario.generate_fixes())

    assert errors.position_m[scenario.time_s > 20].max() < 0.25


def test_pose_is_invalid_during_odometry_gap_and_resumes():
    scenario = SimulatedScenario.from_simulation(50, seed=4)
    odometry = select_poses(scenario.odometry, (scenario.time_s < 30) | (scenario.time_s > 35))

    errors = compute_tracking_errors(scenario, scenario.generate_fixes(), odometry)

    assert not errors.is_valid[315:350].any()
    assert errors.position_m[355:].max() < 0.25


@pytest.mark.parametrize("delay_steps", [15, -5], ids=["late_fixes", "early_fixes"])
def test_out_of_sequence_fixes_give_base_pose_while_reversing(delay_steps):
    scenario = SimulatedScenario.from_simulation(60, seed=5, hall=Environment.WAREHOUSE)

    errors = replay_measurements(Tracker(scenario.site), scenario, scenario.generate_fixes(), delay_steps=delay_steps)

    converged_errors = errors[scenario.time_s > 30]
    assert np.quantile(converged_errors, 0.9, axis=0) == pytest.approx(0, abs=0.15)
    assert converged_errors[:, 2].max() < 0.06


def test_fix_of_gnb_without_map_pose_raises():
    scenario = SimulatedScenario.from_simulation(1).replace_gnb("side", pose_in_map=None)
    fix = replace(scenario.generate_fixes()[0], gnb="side")

    with pytest.raises(Refusal, match=r"pose in the map.*'side'"):
        Tracker(scenario.site).add_fix(fix)


def test_site_without_heights_raises():
    scenario = SimulatedScenario.from_simulation(1)

    with pytest.raises(Refusal, match="height_m"):
        list(track_fixes(scenario.generate_fixes(), scenario.odometry, Site()))


def test_search_restarts_when_time_goes_back():
    scenario = SimulatedScenario.from_simulation(15, seed=7)
    fixes = scenario.generate_fixes()
    tracker = Tracker(scenario.site)

    first_errors = replay_measurements(tracker, scenario, fixes)
    second_errors = replay_measurements(tracker, scenario, fixes)

    assert tracker.get_status().localization_count == 2
    assert np.isinf(second_errors[:10]).all()
    assert second_errors[-1] == pytest.approx(first_errors[-1], abs=0.02)


def test_corrupt_stamps_and_values_do_not_affect_pose():
    rng = np.random.default_rng(0)
    scenario = SimulatedScenario.from_simulation(40, seed=8)
    tracker = Tracker(scenario.site)
    corrupt_values = [0.0, -1.0, 1e-300, 1e300, np.inf, np.nan]
    errors = []
    min_eigenvalues = []

    for index, fix in enumerate(scenario.generate_fixes()):
        tracker.add_odometry(fix.stamp_ns, scenario.odometry.pose[index])
        corrupt_stamp_ns = fix.stamp_ns + int(rng.choice([0, -(10**8), -(10**10), 10**10, 10**17, -fix.stamp_ns]))
        if rng.random() < 0.2:
            tracker.add_odometry(corrupt_stamp_ns, scenario.odometry.pose[index])
            field_name = rng.choice(["angle_rad", "angle_std_rad", "range_m", "range_std_m"])
            tracker.add_fix(replace(fix, stamp_ns=corrupt_stamp_ns, **{field_name: rng.choice(corrupt_values)}))
        tracker.add_fix(fix)
        if estimate := tracker.estimate_pose(fix.stamp_ns):
            errors.append(compute_pose_error(estimate, scenario.reference.pose[index]))
            min_eigenvalues.append(np.linalg.eigvalsh(estimate.covariance).min())

    assert np.max(errors) < 0.5
    assert np.min(min_eigenvalues) > 0
    assert tracker.state is State.LOCALIZED
    assert tracker.get_status().localization_count == 1


def test_stationary_robot_keeps_pose_despite_gyro_drift():
    scenario = SimulatedScenario.from_simulation(600, park_at_s=0, rate_hz=2)
    bearings = scenario.generate_fixes(has_range=False)
    assert np.ptp(scenario.odometry.pose[:, 2]) > 0.1

    errors_without_fixes = replay_measurements(create_initialized_tracker(scenario), scenario)
    errors_with_bearings = replay_measurements(create_initialized_tracker(scenario), scenario, bearings)

    assert errors_without_fixes.max() < 0.06
    assert (errors_with_bearings < [0.4, 0.4, 0.08]).all()


@pytest.mark.parametrize("yaw_rate_deg_s", [0.4, -0.9, 1.7])
def test_slow_rotation_in_place_is_tracked(yaw_rate_deg_s):
    scenario = SimulatedScenario.from_simulation(60, park_at_s=0, rate_hz=5)
    tracker = create_initialized_tracker(scenario)
    stamps_ns = scenario.odometry.stamp_ns.tolist()
    yaws_rad = np.radians(yaw_rate_deg_s) * scenario.time_s

    for stamp_ns, yaw_rad in zip(stamps_ns, yaws_rad, strict=True):
        tracker.add_odometry(stamp_ns, np.array([0, 0, yaw_rad]))

    assert tracker.estimate_pose(stamps_ns[-1]).pose[2] == pytest.approx(scenario.reference.pose[0, 2] + yaws_rad[-1])


def test_slow_rotation_between_fixes_is_tracked():
    scenario = SimulatedScenario.from_simulation(70, park_at_s=25, rate_hz=5, antenna_in_base=(0.0, 0.0))
    added_yaws_rad = np.radians(0.9) * (scenario.time_s - 30).clip(0)
    tracker = Tracker(scenario.site)

    for fix, pose, yaw_rad in zip(scenario.generate_fixes(), scenario.odometry.pose, added_yaws_rad, strict=True):
        tracker.add_odometry(fix.stamp_ns, np.add(pose, [0, 0, yaw_rad]))
        tracker.add_fix(fix)

    true_pose = np.add(scenario.reference.pose[-1], [0, 0, added_yaws_rad[-1]])
    yaw_error_rad = subtract_states(tracker.estimate_pose(fix.stamp_ns).pose, true_pose)[2]
    assert abs(yaw_error_rad) < 0.2 * added_yaws_rad[-1]


def test_status_before_any_input():
    site = SimulatedScenario.from_simulation(1).site

    status = Tracker(site, "agv").get_status()

    assert status.state is State.SEARCHING
    assert status.ue_id == "agv"
    assert status.frame == site.frames.map
    assert status.gnb_poses == {"gnb": site.get_gnb("gnb").pose_in_map}
    assert status.odometry_stamp_ns is None
    assert status.odometry_noise_level is None
    assert status.mirror_probability == 0


def test_status_of_unverified_initial_pose_has_no_noise_level():
    scenario = SimulatedScenario.from_simulation(1)
    tracker = create_initialized_tracker(scenario)

    replay_measurements(tracker, scenario)

    status = tracker.get_status()
    assert status.state is State.LOCALIZED
    assert status.has_unverified_initial_pose
    assert status.odometry_noise_level is None


def test_status_counts_each_fix_once():
    scenario = SimulatedScenario.from_simulation(15, seed=7, odometry_reset_at_s=10)
    fixes = inject_nlos_bursts(scenario.generate_fixes(), slice(130, 135))
    tracker = Tracker(scenario.site)

    replay_measurements(tracker, scenario, fixes)
    tracker.add_fix(fixes[0])  # older than the odometry buffer

    status = tracker.get_status()
    assert status.rejected_fix_count == 5
    assert status.out_of_window_count == 1
    assert 100 < status.used_fix_count <= len(fixes) - 5  # fixes at a standstill are decimated
    assert status.odometry_reset_count == 1
    assert status.odometry_stamp_ns == scenario.odometry.stamp_ns[-1]


@pytest.mark.parametrize(("gnb_count", "expected_fraction"), [(2, 1.0), (4, 0.5)])
def test_further_gnbs_share_the_rate_of_two(gnb_count, expected_fraction):
    scenario = SimulatedScenario.from_simulation(10, seed=7)
    single_gnb_tracker = Tracker(scenario.site)
    replay_measurements(single_gnb_tracker, scenario, scenario.generate_fixes())
    names = [f"gnb_{index}" for index in range(gnb_count)]
    tracker = Tracker(replace(scenario.site, gnbs=dict.fromkeys(names, scenario.site.get_gnb("gnb"))))

    for fix, stamp_ns, pose in zip(
        scenario.generate_fixes(), scenario.odometry.stamp_ns, scenario.odometry.pose, strict=True
    ):
        tracker.add_odometry(int(stamp_ns), pose)
        for name in names:
            tracker.add_fix(replace(fix, gnb=name))

    full_rate_count = gnb_count * single_gnb_tracker.get_status().used_fix_count
    assert tracker.get_status().used_fix_count / full_rate_count == pytest.approx(expected_fraction, abs=0.1)
