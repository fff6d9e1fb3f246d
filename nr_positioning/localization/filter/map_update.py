"""The measurement update with the multipath map, by assumed density filtering."""

import math
from functools import cache

import numpy as np
from scipy.special import ndtri

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.estimation.model.multipath_map import UNINFORMATIVE_ODDS, MultipathMap
from nr_positioning.localization.filter.clock_offset import compute_measured_positions
from nr_positioning.localization.filter.gaussian_mixture import GaussianMixture, GnbBlock
from nr_positioning.localization.filter.kalman import apply_correction, predict_measurement
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS


def compute_map_exponent(distance_m: float, u_std: float, outlier_probability: float) -> float:
    """Return the exponent of the multipath map's likelihood, before the map's fitted weight.

    It grows with the decorrelation distance `distance_m` since the previous fix. Excess delays are relative to the
    first path, so it is smaller if that may be a reflection: if its `u_std` or its `outlier_probability` is large.
    """
    parameters = FILTER_PARAMETERS
    los_confidence = (1 - outlier_probability) / (1 + (u_std / parameters.los_u_std) ** 2)
    reliability = parameters.nlos_reflection_weight + (1 - parameters.nlos_reflection_weight) * los_confidence
    return min(distance_m / parameters.reflection_decorrelation_distance_m * reliability, 1)


def compute_map_likelihood(
    multipath_map: MultipathMap,
    reflections: FloatArray,
    positions_m: FloatArray,
    length_offsets_m: FloatArray | None = None,
) -> FloatArray:
    """Return the [fixes, positions] likelihoods of `reflections` [fixes, reflections, 3] under `multipath_map`.

    `positions_m` is [fixes, positions, 2]. The map's likelihood ratio is mixed with 1, which is that of reflections
    that carry no information, and of a position outside the map. For `length_offsets_m` see
    `MultipathMap.compute_log_likelihood`.
    """
    log_ratio = multipath_map.compute_log_likelihood(reflections, positions_m, length_offsets_m)
    log_ratio[np.isnan(log_ratio)] = 0
    return np.asarray((UNINFORMATIVE_ODDS + np.exp(log_ratio)) / (UNINFORMATIVE_ODDS + 1))


def update_with_multipath_map(
    mixture: GaussianMixture, block: GnbBlock, observation: Observation, exponent: float, association_probability: float
) -> FloatArray:
    """Update the means and covariances of `mixture` in place with the reflections of `observation`.

    Each component's position in the multipath map is sampled, and the samples are weighted by the map's likelihood to
    the power `exponent`. The position takes the weighted samples' moments, scaled by `association_probability`, and the
    other states follow through their covariance with it.

    `block` selects the bias states of the observation's gNB. Return the tempered likelihoods [c], as limited by
    `_limit_map_likelihood`.
    """
    parameters = FILTER_PARAMETERS
    multipath_map = observation.direct_path.gnb_model.multipath_map
    assert multipath_map is not None
    assert observation.reflections is not None
    positions = compute_measured_positions(mixture, observation.track_m)
    linearization = observation.direct_path.linearize_map_position(positions.position_m)
    prediction = predict_measurement(mixture, block, positions, linearization)

    unit_samples = _create_normal_lattice(parameters.map_sample_count)
    samples_m, whitening = _sample_positions(
        prediction.mean, prediction.covariance, parameters.map_resolution_m, unit_samples
    )
    likelihood = compute_map_likelihood(multipath_map, observation.reflections[None], samples_m.reshape(1, -1, 2))
    sample_likelihood = np.exp(exponent * np.log(likelihood.reshape(len(mixture), -1)))  # faster than a power

    gain = np.where(mixture.is_excluded[:, block.map_source], 0.0, association_probability)
    mean_likelihood, mean_change, covariance_change = _compute_moment_changes(
        unit_samples, sample_likelihood, gain, parameters.map_covariance_gain
    )
    apply_correction(
        mixture.mean, mixture.covariance, whitening @ prediction.cross_covariance, mean_change, covariance_change
    )
    return _limit_map_likelihood(mixture, block, mean_likelihood, exponent)


def _limit_map_likelihood(
    mixture: GaussianMixture, block: GnbBlock, likelihood: FloatArray, exponent: float
) -> FloatArray:
    """Return the map's `likelihood` [c], tempered by `exponent`, limited to `max_map_advantage` above its mean.

    The components of `mixture` without the direct path of `block` are exempt. They follow the odometry, so they cannot
    reach a false peak of the map, and the map is their only evidence.
    """
    limit = mixture.weight @ likelihood * math.exp(exponent * FILTER_PARAMETERS.max_map_advantage)
    return np.where(mixture.is_excluded[:, block.direct_path_source], likelihood, np.minimum(likelihood, limit))


