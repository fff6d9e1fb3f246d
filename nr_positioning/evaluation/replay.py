"""Replay of recordings through the same locator and tracker that the live nodes use."""

import heapq
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import RecordingError, Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.recording import Recording
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.locator import Locator
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.site_check import describe_site_mismatch
from nr_positioning.recordings.reader import open_recording_groups, read_initial_corrections, read_snapshots
from nr_positioning.recordings.recording_group import RecordingGroup
from nr_positioning.recordings.selection import NO_SOURCE, SourceSelection

if TYPE_CHECKING:
    from nr_positioning.evaluation.tracker_replay import PoseSampler

_logger = logging.getLogger(__name__)


class FixStream(NamedTuple):
    """A recording, and its fixes in order, which may be computed on demand."""

    recording: Recording
    fixes: Iterable[Fix]


def locate_recordings(
    paths: Sequence[Path],
    locator: Locator,
    site: Site | None,
    selection: SourceSelection,
    use_tracker: bool,
    frame: Literal["gnb", "map"] = "gnb",
) -> Iterator[Fix]:
    """Yield the fix of `locator` for each snapshot that `selection` chooses from the recordings at `paths`.

    `site` replaces the recordings' site file. With `use_tracker`, the fixes are the tracker's. With `frame` "map",
    their positions are in the map and they cover all gNBs of a run; otherwise only the first, whose frame they are in.
    For a single path without either, `read_snapshots` reads only the CSI, in one pass, and raises `Refusal` if
    `selection` matches several gNBs.
    """
    is_in_map = frame == "map"
    if len(paths) == 1 and not use_tracker and not is_in_map:
        if site:
            warn_if_site_differs(locator, site, selection.ue_id)
        if locator.is_site_trained:
            locator.restart_monitors(read_initial_corrections(paths[0]))
        yield from locator.locate_all(_warn_if_heights_unknown(read_snapshots(paths[0], site, selection)))
        return

    if not use_tracker:
        selection = replace(selection, odometry=NO_SOURCE)
    groups = open_recording_groups(paths, site, selection)
    recordings = [group.build_recording(selection) for group in groups]
    require_same_ue_and_gnb(recordings)
    warn_if_site_differs(locator, recordings[0].site, recordings[0].ue_id)
    for group, recording in zip(groups, recordings, strict=True):
        if locator.is_site_trained:
            locator.restart_monitors(recording.read_initial_corrections())
        other_gnb_recordings = open_other_gnb_recordings(group, selection) if use_tracker or is_in_map else []
        streams = [
            FixStream(recording, locator.locate_all(_warn_if_heights_unknown(recording.iterate_snapshots()))),
            *(FixStream(source, locator.locate_all(source.iterate_snapshots())) for source in other_gnb_recordings),
        ]
        if use_tracker:
            is_output = _create_output_filter(streams, is_in_map)
            fixes = _track_and_validate(streams, locator.model, is_output)
        else:
            fixes = _merge_streams(streams)
        if is_in_map:
            yield from _transform_fixes_to_map(fixes, streams, locator.model)
            continue
        if len(group.gnb_names) > 1 and not selection.gnb:
            _logger.warning(
                Message(
                    f"the rows are only those of gNB {recording.gnb!r}, in its frame: give ",
                    Setting.FRAME.with_value("map"),
                    f" for those of {', '.join(group.gnb_names[1:])} too",
                )
            )
        yield from fixes


def warn_if_site_differs(locator: Locator, site: Site, ue_id: str | None) -> None:
    """Log a warning if `locator` uses a site model that `site` does not fit, for the robot `ue_id` or else for all."""
    mismatch = describe_site_mismatch(locator.model, site, None if ue_id is None else [ue_id])
    if mismatch and locator.is_site_trained:
        _logger.warning(mismatch)


def open_other_gnb_recordings(group: RecordingGroup, selection: SourceSelection) -> list[Recording]:
    """Open the recording of each gNB of `group` after the first; none if `selection` names a gNB."""
    if selection.gnb:
        return []
    return [open_recording_for_evaluation(group, replace(selection, gnb=gnb)) for gnb in group.gnb_names[1:]]


def open_recording_for_evaluation(
    group: RecordingGroup, selection: SourceSelection, use_tracker: bool = False
) -> Recording:
    """Open the recording that `selection` chooses from `group`, without its odometry if that is faulty and optional.

    Odometry is optional if there is ground truth, `use_tracker` is false and `selection` does not name it. It then
    serves only as the second source in pose validation.
    """
    try:
        return group.build_recording(selection)
    except Refusal:
        if use_tracker or selection.odometry is not None:
            raise
        recording = group.build_recording(replace(selection, odometry=NO_SOURCE))
        if not has_ground_truth(recording):
            raise
        return recording


def has_ground_truth(recording: Recording) -> bool:
    """Return whether `recording` has true positions, true AoAs or a reference trajectory."""
    return any(source is not None for source in (recording.position_m, recording.angle_rad, recording.reference))


def require_same_ue_and_gnb(recordings: Sequence[Recording]) -> None:
    """Raise `Refusal` unless all `recordings` are of the same UE and the same gNB."""
    sources = {f"UE {recording.ue_id!r} at gNB {recording.gnb!r}" for recording in recordings}
    if len(sources) > 1:
        raise RecordingError(
            f"the recordings are separate drives, of {' and '.join(sorted(sources))}: give one at a time"
        )


