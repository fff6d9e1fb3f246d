"""Adds wall reflections to the factor graph. Their delays give the scale that bearings and odometry do not determine.

A reflection off vertical walls appears to come from a virtual anchor, a fixed mirror image g of the gNB. For an antenna
at the position p and height z, it is longer than the direct path by √(|p - g|² + z²) - √(|p|² + z²), and its direction
cosine is that of p - g after a fixed rotation. Anchors are detected with a Hough transform, and then estimated together
with the trajectory.

A point scatterer resembles a mirror image whose excess path length varies several percent too little. Its direction
cosine is constant, which exposes it. It gets no factor, since that would bias the scale.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import gaussian_filter1d

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.statistics import compute_cauchy_weight
from nr_positioning.estimation.model.multipath_map import REFLECTION_EXCESS_LENGTH, REFLECTION_STRENGTH, REFLECTION_U
from nr_positioning.localization.models.decorrelation import compute_decorrelation_weight
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import VirtualAnchorFactor, compute_slant_range

ANCHOR_NAME_PREFIX = "virtual_anchor_"  # of an anchor's block of static parameters
DIFFERENCE_STEP = 1e-6  # of the finite differences by an anchor's fields. Assumed.


@dataclass(frozen=True)
class VirtualAnchorParameters:
    """Settings of the detection of virtual anchors. A bin is the radio's range resolution, c / bandwidth."""

    burn_in_round_count: int = 2  # Rounds of detection and solving whose estimates are discarded. Assumed.
    averaged_round_count: int = 5  # Later rounds, whose estimates are averaged. Assumed.
    max_snapshot_count: int = 1500  # For each gNB. Assumed.
    candidate_count: int = 10  # Hough peaks that are tested in each round. Assumed.

    # Reflections
    min_excess_bins: float = 2.0  # Of the excess path length of a usable reflection. Assumed.
    max_excess_bins: float = 30.0  # Likewise. Assumed.
    excess_std_bins: float = 0.12  # Assumed.
    direction_cosine_std: float = 0.06  # Assumed.
    association_gate: float = 12.0  # The χ² of both residuals below which a reflection fits an anchor. Assumed.
    excess_gate_sigma: float = 2.0  # The gate on the excess path length alone. Assumed.
    near_miss_strength_factor: float = 0.5  # Weakens reflections that passed only that gate. Assumed.

    # Hough transform
    hough_snapshot_count: int = 200  # Assumed.
    hough_direction_count: int = 300  # Assumed.
    hough_step_bins: float = 0.1  # Of the radial grid and of the vote histogram. Assumed.
    background_std_bins: float = 1.0  # Of the Gaussian filter that estimates the clutter's votes. Assumed.

    # Refinement of a peak
    refinement_iteration_count: int = 6  # Of association and a Gauss-Newton step. Assumed.
    trajectory_scale_std: float = 0.02  # The prior of the trajectory's scale. Assumed.

    # Acceptance
    min_inlier_fraction: float = 0.06  # Of the snapshots, in addition to the clutter allowance. Assumed.
    min_inlier_count: int = 30  # Likewise. Assumed.
    clutter_shift_sigma: float = -8.0  # The gate is shifted by this in excess path length to count clutter. Assumed.
    clutter_margin: float = 2.0  # The clutter allowance, as a multiple of that count. Assumed.
    # The excess path length must vary along the route by this many of its standard deviations. A constant one carries
    # no information and can be clutter. Assumed.
    min_excess_variation_sigma: float = 2.0

    # An anchor is a scatterer if a constant direction matches more reflections than its own by this factor. Measured:
    # up to 0.99 for walls in ray tracing, and from 1.05 for the scatterers that biased the scale by over 3%.
    min_scatterer_score_ratio: float = 1.03

    # Priors of an accepted anchor
    anchor_position_std_m: float = 10.0  # Assumed: uninformative.
    # Unresolved reflections off floor and ceiling scale the variation of a path of length L by about (this / L)².
    unresolved_reflection_length_m: float = 3.2  # Assumed.
    # A cluster of scatterers can pass for an anchor, with a scale error of several percent. Its normalized residuals
    # fill the gate, for a variance of up to 3. The scale error's std grows with their variance above that of a wall.
    # Fitted to 39 anchors of 12 simulated runs with known trajectories.
    max_wall_residual_variance: float = 1.8
    scale_error_per_variance: float = 0.07
    min_scale_error_std: float = 0.003  # Assumed.

    @property
    def histogram_size(self) -> int:
        """The number of steps of the vote histogram, and of radii in the Hough grid."""
        return round(self.max_excess_bins / self.hough_step_bins) + 1


