"""A planar pose with its covariance."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.se2 import create_rotation_matrix, subtract_states

# The largest standard deviations at which a pose estimate counts as converged. Both are assumed.
CONVERGED_POSITION_STD_M = 2.0
CONVERGED_YAW_STD_RAD = 0.3
MAX_HEADING_STD_RAD = 2 * CONVERGED_YAW_STD_RAD  # assumed: above it, the heading counts as unknown


@dataclass(frozen=True, eq=False)
class PoseWithCovariance2D:
    """A Gaussian estimate of a planar pose."""

    pose: FloatArray  # [3] x, y, yaw
    covariance: FloatArray  # [3, 3]

    @property
    def position_std_m(self) -> float:
        """The root mean square position error, √(σx² + σy²)."""
        return math.sqrt(self.covariance[0, 0] + self.covariance[1, 1])

    @property
    def normalized_std(self) -> float:
        """The larger of the position's and the yaw's standard deviations, each divided by its convergence limit."""
        yaw_std_rad = math.sqrt(self.covariance[2, 2])
        return max(self.position_std_m / CONVERGED_POSITION_STD_M, yaw_std_rad / CONVERGED_YAW_STD_RAD)

    @property
    def has_heading(self) -> bool:
        """Whether the yaw's standard deviation is below `MAX_HEADING_STD_RAD`."""
        return bool(self.covariance[2, 2] < MAX_HEADING_STD_RAD**2)

    def compute_mahalanobis_distance(self, estimate: Self) -> float:
        """Return √(dᵀ (P₁ + P₂)⁻¹ d), where d is the difference between this pose and an independent `estimate`."""
        difference = subtract_states(self.pose, estimate.pose)
        return math.sqrt(difference @ np.linalg.solve(self.covariance + estimate.covariance, difference))

    def apply_lever_arm(self, offset_m: FloatArray) -> Self:
        """Return the pose of the point at `offset_m`, [2], in this pose's frame, with the linearized covariance."""
        offset_x_m, offset_y_m = (create_rotation_matrix(self.pose[2])[:2, :2] @ offset_m).tolist()
        jacobian = np.array([[1, 0, -offset_y_m], [0, 1, offset_x_m], [0, 0, 1]])
        covariance = jacobian @ self.covariance @ jacobian.T
        return type(self)(self.pose + np.array([offset_x_m, offset_y_m, 0]), (covariance + covariance.T) / 2)
