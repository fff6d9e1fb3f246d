"""Comparison of a reported trajectory with fixes, and the search for one correction that makes them agree.

The candidate corrections are a unit of length, a mirror, a clock offset and a rigid change of frame. A cost is the
robust negative log-likelihood of one fix, from `compute_robust_cost`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.evaluation.kinematic_validation import KINEMATIC_PARAMETERS
from nr_positioning.localization.models.measurement_model import MeasurementBatch
from nr_positioning.localization.smoother.initial_alignment import (
    BEHIND_ARRAY_COST,
    MAX_CLOCK_OFFSET_S,
    MAX_NOMINAL_MEAN_COST,
    compute_robust_cost,
    estimate_rigid_alignment,
)

MIN_STEP_M = 1e-9  # Assumed: keeps the distance travelled strictly increasing at a standstill.
METRES_PER_UNIT = {"millimetres": 1e-3, "centimetres": 1e-2, "inches": 0.0254, "feet": 0.3048}


@dataclass(frozen=True)
class ComparisonParameters:
    """Parameters of the comparison. It uses a few segments of the trajectory, and aligns each separately."""

    # The most segments that are compared. Assumed: bounds the run time.
    max_segment_count: int = 3
    # The duration of a segment of a drifting trajectory. Assumed: odometry is rigid for this long.
    segment_duration_ns: int = 30 * 10**9
    # The shortest usable segment. Assumed.
    min_segment_duration_ns: int = 8 * 10**9
    # The fewest fixes from which an error is diagnosed. Assumed.
    min_fix_count: int = 20
    # The number of fixes to which a segment is resampled. Assumed: bounds the run time.
    resampled_fix_count: int = 96
    # The quantile at which step lengths are clipped for resampling, so that a jump attracts no samples. Assumed.
    step_clip_quantile: float = 0.98
    # The fraction of a segment's fixes at which a candidate must have poses. Assumed.
    min_overlap_fraction: float = 0.5
    # The cost below which a trajectory explains the fixes. Assumed: the expected cost is about 0.5 for each axis.
    max_explained_cost: float = 1.5
    # The ratio of costs below which a hypothesis is clearly better than another. Assumed.
    decisive_cost_ratio: float = 0.35
    # The factor that relaxes that ratio against biased fixes, for a correction with no fitted parameter. Assumed.
    parameter_free_cost_factor: float = 2.0
    # The step of the coarse clock search if the gNB's pose is known. Assumed.
    clock_step_s: float = 0.5
    # The same if it is unknown. Assumed: coarser, because each candidate then needs a rigid alignment.
    clock_step_with_alignment_s: float = 2.0
    # The ratio to the lowest cost within which coarse clock offsets are equally good. Assumed.
    clock_cost_tolerance: float = 1.2
    # The half-width in seconds and the number of candidates of each refinement of the clock offset. Assumed.
    clock_refinement_grids: tuple[tuple[float, int], ...] = ((1.0, 11), (0.2, 9))


COMPARISON_PARAMETERS = ComparisonParameters()


class PoseSourceKind(Enum):
    """What the samples of a `ReportedTrajectory` are."""

    ROBOT_POSES = auto()  # poses of a moving robot's base, with stamps from the source's clock
    STORED_POSITIONS = auto()  # a true antenna position for each snapshot; may be static points, so no speed limit


@dataclass(frozen=True, eq=False)
class ReportedTrajectory:
    """The robot's trajectory from one pose source, with a candidate correction of its scale, mirror and clock."""

    name: str  # of the source, for messages only
    trajectory: Trajectory
    antenna_in_base: FloatArray  # [2] lever arm in metres
    gnb_pose: FloatArray | None = None  # [3] in the trajectory's frame; if None, it is estimated by rigid alignment
    has_drift: bool = False
    kind: PoseSourceKind = PoseSourceKind.ROBOT_POSES
    scale: float = 1.0  # metres per unit of the trajectory's positions
    is_mirrored: bool = False  # whether to negate the y of the antenna's positions
    clock_lead_s: float = 0.0  # the source's clock minus the fixes' clock

    def compute_antenna_positions(self, stamp_ns: IntArray) -> FloatArray:
        """Compute the corrected antenna positions, [n, 2], at `stamp_ns` on the fixes' clock; NaN in gaps.

        They are in the gNB frame if `gnb_pose` is known, and otherwise in the trajectory's frame.
        """
        base_pose = self.trajectory.interpolate_pose(stamp_ns + round(self.clock_lead_s * 1e9))
        position_m = transform_points(base_pose * [self.scale, self.scale, 1], self.antenna_in_base)
        if self.gnb_pose is not None:
            position_m = transform_points(invert_pose(self.gnb_pose), position_m)
        return position_m * [1, -1] if self.is_mirrored else position_m

    def create_mirrored_candidates(self) -> list[Self]:
        """Create the candidates for a mirrored array and, if the antenna is off the x axis, for mirrored poses.

        A mirrored array negates the y of the antenna's position. Mirrored poses negate only that of the base, so that
        candidate negates the lever arm's y beforehand.
        """
        candidates = [replace(self, is_mirrored=True)]
        if self.antenna_in_base[1] != 0:
            candidates.append(replace(self, is_mirrored=True, antenna_in_base=self.antenna_in_base * [1, -1]))
        return candidates


