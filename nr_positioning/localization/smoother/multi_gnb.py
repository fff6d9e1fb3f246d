"""One factor graph for a trajectory that several gNBs measured, with their relative poses."""

from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.se2 import compose_poses, compute_relative_pose
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.odometry_model import ODOMETRY_NOISE_LEVELS
from nr_positioning.localization.smoother.factor_graph import FactorGraph, GaussianPrior
from nr_positioning.localization.smoother.factors import ANTENNA_KEY, GnbParameter
from nr_positioning.localization.smoother.trajectory_smoother import select_graph_nodes


@dataclass(frozen=True)
class MergeParameters:
    """Settings for merging graphs."""

    added_pose_std: float = 10.0  # The prior of an added gNB's pose, in m and rad. Assumed: uninformative.
    # A node is initialized from the added graph if that has a measurement closer in time by this margin. Assumed.
    handover_margin_s: float = 5.0


PARAMETERS = MergeParameters()


def merge_gnb_graphs(graphs: list[FactorGraph]) -> FactorGraph:
    """Merge and solve `graphs` of one gNB each, in the frame of the first."""
    merged, *remaining = graphs
    while remaining:  # the graph that overlaps most in time is merged next, since it aligns best
        remaining.sort(key=lambda graph: -_compute_overlap_weights(merged, graph).sum())
        merged = _merge_graph_pair(merged, remaining.pop(0))
    return merged


def _merge_graph_pair(graph: FactorGraph, added_graph: FactorGraph) -> FactorGraph:
    """Add the single gNB of `added_graph` to `graph`, and solve the result in the frame of `graph`.

    The nodes span both graphs. Each starts at the estimate of `graph`, unless `added_graph` has a measurement that is
    clearly closer in time. The added gNB's pose starts at the result of `_align_graphs`.
    """
    nodes = select_graph_nodes(graph.input_trajectory, np.r_[graph.nodes.stamp_ns, added_graph.nodes.stamp_ns])
    added_gnb_pose = _align_graphs(graph, added_graph)
    added_poses = compose_poses(added_gnb_pose, _extrapolate_node_poses(added_graph, nodes))
    added_gap_s = _compute_time_to_measurement(added_graph, nodes)
    is_added_closer = added_gap_s + PARAMETERS.handover_margin_s < _compute_time_to_measurement(graph, nodes)
    merged = replace(
        graph,
        nodes=nodes,
        # A gNB's measurement errors can only increase the apparent odometry noise, so the lower level is taken.
        odometry_noise=min(graph.odometry_noise, added_graph.odometry_noise, key=ODOMETRY_NOISE_LEVELS.index),
        node_poses=np.where(is_added_closer[:, None], added_poses, _extrapolate_node_poses(graph, nodes)),
        factors=graph.factors + added_graph.factors,
        priors=added_graph.priors | graph.priors,
        static_parameters=added_graph.static_parameters | graph.static_parameters,
    )
    # A nonzero std means that the gNB's fit contradicts the site file's antenna position, which then stays estimated.
    if added_graph.priors[ANTENNA_KEY].std.any():
        merged = replace(merged, priors=merged.priors | {ANTENNA_KEY: added_graph.priors[ANTENNA_KEY]})
    pose_prior = GaussianPrior(added_gnb_pose, np.full(3, PARAMETERS.added_pose_std))
    return merged.merge_priors({(added_graph.factors[0].gnb, GnbParameter.POSE): pose_prior}).solve_graph()


def _align_graphs(graph: FactorGraph, added_graph: FactorGraph) -> FloatArray:
    """Return the pose, [3], of the frame of `added_graph` in that of `graph`, by a weighted Procrustes fit.

    With both trajectories as centred complex positions p and q, the yaw is arg Σ w p conj(q).
    """
    weight = _compute_overlap_weights(graph, added_graph)
    target = _extrapolate_node_poses(graph, added_graph.nodes)[:, :2] @ [1, 1j]
    source = added_graph.node_poses[:, :2] @ [1, 1j]
    target_centroid = np.average(target, weights=weight)
    source_centroid = np.average(source, weights=weight)
    yaw_rad = np.angle(weight @ ((target - target_centroid) * (source - source_centroid).conj()))
    translation = target_centroid - np.exp(1j * yaw_rad) * source_centroid
    return np.array([translation.real, translation.imag, yaw_rad])


def _extrapolate_node_poses(graph: FactorGraph, nodes: Trajectory) -> FloatArray:
    """Return the estimate of `graph` at `nodes`, [nodes, 3], extrapolated by odometry from its nearest node."""
    nearest_indices = graph.nodes.find_nearest_indices(nodes.stamp_ns)
    motion = compute_relative_pose(graph.nodes.pose[nearest_indices], nodes.pose)
    return compose_poses(graph.node_poses[nearest_indices], motion)


def _compute_overlap_weights(graph: FactorGraph, added_graph: FactorGraph) -> FloatArray:
    """Return a weight for each node of `added_graph`, which is near 1 where `graph` and it both have measurements.

    It is 1 / (1 + t₁ + t₂)², where t₁ and t₂ are the seconds from the node to each graph's nearest measurement.
    """
    gap_s = _compute_time_to_measurement(graph, added_graph.nodes)
    added_gap_s = _compute_time_to_measurement(added_graph, added_graph.nodes)
    return 1 / (1 + gap_s + added_gap_s) ** 2


def _compute_time_to_measurement(graph: FactorGraph, nodes: Trajectory) -> FloatArray:
    """Return the seconds from each of `nodes` to the nearest radio measurement of `graph`."""
    measurement_ns = np.sort(np.concatenate([factor.stamp_ns for factor in graph.factors]))
    nearest_indices = Trajectory(measurement_ns, np.empty(0)).find_nearest_indices(nodes.stamp_ns)
    return abs(measurement_ns[nearest_indices] - nodes.stamp_ns) / 1e9
