"""Grouping of recording segments into runs of one robot, and merging of their CSI."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.recording import Recording
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.recordings.segment import RecordingSegment

_SPAN_QUANTILES = (0.01, 0.99)  # Assumed: at most 1% of the stamps at either end are outliers


class _TimeSpan(NamedTuple):
    start_ns: int
    end_ns: int


class _SnapshotLocation(NamedTuple):
    stamp_ns: int
    recording: Recording
    row_index: int


_UNBOUNDED_SPAN = _TimeSpan(0, 2**62)  # contains every ROS stamp


def group_segments(segments: Sequence[RecordingSegment]) -> list[list[RecordingSegment]]:
    """Group the `segments` that overlap in time and do not conflict. Groups and members keep the input order.

    A segment without CSI joins every group that it overlaps. If it overlaps none, it joins the nearest, so that the
    clock validation of that group reports the offset.
    """
    clock_offsets_s = (gnb.clock_offset_s for segment in segments for gnb in segment.site.gnbs.values())
    fallback_offset_s = max(clock_offsets_s, key=abs, default=0)
    spans = {segment: _compute_time_span(segment, fallback_offset_s) for segment in segments}
    pose_spans = {segment: _compute_pose_span(segment) for segment in segments}

    def compute_segment_gap_ns(first: RecordingSegment, second: RecordingSegment) -> int:
        """Return the time between `first` and `second`. After a handover, only the poses of two gNBs overlap."""
        gap_ns = _compute_gap_ns(spans[first], spans[second])
        first_span = pose_spans[first]
        second_span = pose_spans[second]
        if not (first.recording and second.recording) or first.recording.gnb == second.recording.gnb:
            return gap_ns
        if first.path == second.path:
            return min(gap_ns, 0)
        return min(gap_ns, _compute_gap_ns(first_span, second_span)) if first_span and second_span else gap_ns

    groups: list[list[RecordingSegment]] = []
    for segment in sorted(segments, key=lambda segment: segment.recording is None):  # those with CSI first
        gaps_ns = [min(compute_segment_gap_ns(segment, member) for member in group) for group in groups]
        nearest_gap_ns = min(gaps_ns, default=0)  # negative for an overlap
        max_gap_ns = 0 if segment.recording else max(nearest_gap_ns, 0)
        merged_group = [segment]
        separate_groups = []
        for group, gap_ns in zip(groups, gaps_ns, strict=True):
            if gap_ns > max_gap_ns:
                separate_groups.append(group)
            elif any(_are_conflicting(a.recording, b.recording) for a, b in product(merged_group, group)):
                # Conflicting groups stay separate, but each of them gets a segment that has no CSI.
                separate_groups.append(group if segment.recording else [*group, segment])
            else:
                merged_group += group
        groups = [*separate_groups, merged_group]

    groups = [sorted(group, key=segments.index) for group in groups]
    return sorted(groups, key=lambda group: segments.index(group[0]))


def merge_recordings(recordings: Sequence[Recording]) -> Recording:
    """Merge `recordings` that continue or repeat the CSI of one gNB into one with each stamp once.

    Per-snapshot ground truth is retained if all have it. The other fields are those of the first recording.
    """
    if len(recordings) == 1:
        return recordings[0]
    location_streams = (
        [_SnapshotLocation(stamp_ns, recording, row) for row, stamp_ns in enumerate(_get_stamps(recording).tolist())]
        for recording in recordings
    )
    locations = list(_merge_by_stamp(location_streams))

    def merge_ground_truth(field_name: str) -> FloatArray | None:
        """Return the array `field_name` in the merged order, or None if any recording lacks it."""
        if any(getattr(recording, field_name) is None for recording in recordings):
            return None
        return np.array([getattr(location.recording, field_name)[location.row_index] for location in locations])

    def read_merged_snapshots() -> Iterator[Snapshot]:
        """Stream the snapshots of all `recordings` in time order, with each stamp once."""
        return _merge_by_stamp(recording.read_raw_snapshots() for recording in recordings)

    return replace(
        recordings[0],
        read_raw_snapshots=read_merged_snapshots,
        snapshot_count=len(locations),
        position_m=merge_ground_truth("position_m"),
        angle_rad=merge_ground_truth("angle_rad"),
        raw_stamp_ns=np.array([location.stamp_ns for location in locations]),
    )


def _compute_time_span(segment: RecordingSegment, fallback_offset_s: float) -> _TimeSpan:
    """Return the span of `segment` on the robot's clock; unbounded if it holds only static transforms.

    The span lies between the _SPAN_QUANTILES of the CSI's stamps or, without CSI, of the poses' stamps.
    `fallback_offset_s` is the clock offset of a gNB that the segment's site does not list.
    """
    recording = segment.recording
    if recording is None:
        return _compute_pose_span(segment) or _UNBOUNDED_SPAN
    gnb = segment.site.gnbs.get(recording.gnb)
    clock_offset_s = gnb.clock_offset_s if gnb else fallback_offset_s
    return _compute_stamp_span(_get_stamps(recording) + round(clock_offset_s * 1e9))


def _compute_pose_span(segment: RecordingSegment) -> _TimeSpan | None:
    """Return the span of the poses of the bag `segment`, or of an exchange file's odometry; None without any."""
    source = segment.poses or (segment.recording and segment.recording.odometry)
    return _compute_stamp_span(source.stamp_ns) if source and len(source.stamp_ns) else None


