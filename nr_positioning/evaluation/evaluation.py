"""Evaluation of a recording: the estimates of the model, the baselines and the tracker, with their ground truth."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.errors import ConfigurationError, RecordingError, Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.recording import Recording
from nr_positioning.estimation.locator import Locator, Method
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.origin import GnbOrigin
from nr_positioning.evaluation.checkpoints import align_checkpoints
from nr_positioning.evaluation.degraded_poses import find_degraded_poses
from nr_positioning.evaluation.gnb_evaluation import (
    GnbEvaluation,
    add_gnb_pose_uncertainty,
    create_unscored_evaluation,
    evaluate_gnb,
    find_ground_truth_source,
    has_stamp_within,
    select_periodic_stamps,
)
from nr_positioning.evaluation.ground_truth import GroundTruthSource
from nr_positioning.evaluation.link_statistics import LinkStatistics, LinkStatisticsCollector, compute_outage_duration_s
from nr_positioning.evaluation.metrics import EstimateCollector, Estimates, GroundTruth, PoseErrors, compute_metrics
from nr_positioning.evaluation.pose_validation import compute_validation_stride
from nr_positioning.evaluation.recorded_pose import convert_pose_topic_to_estimates
from nr_positioning.evaluation.replay import FixStream, track_streams, warn_if_site_differs
from nr_positioning.evaluation.run_snapshots import RunSnapshots
from nr_positioning.evaluation.tracker_replay import PoseSampler
from nr_positioning.recordings.poses.pose_topic import PoseTopic
from nr_positioning.recordings.selection import NO_SOURCE

TRACKED_METHOD = "tracked"  # the name of the tracker's estimates
BASELINE_METHODS = (Method.FIRST_PATH, Method.MUSIC)
# The period of the tracker's errors against a faster reference. Assumed: bounds the run time.
POSE_SAMPLING_PERIOD_S = 0.1
MIN_HANDOVER_FRACTION = 0.9  # Assumed: if the run has this fraction of all snapshots, one gNB serves at a time.

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Everything that a report shows. The first method and the first gNB are the primary ones.

    The run's snapshots are those of the primary gNB, and during its CSI outages those of the next gNB that has any.
    Their positions are in the primary gNB's frame, and their AoAs and ranges relative to their own gNB.
    """

    stamp_ns: IntArray  # [snapshots] of the run, without the skipped start
    gnb_name: NDArray[np.object_]  # [snapshots] the gNB that received each
    ground_truth: GroundTruth  # at those snapshots
    estimates_by_method: dict[str, Estimates]  # likewise
    is_degraded: BoolArray  # likewise, of the tracker's pose; empty without the tracker
    outage_duration_s: float  # total time without CSI from any gNB
    pose_errors: PoseErrors | None  # of the tracker in the map; None without it, a reference or the gNB's pose
    stale_areas_m: dict[str, FloatArray]  # [areas, 2] by gNB, in its frame: where the tracker found its map stale
    gnb_evaluations: list[GnbEvaluation]
    ground_truth_source: GroundTruthSource | None  # None if there is nothing to score against
    model_id: str
    origins: Mapping[str, GnbOrigin]  # of the model

    @property
    def primary_method(self) -> str:
        """Return the name of the method that the report's summary is about."""
        return next(iter(self.estimates_by_method))

    @property
    def primary_estimates(self) -> Estimates:
        """Return the estimates of the primary method."""
        return self.estimates_by_method[self.primary_method]

    @property
    def primary_gnb(self) -> GnbEvaluation:
        """Return the gNB in whose frame all methods are scored."""
        return self.gnb_evaluations[0]

    @property
    def scored_gnbs(self) -> list[GnbEvaluation]:
        """Return the gNBs that received any of the run's snapshots."""
        return [gnb for gnb in self.gnb_evaluations if gnb.name in self.gnb_name]

    @property
    def has_handovers(self) -> bool:
        """Return whether several gNBs received the UE, but one at a time."""
        total_count = sum(len(gnb.stamp_ns) for gnb in self.gnb_evaluations)
        return self.has_multiple_gnbs and len(self.stamp_ns) > MIN_HANDOVER_FRACTION * total_count

    @property
    def outage_positions_m(self) -> FloatArray:
        """Return the antenna's true positions, [n, 2] in the primary gNB's frame, while no gNB has CSI."""
        gnb = self.primary_gnb
        has_csi = has_stamp_within(gnb.outage_stamps_ns, self.stamp_ns, gnb.link_statistics.outage_threshold_s)
        return gnb.outage_positions_m[~has_csi]

    @property
    def has_multiple_gnbs(self) -> bool:
        """Return whether more than one gNB received the UE."""
        return len(self.gnb_evaluations) > 1

    @property
    def has_fitted_ground_truth(self) -> bool:
        """Return whether the ground truth is a trajectory that was fitted to the fixes."""
        return self.ground_truth_source is not None and self.ground_truth_source.is_fitted

    @property
    def is_tracked(self) -> bool:
        """Return whether the primary method is the tracker."""
        return self.primary_method == TRACKED_METHOD

    @property
    def is_bearing_only(self) -> bool:
        """Return whether most estimates of the primary method have no measured range."""
        return not self.is_tracked and self.primary_gnb.link_statistics.is_bearing_only

    def compute_elapsed_s(self, stamp_ns: IntArray) -> FloatArray:
        """Convert `stamp_ns` to seconds since the first snapshot of any gNB, including skipped snapshots."""
        start_ns = min(gnb.link_statistics.stamp_ns[0] for gnb in self.gnb_evaluations)
        return np.asarray((stamp_ns - start_ns) / 1e9)

    def compute_method_metrics(self) -> dict[str, dict[str, float]]:
        """Compute the metrics of each method. Only the tracker has `degraded`."""
        metrics = {
            name: compute_metrics(estimates, self.ground_truth) for name, estimates in self.estimates_by_method.items()
        }
        if self.is_tracked:
            metrics[TRACKED_METHOD]["degraded"] = float(self.is_degraded.mean())
        return metrics