class _AlignedSegment(NamedTuple):
    """The measurements of one segment, with a candidate trajectory's antenna positions at their stamps."""

    measurements: MeasurementBatch
    position_m: FloatArray  # [n, 2] in the gNB frame
    alignment: FloatArray  # [3] the pose of the trajectory's frame in the gNB frame; zero if none was estimated


class TrajectoryComparison:
    """Evaluates candidate corrections of the trajectory `reported` on one fixed selection of `measurements`.

    It selects the segments that span the largest area, and resamples each evenly by distance travelled, so that a stop
    has no extra weight. A trajectory without drift is a single segment.
    """

    def __init__(self, measurements: MeasurementBatch, reported: ReportedTrajectory) -> None:
        position_m = reported.compute_antenna_positions(measurements.stamp_ns)
        has_pose = np.isfinite(position_m[:, 0])
        measurements = measurements[has_pose]
        position_m = position_m[has_pose]

        segment_indices = _split_into_segments(measurements.stamp_ns, reported.has_drift)
        # The determinant of the positions' covariance grows with the area that they span. The largest sorts last.
        segment_indices.sort(key=lambda indices: np.linalg.det(np.cov(position_m[indices].T)))
        self._segments = [
            measurements[indices[_resample_by_distance(position_m[indices])]]
            for indices in segment_indices[-COMPARISON_PARAMETERS.max_segment_count :]
        ]

    def compute_cost(self, candidate: ReportedTrajectory, statistic: Callable[[FloatArray], Any] = np.median) -> float:
        """Compute the `statistic` of the costs of `candidate` in each segment, and average it over the segments.

        The result is infinite if there is no segment, or if `candidate` has too few poses in any.
        """
        costs = [
            statistic(compute_robust_cost(segment.measurements, segment.position_m)) if segment else math.inf
            for segment in self._align_segments(candidate)
        ]
        return float(np.mean(costs)) if costs else math.inf

    def compute_faulty_fix_cost(self, reported: ReportedTrajectory) -> float:
        """Compute the cost of the hypothesis that `reported` is right and the fixes are faulty.

        It is the lower of the costs for fixes with a constant bias, as from a phase gradient or a cable delay, and for
        fixes that are stuck at a constant value. The constant is the median residual in each segment.
        BEHIND_ARRAY_COST is left out. `reported` must have poses in at least one segment.
        """
        costs = []  # [segments, 2]: biased, stuck
        for measurements, position_m, _ in filter(None, self._align_segments(reported)):
            predicted, _ = measurements.gnb_model.predict_measurement(position_m)
            behind_array_cost = np.where(position_m[:, 0] < 0, BEHIND_ARRAY_COST, 0.0)
            segment_costs = []
            for residual in (measurements.value - predicted, measurements.value):
                centred = replace(measurements, value=predicted + residual - np.median(residual, axis=0))
                segment_costs.append(np.median(compute_robust_cost(centred, position_m) - behind_array_cost))
            costs.append(segment_costs)
        return float(np.mean(costs, axis=0).min())

    def estimate_gnb_pose(self, reported: ReportedTrajectory) -> FloatArray:
        """Estimate the gNB's pose, [3], in the frame of `reported`, which must not drift and must have a segment."""
        segment = next(self._align_segments(replace(reported, gnb_pose=None)))
        assert segment
        return invert_pose(segment.alignment)

    def correct_clock(self, reported: ReportedTrajectory) -> ReportedTrajectory:
        """Return `reported` with the `clock_lead_s` of lowest mean cost, from a coarse-to-fine grid search."""
        parameters = COMPARISON_PARAMETERS
        step_s = parameters.clock_step_with_alignment_s if reported.gnb_pose is None else parameters.clock_step_s
        coarse_offsets_s = np.arange(-MAX_CLOCK_OFFSET_S, MAX_CLOCK_OFFSET_S + 1, step_s)
        corrected = self._search_clock_offsets(reported, coarse_offsets_s, parameters.clock_cost_tolerance)
        for half_width_s, count in parameters.clock_refinement_grids:
            corrected = self._search_clock_offsets(corrected, np.linspace(-half_width_s, half_width_s, count))
        return corrected

    def _search_clock_offsets(
        self, reported: ReportedTrajectory, offsets_s: FloatArray, cost_tolerance: float = 1.0
    ) -> ReportedTrajectory:
        """Shift `reported` by the smallest of `offsets_s` whose cost is at most `cost_tolerance` times the lowest.

        A route that is repeated has several equally good offsets.
        """
        candidates = [
            replace(reported, clock_lead_s=reported.clock_lead_s + offset_s)
            for offset_s in sorted(offsets_s.tolist(), key=abs)
        ]
        costs = np.array([self.compute_cost(candidate, np.mean) for candidate in candidates])
        is_acceptable = costs <= cost_tolerance * costs.min()
        return candidates[np.argmax(is_acceptable)]  # the first acceptable one

    def _align_segments(self, candidate: ReportedTrajectory) -> Iterator[_AlignedSegment | None]:
        """Yield each segment with the positions of `candidate` in the gNB frame, or None if it has too few poses."""
        for measurements in self._segments:
            position_m = candidate.compute_antenna_positions(measurements.stamp_ns)
            has_pose = np.isfinite(position_m[:, 0])
            if has_pose.mean() < COMPARISON_PARAMETERS.min_overlap_fraction:
                yield None
                continue
            alignment: FloatArray = np.zeros(3)
            if candidate.gnb_pose is None:
                alignment, _ = estimate_rigid_alignment(measurements[has_pose], position_m[has_pose])
            yield _AlignedSegment(measurements[has_pose], transform_points(alignment, position_m[has_pose]), alignment)