PARAMETERS = VirtualAnchorParameters()


@dataclass(frozen=True, eq=False)
class MultipathObservations:
    """The reflections that one gNB measured along a trajectory."""

    gnb: str
    mounting: Mounting
    range_resolution_m: float
    grating_lobe_period: float  # of the direction cosine u
    stamp_ns: IntArray  # [snapshots]
    multipath_components: FloatArray  # [snapshots, reflections, 3] from `extract_reflections`

    @property
    def max_excess_m(self) -> float:
        """The upper limit of a usable reflection's excess path length."""
        return PARAMETERS.max_excess_bins * self.range_resolution_m

    def is_in_excess_window(self, excess_m: FloatArray) -> BoolArray:
        """Return whether a reflection with each excess path length of `excess_m` is usable."""
        return (excess_m > PARAMETERS.min_excess_bins * self.range_resolution_m) & (excess_m < self.max_excess_m)

    def wrap_direction_error(self, error: FloatArray) -> FloatArray:
        """Return `error`, a difference of direction cosines, wrapped to half a grating lobe period about zero."""
        return error - self.grating_lobe_period * np.rint(error / self.grating_lobe_period)

    def select_snapshots(self, indices: IntArray) -> Self:
        """Return the observations of the snapshots at `indices`."""
        return replace(self, stamp_ns=self.stamp_ns[indices], multipath_components=self.multipath_components[indices])


class _Anchor(NamedTuple):
    """A candidate for a virtual anchor."""

    x_m: float
    y_m: float
    axis_angle_rad: float  # the heading of the mirrored array's y axis
    trajectory_scale: float  # applied to the antenna's positions, whose scale can still be wrong by a few percent


class _Residuals(NamedTuple):
    """Measured minus predicted values of reflections in standard deviations, [snapshots, reflections] each."""

    excess_length: FloatArray
    direction_cosine: FloatArray

    def compute_squared_distance(self, is_usable: BoolArray, excess_shift: float = 0.0) -> FloatArray:
        """Return χ² after `excess_shift` is added to the first residual; infinite for a reflection not `is_usable`."""
        return np.where(is_usable, (self.excess_length + excess_shift) ** 2 + self.direction_cosine**2, np.inf)

    def compute_score(self, is_usable: BoolArray) -> float:
        """Return a soft count of the snapshots with a match that `is_usable`: Σ exp(-χ² / 2) of the nearest."""
        return float(np.exp(-0.5 * self.compute_squared_distance(is_usable).min(1)).sum())


def refine_with_virtual_anchors(graph: FactorGraph, observations: list[MultipathObservations]) -> FactorGraph:
    """Return `graph`, solved with the virtual anchors that are detected in each gNB's `observations`.

    Each round detects a different set of anchors among the clutter, and its scale differs by up to 0.5%. The result has
    the last round's anchors, and the mean over several rounds of the poses and of all other parameters.
    """
    averaged_keys = list(graph.static_parameters)
    for _ in range(PARAMETERS.burn_in_round_count):
        graph = _solve_with_new_anchors(graph, observations)
    solutions = []
    for _ in range(PARAMETERS.averaged_round_count):
        graph = _solve_with_new_anchors(graph, observations)
        solutions.append(graph)
    means = {key: np.mean([solution.static_parameters[key] for solution in solutions], 0) for key in averaged_keys}
    node_poses = np.mean([solution.node_poses for solution in solutions], 0)
    return replace(graph, node_poses=node_poses, static_parameters=graph.static_parameters | means)


