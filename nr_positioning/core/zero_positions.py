"""Detection of the all-zero positions that a driver sends while it has no pose.

A robot can also be exactly at the origin, so zeros count as a position if an adjacent position is near the origin.
"""

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray

MAX_COORDINATE_M = 1e9  # assumed: a larger value is a placeholder
ORIGIN_TOLERANCE_M = 0.15  # assumed: a robot that starts at the origin is this close to it at its next pose
ODOMETRY_RESET_TIMEOUT_NS = 3 * 10**9  # assumed: odometry that jumps to zero and stays there this long has been reset


def compute_valid_pose_mask(position_m: FloatArray) -> BoolArray:
    """Return which rows of `position_m`, [n, axes] in order of time, are measurements: [n].

    A driver without a pose sends NaN or zeros. Zeros count as a position only if the next non-zero position (or, at the
    end, the last one) is within `ORIGIN_TOLERANCE_M`, or if there is none.
    """
    is_finite = np.asarray((abs(position_m) < MAX_COORDINATE_M).all(axis=1))
    is_nonzero = position_m.any(axis=1)
    nonzero_indices = np.flatnonzero(is_finite & is_nonzero)
    if not len(nonzero_indices):
        return is_finite
    # The search omits the last index, so that the rows after it get that index too.
    next_nonzero_index = nonzero_indices[np.searchsorted(nonzero_indices[:-1], np.arange(len(position_m)))]
    is_next_near_origin = abs(position_m[next_nonzero_index]).max(axis=1) < ORIGIN_TOLERANCE_M
    return np.asarray(is_finite & (is_nonzero | is_next_near_origin))


class ZeroPositionFilter:
    """Applies `compute_valid_pose_mask` to a live stream, in which the next non-zero position is not known yet.

    Two assumptions replace it. If `is_odometry`, zeros that last for `ODOMETRY_RESET_TIMEOUT_NS` are a reset, after
    which the motion starts at the origin. Any other source is assumed never to be exactly at its origin.
    """

    def __init__(self, is_odometry: bool) -> None:
        self._is_odometry = is_odometry
        self._last_nonzero_position_m: FloatArray | None = None
        self._last_nonzero_stamp_ns = 0

    def accept_position(self, stamp_ns: int, position_m: FloatArray) -> bool:
        """Return whether the stream's next finite `position_m`, [axes], at `stamp_ns` is a measurement."""
        if position_m.any():
            self._last_nonzero_position_m = position_m
            self._last_nonzero_stamp_ns = stamp_ns
            return True
        if not self._is_odometry:
            return False
        elapsed_ns = stamp_ns - self._last_nonzero_stamp_ns
        if self._last_nonzero_position_m is None or not 0 <= elapsed_ns < ODOMETRY_RESET_TIMEOUT_NS:
            return True
        return bool(compute_valid_pose_mask(np.array([self._last_nonzero_position_m, position_m]))[-1])
