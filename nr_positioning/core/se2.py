"""The algebra of planar poses (x, y, yaw), in metres and radians. Leading dimensions broadcast.

`b_in_a` is the pose of frame b in frame a. Only `wrap_angle` and `subtract_states` wrap the yaw.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray

_RIGHT_ANGLE_SIGNS = np.array([-1.0, 1.0])


def wrap_angle(angle_rad: FloatArray) -> FloatArray:
    """Return `angle_rad` wrapped into [-π, π)."""
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def transform_points(pose: FloatArray, point: FloatArray) -> FloatArray:
    """Transform `point`, [..., 2 or more], from the frame at `pose`, [..., 3], to its parent frame: [..., 2]."""
    cos_yaw = np.cos(pose[..., 2])
    sin_yaw = np.sin(pose[..., 2])
    x = point[..., 0]
    y = point[..., 1]
    return np.stack([pose[..., 0] + cos_yaw * x - sin_yaw * y, pose[..., 1] + sin_yaw * x + cos_yaw * y], axis=-1)


def rotate_by_right_angle(vector: FloatArray) -> FloatArray:
    """Return (-y, x) for each `vector`, [..., 2]: its derivative by the angle of a rotation about the origin."""
    return np.asarray(vector[..., ::-1] * _RIGHT_ANGLE_SIGNS)


def compose_poses(b_in_a: FloatArray, c_in_b: FloatArray) -> FloatArray:
    """Return the pose of c in a from `b_in_a` and `c_in_b`, all [..., 3]."""
    return np.concatenate([transform_points(b_in_a, c_in_b), b_in_a[..., 2:] + c_in_b[..., 2:]], axis=-1)


def invert_pose(b_in_a: FloatArray) -> FloatArray:
    """Return the pose of a in b from `b_in_a`, both [..., 3]."""
    inverse_rotation = b_in_a * [0, 0, -1]
    inverse_translation = b_in_a * [-1, -1, 0]
    return compose_poses(inverse_rotation, inverse_translation)


def compute_relative_pose(a_in_frame: FloatArray, b_in_frame: FloatArray) -> FloatArray:
    """Return the pose of b in a from `a_in_frame` and `b_in_frame`, all [..., 3].

    The positions are subtracted before the rotation, so that equal poses give exactly zero.
    """
    inverse_rotation = a_in_frame * [0, 0, -1]
    return compose_poses(inverse_rotation, b_in_frame - a_in_frame * [1, 1, 0])


def subtract_states(minuend: FloatArray, subtrahend: FloatArray) -> FloatArray:
    """Return `minuend` - `subtrahend` with the yaw wrapped, for states, [..., 3 or more], that begin with a pose."""
    difference = minuend - subtrahend
    difference[..., 2] = wrap_angle(difference[..., 2])
    return difference


def create_rotation_matrix(yaw_rad: float) -> FloatArray:
    """Return the matrix, [3, 3], that rotates a pose increment from a frame at `yaw_rad` into its parent frame."""
    cos_yaw = math.cos(yaw_rad)
    sin_yaw = math.sin(yaw_rad)
    return np.array([[cos_yaw, -sin_yaw, 0], [sin_yaw, cos_yaw, 0], [0, 0, 1]])


class Similarity(NamedTuple):
    """The transform p → translation_m + factor · p of positions x + jy. `factor` holds a rotation and a scale."""

    translation_m: complex = 0j
    factor: complex = 1 + 0j

    @classmethod
    def from_positions(cls, source_m: ComplexArray, target_m: ComplexArray, weight: FloatArray | None = None) -> Self:
        """Fit the transform from `source_m` to `target_m`, [n] each, by least squares with `weight`, [n].

        For the centred positions p and q, the factor is Σ w q conj(p) / Σ w |p|². It is one if all p coincide.
        """
        source_centroid_m = np.average(source_m, weights=weight)
        target_centroid_m = np.average(target_m, weights=weight)
        centred_m = source_m - source_centroid_m
        variance_m2 = np.average(abs(centred_m) ** 2, weights=weight)
        covariance_m2 = np.average((target_m - target_centroid_m) * centred_m.conj(), weights=weight)
        factor = complex(covariance_m2 / variance_m2) if variance_m2 > 0 else 1 + 0j
        return cls(complex(target_centroid_m - factor * source_centroid_m), factor)

    def transform_positions(self, position_m: ComplexArray) -> ComplexArray:
        """Return the transformed `position_m`, of any shape."""
        return self.translation_m + self.factor * position_m

    def transform_poses(self, pose: FloatArray) -> FloatArray:
        """Return the transformed `pose`, [..., 3]."""
        position_m = self.transform_positions(np.asarray(pose[..., :2] @ [1, 1j], complex))
        return np.stack([position_m.real, position_m.imag, pose[..., 2] + np.angle(self.factor)], -1)
