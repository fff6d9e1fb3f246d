"""The tracker's consistency when fixes state wrong standard deviations, or have biased and correlated errors."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import DIRECTION_COSINE_STD, SimulatedScenario
from tracker_harness import compute_inside_95_fraction, compute_tracking_errors, find_misleading_poses

from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, FixErrorModel
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.locator import Locator
from nr_positioning.localization.models.error_scale import ErrorScaleEstimator, ScaleEvidence, StatedStdAverage
from nr_positioning.localization.models.fix_decoding import decode_error_budget
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording


def scale_stated_stds(fixes, factor):
    return [
        replace(fix, angle_std_rad=factor * fix.angle_std_rad, range_std_m=factor * fix.range_std_m) for fix in fixes
    ]


def test_understated_stds_do_not_make_covariance_overconfident():
    scenario = SimulatedScenario.from_simulation(70, seed=1)

    errors = compute_tracking_errors(scenario, scale_stated_stds(scenario.generate_fixes(), 1 / 4))

    assert errors.is_valid[300:].all()
    assert np.mean(errors.nees[300:] < 5.991) > 0.85
    assert np.quantile(errors.position_m[300:], 0.9) < 0.15


def test_fitted_gain_removes_range_error_from_compressed_bearings():
    gain = 0.9
    scenario = SimulatedScenario.from_simulation(60, seed=2)
    fixes = [
        replace(fix, angle_rad=np.arcsin(gain * np.sin(fix.angle_rad)))
        for fix in scenario.generate_fixes(has_range=False)
    ]
    error_model = FixErrorModel(boresight_gain=gain, edge_gain=gain)
    fitted_fixes = [
        replace(fix, error_budget=replace(decode_error_budget(fix), error_model=error_model)) for fix in fixes
    ]

    unfitted_error_m = np.median(compute_tracking_errors(scenario, fixes).position_m[300:])
    fitted_error_m = np.median(compute_tracking_errors(scenario, fitted_fixes).position_m[300:])

    assert fitted_error_m < 0.3
    assert unfitted_error_m > 2 * fitted_error_m


def test_default_model_tracks_consistently_with_narrow_radio_in_dense_multipath():
    radio = Radio.create_uniform(5.3e9, column_count=3, tone_count=30, tone_spacing_hz=667e3)
    recording = simulate_recording(Scenario(100, seed=1, has_dense_multipath=True, timing=Timing.UNKNOWN, radio=radio))
    scenario = SimulatedScenario(recording.site, recording.odometry, recording.reference)

    errors = compute_tracking_errors(scenario, Locator.load().locate_all(recording.iterate_snapshots()))

    assert errors.is_valid[-200:].all()
    assert compute_inside_95_fraction(errors) > 0.85
    assert not find_misleading_poses(errors).any()


def test_one_precise_fix_barely_changes_std_of_correlated_errors():
    average = StatedStdAverage()
    std = np.array([DIRECTION_COSINE_STD, np.inf, np.inf])
    for _ in range(300):
        average.add_std(std, 0.1, DEFAULT_ERROR_MODEL)

    local_std, regional_std, _ = average.add_std(std / 10, 0.1, DEFAULT_ERROR_MODEL)[:, 0]

    # The newest fix has the weight 1 - exp(-step / correlation distance) in the mean of the logarithms.
    assert local_std == pytest.approx(DIRECTION_COSINE_STD * 0.1 ** (1 - np.exp(-0.1 / 0.6)))
    assert regional_std == pytest.approx(DIRECTION_COSINE_STD, rel=0.03)


def test_scale_does_not_change_at_standstill():
    estimator = ErrorScaleEstimator()

    for _ in range(1000):
        estimator.update_scale(ScaleEvidence(np.arange(3), np.ones(3)), travel_m=0.0)

    np.testing.assert_array_equal(estimator.scale, 1)


@pytest.mark.parametrize(
    ("model", "filter_variance_m2", "expected_variance_m2"),
    [
        pytest.param(DEFAULT_ERROR_MODEL, 0.01, 0.03125, id="unfitted"),
        pytest.param(FixErrorModel(degrees_of_freedom=3.0), 0.01, 0.02125, id="fitted"),
        pytest.param(FixErrorModel(degrees_of_freedom=3.0), 0.05, 0.0, id="fitted_and_covered_by_filter"),
    ],
)
def test_persistent_error_is_counted_once_with_fitted_model(model, filter_variance_m2, expected_variance_m2):
    """A regional error of 0.25 × 0.1 in u is 0.25 m at 10 m, or 0.03125 m² on each of two axes."""
    estimator = ErrorScaleEstimator()
    estimator.split_error(np.array([0.1, np.inf, np.inf]), 1.0, model)

    covariance = estimator.compute_persistent_covariance(np.array([6.0, 8.0]), filter_variance_m2 * np.eye(2))

    np.testing.assert_allclose(covariance, expected_variance_m2 * np.eye(2), atol=1e-12)
