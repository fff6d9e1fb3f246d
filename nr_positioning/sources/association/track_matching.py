"""Track-to-track association of unbound UEs with robots, from the UEs' fixes and the robots' tracked poses.

If a UE is on a robot, the residuals r between its fixes and the measurements predicted from the robot's track are a
Gaussian process in the distance travelled: r ~ N(0, K_fix + K_pose). K_fix comes from the tracker's measurement model,
and K_pose from the covariance of the tracked poses. The null hypothesis is an unknown UE, which is on no robot. Each
of several motion models m gives it a path and adds a covariance K_motion. The odds of the pair are

    p(fixes | robot) / Σₘ P(m) p(fixes | m).

Errors are correlated over distance, not time, so that neither a high fix rate nor a parked robot accumulates evidence.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.error_model import ERROR_STD_FRACTIONS
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import V_INDEX
from nr_positioning.core.pose_buffer import PoseBuffer
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.site import Site
from nr_positioning.core.tf.frame_names import find_gnb_pose_in_frame
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.measurement_model import (
    GNB_BIAS_CORRELATION_DISTANCES_M,
    MIN_MEASUREMENT_PERIOD_NS,
    GnbMeasurementModel,
    MeasurementBatch,
)
from nr_positioning.localization.models.measurements import RangeSource, build_measurements


@dataclass(frozen=True)
class UnknownUeModel:
    """A motion model of a UE that is on no robot: a mean path, plus a random deviation with Matérn correlation.

    Only a UE that moves like the robot can be mistaken for it, so the mean path is derived from the robot's.
    """

    prior_probability: float
    polynomial_degree: int | None  # of the fit to the robot's path; None uses that path itself
    deviation_std_m: float = 0.0
    deviation_correlation_distance_m: float = 1.0  # in the distance that the robot travels

    def fit_mean_path(self, robot_position_m: FloatArray, distance_m: FloatArray) -> FloatArray:
        """Fit `robot_position_m`, [samples, 2], with a polynomial in `distance_m`, [samples], and return its values.

        The result is [samples, 2]. Degree 0 gives a fixed position, and degree 1 a straight line.
        """
        if self.polynomial_degree is None:
            return robot_position_m
        design_matrix = np.vander(distance_m, self.polynomial_degree + 1)
        coefficients = np.linalg.lstsq(design_matrix, robot_position_m, rcond=None)[0]
        return np.asarray(design_matrix @ coefficients)


@dataclass(frozen=True)
class TrackMatcherParameters:
    """Parameters of `TrackMatcher`."""

    # The odds against an unknown UE that a match needs. Assumed: high, because such a UE can stay in the cell for
    # hours, and is tested again with every sample.
    min_odds_vs_unknown_ue: float = 5000.0
    # The odds that a match needs against the best assignment without it. Assumed.
    min_odds_vs_second_best: float = 500.0
    # How long fixes and poses are buffered. Assumed.
    buffer_duration_ns: int = 120 * 10**9
    # The covariance entry, in m² or rad², from which a tracked pose is ignored. Assumed: it is uninformative.
    max_pose_variance: float = 1e4
    # One fix is compared for each such distance that the robot travels. Assumed.
    sample_distance_m: float = 0.4
    # The waiting time that counts as much as `sample_distance_m`. Assumed.
    sample_period_s: float = 4.0
    # The number of latest samples that are compared. Assumed: bounds the size of the covariance matrices.
    max_sample_count: int = 60
    # The correlation distance of a tracked pose's error. Assumed.
    pose_correlation_distance_m: float = 10.0
    # The position error from clock offsets and from the site file. Assumed.
    configuration_std_m: float = 0.05
    # The residual, in standard deviations on any axis, above which a fix is an outlier. Assumed.
    outlier_threshold_sigma: float = 3.5
    # The likelihood factor for each metre of the path that gives outliers. Assumed.
    outlier_probability_per_m: float = 0.05
    # The fraction of outliers above which a pair is rejected. Assumed.
    max_outlier_fraction: float = 0.5
    # The constant offset of an unknown UE from its mean path. Assumed: a more distant UE is easier to distinguish.
    unknown_ue_offset_std_m: float = 3.0
    # The null hypotheses. Assumed.
    unknown_ue_models: tuple[UnknownUeModel, ...] = (
        # A stationary phone.
        UnknownUeModel(0.3, polynomial_degree=0),
        # A person who walks along an aisle.
        UnknownUeModel(0.3, polynomial_degree=1, deviation_std_m=5, deviation_correlation_distance_m=40),
        # A person who changes direction often.
        UnknownUeModel(0.3, polynomial_degree=1, deviation_std_m=4, deviation_correlation_distance_m=8),
        # A person who accompanies the robot.
        UnknownUeModel(0.03, polynomial_degree=None, deviation_std_m=1, deviation_correlation_distance_m=3),
        # Another vehicle in formation with the robot.
        UnknownUeModel(2e-4, polynomial_degree=None),
    )


PARAMETERS = TrackMatcherParameters()


class _RobotTrack(NamedTuple):
    """The recent poses of a robot's antenna, and the gNB's model in the same frame."""

    gnb_model: GnbMeasurementModel
    antenna_poses: PoseBuffer


class _TrackSamples(NamedTuple):
    """The fixes that are compared with a robot's track, and the robot's state at their stamps."""

    fix_indices: IntArray  # [samples]
    position_m: FloatArray  # [samples, 2] of the antenna
    distance_m: FloatArray  # [samples] cumulative distance travelled


class TrackMatcher[ConnectionKey: Hashable]:
    """Matches the unbound UEs of `gnb`, identified by any hashable key, to robots. Stamps are on the robots' clock."""

    def __init__(self, site: Site, gnb: str) -> None:
        self._site = site
        self._gnb = gnb
        self._fixes: dict[ConnectionKey, deque[Fix]] = {}
        self._tracks: dict[str, _RobotTrack] = {}  # by UE id

    @property
    def tracked_ue_ids(self) -> list[str]:
        """The robots for which poses are buffered."""
        return list(self._tracks)

    def add_fix(self, connection: ConnectionKey, fix: Fix) -> None:
        """Buffer `fix` of the unbound `connection`, if it is valid and has an AoA."""
        if not (fix.valid and fix.has_angle):
            return
        fixes = self._fixes.setdefault(connection, deque())
        if fixes and fix.stamp_ns < fixes[-1].stamp_ns:  # the clock stepped back
            fixes.clear()
        fixes.append(fix)
        while fix.stamp_ns - fixes[0].stamp_ns > PARAMETERS.buffer_duration_ns:
            fixes.popleft()

    def add_pose(self, ue_id: str, stamp_ns: int, frame: str, pose: FloatArray, covariance: FloatArray) -> None:
        """Buffer the tracked base `pose` (x, y, yaw) of robot `ue_id` at `stamp_ns`, with its [3, 3] `covariance`.

        The pose is ignored unless `frame` is the map frame or the gNB's, and the site gives the gNB's pose in that
        frame and both heights. Poses are decimated to one per MIN_MEASUREMENT_PERIOD_NS.
        """
        gnb_pose = find_gnb_pose_in_frame(self._site, self._gnb, frame)
        mounting = self._site.get_mounting(self._gnb, ue_id)
        is_informative = np.isfinite(pose).all() and (abs(covariance) < PARAMETERS.max_pose_variance).all()
        if gnb_pose is None or mounting is None or not is_informative:
            return

        if ue_id in self._tracks:
            antenna_poses = self._tracks[ue_id].antenna_poses
        else:
            antenna_poses = PoseBuffer(is_odometry=False, duration_ns=PARAMETERS.buffer_duration_ns)
        latest_sample = antenna_poses.latest_sample
        if latest_sample and 0 <= stamp_ns - latest_sample.stamp_ns < MIN_MEASUREMENT_PERIOD_NS:
            return

        lever_arm_m = np.array(self._site.get_robot(ue_id).antenna_in_base)
        antenna = PoseWithCovariance2D(pose, covariance).apply_lever_arm(lever_arm_m)
        position_covariance = antenna.covariance[:2, :2] + PARAMETERS.configuration_std_m**2 * np.eye(2)
        antenna_poses.add_pose(stamp_ns, antenna.pose, position_covariance)
        self._tracks[ue_id] = _RobotTrack(GnbMeasurementModel(mounting, gnb_pose), antenna_poses)

    def retain_candidates(self, connections: set[ConnectionKey], ue_ids: set[str]) -> None:
        """Discard all fixes except those of `connections`, and all tracks except those of `ue_ids`."""
        self._fixes = {connection: fixes for connection, fixes in self._fixes.items() if connection in connections}
        self._tracks = {ue_id: track for ue_id, track in self._tracks.items() if ue_id in ue_ids}

    def find_matches(self, can_bind: Callable[[ConnectionKey, str], bool]) -> list[tuple[ConnectionKey, str]]:
        """Return the unambiguous (connection, UE id) pairs, among those that `can_bind` allows."""
        connections = list(self._fixes)
        ue_ids = self.tracked_ue_ids
        log_odds = np.full((len(connections), len(ue_ids)), -math.inf)
        for column, (ue_id, track) in enumerate(self._tracks.items()):
            trajectory = track.antenna_poses.to_trajectory()
            for row, (connection, fixes) in enumerate(self._fixes.items()):
                if can_bind(connection, ue_id):
                    log_odds[row, column] = _compute_log_odds(list(fixes), track, trajectory)
        return [(connections[row], ue_ids[column]) for row, column in find_unambiguous_assignments(log_odds)]


