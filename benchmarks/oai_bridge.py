"""Send a recording from the mock gNB through oai_bridge and positioning; measure the bridge's load and the AoA errors.

PYTHONPATH=test/mocks:$PYTHONPATH python benchmarks/oai_bridge.py [RECORDING] [--rate-hz 200] [--ue-ports 1]
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import rclpy
from ament_index_python import get_package_prefix
from nr_positioning_msgs.msg import Csi
from nr_positioning_msgs.msg import Fix as FixMessage
from oai_gnb import CELL_PARAMETERS, MockGnb, OaiRelease, scale_to_int16
from rclpy.executors import SingleThreadedExecutor

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.recording import Recording
from nr_positioning.estimation.locator import Locator
from nr_positioning.recordings.reader import open_recording
from nr_positioning.ros.common.conversions import parse_fix_message
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording

TIMEOUT_S = 60
SPIN_TIMEOUT_S = 0.05
WARM_UP_PERIOD_S = 0.5  # between the occasions that are sent until both nodes publish
DRAIN_WAIT_S = 2
QUEUE_DEPTH = 1000
SIMULATED_DURATION_S = 200
STAT_UTIME_INDEX = 11  # in /proc/PID/stat, counted from the field after the command name
STAT_STIME_INDEX = 12


class OutputCollector:
    """A node that counts the bridge's Csi messages and stores the positioning node's fixes."""

    def __init__(self) -> None:
        self.fixes: dict[int, Fix] = {}  # by stamp in ns
        self.csi_count = 0
        self._node = rclpy.create_node("benchmark")
        self._node.create_subscription(FixMessage, "nr_fix", self._record_fix, QUEUE_DEPTH)
        self._node.create_subscription(Csi, "csi", self._count_csi, QUEUE_DEPTH, raw=True)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)

    def spin_for(self, duration_s: float, stop_condition: Callable[[], bool] = lambda: False) -> None:
        """Process callbacks for `duration_s`, or until `stop_condition` is true."""
        deadline_s = time.monotonic() + duration_s
        while time.monotonic() < deadline_s and not stop_condition():
            self._executor.spin_once(timeout_sec=SPIN_TIMEOUT_S)

    def _record_fix(self, message: FixMessage) -> None:
        fix = parse_fix_message(message)
        self.fixes[fix.stamp_ns] = fix

    def _count_csi(self, _message: bytes) -> None:
        self.csi_count += 1


def start_node(exit_stack: ExitStack, node_name: str, **parameters: object) -> int:
    """Run the node `node_name` with the ROS `parameters` until `exit_stack` closes, and return its process id."""
    command = [f"{get_package_prefix('nr_positioning')}/lib/nr_positioning/{node_name}", "--ros-args"]
    for name, value in parameters.items():
        command += ["-p", f"{name}:={value}"]
    process = exit_stack.enter_context(subprocess.Popen([*command, "--log-level", "error"]))
    exit_stack.callback(process.send_signal, signal.SIGINT)
    return process.pid


def read_cpu_time_s(pid: int) -> float:
    """Read the user and system time of all threads of the process `pid`."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[STAT_UTIME_INDEX]) + int(fields[STAT_STIME_INDEX])) / os.sysconf("SC_CLK_TCK")


def compute_angle_p90_deg(fixes: Iterable[Fix | None], true_angle_rad: FloatArray) -> float:
    """Compute the p90 AoA error of `fixes` against `true_angle_rad`. A lost or invalid fix has an infinite error."""
    angle_rad = np.array([fix.angle_rad if fix and fix.valid else np.inf for fix in fixes])
    return float(np.degrees(np.quantile(abs(angle_rad - true_angle_rad), 0.9, method="higher")))


def compute_true_angles(recording: Recording) -> FloatArray:
    """Compute the true AoA of each snapshot of `recording`, [snapshots] in rad."""
    stamp_ns = np.array([snapshot.stamp_ns for snapshot in recording.iterate_snapshots()])
    position_m = recording.compute_true_positions(stamp_ns)
    mounting = recording.site.get_mounting(recording.gnb, recording.ue_id)
    if position_m is None or mounting is None:
        sys.exit("the recording needs true positions and antenna heights")
    angle_rad, _ = mounting.compute_angle_and_range(position_m)
    return angle_rad


