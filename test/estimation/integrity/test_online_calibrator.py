"""The online correction and diagnosis of faults that are injected at simulated sites."""

from dataclasses import replace

import numpy as np
import pytest
from monitored_sites import (
    LINEAR_RADIO,
    MAX_MISLEADING_TIME_S,
    RATE_HZ,
    get_site_model,
    replay_recording,
    replay_site,
    simulate_site,
)

from nr_positioning import Locator
from nr_positioning.core.fix import Reason
from nr_positioning.simulation import fault_injection
from nr_positioning.simulation.fault_injection import InjectedFault


@pytest.mark.parametrize(
    ("site", "scenario_fields"),
    [
        pytest.param("one_way", {"restart_at_s": 10}, id="restart"),
        pytest.param("unknown", {"restart_at_s": 10}, id="restart_without_range"),
        pytest.param("panel", {"restart_at_s": 10}, id="restart_of_panel"),
        pytest.param("one_way", {"restart_at_s": 0, "restart_seed": 4}, id="restart_before_start"),
        pytest.param("one_way", {"injected_fault": InjectedFault.RAMP}, id="phase_gradient"),
        pytest.param("unknown", {"injected_fault": InjectedFault.RAMP}, id="phase_gradient_without_range"),
        pytest.param("one_way", {"injected_fault": InjectedFault.CHAIN_DELAYS}, id="chain_delays"),
        pytest.param("one_way", {"injected_fault": InjectedFault.DELAY_STEP}, id="common_delay"),
        pytest.param("one_way", {"injected_fault": InjectedFault.THERMAL_DRIFT}, id="thermal_drift"),
        pytest.param("one_way", {"injected_fault": InjectedFault.INTERFERER}, id="interferer"),
    ],
)
def test_accuracy_recovers_after_change(site, scenario_fields):
    last_25_s = slice(-25 * RATE_HZ, None)
    baseline = replay_site(site)

    replay = replay_site(site, fault_at_s=10, **scenario_fields)

    assert replay.misleading_time_s <= baseline.misleading_time_s + MAX_MISLEADING_TIME_S
    assert np.median(replay.error_m[last_25_s]) < max(2 * np.median(baseline.error_m[last_25_s]), 0.2)


def test_clock_drift_is_tracked():
    replay = replay_site("one_way", injected_fault=InjectedFault.CLOCK_DRIFT, duration_s=90)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert replay.calibrator.correction.delay_offset_s == pytest.approx(9e-9, abs=2e-9)


def replay_with_factor(recording, compute_factor):
    """Replay `recording` at the one-way site, with its CSI multiplied by `compute_factor(time_s, offset_hz)`."""
    snapshots = list(recording.iterate_snapshots())
    offset_hz = LINEAR_RADIO.frequency_hz - LINEAR_RADIO.carrier_hz
    changed_snapshots = [
        replace(snapshot, csi=snapshot.csi * compute_factor(index / RATE_HZ, offset_hz))
        for index, snapshot in enumerate(snapshots)
    ]
    return replay_recording(
        get_site_model("one_way"), replace(recording, read_raw_snapshots=changed_snapshots.__iter__)
    )


@pytest.mark.parametrize("drift_ns_per_s", [0.4, -1.0])
def test_fast_clock_drift_is_tracked(drift_ns_per_s):
    replay = replay_with_factor(
        simulate_site("one_way"), lambda time_s, offset_hz: np.exp(-2e-9j * np.pi * offset_hz * drift_ns_per_s * time_s)
    )

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert np.median(replay.error_m[-100:]) < 0.3


def test_thermal_drift_is_followed_closely():
    final_phase_rad = np.radians([0, 10, -20, 30])

    replay = replay_with_factor(
        simulate_site("one_way", duration_s=120), lambda time_s, _: np.exp(1j * final_phase_rad * time_s / 120)[:, None]
    )

    assert replay.is_valid[10:].mean() > 0.95
    error_deg = np.degrees(replay.calibrator.correction.chain_phase_rad - final_phase_rad)
    line = np.polynomial.Polynomial.fit(range(4), error_deg, 1).convert()
    assert abs(line.coef[1]) < 3  # per antenna, which is an AoA error of 1°
    assert np.std(error_deg - line(np.arange(4))) < 2


@pytest.mark.parametrize("gradient_at_s", [20, 21, 23])
def test_delay_step_followed_by_gradient_does_not_mislead(gradient_at_s):
    def compute_factor(time_s, offset_hz):
        delay_s = 8.14e-9 if time_s >= 20 else 0
        phase_rad = np.radians([0, 30, 60, 90] if time_s >= gradient_at_s else [0] * 4)
        return np.exp(1j * (phase_rad[:, None] - 2 * np.pi * offset_hz * delay_s))

    replay = replay_with_factor(simulate_site("one_way", duration_s=70), compute_factor)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert np.median(replay.error_m[-50:]) < 0.3


