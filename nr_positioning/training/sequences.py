"""Reads recordings into memory for training, as a bounded number of snapshots that are averaged into sub-bands."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
from tqdm import tqdm

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.errors import ConfigurationError, FitError, RecordingError
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.core.recording import Recording
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths, extract_reflections
from nr_positioning.estimation.frontend.repeat_detector import RepeatDetector
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import REASON_BY_ERROR_CODE, SubbandExtractor, Subbands
from nr_positioning.estimation.model.model import GnbModel, PretrainedModel
from nr_positioning.estimation.model.multipath_map import FingerprintSamples
from nr_positioning.estimation.pipeline import EstimationPipeline

# The limits and sizes for reading recordings. All are assumed.
MAX_SNAPSHOT_COUNT = 20_000  # in all recordings of one gNB; longer recordings are decimated to bound the memory
MIN_SNAPSHOT_COUNT = 100  # usable snapshots in a recording
SNAPSHOT_BATCH_SIZE = 256
FRONT_END_CACHE_SIZE = 8  # distinct radios in one recording
ANGLE_LABEL_RANGE_M = 100.0  # of the positions that represent angle labels; far enough for any AoA at any height


@dataclass(frozen=True, eq=False)
class TrainingSequence:
    """The usable snapshots of one recording, with their position labels if there are any."""

    recording: Recording
    template_snapshot: Snapshot  # the first well-formed snapshot; the others have a compatible radio and its timing
    mounting: Mounting
    front_end: SubbandExtractor
    subbands: Subbands
    stamp_ns: IntArray  # [snapshots]
    position_m: FloatArray | None  # [snapshots, 2] the antenna in the gNB frame; NaN where unknown
    recorded_timing: Timing
    unusable_fractions: dict[Reason, float]  # of the recording's snapshots that the front end rejected, by reason
    # The labels are AoAs, so `position_m` has an arbitrary range, and `timing` is unknown for any `recorded_timing`.
    has_only_angles: bool = False

    def __len__(self) -> int:
        return len(self.stamp_ns)

    @property
    def gnb(self) -> str:
        """The name of the gNB that measured the snapshots."""
        return self.template_snapshot.gnb

    @property
    def timing(self) -> Timing:
        """The timing mode of all snapshots."""
        return self.template_snapshot.timing

    @property
    def radio(self) -> Radio:
        """The antennas and tones of the template snapshot."""
        return self.front_end.radio

    @property
    def true_measurements(self) -> FloatArray:
        """The direction cosines and slant range (u, v, r) that the labels imply, [snapshots, 3]."""
        assert self.position_m is not None
        return self.mounting.predict_measurement(self.position_m)

    @property
    def is_static_grid(self) -> bool:
        """Whether the labels are separate static positions: most repeat exactly, unlike those of a moving UE."""
        _, counts = np.unique(np.asarray(self.position_m) @ [1, 1j], return_counts=True)
        return bool(np.median(counts) > 1)

    def select_snapshots(self, selection: BoolArray | slice) -> Self:
        """Return the snapshots in `selection`, a mask or a slice."""
        position_m = None if self.position_m is None else self.position_m[selection]
        return replace(
            self, subbands=self.subbands[selection], stamp_ns=self.stamp_ns[selection], position_m=position_m
        )

    def select_labelled(self) -> Self:
        """Return the snapshots that have a finite label."""
        assert self.position_m is not None
        return self.select_snapshots(np.isfinite(self.position_m).all(1))

    def split_into_batches(self) -> list[Self]:
        """Return consecutive subsequences of at most `SNAPSHOT_BATCH_SIZE` snapshots."""
        starts = range(0, len(self), SNAPSHOT_BATCH_SIZE)
        return [self.select_snapshots(slice(start, start + SNAPSHOT_BATCH_SIZE)) for start in starts]

    def apply_chain_calibration(self, source: ArrayCalibration, target: ArrayCalibration) -> Self:
        """Return a copy whose CSI H is converted from the RF chains and delay offset of `source` to those of `target`.

        With the chains' responses c: H ← H ⊙ conj(c_source) ⊙ c_target.
        """
        offset_hz = self.front_end.subband_offset_hz
        response_ratio = source.compute_chain_response(offset_hz).conj() * target.compute_chain_response(offset_hz)
        delay_s = self.subbands.coarse_delay_s + target.delay_offset_s - source.delay_offset_s
        subbands = replace(self.subbands, csi=self.subbands.csi * response_ratio, coarse_delay_s=delay_s)
        return replace(self, subbands=subbands)

    def create_multipath_estimator(self, calibration: ArrayCalibration | None = None) -> MultipathEstimator:
        """Return an estimator for this radio with `calibration`, or with an ideal array by default."""
        return MultipathEstimator(self.front_end, calibration)

    def estimate_paths(self, calibration: ArrayCalibration | None = None) -> Paths:
        """Estimate the paths of every snapshot with `calibration`, or with an ideal array by default."""
        estimator = self.create_multipath_estimator(calibration)
        return Paths.concatenate([estimator.estimate_paths(batch.subbands) for batch in self.split_into_batches()])

    def build_fingerprint_samples(self, calibration: ArrayCalibration) -> FingerprintSamples:
        """Pair each label with its snapshot's reflections under `calibration`, for the multipath map."""
        reflections = extract_reflections(self.estimate_paths(calibration))
        return FingerprintSamples(np.asarray(self.position_m, np.float32), reflections)

    def build_snapshot_metadata(self, calibration: ArrayCalibration) -> SnapshotMetadata:
        """Repeat the template's timing and mounting for every snapshot, with the delay offset of `calibration`."""
        metadata = SnapshotMetadata.from_snapshots([self.template_snapshot], calibration.delay_offset_s)
        return metadata[np.zeros(len(self), int)]

    def compute_first_path_ranges(self, paths: Paths, calibration: ArrayCalibration) -> FloatArray:
        """Return the first path's slant range in metres, [snapshots], from its delay in `paths`.

        The delay offset is that of `calibration`. The range is NaN if the timing gives no ToA range.
        """
        metadata = self.build_snapshot_metadata(calibration)
        return metadata.compute_range_m(paths.delay_s, self.front_end.delay_period_s)[:, 0]

    def build_snapshots(self) -> list[Snapshot]:
        """Return a copy of `template_snapshot` for each stamp, to pass on the metadata together with `subbands`.

        The raw CSI is not kept in memory, so each copy's `csi` is the template's and must not be used.
        """
        return [replace(self.template_snapshot, stamp_ns=stamp_ns) for stamp_ns in self.stamp_ns.tolist()]

    def compute_fixes(
        self, model: PretrainedModel | GnbModel, calibration: ArrayCalibration | None = None
    ) -> list[Fix]:
        """Locate every snapshot with `model`, without the calibration monitor. `calibration` replaces the model's."""
        pipeline = EstimationPipeline(self.radio, model)
        estimator = self.create_multipath_estimator(calibration) if calibration else None
        return [
            fix
            for batch in self.split_into_batches()
            for fix in pipeline.locate_without_monitoring(batch.build_snapshots(), batch.subbands, estimator)
        ]


