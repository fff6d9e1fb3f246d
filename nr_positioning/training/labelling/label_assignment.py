"""Gives every training sequence validated labels: its ground truth, or else positions from the smoother."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nr_positioning.commissioning.occupancy_map import OccupancyMap
from nr_positioning.core.errors import RecordingError, attribute_errors_to_gnb
from nr_positioning.core.fix import Fix
from nr_positioning.core.messages import Message
from nr_positioning.core.site import Gnb
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.model.model import PretrainedModel
from nr_positioning.evaluation.pose_validation import validate_poses
from nr_positioning.localization.smoother.floor_marks import has_enough_marks
from nr_positioning.localization.smoother.trajectory_smoother import SmoothingResult
from nr_positioning.training.labelling.antenna_offset import (
    AntennaOffset,
    apply_corrections,
    estimate_labelled_offsets,
    select_corrections,
)
from nr_positioning.training.labelling.gnb_placement import Placement
from nr_positioning.training.labelling.label_validation import validate_labels, validate_phase_stability
from nr_positioning.training.labelling.self_labelling import has_sparse_reference, label_sequences
from nr_positioning.training.sequences import TrainingSequence

# The odometry's distances are compared with the labels' over this interval, where those exceed the next value. Assumed:
# far above the error of a label.
DISTANCE_INTERVAL_NS = 3 * 10**9
MIN_COMPARED_DISTANCE_M = 1.0
MAX_DISTANCE_RATIO = 1.5  # Assumed: ten prior standard deviations of the odometry's distance scale.
MAX_POSE_VALIDATION_SNAPSHOT_COUNT = 4000  # of each sequence. Assumed: bounds the run time.
UNREGISTERED_TRUTH_MESSAGE = "the map was not used, since only a run without true positions is fitted to its walls"
MIN_ODOMETRY_OVERLAP = 0.5  # Assumed: the fraction of a sequence's stamps that another's odometry must cover


class SmoothedSequence(NamedTuple):
    """A sequence without ground truth, and the smoother's result for it."""

    sequence: TrainingSequence
    result: SmoothingResult


class LabelAssignment(NamedTuple):
    """The result of `assign_labels`."""

    sequences: list[TrainingSequence]  # all of them, reduced to their labelled snapshots
    smoothing_results: list[SmoothedSequence]
    placement: Placement
    antenna_corrections: list[AntennaOffset]  # which the sites of all those sequences include
    odometry_problems: list[Message]  # of the sequences with ground truth, whose labels do not depend on the odometry


def assign_labels(
    sequences: list[TrainingSequence], model: PretrainedModel, occupancy_map: OccupancyMap | None = None
) -> LabelAssignment:
    """Label `sequences` with the help of the pretrained `model`, and estimate their gNBs' poses in the map.

    Sequences of different gNBs that share their odometry are smoothed together. Such a group is registered to
    `occupancy_map` and to a sparse reference, and a pose that it determines is fixed for later groups. Raise `Refusal`
    if poses or labels contradict the CSI.
    """
    # A reference of floor marks is too sparse to give labels. It is removed from its sequence, which is then labelled
    # from odometry, and it only registers the result to the map.
    references = {
        _remove_reference(sequence) if _has_floor_marks(sequence, sequences) else sequence: sequence.recording.reference
        for sequence in sequences
    }
    sequences = list(references)
    # A wrong antenna offset resembles a clock offset, so it is corrected before the labels are validated.
    offsets = estimate_labelled_offsets(sequences, model)
    odometry_problems = []
    for sequence in apply_corrections(sequences, select_corrections(offsets)):
        stride = 1 + len(sequence) // MAX_POSE_VALIDATION_SNAPSHOT_COUNT
        with attribute_errors_to_gnb(sequence.gnb):
            fixes = sequence.select_snapshots(slice(None, None, stride)).compute_fixes(model)
            validate_poses(sequence.recording, fixes)
            if sequence.position_m is not None:
                validate_labels(sequence)
                odometry_problems += _find_odometry_problems(sequence, fixes)

    results: dict[TrainingSequence, SmoothingResult] = {}
    placement = Placement()
    for sequence in sequences:
        if sequence.position_m is None and sequence not in results:
            group = _select_joint_sequences(sequence, [pending for pending in sequences if pending not in results])
            gnbs = {member.gnb: _get_gnb_prior(member, placement) for member in group}
            marks = references[sequence] if _needs_odometry_labels(sequence) else None
            group_results, group_placement = label_sequences(group, model, gnbs, marks, occupancy_map)
            results |= zip(group, group_results, strict=True)
            placement = placement.merge_placement(group_placement)
        elif (
            sequence.recording.position_m is not None
        ):  # in the gNB frame, so they do not constrain the pose in the map
            gnbs = {sequence.gnb: _get_gnb_prior(sequence, placement)}
            map_problems = (Message(UNREGISTERED_TRUTH_MESSAGE),) if occupancy_map else ()
            placement = placement.merge_placement(Placement(gnbs, map_problems=map_problems))

    corrections = select_corrections([*offsets, *map(AntennaOffset.from_result, results, results.values())])
    corrected = dict(zip(sequences, apply_corrections(sequences, corrections), strict=True))
    smoothing_results = [SmoothedSequence(corrected[sequence], result) for sequence, result in results.items()]
    for sequence, result in results.items():
        corrected[sequence] = replace(corrected[sequence], position_m=result.position_m)
        with attribute_errors_to_gnb(sequence.gnb):
            validate_phase_stability(corrected[sequence])
    return LabelAssignment(
        sequences=[sequence.select_labelled() for sequence in corrected.values()],
        smoothing_results=smoothing_results,
        placement=placement,
        antenna_corrections=list(corrections.values()),
        odometry_problems=odometry_problems,
    )


