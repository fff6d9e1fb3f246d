"""Time the commands that read a recording, on simulated bags of two lengths, each as a whole process."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from nr_positioning import read_snapshots

RATE_HZ = 10
LENGTH_RATIO = 10  # of the long bag to the short one
KIB_PER_MIB = 1024
TRAINING_EFFORT = 0.1
TRAINING_DURATION_S = 300  # of the run for the model that `update` and `calibrate` start from


class ResourceUsage(NamedTuple):
    """A command's CPU time and peak resident memory."""

    cpu_s: float
    peak_mib: float


def run_command(*arguments: object) -> ResourceUsage:
    """Run the command-line tool with `arguments` and return its resource usage. Exit if it fails."""
    command = [sys.executable, "-m", "nr_positioning.cli", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        sys.exit(f"failed: {' '.join(command)}")
    return ResourceUsage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / KIB_PER_MIB)


def list_commands(bag_path: Path, model_path: Path) -> dict[str, list[object]]:
    """Return the arguments of each command for `bag_path`, by name. Those that need a site model use `model_path`."""
    return {
        "locate": ["locate", bag_path, "--out", f"{bag_path}.csv"],
        "locate --track": ["locate", bag_path, "--track", "--out", f"{bag_path}.csv"],
        "evaluate": ["evaluate", bag_path, "--out", f"{bag_path}.report"],
        "convert": ["convert", bag_path, f"{bag_path}.npz"],
        "train": ["train", bag_path, "--effort", TRAINING_EFFORT, "--out", f"{bag_path}.model"],
        "update": ["update", bag_path, "--model", model_path, "--out", f"{bag_path}.updated.model"],
        "calibrate": ["calibrate", bag_path, "--model", model_path, "--out", f"{bag_path}.calibrated.model"],
    }


def measure_read_time_us(bag_path: Path) -> float:
    """Measure the CPU time to read a snapshot from `bag_path`, excluding the first, which also loads libraries."""
    snapshots = read_snapshots(bag_path)
    next(snapshots)
    start_s = time.process_time()
    snapshot_count = sum(1 for _ in snapshots)
    return (time.process_time() - start_s) / snapshot_count * 1e6


def main() -> None:
    """Print each command's usage on both bags, and the marginal CPU time per snapshot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--duration-s", type=float, default=100, help=f"of the short bag; the long bag is {LENGTH_RATIO} times longer"
    )
    short_duration_s = parser.parse_args().duration_s
    long_duration_s = LENGTH_RATIO * short_duration_s
    additional_snapshot_count = (long_duration_s - short_duration_s) * RATE_HZ
    with TemporaryDirectory() as directory:
        short_bag = Path(directory, "short")
        long_bag = Path(directory, "long")
        training_bag = Path(directory, "training")
        model_path = Path(directory, "site.model")
        run_command("simulate", short_bag, "--duration-s", short_duration_s, "--rate-hz", RATE_HZ, "--seed", 1)
        run_command("simulate", long_bag, "--duration-s", long_duration_s, "--rate-hz", RATE_HZ, "--seed", 2)
        run_command("simulate", training_bag, "--duration-s", TRAINING_DURATION_S)
        # This also fills Numba's cache.
        run_command("train", training_bag, "--effort", TRAINING_EFFORT, "--out", model_path)
        long_commands = list_commands(long_bag, model_path)
        for name, arguments in list_commands(short_bag, model_path).items():
            short_usage = run_command(*arguments)
            long_usage = run_command(*long_commands[name])
            marginal_us = (long_usage.cpu_s - short_usage.cpu_s) / additional_snapshot_count * 1e6
            usages = "; ".join(f"{usage.cpu_s:.1f} s, {usage.peak_mib:.0f} MiB" for usage in (short_usage, long_usage))
            print(f"{name}: {usages}; {marginal_us:.0f} us per additional snapshot")
        print(f"reading a snapshot: {measure_read_time_us(long_bag):.0f} us")


if __name__ == "__main__":
    main()
