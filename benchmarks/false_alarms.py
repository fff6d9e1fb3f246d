"""False alarms of the calibration monitor and of the tracker, in simulated runs without any fault."""

import math
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import typer
from threadpoolctl import threadpool_limits

from benchmarks.headline import TRAINING_DURATION_S, WARM_UP_S, commission_site, print_metrics
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.locator import Locator
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.localization.filter.protection_level import compute_protection_level
from nr_positioning.localization.filter.tracker import Tracker
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.site_training import train_site_model

ALERT_LIMIT_M = 1.0  # the default of the tracker node
# A quarter of the default radio's tones, with 6 dB more SNR, have the same bandwidth and energy, and are cheaper.
SCENARIO = Scenario(radio=Radio.create_uniform(tone_count=408, tone_spacing_hz=240e3), snr_db=(6, 31))
CASES = {
    "one_way": replace(SCENARIO, timing=Timing.ONE_WAY),
    "unknown": replace(SCENARIO, timing=Timing.UNKNOWN),
    "dense": replace(SCENARIO, timing=Timing.UNKNOWN, has_dense_multipath=True),
}


def report_false_alarms(name: str, scenario: Scenario, effort: float, track: bool) -> None:
    """Train at the site of `scenario` with `effort`, and print under `name` the alarms while `scenario` runs.

    Without `track`, only the calibration monitor runs. Training then uses the ground truth, which is faster.
    """
    training_scenario = replace(scenario, duration_s=TRAINING_DURATION_S, seed=scenario.seed + 1)
    recording = simulate_recording(scenario)
    if track:
        model, site = commission_site(training_scenario, effort)
    else:
        training_recording = replace(simulate_recording(training_scenario), odometry=None)
        model = train_site_model([training_recording], load_model(), training_scale=effort).model
        site = recording.site
    locator = Locator(model)
    fixes = list(locator.locate_all(replace(recording, site=site).iterate_snapshots()))
    print_metrics(name, fixes, site, recording)
    print("  invalid fixes:", dict(Counter(str(fix.reason) for fix in fixes if fix.reason)))
    for event in locator.calibration_monitors["gnb"].events:
        print(f"  calibration monitor at {(event.stamp_ns - scenario.start_ns) / 1e9:.0f} s: {event.message}")
    if not track:
        return

    assert recording.odometry
    tracker = Tracker(site, recording.ue_id, model)
    protection_levels_m = []  # in the map, and relative to the gNB
    exclusion_counts: Counter[str] = Counter()
    stale_area_count = 0
    start_s = time.process_time()
    for fix, stamp_ns, pose in zip(fixes, recording.odometry.stamp_ns.tolist(), recording.odometry.pose, strict=True):
        tracker.add_odometry(stamp_ns, pose)
        tracker.add_fix(fix)
        status = tracker.get_status()
        relative_level_m = compute_protection_level(tracker.estimate_relative_pose(stamp_ns))
        protection_levels_m.append((status.protection_level_m, relative_level_m))
        exclusion_counts.update(status.excluded_sources)
        stale_area_count = max(stale_area_count, sum(map(len, status.stale_areas_m.values())))
    load = (time.process_time() - start_s) / scenario.duration_s

    scored_levels_m = protection_levels_m[math.ceil(WARM_UP_S * scenario.rate_hz) :]
    localized_fraction, relative_fraction = np.mean(np.less(scored_levels_m, ALERT_LIMIT_M), axis=0)
    excluded_s = {source: count / scenario.rate_hz for source, count in exclusion_counts.items()}
    print(
        f"  tracker: localized {localized_fraction:.2%}, or {relative_fraction:.2%} with an exact pose_in_map; "
        f"seconds excluded {excluded_s}, stale areas {stale_area_count}, {load:.1%} of a core",
        flush=True,
    )


def main(seed: int = 7300, duration_s: float = 3600, effort: float = 0.1, only: str = "", track: bool = True) -> None:
    """Run each of CASES, or the one named `only`, for `duration_s` at the site of `seed`, trained with `effort`.

    `track` also runs the tracker.
    """
    threadpool_limits(1)
    for name in [only] if only else CASES:
        report_false_alarms(
            name, replace(CASES[name], duration_s=duration_s, seed=seed + 2, site_seed=seed), effort, track
        )


if __name__ == "__main__":
    typer.run(main)
