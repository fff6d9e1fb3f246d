"""The positioning node's startup time, memory and CPU load, and its latency against a node that computes nothing."""

import sys
import time
from collections.abc import Callable

import numpy as np
import typer
from geometry_msgs.msg import PoseWithCovarianceStamped
from nr_positioning_msgs.msg import Csi, Fix

from benchmarks import baseline_node
from benchmarks.harness import CPU_CORES, SITE_PATH, BenchmarkHarness, open_harness, simulate_csi_messages
from nr_positioning.ros.common.conversions import create_header, get_stamp_ns

RATE_HZ = 100
CSI_QUEUE_DEPTH = 100
WARM_UP_TIMEOUT_S = 300  # allows for the compilation of the kernels
LOAD_DURATION_S = 5  # of each CPU load measurement


class LatencyProbe:
    """Publishes `messages` cyclically to the node in `namespace`, and records the latency of its poses."""

    def __init__(self, harness: BenchmarkHarness, namespace: str, messages: list[Csi]) -> None:
        self.latencies_ms: list[float] = []
        self._harness = harness
        self._messages = messages
        self._sent_count = 0
        self._publisher = harness.node.create_publisher(Csi, f"{namespace}/csi", CSI_QUEUE_DEPTH)
        harness.subscribe_to_topic(PoseWithCovarianceStamped, f"{namespace}/nr_pose", self._record_latency)

    def send_messages(self, count: int) -> None:
        """Publish the next `count` messages at RATE_HZ, stamped with the current time."""
        start_s = time.perf_counter()
        for step in range(count):
            message = self._messages[self._sent_count % len(self._messages)]
            message.header = create_header(time.time_ns(), message.header.frame_id)
            self._publisher.publish(message)
            self._sent_count += 1
            self._harness.spin_until(start_s + (step + 1) / RATE_HZ)

    def send_until(self, is_done: Callable[[], bool]) -> None:
        """Publish messages until `is_done` returns true. Raise TimeoutError after WARM_UP_TIMEOUT_S."""
        deadline_s = time.perf_counter() + WARM_UP_TIMEOUT_S
        while not is_done():
            if time.perf_counter() > deadline_s:
                raise TimeoutError(f"the node on {self._publisher.topic_name} did not respond in {WARM_UP_TIMEOUT_S} s")
            self.send_messages(1)

    def warm_up_node(self) -> None:
        """Publish messages until the node has published a second's worth of poses."""
        self.latencies_ms.clear()
        self.send_until(lambda: len(self.latencies_ms) >= RATE_HZ)

    def _record_latency(self, pose: PoseWithCovarianceStamped) -> None:
        """Record the time in ms from sending the CSI, whose stamp `pose` carries, to receiving `pose`."""
        self.latencies_ms.append((time.time_ns() - get_stamp_ns(pose)) / 1e6)


def report_resource_usage(harness: BenchmarkHarness, probe: LatencyProbe) -> None:
    """Start a positioning node in `harness`, feed it with `probe`, and print its startup time, load and memory.

    The node may use every core, so that any thread pool that a library starts is measured too.
    """
    fixes: list[Fix] = []
    harness.subscribe_to_topic(Fix, "nr_fix", fixes.append)
    start_s = time.perf_counter()
    node = harness.start_node("positioning", CPU_CORES, site=SITE_PATH)
    probe.send_until(lambda: bool(fixes) or node.popen.poll() is not None)
    print(f"start to first fix: {time.perf_counter() - start_s:.2f} s ({node.cpu_s:.2f} s of CPU)")

    start_cpu_s = node.thread_cpu_s
    probe.send_messages(LOAD_DURATION_S * RATE_HZ)
    thread_loads = {
        thread_id: (cpu_s - start_cpu_s.get(thread_id, 0)) / LOAD_DURATION_S
        for thread_id, cpu_s in node.thread_cpu_s.items()
    }
    main_load = thread_loads.pop(node.popen.pid)
    background_load = sum(thread_loads.values())
    print(f"at {RATE_HZ} Hz: {main_load:.1%} of a core, and {background_load:.1%} in {len(thread_loads)} other threads")

    idle_start_cpu_s = node.cpu_s
    harness.spin_for(LOAD_DURATION_S)
    idle_load = (node.cpu_s - idle_start_cpu_s) / LOAD_DURATION_S
    print(f"idle: {idle_load:.1%} of a core; resident memory: {node.resident_mb:.0f} MB")
    node.stop_process()


def main(seconds: int = 30) -> None:
    """Measure each node for `seconds`. The two run on the same core, and receive CSI in alternate seconds."""
    messages = simulate_csi_messages()
    with open_harness() as harness:
        positioning_probe = LatencyProbe(harness, "", messages)
        baseline_probe = LatencyProbe(harness, baseline_node.NAMESPACE, messages)
        probes = (positioning_probe, baseline_probe)
        report_resource_usage(harness, positioning_probe)

        harness.start_node("positioning", site=SITE_PATH)
        harness.start_process([sys.executable, "-m", baseline_node.__name__])
        for probe in probes:
            probe.warm_up_node()
        for probe in probes:
            probe.latencies_ms.clear()
        for _ in range(seconds):
            for probe in probes:
                probe.send_messages(RATE_HZ)

    positioning_ms = np.percentile(positioning_probe.latencies_ms, [50, 99])
    baseline_ms = np.percentile(baseline_probe.latencies_ms, [50, 99])
    rows = {"positioning": positioning_ms, "baseline": baseline_ms, "difference": positioning_ms - baseline_ms}
    for name, (p50_ms, p99_ms) in rows.items():
        print(f"{name:12} p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms")


if __name__ == "__main__":
    typer.run(main)
