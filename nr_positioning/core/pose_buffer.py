"""The recent poses of a live stream, for interpolation at the stamps of other measurements."""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.se2 import create_rotation_matrix
from nr_positioning.core.trajectory import (
    MAX_GAP_PERIOD_COUNT,
    MAX_POSE_GAP_S,
    MIN_POSE_GAP_S,
    Trajectory,
    compute_odometry_increments,
    interpolate_between_poses,
)

POSE_BUFFER_DURATION_NS = 3 * 10**9  # the default duration, and that of the samples kept at the full rate. Assumed.
MAX_POSE_GAP_NS = round(MAX_POSE_GAP_S * 1e9)
MIN_POSE_INTERVAL_NS = 5 * 10**6  # a stream is decimated to 200 Hz. Assumed.
# Samples older than POSE_BUFFER_DURATION_NS are decimated to intervals of at most this. Derived: the longest period
# that has the same gap limit as any shorter one, so the exact intervals that are merged do not affect that limit.
HISTORY_INTERVAL_NS = round(MIN_POSE_GAP_S / MAX_GAP_PERIOD_COUNT * 1e9)

# Motion that a stream does not show is given a standard deviation, in metres and radians, that grows with time.
RESET_STD_PER_S = 1.0  # across an odometry reset. Assumed: a typical speed.
MAX_RESET_STD = math.tau  # assumed: a full rotation
EXTRAPOLATION_STD_PER_S = 0.5  # after the latest pose. Assumed: a typical change of speed.


@dataclass(frozen=True, eq=False)
class OdometrySample:
    """A pose in a `PoseBuffer`.

    `gap_variance`, `distance_travelled_m` and `step_count` are running totals, so the difference between two samples
    gives the value for the motion between them.
    """

    stamp_ns: int
    pose: FloatArray  # [3] x, y and the unwrapped yaw
    gap_variance: float = 0.0  # in m² and rad², of the motion that the stream did not show
    distance_travelled_m: float = 0.0
    covariance: FloatArray | None = None  # as the stream gave it, if it did
    step_count: int = 0  # of intervals between stored poses, including those that decimation has since merged


class _RawPose(NamedTuple):
    """The arguments of `PoseBuffer.add_pose`."""

    stamp_ns: int
    pose: FloatArray
    covariance: FloatArray | None


