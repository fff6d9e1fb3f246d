"""Estimation of the RF chains' phases and delays from first paths. Antennas are in `Radio.antenna_order`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.clean import LOCAL_TAP_OFFSETS_BINS, PEAK_TAP_INDEX
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands

# Numerical guards. All are assumed.
EPSILON = 1e-30  # prevents a division by zero
AMPLITUDE_EPSILON = 1e-9  # gives a zero amplitude a phase of zero and a finite logarithm
MIN_RESIDUAL_RATIO = 1e-6  # keeps the weights finite for noise-free CSI


class ChainEstimationParameters(NamedTuple):
    """The parameters of the RF chain estimators."""

    # Iterations of the reweighted phase fit. Assumed.
    reweighting_iteration_count: int = 4
    # Number of initial values of the blind phase fit. Assumed.
    blind_start_count: int = 5
    # Alternations between directions and phases from each initial value. Assumed.
    blind_iteration_count: int = 3
    # The blind fit decimates its input to at most this many snapshots. Assumed: bounds its run time.
    max_blind_snapshot_count: int = 200
    # Iterations of the delay fit, whose measurement is linear only for small delays. Assumed.
    delay_iteration_count: int = 3
    # Limits on the pulse's magnitude one local tap from its peak. Assumed: they keep its logarithm finite and negative.
    min_pulse_flank: float = 0.1
    max_pulse_flank: float = 0.99


CHAIN_PARAMETERS = ChainEstimationParameters()


class BlindFit(NamedTuple):
    """The chain phases from one initial value, and the median over the snapshots of their residual power ratio."""

    chain_phase_rad: FloatArray  # [antennas]
    median_residual_ratio: float


def compute_response_ratio(
    radio: Radio, measured: ComplexArray, expected: ComplexArray
) -> tuple[ComplexArray, FloatArray]:
    """Compare the `measured` first path responses of `radio` with the `expected` ones, both [snapshots, antennas].

    With r = measured / expected and its mean g over each polarisation (the path's amplitude), return r / g, which
    scatters about 1, and the residual power ratio Σ |r - g|² / Σ |r|², [snapshots]. An inactive antenna, whose
    `measured` value is zero, is left out of the mean and gets the ratio 1.
    """
    ratio = measured / expected
    is_active = measured != 0
    polarisation_index = radio.polarisation_index[radio.antenna_order]
    same_polarisation = (polarisation_index[:, None] == polarisation_index).astype(np.float32)
    active_count = is_active.astype(float) @ same_polarisation
    amplitude = np.where(is_active, (ratio @ same_polarisation) / np.maximum(active_count, 1), 0)
    residual_ratio = (abs(ratio - amplitude) ** 2).sum(1) / ((abs(ratio) ** 2).sum(1) + EPSILON)
    return np.where(is_active, ratio / (amplitude + EPSILON), 1), residual_ratio


def estimate_chain_phases(radio: Radio, measured: ComplexArray, expected: ComplexArray) -> FloatArray:
    """Return the phases, [antennas], that best rotate `expected` into `measured`, both [snapshots, antennas].

    In each polarisation of `radio`, they are the phases of the principal eigenvector of the covariance of
    measured / expected, relative to the phase of its sum. Cauchy weights suppress snapshots with a large residual.
    """
    ratio = measured / expected
    ratio /= np.linalg.norm(ratio, axis=1, keepdims=True) + EPSILON
    polarisation_index = radio.polarisation_index[radio.antenna_order]
    weight = np.ones(len(ratio))
    chain_phasor = np.ones(radio.shape[0], complex)
    for _ in range(CHAIN_PARAMETERS.reweighting_iteration_count):
        for polarisation in range(polarisation_index.max() + 1):
            antenna_mask = polarisation_index == polarisation
            covariance = (ratio[:, antenna_mask].T * weight) @ ratio[:, antenna_mask].conj()
            eigenvector = np.linalg.eigh(covariance).eigenvectors[:, -1]
            phase_rad = np.angle(eigenvector * eigenvector.sum().conj() + AMPLITUDE_EPSILON)
            chain_phasor[antenna_mask] = np.exp(1j * phase_rad)
        _, residual_ratio = compute_response_ratio(radio, measured, expected * chain_phasor)
        residual_ratio = residual_ratio + MIN_RESIDUAL_RATIO
        weight = 1 / (1 + residual_ratio / np.median(residual_ratio))
    return np.asarray(np.angle(chain_phasor))


def estimate_chain_phases_blind(estimator: MultipathEstimator, measured: ComplexArray) -> FloatArray:
    """Return the chain phases, [antennas], that remain after the calibration of `estimator`, without known directions.

    `measured` holds first path responses, [snapshots, antennas]. A linear phase gradient equals a change of all
    directions, so it is not determined. The result is that of `iterate_blind_fits` with the smallest residual.
    """
    return min(iterate_blind_fits(estimator, measured), key=lambda fit: fit.median_residual_ratio).chain_phase_rad


def iterate_blind_fits(estimator: MultipathEstimator, measured: ComplexArray) -> Iterator[BlindFit]:
    """Yield the chain phases that `estimator` fits to `measured`, [snapshots, antennas], from several initial values.

    Each initial value assumes that one snapshot comes from the boresight.
    """
    measured = measured[:: 1 + len(measured) // CHAIN_PARAMETERS.max_blind_snapshot_count]
    for index in np.linspace(0, len(measured) - 1, CHAIN_PARAMETERS.blind_start_count).astype(int):
        yield _refine_blind_fit(estimator, measured, np.angle(measured[index]))


def _refine_blind_fit(estimator: MultipathEstimator, measured: ComplexArray, phase_rad: FloatArray) -> BlindFit:
    """Return the chain phases that fit `measured`, [snapshots, antennas], from the initial `phase_rad`, [antennas].

    Each iteration estimates the directions with `estimator` for fixed phases, and then the phases for fixed directions.
    """
    radio = estimator.front_end.radio
    for _ in range(CHAIN_PARAMETERS.blind_iteration_count):
        direction = estimator.estimate_direction_cosines(measured * np.exp(-1j * phase_rad))
        expected = estimator.compute_array_response(direction)
        phase_rad = estimate_chain_phases(radio, measured, expected)
    _, residual_ratio = compute_response_ratio(radio, measured, expected * np.exp(1j * phase_rad))
    return BlindFit(phase_rad, float(np.median(residual_ratio)))


def estimate_relative_delay_bins(paths: Paths) -> FloatArray:
    """Return the delay of the first of `paths` at each antenna, relative to their mean, [snapshots, antennas].

    The unit is 1 / bandwidth, and an inactive antenna gets 0. The peak of the pulse p is nearly Gaussian, so the log
    ratio of the CIR x on its flanks at ±d is linear in the delay: τ = d log(|x(d)| / |x(-d)|) / (-4 log |p(d)|).
    """
    return _compute_relative_delays(
        paths.local_cir_taps,
        paths.pulse_shape,
        paths.first_path_response,
        PEAK_TAP_INDEX,
        LOCAL_TAP_OFFSETS_BINS[PEAK_TAP_INDEX + 1],
    )


@compile_kernel
def _compute_relative_delays(
    local_cir_taps: ComplexArray,
    pulse_shape: ComplexArray,
    first_path_response: ComplexArray,
    peak_tap: int,
    flank_offset_bins: float,
) -> FloatArray:
    """Compute `estimate_relative_delay_bins` from `local_cir_taps`, `pulse_shape` and `first_path_response`.

    The flanks are the local taps on each side of `peak_tap`, at `flank_offset_bins` from it.
    """
    snapshot_count, antenna_count = first_path_response.shape
    delay_bins = np.zeros((snapshot_count, antenna_count))
    for snapshot in range(snapshot_count):
        pulse_flank = abs(pulse_shape[snapshot, peak_tap + 1])
        pulse_flank = min(max(pulse_flank, CHAIN_PARAMETERS.min_pulse_flank), CHAIN_PARAMETERS.max_pulse_flank)
        log_ratio_per_bin = -4 * math.log(pulse_flank) / flank_offset_bins
        for antenna in range(antenna_count):
            early_flank = abs(local_cir_taps[snapshot, 0, peak_tap - 1, antenna]) + AMPLITUDE_EPSILON
            late_flank = abs(local_cir_taps[snapshot, 0, peak_tap + 1, antenna]) + AMPLITUDE_EPSILON
            delay_bins[snapshot, antenna] = math.log(late_flank / early_flank) / log_ratio_per_bin
        is_active = first_path_response[snapshot] != 0
        mean_delay_bins = delay_bins[snapshot].sum() / max(np.count_nonzero(is_active), 1)
        for antenna in range(antenna_count):
            delay_bins[snapshot, antenna] = delay_bins[snapshot, antenna] - mean_delay_bins if is_active[antenna] else 0
    return delay_bins


def calibrate_chain_delays(estimator: MultipathEstimator, subbands: Subbands) -> ArrayCalibration:
    """Return the calibration of `estimator` with chain delays that align the first paths in `subbands`.

    The mean of the chain delays does not change.
    """
    calibration = estimator.calibration
    for _ in range(CHAIN_PARAMETERS.delay_iteration_count):
        paths = estimator.replace_calibration(calibration).estimate_paths(subbands)
        chain_delay_s = calibration.chain_delay_s + estimate_chain_delay_errors(estimator.front_end, paths)
        calibration = replace(calibration, chain_delay_s=chain_delay_s)
    return calibration


def estimate_chain_delay_errors(front_end: SubbandExtractor, paths: Paths) -> FloatArray:
    """Return the median delay in seconds of the first of `paths` at each antenna of `front_end`, about their mean."""
    delay_bins = np.median(estimate_relative_delay_bins(paths), axis=0)
    return np.asarray((delay_bins - delay_bins.mean()) / (front_end.subband_count * front_end.subband_width_hz))
