"""Corrections that keep the filter consistent in the directions which the fixes do not observe."""

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.se2 import rotate_by_right_angle
from nr_positioning.localization.filter.gaussian_mixture import (
    MOTION_STATE_COUNT,
    ODOMETRY_BIAS,
    POSE,
    POSITION,
    YAW,
    GaussianMixture,
    compute_outer_products,
    transform_pose_covariance,
)
from nr_positioning.localization.models.odometry_model import ODOMETRY_BIAS_STD, OdometryBiasIndex

IDENTITY_JACOBIAN = np.eye(POSE.stop, MOTION_STATE_COUNT)[None]


def transport_covariance(mixture: GaussianMixture, position_change_m: FloatArray) -> None:
    """Move the covariances of `mixture` in place with `position_change_m` [c, 2], the correction of an update.

    One gNB's AoA observes neither a rotation of the trajectory about the gNB nor a change of its scale. Those two
    directions depend on the estimated position, so an extended Kalman filter gains false information about them when
    the estimate moves. Treating the correction as a motion, with that motion's Jacobians by the yaw and the distance
    scale, keeps them unobserved, as in an invariant filter.
    """
    scale_index = OdometryBiasIndex.DISTANCE_SCALE
    jacobian = IDENTITY_JACOBIAN.repeat(len(mixture), axis=0)
    jacobian[:, POSITION, YAW] = rotate_by_right_angle(position_change_m)
    jacobian[:, POSITION, ODOMETRY_BIAS.start + scale_index] = position_change_m * ODOMETRY_BIAS_STD[scale_index]
    transform_pose_covariance(mixture, jacobian)


def constrain_mean_to_zero(mixture: GaussianMixture, state_index: int) -> None:
    """Condition the means of `mixture` in place on the state `state_index` being zero, and keep the covariances.

    With i = `state_index`: x ← x - P[:, i] x[i] / P[i, i].
    """
    cross_covariance = mixture.covariance[..., state_index]
    mixture.mean -= cross_covariance * (mixture.mean[:, state_index] / cross_covariance[:, state_index])[:, None]


def add_rotation_uncertainty(mixture: GaussianMixture, centre_m: FloatArray, rotation_std_rad: float) -> None:
    """Add to the poses of `mixture`, in place, the covariance of a random rotation about `centre_m` [2].

    Its angle has the standard deviation `rotation_std_rad`. It moves a pose at (x, y) from the centre by (-y, x, 1) per
    radian.
    """
    x_m, y_m = (mixture.mean[:, POSITION] - centre_m).T
    pose_change = rotation_std_rad * np.column_stack([-y_m, x_m, np.ones_like(x_m)])
    mixture.covariance[:, POSE, POSE] += compute_outer_products(pose_change)
