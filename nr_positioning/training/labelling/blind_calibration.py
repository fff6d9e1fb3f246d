"""Estimates what the CSI shows of an array's calibration without labels."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import circmean

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.mounting import U_INDEX
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.chain_estimation import compute_response_ratio, estimate_chain_phases_blind
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.training.calibration.array_fit import fit_chain_delays
from nr_positioning.training.sequences import TrainingSequence

EPSILON = 1e-9  # Assumed: avoids a division by zero for a linear array, which measures no v.


@dataclass(frozen=True)
class BlindCalibrationParameters:
    """Settings of the blind calibration."""

    # The largest deviation of a calibrated array's chain phases from a linear phase gradient. Assumed.
    max_calibrated_residual_rad: float = math.radians(15)
    # The degrees of freedom in that residual from which it shows a calibration. Derived: random phases pass with a
    # probability of 100% without any, of 25% with one, and of 5% with two, as for four antennas in a line.
    min_residual_degrees_of_freedom: int = 2
    boresight_half_width_u: float = 0.06  # Snapshots with a smaller |u| count as at the boresight. Assumed.
    min_boresight_snapshot_count: int = 30  # Assumed.
    min_column_count: int = 4  # Of antennas; fewer leave too few degrees of freedom in the residual. Assumed.
    min_boresight_std: float = 0.003  # Of u, for the bias that multipath causes. Assumed.


PARAMETERS = BlindCalibrationParameters()


def estimate_blind_calibration(
    sequence: TrainingSequence, may_be_calibrated: bool = True
) -> tuple[ArrayCalibration, bool]:
    """Estimate the RF chain delays and phases of `sequence` without labels.

    Return that calibration, and whether the array appears phase-calibrated, which requires `may_be_calibrated`. If it
    does, the chain phases are zero. Otherwise they are known only up to a linear phase gradient, which is chosen so
    that the mean direction of the first paths is the boresight.
    """
    calibration = fit_chain_delays(sequence)
    estimator = sequence.create_multipath_estimator(calibration)
    response = sequence.estimate_paths(calibration).first_path_response
    chain_phase_rad = estimate_chain_phases_blind(estimator, response)

    # A linear phase gradient only shifts the direction, so it is no evidence against the calibration.
    off_manifold_ratio, _ = compare_with_best_direction(estimator, chain_phase_rad)
    max_residual_rad = float(abs(np.angle(off_manifold_ratio)).max())
    is_calibrated = may_be_calibrated and max_residual_rad < PARAMETERS.max_calibrated_residual_rad
    if is_calibrated:
        chain_phase_rad = np.zeros_like(chain_phase_rad)
    else:
        radio = sequence.radio.to_canonical_order()
        # Grating lobes make (u, v) periodic, so their mean is a circular mean, with values in units of one period.
        period_uv = 2 * np.maximum(radio.max_unambiguous_uv, EPSILON)
        direction_cosines = estimator.estimate_direction_cosines(response / np.exp(1j * chain_phase_rad))
        mean_direction = period_uv * circmean(direction_cosines / period_uv, low=-0.5, high=0.5, axis=0)
        phase_gradient_rad = np.angle(radio.compute_steering_vector(mean_direction))
        chain_phase_rad = chain_phase_rad + phase_gradient_rad
    delay_offset_s = sequence.template_snapshot.delay_offset_s or 0.0
    return replace(calibration, chain_phase_rad=chain_phase_rad, delay_offset_s=delay_offset_s), is_calibrated


def can_verify_calibration(sequence: TrainingSequence) -> bool:
    """Return whether the array of `sequence` has so many antennas that random phases rarely appear calibrated."""
    degrees_of_freedom: int = round(MultipathEstimator(sequence.front_end).off_manifold_projector.trace())
    return degrees_of_freedom >= PARAMETERS.min_residual_degrees_of_freedom


def compare_with_best_direction(estimator: MultipathEstimator, phase_rad: FloatArray) -> tuple[ComplexArray, float]:
    """Compare `phase_rad`, [antennas], with the response of the array of `estimator` in the best matching direction.

    Return their complex ratio, [antennas], and the fraction of the power that the direction does not explain.
    """
    response = np.exp(1j * phase_rad)[None]
    best_response = estimator.compute_array_response(estimator.estimate_direction_cosines(response))
    ratio, residual_power = compute_response_ratio(estimator.front_end.radio, response, best_response)
    return ratio[0], float(residual_power[0])


def estimate_boresight_std(estimator: MultipathEstimator, paths: Paths) -> float | None:
    """Estimate the std of the bias of u at the boresight from `paths` of `estimator`; None if there are too few data.

    No trajectory distinguishes that bias from a rotation of the frame. It is the linear part of the antennas' phase
    errors at the boresight, and their observable off-manifold part b shows how large those errors are: zero, if the
    array was calibrated at its boresight. With d degrees of freedom in b, and the centred electrical positions k of the
    antenna columns,

        σ² = (|b|² / d) · ((d + 3) / d) / |k|²

    The first factor estimates one antenna's phase variance, and the second enlarges it if d is small. The division
    gives the variance of a slope fitted over k. `min_boresight_std` is added in quadrature.
    """
    first_direction = paths.direction_cosines[:, 0]
    is_at_boresight = abs(first_direction[:, U_INDEX]) < PARAMETERS.boresight_half_width_u
    # The rounding gives the antennas of one column the same position.
    column_positions_rad = np.unique(estimator.electrical_position_rad[:, U_INDEX].round(3))
    has_enough_snapshots = np.count_nonzero(is_at_boresight) >= PARAMETERS.min_boresight_snapshot_count
    if len(column_positions_rad) < PARAMETERS.min_column_count or not has_enough_snapshots:
        return None

    expected_response = estimator.compute_array_response(first_direction[is_at_boresight])
    radio = estimator.front_end.radio
    ratio, _ = compute_response_ratio(radio, paths.first_path_response[is_at_boresight], expected_response)
    residual_rad = np.median(np.angle(ratio) @ estimator.off_manifold_projector, axis=0)  # b
    degrees_of_freedom = round(estimator.off_manifold_projector.trace())  # d
    squared_aperture = column_positions_rad.var() * len(column_positions_rad)  # |k|²
    std = math.sqrt(residual_rad @ residual_rad * (degrees_of_freedom + 3) / squared_aperture) / degrees_of_freedom
    return math.hypot(std, PARAMETERS.min_boresight_std)
