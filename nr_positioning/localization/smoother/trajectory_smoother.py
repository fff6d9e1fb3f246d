"""Estimates a recording's whole trajectory from one gNB's fixes and the odometry, without ground truth.

`smooth_trajectory` builds and solves the factor graph. `extract_smoothing_result` reads position labels, the gNB's pose
and the uncertainty of the frame from it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import maximum_filter1d

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.errors import FitError
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, V_INDEX
from nr_positioning.core.se2 import compose_poses, compute_relative_pose, invert_pose, wrap_angle
from nr_positioning.core.site import Site
from nr_positioning.core.statistics import compute_robust_std
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.array_bias_prior import ARRAY_BIAS_MODE_COUNT, evaluate_array_bias_modes
from nr_positioning.localization.models.decorrelation import compute_decorrelation_weight
from nr_positioning.localization.models.measurement_model import (
    DELAY_BIAS_STD_M,
    MIN_MEASUREMENT_PERIOD_NS,
    GnbMeasurementModel,
    MeasurementBatch,
)
from nr_positioning.localization.models.measurements import RangeSource, build_measurements
from nr_positioning.localization.models.odometry_model import (
    ODOMETRY_BIAS_STD,
    ODOMETRY_NOISE_LEVELS,
    remove_odometry_resets,
)
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import (
    ANTENNA_KEY,
    DIRECT_PATH_RANGE_COLUMN,
    DIRECT_PATH_U_COLUMN,
    ODOMETRY_BIAS_KEY,
    DirectPathFactor,
    GnbParameter,
    ParameterKey,
    RadioFactor,
    select_direct_path_axes,
)
from nr_positioning.localization.smoother.initial_alignment import MAX_CLOCK_OFFSET_S, InitialAlignment
from nr_positioning.localization.smoother.scattering import add_scattering_model

MIN_FIX_COUNT = 3  # Derived: the noise is estimated from second differences, each of which needs three fixes.
ROUTE_ADVICE = "drive for a minute or more in view of the gNB, near and far and from side to side, with several turns"


@dataclass(frozen=True)
class SmootherParameters:
    """Settings of the trajectory smoother."""

    node_period_ns: int = 500_000_000  # Assumed.
    coarse_iteration_count: int = 10  # Solver iterations after a change of the model, before the final solve. Assumed.
    rescaled_iteration_count: int = 5  # Solver iterations after the measurement noise was rescaled. Assumed.

    # Measurement noise
    # The weight of the fixes while the odometry noise is selected. Assumed: multipath is correlated over about 1 m.
    independent_fraction: float = 0.35
    total_to_white_noise_ratio: float = 1.5  # Of the standard deviations of u. Assumed.
    min_initial_std_scale: float = 0.05  # The lower limit of the first factor on the stated std of u. Assumed.
    min_residual_std_scale: float = 0.1  # The lower limit of the factor that the residuals give. Assumed.

    # Priors
    antenna_std_m: float = 0.1  # Of the site file's `antenna_in_base`. Assumed; the robust loss admits a larger error.
    clock_offset_std_s: float = 0.5  # Derived: the step of the initial alignment's fine search.
    unknown_direction_offset_std: float = 1.0  # Assumed: uninformative.
    # Assumed: half the tracker's value, because other model errors leak into this offset.
    known_range_offset_std_m: float = DELAY_BIAS_STD_M.nominal / 2
    unknown_range_offset_std_m: float = 10.0  # Assumed: uninformative.
    ground_reflection_harmonic_count: int = 48  # Assumed.
    ground_reflection_std_m: float = 0.025  # Of each harmonic's amplitude. Assumed.

    # `antenna_in_base` is wrong if the error of a coordinate exceeds a tolerance by a multiple of the estimate's std.
    antenna_tolerance_m: float = 0.05  # Assumed: half the tracker's best p90.
    antenna_error_sigma: float = 3.0  # Assumed.

    # Validation
    min_distance_m: float = 8.0  # Travelled while there are fixes. Assumed.
    min_lateral_std_m: float = 0.3  # Of the positions across the route's principal axis. Assumed.
    max_residual_std: tuple[float, float] = (0.035, 0.7)  # Of u, and of the range in metres. Assumed.
    max_array_bias_rms: float = 2.5  # Of the bias modes' weights, which are 1 for a typical array. Assumed.
    odometry_outlier_sigma: float = 15.0  # The RMS normalized residual of a step that marks a slip. Assumed.
    outlier_margin_node_count: int = 10  # Unlabelled nodes on each side of such a step. Assumed: 5 s.
    max_outlier_node_fraction: float = 0.5  # Assumed.

    # Labels
    posterior_sample_count: int = 96  # Assumed.
    max_probe_count: int = 400  # Stamps at which the posterior samples are evaluated. Assumed.
    max_label_std_m: float = 0.5  # Excluding the rotation and scale of the whole frame. Assumed.
    min_labelled_fraction: float = 0.25  # Of the stamps that have odometry. Assumed.


PARAMETERS = SmootherParameters()


@dataclass(frozen=True, eq=False)
class SmoothingResult:
    """The smoother's estimates, for one gNB."""

    position_m: FloatArray  # [stamps, 2] the antenna in the gNB frame; NaN where unknown
    gnb_pose: tuple[float, float, float]  # x, y and yaw in the input trajectory's frame, as it was at the first node
    gnb_position_std_m: float  # of that x and y
    rotation_std_rad: float  # of the gNB frame about its origin
    scale_std: float  # of that frame
    distortion_std: float  # of a position after removal of rotation and scale, as a fraction of its distance
    odometry_scale: float  # true distance over measured distance
    gyro_bias_rad_s: float  # measured minus true; includes the yaw bias per metre, which is hard to separate from it
    clock_offset_s: float  # to add to the fixes' stamps
    clock_offset_std_s: float
    antenna_in_base: FloatArray  # [2] in metres
    antenna_in_base_std_m: FloatArray  # [2]; zero unless the estimate contradicts the site file and has replaced it


