"""The fit of the calibration monitor's limits and evidence weights, and the monitor with a fitted profile."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from monitored_sites import get_site_model, replay_recording, simulate_site, train_model

from nr_positioning import Locator, Refusal
from nr_positioning.core.error_budget import CalibrationConfidence
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.estimation.model.monitor_profile import ArrayChange, EvidenceWeights
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.calibration import monitor_fit
from nr_positioning.training.calibration.monitor_fit import describe_undetectable_changes
from nr_positioning.training.recalibration import recalibrate_model
from nr_positioning.training.sequences import read_training_sequences

NARROW_SITE = Scenario(
    radio=Radio.create_uniform(5.3e9, column_count=3, tone_count=30, tone_spacing_hz=667e3),
    rate_hz=5,
    snr_db=(15, 30),
    timing=Timing.UNKNOWN,
    has_dense_multipath=True,
)


@cache
def get_narrow_model():
    return train_model(simulate_recording(replace(NARROW_SITE, duration_s=400)))


def create_log_odds(mean, std, correlation_updates=1):
    """Return the Gaussian log-odds of one source, [1, updates, 1], that are constant for `correlation_updates`."""
    values = np.random.default_rng(0).normal(mean, std, 6000 // correlation_updates)
    return np.repeat(values, correlation_updates)[None, :, None]


def test_limit_is_quantile_of_exponential_statistic():
    values = np.random.default_rng(0).exponential(2.0, 2000)

    assert monitor_fit._fit_limit(values) == pytest.approx(-2.0 * np.log(1e-3), rel=0.1)


def test_source_that_tells_nothing_gets_no_weight_and_does_not_stop_other_source():
    useful = create_log_odds(-0.2, 0.3)
    useless = create_log_odds(0.01, 0.3)[:, ::-1]

    assert monitor_fit._fit_weights(np.vstack([useful, useless])).weights == (1, 0)
    assert monitor_fit._fit_weights(np.vstack([useless, useful])).weights == (0, 2)
    assert monitor_fit._fit_weights(np.vstack([useless, useless])).weights == (0, 0)


def test_correlated_source_gets_lower_weight():
    """Sums of n equal values with mean -m and std s are a consistent log-likelihood at the weight 2 m / (n s²)."""
    log_odds = create_log_odds(-1.0, 1.0, correlation_updates=10)

    weights = monitor_fit._fit_weights(np.vstack([log_odds, 0 * log_odds])).weights

    assert 0.1 <= weights.reflections <= 0.25


@pytest.mark.parametrize("site", ["one_way", "unknown"])
def test_all_changes_are_detectable_with_wide_band(site):
    assert list(describe_undetectable_changes(get_site_model(site).gnb_models["gnb"])) == []


def test_fixes_of_narrow_radio_stay_usable():
    model = get_narrow_model()

    replay = replay_recording(model, simulate_recording(replace(NARROW_SITE, seed=3, duration_s=60)))

    (message,) = describe_undetectable_changes(model.gnb_models["gnb"])
    assert "a rotated or moved gNB" in message
    assert replay.event_messages == ["confirmed"]
    budgets = [fix.error_budget for fix in replay.fixes[150:] if fix.valid]
    assert len(budgets) > 100
    assert all(budget.calibration_confidence <= CalibrationConfidence.CONFIRMED for budget in budgets)


def test_no_change_is_detectable_after_survey_without_motion():
    gnb_model = get_site_model("one_way").gnb_models["gnb"]
    (sequence,) = read_training_sequences([simulate_site("one_way", duration_s=30)], gnb_model.pretrained)
    grid_position_m = np.array([[5.0 + index // 10, 1.0] for index in range(len(sequence))])

    profile = monitor_fit.fit_monitor_profile(gnb_model, [replace(sequence, position_m=grid_position_m)])

    assert profile.undetectable_changes == set(ArrayChange) - {ArrayChange.PHASE_GRADIENT_Z}  # the array is linear


def test_profile_survives_model_file(tmp_path):
    model = get_narrow_model()

    save_model(model, tmp_path / "site.model")

    loaded_model = load_model(tmp_path / "site.model")
    assert vars(loaded_model.gnb_models["gnb"].monitor_profile) == vars(model.gnb_models["gnb"].monitor_profile)
    assert loaded_model.id == model.id


def test_restart_is_never_guessed_without_evidence_and_is_calibrated_from_labels():
    gnb_model = get_site_model("one_way").gnb_models["gnb"]
    profile = replace(gnb_model.monitor_profile, weights=dict.fromkeys(ArrayChange, EvidenceWeights(0, 0)))
    model = Model.from_gnb_models([replace(gnb_model, monitor_profile=profile)])
    recording = simulate_site("one_way", restart_at_s=0, restart_seed=4, duration_s=40)

    reasons = {fix.reason for fix in Locator(model).locate_all(recording.iterate_snapshots())}
    calibrated_model, _ = recalibrate_model(recording, model)

    assert model.id != get_site_model("one_way").id
    assert Reason.PHASES_CHANGED in reasons
    assert None not in reasons
    assert np.median(replay_recording(calibrated_model, recording).error_m) < 0.3
    with pytest.raises(Refusal, match="true positions"):
        recalibrate_model(replace(recording, reference=None, position_m=None), model)
