"""The detection of motion and of steps of the first path."""

from dataclasses import replace

import numpy as np
import pytest
from monitored_sites import get_site_model, replay_recording, replay_site, simulate_site

from nr_positioning.estimation.integrity.motion_detector import FirstPathObservation, MotionDetector
from nr_positioning.estimation.model.model import FirstPathStatistics, Model
from nr_positioning.estimation.model.monitor_profile import MonitorProfile
from nr_positioning.simulation.fault_injection import InjectedFault

ANTENNA_COUNT = 4
SUBBAND_COUNT = 64
REFLECTIONS = np.float32([[7, 0.05, 1], [15, -0.4, 0.8]])  # excess length, u and strength


@pytest.mark.parametrize(
    ("reflection_step_u", "min_probability", "max_probability"),
    [
        pytest.param(0.12, 0.1, 1, id="calibration_change"),
        pytest.param(0.0, 0, 0.002, id="first_path_deflected_by_pillar"),
    ],
)
def test_step_probability_depends_on_reflections(reflection_step_u, min_probability, max_probability):
    detector = MotionDetector(ANTENNA_COUNT, SUBBAND_COUNT, FirstPathStatistics(u_error=0.01))
    csi = np.ones((ANTENNA_COUNT, SUBBAND_COUNT), np.complex64)
    before = FirstPathObservation(0.3, 10.0, 0.9, REFLECTIONS)
    after = FirstPathObservation(0.42, 10.0, 0.9, REFLECTIONS + np.float32([0, reflection_step_u, 0]))

    for stamp_ns, observation in enumerate([before] * 3 + [after] * 3):
        motion = detector.process_observation(stamp_ns, csi, 0.0, observation)

    assert motion.u_step.size == pytest.approx(0.12)
    assert min_probability < motion.u_step.probability < max_probability


@pytest.mark.parametrize(
    ("reflection_phase_step_rad", "expected_weight", "expected_coherent_duration_s"),
    [pytest.param(0.0, 0.0, 3.8, id="parked"), pytest.param(np.pi / 2, 1.0, 0.0, id="moving")],
)
def test_motion_estimate_follows_reflection_phase(
    reflection_phase_step_rad, expected_weight, expected_coherent_duration_s
):
    detector = MotionDetector(ANTENNA_COUNT, SUBBAND_COUNT, FirstPathStatistics(u_error=0.01))
    rng = np.random.default_rng(0)
    reflection = np.tile(0.3 * np.exp(-1j * np.arange(SUBBAND_COUNT)), (ANTENNA_COUNT, 1))
    observation = FirstPathObservation(0.3, 10.0, 0.9, REFLECTIONS)

    for index in range(20):
        oscillator_phasor = np.exp(2j * np.pi * rng.random())
        csi = oscillator_phasor * (1 + reflection * np.exp(1j * index * reflection_phase_step_rad))
        motion = detector.process_observation(index * 200_000_000, csi.astype(np.complex64), 0.0, observation)

    assert motion.coherent_duration_s == pytest.approx(expected_coherent_duration_s)
    assert motion.decorrelation_weight == expected_weight


def test_jammed_subbands_do_not_hide_motion():
    """The calibration's uncertainty falls only while the UE counts as moving."""
    replay = replay_site("unknown", injected_fault=InjectedFault.INTERFERER, duration_s=30)

    assert min(fix.rotation_std_rad for fix in replay.fixes if fix.valid) < np.radians(1)


@pytest.mark.parametrize(("park_at_s", "is_standstill_reported"), [(12, True), (0, False)])
def test_model_without_fitted_profile_reports_a_standstill_once_it_has_seen_motion(park_at_s, is_standstill_reported):
    """Models of format 2 have no profile. Without motion, a radio that always stays coherent would look the same."""
    gnb_model = replace(get_site_model("unknown").gnb_models["gnb"], monitor_profile=MonitorProfile())
    recording = simulate_site("unknown", duration_s=20, park_at_s=park_at_s, snr_db=(20, 25))

    replay = replay_recording(Model.from_gnb_models([gnb_model]), recording)

    intervals = [fix.paths.coherent_interval for fix in replay.fixes if fix.paths and fix.paths.coherent_interval]
    assert any(interval.duration_s > 3 for interval in intervals) == is_standstill_reported
