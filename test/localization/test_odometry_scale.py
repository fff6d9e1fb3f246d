"""The tracker's covariance when the odometry's scale is far outside its prior."""

from dataclasses import replace

import numpy as np
import pytest

from nr_positioning import Locator
from nr_positioning.core.radio import Radio
from nr_positioning.evaluation.metrics import EstimateCollector, GroundTruth, compute_metrics
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording


@pytest.mark.parametrize("seed", [5, 6])
def test_odometry_that_overstates_distances_by_half_gives_no_misleading_pose(seed):
    radio = Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3)
    recording = simulate_recording(Scenario(100, 5, seed=seed, radio=radio))
    fixes = list(Locator.load().locate_all(recording.iterate_snapshots()))
    odometry = replace(recording.odometry, pose=recording.odometry.pose * [1.5, 1.5, 1])
    position_m = recording.compute_true_positions(np.array([fix.stamp_ns for fix in fixes]))
    truth = GroundTruth(position_m, *recording.site.get_mounting(recording.gnb).compute_angle_and_range(position_m))

    collector = EstimateCollector()
    for fix in track_fixes(fixes, odometry, recording.site):
        collector.add_fix(fix)
    metrics = compute_metrics(collector.get_estimates(), truth)

    assert metrics["available"] > 0.8
    assert metrics["misleading"] == 0