def track_streams(
    streams: Sequence[FixStream],
    model: Model,
    pose_sampler: "PoseSampler | None" = None,
    stale_areas_m: dict[str, FloatArray] | None = None,
    is_output: Callable[[Fix], bool] = lambda _: True,
) -> Iterator[Fix]:
    """Return a tracked fix for each fix that `model` computed in `streams`, in order of their stamps.

    The streams are the gNBs of one run, and the first supplies the odometry. For `pose_sampler`, `stale_areas_m` and
    `is_output` see `track_fixes`.
    """
    from nr_positioning.evaluation.tracker_replay import track_fixes  # slow to import

    recording = streams[0].recording
    if recording.odometry is None:
        raise RecordingError(
            Setting.USE_TRACKER,
            " needs odometry, and the recording has none: record it, or name its topic with ",
            Setting.ODOMETRY,
        )
    return track_fixes(
        _merge_streams(streams),
        recording.odometry,
        _merge_sites(streams),
        model,
        pose_sampler,
        stale_areas_m,
        is_output,
    )


def _merge_streams(streams: Sequence[FixStream]) -> Iterator[Fix]:
    """Yield the fixes of `streams` in order of their stamps. The first stream's fix follows simultaneous ones."""
    yield from heapq.merge(*(stream.fixes for stream in [*streams[1:], streams[0]]), key=lambda fix: fix.stamp_ns)


def _merge_sites(streams: Sequence[FixStream]) -> Site:
    """Return the site of the first of `streams`, with the gNBs that only the others' sites list."""
    gnbs = {name: gnb for stream in [*streams[1:], streams[0]] for name, gnb in stream.recording.site.gnbs.items()}
    return replace(streams[0].recording.site, gnbs=gnbs)


def _create_output_filter(streams: Sequence[FixStream], is_in_map: bool) -> Callable[[Fix], bool]:
    """Return the predicate that selects those fixes of `streams` which get a row of tracked output.

    They are the first stream's. If the output `is_in_map`, they include those of a further gNB that are over half a
    period from every fix of an earlier stream, so such a gNB has rows only after a handover.
    """
    if not is_in_map:
        other_gnbs = {stream.recording.gnb for stream in streams[1:]}
        return lambda fix: fix.gnb not in other_gnbs

    from nr_positioning.evaluation.gnb_evaluation import has_stamp_within  # slow to import

    repeated: set[tuple[str, int]] = set()
    for (earlier, _), (later, _) in combinations(streams, 2):
        if earlier.snapshot_count > 1:
            half_period_s = float(np.median(np.diff(earlier.stamp_ns))) / 2e9
            is_repeated = has_stamp_within(later.stamp_ns, earlier.stamp_ns, half_period_s)
            repeated.update((later.gnb, stamp_ns) for stamp_ns in later.stamp_ns[is_repeated].tolist())
    return lambda fix: (fix.gnb, fix.stamp_ns) not in repeated


def _transform_fixes_to_map(fixes: Iterable[Fix], streams: Sequence[FixStream], model: Model) -> Iterator[Fix]:
    """Return the `fixes` of `streams`, transformed to the map frame.

    The fixes of a gNB in `model.excluded_gnbs` are all invalid. They are omitted unless they are of the first stream,
    so that such a gNB needs no pose_in_map.
    """
    site = _merge_sites(streams)
    omitted_gnbs = {stream.recording.gnb for stream in streams[1:]}.intersection(model.excluded_gnbs)
    return (site.transform_fix_to_map(fix) for fix in fixes if fix.gnb not in omitted_gnbs)


def _track_and_validate(streams: Sequence[FixStream], model: Model, is_output: Callable[[Fix], bool]) -> Iterator[Fix]:
    """Yield `track_streams` of `streams`, `model` and `is_output`, then warn if the first stream's poses are wrong.

    With odometry that disagrees with the fixes, the tracker only returns invalid fixes. The warning gives the cause.
    """
    from nr_positioning.evaluation.pose_validation import compute_validation_stride, validate_poses  # slow to import

    recording, fixes = streams[0]
    stride = compute_validation_stride(recording)
    decimated_fixes: list[Fix] = []

    def store_and_forward_fixes() -> Iterator[Fix]:
        """Yield all `fixes`, and append one in every `stride` to `decimated_fixes`."""
        for index, fix in enumerate(fixes):
            if index % stride == 0:
                decimated_fixes.append(fix)
            yield fix

    yield from track_streams(
        [FixStream(recording, store_and_forward_fixes()), *streams[1:]], model, is_output=is_output
    )
    try:
        validate_poses(recording, decimated_fixes, use_tracker=True)
    except Refusal as error:
        _logger.warning(error.message)


def _warn_if_heights_unknown(snapshots: Iterator[Snapshot]) -> Iterator[Snapshot]:
    """Yield `snapshots` unchanged, and log a warning if the first has no mounting."""
    first_snapshot = next(snapshots)
    if first_snapshot.mounting is None:
        _logger.warning(
            Message(
                "the heights of gNB and antenna are unknown, so there are angles but no positions: give ", Setting.SITE
            )
        )
    yield first_snapshot
    yield from snapshots
