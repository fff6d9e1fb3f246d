"""Load, loss and latency of one positioning node that processes a fleet's CSI on one core."""

import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from nr_positioning_msgs.msg import Csi, Fix

from benchmarks.harness import (
    INPUT_QUEUE_DEPTH,
    SITE_PATH,
    count_reliable_subscribers,
    open_harness,
    simulate_csi_messages,
)
from nr_positioning.ros.common.conversions import create_header, get_stamp_ns
from nr_positioning.site_file import dump_site, read_site

SNAPSHOTS_PER_SPIN = 5  # a spin is expensive with one subscription per UE
UE_OFFSET_SNAPSHOTS = 11  # between consecutive UEs along the one simulated route
STARTUP_WAIT_S = 2
DRAIN_WAIT_S = 3


def count_published_fixes(diagnostics: dict[str, str]) -> int:
    """Count the valid and invalid fixes in the positioning node's `diagnostics`."""
    return sum(int(value) for key, value in diagnostics.items() if key == "valid" or key.startswith("withheld_"))


def main(ues: int = 150, rate_hz: float = 10, seconds: int = 30) -> None:
    """Send the CSI of `ues` UEs at `rate_hz` each for `seconds`. Raise the rate to overload the node."""
    messages = simulate_csi_messages()
    ue_ids = [f"agv{index}" for index in range(ues)]
    site = read_site(SITE_PATH)
    site = replace(site, fleet={ue_id: replace(site.robot, namespace=ue_id) for ue_id in ue_ids})
    sent_count = round(seconds * rate_hz) * ues
    fix_counts: Counter[str] = Counter()
    ages_ms: list[float] = []

    def record_fix(fix: Fix, message_info: dict[str, int]) -> None:
        """Count `fix`, and record the time in ms from its CSI's stamp to its publication."""
        fix_counts[fix.ue_id] += 1
        ages_ms.append((message_info["source_timestamp"] - get_stamp_ns(fix)) / 1e6)

    with tempfile.TemporaryDirectory() as directory, open_harness() as harness:
        site_path = Path(directory, "site.yaml")
        site_path.write_text(dump_site(site))
        node = harness.start_node("positioning", site=site_path, fleet=True)
        publisher = harness.node.create_publisher(Csi, "csi", INPUT_QUEUE_DEPTH)
        for ue_id in ue_ids:
            harness.subscribe_to_topic(Fix, f"{ue_id}/nr_fix", record_fix)
        harness.wait_until(lambda: count_reliable_subscribers(harness.node, publisher))
        harness.wait_until(lambda: "/positioning" in harness.diagnostics)
        harness.spin_for(STARTUP_WAIT_S)

        start_s = time.perf_counter()
        start_cpu_s = node.cpu_s
        for step in range(sent_count):
            round_index, ue_index = divmod(step, ues)
            message = messages[(round_index + UE_OFFSET_SNAPSHOTS * ue_index) % len(messages)]
            message.header = create_header(time.time_ns(), message.header.frame_id)
            message.ue_id = ue_ids[ue_index]
            publisher.publish(message)
            if step % SNAPSHOTS_PER_SPIN == 0:
                harness.spin_until(start_s + step / ues / rate_hz)
        elapsed_s = time.perf_counter() - start_s
        cpu_s = node.cpu_s - start_cpu_s

        harness.spin_for(DRAIN_WAIT_S)
        harness.wait_until(lambda: fix_counts.total() >= count_published_fixes(harness.diagnostics["/positioning"]))
        dropped_count = harness.diagnostics["/positioning"]["dropped"]
        total_cpu_s = node.cpu_s - start_cpu_s
        resident_mb = node.resident_mb

    lost_count = sent_count - fix_counts.total()
    p50_ms, p99_ms, max_ms = np.percentile(ages_ms, [50, 99, 100])
    actual_rate_hz = sent_count / ues / elapsed_s
    print(f"{ues} UEs at {actual_rate_hz:.1f} Hz: {cpu_s / elapsed_s:.0%} of a core, {resident_mb:.0f} MB")
    print(f"CPU time per fix: {total_cpu_s / fix_counts.total() * 1e6:.0f} µs")
    print(f"{lost_count} of {sent_count} lost ({lost_count / sent_count:.2%}); the node counted {dropped_count}")
    print(f"fixes per UE: {min(fix_counts[ue_id] for ue_id in ue_ids)} to {max(fix_counts.values())}")
    print(f"age when published: p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms, max {max_ms:.0f} ms")


if __name__ == "__main__":
    typer.run(main)
