"""The delay that a UE's transmit timing adds to the time of flight."""

from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing

# Derived: the step of 16 · 64 T_c / 2^μ in TS 38.213, clause 4.2, is this fraction of 1 / subcarrier spacing.
TIMING_ADVANCE_STEP_SYMBOLS = 1 / 128
MIN_COMB_SIZE = 2  # Specified by TS 38.211, 6.4.1.4: an SRS's pilots are at least this many subcarriers apart.

# NR's frequency ranges 1 and 2, specified by TS 38.101.
MAX_FR1_CARRIER_HZ = 7.125e9  # the upper limit of frequency range 1
FR1_SUBCARRIER_SPACINGS_HZ = (15e3, 30e3)  # without 60 kHz, which is optional for a UE
FR2_SUBCARRIER_SPACINGS_HZ = (60e3, 120e3)


@dataclass(frozen=True)
class UeTimingParameters:
    """The timing error of a UE that sets its own transmit timing."""

    # Assumed: mean time between two timing adjustments, which form a Poisson process.
    mean_adjustment_period_s: float = 4.0
    # Assumed: standard deviation of the clock's drift rate between two adjustments, in seconds per second.
    drift_rate_std: float = 8e-9
    # Assumed: standard deviation of the white timing noise.
    jitter_std_s: float = 2e-9


PARAMETERS = UeTimingParameters()


def compute_timing_advance_step_s(radio: Radio) -> float:
    """Return the timing advance step of a cell that has the tones of `radio`: 260 ns at 30 kHz.

    Its subcarrier spacing is taken to be the widest of the frequency range whose SRS can be as dense as those tones.
    """
    is_fr1 = radio.carrier_hz <= MAX_FR1_CARRIER_HZ
    narrow_spacing_hz, wide_spacing_hz = FR1_SUBCARRIER_SPACINGS_HZ if is_fr1 else FR2_SUBCARRIER_SPACINGS_HZ
    tone_spacing_hz = round(radio.bandwidth_hz / len(radio.frequency_hz))
    spacing_hz = wide_spacing_hz if tone_spacing_hz >= MIN_COMB_SIZE * wide_spacing_hz else narrow_spacing_hz
    return TIMING_ADVANCE_STEP_SYMBOLS / spacing_hz


def simulate_timing_offset_s(
    rng: np.random.Generator, timing: Timing, radio: Radio, time_s: FloatArray, flight_time_s: FloatArray
) -> FloatArray:
    """Simulate the measured delay in excess of the uplink's `flight_time_s`, at `time_s`. All are [snapshots].

    The offset is zero for one-way `timing`, and the downlink's flight time for round-trip timing. Unknown timing adds
    the UE's timing error to the latter. At each adjustment that error is drawn anew, uniformly within one timing
    advance step of `radio`; in between it drifts and jitters.
    """
    if timing is not Timing.UNKNOWN:
        return flight_time_s * (timing.path_length_factor - 1)
    step_s = np.diff(time_s, prepend=time_s[0])
    is_adjusted = step_s > rng.exponential(PARAMETERS.mean_adjustment_period_s, len(time_s))
    interval_start_s = np.append(time_s[0], time_s[is_adjusted])
    interval_index = np.searchsorted(interval_start_s, time_s, side="right") - 1
    initial_error_s = rng.uniform(-0.5, 0.5, len(interval_start_s)) * compute_timing_advance_step_s(radio)
    drift_rate = rng.normal(0, PARAMETERS.drift_rate_std, len(interval_start_s))
    drift_s = drift_rate[interval_index] * (time_s - interval_start_s[interval_index])
    jitter_s = rng.normal(0, PARAMETERS.jitter_std_s, len(time_s))
    return np.asarray(flight_time_s + initial_error_s[interval_index] + drift_s + jitter_s)
