"""Detection of two publishers on a live pose topic or edge of tf, by the rule that applies to a bag."""

from collections import deque

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.interleaved_sources import diagnose_interleaved_sources
from nr_positioning.core.pose_buffer import MAX_POSE_GAP_NS
from nr_positioning.core.trajectory import Trajectory

# Derived: a second source at 1 Hz causes 40 jumps in this time, and the detection needs more than 30.
WINDOW_NS = 20 * 10**9
MAX_POSE_COUNT = 20_000  # Derived: that window at 1 kHz, the assumed highest rate of odometry.
# The poses between two checks: at least a count, and at least a fraction of the window, so that the time for each pose
# does not grow with the rate. Both are assumed.
MIN_CHECK_PERIOD_COUNT = 10
MIN_CHECK_PERIOD_FRACTION = 0.01


class InterleavingMonitor:
    """Checks the last WINDOW_NS of the poses of the source `name`. `error_message` is empty unless they alternate."""

    def __init__(self, name: str) -> None:
        self.error_message = ""
        self._name = name
        self._stamps_ns: deque[int] = deque(maxlen=MAX_POSE_COUNT)
        self._poses: deque[FloatArray] = deque(maxlen=MAX_POSE_COUNT)
        self._unchecked_count = 0

    def add_pose(self, stamp_ns: int, pose: FloatArray) -> None:
        """Add `pose`, [3], unless `stamp_ns` is slightly out of order. A longer jump back clears the window."""
        if self._stamps_ns and 0 <= self._stamps_ns[-1] - stamp_ns <= MAX_POSE_GAP_NS:
            return
        while self._stamps_ns and (self._stamps_ns[-1] > stamp_ns or stamp_ns - self._stamps_ns[0] > WINDOW_NS):
            self._stamps_ns.popleft()
            self._poses.popleft()
        self._stamps_ns.append(stamp_ns)
        self._poses.append(pose)

        self._unchecked_count += 1
        if self._unchecked_count >= max(MIN_CHECK_PERIOD_COUNT, MIN_CHECK_PERIOD_FRACTION * len(self._poses)):
            self._unchecked_count = 0
            diagnosis = diagnose_interleaved_sources(Trajectory(np.array(self._stamps_ns), np.array(self._poses)))
            self.error_message = f"{self._name} keeps jumping. It {diagnosis}" if diagnosis else ""
