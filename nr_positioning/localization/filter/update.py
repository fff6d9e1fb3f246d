"""The measurement update: probabilistic data association (PDA) for the direct path, then the multipath map."""

from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.mounting import U_INDEX
from nr_positioning.localization.filter.clock_offset import compute_measured_positions
from nr_positioning.localization.filter.gaussian_mixture import FaultMode, GaussianMixture, GnbBlock
from nr_positioning.localization.filter.innovation import compute_pda_changes, weight_innovations
from nr_positioning.localization.filter.kalman import apply_correction, predict_measurement
from nr_positioning.localization.filter.map_update import compute_map_exponent, update_with_multipath_map
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.filter.solution_separation import (
    assign_stale_map_evidence,
    replace_excluded_likelihood,
)
from nr_positioning.localization.models.error_scale import ScaleEvidence
from nr_positioning.localization.models.measurement_model import OUTLIER_SPAN, BiasIndex, Linearization


class UpdateResult(NamedTuple):
    """How well a mixture predicted an observation."""

    log_likelihood: float  # tempered, and marginalized over the components
    outlier_probability: float  # of the direct path; the previous value if the observation has none
    scale_evidence: ScaleEvidence | None  # None if the observation has no direct path


class _DirectPathResult(NamedTuple):
    likelihood: FloatArray  # [c]
    outlier_probability: float
    scale_evidence: ScaleEvidence


def update_mixture(
    mixture: GaussianMixture,
    block: GnbBlock,
    observation: Observation,
    previous_outlier_probability: float,
    distance_m: float,
    association_probability: float = 1.0,
) -> UpdateResult:
    """Update the means, covariances and weights of `mixture` in place with `observation`.

    `block` holds the indices of the observation's gNB. `previous_outlier_probability` is that of the gNB's previous
    fix, and `distance_m` the result of `compute_decorrelation_distance` since then. The likelihoods are tempered:
    raised to a power of at most 1 that grows with that distance, because nearby fixes are more correlated than the bias
    states model. `association_probability` is the probability that the fix originates from the pose which `mixture`
    tracks; it scales the whole update. A measurement does not correct the components that exclude its source.
    """
    parameters = FILTER_PARAMETERS
    log_likelihood = np.zeros(len(mixture))
    outlier_probability = previous_outlier_probability
    scale_evidence = None

    if observation.has_direct_path:
        outlier_prior = parameters.min_outlier_prior + parameters.outlier_persistence * previous_outlier_probability
        likelihood, outlier_probability, scale_evidence = _update_with_direct_path(
            mixture, block, observation, outlier_prior, association_probability
        )
        exponent = parameters.tempering_exponent * min(distance_m / parameters.tempering_distance_m, 1)
        log_likelihood += replace_excluded_likelihood(mixture, block.direct_path_source, exponent * np.log(likelihood))

    if observation.reflections is not None:
        map_weight = observation.direct_path.gnb_model.map_tempering
        exponent = map_weight * compute_map_exponent(distance_m, observation.u_std, outlier_probability)
        likelihood = update_with_multipath_map(mixture, block, observation, exponent, association_probability)
        log_likelihood += replace_excluded_likelihood(mixture, block.map_source, np.log(likelihood))
    if observation.stale_map_log_ratio:
        log_likelihood += assign_stale_map_evidence(mixture, block, observation.stale_map_log_ratio)

    # w ← (1 - a) w + a w L / Σ w L, with a = association_probability. L is relative to its maximum, against underflow.
    max_log_likelihood = log_likelihood.max()
    relative_likelihood = np.exp(log_likelihood - max_log_likelihood)
    relative_evidence = mixture.weight @ relative_likelihood
    mixture.weight *= 1 + association_probability * (relative_likelihood / relative_evidence - 1)
    return UpdateResult(float(max_log_likelihood + np.log(relative_evidence)), outlier_probability, scale_evidence)


