"""The entry points for reading recordings. A file's format is detected from its first bytes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nr_positioning.core.errors import RecordingError, Refusal
from nr_positioning.core.recording import Recording
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.recordings.formats.npz import is_exchange_file, open_exchange_file
from nr_positioning.recordings.grouping import group_segments
from nr_positioning.recordings.recording_group import RecordingGroup
from nr_positioning.recordings.rosbag.bag_reader import METADATA_FILE_NAME, BagReader, is_bag_file, read_magic_bytes
from nr_positioning.recordings.rosbag.csi_selection import MultipleCsiSourcesError
from nr_positioning.recordings.segment import RecordingSegment, read_bag_segment, read_bag_snapshots
from nr_positioning.recordings.selection import DEFAULT_SELECTION, NO_SOURCE, SourceSelection

type FormatOpener = Callable[[Path], Recording | None]  # sets `raw_stamp_ns`; None for a path in another format


def open_recording(
    path: Path | str, site: Site | None = None, selection: SourceSelection = DEFAULT_SELECTION
) -> Recording:
    """Open the CSI of one UE at one gNB in `path`, with its odometry and ground truth.

    `site` replaces the stored site configuration. `selection` chooses among several sources.
    """
    groups = open_recording_groups([Path(path)], site, selection, require_single_gnb=True)
    return groups[0].build_recording(selection)


def open_recording_groups(
    paths: Iterable[Path],
    site: Site | None = None,
    selection: SourceSelection = DEFAULT_SELECTION,
    opener: FormatOpener = lambda _: None,
    require_single_gnb: bool = False,
) -> list[RecordingGroup]:
    """Open `paths`, and return one group for each run of a robot. `site` and `selection` are as in `open_recording`.

    Recordings that overlap in time form one group, as do the gNBs of one bag, in the order of the site file. With
    `require_single_gnb`, a bag with several gNBs is rejected unless `selection` names one. `opener` is tried first
    on each path, and can add a format such as OAI captures.
    """
    paths = list({path.resolve(): path for path in paths}.values())
    loader = _SegmentLoader(site, opener, require_single_gnb, has_single_path=len(paths) == 1)
    segments = [segment for path in paths for segment in loader.load_segments(path, selection)]
    if not any(segment.recording for segment in segments):
        raise RecordingError(
            f"none of {', '.join(map(str, paths))} holds CSI: name the recording of the gNB's host too"
        )
    return [RecordingGroup(group) for group in group_segments(segments)]


def read_snapshots(
    path: Path | str, site: Site | None = None, selection: SourceSelection = DEFAULT_SELECTION
) -> Iterator[Snapshot]:
    """Stream the snapshots of `path` in one pass, with the mounting and clock offset that a Locator needs.

    `site` replaces the stored site configuration. A bag with several UEs or gNBs needs a `selection`; without one,
    the stream ends where the second source appears, and raises a Refusal.
    """
    path = Path(path)
    if bag := _open_if_bag(path):
        site = site or bag.read_site()
        return map(site.configure_snapshot, read_bag_snapshots(bag, selection))
    csi_selection = replace(selection, odometry=NO_SOURCE, reference=NO_SOURCE)
    return open_exchange_file(path, site, csi_selection).iterate_snapshots()


def read_initial_corrections(path: Path) -> str:
    """Return `Recording.read_initial_corrections` of the recording at `path`, without a pass over all of it."""
    bag = _open_if_bag(path)
    return bag.read_initial_corrections() if bag else ""


def is_recording(path: Path) -> bool:
    """Check whether the file `path` belongs to a bag or is an exchange file."""
    magic_bytes = read_magic_bytes(path)
    return path.name == METADATA_FILE_NAME or is_bag_file(magic_bytes) or is_exchange_file(path, magic_bytes)


@dataclass(frozen=True)
class _SegmentLoader:
    """Opens the paths of one call of `open_recording_groups`, whose parameters it holds."""

    site: Site | None
    opener: FormatOpener
    require_single_gnb: bool
    has_single_path: bool  # if false, the selection can refer to another path, and a bag need not hold CSI

    def load_segments(self, path: Path, selection: SourceSelection) -> list[RecordingSegment]:
        """Return the segments of `path` for `selection`, one for each gNB.

        If `path` is one of several and cannot be loaded for the selected gNB, it is loaded with all of its gNBs, since
        it can still supply poses.
        """
        if selection.gnb and not self.has_single_path:
            with suppress(Refusal):
                return [self._load_segment(path, selection)]
            selection = replace(selection, gnb=None)
        return self._load_segment_per_gnb(path, selection)

    def _load_segment_per_gnb(self, path: Path, selection: SourceSelection) -> list[RecordingSegment]:
        """Return a segment for each gNB in `path` that matches `selection`, in the order of the site file."""
        try:
            return [self._load_segment(path, selection)]
        except MultipleCsiSourcesError as error:
            if self.require_single_gnb or not error.gnb_names:
                raise
            segments = {gnb: self._load_segment(path, replace(selection, gnb=gnb)) for gnb in error.gnb_names}
            first_segment = segments[error.gnb_names[0]]
            recording = first_segment.recording
            if recording and (recording.position_m is not None or recording.angle_rad is not None):
                raise  # per-snapshot ground truth is valid in the frame of only one gNB
            ordered_names = dict.fromkeys([*first_segment.site.gnbs, *segments])
            return [segments[gnb] for gnb in ordered_names if gnb in segments]

    def _load_segment(self, path: Path, selection: SourceSelection) -> RecordingSegment:
        """Open `path` in any format. At most one CSI source may match `selection`."""
        if recording := self.opener(path):
            return RecordingSegment(path, recording.site, recording)
        if bag := _open_if_bag(path):
            return read_bag_segment(bag, self.site or bag.read_site(), selection, require_csi=self.has_single_path)

        # A named pose source is in a bag or a TUM file, and replaces the poses of an exchange file.
        file_selection = replace(
            selection,
            csi_topic=selection.csi_topic if self.has_single_path else None,
            odometry=None if selection.odometry is None else NO_SOURCE,
            reference=None if selection.reference is None else NO_SOURCE,
        )
        recording = open_exchange_file(path, self.site, file_selection)
        return RecordingSegment(path, recording.site, recording)


def _open_if_bag(path: Path) -> BagReader | None:
    """Return a reader if `path` is a bag, or None if it is an exchange file. Raise a Refusal for anything else."""
    if not path.exists():
        raise RecordingError(f"{path} does not exist: name a bag's directory, one of its files, or an .npz", path=path)
    if path.is_dir():
        return BagReader(path)
    if path.name == METADATA_FILE_NAME:
        return BagReader(path.parent)
    magic_bytes = read_magic_bytes(path)
    if is_exchange_file(path, magic_bytes):
        return None
    if is_bag_file(magic_bytes):
        return BagReader(path)
    if magic_bytes.startswith(b"#ROSBAG"):
        raise RecordingError(f"{path} is a ROS 1 bag: convert it to a ROS 2 bag with rosbags-convert", path=path)
    if path.suffix == ".raw":
        raise RecordingError(
            f"{path} seems to be an OAI capture: convert it first, with nr-positioning convert", path=path
        )
    if path.suffix == ".trace":
        raise RecordingError(
            f"{path} seems to be an Aerial trace: convert it first, with nr-positioning convert", path=path
        )
    if not magic_bytes:
        raise RecordingError(f"{path} is empty: name a recording", path=path)
    raise RecordingError(f"{path} is neither a bag (.mcap, .db3) nor an .npz or .mat: name a recording", path=path)