def _find_odometry_problems(sequence: TrainingSequence, fixes: list[Fix]) -> list[Message]:
    """Return the error in the units, axes or clock of the odometry of `sequence` that its `fixes` show, if any.

    The tracker can exclude such odometry and still have a pose, so its replay does not reliably show the error.
    """
    if sequence.recording.odometry is None:
        return []
    try:
        validate_poses(sequence.recording, fixes, use_tracker=True)
    except RecordingError as error:
        return [error.message]

    # `validate_poses` names a single error, whereas the distances also show a wrong scale together with another error.
    ratio = _compute_distance_ratio(sequence, sequence.recording.odometry)
    if sequence.has_only_angles or 1 / MAX_DISTANCE_RATIO < ratio < MAX_DISTANCE_RATIO:
        return []
    return [Message(f"the odometry's distances are {ratio:.2g} times those of the labels: check the odometry's units")]


def _compute_distance_ratio(sequence: TrainingSequence, odometry: Trajectory) -> float:
    """Return the median ratio of the distances of `odometry` to those of the labels of `sequence`; 1 without motion."""
    assert sequence.position_m is not None
    _, indices = np.unique(sequence.stamp_ns // DISTANCE_INTERVAL_NS, return_index=True)
    label_distance_m = np.linalg.norm(np.diff(sequence.position_m[indices], axis=0), axis=1)
    odometry_position_m = odometry.interpolate_pose(sequence.stamp_ns[indices])[:, :2]
    odometry_distance_m = np.linalg.norm(np.diff(odometry_position_m, axis=0), axis=1)
    is_compared = (label_distance_m > MIN_COMPARED_DISTANCE_M) & np.isfinite(odometry_distance_m)
    if not is_compared.any():
        return 1.0
    return float(np.median(odometry_distance_m[is_compared] / label_distance_m[is_compared]))


def _has_floor_marks(sequence: TrainingSequence, sequences: list[TrainingSequence]) -> bool:
    """Return whether `sequence` needs labels from its odometry, because its reference has only a few positions.

    Too few marks are an error for the registration to report, unless they label some snapshots and another of
    `sequences` has a full reference for the same gNB. Those snapshots then supplement that sequence.
    """
    recording = sequence.recording
    if recording.position_m is not None or recording.odometry is None or recording.reference is None:
        return False
    if not has_sparse_reference(sequence):
        return False
    is_supplement = sequence.position_m is not None and any(
        other.gnb == sequence.gnb and other.position_m is not None and not has_sparse_reference(other)
        for other in sequences
    )
    return has_enough_marks(recording.reference) or not is_supplement


def _remove_reference(sequence: TrainingSequence) -> TrainingSequence:
    """Return `sequence` without its reference, and without the labels that came from it."""
    return replace(sequence, recording=replace(sequence.recording, reference=None), position_m=None)


def _get_gnb_prior(sequence: TrainingSequence, placement: Placement) -> Gnb:
    """Return the gNB of `sequence` as its site file has it, or with the pose that `placement` has fitted as exact."""
    if fitted_gnb := placement.fitted_gnbs.get(sequence.gnb):
        return replace(fitted_gnb, position_std_m=0.0, yaw_std_rad=0.0)
    return sequence.recording.site.get_gnb(sequence.gnb)


def _select_joint_sequences(sequence: TrainingSequence, candidates: list[TrainingSequence]) -> list[TrainingSequence]:
    """Return the sequences to smooth together: `sequence`, and at most one of `candidates` for each other gNB.

    They are of the same robot at the same time, and all need labels from odometry. Otherwise `sequence` is alone.
    """
    odometry = sequence.recording.odometry
    if odometry is None or not _needs_odometry_labels(sequence):
        return [sequence]

    def is_same_run(candidate: TrainingSequence) -> bool:
        """Return whether `candidate` is of the same UE and mostly within the time of the odometry."""
        overlap = np.isfinite(odometry.interpolate_pose(candidate.stamp_ns)[:, 0]).mean()
        is_same_ue = candidate.template_snapshot.ue_id == sequence.template_snapshot.ue_id
        return candidate is sequence or (is_same_ue and bool(overlap > MIN_ODOMETRY_OVERLAP))

    sequence_by_gnb = {
        candidate.gnb: candidate
        for candidate in candidates
        if _needs_odometry_labels(candidate) and is_same_run(candidate)
    }
    sequence_by_gnb[sequence.gnb] = sequence
    return list(sequence_by_gnb.values())


def _needs_odometry_labels(sequence: TrainingSequence) -> bool:
    """Return whether `sequence` has neither true positions nor a reference trajectory."""
    return sequence.position_m is None and sequence.recording.reference is None
