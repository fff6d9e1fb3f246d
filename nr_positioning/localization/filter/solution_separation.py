"""Solution separation: components that exclude a source of the pose, and a covariance that covers their positions.

The sources are the odometry, the clock that aligns the fixes with it, and each gNB's direct path and multipath map. A
component that excludes a source is a subsolution. That source does not constrain it, so it stays right whatever the
source's fault is. Its weight is the probability of such a fault, and grows when it predicts the remaining sources
better than the other components do.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.localization.filter.gaussian_mixture import (
    CLOCK_OFFSET,
    CLOCK_OFFSET_STD_S,
    CLOCK_SOURCE,
    ODOMETRY_BIAS,
    ODOMETRY_BIAS_COUNT,
    ODOMETRY_SOURCE,
    POSE,
    GaussianMixture,
    GnbBlock,
)
from nr_positioning.localization.filter.protection_level import INTEGRITY_RISK


@dataclass(frozen=True)
class SeparationParameters:
    """The parameters of solution separation. The probabilities of transitions are for one `transition_interval`."""

    # The probabilities that a source becomes faulty. Assumed: wheels slip more often than a radio fails.
    odometry_onset_probability: float = 2e-3
    radio_onset_probability: float = 3e-4
    clock_onset_probability: float = 3e-4
    # The probabilities that a fault ends. Assumed: wheels slip and a clock steps within a few metres, a direct path is
    # wrong along an aisle, and a map stays stale until the reflections show otherwise.
    odometry_recovery_probability: float = 0.4
    clock_recovery_probability: float = 0.4
    direct_path_recovery_probability: float = 0.1
    map_recovery_probability: float = 0.02
    # The stds of x and y in metres and of the yaw in radians by which a source may have moved the pose
    # before it is excluded. Assumed: the position's RMS error is the default alert limit.
    onset_std: tuple[float, float, float] = (0.7, 0.7, 0.05)
    # The std of the change of the odometry's bias at such a fault, relative to its prior: 20% of the distance. Assumed.
    odometry_bias_onset_std: float = 4.0
    # The stds of the forward, left and yaw errors of excluded odometry, after a metre or a radian of motion. Assumed.
    odometry_fault_std: tuple[float, float, float] = (0.45, 0.3, 0.05)
    # The std of the change of an excluded clock's offset, at its exclusion and after each metre or radian. Assumed.
    clock_fault_std_s: float = 1.0

    # A component above this weight is always covered. Assumed.
    always_covered_weight: float = 0.02
    # A lighter one is covered if the mean position is outside this Mahalanobis distance by the component's covariance.
    # Assumed: a smaller separation is no evidence of a fault.
    min_significance: float = 2.5
    # The Mahalanobis distance within which a covered position lies. Derived: that of the 95% ellipse, which leaves a
    # third of the protection level for the component's own error.
    covered_distance: float = 2.45
    # The same for a component below `probable_weight`, unless a fault is recent. Derived: just inside the protection
    # level, which is at 3.72.
    improbable_covered_distance: float = 3.5
    # The weight from which a component must lie inside the 95% ellipse. Derived: the probability outside that ellipse.
    probable_weight: float = 0.05
    # Separations are fully remembered from this probability of a fault on. Assumed: likelier than none.
    full_memory_probability: float = 0.5
    # The distance over which their variance then decays by the factor e. Assumed.
    memory_distance_m: float = 8.0
    # A fault is recent while the std that covers its separations exceeds this. Assumed: a fault-free pose's error.
    recent_fault_std_m: float = 0.1
    # A source is reported as excluded if the components that exclude it have this weight. Assumed.
    exclusion_threshold: float = 0.9


SEPARATION_PARAMETERS = SeparationParameters()


class _FaultHypothesis(NamedTuple):
    """A set of sources that are faulty together."""

    sources: list[int]
    onset_probability: float
    has_moved_pose: bool  # whether the pose may have followed them before their exclusion


def branch_exclusions(mixture: GaussianMixture, has_map_by_block: Sequence[bool]) -> GaussianMixture:
    """Return `mixture` with new subsolutions, and with copies of the earlier ones that use all sources again.

    Each new subsolution starts from the heaviest component, which is its checkpoint. `has_map_by_block` says for each
    gNB block whether that gNB has a multipath map. The weights are not normalized.
    """
    parameters = SEPARATION_PARAMETERS
    hypotheses = list(_iterate_fault_hypotheses(mixture, has_map_by_block))
    subsolutions = mixture[np.full(len(hypotheses), mixture.weight.argmax())]
    subsolutions.weight *= [hypothesis.onset_probability for hypothesis in hypotheses]
    subsolutions.is_excluded[:] = False
    for index, hypothesis in enumerate(hypotheses):
        subsolutions.is_excluded[index, hypothesis.sources] = True
        if hypothesis.has_moved_pose:
            subsolutions.covariance[index, POSE, POSE] += np.diag(np.square(parameters.onset_std))
        if ODOMETRY_SOURCE in hypothesis.sources:
            bias_variance = parameters.odometry_bias_onset_std**2 * np.eye(ODOMETRY_BIAS_COUNT)
            subsolutions.covariance[index, ODOMETRY_BIAS, ODOMETRY_BIAS] += bias_variance
        if CLOCK_SOURCE in hypothesis.sources:
            clock_variance = (parameters.clock_fault_std_s / CLOCK_OFFSET_STD_S) ** 2
            subsolutions.covariance[index, CLOCK_OFFSET, CLOCK_OFFSET] += clock_variance

    gnb_probabilities = [parameters.direct_path_recovery_probability, parameters.map_recovery_probability]
    common_probabilities = [parameters.odometry_recovery_probability, parameters.clock_recovery_probability]
    source_probabilities = [*common_probabilities, *gnb_probabilities * len(has_map_by_block)]
    recovery_probability = np.where(mixture.is_excluded, source_probabilities, 0).max(1)  # [c]
    recovered = replace(mixture, weight=mixture.weight * recovery_probability)[recovery_probability > 0]
    recovered.is_excluded[:] = False
    continued = replace(mixture, weight=mixture.weight * (1 - recovery_probability))
    return GaussianMixture.concatenate([continued, recovered, subsolutions])


def replace_excluded_likelihood(mixture: GaussianMixture, source: int, log_likelihood: FloatArray) -> FloatArray:
    """Return the `log_likelihood` [c] of a measurement of `source`, with that of the subsolutions without it replaced.

    A faulty source can report anything, so it must neither favour nor penalize them. They get the weighted mean of the
    likelihoods of the components of `mixture` that use it.
    """
    return _replace_by_mean_likelihood(mixture.weight, mixture.is_excluded, source, log_likelihood)


@compile_kernel
def _replace_by_mean_likelihood(
    weight: FloatArray, is_excluded: BoolArray, source: int, log_likelihood: FloatArray
) -> FloatArray:
    """Implement `replace_excluded_likelihood` for the components' `weight` and `is_excluded`."""
    maximum = log_likelihood.max()  # against underflow
    weight_sum = 0.0
    likelihood_sum = 0.0
    for component in range(len(weight)):
        if not is_excluded[component, source]:
            weight_sum += weight[component]
            likelihood_sum += weight[component] * math.exp(log_likelihood[component] - maximum)
    mean_log_likelihood = maximum + math.log(likelihood_sum / weight_sum) if weight_sum else 0.0

    replaced = log_likelihood.copy()
    for component in range(len(weight)):
        if is_excluded[component, source]:
            replaced[component] = mean_log_likelihood
    return replaced


