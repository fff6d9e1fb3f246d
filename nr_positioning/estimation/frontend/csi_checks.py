"""What the kernels of `SubbandExtractor` share: the checks' results and thresholds, and the checks of the antennas.

A *grid point* is a frequency on the `ToneGrid`. A *bin* is the delay resolution, 1 / bandwidth, and a *tap* is one
sample of the channel impulse response (CIR).
"""

from enum import IntEnum
from typing import NamedTuple

from nr_positioning.core.array_types import BoolArray, ComplexArray
from nr_positioning.core.jit import compile_subroutine

EPSILON = 1e-30  # Assumed: prevents a division by zero.


class ErrorCode(IntEnum):
    """The result of the CSI checks. Each failure has the name of its `Reason`."""

    NONE = 0
    NOT_FINITE = 1
    ALL_ZERO = 2
    MISSING_TONES = 3
    NO_SIGNAL = 4
    DUPLICATED_ANTENNA = 5
    LATE_ANTENNA = 6
    TONE_ORDER = 7
    DEAD_ANTENNA = 8
    PHASE_STEP = 9


class CsiCheckParameters(NamedTuple):
    """The thresholds of the CSI checks. All ratios are of powers."""

    # Number of consecutive tones in which two antennas must be identical to count as duplicates. Assumed.
    duplicate_probe_tone_count: int = 64

    # The *reference power* of a snapshot is the 2/3 quantile of the powers of its sub-bands.
    # A sub-band is jammed if its noise exceeds this multiple of the median noise... Assumed: 10 dB.
    jammed_noise_ratio: float = 10.0
    # ...plus this fraction of the reference power. Assumed.
    jammed_noise_margin: float = 0.1
    # It is also jammed if its power exceeds this multiple of the reference power. Assumed: 13 dB.
    jammed_power_ratio: float = 20.0
    # A sub-band is empty if its power is below this fraction of the reference power... Assumed: -10 dB.
    empty_power_ratio: float = 0.1
    # ...and below this multiple of its own noise. Assumed: an SNR of 0 dB.
    empty_noise_ratio: float = 2.0
    # Fraction of the tones up to which one coherent band between noise is the only usable one. Derived: a hop covers at
    # most half of the band, and its edges are uncertain by a few sub-bands.
    max_sounded_fraction: float = 0.55
    # Standard deviations by which its coherence must exceed that of the other tones. Assumed: noise exceeds it for one
    # of the 10⁴ possible bands with a probability under 1e-5.
    min_sounded_contrast_stds: float = 6.0
    # Standard deviations within which the coherence of the other tones must be zero. Assumed: noise exceeds it once in
    # 700 snapshots. A larger value would exclude more of the fades of a weak channel.
    max_unsounded_coherence_stds: float = 3.0
    # Fraction of the tones that must be neither jammed nor empty. Assumed.
    min_usable_tone_fraction: float = 0.3

    # Probability that a snapshot of white noise is detected as a signal. Assumed.
    signal_false_alarm_probability: float = 1e-8
    # Delays on each side of the peak over which the local noise is measured. Assumed: more than indoor delay spreads.
    noise_radius_s: float = 1e-6
    # Lower limit of that radius, for narrow bands. Assumed.
    min_noise_radius_bins: int = 6

    # An antenna's *peak energy* is summed over this radius around the strongest delay. Assumed: 6 m of path length on
    # the default radio.
    peak_radius_bins: int = 2
    # The FFT size divided by this limits that radius, so that taps remain outside it. Assumed.
    peak_radius_divisor: int = 5
    # An antenna is active if its mean power inside that radius, over that outside, exceeds this... Assumed: 6 dB.
    min_antenna_snr: float = 4.0
    # ...or is within this factor of the best antenna's ratio. Assumed: 14 dB.
    max_antenna_snr_spread: float = 25.0
    # It also needs this fraction of the best antenna's peak energy. Assumed: -25 dB.
    min_antenna_energy_ratio: float = 10**-2.5
    # An inactive antenna is late if one of its taps has this fraction of the best antenna's peak energy. Assumed.
    min_late_peak_ratio: float = 0.1
    # Error, in wavelengths, within which two antennas count as one spacing apart. Assumed.
    neighbour_tolerance_wavelengths: float = 0.1

    # Probability that noise alone makes the step at the band's centre exceed its threshold. Assumed.
    tone_order_false_alarm_probability: float = 1e-5
    # Fraction of the mean sub-band power that is added to that threshold, for noise-free CSI. Assumed.
    tone_order_margin: float = 0.1
    # The same for a step that the tone order does not explain. Assumed: |exp(j 45°) - 1|², a step that shifts the ToA
    # by a fifth of a bin. Smaller steps occur in fault-free receivers that join two half bands.
    phase_step_margin: float = 0.59


CSI_CHECK_PARAMETERS = CsiCheckParameters()


class ToneGrid(NamedTuple):
    """A uniform frequency grid from the lowest tone to the highest. Points without a tone hold zero."""

    point_count: int
    spacing_hz: float
    points_per_subband: int
    subband_count: int  # the last sub-band may be incomplete


@compile_subroutine
def has_duplicated_antenna(csi: ComplexArray) -> bool:
    """Return whether two antennas of `csi`, [antennas, tones], are identical and not zero in a sample of tones."""
    antenna_count, tone_count = csi.shape
    start = tone_count // 4
    stop = min(start + CSI_CHECK_PARAMETERS.duplicate_probe_tone_count, tone_count)
    for first in range(antenna_count):
        for second in range(first):
            has_signal = False
            tone = start
            while tone < stop and csi[first, tone] == csi[second, tone]:
                has_signal = has_signal or csi[first, tone] != 0
                tone += 1
            if tone == stop and has_signal:
                return True
    return False


@compile_subroutine
def has_grating_lobes(is_neighbour: BoolArray, is_active: BoolArray) -> bool:
    """Return whether excluding the antennas without `is_active` leaves no pair of neighbours along some axis.

    `is_neighbour` is [axes, antennas, antennas]. The complete array counts as free of grating lobes.
    """
    if is_active.all():
        return False
    for axis in range(len(is_neighbour)):
        has_pair = False
        for first in range(len(is_active)):
            for second in range(len(is_active)):
                has_pair = has_pair or (is_neighbour[axis, first, second] and is_active[first] and is_active[second])
        if not has_pair:
            return True
    return False
