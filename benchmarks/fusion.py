"""Fuse recordings in robot_localization's ekf_node, and score its output as it was published.

make benchmark-fusion OPTIONS="[--drive RECORDING MODEL]... [--simulated DIRECTORY] [--only PATTERN]"
"""

import argparse
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np

from benchmarks.fusion_harness import (
    FusionHarness,
    create_fix_events,
    create_initial_pose_event,
    create_odometry_events,
)
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses, invert_pose, transform_points
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.locator import Locator
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.evaluation.metrics import CHI2_95
from nr_positioning.localization.ekf_adapter.ekf_state import EkfState
from nr_positioning.recordings.reader import open_recording
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import DEFAULT_GNB_IN_MAP, simulate_recording
from nr_positioning.site_file import dump_site

CHI2_99 = 9.210  # the 99% quantile of χ² with two degrees of freedom
FIX_RATE_HZ = 10  # of the recordings
FIX_PERIOD_NS = 10**9 // FIX_RATE_HZ
UPSAMPLING_FACTOR = 10
PARK_AT_S = 60
PARKED_DURATION_S = 300
RESTART_AT_S = 60
TRAINING_DURATION_S = 600
HEADING_ALIGNMENT_DISTANCE_M = 3.0
SCENARIO = Scenario(duration_s=200, seed=2, antenna_in_base=(0.4, 0.0))


