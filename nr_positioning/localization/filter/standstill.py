"""Detects that the odometry reports motion while the channel shows that the antenna stands still.

Motion along the bearing changes no AoA, and the multipath map is flat in places. But the phases of the reflections
change within some decimetres of any motion, so reflections that stay coherent contradict the odometry without a map.
"""

import math

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import CoherentInterval
from nr_positioning.core.pose_buffer import PoseBuffer
from nr_positioning.core.se2 import transform_points

# The displacement counts fully once it exceeds its limit by a quarter. Assumed: a false alarm barely exceeds the limit.
EXCESS_GAIN = 5.0
# The position of the standstill is kept within this Mahalanobis distance. Assumed: inside the 95% ellipse.
COVERED_DISTANCE = 2.0
ALARM_TIMEOUT_NS = 3_000_000_000  # ends an alarm once the gNB's fixes stop, as after a handover. Assumed.
START_TOLERANCE_NS = 1_000_000  # Assumed: absorbs the rounding of an interval's duration.


class StandstillMonitor:
    """Compares one gNB's coherent intervals with `odometry_buffer`, for the antenna at `antenna_in_base` [2]."""

    def __init__(self, odometry_buffer: PoseBuffer, antenna_in_base: FloatArray) -> None:
        self._odometry_buffer = odometry_buffer
        self._antenna_in_base = antenna_in_base
        self._start_ns = 0  # of the current interval
        self._start_position_m: FloatArray | None = None  # of the antenna, in the odometry frame
        self._variance_m2 = 0.0  # that has been returned for the current interval
        self._alarm_stamp_ns: int | None = None  # of the latest interval's end, if all its motion is in doubt

    @property
    def has_alarm(self) -> bool:
        """Whether a recent interval contradicts the odometry."""
        latest_sample = self._odometry_buffer.latest_sample
        if latest_sample is None or self._alarm_stamp_ns is None:
            return False
        return abs(latest_sample.stamp_ns - self._alarm_stamp_ns) < ALARM_TIMEOUT_NS

    def add_interval(self, interval: CoherentInterval, stamp_ns: int, pose: FloatArray) -> FloatArray | None:
        """Add the `interval` that lasts until `stamp_ns`, when the odometry gives the base's `pose` [3].

        Return the error that this adds to the antenna's position, as one standard deviation [2] in the base's frame, or
        None if there is none. All errors of one interval add up to a covariance that covers the position at its start.
        """
        start_ns = stamp_ns - round(interval.duration_s * 1e9)
        if abs(start_ns - self._start_ns) > START_TOLERANCE_NS:
            sample = self._odometry_buffer.interpolate_sample(start_ns)
            self._start_ns = start_ns
            self._start_position_m = transform_points(sample.pose, self._antenna_in_base) if sample else None
            self._variance_m2 = 0.0
        position_m = transform_points(pose, self._antenna_in_base)
        if self._start_position_m is None:  # the interval began before the stored odometry
            self._start_position_m = position_m

        x_m, y_m = position_m - self._start_position_m
        distance_m = math.hypot(x_m, y_m)
        error_m = min(distance_m, EXCESS_GAIN * max(distance_m - interval.max_distance_m, 0))
        self._alarm_stamp_ns = stamp_ns if error_m > interval.max_distance_m else None
        added_variance_m2 = (error_m / COVERED_DISTANCE) ** 2 - self._variance_m2
        if not added_variance_m2 > 0:
            return None
        self._variance_m2 += added_variance_m2
        direction_rad = math.atan2(y_m, x_m) - pose[2]
        return np.multiply(math.sqrt(added_variance_m2), [math.cos(direction_rad), math.sin(direction_rad)])