def _solve_with_new_anchors(graph: FactorGraph, observations: list[MultipathObservations]) -> FactorGraph:
    """Replace the anchors of `graph` by those that `observations` show along its current trajectory, and solve it."""
    factors = [factor for factor in graph.factors if not isinstance(factor, VirtualAnchorFactor)]
    priors = {(gnb, name): prior for (gnb, name), prior in graph.priors.items() if ANCHOR_NAME_PREFIX not in name}
    graph = replace(graph, priors=priors)
    for gnb_observations in observations:
        position_m = graph.compute_antenna_positions(gnb_observations.gnb, gnb_observations.stamp_ns)
        indices = np.flatnonzero(np.isfinite(position_m[:, 0]))
        indices = indices[sample_by_distance(position_m[indices], PARAMETERS.max_snapshot_count)]
        for factor, prior in _detect_anchors(gnb_observations.select_snapshots(indices), position_m[indices]):
            factors.append(factor)
            graph = graph.merge_priors({(factor.gnb, factor.name): prior})
    return replace(graph, factors=tuple(factors)).solve_graph()


def _detect_anchors(
    observations: MultipathObservations, position_m: FloatArray
) -> Iterator[tuple[VirtualAnchorFactor, GaussianPrior]]:
    """Yield a factor and a prior for each anchor in `observations`, made at the antenna's `position_m`, [snapshots, 2].

    The positions are in the gNB frame. A candidate is accepted if it has clearly more inliers than clutter would give,
    is no scatterer, and has an excess path length that varies along the route.
    """
    components = observations.multipath_components
    min_inlier_count = max(PARAMETERS.min_inlier_fraction * len(position_m), PARAMETERS.min_inlier_count)
    candidates = find_anchor_candidates(observations, position_m, PARAMETERS.candidate_count)
    for candidate_index, (anchor, is_usable) in enumerate(candidates):
        residuals = _compute_residuals(observations, position_m, components, anchor)
        # The matches of a deliberately shifted prediction estimate how many inliers clutter alone would give.
        shifted_distance = residuals.compute_squared_distance(is_usable, PARAMETERS.clutter_shift_sigma)
        clutter_count = np.count_nonzero(shifted_distance.min(1) < PARAMETERS.association_gate)
        snapshot_indices, reflection_indices = _associate_reflections(residuals.compute_squared_distance(is_usable))
        if len(snapshot_indices) > min_inlier_count + PARAMETERS.clutter_margin * clutter_count:
            inliers = components[snapshot_indices, reflection_indices]
            if _is_scatterer(observations, residuals, is_usable, float(np.median(inliers[:, REFLECTION_U]))):
                continue
            factor, prior = _build_anchor_factor(
                f"{ANCHOR_NAME_PREFIX}{candidate_index}",
                anchor,
                observations.select_snapshots(snapshot_indices),
                position_m[snapshot_indices],
                inliers[:, REFLECTION_EXCESS_LENGTH],
            )
            if factor.centered_excess_path_m.std() > PARAMETERS.min_excess_variation_sigma * factor.std.mean():
                yield factor, prior


def _is_scatterer(
    observations: MultipathObservations, residuals: _Residuals, is_usable: BoolArray, direction_cosine: float
) -> bool:
    """Return whether a constant `direction_cosine` fits `observations` better than a mirror image's direction.

    `residuals` are those of the mirror image, and only the reflections that are `is_usable` count.
    """
    error = observations.wrap_direction_error(observations.multipath_components[..., REFLECTION_U] - direction_cosine)
    scatterer_residuals = residuals._replace(direction_cosine=error / PARAMETERS.direction_cosine_std)
    min_score = PARAMETERS.min_scatterer_score_ratio * residuals.compute_score(is_usable)
    return scatterer_residuals.compute_score(is_usable) > min_score


