"""A computation that runs in slices between snapshots."""

import numpy as np
import pytest
from monitored_sites import get_site_model, simulate_site

from nr_positioning import Locator
from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.integrity.incremental_task import (
    CHUNK_COST,
    SLICE_COST,
    IncrementalTask,
    map_chunks,
    run_to_completion,
)


@pytest.mark.parametrize("snapshot_cost", [3, 16, 256])
def test_chunks_cover_each_snapshot_once(snapshot_cost):
    snapshot_indices = np.arange(100)

    parts = run_to_completion(map_chunks(snapshot_indices.__getitem__, 100, snapshot_cost))

    np.testing.assert_array_equal(np.concatenate(parts), snapshot_indices)


@pytest.mark.parametrize(("period_ms", "expected_snapshot_count"), [(100, 11), (10, 51)])
def test_progress_depends_on_stamps_only(period_ms, expected_snapshot_count):
    """The work is ten slices, and an eleventh finds it complete. At 100 Hz, every fifth snapshot runs one."""
    task = IncrementalTask(map_chunks(lambda rows: rows, 10 * SLICE_COST, snapshot_cost=1))

    snapshot_count = 1
    while task.run_slice(snapshot_count * period_ms * 10**6) is None:
        snapshot_count += 1

    assert snapshot_count == expected_snapshot_count


def test_search_of_panel_is_spread_over_snapshots(monkeypatch):
    """Path extraction is most of the search's time. Counting it, unlike a clock, does not depend on the machine."""
    locator = Locator(get_site_model("panel"))
    estimate_paths = MultipathEstimator.estimate_paths
    costs = []

    def count_and_estimate_paths(estimator, subbands):
        costs[-1] += subbands.active_antenna_mask.size
        return estimate_paths(estimator, subbands)

    monkeypatch.setattr(MultipathEstimator, "estimate_paths", count_and_estimate_paths)

    for snapshot in simulate_site("panel", restart_at_s=5, duration_s=40).iterate_snapshots():
        costs.append(0)
        fix = locator.locate(snapshot)

    assert fix.valid
    assert sum(costs) > 10 * SLICE_COST
    assert max(costs) <= SLICE_COST + 2 * CHUNK_COST
