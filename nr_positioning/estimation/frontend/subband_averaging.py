"""The second kernel of `SubbandExtractor`: remove the coarse delay, average the tones and check their continuity."""

import math
from typing import Any

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.kernel_math import compute_power, multiply_complex, partition_at_median
from nr_positioning.estimation.frontend.csi_checks import (
    CSI_CHECK_PARAMETERS,
    EPSILON,
    ErrorCode,
    ToneGrid,
    has_grating_lobes,
)
from nr_positioning.estimation.frontend.signal_detection import SignalDetector, detect_signal


@compile_kernel
def detect_and_average(
    spectra: ComplexArray,
    cir: ComplexArray,
    grid_fields: tuple[Any, ...],
    detector_fields: tuple[Any, ...],
    error_code: IntArray,
) -> tuple[ComplexArray, BoolArray, FloatArray]:
    """Return `csi`, `active_antenna_mask` and `coarse_delay_s` of `Subbands`, and set `error_code` where a check fails.

    `spectra` is [snapshots, antennas, FFT size], and `cir` is its inverse FFT. A snapshot that already has an error is
    skipped. `grid_fields` and `detector_fields` are the fields of a `ToneGrid` and a `SignalDetector`.
    """
    grid = ToneGrid(*grid_fields)
    detector = SignalDetector(*detector_fields)
    snapshot_count, antenna_count, fft_size = spectra.shape
    subband_csi = np.zeros((snapshot_count, antenna_count, grid.subband_count), np.complex64)
    active_antenna_mask = np.zeros((snapshot_count, antenna_count), np.bool_)
    coarse_delay_s = np.zeros(snapshot_count)
    for snapshot in range(snapshot_count):
        if error_code[snapshot] != ErrorCode.NONE:
            continue
        is_active = active_antenna_mask[snapshot]
        code, peak_tap = detect_signal(cir[snapshot], grid, detector, is_active)
        cycles_per_point = peak_tap / fft_size
        coarse_delay_s[snapshot] = cycles_per_point * (1 / grid.spacing_hz)
        if code == ErrorCode.NONE:
            code = _average_subbands(
                spectra[snapshot],
                grid,
                is_active,
                cycles_per_point,
                detector.max_centre_step_ratio,
                subband_csi[snapshot],
            )
        if code == ErrorCode.NONE and has_grating_lobes(detector.is_neighbour, is_active):
            code = ErrorCode.DEAD_ANTENNA
        error_code[snapshot] = code.value
    return subband_csi, active_antenna_mask, coarse_delay_s


@compile_subroutine
def _average_subbands(
    spectrum: ComplexArray,
    grid: ToneGrid,
    is_active: BoolArray,
    cycles_per_point: float,
    max_centre_step_ratio: float,
    csi_out: ComplexArray,
) -> ErrorCode:
    """Write the sub-bands of `spectrum` x, [antennas, FFT size], to `csi_out` for the antennas with `is_active`.

    Removing the coarse delay, of `cycles_per_point` c, lets the tones of a sub-band on `grid` add coherently:
    H ∝ Σₖ x[k] exp(j 2π k c). Return the result of `_classify_centre_step` for `max_centre_step_ratio`.
    """
    width = grid.points_per_subband
    subband_count = grid.subband_count
    derotation = _create_phase_ramp(cycles_per_point, subband_count * width)
    derotated = np.empty(len(derotation), np.complex64)
    wrap_phasor = _compute_phasor(cycles_per_point * grid.point_count)
    active_count = 0
    energy = np.float32(0)
    centre_step_power = 0.0
    edge_step_power = 0.0
    for antenna in range(len(spectrum)):
        if not is_active[antenna]:
            continue
        active_count += 1
        multiply_complex(spectrum[antenna], derotation, derotated)
        for subband in range(subband_count):
            subband_sum = np.complex64(0)
            for point in range(np.uint64(subband * width), np.uint64((subband + 1) * width)):
                subband_sum += derotated[point]
            csi_out[antenna, subband] = subband_sum
            energy += compute_power(subband_sum)
        centre_step_power += _measure_centre_step(derotated, grid)
        edge_step_power += _measure_edge_step(derotated, grid, wrap_phasor)

    mean_power = float(energy / subband_count)
    code = _classify_centre_step(centre_step_power, edge_step_power, csi_out, mean_power, max_centre_step_ratio)
    scale = np.float32(math.sqrt(active_count * subband_count / (energy + EPSILON)))
    csi_iq = csi_out.view(np.float32)
    for antenna in range(len(spectrum)):
        for index in range(2 * subband_count):
            csi_iq[antenna, index] *= scale
    return code


