"""The histogram filter's drift tracking and step detection, on synthetic Gaussian likelihoods."""

import numpy as np
import pytest

from nr_positioning.estimation.integrity.change_distribution import DetectableStates, DriftPrior, OffGridLogLikelihoods
from nr_positioning.estimation.integrity.histogram_filter import DriftMode, HistogramFilter

GRID_STEP = 0.01
PERIOD_S = 0.2
NEUTRAL = OffGridLogLikelihoods(0.0, 0.0, 0.0, 0.0)


def create_filter(initial_std=0.0):
    return HistogramFilter(GRID_STEP, initial_std, DriftPrior(odds=0.02), first_path_error=0.0)


def track_changes(change_filter, true_changes):
    """Run one update for each of `true_changes`, and return the sum of the corrections that the filter requests."""
    correction = 0.0
    for true_change in true_changes:
        error_steps = (change_filter.change_grid - (true_change - correction)) / GRID_STEP
        change_filter.predict(PERIOD_S, PERIOD_S)
        change_filter.update(np.maximum(-0.5 * (error_steps / 2) ** 2, -5.0), NEUTRAL, weight=0.3)
        correction += change_filter.track_drift()
    return correction


def test_change_within_deadband_is_not_corrected():
    change_filter = create_filter()

    correction = track_changes(change_filter, [1.5 * GRID_STEP] * 300)

    assert correction == 0
    assert change_filter.mode is DriftMode.AS_TRAINED


@pytest.mark.parametrize(
    ("final_steps", "expected_mode"),
    [
        pytest.param(7, DriftMode.PROVISIONAL, id="small"),
        pytest.param(-45, DriftMode.COMMITTED, id="wider_than_grid"),
    ],
)
def test_drift_is_tracked(final_steps, expected_mode):
    change_filter = create_filter()

    correction = track_changes(change_filter, np.linspace(0, final_steps * GRID_STEP, 50 * abs(final_steps)))

    assert correction == pytest.approx(final_steps * GRID_STEP, abs=GRID_STEP)
    assert change_filter.mode is expected_mode


def test_provisional_correction_is_withdrawn_when_drift_returns_to_zero():
    change_filter = create_filter()
    excursion = np.interp(np.arange(1500), [0, 350, 700], [0, 7 * GRID_STEP, 0])

    correction = track_changes(change_filter, excursion)

    assert correction == pytest.approx(0, abs=1e-12)
    assert change_filter.mode is DriftMode.AS_TRAINED


def test_corrected_array_has_no_deadband():
    change_filter = create_filter(initial_std=2 * GRID_STEP)

    correction = track_changes(change_filter, [GRID_STEP] * 300)

    assert correction == pytest.approx(GRID_STEP, abs=0.3 * GRID_STEP)
    assert change_filter.mode is DriftMode.COMMITTED


def test_large_step_is_estimated_and_not_tracked():
    change_filter = create_filter()
    change_filter.apply_step_change(0.2, 0.16, fits_mirroring=False)

    correction = track_changes(change_filter, [0.15] * 20)

    estimate = change_filter.estimate_step_change()
    assert correction == 0
    assert change_filter.large_change_probability > 0.99
    assert estimate.size == pytest.approx(0.15, abs=GRID_STEP)
    assert estimate.probability > 0.9


def test_drift_off_grid_becomes_unexplained_change():
    change_filter = HistogramFilter(GRID_STEP, 0.0, DriftPrior(odds=1.0), first_path_error=0.0)
    change_filter._distribution.probabilities[:] = 0
    change_filter._distribution.probabilities[0, 30] = 0.5  # no change
    change_filter._distribution.probabilities[-1, -1] = 0.5  # at the edge, with the fastest drift outwards

    change_filter.predict(2.0, 0.0)
    change_filter.update(np.zeros(61), NEUTRAL, weight=1.0)

    assert change_filter.large_change_probability == pytest.approx(0.5)


def test_undetectable_states_get_no_probability():
    detectable = DetectableStates(sizes=False, mirrored=False, conjugated=False, backwards=False)
    change_filter = HistogramFilter(GRID_STEP, 0.0, DriftPrior(odds=0.02), 0.0, detectable)

    change_filter.mix_with_uniform_prior(0.15)
    change_filter.apply_step_change(0.2, 0.16, fits_mirroring=True)
    change_filter.predict(100.0, 100.0)
    change_filter.update(np.zeros(61), NEUTRAL, weight=1.0)

    assert change_filter.variance == pytest.approx(0, abs=1e-12)


def test_uniform_prior_increases_variance_at_once():
    change_filter = create_filter()

    change_filter.mix_with_uniform_prior(0.15)

    assert change_filter.variance > 0.15 * (10 * GRID_STEP) ** 2


def test_change_within_site_errors_adds_no_variance():
    """The stds that training has fitted contain such errors already."""
    change_filter = create_filter()
    change_filter.mix_with_uniform_prior(0.15)
    refuted = OffGridLogLikelihoods(0.0, -50.0, -50.0, -50.0)

    change_filter.update(np.where(change_filter.change_grid == 0, 0.0, -50.0), refuted, weight=1.0)

    assert change_filter.variance == pytest.approx(0, abs=1e-12)


def test_reversed_array_adds_no_correctable_variance():
    detectable = DetectableStates(sizes=False)
    change_filter = HistogramFilter(GRID_STEP, 0.0, DriftPrior(), 0.0, detectable)

    change_filter.apply_step_change(0.05, 0.2, fits_mirroring=True)
    change_filter.update(np.zeros(61), NEUTRAL, weight=1.0)

    assert change_filter.variance > (10 * GRID_STEP) ** 2
    assert change_filter.correctable_variance == pytest.approx(0, abs=1e-12)


def test_recentring_does_not_wrap_probability_around_grid():
    """A minor peak at -25 steps leaves the grid when that moves by +12 steps. It must not reappear at +24."""
    change_filter = create_filter(initial_std=100 * GRID_STEP)
    size_steps = np.round(change_filter.change_grid / GRID_STEP)
    probabilities = np.select([size_steps == 12, size_steps == -25], [1.0, 0.01], 1e-30)
    change_filter._distribution.probabilities[:] = 0
    change_filter._distribution.probabilities[1] = probabilities  # a row that drifts, so that the correction follows it
    change_filter.update(np.zeros(len(size_steps)), NEUTRAL, weight=1.0)

    correction = change_filter.track_drift()

    assert correction == pytest.approx(12 * GRID_STEP, abs=0.5 * GRID_STEP)
    assert change_filter.estimate_step_change().probability < 1e-20
    assert change_filter.large_change_probability == pytest.approx(0.01, rel=0.1)
