"""Simulated sites with trained models, and replays through a locator, for the tests of the calibration monitor."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from training_runs import skip_label_validation, skip_replay

from nr_positioning import Fix, Locator
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.integrity.online_calibrator import OnlineCalibrator
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.site_training import train_site_model

RATE_HZ = 5
MIN_MISLEADING_ERROR_M = 1.0
MIN_MISLEADING_NEES = 13.8  # the 99.9% quantile of χ² with two degrees of freedom
MAX_MISLEADING_TIME_S = 3.0  # that a calibration fault may cause

LINEAR_RADIO = Radio.create_uniform(tone_count=408, tone_spacing_hz=240e3)
PANEL_RADIO = Radio.create_uniform(column_count=4, tone_count=136, tone_spacing_hz=720e3, row_count=2)
SITES = {
    "one_way": Scenario(radio=LINEAR_RADIO, rate_hz=RATE_HZ, snr_db=(6, 25)),
    "unknown": Scenario(radio=LINEAR_RADIO, rate_hz=RATE_HZ, snr_db=(6, 25), timing=Timing.UNKNOWN),
    "panel": Scenario(radio=PANEL_RADIO, rate_hz=RATE_HZ, snr_db=(10, 30), tilt_rad=0.2),
}


@dataclass(frozen=True)
class Replay:
    fixes: list[Fix]
    calibrator: OnlineCalibrator
    is_valid: np.ndarray  # [fixes]
    error_m: np.ndarray  # [fixes], infinite for an invalid fix
    misleading_time_s: float  # with valid fixes whose error is large and outside their covariance

    @property
    def event_messages(self):
        return [event.message for event in self.calibrator.events]


@skip_label_validation()
@skip_replay()
def train_model(recording):
    """Train a site model quickly: the monitor uses its multipath map and its manifold, and not its networks."""
    if recording.reference is not None:
        recording = replace(recording, odometry=None)  # skips its validation
    return train_site_model([recording], load_model(), training_scale=0.01).model


@cache
def get_site_model(site):
    """Return the model of `site`, a key of `SITES`, which is trained once per process."""
    return train_model(simulate_recording(replace(SITES[site], duration_s=500)))


def simulate_site(site, seed=3, duration_s=60, **scenario_fields):
    """Return a recording at `site` on another route than that of its training run."""
    return simulate_recording(replace(SITES[site], seed=seed, duration_s=duration_s, **scenario_fields))


def replay_recording(model, recording, stored_corrections=None):
    """Locate all snapshots of `recording` with `model`, and compare the fixes with the ground truth."""
    locator = Locator(model, stored_corrections=stored_corrections)
    fixes = list(locator.locate_all(recording.iterate_snapshots()))
    true_position_m = recording.compute_true_positions(np.array([fix.stamp_ns for fix in fixes]))
    offsets_m = np.array([fix.position_m[:2] for fix in fixes]) - true_position_m
    nees = [
        offset_m @ np.linalg.solve(fix.covariance_m2, offset_m) if fix.valid else 0
        for offset_m, fix in zip(offsets_m, fixes, strict=True)
    ]
    is_valid = np.array([fix.valid for fix in fixes])
    error_m = np.where(is_valid, np.linalg.norm(offsets_m, axis=1), np.inf)
    is_misleading = (error_m > MIN_MISLEADING_ERROR_M) & (np.array(nees) > MIN_MISLEADING_NEES)
    calibrator = locator.calibration_monitors["gnb"].online_calibrator
    return Replay(fixes, calibrator, is_valid, error_m, np.count_nonzero(is_misleading) / RATE_HZ)


@cache
def replay_site(site, **scenario_fields):
    """Replay a recording at `site` with its model. Tests with the same arguments get the same result."""
    return replay_recording(get_site_model(site), simulate_site(site, **scenario_fields))