class PoseBuffer:
    """Stores a stream's poses for the last `duration_ns`, and interpolates between them.

    At any input rate, it holds at most 200 samples for each of the last 3 seconds, and 28 for each earlier second.

    If `is_odometry`, the increments are chained from the origin, and a reset of the source counts as no motion.
    Otherwise the poses stay in their frame, and a jump clears the buffer. `reset_count` counts resets and jumps.
    """

    def __init__(self, is_odometry: bool = True, duration_ns: int = POSE_BUFFER_DURATION_NS) -> None:
        self.reset_count = 0
        self._is_odometry = is_odometry
        self._duration_ns = duration_ns
        self._samples: deque[OdometrySample] = deque()
        self._last_raw_pose: FloatArray = np.zeros(3)
        self._out_of_sequence_pose: _RawPose | None = None
        # The earliest stamp from the latest sample on. The robot moves on while a clock that stepped back catches up.
        self._step_start_ns = 0

    @property
    def latest_sample(self) -> OdometrySample | None:
        """The newest sample, or None if the buffer is empty."""
        return self._samples[-1] if self._samples else None

    def to_trajectory(self) -> Trajectory:
        """Return a copy of the stored poses, which has the stricter gap limit of a `Trajectory`."""
        return Trajectory(
            stamp_ns=np.array([sample.stamp_ns for sample in self._samples]),
            pose=np.array([sample.pose for sample in self._samples]),
            source_intervals_ns=self._compute_source_intervals(),
        )

    def add_pose(self, stamp_ns: int, pose: FloatArray, covariance: FloatArray | None = None) -> bool:
        """Store `pose`, [3], and its `covariance` at `stamp_ns`. Return whether time jumped back, as when a bag loops.

        A stamp further than `MAX_POSE_GAP_NS` from the latest one is accepted only if the next stamp follows it, so
        that a single wrong stamp does not block the stream. Any nearer stamp is ignored unless it follows
        the latest one by at least `MIN_POSE_INTERVAL_NS`.

        A confirmed jump back clears the buffer. Odometry then continues from its last sample as if one period had
        passed, so `reset_count` shows whether the robot's pose has jumped too, or only the clock.
        """
        raw_pose = _RawPose(stamp_ns, pose, covariance)
        pending_pose = self._out_of_sequence_pose
        self._out_of_sequence_pose = None
        if not self._samples:
            self._append_pose(raw_pose)
            return False

        latest_stamp_ns = self._samples[-1].stamp_ns
        if abs(stamp_ns - latest_stamp_ns) <= MAX_POSE_GAP_NS:
            if stamp_ns - latest_stamp_ns >= MIN_POSE_INTERVAL_NS:
                self._append_pose(raw_pose)
            else:
                self._step_start_ns = min(self._step_start_ns, stamp_ns)
            return False
        if pending_pose is None or not 0 < stamp_ns - pending_pose.stamp_ns <= MAX_POSE_GAP_NS:
            self._out_of_sequence_pose = raw_pose
            return False

        has_jumped_back = pending_pose.stamp_ns <= latest_stamp_ns
        if has_jumped_back:
            last_sample = self._samples[-1]
            self._samples.clear()
            if self._is_odometry:
                self._step_start_ns = pending_pose.stamp_ns - (stamp_ns - pending_pose.stamp_ns)
                self._samples.append(replace(last_sample, stamp_ns=self._step_start_ns))
        self._append_pose(pending_pose)
        self._append_pose(raw_pose)
        return has_jumped_back

    def interpolate_sample(self, stamp_ns: int) -> OdometrySample | None:
        """Return the sample at `stamp_ns`: interpolated linearly, or extrapolated from the last two samples.

        The totals and the covariance are those of the later sample, but an extrapolation adds to `gap_variance`.
        Return None before the first sample, or if the interval between the two samples or the extrapolation is longer
        than `MAX_POSE_GAP_NS`. That limit does not depend on the stream's rate, so a short dropout loses no fixes.
        """
        later_index = min(self._count_samples_before(stamp_ns), len(self._samples) - 1)
        if later_index >= 0 and self._samples[later_index].stamp_ns == stamp_ns:
            return self._samples[later_index]
        if later_index < 1:
            return None
        earlier = self._samples[later_index - 1]
        later = self._samples[later_index]
        interval_ns = later.stamp_ns - earlier.stamp_ns
        extrapolation_ns = max(stamp_ns - later.stamp_ns, 0)
        if extrapolation_ns > MAX_POSE_GAP_NS:
            return None
        elapsed_ns = stamp_ns - earlier.stamp_ns
        pose = interpolate_between_poses(earlier.pose, later.pose, elapsed_ns, interval_ns, MAX_POSE_GAP_NS)
        if math.isnan(pose[0]):
            return None
        extrapolation_std = EXTRAPOLATION_STD_PER_S * extrapolation_ns / 1e9
        return replace(later, stamp_ns=stamp_ns, pose=pose, gap_variance=later.gap_variance + extrapolation_std**2)

    def _count_samples_before(self, stamp_ns: int) -> int:
        """Return the number of samples older than `stamp_ns`, which is the index of the first one at or after it."""
        return bisect_left(self._samples, stamp_ns, key=lambda sample: sample.stamp_ns)

    def _compute_source_intervals(self) -> IntArray:
        """Return the intervals in ns between the poses before decimation. Merged ones are taken to have been equal."""
        stamp_ns: IntArray = np.array([sample.stamp_ns for sample in self._samples], np.int64)
        total_step_counts: IntArray = np.array([sample.step_count for sample in self._samples], np.int64)
        step_counts = total_step_counts[1:] - total_step_counts[:-1]
        return np.repeat(np.diff(stamp_ns) // step_counts, step_counts)

    def _append_pose(self, raw_pose: _RawPose) -> None:
        """Append the latest sample's pose plus the motion to `raw_pose`, and then discard or decimate old samples.

        An odometry reset adds no motion but increases `gap_variance`. A jump of any other stream clears the buffer.
        """
        initial_pose = np.zeros(3) if self._is_odometry else raw_pose.pose.copy()
        sample = OdometrySample(raw_pose.stamp_ns, initial_pose, covariance=raw_pose.covariance)
        if previous := self.latest_sample:
            elapsed_s = (raw_pose.stamp_ns - self._step_start_ns) / 1e9
            increment, is_reset = compute_odometry_increments(self._last_raw_pose, raw_pose.pose, np.array(elapsed_s))
            gap_std = 0.0
            if is_reset:
                self.reset_count += 1
                gap_std = min(RESET_STD_PER_S * elapsed_s, MAX_RESET_STD)
            if is_reset and not self._is_odometry:
                self._samples.clear()
            else:
                sample = OdometrySample(
                    stamp_ns=raw_pose.stamp_ns,
                    pose=previous.pose + create_rotation_matrix(previous.pose[2]) @ increment,
                    gap_variance=previous.gap_variance + gap_std**2,
                    distance_travelled_m=previous.distance_travelled_m + math.hypot(*increment[:2]),
                    covariance=raw_pose.covariance,
                    step_count=previous.step_count + 1,
                )
        self._last_raw_pose = raw_pose.pose
        self._step_start_ns = raw_pose.stamp_ns
        self._samples.append(sample)
        # One expired sample stays, so that the whole duration can be interpolated.
        while len(self._samples) > 2 and self._samples[1].stamp_ns < raw_pose.stamp_ns - self._duration_ns:
            self._samples.popleft()
        if previous and self._duration_ns > POSE_BUFFER_DURATION_NS:
            self._decimate_samples(
                previous.stamp_ns - POSE_BUFFER_DURATION_NS, raw_pose.stamp_ns - POSE_BUFFER_DURATION_NS
            )

    def _decimate_samples(self, start_ns: int, end_ns: int) -> None:
        """Decimate the samples in [`start_ns`, `end_ns`), which have just become older than `POSE_BUFFER_DURATION_NS`.

        Each one's predecessor is deleted if the merged interval is at most `HISTORY_INTERVAL_NS`.
        """
        samples = self._samples
        index = max(self._count_samples_before(start_ns), 2)
        while index < len(samples) and samples[index].stamp_ns < end_ns:
            if samples[index].stamp_ns - samples[index - 2].stamp_ns <= HISTORY_INTERVAL_NS:
                del samples[index - 1]
            else:
                index += 1
