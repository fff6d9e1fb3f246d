"""Conversion of a recorded pose topic, such as an EKF's output, to estimates of the antenna at each snapshot."""

import numpy as np

from nr_positioning.core.array_types import IntArray
from nr_positioning.core.errors import RecordingError
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses, invert_pose, transform_points
from nr_positioning.core.site import Gnb
from nr_positioning.evaluation.ground_truth import GnbPose
from nr_positioning.evaluation.metrics import Estimates
from nr_positioning.recordings.poses.pose_topic import PoseTopic, rotate_covariances

NOT_PUBLISHED = "not_published"  # the reason of an estimate that falls in a gap of the topic


def convert_pose_topic_to_estimates(
    topic: PoseTopic, recording: Recording, stamp_ns: IntArray, gnb_in_map: GnbPose | None
) -> Estimates:
    """Interpolate `topic` at `stamp_ns`, and transform it to the antenna's position in the gNB frame of `recording`.

    A topic without a yaw in the gNB frame, such as `nr_pose`, holds the antenna's position. Any other holds the pose of
    the robot's base, and the antenna's lever arm is added. If that has no yaw, as `base_pose`, the reference's is used.
    The covariance is the latest message's. Raise `Refusal` unless the topic is in the gNB frame or, with `gnb_in_map`
    known, in the map or in the frame of another gNB with a pose.
    """
    frame = topic.trajectory.frame
    map_frame = recording.reference.frame if recording.reference else recording.site.frames.map
    other_gnb_in_map = recording.site.gnbs.get(frame, Gnb()).pose_in_map
    is_in_gnb_frame = frame == recording.gnb or other_gnb_in_map is not None
    if frame != recording.gnb and not (gnb_in_map and (frame == map_frame or other_gnb_in_map)):
        raise RecordingError(
            Setting.COMPARISON_TOPICS.with_value(topic.name),
            f": it is in the frame {frame!r}, which nothing ties to the gNB: name a topic in "
            "the map or gNB frame, and give the gNB's pose_in_map with ",
            Setting.SITE,
        )
    map_in_gnb = invert_pose(np.array(gnb_in_map or (0.0, 0.0, 0.0)))
    frame_in_map = np.array(other_gnb_in_map or (0.0, 0.0, 0.0))
    frame_in_gnb = np.zeros(3) if frame == recording.gnb else compose_poses(map_in_gnb, frame_in_map)
    pose = compose_poses(frame_in_gnb, topic.trajectory.interpolate_pose(stamp_ns))

    if topic.is_position_only and is_in_gnb_frame:
        position_m = pose[:, :2]
    else:
        antenna_in_base = np.array(recording.site.get_robot(recording.ue_id).antenna_in_base)
        if topic.is_position_only and recording.reference and antenna_in_base.any():
            pose[:, 2] = compose_poses(map_in_gnb, recording.reference.interpolate_pose(stamp_ns))[:, 2]
        position_m = transform_points(pose, antenna_in_base)

    latest_message_index = np.maximum(np.searchsorted(topic.trajectory.stamp_ns, stamp_ns, "right") - 1, 0)
    mounting = recording.site.get_mounting(recording.gnb, recording.ue_id) or Mounting(np.nan)
    angle_rad, range_m = mounting.compute_angle_and_range(position_m)
    return Estimates(
        reason=np.where(np.isfinite(position_m[:, 0]), "", NOT_PUBLISHED).astype(object),
        position_m=position_m,
        covariance_m2=rotate_covariances(topic.covariance_m2[latest_message_index], frame_in_gnb[2:]),
        angle_rad=angle_rad,
        range_m=range_m,
    )
