"""Robust nonlinear least squares over a chain of poses and the static parameters that they share.

The cost is the sum of `compute_cauchy_cost` over the odometry factor, the radio factors and the parameters' priors.
Each Gauss-Newton step solves the normal equations for the change δx of the poses and δθ of the parameters:

    ⎡A   B⎤ ⎡δx⎤     ⎡g_x⎤
    ⎣Bᵀ  C⎦ ⎣δθ⎦ = - ⎣g_θ⎦

Only consecutive poses are coupled, so A is banded, and the poses are eliminated with a banded Cholesky factorization.
θ is normalized by its prior standard deviation; a standard deviation of zero therefore fixes a parameter.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve_banded, cholesky_banded, solve_banded

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.se2 import compose_poses, compute_relative_pose, invert_pose, transform_points
from nr_positioning.core.statistics import compute_cauchy_cost, compute_cauchy_weight
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.odometry_model import OdometryNoise
from nr_positioning.localization.smoother.factors import (
    ANTENNA_KEY,
    ODOMETRY_BIAS_KEY,
    GnbParameter,
    LinearizedFactor,
    OdometryFactor,
    ParameterKey,
    RadioFactor,
    StaticParameters,
)

POSE_SIZE = 3  # x, y, yaw
SUPERDIAGONAL_COUNT = 2 * POSE_SIZE - 1  # of A, since a factor couples at most two consecutive poses
EPSILON = 1e-12  # Assumed: avoids a division by zero.


@dataclass(frozen=True)
class SolverParameters:
    """Settings of the Gauss-Newton solver. The length of a node's step is the norm of (δx, δy, δyaw) in m and rad."""

    max_iteration_count: int = 40  # Assumed.
    max_step_length: float = 1.0  # Assumed: the distance over which the linearization holds.
    converged_step_length: float = 2e-3  # The iteration ends below this. Assumed.
    step_quantile: float = 0.9  # The quantile over the nodes that is taken as the whole step's length. Assumed.
    pose_damping: float = 1e-5  # Added to the diagonal of A, to keep it positive definite. Assumed.
    velocity_interval_ns: int = 100_000_000  # Of the central difference that gives the antenna's velocity. Assumed.


PARAMETERS = SolverParameters()


class GaussianPrior(NamedTuple):
    """The prior of one block of static parameters. Like every residual, it passes through the Cauchy loss."""

    mean: FloatArray
    std: FloatArray  # zero fixes a parameter at its mean


class LeverArms(NamedTuple):
    """The antenna at n stamps, relative to the node that is nearest in time, according to the odometry."""

    node_index: IntArray  # [n]
    position_m: FloatArray  # [n, 2] in that node's frame; NaN without odometry
    velocity_m_s: FloatArray  # [n, 2] in that node's frame; zero without odometry
    base_yaw_rad: FloatArray  # [n] in that node's frame; zero without odometry


