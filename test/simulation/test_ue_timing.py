"""Tests of the delay that each timing mode adds."""

import numpy as np
import pytest

from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.simulation.ue_timing import compute_timing_advance_step_s, simulate_timing_offset_s

TIME_S = np.arange(6000) / 10
FLIGHT_TIME_S = np.full(len(TIME_S), 20e-9)
BASIC_TIME_UNIT_S = 1 / (480e3 * 4096)  # T_c of TS 38.211
DRIFT_VARIANCE_S2 = 2 * (8e-9 * 4) ** 2  # of a drift of 8 ns/s over an exponential time with a mean of 4 s


@pytest.mark.parametrize(
    ("timing", "expected_offset_s"),
    [pytest.param(Timing.ONE_WAY, 0, id="one_way"), pytest.param(Timing.ROUND_TRIP, 20e-9, id="round_trip")],
)
def test_known_timing_has_exact_offset(timing, expected_offset_s):
    offset_s = simulate_timing_offset_s(np.random.default_rng(0), timing, Radio.create_uniform(), TIME_S, FLIGHT_TIME_S)

    np.testing.assert_array_equal(offset_s, expected_offset_s)


@pytest.mark.parametrize(
    ("carrier_hz", "tone_spacing_hz", "numerology"),
    [
        pytest.param(1.8e9, 30e3, 0, id="15_khz_comb_2"),
        pytest.param(3.6e9, 60e3, 1, id="30_khz_comb_2"),
        pytest.param(3.6e9, 360e3, 1, id="30_khz_resource_blocks"),
        pytest.param(28e9, 240e3, 3, id="120_khz_comb_2"),
    ],
)
def test_unknown_timing_spreads_over_one_timing_advance_step(carrier_hz, tone_spacing_hz, numerology):
    radio = Radio.create_uniform(carrier_hz, tone_count=100, tone_spacing_hz=tone_spacing_hz)
    expected_step_s = 16 * 64 * BASIC_TIME_UNIT_S / 2**numerology  # TS 38.213, clause 4.2

    offset_s = simulate_timing_offset_s(np.random.default_rng(0), Timing.UNKNOWN, radio, TIME_S, FLIGHT_TIME_S)

    assert compute_timing_advance_step_s(radio) == pytest.approx(expected_step_s)
    assert offset_s.var() == pytest.approx(expected_step_s**2 / 12 + DRIFT_VARIANCE_S2, rel=0.5)
