"""Trains a site model from one or more recordings, with a part for each gNB."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from nr_positioning.commissioning.occupancy_map import OccupancyMap
from nr_positioning.core.errors import ConfigurationError, FitError, Refusal, attribute_errors_to_gnb
from nr_positioning.core.messages import Message
from nr_positioning.core.recording import Recording
from nr_positioning.estimation.model.model import (
    NETWORK_FORMAT_VERSION,
    Architecture,
    FrameUncertainty,
    GnbModel,
    Model,
    PretrainedModel,
)
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.model.site_check import UPRIGHT_ROWS_PROBLEM
from nr_positioning.training.gnb_training import (
    GnbTrainer,
    TrainingOptions,
    convert_to_latest_chains,
    remove_multipath_maps,
)
from nr_positioning.training.held_out_replay import ReplayResult, ReplayRun, replay_runs
from nr_positioning.training.labelling.antenna_offset import AntennaOffset
from nr_positioning.training.labelling.gnb_placement import Placement
from nr_positioning.training.labelling.label_assignment import LabelAssignment, SmoothedSequence, assign_labels
from nr_positioning.training.labelling.label_validation import has_clock_offset
from nr_positioning.training.sequences import TrainingSequence, read_training_sequences
from nr_positioning.training.validation_split import SplitSequence, split_sequences


class Fallback(Enum):
    """What a site model omits, because it would otherwise track worse than the pretrained model."""

    NONE = auto()
    NO_MULTIPATH_MAP = auto()
    CALIBRATION_ONLY = auto()  # neither the multipath map nor fine-tuned networks


@dataclass(frozen=True, eq=False)
class GnbTrainingResult:
    """The outcome of training for one gNB."""

    model: GnbModel  # trained on all snapshots
    sequences: list[TrainingSequence]  # the labelled snapshots
    smoothing_results: list[SmoothedSequence]  # for the sequences without ground truth


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """The outcome of `train_site_model`."""

    gnb_results: dict[str, GnbTrainingResult]  # by gNB name
    excluded_gnbs: dict[str, Message]  # the cause for each gNB that could not be trained
    placement: Placement  # the gNBs' poses in the map
    antenna_corrections: list[AntennaOffset]  # for each robot whose `antenna_in_base` the recordings contradict
    odometry_problems: list[Message]  # as in `LabelAssignment`
    pretrained_replay: ReplayResult
    site_replay: ReplayResult  # of the model that was trained without the held-out segments
    fallback: Fallback

    @property
    def model(self) -> Model:
        """The site model of all gNBs."""
        return Model.from_gnb_models((result.model for result in self.gnb_results.values()), self.excluded_gnbs)


class _Candidate(NamedTuple):
    """A site model from the first pass, and its replay."""

    model: Model
    replay: ReplayResult
    fallback: Fallback


def train_site_model(
    recordings: Sequence[Recording],
    initial_model: Model,
    architecture: Architecture = Architecture.ALIGNED,
    seed: int = 0,
    training_scale: float = 1.0,
    occupancy_map: OccupancyMap | None = None,
) -> TrainingResult:
    """Label `recordings` in frames that are consistent between the gNBs, and then train a site model for each gNB.

    Only the pretrained networks of `initial_model` are used; if their format is old, the default model replaces it.
    `architecture` selects the site's networks, `seed` makes the result reproducible, and `training_scale` multiplies
    the amount of data and the number of steps. The gNBs are registered to the walls of `occupancy_map`. A gNB that
    cannot be trained is excluded, unless that leaves none.
    """
    pretrained = initial_model.pretrained
    if pretrained.network_format_version != NETWORK_FORMAT_VERSION:
        pretrained = load_model().pretrained
    options = TrainingOptions(np.random.default_rng(seed), architecture, training_scale)
    # The matrices are too small for BLAS threads, which busy-wait if the cores are in use.
    with threadpool_limits(1), torch.random.fork_rng():
        torch.manual_seed(seed)
        return _train_all_gnbs(recordings, pretrained, options, occupancy_map)


def _train_all_gnbs(
    recordings: Sequence[Recording],
    pretrained: PretrainedModel,
    options: TrainingOptions,
    occupancy_map: OccupancyMap | None,
) -> TrainingResult:
    """Implement `train_site_model` for `recordings`, the `pretrained` model, `options` and `occupancy_map`."""
    selection = _GnbSelection([recording.gnb for recording in recordings])
    sequences = selection.map_gnbs(
        lambda gnb: _read_sequences([recording for recording in recordings if recording.gnb == gnb], pretrained)
    )
    labels = selection.retry_with_remaining_gnbs(
        lambda: assign_labels([item for gnb in selection.gnbs for item in sequences[gnb]], pretrained, occupancy_map)
    )

    sequences = selection.map_gnbs(
        lambda gnb: convert_to_latest_chains([sequence for sequence in labels.sequences if sequence.gnb == gnb])
    )
    runs = split_sequences([sequence for gnb_sequences in sequences.values() for sequence in gnb_sequences])
    trainers = {
        gnb: GnbTrainer([split for run in runs for split in run if split.sequence.gnb == gnb], pretrained, options)
        for gnb in selection.gnbs
    }
    validation_models = selection.map_gnbs(lambda gnb: trainers[gnb].fit_validation_model())

    runs = [[split for split in run if split.sequence.gnb in selection.gnbs] for run in runs]
    replay_inputs = [_prepare_replay(run, labels) for run in runs if run]
    pretrained_replay = replay_runs(replay_inputs, Model(pretrained))
    candidate = _select_candidate(validation_models, trainers, replay_inputs, pretrained_replay)

    results = {}
    for gnb, validation_model in candidate.model.gnb_models.items():
        smoothing_results = [smoothed for smoothed in labels.smoothing_results if smoothed.sequence.gnb == gnb]
        model = trainers[gnb].fit_final_model(validation_model)
        model = replace(model, frame_uncertainty=_compute_frame_uncertainty(labels, gnb))
        results[gnb] = GnbTrainingResult(model, sequences[gnb], smoothing_results)
    return TrainingResult(
        gnb_results=results,
        excluded_gnbs=selection.causes,
        placement=labels.placement,
        antenna_corrections=labels.antenna_corrections,
        odometry_problems=labels.odometry_problems,
        pretrained_replay=pretrained_replay,
        site_replay=candidate.replay,
        fallback=candidate.fallback,
    )


def _read_sequences(recordings: Sequence[Recording], pretrained: PretrainedModel) -> list[TrainingSequence]:
    """Return `read_training_sequences` of `recordings` and `pretrained`, or raise `Refusal` if u gives no bearing."""
    sequences = read_training_sequences(recordings, pretrained)
    if not all(sequence.mounting.is_bearing_observable for sequence in sequences):
        raise ConfigurationError(
            f"{UPRIGHT_ROWS_PROBLEM}. For a run that is already recorded, convert it to .npz, and rotate its "
            "antenna_position_m likewise"
        )
    return sequences


class _GnbSelection:
    """The gNBs that are still being trained, which are at first all of `gnbs`, and the causes that excluded others."""

    def __init__(self, gnbs: Sequence[str]) -> None:
        self.gnbs = list(dict.fromkeys(gnbs))
        self.causes: dict[str, Message] = {}

    def map_gnbs[T](self, function: Callable[[str], T]) -> dict[str, T]:
        """Return `function` of each gNB's name, and exclude the gNBs for which it raises `Refusal`."""
        results = {}
        for gnb in list(self.gnbs):
            try:
                with attribute_errors_to_gnb(gnb):
                    results[gnb] = function(gnb)
            except Refusal as error:
                self._exclude_gnb(error)
        return results

    def retry_with_remaining_gnbs[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`, which is called again after each `Refusal` that excludes a gNB."""
        while True:
            try:
                return function()
            except Refusal as error:
                self._exclude_gnb(error)

    def _exclude_gnb(self, error: Refusal) -> None:
        """Exclude the gNB that `error` concerns. Raise if it concerns none, or the last one."""
        if error.gnb not in self.gnbs or (len(self.gnbs) == 1 and not self.causes):
            raise error
        self.gnbs.remove(error.gnb)
        self.causes[error.gnb] = error.message
        if not self.gnbs:
            causes = (Message(f"\n{gnb}: ", cause) for gnb, cause in self.causes.items())
            raise FitError("no gNB can be trained.", *causes) from error


def _prepare_replay(run: list[SplitSequence], labels: LabelAssignment) -> ReplayRun:
    """Return `run` with the gNB poses and clock offsets that the site file will have, given the fits in `labels`."""
    smoothing_results = {sequence.recording: result for sequence, result in labels.smoothing_results}
    splits = []
    gnbs = {}
    for sequence, segment_index in run:
        recording = sequence.recording
        smoothing = smoothing_results.get(recording)
        gnbs[sequence.gnb] = labels.placement.fitted_gnbs.get(sequence.gnb, recording.site.get_gnb(sequence.gnb))
        clock_offset_ns = 0
        if smoothing and has_clock_offset(smoothing.clock_offset_s, smoothing.clock_offset_std_s):
            clock_offset_ns = round(smoothing.clock_offset_s * 1e9)
        splits.append(SplitSequence(replace(sequence, stamp_ns=sequence.stamp_ns + clock_offset_ns), segment_index))
    return ReplayRun(splits, gnbs, {gnb: _compute_frame_uncertainty(labels, gnb) for gnb in gnbs})


def _select_candidate(
    models: dict[str, GnbModel], trainers: dict[str, GnbTrainer], runs: list[ReplayRun], baseline: ReplayResult
) -> _Candidate:
    """Replay `runs` with `models`, and omit parts of them while they track worse than the pretrained `baseline`.

    `trainers` fit the error models again after each omission. Return the candidate that tracks best, and raise
    `Refusal` if even that is significantly worse. The paper's architecture is always accepted.
    """
    candidates = []
    for fallback in Fallback:
        model = Model.from_gnb_models(_apply_fallback(models[gnb], trainers[gnb], fallback) for gnb in models)
        replay = replay_runs(runs, model)
        candidate = _Candidate(model, replay, fallback)
        is_paper = any(gnb_model.architecture is Architecture.PAPER for gnb_model in models.values())
        if is_paper or not replay.tracked or not baseline.tracked or not replay.tracked.is_worse_than(baseline.tracked):
            return candidate
        candidates.append((candidate, replay.tracked))

    candidate, tracked = min(candidates, key=lambda item: item[1].loss_m.mean())
    assert baseline.tracked
    if tracked.is_worse_than(baseline.tracked) and tracked.is_significantly_worse_than(baseline.tracked):
        raise FitError(
            "a site model would track worse than the pretrained model on held-out segments of the route, even with "
            f"only its array calibration: {tracked.format_metrics()}, against {baseline.tracked.format_metrics()}. Use "
            "the pretrained model; or drive for longer, and check that the labels are more accurate than its poses"
        )
    return candidate


def _apply_fallback(model: GnbModel, trainer: GnbTrainer, fallback: Fallback) -> GnbModel:
    """Return `model` without the parts that `fallback` omits, and with error models that `trainer` fits to the rest."""
    if fallback is Fallback.NONE:
        return model
    if fallback is Fallback.CALIBRATION_ONLY:
        model = replace(model, networks=model.pretrained_networks)
    return trainer.fit_error_models(remove_multipath_maps(model))


def _compute_frame_uncertainty(labels: LabelAssignment, gnb: str) -> FrameUncertainty:
    """Return the largest uncertainties of the frame among the smoother's results for `gnb` in `labels`."""
    # With a reference trajectory the frame's error cancels, because the gNB's pose is estimated in the same frame.
    odometry_results = [
        result
        for sequence, result in labels.smoothing_results
        if sequence.gnb == gnb and sequence.recording.reference is None
    ]
    return FrameUncertainty(
        rotation_std_rad=max((result.rotation_std_rad for result in odometry_results), default=0.0),
        scale_std=max((result.scale_std for result in odometry_results), default=0.0),
        distortion_std=max((result.distortion_std for result in odometry_results), default=0.0),
    )
