"""The fits on held-out data that make single fixes consistent, also with a narrow radio in dense multipath."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.coverage import CoverageMap
from nr_positioning.estimation.model.model import Architecture, GnbModel, HeightLayer, Model, StdScales
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.calibration import uncertainty_fit
from nr_positioning.training.calibration.array_fit import fit_array_calibration
from nr_positioning.training.calibration.uncertainty_fit import calibrate_uncertainty
from nr_positioning.training.networks.fine_tuning import train_site_networks
from nr_positioning.training.sequences import read_training_sequences

PRETRAINED = load_model().pretrained
WIDE_RADIO = Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3)
NARROW_RADIO = Radio.create_uniform(5.3e9, column_count=3, tone_count=30, tone_spacing_hz=667e3)
SCENARIOS = {
    "open": Scenario(radio=WIDE_RADIO, snr_db=(10, 30)),
    "dense": Scenario(radio=WIDE_RADIO, snr_db=(10, 30), has_dense_multipath=True),
    "unknown_timing": Scenario(radio=WIDE_RADIO, snr_db=(10, 30), timing=Timing.UNKNOWN),
    "narrow_dense": Scenario(radio=NARROW_RADIO, snr_db=(10, 30), has_dense_multipath=True, timing=Timing.UNKNOWN),
}
NORMAL_QUANTILE_50 = 0.674  # of the absolute value
NORMAL_QUANTILE_95 = 1.96


@cache
def simulate_sequence(site, seed):
    recording = simulate_recording(replace(SCENARIOS[site], duration_s=600, rate_hz=1.5, seed=seed))
    (sequence,) = read_training_sequences([recording], PRETRAINED)
    return sequence


@cache
def build_site_model(site):
    """Return a model with the array calibration and the multipath map of `site`, and with the pretrained networks."""
    sequence = simulate_sequence(site, seed=0)
    calibration = fit_array_calibration([sequence])
    coverage = CoverageMap.create_uniform(is_covered=True)
    return GnbModel(
        gnb=sequence.gnb,
        timing=sequence.timing,
        radio=sequence.radio,
        max_range_m=PRETRAINED.max_range_m,
        pretrained_networks=PRETRAINED.networks,
        architecture=Architecture.ALIGNED,
        networks=PRETRAINED.networks,
        calibration=calibration,
        height_layers=(HeightLayer(sequence.mounting, coverage, sequence.build_fingerprint_samples(calibration)),),
    )


def compute_normalized_angle_errors(model, sequence):
    """Return |AoA error| / its std for the valid fixes, which must be most."""
    fixes = sequence.compute_fixes(model)
    true_angle_rad = np.arcsin(sequence.true_measurements[:, U_INDEX])
    is_valid = np.array([fix.valid for fix in fixes])
    assert is_valid.mean() > 0.8
    return (abs([fix.angle_rad for fix in fixes] - true_angle_rad) / [fix.angle_std_rad for fix in fixes])[is_valid]


@pytest.mark.parametrize(
    ("site", "max_inside_50"),
    [
        pytest.param("open", 0.65, id="open"),
        pytest.param("narrow_dense", 0.8, id="narrow_dense"),  # most errors exceed 1 m, so the std covers the tails
    ],
)
def test_angle_std_is_neither_too_small_nor_too_large_on_another_route(site, max_inside_50):
    model = build_site_model(site)
    training_sequences = [simulate_sequence(site, seed=0)]
    networks = train_site_networks(
        np.random.default_rng(0), PRETRAINED, training_sequences, model.calibration, model.architecture, 0.3
    )
    model = calibrate_uncertainty(replace(model, networks=networks), [simulate_sequence(site, seed=1)])

    normalized_errors = compute_normalized_angle_errors(model, simulate_sequence(site, seed=2))

    assert 0.4 < np.mean(normalized_errors < NORMAL_QUANTILE_50) < max_inside_50
    assert 0.92 < np.mean(normalized_errors < NORMAL_QUANTILE_95) < 0.995


@pytest.mark.parametrize("site", ["dense", "narrow_dense"])
def test_default_model_is_not_overconfident_in_dense_multipath(site):
    normalized_errors = compute_normalized_angle_errors(PRETRAINED, simulate_sequence(site, seed=2))

    assert np.mean(normalized_errors < NORMAL_QUANTILE_95) > 0.9


def test_std_scales_absorb_label_noise():
    sequence = simulate_sequence("open", seed=1)
    noise_m = np.random.default_rng(0).normal(0, 0.3, sequence.position_m.shape)
    noisy_sequence = replace(sequence, position_m=sequence.position_m + noise_m)

    exact_scales = calibrate_uncertainty(build_site_model("open"), [sequence]).std_scales
    noisy_scales = calibrate_uncertainty(build_site_model("open"), [noisy_sequence]).std_scales

    assert noisy_scales.u > 1.5 * exact_scales.u
    assert noisy_scales.range > 1.5 * exact_scales.range
    assert noisy_scales.v == 1  # a linear array does not measure it


def test_too_few_fixes_give_the_default_scale():
    sequence = simulate_sequence("open", seed=1).select_snapshots(slice(20))

    assert calibrate_uncertainty(build_site_model("open"), [sequence]).std_scales == StdScales(2, 2, 2)


def test_informative_map_gets_full_weight_and_gives_ranges():
    model = calibrate_uncertainty(build_site_model("unknown_timing"), [simulate_sequence("unknown_timing", seed=1)])
    sequence = simulate_sequence("unknown_timing", seed=2)

    fixes = sequence.compute_fixes(model)

    true_range_m = sequence.true_measurements[:, RANGE_INDEX]
    error_m = np.median(abs([fix.range_m for fix in fixes] - true_range_m))
    best_constant_error_m = np.median(abs(np.median(true_range_m) - true_range_m))
    assert model.map_weights.table == 1
    assert error_m < 0.8 * best_constant_error_m


def test_map_has_less_weight_with_a_narrow_radio_in_dense_multipath():
    model = calibrate_uncertainty(build_site_model("narrow_dense"), [simulate_sequence("narrow_dense", seed=1)])

    assert model.map_weights.table < 1


def test_uninformative_map_gets_no_weight_and_the_stored_model_gives_bearings(tmp_path):
    model = build_site_model("unknown_timing")
    (layer,) = model.height_layers
    shuffled_reflections = np.random.default_rng(0).permutation(layer.fingerprints.reflections)
    shuffled_layer = replace(layer, fingerprints=replace(layer.fingerprints, reflections=shuffled_reflections))
    model = replace(model, height_layers=(shuffled_layer,))

    model = calibrate_uncertainty(model, [simulate_sequence("unknown_timing", seed=1)])
    save_model(Model.from_gnb_models([model]), tmp_path / "site.model")

    (stored_model,) = load_model(tmp_path / "site.model").gnb_models.values()
    fixes = simulate_sequence("unknown_timing", seed=2).compute_fixes(stored_model)
    assert stored_model.map_weights == (0, 0)
    assert {fix.bearing_only for fix in fixes if fix.valid} == {True}


@pytest.mark.parametrize(
    ("squared_error", "hazardous_nees", "expected_factor"),
    [
        pytest.param(24.4, 30, 1.5, id="misleading"),
        pytest.param(24.4, 0, 1, id="small_position_error"),
        pytest.param(1, 100, 1, id="caused_by_another_axis"),
        pytest.param(1000, 1000, 2, id="outlier"),
    ],
)
def test_axis_is_widened_only_for_the_misleading_fixes_that_it_causes(squared_error, hazardous_nees, expected_factor):
    errors = uncertainty_fit._FixErrors(np.tile([1, np.nan, 1], (1000, 1)), np.zeros(1000))
    errors.squared_error[:5, U_INDEX] = squared_error
    errors.hazardous_nees[:5] = hazardous_nees

    factors = uncertainty_fit._compute_integrity_factors(errors)

    np.testing.assert_allclose(factors, [expected_factor, 1, 1], rtol=1e-3)
