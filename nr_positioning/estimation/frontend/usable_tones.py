"""The first kernel of `SubbandExtractor`: map the tones to the grid, and exclude the jammed and the empty ones."""

import math
from typing import Any, NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.kernel_math import partition_at_median, partition_at_rank
from nr_positioning.estimation.frontend.csi_checks import (
    CSI_CHECK_PARAMETERS,
    EPSILON,
    ErrorCode,
    ToneGrid,
    has_duplicated_antenna,
)
from nr_positioning.estimation.frontend.sounded_band import find_sounded_subbands

# Numerical guards. All are assumed.
MIN_CSI_ENERGY = 1e-70  # below it, the normalizing gain can overflow float32
MIN_NOISE_POWER = 1e-7  # float32's resolution at unit power; limits the reported SNR to about 70 dB
MIN_REPORTED_SNR = 1e-3  # -30 dB


class ToneMapping(NamedTuple):
    """Where the CSI's samples go on the grid. A *run* is a sequence of tones on consecutive grid points."""

    antenna_order: IntArray  # [antennas] `Radio.antenna_order`
    run_first_tone: IntArray  # [runs]
    run_first_point: IntArray  # [runs]
    run_length: IntArray  # [runs]


@compile_kernel
def extract_usable_tones(
    csi: ComplexArray,
    mapping_fields: tuple[Any, ...],
    grid_fields: tuple[Any, ...],
    spectrum_out: ComplexArray,
    weight_out: FloatArray,
) -> tuple[int, float]:
    """Write the usable tones of `csi`, [antennas, tones] of complex64, to `spectrum_out`, [antennas, FFT size].

    Write one row of `Subbands.weight` to `weight_out`, and return the `ErrorCode` value and the SNR in dB. Both outputs
    must be zero on entry. `mapping_fields` and `grid_fields` are the fields of a `ToneMapping` and a `ToneGrid`.
    """
    code = _map_tones_to_grid(csi, ToneMapping(*mapping_fields), spectrum_out)
    snr_db = 0.0
    if code == ErrorCode.NONE:
        code, snr_db = _exclude_unusable_subbands(spectrum_out, ToneGrid(*grid_fields), csi.shape[1], weight_out)
    return code.value, snr_db


@compile_subroutine
def _map_tones_to_grid(csi: ComplexArray, mapping: ToneMapping, spectrum_out: ComplexArray) -> ErrorCode:
    """Copy `csi` by `mapping` to `spectrum_out`, at unit mean power.

    Return an error if the CSI is zero, is not finite, or has two identical antennas.
    """
    source_iq = csi.view(np.float32)  # interleaved I and Q, which the compiler vectorizes
    target_iq = spectrum_out.view(np.float32)
    energy = np.float64(0)
    for antenna in range(len(source_iq)):
        for index in range(source_iq.shape[1]):
            energy += np.float64(source_iq[antenna, index]) ** 2
    if not MIN_CSI_ENERGY < energy < math.inf:
        return ErrorCode.ALL_ZERO if energy <= MIN_CSI_ENERGY else ErrorCode.NOT_FINITE

    scale = np.float32(math.sqrt(csi.size / energy))
    for target_antenna, source_antenna in enumerate(mapping.antenna_order):
        for run in range(len(mapping.run_length)):
            source = source_iq[source_antenna, 2 * mapping.run_first_tone[run] :]
            target = target_iq[target_antenna, 2 * mapping.run_first_point[run] :]
            for index in range(2 * mapping.run_length[run]):
                target[index] = source[index] * scale
    return ErrorCode.DUPLICATED_ANTENNA if has_duplicated_antenna(csi) else ErrorCode.NONE


