"""Registers a factor graph to the map with a sparse reference: a few stops of the robot on measured floor marks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import FitError
from nr_positioning.core.se2 import Similarity, transform_points
from nr_positioning.core.site import Gnb
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.smoother.factor_graph import FactorGraph
from nr_positioning.localization.smoother.factors import GnbParameter, MapPositionFactor
from nr_positioning.localization.smoother.map_frame import transform_to_map


@dataclass(frozen=True)
class FloorMarkParameters:
    """Settings of the registration to floor marks."""

    position_std_m: float = 0.1  # On each axis. Assumed: a tape measure, and the precision of a stop.
    mark_radius_m: float = 1.0  # Reference positions within this distance count as one mark. Assumed.
    max_node_gap_ns: int = 10 * 10**9  # From a mark to the first or last fix. Assumed: odometry drifts little in it.
    min_mark_count: int = 3  # Derived: any two marks fit a route of unknown pose and scale, even wrong ones.
    max_error_m: float = 0.5  # Of a mark after that fit. Assumed: the largest accepted uncertainty of a label.
    max_scale_error: float = 0.15  # Of that fit. Assumed: twice the largest simulated error of a route's scale.
    max_outlier_fraction: float = 0.15  # Of the marks. Assumed: none of up to six.


PARAMETERS = FloorMarkParameters()


def has_enough_marks(marks: Trajectory) -> bool:
    """Return whether `marks` has enough distinct positions for `register_to_marks`."""
    return round(_compute_mark_weights(marks.pose[:, :2]).sum()) >= PARAMETERS.min_mark_count


def _compute_mark_weights(mark_m: FloatArray) -> FloatArray:
    """Return the [n] weights of the positions `mark_m` [n, 2], such that those of one floor mark sum to about 1."""
    return np.asarray(1 / KDTree(mark_m).query_ball_point(mark_m, PARAMETERS.mark_radius_m, return_length=True))


def register_to_marks(graph: FactorGraph, marks: Trajectory, gnbs: Mapping[str, Gnb]) -> tuple[FactorGraph, int]:
    """Return `graph` solved in the map with the base's positions `marks`, and the number of distinct marks.

    The yaws of `marks` are not used. The measured poses of the graph's `gnbs` become priors. Raise `FitError` if there
    are too few marks, or if they contradict the route.
    """
    gnb = next(iter(gnbs))
    stamp_ns = marks.stamp_ns - round(graph.static_parameters[gnb, GnbParameter.CLOCK_OFFSET][0] * 1e9)
    base_poses = graph.compute_base_poses(marks.stamp_ns)
    node_gap_ns = abs(graph.nodes.stamp_ns[graph.nodes.find_nearest_indices(marks.stamp_ns)] - marks.stamp_ns)
    is_recorded = np.isfinite(base_poses[:, 0]) & (node_gap_ns < PARAMETERS.max_node_gap_ns)
    base_poses = base_poses[is_recorded]
    mark_m = marks.pose[is_recorded, :2]
    weight = _compute_mark_weights(mark_m)
    mark_count = round(weight.sum())
    if mark_count < PARAMETERS.min_mark_count:
        raise FitError(
            f"the reference has gaps over most of the recording, and only {mark_count} distinct positions while the "
            f"gNB received the robot. Stop on at least {PARAMETERS.min_mark_count} floor marks that are far apart"
        )

    transform = Similarity.from_positions(
        np.asarray(base_poses @ [1, 1j, 0], complex), np.asarray(mark_m @ [1, 1j], complex), weight
    )
    base_poses = transform.transform_poses(base_poses)
    error_m = np.linalg.norm(base_poses[:, :2] - mark_m, axis=1)
    outlier_fraction = np.average(error_m > PARAMETERS.max_error_m, weights=weight)
    scale_error = abs(abs(transform.factor) - 1)
    if outlier_fraction > PARAMETERS.max_outlier_fraction or scale_error > PARAMETERS.max_scale_error:
        x_m, y_m = mark_m[error_m.argmax()]
        raise FitError(
            f"the reference's {mark_count} positions disagree with the route, by {scale_error:.0%} in scale and by "
            f"{error_m.max():.1f} m at x {x_m:.1f} m, y {y_m:.1f} m: check each mark's coordinates and its stamp"
        )

    factor = MapPositionFactor(
        gnb=gnb,
        stamp_ns=stamp_ns[is_recorded],
        value=transform_points(np.c_[mark_m, base_poses[:, 2]], graph.antenna_in_base),
        std=np.full(mark_m.shape, PARAMETERS.position_std_m),
        weight=weight,
    )
    graph = transform_to_map(graph, transform, gnbs)
    return replace(graph, factors=(*graph.factors, factor)).solve_graph(), mark_count