def _compute_stamp_span(stamp_ns: IntArray) -> _TimeSpan:
    """Return the span between the _SPAN_QUANTILES of `stamp_ns`."""
    return _TimeSpan(*np.quantile(stamp_ns, _SPAN_QUANTILES, method="nearest").tolist())


def _compute_gap_ns(first: _TimeSpan, second: _TimeSpan) -> int:
    """Return the time between the spans `first` and `second`, which is negative if they overlap."""
    return max(first.start_ns - second.end_ns, second.start_ns - first.end_ns)


def _are_conflicting(first: Recording | None, second: Recording | None) -> bool:
    """Return whether `first` and `second` are of different UEs, or hold different CSI of one gNB for the same time.

    The CSI differs if the time spans overlap without a common stamp, or the samples at the first common stamp differ.
    That is the case for two simulations, whose clocks start at the same stamp.
    """
    if not (first and second):
        return False
    if first.ue_id and second.ue_id and first.ue_id != second.ue_id:
        return True
    first_ns = _get_stamps(first)
    second_ns = _get_stamps(second)
    if first.gnb != second.gnb or first_ns.max() < second_ns.min() or second_ns.max() < first_ns.min():
        return False
    common_ns = np.intersect1d(first_ns, second_ns)
    if not len(common_ns):
        return True
    return not np.array_equal(_read_csi(first, common_ns[0]), _read_csi(second, common_ns[0]), equal_nan=True)


def _read_csi(recording: Recording, stamp_ns: int) -> ComplexArray:
    """Return the CSI, [antennas, tones], of the first snapshot of `recording` with the raw stamp `stamp_ns`."""
    return next(snapshot.csi for snapshot in recording.read_raw_snapshots() if snapshot.stamp_ns == stamp_ns)


def _merge_by_stamp[Item](streams: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Merge `streams`, each sorted by its items' `stamp_ns`, and yield only the first item with each stamp."""
    get_stamp_ns: Callable[[Item], int] = attrgetter("stamp_ns")
    return (next(duplicates) for _, duplicates in groupby(heapq.merge(*streams, key=get_stamp_ns), get_stamp_ns))


def _get_stamps(recording: Recording) -> IntArray:
    """Return the stamps of `recording` in ns on the gNB's clock, [snapshots], which every segment provides."""
    assert recording.raw_stamp_ns is not None
    return recording.raw_stamp_ns