def find_unambiguous_assignments(log_odds: FloatArray) -> list[tuple[int, int]]:
    """Return the (UE, robot) index pairs of the best assignment that pass both odds thresholds.

    `log_odds`, [UEs, robots], is against an unknown UE. A pair passes if excluding it lowers the best total score by
    more than log(min_odds_vs_second_best). The scores are offset so that a pair without competitors needs
    min_odds_vs_unknown_ue, and a score of 0 leaves the UE unassigned. If one UE fits two robots that travel side by
    side, the second UE can therefore resolve both.
    """
    score_offset = math.log(PARAMETERS.min_odds_vs_unknown_ue / PARAMETERS.min_odds_vs_second_best)
    scores = (log_odds - score_offset).clip(0)

    def compute_best_total(excluded_pair: tuple[int, int]) -> float:
        """Return the total score of the best assignment without `excluded_pair`."""
        remaining_scores = scores.copy()
        remaining_scores[excluded_pair] = 0
        return float(remaining_scores[linear_sum_assignment(remaining_scores, maximize=True)].sum())

    rows, columns = linear_sum_assignment(scores, maximize=True)
    max_second_best_total = scores[rows, columns].sum() - math.log(PARAMETERS.min_odds_vs_second_best)
    best_pairs = zip(rows.tolist(), columns.tolist(), strict=True)
    return [pair for pair in best_pairs if compute_best_total(excluded_pair=pair) < max_second_best_total]


