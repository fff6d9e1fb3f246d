"""Running agv.launch.py with the real `ros2 launch`, and reading the transform that it publishes."""

import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tf2_msgs.msg import TFMessage

from nr_positioning.core.trajectory import Trajectory
from nr_positioning.ros.common.conversions import convert_to_planar_pose, get_stamp_ns

LAUNCH_PATH = Path(__file__).parents[1] / "launch/agv.launch.py"


@contextmanager
def run_process(command: list[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Run `command` with the Popen `options`, and interrupt it at the end."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)


def launch_robot(**arguments: object) -> AbstractContextManager[subprocess.Popen[str]]:
    """Launch a robot that receives fixes and publishes map to odom, with further launch `arguments`. Log to stderr."""
    arguments = {"positioning": "false", "map_to_odom": "true"} | arguments
    command = ["ros2", "launch", "--noninteractive", str(LAUNCH_PATH)]
    return run_process([*command, *(f"{name}:={value}" for name, value in arguments.items())], stdout=sys.stderr)


def extract_odom_in_map(tf_messages: Iterable[TFMessage]) -> Trajectory:
    """Return the map to odom transforms in `tf_messages`."""
    edges = [edge for message in tf_messages for edge in message.transforms if edge.child_frame_id == "odom"]
    poses = [convert_to_planar_pose(edge.transform.translation, edge.transform.rotation) for edge in edges]
    return Trajectory(np.array([get_stamp_ns(edge) for edge in edges]), np.array(poses))
