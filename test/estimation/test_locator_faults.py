"""`Locator` on faulty or degraded CSI: the fix is either invalid with the right reason, or has a larger covariance."""

from dataclasses import replace

import numpy as np
import pytest
from plane_waves import RADIO, create_snapshot, generate_complex_noise, generate_plane_wave

from nr_positioning import Locator
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.locator import Method
from nr_positioning.estimation.model.model_file import load_model

POSITION_M = np.array([6.0, 2.0, -1.5])
TONE_COUNT = RADIO.shape[1]
TONE_INDEX = np.arange(TONE_COUNT)
MODEL = load_model()


@pytest.fixture(params=list(Method))
def locator(request):
    return Locator(MODEL, request.param)


def replace_last_antenna(csi, antenna_csi):
    return np.vstack([csi[:-1], antenna_csi])


@pytest.mark.parametrize(
    ("corrupt", "expected_reason"),
    [
        pytest.param(lambda csi: replace_last_antenna(csi, csi[-1] * np.nan), Reason.NOT_FINITE, id="nan"),
        pytest.param(np.zeros_like, Reason.ALL_ZERO, id="zeros"),
        pytest.param(lambda csi: generate_complex_noise(csi.shape, 0), Reason.NO_SIGNAL, id="noise"),
        pytest.param(lambda csi: csi * [[1], [0], [1], [0]], Reason.DEAD_ANTENNA, id="two_dead_antennas"),
        pytest.param(lambda csi: csi * [[1], [0], [0], [0]], Reason.DEAD_ANTENNA, id="three_dead_antennas"),
        pytest.param(
            lambda csi: replace_last_antenna(csi, csi[-1] * np.exp(-0.05j * TONE_INDEX)),
            Reason.LATE_ANTENNA,
            id="delayed_antenna",
        ),
        pytest.param(lambda csi: replace_last_antenna(csi, csi[1]), Reason.DUPLICATED_ANTENNA, id="duplicate"),
        pytest.param(lambda csi: np.where(TONE_INDEX > 1300, csi, 0), Reason.MISSING_TONES, id="mostly_empty_band"),
        pytest.param(
            lambda csi: np.fft.ifftshift(csi * np.exp(-0.001j * TONE_INDEX), 1), Reason.TONE_ORDER, id="fft_order"
        ),
        pytest.param(lambda csi: csi[:, 1:], Reason.WRONG_LENGTH, id="one_tone_short"),
    ],
)
def test_faulty_snapshot_gives_reason_and_does_not_affect_next_fix(locator, corrupt, expected_reason):
    snapshot = create_snapshot(POSITION_M, snr_db=0, seed=1)

    faulty_fix = locator.locate(replace(snapshot, csi=corrupt(snapshot.csi)))
    next_fix = locator.locate(snapshot)

    assert faulty_fix.reason is expected_reason
    assert next_fix.valid


@pytest.mark.parametrize(
    "radio", [RADIO, Radio.create_uniform(column_count=2, tone_count=24)], ids=["default_radio", "small_radio"]
)
def test_noise_never_gives_valid_fix(radio):
    locator = Locator(MODEL, Method.FIRST_PATH)
    snapshot = create_snapshot(POSITION_M, radio)

    fixes = [locator.locate(replace(snapshot, csi=generate_complex_noise(radio.shape, 0, seed))) for seed in range(500)]

    assert not any(fix.valid for fix in fixes)


def test_stream_in_fft_order_is_invalid_throughout():
    positions_m = np.random.default_rng(0).uniform([3, -3, -1], [15, 3, -1], (100, 3))
    snapshots = [create_snapshot(position_m, snr_db=10) for position_m in positions_m]
    reordered = [replace(snapshot, csi=np.fft.ifftshift(snapshot.csi, 1)) for snapshot in snapshots]
    detection_snapshot_count = 5

    fixes = list(Locator(MODEL).locate_all(reordered))

    assert {fix.reason for fix in fixes[detection_snapshot_count:]} == {Reason.TONE_ORDER}