def find_anchor_candidates(
    observations: MultipathObservations, position_m: FloatArray, candidate_count: int
) -> Iterator[tuple[_Anchor, BoolArray]]:
    """Yield `candidate_count` candidates for `observations`, made at the antenna's `position_m`, [snapshots, 2].

    Each is the peak of the Hough votes, refined by least squares. The search is greedy: a candidate comes with the mask
    of the reflections that no earlier one explains, [snapshots, reflections], and only those vote for it.
    """
    components = observations.multipath_components
    excess_bins = components[..., REFLECTION_EXCESS_LENGTH] / observations.range_resolution_m
    is_in_window = observations.is_in_excess_window(components[..., REFLECTION_EXCESS_LENGTH])
    strength = np.where(is_in_window, np.sqrt(components[..., REFLECTION_STRENGTH]), 0)
    voter_indices = sample_by_distance(position_m, PARAMETERS.hough_snapshot_count)
    step_m = PARAMETERS.hough_step_bins * observations.range_resolution_m
    grid_m = _build_hough_grid(position_m[voter_indices], step_m)
    grid_steps = np.ascontiguousarray(grid_m.T / step_m, np.float32)
    voter_steps = np.ascontiguousarray(position_m[voter_indices] / step_m, np.float32)

    total_votes = np.zeros(len(grid_m), np.float32)
    counted_strength = np.zeros_like(strength)
    for _ in range(candidate_count):
        # The votes are linear in the strength, so only the voters whose strength has changed are counted again.
        strength_change = (strength - counted_strength)[voter_indices]
        has_changed = strength_change.any(1)
        votes = _compute_votes(excess_bins[voter_indices[has_changed]], strength_change[has_changed])
        total_votes += _sum_votes(votes, voter_steps[has_changed], observations.mounting.ue_z_m / step_m, grid_steps)
        counted_strength = strength

        is_usable = strength > 0
        anchor = _refine_anchor(observations, position_m, is_usable, grid_m[np.argmax(total_votes)])
        yield anchor, is_usable

        # Remove the reflections inside the gate, and attenuate those that match the candidate in length alone.
        residuals = _compute_residuals(observations, position_m, components, anchor)
        is_explained = residuals.compute_squared_distance(is_usable) <= PARAMETERS.association_gate
        has_matching_length = abs(residuals.excess_length) < PARAMETERS.excess_gate_sigma
        attenuation = np.where(has_matching_length, PARAMETERS.near_miss_strength_factor, 1)
        strength = np.where(is_explained, 0, strength * attenuation)


def _build_anchor_factor(
    name: str, anchor: _Anchor, observations: MultipathObservations, position_m: FloatArray, excess_m: FloatArray
) -> tuple[VirtualAnchorFactor, GaussianPrior]:
    """Build the factor `name` of `anchor` and its prior.

    `observations`, the antenna's `position_m`, [n, 2], and the measured `excess_m`, [n], hold only the inliers.
    The prior is on the block (x, y, s) of `VirtualAnchorFactor`. Its mean is the position of `anchor`, converted to the
    scale of `position_m`, and s = 0.
    """
    ue_z_m = observations.mounting.ue_z_m
    anchor_m = np.array([anchor.x_m, anchor.y_m]) / anchor.trajectory_scale
    reflected_range_m = compute_slant_range(position_m - anchor_m, ue_z_m)
    predicted_excess_m = (reflected_range_m - compute_slant_range(position_m, ue_z_m))[:, None]
    factor = VirtualAnchorFactor(
        gnb=observations.gnb,
        stamp_ns=observations.stamp_ns,
        value=excess_m[:, None],
        std=np.full_like(predicted_excess_m, PARAMETERS.excess_std_bins * observations.range_resolution_m),
        weight=compute_decorrelation_weight(observations.stamp_ns, position_m),
        name=name,
        ue_z_m=ue_z_m,
        centered_excess_path_m=predicted_excess_m - predicted_excess_m.mean(),
    )
    residual = (factor.value - anchor.trajectory_scale * predicted_excess_m) / factor.std
    excess_variance = max(residual.var() - PARAMETERS.max_wall_residual_variance, 0)
    scale_error_std = math.hypot(
        (PARAMETERS.unresolved_reflection_length_m / np.median(reflected_range_m)) ** 2,
        PARAMETERS.scale_error_per_variance * excess_variance,
        PARAMETERS.min_scale_error_std,
    )
    position_std_m = PARAMETERS.anchor_position_std_m
    return factor, GaussianPrior(np.r_[anchor_m, 0], np.array([position_std_m, position_std_m, scale_error_std]))


