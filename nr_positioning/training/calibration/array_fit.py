"""Fits the array calibration to the first paths of labelled sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.stats import circmean

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.frontend.array_calibration import (
    ArrayCalibration,
    create_direction_grid,
    find_direction_grid_index,
)
from nr_positioning.estimation.frontend.chain_estimation import (
    calibrate_chain_delays,
    compute_response_ratio,
    estimate_chain_phases,
    estimate_relative_delay_bins,
)
from nr_positioning.estimation.frontend.multipath import Paths
from nr_positioning.localization.models.decorrelation import compute_decorrelation_weight
from nr_positioning.training.sequences import TrainingSequence

EPSILON = 1e-9  # Assumed: avoids a division by zero and the logarithm of zero.
ENDFIRE_ANGLE_DEG = 90  # the AoA at which a direction cosine is 1


class BasisScale(NamedTuple):
    """One family of Gaussian radial basis functions of the angle."""

    width_deg: float
    prior_std: float  # of each function's coefficient, relative to the error of one independent sample


@dataclass(frozen=True)
class ArrayFitParameters:
    """Settings of the fit of the array calibration."""

    max_delay_fit_snapshot_count: int = 1000  # For the chain delays. Assumed.
    # If all chain phases are below this, they are treated as the mean of the array manifold error. Assumed.
    max_calibrated_phase_rad: float = math.radians(25)
    basis_spacing_deg: int = 3  # Of the functions' centres, from -90° to 90°. Assumed.
    # The wide functions extrapolate beyond the route's angles. With only narrow ones the response oscillates there,
    # until two directions become ambiguous. Assumed.
    basis_scales: tuple[BasisScale, ...] = (BasisScale(7, 0.3), BasisScale(20, 0.5))
    reweighting_iteration_count: int = 6  # Assumed.
    outlier_residual_ratio: float = 2.0  # A squared residual of this many medians halves a sample's weight. Assumed.


PARAMETERS = ArrayFitParameters()


def fit_chain_delays(sequence: TrainingSequence, calibration: ArrayCalibration | None = None) -> ArrayCalibration:
    """Return `calibration`, by default an ideal one, with the chain delays of `sequence`. No labels are needed."""
    stride = 1 + len(sequence) // PARAMETERS.max_delay_fit_snapshot_count
    return calibrate_chain_delays(sequence.create_multipath_estimator(calibration), sequence.subbands[::stride])


def fit_rf_chains(sequence: TrainingSequence, initial: ArrayCalibration) -> ArrayCalibration:
    """Return the `initial` calibration with the chain delays, chain phases and delay offset of the labelled `sequence`.

    The delay offset is the median of τ - k r / c, for the first paths' delays τ, the labels' ranges r and the timing's
    path length factor k. It stays unchanged if the timing is unknown.
    """
    calibration = fit_chain_delays(sequence, initial)
    paths = sequence.estimate_paths(calibration)
    truth = sequence.true_measurements
    expected_response = sequence.create_multipath_estimator(initial).compute_array_response(truth[:, :2])
    phase_change_rad = estimate_chain_phases(sequence.radio, paths.first_path_response, expected_response)
    calibration = replace(calibration, chain_phase_rad=initial.chain_phase_rad + phase_change_rad)
    if sequence.timing is Timing.UNKNOWN:
        return calibration

    # Delays are periodic, so the median is taken about the circular mean, in the period around the expected offset.
    flight_time_s = sequence.timing.path_length_factor * truth[:, RANGE_INDEX] / SPEED_OF_LIGHT_M_PER_S
    offsets_s = paths.delay_s[:, 0] - flight_time_s
    period_s = sequence.front_end.delay_period_s
    expected_s = sequence.template_snapshot.delay_offset_s or initial.delay_offset_s
    mean_s = circmean(offsets_s, low=expected_s - period_s / 2, high=expected_s + period_s / 2)
    wrapped_residuals_s = (offsets_s - mean_s + period_s / 2) % period_s - period_s / 2
    median_s = mean_s + np.median(wrapped_residuals_s)
    return replace(calibration, delay_offset_s=float(median_s))


def fit_array_calibration(sequences: Sequence[TrainingSequence]) -> ArrayCalibration:
    """Fit the RF chains to the longest of the labelled `sequences`, and then the array manifold error to all of them.

    Each antenna's log amplitude, phase and phase slope across the band are modelled as Φ(u) c_u + Φ(v) c_v, with the
    radial basis functions Φ. A linear array has no term in v.
    """
    radio = sequences[0].radio
    calibration = fit_rf_chains(max(sequences, key=len), ArrayCalibration.create_ideal(radio))
    if abs(calibration.chain_phase_rad).max() < PARAMETERS.max_calibrated_phase_rad:
        # The array is phase-calibrated, so the fit of the manifold error below absorbs these small phases.
        calibration = replace(calibration, chain_phase_rad=0 * calibration.chain_phase_rad)

    paths = Paths.concatenate([sequence.estimate_paths(calibration) for sequence in sequences])
    direction_cosines = np.concatenate([sequence.true_measurements[:, :2] for sequence in sequences])
    ideal_response = radio.to_canonical_order().compute_steering_vector(direction_cosines)
    response_ratio, _ = compute_response_ratio(radio, paths.first_path_response, ideal_response)
    log_gain = np.log(response_ratio + EPSILON)
    phase_slope_rad = -2 * np.pi * estimate_relative_delay_bins(paths)  # the phase change over the whole bandwidth
    errors = np.stack([log_gain.real, log_gain.imag, phase_slope_rad])  # [3, snapshots, antennas]
    errors -= errors.mean(-1, keepdims=True)  # the mean over the antennas is the gain and delay of the path itself

    u_basis, v_basis = _evaluate_basis_functions(create_direction_grid(radio))  # [grid points, functions] each
    u_indices, v_indices = find_direction_grid_index(radio, direction_cosines).T
    v_columns = v_basis[v_indices] if radio.is_planar else np.zeros_like(v_basis[v_indices])
    sample_weights = [  # lower for snapshots that are close together, whose multipath errors are correlated
        compute_decorrelation_weight(sequence.stamp_ns, np.asarray(sequence.position_m), revisit_radius_m=0)
        for sequence in sequences
    ]
    design_matrix = np.hstack([u_basis[u_indices], v_columns])
    coefficients = _solve_robust_ridge_regression(design_matrix, errors, np.concatenate(sample_weights))

    u_coefficients, v_coefficients = np.split(coefficients, 2, axis=1)
    u_log_amplitude, u_phase_rad, u_slope_rad = u_basis @ u_coefficients
    v_log_amplitude, v_phase_rad, v_slope_rad = v_basis @ v_coefficients
    return replace(
        calibration,
        azimuth_gain_error=np.exp(u_log_amplitude + 1j * u_phase_rad).astype(np.complex64),
        elevation_gain_error=np.exp(v_log_amplitude + 1j * v_phase_rad).astype(np.complex64),
        phase_slope_rad=u_slope_rad + v_slope_rad[v_indices].mean(0),  # the stored slope depends only on u
    )


def _solve_robust_ridge_regression(
    design_matrix: FloatArray, targets: FloatArray, sample_weight: FloatArray
) -> FloatArray:
    """Return c = (Φᵀ W Φ + I)⁻¹ Φᵀ W y, [quantities, functions, antennas], by iteratively reweighted least squares.

    Φ is `design_matrix`, [samples, functions], and y is `targets`, [quantities, samples, antennas]. W is the product of
    `sample_weight`, [samples], and the outlier weight 1 / (1 + q²). q is a sample's squared residual divided by
    `outlier_residual_ratio` times the median one, averaged over the quantities.
    """
    sample_count, function_count = design_matrix.shape
    robust_weight = np.ones(sample_count)
    for _ in range(PARAMETERS.reweighting_iteration_count):
        weighted_transpose = design_matrix.T * robust_weight * sample_weight
        normal_matrix = weighted_transpose @ design_matrix + np.eye(function_count)
        coefficients = np.linalg.solve(normal_matrix, weighted_transpose @ targets)
        squared_residual = ((targets - design_matrix @ coefficients) ** 2).sum(-1)  # [quantities, samples]
        threshold = PARAMETERS.outlier_residual_ratio * np.median(squared_residual, axis=1, keepdims=True) + EPSILON
        robust_weight = 1 / (1 + (squared_residual / threshold).mean(0) ** 2)
    return coefficients


def _evaluate_basis_functions(direction_cosine: FloatArray) -> FloatArray:
    """Return the Gaussian basis functions of the angle, [..., functions], at `direction_cosine`, [...].

    Each is multiplied by its `prior_std`, so that all coefficients have a unit prior in the ridge regression.
    """
    centers_rad = np.radians(np.arange(-ENDFIRE_ANGLE_DEG, ENDFIRE_ANGLE_DEG + 1, PARAMETERS.basis_spacing_deg))
    distance_deg = np.degrees(np.arcsin(direction_cosine)[..., None] - centers_rad)
    families = [
        scale.prior_std * np.exp(-0.5 * (distance_deg / scale.width_deg) ** 2) for scale in PARAMETERS.basis_scales
    ]
    return np.concatenate(families, -1)
