"""One calibration monitor serves all tone lists of a gNB, and outlives their pipelines."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from monitored_sites import LINEAR_RADIO, RATE_HZ, get_site_model, simulate_site
from plane_waves import RADIO, create_snapshot

from nr_positioning import Locator
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.integrity.tone_list_context import ToneListContext
from nr_positioning.estimation.locator import MAX_MONITOR_COUNT, MAX_PIPELINE_COUNT, Method
from nr_positioning.simulation.fault_injection import InjectedFault

TONE_SHIFT_HZ = 30e3
CHAIN_RESPONSE = np.exp([[0], [2j], [0], [2j]])
POSITION_M = [8, 2, -1]


def shift_tones(radio, step_count=1):
    return Radio(radio.frequency_hz + step_count * TONE_SHIFT_HZ, radio.antenna_position_m)


def locate_plane_wave(locator, seed, radio=RADIO, chain_response=1, **snapshot_fields):
    snapshot = create_snapshot(POSITION_M, radio, seed=seed)
    return locator.locate(replace(snapshot, csi=snapshot.csi * chain_response, **snapshot_fields))


def compute_median_error_m(recording, fixes):
    """Return the median position error of `fixes`, in which an invalid fix counts as infinite."""
    true_position_m = recording.compute_true_positions(np.array([fix.stamp_ns for fix in fixes]))
    error_m = np.linalg.norm([fix.position_m[:2] for fix in fixes] - true_position_m, axis=1)
    return np.median(np.where([fix.valid for fix in fixes], error_m, np.inf))


@pytest.fixture
def uncalibrated_locator():
    locator = Locator.load(method=Method.FIRST_PATH)
    for seed in range(20):
        locate_plane_wave(locator, seed, chain_response=CHAIN_RESPONSE)
    assert locator.calibration_monitors["gnb"].reason is Reason.UNCALIBRATED
    return locator


def test_one_snapshot_on_other_tones_does_not_clear_alarm(uncalibrated_locator):
    fix = locate_plane_wave(uncalibrated_locator, 100, shift_tones(RADIO), ue_id="second")

    assert fix.reason is Reason.UNCALIBRATED
    assert uncalibrated_locator.calibration_monitors["gnb"].status_text == "uncalibrated"


def test_established_nominal_ue_clears_alarm_of_single_ue(uncalibrated_locator):
    fixes = [locate_plane_wave(uncalibrated_locator, seed, shift_tones(RADIO), ue_id="second") for seed in range(10)]

    assert fixes[-1].valid


def test_other_array_does_not_change_state(uncalibrated_locator):
    monitor = uncalibrated_locator.calibration_monitors["gnb"]

    assert locate_plane_wave(uncalibrated_locator, 100, Radio.create_uniform(column_count=8)).valid

    assert locate_plane_wave(uncalibrated_locator, 101).reason is Reason.UNCALIBRATED
    assert uncalibrated_locator.calibration_monitors["gnb"] is monitor


def test_memory_is_bounded_for_arbitrary_gnb_names():
    def count_contexts():
        gc.collect()
        return sum(type(instance) is ToneListContext for instance in gc.get_objects())

    locator = Locator.load(method=Method.FIRST_PATH)
    snapshot = create_snapshot(POSITION_M, LINEAR_RADIO)
    initial_context_count = count_contexts()

    for index in range(2 * MAX_MONITOR_COUNT):
        locator.locate(replace(snapshot, gnb=f"gnb{index}"))

    assert len(locator.calibration_monitors) == MAX_MONITOR_COUNT
    assert count_contexts() - initial_context_count <= MAX_MONITOR_COUNT


@pytest.mark.parametrize(
    "scenario_fields",
    [pytest.param({"restart_at_s": 5}, id="restart"), pytest.param({"injected_fault": InjectedFault.BUMPED}, id="yaw")],
)
def test_correction_applies_to_new_tone_lists_and_survives_eviction(scenario_fields):
    recording = simulate_site("one_way", duration_s=90, **scenario_fields)
    snapshots = list(recording.iterate_snapshots())
    model = get_site_model("one_way")
    tail_length = 2 * MAX_PIPELINE_COUNT
    expected_fixes = list(Locator(model).locate_all(snapshots))[-tail_length:]
    for index in range(-tail_length, -1):  # the last snapshot returns to the first tone list, which is evicted by then
        snapshots[index] = replace(snapshots[index], radio=shift_tones(LINEAR_RADIO, index / tail_length))
    locator = Locator(model)

    fixes = list(locator.locate_all(snapshots))[-tail_length:]

    assert locator.calibration_monitors["gnb"].online_calibrator.correction is not None
    assert [fix.reason for fix in fixes] == [fix.reason for fix in expected_fixes]
    assert compute_median_error_m(recording, fixes) < compute_median_error_m(recording, expected_fixes) + 0.1


def test_restart_is_corrected_from_alternating_tone_lists():
    recording = simulate_site("one_way", restart_at_s=10)
    snapshots = list(recording.iterate_snapshots())
    shifted_radio = shift_tones(LINEAR_RADIO)
    snapshots[::2] = [replace(snapshot, radio=shifted_radio) for snapshot in snapshots[::2]]
    locator = Locator(get_site_model("one_way"))

    fixes = list(locator.locate_all(snapshots))

    messages = [event.message for event in locator.calibration_monitors["gnb"].events]
    assert sum(message.startswith("repaired") for message in messages) == 1
    assert compute_median_error_m(recording, fixes[-20 * RATE_HZ :]) < 0.3
