"""A second publisher must be detected on a live topic at any rate of the first."""

import numpy as np
import pytest

from nr_positioning.ros.common.interleaving_monitor import InterleavingMonitor

DURATION_S = 20
SPEED_M_PER_S = 0.5


@pytest.mark.parametrize("rate_hz", [10, 200, 500])
@pytest.mark.parametrize(("offset_m", "is_detected"), [(0.0, False), (0.5, True)], ids=["one_source", "two_sources"])
def test_second_source_at_one_hertz_is_detected(rate_hz, offset_m, is_detected):
    monitor = InterleavingMonitor("/odom")

    for index in range(DURATION_S * rate_hz):
        time_s = index / rate_hz
        y_m = offset_m if index % rate_hz == 0 else 0.0
        monitor.add_pose(round(time_s * 1e9), np.array([SPEED_M_PER_S * time_s, y_m, 0.0]))

    assert ("two nodes publish it" in monitor.error_message) == is_detected
