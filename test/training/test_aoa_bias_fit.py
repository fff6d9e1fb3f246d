"""The map of the AoA's bias: its interpolation, and its fit to known biases."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import RegularGridInterpolator

from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL
from nr_positioning.core.mounting import U_INDEX, Mounting
from nr_positioning.estimation.model.aoa_bias_map import NODE_SPACING_M, AoaBiasMap
from nr_positioning.training.calibration.aoa_bias_fit import compute_aoa_loss, fit_aoa_bias_map
from nr_positioning.training.calibration.error_model_fit import FixErrors

MOUNTING = Mounting(ue_z_m=-1.0)
U_STD = 0.03


def compute_true_bias(position_m):
    return 0.04 * np.sin(position_m[:, 0] / 1.5) * np.cos(position_m[:, 1] / 2)


def simulate_errors(seed, bias_factor=1.0):
    """Return fixes in a room of 6 m × 6 m with `bias_factor` times the true bias, noise, and a tenth of outliers."""
    rng = np.random.default_rng(seed)
    fix_count = 5000
    position_m = rng.uniform([2, -3], [8, 3], (fix_count, 2))
    true_value = MOUNTING.predict_measurement(position_m)
    value = true_value.copy()
    value[:, U_INDEX] += bias_factor * compute_true_bias(position_m) + U_STD * rng.normal(size=fix_count)
    value[::10, U_INDEX] += 0.5
    std = np.tile([U_STD, np.inf, np.inf], (fix_count, 1))
    return FixErrors(value, true_value, std, np.full(fix_count, 0.1), position_m)


def test_interpolation_matches_scipy_and_its_finite_differences():
    rng = np.random.default_rng(0)
    bias_map = AoaBiasMap(np.array([1.0, -2.0]), rng.normal(size=(9, 13)).astype(np.float32))
    axes_m = [1 + NODE_SPACING_M * np.arange(9), -2 + NODE_SPACING_M * np.arange(13)]
    reference = RegularGridInterpolator(axes_m, bias_map.bias_u.astype(float), bounds_error=False, fill_value=0)
    position_m = rng.uniform([0, -3], [4, 2], (200, 2))

    bias_u, gradient = bias_map.interpolate_bias(position_m)

    expected_gradient = [(reference(position_m + step) - reference(position_m)) / 1e-7 for step in 1e-7 * np.eye(2)]
    np.testing.assert_allclose(bias_u, reference(position_m), atol=1e-6)
    np.testing.assert_allclose(gradient.T, expected_gradient, atol=1e-4)


def test_fit_recovers_bias_despite_outliers_and_is_zero_far_from_the_route():
    bias_map = fit_aoa_bias_map(simulate_errors(seed=0), DEFAULT_ERROR_MODEL)

    position_m = np.random.default_rng(1).uniform([3, -2], [7, 2], (200, 2))
    bias_u, _ = bias_map.interpolate_bias(position_m)
    distant_bias_u, _ = bias_map.interpolate_bias(np.array([[10.0, 0.0], [30.0, 0.0], [np.nan, 0.0]]))

    assert np.sqrt(np.mean((bias_u - compute_true_bias(position_m)) ** 2)) < 0.007  # the bias has an RMS of 0.02
    np.testing.assert_array_equal(distant_bias_u, 0)


@pytest.mark.parametrize(("held_out_bias_factor", "is_loss_reduced"), [(1.0, True), (0.0, False)])
def test_map_reduces_held_out_loss_only_if_the_bias_recurs(held_out_bias_factor, is_loss_reduced):
    bias_map = fit_aoa_bias_map(simulate_errors(seed=0), DEFAULT_ERROR_MODEL)
    errors = simulate_errors(seed=1, bias_factor=held_out_bias_factor)
    bias_u, _ = bias_map.interpolate_bias(errors.position_m)

    corrected_errors = replace(errors, value=errors.value - np.outer(bias_u, [1, 0, 0]))

    losses = [compute_aoa_loss(batch, DEFAULT_ERROR_MODEL) for batch in (corrected_errors, errors)]
    assert (losses[0] < losses[1]) == is_loss_reduced


def test_fit_without_valid_fix_gives_no_map():
    errors = simulate_errors(seed=0)
    errors.std[:] = np.inf

    assert fit_aoa_bias_map(errors, DEFAULT_ERROR_MODEL) is None


def test_corrupt_grid_is_rejected():
    with pytest.raises(ValueError, match="finite"):
        AoaBiasMap(np.zeros(2), np.full((2, 2), np.nan, np.float32))


@pytest.mark.parametrize(("changed_position_m", "expected_bias"), [([[1.0, 1.0]], [0, 1]), (np.zeros((0, 2)), [1, 1])])
def test_only_the_changed_area_is_cleared(changed_position_m, expected_bias):
    bias_map = AoaBiasMap(np.zeros(2), np.ones((20, 20), np.float32))

    cleared_map = bias_map.clear_area(np.array(changed_position_m), radius_m=1.0)

    bias_u, _ = cleared_map.interpolate_bias(np.array([[1.5, 1.0], [3.0, 3.0]]))
    np.testing.assert_array_equal(bias_u, expected_bias)
