"""The geometry between a position in the level gNB frame and the array's measurement of it.

A measurement is (u, v, r): the direction cosines along the array's y and z axes, and the slant range.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nr_positioning.core.array_types import FloatArray

# Indices into a measurement.
U_INDEX = 0
V_INDEX = 1
RANGE_INDEX = 2

MIN_HORIZONTAL_AXIS_LENGTH = 0.5  # cos 60°; assumed: a steeper y axis measures mostly elevation
RANGE_EPSILON_M = 1e-9  # assumed: prevents a division by zero at the array's centre
MIN_JACOBIAN_RANGE_M = 1e-3  # assumed: bounds the Jacobian there


@dataclass(frozen=True)
class Mounting:
    """The height and the orientation of an array, relative to the horizontal plane in which a UE's antenna moves."""

    ue_z_m: float  # in the gNB frame: negative below the gNB
    tilt_rad: float = 0.0  # about y: positive points the boresight down
    roll_rad: float = 0.0  # about the boresight: positive raises the array's left end

    @cached_property
    def axes(self) -> FloatArray:
        """The array's boresight, y axis and z axis in the gNB frame, as the rows of a [3, 3] matrix."""
        cos_tilt = math.cos(self.tilt_rad)
        sin_tilt = math.sin(self.tilt_rad)
        cos_roll = math.cos(self.roll_rad)
        sin_roll = math.sin(self.roll_rad)
        return np.array(
            [
                [cos_tilt, 0, -sin_tilt],
                [sin_tilt * sin_roll, cos_roll, cos_tilt * sin_roll],
                [sin_tilt * cos_roll, -sin_roll, cos_tilt * cos_roll],
            ]
        )

    @property
    def y_axis(self) -> FloatArray:
        """The array's y axis in the gNB frame, [3], along which it measures the AoA."""
        return np.asarray(self.axes[1])

    @cached_property
    def is_bearing_observable(self) -> bool:
        """Whether the array's y axis is within 60° of level."""
        return math.hypot(*self.y_axis[:2]) >= MIN_HORIZONTAL_AXIS_LENGTH

    def predict_measurement(self, position_m: FloatArray) -> FloatArray:
        """Return (u, v, r), [..., 3], for a UE at `position_m` (x, y), [..., 2].

        With p = (x, y, ue_z_m) and the array's axes a_y and a_z: r = |p|, u = a_y · p / r and v = a_z · p / r.
        """
        range_m = np.sqrt(position_m[..., :1] ** 2 + position_m[..., 1:] ** 2 + self.ue_z_m**2)
        projection_m = position_m @ self.axes[1:, :2].T + self.ue_z_m * self.axes[1:, 2]
        direction_cosines = projection_m / np.maximum(range_m, RANGE_EPSILON_M)
        return np.concatenate([direction_cosines.clip(-1, 1), range_m], -1)

    def linearize_measurement(self, position_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `predict_measurement` of `position_m`, [..., 2], and its Jacobian, [..., 3, 2].

        ∂r/∂p = p / r and ∂u/∂p = (a_y - u p / r) / r, and likewise for v.
        """
        measurement = self.predict_measurement(position_m)
        range_m = np.maximum(measurement[..., RANGE_INDEX:, None], MIN_JACOBIAN_RANGE_M)
        range_jacobian = position_m[..., None, :] / range_m
        direction_jacobian = (self.axes[1:, :2] - measurement[..., :RANGE_INDEX, None] * range_jacobian) / range_m
        return measurement, np.concatenate([direction_jacobian, range_jacobian], -2)

    def compute_angle_and_range(self, position_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the AoA asin(u) in radians and the slant range in metres, each [...], of `position_m`, [..., 2]."""
        measurement = self.predict_measurement(position_m)
        return np.arcsin(measurement[..., U_INDEX]), measurement[..., RANGE_INDEX]

    def compute_position(self, angle_rad: FloatArray, range_m: FloatArray) -> FloatArray:
        """Return the position (x, y), [..., 2], in front of the array with the AoA `angle_rad` and slant `range_m`.

        That is where the cone a_y · p = r sin(angle) meets the sphere |p| = r at the UE's height. If they do not meet
        there, the result lies in the vertical plane through the array's y axis.
        """
        axis_x, axis_y, axis_z = self.y_axis.tolist()
        horizontal_length = math.hypot(axis_x, axis_y)
        lateral_m = (range_m * np.sin(angle_rad) - axis_z * self.ue_z_m) / horizontal_length
        forward_m = np.sqrt(np.maximum(range_m * range_m - lateral_m * lateral_m - self.ue_z_m**2, 0))
        forward_sign = math.copysign(1, axis_y)  # an array that is upside down still faces forward
        # As complex numbers x + jy, so that one product rotates into the gNB frame.
        lateral_direction = complex(axis_x, axis_y) / horizontal_length
        position_m = np.asarray((lateral_m - 1j * forward_sign * forward_m) * lateral_direction, complex)
        return position_m[..., None].view(float)