def find_correction(
    measurements: MeasurementBatch, reported: ReportedTrajectory, speed_m_per_s: float
) -> ReportedTrajectory | None:
    """Return `reported` with the correction that makes it agree with `measurements`.

    `speed_m_per_s` is its uncorrected sustained speed. If that is implausible, only another unit of length is tried.
    The result is None if no correction is needed, or if none is clearly better than both the uncorrected trajectory
    and the hypothesis of faulty fixes.
    """
    parameters = COMPARISON_PARAMETERS
    comparison = TrajectoryComparison(measurements, reported)
    has_plausible_speed = _is_plausible_speed(speed_m_per_s)
    uncorrected_cost = comparison.compute_cost(reported)
    if uncorrected_cost == math.inf or (has_plausible_speed and uncorrected_cost < MAX_NOMINAL_MEAN_COST):
        return None

    # Level 0 changes the unit, the mirror or the clock; level 1 the frame; level 2 the frame and the unit or mirror.
    # Each level has more free parameters to overfit with, so it must be clearly better than the level before it.
    candidate_levels = [_create_unit_and_mirror_candidates(reported, speed_m_per_s)]
    if has_plausible_speed:
        candidate_levels[0].append(comparison.correct_clock(reported))
    if reported.gnb_pose is not None:
        realigned = replace(reported, gnb_pose=None)
        candidate_levels.append([realigned] if has_plausible_speed else [])
        candidate_levels.append(_create_unit_and_mirror_candidates(realigned, speed_m_per_s))
    penalized_costs = {
        candidate: comparison.compute_cost(candidate) / parameters.decisive_cost_ratio**level
        for level, candidates in enumerate(candidate_levels)
        for candidate in candidates
    }
    best_candidate = min(penalized_costs, key=penalized_costs.__getitem__, default=reported)

    alternative_cost = math.inf
    if has_plausible_speed:
        faulty_fix_cost = comparison.compute_faulty_fix_cost(reported)
        # The faulty-fix hypothesis has fitted offsets, so a correction without a fitted parameter needs less margin.
        if best_candidate.gnb_pose is not None and not best_candidate.clock_lead_s:
            faulty_fix_cost *= parameters.parameter_free_cost_factor
        alternative_cost = min(uncorrected_cost, faulty_fix_cost)
    max_cost = min(parameters.max_explained_cost, parameters.decisive_cost_ratio * alternative_cost)
    return best_candidate if comparison.compute_cost(best_candidate) < max_cost else None


