"""Tests of dense multipath: its power delay profile, its spatial consistency and its scatterers."""

from dataclasses import replace

import numpy as np
import pytest
from plane_waves import RADIO, SPEED_OF_LIGHT_M_S

from nr_positioning.core.radio import Radio
from nr_positioning.simulation import random_rooms
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.dense_multipath import DenseMultipath
from nr_positioning.simulation.environments import build_layout
from nr_positioning.simulation.rays import rotate_about_z
from nr_positioning.simulation.scenario import Environment, Scenario
from nr_positioning.simulation.simulator import simulate_recording

UE_M = np.array([8.0, 2.0, -1.9])
REVERBERATION_TIME_S = 20e-9


def draw_dense_multipath(ray_count):
    rng = np.random.default_rng(0)
    room = build_layout(Environment.ROOM, rng).room
    return DenseMultipath.draw_random(rng, room, ray_count, np.array([REVERBERATION_TIME_S]))


def test_rays_follow_the_direct_path_and_decay_with_the_reverberation_time():
    rays = draw_dense_multipath(20_000).trace_rays(UE_M[None], np.array([3.0]), RADIO.wavelength_m)

    log_power = np.log((abs(rays.gain[0]) ** 2).sum(1))
    decay_rate, _ = np.polyfit(rays.delay_s[0], log_power, 1)
    assert rays.delay_s.min() >= np.linalg.norm(UE_M) / SPEED_OF_LIGHT_M_S
    assert rays.total_power[0] == pytest.approx(3, rel=0.1)
    assert -1 / decay_rate == pytest.approx(REVERBERATION_TIME_S, rel=0.05)


@pytest.mark.parametrize(
    ("step_wavelengths", "correlation_limits"),
    [pytest.param(0.02, (0.98, 1), id="nearby"), pytest.param(5, (0, 0.4), id="distant")],
)
def test_channel_decorrelates_with_distance(step_wavelengths, correlation_limits):
    ue_m = np.array([UE_M, UE_M + np.array([0, step_wavelengths * RADIO.wavelength_m, 0])])
    rays = draw_dense_multipath(200).trace_rays(ue_m, np.ones(2), RADIO.wavelength_m)

    csi, moved_csi = rays.compute_csi(RADIO, ArrayErrors.create_ideal(RADIO))

    min_correlation, max_correlation = correlation_limits
    correlation = abs(np.vdot(csi, moved_csi)) / (np.linalg.norm(csi) * np.linalg.norm(moved_csi))
    assert min_correlation < correlation < max_correlation


def test_scatterers_lie_inside_rotated_rooms():
    rng = np.random.default_rng(0)
    rooms = random_rooms.draw_rooms(rng, np.tile(UE_M, (200, 1)), random_rooms.OPEN_ROOM)
    dense_multipath = DenseMultipath.draw_random(rng, rooms, 10, np.full(200, REVERBERATION_TIME_S))

    scatterer_m = np.hstack([rooms.scatterer_m, dense_multipath.first_scatterer_m, dense_multipath.last_scatterer_m])
    scatterer_in_room_m = rotate_about_z(scatterer_m, -rooms.yaw_rad[:, None])

    assert rooms.yaw_rad.any()
    assert (scatterer_in_room_m > rooms.lower_m[:, None]).all()
    assert (scatterer_in_room_m < rooms.upper_m[:, None]).all()


def test_dense_multipath_reduces_the_power_fraction_of_the_strongest_tap():
    radio = Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3)
    scenario = Scenario(duration_s=100, rate_hz=1, radio=radio, snr_db=(30, 30))

    def compute_peak_fraction(scenario):
        csi = np.array([snapshot.csi for snapshot in simulate_recording(scenario).read_raw_snapshots()])
        tap_power = (abs(np.fft.ifft(csi, 1024)) ** 2).sum(1)
        return np.median(tap_power.max(1) / tap_power.sum(1))

    assert compute_peak_fraction(replace(scenario, has_dense_multipath=True)) < 0.9 * compute_peak_fraction(scenario)
