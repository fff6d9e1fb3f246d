"""Interpolation of a live stream's poses."""

import numpy as np
import pytest

from nr_positioning.core.pose_buffer import MAX_POSE_GAP_NS, PoseBuffer
from nr_positioning.core.se2 import subtract_states, wrap_angle
from nr_positioning.core.trajectory import Trajectory

PERIOD_NS = 10**8


def test_interpolated_sample_has_unwrapped_yaw_and_the_later_covariance():
    buffer = PoseBuffer(is_odometry=False)
    for index, yaw_rad in enumerate([3.0, 3.1, 3.2 - 2 * np.pi]):
        buffer.add_pose(index * PERIOD_NS, np.array([5 + 0.1 * index, 2, yaw_rad]), index * np.eye(2))

    sample = buffer.interpolate_sample(3 * PERIOD_NS // 2)

    assert sample.pose == pytest.approx([5.15, 2, 3.15])
    np.testing.assert_array_equal(sample.covariance, 2 * np.eye(2))


@pytest.mark.parametrize("period_ms", [10, 50, 100, 300, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_buffer_matches_trajectory_and_applies_its_gap_limit(seed, period_ms):
    rng = np.random.default_rng(seed)
    intervals_ms = np.where(rng.random(150) < 0.8, period_ms, rng.integers(10, 1100, 150))
    intervals_ms[20::20] = 3000
    intervals_ms[21::20] = period_ms  # a stamp after a long gap is accepted once another follows it
    intervals_ms[19::20] = period_ms
    stamps_ns = np.cumsum(intervals_ms) * 10**6
    time_s = stamps_ns / 1e9
    poses = np.c_[5 + np.cos(time_s / 50), np.sin(time_s / 50), wrap_angle(time_s / 2)]
    buffer = PoseBuffer(is_odometry=False, duration_ns=10**12)
    for stamp_ns, pose in zip(stamps_ns.tolist(), poses, strict=True):
        buffer.add_pose(stamp_ns, pose)
    query_stamps_ns = np.r_[stamps_ns, rng.integers(0, stamps_ns[-1], 300)]
    expected_poses = Trajectory(stamps_ns, poses).interpolate_pose(query_stamps_ns)
    is_covered = np.isfinite(expected_poses[:, 0])

    samples = [buffer.interpolate_sample(stamp_ns) for stamp_ns in query_stamps_ns.tolist()]

    later_indices = np.searchsorted(stamps_ns, query_stamps_ns)
    is_in_short_interval = (later_indices > 0) & (intervals_ms[later_indices] * 10**6 <= MAX_POSE_GAP_NS)
    expected_has_sample = is_in_short_interval | np.isin(query_stamps_ns, stamps_ns)
    assert [sample is not None for sample in samples] == expected_has_sample.tolist()
    assert not is_covered.all()
    decimated_poses = buffer.to_trajectory().interpolate_pose(query_stamps_ns)
    np.testing.assert_array_equal(np.isfinite(decimated_poses[:, 0]), is_covered)
    buffered_poses = np.array([samples[index].pose for index in np.flatnonzero(is_covered)])
    np.testing.assert_allclose(subtract_states(buffered_poses, expected_poses[is_covered]), 0, atol=1e-6)


@pytest.mark.parametrize("is_odometry", [True, False])
@pytest.mark.parametrize(
    "intervals_ms",
    [pytest.param([50] * 12 + [400], id="dropouts"), pytest.param([10] * 4 + [260], id="bursts")],
)
def test_dropout_is_interpolated_for_tracking_but_not_for_scoring(intervals_ms, is_odometry):
    stamps_ns = np.cumsum([0, *intervals_ms, *intervals_ms]) * 10**6
    buffer = PoseBuffer(is_odometry)
    for stamp_ns in stamps_ns.tolist():
        buffer.add_pose(stamp_ns, np.array([stamp_ns / 1e9, 0, 0]))
    query_stamps_ns = np.arange(1, stamps_ns[-1], 7 * 10**6)
    is_in_dropout = query_stamps_ns % (sum(intervals_ms) * 10**6) > sum(intervals_ms[:-1]) * 10**6

    tracking_x_m = [buffer.interpolate_sample(stamp_ns).pose[0] for stamp_ns in query_stamps_ns.tolist()]
    scoring_x_m = buffer.to_trajectory().interpolate_pose(query_stamps_ns)[:, 0]

    assert tracking_x_m == pytest.approx(query_stamps_ns / 1e9)
    np.testing.assert_array_equal(np.isnan(scoring_x_m), is_in_dropout)


@pytest.mark.parametrize("rate_hz", [27, 100, 1000])
def test_long_duration_uses_bounded_memory(rate_hz):
    buffer = PoseBuffer(is_odometry=False, duration_ns=40 * 10**9)
    for time_s in np.arange(45 * rate_hz + 1) / rate_hz:
        buffer.add_pose(round(time_s * 1e9), np.array([time_s, 0, 0]))

    trajectory = buffer.to_trajectory()

    query_s = np.linspace(5, 45, 500)
    assert trajectory.interpolate_pose((query_s * 1e9).astype(np.int64))[:, 0] == pytest.approx(query_s)
    assert trajectory.stamp_ns[0] > 4.9e9
    assert len(trajectory.stamp_ns) <= 3 * 200 + 37 * 28


@pytest.mark.parametrize("clock_step_s", [0.5, 1.0, 5.0, 3600.0])
def test_odometry_keeps_its_motion_when_clock_steps_back(clock_step_s):
    buffer = PoseBuffer()

    for index in range(50):
        stamp_ns = index * PERIOD_NS - (round(clock_step_s * 1e9) if index >= 20 else 0)
        buffer.add_pose(stamp_ns, np.array([0.15 * index, 0, 0]))

    assert buffer.reset_count == 0
    assert buffer.latest_sample.pose == pytest.approx([0.15 * 49, 0, 0])
