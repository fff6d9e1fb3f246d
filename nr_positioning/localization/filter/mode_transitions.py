"""Transitions of the discrete modes: components branch into copies with another noise level or fault mode."""

from dataclasses import replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.localization.filter.gaussian_mixture import (
    COMMON_STATE_COUNT,
    ODOMETRY_BIAS,
    ODOMETRY_BIAS_COUNT,
    FaultMode,
    GaussianMixture,
    propagate_gauss_markov,
    transpose_matrices,
)
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.models.measurement_model import BiasIndex
from nr_positioning.localization.models.odometry_model import ODOMETRY_NOISE_LEVELS

BIAS_STD_RATIOS = np.array([level.bias_std_ratio for level in ODOMETRY_NOISE_LEVELS])
EPSILON = 1e-9  # Assumed: keeps the pseudo-measurement's variance finite for a ratio of 1.


def branch_modes(mixture: GaussianMixture, can_observe_delay_jump: bool) -> GaussianMixture:
    """Return `mixture` with copies of its heaviest components in each adjacent mode. Weights are not normalized.

    `can_observe_delay_jump` says whether a second gNB is available to distinguish a jump of the delay offset from a
    jump of the robot.
    """
    # The parents are the `max_parent_count` heaviest components, as far as they exceed `min_parent_weight`.
    lighter_weights = np.sort(mixture.weight)[: -FILTER_PARAMETERS.max_parent_count]
    is_parent = mixture.weight > lighter_weights.max(initial=FILTER_PARAMETERS.min_parent_weight)
    parents = mixture[is_parent]
    return GaussianMixture.concatenate(
        [
            mixture,
            _branch_lower_noise(parents),
            _branch_higher_noise(parents),
            _branch_delay_mode(parents, can_observe_delay_jump),
        ]
    )


def tighten_bias_prior(mixture: GaussianMixture, std_ratio: FloatArray) -> GaussianMixture:
    """Return `mixture` with the prior standard deviation of the odometry bias b scaled by `std_ratio` s ≤ 1, [c].

    This equals a Kalman update with the pseudo-measurement b = 0, whose variance is r = s² / (1 - s²):

        S = P_bb + r I,    K = P_xb S⁻¹,    x ← x - K b,    P ← P - K P_xbᵀ
        w ← w N(b; 0, S) / N(0; 0, (1 + r) I)
    """
    variance = 1 / (std_ratio**-2 - 1 + EPSILON)  # r, [c]
    bias = mixture.mean[:, ODOMETRY_BIAS]  # b, [c, biases]
    cross_covariance = mixture.covariance[:, :, ODOMETRY_BIAS]  # P_xb, [c, n, biases]
    innovation_covariance = cross_covariance[:, ODOMETRY_BIAS] + variance[:, None, None] * np.eye(ODOMETRY_BIAS_COUNT)
    information = np.linalg.inv(innovation_covariance)  # S⁻¹
    gain = cross_covariance @ information  # K

    squared_distance = np.einsum("ci,cij,cj->c", bias, information, bias)
    normalization = np.sqrt(np.linalg.det(information) * (1 + variance) ** ODOMETRY_BIAS_COUNT)
    return replace(
        mixture,
        weight=mixture.weight * normalization * np.exp(-squared_distance / 2),
        mean=mixture.mean - np.einsum("cij,cj->ci", gain, bias),
        covariance=mixture.covariance - gain @ transpose_matrices(cross_covariance),
    )


def _branch_lower_noise(parents: GaussianMixture) -> GaussianMixture:
    """Return copies of `parents` at the next lower odometry noise level, with that level's bias prior."""
    children = parents[parents.odometry_noise_level > 0]
    children.weight *= FILTER_PARAMETERS.noise_decrease_probability
    children.odometry_noise_level -= 1
    level = children.odometry_noise_level
    return tighten_bias_prior(children, BIAS_STD_RATIOS[level] / BIAS_STD_RATIOS[level + 1])


def _branch_higher_noise(parents: GaussianMixture) -> GaussianMixture:
    """Return copies of `parents` at the next higher odometry noise level, with that level's extra bias variance."""
    children = parents[parents.odometry_noise_level + 1 < len(ODOMETRY_NOISE_LEVELS)]
    children.weight *= FILTER_PARAMETERS.noise_increase_probability
    children.odometry_noise_level += 1
    level = children.odometry_noise_level
    added_variance = BIAS_STD_RATIOS[level] ** 2 - BIAS_STD_RATIOS[level - 1] ** 2
    children.covariance[:, ODOMETRY_BIAS, ODOMETRY_BIAS] += added_variance[:, None, None] * np.eye(ODOMETRY_BIAS_COUNT)
    return children


def _branch_delay_mode(parents: GaussianMixture, can_observe_delay_jump: bool) -> GaussianMixture:
    """Return copies of `parents` that switch between NOMINAL and DELAY_BIAS, with their delay offsets reset.

    Unless `can_observe_delay_jump`, only a slow drift is allowed. A jump of the range may then be a jump of the robot,
    so it is left to the relocalization filter, which considers both.
    """
    children = parents[parents.fault_mode != FaultMode.MIRRORED_ARRAY]
    children.weight *= FILTER_PARAMETERS.delay_transition_probability
    children.fault_mode = np.where(children.fault_mode == FaultMode.NOMINAL, FaultMode.DELAY_BIAS, FaultMode.NOMINAL)
    delay_offsets = slice(COMMON_STATE_COUNT + BiasIndex.DELAY_OFFSET, None, parents.block_length)  # of all gNBs
    propagate_gauss_markov(children, delay_offsets, correlation=0)
    if not can_observe_delay_jump:
        children.covariance[:, delay_offsets, delay_offsets] *= FILTER_PARAMETERS.delay_drift_fraction**2
    return children