def _update_with_direct_path(
    mixture: GaussianMixture,
    block: GnbBlock,
    observation: Observation,
    outlier_prior: float,
    association_probability: float,
) -> _DirectPathResult:
    """Apply a PDA update with the direct path of `observation` to the means and covariances of `mixture` in place.

    With the innovation y, its scale matrix S = H P Hᵀ + R, p = `outlier_prior` and the volume V of OUTLIER_SPAN:

        L = (1 - p) t(y; 0, S) + p / V,    β = `association_probability` (1 - p / (V L))
        S' = H P Hᵀ + R (f + yᵀ S⁻¹ y) / (f + k),    K = P Hᵀ S'⁻¹
        x ← x + β K y,    P ← P - β K S' Kᵀ + β (1 - β) K y yᵀ Kᵀ

    t is the density of `weight_innovations`, or zero for a position behind the array. The noise has f degrees of
    freedom, so S' gives a large innovation a lower weight. β is the probability that the fix is an inlier.
    """
    direct_path = observation.direct_path
    axes = observation.measured_axes
    positions = compute_measured_positions(mixture, observation.track_m)
    linearization = _linearize_direct_path(mixture, block, observation, positions.position_m)
    prediction = predict_measurement(mixture, block, positions, linearization)

    weighted_innovation, information, inlier_density, score = weight_innovations(
        direct_path.value[0, axes] - prediction.mean,
        prediction.covariance,
        observation.error_stds.white_noise[axes] ** 2,
        observation.error_model.degrees_of_freedom,
    )
    boresight_distance_m = direct_path.gnb_model.compute_boresight_distance(positions.position_m)
    inlier_density[boresight_distance_m <= -FILTER_PARAMETERS.max_distance_behind_array_m] = 0
    outlier_likelihood = outlier_prior / OUTLIER_SPAN[axes].prod()
    likelihood = (1 - outlier_prior) * inlier_density + outlier_likelihood

    # A component that excludes the direct path takes every fix as an outlier.
    is_excluded = mixture.is_excluded[:, block.direct_path_source]
    inlier_likelihood = np.where(is_excluded, 0.0, likelihood - outlier_likelihood)
    beta = association_probability * inlier_likelihood / likelihood
    mean_change, covariance_change = compute_pda_changes(weighted_innovation, information, beta)
    apply_correction(mixture.mean, mixture.covariance, prediction.cross_covariance, mean_change, covariance_change)

    inlier_weight = mixture.weight * inlier_likelihood  # [c]
    evidence = inlier_weight.sum() + outlier_likelihood
    scale_evidence = ScaleEvidence(axes, inlier_weight @ score / evidence)
    return _DirectPathResult(likelihood, float(outlier_likelihood / evidence), scale_evidence)


def _linearize_direct_path(
    mixture: GaussianMixture, block: GnbBlock, observation: Observation, positions_m: FloatArray
) -> Linearization:
    """Linearize the measured axes of `observation` at `positions_m` [c, 2], for the faults that `mixture` assumes."""
    # The calibration monitor corrects the delay offset by the multipath map, so a stale map makes it wrong too.
    has_delay_fault = (mixture.fault_mode == FaultMode.DELAY_BIAS.value) | mixture.is_excluded[:, block.map_source]
    linearization = observation.direct_path.linearize_measurement(
        positions_m, has_delay_fault, observation.error_stds, mixture.block_length
    )
    mean_u, u_derivative = observation.error_model.predict_mean_u(linearization.value[:, U_INDEX])
    linearization.value[:, U_INDEX] = mean_u
    linearization.position_jacobian[:, U_INDEX] *= u_derivative[:, None]
    linearization.bias_jacobian[:, U_INDEX, BiasIndex.ROTATIONS] *= u_derivative[:, None]

    gnb_model = observation.direct_path.gnb_model
    if gnb_model.aoa_bias_map and observation.direct_path.is_site_trained[0]:
        bias_u, gradient = gnb_model.aoa_bias_map.interpolate_bias(gnb_model.transform_to_gnb_frame(positions_m))
        is_current = ~mixture.is_excluded[:, block.map_source]  # the bias changes with the reflections
        linearization.value[:, U_INDEX] += np.where(is_current, bias_u, 0)
        linearization.position_jacobian[:, U_INDEX] += np.where(is_current[:, None], gradient, 0) @ gnb_model.rotation.T
    return linearization.select_axes(observation.measured_axes)
