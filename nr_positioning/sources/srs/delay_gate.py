"""Separation of one port's channel from those of the other ports and UEs on its pilots.

After the division by a port's own sequence, a signal with a cyclic shift that is d further on appears d / C of the
delay period earlier, where C is the number of cyclic shifts. Delays here are fractions of that period.

A rectangular window on the impulse response would distort the edges of the band, and so bias the delay. The gate is
instead a Wiener filter over neighbouring pilots, which estimates the other signals and subtracts them.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.special

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.estimation.frontend.csi_checks import CSI_CHECK_PARAMETERS
from nr_positioning.sources.drop_reasons import DropReason, OccasionDroppedError


@dataclass(frozen=True)
class DelayGateParameters:
    """The filter's design, and the limit of its use."""

    # The number of neighbouring pilots that the filter spans. Derived: it resolves 1/12 of the smallest distance
    # between cyclic shifts, and the filter's cost grows with it.
    filter_length: int = 144
    # Each signal is assumed to lie within this fraction of the distance to its nearest neighbour, on either side.
    # Assumed: the remaining 40% of the distance are the filter's transition band.
    occupied_fraction: float = 0.3
    # The upper limit of that half-width. Derived: the cyclic prefix lasts 9/128 of a symbol, and a delay period is at
    # least a quarter of one. Timing advance keeps a UE within half of that prefix.
    max_half_width: float = 9 / 128 * 4 / 2
    # A signal at most this far before the port can be late enough to lie within the port's delays. Derived: adjacent
    # shifts of comb 4 take 0.49 µs for that at 30 kHz, which is two steps of timing advance. Others take twice as long.
    max_confusable_distance: float = 0.1
    # The smallest distance between two signals, in delay bins. Measured: with 9 bins, the filter attenuates another
    # signal by 30 dB or more, and with 3 bins by only 24 dB.
    min_distance_bins: int = 8
    # The highest SNR for which the filter is designed, in decades. Assumed: float16 samples have about 66 dB.
    max_snr_decades: int = 6
    # The power of a port's strongest tap over that of any signal's, below which leakage could pass for a path.
    # Assumed: -25 dB. Leakage into the port's delays is typically below -50 dB.
    min_relative_power: float = 3e-3
    # The power of another signal's strongest tap over the port's, below which it is not removed.
    # Assumed: -50 dB, which is above the sidelobes of the port's own paths.
    negligible_relative_power: float = 1e-5


PARAMETERS = DelayGateParameters()


class DetectedSignals(NamedTuple):
    """The signals on one port's pilots.

    The filter amplifies the noise at the band's edges, the more so the deeper its stopbands are. It is therefore
    designed for the measured SNR, and for only the signals that are present.
    """

    # Whether the port has a path above the noise. The estimator's front end cannot test that reliably, because the
    # filter colours the noise.
    has_target_signal: bool
    other_delays: tuple[float, ...]  # of the other signals that are present
    snr_decades: int  # log₁₀ of the power of all signals and noise over that of the noise, rounded up


def can_resolve(other_delays: tuple[float, ...], pilot_count: int) -> bool:
    """Check whether `pilot_count` pilots can separate a port from the signals at `other_delays`."""
    return _compute_min_distance(other_delays) * pilot_count >= PARAMETERS.min_distance_bins