@compile_kernel
def _sample_positions(
    mean_m: FloatArray, covariance_m2: FloatArray, resolution_m: float, unit_samples: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Transform `unit_samples` [samples, 2] of N(0, I) to N(`mean_m`, `covariance_m2` + `resolution_m`² I).

    `mean_m` is [c, 2] and `covariance_m2` is [c, 2, 2]. Return the samples [c, samples, 2], and the inverses [c, 2, 2]
    of the Cholesky factors L that transformed them.
    """
    samples_m = np.empty((len(mean_m), len(unit_samples), 2))
    whitening = np.zeros((len(mean_m), 2, 2))
    for component in range(len(mean_m)):
        factor_xx = math.sqrt(covariance_m2[component, 0, 0] + resolution_m**2)
        factor_yx = covariance_m2[component, 1, 0] / factor_xx
        factor_yy = math.sqrt(covariance_m2[component, 1, 1] + resolution_m**2 - factor_yx**2)
        whitening[component, 0, 0] = 1 / factor_xx
        whitening[component, 1, 0] = -factor_yx / (factor_xx * factor_yy)
        whitening[component, 1, 1] = 1 / factor_yy
        for sample in range(len(unit_samples)):
            x = unit_samples[sample, 0]
            y = unit_samples[sample, 1]
            samples_m[component, sample, 0] = mean_m[component, 0] + factor_xx * x
            samples_m[component, sample, 1] = mean_m[component, 1] + factor_yx * x + factor_yy * y
    return samples_m, whitening


@compile_kernel
def _compute_moment_changes(
    unit_samples: FloatArray, sample_likelihood: FloatArray, gain: FloatArray, covariance_gain: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Weight the `unit_samples` [samples, 2] of the prior N(0, I) by `sample_likelihood` [c, samples].

    With the weighted mean m and covariance C, and g = `gain` [c], return the mean likelihood [c], g m [c, 2], and
    g `covariance_gain` (C - I) [c, 2, 2]. The last two are the changes of each of the c components' whitened mean and
    covariance. g is the probability that the reflections apply to a component, and zero if it excludes the map.
    """
    component_count, sample_count = sample_likelihood.shape
    mean_likelihood = np.empty(component_count)
    mean_change = np.empty((component_count, 2))
    covariance_change = np.empty((component_count, 2, 2))
    for component in range(component_count):
        total = 0.0
        sum_x = 0.0
        sum_y = 0.0
        sum_xx = 0.0
        sum_xy = 0.0
        sum_yy = 0.0
        for sample in range(sample_count):
            weight = sample_likelihood[component, sample]
            x = unit_samples[sample, 0]
            y = unit_samples[sample, 1]
            total += weight
            sum_x += weight * x
            sum_y += weight * y
            sum_xx += weight * x * x
            sum_xy += weight * x * y
            sum_yy += weight * y * y
        mean_x = sum_x / total
        mean_y = sum_y / total
        factor = gain[component] * covariance_gain
        mean_likelihood[component] = total / sample_count
        mean_change[component, 0] = gain[component] * mean_x
        mean_change[component, 1] = gain[component] * mean_y
        covariance_change[component, 0, 0] = factor * (sum_xx / total - mean_x**2 - 1)
        covariance_change[component, 1, 1] = factor * (sum_yy / total - mean_y**2 - 1)
        covariance_change[component, 0, 1] = factor * (sum_xy / total - mean_x * mean_y)
        covariance_change[component, 1, 0] = covariance_change[component, 0, 1]
    return mean_likelihood, mean_change, covariance_change


@cache
def _create_normal_lattice(sample_count: int) -> FloatArray:
    """Return [`sample_count`, 2] points of a Fibonacci lattice for N(0, I), with exactly that mean and covariance.

    They replace random samples. The lattice covers the unit square evenly, and the inverse normal CDF `ndtri`
    transforms each coordinate.
    """
    index = np.arange(sample_count) + 0.5
    inverse_golden_ratio = (math.sqrt(5) - 1) / 2
    points = ndtri(np.column_stack([index / sample_count, index * inverse_golden_ratio % 1]))
    points -= points.mean(0)
    whitening = np.linalg.inv(np.linalg.cholesky(points.T @ points / sample_count))
    return np.asarray(points @ whitening.T)
