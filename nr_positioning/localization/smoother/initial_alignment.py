"""The smoother's initial estimate: a global search for the robot's trajectory in the gNB frame.

The trajectory is divided into segments that are short enough to neglect the odometry's drift. Each segment is aligned
rigidly with the gNB's measurements. A grid search over that alignment finds the clock offset, the antenna's position
on the robot, and the offset of the direction cosine u.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.errors import FitError
from nr_positioning.core.mounting import MIN_JACOBIAN_RANGE_M, RANGE_INDEX, U_INDEX
from nr_positioning.core.se2 import compose_poses, rotate_by_right_angle, transform_points
from nr_positioning.core.statistics import compute_cauchy_cost, compute_cauchy_weight
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.decorrelation import decimate_by_distance
from nr_positioning.localization.models.measurement_model import MeasurementBatch

MAX_CLOCK_OFFSET_S = 40  # Derived: covers TAI (37 s) and GPS time (18 s) mistaken for UTC
MAX_NOMINAL_MEAN_COST = 0.25  # Assumed: a mean `compute_robust_cost` up to this indicates no fault
BEHIND_ARRAY_COST = 20.0  # Assumed: penalizes positions behind the array, whose measurements equal those in front


class AlignmentStage(NamedTuple):
    """One stage of the graduated optimization in `estimate_rigid_alignment`."""

    loss_scale: float  # widens the Cauchy loss by this factor
    survivor_count: int  # the number of best candidates that pass to the next stage


@dataclass(frozen=True)
class AlignmentParameters:
    """Settings of the rigid alignment and of the search for offsets."""

    # Added to the measurements' (u, v, range in m) for the array's bias and the drift within a segment. Assumed.
    unmodelled_std: tuple[float, float, float] = (0.02, 0.05, 0.25)
    max_measurement_count: int = 48  # The default size of the subset that one alignment uses. Assumed.
    start_heading_count: int = 8  # Evenly spaced headings at each start position. Assumed.
    start_ranges_m: tuple[float, ...] = (3.0, 8.0, 20.0)  # Tried along a bearing that has no range. Assumed.
    # From a wide loss and many candidates to the nominal loss and a single candidate. Assumed.
    stages: tuple[AlignmentStage, ...] = (AlignmentStage(8, 16), AlignmentStage(2, 4), AlignmentStage(1, 1))
    iterations_per_stage: int = 5  # Assumed.
    damping: tuple[float, float, float] = (0.01, 0.01, 0.1)  # Of x and y in 1/m², and of yaw in 1/rad². Assumed.
    max_translation_per_range: float = 0.4  # The limit of one step, as a fraction of the mean range. Assumed.
    max_rotation_rad: float = 0.6  # The limit of one step. Assumed.

    segment_length: int = 150  # In decimated measurements. Assumed: odometry is rigid over these 30 m.
    segment_overlap: int = 6  # The approximate number of segments that cover each measurement. Assumed.
    scored_segment_count: int = 4  # The number of segments on which a trial offset is scored. Assumed.
    coarse_clock_step_s: int = 2  # Assumed.
    fine_clock_shifts_s: tuple[float, ...] = (-1, -0.5, 0, 0.5, 1)  # Derived: they span one coarse step.
    min_overlap_fraction: float = 0.5  # Of the measurements, which a trial clock offset must retain. Assumed.
    # Trial errors of the antenna's x and y on the robot. Assumed: the graph converges from half a step.
    antenna_shifts_m: tuple[tuple[float, ...], ...] = ((-1.5, -1, -0.5, 0, 0.5, 1, 1.5), (-0.5, 0, 0.5))
    direction_offset_count: int = 12  # Trial offsets of u in one grating lobe period. Assumed.
    # An offset or a mirrored array is accepted if it reduces the cost below this fraction. Assumed.
    significant_cost_ratio: float = 0.6


PARAMETERS = AlignmentParameters()


def compute_robust_cost(measurements: MeasurementBatch, position_m: FloatArray) -> FloatArray:
    """Return the Cauchy cost, [..., n], of `measurements` for an antenna at `position_m`, [..., n, 2].

    The positions are in the frame of the gNB's pose. A residual of one standard deviation costs about 0.5 on each axis,
    and a position behind the array adds BEHIND_ARRAY_COST.
    """
    gnb_model = measurements.gnb_model
    position_in_gnb = gnb_model.transform_to_gnb_frame(position_m)
    std = np.hypot(measurements.std, PARAMETERS.unmodelled_std)
    residual = (gnb_model.mounting.predict_measurement(position_in_gnb) - measurements.value) / std
    penalty = np.where(position_in_gnb[..., 0] < 0, BEHIND_ARRAY_COST, 0)
    return np.asarray(compute_cauchy_cost(residual**2).sum(-1) + penalty)


def estimate_rigid_alignment(
    measurements: MeasurementBatch,
    antenna_m: FloatArray,
    max_measurement_count: int = PARAMETERS.max_measurement_count,
) -> tuple[FloatArray, float]:
    """Find the rigid transform that best aligns the antenna's positions `antenna_m`, [n, 2], with `measurements`.

    Gauss-Newton runs from many starts at once on at most `max_measurement_count` evenly spaced measurements, with a
    loss that becomes more robust at each stage. Return the pose, [3], of the frame of `antenna_m` in the frame in which
    the gNB's pose is given, and the mean of `compute_robust_cost` at that pose.
    """
    subset_size = min(len(measurements), max_measurement_count)
    indices = np.linspace(0, len(measurements) - 1, subset_size).round().astype(int)
    measurements = measurements[indices]
    centroid_m = antenna_m[indices].mean(0)
    centered_m = antenna_m[indices] - centroid_m

    poses = _generate_start_poses(measurements, centered_m)
    for stage in PARAMETERS.stages:
        poses = _refine_poses(measurements, centered_m, poses, stage.loss_scale)
        costs = compute_robust_cost(measurements, transform_points(poses[:, None], centered_m)).mean(-1)
        poses = poses[costs.argsort()[: stage.survivor_count]]
    return compose_poses(poses[0], np.r_[-centroid_m, 0]), float(costs.min())


def _generate_start_poses(measurements: MeasurementBatch, centered_m: FloatArray) -> FloatArray:
    """Return poses, [starts, 3], that each put one point of `centered_m`, [n, 2], where `measurements` locate it.

    Any measurement can be an outlier, so three are used: the middle one of each third. Each gets `start_heading_count`
    headings, offset from those of the others, at its measured range or else at each of `start_ranges_m`.
    """
    heading_count = PARAMETERS.start_heading_count
    start_poses = []
    for third in range(3):
        index = len(measurements) * (2 * third + 1) // 6  # at 1/6, 3/6 and 5/6 of the measurements
        value = measurements.value[index]
        yaw_rad = (np.arange(heading_count) + third / 3) * 2 * np.pi / heading_count
        ranges_m = value[RANGE_INDEX, None] if measurements.has_range[index] else np.array(PARAMETERS.start_ranges_m)
        for position_m in measurements.gnb_model.compute_positions_on_bearing(value[U_INDEX], ranges_m):
            point_poses = np.c_[np.tile(position_m, (heading_count, 1)), yaw_rad]
            start_poses.append(compose_poses(point_poses, np.r_[-centered_m[index], 0]))
    return np.concatenate(start_poses)


def _refine_poses(
    measurements: MeasurementBatch, centered_m: FloatArray, poses: FloatArray, loss_scale: float
) -> FloatArray:
    """Return `poses`, [starts, 3], after damped steps that move `centered_m`, [n, 2], towards `measurements`.

    The Cauchy loss is widened by `loss_scale`. Each step is shortened to the region in which the linearization holds.
    The model is that of `Mounting.linearize_measurement`, but with the measurements on the last array axis, where NumPy
    is several times faster. A search for offsets takes thousands of these steps.
    """
    gnb_model = measurements.gnb_model
    ue_z_m = gnb_model.mounting.ue_z_m
    array_axes = gnb_model.mounting.axes[1:]
    horizontal_axes = array_axes[:, :2] @ gnb_model.rotation.T  # a_y and a_z in the frame of `poses`, [2, 2]
    point_m = centered_m.T.copy()
    perpendicular_m = rotate_by_right_angle(centered_m).T.copy()
    value = measurements.value.T.copy()  # [3, n]
    inverse_std = 1 / np.hypot(measurements.std, PARAMETERS.unmodelled_std).T.copy()
    jacobian = np.empty((len(poses), 3, *value.shape))  # [starts, x y yaw, u v range, n]

    for _ in range(PARAMETERS.iterations_per_stage):
        yaw_rad = poses[:, 2, None, None]
        rotated_m = np.cos(yaw_rad) * point_m + np.sin(yaw_rad) * perpendicular_m  # [starts, 2, n]
        offset_m = rotated_m + (poses[:, :2] - gnb_model.pose[:2])[..., None]
        range_m = np.maximum(np.sqrt((offset_m**2).sum(1, keepdims=True) + ue_z_m**2), MIN_JACOBIAN_RANGE_M)
        direction_cosines = (horizontal_axes @ offset_m + ue_z_m * array_axes[:, 2:]) / range_m
        residual = (value - np.hstack([direction_cosines, range_m])) * inverse_std
        sqrt_weight = np.sqrt(compute_cauchy_weight((residual / loss_scale) ** 2))

        range_jacobian = (offset_m / range_m)[:, :, None]
        direction_jacobian = horizontal_axes.T[..., None] - direction_cosines[:, None] * range_jacobian
        jacobian[:, :2, :RANGE_INDEX] = direction_jacobian / range_m[:, None]
        jacobian[:, :2, RANGE_INDEX:] = range_jacobian
        jacobian[:, 2] = jacobian[:, 1] * rotated_m[:, :1] - jacobian[:, 0] * rotated_m[:, 1:]
        weighted_jacobian_t = (jacobian * (sqrt_weight * inverse_std)[:, None]).reshape(len(poses), 3, -1)
        normal_matrix = weighted_jacobian_t @ weighted_jacobian_t.swapaxes(1, 2) + np.diag(PARAMETERS.damping)
        right_hand_side = weighted_jacobian_t @ (residual * sqrt_weight).reshape(len(poses), -1, 1)
        step = np.linalg.solve(normal_matrix, right_hand_side)[..., 0]

        translation_per_range = np.hypot(step[:, 0], step[:, 1]) / range_m.mean((1, 2))
        ratio_to_limit = np.maximum(
            translation_per_range / PARAMETERS.max_translation_per_range, abs(step[:, 2]) / PARAMETERS.max_rotation_rad
        )
        poses = poses + step / np.maximum(ratio_to_limit, 1)[:, None]
    return poses


class AlignmentSamples(NamedTuple):
    """Measurements paired with the antenna's positions at the same times."""

    measurements: MeasurementBatch  # with the trial offsets removed
    antenna_m: FloatArray  # [n, 2] in the frame of the input trajectory


