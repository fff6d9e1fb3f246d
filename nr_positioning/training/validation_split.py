"""Divides the route into segments, of which some are held out of training to validate the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, IntArray
from nr_positioning.training.sequences import TrainingSequence


@dataclass(frozen=True)
class ValidationSplitParameters:
    """Settings of `split_sequences`."""

    segment_count: int = 40  # Each run is divided into about this many segments. Assumed.
    min_segment_length: int = 25  # In snapshots of each gNB. Assumed.
    held_out_period: int = 4  # One in this many segments is held out, starting with the second. Assumed.


PARAMETERS = ValidationSplitParameters()


class SplitSequence(NamedTuple):
    """A labelled sequence, and the segment of each of its snapshots."""

    sequence: TrainingSequence
    segment_index: IntArray  # [snapshots]

    @property
    def is_held_out(self) -> BoolArray:
        """The mask of the held-out snapshots, [snapshots]. With one segment, there are none."""
        return np.asarray(self.segment_index % PARAMETERS.held_out_period == 1)


def split_sequences(sequences: Sequence[TrainingSequence]) -> list[list[SplitSequence]]:
    """Group the labelled `sequences` into runs, and divide each run into segments that all its gNBs share.

    A run has the sequences that different gNBs recorded of one UE at the same time. Whole segments are held out because
    consecutive snapshots are nearly identical.
    """
    runs: list[list[TrainingSequence]] = []
    for sequence in sequences:
        matching_run = next((run for run in runs if _belongs_to_run(sequence, run)), None)
        if matching_run:
            matching_run.append(sequence)
        else:
            runs.append([sequence])
    return [_split_run(run) for run in runs]


def _belongs_to_run(sequence: TrainingSequence, run: list[TrainingSequence]) -> bool:
    """Return whether `sequence` is of the UE of `run`, overlaps it in time, and is from a gNB that it lacks."""
    is_same_ue = sequence.template_snapshot.ue_id == run[0].template_snapshot.ue_id
    run_stamp_ns = np.concatenate([member.stamp_ns for member in run])
    has_overlap = sequence.stamp_ns.min() <= run_stamp_ns.max() and run_stamp_ns.min() <= sequence.stamp_ns.max()
    return is_same_ue and bool(has_overlap) and all(member.gnb != sequence.gnb for member in run)


def _split_run(run: list[TrainingSequence]) -> list[SplitSequence]:
    """Divide the sequences of `run` at the same times, into segments with equally many snapshots.

    All snapshots with the same label join the segment of the first, so that a static position is held out as a whole.
    """
    stamp_ns = np.concatenate([sequence.stamp_ns for sequence in run])
    rank = np.argsort(np.argsort(stamp_ns, kind="stable"))
    segment_length = max(len(rank) // PARAMETERS.segment_count, PARAMETERS.min_segment_length * len(run))
    segment_indices = np.split(rank // segment_length, np.cumsum([len(sequence) for sequence in run])[:-1])

    splits = []
    for sequence, segment_index in zip(run, segment_indices, strict=True):
        labels = np.asarray(sequence.position_m) @ [1, 1j]
        _, first_indices, label_indices = np.unique(labels, return_index=True, return_inverse=True)
        splits.append(SplitSequence(sequence, segment_index[first_indices[label_indices]]))
    return splits
