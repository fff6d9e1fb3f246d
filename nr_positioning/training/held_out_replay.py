"""Replays the training runs through the calibration monitor and the tracker, and scores their held-out segments.

Both are stateful and need an unbroken stream, so they process each whole run. A multipath map recognizes the snapshots
that it was built from, and would carry that knowledge into the held-out segments. The tracker therefore gets only the
direct path of the other segments.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.site import Gnb, Site
from nr_positioning.estimation.model.model import FrameUncertainty, Model
from nr_positioning.estimation.pipeline import EstimationPipeline
from nr_positioning.evaluation.degraded_poses import find_degraded_poses
from nr_positioning.evaluation.metrics import (
    EstimateCollector,
    Estimates,
    EstimationErrors,
    GroundTruth,
    compute_metrics,
)
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.training.sequences import TrainingSequence
from nr_positioning.training.validation_split import SplitSequence


@dataclass(frozen=True)
class ReplayParameters:
    """Settings of the replay, and of the comparison of two models in it."""

    settling_time_ns: int = 30 * 10**9  # At the start of a run, where poses are not scored. Assumed: time to localize.
    min_restart_gap_ns: int = 10 * 10**9  # A longer gap in the odometry is like a start. Assumed.
    # Between the tracked fixes outside the held-out segments. Assumed: it halves the run time at 10 Hz.
    training_fix_period_ns: int = 400_000_000
    # The loss of a missing or a misleading pose, and the limit of any other's. Assumed: a larger error is as useless.
    max_loss_m: float = 2.0
    max_angle_loss_deg: float = 10.0  # Likewise for an angle. Assumed.
    max_loss_ratio: float = 1.1  # A model is worse than another above this ratio of their mean losses. Assumed.
    # It must also be worse by this much. Assumed: the labels' own error, below which they cannot rank two models.
    min_loss_difference_m: float = 0.05
    significance_level: float = 0.01  # Of the test that it is worse in the segments in general. Assumed.


PARAMETERS = ReplayParameters()


class ReplayRun(NamedTuple):
    """The sequences of one run, with their stamps on the odometry's clock."""

    splits: list[SplitSequence]
    gnbs: Mapping[str, Gnb]  # with the poses that the site file will have
    frame_uncertainties: Mapping[str, FrameUncertainty]  # by gNB, as the site model will have them


@dataclass(frozen=True, eq=False)
class ScoredFixes:
    """Fixes or tracked positions in held-out segments, with their labels."""

    estimates: Estimates
    truth: GroundTruth
    segment_index: IntArray  # [fixes]

    @classmethod
    def from_fixes(cls, fixes: Sequence[Fix], split: SplitSequence, is_scored: BoolArray) -> Self:
        """Pair the `fixes` where `is_scored` with their labels. Both have one entry for each snapshot of `split`."""
        collector = EstimateCollector()
        for fix in fixes:
            collector.add_fix(fix)
        truth = build_ground_truth(split.sequence)
        return cls(collector.get_estimates()[is_scored], truth[is_scored], split.segment_index[is_scored])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join `parts`, of which there must be at least one."""
        return cls(
            Estimates.concatenate([part.estimates for part in parts]),
            GroundTruth.concatenate([part.truth for part in parts]),
            np.concatenate([part.segment_index for part in parts]),
        )

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The result of `compute_metrics`."""
        return compute_metrics(self.estimates, self.truth)

    @cached_property
    def loss_m(self) -> FloatArray:
        """The position errors up to `max_loss_m`, [fixes], with that value for invalid and misleading fixes."""
        errors = EstimationErrors.from_estimates(self.estimates, self.truth)
        return np.minimum(np.where(errors.is_misleading, math.inf, errors.position_m), PARAMETERS.max_loss_m)

    def format_metrics(self) -> str:
        """Return the availability, the p90 error and the misleading fraction of tracked poses as a clause."""
        metrics = self.metrics
        text = f"{metrics['available']:.0%} of the poses available"
        if math.isfinite(metrics["p90_m"]):
            text += f", p90 {metrics['p90_m']:.2f} m"
        if metrics["available"]:
            text += f", {metrics['inside_95']:.0%} inside their 95% ellipse, {metrics['misleading']:.1%} misleading"
        return text

    @cached_property
    def angle_loss_deg(self) -> FloatArray:
        """The angle errors up to `max_angle_loss_deg`, [fixes], with that value for invalid fixes."""
        errors = EstimationErrors.from_estimates(self.estimates, self.truth)
        return np.minimum(errors.angle_deg, PARAMETERS.max_angle_loss_deg)

    def is_worse_than(self, baseline: Self) -> bool:
        """Return whether the mean `loss_m` exceeds that of `baseline` by both limits in `ReplayParameters`."""
        baseline_m = baseline.loss_m.mean()
        limit_m = max(PARAMETERS.max_loss_ratio * baseline_m, baseline_m + PARAMETERS.min_loss_difference_m)
        return bool(self.loss_m.mean() > limit_m)

    def is_significantly_worse_than(self, baseline: Self) -> bool:
        """Return whether either loss exceeds `max_loss_ratio` times that of `baseline`, by a t-test over segments."""
        segments = np.unique(self.segment_index)
        if len(segments) == 1:
            return False
        critical_t = stats.t.isf(PARAMETERS.significance_level, len(segments) - 1)
        for loss, baseline_loss in ((self.loss_m, baseline.loss_m), (self.angle_loss_deg, baseline.angle_loss_deg)):
            excess = loss - PARAMETERS.max_loss_ratio * baseline_loss
            segment_excess = np.array([excess[self.segment_index == index].mean() for index in segments])
            if segment_excess.mean() > critical_t * stats.sem(segment_excess):
                return True
        return False