def assign_stale_map_evidence(mixture: GaussianMixture, block: GnbBlock, log_ratio: float) -> FloatArray:
    """Return the [c] log-likelihoods that `log_ratio`, of a stale map against a current one, gives to `mixture`.

    It counts for the components that exclude the map of `block`. Those that also exclude the direct path assume
    nothing about the reflections, so it is neutral for them.
    """
    excludes_map = mixture.is_excluded[:, block.map_source]
    log_likelihood = np.where(excludes_map, log_ratio, 0.0)
    return np.where(excludes_map, replace_excluded_likelihood(mixture, block.direct_path_source, log_likelihood), 0.0)


def discount_light_components(mixture: GaussianMixture) -> GaussianMixture:
    """Return `mixture` with each weight w below w₀ = `always_covered_weight` multiplied by w / w₀, not normalized.

    A light subsolution is so wide that it would enlarge the moments, although it does not affect the 95% ellipse.
    `cover_separations` adds it to the covariance when its position differs.
    """
    discount = np.minimum(mixture.weight / SEPARATION_PARAMETERS.always_covered_weight, 1)
    return replace(mixture, weight=mixture.weight * discount)


def cover_separations(mixture: GaussianMixture, covariance: FloatArray, has_recent_fault: bool) -> FloatArray:
    """Return the pose's `covariance` [3, 3], enlarged to cover the plausible positions of `mixture`.

    A mixture's own covariance hides a light component that is far from the mean. Let k be `covered_distance`, or
    `improbable_covered_distance` for a component below `probable_weight`. A component is covered if its weight exceeds
    INTEGRITY_RISK and it lies outside the Mahalanobis distance k of `covariance`. Up to `always_covered_weight`, its
    separation from the mean must also exceed `min_significance` by its own covariance Pᵢ. Let d be that separation,
    lengthened by the component's standard deviation. The position's covariance P then becomes:

        P ← P + Pᵢ / k²
        P ← P + max(1 / k² - 1 / (dᵀ P⁻¹ d), 0) d dᵀ

    The first step covers the component's error across d. The second is the least addition along d which brings d within
    the Mahalanobis distance k. If the tracker `has_recent_fault`, the weights are unreliable, and every component
    counts as probable.
    """
    parameters = SEPARATION_PARAMETERS
    probable_weight = 0.0 if has_recent_fault else parameters.probable_weight
    covered = covariance.copy()
    _add_separations(
        mixture.weight,
        mixture.mean,
        mixture.covariance,
        (INTEGRITY_RISK, parameters.always_covered_weight, probable_weight),
        (parameters.min_significance, parameters.covered_distance, parameters.improbable_covered_distance),
        covered,
    )
    return covered


