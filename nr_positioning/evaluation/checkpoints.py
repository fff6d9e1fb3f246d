"""Checkpoints: isolated reference poses, as from stops on floor marks, between which nothing can be interpolated."""

from dataclasses import replace

import numpy as np

from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses, compute_relative_pose
from nr_positioning.core.trajectory import MAX_POSE_GAP_S, Trajectory

MAX_SHIFT_S = 0.5  # Derived: half the period of the slowest CSI that has no outages; shifted poses stay in order.


def align_checkpoints(recording: Recording) -> Recording:
    """Return `recording` with each checkpoint of its reference moved to the stamp of the nearest snapshot.

    The odometry gives the robot's motion in between. Without it, the robot is taken to be stationary.
    """
    reference = recording.reference
    if reference is None or not len(reference.stamp_ns):
        return recording
    is_gap = np.diff(reference.stamp_ns) > MAX_POSE_GAP_S * 1e9
    is_checkpoint = np.r_[True, is_gap] & np.r_[is_gap, True]
    if not is_checkpoint.any():
        return recording

    snapshot_ns = np.sort(recording.stamp_ns)
    snapshots = Trajectory(snapshot_ns, np.zeros((len(snapshot_ns), 3)))
    nearest_ns = snapshot_ns[snapshots.find_nearest_indices(reference.stamp_ns)]
    is_shifted = is_checkpoint & (abs(nearest_ns - reference.stamp_ns) <= MAX_SHIFT_S * 1e9)
    stamp_ns = np.where(is_shifted, nearest_ns, reference.stamp_ns)
    pose = reference.pose.copy()
    if recording.odometry:
        start_pose = recording.odometry.interpolate_pose(reference.stamp_ns[is_shifted])
        end_pose = recording.odometry.interpolate_pose(stamp_ns[is_shifted])
        pose[is_shifted] = compose_poses(pose[is_shifted], np.nan_to_num(compute_relative_pose(start_pose, end_pose)))
    return replace(recording, reference=replace(reference, stamp_ns=stamp_ns, pose=pose))
