"""Moves a factor graph into the map frame, where the gNBs' measured poses are priors, and reads the fitted poses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import FitError
from nr_positioning.core.se2 import Similarity, subtract_states, wrap_angle
from nr_positioning.core.site import Gnb
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import (
    DIRECT_PATH_RANGE_COLUMN,
    DirectPathFactor,
    GnbParameter,
    ParameterKey,
)


@dataclass(frozen=True)
class MapFrameParameters:
    """Settings of the test of measured gNB poses, and of their priors."""

    # The error of a gNB's position that multipath between racks causes if no ranges are measured, as a fraction of the
    # baseline. Assumed.
    bearing_only_relative_std: float = 0.035
    min_test_std: float = 0.01  # In m and rad, added to every value in the test. Assumed: the unmodelled errors.
    max_mahalanobis_distance: float = 4.0  # Between the measured poses and their estimates. Assumed.
    posterior_sample_count: int = 96  # Assumed: gives a standard deviation to 7%.
    unknown_pose_std: float = 10.0  # The prior of a value that was not measured, in m and rad. Assumed: uninformative.


PARAMETERS = MapFrameParameters()


class _PoseFit(NamedTuple):
    """The rigid transform from a graph to the map that fits its gNBs' estimated poses to the measured ones."""

    transform: Similarity
    chi_squared: float  # the squared Mahalanobis distance of `errors`
    errors: FloatArray  # [gNBs, 3] the measured minus the transformed poses; zero where none was measured


def get_measured_pose(gnb: Gnb) -> GaussianPrior:
    """Return the pose of `gnb` in the map, [3], with an infinite standard deviation for each unknown value."""
    if gnb.pose_in_map is not None:
        return GaussianPrior(np.array(gnb.pose_in_map), np.array([gnb.position_std_m] * 2 + [gnb.yaw_std_rad]))
    if gnb.position_in_map is not None:
        return GaussianPrior(np.r_[gnb.position_in_map, 0], np.array([gnb.position_std_m] * 2 + [np.inf]))
    return GaussianPrior(np.zeros(3), np.full(3, np.inf))


def align_with_measured_poses(graph: FactorGraph, gnbs: Mapping[str, Gnb]) -> FactorGraph | None:
    """Return `graph` in the map, solved with the measured poses of its `gnbs` as priors.

    The result is None unless they include a whole pose or two positions. Raise `FitError` if the recording contradicts
    them. `graph` must be in the frame of the first of `gnbs`.

    Bearings through obstacles can give a gNB's pose several local optima, metres apart. So a contradiction is tested
    again with the optimum nearest to the measured poses, whose χ² gains twice its additional cost.
    """
    if np.count_nonzero(np.isfinite([get_measured_pose(gnb).std for gnb in gnbs.values()])) < 3:
        return None
    max_chi_squared = PARAMETERS.max_mahalanobis_distance**2
    fit = _fit_measured_poses(graph, gnbs)
    if fit.chi_squared <= max_chi_squared:
        return transform_to_map(graph, fit.transform, gnbs).solve_graph()

    restarted_graph = _solve_from_measured_poses(graph, fit.transform, gnbs)
    restarted_fit = _fit_measured_poses(restarted_graph, gnbs)
    added_cost = restarted_graph.compute_cost() - graph.compute_cost()
    if restarted_fit.chi_squared + 2 * max(added_cost, 0) <= max_chi_squared:
        return transform_to_map(restarted_graph, restarted_fit.transform, gnbs).solve_graph()

    differences = [
        f"{name!r} by {math.hypot(x_m, y_m):.1f} m and {abs(math.degrees(yaw_rad)):.0f}°"
        for name, (x_m, y_m, yaw_rad) in zip(gnbs, fit.errors, strict=True)
    ]
    raise FitError(
        f"the gNBs' poses in the site file disagree with the recording: {', '.join(differences)}. Measure their "
        "pose_in_map again, or leave out every yaw_deg, since two positions give the yaws"
    )


def _solve_from_measured_poses(graph: FactorGraph, transform: Similarity, gnbs: Mapping[str, Gnb]) -> FactorGraph:
    """Return `graph`, moved by `transform` and solved from the measured poses of `gnbs`, which are not its priors.

    It is solved with those poses fixed, and then again with all but the first one free.
    """
    exact_gnbs = {name: replace(gnb, position_std_m=0.0, yaw_std_rad=0.0) for name, gnb in gnbs.items()}
    fixed_graph = transform_to_map(graph, transform, exact_gnbs).solve_graph()
    keys: list[ParameterKey] = [(name, GnbParameter.POSE) for name in gnbs]
    free_priors = {key: GaussianPrior(fixed_graph.static_parameters[key], graph.priors[key].std) for key in keys}
    return fixed_graph.merge_priors(free_priors).solve_graph()


