"""Site training with a short schedule on simulated recordings. The benchmarks measure the full schedule's accuracy."""

from dataclasses import replace

import numpy as np
import pytest
from plane_waves import SPEED_OF_LIGHT_M_S, create_snapshot
from training_runs import (
    replace_gnb,
    replace_snapshots,
    simulate_in_memory,
    skip_fine_tuning,
    skip_label_validation,
    skip_replay,
)

from nr_positioning import Locator, Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model import Architecture
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.estimation.pipeline import EstimationPipeline
from nr_positioning.evaluation.evaluation import evaluate_recording
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import DEFAULT_GNB_IN_MAP, simulate_recording
from nr_positioning.training import gnb_training
from nr_positioning.training.calibration.array_fit import fit_array_calibration
from nr_positioning.training.networks import fine_tuning
from nr_positioning.training.networks.dataset import build_examples
from nr_positioning.training.site_training import train_site_model
from nr_positioning.training.summary import (
    build_fitted_site,
    compute_training_coverage,
    format_training_assessment,
    format_training_summary,
)

DELAY_OFFSET_S = 300e-9
TRAINING_SCENARIO = Scenario(
    duration_s=150, rate_hz=3, timing=Timing.ROUND_TRIP, delay_offset_s=DELAY_OFFSET_S, antenna_in_base=(0.3, 0)
)
TEST_SCENARIO = replace(TRAINING_SCENARIO, duration_s=80, rate_hz=5, seed=5)
PANEL_RADIO = Radio.create_uniform(3.7e9, 4, 136, 720e3, row_count=2, polarisation_count=2)
PANEL_SCENARIO = Scenario(200, 3, radio=PANEL_RADIO, timing=Timing.UNKNOWN, tilt_rad=0.3, roll_rad=0.1, snr_db=(10, 30))
PANEL_TEST_SCENARIO = replace(PANEL_SCENARIO, seed=5, duration_s=60)


def mirror_array(recording):
    radio = Radio(TRAINING_SCENARIO.radio.frequency_hz, -TRAINING_SCENARIO.radio.antenna_position_m)
    snapshots = [replace(snapshot, radio=radio) for snapshot in recording.read_raw_snapshots()]
    return replace_snapshots(recording, snapshots)


def locate_recording(model, recording):
    return list(Locator(model).locate_all(recording.iterate_snapshots()))


def compute_errors_m(model, recording):
    """Return the position error of each fix, which is infinite for an invalid one."""
    fixes = locate_recording(model, recording)
    true_position_m = recording.compute_true_positions(np.array([fix.stamp_ns for fix in fixes]))
    errors_m = np.linalg.norm([fix.position_m[:2] for fix in fixes] - true_position_m, axis=1)
    return np.where([fix.valid for fix in fixes], errors_m, np.inf)


@pytest.fixture(scope="module", autouse=True)
def short_schedule():
    parameters = replace(
        fine_tuning.PARAMETERS,
        full_schedule_snapshot_count=100_000,
        augmentations_per_snapshot=2,
        simulated_example_count=2000,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "PARAMETERS", parameters)
        yield


@pytest.fixture(scope="module")
def training_recording():
    return simulate_in_memory(TRAINING_SCENARIO)


@pytest.fixture(scope="module")
def unseen_recording():
    return simulate_in_memory(TEST_SCENARIO)


@pytest.fixture(scope="module")
def one_way_recording():
    return simulate_in_memory(replace(TEST_SCENARIO, timing=Timing.ONE_WAY, delay_offset_s=0))


@pytest.fixture(scope="module")
def training(training_recording):
    return train_site_model([training_recording], load_model())


