"""The README's table: errors in the map at a simulated site, which is commissioned without ground truth.

The gNB's pose has the errors of a tape measure and a compass. Training uses ten minutes of wheel odometry and the
Nav2 map, and the scores are those of another route.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer
from threadpoolctl import threadpool_limits

from benchmarks.scoring import compute_ground_truth, format_metrics
from nr_positioning.commissioning.occupancy_map import read_occupancy_map
from nr_positioning.core.fix import Fix
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import transform_points
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.locator import Locator, Method
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.simulation.site_survey import add_pose_errors, write_nav2_map
from nr_positioning.training.site_training import train_site_model
from nr_positioning.training.summary import build_fitted_site

TRAINING_DURATION_S = 600
TEST_DURATION_S = 300
WARM_UP_S = 30  # at the start of a recording; not scored
METRIC_NAMES = ("available", "p50_m", "p90_m", "inside_95", "misleading")


def commission_site(scenario: Scenario, effort: float) -> tuple[Model, Site]:
    """Train on `scenario` with `effort`, as `train --map` does. Return the model, and the site with the fitted pose."""
    recording = simulate_recording(scenario)
    recording = replace(recording, site=add_pose_errors(recording.site), reference=None)
    with TemporaryDirectory() as directory:
        map_path = Path(directory, "map.yaml")
        write_nav2_map(scenario.hall, map_path)
        occupancy_map = read_occupancy_map(map_path)
    result = train_site_model([recording], load_model(), training_scale=effort, occupancy_map=occupancy_map)
    return result.model, build_fitted_site(result) or recording.site


def print_metrics(name: str, fixes: Sequence[Fix], site: Site, recording: Recording) -> None:
    """Print the row `name`: the metrics of `fixes` after WARM_UP_S, which the gNB's pose in `site` puts in the map.

    `recording` has the ground truth and the gNB's true pose.
    """
    scored_fixes = [site.transform_fix_to_map(fix) for fix in fixes[round(WARM_UP_S * Scenario().rate_hz) :]]
    ground_truth = compute_ground_truth(recording, scored_fixes)
    true_gnb_pose = np.array(recording.site.get_gnb(recording.gnb).pose_in_map)
    ground_truth = replace(ground_truth, position_m=transform_points(true_gnb_pose, ground_truth.position_m))
    print(f"{name:26}  {format_metrics(scored_fixes, ground_truth, METRIC_NAMES)}", flush=True)


def compare_methods(scenario: Scenario, site_model: Model, fitted_site: Site) -> None:
    """Score MUSIC and the default model on `scenario`, and `site_model` and the tracker with `fitted_site`."""
    recording = simulate_recording(scenario)
    snapshots = list(recording.iterate_snapshots())
    for name, locator in {"MUSIC": Locator.load(method=Method.MUSIC), "default": Locator.load()}.items():
        fixes = list(locator.locate_all(snapshots))
        print_metrics(f"{scenario.timing}, {name}", fixes, add_pose_errors(recording.site), recording)

    fixes = list(Locator(site_model).locate_all(map(fitted_site.configure_snapshot, snapshots)))
    print_metrics(f"{scenario.timing}, site", fixes, fitted_site, recording)
    assert recording.odometry
    tracked_fixes = list(track_fixes(fixes, recording.odometry, fitted_site, site_model))
    print_metrics(f"{scenario.timing}, tracked", tracked_fixes, fitted_site, recording)


def main(seed: int = 7300, effort: float = 1.0) -> None:
    """Print the table for the array, site and routes of `seed`. `effort` is that of `train`."""
    threadpool_limits(1)
    for timing in (Timing.ONE_WAY, Timing.UNKNOWN):
        scenario = Scenario(duration_s=TEST_DURATION_S, seed=seed, site_seed=seed, timing=timing)
        training_scenario = replace(scenario, duration_s=TRAINING_DURATION_S, seed=seed + 1)
        site_model, fitted_site = commission_site(training_scenario, effort)
        compare_methods(scenario, site_model, fitted_site)


if __name__ == "__main__":
    typer.run(main)
