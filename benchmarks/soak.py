"""The nodes' memory over a long run with a site model, in which one snapshot in a hundred is malformed."""

import copy
import tempfile
import time
from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import typer
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Csi, Fix, Score
from rosgraph_msgs.msg import Clock

from benchmarks.harness import (
    CPU_CORES,
    INPUT_QUEUE_DEPTH,
    SITE_PATH,
    BenchmarkHarness,
    PinnedProcess,
    count_reliable_subscribers,
    open_harness,
    simulate_csi_messages,
)
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.ros.common.conversions import create_header, get_stamp_ns, set_pose
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.site_training import train_site_model

BURST_SIZE = 4  # snapshots per /clock message and per wait; larger bursts stall until DDS retransmits them
MAX_UNSCORED_COUNT = 200  # so that the recorder's queue of 256 does not overflow
START_NS = 10**18
STEP_NS = 10**8
NOISE_AMPLITUDE = 0.03  # relative to the CSI: -30 dB, below the simulated noise
WARM_UP_FRACTION = 0.1  # of the run, after which memory should stay constant
CORRUPTION_PERIOD_STEPS = 100
CORRUPTION_TYPE_COUNT = 6
MAX_RANDOM_CARRIER_HZ = 6e9
PRUNING_PERIOD_STEPS = 2000
PROGRESS_LINE_COUNT = 20
DIAGNOSTICS_WAIT_S = 2
TRAINING_SCENARIO = Scenario(duration_s=600, seed=1)
TRAINING_SCALE = 0.1


def add_noise(rng: np.random.Generator, original: Csi) -> Csi:
    """Return a copy of `original` with new noise from `rng`, so that the node does not reject it as repeated CSI."""
    message = copy.copy(original)
    iq = np.array(original.iq)
    iq += NOISE_AMPLITUDE * iq.std() * rng.standard_normal(len(iq), np.float32)
    message.iq = array("f", iq.tobytes())
    return message


def corrupt_message(rng: np.random.Generator, original: Csi) -> Csi:
    """Return a copy of `original` with one defect, which `rng` selects."""
    message = copy.copy(original)
    iq = np.array(original.iq)
    match rng.integers(CORRUPTION_TYPE_COUNT):
        case 0:  # one NaN
            iq[rng.integers(len(iq))] = np.nan
        case 1:  # no signal
            iq[:] = 0
        case 2:  # noise only
            iq = rng.normal(size=len(iq)).astype(np.float32)
        case 3:  # truncated
            iq = iq[: rng.integers(len(iq))]
        case 4:  # a wrong carrier
            message.carrier_hz = rng.uniform(0, MAX_RANDOM_CARRIER_HZ)
        case 5:  # a corrupt tone layout
            message.run_length = [int(rng.integers(2**32))]
    message.iq = array("f", iq.tobytes())
    return message


class InputPlayer:
    """Plays the default scenario forwards and backwards without end, as fast as the nodes in `harness` process it."""

    def __init__(self, harness: BenchmarkHarness) -> None:
        self.outcome_counts: Counter[str] = Counter()  # of the received fixes: "valid", or the reason
        self._harness = harness
        self._rng = np.random.default_rng(0)
        self._messages = simulate_csi_messages()
        recording = simulate_recording(Scenario())
        assert recording.odometry and recording.reference
        self._odometry_poses = recording.odometry.pose
        self._reference_poses = recording.reference.pose
        self._last_scored_step = 0
        self._clock_publisher = harness.node.create_publisher(Clock, "/clock", 1)
        self._csi_publisher = harness.node.create_publisher(Csi, "csi", INPUT_QUEUE_DEPTH)
        self._odometry_publisher = harness.node.create_publisher(Odometry, "odom", INPUT_QUEUE_DEPTH)
        self._reference_publisher = harness.node.create_publisher(PoseStamped, "reference", INPUT_QUEUE_DEPTH)
        harness.subscribe_to_topic(Fix, "nr_fix", self._count_fix)
        harness.subscribe_to_topic(Score, "score", self._record_score)

    def wait_for_subscribers(self) -> None:
        """Wait until both positioning and the recorder have subscribed to the CSI, and a node to the reference pose."""
        self._harness.wait_until(lambda: count_reliable_subscribers(self._harness.node, self._csi_publisher) == 2)
        self._harness.wait_until(self._reference_publisher.get_subscription_count)

    def publish_step(self, step: int) -> None:
        """Publish the odometry, reference pose and CSI of `step`.

        Before each burst of BURST_SIZE steps, wait for the nodes to catch up, and advance the clock to the burst's end.
        """
        last_index = len(self._messages) - 1
        index = abs((step + last_index) % (2 * last_index) - last_index)  # a triangle wave from 0 to last_index
        stamp_ns = START_NS + step * STEP_NS
        odometry = Odometry(header=create_header(stamp_ns, "odom"))
        set_pose(odometry.pose.pose, self._odometry_poses[index, :2], self._odometry_poses[index, 2])
        reference = PoseStamped(header=create_header(stamp_ns, "map"))
        set_pose(reference.pose, self._reference_poses[index, :2], self._reference_poses[index, 2])
        csi = add_noise(self._rng, self._messages[index])
        csi.header.stamp = odometry.header.stamp
        if (step + 1) % CORRUPTION_PERIOD_STEPS == 0:
            csi = corrupt_message(self._rng, csi)

        if step % BURST_SIZE == 0:
            self._harness.wait_until(lambda: self._is_backlog_small(step))
            self._clock_publisher.publish(Clock(clock=create_header(stamp_ns + BURST_SIZE * STEP_NS, "").stamp))
        self._odometry_publisher.publish(odometry)
        self._reference_publisher.publish(reference)
        self._csi_publisher.publish(csi)

    def _is_backlog_small(self, step: int) -> bool:
        """Return whether the received fixes and scores have caught up enough to publish `step` without a loss."""
        return step - self.outcome_counts.total() <= BURST_SIZE and step - self._last_scored_step <= MAX_UNSCORED_COUNT

    def _count_fix(self, fix: Fix) -> None:
        self.outcome_counts[fix.reason or "valid"] += 1

    def _record_score(self, score: Score) -> None:
        """Record the step that the stamp of `score` belongs to, which shows the recorder's progress."""
        self._last_scored_step = (get_stamp_ns(score) - START_NS) // STEP_NS


