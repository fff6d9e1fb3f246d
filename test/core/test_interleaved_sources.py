"""Two sources on one topic must be detected, and the imperfections of a single source must not."""

import numpy as np
import pytest

from nr_positioning.core.interleaved_sources import diagnose_interleaved_sources
from nr_positioning.core.se2 import compose_poses
from nr_positioning.core.trajectory import Trajectory


def compute_circle_poses(time_s):
    """Return poses on a circle with a radius of 4 m, at 1 m/s."""
    return np.column_stack([4 * np.sin(time_s / 4), 4 - 4 * np.cos(time_s / 4), time_s / 4])


def create_trajectory(time_s, pose):
    order = np.argsort(time_s)
    return Trajectory(np.rint(time_s[order] * 1e9).astype(int), pose[order])


@pytest.mark.parametrize(
    "offset", [(0.1, 0.1, 0.05), (30, -20, 2), (0, 0, 0.1)], ids=["small_offset", "large_offset", "rotation"]
)
@pytest.mark.parametrize(
    "second_time_s",
    [np.arange(0.013, 60, 0.05), np.arange(0.013, 60, 0.5), np.arange(30.013, 35, 0.11)],
    ids=["same_rate", "low_rate", "five_seconds"],
)
def test_second_source_is_detected(offset, second_time_s):
    first_time_s = np.arange(0, 60, 0.05)
    second_poses = compose_poses(np.array(offset), compute_circle_poses(second_time_s))
    poses = np.r_[compute_circle_poses(first_time_s), second_poses]

    assert "two paths" in diagnose_interleaved_sources(create_trajectory(np.r_[first_time_s, second_time_s], poses))


@pytest.mark.parametrize("fault", ["none", "noise", "noise_along_x", "outliers", "corrections", "batched_stamps"])
def test_single_source_is_accepted(fault):
    rng = np.random.default_rng(0)
    time_s = np.arange(0, 3600, 0.1)
    noise = rng.normal(0, 0.2, (len(time_s), 3))
    rare_noise = noise * (rng.random((len(time_s), 1)) < 0.05)
    errors = {"noise": noise, "noise_along_x": noise * [1, 0, 0], "outliers": rare_noise}
    errors["corrections"] = rare_noise.cumsum(axis=0)
    poses = compute_circle_poses(time_s) + errors.get(fault, 0)
    if fault == "batched_stamps":
        time_s[::2] += 0.09

    assert diagnose_interleaved_sources(create_trajectory(time_s, poses)) is None
