"""The prediction step: an extended Kalman filter's, for each component, from one odometry step."""

import math
from dataclasses import replace

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.localization.filter.gaussian_mixture import (
    CLOCK_OFFSET,
    CLOCK_OFFSET_STD_S,
    CLOCK_SOURCE,
    MOTION_STATES,
    ODOMETRY_SOURCE,
    POSE,
    FaultMode,
    GaussianMixture,
    propagate_gauss_markov,
    transform_pose_covariance,
    transpose_matrices,
)
from nr_positioning.localization.filter.solution_separation import SEPARATION_PARAMETERS
from nr_positioning.localization.models.odometry_model import OdometryStep


def predict_mixture(mixture: GaussianMixture, step: OdometryStep, correlation_distances_m: FloatArray) -> None:
    """Move `mixture` by `step` in place. The states decay by exp(-distance / `correlation_distances_m` [n])."""
    _move_poses(mixture, step)
    clock_variance = step.motion * (SEPARATION_PARAMETERS.clock_fault_std_s / CLOCK_OFFSET_STD_S) ** 2
    mixture.covariance[mixture.is_excluded[:, CLOCK_SOURCE], CLOCK_OFFSET, CLOCK_OFFSET] += clock_variance
    distance_m = math.hypot(*step.displacement[:2])
    propagate_gauss_markov(mixture, slice(None), np.exp(-distance_m / correlation_distances_m))


def predict_poses(mixture: GaussianMixture, step: OdometryStep) -> GaussianMixture:
    """Return the marginal of `mixture` over MOTION_STATES after `step`, without changing `mixture`."""
    marginal = replace(
        mixture,
        mean=mixture.mean[:, MOTION_STATES].copy(),
        covariance=mixture.covariance[:, MOTION_STATES, MOTION_STATES].copy(),
    )
    _move_poses(marginal, step)
    return marginal


def _move_poses(mixture: GaussianMixture, step: OdometryStep) -> None:
    """Apply pose ← pose + R(yaw) M (d + J b + w) to `mixture` in place, for the displacement d of `step`.

    b is the component's normalized odometry bias, J is `step.bias_jacobian`, w the noise, and R rotates by its yaw.
    M is the identity, or diag(1, -1, -1) in the mode MIRRORED_ARRAY, where left and right are exchanged.
    """
    is_mirrored = mixture.fault_mode == FaultMode.MIRRORED_ARRAY.value
    step_to_world, jacobian = _move_means(mixture.mean, is_mirrored, step.displacement, step.bias_jacobian)
    transform_pose_covariance(mixture, jacobian)

    noise_covariance = step.noise_covariance[mixture.odometry_noise_level]
    fault_variance = step.motion * np.square(SEPARATION_PARAMETERS.odometry_fault_std)
    noise_covariance[mixture.is_excluded[:, ODOMETRY_SOURCE]] += np.diag(fault_variance)
    mixture.covariance[:, POSE, POSE] += step_to_world @ noise_covariance @ transpose_matrices(step_to_world)


@compile_kernel
def _move_means(
    mean: FloatArray, is_mirrored: BoolArray, displacement: FloatArray, bias_jacobian: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Apply `_move_poses` to `mean` [c, n] in place, with d = `displacement` [3] and J = `bias_jacobian` [3, biases].

    `is_mirrored` [c] selects M. Return R M [c, 3, 3], and the new pose's Jacobian by the old pose and b.
    """
    pose_count, bias_count = bias_jacobian.shape
    step_to_world = np.zeros((len(mean), pose_count, pose_count))
    jacobian = np.zeros((len(mean), pose_count, pose_count + bias_count))
    for component in range(len(mean)):
        yaw_rad = mean[component, 2]
        handedness = -1 if is_mirrored[component] else 1
        step_to_world[component, 0, 0] = math.cos(yaw_rad)
        step_to_world[component, 0, 1] = -math.sin(yaw_rad) * handedness
        step_to_world[component, 1, 0] = math.sin(yaw_rad)
        step_to_world[component, 1, 1] = math.cos(yaw_rad) * handedness
        step_to_world[component, 2, 2] = handedness

        previous_x_m = mean[component, 0]
        previous_y_m = mean[component, 1]
        for row in range(pose_count):
            jacobian[component, row, row] = 1
            for axis in range(pose_count):
                mean[component, row] += step_to_world[component, row, axis] * displacement[axis]
                for bias in range(bias_count):
                    derivative = step_to_world[component, row, axis] * bias_jacobian[axis, bias]
                    jacobian[component, row, pose_count + bias] += derivative
                    mean[component, row] += derivative * mean[component, pose_count + bias]
        jacobian[component, 0, 2] = previous_y_m - mean[component, 1]  # a yaw error rotates the step
        jacobian[component, 1, 2] = mean[component, 0] - previous_x_m
    return step_to_world, jacobian
