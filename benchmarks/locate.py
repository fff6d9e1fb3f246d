"""CPU time per snapshot on one core, against doa_py's MUSIC: single calls, batches, site models, a panel and a bag."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import typer
from doa_py.algorithm import music
from doa_py.arrays import UniformLinearArray
from threadpoolctl import threadpool_limits

from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.locator import Locator, Method
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.recordings.reader import read_snapshots
from nr_positioning.recordings.writer import write_recording
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.site_training import train_site_model

ROUND_COUNT = 9
MUSIC_GRID_POINTS_PER_DEG = 10
MUSIC_PATH_COUNT = 1  # the dimension of the signal subspace
BASELINE_NAME = "doa_py MUSIC, ±60°"
SCENARIO = Scenario(duration_s=30, seed=77, site_seed=77)
TRAINING_SCENARIO = replace(SCENARIO, duration_s=600, rate_hz=5, seed=78)

type Workload = Callable[[], object]


def create_music_estimator(radio: Radio, half_width_deg: float) -> Callable[[Snapshot], object]:
    """Create a function that estimates the AoA at `radio` in degrees, within ±`half_width_deg`, by doa_py's MUSIC."""
    array = UniformLinearArray(radio.shape[0], radio.antenna_spacing_m)
    grid_deg = np.linspace(-half_width_deg, half_width_deg, round(2 * half_width_deg * MUSIC_GRID_POINTS_PER_DEG) + 1)
    return lambda snapshot: grid_deg[music(snapshot.csi, MUSIC_PATH_COUNT, array, radio.carrier_hz, grid_deg).argmax()]


def create_workload(estimator: Callable[[Snapshot], object], snapshots: Sequence[Snapshot]) -> Workload:
    """Create a workload that calls `estimator` once for each of `snapshots`."""
    return lambda: list(map(estimator, snapshots))


def simulate_snapshots(scenario: Scenario) -> list[Snapshot]:
    """Simulate `scenario` in advance, so that the simulation is not timed."""
    return list(simulate_recording(scenario).iterate_snapshots())


def create_workloads(snapshots: Sequence[Snapshot], training_scale: float) -> dict[str, Workload]:
    """Create the functions to time, by name. Site models are trained with `training_scale`.

    A workload locates `snapshots`, or as many simulated for its own radio or timing. The first is the baseline.
    """
    default_model = load_model()
    radio = snapshots[0].radio
    assert radio is not None
    workloads = {
        BASELINE_NAME: create_workload(create_music_estimator(radio, half_width_deg=60), snapshots),
        "doa_py MUSIC, ±90°": create_workload(create_music_estimator(radio, half_width_deg=90), snapshots),
    }
    for method in Method:
        workloads[f"locate, {method}"] = create_workload(Locator(default_model, method).locate, snapshots)

    batch_locator = Locator(default_model)
    workloads["locate_all"] = lambda: list(batch_locator.locate_all(snapshots))

    panel_scenario = replace(SCENARIO, radio=Radio.create_uniform(row_count=2, polarisation_count=2))
    panel_snapshots = simulate_snapshots(panel_scenario)
    workloads["locate, 16 antennas"] = create_workload(Locator(default_model).locate, panel_snapshots)

    for timing in (Timing.ONE_WAY, Timing.UNKNOWN):
        recording = simulate_recording(replace(TRAINING_SCENARIO, timing=timing))
        site_model = train_site_model([recording], default_model, training_scale=training_scale).model
        site_snapshots = simulate_snapshots(replace(SCENARIO, timing=timing))
        workloads[f"site model, {timing}"] = create_workload(Locator(site_model).locate, site_snapshots)
    return workloads


def get_cpu_time_s() -> float:
    """Return the CPU time of this process and of its terminated children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure_cpu_time_s(workload: Workload) -> float:
    """Run `workload` and return its CPU time, including that of subprocesses."""
    start_s = get_cpu_time_s()
    workload()
    return get_cpu_time_s() - start_s


def measure_command_time_s(recording_duration_s: float) -> tuple[float, int]:
    """Run the `locate` command on a bag of `recording_duration_s`. Return its CPU time and the snapshot count."""
    recording = simulate_recording(replace(SCENARIO, duration_s=recording_duration_s))
    with tempfile.TemporaryDirectory() as directory:
        bag_path = Path(directory, "bag")
        write_recording(recording, bag_path)
        command = [sys.executable, "-m", "nr_positioning.cli", "locate", str(bag_path), "--out", f"{bag_path}.csv"]
        cpu_s = measure_cpu_time_s(partial(subprocess.run, command, check=True, capture_output=True))
    return cpu_s, recording.snapshot_count


def main(bag_s: float = 2000, effort: float = 0.1, recording: Path | None = None) -> None:
    """Print the CPU time per snapshot of each workload, as the median of interleaved rounds, and of `locate`.

    Each time is also given relative to the first workload, the baseline. The `locate` command runs on two bags, of
    `bag_s` seconds and a tenth of that. `effort` is the `training_scale` of the workloads' site models. A `recording`
    of a linear array replaces the simulated snapshots of the baseline and of the default model's workloads.
    """
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    threadpool_limits(1)
    snapshots = simulate_snapshots(SCENARIO)
    if recording:
        snapshots = list(islice(read_snapshots(recording), len(snapshots)))
    workloads = create_workloads(snapshots, effort)
    round_times_s = [list(map(measure_cpu_time_s, workloads.values())) for _ in range(ROUND_COUNT)]
    times_s = np.median(round_times_s, axis=0) / len(snapshots)
    for name, time_s in zip(workloads, times_s, strict=True):
        print(f"{name:22} {time_s * 1e6:5.0f} µs, {time_s / times_s[0]:.2f} times the first")

    for duration_s in (bag_s / 10, bag_s):
        command_s, snapshot_count = measure_command_time_s(duration_s)
        time_s = command_s / snapshot_count
        baseline_times_s = [measure_cpu_time_s(workloads[BASELINE_NAME]) for _ in range(ROUND_COUNT)]
        ratio = time_s / (np.median(baseline_times_s) / len(snapshots))
        print(f"a bag of {snapshot_count}, including startup: {time_s * 1e6:.0f} µs, {ratio:.2f} times the first")


if __name__ == "__main__":
    typer.run(main)