def detect_signals(estimate: ComplexArray, other_delays: tuple[float, ...]) -> DetectedSignals:
    """Search the least-squares `estimate`, [antennas, pilots], for signals around zero and around `other_delays`.

    Raise OccasionDroppedError if another signal is too strong, or if the filter cannot separate the signals.
    """
    antenna_count, pilot_count = estimate.shape
    profile = _compute_delay_profile(estimate)
    target_peak, *other_peaks = profile[_list_signal_taps(pilot_count, other_delays)].max(axis=1).tolist()
    if target_peak < PARAMETERS.min_relative_power * profile.max():
        raise OccasionDroppedError(DropReason.MASKED)
    noise_power = float(np.partition(profile, pilot_count // 2)[pilot_count // 2])  # the median
    noise_peak = noise_power * _compute_noise_peak_ratio(antenna_count, pilot_count)
    min_other_peak = max(noise_peak, PARAMETERS.negligible_relative_power * target_peak)
    present_delays = tuple(
        delay for delay, peak in zip(other_delays, other_peaks, strict=True) if peak > min_other_peak
    )
    mean_power = float(profile.sum()) / pilot_count
    snr = mean_power / max(noise_power, mean_power / 10**PARAMETERS.max_snr_decades)
    signals = DetectedSignals(target_peak > noise_peak, present_delays, math.ceil(math.log10(snr)))
    min_path_power = max(noise_peak, PARAMETERS.min_relative_power * target_peak)
    if signals.has_target_signal and _is_delay_ambiguous(estimate, profile, other_delays, signals, min_path_power):
        raise OccasionDroppedError(DropReason.AMBIGUOUS_DELAY)
    return signals


def _is_delay_ambiguous(
    estimate: ComplexArray,
    profile: FloatArray,
    other_delays: tuple[float, ...],
    signals: DetectedSignals,
    min_path_power: float,
) -> bool:
    """Check whether a path in `estimate`, whose delay `profile` shows `signals`, can belong to one of `other_delays`.

    The late paths of the preceding signal matter from `min_path_power` on, since they would pass for the direct path.
    """
    tap_count = len(profile)
    target_profile = profile[_list_signal_taps(tap_count, other_delays)[0]]
    strongest_tap = int(target_profile.argmax()) - len(target_profile) // 2
    if abs(strongest_tap) > math.ceil(tap_count * _compute_half_width(other_delays)):
        return True  # in a transition band, where the filter would distort it
    preceding_delay = max(other_delays)
    if 1 - preceding_delay <= PARAMETERS.max_confusable_distance and preceding_delay not in signals.other_delays:
        return True  # that signal has faded, or it is among the port's paths
    early_taps = _list_early_taps(tap_count, other_delays)
    if not _has_peak(profile[early_taps], min_path_power):
        return False
    filtered_profile = _compute_delay_profile(remove_other_signals(estimate, signals))
    return _has_peak(filtered_profile[early_taps], min_path_power)


def remove_other_signals(estimate: ComplexArray, signals: DetectedSignals) -> ComplexArray:
    """Remove the other `signals` from the least-squares `estimate`, [..., pilots].

    The filter is applied to blocks of pilots that overlap by half. Each block supplies its middle half, and the first
    and last blocks also supply the edges of the band.
    """
    if not signals.other_delays:
        return estimate
    pilot_count = estimate.shape[-1]
    length = min(PARAMETERS.filter_length, pilot_count)
    weights = _design_filter(length, signals.other_delays, signals.snr_decades)  # [outputs, inputs]
    rows = estimate.reshape(-1, pilot_count)
    margin = length // 4
    step = length - 2 * margin
    blocks = rows.take(_list_block_pilots(pilot_count, length, step), axis=1)  # [rows, blocks, inputs]
    middle = (blocks.reshape(-1, length) @ weights[margin : margin + step].T).reshape(len(rows), -1)
    remaining_count = pilot_count - margin - middle.shape[1]
    lower_edge = rows[:, :length] @ weights[:margin].T
    upper_edge = rows[:, -length:] @ weights[-remaining_count:].T
    return np.concatenate([lower_edge, middle, upper_edge], axis=1).reshape(estimate.shape)


@lru_cache(maxsize=64)
def _list_block_pilots(pilot_count: int, length: int, step: int) -> IntArray:
    """Return the indices, [blocks, `length`], of the whole blocks that start every `step` of `pilot_count` pilots."""
    return np.arange(0, pilot_count - length + 1, step)[:, None] + np.arange(length)


@lru_cache(maxsize=128)
def _design_filter(length: int, other_delays: tuple[float, ...], snr_decades: int) -> ComplexArray:
    """Return W, [`length`, `length`], such that W y lacks the signals around `other_delays`.

    A signal with a uniform delay profile of half-width w around τ has the covariance R(τ)ₘₙ = sinc(2 w (m - n))
    exp(-j 2π τ (m - n)). With R_other = Σ R(τ) over `other_delays` and σ² = 10^-`snr_decades`,

        W = I - R_other (R(0) + R_other + σ² I)⁻¹.
    """
    half_width = _compute_half_width(other_delays)
    lag = np.subtract.outer(np.arange(length), np.arange(length))
    target_covariance = np.sinc(2 * half_width * lag)
    other_covariance = target_covariance * sum(np.exp(-2j * np.pi * delay * lag) for delay in other_delays)
    retained_covariance = target_covariance + np.eye(length) / 10**snr_decades
    weights = np.linalg.solve((retained_covariance + other_covariance).T, retained_covariance.T).T
    return np.ascontiguousarray(weights, np.complex64)


@lru_cache(maxsize=64)
def _list_signal_taps(tap_count: int, other_delays: tuple[float, ...]) -> IntArray:
    """Return which of `tap_count` taps belong to the port and to each of `other_delays`, [signals, taps]."""
    radius_taps = int(tap_count * _compute_min_distance(other_delays) / 2)
    centre_taps = np.rint(tap_count * np.array([0, *other_delays])).astype(int)
    return np.asarray((centre_taps[:, None] + np.arange(-radius_taps, radius_taps + 1)) % tap_count)


@lru_cache(maxsize=64)
def _list_early_taps(tap_count: int, other_delays: tuple[float, ...]) -> IntArray:
    """Return which of `tap_count` taps lie in the filter's transition band before zero, and one more at each end.

    That band begins after the nearest earlier signal in `other_delays`.
    """
    half_width_taps = tap_count * _compute_half_width(other_delays)
    distance_taps = tap_count * (1 - max(other_delays))
    return np.arange(math.floor(half_width_taps - distance_taps), math.ceil(-half_width_taps) + 1) % tap_count


def _compute_delay_profile(estimate: ComplexArray) -> FloatArray:
    """Return the power of `estimate`, [antennas, pilots], in each tap. Tap k has the delay k / pilots."""
    components = scipy.fft.ifft(estimate * _create_window(estimate.shape[1]), overwrite_x=True).view(np.float32)
    component_power = np.einsum("ac,ac->c", components, components)  # of interleaved I and Q
    return np.asarray(component_power[::2] + component_power[1::2])


def _has_peak(power: FloatArray, min_power: float) -> bool:
    """Check whether `power`, [taps], has a local maximum above `min_power`. The slope of a path outside it has none."""
    inner_power = power[1:-1]
    if inner_power.max(initial=0) <= min_power:  # the common case, which skips the comparisons
        return False
    return bool(((inner_power > min_power) & (inner_power >= power[:-2]) & (inner_power >= power[2:])).any())


@lru_cache(maxsize=64)
def _compute_half_width(other_delays: tuple[float, ...]) -> float:
    """Return the half-width of the delays that each signal is assumed to occupy, given `other_delays`."""
    return min(PARAMETERS.occupied_fraction * _compute_min_distance(other_delays), PARAMETERS.max_half_width)


@lru_cache(maxsize=64)
def _compute_min_distance(other_delays: tuple[float, ...]) -> float:
    """Return the cyclic distance from zero to the nearest of `other_delays`, which lie between 0 and 1."""
    return min(min(delay, 1 - delay) for delay in other_delays)


@lru_cache(maxsize=64)
def _compute_noise_peak_ratio(antenna_count: int, tap_count: int) -> float:
    """Return the ratio to the median that noise on `antenna_count` antennas rarely exceeds in `tap_count` taps.

    The power of white noise, summed over N antennas, follows Gamma(N).
    """
    tap_probability = CSI_CHECK_PARAMETERS.signal_false_alarm_probability / tap_count
    upper_quantile = scipy.special.gammainccinv(antenna_count, tap_probability)
    return float(upper_quantile / scipy.special.gammaincinv(antenna_count, 0.5))


@lru_cache(maxsize=64)
def _create_window(pilot_count: int) -> ComplexArray:
    """Return a Hann window of `pilot_count` values, which confines each signal's sidelobes to its own delays."""
    return np.hanning(pilot_count).astype(np.complex64)  # a real one would be cast in each product