class _ReducedSystem(NamedTuple):
    """The normal equations after elimination of the poses, in the notation of the module's docstring."""

    pose_cholesky: FloatArray  # the upper Cholesky factor of A, in LAPACK's banded storage
    coupling: FloatArray  # A⁻¹ B
    schur_complement: FloatArray  # C - Bᵀ A⁻¹ B
    pose_gradient: FloatArray  # g_x
    parameter_gradient: FloatArray  # g_θ
    cost: float


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """A factor graph with its current estimate.

    The graph's frame is that of a gNB whose pose is fixed at zero, or the map if the gNBs' poses have priors in it.
    Each radio measurement is attached to the node that is nearest in time, by the rigid motion that the odometry
    measured in between.
    """

    input_trajectory: Trajectory  # the odometry, or a reference trajectory
    nodes: Trajectory  # the poses of `input_trajectory` that are nodes of the graph
    odometry_noise: OdometryNoise
    node_poses: FloatArray  # [nodes, 3] the estimate of the robot's base
    factors: tuple[RadioFactor, ...]
    priors: dict[ParameterKey, GaussianPrior]
    static_parameters: StaticParameters  # the estimate of each block

    @property
    def antenna_in_base(self) -> FloatArray:
        """The estimate of the antenna's position in the base frame, [2]."""
        return self.static_parameters[ANTENNA_KEY]

    def merge_priors(self, priors: dict[ParameterKey, GaussianPrior]) -> Self:
        """Return the graph with `priors` added or replaced, and the estimates of their blocks reset to the means."""
        means = {key: prior.mean for key, prior in priors.items()}
        return replace(self, priors=self.priors | priors, static_parameters=self.static_parameters | means)

    def compute_lever_arms(self, gnb: str, stamp_ns: IntArray) -> LeverArms:
        """Return the nearest node for each of `stamp_ns` [n], and the antenna's position and velocity in its frame.

        The stamps are on the clock of `gnb`, whose estimated offset is added first. The velocity gives the derivative
        of a measurement by that offset.
        """
        stamp_ns = stamp_ns + round(self.static_parameters[gnb, GnbParameter.CLOCK_OFFSET][0] * 1e9)
        node_index = self.nodes.find_nearest_indices(stamp_ns)

        half_interval_ns = PARAMETERS.velocity_interval_ns // 2
        shifted_ns = np.concatenate([stamp_ns - half_interval_ns, stamp_ns, stamp_ns + half_interval_ns])
        base_poses = self.input_trajectory.interpolate_pose(shifted_ns).reshape(3, -1, POSE_SIZE)
        base_in_node = compute_relative_pose(self.nodes.pose[node_index], base_poses)
        earlier_m, position_m, later_m = transform_points(base_in_node, self.antenna_in_base)
        velocity_m_s = np.nan_to_num((later_m - earlier_m) / (PARAMETERS.velocity_interval_ns / 1e9))
        return LeverArms(node_index, position_m, velocity_m_s, np.nan_to_num(base_in_node[1, :, 2]))

    def compute_antenna_positions(self, gnb: str, stamp_ns: IntArray) -> FloatArray:
        """Return the antenna's positions, [n, 2], in the frame of `gnb` at its `stamp_ns`; NaN without odometry."""
        lever_arms = self.compute_lever_arms(gnb, stamp_ns)
        antenna_in_graph = transform_points(self.node_poses[lever_arms.node_index], lever_arms.position_m)
        return transform_points(invert_pose(self.static_parameters[gnb, GnbParameter.POSE]), antenna_in_graph)

    def compute_base_poses(self, stamp_ns: IntArray) -> FloatArray:
        """Return the base's poses, [n, 3], at the robot's `stamp_ns`; NaN without odometry."""
        node_index = self.nodes.find_nearest_indices(stamp_ns)
        motion = compute_relative_pose(self.nodes.pose[node_index], self.input_trajectory.interpolate_pose(stamp_ns))
        return compose_poses(self.node_poses[node_index], motion)

    def compute_route(self) -> ComplexArray:
        """Return the base's position x + jy at each node."""
        return np.asarray(self.node_poses @ np.array([1, 1j, 0]))

    def solve_graph(self, max_iteration_count: int = PARAMETERS.max_iteration_count) -> Self:
        """Return the graph after at most `max_iteration_count` iteratively reweighted Gauss-Newton steps."""
        graph = self
        for _ in range(max_iteration_count):
            system = graph._build_reduced_system()
            reduced_gradient = system.parameter_gradient - system.coupling.T @ system.pose_gradient
            parameter_step = -np.linalg.solve(system.schur_complement, reduced_gradient)
            uncoupled_step = cho_solve_banded((system.pose_cholesky, False), system.pose_gradient)
            pose_step = -(uncoupled_step + system.coupling @ parameter_step).reshape(-1, POSE_SIZE)

            # Shorten the whole step until most nodes are within the limit, and clip the remaining nodes individually.
            node_step_length = np.linalg.norm(pose_step, axis=1)
            step_length = np.quantile(node_step_length, PARAMETERS.step_quantile)
            step_scale = 1 / max(1, step_length / PARAMETERS.max_step_length)
            max_node_scale = PARAMETERS.max_step_length / np.maximum(node_step_length, EPSILON)
            pose_step *= np.minimum(step_scale, max_node_scale)[:, None]

            graph = graph._apply_step(pose_step, step_scale * parameter_step)
            if step_length < PARAMETERS.converged_step_length:
                break
        return graph

    def compute_cost(self) -> float:
        """Return the negative log posterior of the current estimate, up to a constant."""
        return self._build_reduced_system().cost

    def compute_log_evidence(self) -> float:
        """Return the Laplace approximation of a solved graph's log marginal likelihood, -cost - Σ log σ - ½ log det H.

        σ are the residuals' standard deviations and H is the normal matrix. Terms that do not depend on the noise
        model are left out, so the value only serves to compare noise models on the same measurements.
        """
        system = self._build_reduced_system()
        radio_log_std = sum(
            (factor.weight @ np.log(np.nan_to_num(factor.std, posinf=1))).sum() for factor in self.factors
        )
        odometry_log_std = np.log(self.linearize_odometry().std).sum()
        # det H = det A · det(C - Bᵀ A⁻¹ B). The last row of the banded storage is the diagonal.
        cholesky_diagonal = system.pose_cholesky[-1]
        half_log_determinant = np.log(cholesky_diagonal).sum() + np.linalg.slogdet(system.schur_complement)[1] / 2
        return -float(system.cost + radio_log_std + odometry_log_std + half_log_determinant)

    def sample_posterior(self, sample_count: int) -> list[Self]:
        """Draw `sample_count` estimates from the Laplace approximation of the posterior, with a fixed seed.

        The parameters are drawn from their marginal distribution, and then the poses conditional on them.
        """
        system = self._build_reduced_system()
        pose_size, parameter_size = system.coupling.shape
        rng = np.random.default_rng(0)
        parameter_noise = rng.normal(size=(parameter_size, sample_count))
        pose_noise = rng.normal(size=(pose_size, sample_count))

        parameter_steps = np.linalg.solve(np.linalg.cholesky(system.schur_complement).T, parameter_noise)
        uncoupled_steps = solve_banded((0, SUPERDIAGONAL_COUNT), system.pose_cholesky, pose_noise)
        pose_steps = uncoupled_steps - system.coupling @ parameter_steps
        return [
            self._apply_step(pose_step.reshape(-1, POSE_SIZE), parameter_step)
            for pose_step, parameter_step in zip(pose_steps.T, parameter_steps.T, strict=True)
        ]

    def linearize_odometry(self) -> LinearizedFactor:
        """Linearize the odometry factor at the current estimate."""
        factor = OdometryFactor(self.nodes, self.odometry_noise)
        return factor.compute_linearization(self.node_poses, self.static_parameters[ODOMETRY_BIAS_KEY])

    def linearize_radio_factor(self, factor: RadioFactor) -> LinearizedFactor:
        """Linearize `factor` at the current estimate. Measurements without odometry get a weight of zero.

        The chain rule extends the factor's position Jacobian to the node poses, the gNB's pose, its clock offset and
        the antenna's position on the robot.
        """
        lever_arms = self.compute_lever_arms(factor.gnb, factor.stamp_ns)
        graph_in_gnb = invert_pose(self.static_parameters[factor.gnb, GnbParameter.POSE])
        node_in_gnb = compose_poses(graph_in_gnb, self.node_poses[lever_arms.node_index])
        antenna_in_gnb = transform_points(node_in_gnb, np.nan_to_num(lever_arms.position_m))
        prediction = factor.predict_measurement(antenna_in_gnb, self.static_parameters)
        position_jacobian = prediction.position_jacobian

        # A pose with zero translation only rotates vectors: first the Jacobian's rows from the gNB frame to the graph's
        # frame, then the velocity from the node's frame to the gNB frame.
        translation_jacobian = transform_points(graph_in_gnb * [0, 0, -1], position_jacobian)
        velocity_in_gnb = transform_points(node_in_gnb * [0, 0, 1], lever_arms.velocity_m_s)
        node_yaw_jacobian = position_jacobian @ _compute_rotation_jacobian(antenna_in_gnb - node_in_gnb[:, :2])
        gnb_yaw_jacobian = position_jacobian @ _compute_rotation_jacobian(antenna_in_gnb)
        gnb_to_base = np.outer(node_in_gnb[:, 2] + lever_arms.base_yaw_rad, [0, 0, -1])
        gnb_jacobians: StaticParameters = {
            ANTENNA_KEY: transform_points(gnb_to_base[:, None], position_jacobian),
            (factor.gnb, GnbParameter.POSE): -np.dstack([translation_jacobian, gnb_yaw_jacobian]),
            (factor.gnb, GnbParameter.CLOCK_OFFSET): position_jacobian @ velocity_in_gnb[..., None],
        }

        for key, jacobian in prediction.parameter_jacobians.items():  # a factor can depend on the gNB's pose directly
            gnb_jacobians[key] = gnb_jacobians.get(key, 0) + jacobian

        residual = prediction.value - factor.value
        return LinearizedFactor(
            residual=residual,
            std=factor.std,
            squared_distance=(residual / factor.std) ** 2,
            weight=np.where(np.isfinite(lever_arms.position_m[:, 0]), factor.weight, 0),
            node_index=lever_arms.node_index,
            node_jacobian=np.dstack([translation_jacobian, node_yaw_jacobian]),
            parameter_jacobians=gnb_jacobians,
        )

    def _compute_parameter_indices(self) -> dict[ParameterKey, IntArray]:
        """Return the indices of each block in the stacked parameter vector θ."""
        block_ends = np.cumsum([len(prior.std) for prior in self.priors.values()])
        return dict(zip(self.priors, np.split(np.arange(block_ends[-1]), block_ends[:-1]), strict=True))

    def _apply_step(self, pose_step: FloatArray, parameter_step: FloatArray) -> Self:
        """Return the graph with `pose_step`, [nodes, 3], and the normalized `parameter_step` added to its estimate."""
        parameters: StaticParameters = {
            key: self.static_parameters[key] + parameter_step[indices] * self.priors[key].std
            for key, indices in self._compute_parameter_indices().items()
        }
        return replace(self, node_poses=self.node_poses + pose_step, static_parameters=parameters)

    def _build_reduced_system(self) -> _ReducedSystem:
        """Accumulate the normal equations at the current estimate, and eliminate the poses.

        Each residual is divided by its standard deviation, and weighted by its factor's weight and by the Cauchy loss.
        """
        pose_size = self.node_poses.size
        parameter_indices = self._compute_parameter_indices()
        prior_residual = np.concatenate(
            [(self.static_parameters[key] - prior.mean) / (prior.std + EPSILON) for key, prior in self.priors.items()]
        )
        prior_weight = compute_cauchy_weight(prior_residual**2)

        pose_block = PARAMETERS.pose_damping * sparse.identity(pose_size)  # A
        cross_block = np.zeros((pose_size, len(prior_residual)))  # B
        parameter_block = np.diag(prior_weight)  # C
        pose_gradient = np.zeros(pose_size)
        parameter_gradient = prior_residual * prior_weight
        cost = compute_cauchy_cost(prior_residual**2).sum()

        for factor in (self.linearize_odometry(), *map(self.linearize_radio_factor, self.factors)):
            robust_weight = factor.weight[:, None] * compute_cauchy_weight(factor.squared_distance)
            whitening = (np.sqrt(robust_weight) / factor.std).reshape(-1, 1)  # [residuals, 1]
            residual = factor.residual.ravel() * whitening[:, 0]
            pose_jacobian_t = _build_transposed_pose_jacobian(factor, whitening, pose_size)
            indices = np.concatenate([parameter_indices[key] for key in factor.parameter_jacobians])
            blocks = [jacobian * self.priors[key].std for key, jacobian in factor.parameter_jacobians.items()]
            parameter_jacobian = np.concatenate(blocks, -1).reshape(-1, len(indices)) * whitening

            pose_block = pose_block + pose_jacobian_t @ pose_jacobian_t.T
            cross_block[:, indices] += pose_jacobian_t @ parameter_jacobian
            parameter_block[np.ix_(indices, indices)] += parameter_jacobian.T @ parameter_jacobian
            pose_gradient += pose_jacobian_t @ residual
            parameter_gradient[indices] += parameter_jacobian.T @ residual
            cost += (factor.weight @ compute_cauchy_cost(factor.squared_distance)).sum()

        # LAPACK's upper banded storage: one row for each diagonal of A, the outermost first, padded at the left.
        diagonals = [
            np.r_[np.zeros(min(offset, pose_size)), pose_block.diagonal(offset)]
            for offset in range(SUPERDIAGONAL_COUNT, -1, -1)
        ]
        pose_cholesky = cholesky_banded(np.array(diagonals))
        coupling = cho_solve_banded((pose_cholesky, False), cross_block)
        schur_complement = parameter_block - cross_block.T @ coupling
        return _ReducedSystem(pose_cholesky, coupling, schur_complement, pose_gradient, parameter_gradient, float(cost))


def _compute_rotation_jacobian(offset_m: FloatArray) -> FloatArray:
    """Return (-y, x), [n, 2, 1]: the derivative by the angle of points at `offset_m`, [n, 2], from a pivot."""
    return np.asarray(offset_m[:, ::-1, None] * [[-1], [1]])


def _build_transposed_pose_jacobian(
    factor: LinearizedFactor, whitening: FloatArray, pose_size: int
) -> sparse.csc_matrix:
    """Return the sparse Jᵀ, [`pose_size`, residuals], of `factor`, with each residual scaled by its `whitening`.

    `whitening` is [residuals, 1]. Each column is nonzero only in the consecutive rows of one node's pose, or of two for
    odometry, so the compressed sparse column arrays are written directly.
    """
    _, axis_count, entries_per_residual = factor.node_jacobian.shape
    values = (factor.node_jacobian.reshape(-1, entries_per_residual) * whitening).ravel()
    first_rows = POSE_SIZE * factor.node_index.repeat(axis_count)
    row_indices = (first_rows[:, None] + np.arange(entries_per_residual)).ravel()
    column_starts = np.arange(len(whitening) + 1) * entries_per_residual
    return sparse.csc_matrix((values, row_indices, column_starts), (pose_size, len(whitening)))