@dataclass(frozen=True, eq=False)
class InitialAlignment:
    """A robot's trajectory and one gNB's measurements, with trial values of the offsets between them."""

    input_trajectory: Trajectory
    antenna_in_base: FloatArray  # [2]
    measurements: MeasurementBatch
    grating_lobe_period: float | None  # with which u wraps; None if u has no offset
    clock_offset_s: float = 0.0  # to add to the measurements' stamps
    direction_cosine_offset: float = 0.0  # contained in the measured u

    def unwrap_measurements(self) -> FloatArray:
        """Return the measured values, [n, 3], with u moved to within half a period of `direction_cosine_offset`.

        The array measures u only modulo `grating_lobe_period`, so an offset can make it jump by a period within the
        sector. The offset itself is not subtracted.
        """
        value = self.measurements.value.copy()
        if period := self.grating_lobe_period:
            value[:, U_INDEX] -= period * np.round((value[:, U_INDEX] - self.direction_cosine_offset) / period)
        return value

    @cached_property
    def decimated_samples(self) -> AlignmentSamples:
        """The measurements that the trajectory covers, evenly spaced in distance travelled."""
        stamp_ns = self.measurements.stamp_ns + round(self.clock_offset_s * 1e9)
        value = self.unwrap_measurements()
        value[:, U_INDEX] -= self.direction_cosine_offset
        measurements = replace(self.measurements, stamp_ns=stamp_ns, value=value)
        antenna_m = transform_points(self.input_trajectory.interpolate_pose(stamp_ns), self.antenna_in_base)
        covered_indices = np.flatnonzero(np.isfinite(antenna_m[:, 0]))
        indices = covered_indices[decimate_by_distance(antenna_m[covered_indices])]
        return AlignmentSamples(measurements[indices], antenna_m[indices])

    @cached_property
    def mean_robust_cost(self) -> float:
        """The score of the trial offsets: the mean cost of a few segments, each at its best alignment."""
        return sum(self._generate_cost_terms())

    def estimate_frame_poses(self, stamp_ns: IntArray) -> FloatArray:
        """Return the pose, [stamps, 3], of the trajectory's drifting frame in the gNB frame at the robot's `stamp_ns`.

        Each stamp takes the alignment with the lowest cost among the segments that contain its nearest sample.
        """
        measurements, antenna_m = self.decimated_samples
        sample_count = len(antenna_m)
        segment_count = PARAMETERS.segment_overlap * sample_count // PARAMETERS.segment_length + 1
        frame_poses = np.zeros((sample_count, 3))
        lowest_costs = np.full(sample_count, np.inf)
        for segment in _select_segments(sample_count, segment_count):
            pose, cost = estimate_rigid_alignment(measurements[segment], antenna_m[segment])
            improved_indices = segment[cost < lowest_costs[segment]]
            frame_poses[improved_indices] = pose
            lowest_costs[improved_indices] = cost
        return frame_poses[Trajectory(measurements.stamp_ns, frame_poses).find_nearest_indices(stamp_ns)]

    def estimate_offsets(self) -> Self:
        """Return a copy with coarse offsets. Raise `FitError` if the measurements are mirrored.

        The clock offset and the antenna's position are searched only if the cost without them indicates a fault. Each
        can imitate the other, so only the better one is accepted, and only if it reduces that cost significantly.
        """
        best = self._search_direction_offset()
        if best.mean_robust_cost > MAX_NOMINAL_MEAN_COST:
            trials = (best._search_clock_offset(), best._search_antenna_offset())
            shifted = min(trials, key=lambda trial: trial.mean_robust_cost)
            if shifted.mean_robust_cost < PARAMETERS.significant_cost_ratio * best.mean_robust_cost:
                best = shifted._search_direction_offset()

        mirrored_measurements = replace(self.measurements, value=self.measurements.value * [-1, 1, 1])
        mirrored = replace(self, measurements=mirrored_measurements)._search_direction_offset()
        if mirrored.mean_robust_cost < PARAMETERS.significant_cost_ratio * best.mean_robust_cost:
            raise FitError(
                "the fixes are the mirror image of the trajectory: the array's antennas are listed in the wrong order "
                "(reverse the sign of y in their positions), or the CSI is conjugated, or the poses are left-handed"
            )
        return best

    def _generate_cost_terms(self) -> Iterator[float]:
        """Yield each segment's term of `mean_robust_cost`, which is never negative."""
        measurements, antenna_m = self.decimated_samples
        segments = _select_segments(len(antenna_m), PARAMETERS.scored_segment_count)
        for segment in segments:
            _, cost = estimate_rigid_alignment(measurements[segment], antenna_m[segment])
            yield cost / len(segments)

    def _select_best_trial(self, trials: Iterable[Self]) -> Self:
        """Return the one of `self` and `trials` with the lowest cost. A trial ends once its partial cost is higher."""
        best = self
        for trial in trials:
            if all(cost < best.mean_robust_cost for cost in accumulate(trial._generate_cost_terms())):
                best = trial
        return best

    def _search_clock_offset(self) -> Self:
        """Return the copy with the best clock offset, from a coarse grid and then a fine one."""
        coarse_shifts_s = range(-MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S + 1, PARAMETERS.coarse_clock_step_s)
        min_sample_count = PARAMETERS.min_overlap_fraction * len(self.decimated_samples.antenna_m)
        best = self
        for shifts_s in (coarse_shifts_s, PARAMETERS.fine_clock_shifts_s):
            trials = [replace(self, clock_offset_s=best.clock_offset_s + shift_s) for shift_s in shifts_s]
            overlapping = [trial for trial in trials if len(trial.decimated_samples.antenna_m) >= min_sample_count]
            best = best._select_best_trial(overlapping)
        return best

    def _search_antenna_offset(self) -> Self:
        """Return the copy with the best position of the antenna on a grid about the current one."""
        shifts_m = np.array(list(product(*PARAMETERS.antenna_shifts_m)))
        trials = (replace(self, antenna_in_base=self.antenna_in_base + shift_m) for shift_m in shifts_m)
        return self._select_best_trial(trials)

    def _search_direction_offset(self) -> Self:
        """Return the copy with the best offset of u on a grid over one grating lobe period; `self` without one."""
        count = PARAMETERS.direction_offset_count
        period = self.grating_lobe_period
        offsets = (np.arange(count) - count // 2) / count * period if period else np.zeros(0)
        return self._select_best_trial(replace(self, direction_cosine_offset=offset) for offset in offsets)


def _select_segments(sample_count: int, max_segment_count: int) -> list[IntArray]:
    """Return the sample indices of up to `max_segment_count` segments, spread evenly over `sample_count` samples.

    Each has `segment_length` consecutive samples, or all if there are fewer, so segments can overlap.
    """
    length = min(PARAMETERS.segment_length, sample_count)
    starts = np.unique(np.linspace(0, sample_count - length, max_segment_count).astype(int))
    return [start + np.arange(length) for start in starts]