@compile_subroutine
def _compute_phasor(cycles: float) -> np.complex64:
    """Return exp(j 2π `cycles`)."""
    return np.complex64(complex(math.cos(math.tau * cycles), math.sin(math.tau * cycles)))


@compile_subroutine
def _create_phase_ramp(cycles_per_point: float, point_count: int) -> ComplexArray:
    """Return exp(j 2π k `cycles_per_point`), k < `point_count`. Doubling the filled part needs log₂ n exponentials."""
    ramp = np.empty(point_count, np.complex64)
    ramp[0] = 1
    source_iq = ramp.view(np.float32)
    filled_count = 1
    while filled_count < point_count:
        rotation = _compute_phasor(cycles_per_point * filled_count)
        target_iq = source_iq[2 * filled_count :]
        for point in range(min(filled_count, point_count - filled_count)):
            real = source_iq[2 * point]
            imag = source_iq[2 * point + 1]
            target_iq[2 * point] = real * rotation.real - imag * rotation.imag
            target_iq[2 * point + 1] = real * rotation.imag + imag * rotation.real
        filled_count *= 2
    return ramp


@compile_subroutine
def _measure_centre_step(spectrum: ComplexArray, grid: ToneGrid) -> float:
    """Return |A - B|², where A and B sum one sub-band's width of `spectrum` above and below the centre of `grid`.

    Return 0 if a tone is missing there, because a gap is no discontinuity.
    """
    width = grid.points_per_subband
    centre = (grid.point_count + 1) // 2
    difference = np.complex64(0)
    for point in range(centre, centre + width):
        if spectrum[point] == 0 or spectrum[point - width] == 0:
            return 0.0
        difference += spectrum[point] - spectrum[point - width]
    return float(compute_power(difference))


@compile_subroutine
def _measure_edge_step(spectrum: ComplexArray, grid: ToneGrid, wrap_phasor: np.complex64) -> float:
    """Return the step that `_measure_centre_step` would find in `spectrum` on `grid` after an `fftshift`.

    That joins the highest tones to the lowest. `wrap_phasor` continues the removal of the coarse delay across the join.
    """
    width = grid.points_per_subband
    difference = np.complex64(0)
    for point in range(width):
        difference += spectrum[point] * wrap_phasor - spectrum[grid.point_count - width + point]
    return float(compute_power(difference))


@compile_subroutine
def _classify_centre_step(
    centre_step_power: float, edge_step_power: float, csi: ComplexArray, mean_power: float, max_step_ratio: float
) -> ErrorCode:
    """Return the `ErrorCode` of a snapshot whose sub-bands `csi` H, [antennas, sub-bands], have `mean_power`.

    Noise explains steps ‖H[b+1] - H[b]‖² up to `max_step_ratio` times their median, without those between empty
    sub-bands. The tone order is wrong if an `fftshift` would reduce the step at the band's centre from
    `centre_step_power` to an `edge_step_power` that noise explains, and by more than noise explains. Any other large
    step at the centre is a phase step.
    """
    margin = CSI_CHECK_PARAMETERS.tone_order_margin * mean_power
    if centre_step_power <= margin:  # the common case, which skips the median
        return ErrorCode.NONE
    step_power = np.zeros(csi.shape[1] - 1, np.float32)
    for antenna in range(len(csi)):
        for subband in range(len(step_power)):
            step_power[subband] += compute_power(csi[antenna, subband + 1] - csi[antenna, subband])
    step_count = 0
    for power in step_power:  # moves the steps within the usable band to the front
        if power > 0:
            step_power[step_count] = power
            step_count += 1
    noise_limit = max_step_ratio * partition_at_median(step_power[: max(step_count, 1)])
    if edge_step_power < noise_limit + margin < centre_step_power - edge_step_power:
        return ErrorCode.TONE_ORDER
    if centre_step_power > noise_limit + CSI_CHECK_PARAMETERS.phase_step_margin * mean_power:
        return ErrorCode.PHASE_STEP
    return ErrorCode.NONE
