"""The odometry model: true step = measured step + J b + w.

A step is (forward, left, yaw) in the robot's frame at its start. b is the odometry bias (see `OdometryBiasIndex`),
J its Jacobian, and w a random walk whose variance depends on the noise level.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.se2 import compute_relative_pose, create_rotation_matrix, transform_points
from nr_positioning.core.trajectory import Trajectory, compute_odometry_increments


class OdometryBiasIndex(IntEnum):
    """The elements of the odometry bias b."""

    DISTANCE_SCALE = 0
    YAW_SCALE = 1
    GYRO_BIAS = 2
    YAW_PER_DISTANCE = 3
    SPEED_BIAS = 4


# The prior standard deviations of b. Assumed: those of uncalibrated wheel odometry.
ODOMETRY_BIAS_STD = np.array(
    [
        0.05,  # DISTANCE_SCALE, relative
        0.04,  # YAW_SCALE, relative
        2e-3,  # GYRO_BIAS, rad/s
        5e-3,  # YAW_PER_DISTANCE, rad/m, from unequal wheel diameters
        0.01,  # SPEED_BIAS, m/s
    ]
)
# The correlation distance of b, and of every other bias that is almost constant. Assumed.
BIAS_CORRELATION_DISTANCE_M = 3000.0
# The distance that adds as much position variance as one radian of rotation. Assumed.
EQUIVALENT_DISTANCE_M_PER_RAD = 0.2
# The distance that adds as much position variance as one second in motion. Assumed.
EQUIVALENT_DISTANCE_M_PER_S = 0.01


@dataclass(frozen=True)
class OdometryNoise:
    """One noise level: the size of the random walk w, and of the bias b."""

    position_std_m: float  # after one metre
    heading_std_rad: float  # after one second in motion, or one radian of rotation
    bias_std_ratio: float  # to ODOMETRY_BIAS_STD

    @property
    def bias_std(self) -> FloatArray:
        """The [5] prior standard deviations of b at this level."""
        return np.asarray(self.bias_std_ratio * ODOMETRY_BIAS_STD)

    def compute_step_variance(self, step: FloatArray, elapsed_s: FloatArray) -> FloatArray:
        """Return the [..., 3] variance of w for a measured `step` [..., 3] that took `elapsed_s` [...].

        It is in m², m² and rad². The position's variance grows in proportion to the distance, and the yaw's to the time
        in motion plus the rotation. Both are zero if the odometry reports no motion at all.
        """
        distance_m = np.hypot(step[..., 0], step[..., 1])
        rotation_rad = abs(step[..., 2])
        moving_s = np.where(distance_m + rotation_rad > 0, elapsed_s, 0.0)
        equivalent_distance_m = (
            distance_m + EQUIVALENT_DISTANCE_M_PER_RAD * rotation_rad + EQUIVALENT_DISTANCE_M_PER_S * moving_s
        )
        variance = np.empty(step.shape)
        variance[..., :2] = (self.position_std_m**2 * equivalent_distance_m)[..., None]
        variance[..., 2] = self.heading_std_rad**2 * (moving_s + rotation_rad)
        return variance


# The filter and the smoother estimate which level applies. Assumed: the levels range from wheels with a gyro on smooth
# concrete to integrated velocity commands.
ODOMETRY_NOISE_LEVELS = (
    OdometryNoise(position_std_m=0.005, heading_std_rad=0.002, bias_std_ratio=0.35),
    OdometryNoise(position_std_m=0.006, heading_std_rad=0.006, bias_std_ratio=0.35),
    OdometryNoise(position_std_m=0.015, heading_std_rad=0.008, bias_std_ratio=0.6),
    OdometryNoise(position_std_m=0.035, heading_std_rad=0.025, bias_std_ratio=1.0),
    OdometryNoise(position_std_m=0.08, heading_std_rad=0.09, bias_std_ratio=1.0),
)
# The variance of w is linear in the squared parameters, so one evaluation with UNIT_NOISE serves all levels.
UNIT_NOISE = OdometryNoise(position_std_m=1.0, heading_std_rad=1.0, bias_std_ratio=1.0)
LEVEL_VARIANCES = np.square(
    [(level.position_std_m, level.position_std_m, level.heading_std_rad) for level in ODOMETRY_NOISE_LEVELS]
)
# The index of the level that applies until the measurements indicate another. Assumed: the second noisiest.
INITIAL_NOISE_LEVEL = len(ODOMETRY_NOISE_LEVELS) - 2


@dataclass(frozen=True, eq=False)
class OdometryStep:
    """The measured motion of a point on the robot, in the robot's frame at the start of the motion."""

    displacement: FloatArray  # [3] forward and left in metres, yaw in radians
    bias_jacobian: FloatArray  # [3, 5] by b / ODOMETRY_BIAS_STD
    noise_covariance: FloatArray  # [noise levels, 3, 3]

    @property
    def motion(self) -> float:
        """The size of the step: metres travelled plus radians turned."""
        forward_m, left_m, yaw_rad = self.displacement
        return math.hypot(forward_m, left_m) + math.fabs(yaw_rad)

    @classmethod
    def from_poses(
        cls,
        start_pose: FloatArray,
        end_pose: FloatArray,
        elapsed_s: float,
        gap_variance: float,
        point_in_base: FloatArray,
    ) -> Self:
        """Compute the step of `point_in_base` [2] while the base moves from `start_pose` [3] to `end_pose` [3].

        `elapsed_s` is negative for a step back in time. `gap_variance`, in m² and rad², is added on each axis for
        motion that the odometry did not report.
        """
        base_step = compute_relative_pose(start_pose, end_pose)
        lever_arm_m = create_rotation_matrix(base_step[2])[:2, :2] @ point_in_base
        displacement = base_step.copy()
        displacement[:2] += lever_arm_m - point_in_base

        # A yaw error rotates the lever arm, and half of the translation, since it accumulates during the step.
        step_jacobian = np.eye(3)
        step_jacobian[0, 2] = -lever_arm_m[1] - base_step[1] / 2
        step_jacobian[1, 2] = lever_arm_m[0] + base_step[0] / 2

        unit_variance = UNIT_NOISE.compute_step_variance(base_step, np.array(abs(elapsed_s)))
        variance = LEVEL_VARIANCES * unit_variance + gap_variance
        return cls(
            displacement=displacement,
            bias_jacobian=step_jacobian @ compute_bias_jacobian(base_step, np.array(elapsed_s)) * ODOMETRY_BIAS_STD,
            noise_covariance=step_jacobian * variance[:, None] @ step_jacobian.T,
        )

    @classmethod
    def from_position_error(cls, error_m: FloatArray) -> Self:
        """Create a step without motion that adds `error_m` [2], forward and left, as one standard deviation."""
        pose_error = np.append(error_m, 0)
        return cls(
            displacement=np.zeros(3),
            bias_jacobian=np.zeros((3, len(ODOMETRY_BIAS_STD))),
            noise_covariance=np.tile(np.outer(pose_error, pose_error), (len(ODOMETRY_NOISE_LEVELS), 1, 1)),
        )


