"""Outputs in the map frame include the uncertainty of the gNB's pose."""

import math
from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario
from tracker_harness import add_side_gnb, replay_measurements

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.fix import Fix
from nr_positioning.core.se2 import compose_poses, subtract_states
from nr_positioning.core.site import COMPASS_STD_RAD, TAPE_MEASURE_STD_M, Gnb, Site
from nr_positioning.evaluation.metrics import CHI2_95
from nr_positioning.localization.filter.tracker import Tracker

GNB = Gnb(pose_in_map=(3.0, -2.0, 0.7), position_std_m=0.2, yaw_std_rad=0.04)


def measure_gnb_poses(site, yaw_errors_deg, yaw_std_rad=COMPASS_STD_RAD):
    """Return `site` with each gNB's pose wrong by 0.2 m and by its entry of `yaw_errors_deg`."""
    gnbs = {
        name: replace(
            gnb,
            pose_in_map=tuple(np.add(gnb.pose_in_map, [0.15, -0.13, math.radians(yaw_error_deg)])),
            position_std_m=TAPE_MEASURE_STD_M,
            yaw_std_rad=yaw_std_rad,
        )
        for (name, gnb), yaw_error_deg in zip(site.gnbs.items(), yaw_errors_deg, strict=True)
    }
    return replace(site, gnbs=gnbs)


def compute_final_nees(estimate, scenario):
    error_m = subtract_states(estimate.pose, scenario.reference.pose[-1])[:2]
    return error_m @ np.linalg.solve(estimate.covariance[:2, :2], error_m)


def test_pose_covariance_matches_sampled_gnb_poses():
    pose_in_gnb = np.array([20.0, 8.0, 1.0])
    gnb_poses = np.random.default_rng(0).normal(GNB.pose_in_map, [0.2, 0.2, 0.04], (50_000, 3))
    poses = compose_poses(gnb_poses, np.tile(pose_in_gnb, (len(gnb_poses), 1)))

    covariance = GNB.compute_pose_covariance(poses.mean(0)[:2])

    np.testing.assert_allclose(covariance, np.cov(poses.T), rtol=0.03)


def test_fix_is_transformed_to_the_map():
    site = Site({"gnb": replace(GNB, pose_in_map=(3.0, -2.0, math.pi / 2))})
    fix = Fix(0, position_m=np.array([10.0, 0.0, -2.0]), covariance_m2=np.diag([1.0, 0.01]), range_m=10.2)

    fix_in_map = site.transform_fix_to_map(fix)

    assert fix_in_map.position_m == pytest.approx([3, 8, -2])
    assert fix_in_map.covariance_m2 == pytest.approx(np.diag([0.01 + 0.2**2 + 0.4**2, 1 + 0.2**2]))
    assert fix_in_map.range_m == 10.2


def test_fix_of_gnb_without_yaw_has_no_map_position():
    with pytest.raises(ConfigurationError, match="yaw_deg"):
        Site({"gnb": Gnb(position_in_map=(1, 2))}).transform_fix_to_map(Fix(0))


@pytest.mark.parametrize(
    "yaw_std_deg", [pytest.param(2.5, id="compass"), pytest.param(20, id="wider_than_the_convergence_limit")]
)
def test_tracker_covers_the_pose_error_and_stays_localized(yaw_std_deg):
    scenario = SimulatedScenario.from_simulation(20, seed=6)
    tracker = Tracker(measure_gnb_poses(scenario.site, [3], math.radians(yaw_std_deg)))

    errors = replay_measurements(tracker, scenario, scenario.generate_fixes())

    stamp_ns = int(scenario.reference.stamp_ns[-1])
    assert np.isfinite(errors[scenario.time_s > 10]).all()
    assert compute_final_nees(tracker.estimate_pose(stamp_ns), scenario) < CHI2_95
    assert compute_final_nees(tracker.estimate_relative_pose(stamp_ns), scenario) > CHI2_95


def test_tracker_uses_two_gnbs_with_opposite_compass_errors():
    scenario = add_side_gnb(SimulatedScenario.from_simulation(30, seed=6))
    tracker = Tracker(measure_gnb_poses(scenario.site, [4, -4]))

    errors = replay_measurements(tracker, scenario, scenario.generate_fixes(), scenario.generate_fixes(gnb="side"))

    assert errors[scenario.time_s > 15, :2].max() < 0.3
    assert tracker.get_status().rejected_fix_count < 10
    assert compute_final_nees(tracker.estimate_latest_pose(), scenario) < CHI2_95
