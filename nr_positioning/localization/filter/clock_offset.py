"""The effect of an offset τ between the stamps of the fixes and those of the odometry.

A fix that is stamped τ too late measures the antenna where it was τ earlier. At a constant velocity that cannot be told
from another position, but each turn and each change of speed shows it.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.pose_buffer import OdometrySample
from nr_positioning.localization.filter.gaussian_mixture import CLOCK_OFFSET, CLOCK_OFFSET_STD_S, GaussianMixture

LAG_STEP_S = 0.4  # between the points of a track. Assumed: long enough to average the odometry's jitter.
TRACK_LAGS_S = LAG_STEP_S * np.arange(11)  # A larger offset is extrapolated. Assumed.
STATIONARY_TRACK_M = np.zeros((len(TRACK_LAGS_S), 2))


class MeasuredPositions(NamedTuple):
    """The positions of the antenna that a fix measures under each component."""

    position_m: FloatArray  # [c, 2]
    jacobian: FloatArray  # [c, 2, CLOCK_OFFSET + 1] by the states up to the clock offset


class TrackHistory:
    """Stores the odometry's recent positions of the antenna at `antenna_in_base` [2], as complex numbers x + jy."""

    def __init__(self, antenna_in_base: FloatArray) -> None:
        self._antenna_in_base = complex(*antenna_in_base)
        self._stamps_s: deque[float] = deque()
        self._positions_m: deque[complex] = deque()

    def add_sample(self, sample: OdometrySample) -> FloatArray:
        """Store the odometry `sample`, unless a later one is stored, and return the antenna's track up to it.

        The track holds the [TRACK_LAGS_S, 2] earlier positions, relative to the antenna and in the robot's axes.
        """
        x_m, y_m, yaw_rad = sample.pose.tolist()
        rotation = complex(math.cos(yaw_rad), math.sin(yaw_rad))
        position_m = complex(x_m, y_m) + rotation * self._antenna_in_base
        stamp_s = sample.stamp_ns / 1e9
        if not self._stamps_s or stamp_s > self._stamps_s[-1]:
            self._stamps_s.append(stamp_s)
            self._positions_m.append(position_m)
        while len(self._stamps_s) > 1 and self._stamps_s[1] < stamp_s - TRACK_LAGS_S[-1]:
            self._stamps_s.popleft()
            self._positions_m.popleft()
        earlier_m = np.asarray(np.interp(stamp_s - TRACK_LAGS_S, self._stamps_s, self._positions_m))
        return np.asarray((earlier_m - earlier_m[0]) / rotation)[:, None].view(float)


def compute_measured_positions(mixture: GaussianMixture, track_m: FloatArray) -> MeasuredPositions:
    """Return p + R(yaw) s(τ) for each component of `mixture`, where s interpolates `track_m` from `TrackHistory`."""
    return MeasuredPositions(*_shift_positions(mixture.mean, CLOCK_OFFSET, CLOCK_OFFSET_STD_S, track_m))


@compile_kernel
def _shift_positions(
    mean: FloatArray, offset_index: int, offset_std_s: float, track_m: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Implement `compute_measured_positions` for `mean` [c, n], whose state `offset_index` is τ / `offset_std_s`."""
    position_m = np.empty((len(mean), 2))
    jacobian = np.zeros((len(mean), 2, offset_index + 1))
    for component in range(len(mean)):
        lag_steps = mean[component, offset_index] * offset_std_s / LAG_STEP_S
        index = max(min(int(lag_steps), len(track_m) - 2), 0)  # the first and the last segment also extrapolate
        start_m = complex(track_m[index, 0], track_m[index, 1])
        segment_m = complex(track_m[index + 1, 0], track_m[index + 1, 1]) - start_m
        rotation = complex(math.cos(mean[component, 2]), math.sin(mean[component, 2]))
        shift_m = rotation * (start_m + (lag_steps - index) * segment_m)
        offset_derivative_m = rotation * segment_m * offset_std_s / LAG_STEP_S

        position_m[component, 0] = mean[component, 0] + shift_m.real
        position_m[component, 1] = mean[component, 1] + shift_m.imag
        jacobian[component, 0, 0] = 1
        jacobian[component, 1, 1] = 1
        jacobian[component, 0, 2] = -shift_m.imag
        jacobian[component, 1, 2] = shift_m.real
        jacobian[component, 0, offset_index] = offset_derivative_m.real
        jacobian[component, 1, offset_index] = offset_derivative_m.imag
    return position_m, jacobian
