"""The bag_poses node, which replays odometry or a reference that has to be computed from a bag's tf."""

from typing import Any, NamedTuple, override

import numpy as np
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from rclpy.publisher import Publisher

from nr_positioning.core.trajectory import Trajectory
from nr_positioning.recordings.reader import open_recording
from nr_positioning.recordings.rosbag import serialization
from nr_positioning.ros.common.bag_parameters import declare_bag_parameters
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus, run_node

PUBLISH_PERIOD_S = 0.02  # Of the timer that publishes the elapsed poses. Assumed.
MAX_CLOCK_STEP_NS = 5 * 10**9  # A longer step is a seek, and the poses in between are skipped. Assumed.


class _PoseOutput(NamedTuple):
    publisher: Publisher
    trajectory: Trajectory
    is_odometry: bool  # published as Odometry, and otherwise as PoseStamped


class BagPosesNode(BaseNode):
    """Publishes each pose of a bag on `odom` or `reference` when the player's clock reaches its stamp."""

    def __init__(self, **options: Any) -> None:
        super().__init__("bag_poses", **options)
        bag, site, selection = declare_bag_parameters(self)
        roles = self.declare_and_get_parameter("roles", ["odom", "reference"], "The topics to publish.")
        recording = open_recording(bag.path, site, selection)

        self._outputs: list[_PoseOutput] = []
        if "odom" in roles and recording.odometry is not None:
            publisher = self.create_reliable_publisher(Odometry, "odom")
            self._outputs.append(_PoseOutput(publisher, recording.odometry, is_odometry=True))
        if "reference" in roles and recording.reference is not None:
            publisher = self.create_reliable_publisher(PoseStamped, "reference")
            self._outputs.append(_PoseOutput(publisher, recording.reference, is_odometry=False))
        self._base_frame = site.frames.base
        self._published_until_ns = 0
        self.create_steady_timer(PUBLISH_PERIOD_S, self._publish_elapsed_poses)

    @override
    def status(self) -> NodeStatus:
        return NodeStatus(DiagnosticLevel.OK, "following the player's clock")

    def _publish_elapsed_poses(self) -> None:
        """Publish the poses that are stamped after the previous call and up to the current ROS time."""
        now_ns = self.get_time_ns()
        is_continuous = 0 <= now_ns - self._published_until_ns <= MAX_CLOCK_STEP_NS
        start_ns = self._published_until_ns if is_continuous else now_ns - 1  # exclusive, so a pose at now_ns counts
        self._published_until_ns = now_ns

        for publisher, trajectory, is_odometry in self._outputs:
            start_index, end_index = np.searchsorted(trajectory.stamp_ns, [start_ns, now_ns], side="right")
            for index in range(start_index, end_index):
                stamp_ns = int(trajectory.stamp_ns[index])
                pose = trajectory.pose[index]
                if is_odometry:
                    data = serialization.serialize_odometry(stamp_ns, pose, trajectory.frame, self._base_frame)
                else:
                    data = serialization.serialize_pose(stamp_ns, pose, trajectory.frame)
                publisher.publish(data)


def main() -> None:
    """Run the bag_poses node."""
    run_node(BagPosesNode)