def stream_occasions(occasions: list[Any], release: OaiRelease, timing: str, rate_hz: float) -> list[Fix | None]:
    """Send `occasions` (FFT bins) at `rate_hz` in the format of `release`, to a bridge with the parameter `timing`.

    An occasion is one transmission of the sounding reference signal (SRS), which becomes one snapshot.
    Print the bridge's load, and return each occasion's fix, or None where it was lost.
    """
    collector = OutputCollector()
    sent_stamps_ns: list[int] = []

    def send_occasion(fft_bins: Any) -> int:
        """Send `fft_bins` with the current time as their stamp, and return it."""
        stamp_ns = time.time_ns()
        gnb.send_bytes(b"".join(release.encode_events(fft_bins, stamp_ns=stamp_ns)))
        return stamp_ns

    def send_all_occasions() -> None:
        """Send each occasion at its scheduled time."""
        for index, fft_bins in enumerate(occasions):
            time.sleep(max(start_s + index / rate_hz - time.monotonic(), 0))
            sent_stamps_ns.append(send_occasion(fft_bins))

    with ExitStack() as exit_stack:
        gnb = exit_stack.enter_context(closing(MockGnb(release)))
        ue_parameters = {"single_ue": "agv", "binding_timeout_s": TIMEOUT_S, "timing": timing}
        bridge_pid = start_node(
            exit_stack, "oai_bridge", host="127.0.0.1", port=gnb.port, **ue_parameters, **CELL_PARAMETERS
        )
        start_node(exit_stack, "positioning", max_age_s=TIMEOUT_S, require_calibration=False)

        # Warm up from the middle of the recording: the first occasions would later be rejected as repeated CSI.
        for attempt in range(round(TIMEOUT_S / WARM_UP_PERIOD_S)):
            send_occasion(occasions[(len(occasions) // 2 + attempt) % len(occasions)])
            collector.spin_for(WARM_UP_PERIOD_S)
            if collector.fixes and collector.csi_count:
                break
        collector.spin_for(DRAIN_WAIT_S)
        collector.csi_count = 0

        start_s = time.monotonic()
        start_cpu_s = read_cpu_time_s(bridge_pid)
        threading.Thread(target=send_all_occasions, daemon=True).start()
        collector.spin_for(len(occasions) / rate_hz + TIMEOUT_S, lambda: collector.csi_count == len(occasions))
        elapsed_s = time.monotonic() - start_s
        cpu_s = read_cpu_time_s(bridge_pid) - start_cpu_s
        collector.spin_for(TIMEOUT_S, lambda: sent_stamps_ns[-1] in collector.fixes)

    sent_count = len(sent_stamps_ns)
    print(f"sent {sent_count}, published {collector.csi_count}, at {collector.csi_count / elapsed_s:.1f} Hz")
    print(f"bridge: {cpu_s / elapsed_s:.1%} of a core, {1e3 * cpu_s / sent_count:.2f} ms per occasion")
    return [collector.fixes.get(stamp_ns) for stamp_ns in sent_stamps_ns]


def main() -> None:
    """Stream the recording that the command line names, or a simulated one."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", nargs="?", type=Path, help="needs the default radio and ground truth")
    parser.add_argument("--rate-hz", type=float, default=200, help="SRS occasions per second")
    parser.add_argument("--ue-ports", type=int, default=1, help="number of the UE's SRS ports")
    arguments = parser.parse_args()
    if arguments.recording:
        recording = open_recording(arguments.recording)
    else:
        recording = simulate_recording(Scenario(duration_s=SIMULATED_DURATION_S))
    release = OaiRelease(port_count=arguments.ue_ports)
    occasions = [release.compute_fft_bins(scale_to_int16(snapshot.csi)) for snapshot in recording.iterate_snapshots()]

    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ["ROS_DOMAIN_ID"] = str(20 + os.getpid() % 80)  # not the default domain, which a robot may use
    rclpy.init()
    bridged_fixes = stream_occasions(occasions, release, next(recording.iterate_snapshots()).timing, arguments.rate_hz)
    rclpy.shutdown()
    print(f"fixes that positioning dropped: {bridged_fixes.count(None)}")
    if arguments.recording:
        true_angle_rad = compute_true_angles(recording)
        direct_fixes = Locator.load().locate_all(recording.iterate_snapshots())
        print(f"angle_p90_deg, bridged: {compute_angle_p90_deg(bridged_fixes, true_angle_rad):.2f}")
        print(f"angle_p90_deg, direct: {compute_angle_p90_deg(direct_fixes, true_angle_rad):.2f}")


if __name__ == "__main__":
    main()
