"""The part of the channel impulse response (CIR) that CLEAN works on, and the interpolation between its taps."""

import math
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_subroutine
from nr_positioning.core.kernel_math import compute_power, partition_at_median

# Numerical guards. All are assumed.
MIN_NOISE_POWER = 1e-9  # keeps the thresholds positive for noise-free CSI
PEAK_EPSILON = 1e-20  # prevents a division by zero
LOG_EPSILON = 1e-9  # prevents a logarithm of zero


class DelayWindow(NamedTuple):
    """A range of taps of the circular CIR. Its centre tap is at the snapshot's coarse delay."""

    centring_phasor: ComplexArray  # [window taps] moves the frequency origin to the band's centre
    search_start: int  # first tap at which a path is searched
    search_stop: int  # one past the last
    taps_per_bin: float
    tap_spacing_s: float
    noise_sample_count: int  # of evenly spaced taps of the whole CIR, from which the noise is estimated


class WindowedCir(NamedTuple):
    """One snapshot's CIR inside the delay window, scaled so that the pulse's peak is 1. All arrays are float32."""

    response: FloatArray  # [antennas, 2, window taps] I and Q of x(t)
    pulse: FloatArray  # [1, 2, window taps] I and Q of p(t)
    power_profile: FloatArray  # [window taps] ‖x(t)‖²
    noise_power: float  # in one tap of one antenna


@compile_subroutine
def extract_window(cir: ComplexArray, window: DelayWindow, active_count: int) -> WindowedCir:
    """Copy `window` out of the circular `cir`, [antennas + 1, taps], whose last row is the pulse; estimate the noise.

    The noise estimate is the median of ‖x(t)‖² over the whole of `cir`, divided by N - 1/3: the approximate median of
    a gamma distribution of shape N = `active_count`.
    """
    antenna_count = len(cir) - 1
    fft_size = cir.shape[1]
    window_length = len(window.centring_phasor)
    scale = np.float32(1 / abs(cir[antenna_count, 0]))
    cir_iq = cir.view(np.float32)
    phasor_iq = window.centring_phasor.view(np.float32)
    rows = np.empty((antenna_count + 1, 2, window_length), np.float32)
    for row in range(antenna_count + 1):
        copied_count = 0
        while copied_count < window_length:  # in contiguous pieces, which the compiler vectorizes
            source = cir_iq[row, 2 * ((copied_count - window_length // 2) % fft_size) :]
            phasor = phasor_iq[2 * copied_count :]
            target_real = rows[row, 0, copied_count:]
            target_imag = rows[row, 1, copied_count:]
            for tap in range(min(len(source) // 2, len(target_real))):
                real = source[2 * tap] * scale
                imag = source[2 * tap + 1] * scale
                phasor_real = phasor[2 * tap]
                phasor_imag = phasor[2 * tap + 1]
                target_real[tap] = real * phasor_real - imag * phasor_imag
                target_imag[tap] = real * phasor_imag + imag * phasor_real
            copied_count += len(source) // 2

    noise_stride = fft_size // window.noise_sample_count
    noise_samples = np.zeros(window.noise_sample_count, np.float32)
    power_profile = np.zeros(window_length, np.float32)
    for antenna in range(antenna_count):
        for tap in range(window_length):
            power_profile[tap] += rows[antenna, 0, tap] ** 2 + rows[antenna, 1, tap] ** 2
        for sample in range(window.noise_sample_count):
            noise_samples[sample] += compute_power(cir[antenna, sample * noise_stride])
    noise_power = partition_at_median(noise_samples) * float(scale) ** 2 / (active_count - 1 / 3)
    return WindowedCir(rows[:antenna_count], rows[antenna_count:], power_profile, max(noise_power, MIN_NOISE_POWER))


@compile_subroutine
def _compute_parabola_weights(offset: float) -> tuple[np.float32, np.float32, np.float32]:
    """Return the Lagrange weights of the samples at -1, 0 and 1 that interpolate at `offset`."""
    return np.float32(offset * (offset - 1) / 2), np.float32(1 - offset**2), np.float32(offset * (offset + 1) / 2)


@compile_subroutine
def interpolate_tap(rows: FloatArray, row: int, fractional_tap: float) -> np.complex64:
    """Return `row` of `rows`, [rows, 2, taps], at `fractional_tap`, from the parabola through the 3 nearest taps."""
    tap = int(fractional_tap + 0.5)
    weights = _compute_parabola_weights(fractional_tap - tap)
    real = np.float32(0)
    imag = np.float32(0)
    for offset in range(3):
        real += rows[row, 0, np.uint64(tap - 1 + offset)] * weights[offset]
        imag += rows[row, 1, np.uint64(tap - 1 + offset)] * weights[offset]
    return np.complex64(complex(real, imag))


@compile_subroutine
def shift_pulse(pulse: FloatArray, shift_taps: float, pulse_out: FloatArray) -> None:
    """Write p(t + `shift_taps`) to `pulse_out`, [2, taps], for `WindowedCir.pulse` p.

    Both have an odd number of taps, and t = 0 at their centres.
    """
    integer_shift = round(shift_taps)
    before, centre, after = _compute_parabola_weights(shift_taps - integer_shift)
    for part in range(2):
        source = pulse[0, part, pulse.shape[2] // 2 - pulse_out.shape[1] // 2 + integer_shift - 1 :]
        for tap in range(pulse_out.shape[1]):
            pulse_out[part, tap] = source[tap] * before + source[tap + 1] * centre + source[tap + 2] * after


@compile_subroutine
def interpolate_peak(power_profile: FloatArray, tap: int) -> float:
    """Return the fractional position of the peak of `power_profile` P at `tap`, at most one tap away from it.

    That is the vertex of the parabola through log P: tap + (l₋ - l₊) / (2 l₋ + 2 l₊), with l± = log(P[tap±1] / P[tap]).
    """
    peak_power = power_profile[tap] + PEAK_EPSILON
    log_before = math.log(power_profile[tap - 1] / peak_power + LOG_EPSILON)
    log_after = math.log(power_profile[tap + 1] / peak_power + LOG_EPSILON)
    curvature = log_before + log_after
    offset = 0.5 * (log_before - log_after) / curvature if curvature < 0 else 0.0
    return tap + min(max(offset, -1), 1)
