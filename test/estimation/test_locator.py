"""`Locator` on plane waves with a known position: accuracy, timing modes, array geometries and model checks."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from plane_waves import RADIO, SPEED_OF_LIGHT_M_S, compute_nees, create_snapshot, generate_plane_wave
from scipy.spatial.transform import Rotation

from nr_positioning import Locator, Refusal
from nr_positioning.core.errors import ModelMismatchError
from nr_positioning.core.fix import Reason, Region
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.locator import Method
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.channels import PropagationEnvironment, draw_channels
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording

# Quantiles of the χ² distribution with two degrees of freedom.
NEES_95 = 5.99
NEES_999 = 13.8

POSITION_M = np.array([6.0, 2.0, -1.5])
RANGE_M = 6.5
POSITIONS_M = [
    pytest.param(POSITION_M, id="nominal"),
    pytest.param(np.array([2.0, -1.0, -0.5]), id="near"),
    pytest.param(np.array([20.0, -9.0, -3.0]), id="far"),
    pytest.param(np.array([5.0, 7.0, 0.0]), id="large_angle"),
]
MODEL = load_model()


@pytest.fixture(params=list(Method))
def method(request):
    return request.param


@pytest.fixture
def locator(method):
    return Locator(MODEL, method)


@pytest.mark.parametrize("position_m", POSITIONS_M)
def test_single_path_is_located_within_covariance(locator, position_m):
    range_m = np.linalg.norm(position_m)

    fix = locator.locate(create_snapshot(position_m))

    assert fix.valid
    assert fix.range_m == pytest.approx(range_m, abs=0.1)
    assert fix.angle_rad == pytest.approx(np.arcsin(position_m[1] / range_m), abs=np.radians(2))
    assert compute_nees(fix, position_m) < NEES_95
    assert fix.snr_db == pytest.approx(20, abs=1.5)


def test_first_path_range_approaches_cramer_rao_bound():
    locator = Locator(MODEL, Method.FIRST_PATH)
    snr_db = -10
    total_snr = 10 ** (snr_db / 10) * np.prod(RADIO.shape)
    bound_m = SPEED_OF_LIGHT_M_S / np.sqrt(2 * total_snr) / (2 * np.pi * RADIO.frequency_hz.std())

    ranges_m = [locator.locate(create_snapshot(POSITION_M, snr_db=snr_db, seed=seed)).range_m for seed in range(200)]

    assert 0.85 * bound_m < np.std(ranges_m) < 1.5 * bound_m


def test_first_path_selects_earliest_path_and_music_strongest():
    snapshot = create_snapshot(POSITION_M)
    snapshot = replace(snapshot, csi=snapshot.csi + 2 * generate_plane_wave([18.0, -12.0, -1.5]))
    reflection_angle_rad = -0.586

    first_path_fix = Locator(MODEL, Method.FIRST_PATH).locate(snapshot)
    music_fix = Locator(MODEL, Method.MUSIC).locate(snapshot)

    assert first_path_fix.range_m == pytest.approx(RANGE_M, abs=0.3)
    assert music_fix.angle_rad == pytest.approx(reflection_angle_rad, abs=0.05)


@pytest.mark.parametrize(("angle_deg", "expected_region"), [(44, Region.SMALL_ANGLE), (-46, Region.LARGE_ANGLE)])
def test_region_boundary_is_at_45_degrees(angle_deg, expected_region):
    angle_rad = np.radians(angle_deg)

    fix = Locator(MODEL).locate(create_snapshot(8 * np.array([np.cos(angle_rad), np.sin(angle_rad), 0])))

    assert fix.region is expected_region


@pytest.mark.parametrize("gain", [1e-30, -3j, 1e30 * np.exp(1j)], ids=["tiny", "imaginary", "huge"])
def test_position_is_invariant_to_gain_order_and_precision(locator, gain):
    snapshot = create_snapshot(POSITION_M)
    antenna_order = [2, 0, 3, 1]
    reordered_radio = Radio(RADIO.frequency_hz[::-1], RADIO.antenna_position_m[antenna_order])
    transformed = replace(snapshot, csi=snapshot.csi.astype(complex)[antenna_order, ::-1] * gain, radio=reordered_radio)

    np.testing.assert_allclose(locator.locate(transformed).position_m, locator.locate(snapshot).position_m, atol=2e-3)


@pytest.mark.parametrize(
    "position_m",
    [
        *POSITIONS_M,
        pytest.param(np.array([1.2, 1.2, -1.7]), id="steep"),
        pytest.param(np.array([25.0, 15.0, -1.5]), id="very_far"),
    ],
)
@pytest.mark.parametrize("timing", [Timing.UNKNOWN, Timing.ROUND_TRIP])
def test_unknown_delay_offset_gives_bearing_only(locator, position_m, timing):
    fix = locator.locate(create_snapshot(position_m, timing=timing, extra_delay_s=210e-9))

    assert fix.valid
    assert fix.bearing_only
    assert np.linalg.eigvalsh(fix.covariance_m2)[1] > 7**2
    assert compute_nees(fix, position_m) < NEES_95


def test_round_trip_with_known_offset_gives_range(locator):
    offset_s = 400e-9
    extra_delay_s = RANGE_M / SPEED_OF_LIGHT_M_S + offset_s

    fix = locator.locate(create_snapshot(POSITION_M, RADIO, Timing.ROUND_TRIP, extra_delay_s, delay_offset_s=offset_s))

    assert not fix.bearing_only
    assert fix.range_m == pytest.approx(RANGE_M, abs=0.1)


def test_delay_offset_near_delay_period_gives_range(locator):
    radio = Radio.create_uniform(tone_count=273, tone_spacing_hz=360e3)

    fix = locator.locate(create_snapshot(POSITION_M, radio, extra_delay_s=2.2e-6, delay_offset_s=2.2e-6))

    assert fix.valid
    assert fix.range_m == pytest.approx(RANGE_M, abs=0.1)


def test_missing_mounting_gives_angle_without_position():
    fix = Locator(MODEL).locate(create_snapshot(POSITION_M, mounting=None))

    assert fix.valid
    assert not fix.has_valid_position
    assert np.isfinite(fix.angle_rad)
    assert np.isnan(fix.position_m).all()


def test_ue_outside_sector_is_invalid():
    assert not Locator(MODEL).locate(create_snapshot(np.array([0.7, 8.0, -0.5]))).valid


@pytest.mark.parametrize("extra_delay_s", [400e-9, -100e-9], ids=["too_far", "negative"])
def test_impossible_range_is_out_of_range(extra_delay_s):
    fix = Locator(MODEL).locate(create_snapshot(POSITION_M, extra_delay_s=extra_delay_s))

    assert fix.reason is Reason.OUT_OF_RANGE


def test_radio_mismatch_raises_only_at_start_of_recording():
    locator = Locator(Model(replace(MODEL.pretrained, radio=RADIO)))
    matching = create_snapshot(POSITION_M)
    mismatched = create_snapshot(POSITION_M, Radio.create_uniform(column_count=8))

    with pytest.raises(Refusal, match=r"8 antennas, not 4.*nr-positioning train"):
        list(locator.locate_all([mismatched, matching]))
    fixes = locator.locate_all([matching, mismatched, matching])

    assert [fix.reason for fix in fixes] == [None, Reason.WRONG_MODEL, None]


def test_each_fix_of_a_batch_has_its_own_error_message():
    matching = create_snapshot(POSITION_M)
    mismatched = create_snapshot(POSITION_M, Radio.create_uniform(column_count=8))
    malformed = replace(matching, radio=None, problem="no tones")

    fixes = Locator(Model(replace(MODEL.pretrained, radio=RADIO))).locate_batch([mismatched, malformed, matching])

    assert [fix.reason for fix in fixes] == [Reason.WRONG_MODEL, Reason.MALFORMED, None]
    assert "8 antennas, not 4" in fixes[0].error_message
    assert [fix.error_message for fix in fixes[1:]] == ["no tones", ""]


def test_single_snapshots_and_batches_give_same_positions(method):
    snapshots = list(simulate_recording(Scenario(duration_s=8)).iterate_snapshots())

    single_positions_m = [fix.position_m for fix in map(Locator(MODEL, method).locate, snapshots)]
    batch_positions_m = [fix.position_m for fix in Locator(MODEL, method).locate_all(snapshots)]

    assert np.isfinite(single_positions_m).any()
    np.testing.assert_allclose(single_positions_m, batch_positions_m, atol=1e-3)


@pytest.mark.parametrize(("timing", "tone_spacing_hz"), [(Timing.ONE_WAY, 5.76e6), (Timing.ROUND_TRIP, 2.88e6)])
def test_range_ambiguity_below_max_range_is_rejected(locator, timing, tone_spacing_hz):
    radio = Radio.create_uniform(tone_count=34, tone_spacing_hz=tone_spacing_hz)
    return_delay_s = (timing.path_length_factor - 1) * RANGE_M / SPEED_OF_LIGHT_M_S
    snapshot = create_snapshot(POSITION_M, radio, timing, return_delay_s, delay_offset_s=0.0)

    with pytest.raises(ModelMismatchError, match=r"repeat every 52 m.*`max_range_m=52`"):
        locator.locate(snapshot)

    # Both remedies that the message offers work.
    assert locator.locate(replace(snapshot, timing=Timing.UNKNOWN)).valid
    short_range_model = Model(replace(MODEL.pretrained, max_range_m=52.0))
    assert Locator(short_range_model).locate(snapshot).range_m == pytest.approx(RANGE_M, abs=0.2)


@pytest.mark.parametrize(
    ("antenna_y_half_wavelengths", "missing_tones"),
    [
        pytest.param(np.r_[0:8, 8:120:7], [], id="sparse_array_with_over_100_beams"),
        pytest.param([0, 1, 2.2, 4, 6.5], np.r_[300:420, 1000:1100], id="nonuniform_array_and_band_gaps"),
    ],
)
def test_irregular_radio_is_supported(antenna_y_half_wavelengths, missing_tones):
    antenna_position_m = np.outer(antenna_y_half_wavelengths, [0, RADIO.wavelength_m / 2, 0])
    radio = Radio(np.delete(RADIO.frequency_hz, missing_tones), antenna_position_m)

    fix = Locator(MODEL, Method.FIRST_PATH).locate(create_snapshot(POSITION_M, radio))

    np.testing.assert_allclose(fix.position_m, POSITION_M, atol=0.05)


def test_rolled_array_locates_ue_at_steep_elevation(locator):
    position_m = np.array([2.0, -3.0, -5.4])

    fix = locator.locate(create_snapshot(position_m, tilt_roll_rad=(0.0, np.radians(10))))

    assert fix.valid
    assert compute_nees(fix, position_m) < NEES_95
    assert np.linalg.norm(fix.position_m - position_m) < 0.3


def test_vertical_linear_array_is_rejected():
    with pytest.raises(Refusal, match="upright"):
        Locator(MODEL).locate(create_snapshot(POSITION_M, tilt_roll_rad=(0.0, np.radians(80))))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("method", "max_relative_error"), [(Method.FIRST_PATH, 0.02), (Method.TRANSFORMER, 0.1)])
def test_planar_array_gives_position_without_timing_in_any_mounting(locator, max_relative_error, seed):
    rng = np.random.default_rng(seed)
    radio = Radio.create_uniform(
        column_count=rng.choice([4, 8]), tone_count=300, row_count=4, polarisation_count=1 + seed % 2
    )
    tilt_rad = rng.uniform(0.5, np.pi / 2)
    roll_rad = rng.uniform(-np.pi, np.pi)
    direction = Rotation.from_euler("xyz", [roll_rad, tilt_rad, 0]).apply([1, *rng.uniform(-0.2, 0.2, 2)])
    position_m = direction * -5 / direction[2]
    extra_delay_s = rng.uniform(0, 1e-6)
    snapshot = create_snapshot(position_m, radio, Timing.UNKNOWN, extra_delay_s, tilt_roll_rad=(tilt_rad, roll_rad))

    fix = locator.locate(snapshot)

    assert fix.valid
    assert not fix.bearing_only
    assert np.linalg.norm(fix.position_m - position_m) < max_relative_error * np.linalg.norm(position_m)
    assert compute_nees(fix, position_m) < NEES_95


def test_default_model_locates_ue_near_60_m():
    position_m = np.array([55.0, 15.0, -4.0])

    fix = Locator(MODEL).locate(create_snapshot(position_m))

    assert fix.valid
    assert compute_nees(fix, position_m) < NEES_95
    assert np.linalg.norm(fix.position_m - position_m) < 1


@pytest.mark.parametrize(("method", "expected_misleading"), [(Method.FIRST_PATH, True), (Method.TRANSFORMER, False)])
def test_weak_direct_path_misleads_first_path_but_not_transformer(locator, expected_misleading):
    snapshot = create_snapshot(POSITION_M, snr_db=15)
    snapshot = replace(snapshot, csi=snapshot.csi + 8 * generate_plane_wave([14.0, -9.0, -1.5]))

    fix = locator.locate(snapshot)

    is_misleading = fix.valid and compute_nees(fix, POSITION_M) > NEES_999
    assert is_misleading == expected_misleading


def compute_mean_log_error(locator, snapshots, true_position_m):
    position_m = [fix.position_m for fix in locator.locate_all(snapshots)]
    return np.nanmean(np.log(np.linalg.norm(position_m - true_position_m, axis=1)))


def test_default_model_is_more_accurate_than_first_path_in_each_environment():
    rng = np.random.default_rng(0)
    transformer_locator = Locator(MODEL)
    first_path_locator = Locator(MODEL, Method.FIRST_PATH)
    for environment in (PropagationEnvironment.ROOM, PropagationEnvironment.RACKS, PropagationEnvironment.OFFICE):
        array_errors = ArrayErrors.draw_random(rng, RADIO, np.full(16, 0.5))
        channels = draw_channels(rng, RADIO, array_errors, 256, environment, 20)
        snapshots = [
            Snapshot(index * 10**10, csi, RADIO, Timing.ONE_WAY, mounting=mounting)
            for index, (csi, mounting) in enumerate(zip(channels.csi, channels.mountings, strict=True))
        ]

        transformer_error = compute_mean_log_error(transformer_locator, snapshots, channels.position_m)
        first_path_error = compute_mean_log_error(first_path_locator, snapshots, channels.position_m)

        assert transformer_error < first_path_error - 0.05, environment


def test_rf_chain_gains_do_not_bias_angle_in_narrow_band():
    locator = Locator(MODEL)
    radio = Radio.create_uniform(carrier_hz=3.55e9, tone_count=52, tone_spacing_hz=80e3)
    rng = np.random.default_rng(0)
    for seed in range(10):
        snapshot = create_snapshot(POSITION_M, radio, snr_db=40, seed=seed)

        fix = locator.locate(replace(snapshot, csi=snapshot.csi * rng.lognormal(0, 0.3, (4, 1))))

        assert np.sin(fix.angle_rad) == pytest.approx(POSITION_M[1] / RANGE_M, abs=0.006)


def test_additional_radio_reuses_onnx_sessions(monkeypatch):
    """Otherwise a source that corrupts its carrier frequency would allocate megabytes for each value."""
    locator = Locator(MODEL)
    locator.locate(create_snapshot(POSITION_M, RADIO))
    monkeypatch.delattr("onnxruntime.InferenceSession")

    fix = locator.locate(create_snapshot(POSITION_M, Radio.create_uniform(carrier_hz=3.5e9)))

    assert fix.valid


def test_loading_locator_does_not_import_torch():
    program = "import sys, nr_positioning; nr_positioning.Locator.load(); sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