def evaluate_recording(
    recording: Recording,
    model_path: Path | None = None,
    method: Method = Method.TRANSFORMER,
    *,
    use_tracker: bool = False,
    skip_s: float = 0.0,
    comparison_topics: Sequence[PoseTopic] = (),
    other_gnb_recordings: Sequence[Recording] = (),
) -> Evaluation:
    """Evaluate `method` and the baselines on `recording`, in one pass over its CSI.

    `model_path` is None for the default model. `use_tracker` adds the tracker as the primary method, and
    `comparison_topics` are scored like methods. The first `skip_s` seconds are processed but not scored.
    `other_gnb_recordings` hold the same run of the UE at further gNBs, simultaneously or after handovers.
    """
    with _suggest_radio_report_on_error():
        source = find_ground_truth_source(recording)
    if comparison_topics and not source:
        raise RecordingError(
            Setting.COMPARISON_TOPICS,
            " needs something to score against: name the ground truth with ",
            Setting.REFERENCE,
        )

    recordings = [recording, *other_gnb_recordings]
    locator = Locator(load_model(model_path), method)
    if locator.is_site_trained:
        locator.restart_monitors(recording.read_initial_corrections())
    warn_if_site_differs(locator, recording.site, recording.ue_id)
    baselines = [baseline for baseline in BASELINE_METHODS if source and baseline != method]
    runners = [_MethodRunner(gnb_recording, locator, baselines, source) for gnb_recording in recordings]
    pose_sampler = _create_pose_sampler(recording) if use_tracker else None
    stale_areas_m = _run_methods(runners, locator, use_tracker, pose_sampler)

    start_ns = _compute_start_stamp([runner.link_statistics.stamp_ns for runner in runners], skip_s)
    with _suggest_radio_report_on_error():
        gnbs = [runners[0].evaluate_gnb(start_ns, use_tracker)]
    gnbs += [_evaluate_secondary_gnb(runner, start_ns) for runner in runners[1:]]

    run = RunSnapshots(gnbs)
    scored_runners = [(runner, gnb) for runner, gnb in zip(runners, gnbs, strict=True) if gnb in run.gnbs]
    estimates_by_gnb = [
        runner.get_estimates(gnb, method, use_tracker, comparison_topics) for runner, gnb in scored_runners
    ]
    is_degraded = np.zeros(0, bool)
    if use_tracker:
        is_degraded = run.join_arrays(
            [runner.find_degraded_poses()[gnb.is_evaluated] for runner, gnb in scored_runners]
        )
    ground_truth = run.join_ground_truth()
    if source and not ground_truth.is_known.any():
        raise RecordingError(
            "the ground truth is known at none of the snapshots: check that the reference covers the time of the CSI, "
            "or name another with ",
            Setting.REFERENCE,
        )
    all_stamps_ns = np.sort(np.concatenate([gnb.link_statistics.stamp_ns for gnb in gnbs]))
    outage_duration_s = compute_outage_duration_s(
        np.diff(all_stamps_ns) / 1e9, gnbs[0].link_statistics.median_period_s, recording.odometry or recording.reference
    )
    return Evaluation(
        stamp_ns=run.join_arrays([gnb.stamp_ns for gnb in run.gnbs]),
        gnb_name=run.join_arrays([np.full(len(gnb.stamp_ns), gnb.name, object) for gnb in run.gnbs]),
        ground_truth=ground_truth,
        estimates_by_method={
            name: run.join_estimates([estimates[name] for estimates in estimates_by_gnb])
            for name in estimates_by_gnb[0]
        },
        is_degraded=is_degraded,
        outage_duration_s=outage_duration_s,
        pose_errors=_compute_pose_errors(pose_sampler, recording, max(start_ns, int(all_stamps_ns[0]))),
        stale_areas_m=stale_areas_m,
        gnb_evaluations=gnbs,
        ground_truth_source=source,
        model_id=locator.model_id,
        origins=locator.model.origins,
    )