def start_nodes(
    harness: BenchmarkHarness, model_path: Path, bag_path: Path, use_tracker: bool
) -> dict[str, PinnedProcess]:
    """Start the nodes in `harness` with `model_path`, recording to `bag_path`. Return them by name.

    They are positioning and the recorder, and with `use_tracker` also the tracker and base_pose.
    """
    common: dict[str, Any] = {"cores": CPU_CORES, "site": SITE_PATH, "use_sim_time": True}
    nodes = {
        "positioning": harness.start_node("positioning", model=model_path, max_age_s=60, **common),
        "recorder": harness.start_node("recorder", record=True, bag=bag_path, split_mb=200, **common),
    }
    if use_tracker:
        nodes["tracker"] = harness.start_node("tracker", model=model_path, **common)
        nodes["base_pose"] = harness.start_node("base_pose", **common)
    return nodes


def delete_old_bag_files(bag_path: Path) -> None:
    """Delete all but the two newest files of the bag at `bag_path`, which would otherwise take gigabytes."""
    for path in sorted(bag_path.glob("*.db3"), key=lambda path: path.stat().st_mtime)[:-2]:
        path.unlink()


def main(snapshots: int = 100_000, tracking: bool = True) -> None:
    """Send `snapshots` snapshots at 10 Hz of simulated time. `tracking` adds the tracker and base_pose nodes."""
    with tempfile.TemporaryDirectory() as directory, open_harness() as harness:
        model_path = Path(directory, "site.model")
        bag_path = Path(directory, "bag")
        training_recording = simulate_recording(TRAINING_SCENARIO)
        training = train_site_model([training_recording], load_model(), training_scale=TRAINING_SCALE)
        save_model(training.model, model_path)
        player = InputPlayer(harness)
        nodes = start_nodes(harness, model_path, bag_path, tracking)
        harness.wait_until(lambda: len(harness.diagnostics) == len(nodes))
        player.wait_for_subscribers()

        start_s = time.perf_counter()
        baseline_mb = {}
        for step in range(snapshots):
            player.publish_step(step)
            if step == int(WARM_UP_FRACTION * snapshots):
                baseline_mb = {name: node.resident_mb for name, node in nodes.items()}
            if step > 0 and step % max(snapshots // PROGRESS_LINE_COUNT, 1) == 0:
                print(step, *(f"{name} {node.resident_mb:.1f} MB" for name, node in nodes.items()), flush=True)
            if step % PRUNING_PERIOD_STEPS == 0:
                delete_old_bag_files(bag_path)
        harness.wait_until(lambda: player.outcome_counts.total() == snapshots)
        elapsed_s = time.perf_counter() - start_s
        print(f"{snapshots} snapshots in {elapsed_s:.0f} s: {dict(player.outcome_counts.most_common())}")

        harness.spin_for(DIAGNOSTICS_WAIT_S)
        for name, node in nodes.items():
            growth = node.resident_mb / baseline_mb[name] - 1
            memory = f"{baseline_mb[name]:.1f} MB to {node.resident_mb:.1f} MB ({growth:+.1%})"
            print(f"{name:12} {memory}, {node.private_mb:.0f} MB private, {node.cpu_s:.0f} s of CPU")
        print("the calibration at the end: {calibration_gnb}".format(**harness.diagnostics["/positioning"]))
        print("the recorder wrote {written} messages and dropped {dropped}".format(**harness.diagnostics["/recorder"]))


if __name__ == "__main__":
    typer.run(main)
