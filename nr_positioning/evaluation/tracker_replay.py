"""Replay of recorded fixes and odometry through the tracker."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.pose_buffer import MAX_POSE_GAP_NS, POSE_BUFFER_DURATION_NS
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.se2 import create_rotation_matrix
from nr_positioning.core.site import Site
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.model.model import Model
from nr_positioning.localization.filter.tracker import Tracker
from nr_positioning.localization.models.measurement_model import GnbMeasurementModel

MIN_SQUARED_COSINE = 1e-6  # Assumed: keeps the AoA's standard deviation finite along the array's axis.


class PoseSampler:
    """Collects the tracked `pose` of the base, [stamps, 3], at the ascending `stamp_ns`; NaN where there is none."""

    def __init__(self, stamp_ns: IntArray) -> None:
        self.stamp_ns = stamp_ns
        self.pose = np.full((len(stamp_ns), 3), np.nan)
        self._next_index = 0

    def sample_poses(self, tracker: Tracker, end_ns: int) -> None:
        """Take the poses of `tracker` at the stamps up to `end_ns` that have not been sampled yet."""
        while self._next_index < len(self.stamp_ns) and self.stamp_ns[self._next_index] <= end_ns:
            if estimate := tracker.estimate_relative_pose(int(self.stamp_ns[self._next_index])):
                self.pose[self._next_index] = estimate.pose
            self._next_index += 1


def track_fixes(
    fixes: Iterable[Fix],
    odometry: Trajectory,
    site: Site,
    model: Model | None = None,
    pose_sampler: PoseSampler | None = None,
    stale_areas_m: dict[str, FloatArray] | None = None,
    is_output: Callable[[Fix], bool] = lambda _: True,
) -> Iterator[Fix]:
    """Yield, for each of one robot's `fixes`, the tracked position of its antenna in the frame of that fix's gNB.

    The replay is causal: the tracker has only the `odometry` up to the fix's stamp. `site` gives the geometry, and
    `model` the multipath maps. The result is invalid in gaps of the odometry and while the tracker has no pose.
    `pose_sampler` receives its poses as the odometry passes their stamps, also between and after the fixes.
    After the last fix, `stale_areas_m` receives the tracker's stale areas, as in `TrackerStatus`.
    A fix for which `is_output` is false updates the tracker and yields nothing.
    """

    def add_odometry(tracker: Tracker, start_index: int, stop_index: int) -> None:
        """Pass the odometry from `start_index` up to `stop_index` to `tracker`."""
        for index in range(start_index, stop_index):
            tracker.add_odometry(int(odometry.stamp_ns[index]), odometry.pose[index])
            if pose_sampler:
                pose_sampler.sample_poses(tracker, int(odometry.stamp_ns[index]))

    tracker = None
    next_odometry_index = 0
    for fix in fixes:
        available_count = int(np.searchsorted(odometry.stamp_ns, fix.stamp_ns, side="right"))
        if not available_count or fix.stamp_ns - int(odometry.stamp_ns[available_count - 1]) > MAX_POSE_GAP_NS:
            if is_output(fix):
                yield _create_untracked_fix(fix)
            continue

        # The tracker restarts if the stamps jump back by more than its odometry buffer holds.
        if tracker is None or int(odometry.stamp_ns[next_odometry_index - 1]) - fix.stamp_ns > POSE_BUFFER_DURATION_NS:
            tracker = Tracker(site, fix.ue_id, model)
            next_odometry_index = available_count - 1
        add_odometry(tracker, next_odometry_index, available_count)
        next_odometry_index = max(next_odometry_index, available_count)

        tracker.add_fix(fix)
        if is_output(fix):
            yield _estimate_fix(tracker, fix, site)
    if tracker and pose_sampler:
        add_odometry(tracker, next_odometry_index, len(odometry.stamp_ns))
    if tracker and stale_areas_m is not None:
        stale_areas_m.update(tracker.get_status().stale_areas_m)


def _estimate_fix(tracker: Tracker, fix: Fix, site: Site) -> Fix:
    """Return `fix` with the position that `tracker` has at its stamp, or as invalid. `site` gives the heights."""
    base_pose = tracker.estimate_relative_pose(fix.stamp_ns)
    if base_pose is None or fix.gnb not in tracker.gnb_poses:
        return _create_untracked_fix(fix)
    gnb_model = GnbMeasurementModel.from_site(site, fix, tracker.gnb_poses[fix.gnb])
    return _create_tracked_fix(fix, base_pose.apply_lever_arm(tracker.antenna_in_base), gnb_model)


def _create_untracked_fix(fix: Fix) -> Fix:
    """Create an invalid fix with the stamp and source of `fix`, and with its reason if it has one."""
    reason = fix.reason or Reason.NOT_TRACKED
    return Fix(fix.stamp_ns, fix.ue_id, fix.gnb, reason, snr_db=fix.snr_db, model_id=fix.model_id)


def _create_tracked_fix(fix: Fix, antenna_pose: PoseWithCovariance2D, gnb_model: GnbMeasurementModel) -> Fix:
    """Replace the estimate in `fix` with the tracker's `antenna_pose`, transformed into the frame of `gnb_model`.

    The covariance P propagates to the direction cosine u and the range as H P Hᵀ, and σ_AoA = σ_u / √(1 - u²).
    """
    position_m = gnb_model.transform_to_gnb_frame(antenna_pose.pose[:2])
    rotation = create_rotation_matrix(-gnb_model.pose[2])[:2]  # [2, 3], which also drops the yaw
    covariance_m2 = rotation @ antenna_pose.covariance @ rotation.T
    (direction_cosine, _, range_m), jacobian = gnb_model.mounting.linearize_measurement(position_m)
    direction_cosine_std, _, range_std_m = np.sqrt(np.diag(jacobian @ covariance_m2 @ jacobian.T)).tolist()
    return replace(
        fix,
        reason=None,
        position_m=np.append(position_m, gnb_model.mounting.ue_z_m),
        covariance_m2=(covariance_m2 + covariance_m2.T) / 2,
        angle_rad=math.asin(direction_cosine),
        angle_std_rad=direction_cosine_std / math.sqrt(max(1 - direction_cosine**2, MIN_SQUARED_COSINE)),
        range_m=float(range_m),
        range_std_m=range_std_m,
        bearing_only=False,
        error_budget=None,  # that of `fix` does not describe the tracked estimate
    )
