"""Compares the site file's `antenna_in_base` with the smoother's estimate of it, and corrects a wrong one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.site import Site
from nr_positioning.estimation.model.model import PretrainedModel
from nr_positioning.localization.smoother.trajectory_smoother import (
    SmoothingResult,
    extract_smoothing_result,
    smooth_trajectory,
)
from nr_positioning.training.labelling.self_labelling import (
    build_smoother_site,
    fit_trajectory_to_gnb,
    has_sparse_reference,
)
from nr_positioning.training.sequences import TrainingSequence


@dataclass(frozen=True)
class AntennaOffsetParameters:
    """Settings of the check of `antenna_in_base`."""

    max_snapshot_count: int = 1000  # Of a labelled sequence. Assumed: bounds the run time.
    label_std_m: float = 0.1  # Assumed: that of a floor mark.


PARAMETERS = AntennaOffsetParameters()


class AntennaOffset(NamedTuple):
    """The position of one robot's antenna in its base frame. Each array holds x and y in metres."""

    ue_id: str
    stated_m: FloatArray  # in the site file
    estimate_m: FloatArray
    std_m: FloatArray

    @classmethod
    def from_result(cls, sequence: TrainingSequence, result: SmoothingResult) -> Self:
        """Pair the smoother's `result` for `sequence` with the site file of its recording."""
        recording = sequence.recording
        stated_m = np.array(recording.site.get_robot(recording.ue_id).antenna_in_base)
        return cls(recording.ue_id, stated_m, result.antenna_in_base, result.antenna_in_base_std_m)

    @property
    def contradicts_site(self) -> bool:
        """Whether the smoother replaced the stated position."""
        return bool((self.estimate_m != self.stated_m).any())

    def correct_site(self, site: Site, is_only_robot: bool) -> Site:
        """Return `site` with the estimate. Only a robot that `is_only_robot` in the training changes the default."""
        x_m, y_m = self.estimate_m.round(2).tolist()
        robot = replace(site.get_robot(self.ue_id), antenna_in_base=(x_m, y_m))
        if is_only_robot and self.ue_id not in site.fleet:
            return replace(site, robot=robot)
        return replace(site, fleet=site.fleet | {self.ue_id: robot})

    def format_problem(self) -> str:
        """Return a clause on the error in the site file, with the value to write."""
        x_m, y_m = self.estimate_m
        robot_name = repr(self.ue_id) if self.ue_id else "the robot"
        error_m = math.dist(self.estimate_m, self.stated_m)
        return (
            f"the site file's antenna_in_base is {error_m:.2f} m wrong for {robot_name}: use the fitted site file, or "
            f"write antenna_in_base: {{x_m: {x_m:z.2f}, y_m: {y_m:z.2f}}}, which is known to ±{self.std_m.max():.1g} m"
        )


def estimate_labelled_offsets(sequences: Sequence[TrainingSequence], model: PretrainedModel) -> list[AntennaOffset]:
    """Estimate the antenna's position for each robot that has recorded labels in `sequences`, from one sequence.

    True positions are the antenna's, and are compared with the odometry. A reference gives the base's poses, which are
    compared with the fixes of `model`. A sequence that the smoother rejects gives no estimate.
    """
    offsets: dict[str, AntennaOffset] = {}
    for sequence in sorted(sequences, key=len, reverse=True):
        recording = sequence.recording
        if sequence.position_m is None or sequence.is_static_grid or recording.ue_id in offsets:
            continue
        decimated = sequence.select_snapshots(slice(None, None, 1 + len(sequence) // PARAMETERS.max_snapshot_count))
        with suppress(Refusal):
            if recording.position_m is not None and recording.odometry:
                fixes = _convert_labels_to_fixes(decimated.select_labelled())
                graph = smooth_trajectory(fixes, recording.odometry, build_smoother_site(sequence))
            elif recording.position_m is None and recording.reference and not has_sparse_reference(sequence):
                graph = fit_trajectory_to_gnb(decimated, model, recording.reference, has_drift=False).graph
            else:
                continue
            result = extract_smoothing_result(graph, sequence.gnb, decimated.stamp_ns)
            offsets[recording.ue_id] = AntennaOffset.from_result(sequence, result)
    return list(offsets.values())


def select_corrections(offsets: Iterable[AntennaOffset]) -> dict[str, AntennaOffset]:
    """Return each robot's most precise estimate among those of `offsets` that contradict the site file, by UE id."""
    by_precision = sorted(offsets, key=lambda offset: -offset.std_m.max())
    return {offset.ue_id: offset for offset in by_precision if offset.contradicts_site}


def apply_corrections(
    sequences: Sequence[TrainingSequence], corrections: Mapping[str, AntennaOffset]
) -> list[TrainingSequence]:
    """Return `sequences` with all `corrections` in their sites, and with a reference's labels computed again."""
    if not corrections:
        return list(sequences)
    is_only_robot = len({sequence.recording.ue_id for sequence in sequences}) == 1
    corrected_sequences = []
    for sequence in sequences:
        recording = sequence.recording
        for offset in corrections.values():
            recording = replace(recording, site=offset.correct_site(recording.site, is_only_robot))
        position_m = sequence.position_m
        if position_m is not None and recording.position_m is None and recording.reference:
            position_m = recording.compute_true_positions(sequence.stamp_ns)
        corrected_sequences.append(replace(sequence, recording=recording, position_m=position_m))
    return corrected_sequences


def _convert_labels_to_fixes(sequence: TrainingSequence) -> list[Fix]:
    """Return a fix at each label of `sequence`, with `label_std_m` along and across its direction."""
    angles_rad, ranges_m = sequence.mounting.compute_angle_and_range(np.asarray(sequence.position_m))
    return [
        Fix(
            stamp_ns=stamp_ns,
            ue_id=sequence.recording.ue_id,
            gnb=sequence.gnb,
            angle_rad=angle_rad,
            angle_std_rad=PARAMETERS.label_std_m / range_m,
            range_m=range_m,
            range_std_m=PARAMETERS.label_std_m,
            site_trained=True,
        )
        for stamp_ns, angle_rad, range_m in zip(sequence.stamp_ns.tolist(), angles_rad, ranges_m, strict=True)
    ]
