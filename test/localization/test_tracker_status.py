"""The protection level, the age of the last fix and the excluded gNBs, and the tracker across a step of the clock."""

import math
from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario

from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.se2 import create_rotation_matrix
from nr_positioning.localization.filter.protection_level import INTEGRITY_RISK, compute_protection_level
from nr_positioning.localization.filter.state_machine import State
from nr_positioning.localization.filter.tracker import Tracker

SCENARIO = SimulatedScenario.from_simulation(20, seed=1, start_ns=10**18)
FIXES = SCENARIO.generate_fixes()


def replay_steps(tracker, indices, clock_step_ns=0, has_fixes=True):
    for index in indices:
        fix = replace(FIXES[index], stamp_ns=FIXES[index].stamp_ns + clock_step_ns)
        tracker.add_odometry(fix.stamp_ns, SCENARIO.odometry.pose[index])
        if has_fixes:
            tracker.add_fix(fix)


@pytest.fixture
def tracker():
    """Return a tracker after the first 12 s of SCENARIO."""
    localized_tracker = Tracker(SCENARIO.site)
    replay_steps(localized_tracker, range(120))
    return localized_tracker


@pytest.mark.parametrize(("minor_std_m", "min_relative_risk"), [(0.3, 0.8), (0.01, 0.1)])
def test_sampled_errors_exceed_protection_level_at_most_at_integrity_risk(minor_std_m, min_relative_risk):
    rotation = create_rotation_matrix(0.7)
    covariance = rotation @ np.diag([0.3, minor_std_m, 0.1]) ** 2 @ rotation.T
    errors_m = np.random.default_rng(0).multivariate_normal([0, 0], covariance[:2, :2], 400_000)

    protection_level_m = compute_protection_level(PoseWithCovariance2D(np.zeros(3), covariance))

    relative_risk = np.mean(np.hypot(*errors_m.T) > protection_level_m) / INTEGRITY_RISK
    assert min_relative_risk < relative_risk < 1.2


def test_new_tracker_has_no_protection_level_or_fix():
    status = Tracker(SCENARIO.site).get_status()
    assert (status.protection_level_m, status.last_fix_age_s) == (math.inf, math.inf)


def test_protection_level_and_fix_age_grow_without_fixes(tracker):
    before = tracker.get_status()

    replay_steps(tracker, range(120, 200), has_fixes=False)

    after = tracker.get_status()
    assert before.last_fix_age_s < 0.5
    assert after.last_fix_age_s == pytest.approx(before.last_fix_age_s + 8)
    assert before.protection_level_m < min(after.protection_level_m, 1)


def test_gnb_is_excluded_from_its_fault_until_its_next_valid_fix(tracker):
    fix = FIXES[119]

    tracker.add_fix(Fix(fix.stamp_ns, fix.ue_id, fix.gnb, Reason.MOVED))
    assert tracker.get_status().excluded_gnbs == {fix.gnb: Reason.MOVED}

    replay_steps(tracker, [120])
    assert not tracker.get_status().excluded_gnbs


@pytest.mark.parametrize("clock_step_s", [-0.8, -5, -3600, 5])
def test_moving_robot_stays_localized_across_clock_step(tracker, clock_step_s):
    replay_steps(tracker, range(120, 140), round(clock_step_s * 1e9))

    status = tracker.get_status()
    assert (status.state, status.localization_count) == (State.LOCALIZED, 1)
    assert status.last_fix_age_s < 0.5
    assert math.dist(tracker.estimate_latest_pose().pose[:2], SCENARIO.reference.pose[139, :2]) < 0.2
