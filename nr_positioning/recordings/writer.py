"""Writing a Recording as an .npz or a bag, without holding its CSI in memory."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.errors import OutputError
from nr_positioning.core.recording import Recording
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.recordings import msg
from nr_positioning.recordings.formats.npz_writer import write_npz
from nr_positioning.recordings.rosbag import serialization
from nr_positioning.recordings.rosbag.bag_writer import BagWriter
from nr_positioning.recordings.rosbag.storage import (
    CALIBRATION_TOPIC,
    TRUE_ANGLE_TOPIC,
    TRUE_POSITION_TOPIC,
    BagMessage,
    BagTopic,
)
from nr_positioning.site_file import dump_site, parse_site

_CSI = BagTopic("/csi", msg.CSI)
_CALIBRATION = BagTopic(CALIBRATION_TOPIC, msg.STRING)
_ODOMETRY = BagTopic("/odom", msg.ODOMETRY)
_REFERENCE = BagTopic("/reference", msg.POSE)
_TRUE_POSITION = BagTopic(TRUE_POSITION_TOPIC, msg.POINT)
_TRUE_ANGLE = BagTopic(TRUE_ANGLE_TOPIC, msg.VECTOR)


def write_recording(recording: Recording, output_path: Path | str, other_gnbs: Sequence[Recording] = ()) -> None:
    """Write `recording` atomically to `output_path`: an .npz if it has that suffix, and otherwise a bag directory.

    `output_path` must not exist, except as an empty directory for a bag. `other_gnbs` are recordings of the same
    run, whose CSI is added to a bag.
    """
    output_path = Path(output_path)
    is_npz = output_path.suffix == ".npz"
    if other_gnbs and is_npz:
        raise OutputError("an .npz holds the CSI of one gNB: leave out .npz, to write a bag")
    is_empty_bag_directory = not is_npz and output_path.is_dir() and not any(output_path.iterdir())
    if output_path.exists() and not is_empty_bag_directory:
        raise OutputError(f"{output_path} exists already: choose another name, or remove it", path=output_path)
    if output_path.suffix in (".mcap", ".db3"):
        raise OutputError(f"a bag is written as a directory: leave out {output_path.suffix}", path=output_path)
    if output_path.suffix == ".mat":
        raise OutputError("a .mat file can be read but not written: name an .npz, or a bag's directory")
    parse_site(dump_site(recording.site), "the recording's site")  # rejects a site that could not be read back

    with write_atomically(output_path) as temporary_path:
        if is_npz:
            write_npz(recording, temporary_path)
        else:
            _write_bag(recording, other_gnbs, temporary_path)


def _write_bag(recording: Recording, other_gnbs: Sequence[Recording], path: Path) -> None:
    """Write the poses and CSI of `recording`, and the CSI of `other_gnbs`, to the bag `path` in time order."""
    frames = recording.site.frames
    odometry_messages = (
        BagMessage(_ODOMETRY, stamp_ns, serialization.serialize_odometry(stamp_ns, pose, frames.odom, frames.base))
        for stamp_ns, pose in _iterate_stamped_poses(recording.odometry)
    )
    reference_messages = (
        BagMessage(_REFERENCE, stamp_ns, serialization.serialize_pose(stamp_ns, pose, frames.map))
        for stamp_ns, pose in _iterate_stamped_poses(recording.reference)
    )
    streams = [odometry_messages, reference_messages, *map(_iterate_csi_messages, (recording, *other_gnbs))]
    if corrections_json := recording.read_initial_corrections():
        log_ns = max(int(recording.stamp_ns[0]), 0)
        streams.append(iter([BagMessage(_CALIBRATION, log_ns, serialization.serialize_string(corrections_json))]))
    with BagWriter(path, recording.site) as bag:
        for topic, log_ns, data in heapq.merge(*streams, key=lambda message: message.log_time_ns):
            bag.write_message(topic.name, topic.msgtype, log_ns, data)


def _iterate_stamped_poses(trajectory: Trajectory | None) -> Iterator[tuple[int, FloatArray]]:
    """Yield the stamp in ns and the pose, [3], of each sample of `trajectory`, if there is one."""
    if trajectory:
        yield from zip(trajectory.stamp_ns.tolist(), trajectory.pose, strict=True)


def _iterate_csi_messages(recording: Recording) -> Iterator[BagMessage]:
    """Yield the CSI and the per-snapshot ground truth of `recording`, with log times on the robot's clock.

    The ground truth precedes its snapshot, so that a truncated bag has it for every snapshot.
    """
    clock_offset_ns = recording.site.get_gnb(recording.gnb).clock_offset_ns
    for index, snapshot in enumerate(recording.read_raw_snapshots()):
        log_ns = max(snapshot.stamp_ns + clock_offset_ns, 0)
        if recording.position_m is not None:
            data = serialization.serialize_point(snapshot.stamp_ns, recording.position_m[index], recording.gnb)
            yield BagMessage(_TRUE_POSITION, log_ns, data)
        if recording.angle_rad is not None:
            data = serialization.serialize_angle(snapshot.stamp_ns, recording.angle_rad[index], recording.gnb)
            yield BagMessage(_TRUE_ANGLE, log_ns, data)
        yield BagMessage(_CSI, log_ns, serialization.serialize_csi(snapshot))
