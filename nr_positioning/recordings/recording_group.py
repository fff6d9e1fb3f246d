"""Assembly of the segments of one run into a Recording for each gNB, with validated odometry and reference."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from nr_positioning.core import clock_validation
from nr_positioning.core.clock_validation import MessageTimes
from nr_positioning.core.errors import RecordingError
from nr_positioning.core.interleaved_sources import diagnose_interleaved_sources
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses
from nr_positioning.core.tf.frame_names import is_map_frame
from nr_positioning.core.tf.transform_tree import TransformChain
from nr_positioning.core.trajectory import NOT_Z_UP_MESSAGE, Trajectory
from nr_positioning.recordings.formats.tum import read_tum_trajectory
from nr_positioning.recordings.grouping import merge_recordings
from nr_positioning.recordings.poses.pose_topic import PoseTopic, extract_pose_topic
from nr_positioning.recordings.poses.recorded_poses import RecordedPoses, is_pose_topic
from nr_positioning.recordings.poses.topic_selection import PoseSourceSelector, check_pose_topic_type
from nr_positioning.recordings.rosbag.storage import BagTopic
from nr_positioning.recordings.segment import RecordingSegment
from nr_positioning.recordings.selection import NO_SOURCE, SourceSelection, is_file_path

_MIN_MOTION_M = 1.0  # Assumed: more than the jitter of a localizer on a stationary robot

_log = logging.getLogger(__name__)

type _Role = Literal["odometry", "reference"]  # names a field of Recording and of SourceSelection, and a CLI option


class _LoadedTrajectory(NamedTuple):
    """A trajectory that has not been validated yet."""

    trajectory: Trajectory
    source_name: str  # a topic or a TUM file; empty for the arrays of an exchange file
    stream_times: list[MessageTimes]  # of each message stream that contributes to it


@dataclass(frozen=True, eq=False)
class RecordingGroup:
    """The segments that were recorded during one run of one robot, possibly on several hosts."""

    segments: list[RecordingSegment]

    @property
    def gnb_names(self) -> list[str]:
        """The gNBs that have CSI in the group, in the order of the segments."""
        return list(dict.fromkeys(segment.recording.gnb for segment in self.segments if segment.recording))

    def build_recording(self, selection: SourceSelection) -> Recording:
        """Return the CSI of the gNB in `selection`, or else of the first, with poses from any of the segments.

        The odometry and the reference are validated, and the reference is transformed to the map frame. Odometry that
        is all zeros is discarded if the reference moves.
        """
        recording = self._merge_csi(selection.gnb or self.gnb_names[0])
        if selection.reference is not None:  # an explicit choice replaces the per-snapshot ground truth
            recording = replace(recording, position_m=None, angle_rad=None)
        elif recording.position_m is not None:
            # x = y = 0 is the position of the gNB itself, so it stands for a missing value.
            is_position_set = recording.position_m[:, :2].any(axis=1, keepdims=True)
            recording = replace(recording, position_m=np.where(is_position_set, recording.position_m, np.nan))

        odometry = self._select_trajectory("odometry", recording, selection)
        reference = self._select_trajectory("reference", recording, selection)
        if odometry and reference and not odometry.pose.any() and _compute_extent_m(reference) > _MIN_MOTION_M:
            _log.warning("the odometry is not used: its poses and velocities are all zeros, while the reference moves")
            odometry = None
        return _transform_reference_to_map(replace(recording, odometry=odometry, reference=reference))

    def read_pose_topic(self, name: str, recording: Recording) -> PoseTopic:
        """Return the pose topic `name`, resolved with the frames and the gNB of `recording`."""
        if not self._has_bag:
            raise RecordingError(
                f"{self.segments[0].path} has no topics: leave out ",
                Setting.COMPARISON_TOPICS,
                path=self.segments[0].path,
            )
        check_pose_topic_type(name, self._topics, Setting.COMPARISON_TOPICS)
        return extract_pose_topic(self._poses, name, recording.site.frames, recording.gnb)

    @property
    def _has_bag(self) -> bool:
        """Whether any segment comes from a bag, and therefore has topics."""
        return any(segment.bag for segment in self.segments)

    @property
    def _topics(self) -> list[BagTopic]:
        """The topics of all bags."""
        return [topic for segment in self.segments if segment.bag for topic in segment.bag.topics]

    @cached_property
    def _poses(self) -> RecordedPoses:
        """The poses of all bags together, since the transforms of one tf chain can be in different bags."""
        segments_by_path = {
            segment.path: segment for segment in self.segments if segment.poses and segment.poses.has_messages
        }
        segments = list(segments_by_path.values())
        if len(segments) == 1 and segments[0].poses:
            return segments[0].poses
        bags = [segment.bag for segment in segments if segment.bag]
        return RecordedPoses(message for bag in bags for message in bag.read_messages(is_pose_topic))

    def _merge_csi(self, gnb: str) -> Recording:
        """Merge all CSI of `gnb`, and assign it the stored site that describes that gNB most completely.

        A site that gives the gNB's pose_in_map is preferred, and then one that lists any gNB.
        """
        recordings = [
            segment.recording for segment in self.segments if segment.recording and segment.recording.gnb == gnb
        ]
        if not recordings:
            raise RecordingError(
                f"the gNB of {self.segments[0].path} is {self.gnb_names[0]!r}, not {gnb!r}: leave out ",
                Setting.GNB,
                path=self.segments[0].path,
            )
        sites = [recordings[0].site, *(segment.site for segment in self.segments if gnb in segment.site.gnbs)]
        site = max(sites, key=lambda site: (bool(site.gnbs), bool(site.get_gnb(gnb).pose_in_map)))
        return replace(merge_recordings(recordings), site=site, read_initial_corrections=self._read_initial_corrections)

    def _read_initial_corrections(self) -> str:
        """Return `BagReader.read_initial_corrections` of the first bag that has any, or else ""."""
        documents = (segment.bag.read_initial_corrections() for segment in self.segments if segment.bag)
        return next(filter(None, documents), "")

    def _select_trajectory(self, role: _Role, recording: Recording, selection: SourceSelection) -> Trajectory | None:
        """Return the trajectory for `role` in `selection`, validated against `recording`, with unique stamps."""
        loaded = self._load_trajectory(role, recording, selection)
        if loaded is None:
            return None
        trajectory = loaded.trajectory
        description = f"the {role} {loaded.source_name}".strip()
        for pose_times in loaded.stream_times:
            _validate_stamps(pose_times, recording, role, description)
            self._validate_clock(pose_times, recording, role, description)
        _validate_orientation(trajectory, recording, role, description)
        stamp_ns, indices = np.unique(trajectory.stamp_ns, return_index=True)
        trajectory = Trajectory(stamp_ns, trajectory.pose[indices], trajectory.frame)
        if diagnosis := diagnose_interleaved_sources(trajectory):
            raise RecordingError(f"{description} {diagnosis}. Name another source", _suggest_exclusion(role))
        return trajectory

    def _load_trajectory(
        self, role: _Role, recording: Recording, selection: SourceSelection
    ) -> _LoadedTrajectory | None:
        """Load the trajectory for `role` from the source that `selection` names.

        Without a name, the order of preference is: the arrays of `recording` itself, the bags' poses, and the arrays
        of another exchange file.
        """
        name: str | None = getattr(selection, role)
        frames = recording.site.frames
        if name == NO_SOURCE:
            return None
        if role == "reference" and name is not None and is_file_path(name):
            history = read_tum_trajectory(Path(name), frames.map)
            trajectory = TransformChain.from_history(history).compute_trajectory()
            return _LoadedTrajectory(trajectory, name, [MessageTimes(history.stamp_and_log_time_ns[0])])
        if name is None and (stored := _get_stored_trajectory(recording, role)):
            return stored
        if name is not None and not self._has_bag:
            raise RecordingError(
                f"{self.segments[0].path} has no topics: leave out the options that name one",
                path=self.segments[0].path,
            )

        check_pose_topic_type(name, self._topics, Setting(role))
        selector = PoseSourceSelector(self._poses, recording.site, recording.gnb, recording.ue_id)
        if role == "odometry":
            source = selector.select_odometry(name)
        else:
            source = selector.select_reference(name, selection.odometry)
        if source:
            stream_times = [MessageTimes(*history.stamp_and_log_time_ns) for history in source.chain.dynamic_histories]
            trajectory = self._poses.compute_base_trajectory(source, frames)
            return _LoadedTrajectory(trajectory, source.topic.name, stream_times)

        stored_trajectories = (_get_stored_trajectory(segment.recording, role) for segment in self.segments)
        return next(filter(None, stored_trajectories), None)

    def _validate_clock(self, pose_times: MessageTimes, recording: Recording, role: _Role, description: str) -> None:
        """Raise a Refusal, or warn, if `pose_times` are on another clock than the CSI of `recording`.

        It is an error if the two do not overlap in time, or if a reference is offset while the site gives the gNB's
        pose. Any other offset gives a warning. `role` and `description` name the poses in the message.
        """
        gnb = recording.site.get_gnb(recording.gnb)
        disjoint_offset_s = clock_validation.compute_disjoint_offset_s(recording.stamp_ns, pose_times.stamp_ns)
        skew_s = None
        is_single_recorder = len({segment.path for segment in self.segments}) == 1  # so all log times have one clock
        if is_single_recorder and pose_times.log_time_ns is not None:
            assert recording.raw_stamp_ns is not None
            csi_segment = self.segments[self.gnb_names.index(recording.gnb)]
            csi_times = MessageTimes(recording.raw_stamp_ns, csi_segment.log_time_ns)
            skew_s = clock_validation.estimate_clock_skew_s(csi_times, pose_times, gnb.clock_offset_s)

        if pose_lead_s := skew_s or disjoint_offset_s:
            explanation = clock_validation.format_clock_mismatch(description, pose_lead_s, gnb.clock_offset_s)
            if disjoint_offset_s or (role == "reference" and gnb.pose_in_map):
                raise RecordingError(explanation, _suggest_exclusion(role))
            _log.warning(explanation)  # not an error, since the trajectory smoother estimates a clock offset


def _suggest_exclusion(role: _Role) -> Message:
    """Return the clause that tells how to read the recording without the poses for `role`."""
    return Message(", or leave it out with ", Setting(role).with_value(NO_SOURCE))


def _get_stored_trajectory(recording: Recording | None, role: _Role) -> _LoadedTrajectory | None:
    """Return the trajectory for `role` that `recording` already has, as one from an exchange file does."""
    trajectory = getattr(recording, role, None)
    return _LoadedTrajectory(trajectory, "", [MessageTimes(trajectory.stamp_ns)]) if trajectory else None


def _validate_stamps(pose_times: MessageTimes, recording: Recording, role: _Role, description: str) -> None:
    """Raise a Refusal if the stamps of `recording` or of `pose_times` are implausible for the other's duration.

    `role` and `description` name the poses in the message.
    """
    pose_clock_ns = pose_times.stamp_ns if pose_times.log_time_ns is None else pose_times.log_time_ns
    if diagnosis := clock_validation.diagnose_stamps(recording.stamp_ns, float(np.ptp(pose_clock_ns))):
        raise RecordingError(f"the stamps of the CSI {diagnosis}")
    if diagnosis := clock_validation.diagnose_stamps(pose_times.stamp_ns, float(np.ptp(recording.stamp_ns))):
        raise RecordingError(f"the stamps of {description} {diagnosis}", _suggest_exclusion(role))


def _validate_orientation(trajectory: Trajectory, recording: Recording, role: _Role, description: str) -> None:
    """Raise a Refusal that begins with `description` unless `trajectory` is planar motion with z up.

    The rotation is checked only if the yaw is used: for the `role` odometry, or if the robot of `recording` has a
    lever arm to its antenna.
    """
    if not trajectory.is_z_up:
        raise RecordingError(f"{description} {NOT_Z_UP_MESSAGE}")
    if trajectory.has_out_of_plane_rotation and (
        role == "odometry" or any(recording.site.get_robot(recording.ue_id).antenna_in_base)
    ):
        raise RecordingError(
            f"{description} rotates about a horizontal axis: give its quaternions in the order x y z w, and with z up"
        )


def _compute_extent_m(trajectory: Trajectory) -> float:
    """Return the longer side of the bounding box of `trajectory`."""
    return float(np.ptp(trajectory.pose[:, :2], axis=0).max()) if len(trajectory.pose) else 0.0


def _transform_reference_to_map(recording: Recording) -> Recording:
    """Return `recording` with its reference in the frame in which the site gives the gNB's pose.

    If the reference is in the gNB frame and the site has no such pose, the gNB frame serves as the map.
    """
    reference = recording.reference
    if reference is None:
        return recording
    site = recording.site
    gnb = site.get_gnb(recording.gnb)
    if reference.frame == recording.gnb and gnb.pose_in_map is None:
        gnb_at_origin = replace(gnb, pose_in_map=(0.0, 0.0, 0.0))
        return replace(recording, site=replace(site, gnbs={**site.gnbs, recording.gnb: gnb_at_origin}))
    if reference.frame == recording.gnb:
        pose_in_map = compose_poses(np.array(gnb.pose_in_map), reference.pose)
        return replace(recording, reference=Trajectory(reference.stamp_ns, pose_in_map, site.frames.map))
    if gnb.pose_in_map is not None and not is_map_frame(reference.frame, site.frames):
        raise RecordingError(
            f"the reference is in the frame {reference.frame!r}, but the gNB's pose is given in {site.frames.map!r} "
            f"and no static transform joins them: if they are one frame, set frames.map: {reference.frame} in ",
            Setting.SITE,
        )
    return recording