@compile_kernel
def _add_separations(
    weight: FloatArray,
    mean: FloatArray,
    covariance: FloatArray,
    weight_limits: tuple[float, float, float],
    distance_limits: tuple[float, float, float],
    covered: FloatArray,
) -> None:
    """Implement `cover_separations` in place on `covered`, for the components' `weight`, `mean` and `covariance`.

    `weight_limits` is INTEGRITY_RISK, `always_covered_weight` and `probable_weight`. `distance_limits` is
    `min_significance`, `covered_distance` and `improbable_covered_distance`.
    """
    integrity_risk, always_covered_weight, probable_weight = weight_limits
    min_significance, probable_distance, improbable_distance = distance_limits
    mean_x_m = 0.0
    mean_y_m = 0.0
    weight_sum = weight.sum()
    for component in range(len(weight)):
        mean_x_m += weight[component] * mean[component, 0] / weight_sum
        mean_y_m += weight[component] * mean[component, 1] / weight_sum

    initial_covariance = covered.copy()
    for component in range(len(weight)):
        separation_m = (mean[component, 0] - mean_x_m, mean[component, 1] - mean_y_m)
        covered_distance = improbable_distance if weight[component] < probable_weight else probable_distance
        is_outside = _compute_distance(separation_m, initial_covariance) > covered_distance
        if not (is_outside and weight[component] > integrity_risk):
            continue
        significance = _compute_distance(separation_m, covariance[component])
        if not (significance > min_significance or weight[component] > always_covered_weight):
            continue
        for row, column in np.ndindex(2, 2):
            covered[row, column] += covariance[component, row, column] / covered_distance**2
        length_ratio = 1 + 1 / significance  # one of the component's own stds further
        factor = length_ratio**2 / covered_distance**2 - 1 / _compute_distance(separation_m, covered) ** 2
        for row, column in np.ndindex(2, 2):
            covered[row, column] += max(factor, 0) * separation_m[row] * separation_m[column]


