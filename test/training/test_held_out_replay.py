"""The replay of held-out segments through the tracker: the verdict that it gives, and the fallbacks that it selects."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from training_runs import simulate_in_memory, skip_fine_tuning, skip_label_validation

from nr_positioning import Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training import gnb_training, held_out_replay
from nr_positioning.training.site_training import Fallback, train_site_model
from nr_positioning.training.summary import format_training_assessment, format_training_summary

SCENARIO = Scenario(150, 5, radio=Radio.create_uniform(tone_count=136, tone_spacing_hz=720e3))


@skip_fine_tuning()
def train_quickly(recording):
    return train_site_model([recording], load_model())


def displace_tracked_poses(monkeypatch, is_affected):
    """Move the tracker's poses by 1.5 m with each site model for whose `GnbModel` `is_affected` is true."""
    track_fixes = held_out_replay.track_fixes

    def track_with_error(fixes, odometry, site, model):
        error_m = 1.5 if any(map(is_affected, model.gnb_models.values())) else 0
        return (replace(fix, position_m=fix.position_m + error_m) for fix in track_fixes(fixes, odometry, site, model))

    monkeypatch.setattr(held_out_replay, "track_fixes", track_with_error)


@pytest.fixture(scope="module")
def recording():
    return simulate_in_memory(SCENARIO)


@pytest.fixture(scope="module")
def training(recording):
    return train_quickly(recording)


def test_verdict_reports_the_tracker_with_both_models(training):
    metrics = training.site_replay.tracked.metrics

    verdict = format_training_assessment(training, [])

    assert training.fallback is Fallback.NONE
    assert metrics["p90_m"] < 0.3
    assert "the drive is enough" in verdict
    assert f"degraded for {training.site_replay.degraded_fraction:.0%} of the time" in verdict
    assert f"100% of the poses available, p90 {metrics['p90_m']:.2f} m" in verdict
    assert f"pretrained model: {training.pretrained_replay.tracked.format_metrics()}" in verdict


def test_training_run_is_not_called_enough_if_the_robot_would_mostly_be_degraded(training):
    training = replace(training, site_replay=training.site_replay._replace(degraded_fraction=0.55))

    verdict = format_training_assessment(training, [])

    assert "but the robot would mostly be degraded" in verdict
    assert "the drive is enough" not in verdict


@skip_label_validation()
def test_training_run_is_not_enough_if_the_odometry_is_left_handed(recording):
    left_handed_odometry = replace(recording.odometry, pose=recording.odometry.pose * [1, -1, -1])

    verdict = format_training_assessment(train_quickly(replace(recording, odometry=left_handed_odometry)), [])

    assert "not enough yet" in verdict
    assert "the odometry is mirrored" in verdict


def test_training_run_is_not_enough_if_the_tracker_does_not_localize(training):
    tracked = training.site_replay.tracked
    reason = np.where(np.arange(len(tracked.estimates)) % 2 == 0, "not_tracked", tracked.estimates.reason)
    tracked = replace(tracked, estimates=replace(tracked.estimates, reason=reason))

    training = replace(training, site_replay=training.site_replay._replace(tracked=tracked))

    assert "not enough yet" in format_training_assessment(training, [])
    assert "the tracker had a pose for only" in format_training_assessment(training, [])
    assert "not_tracked" in format_training_summary(training)


def test_training_run_is_not_enough_if_the_odometry_has_a_wrong_scale(recording):
    scaled_odometry = replace(recording.odometry, pose=recording.odometry.pose * [3, -3, -1])

    verdict = format_training_assessment(train_quickly(replace(recording, odometry=scaled_odometry)), [])

    assert "not enough yet" in verdict
    assert "check the odometry" in verdict


def test_improvement_is_recognized_although_both_p90_errors_are_infinite(training):
    def invalidate_fixes(replay):
        scored = replay.single_by_gnb["gnb"]
        reason = np.where(np.arange(len(scored.estimates)) % 5 == 0, "no_direct_path", scored.estimates.reason)
        single_by_gnb = {"gnb": replace(scored, estimates=replace(scored.estimates, reason=reason))}
        return replay._replace(single_by_gnb=single_by_gnb, tracked=None)

    shadowed_training = replace(
        training,
        pretrained_replay=invalidate_fixes(training.pretrained_replay),
        site_replay=invalidate_fixes(training.site_replay),
    )

    assert shadowed_training.site_replay.single_by_gnb["gnb"].metrics["p90_m"] == np.inf
    assert "no better" not in format_training_assessment(shadowed_training, [])
    assert "invalid after: 20" in format_training_summary(shadowed_training)


@skip_label_validation()
def test_tracker_gets_no_reflections_that_its_map_was_built_from(monkeypatch):
    track_fixes = held_out_replay.track_fixes
    fixes_by_replay = []

    def record_fixes(fixes, odometry, site, model):
        fixes_by_replay.append(list(fixes))
        return track_fixes(fixes_by_replay[-1], odometry, site, model)

    monkeypatch.setattr(held_out_replay, "track_fixes", record_fixes)

    training = train_quickly(simulate_recording(replace(SCENARIO, duration_s=100, timing=Timing.UNKNOWN)))

    has_reflections = [len(fix.paths.reflections) > 0 for fix in fixes_by_replay[1] if fix.paths]
    held_out_count = len(training.site_replay.single_by_gnb["gnb"].estimates)
    assert 0.9 * held_out_count < np.count_nonzero(has_reflections) <= held_out_count < len(has_reflections)


@skip_label_validation()
def test_multipath_map_that_misleads_the_tracker_is_omitted(recording, monkeypatch):
    displace_tracked_poses(monkeypatch, gnb_training.has_multipath_map)

    training = train_quickly(recording)

    assert not training.model.gnb_models["gnb"].multipath_maps
    assert training.site_replay.tracked.metrics["p90_m"] < 0.3
    assert "no multipath map" in format_training_summary(training)


@skip_label_validation()
def test_site_model_that_always_tracks_worse_is_rejected(recording, monkeypatch):
    displace_tracked_poses(monkeypatch, lambda _: True)

    with pytest.raises(Refusal, match="would track worse than the pretrained model"):
        train_quickly(recording)


@skip_label_validation()
def test_training_restores_process_wide_settings():
    recording = simulate_recording(replace(SCENARIO, duration_s=60))
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    random_state = torch.get_rng_state()

    with threadpool_limits(2):
        thread_pools = threadpool_info()
        train_site_model([replace(recording, odometry=None)], load_model(), training_scale=0.01)
        thread_counts = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        torch_thread_count = torch.get_num_threads()
    torch.set_num_threads(original_thread_count)

    assert [thread_counts[pool["filepath"]] for pool in thread_pools] == [pool["num_threads"] for pool in thread_pools]
    assert torch_thread_count == 2
    assert torch.equal(torch.get_rng_state(), random_state)
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # a denormal number
