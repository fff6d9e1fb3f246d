"""`make demo`: commission a simulated site, track a robot live through a gNB restart, and evaluate the recording."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import rclpy
from ament_index_python import get_package_prefix
from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from nr_positioning_msgs.msg import Fix
from rclpy.signals import SignalHandlerOptions
from tqdm import tqdm

from nr_positioning.core.fix import Reason
from nr_positioning.ros.common.conversions import get_stamp_ns
from nr_positioning.ros.common.input_timeout import InputTimeout

# The demo's scenario. All values are assumed.
ENVIRONMENT = "warehouse"
TIMING = "unknown"
TRAINING_DURATION_S = 600
TRAINING_RATE_HZ = 2.5
TRAINING_EFFORT = 0.02  # `train --effort`; far below the default, to keep the demo short
LIVE_DURATION_S = 60
LIVE_RATE_HZ = 10
GNB_RESTART_TIME_S = 30
CONVERGENCE_TIME_S = 10  # excluded from the evaluation

SIMULATOR_TIMEOUT_S = 90  # Without ground truth messages. Assumed: it includes the nodes' start-up and discovery.
SPIN_TIMEOUT_S = 0.2  # The longest time between two checks of the nodes' processes. Assumed.
QOS_DEPTH = 100  # Assumed.
DOMAIN_IDS = range(20, 100)  # Assumed: excludes the low ids that robots commonly use.
INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT  # the shell's convention
INSTALL_PREFIX = Path(get_package_prefix("nr_positioning"))


class ProgressReporter:
    """Shows the tracker's error in `progress_bar`, and prints a line for each event of the live run."""

    def __init__(self, progress_bar: "tqdm[Any]") -> None:
        self.has_localized = False
        self.has_recalibrated = False
        self.simulator_timeout = InputTimeout(SIMULATOR_TIMEOUT_S)
        self.simulator_timeout.record_input()  # the timeout starts now
        self._progress_bar = progress_bar
        self._ground_truth_by_stamp: dict[int, PoseStamped] = {}
        self._last_fix_reason = ""
        self._has_detected_restart = False
        self.node = rclpy.create_node("demo")
        self.node.create_subscription(PoseStamped, "sim/reference", self._handle_ground_truth, QOS_DEPTH)
        self.node.create_subscription(PoseWithCovarianceStamped, "sim/nr_tracked_pose", self._handle_pose, QOS_DEPTH)
        self.node.create_subscription(Fix, "sim/nr_fix", self._handle_fix, QOS_DEPTH)

    def _handle_ground_truth(self, ground_truth: PoseStamped) -> None:
        """Store the `ground_truth` pose, and advance the progress bar."""
        self.simulator_timeout.record_input()
        self._ground_truth_by_stamp[get_stamp_ns(ground_truth)] = ground_truth
        step_count = len(self._ground_truth_by_stamp)
        self._progress_bar.n = step_count / LIVE_RATE_HZ  # not from the stamps: on a busy machine the simulator pauses
        self._progress_bar.update(0)
        if step_count == GNB_RESTART_TIME_S * LIVE_RATE_HZ:
            self._print_event("The gNB restarts, and every RF chain gets a random phase.")

    def _handle_pose(self, tracked_pose: PoseWithCovarianceStamped) -> None:
        """Report the first `tracked_pose`, and show each one's distance from the ground truth with the same stamp."""
        if not self.has_localized:
            self._print_event("The tracker has localized the robot.")
            self.has_localized = True
        if ground_truth := self._ground_truth_by_stamp.get(get_stamp_ns(tracked_pose)):
            estimated_position = tracked_pose.pose.pose.position
            true_position = ground_truth.pose.position
            error_m = math.hypot(estimated_position.x - true_position.x, estimated_position.y - true_position.y)
            description = f"tracked error {error_m:.2f} m; fix {self._last_fix_reason or 'valid'}"
            self._progress_bar.set_description_str(description, refresh=False)

    def _handle_fix(self, fix: Fix) -> None:
        """Report the first `fix` that is invalid because of the restart, and the first valid fix after it."""
        self._last_fix_reason = fix.reason
        if fix.reason == Reason.PHASES_CHANGED and not self._has_detected_restart:
            self._print_event("The reflections no longer match the site. Fixes are invalid; the tracker uses odometry.")
            self._has_detected_restart = True
        elif fix.valid and self._has_detected_restart and not self.has_recalibrated:
            self._print_event("The array has been recalibrated from the reflections. Fixes are valid again.")
            self.has_recalibrated = True

    def _print_event(self, text: str) -> None:
        """Print `text` above the progress bar, after the elapsed simulated time."""
        self._progress_bar.write(f"{self._progress_bar.n:4.0f} s  {text}")


