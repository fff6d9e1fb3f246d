"""Finds the strongest delay of a snapshot, tests it against the noise, and selects the antennas that receive it."""

from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_subroutine
from nr_positioning.core.kernel_math import find_max_index
from nr_positioning.estimation.frontend.csi_checks import CSI_CHECK_PARAMETERS, EPSILON, ErrorCode, ToneGrid

MIN_OFF_PEAK_ENERGY_FRACTION = 1e-6  # Assumed: keeps an antenna's peak SNR finite for noise-free CSI.


class SignalDetector(NamedTuple):
    """The radio's constants for `detect_and_average`. A threshold is a fraction of the energy, in one bin."""

    array_threshold: float  # for the mean over the antennas
    antenna_threshold: float  # for a single antenna
    noise_radius_taps: int
    max_centre_step_ratio: float  # of the step at the band's centre to the median step, which noise can reach
    polarisation_index: IntArray  # [antennas]
    is_neighbour: BoolArray  # [axes, antennas, antennas]


@compile_subroutine
def detect_signal(
    cir: ComplexArray, grid: ToneGrid, detector: SignalDetector, is_active_out: BoolArray
) -> tuple[ErrorCode, int]:
    """Return an error code and the strongest tap of `cir` h, [antennas, taps], and mark the antennas that receive it.

    That tap is the peak of the mean of |h(τ)|² / E over the antennas, where E is an antenna's energy. It is an error if
    the peak is below the threshold of `detector`, or if an antenna has its signal at another delay.
    """
    antenna_count, fft_size = cir.shape
    taps_per_bin = fft_size / grid.point_count
    cir_iq = cir.view(np.float32)
    tap_power = np.empty((antenna_count, fft_size), np.float32)
    energy = np.zeros(antenna_count)
    energy_fraction = np.zeros(fft_size, np.float32)  # per bin; 1 / point_count on average
    for antenna in range(antenna_count):
        antenna_energy = np.float32(EPSILON)
        for tap in range(fft_size):
            power = cir_iq[antenna, 2 * tap] ** 2 + cir_iq[antenna, 2 * tap + 1] ** 2
            tap_power[antenna, tap] = power
            antenna_energy += power
        energy[antenna] = antenna_energy
        scale = np.float32(taps_per_bin / antenna_count / antenna_energy)
        for tap in range(fft_size):
            energy_fraction[tap] += tap_power[antenna, tap] * scale

    peak_tap = find_max_index(energy_fraction)
    if not _is_significant_peak(energy_fraction, peak_tap, grid, detector):
        return ErrorCode.NO_SIGNAL, 0

    max_peak_energy = _find_active_antennas(tap_power, energy, peak_tap, taps_per_bin, is_active_out)
    for antenna in range(antenna_count):
        if is_active_out[antenna]:
            continue
        max_tap_power = tap_power[antenna, find_max_index(tap_power[antenna])]
        has_signal = max_tap_power * taps_per_bin > detector.antenna_threshold * energy[antenna]
        is_strong = max_tap_power > CSI_CHECK_PARAMETERS.min_late_peak_ratio * max_peak_energy
        for other in range(antenna_count):
            # A whole polarisation can miss the strongest path without being late.
            has_same_polarisation = detector.polarisation_index[other] == detector.polarisation_index[antenna]
            if has_signal and is_strong and is_active_out[other] and has_same_polarisation:
                return ErrorCode.LATE_ANTENNA, peak_tap
    return ErrorCode.NONE, peak_tap


@compile_subroutine
def _is_significant_peak(energy_fraction: FloatArray, peak_tap: int, grid: ToneGrid, detector: SignalDetector) -> bool:
    """Return whether `peak_tap` of `energy_fraction`, [taps], reaches the threshold of `detector`.

    A gNB that smooths its estimates concentrates their noise around the expected delay. If the median of the taps
    around the peak exceeds that of white noise on `grid`, the threshold therefore rises in proportion. For N antennas,
    the median of white noise is about (N - 1/3) / N of its mean.
    """
    antenna_count = len(detector.polarisation_index)
    threshold_ratio = energy_fraction[peak_tap] / detector.array_threshold
    max_median = np.float32(threshold_ratio * (antenna_count - 1 / 3) / antenna_count / grid.point_count)
    exceeding_count = 0  # counting is faster than finding the median
    tap = (peak_tap - detector.noise_radius_taps) % len(energy_fraction)
    for _ in range(2 * detector.noise_radius_taps):
        exceeding_count += 1 if energy_fraction[tap] > max_median else 0
        tap = tap + 1 if tap + 1 < len(energy_fraction) else 0
    return bool(threshold_ratio >= 1) and exceeding_count <= detector.noise_radius_taps


@compile_subroutine
def _find_active_antennas(
    tap_power: FloatArray, energy: FloatArray, peak_tap: int, taps_per_bin: float, is_active_out: BoolArray
) -> float:
    """Mark in `is_active_out` the antennas that have a signal around `peak_tap`, and return their highest peak energy.

    `tap_power` is |h(τ)|², [antennas, taps], and `energy` is its sum over the taps.
    """
    parameters = CSI_CHECK_PARAMETERS
    antenna_count, fft_size = tap_power.shape
    radius = min(round(parameters.peak_radius_bins * taps_per_bin), fft_size // parameters.peak_radius_divisor)
    tap_count_ratio = fft_size / (2 * radius + 1) - 1  # outside the radius, over inside
    peak_energy = np.zeros(antenna_count)
    snr = np.zeros(antenna_count)
    max_snr = 0.0
    for antenna in range(antenna_count):
        for tap in range(peak_tap - radius, peak_tap + radius + 1):
            peak_energy[antenna] += tap_power[antenna, tap % fft_size]
        off_peak_energy = max(energy[antenna] - peak_energy[antenna], MIN_OFF_PEAK_ENERGY_FRACTION * energy[antenna])
        snr[antenna] = peak_energy[antenna] / off_peak_energy * tap_count_ratio
        max_snr = max(max_snr, snr[antenna])

    min_snr = min(parameters.min_antenna_snr, max_snr / parameters.max_antenna_snr_spread)
    max_peak_energy = 0.0
    for antenna in range(antenna_count):
        if snr[antenna] > min_snr:
            max_peak_energy = max(max_peak_energy, peak_energy[antenna])
    min_peak_energy = parameters.min_antenna_energy_ratio * max_peak_energy
    for antenna in range(antenna_count):
        is_active_out[antenna] = snr[antenna] > min_snr and peak_energy[antenna] > min_peak_energy
    return max_peak_energy