def update_separation_memory(mixture: GaussianMixture, variance_m2: float, distance_m: float) -> float:
    """Return the `variance_m2` that covers recent separations, decayed over `distance_m`, and with those of `mixture`.

    Sources that contradict each other may do so in a way that no single fault explains, and the wrong solution can then
    get the highest weight. So the separations stay in the covariance afterwards, as far as a fault is probable.
    The variance applies to both axes, since such an error can rotate with the robot. A probability of a fault up to
    `always_covered_weight` adds nothing, because the subsolutions have that much while all sources agree.
    """
    parameters = SEPARATION_PARAMETERS
    variance_m2 *= math.exp(-distance_m / parameters.memory_distance_m)
    excess_probability = mixture.weight @ mixture.is_excluded.any(1) - parameters.always_covered_weight
    if excess_probability <= 0:
        return variance_m2
    fraction = min(excess_probability / (parameters.full_memory_probability - parameters.always_covered_weight), 1)
    best_covariance = mixture.covariance[mixture.weight.argmax(), POSE, POSE]
    added_covariance = cover_separations(mixture, best_covariance, has_recent_fault=True) - best_covariance
    return max(variance_m2, float(fraction * np.linalg.eigvalsh(added_covariance)[-1]))


def find_excluded_sources(mixture: GaussianMixture) -> BoolArray:
    """Return whether `mixture` has excluded each of its [sources]."""
    return np.asarray(mixture.weight @ mixture.is_excluded > SEPARATION_PARAMETERS.exclusion_threshold)


def _iterate_fault_hypotheses(mixture: GaussianMixture, has_map_by_block: Sequence[bool]) -> Iterator[_FaultHypothesis]:
    """Yield the faults of the sources of `mixture`. For `has_map_by_block` see `branch_exclusions`.

    The pose is taken not to have followed a direct path before its exclusion. Otherwise a false peak of the map would
    suffice to exclude a direct path that agrees with the odometry.
    """
    radio_probability = SEPARATION_PARAMETERS.radio_onset_probability
    yield _FaultHypothesis([ODOMETRY_SOURCE], SEPARATION_PARAMETERS.odometry_onset_probability, has_moved_pose=True)
    yield _FaultHypothesis([CLOCK_SOURCE], SEPARATION_PARAMETERS.clock_onset_probability, has_moved_pose=True)
    for block_index, has_map in enumerate(has_map_by_block):
        block = mixture.get_gnb_block(block_index)
        # With one gNB, this subsolution is dead reckoning from the checkpoint.
        yield _FaultHypothesis([block.direct_path_source, block.map_source], radio_probability, has_moved_pose=False)
        if has_map:
            yield _FaultHypothesis([block.direct_path_source], radio_probability, has_moved_pose=False)
            yield _FaultHypothesis([block.map_source], radio_probability, has_moved_pose=True)


@compile_subroutine
def _compute_distance(offset_m: tuple[float, float], covariance: FloatArray) -> float:
    """Return the Mahalanobis distance of `offset_m` (x, y) by the position's part of `covariance`."""
    x_m, y_m = offset_m
    determinant = covariance[0, 0] * covariance[1, 1] - covariance[0, 1] ** 2
    quadratic_form = covariance[1, 1] * x_m**2 - 2 * covariance[0, 1] * x_m * y_m + covariance[0, 0] * y_m**2
    return math.sqrt(quadratic_form / determinant)
