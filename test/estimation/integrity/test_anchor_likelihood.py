"""The virtual anchors' evidence on an offset of the AoA, at simulated sites."""

import numpy as np
import pytest
from monitored_sites import get_site_model, simulate_site

from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.frontend.subbands import SubbandExtractor
from nr_positioning.estimation.integrity.anchor_likelihood import AnchorLikelihood
from nr_positioning.estimation.integrity.change_distribution import DriftPrior, OffGridLogLikelihoods
from nr_positioning.estimation.integrity.change_likelihood import ChangeLikelihood, ChangeType
from nr_positioning.estimation.integrity.histogram_filter import HistogramFilter
from nr_positioning.simulation.fault_injection import InjectedFault

SIZES = np.arange(-20, 21) * 0.01


def compute_mean_log_likelihood(site, fault, change_type):
    """Return the anchors' mean log-likelihood of `SIZES` of `change_type`, over 30 s at `site` with `fault`."""
    model = get_site_model(site).gnb_models["gnb"]
    (layer,) = model.height_layers
    anchors = AnchorLikelihood(layer.anchor_map, model.map_weights.anchors, layer.mounting, layer.fingerprints)
    snapshots = list(simulate_site(site, duration_s=30, injected_fault=fault).iterate_snapshots())
    estimator = MultipathEstimator(SubbandExtractor(model.radio), model.calibration)
    paths = estimator.estimate_paths(estimator.front_end.compute_subbands([snapshot.csi for snapshot in snapshots]))
    likelihoods = ChangeLikelihood.from_paths(model, estimator, snapshots, paths)
    return np.mean([anchors.compute_log_likelihood(likelihood, change_type, SIZES) for likelihood in likelihoods], 0)


@pytest.mark.parametrize("site", ["one_way", "unknown"])
@pytest.mark.parametrize(
    ("fault", "change_type", "expected_size"),
    [
        pytest.param(InjectedFault.RAMP, ChangeType.PHASE_GRADIENT_Y, 30 / 180, id="gradient"),  # of half a wavelength
        pytest.param(InjectedFault.BUMPED, ChangeType.YAW, np.radians(5), id="yaw"),
    ],
)
def test_true_size_matches_best(site, fault, change_type, expected_size):
    log_likelihood = compute_mean_log_likelihood(site, fault, change_type)

    assert SIZES[log_likelihood.argmax()] == pytest.approx(expected_size, abs=0.02)  # the deadband
    assert log_likelihood.max() > 0


def test_no_gradient_matches_moved_gnb():
    assert compute_mean_log_likelihood("unknown", InjectedFault.MOVED, ChangeType.PHASE_GRADIENT_Y).max() < 0


def test_refinement_finds_size_and_keeps_probability_of_reversed_array():
    change_filter = HistogramFilter(0.01, 0.0, DriftPrior(), first_path_error=0.0)
    change_filter.mix_with_uniform_prior(0.15)
    reversal_probability = change_filter.reversal_probability

    change_filter.refine_size(lambda sizes: -0.5 * ((sizes - 0.12) / 0.01) ** 2, weight=1.0)

    assert change_filter.reversal_probability == reversal_probability
    change_filter.update(np.zeros(61), OffGridLogLikelihoods(0.0, 0.0, 0.0, 0.0), weight=0.0)
    assert change_filter.reversal_probability == pytest.approx(reversal_probability, rel=0.01)
    assert change_filter.estimate_step_change().size == pytest.approx(0.12, abs=0.002)