def _build_hough_grid(position_m: FloatArray, step_m: float) -> FloatArray:
    """Build a polar grid of anchor positions, [points, 2], about the route `position_m`, [n, 2], in the gNB frame.

    The radii are `step_m` apart. They start at the distance of the route's centroid from the gNB, since a mirror image
    is farther away.
    """
    direction_count = PARAMETERS.hough_direction_count
    centroid_m = position_m.mean(0)
    radii_m = np.linalg.norm(centroid_m) + np.arange(PARAMETERS.histogram_size) * step_m
    offsets = np.outer(np.exp(2j * np.pi * np.arange(direction_count) / direction_count), radii_m).ravel()
    return np.asarray(np.c_[offsets.real, offsets.imag] + centroid_m)


@compile_kernel
def _sum_votes(votes: FloatArray, voter_position: FloatArray, ue_z: float, grid: FloatArray) -> FloatArray:
    """Return the sum, [points], of each voter's `votes` for the excess path length that each point of `grid` predicts.

    `votes` is from `_compute_votes`, `voter_position` is [voters, 2] at the height `ue_z`, and `grid` is [2, points].
    Lengths are in steps of the histogram, and the arrays have single precision.
    """
    total = np.zeros(grid.shape[1], np.float32)
    columns = np.empty(grid.shape[1], np.uint32)
    squared_height = np.float32(ue_z**2)
    last_column = np.float32(votes.shape[1] - 1)
    for voter in range(len(votes)):
        x, y = voter_position[voter]
        direct_range = np.sqrt(x**2 + y**2 + squared_height)
        for point in range(len(total)):  # separate from the look-up, so that it is vectorized
            excess_length = (
                np.sqrt((grid[0, point] - x) ** 2 + (grid[1, point] - y) ** 2 + squared_height) - direct_range
            )
            columns[point] = np.int32(min(max(np.rint(excess_length), np.float32(0)), last_column))
        for point in range(len(total)):
            total[point] += votes[voter, columns[point]]
    return total


def _compute_votes(excess_bins: FloatArray, strength: FloatArray) -> FloatArray:
    """Compute the Hough votes, [voters, histogram_size]. A voter is a snapshot that the Hough transform uses.

    Each row is a histogram of the excess path lengths `excess_bins`, in units of the range resolution, weighted by
    `strength`. Both are [voters, reflections], and adjacent columns of the result are hough_step_bins apart.
    A difference of Gaussians smooths each histogram by the measurement noise and subtracts the clutter's mean level.
    """
    step_bins = PARAMETERS.hough_step_bins
    histogram = np.zeros((len(strength), PARAMETERS.histogram_size), np.float32)
    columns = np.rint(excess_bins.clip(0, PARAMETERS.max_excess_bins) / step_bins).astype(int)
    np.add.at(histogram, (np.arange(len(strength))[:, None], columns), strength)
    smoothed = gaussian_filter1d(histogram, PARAMETERS.excess_std_bins / step_bins)
    background = gaussian_filter1d(histogram, PARAMETERS.background_std_bins / step_bins)
    return np.asarray(smoothed - background)


def _refine_anchor(
    observations: MultipathObservations, position_m: FloatArray, is_usable: BoolArray, peak_m: FloatArray
) -> _Anchor:
    """Fit an anchor to the `is_usable` reflections of `observations`, starting from the Hough peak `peak_m`, [2].

    `position_m` is the antenna's, [snapshots, 2]. A grid search finds the axis angle; then association and damped
    Gauss-Newton steps with the Cauchy loss alternate.
    """
    components = observations.multipath_components

    def compute_inlier_residuals(trials: FloatArray, indices: tuple[IntArray, ...]) -> _Residuals:
        """Return the [trials, inliers, 1] residuals of the reflections at `indices` for `trials`, [trials, 4]."""
        return _compute_residuals(observations, position_m[indices[0]], components[indices][:, None], trials)

    anchor = np.r_[peak_m, 0.0, 1.0]  # the fields of `_Anchor`
    excess_residuals = _compute_residuals(observations, position_m, components, anchor).excess_length
    indices = np.nonzero(is_usable & (abs(excess_residuals) < PARAMETERS.excess_gate_sigma))
    # A step of the axis angle by `direction_cosine_std` radians changes a direction cosine by at most about one std.
    trials = anchor + np.outer(np.arange(0, 2 * np.pi, PARAMETERS.direction_cosine_std), [0, 0, 1, 0])
    direction_scores = np.exp(-0.5 * compute_inlier_residuals(trials, indices).direction_cosine ** 2).sum((1, 2))
    anchor = trials[direction_scores.argmax()]

    # The prior of the scale is centred on 1. Those of the other fields are centred on each iterate, as a damping.
    position_std_m = PARAMETERS.anchor_position_std_m
    prior_information = np.array([position_std_m, position_std_m, np.pi, PARAMETERS.trajectory_scale_std]) ** -2
    for _ in range(PARAMETERS.refinement_iteration_count):
        residuals = _compute_residuals(observations, position_m, components, anchor)
        indices = _associate_reflections(residuals.compute_squared_distance(is_usable))
        trials = np.vstack([anchor, anchor + DIFFERENCE_STEP * np.eye(len(anchor))])
        values = np.hstack(compute_inlier_residuals(trials, indices))[..., 0]  # [5, 2 inliers]
        jacobian_t = (values[1:] - values[0]) / DIFFERENCE_STEP
        weighted_jacobian_t = jacobian_t * compute_cauchy_weight(values[0] ** 2)
        gradient = weighted_jacobian_t @ values[0] + prior_information * [0, 0, 0, anchor[-1] - 1]
        anchor = anchor - np.linalg.solve(weighted_jacobian_t @ jacobian_t.T + np.diag(prior_information), gradient)
    return _Anchor(*anchor)


