"""Play a recording's fixes in real time through `ros2 launch` with fuse:=true, stop all input, and score the output.

make benchmark-fusion_launch OPTIONS="RECORDING MODEL [--duration-s SECONDS] [--rate RATE]"
"""

import argparse
import os
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import LocalizationStatus
from rclpy.executors import SingleThreadedExecutor
from tf2_msgs.msg import TFMessage

from benchmarks.agv_launch import extract_odom_in_map, launch_robot
from benchmarks.fusion import FusionInput, compute_position_errors
from benchmarks.fusion_harness import (
    CONNECTION_TIMEOUT_S,
    INPUT_MESSAGE_TYPES,
    LATENCY_NS,
    QUEUE_DEPTH,
    EventPlayer,
    MessageEvent,
    create_fix_events,
    create_odometry_events,
)
from nr_positioning.core.se2 import wrap_angle
from nr_positioning.evaluation.metrics import CHI2_95
from nr_positioning.recordings.reader import open_recording
from nr_positioning.ros.base_pose.ekf_client import parse_ekf_state
from nr_positioning.ros.common.conversions import create_tf_message, get_stamp_ns
from nr_positioning.site_file import dump_site

OUTPUT_MESSAGE_TYPES = {
    "fused/odometry": Odometry,
    "nr_tracked_pose": PoseWithCovarianceStamped,
    "nr_status": LocalizationStatus,
    "tf": TFMessage,
    "fused/diagnostics": DiagnosticArray,
}
CLOCK_PERIOD_NS = 16_666_667  # half the filter's period
SILENCE_NS = 8 * 10**9  # after the last input
SETTLING_NS = 15 * 10**9  # after the first output; the filter's rate diagnostics average over 10 s
LARGE_STEP_DEG = 2.0


def create_events(inputs: FusionInput, duration_s: float) -> list[MessageEvent]:
    """Create the fixes, the odometry and its tf for the first `duration_s` of `inputs`, in order of arrival."""
    events = create_odometry_events(inputs.odometry) + create_fix_events(inputs.fixes)
    for stamp_ns, pose in zip(inputs.odometry.stamp_ns.tolist(), inputs.odometry.pose, strict=True):
        events.append(MessageEvent(stamp_ns + LATENCY_NS, "tf", create_tf_message(stamp_ns, "odom", "base_link", pose)))
    events.sort(key=lambda event: event.arrival_ns)
    return [event for event in events if event.arrival_ns < events[0].arrival_ns + duration_s * 1e9]


def play_events(events: Sequence[MessageEvent], rate: float) -> dict[str, list[Any]]:
    """Publish `events` and then only the clock for SILENCE_NS, at `rate` times real time. Return outputs by topic."""
    node = rclpy.create_node("benchmark")
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    player = EventPlayer(node, INPUT_MESSAGE_TYPES | {"tf": TFMessage})
    outputs: dict[str, list[Any]] = defaultdict(list)
    for topic, message_type in OUTPUT_MESSAGE_TYPES.items():
        node.create_subscription(message_type, topic, outputs[topic].append, QUEUE_DEPTH)

    start_ns = events[0].arrival_ns
    deadline_s = time.monotonic() + 2 * CONNECTION_TIMEOUT_S
    while not (outputs["nr_status"] and node.count_publishers("fused/twist") and node.count_subscribers("fused/twist")):
        assert time.monotonic() < deadline_s, "the launched nodes did not connect"
        player.publish_clock(start_ns)
        executor.spin_once(timeout_sec=0.1)

    pending_events = deque(events)
    start_s = time.monotonic()
    for now_ns in range(start_ns, events[-1].arrival_ns + SILENCE_NS, CLOCK_PERIOD_NS):
        player.publish_clock(now_ns)
        player.publish_due_events(pending_events, now_ns)
        while (remaining_s := start_s + (now_ns + CLOCK_PERIOD_NS - start_ns) / 1e9 / rate - time.monotonic()) > 0:
            executor.spin_once(timeout_sec=remaining_s)
    return outputs


def print_scores(outputs: dict[str, list[Any]], inputs: FusionInput, end_ns: int) -> None:
    """Print the accuracy of `outputs` against `inputs`, and what was published after the inputs ended at `end_ns`."""
    for topic in ("nr_tracked_pose", "fused/odometry"):
        states = [state for state in map(parse_ekf_state, outputs[topic]) if state]
        error_m, nees = compute_position_errors(states, inputs.ground_truth)
        print(
            f"{topic}: {len(states)} poses, p90 {np.quantile(error_m, 0.9):.3f} m, max {error_m.max():.2f} m, "
            f"inside_95 {np.mean(nees <= CHI2_95):.3f}, mean NEES {nees.mean():.2f}, "
            f"last stamp {(states[-1].stamp_ns - end_ns) / 1e9:+.2f} s from the last input"
        )

    odom_in_map = extract_odom_in_map(outputs["tf"])
    step_deg = np.degrees(abs(wrap_angle(np.diff(odom_in_map.pose[:, 2]))))
    print(
        f"map to odom: {len(step_deg)} steps, {np.mean(step_deg > LARGE_STEP_DEG):.1%} over {LARGE_STEP_DEG}°, "
        f"max {step_deg.max():.1f}°, last stamp {(odom_in_map.stamp_ns[-1] - end_ns) / 1e9:+.2f} s from the last input"
    )

    settled_ns = get_stamp_ns(outputs["fused/odometry"][0]) + SETTLING_NS
    reports = [message for message in outputs["fused/diagnostics"] if settled_ns < get_stamp_ns(message) < end_ns]
    problems = [status for report in reports for status in report.status if status.level != DiagnosticStatus.OK]
    print(
        f"fused/diagnostics: {len(problems)} problems in {len(reports)} reports",
        {status.message for status in problems},
    )
    state_names = [message.state for message in outputs["nr_status"] if settled_ns < get_stamp_ns(message) < end_ns]
    localized_fraction = state_names.count(LocalizationStatus.LOCALIZED) / len(state_names)
    print(f"nr_status: {localized_fraction:.1%} localized, and finally {outputs['nr_status'][-1].state}")


def main() -> None:
    """Launch the nodes for the recording that the command line names, play it, and print the scores."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--duration-s", type=float, default=np.inf, help="play only the start of the recording")
    parser.add_argument(
        "--rate", type=float, default=1.0, help="below 1, the EKF reports that its frequency is too low"
    )
    arguments = parser.parse_args()
    inputs = FusionInput.from_recording(open_recording(arguments.recording), arguments.model)
    events = create_events(inputs, arguments.duration_s)
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    rclpy.init()
    with TemporaryDirectory() as directory:
        site_path = Path(directory, "site.yaml")
        site_path.write_text(dump_site(inputs.site))
        os.environ["ROS_HOME"] = directory  # so that the tracker neither reads nor replaces a saved pose
        with launch_robot(site=site_path, model=arguments.model, use_sim_time="true", fuse="true"):
            outputs = play_events(events, arguments.rate)
    print_scores(outputs, inputs, events[-1].arrival_ns)


if __name__ == "__main__":
    main()