@pytest.mark.parametrize(("step_deg", "expected_reason"), [(25, None), (90, Reason.PHASE_STEP)])
def test_phase_step_in_mid_band_is_not_reported_as_tone_order(step_deg, expected_reason):
    positions_m = np.random.default_rng(0).uniform([3, -3, -1], [15, 3, -1], (100, 3))
    factor = np.where(TONE_INDEX >= TONE_COUNT // 2, np.exp(1j * np.radians(step_deg)), 1)
    snapshots = [create_snapshot(position_m, snr_db=30) for position_m in positions_m]

    fixes = list(Locator(MODEL).locate_all(replace(snapshot, csi=snapshot.csi * factor) for snapshot in snapshots))

    # For some delays, the step at the band's edges happens to be smaller, as it is in FFT order.
    assert sum(fix.reason is expected_reason for fix in fixes) >= 70


@pytest.mark.parametrize(
    "antenna_csi", [np.zeros(TONE_COUNT), 3 * generate_complex_noise((TONE_COUNT,), 0)], ids=["zeros", "noise"]
)
def test_dead_antenna_is_excluded_and_increases_angle_std(locator, antenna_csi):
    snapshot = create_snapshot(POSITION_M, snr_db=10)

    nominal_fix = locator.locate(snapshot)
    degraded_fix = locator.locate(replace(snapshot, csi=replace_last_antenna(snapshot.csi, antenna_csi)))

    assert degraded_fix.valid
    assert np.linalg.norm(degraded_fix.position_m - POSITION_M) < 0.2
    assert degraded_fix.angle_std_rad > 1.2 * nominal_fix.angle_std_rad


def test_jammed_tones_are_excluded_and_increase_range_std(locator):
    snapshot = create_snapshot(POSITION_M, snr_db=10)
    interference = 30 * generate_plane_wave([3, -3, 0]) * generate_complex_noise((TONE_COUNT,), 0, seed=5)
    is_jammed = abs(TONE_INDEX - 1400) < 200

    nominal_fix = locator.locate(snapshot)
    degraded_fix = locator.locate(replace(snapshot, csi=snapshot.csi + np.where(is_jammed, interference, 0)))

    assert degraded_fix.valid
    assert np.linalg.norm(degraded_fix.position_m - POSITION_M) < 0.2
    assert degraded_fix.range_std_m > nominal_fix.range_std_m


def test_deep_fade_is_not_reported_as_missing_tones(locator):
    snapshot = create_snapshot(POSITION_M, snr_db=40)

    fix = locator.locate(replace(snapshot, csi=snapshot.csi - generate_plane_wave(POSITION_M, extra_delay_s=3e-9)))

    assert fix.valid
    assert np.linalg.norm(fix.position_m - POSITION_M) < 4  # the two paths cancel at their true delay


def test_valid_fix_of_random_csi_has_positive_definite_covariance(locator):
    rng = np.random.default_rng(0)
    fixes = []
    for seed in range(200):
        csi = sum(generate_plane_wave(rng.normal(size=3) * 10 ** rng.uniform(-1, 2)) * rng.normal() for _ in range(3))
        antenna_gain = rng.lognormal(0, rng.random(), (4, 1))
        noise = generate_complex_noise(RADIO.shape, rng.uniform(-30, 150), seed)
        snapshot = create_snapshot(np.array([5, 0, rng.uniform(-9, 9)]), timing=list(Timing)[seed % 3], ue_id=str(seed))
        fixes.append(locator.locate(replace(snapshot, csi=csi * antenna_gain + noise, stamp_ns=seed * 10**10)))

    valid_fixes = [fix for fix in fixes if fix.valid]
    assert len(valid_fixes) > 20
    for fix in valid_fixes:
        assert np.isfinite(fix.position_m).all()
        assert np.linalg.eigvalsh(fix.covariance_m2)[0] > 0
