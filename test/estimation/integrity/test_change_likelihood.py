"""The evidence that reflections and a site's multipath map give."""

from dataclasses import replace

import numpy as np
import pytest
from monitored_sites import get_site_model, simulate_site

from nr_positioning import Locator
from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.frontend.subbands import SubbandExtractor
from nr_positioning.estimation.integrity.change_likelihood import ChangeLikelihood, ChangeType
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.simulation.fault_injection import InjectedFault


@pytest.mark.parametrize(
    ("fault", "change_type", "expected_size"),
    [
        pytest.param(InjectedFault.NONE, ChangeType.PHASE_GRADIENT_Y, 0.0, id="no_change"),
        pytest.param(InjectedFault.RAMP, ChangeType.PHASE_GRADIENT_Y, 1 / 6, id="phase_gradient"),
        pytest.param(InjectedFault.BUMPED, ChangeType.YAW, np.radians(5), id="yaw"),
        pytest.param(InjectedFault.DELAY_STEP, ChangeType.COMMON_DELAY, 299_792_458 / 122.88e6, id="common_delay"),
    ],
)
def test_multipath_likelihood_peaks_at_injected_change(fault, change_type, expected_size):
    model = get_site_model("one_way").gnb_models["gnb"]
    snapshots = list(simulate_site("one_way", injected_fault=fault, duration_s=20).iterate_snapshots())
    front_end = SubbandExtractor(model.radio)
    estimator = MultipathEstimator(front_end, model.calibration)
    paths = estimator.estimate_paths(front_end.compute_subbands([snapshot.csi for snapshot in snapshots]))
    sizes = np.arange(-30, 31) * change_type.grid_step

    likelihoods = ChangeLikelihood.from_paths(model, estimator, snapshots, paths)
    log_likelihood = sum(likelihood.compute_multipath_log_likelihood(change_type, sizes) for likelihood in likelihoods)

    assert sizes[log_likelihood.argmax()] == pytest.approx(expected_size, abs=2 * change_type.grid_step)


def test_weak_reflections_are_no_evidence_of_moved_gnb():
    (multipath_map,) = get_site_model("unknown").gnb_models["gnb"].multipath_maps.values()
    weak = ChangeLikelihood(
        multipath_estimator=None,
        multipath_map=multipath_map,
        direction_cosines=np.zeros(2),
        range_m=np.nan,
        first_path_response=None,
        reflections=np.tile(np.float32([10, 0.3, 0.1]), (5, 1)),
        conjugation_log_odds=0.0,
    )
    strong = replace(weak, reflections=weak.reflections * np.float32([1, 1, 10]))

    assert weak.compute_expected_log_likelihood() < 0.001
    assert strong.compute_expected_log_likelihood() > 0.2


def test_multipath_map_speeds_up_localization_without_toa_range():
    model = get_site_model("unknown")
    recording = simulate_site("unknown", duration_s=30)
    fixes = list(Locator(model).locate_all(recording.iterate_snapshots()))
    (final_position_m,) = recording.compute_true_positions(np.array([fixes[-1].stamp_ns]))

    with_map = list(track_fixes(fixes, recording.odometry, recording.site, model))
    without_map = list(track_fixes(fixes, recording.odometry, recording.site, None))

    assert sum(fix.valid for fix in with_map) > sum(fix.valid for fix in without_map)
    assert np.linalg.norm(with_map[-1].position_m[:2] - final_position_m) < 0.25