@pytest.fixture(scope="module")
def model_path(training, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "site.model"
    save_model(training.model, path)
    return path


def test_delay_offset_is_learned(model_path):
    calibration = load_model(model_path).gnb_models["gnb"].calibration

    assert calibration.delay_offset_s == pytest.approx(DELAY_OFFSET_S, abs=0.6 / SPEED_OF_LIGHT_M_S)


def test_saved_site_model_equals_trained_model_and_beats_default_model(training, model_path, unseen_recording):
    default_errors_m = compute_errors_m(load_model(), replace_gnb(unseen_recording, delay_offset_s=DELAY_OFFSET_S))

    errors_m = compute_errors_m(load_model(model_path), unseen_recording)

    assert np.median(errors_m) < 0.8 * np.median(default_errors_m)
    np.testing.assert_array_equal(errors_m, compute_errors_m(training.model, unseen_recording))


def test_covariance_is_consistent_on_unseen_recording(model_path, unseen_recording):
    metrics = evaluate_recording(unseen_recording, model_path).compute_method_metrics()["transformer"]

    assert metrics["inside_95"] > 0.85
    assert metrics["misleading"] < 0.02


def test_same_seed_gives_same_model(training, training_recording):
    assert train_site_model([training_recording], load_model()).model.id == training.model.id


def test_summary_reports_coverage_and_improvement(training):
    assert "Covered" in format_training_summary(training)
    assert "no better" not in format_training_assessment(training, compute_training_coverage(training))


def test_assessment_reports_missing_improvement(training):
    unimproved_training = replace(training, pretrained_replay=training.site_replay)

    assert "no better" in format_training_assessment(unimproved_training, [])


@skip_label_validation()
@skip_replay()
def test_degraded_networks_are_replaced_by_pretrained_networks(one_way_recording, monkeypatch):
    def build_biased_examples(*arguments, truth, **keywords):
        return build_examples(*arguments, truth=np.add(truth, [0.08, 0, 1.0]), **keywords)

    schedule = fine_tuning.TrainingSchedule(shared_step_count=4000, region_step_count=100, learning_rate=5e-3)
    parameters = replace(fine_tuning.PARAMETERS, fine_tuning_schedule=schedule, simulated_example_count=100)
    monkeypatch.setattr(fine_tuning, "PARAMETERS", parameters)
    monkeypatch.setattr(fine_tuning, "build_examples", build_biased_examples)
    initial_model = load_model()

    model = train_site_model([one_way_recording], initial_model).model

    assert model.gnb_models["gnb"].networks is initial_model.pretrained.networks


@skip_fine_tuning()
@skip_label_validation()
def test_site_model_worse_than_pretrained_model_is_rejected(one_way_recording, monkeypatch):
    def fit_biased_calibration(sequences):
        return replace(fit_array_calibration(sequences), delay_offset_s=5e-9)

    monkeypatch.setattr(gnb_training, "fit_array_calibration", fit_biased_calibration)

    with pytest.raises(Refusal, match="worse than the pretrained model"):
        train_site_model([one_way_recording], load_model())


def test_pretrained_networks_are_used_outside_the_covered_area(training, unseen_recording):
    near_snapshot = next(unseen_recording.iterate_snapshots())
    added_delay = np.exp(-2j * np.pi * near_snapshot.radio.frequency_hz * 40 / SPEED_OF_LIGHT_M_S)
    far_snapshot = replace(near_snapshot, csi=near_snapshot.csi * added_delay)
    pipeline = EstimationPipeline(near_snapshot.radio, training.model.gnb_models["gnb"])
    subbands = pipeline.front_end.compute_subbands([near_snapshot.csi, far_snapshot.csi])

    near_fix, far_fix = pipeline.locate_without_monitoring([near_snapshot, far_snapshot], subbands)

    assert near_fix.site_trained
    assert far_fix.valid
    assert not far_fix.site_trained
    assert far_fix.angle_std_rad > near_fix.angle_std_rad


@pytest.mark.parametrize(
    ("timing", "gnb"),
    [pytest.param(Timing.ONE_WAY, "gnb", id="timing"), pytest.param(Timing.ROUND_TRIP, "east", id="gnb")],
)
def test_site_model_rejects_other_timing_or_gnb(training, timing, gnb):
    snapshot = create_snapshot([5, 0, -1], timing=timing, gnb=gnb)

    with pytest.raises(Refusal, match="trained for gNB 'gnb' with round_trip"):
        Locator(training.model).locate(snapshot)


@pytest.fixture(scope="module")
def two_height_recordings(training_recording):
    high_recording = simulate_in_memory(
        replace(TRAINING_SCENARIO, seed=2, antenna_height_m=1.4, start_ns=TRAINING_SCENARIO.start_ns + 10**12)
    )
    return [replace(recording, odometry=None) for recording in (training_recording, high_recording)]


@pytest.fixture(scope="module")
def training_of_three_recordings(two_height_recordings, unseen_recording):
    """Train on two antenna heights, and on a recording whose reference is too short for a held-out segment."""
    reference = unseen_recording.reference
    short_reference = replace(reference, stamp_ns=reference.stamp_ns[:20], pose=reference.pose[:20])
    recordings = [*two_height_recordings, replace(unseen_recording, reference=short_reference)]
    with skip_fine_tuning():
        return train_site_model(recordings, load_model())


def test_recording_without_held_out_segment_is_accepted_with_longer_recordings(training_of_three_recordings):
    assert len(training_of_three_recordings.gnb_results["gnb"].sequences) == 3


def test_both_antenna_heights_are_covered(training_of_three_recordings, two_height_recordings):
    model = training_of_three_recordings.model

    for recording in two_height_recordings:
        assert np.mean([fix.site_trained for fix in locate_recording(model, recording)]) > 0.9


@skip_replay()
def test_tilted_panel_in_another_band_is_trained_from_a_reference():
    model = train_site_model([simulate_recording(PANEL_SCENARIO)], load_model()).model

    assert np.median(compute_errors_m(model, simulate_recording(PANEL_TEST_SCENARIO))) < 0.6


@skip_fine_tuning()
def test_tilted_panel_in_another_band_is_trained_from_odometry():
    model = train_site_model([replace(simulate_recording(PANEL_SCENARIO), reference=None)], load_model()).model

    assert np.median(compute_errors_m(model, simulate_recording(PANEL_TEST_SCENARIO))) < 0.6


@skip_fine_tuning()
def test_uncalibrated_array_is_trained_from_odometry():
    recording = simulate_in_memory(replace(TRAINING_SCENARIO, restart_at_s=0))

    result = train_site_model([replace(recording, reference=None)], load_model())

    assert 0 < result.model.gnb_models["gnb"].frame_uncertainty.rotation_std_rad < 0.1
    assert np.median(compute_errors_m(result.model, recording)) < 0.9  # 6° at the median range
    assert "not accuracy" in format_training_summary(result)


@pytest.fixture(scope="module")
def paper_training():
    """Train the paper's architecture on a reference, with a clock offset and without the gNB's pose."""
    recording = replace_gnb(simulate_recording(replace(TRAINING_SCENARIO, clock_offset_s=0.5)), pose_in_map=None)
    return train_site_model([recording], load_model(), Architecture.PAPER, training_scale=0.2)


def test_reference_gives_gnb_pose_and_clock_offset(paper_training):
    gnb = build_fitted_site(paper_training).get_gnb("gnb")

    np.testing.assert_allclose(gnb.pose_in_map, DEFAULT_GNB_IN_MAP, atol=0.2)
    assert gnb.clock_offset_s == pytest.approx(0.5, abs=0.1)


def test_paper_architecture_runs_in_the_locator(paper_training, unseen_recording):
    fixes = locate_recording(paper_training.model, unseen_recording)

    assert np.mean([fix.site_trained and np.isfinite(fix.position_m).all() for fix in fixes]) > 0.5


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        pytest.param({"pose_in_map": (2.0, 1.0, 0.8)}, "mounting", id="wrong_yaw"),
        pytest.param({"pose_in_map": (0.5, 2.0, 0.5)}, "mounting", id="wrong_position"),
        pytest.param({"height_m": 4.5}, "wrong mounting", id="wrong_height"),
        pytest.param({"clock_offset_s": 0.6}, r"0\.[56]\d? s", id="wrong_clock_offset"),
        pytest.param({"height_m": None}, "heights", id="missing_height"),
    ],
)
def test_wrong_site_file_is_rejected_with_its_cause(training_recording, changes, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        train_site_model([replace_gnb(training_recording, **changes)], load_model())


def test_mirrored_array_is_rejected(training_recording):
    with pytest.raises(Refusal, match="mirror"):
        train_site_model([mirror_array(training_recording)], load_model())


def test_recording_without_poses_is_rejected(training_recording):
    with pytest.raises(Refusal, match="no odometry"):
        train_site_model([replace(training_recording, reference=None, odometry=None)], load_model())


def test_parked_robot_is_rejected():
    recording = simulate_recording(replace(TEST_SCENARIO, park_at_s=0))

    with pytest.raises(Refusal, match="stood still"):
        train_site_model([replace(recording, reference=None)], load_model())


def test_gnb_restart_within_a_recording_is_rejected():
    recording = simulate_recording(replace(TEST_SCENARIO, restart_at_s=40))

    with pytest.raises(Refusal, match="chain phases change"):
        train_site_model([recording], load_model())
