"""Global initialization: the mixture of all poses that one fix allows."""

import math
from dataclasses import replace

import numpy as np

from nr_positioning.core.mounting import U_INDEX
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.localization.filter.gaussian_mixture import (
    YAW,
    FaultMode,
    GaussianMixture,
    append_gnb_block,
    compute_outer_products,
    resize_gnb_blocks,
)
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.filter.reduction import select_heaviest_components
from nr_positioning.localization.filter.update import update_mixture


def create_initial_mixture(observation: Observation, previous_pose: PoseWithCovariance2D | None) -> GaussianMixture:
    """Return a mixture over the positions, headings and faults that `observation` allows, with one gNB block.

    `observation` must have a direct path. If it has a range, `previous_pose` is added in the mode DELAY_BIAS: that pose
    is still correct if the fix contradicts it only because the delay offset has jumped.
    """
    mixture = _create_components_along_bearing(observation)
    if not observation.direct_path.is_site_trained[0]:  # with a site model, the calibration monitor detects the faults
        mixture = _branch_fault_modes(mixture, observation.has_range)
    mixture = resize_gnb_blocks(append_gnb_block(mixture), observation.needs_array_modes)
    update_mixture(
        mixture, mixture.get_gnb_block(0), observation, previous_outlier_probability=0.0, distance_m=math.inf
    )

    fault_mode_count = len(np.unique(mixture.fault_mode))
    mixture = select_heaviest_components(mixture, FILTER_PARAMETERS.max_position_count * fault_mode_count)
    mixture = _branch_headings(mixture)

    if previous_pose and observation.has_range:
        previous = GaussianMixture.from_poses(previous_pose.pose[None], previous_pose.covariance[None])
        previous.weight[:] = mixture.weight.sum() * FILTER_PARAMETERS.delay_bias_prior
        previous.fault_mode[:] = FaultMode.DELAY_BIAS
        previous = resize_gnb_blocks(append_gnb_block(previous), observation.needs_array_modes)
        mixture = GaussianMixture.concatenate([mixture, previous])
    mixture.weight /= mixture.weight.sum()
    return mixture


def _create_components_along_bearing(observation: Observation) -> GaussianMixture:
    """Return equally weighted components whose overlapping ellipses cover the bearing of `observation`.

    Their ground ranges are in geometric progression, and near those of the multipath map if there is one. A measured
    range is not used yet. The yaw and its variance are zero until `_branch_headings` sets them.
    """
    parameters = FILTER_PARAMETERS
    gnb_model = observation.direct_path.gnb_model
    range_count = parameters.range_count if observation.reflections is None else parameters.range_count_with_map
    ground_range_m = np.geomspace(parameters.min_ground_range_m, parameters.max_ground_range_m, range_count)
    if gnb_model.multipath_map:
        near_range_m, _, far_range_m = gnb_model.multipath_map.ground_range_quantiles_m
        lower_limit_m = near_range_m / parameters.map_range_margin
        upper_limit_m = far_range_m * parameters.map_range_margin
    else:
        lower_limit_m = 0.0
        upper_limit_m = parameters.max_ground_range_m
    ground_range_m = ground_range_m[(ground_range_m > lower_limit_m) & (ground_range_m < upper_limit_m)]

    slant_range_m = np.hypot(ground_range_m, gnb_model.mounting.ue_z_m)
    positions_m = gnb_model.compute_positions_on_bearing(observation.direct_path.value[0, U_INDEX], slant_range_m)
    zero_yaw_column = ((0, 0), (0, 1))

    # The ellipses' semi-axes [ranges, 3] are proportional to the distance from the gNB, as the spacing is.
    offsets_m = np.pad(positions_m - gnb_model.pose[:2], zero_yaw_column)
    relative_spacing = math.log(ground_range_m[1] / ground_range_m[0])
    radial_axes = offsets_m * parameters.radial_std_ratio * relative_spacing
    perpendicular_offsets_m = offsets_m[:, [1, 0, 2]] * [-1, 1, 0]  # (-y, x, 0)
    tangential_axes = perpendicular_offsets_m * parameters.tangential_std_rad
    covariances = compute_outer_products(radial_axes) + compute_outer_products(tangential_axes)
    return GaussianMixture.from_poses(np.pad(positions_m, zero_yaw_column), covariances)


def _branch_fault_modes(mixture: GaussianMixture, has_range: bool) -> GaussianMixture:
    """Concatenate copies of `mixture` in the modes NOMINAL, MIRRORED_ARRAY and, if `has_range`, DELAY_BIAS.

    Each copy's weights are multiplied by the prior probability of its mode.
    """
    priors = {
        FaultMode.NOMINAL: FILTER_PARAMETERS.nominal_prior,
        FaultMode.MIRRORED_ARRAY: FILTER_PARAMETERS.mirrored_array_prior,
    }
    if has_range:
        priors[FaultMode.DELAY_BIAS] = FILTER_PARAMETERS.delay_bias_prior
    branches = [
        replace(mixture, weight=mixture.weight * prior, fault_mode=np.full_like(mixture.fault_mode, fault_mode))
        for fault_mode, prior in priors.items()
    ]
    return GaussianMixture.concatenate(branches)


def _branch_headings(mixture: GaussianMixture) -> GaussianMixture:
    """Return each component of `mixture` with `heading_count` equally spaced headings, without normalizing weights."""
    heading_count = FILTER_PARAMETERS.heading_count
    branches = mixture[np.arange(len(mixture)).repeat(heading_count)]
    branches.mean[:, YAW] = np.arange(len(branches)) * math.tau / heading_count  # repeats modulo 2π
    branches.covariance[:, YAW, YAW] = (FILTER_PARAMETERS.heading_std_ratio * math.tau / heading_count) ** 2
    return branches