def read_training_sequences(recordings: Sequence[Recording], model: PretrainedModel) -> list[TrainingSequence]:
    """Return a sequence for each of `recordings`, decimated equally to at most about `MAX_SNAPSHOT_COUNT` in total.

    Raise `Refusal` unless they have one gNB, timing and radio, which `model` supports.
    """
    stride = max(1, math.ceil(sum(recording.snapshot_count for recording in recordings) / MAX_SNAPSHOT_COUNT))
    sequences = [_read_sequence(recording, model, stride) for recording in recordings]
    sources = {f"gNB {sequence.gnb!r} with {sequence.recorded_timing} timing" for sequence in sequences}
    if len(sources) > 1:
        raise RecordingError(f"the recordings mix {' and '.join(sorted(sources))}: train a model for each")
    if len({sequence.has_only_angles for sequence in sequences}) > 1:
        raise RecordingError("some recordings have only angle_rad as labels, and others have poses: leave out one kind")
    for sequence in sequences:
        if differences := sequences[0].radio.describe_differences(sequence.radio):
            raise RecordingError(
                f"the recordings are of different radios; one has {'; '.join(differences)}: leave it out"
            )
    return sequences


def _read_sequence(recording: Recording, model: PretrainedModel, stride: int) -> TrainingSequence:
    """Read every `stride`-th snapshot of `recording`, whose radio `model` must support.

    Snapshots that are malformed, repeated, rejected by the front end or incompatible with the first are skipped. Raise
    `Refusal` if the recording has fewer than `MIN_SNAPSHOT_COUNT` usable ones.
    """
    mounting = _resolve_mounting(recording)
    get_front_end = lru_cache(maxsize=FRONT_END_CACHE_SIZE)(SubbandExtractor)
    repeat_detector = RepeatDetector()
    template: Snapshot | None = None
    template_front_end: SubbandExtractor | None = None
    all_stamps_ns = array("q")
    usable_indices = []
    usable_subbands = []
    reason_counts: Counter[Reason | None] = Counter()
    snapshots = tqdm(
        recording.iterate_snapshots(), "reading", recording.snapshot_count, unit=" snapshots", disable=None
    )
    for index, snapshot in enumerate(snapshots):
        all_stamps_ns.append(snapshot.stamp_ns)
        if snapshot.radio is None or snapshot.csi.shape != snapshot.radio.shape:
            continue
        is_repeat = repeat_detector.check_repeat(snapshot)  # before decimation, which could skip a repeat's original
        if is_repeat or index % stride != 0:
            continue
        front_end = get_front_end(snapshot.radio)
        if template is None or template_front_end is None:
            model.check_radio(snapshot.radio)
            model.check_delay_period(front_end.delay_period_s, snapshot.timing)
            snapshot.radio.check_mounting(mounting)
            template = replace(snapshot, mounting=mounting)
            template_front_end = front_end
        if snapshot.timing is not template.timing or not _is_compatible(template_front_end, front_end):
            continue
        subbands = front_end.compute_subbands([snapshot.csi])
        reason_counts[REASON_BY_ERROR_CODE[subbands.error_code[0]]] += 1
        if subbands.error_code[0] == 0:
            usable_indices.append(index)
            usable_subbands.append(subbands)

    usable_count = len(usable_indices) * stride  # an estimate of the count before decimation
    if template is None or template_front_end is None or usable_count < MIN_SNAPSHOT_COUNT:
        raise FitError(
            f"only {usable_count} of {len(all_stamps_ns)} snapshots are usable, and {MIN_SNAPSHOT_COUNT} are needed: "
            "drive for longer, or see why with nr-positioning locate"
        )
    true_position_m = recording.compute_true_positions(np.array(all_stamps_ns))
    sequence = TrainingSequence(
        recording=recording,
        template_snapshot=template,
        mounting=mounting,
        front_end=template_front_end,
        subbands=Subbands.concatenate(usable_subbands),
        stamp_ns=np.array(all_stamps_ns)[usable_indices],
        position_m=None if true_position_m is None else true_position_m[usable_indices],
        recorded_timing=template.timing,
        unusable_fractions={reason: count / reason_counts.total() for reason, count in reason_counts.items() if reason},
    )
    if recording.angle_rad is not None and _has_only_angles(recording):
        return _apply_angle_labels(sequence, recording.angle_rad[usable_indices])
    return sequence