def smooth_trajectory(
    fixes: Sequence[Fix],
    trajectory: Trajectory,
    site: Site,
    range_source: RangeSource = RangeSource.MEASURED,
    grating_lobe_period: float | None = None,
    has_drift: bool = True,
    boresight_std: float | None = None,
) -> FactorGraph:
    """Fit one robot's `trajectory` to its `fixes` from one gNB, and return the solved graph in that gNB's frame.

    `site` gives the mounting and the prior of the antenna's position on the robot. `range_source` selects the ranges.
    With a `grating_lobe_period`, the direction cosine u has an unknown offset and wraps with that period, and fixes
    outside the sector are used too. `has_drift` is true for odometry, and false for a reference trajectory in the map,
    which is treated as rigid. `boresight_std` replaces the default prior of the bias of u at the boresight.

    Raise `Refusal` if the fixes do not determine the trajectory, or contradict it.
    """
    measurements = _prepare_measurements(fixes, site, range_source, grating_lobe_period)
    gnb = fixes[0].gnb
    if has_drift and len(trajectory.pose):
        trajectory = remove_odometry_resets(trajectory)
    else:
        trajectory = replace(trajectory, pose=np.c_[trajectory.pose[:, :2], np.unwrap(trajectory.pose[:, 2])])

    # Ranges with an arbitrary offset are left out until the angles have given a trajectory.
    has_unbiased_ranges = range_source is RangeSource.MEASURED
    initial_measurements = measurements if has_unbiased_ranges else measurements.exclude_axes(RANGE_INDEX)
    antenna_in_base = np.array(site.get_robot(fixes[0].ue_id).antenna_in_base)
    alignment = InitialAlignment(trajectory, antenna_in_base, initial_measurements, grating_lobe_period)
    _validate_motion(alignment.decimated_samples.antenna_m)
    alignment = alignment.estimate_offsets()
    robot_stamp_ns = measurements.stamp_ns + round(alignment.clock_offset_s * 1e9)

    graph = _build_initial_graph(gnb, alignment, robot_stamp_ns, has_drift)
    graph = graph.merge_priors(_build_priors(gnb, alignment, has_drift, boresight_std))
    antenna_prior = GaussianPrior(antenna_in_base, np.full(2, PARAMETERS.antenna_std_m))
    graph = replace(graph, priors=graph.priors | {ANTENNA_KEY: antenna_prior})
    factor = replace(graph.factors[0], std=select_direct_path_axes(measurements.std))  # with all ranges, for later
    graph = graph.solve_graph(PARAMETERS.coarse_iteration_count) if has_drift else graph.solve_graph()
    graph = _select_odometry_noise(graph)
    if range_source is RangeSource.OFFSET:
        graph = _estimate_range_offset(graph, factor)

    # The estimated positions show where the route repeats itself, and so which multipath errors are correlated.
    position_m = graph.compute_antenna_positions(gnb, measurements.stamp_ns)
    factor = replace(factor, weight=compute_decorrelation_weight(robot_stamp_ns, position_m))
    graph = _fix_antenna_if_consistent(_rescale_measurement_noise(graph, factor))

    # The final solution also estimates the range bias that the reflection off the floor causes.
    harmonic_count = PARAMETERS.ground_reflection_harmonic_count if measurements.has_range.any() else 0
    reflection_prior = GaussianPrior(
        np.zeros(harmonic_count), np.full(harmonic_count, PARAMETERS.ground_reflection_std_m)
    )
    (factor,) = graph.factors
    assert isinstance(factor, DirectPathFactor)
    factor = factor.add_harmonics(position_m, harmonic_count)
    graph = graph.merge_priors({(gnb, GnbParameter.GROUND_REFLECTION_BIAS): reflection_prior})
    graph = replace(graph, factors=(factor,)).solve_graph()
    _validate_solution(graph, factor)
    return _solve_with_scattering(graph, factor)  # after the validation, since its modes could absorb a contradiction