class ReplayResult(NamedTuple):
    """What one model gives in the held-out segments."""

    single_by_gnb: dict[str, ScoredFixes]  # the locator's fixes
    tracked: ScoredFixes | None  # None unless a run has odometry, position labels and time for the tracker to settle
    degraded_fraction: float  # of the snapshots of `tracked`, with the uncertainty of the frames and the gNBs' poses


def replay_runs(runs: Sequence[ReplayRun], model: Model) -> ReplayResult:
    """Locate and track `runs` with `model`, which must not have been trained on their held-out segments.

    The gNBs of a run are tracked together if all have a pose in the map, and otherwise each alone.
    """
    single_parts: dict[str, list[ScoredFixes]] = {}
    tracked_parts = []
    is_degraded: list[bool] = []
    for run in runs:
        streams = [_FixStream(split, _locate_sequence(split.sequence, model)) for split in run.splits]
        for split, fixes in streams:
            single_parts.setdefault(split.sequence.gnb, []).append(
                ScoredFixes.from_fixes(fixes, split, split.is_held_out)
            )
        streams = [stream for stream in streams if not stream.split.sequence.has_only_angles]
        has_all_poses = all(run.gnbs[stream.split.sequence.gnb].pose_in_map for stream in streams)
        for group in [streams] if has_all_poses else [[stream] for stream in streams]:
            for gnb, part in _track_streams(group, run.gnbs, model).items():
                tracked_parts.append(part)
                frame = run.frame_uncertainties[gnb] if gnb in model.gnb_models else None
                is_degraded += find_degraded_poses(part.estimates, run.gnbs[gnb], frame).tolist()

    single_by_gnb = {gnb: ScoredFixes.concatenate(parts) for gnb, parts in single_parts.items()}
    if not is_degraded:
        return ReplayResult(single_by_gnb, tracked=None, degraded_fraction=math.nan)
    return ReplayResult(single_by_gnb, ScoredFixes.concatenate(tracked_parts), float(np.mean(is_degraded)))


def build_ground_truth(sequence: TrainingSequence) -> GroundTruth:
    """Return the labels of `sequence` as ground truth."""
    position_m = np.asarray(sequence.position_m)
    angle_rad, range_m = sequence.mounting.compute_angle_and_range(position_m)
    return (
        GroundTruth.from_angles(angle_rad) if sequence.has_only_angles else GroundTruth(position_m, angle_rad, range_m)
    )


