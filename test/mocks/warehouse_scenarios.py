"""Scenarios in the large warehouse, whose two gNBs have few tones so that the tests run quickly."""

from dataclasses import replace

from nr_positioning.core.radio import Radio
from nr_positioning.simulation.scenario import Environment, Scenario

TWO_GNB_SCENARIO = Scenario(
    duration_s=200,
    rate_hz=3,
    radio=Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3),
    hall=Environment.LARGE_WAREHOUSE,
    snr_db=(10, 30),
)
HANDOVER_SCENARIO = replace(TWO_GNB_SCENARIO, duration_s=70, rate_hz=4, handover=True)
