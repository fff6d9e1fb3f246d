"""Run a cell and two simulated robots, as in docs/fleet.md, in separate network namespaces with impaired links.

It needs root and `ros2 launch`, and does not use the host's network: make benchmark-fleet_network
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rclpy
from ament_index_python import get_package_prefix
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Csi, LocalizationStatus
from tf2_msgs.msg import TFMessage

from benchmarks.agv_launch import extract_odom_in_map, launch_robot, run_process
from benchmarks.network_link import CELL_ADDRESS, LinkConditions, RadioLink
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses
from nr_positioning.ros.common.conversions import (
    create_csi_message,
    create_header,
    create_tf_message,
    get_stamp_ns,
    set_pose,
)
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.site_file import dump_site

SCENARIO = Scenario(duration_s=80, rate_hz=5)
CONDITIONS = {  # by robot. The first partition outlasts the 20 s after which Fast DDS forgets a participant
    "tug": LinkConditions(delay_s=(0.02, 0.06), loss_probability=0.02, partition_s=(25, 55)),
    "lift": LinkConditions(delay_s=(0.1, 0.2), loss_probability=0.1, partition_s=(50, 55)),
}
QUEUE_DEPTH = 1000
START_DELAY_S = 2.0
STARTUP_TIMEOUT_S = 300
# A private /dev/shm keeps Fast DDS from bypassing the link through shared memory.
ROBOT_SETUP = 'mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo ready && exec "$@"'


def simulate_robot(name: str) -> Recording:
    """Simulate the run of the robot `name`, with stamps from zero."""
    return simulate_recording(replace(SCENARIO, ue_id=name, seed=list(CONDITIONS).index(name) + 1, start_ns=0))


def run_robot(name: str, site_path: Path) -> None:
    """Launch the robot `name`, publish its odometry from the start time on stdin, and print its scores."""
    recording = simulate_robot(name)
    assert recording.odometry
    input()  # the link exists now, and DDS chooses its interfaces as it starts
    rclpy.init()
    node = rclpy.create_node("base", namespace=name)
    odometry_publisher = node.create_publisher(Odometry, "odom", QUEUE_DEPTH)
    tf_publisher = node.create_publisher(TFMessage, "tf", QUEUE_DEPTH)
    statuses: list[LocalizationStatus] = []
    tf_messages: list[TFMessage] = []
    node.create_subscription(LocalizationStatus, "nr_status", statuses.append, QUEUE_DEPTH)
    node.create_subscription(TFMessage, "tf", tf_messages.append, QUEUE_DEPTH)
    threading.Thread(target=rclpy.spin, args=(node,), daemon=True).start()

    with launch_robot(site=site_path, namespace=name, track="true", local_tf="true"):
        deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
        while not (statuses and node.count_publishers("nr_measurement")):
            assert time.monotonic() < deadline_s, f"{name} has not discovered the cell"
            time.sleep(0.5)
        print("connected", flush=True)
        start_ns = int(input())
        for stamp_ns, pose in zip(
            (recording.odometry.stamp_ns + start_ns).tolist(), recording.odometry.pose, strict=True
        ):
            time.sleep(max(stamp_ns / 1e9 - time.time(), 0))
            odometry = Odometry(header=create_header(stamp_ns, "odom"), child_frame_id="base_link")
            set_pose(odometry.pose.pose, pose[:2], pose[2])
            tf_publisher.publish(create_tf_message(stamp_ns, "odom", "base_link", pose))
            odometry_publisher.publish(odometry)
        print_scores(name, recording, start_ns, list(statuses), list(tf_messages))


def print_scores(
    name: str, recording: Recording, start_ns: int, statuses: list[LocalizationStatus], tf_messages: list[TFMessage]
) -> None:
    """Print the states and fix ages in `statuses`, and the error of the pose in `tf_messages` against `recording`."""
    assert recording.odometry and recording.reference
    time_s = np.array([(get_stamp_ns(status) - start_ns) / 1e9 for status in statuses])
    groups = groupby(zip(time_s, statuses, strict=True), key=lambda entry: entry[1].state)
    print(f"{name}:", ", ".join(f"{state} from {max(next(group)[0], 0):.1f} s" for state, group in groups))

    age_s = np.array([status.last_fix_age_s for status in statuses])
    partition_start_s, partition_end_s = CONDITIONS[name].partition_s
    connected_age_s = age_s[np.isfinite(age_s) & (time_s < partition_start_s)]
    recovery_s = min(time_s[time_s - age_s > partition_end_s], default=np.inf) - partition_end_s
    print(
        f"  age of the last fix before the partition: p50 {np.median(connected_age_s):.2f} s, "
        f"max {connected_age_s.max():.2f} s; first new fix {recovery_s:.1f} s after it"
    )

    odom_in_map = extract_odom_in_map(tf_messages)
    stamp_ns = odom_in_map.stamp_ns - start_ns
    base_in_map = compose_poses(odom_in_map.pose, recording.odometry.interpolate_pose(stamp_ns))
    error_m = np.hypot(*(base_in_map - recording.reference.interpolate_pose(stamp_ns))[:, :2].T)
    protection_level_m = np.interp(stamp_ns / 1e9, time_s, [status.protection_level_m for status in statuses])
    print(
        f"  map to base_link: {len(stamp_ns)} updates, p90 {np.nanquantile(error_m, 0.9):.2f} m, "
        f"max {np.nanmax(error_m):.2f} m, {np.sum(error_m > protection_level_m)} beyond the protection level",
        flush=True,
    )


def run_cell(stack: ExitStack) -> None:
    """Start the robots, their links and the positioning node, which `stack` ends. Then publish the CSI."""
    os.unshare(os.CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    directory = stack.enter_context(TemporaryDirectory())
    os.environ |= {"ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET", "ROS_HOME": directory}
    recordings = [simulate_robot(name) for name in CONDITIONS]
    site = recordings[0].site
    site_path = Path(directory, "site.yaml")
    site_path.write_text(
        dump_site(replace(site, fleet={name: replace(site.robot, namespace=name) for name in CONDITIONS}))
    )
    snapshots = sorted(
        (snapshot for recording in recordings for snapshot in recording.read_raw_snapshots()),
        key=lambda snapshot: snapshot.stamp_ns,
    )

    robots = []
    links = []
    for index, (name, conditions) in enumerate(CONDITIONS.items()):
        command = ["unshare", "--net", "--mount", "sh", "-c", ROBOT_SETUP, "sh"]
        command += [sys.executable, "-m", "benchmarks.fleet_network", "--robot", name, "--site", str(site_path)]
        environment = os.environ | {"ROS_STATIC_PEERS": CELL_ADDRESS}
        robot: Any = stack.enter_context(
            run_process(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert robot.stdout.readline() == "ready\n"
        link = RadioLink(name, robot.pid, f"192.0.2.{index + 2}", conditions)
        threading.Thread(target=link.relay_packets, daemon=True).start()
        print(file=robot.stdin, flush=True)
        robots.append(robot)
        links.append(link)

    command = [f"{get_package_prefix('nr_positioning')}/lib/nr_positioning/positioning", "--ros-args"]
    stack.enter_context(run_process([*command, "-r", "__ns:=/cell", "-p", f"site:={site_path}", "-p", "fleet:=true"]))
    rclpy.init()
    csi_publisher = rclpy.create_node("gnb", namespace="cell").create_publisher(Csi, "csi", QUEUE_DEPTH)
    for robot in robots:
        assert robot.stdout.readline() == "connected\n"

    start_ns = round((time.time() + START_DELAY_S) * 1e9)
    for robot, link in zip(robots, links, strict=True):
        link.start_s = start_ns / 1e9
        print(start_ns, file=robot.stdin, flush=True)
    for snapshot in snapshots:
        stamp_ns = snapshot.stamp_ns + start_ns
        time.sleep(max(stamp_ns / 1e9 - time.time(), 0))
        csi_publisher.publish(create_csi_message(replace(snapshot, stamp_ns=stamp_ns)))
    downlink_rates = [8 * link.downlink_bytes / SCENARIO.duration_s / 1e3 for link in links]
    for robot, rate in zip(robots, downlink_rates, strict=True):
        print(f"{robot.stdout.read()}  downlink: {rate:.0f} kbit/s")


def main() -> None:
    """Run the cell, which runs this module again for each robot."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--robot", choices=CONDITIONS, help=argparse.SUPPRESS)
    parser.add_argument("--site", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.robot:
        run_robot(arguments.robot, arguments.site)
        return
    with ExitStack() as stack:
        run_cell(stack)


if __name__ == "__main__":
    main()