@compile_subroutine
def _exclude_unusable_subbands(
    spectrum: ComplexArray, grid: ToneGrid, tone_count: int, weight_out: FloatArray
) -> tuple[ErrorCode, float]:
    """Zero the jammed and the empty sub-bands of `spectrum` on `grid`, and write their weights to `weight_out`.

    Return an error if too few of the `tone_count` tones remain, and the SNR in dB.
    """
    parameters = CSI_CHECK_PARAMETERS
    width = grid.points_per_subband
    power, noise, tone_counts = _measure_subbands(spectrum, grid)
    sounded_start, sounded_stop = find_sounded_subbands(power, noise, tone_counts, len(spectrum))
    occupied_power = np.empty(grid.subband_count, np.float32)
    occupied_noise = np.empty(grid.subband_count, np.float32)
    occupied_count = 0
    for subband in range(sounded_start, sounded_stop):
        if tone_counts[subband] > 0:
            occupied_power[occupied_count] = power[subband]
            occupied_noise[occupied_count] = noise[subband]
            occupied_count += 1
    # The 2/3 quantile is the power of a usable sub-band, unless a third are jammed or two thirds empty.
    reference_power = partition_at_rank(occupied_power[:occupied_count], occupied_count * 2 // 3)
    median_noise = partition_at_median(occupied_noise[:occupied_count])
    max_noise = parameters.jammed_noise_ratio * median_noise + parameters.jammed_noise_margin * reference_power
    max_power = parameters.jammed_power_ratio * reference_power

    usable_energy = 0.0
    usable_tone_count = 0.0
    for subband in range(grid.subband_count):
        is_jammed = noise[subband] > max_noise or power[subband] > max_power
        min_power = min(parameters.empty_power_ratio * reference_power, parameters.empty_noise_ratio * noise[subband])
        is_empty = power[subband] < min_power or not sounded_start <= subband < sounded_stop
        if is_jammed or is_empty:
            spectrum[:, subband * width : (subband + 1) * width] = 0
            tone_counts[subband] = 0
        usable_energy += power[subband] * tone_counts[subband]
        usable_tone_count += tone_counts[subband]
        weight_out[subband] = tone_counts[subband] / width
    if usable_tone_count < parameters.min_usable_tone_fraction * tone_count:
        return ErrorCode.MISSING_TONES, 0.0
    snr = usable_energy / usable_tone_count / max(median_noise, MIN_NOISE_POWER) - 1
    return ErrorCode.NONE, 10 * math.log10(max(snr, MIN_REPORTED_SNR))


@compile_subroutine
def _measure_subbands(spectrum: ComplexArray, grid: ToneGrid) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the power per tone, the noise per tone and the non-zero tones in each sub-band of `spectrum` x on `grid`.

    The powers are summed over the antennas. A channel changes little from tone to tone, except for the phase rotation ρ
    that its mean delay causes. So |x[k+1] - ρ x[k]|² / 2 measures noise and interference, even in a fade.
    """
    width = grid.points_per_subband
    point_power, lag_real, lag_imag, point_noise = np.zeros((4, grid.subband_count * width + 1), np.float32)
    spectrum_iq = spectrum.view(np.float32)
    for antenna in range(len(spectrum)):
        values = spectrum_iq[antenna]
        next_values = spectrum_iq[antenna, 2:]
        for point in range(grid.point_count):
            real = values[2 * point]
            imag = values[2 * point + 1]
            next_real = next_values[2 * point]
            next_imag = next_values[2 * point + 1]
            point_power[point] += real * real + imag * imag
            lag_real[point] += next_real * real + next_imag * imag
            lag_imag[point] += next_imag * real - next_real * imag
    lag_sum_real = np.float32(0)
    lag_sum_imag = np.float32(0)
    for point in range(grid.point_count):
        lag_sum_real += lag_real[point]
        lag_sum_imag += lag_imag[point]
    lag_magnitude = math.hypot(lag_sum_real, lag_sum_imag) + EPSILON
    rotation_cos = np.float32(lag_sum_real / lag_magnitude)
    rotation_sin = np.float32(lag_sum_imag / lag_magnitude)
    for point in range(grid.point_count):
        correlation = lag_real[point] * rotation_cos + lag_imag[point] * rotation_sin  # zero next to a gap
        mean_power = np.float32(0.5) * (point_power[point] + point_power[point + 1])
        point_noise[point] = mean_power - correlation if correlation else np.float32(0)

    power, noise, tone_counts = np.zeros((3, grid.subband_count), np.float32)
    for subband in range(grid.subband_count):
        tone_count = 0
        power_sum = np.float32(0)
        noise_sum = np.float32(0)
        # Unsigned indices avoid Numba's test for negative ones.
        for point in range(np.uint64(subband * width), np.uint64((subband + 1) * width)):
            tone_count += 1 if point_power[point] > 0 else 0
            power_sum += point_power[point]
            noise_sum += point_noise[point]
        tone_counts[subband] = tone_count
        power[subband] = power_sum / np.float32(max(tone_count, 1))
        noise[subband] = noise_sum / np.float32(max(tone_count, 1))
    return power, noise, tone_counts
