"""The fits of the tracker's error model and of its multipath map's tempering, to samples from known distributions."""

import numpy as np
import pytest
from scipy.signal import lfilter

from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MultipathMap
from nr_positioning.training.calibration.error_model_fit import FixErrors, fit_error_model
from nr_positioning.training.calibration.map_tempering_fit import (
    LabelledReflections,
    compute_window_log_likelihoods,
    fit_map_tempering,
)

STEP_M = 0.1
FIX_COUNT = 3000
STATED_U_STD = 0.1
MOUNTING = Mounting(ue_z_m=-1.0)
WALL_Y_M = (-6.0, 6.0)
BACK_WALL_X_M = 14.0


def sample_gauss_markov(rng, correlation_distance_m):
    correlation = np.exp(-STEP_M / correlation_distance_m)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=FIX_COUNT))


def create_bearing_errors(u_error, gain=1.0):
    """Return bearings without v or range that sweep the sector, with `u_error` and `gain` times the true u."""
    true_u = 0.9 * np.sin(np.arange(FIX_COUNT) / 20)
    range_m = 6 + 4 * np.sin(np.arange(FIX_COUNT) / 70)  # a constant one would not separate the lateral error
    true_value = np.column_stack([true_u, np.zeros(FIX_COUNT), range_m])
    value = np.column_stack([gain * true_u + u_error, np.zeros((FIX_COUNT, 2))])
    std = np.tile([STATED_U_STD, np.inf, np.inf], (FIX_COUNT, 1))
    position_m = MOUNTING.compute_position(np.arcsin(true_u), range_m)
    return FixErrors(value, true_value, std, np.full(FIX_COUNT, STEP_M), position_m)


def test_recovers_heavy_tails_correlation_and_gain():
    rng = np.random.default_rng(0)
    error = STATED_U_STD * (0.2 * rng.standard_t(3, FIX_COUNT) + 0.4 * sample_gauss_markov(rng, 1.2))

    model = fit_error_model(create_bearing_errors(error, gain=0.95))

    assert model.u.white_noise == pytest.approx(0.2, rel=0.2)
    assert model.u.local_multipath == pytest.approx(0.4, rel=0.2)
    assert model.local_distance_m == pytest.approx(1.2, rel=0.35)
    assert 2 < model.degrees_of_freedom < 5
    assert model.boresight_gain == pytest.approx(0.95, abs=0.02)
    np.testing.assert_allclose(model.range, DEFAULT_ERROR_MODEL.range, rtol=1e-3)


@pytest.mark.parametrize(("has_independent_labels", "expected_fraction"), [(False, 0.28), (True, 0.14)])
def test_regional_error_remains_when_labels_show_none(has_independent_labels, expected_fraction):
    error = STATED_U_STD * np.random.default_rng(1).normal(size=FIX_COUNT)

    model = fit_error_model(create_bearing_errors(error), has_independent_labels)

    assert model.u.white_noise == pytest.approx(1, rel=0.1)
    assert model.degrees_of_freedom > 10
    assert model.u.regional_multipath == pytest.approx(expected_fraction, rel=0.15)


def test_fit_without_valid_fix_gives_default_model():
    errors = create_bearing_errors(np.zeros(FIX_COUNT))
    errors.std[:] = np.inf

    assert fit_error_model(errors) == DEFAULT_ERROR_MODEL


def create_route(amplitude_m):
    """Return [1500, 2] positions on a Lissajous curve, about STEP_M apart."""
    angle_rad = np.arange(1500) / 35
    return np.column_stack([7 + amplitude_m * np.sin(angle_rad), amplitude_m * np.sin(0.618 * angle_rad)])


def compute_wall_reflections(position_m):
    """Return the [positions, 3, 3] reflections off three walls, from the mirror images of `position_m`."""
    x_m, y_m = position_m.T
    images_m = np.array([*[(x_m, 2 * wall_y_m - y_m) for wall_y_m in WALL_Y_M], (2 * BACK_WALL_X_M - x_m, y_m)])
    length_m = np.sqrt((images_m**2).sum(1) + MOUNTING.ue_z_m**2)
    excess_length_m = length_m - np.sqrt(x_m**2 + y_m**2 + MOUNTING.ue_z_m**2)
    return np.stack([excess_length_m, images_m[:, 1] / length_m, np.ones_like(length_m)], axis=-1).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("is_shuffled", "held_out_shift_m", "is_used"),
    [
        pytest.param(False, 0.0, True, id="walls"),
        pytest.param(True, 0.0, False, id="reflections_independent_of_position"),
        pytest.param(False, 1.0, False, id="misleading_map"),
    ],
)
def test_only_informative_map_is_used(is_shuffled, held_out_shift_m, is_used):
    rng = np.random.default_rng(2)
    training_positions_m = rng.uniform([2, -5], [12, 5], (4000, 2))
    held_out_positions_m = create_route(3.0)
    training_reflections = compute_wall_reflections(training_positions_m).astype(np.float32, order="C")
    held_out_reflections = compute_wall_reflections(held_out_positions_m + held_out_shift_m).astype(
        np.float32, order="C"
    )
    if is_shuffled:
        rng.shuffle(training_reflections)
        rng.shuffle(held_out_reflections)
    fingerprints = FingerprintSamples(training_positions_m.astype(np.float32), training_reflections)
    multipath_map = MultipathMap(fingerprints, Radio.create_uniform(), MOUNTING)
    samples = LabelledReflections(held_out_reflections, held_out_positions_m, np.full(1500, STEP_M), np.full(1500, 0.3))

    tempering = fit_map_tempering(compute_window_log_likelihoods(multipath_map, samples))

    assert (tempering > 0) == is_used
    assert tempering <= 1


def test_lateral_error_remains_when_the_run_never_came_near_the_gnb():
    errors = create_bearing_errors(STATED_U_STD * 0.5 * sample_gauss_markov(np.random.default_rng(2), 0.6))
    errors.true_value[:, 2] += 3

    assert fit_error_model(errors).lateral_std_m == pytest.approx(0.1, rel=0.3)
