"""Selection of the bag topics that are the inputs of a replay through the ROS nodes."""

from typing import NamedTuple

from nr_positioning.core.messages import Setting
from nr_positioning.core.site import Site
from nr_positioning.recordings.poses.recorded_poses import RecordedPoses, is_pose_topic
from nr_positioning.recordings.poses.topic_selection import PoseSourceSelector, check_pose_topic_type
from nr_positioning.recordings.rosbag.bag_reader import BagReader
from nr_positioning.recordings.rosbag.csi_selection import find_csi_source
from nr_positioning.recordings.selection import SourceSelection


class ReplayTopics(NamedTuple):
    """The bag's topic names, by the node input that they supply: "csi", "odom" or "reference"."""

    played: dict[str, str]  # the nodes can subscribe to these directly
    derived: dict[str, str]  # the base's pose must first be computed from these with tf


def select_replay_topics(bag: BagReader, site: Site, selection: SourceSelection) -> ReplayTopics:
    """Select the input topics of `bag` for `site` and `selection`, by the same rules as the command line."""
    csi_source = find_csi_source(bag, selection)
    poses = RecordedPoses(bag.read_messages(is_pose_topic))  # this full pass also completes bag.topics
    check_pose_topic_type(selection.odometry, bag.topics, Setting.ODOMETRY)
    check_pose_topic_type(selection.reference, bag.topics, Setting.REFERENCE)

    selector = PoseSourceSelector(poses, site, csi_source.gnb, csi_source.ue_id)
    reference = selector.select_reference(selection.reference, selection.odometry)
    odometry = selector.select_odometry(selection.odometry)
    topics = ReplayTopics(played={"csi": csi_source.topic}, derived={})
    for input_name, source in (("odom", odometry), ("reference", reference)):
        if source and source.requires_tf(site.frames):
            topics.derived[input_name] = source.topic.name
        elif source:
            topics.played[input_name] = source.topic.name
    return topics