def run_cli_command(*arguments: object) -> None:
    """Print and run `nr-positioning` with `arguments`. Exit if it fails."""
    print("$ nr-positioning", *arguments, flush=True)
    result = subprocess.run([INSTALL_PREFIX / "bin/nr-positioning", *map(str, arguments)], check=False)
    if result.returncode:
        sys.exit("The demo stopped, for the reason above.")


def start_node(stack: ExitStack, executable: str, **parameters: object) -> subprocess.Popen[bytes]:
    """Start the node `executable` with `parameters`. When `stack` closes, it interrupts the node and waits for it."""
    namespace = "/" if executable == "simulator" else "/sim"  # the simulator's topic names already start with sim/
    command = [str(INSTALL_PREFIX / "lib/nr_positioning" / executable), "--ros-args", "--log-level", "error"]
    command += ["-r", f"__ns:={namespace}"]
    for name, value in parameters.items():
        command += ["-p", f"{name}:={value}"]
    process = stack.enter_context(subprocess.Popen(command))
    stack.callback(process.send_signal, signal.SIGINT)
    return process


def run_live_simulation(site_path: str, model_path: str, bag_path: str) -> None:
    """Run the simulator and the nodes with `site_path` and `model_path`, and record to `bag_path`. Exit on failure."""
    with ExitStack() as stack:
        rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
        stack.callback(rclpy.shutdown)
        progress_bar = tqdm(
            total=LIVE_DURATION_S,
            bar_format="{n:4.0f} s |{bar:20}| {desc}",
            desc="searching",
            mininterval=1,
            miniters=0,
        )
        stack.enter_context(progress_bar)
        reporter = ProgressReporter(progress_bar)
        processes = [
            start_node(stack, "tracker", site=site_path, model=model_path),
            start_node(stack, "positioning", site=site_path, model=model_path),
            start_node(stack, "recorder", site=site_path, record=True, bag=bag_path),
        ]
        simulator = start_node(
            stack,
            "simulator",
            duration_s=LIVE_DURATION_S,
            rate_hz=LIVE_RATE_HZ,
            await_subscribers=2,  # positioning and the recorder
            hall=ENVIRONMENT,
            timing=TIMING,
            seed=1,
            restart_at_s=GNB_RESTART_TIME_S,
        )
        processes.append(simulator)
        while all(process.poll() is None for process in processes) and not reporter.simulator_timeout.has_expired():
            rclpy.spin_once(reporter.node, timeout_sec=SPIN_TIMEOUT_S)
        has_completed = simulator.poll() == 0 and reporter.has_localized

    if not has_completed or any(process.returncode for process in processes):
        sys.exit("The live run did not finish: a node failed, or DDS cannot connect the nodes on localhost.")
    if not reporter.has_recalibrated:
        print("The live run ended before the array was recalibrated.")


def main() -> None:
    """Run the demo in a new subdirectory of the directory that the first command-line argument names."""
    output_directory = Path(sys.argv[1]).absolute() / time.strftime("demo_%Y%m%d_%H%M%S")
    output_directory.mkdir(parents=True)
    os.chdir(output_directory)
    domain_id = DOMAIN_IDS[os.getpid() % len(DOMAIN_IDS)]  # so that concurrent demos are unlikely to share a domain
    os.environ.setdefault("ROS_DOMAIN_ID", str(domain_id))
    os.environ["ROS_HOME"] = str(output_directory)  # or the nodes would restore an earlier demo's correction
    os.environ["ROS_LOG_DIR"] = str(output_directory / "log")

    print("Everything is simulated: a warehouse, one gNB with four antennas, and a commercial UE.")
    print("The gNB's pose in the site file has the errors of a tape measure and a compass: 0.3 m and 2.5°.")
    print("\n1. A ten-minute run without ground truth trains a quick site model, and fits that pose to the map.")
    run_options = ("--hall", ENVIRONMENT, "--timing", TIMING, "--duration-s", TRAINING_DURATION_S)
    survey_options = ("--rate-hz", TRAINING_RATE_HZ, "--no-truth", "--pose-errors", "--map-out", "map.yaml")
    run_cli_command("simulate", "survey", *run_options, *survey_options)
    run_cli_command("train", "survey", "--map", "map.yaml", "--effort", TRAINING_EFFORT, "--out", "hall.model")

    print(f"\n2. A second run, of {LIVE_DURATION_S} s, goes live through the ROS 2 nodes.", flush=True)
    run_live_simulation("hall.site.yaml", "hall.model", "drive")

    print("\n3. Its bag is scored against the true poses in the map.")
    scoring_options = ("--track", "--skip-s", CONVERGENCE_TIME_S, "--map", "map.yaml")
    run_cli_command("evaluate", "drive", "--model", "hall.model", *scoring_options, "--out", "report")
    print(f"\nBag:     {output_directory}/drive")
    print(f"Plot:    {output_directory}/report/drive.png")
    print(f"Report:  {output_directory}/report/report.html")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)
