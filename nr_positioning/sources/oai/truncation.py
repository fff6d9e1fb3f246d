"""Removal of the offset that OAI's fixed-point arithmetic adds to a channel estimate.

The offset is equal on all pilots and antennas, so it looks like a path at the boresight with zero delay. The
least-squares estimate sums one product for each UE port. OAI rounds down either each product (up to 2026.w44) or their
sum, and the stream does not state which. The offset is therefore -(1 + j) n / 2, where n is the port count or 1.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.sources.oai.estimate_format import ChannelEstimateType

FLOOR_OFFSET = -0.5 - 0.5j  # Derived: the mean error of a right shift, which rounds down, in int16 steps.
FILTER_OFFSET = 0.5 + 0.5j  # Derived: that of OAI's smoothing filter, which rounds ties up.
HANN_NOISE_BANDWIDTH = 1.5  # In delay bins. Derived: mean(w²) / mean(w)² = (3/8) / (1/4) for the window w.


@dataclass(frozen=True)
class TruncationParameters:
    """Thresholds for selecting the offset, and for deciding that an occasion is too weak to correct."""

    # The residual tap power, over its mean for white noise, below which no path has zero delay.
    # Assumed: noise on 4 antennas exceeds it in about 0.2% of smoothed occasions.
    empty_tap_threshold: float = 5.0
    # The ratio of the two offsets' residual powers at which the mean tap decides.
    # Assumed: a path imitates it only within about 5° of the boresight.
    min_residual_ratio: float = 10.0
    # The tap amplitude, over the offset's uncertainty, below which an undecided occasion is too weak.
    # Assumed: on 4 antennas, the angle error is at most 15° / (ratio cos θ).
    min_tap_to_uncertainty: float = 5.0
    # The same ratio, above which a tap is excluded from the mean over occasions.
    # Assumed: the uncertainty then biases the angle by under 0.75°, and the tap would dominate the mean.
    max_averaged_tap_to_uncertainty: float = 20.0
    # The level, in int16 steps, that a smoothed estimate without delay rotation needs if each product was rounded.
    # The filter quantizes its input in steps of 8, with a mean error of FILTER_OFFSET only if the input spans them or
    # is centred on FLOOR_OFFSET. Assumed: with 4 ports, the remainder is 0.5 steps at 3 steps rms, and 0.1 at 4.
    min_unrotated_rms: float = 4.0
    # The level of signal plus noise, in int16 steps, that any estimate needs.
    # Assumed: below it, OAI's rounding errors no longer average out.
    min_rms: float = 2.5


TRUNCATION_PARAMETERS = TruncationParameters()


class TruncationCorrector:
    """Selects the offset for each occasion of one stream from the data."""

    def __init__(self, estimate: ChannelEstimateType) -> None:
        self._estimate = estimate
        self._tap_sums: dict[int, tuple[ComplexArray, int]] = {}  # by port count: Σ h, and the number of terms

    def remove_offset(self, samples: IntArray, port_count: int) -> tuple[ComplexArray, bool]:
        """Convert int16 `samples`, [antennas, symbols, 2 · pilots] with I and Q interleaved, to complex values.

        They are [antennas, symbols, pilots], with the rounding offset for a UE with `port_count` SRS ports
        subtracted. Also return whether the offset remains uncertain by enough to bias the angle.
        """
        symbols = samples.astype(np.float32).view(np.complex64)
        smoothing_offset = self._compute_smoothing_offset(samples)  # [antennas]
        least_squares_offset = FLOOR_OFFSET
        is_uncertain = False
        if port_count > 1:
            first_symbol = symbols[:, 0]  # each symbol has the same offset
            pilot_count = first_symbol.shape[1]
            # The windowed mean over the pilots is the impulse response at zero delay, [antennas].
            tap = np.einsum("ap,p->a", first_symbol, _create_window(pilot_count)) - smoothing_offset
            # An upper estimate of the tap's noise power, which treats all of the symbol's power as noise.
            noise_power = _compute_mean_power(first_symbol) * HANN_NOISE_BANDWIDTH * port_count / pilot_count
            least_squares_offset, is_uncertain = self._select_offset(tap, noise_power, port_count)
        symbols -= (smoothing_offset + least_squares_offset)[:, None, None]
        may_have_rounded_each_product = least_squares_offset != FLOOR_OFFSET
        is_smoothed_without_rotation = FILTER_OFFSET in smoothing_offset.tolist()  # on any antenna
        if may_have_rounded_each_product and is_smoothed_without_rotation:
            is_uncertain = is_uncertain or _compute_mean_power(symbols) < TRUNCATION_PARAMETERS.min_unrotated_rms**2
        return symbols, is_uncertain

    def _compute_smoothing_offset(self, samples: IntArray) -> ComplexArray:
        """Return the offset that smoothing adds to each antenna of `samples`, [antennas].

        The offset is in int16 steps, and zero for the least-squares estimate. The filter's outputs are even integers.
        OAI rotates the pilots' phases before the filter to remove the coarse delay, and after it to restore that delay.
        Each rotation rounds down, but is exact if the delay is zero. An odd sample therefore shows that they rounded.
        """
        if self._estimate is ChannelEstimateType.LEAST_SQUARES:
            return np.zeros(len(samples), np.complex64)
        is_rotated = (samples & 1).any(axis=(1, 2))
        return np.where(is_rotated, FILTER_OFFSET + 2 * FLOOR_OFFSET, FILTER_OFFSET).astype(np.complex64)

    def _select_offset(self, tap: ComplexArray, noise_power: float, port_count: int) -> tuple[complex, bool]:
        """Select the offset b from the zero-delay `tap` h, [antennas], by the residual power r(b) = mean |h - b|².

        The candidates are FLOOR_OFFSET and `port_count` times that. Return b in int16 steps, and whether its error
        could bias the angle. A weak `tap` is also added to the stream's mean tap. The first matching rule applies:

        1. If r(b) is consistent with `noise_power`, no path has zero delay, and b is the offset. Subtracting the b
           with the smaller r never raises the tap's power above the true one, so noise cannot become a path.
        2. A path's phase changes between occasions and the offset's does not, so the stream's mean tap can decide.
        3. Otherwise return the midpoint of the two offsets, and whether the path is too weak for that error.
        """
        offsets = (FLOOR_OFFSET, FLOOR_OFFSET * port_count)
        midpoint = (offsets[0] + offsets[1]) / 2
        uncertainty = abs(offsets[0] - midpoint)
        residual_powers = _compute_residual_powers(tap, offsets)
        tap_amplitude = min(residual_powers) ** 0.5

        tap_sum, tap_count = self._tap_sums.get(port_count, (np.zeros_like(tap), 0))
        if tap_amplitude < TRUNCATION_PARAMETERS.max_averaged_tap_to_uncertainty * uncertainty:
            tap_sum = tap_sum + tap.astype(np.complex128)
            tap_count += 1
            self._tap_sums[port_count] = tap_sum, tap_count

        if min(residual_powers) < TRUNCATION_PARAMETERS.empty_tap_threshold * noise_power:
            return offsets[residual_powers.index(min(residual_powers))], False
        if tap_count:
            mean_powers = _compute_residual_powers(tap_sum / tap_count, offsets)
            if max(mean_powers) > TRUNCATION_PARAMETERS.min_residual_ratio * min(mean_powers):
                return offsets[mean_powers.index(min(mean_powers))], False
        return midpoint, tap_amplitude < TRUNCATION_PARAMETERS.min_tap_to_uncertainty * uncertainty


def _compute_mean_power(values: ComplexArray) -> float:
    """Return mean |x|² over all `values`."""
    return float(np.vdot(values, values).real) / values.size


def _compute_residual_powers(tap: ComplexArray, offsets: tuple[complex, complex]) -> list[float]:
    """Return mean |h - b|² over the antennas of `tap` h, for each b in `offsets`."""
    values = tap.tolist()
    return [sum(abs(value - offset) ** 2 for value in values) / len(values) for offset in offsets]


@lru_cache(maxsize=64)
def _create_window(pilot_count: int) -> FloatArray:
    """Return a Hann window of `pilot_count` values that sum to 1. It suppresses paths at other delays."""
    window = np.hanning(pilot_count)
    return np.asarray(window / window.sum(), np.float32)
