"""Error metrics of a live stream of fixes, in bounded time and memory."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.pose_buffer import PoseBuffer
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.core.site import Gnb, Site
from nr_positioning.core.tf.frame_names import find_gnb_pose_in_frame
from nr_positioning.evaluation.pose_validation import diagnose_pose_error
from nr_positioning.evaluation.trajectory_comparison import ReportedTrajectory
from nr_positioning.localization.models.measurement_model import (
    MIN_MEASUREMENT_PERIOD_NS,
    GnbMeasurementModel,
)
from nr_positioning.localization.models.measurements import build_measurements
from nr_positioning.localization.smoother.initial_alignment import estimate_rigid_alignment

POSE_WAIT_TIMEOUT_S = 3.0  # How long a fix waits for the poses before and after its stamp. Assumed.
MIN_ALIGNMENT_PAIR_COUNT = 20  # Assumed: the fewest pairs of a fix and a pose that determine a rigid alignment.


@dataclass(frozen=True)
class OnlineEvaluatorParameters:
    """Window lengths and rates of `OnlineEvaluator`."""

    # The duration of the pose buffer. Assumed: exceeds the fix window plus the clock search.
    pose_buffer_duration_ns: int = 300 * 10**9
    # The number of latest errors that the statistics cover. Assumed.
    error_window_length: int = 10_000
    # The number of latest fixes for alignment and pose validation. Assumed: odometry drifts little in their 30 s.
    fix_window_length: int = 300
    # The most fixes of that window that one alignment uses. Assumed: bounds the run time.
    max_alignment_fix_count: int = 150
    # The shortest interval between two pose validations. Assumed.
    min_validation_period_s: float = 1.0
    # The largest fraction of one core that pose validation uses. Assumed.
    max_validation_cpu_fraction: float = 0.05
    # The fraction of its value during a pose error to which the median error must fall to clear it. Assumed.
    recovery_error_ratio: float = 0.5


ONLINE_EVALUATOR_PARAMETERS = OnlineEvaluatorParameters()


@dataclass(frozen=True)
class ErrorStatistics:
    """Statistics of the errors of the latest `count` valid fixes. The field names are those of Score.msg."""

    count: int
    p50_m: float
    p90_m: float
    rmse_m: float
    angle_p90_rad: float


class ScoredFix(NamedTuple):
    """A fix with its absolute errors."""

    fix: Fix
    error_m: float  # horizontal
    angle_error_rad: float


class _PendingFix(NamedTuple):
    fix: Fix
    arrival_time_s: float


class _MatchedFix(NamedTuple):
    fix: Fix
    base_pose: FloatArray  # [3] at the fix's stamp, in the poses' frame


class _AlignmentPair(NamedTuple):
    fix: Fix
    antenna_m: FloatArray  # [2] at the fix's stamp, in the poses' frame


class OnlineEvaluator:
    """Scores fixes against one stream of poses of the robot's base in `frame`. `has_drift` means odometry.

    The metric is accuracy if `site` gives the gNB's pose in that frame. Otherwise the trajectory is first aligned
    with the latest fixes, and the metric is only their consistency.
    """

    def __init__(self, site: Site, frame: str, has_drift: bool) -> None:
        parameters = ONLINE_EVALUATOR_PARAMETERS
        self.frame = frame
        self.has_drift = has_drift
        self.is_accuracy_metric = not has_drift  # false from the first fix that needs an alignment
        self.unscored_count = 0  # valid fixes that had no pose, or too few predecessors for an alignment
        self.pose_error_message = ""  # why the poses disagree with the fixes; no score is returned while it is set

        self._site = site
        self._pose_buffer = PoseBuffer(is_odometry=False, duration_ns=parameters.pose_buffer_duration_ns)
        self._pending_fixes: list[_PendingFix] = []
        self._alignment_pairs: dict[str, deque[_AlignmentPair]] = defaultdict(
            lambda: deque(maxlen=parameters.fix_window_length)
        )

        self._position_errors_m = np.empty(parameters.error_window_length)  # ring buffer
        self._angle_errors_rad = np.empty(parameters.error_window_length)  # ring buffer
        self._scored_count = 0

        self._validation_fixes: deque[Fix] = deque(maxlen=parameters.fix_window_length)
        self._next_validation_s = -math.inf
        self._error_at_last_fault_m = 0.0  # the median position error when validation last failed

    def add_pose(self, stamp_ns: int, base_pose: FloatArray) -> None:
        """Add `base_pose`, [3], at `stamp_ns`.

        A jump in time or position, as from a looping bag or an odometry reset, restarts the alignment.
        """
        previous_reset_count = self._pose_buffer.reset_count
        has_time_rewound = self._pose_buffer.add_pose(stamp_ns, base_pose)
        if has_time_rewound or self._pose_buffer.reset_count > previous_reset_count:
            self._alignment_pairs.clear()

    def add_fix(self, fix: Fix, now_s: float) -> None:
        """Queue `fix`, which must be valid and have a position. `now_s` is a monotonic time, for its timeout."""
        self._pending_fixes.append(_PendingFix(fix, now_s))
        if not self._validation_fixes or _is_new_measurement(fix, self._validation_fixes[-1]):
            self._validation_fixes.append(fix)

    def score_pending_fixes(self, now_s: float) -> list[ScoredFix]:
        """Score the queued fixes whose poses have arrived by `now_s`, and validate the poses periodically.

        The result is empty while `pose_error_message` is set.
        """
        matches_by_gnb: dict[str, list[_MatchedFix]] = defaultdict(list)
        for match in self._match_pending_fixes(now_s):
            matches_by_gnb[match.fix.gnb].append(match)

        scored_fixes = []
        for gnb, matches in matches_by_gnb.items():
            true_positions_m = self._compute_true_positions(gnb, matches)
            if true_positions_m is None:
                self.unscored_count += len(matches)
                continue
            for match, true_position_m in zip(matches, true_positions_m, strict=True):
                scored_fixes.append(self._record_errors(match.fix, true_position_m))

        if now_s > self._next_validation_s and self._validation_fixes and self._pose_buffer.latest_sample:
            parameters = ONLINE_EVALUATOR_PARAMETERS
            start_cpu_s = time.process_time()
            self._validate_poses()
            cpu_limited_period_s = (time.process_time() - start_cpu_s) / parameters.max_validation_cpu_fraction
            self._next_validation_s = now_s + max(parameters.min_validation_period_s, cpu_limited_period_s)
        return [] if self.pose_error_message else scored_fixes

    def compute_statistics(self) -> ErrorStatistics | None:
        """Compute the statistics of the latest errors; None if there are none or `pose_error_message` is set."""
        if self.pose_error_message or not self._scored_count:
            return None
        position_errors_m = self._position_errors_m[: self._scored_count]
        p50_m, p90_m = np.percentile(position_errors_m, [50, 90]).tolist()
        return ErrorStatistics(
            count=len(position_errors_m),
            p50_m=p50_m,
            p90_m=p90_m,
            rmse_m=math.sqrt(np.mean(position_errors_m**2)),
            angle_p90_rad=float(np.percentile(self._angle_errors_rad[: self._scored_count], 90)),
        )

    def _match_pending_fixes(self, now_s: float) -> list[_MatchedFix]:
        """Dequeue the fixes whose poses can be interpolated, and drop those that have timed out by `now_s`."""
        if not self._pending_fixes:
            return []
        stamp_ns = np.array([pending.fix.stamp_ns for pending in self._pending_fixes])
        base_poses = self._pose_buffer.to_trajectory().interpolate_pose(stamp_ns)

        matches = []
        still_pending = []
        for pending, base_pose in zip(self._pending_fixes, base_poses, strict=True):
            if not math.isnan(base_pose[0]):
                matches.append(_MatchedFix(pending.fix, base_pose))
            elif now_s - pending.arrival_time_s < POSE_WAIT_TIMEOUT_S:
                still_pending.append(pending)
            else:
                self.unscored_count += 1
        self._pending_fixes = still_pending
        return matches

    def _compute_true_positions(self, gnb: str, matches: list[_MatchedFix]) -> FloatArray | None:
        """Compute the antenna positions, [n, 2], of `matches` in the frame of `gnb`.

        If the gNB's pose is unknown, add them to the alignment window, and return None while that has too few pairs.
        """
        first_fix = matches[0].fix
        antenna_in_base = np.array(self._site.get_robot(first_fix.ue_id).antenna_in_base)
        antenna_m = transform_points(np.array([match.base_pose for match in matches]), antenna_in_base)
        gnb_pose = self._get_gnb_pose(gnb)
        if gnb_pose is not None:
            return transform_points(invert_pose(gnb_pose), antenna_m)

        self.is_accuracy_metric = False
        pairs = self._alignment_pairs[gnb]
        for match, position_m in zip(matches, antenna_m, strict=True):
            if not pairs or _is_new_measurement(match.fix, pairs[-1].fix):
                pairs.append(_AlignmentPair(match.fix, position_m))
        if len(pairs) < MIN_ALIGNMENT_PAIR_COUNT:
            return None
        return transform_points(_estimate_frame_in_gnb(pairs, self._get_mounting(first_fix)), antenna_m)

    def _record_errors(self, fix: Fix, true_position_m: FloatArray) -> ScoredFix:
        """Compute the errors of `fix` against `true_position_m`, [2] in the gNB frame, and add them to the window."""
        true_angle_rad, _ = self._get_mounting(fix).compute_angle_and_range(true_position_m)
        error_m = math.dist(fix.position_m[:2], true_position_m)
        angle_error_rad = abs(fix.angle_rad - float(true_angle_rad))
        index = self._scored_count % ONLINE_EVALUATOR_PARAMETERS.error_window_length
        self._position_errors_m[index] = error_m
        self._angle_errors_rad[index] = angle_error_rad
        self._scored_count += 1
        return ScoredFix(fix, error_m, angle_error_rad)

    def _validate_poses(self) -> None:
        """Set or clear `pose_error_message` by comparing the poses with the fixes of the latest fix's gNB.

        A pose error is a wrong unit, axis, clock or frame. It is undetectable at a standstill, so it clears only once
        the position errors have fallen too. Clearing it restarts the statistics.
        """
        latest_fix = self._validation_fixes[-1]
        reported = ReportedTrajectory(
            "the odometry" if self.has_drift else "the reference",
            self._pose_buffer.to_trajectory(),
            antenna_in_base=np.array(self._site.get_robot(latest_fix.ue_id).antenna_in_base),
            gnb_pose=self._get_gnb_pose(latest_fix.gnb),
            has_drift=self.has_drift,
        )
        fixes = [fix for fix in self._validation_fixes if fix.gnb == latest_fix.gnb]
        clock_offset_s = self._site.gnbs.get(latest_fix.gnb, Gnb()).clock_offset_s
        message = diagnose_pose_error(fixes, self._get_mounting(latest_fix), reported, clock_offset_s=clock_offset_s)

        median_error_m = self._compute_recent_median_error()
        recovery_error_m = ONLINE_EVALUATOR_PARAMETERS.recovery_error_ratio * self._error_at_last_fault_m
        if message:
            self.pose_error_message = self.pose_error_message or str(message)
            self._error_at_last_fault_m = median_error_m
        elif self.pose_error_message and median_error_m < recovery_error_m:
            self.pose_error_message = ""
            self._scored_count = 0

    def _compute_recent_median_error(self) -> float:
        """Compute the median position error in metres of the latest `fix_window_length` fixes; infinite without any."""
        if not self._scored_count:
            return math.inf
        parameters = ONLINE_EVALUATOR_PARAMETERS
        start = max(self._scored_count - parameters.fix_window_length, 0)
        indices = np.arange(start, self._scored_count) % parameters.error_window_length
        return float(np.median(self._position_errors_m[indices]))

    def _get_mounting(self, fix: Fix) -> Mounting:
        """Return the site file's mounting for `fix`, or else a level one at the height of its position."""
        mounting = self._site.get_mounting(fix.gnb, fix.ue_id) if fix.gnb in self._site.gnbs else None
        return mounting or Mounting(float(fix.position_m[2]))

    def _get_gnb_pose(self, gnb: str) -> FloatArray | None:
        """Return the pose, [3], of `gnb` in the poses' frame; None if that is unknown or the frame drifts."""
        return None if self.has_drift else find_gnb_pose_in_frame(self._site, gnb, self.frame)


def _is_new_measurement(fix: Fix, previous_fix: Fix) -> bool:
    """Return whether `fix` is far enough in time from `previous_fix` to add information to a window of fixes."""
    return abs(fix.stamp_ns - previous_fix.stamp_ns) > MIN_MEASUREMENT_PERIOD_NS


def _estimate_frame_in_gnb(pairs: deque[_AlignmentPair], mounting: Mounting) -> FloatArray:
    """Estimate the pose, [3], of the poses' frame in the gNB frame, by rigid alignment of `pairs` at `mounting`."""
    fixes = [pair.fix for pair in pairs]
    # The measurements are recomputed from the positions, which include the gNB's tilt and roll even if this site file
    # lacks them.
    measurements = replace(
        build_measurements(fixes, GnbMeasurementModel(mounting)),
        value=mounting.predict_measurement(np.array([fix.position_m[:2] for fix in fixes])),
    )
    antenna_m = np.array([pair.antenna_m for pair in pairs])
    pose, _ = estimate_rigid_alignment(measurements, antenna_m, ONLINE_EVALUATOR_PARAMETERS.max_alignment_fix_count)
    return pose