def _compute_log_odds(fixes: list[Fix], track: _RobotTrack, trajectory: Trajectory) -> float:
    """Return the log-odds that `fixes` come from the robot of `track` and not from an unknown UE.

    `trajectory` holds the poses of `track`. The result is 0 if it covers no fix, and -inf if most fixes are outliers.
    With the distance d travelled between two samples, the covariance of the inliers' residuals is

        K = diag(σ²) + A Aᵀ matern(d) + Σₗ Bₗ Bₗᵀ exp(-d / l),    A = H P^½,

    where σ is the white noise, H = ∂h/∂p, P is the tracked position's covariance, and Bₗ holds the Jacobians of the
    Gauss-Markov biases with correlation distance l.
    """
    samples = _select_samples(np.array([fix.stamp_ns for fix in fixes]), trajectory)
    if not len(samples.fix_indices):
        return 0.0
    measurements = _create_measurements([fixes[index] for index in samples.fix_indices], track.gnb_model)
    predicted, position_jacobian, bias_jacobian = measurements.linearize_measurement(samples.position_m)
    residual = measurements.value - predicted  # [samples, axes]
    noise_variance = (ERROR_STD_FRACTIONS.white_noise * measurements.std) ** 2  # σ², [samples, axes]
    pose_error_jacobian = _compute_pose_error_jacobian(position_jacobian, track.antenna_poses, measurements.stamp_ns)

    residual_variance = noise_variance + (bias_jacobian**2).sum(-1) + (pose_error_jacobian**2).sum(-1)
    is_outlier = (residual**2 > PARAMETERS.outlier_threshold_sigma**2 * residual_variance).any(1)
    outlier_count = np.count_nonzero(is_outlier)
    if outlier_count > PARAMETERS.max_outlier_fraction * len(is_outlier):
        return -math.inf

    # The measured axes of all inliers form one vector. `inliers` holds each element's sample index and axis index.
    inliers = np.nonzero(~is_outlier[:, None] & np.isfinite(measurements.std))
    distance_m = samples.distance_m[inliers[0]]
    separation_m = abs(distance_m[:, None] - distance_m)  # d
    pose_correlation = _compute_matern_correlation(separation_m, PARAMETERS.pose_correlation_distance_m)
    pose_covariance = pose_error_jacobian[inliers] @ pose_error_jacobian[inliers].T * pose_correlation
    covariance = np.diag(noise_variance[inliers]) + pose_covariance  # K
    for correlation_distance_m in np.unique(GNB_BIAS_CORRELATION_DISTANCES_M):
        bias_columns = bias_jacobian[inliers][:, correlation_distance_m == GNB_BIAS_CORRELATION_DISTANCES_M]  # Bₗ
        covariance += bias_columns @ bias_columns.T * np.exp(-separation_m / correlation_distance_m)

    # Outliers are left out of every hypothesis, and penalize only the robot's.
    outlier_distance_m = outlier_count * PARAMETERS.sample_distance_m
    robot_log_likelihood = _compute_log_likelihood(residual[inliers], covariance)
    robot_log_likelihood += outlier_distance_m * math.log(PARAMETERS.outlier_probability_per_m)

    null_log_probabilities = []  # log P(m) p(fixes | m) for each motion model m of an unknown UE
    for model in PARAMETERS.unknown_ue_models:
        mean_path_m = model.fit_mean_path(samples.position_m, samples.distance_m)
        mean, jacobian = track.gnb_model.predict_measurement(mean_path_m)
        correlation = _compute_matern_correlation(separation_m, model.deviation_correlation_distance_m)
        position_kernel_m2 = PARAMETERS.unknown_ue_offset_std_m**2 + model.deviation_std_m**2 * correlation
        motion_covariance = jacobian[inliers] @ jacobian[inliers].T * position_kernel_m2  # K_motion
        log_likelihood = _compute_log_likelihood((measurements.value - mean)[inliers], covariance + motion_covariance)
        null_log_probabilities.append(math.log(model.prior_probability) + log_likelihood)
    return float(robot_log_likelihood - logsumexp(null_log_probabilities))