def test_rotation_beyond_limit_is_not_corrected_as_another_change(monkeypatch):
    parameters = replace(fault_injection.PARAMETERS, moved_yaw_rad=np.radians(20))
    monkeypatch.setattr(fault_injection, "PARAMETERS", parameters)
    recording = simulate_site("one_way", injected_fault=InjectedFault.MOVED, fault_at_s=10)

    replay = replay_recording(get_site_model("one_way"), recording)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert replay.calibrator.correction is None
    assert replay.fixes[-1].reason is Reason.MOVED


def test_long_blockage_is_not_reported_as_moved(monkeypatch):
    monkeypatch.setattr(fault_injection, "PARAMETERS", replace(fault_injection.PARAMETERS, blockage_duration_s=100))
    recording = simulate_site("one_way", injected_fault=InjectedFault.BLOCKED, fault_at_s=10, duration_s=140)

    replay = replay_recording(get_site_model("one_way"), recording)

    assert Reason.MOVED not in {fix.reason for fix in replay.fixes}
    assert replay.calibrator.correction is None
    assert replay.is_valid[-25:].mean() > 0.9


def test_input_gap_keeps_diagnosis():
    snapshots = list(
        simulate_site("unknown", injected_fault=InjectedFault.CONJUGATED, duration_s=35).iterate_snapshots()
    )

    fixes = list(Locator(get_site_model("unknown")).locate_all(snapshots[:-40] + snapshots[-20:]))

    assert {fix.reason for fix in fixes[-21:]} == {Reason.CONJUGATED}


def test_rotated_gnb_is_corrected_as_yaw_offset():
    replay = replay_site("one_way", injected_fault=InjectedFault.BUMPED, duration_s=90)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert np.degrees(replay.calibrator.correction.yaw_offset_rad) == pytest.approx(5, abs=1.5)


def test_phase_gradient_is_corrected_as_chain_phases():
    correction = replay_site("one_way", injected_fault=InjectedFault.RAMP).calibrator.correction

    assert correction.yaw_offset_rad == 0
    np.testing.assert_allclose(np.degrees(np.diff(np.unwrap(correction.chain_phase_rad))), 30, atol=4)


@pytest.mark.parametrize(
    ("site", "fault", "expected_reason"),
    [
        pytest.param("unknown", InjectedFault.MIRRORED, Reason.MIRRORED, id="mirrored"),
        pytest.param("unknown", InjectedFault.CONJUGATED, Reason.CONJUGATED, id="conjugated"),
        pytest.param("one_way", InjectedFault.MOVED, Reason.MOVED, id="moved"),
    ],
)
def test_uncorrectable_fault_is_diagnosed(site, fault, expected_reason):
    replay = replay_site(site, injected_fault=fault, duration_s=80)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert replay.fixes[-1].reason is expected_reason


def test_backwards_array_gives_no_valid_fixes():
    replay = replay_site("one_way", injected_fault=InjectedFault.BACKWARDS, duration_s=40)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert not replay.is_valid[-100:].any()


@pytest.mark.parametrize("park_at_s", [None, 12], ids=["moving", "parked"])
def test_blockage_causes_no_correction(park_at_s):
    replay = replay_site("one_way", injected_fault=InjectedFault.BLOCKED, fault_at_s=10, park_at_s=park_at_s)

    assert replay.calibrator.correction is None
    assert replay.is_valid[-50:].mean() > 0.9


def test_transient_alarm_keeps_trained_calibration():
    locator = Locator(get_site_model("one_way"))
    snapshots = list(simulate_site("one_way", duration_s=40).iterate_snapshots())
    chain_response = np.exp([[0], [2j], [0], [2j]]).astype(np.complex64)
    snapshots[40:65] = [replace(snapshot, csi=snapshot.csi * chain_response) for snapshot in snapshots[40:65]]

    reasons = [fix.reason for fix in locator.locate_all(snapshots)]

    assert Reason.PHASES_CHANGED in reasons
    assert reasons[-1] is None
    assert locator.calibration_monitors["gnb"].status_text == "confirmed; as trained"


def test_delay_step_at_parked_ue_neither_misleads_nor_is_corrected():
    replay = replay_site("one_way", park_at_s=5, injected_fault=InjectedFault.DELAY_STEP, fault_at_s=20)

    assert replay.misleading_time_s <= MAX_MISLEADING_TIME_S
    assert replay.calibrator.correction is None
