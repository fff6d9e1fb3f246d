"""The simulator node, which plays a simulated scenario in step with the ROS clock."""

from dataclasses import replace
from typing import Any, override

import numpy as np
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from nr_positioning_msgs.msg import Csi
from tf2_msgs.msg import TFMessage

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.se2 import compose_poses, invert_pose, wrap_angle
from nr_positioning.ros.common.conversions import create_csi_message, create_header, create_tf_message, set_pose
from nr_positioning.ros.common.node import BaseNode, DiagnosticLevel, NodeStatus, run_node
from nr_positioning.ros.simulator.parameters import declare_scenario_parameters
from nr_positioning.simulation.simulator import simulate_gnb_recordings

MAX_LAG_NS = 10**9  # When it is further behind the clock, the simulation pauses instead of catching up. Assumed.
MAX_TIMER_PERIOD_S = 0.02  # Of the timer that publishes the due steps. Assumed.
# Assumed: the standard deviations of x, y, z in m/s and of roll, pitch, yaw in rad/s that the odometry reports.
TWIST_COVARIANCE = np.diag([0.03, 0.01, 0.01, 0.01, 0.01, 0.02]).ravel() ** 2


class SimulatorNode(BaseNode):
    """Publishes each step's odometry, tf, reference pose and CSI under sim/, and exits after the last step."""

    def __init__(self, **options: Any) -> None:
        super().__init__("simulator", **options)
        self._scenario = declare_scenario_parameters(self)
        self._min_subscriber_count = self.declare_and_get_parameter(  # The upper limit is assumed.
            "await_subscribers", 0, "Start once this many nodes subscribe to the CSI.", (0, 100)
        )
        self._should_publish_reference = self.declare_and_get_parameter(
            "truth", True, "Publish the reference pose in addition to the odometry."
        )
        self._frames = self.load_site().frames

        recordings = list(simulate_gnb_recordings(self._scenario))  # one for each gNB, with the same trajectories
        odometry = recordings[0].odometry
        reference = recordings[0].reference
        assert odometry and reference
        self._odometry = odometry
        self._reference = reference
        self._snapshot_streams = [recording.read_raw_snapshots() for recording in recordings]
        self._next_snapshots = [next(stream, None) for stream in self._snapshot_streams]
        first_gnb = next(iter(recordings[0].site.gnbs))
        self._clock_lag_ns = {first_gnb: round(self._scenario.clock_offset_s * 1e9)}  # no other gNB has a clock error
        self._step_index = 0  # of the next step
        self._start_ns = 0  # the ROS time that corresponds to the scenario's time zero
        self._last_stamp_ns = 0

        self._csi_publisher = self.create_reliable_publisher(Csi, "sim/csi")
        self._odometry_publisher = self.create_reliable_publisher(Odometry, "sim/odom")
        self._reference_publisher = self.create_reliable_publisher(PoseStamped, "sim/reference")
        self._tf_publisher = self.create_reliable_publisher(TFMessage, "sim/tf")
        half_step_s = 0.5 / self._scenario.rate_hz
        self.create_steady_timer(min(half_step_s, MAX_TIMER_PERIOD_S), self._publish_elapsed_steps)

    @override
    def status(self) -> NodeStatus:
        scenario = self._scenario
        values = {"snapshots": self._step_index, "elapsed_s": self._step_index / scenario.rate_hz}
        if self._step_index == 0:
            message = "waiting for subscribers" if self.get_time_ns() else "waiting for /clock"
            return NodeStatus(DiagnosticLevel.WARN, message, values)
        return NodeStatus(DiagnosticLevel.OK, f"driving in the {scenario.hall} with {scenario.timing} timing", values)

    def _publish_elapsed_steps(self) -> None:
        """Publish every step that is due. After a clock jump or a long lag, resume at the current time."""
        now_ns = self.get_time_ns()
        if now_ns == 0:  # simulated time has not started
            return
        if self._step_index == 0 and self._count_subscriber_nodes() < self._min_subscriber_count:
            return
        while not self.is_finished:
            scenario_time_ns = int(self._odometry.stamp_ns[self._step_index])
            lag_ns = now_ns - self._start_ns - scenario_time_ns
            if now_ns < self._last_stamp_ns or lag_ns > MAX_LAG_NS:
                self._start_ns = now_ns - scenario_time_ns
            stamp_ns = self._start_ns + scenario_time_ns
            if stamp_ns > now_ns:
                return
            self._publish_step(stamp_ns)
            self._last_stamp_ns = stamp_ns
            self._step_index += 1
            self.is_finished = self._step_index == len(self._odometry.stamp_ns)

    def _count_subscriber_nodes(self) -> int:
        """Return the number of nodes that subscribe to the CSI, capped at the number of matched subscriptions.

        Nodes are counted because an `AdaptiveQosSubscription` can have two subscriptions.
        """
        subscriptions = self.get_subscriptions_info_by_topic(self._csi_publisher.topic_name)
        node_names = {(subscription.node_namespace, subscription.node_name) for subscription in subscriptions}
        return min(self._csi_publisher.get_subscription_count(), len(node_names))

    def _publish_step(self, stamp_ns: int) -> None:
        """Publish the current step's messages at `stamp_ns`. The CSI's stamps keep the gNB's simulated clock error."""
        frames = self._frames
        odometry_pose = self._odometry.pose[self._step_index]
        odometry = Odometry(header=create_header(stamp_ns, frames.odom), child_frame_id=frames.base)
        set_pose(odometry.pose.pose, odometry_pose[:2], odometry_pose[2])
        twist = odometry.twist.twist
        twist.linear.x, twist.linear.y, twist.angular.z = self._compute_velocity().tolist()
        odometry.twist.covariance = TWIST_COVARIANCE
        self._odometry_publisher.publish(odometry)
        self._tf_publisher.publish(create_tf_message(stamp_ns, frames.odom, frames.base, odometry_pose))

        if self._should_publish_reference:
            true_pose = self._reference.pose[self._step_index]
            reference = PoseStamped(header=create_header(stamp_ns, frames.map))
            set_pose(reference.pose, true_pose[:2], true_pose[2])
            self._reference_publisher.publish(reference)

        # A gNB's next snapshot is not due until the UE is in its cell.
        scenario_time_ns = self._odometry.stamp_ns[self._step_index]
        for index, snapshot in enumerate(self._next_snapshots):
            if snapshot and snapshot.stamp_ns + self._clock_lag_ns.get(snapshot.gnb, 0) <= scenario_time_ns:
                restamped = replace(snapshot, stamp_ns=snapshot.stamp_ns + self._start_ns)
                self._csi_publisher.publish(create_csi_message(restamped))
                self._next_snapshots[index] = next(self._snapshot_streams[index], None)

    def _compute_velocity(self) -> FloatArray:
        """Return the odometry's velocity over the last step: [3] forward and left in m/s, yaw rate in rad/s.

        It is zero where the odometry starts or has been reset.
        """
        previous_pose = self._odometry.pose[max(self._step_index - 1, 0)]
        current_pose = self._odometry.pose[self._step_index]
        if np.allclose(current_pose, 0):
            return np.zeros(3)
        step = compose_poses(invert_pose(previous_pose), current_pose)
        return np.concatenate([step[:2], wrap_angle(step[2:])]) * self._scenario.rate_hz


def main() -> None:
    """Run the simulator node."""
    run_node(SimulatorNode)