def _select_samples(stamps_ns: IntArray, trajectory: Trajectory) -> _TrackSamples:
    """Subsample the `stamps_ns`, [n], that `trajectory` covers, and return at most the latest `max_sample_count`.

    A stamp is selected whenever distance / sample_distance_m + elapsed time / sample_period_s reaches a new integer,
    so that a stationary robot gives few samples.
    """
    position_m = trajectory.interpolate_pose(stamps_ns)[:, :2]
    covered_indices = np.flatnonzero(np.isfinite(position_m[:, 0]))
    position_m = position_m[covered_indices]
    steps_m = np.diff(position_m, axis=0, prepend=position_m[:1])  # the first is zero
    distance_m = np.linalg.norm(steps_m, axis=1).cumsum()
    elapsed_s = (stamps_ns[covered_indices] - stamps_ns[0]) / 1e9
    interval_indices = (distance_m / PARAMETERS.sample_distance_m + elapsed_s / PARAMETERS.sample_period_s).astype(int)
    first_in_interval = np.flatnonzero(np.diff(interval_indices, prepend=-1))
    selected = first_in_interval[-PARAMETERS.max_sample_count :]
    return _TrackSamples(covered_indices[selected], position_m[selected], distance_m[selected])


def _create_measurements(fixes: list[Fix], gnb_model: GnbMeasurementModel) -> MeasurementBatch:
    """Convert `fixes` to measurements of the AoA and the range for `gnb_model`, including ranges from multipath.

    The fixes assumed an antenna height that can differ from this robot's, which biases the elevation and those ranges.
    The elevation is therefore excluded, and the height error is added to the range's standard deviation.
    """
    measurements = build_measurements(fixes, gnb_model, RangeSource.REPORTED).exclude_axes(V_INDEX)
    height_error_m = np.nan_to_num(abs(gnb_model.mounting.ue_z_m - fixes[-1].position_m[2]))
    return measurements.add_range_std(height_error_m + PARAMETERS.configuration_std_m)


def _compute_pose_error_jacobian(
    position_jacobian: FloatArray, antenna_poses: PoseBuffer, stamps_ns: IntArray
) -> FloatArray:
    """Return H P^½, [samples, axes, 2]: the measurement's Jacobian with respect to the whitened position error.

    H is `position_jacobian`. P^½ is the symmetric square root of the covariance in `antenna_poses` at `stamps_ns`.
    """
    covariances = [sample.covariance for sample in map(antenna_poses.interpolate_sample, stamps_ns.tolist()) if sample]
    assert len(covariances) == len(stamps_ns)  # the buffer covers every stamp that its trajectory covers
    eigenvalues_m2, eigenvectors = np.linalg.eigh(np.array(covariances))
    scaled_eigenvectors = eigenvectors * np.sqrt(eigenvalues_m2.clip(0))[:, None]
    return np.asarray(position_jacobian @ scaled_eigenvectors @ eigenvectors.swapaxes(1, 2))


def _compute_matern_correlation(separation_m: FloatArray, correlation_distance_m: float) -> FloatArray:
    """Return the Matérn 3/2 correlation (1 + s) exp(-s), with s = √3 `separation_m` / `correlation_distance_m`.

    It describes a path whose velocity is continuous but not smooth.
    """
    scaled_separation = math.sqrt(3) * separation_m / correlation_distance_m
    return np.asarray((1 + scaled_separation) * np.exp(-scaled_separation))


def _compute_log_likelihood(residual: FloatArray, covariance: FloatArray) -> float:
    """Return -rᵀ K⁻¹ r / 2 - log det K / 2 for `residual` r and `covariance` K.

    That is log N(r; 0, K) without its constant, which cancels in the odds.
    """
    cholesky_factor = np.linalg.cholesky(covariance)
    whitened = scipy.linalg.solve_triangular(cholesky_factor, residual, lower=True, check_finite=False)
    return float(-whitened @ whitened / 2 - np.log(cholesky_factor.diagonal()).sum())
