"""The multipath map, trained on the reflection off one wall, against geometry and a NumPy reference of its lookup."""

import numpy as np
import pytest
from plane_waves import RADIO, create_snapshot, generate_plane_wave

from nr_positioning.core.mounting import Mounting
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, extract_reflections
from nr_positioning.estimation.frontend.subbands import SubbandExtractor
from nr_positioning.estimation.model.multipath_map import (
    DELAY_MARGIN_BINS,
    PARAMETERS,
    QUANTIZATION_SCALE,
    REFLECTION_EXCESS_LENGTH,
    REFLECTION_STRENGTH,
    REFLECTION_U,
    UNINFORMATIVE_ODDS,
    FingerprintSamples,
    MapWeights,
    MultipathMap,
)

UE_Z_M = -1.5
WALL_Y_M = 10.0


def compute_wall_reflections(position_m):
    """Return the reflection, [positions, 1, 3], off the wall at y = WALL_Y_M for `position_m`, [positions, 2]."""
    x_m, y_m = position_m.T
    image_y_m = 2 * WALL_Y_M - y_m
    length_m = np.sqrt(x_m**2 + image_y_m**2 + UE_Z_M**2)
    excess_length_m = length_m - np.sqrt(x_m**2 + y_m**2 + UE_Z_M**2)
    return np.column_stack([excess_length_m, image_y_m / length_m, np.ones_like(x_m)])[:, None]


def look_up_with_numpy(multipath_map, reflections, position_m):
    """Return the reference log-likelihood, [positions], of `reflections`, [reflections, 3], at `position_m`."""
    table = multipath_map._log_ratio
    binning = multipath_map._binning
    excess_length_m, u, strength = reflections.T
    delay_bin = excess_length_m / binning.delay_bin_m
    u_bin = (u / binning.max_unambiguous_u + 1) / 2 * binning.u_bin_count
    is_in_table = (excess_length_m > binning.min_excess_length_m) & (delay_bin < len(table) - DELAY_MARGIN_BINS)
    rows = np.rint(delay_bin[is_in_table]).astype(int)
    columns = np.rint(u_bin[is_in_table]).astype(int) % binning.u_bin_count
    log_likelihood_by_cell = strength[is_in_table] @ table[rows, columns] / QUANTIZATION_SCALE

    grid_index = np.floor((position_m - multipath_map._origin_m) / multipath_map._cell_size_m).astype(int)
    is_on_grid = ((grid_index >= 0) & (grid_index < multipath_map._cell_index.shape)).all(1)
    cell = np.full(len(position_m), -1)
    cell[is_on_grid] = multipath_map._cell_index[tuple(grid_index[is_on_grid].T)]
    return np.where(cell >= 0, log_likelihood_by_cell[cell], np.nan)


@pytest.fixture(scope="module")
def fingerprints():
    position_m = np.random.default_rng(0).uniform([3, -4], [15, 4], (3000, 2))
    return FingerprintSamples(position_m, compute_wall_reflections(position_m))


@pytest.fixture(scope="module")
def multipath_map(fingerprints):
    return MultipathMap(fingerprints, RADIO, Mounting(UE_Z_M))


@pytest.mark.parametrize("seed", range(3))
def test_lookup_matches_numpy_reference(multipath_map, seed):
    rng = np.random.default_rng(seed)
    # Both include values outside the table.
    position_m = rng.uniform([0, -7], [18, 7], (500, 2))
    random_reflections = rng.uniform([-5, -1, 0], [80, 1, 1], (8, 3))
    reflections = np.vstack([random_reflections, compute_wall_reflections(position_m[:8])[:, 0]]).astype(np.float32)

    (log_likelihood,) = multipath_map.compute_log_likelihood(reflections[None], position_m[None])

    expected = look_up_with_numpy(multipath_map, reflections, position_m)
    assert 0.2 < np.isnan(expected).mean() < 0.8
    np.testing.assert_allclose(log_likelihood, expected, atol=1e-5)


def test_likelihood_along_bearing_peaks_at_true_range(multipath_map):
    true_position_m = np.array([[8.0, 2.0]])
    position_m = np.linspace(0.4, 1.8, 100)[:, None] * true_position_m
    reflections = compute_wall_reflections(true_position_m).astype(np.float32)

    (log_likelihood,) = multipath_map.compute_log_likelihood(reflections, position_m[None])

    assert np.linalg.norm(position_m[np.nanargmax(log_likelihood)] - true_position_m) < 0.5


def test_reweighting_matches_numpy_reference(fingerprints):
    multipath_map = MultipathMap(fingerprints, RADIO, Mounting(UE_Z_M), weights=MapWeights(table=0.6))
    rng = np.random.default_rng(0)
    position_m = rng.uniform([0, -7], [18, 7], (500, 2))
    reflections = compute_wall_reflections(np.array([[8.0, 2.0]]))[0].astype(np.float32)
    prior_weight = rng.random(len(position_m))
    likelihood = UNINFORMATIVE_ODDS + np.exp(look_up_with_numpy(multipath_map, reflections, position_m)) ** 0.6
    posterior_weight = prior_weight * np.nan_to_num(likelihood, nan=PARAMETERS.unmapped_likelihood_ratio)
    posterior_weight *= prior_weight.sum() / posterior_weight.sum()
    outlier_weight = prior_weight * np.where(np.isnan(likelihood), PARAMETERS.unmapped_likelihood_ratio, 2)
    outlier_weight *= prior_weight.sum() / outlier_weight.sum()
    posterior_weight += PARAMETERS.outlier_fraction * (outlier_weight - posterior_weight)
    weight = prior_weight.copy()

    multipath_map.reweight_samples(reflections, position_m, weight, unchanged_fraction=0.1)

    np.testing.assert_allclose(weight, 0.1 * prior_weight + 0.9 * posterior_weight, rtol=1e-6)


def test_reflection_columns_match_front_end_output():
    direct_csi = create_snapshot(np.array([8.0, 2.0, UE_Z_M])).csi
    csi = direct_csi + 0.5 * generate_plane_wave([8.0, 2 * WALL_Y_M - 2.0, UE_Z_M])
    expected_length_m, expected_u, _ = compute_wall_reflections(np.array([[8.0, 2.0]]))[0, 0]
    front_end = SubbandExtractor(RADIO)
    paths = MultipathEstimator(front_end).estimate_paths(front_end.compute_subbands([csi.astype(np.complex64)]))

    reflection = extract_reflections(paths)[0, 0]

    assert reflection[REFLECTION_EXCESS_LENGTH] == pytest.approx(expected_length_m, abs=0.2)
    assert reflection[REFLECTION_U] == pytest.approx(expected_u, abs=0.02)
    assert reflection[REFLECTION_STRENGTH] == 1
