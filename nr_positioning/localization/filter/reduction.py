"""Mixture reduction: pruning, merging, and the collapse to one pose."""

import math

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.localization.filter.gaussian_mixture import POSE, GaussianMixture
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS

POSE_REGULARIZATION = 1e-9  # added to the variances, so that a pose covariance is invertible. Assumed.


def select_heaviest_components(mixture: GaussianMixture, max_count: int) -> GaussianMixture:
    """Return a copy of the `max_count` heaviest components of `mixture`, in order of decreasing weight."""
    return mixture[mixture.weight.argsort()[::-1][:max_count]]


def prune_components(mixture: GaussianMixture) -> GaussianMixture:
    """Return `mixture` without its components of negligible weight. The weights are not normalized again."""
    is_significant = mixture.weight > FILTER_PARAMETERS.min_component_weight
    return mixture if is_significant.all() else mixture[is_significant]


def merge_components(mixture: GaussianMixture) -> GaussianMixture:
    """Return `mixture` with each cluster of similar components replaced by one Gaussian, and normalized weights.

    The Gaussian has the cluster's moments: m = Σ wᵢ mᵢ and P = Σ wᵢ (Pᵢ + (mᵢ - m)(mᵢ - m)ᵀ), where Σ wᵢ = 1.
    `_find_merge_targets` defines the clusters. Only the `max_component_count` heaviest components are kept.
    """
    component_count = min(FILTER_PARAMETERS.max_component_count, int(np.count_nonzero(mixture.weight)))
    indices = mixture.weight.argsort()[::-1][:component_count].copy()
    cluster_targets, cluster_index = np.unique(_find_merge_targets(mixture, indices), return_inverse=True)
    merged = mixture[indices[cluster_targets]]
    merged.weight = _match_moments(
        mixture.weight, mixture.mean, mixture.covariance, indices, cluster_index, merged.mean, merged.covariance
    )
    merged.weight /= merged.weight.sum()
    return merged


def collapse_poses(mixture: GaussianMixture) -> PoseWithCovariance2D:
    """Return the mean and covariance of the pose under `mixture`, with a heading near the heaviest component's."""
    pose = mixture.mean[mixture.weight.argmax(), None, POSE].copy()
    covariance = np.empty((1, 3, 3))
    indices = np.arange(len(mixture))
    cluster_index = np.zeros(len(mixture), np.int64)
    _match_moments(mixture.weight, mixture.mean, mixture.covariance, indices, cluster_index, pose, covariance)
    return PoseWithCovariance2D(pose[0], covariance[0])


@compile_kernel
def _match_moments(
    weight: FloatArray,
    mean: FloatArray,
    covariance: FloatArray,
    indices: IntArray,
    cluster_index: IntArray,
    cluster_mean: FloatArray,
    cluster_covariance: FloatArray,
) -> FloatArray:
    """Write each cluster's moments of the first m states to `cluster_mean` [clusters, m] and `cluster_covariance`.

    Its members are the components `indices` of `weight`, `mean` and `covariance` that have its `cluster_index`.
    `cluster_mean` must hold one member's mean, from which offsets are averaged, so that headings wrap correctly.
    Return the clusters' weights.
    """
    cluster_count, state_count = cluster_mean.shape
    cluster_weight = np.zeros(cluster_count)
    for member in range(len(indices)):
        cluster_weight[cluster_index[member]] += weight[indices[member]]

    offset = np.empty(state_count)
    mean_offset = np.zeros((cluster_count, state_count))
    cluster_covariance.fill(0)
    for member in range(len(indices)):
        component = indices[member]
        cluster = cluster_index[member]
        fraction = weight[component] / cluster_weight[cluster]
        _subtract_states(mean[component], cluster_mean[cluster], offset)
        for row in range(state_count):
            mean_offset[cluster, row] += fraction * offset[row]
            for column in range(state_count):
                second_moment = covariance[component, row, column] + offset[row] * offset[column]
                cluster_covariance[cluster, row, column] += fraction * second_moment

    for cluster in range(cluster_count):
        for row in range(state_count):
            cluster_mean[cluster, row] += mean_offset[cluster, row]
            for column in range(row + 1):  # copying one triangle also removes any asymmetry from rounding
                cluster_covariance[cluster, row, column] -= mean_offset[cluster, row] * mean_offset[cluster, column]
                cluster_covariance[cluster, column, row] = cluster_covariance[cluster, row, column]
    return cluster_weight


def _find_merge_targets(mixture: GaussianMixture, indices: IntArray) -> IntArray:
    """Return, for each of the components `indices` of `mixture`, the first one with the same modes and a nearby pose.

    The results index `indices`, which are sorted by decreasing weight: each is the heaviest such component, and
    possibly the component itself. A pose is near that of component i if its Mahalanobis distance, by the covariance Pᵢ,
    is below `merge_distance`.
    """
    information = np.linalg.inv(mixture.covariance[indices, POSE, POSE] + POSE_REGULARIZATION * np.eye(3))
    modes = np.column_stack([mixture.odometry_noise_level, mixture.fault_mode, mixture.is_excluded])
    mode_index = np.ravel_multi_index(tuple(modes[indices].T), tuple(modes.max(0) + 1))
    return _find_first_neighbours(mixture.mean[indices], information, mode_index, FILTER_PARAMETERS.merge_distance)


@compile_kernel
def _find_first_neighbours(
    mean: FloatArray, information: FloatArray, mode_index: IntArray, max_distance: float
) -> IntArray:
    """Return, for each `mean` [c, n], the index of the first one with its `mode_index` [c] within `max_distance`.

    The distance is the Mahalanobis distance of the poses by that component's own `information` matrix, [c, 3, 3].
    """
    neighbour_index = np.arange(len(mean))
    difference = np.empty(3)
    for index in range(len(mean)):
        for candidate in range(index):
            if mode_index[candidate] != mode_index[index]:
                continue
            _subtract_states(mean[index], mean[candidate], difference)
            squared_distance = 0.0
            for row in range(3):
                for column in range(3):
                    squared_distance += difference[row] * information[index, row, column] * difference[column]
            if squared_distance < max_distance**2:
                neighbour_index[index] = candidate
                break
    return neighbour_index


@compile_subroutine
def _subtract_states(minuend: FloatArray, subtrahend: FloatArray, difference: FloatArray) -> None:
    """Write `minuend` - `subtrahend`, both [n], to `difference` [k], with the yaw wrapped into [-π, π).

    Only the first k states are subtracted, where 3 ≤ k ≤ n. With k = 3, that is the pose.
    """
    for index in range(len(difference)):
        difference[index] = minuend[index] - subtrahend[index]
    difference[2] = (difference[2] + math.pi) % (2 * math.pi) - math.pi