def _associate_reflections(squared_distance: FloatArray) -> tuple[IntArray, IntArray]:
    """Match each snapshot's nearest reflection to an anchor, by its χ² `squared_distance`, [snapshots, reflections].

    Return the indices of the snapshots in which that is below `association_gate`, and the reflection's index in each.
    """
    snapshot_indices = np.flatnonzero(squared_distance.min(1) < PARAMETERS.association_gate)
    return snapshot_indices, squared_distance[snapshot_indices].argmin(1)


def _compute_residuals(
    observations: MultipathObservations, position_m: FloatArray, components: FloatArray, anchor: _Anchor | FloatArray
) -> _Residuals:
    """Return the residuals of the reflections `components`, [snapshots, reflections, 3], against `anchor`.

    `position_m`, [snapshots, 2], is the antenna's in the gNB frame. `observations` gives only the gNB's mounting, range
    resolution and grating lobe period. The residual of the direction cosine is wrapped to that period. An array
    [trials, 4] of the fields of several anchors adds that leading axis to the result.
    """
    axis_x, axis_y, axis_z = observations.mounting.y_axis
    ue_z_m = observations.mounting.ue_z_m
    anchor_x_m, anchor_y_m, axis_angle_rad, trajectory_scale = np.asarray(anchor).T[..., None]
    x_m = trajectory_scale * position_m[:, 0]
    y_m = trajectory_scale * position_m[:, 1]
    reflected_range_m = np.sqrt((x_m - anchor_x_m) ** 2 + (y_m - anchor_y_m) ** 2 + ue_z_m**2)
    excess_m = reflected_range_m - np.sqrt(x_m**2 + y_m**2 + ue_z_m**2)
    # u is the path's direction projected on the mirrored array's y axis. Walls change only that axis's heading.
    projection_m = (x_m - anchor_x_m) * np.cos(axis_angle_rad) + (y_m - anchor_y_m) * np.sin(axis_angle_rad)
    direction_cosine = (np.hypot(axis_x, axis_y) * projection_m + axis_z * ue_z_m) / reflected_range_m

    excess_error_m = components[..., REFLECTION_EXCESS_LENGTH] - excess_m[..., None]
    direction_error = observations.wrap_direction_error(components[..., REFLECTION_U] - direction_cosine[..., None])
    return _Residuals(
        excess_length=excess_error_m / (PARAMETERS.excess_std_bins * observations.range_resolution_m),
        direction_cosine=direction_error / PARAMETERS.direction_cosine_std,
    )


def sample_by_distance(position_m: FloatArray, max_count: int) -> IntArray:
    """Return up to `max_count` indices of `position_m`, [n, 2], evenly spaced in distance, so a stop counts once."""
    distance_m = np.linalg.norm(np.diff(position_m, axis=0, prepend=position_m[:1]), axis=1).cumsum()
    return np.unique(np.searchsorted(distance_m, np.linspace(0, distance_m[-1], max_count, endpoint=False)))