def _is_plausible_speed(speed_m_per_s: float) -> bool:
    return speed_m_per_s < KINEMATIC_PARAMETERS.max_speed_m_per_s


def _create_unit_and_mirror_candidates(reported: ReportedTrajectory, speed_m_per_s: float) -> list[ReportedTrajectory]:
    """Create the rescaled and the mirrored versions of `reported` in which its `speed_m_per_s` is plausible."""
    scales = [scale for scale in METRES_PER_UNIT.values() if _is_plausible_speed(speed_m_per_s * scale)]
    candidates = [replace(reported, scale=scale) for scale in scales]
    if _is_plausible_speed(speed_m_per_s):
        candidates += reported.create_mirrored_candidates()
    return candidates


def _split_into_segments(stamp_ns: IntArray, has_drift: bool) -> list[IntArray]:
    """Return the indices into the ascending `stamp_ns` of each usable segment. It splits only if `has_drift`."""
    parameters = COMPARISON_PARAMETERS
    segments: list[IntArray] = [np.arange(len(stamp_ns))]
    if has_drift:
        segment_number = (stamp_ns - stamp_ns[:1]) // parameters.segment_duration_ns
        segments = np.split(segments[0], np.flatnonzero(np.diff(segment_number)) + 1)
    return [
        indices
        for indices in segments
        if len(indices) >= parameters.min_fix_count and np.ptp(stamp_ns[indices]) >= parameters.min_segment_duration_ns
    ]


def _resample_by_distance(position_m: FloatArray) -> IntArray:
    """Return indices into `position_m`, [n, 2], that are evenly spaced in distance travelled. They can repeat."""
    step_m = np.linalg.norm(np.diff(position_m, axis=0), axis=1)
    max_step_m = np.quantile(step_m, COMPARISON_PARAMETERS.step_clip_quantile)
    distance_m = np.cumsum(np.minimum(step_m, max_step_m) + MIN_STEP_M)
    return np.searchsorted(distance_m, np.linspace(0, distance_m[-1], COMPARISON_PARAMETERS.resampled_fix_count))