def compute_bias_jacobian(step: FloatArray, elapsed_s: FloatArray) -> FloatArray:
    """Return J [..., 3, 5], the derivative by the bias b of a `step` [..., 3] that took `elapsed_s` [...].

    b is in the units of ODOMETRY_BIAS_STD, not normalized. J is zero at a standstill.
    """
    moving_s = np.where(step.any(-1), elapsed_s, 0.0)
    jacobian = np.zeros((*step.shape, len(ODOMETRY_BIAS_STD)))
    jacobian[..., :2, OdometryBiasIndex.DISTANCE_SCALE] = step[..., :2]
    jacobian[..., 0, OdometryBiasIndex.SPEED_BIAS] = moving_s
    jacobian[..., 2, OdometryBiasIndex.YAW_SCALE] = step[..., 2]
    jacobian[..., 2, OdometryBiasIndex.GYRO_BIAS] = moving_s
    jacobian[..., 2, OdometryBiasIndex.YAW_PER_DISTANCE] = step[..., 0]
    return jacobian


def remove_odometry_resets(odometry: Trajectory) -> Trajectory:
    """Integrate the steps of `odometry` from its first pose, so that a reset is no motion and the yaw does not wrap."""
    steps, _ = compute_odometry_increments(odometry.pose[:-1], odometry.pose[1:], np.diff(odometry.stamp_ns) / 1e9)
    start_yaw_rad = odometry.pose[0, 2] + np.cumsum(steps[:, 2]) - steps[:, 2]
    start_rotations = np.outer(start_yaw_rad, [0, 0, 1])  # poses without a translation
    translations_m = transform_points(start_rotations, steps[:, :2])  # in the odometry's frame
    increments = np.column_stack([translations_m, steps[:, 2]])
    poses = np.cumsum(np.concatenate([odometry.pose[:1], increments]), axis=0)
    return Trajectory(odometry.stamp_ns, poses, odometry.frame)
