"""Monitoring with a UE whose antenna height was not trained."""

import numpy as np
import pytest
from monitored_sites import MAX_MISLEADING_TIME_S, get_site_model, replay_recording, replay_site, simulate_site

from nr_positioning.core.fix import Reason
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, Mounting
from nr_positioning.estimation.integrity import map_selection
from nr_positioning.estimation.integrity.map_selection import convert_fingerprints
from nr_positioning.estimation.model.multipath_map import FingerprintSamples
from nr_positioning.estimation.warm_up import warm_up_kernels
from nr_positioning.simulation.fault_injection import InjectedFault

UNTRAINED_HEIGHT_M = 1.4  # the sites are trained at 0.6 m


def trace_wall_reflections(position_m, mounting):
    """Return the fingerprints at `position_m`, [samples, 2], of a wall at y = 12 m, by the image method."""
    image = mounting.predict_measurement(position_m * [1, -1] + [0, 24])
    excess_length_m = image[:, RANGE_INDEX] - mounting.predict_measurement(position_m)[:, RANGE_INDEX]
    reflections = np.column_stack([excess_length_m, image[:, U_INDEX], np.ones(len(position_m))])
    return FingerprintSamples(position_m, reflections[:, None])


def test_converted_fingerprints_match_image_method():
    position_m = np.random.default_rng(0).uniform([1, -10], [20, 10], (50, 2))
    mounting = Mounting(ue_z_m=-5.0, tilt_rad=0.3, roll_rad=0.2)

    converted = convert_fingerprints(trace_wall_reflections(position_m, mounting), mounting, ue_z_m=-3.0)

    expected = trace_wall_reflections(position_m, Mounting(ue_z_m=-3.0, tilt_rad=0.3, roll_rad=0.2))
    assert converted.reflections == pytest.approx(expected.reflections)


@pytest.mark.parametrize("site", ["one_way", "unknown"])
def test_unchanged_array_is_confirmed(site):
    replay = replay_site(site, antenna_height_m=UNTRAINED_HEIGHT_M)

    assert replay.event_messages == ["confirmed"]
    assert replay.calibrator.calibration_std.correctable_u < 0.03


def test_warm_up_converts_the_map_so_that_no_fix_waits_for_it(monkeypatch):
    model = get_site_model("one_way")
    recording = simulate_site("one_way", duration_s=2, antenna_height_m=0.1)
    warm_up_kernels(model, recording.site)
    monkeypatch.setattr(map_selection, "convert_fingerprints", lambda *_: pytest.fail("converted during a fix"))

    assert replay_recording(model, recording).event_messages == ["confirmed"]


def test_moved_gnb_gives_invalid_fixes():
    replay = replay_site("one_way", antenna_height_m=UNTRAINED_HEIGHT_M, injected_fault=InjectedFault.MOVED)

    assert replay.misleading_time_s < 4  # 3.4 s, in which the covariance of a start understates the 60°
    assert replay.calibrator.reason in (Reason.PHASES_CHANGED, Reason.MOVED)


def test_panel_is_corrected_after_restart():
    replay = replay_site("panel", antenna_height_m=UNTRAINED_HEIGHT_M, restart_at_s=10)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert np.median(replay.error_m[-50:]) < 0.5
