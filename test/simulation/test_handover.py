"""The serving cell of a UE between two gNBs."""

import numpy as np

from nr_positioning.core.radio import Radio
from nr_positioning.simulation.handover import select_serving_cells
from nr_positioning.simulation.scenario import Environment, Scenario
from nr_positioning.simulation.simulator import simulate_gnb_recordings


def test_cell_changes_after_hysteresis_and_interruption():
    loss_db = np.array([[0, 2, 0, 4, 4, 4, 2, -2], [1, 0, 0, 0, 0, 0, 0, 0]])

    is_served = select_serving_cells(np.arange(8) * 0.2, loss_db)

    assert is_served.astype(int).tolist() == [[1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1]]


def test_one_gnb_at_a_time_receives_the_ue():
    radio = Radio.create_uniform(tone_count=64)
    scenario = Scenario(duration_s=120, rate_hz=1, hall=Environment.LARGE_WAREHOUSE, handover=True, radio=radio)

    west, south = simulate_gnb_recordings(scenario)

    assert set(west.stamp_ns).isdisjoint(south.stamp_ns)
    assert [len(west.stamp_ns), len(south.stamp_ns)] == [west.snapshot_count, south.snapshot_count]
    assert 100 < west.snapshot_count + south.snapshot_count < 120