def _fit_measured_poses(graph: FactorGraph, gnbs: Mapping[str, Gnb]) -> _PoseFit:
    """Fit the poses in `graph` to the measured poses of `gnbs`, of which at least three values must be known."""
    estimated = np.array([graph.static_parameters[name, GnbParameter.POSE] for name in gnbs])
    measured, measured_std = np.array([get_measured_pose(gnb) for gnb in gnbs.values()]).swapaxes(0, 1)
    is_known = np.isfinite(measured_std)  # [gNBs, 3]

    # The yaws, or without any the positions, give the initial rotation.
    has_position = is_known[:, 0]
    initial = Similarity.from_positions(estimated[has_position] @ [1, 1j, 0], measured[has_position] @ [1, 1j, 0])
    yaw_votes = np.exp(1j * (measured - estimated)[is_known[:, 2], 2])
    initial_yaw_rad = np.angle(yaw_votes.sum() if len(yaw_votes) else initial.factor)
    pivot_m = complex(*estimated[has_position][0, :2])
    pivot_in_map_m = complex(*measured[has_position][0, :2])

    def build_transform(values: FloatArray) -> Similarity:
        """Return the transform whose shift of the pivot and whose yaw are `values`, [3]."""
        rotation = complex(np.exp(1j * values[2]))
        return Similarity(pivot_in_map_m + complex(*values[:2]) - rotation * pivot_m, rotation)

    initial_values = np.array([0, 0, initial_yaw_rad])
    covariance = _compute_pose_covariance(graph, list(gnbs), build_transform(initial_values))
    covariance = covariance[np.ix_(is_known.ravel(), is_known.ravel())] + np.diag(measured_std[is_known] ** 2)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))

    def compute_errors(values: FloatArray) -> FloatArray:
        """Return the measured minus the estimated poses, [gNBs, 3], for `values`; zero where none was measured."""
        return np.where(is_known, subtract_states(measured, build_transform(values).transform_poses(estimated)), 0)

    fit = least_squares(lambda values: whitening @ compute_errors(values)[is_known], initial_values)
    return _PoseFit(build_transform(fit.x), float(fit.fun @ fit.fun), compute_errors(fit.x))


def transform_to_map(graph: FactorGraph, transform: Similarity, gnbs: Mapping[str, Gnb]) -> FactorGraph:
    """Return `graph` moved by `transform`, with the measured poses of all its `gnbs` as priors. It is not solved.

    A value with a standard deviation of zero is fixed at its measurement.
    """
    priors = dict(graph.priors)
    parameters = dict(graph.static_parameters)
    for name, gnb in gnbs.items():
        key = (name, GnbParameter.POSE)
        measured, std = get_measured_pose(gnb)
        pose = transform.transform_poses(parameters[key])
        if gnb.pose_in_map is not None:
            measured[2] = pose[2] + wrap_angle(measured[2] - pose[2])
        is_known = np.isfinite(std)
        priors[key] = GaussianPrior(
            np.where(is_known, measured, pose), np.where(is_known, std, PARAMETERS.unknown_pose_std)
        )
        parameters[key] = np.where(std == 0, measured, pose)
    node_poses = transform.transform_poses(graph.node_poses)
    return replace(graph, node_poses=node_poses, priors=priors, static_parameters=parameters)


def extract_fitted_gnbs(graph: FactorGraph, gnbs: Mapping[str, Gnb]) -> dict[str, Gnb]:
    """Return `gnbs` with their poses in the solved `graph`, and with the standard deviations of those poses.

    A site model learns the frame of its labels, so the errors that matter are those of the route in the map. For each
    posterior sample they are fitted as t + c p, with the complex position p relative to the gNB. t is the error of
    the position, and Im c that of the yaw. A standard deviation does not exceed that of the measurement.
    """
    route_m = graph.compute_route()
    samples = graph.sample_posterior(PARAMETERS.posterior_sample_count)
    errors_m = np.array([sample.compute_route() - route_m for sample in samples]).T
    fitted_gnbs = {}
    for name, gnb in gnbs.items():
        x_m, y_m, yaw_rad = graph.static_parameters[name, GnbParameter.POSE]
        basis = np.c_[np.ones(len(route_m)), route_m - complex(x_m, y_m)]
        translation_errors_m, factor_errors = np.linalg.lstsq(basis, errors_m, rcond=None)[0]
        measured_position_std_m, _, measured_yaw_std_rad = get_measured_pose(gnb).std
        position_std_m = max(translation_errors_m.real.std(), translation_errors_m.imag.std())
        fitted_gnbs[name] = replace(
            gnb,
            pose_in_map=(float(x_m), float(y_m), float(wrap_angle(yaw_rad))),
            position_in_map=None,
            position_std_m=float(min(position_std_m, measured_position_std_m)),
            yaw_std_rad=float(min(factor_errors.imag.std(), measured_yaw_std_rad)),
        )
    return fitted_gnbs


def _compute_pose_covariance(graph: FactorGraph, names: list[str], transform: Similarity) -> FloatArray:
    """Return the covariance, [3 gNBs, 3 gNBs], of the poses in `graph` of the gNBs `names`, after `transform`."""

    def stack_poses(source: FactorGraph) -> FloatArray:
        """Return the poses in `source`, [gNBs, 3]."""
        return np.array([source.static_parameters[name, GnbParameter.POSE] for name in names])

    samples = graph.sample_posterior(PARAMETERS.posterior_sample_count)
    covariance = np.cov([transform.transform_poses(stack_poses(sample)).ravel() for sample in samples], rowvar=False)
    direct_path_factors = [factor for factor in graph.factors if isinstance(factor, DirectPathFactor)]
    has_range = any(np.isfinite(factor.std[:, DIRECT_PATH_RANGE_COLUMN]).any() for factor in direct_path_factors)
    relative_std = 0.0 if has_range else PARAMETERS.bearing_only_relative_std
    position_m = stack_poses(graph) @ [1, 1j, 0]
    multipath_std = np.outer(relative_std * abs(position_m - position_m[0]), [1, 1, 0]).ravel()
    return np.asarray(covariance + np.diag(multipath_std**2 + PARAMETERS.min_test_std**2))