class _FixStream(NamedTuple):
    """A sequence, and a fix for each of its snapshots."""

    split: SplitSequence
    fixes: list[Fix]


def _locate_sequence(sequence: TrainingSequence, model: Model) -> list[Fix]:
    """Return the fix of `model` for each snapshot of `sequence`, with the calibration monitor, as a locator would."""
    gnb_model = model.gnb_models.get(sequence.gnb, model.pretrained)
    pipeline = EstimationPipeline(sequence.radio, gnb_model, model_id=model.id)
    batches = sequence.split_into_batches()
    return [fix for batch in batches for fix in pipeline.locate_subbands(batch.build_snapshots(), batch.subbands)]


def _track_streams(streams: list[_FixStream], gnbs: Mapping[str, Gnb], model: Model) -> dict[str, ScoredFixes]:
    """Track the `streams` of one run with `gnbs` and `model`, and score them by gNB. Return {} without odometry."""
    odometry = streams[0].split.sequence.recording.odometry if streams else None
    if odometry is None:
        return {}
    streams = [_reduce_training_segments(stream) for stream in streams]
    fixes = [fix for stream in streams for fix in stream.fixes]
    order = np.argsort([fix.stamp_ns for fix in fixes], kind="stable")
    site = _build_site([stream.split.sequence for stream in streams], gnbs)
    sorted_results = list(track_fixes((fixes[index] for index in order), odometry, site, model))
    results = (sorted_results[rank] for rank in np.argsort(order))

    # The robot can have been moved during a long gap in the odometry, so the tracker may settle again after each.
    resume_ns = odometry.stamp_ns[1:][np.diff(odometry.stamp_ns) > PARAMETERS.min_restart_gap_ns]
    start_ns = np.append(resume_ns, fixes[order[0]].stamp_ns)
    scored_by_gnb = {}
    for split, stream_fixes in streams:
        elapsed_ns = split.sequence.stamp_ns[:, None] - start_ns
        is_settling = ((elapsed_ns >= 0) & (elapsed_ns < PARAMETERS.settling_time_ns)).any(1)
        tracked_fixes = list(islice(results, len(stream_fixes)))
        is_scored = split.is_held_out & ~is_settling
        scored_by_gnb[split.sequence.gnb] = ScoredFixes.from_fixes(tracked_fixes, split, is_scored)
    return scored_by_gnb


def _reduce_training_segments(stream: _FixStream) -> _FixStream:
    """Return `stream` with its fixes outside the held-out segments decimated, and without their reflections."""
    sequence, segment_index = stream.split
    is_held_out = stream.split.is_held_out
    is_selected = is_held_out | (np.diff(sequence.stamp_ns // PARAMETERS.training_fix_period_ns, prepend=0) != 0)
    fixes = [
        stream.fixes[index] if is_held_out[index] else _remove_reflections(stream.fixes[index])
        for index in np.flatnonzero(is_selected)
    ]
    return _FixStream(SplitSequence(sequence.select_snapshots(is_selected), segment_index[is_selected]), fixes)


def _remove_reflections(fix: Fix) -> Fix:
    """Return `fix` with an empty list of reflections. Without `paths`, the tracker would use the map's range."""
    return replace(fix, paths=replace(fix.paths, reflections=fix.paths.reflections[:0])) if fix.paths else fix


def _build_site(sequences: list[TrainingSequence], gnbs: Mapping[str, Gnb]) -> Site:
    """Return a site with the robot of `sequences`, and with their entries of `gnbs`.

    The heights come from the sequences' mountings, because a recording with true positions needs no site file.
    """
    first_sequence = sequences[0]
    robot = first_sequence.recording.site.get_robot(first_sequence.template_snapshot.ue_id)
    site_gnbs = {
        sequence.gnb: replace(gnbs[sequence.gnb], height_m=-sequence.mounting.ue_z_m) for sequence in sequences
    }
    return Site(site_gnbs, replace(robot, antenna_height_m=0.0))