@dataclass(frozen=True, eq=False)
class FusionInput:
    """The fixes and the odometry of one recording, with its ground truth."""

    site: Site
    fixes: Sequence[Fix]
    odometry: Trajectory
    ground_truth: Trajectory  # the base's pose in the map at each fix
    model_path: Path | None

    @classmethod
    def from_recording(cls, recording: Recording, model_path: Path | None) -> Self:
        """Locate the snapshots of `recording` with the model at `model_path`, or with the default model."""
        fixes = list(Locator.load(model_path).locate_all(recording.iterate_snapshots()))
        site = recording.site
        stamp_ns = np.array([fix.stamp_ns for fix in fixes])
        assert recording.odometry, "the recording has no odometry"
        if recording.reference:
            ground_truth = Trajectory(stamp_ns, recording.reference.interpolate_pose(stamp_ns))
            return cls(site, fixes, recording.odometry, ground_truth, model_path)

        # The exchange format has only positions in the gNB frame, so the gNB's pose in the map is arbitrary.
        assert recording.position_m is not None, "the recording has no ground truth"
        assert not any(site.robot.antenna_in_base), "without true headings, antenna_in_base must be zero"
        gnb = replace(site.get_gnb(recording.gnb), pose_in_map=DEFAULT_GNB_IN_MAP)
        site = replace(site, gnbs={recording.gnb: gnb})
        position_m = transform_points(np.array(DEFAULT_GNB_IN_MAP), recording.position_m[:, :2])
        yaw_rad = estimate_yaw(position_m, recording.odometry.interpolate_pose(stamp_ns))
        return cls(site, fixes, recording.odometry, Trajectory(stamp_ns, np.c_[position_m, yaw_rad]), model_path)

    def compute_antenna_positions(self, base_pose: FloatArray) -> FloatArray:
        """Compute the antenna's positions in the gNB frame, [..., 2] in m, from `base_pose` in the map, [..., 3]."""
        gnb_in_map = np.array(self.site.get_gnb(self.fixes[0].gnb).pose_in_map)
        base_in_gnb = compose_poses(invert_pose(gnb_in_map), base_pose)
        return transform_points(base_in_gnb, np.array(self.site.robot.antenna_in_base))

    def upsample_fixes(self) -> Self:
        """Upsample from 10 Hz to 100 Hz in the worst case: each fix's AoA and range errors persist for ten fixes."""
        offset_ns = np.arange(UPSAMPLING_FACTOR) * (FIX_PERIOD_NS // UPSAMPLING_FACTOR)
        stamp_ns = (self.ground_truth.stamp_ns[:-1, None] + offset_ns).ravel()
        true_pose = self.ground_truth.interpolate_pose(stamp_ns)
        mounting = self.site.get_mounting(self.fixes[0].gnb)
        assert mounting, "the recording has no antenna heights"

        # [original fixes, UPSAMPLING_FACTOR, 2] true AoA and range, and their change since the original fix
        true_measurements = np.stack(mounting.compute_angle_and_range(self.compute_antenna_positions(true_pose)), -1)
        true_measurements = true_measurements.reshape(-1, UPSAMPLING_FACTOR, 2)
        changes = true_measurements - true_measurements[:, :1]
        fixes = []
        for index, (angle_change_rad, range_change_m) in enumerate(changes.reshape(-1, 2)):
            fix = self.fixes[index // UPSAMPLING_FACTOR]
            angle_rad = fix.angle_rad + angle_change_rad
            range_m = fix.range_m + range_change_m
            position_m = np.append(mounting.compute_position(angle_rad, range_m), mounting.ue_z_m)
            fixes.append(
                replace(fix, stamp_ns=int(stamp_ns[index]), angle_rad=angle_rad, range_m=range_m, position_m=position_m)
            )
        return replace(self, fixes=fixes, ground_truth=Trajectory(stamp_ns, true_pose))

    def park_robot(self, start_index: int) -> Self:
        """Stop the robot at the first valid fix from `start_index` on, and repeat that fix for PARKED_DURATION_S.

        This is the worst case of standing still, because one fix's error persists throughout.
        """
        last_index = next(index for index in range(start_index, len(self.fixes)) if self.fixes[index].valid)
        moving_ns = self.ground_truth.stamp_ns[: last_index + 1]
        parked_ns = moving_ns[-1] + np.arange(1, PARKED_DURATION_S * FIX_RATE_HZ + 1) * FIX_PERIOD_NS
        stamp_ns = np.r_[moving_ns, parked_ns]
        source_indices = np.minimum(np.arange(len(stamp_ns)), last_index)
        fixes = [
            replace(self.fixes[index], stamp_ns=int(fix_stamp_ns))
            for index, fix_stamp_ns in zip(source_indices, stamp_ns, strict=True)
        ]
        return replace(
            self,
            fixes=fixes,
            odometry=Trajectory(stamp_ns, self.odometry.interpolate_pose(stamp_ns[source_indices])),
            ground_truth=Trajectory(stamp_ns, self.ground_truth.pose[source_indices]),
        )


class Case(NamedTuple):
    """One row of the table. Its input is created only if the row is selected."""

    name: str
    create_input: Callable[[], FusionInput]
    use_tracker: bool = False


def estimate_yaw(position_m: FloatArray, odometry_pose: FloatArray) -> FloatArray:
    """Estimate the yaw in the map, [fixes] in rad, by rotating `odometry_pose`, [fixes, 3], onto `position_m`.

    The rotation is fitted over the first HEADING_ALIGNMENT_DISTANCE_M of displacement.
    """
    # The product with [1, 1j] converts (x, y) to x + j y.
    true_displacement_m = (position_m - position_m[0]) @ [1, 1j]
    odometry_displacement_m = (odometry_pose[:, :2] - odometry_pose[0, :2]) @ [1, 1j]
    fitted_count = np.argmax(abs(true_displacement_m) > HEADING_ALIGNMENT_DISTANCE_M)
    rotation_rad = np.angle(np.vdot(odometry_displacement_m[:fitted_count], true_displacement_m[:fitted_count]))
    return np.asarray(odometry_pose[:, 2] + rotation_rad)


def run_filter(inputs: FusionInput, use_tracker: bool) -> tuple[list[EkfState], list[EkfState]]:
    """Replay `inputs` through ekf_node, and return its states of the base in the map, and the tracker's.

    The filter follows the tracker if `use_tracker`. Otherwise it starts at the true pose, and fuses the fixes.
    """
    events = create_odometry_events(inputs.odometry) + create_fix_events(inputs.fixes)
    if not use_tracker:
        events.append(create_initial_pose_event(events[0].arrival_ns, inputs.ground_truth.pose[0]))
    with TemporaryDirectory() as directory:
        site_path = Path(directory, "site.yaml")
        site_path.write_text(dump_site(inputs.site))
        with FusionHarness(site_path, use_tracker, inputs.model_path) as harness:
            return harness.replay_events(events), harness.tracked_poses


def compute_position_errors(outputs: Sequence[EkfState], ground_truth: Trajectory) -> tuple[FloatArray, FloatArray]:
    """Compute the position error in m and its NEES, eᵀ P⁻¹ e, for those `outputs` that `ground_truth` covers."""
    true_pose = ground_truth.interpolate_pose(np.array([output.stamp_ns for output in outputs]))
    pose_error = np.array([output.pose for output in outputs]) - true_pose
    has_ground_truth = np.isfinite(pose_error[:, 0])
    error_m = pose_error[has_ground_truth, :2]
    covariance_m2 = np.array([output.covariance[:2, :2] for output in outputs])[has_ground_truth]
    return np.hypot(*error_m.T), np.einsum("ni,nij,nj->n", error_m, np.linalg.inv(covariance_m2), error_m)


def run_case(case: Case) -> None:
    """Run `case` and print its table row.

    The columns are the p90 position error in m of all fixes, where an invalid fix counts as infinite, of the valid
    fixes and of the tracker; the p90 and the maximum of the fused error in m; the fraction of the fused poses whose 95%
    ellipse contains the true position; the NEES of the last one; and the time in s until the filter's first output.
    """
    inputs = case.create_input()
    outputs, tracked_poses = run_filter(inputs, case.use_tracker)
    tracked_error_m = compute_position_errors(tracked_poses, inputs.ground_truth)[0] if tracked_poses else np.nan
    fused_error_m, nees = compute_position_errors(outputs, inputs.ground_truth)
    fix_position_m = np.array([fix.position_m[:2] for fix in inputs.fixes])
    true_position_m = inputs.compute_antenna_positions(inputs.ground_truth.pose)
    fix_error_m = np.hypot(*(fix_position_m - true_position_m).T)
    is_valid = np.array([fix.valid for fix in inputs.fixes])
    # The method "higher" avoids interpolation, which gives NaN between infinite errors.
    all_fixes_p90_m = np.quantile(np.where(is_valid, fix_error_m, np.inf), 0.9, method="higher")
    start_delay_s = (outputs[0].stamp_ns - inputs.ground_truth.stamp_ns[0]) / 1e9
    print(
        f"| {case.name} | {all_fixes_p90_m:.3f} | {np.quantile(fix_error_m[is_valid], 0.9):.3f} "
        f"| {np.quantile(tracked_error_m, 0.9):.3f} | {np.quantile(fused_error_m, 0.9):.3f} "
        f"| {fused_error_m.max():.2f} | {np.mean(nees <= CHI2_95):.3f} | {nees[-1]:.1f} | {start_delay_s:.1f} |",
        flush=True,
    )


def prepare_site_model(model_directory: Path, timing: Timing) -> Path:
    """Return the path of the site model for `timing` in `model_directory`, training it on another route if missing."""
    from nr_positioning.training.site_training import train_site_model  # imports torch

    model_path = model_directory / f"{timing}.model"
    if not model_path.exists():
        model_directory.mkdir(parents=True, exist_ok=True)
        recording = simulate_recording(replace(SCENARIO, timing=timing, duration_s=TRAINING_DURATION_S, seed=1))
        save_model(train_site_model([recording], load_model()).model, model_path)
    return model_path


def inject_gnb_restart(recording: Recording) -> Recording:
    """Return `recording` with random RF chain phases after RESTART_AT_S."""
    first_snapshot = next(recording.read_raw_snapshots())
    phase_cycles = np.random.default_rng(0).random((len(first_snapshot.csi), 1))
    chain_gain = np.exp(2j * np.pi * phase_cycles).astype(np.complex64)
    restart_ns = first_snapshot.stamp_ns + RESTART_AT_S * 10**9

    def read_raw_snapshots() -> Iterator[Snapshot]:
        """Yield the original snapshots, with the new phases after the restart."""
        for snapshot in recording.read_raw_snapshots():
            yield replace(snapshot, csi=snapshot.csi * chain_gain) if snapshot.stamp_ns > restart_ns else snapshot

    return replace(recording, read_raw_snapshots=read_raw_snapshots)


def generate_recorded_cases(recording_path: Path, model_path: Path) -> Iterator[Case]:
    """Yield the cases for the 10 Hz recording at `recording_path`, with the site model at `model_path`."""
    recording = open_recording(recording_path)
    name = recording_path.stem
    get_input = cache(lambda: FusionInput.from_recording(recording, model_path))
    yield Case(f"{name}, 10 Hz", get_input)
    yield Case(f"{name}, 100 Hz", lambda: get_input().upsample_fixes())
    yield Case(f"{name}, with the tracker", get_input, use_tracker=True)
    yield Case(
        f"{name}, with the tracker, gNB restart",
        lambda: FusionInput.from_recording(inject_gnb_restart(recording), model_path),
        use_tracker=True,
    )
    if next(recording.read_raw_snapshots()).timing is Timing.UNKNOWN:
        yield Case(
            f"{name}, default model, parked",
            lambda: FusionInput.from_recording(recording, None).park_robot(PARK_AT_S * FIX_RATE_HZ),
        )


def generate_simulated_cases(model_directory: Path) -> Iterator[Case]:
    """Yield the cases of the simulated site, whose models are cached in `model_directory`."""

    def create_input(timing: Timing, rate_hz: float = FIX_RATE_HZ) -> FusionInput:
        """Simulate SCENARIO with `timing` at `rate_hz`, and locate it with the site model for that timing."""
        recording = simulate_recording(replace(SCENARIO, timing=timing, rate_hz=rate_hz))
        return FusionInput.from_recording(recording, prepare_site_model(model_directory, timing))

    for timing in (Timing.ONE_WAY, Timing.UNKNOWN):
        yield Case(f"simulated {timing}, 10 Hz", partial(create_input, timing))
        yield Case(f"simulated {timing}, 100 Hz", partial(create_input, timing, rate_hz=100))
        yield Case(f"simulated {timing}, with the tracker", partial(create_input, timing), use_tracker=True)
    parked = replace(SCENARIO, timing=Timing.UNKNOWN, park_at_s=PARK_AT_S, duration_s=PARK_AT_S + PARKED_DURATION_S)
    yield Case(
        "simulated unknown, default model, parked", lambda: FusionInput.from_recording(simulate_recording(parked), None)
    )


def main() -> None:
    """Run the cases that the command line selects, and print a table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drive", nargs=2, type=Path, action="append", default=[], metavar=("RECORDING", "MODEL"))
    parser.add_argument("--simulated", type=Path, metavar="DIRECTORY", help="cache for the simulated site's models")
    parser.add_argument("--only", default="", metavar="PATTERN", help="regular expression that selects cases by name")
    arguments = parser.parse_args()
    case_groups = [generate_recorded_cases(*paths) for paths in arguments.drive]
    if arguments.simulated or not case_groups:
        case_groups.append(generate_simulated_cases(arguments.simulated or Path("out/fusion")))
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    print("| Case | raw p90 | of valid fixes | tracked p90 | fused p90 | max | inside_95 ", end="")
    print(f"| last χ² (99%: {CHI2_99}) | start, s |")
    for case in chain(*case_groups):
        if re.search(arguments.only, case.name):
            run_case(case)


if __name__ == "__main__":
    main()