def _has_only_angles(recording: Recording) -> bool:
    """Return whether `recording` has true AoAs, and no poses from which positions could be computed."""
    has_poses = any(source is not None for source in (recording.position_m, recording.reference, recording.odometry))
    return recording.angle_rad is not None and not has_poses


def _apply_angle_labels(sequence: TrainingSequence, angle_rad: FloatArray) -> TrainingSequence:
    """Return `sequence` with the labels `angle_rad`, [snapshots], and with unknown timing, so that no fit uses a range.

    Raise `Refusal` for a planar array, whose rows cannot be calibrated without the elevation.
    """
    if sequence.radio.is_planar:
        raise RecordingError(
            "angle_rad does not give the elevation, which the calibration of an array with several rows needs: "
            "give position_m, or keep only one row of antennas"
        )
    return replace(
        sequence,
        template_snapshot=replace(sequence.template_snapshot, timing=Timing.UNKNOWN),
        position_m=sequence.mounting.compute_position(angle_rad, np.full(len(angle_rad), ANGLE_LABEL_RANGE_M)),
        has_only_angles=True,
    )


def _resolve_mounting(recording: Recording) -> Mounting:
    """Return the mounting in the site file of `recording`, or else one from its true positions.

    The latter has no tilt or roll, and `ue_z_m` is the median z of the positions, which are in the gNB frame. Angle
    labels need no heights, and get equal ones. Otherwise raise `Refusal`.
    """
    if mounting := recording.site.get_mounting(recording.gnb, recording.ue_id):
        return mounting
    if recording.position_m is not None:
        return Mounting(ue_z_m=float(np.nanmedian(recording.position_m[:, 2])))
    if _has_only_angles(recording):
        return Mounting(ue_z_m=0.0)
    raise ConfigurationError(
        "labels need the heights of the gNB and of the robot's antenna: give a site file with ", Setting.SITE
    )


def _is_compatible(template_front_end: SubbandExtractor, front_end: SubbandExtractor) -> bool:
    """Return whether `front_end` has the sub-band count of `template_front_end`, and an equivalent radio."""
    if front_end is template_front_end:
        return True
    has_same_size = front_end.subband_count == template_front_end.subband_count
    return has_same_size and not template_front_end.radio.describe_differences(front_end.radio)
