"""Storage of the robot's last pose in a JSON file, so that tracking resumes after a reboot."""

import json
from pathlib import Path

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D

# In m, m and rad. Assumed: the robot may have moved, or have been pushed, since its pose was saved.
RESTORED_POSE_STD = np.array([0.5, 0.5, 0.2])
# Assumed: a smaller change is negligible, so a parked robot causes no writes.
MIN_SAVED_CHANGE = RESTORED_POSE_STD / 20
MAX_COORDINATE = 1e9  # In m or rad. Assumed: a file with a larger value is corrupt.


def create_restored_pose(pose: FloatArray) -> PoseWithCovariance2D:
    """Return the earlier `pose` ([3] x, y, yaw) with the covariance given by RESTORED_POSE_STD."""
    return PoseWithCovariance2D(pose, np.diag(RESTORED_POSE_STD**2))


class PoseStore:
    """The pose file at `path`.

    The file also stores `gnb_poses`, the gNBs' poses by name. They define the frame of the stored pose, which is
    therefore ignored once they change.
    """

    def __init__(self, path: Path, gnb_poses: dict[str, tuple[float, float, float]]) -> None:
        self._path = path
        self._serialized_gnb_poses = json.dumps(gnb_poses, sort_keys=True)
        self._saved_pose: FloatArray | None = None

    def load_pose(self) -> PoseWithCovariance2D | None:
        """Return the stored pose, or None if the file is missing, corrupt or written for other gNB poses."""
        try:
            content = json.loads(self._path.read_bytes())
            pose = np.array(content["pose"], float).reshape(3)
            is_valid = content["gnbs"] == self._serialized_gnb_poses and (abs(pose) < MAX_COORDINATE).all()
        except (OSError, ValueError, KeyError, TypeError, OverflowError):
            return None
        return create_restored_pose(pose) if is_valid else None

    def save_pose(self, estimate: PoseWithCovariance2D) -> None:
        """Replace the file with the pose of `estimate`, unless it is within MIN_SAVED_CHANGE of the last one saved."""
        if self._saved_pose is not None and (abs(estimate.pose - self._saved_pose) < MIN_SAVED_CHANGE).all():
            return
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_text(json.dumps({"gnbs": self._serialized_gnb_poses, "pose": estimate.pose.tolist()}))
        self._saved_pose = estimate.pose

    def delete_pose(self) -> None:
        """Delete the file if it exists."""
        self._path.unlink(missing_ok=True)
        self._saved_pose = None