def compute_offset_chi_squared(graph: FactorGraph, gnb: str) -> float:
    """Return twice the cost that the solved `graph` saves if the offset of u at `gnb` is free, instead of fixed."""
    key = (gnb, GnbParameter.MEASUREMENT_OFFSETS)
    mean, (_, range_offset_std_m) = graph.priors[key]
    free_prior = GaussianPrior(mean, np.array([PARAMETERS.unknown_direction_offset_std, range_offset_std_m]))
    free_graph = replace(graph, priors=graph.priors | {key: free_prior}).solve_graph(PARAMETERS.coarse_iteration_count)
    return 2 * (graph.compute_cost() - free_graph.compute_cost())


def select_graph_nodes(trajectory: Trajectory, stamp_ns: IntArray, has_drift: bool = True) -> Trajectory:
    """Return the first pose of `trajectory` in each `node_period_ns`, over the span of `stamp_ns`.

    Unless `has_drift`, the trajectory is rigid, so only the middle one of those poses is returned.
    """
    first_index, last_index = np.searchsorted(trajectory.stamp_ns[:-1], [stamp_ns.min(), stamp_ns.max()])
    period_numbers = trajectory.stamp_ns[first_index : last_index + 1] // PARAMETERS.node_period_ns
    indices = first_index + np.unique(period_numbers, return_index=True)[1]
    if not has_drift:
        indices = indices[len(indices) // 2, None]
    return Trajectory(trajectory.stamp_ns[indices], trajectory.pose[indices])


def extract_smoothing_result(graph: FactorGraph, gnb: str, stamp_ns: IntArray) -> SmoothingResult:
    """Read the estimates for `gnb` from the solved `graph`, with a position label for each of its `stamp_ns`.

    A label is the antenna's position in the gNB frame, which training uses in place of ground truth.

    The uncertainty comes from posterior samples. With positions as complex numbers p, a sample's error is split into
    c p, a scale (Re c) and rotation (Im c) of the whole frame, and the remaining distortion. Stamps with a large
    distortion or near an odometry outlier get no label. Raise `FitError` if too few labels remain.
    """
    samples = graph.sample_posterior(PARAMETERS.posterior_sample_count)
    # The samples are evaluated only at a subset of the stamps, the probes, and interpolated in between.
    probe_stride = 1 + len(stamp_ns) // PARAMETERS.max_probe_count
    probe_ns = np.unique(stamp_ns)[::probe_stride]
    probe_ns = probe_ns[np.isfinite(graph.compute_antenna_positions(gnb, probe_ns)[:, 0])]
    probes = graph.compute_antenna_positions(gnb, probe_ns) @ [1, 1j]  # p, [probes]
    sampled_probes = np.array([sample.compute_antenna_positions(gnb, probe_ns) @ [1, 1j] for sample in samples])
    errors = np.nan_to_num(sampled_probes - probes)  # [samples, probes]
    similarity_errors = errors @ probes.conj() / np.vdot(probes, probes)  # c, [samples]
    distortion_std_m = (errors - np.outer(similarity_errors, probes)).std(0)

    position_m = graph.compute_antenna_positions(gnb, stamp_ns)
    label_std_m = np.interp(stamp_ns, probe_ns, distortion_std_m)
    has_odometry = np.isfinite(position_m[:, 0])
    is_near_outlier = _find_nodes_near_outliers(graph)[graph.compute_lever_arms(gnb, stamp_ns).node_index]
    has_label = has_odometry & (label_std_m < PARAMETERS.max_label_std_m) & ~is_near_outlier
    if np.count_nonzero(has_label) < PARAMETERS.min_labelled_fraction * np.count_nonzero(has_odometry):
        raise FitError(
            f"the recording determines the robot's trajectory only to {np.median(label_std_m):.1f} m: {ROUTE_ADVICE}"
        )

    nodes = graph.nodes
    x, y, yaw = _compute_gnb_in_input_frame(graph, gnb)
    gnb_pose_std = np.std([_compute_gnb_in_input_frame(sample, gnb) for sample in samples], 0)
    forward_distance_m = compute_relative_pose(nodes.pose[:-1], nodes.pose[1:])[:, 0].sum()
    mean_speed_m_s = forward_distance_m / max(np.ptp(nodes.stamp_ns) / 1e9, 1)
    distance_scale_error, _, yaw_bias_rad_s, yaw_bias_rad_per_m, _ = graph.static_parameters[ODOMETRY_BIAS_KEY]
    clock_key = (gnb, GnbParameter.CLOCK_OFFSET)
    return SmoothingResult(
        position_m=np.where(has_label[:, None], position_m, np.nan),
        gnb_pose=(float(x), float(y), float(wrap_angle(yaw))),
        gnb_position_std_m=float(gnb_pose_std[:2].max()),
        rotation_std_rad=float(similarity_errors.imag.std()),
        scale_std=float(similarity_errors.real.std()),
        distortion_std=float(np.median(distortion_std_m / abs(probes))),
        odometry_scale=1 + distance_scale_error,
        gyro_bias_rad_s=-float(yaw_bias_rad_s + yaw_bias_rad_per_m * mean_speed_m_s),
        clock_offset_s=graph.static_parameters[clock_key][0],
        clock_offset_std_s=float(np.std([sample.static_parameters[clock_key] for sample in samples])),
        antenna_in_base=graph.antenna_in_base,
        antenna_in_base_std_m=np.std([sample.antenna_in_base for sample in samples], 0),
    )


def _compute_gnb_in_input_frame(graph: FactorGraph, gnb: str) -> FloatArray:
    """Return the pose, [3], of `gnb` in the frame of the input trajectory of `graph`, as it was at the first node."""
    graph_in_input_frame = compose_poses(graph.nodes.pose[0], invert_pose(graph.node_poses[0]))
    return compose_poses(graph_in_input_frame, graph.static_parameters[gnb, GnbParameter.POSE])


def _prepare_measurements(
    fixes: Sequence[Fix], site: Site, range_source: RangeSource, grating_lobe_period: float | None
) -> MeasurementBatch:
    """Convert the usable `fixes` to measurements of u and range, sorted and decimated in time.

    The stated std of u is reduced to match the scatter of consecutive fixes. Raise `FitError` if too few fixes are
    usable, or if `RangeSource.OFFSET` finds no range. For the other parameters see `smooth_trajectory`.
    """
    accepted_reasons: set[Reason | None] = {None}
    if range_source is RangeSource.OFFSET:
        accepted_reasons.add(Reason.OUT_OF_RANGE)
    if grating_lobe_period:
        accepted_reasons.add(Reason.OUT_OF_SECTOR)
    usable_fixes = [
        fix for fix in fixes if fix.reason in accepted_reasons and math.isfinite(fix.angle_rad + fix.angle_std_rad)
    ]
    if len(usable_fixes) < MIN_FIX_COUNT:
        raise FitError(f"{len(usable_fixes) or 'none'} of the {len(fixes)} fixes are valid: {ROUTE_ADVICE}")

    period_numbers = [fix.stamp_ns // MIN_MEASUREMENT_PERIOD_NS for fix in usable_fixes]
    usable_fixes = [usable_fixes[index] for index in np.unique(period_numbers, return_index=True)[1]]
    gnb_model = GnbMeasurementModel.from_site(site, usable_fixes[0])
    measurements = build_measurements(usable_fixes, gnb_model, range_source)
    measurements = measurements.exclude_axes(V_INDEX)  # a panel's elevation is too biased to give distances
    if range_source is RangeSource.OFFSET and not measurements.has_range.any():
        raise FitError("the fixes have no ranges, so the delay offset cannot be fitted: check the CSI's timing")

    if grating_lobe_period is not None:  # the stated std depends on the angle, which is wrong by an unknown offset
        measurements.std[:, U_INDEX] = np.median(measurements.std[:, U_INDEX])
    # The stated std of an unknown array is far too large. Second differences, of variance 6 σ², show the white noise.
    white_noise = np.diff(measurements.value, 2, axis=0) / measurements.std[2:] / math.sqrt(6)
    std_scale = PARAMETERS.total_to_white_noise_ratio * compute_robust_std(white_noise)[U_INDEX]
    measurements.std[:, U_INDEX] *= np.clip(std_scale, PARAMETERS.min_initial_std_scale, 1)
    return measurements


def _build_initial_graph(
    gnb: str, alignment: InitialAlignment, robot_stamp_ns: IntArray, has_drift: bool
) -> FactorGraph:
    """Build the graph of `gnb` at the poses that `alignment` gives, with the highest odometry noise and no priors.

    `robot_stamp_ns` are the measurements' stamps on the robot's clock. Unless `has_drift`, the graph has one node.
    """
    trajectory = alignment.input_trajectory
    measurements = alignment.measurements
    nodes = select_graph_nodes(trajectory, robot_stamp_ns, has_drift)
    base_m = trajectory.interpolate_pose(robot_stamp_ns)[:, :2]
    weight = compute_decorrelation_weight(robot_stamp_ns, base_m, revisit_radius_m=0)
    factor = DirectPathFactor(
        gnb=gnb,
        stamp_ns=measurements.stamp_ns,
        value=select_direct_path_axes(alignment.unwrap_measurements()),
        std=select_direct_path_axes(measurements.std),
        weight=PARAMETERS.independent_fraction * weight,
        mounting=measurements.gnb_model.mounting,
    )
    return FactorGraph(
        input_trajectory=trajectory,
        nodes=nodes,
        odometry_noise=ODOMETRY_NOISE_LEVELS[-1],
        node_poses=compose_poses(alignment.estimate_frame_poses(nodes.stamp_ns), nodes.pose),
        factors=(factor,),
        priors={},
        static_parameters={ANTENNA_KEY: alignment.antenna_in_base},
    )


def _build_priors(
    gnb: str, alignment: InitialAlignment, has_drift: bool, boresight_std: float | None
) -> dict[ParameterKey, GaussianPrior]:
    """Return the initial priors of `gnb`, centred on the offsets of `alignment`. See `smooth_trajectory`.

    A std of zero fixes a block: the gNB's pose, which defines the frame; the odometry bias unless `has_drift`; and the
    offset of u without a grating lobe period. The ground-reflection block is empty until the final solution.
    """
    zero_bias = np.zeros_like(ODOMETRY_BIAS_STD)
    direction_offset_std = PARAMETERS.unknown_direction_offset_std if alignment.grating_lobe_period else 0.0
    array_bias_std = np.full(ARRAY_BIAS_MODE_COUNT, np.median(alignment.measurements.array_bias_std[:, U_INDEX]))
    if boresight_std:  # only the first mode is nonzero at the boresight
        array_bias_std[0] = boresight_std / evaluate_array_bias_modes(np.zeros(1))[0, 0]
    return {
        ODOMETRY_BIAS_KEY: GaussianPrior(zero_bias, ODOMETRY_NOISE_LEVELS[-1].bias_std if has_drift else zero_bias),
        (gnb, GnbParameter.POSE): GaussianPrior(np.zeros(3), np.zeros(3)),
        (gnb, GnbParameter.CLOCK_OFFSET): GaussianPrior(
            np.array([alignment.clock_offset_s]), np.array([PARAMETERS.clock_offset_std_s])
        ),
        (gnb, GnbParameter.MEASUREMENT_OFFSETS): GaussianPrior(
            np.array([alignment.direction_cosine_offset, 0]),
            np.array([direction_offset_std, PARAMETERS.known_range_offset_std_m]),
        ),
        (gnb, GnbParameter.ARRAY_BIAS): GaussianPrior(np.zeros(ARRAY_BIAS_MODE_COUNT), array_bias_std),
        (gnb, GnbParameter.GROUND_REFLECTION_BIAS): GaussianPrior(np.zeros(0), np.zeros(0)),
    }


def _select_odometry_noise(graph: FactorGraph) -> FactorGraph:
    """Return `graph` solved at the odometry noise level below which the marginal likelihood stops increasing.

    The search starts at the highest level, because there the trajectory can recover from a poor initial estimate.
    The measurement noise is rescaled at each level.
    """
    (factor,) = graph.factors
    graph = _rescale_measurement_noise(graph, factor).solve_graph(PARAMETERS.rescaled_iteration_count)
    if len(graph.node_poses) == 1:
        return graph
    for noise in reversed(ODOMETRY_NOISE_LEVELS[:-1]):
        bias_prior = GaussianPrior(np.zeros_like(ODOMETRY_BIAS_STD), noise.bias_std)
        candidate = replace(graph, odometry_noise=noise, priors=graph.priors | {ODOMETRY_BIAS_KEY: bias_prior})
        candidate = candidate.solve_graph(PARAMETERS.coarse_iteration_count)
        candidate = _rescale_measurement_noise(candidate, factor).solve_graph(PARAMETERS.rescaled_iteration_count)
        if candidate.compute_log_evidence() <= graph.compute_log_evidence():
            break
        graph = candidate
    return graph


def _solve_with_scattering(graph: FactorGraph, factor: DirectPathFactor) -> FactorGraph:
    """Return the solved `graph`, solved again with a model of scattering if the std of its `factor` shows any."""
    adapted_graph = add_scattering_model(graph, factor)
    if adapted_graph is None:
        return graph
    graph = adapted_graph.solve_graph(PARAMETERS.rescaled_iteration_count)
    return _rescale_measurement_noise(graph, graph.factors[0]).solve_graph()


def _estimate_range_offset(graph: FactorGraph, factor: RadioFactor) -> FactorGraph:
    """Solve `graph`, so far fitted to angles only, with the ranges of `factor` and a free range offset."""
    key = (factor.gnb, GnbParameter.MEASUREMENT_OFFSETS)
    median_residual_m = np.nanmedian(_compute_residuals(graph, factor)[:, DIRECT_PATH_RANGE_COLUMN])
    prior = GaussianPrior(
        mean=graph.static_parameters[key] - [0, median_residual_m],
        std=np.array([graph.priors[key].std[DIRECT_PATH_U_COLUMN], PARAMETERS.unknown_range_offset_std_m]),
    )
    return replace(graph, factors=(factor,)).merge_priors({key: prior}).solve_graph(PARAMETERS.coarse_iteration_count)


def _fix_antenna_if_consistent(graph: FactorGraph) -> FactorGraph:
    """Return `graph` with the antenna fixed at the site file's position, unless its estimate contradicts that.

    A free position would make the clock offset less precise, since the two are correlated.
    """
    stated_m = graph.priors[ANTENNA_KEY].mean
    samples = graph.sample_posterior(PARAMETERS.posterior_sample_count)
    std_m = np.std([sample.antenna_in_base for sample in samples], 0)
    limit_m = PARAMETERS.antenna_tolerance_m + PARAMETERS.antenna_error_sigma * std_m
    if (abs(graph.antenna_in_base - stated_m) > limit_m).any():
        return graph
    return graph.merge_priors({ANTENNA_KEY: GaussianPrior(stated_m, np.zeros(2))})


def _rescale_measurement_noise(graph: FactorGraph, factor: RadioFactor) -> FactorGraph:
    """Return `graph` with `factor` as its only radio factor, and each axis's std scaled to match the residuals."""
    std_scale = np.nan_to_num(compute_robust_std(_compute_residuals(graph, factor) / factor.std), nan=1)
    std = factor.std * std_scale.clip(PARAMETERS.min_residual_std_scale)
    return replace(graph, factors=(replace(factor, std=std),))


def _compute_residuals(graph: FactorGraph, factor: RadioFactor) -> FloatArray:
    """Return the residuals of `factor` in `graph`, [n, axes]; NaN without odometry and on unmeasured axes."""
    position_m = graph.compute_antenna_positions(factor.gnb, factor.stamp_ns)
    residuals = factor.predict_measurement(position_m, graph.static_parameters).value - factor.value
    return np.where(np.isfinite(factor.std), residuals, np.nan)


def _find_nodes_near_outliers(graph: FactorGraph) -> BoolArray:
    """Return a mask of the nodes of `graph` that are near an odometry outlier: wheel slip, or a kidnapped robot."""
    is_outlier_step = graph.linearize_odometry().squared_distance[:, 0] > PARAMETERS.odometry_outlier_sigma**2
    follows_outlier_step = np.r_[False, is_outlier_step]
    return np.asarray(maximum_filter1d(follows_outlier_step, 2 * PARAMETERS.outlier_margin_node_count + 1))


def _validate_motion(antenna_m: FloatArray) -> None:
    """Raise `FitError` if the route `antenna_m`, [n, 2], is empty, too short or too narrow to be estimated."""
    if not len(antenna_m):
        raise FitError(
            "no fix falls within the time of the odometry: record both, with the gNB's and the robot's clocks "
            "synchronised, or give their difference as clock_offset_s in the site file"
        )
    if np.linalg.norm(np.diff(antenna_m, axis=0), axis=1).sum() < PARAMETERS.min_distance_m:
        raise FitError(
            f"the robot stood still, or travelled less than {PARAMETERS.min_distance_m:.0f} m while it had fixes: "
            f"{ROUTE_ADVICE}"
        )
    lateral_variance = np.linalg.eigvalsh(np.cov(antenna_m.T))[0]
    if lateral_variance < PARAMETERS.min_lateral_std_m**2:
        raise FitError(
            "the robot stayed on one straight line or at one position, which does not determine its trajectory: "
            f"{ROUTE_ADVICE}"
        )


def _validate_solution(graph: FactorGraph, factor: RadioFactor) -> None:
    """Raise `FitError` if the solved `graph` does not explain both its direct-path `factor` and the odometry."""
    position_m = graph.compute_antenna_positions(factor.gnb, factor.stamp_ns)
    _validate_motion(position_m[np.isfinite(position_m[:, 0])])

    # Large residuals are acceptable if they are mostly white noise, which their first differences show.
    residuals = _compute_residuals(graph, factor)
    residual_std = compute_robust_std(residuals)
    difference_std = compute_robust_std(np.diff(residuals, axis=0))  # √2 σ for white noise of std σ
    max_std = np.maximum(PARAMETERS.max_residual_std, math.sqrt(2) * difference_std)  # so the second limit is 2 σ
    array_bias_rms = math.sqrt(np.mean(graph.static_parameters[factor.gnb, GnbParameter.ARRAY_BIAS] ** 2))
    if (residual_std > max_std).any() or array_bias_rms > PARAMETERS.max_array_bias_rms:
        raise FitError(
            f"fixes and odometry disagree (angles by {math.degrees(residual_std[DIRECT_PATH_U_COLUMN]):.1f}°): check "
            f"that they belong to one robot, that the clocks agree within {MAX_CLOCK_OFFSET_S} s, the heights in the "
            "site file, the CSI's timing, and that the gNB's chain phases are calibrated"
        )

    has_highest_noise = graph.odometry_noise is ODOMETRY_NOISE_LEVELS[-1] and len(graph.node_poses) > 1
    if has_highest_noise or _find_nodes_near_outliers(graph).mean() > PARAMETERS.max_outlier_node_fraction:
        raise FitError(
            "fixes and odometry disagree every few metres, by more than the error of integrated velocity commands: the "
            "odometry is another robot's, or the wheels slip continuously. Check its topic, or train with a reference "
            "pose"
        )
