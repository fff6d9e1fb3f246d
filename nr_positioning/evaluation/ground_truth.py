"""Selection and computation of the ground truth that a recording's fixes are compared with."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.errors import ConfigurationError, FitError, Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.recording import Recording
from nr_positioning.core.snapshot import Timing
from nr_positioning.evaluation.metrics import GroundTruth
from nr_positioning.localization.models.measurements import RangeSource
from nr_positioning.localization.smoother.trajectory_smoother import (
    extract_smoothing_result,
    smooth_trajectory,
)

MIN_RANGE_M = 1e-9  # Assumed: avoids a division by zero for a position at the gNB.

type GnbPose = tuple[float, float, float]  # x and y in metres, and the yaw of the boresight in radians


class GroundTruthSource(Enum):
    """The origin of the ground truth. The value is the `against` field of metrics.json."""

    STORED = "the ground truth stored in the recording"
    REFERENCE = "the reference pose, transformed with the gNB pose in the site file"
    FITTED_REFERENCE = "the reference pose, fitted to the evaluated fixes, since the gNB's pose in the map is unknown"
    FITTED_ODOMETRY = "odometry fitted to the evaluated fixes, since the recording has no ground truth"

    @property
    def is_fitted(self) -> bool:
        """Return whether the ground truth is a trajectory that was fitted to the fixes under evaluation."""
        return self in (GroundTruthSource.FITTED_REFERENCE, GroundTruthSource.FITTED_ODOMETRY)

    @property
    def metric_kind(self) -> str:
        """Return "accuracy", or "consistency" if a fit has absorbed the errors that are common to all fixes."""
        return "consistency" if self.is_fitted else "accuracy"


def select_ground_truth_source(recording: Recording) -> GroundTruthSource:
    """Select the best source of ground truth in `recording`, which must have ground truth or odometry.

    It reads no CSI, so it raises `Refusal` for missing heights before any expensive work.
    """
    if recording.position_m is not None or recording.angle_rad is not None:
        return GroundTruthSource.STORED
    if recording.site.get_mounting(recording.gnb, recording.ue_id) is None:
        raise ConfigurationError(
            "scoring needs the heights of the gNB and of the robot's antenna: give a site file with ", Setting.SITE
        )
    if recording.reference is None:
        return GroundTruthSource.FITTED_ODOMETRY
    if recording.site.get_gnb(recording.gnb).pose_in_map:
        return GroundTruthSource.REFERENCE
    return GroundTruthSource.FITTED_REFERENCE


def compute_ground_truth(
    recording: Recording, stamp_ns: IntArray, fixes: Sequence[Fix], timing: Timing
) -> tuple[GroundTruth, GnbPose | None]:
    """Compute the ground truth in the gNB frame at `stamp_ns`, the stamps of all the snapshots of `recording`.

    `fixes` and `timing` are used only if a trajectory must be fitted to the fixes. The second result is the gNB's pose
    in the map: the site file's, or else the fitted one if there is a reference.
    """
    source = select_ground_truth_source(recording)
    mounting = recording.site.get_mounting(recording.gnb, recording.ue_id) or Mounting(np.nan)
    gnb_in_map = recording.site.get_gnb(recording.gnb).pose_in_map
    if recording.position_m is not None:
        return _convert_positions_to_ground_truth(recording.position_m, mounting), gnb_in_map

    position_m = recording.compute_true_positions(stamp_ns)
    if position_m is None and recording.angle_rad is not None:
        return GroundTruth.from_angles(recording.angle_rad), gnb_in_map

    trajectory = recording.reference or recording.odometry
    if position_m is None and trajectory:
        try:
            graph = smooth_trajectory(
                fixes,
                trajectory,
                recording.site,
                range_source=RangeSource.NONE if timing is Timing.UNKNOWN else RangeSource.MEASURED,
                has_drift=source is GroundTruthSource.FITTED_ODOMETRY,
            )
            smoothing_result = extract_smoothing_result(graph, fixes[0].gnb, stamp_ns)
        except Refusal as error:
            raise FitError(
                "without ground truth in the gNB frame, the trajectory must be fitted to its fixes, but ", error.message
            ) from None
        position_m = smoothing_result.position_m
        if recording.reference:
            gnb_in_map = smoothing_result.gnb_pose

    height_m = np.full(len(stamp_ns), mounting.ue_z_m)
    return _convert_positions_to_ground_truth(np.c_[position_m, height_m], mounting), gnb_in_map


def _convert_positions_to_ground_truth(position_m: FloatArray, mounting: Mounting) -> GroundTruth:
    """Add the AoA and range to `position_m` p, [n, 3] in the gNB frame, each at its individual height.

    With the array axis a_y of `mounting`: range = |p| and AoA = asin(a_y · p / |p|).
    """
    range_m = np.linalg.norm(position_m, axis=1)
    direction_cosine = position_m @ mounting.y_axis / np.maximum(range_m, MIN_RANGE_M)
    return GroundTruth(position_m[:, :2], np.arcsin(direction_cosine.clip(-1, 1)), range_m)