def merge_evaluations(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Concatenate the `evaluations` of separate recordings, which must agree in timing and in ground truth source."""
    descriptions = dict.fromkeys(
        f"one with {evaluation.primary_gnb.link_statistics.timing} timing against "
        f"{evaluation.ground_truth_source.value if evaluation.ground_truth_source else 'nothing'}"
        for evaluation in evaluations
    )
    if len(descriptions) > 1:
        raise RecordingError(
            f"the recordings are separate drives, {' and '.join(descriptions)}: evaluate one at a time"
        )

    evaluations_by_gnb: dict[str, list[GnbEvaluation]] = defaultdict(list)
    for evaluation in evaluations:
        for gnb in evaluation.gnb_evaluations:
            evaluations_by_gnb[gnb.name].append(gnb)
    stale_areas_m: dict[str, FloatArray] = {}
    for evaluation in evaluations:
        for name, centres_m in evaluation.stale_areas_m.items():
            stale_areas_m[name] = np.unique(np.vstack([centres_m, stale_areas_m.get(name, centres_m)]), axis=0)
    pose_errors = [evaluation.pose_errors for evaluation in evaluations if evaluation.pose_errors is not None]
    return replace(
        evaluations[0],
        stamp_ns=np.concatenate([evaluation.stamp_ns for evaluation in evaluations]),
        gnb_name=np.concatenate([evaluation.gnb_name for evaluation in evaluations]),
        ground_truth=GroundTruth.concatenate([evaluation.ground_truth for evaluation in evaluations]),
        is_degraded=np.concatenate([evaluation.is_degraded for evaluation in evaluations]),
        outage_duration_s=sum(evaluation.outage_duration_s for evaluation in evaluations),
        pose_errors=PoseErrors.concatenate(pose_errors) if len(pose_errors) == len(evaluations) else None,
        stale_areas_m=stale_areas_m,
        estimates_by_method={
            name: Estimates.concatenate([evaluation.estimates_by_method[name] for evaluation in evaluations])
            for name in evaluations[0].estimates_by_method
        },
        gnb_evaluations=[reduce(GnbEvaluation.concatenate_with, gnbs) for gnbs in evaluations_by_gnb.values()],
    )


@contextmanager
def _suggest_radio_report_on_error() -> Iterator[None]:
    """Append to any `Refusal` from the block the options for a report without scoring, and raise it again."""
    try:
        yield
    except Refusal as error:
        error.append_message(
            ". For a report on the radio alone, give ",
            Setting.REFERENCE.with_value(NO_SOURCE),
            " ",
            Setting.ODOMETRY.with_value(NO_SOURCE),
        )
        raise


class _MethodRunner:
    """Runs `locator` and the `baselines` on one gNB's `recording`, and holds their results for scoring by `source`."""

    def __init__(
        self, recording: Recording, locator: Locator, baselines: Sequence[Method], source: GroundTruthSource | None
    ) -> None:
        self.recording = recording
        self.tracked_collector = EstimateCollector()
        self._locator = locator
        self._baseline_collectors = {Locator(locator.model, baseline): EstimateCollector() for baseline in baselines}
        # Fitting a trajectory needs every fix, whereas validating recorded poses needs only a sample.
        fix_stride = 1 if source and source.is_fitted else compute_validation_stride(recording)
        self._link_collector = LinkStatisticsCollector(recording.gnb, recording.snapshot_count, fix_stride)

    def generate_fixes(self) -> Iterator[Fix]:
        """Yield the fixes of the locator, and collect those of the baselines in the same pass over the recording."""
        recording = self.recording
        snapshots = tqdm(
            recording.iterate_snapshots(), total=recording.snapshot_count, unit=" fixes", disable=None, leave=False
        )
        for batch in self._locator.iterate_batches(snapshots):
            for baseline_locator, collector in self._baseline_collectors.items():
                for fix in baseline_locator.locate_batch(batch):
                    collector.add_fix(fix)
            yield from self._link_collector.locate_batch(self._locator, batch)

    @cached_property
    def link_statistics(self) -> LinkStatistics:
        """The statistics of all fixes, which must have been generated."""
        statistics = self._link_collector.compute_statistics(self.recording.odometry or self.recording.reference)
        return replace(statistics, estimates=add_gnb_pose_uncertainty(statistics.estimates, self.recording))

    def evaluate_gnb(self, start_ns: int, use_tracker: bool) -> GnbEvaluation:
        """Return `evaluate_gnb` of the recording from `start_ns` on, with `use_tracker`."""
        fixes = self._link_collector.decimated_fixes
        return evaluate_gnb(align_checkpoints(self.recording), self.link_statistics, fixes, start_ns, use_tracker)

    def find_degraded_poses(self) -> BoolArray:
        """Return the mask of the tracker's poses that are degraded, with an element for each snapshot."""
        gnb = self.recording.site.get_gnb(self.recording.gnb)
        return find_degraded_poses(self.tracked_collector.get_estimates(), gnb)

    def get_estimates(
        self, gnb: GnbEvaluation, method: Method, use_tracker: bool, comparison_topics: Sequence[PoseTopic]
    ) -> dict[str, Estimates]:
        """Return the estimates of each method at the evaluated snapshots of `gnb`, the primary method first.

        `method` is that of the locator. `use_tracker` and `comparison_topics` add their estimates.
        """
        estimates = {}
        if use_tracker:
            estimates[TRACKED_METHOD] = add_gnb_pose_uncertainty(self.tracked_collector.get_estimates(), self.recording)
        estimates[str(method)] = self.link_statistics.estimates
        for locator, collector in self._baseline_collectors.items():  # the id of a baseline's locator is its name
            estimates[locator.model_id] = add_gnb_pose_uncertainty(collector.get_estimates(), self.recording)
        for topic in comparison_topics:
            estimates[topic.name] = convert_pose_topic_to_estimates(
                topic, self.recording, self.link_statistics.stamp_ns, gnb.pose_in_map
            )
        return {name: method_estimates[gnb.is_evaluated] for name, method_estimates in estimates.items()}


def _create_pose_sampler(recording: Recording) -> PoseSampler | None:
    """Create a sampler for the stamps of the reference of `recording`, at which the tracker's poses are scored.

    Return None without a reference, without odometry, or without the gNB's pose_in_map. The tracker's poses are in the
    reference's frame only if that pose is known.
    """
    reference = recording.reference
    if not (reference and recording.odometry and recording.site.get_gnb(recording.gnb).pose_in_map):
        return None
    is_sampled = select_periodic_stamps(reference.stamp_ns, POSE_SAMPLING_PERIOD_S)
    return PoseSampler(reference.stamp_ns[is_sampled])


def _compute_pose_errors(sampler: PoseSampler | None, recording: Recording, start_ns: int) -> PoseErrors | None:
    """Compare the poses of `sampler` with the reference of `recording`, from `start_ns` to the end of the run."""
    if not (sampler and recording.reference and recording.odometry):
        return None
    end_ns = max(recording.odometry.stamp_ns[-1], recording.stamp_ns.max())
    is_in_run = (sampler.stamp_ns >= start_ns) & (sampler.stamp_ns <= end_ns)
    true_pose = recording.reference.interpolate_pose(sampler.stamp_ns[is_in_run])
    return PoseErrors.from_poses(sampler.pose[is_in_run], true_pose)


def _run_methods(
    runners: Sequence[_MethodRunner], locator: Locator, use_tracker: bool, pose_sampler: PoseSampler | None
) -> dict[str, FloatArray]:
    """Fill the collectors of `runners`. If `use_tracker`, track all fixes of `locator`, and fill `pose_sampler`.

    Return the value of `Evaluation.stale_areas_m`.
    """
    streams = [FixStream(runner.recording, runner.generate_fixes()) for runner in runners]
    if not use_tracker:
        for stream in streams:
            deque(stream.fixes, maxlen=0)  # exhausts the generator
        return {}
    stale_areas_m: dict[str, FloatArray] = {}
    collector_by_gnb = {runner.recording.gnb: runner.tracked_collector for runner in runners}
    for fix in track_streams(streams, locator.model, pose_sampler, stale_areas_m):
        collector_by_gnb[fix.gnb].add_fix(fix)
    return stale_areas_m


def _compute_start_stamp(stamps_by_gnb_ns: Sequence[IntArray], skip_s: float) -> int:
    """Compute the stamp from which snapshots are scored: `skip_s` after the first of `stamps_by_gnb_ns`."""
    if not skip_s:
        return int(np.iinfo(np.int64).min)  # includes stamps before the first
    start_ns = min(int(stamp_ns[0]) for stamp_ns in stamps_by_gnb_ns) + round(skip_s * 1e9)
    all_stamps_ns = np.concatenate(stamps_by_gnb_ns)
    if not (all_stamps_ns >= start_ns).any():
        duration_s = np.ptp(all_stamps_ns) / 1e9
        raise ConfigurationError(
            Setting.SKIP_S.with_value(skip_s), f" leaves nothing of a recording of {duration_s:.1f} s: skip less"
        )
    return start_ns


def _evaluate_secondary_gnb(runner: _MethodRunner, start_ns: int) -> GnbEvaluation:
    """Evaluate the fixes of `runner` from `start_ns` on, or warn and leave them unscored.

    A secondary gNB may have received too little of the trajectory, which must not prevent the report.
    """
    try:
        return runner.evaluate_gnb(start_ns, use_tracker=False)
    except Refusal as error:
        _logger.warning(Message(f"gNB {runner.recording.gnb} is not scored: ", error.message))
        return create_unscored_evaluation(runner.recording, runner.link_statistics, start_ns)
