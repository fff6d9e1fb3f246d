"""One gNB's part of an evaluation: its link statistics and fixes, joined with the ground truth in its frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses, invert_pose, transform_points
from nr_positioning.evaluation.ground_truth import (
    GnbPose,
    GroundTruthSource,
    compute_ground_truth,
    select_ground_truth_source,
)
from nr_positioning.evaluation.link_statistics import LinkStatistics
from nr_positioning.evaluation.metrics import Estimates, GroundTruth
from nr_positioning.evaluation.pose_validation import validate_poses
from nr_positioning.evaluation.replay import has_ground_truth
from nr_positioning.recordings.poses.pose_topic import rotate_covariances

MIN_ODOMETRY_EXTENT_M = 0.5  # Assumed: odometry within this extent is a parked robot's, and cannot score fixes.


@dataclass(frozen=True, eq=False)
class GnbEvaluation:
    """One gNB's link statistics, with the ground truth in that gNB's frame."""

    link_statistics: LinkStatistics
    is_evaluated: BoolArray  # [snapshots] false during the skipped start
    ground_truth: GroundTruth  # at the evaluated snapshots; all NaN if there is none
    pose_in_map: GnbPose | None  # from the site file, or fitted
    outage_stamps_ns: IntArray  # [n] the reference's stamps during CSI outages, at most at the rate of the CSI
    outage_positions_m: FloatArray  # [n, 2] the antenna's true positions at those stamps

    @property
    def name(self) -> str:
        """Return the gNB's name."""
        return self.link_statistics.gnb

    @property
    def stamp_ns(self) -> IntArray:
        """Return the stamps of the evaluated snapshots."""
        return self.link_statistics.stamp_ns[self.is_evaluated]

    @property
    def estimates(self) -> Estimates:
        """Return the gNB's untracked fixes at the evaluated snapshots."""
        return self.link_statistics.estimates[self.is_evaluated]

    def compute_pose_in_frame_of(self, other: Self) -> FloatArray:
        """Compute this gNB's pose, [3], in the frame of `other`. It is zero unless both have a pose in the map."""
        if other is self or not (self.pose_in_map and other.pose_in_map):
            return np.zeros(3)
        return compose_poses(invert_pose(np.array(other.pose_in_map)), np.array(self.pose_in_map))

    def concatenate_with(self, later: Self) -> Self:
        """Append the same gNB's evaluation of a `later` recording."""
        return replace(
            self,
            link_statistics=self.link_statistics.concatenate_with(later.link_statistics),
            is_evaluated=np.concatenate([self.is_evaluated, later.is_evaluated]),
            ground_truth=GroundTruth.concatenate([self.ground_truth, later.ground_truth]),
            outage_stamps_ns=np.concatenate([self.outage_stamps_ns, later.outage_stamps_ns]),
            outage_positions_m=np.concatenate([self.outage_positions_m, later.outage_positions_m]),
        )


def has_stamp_within(stamp_ns: IntArray, candidate_stamps_ns: IntArray, tolerance_s: float) -> BoolArray:
    """Return the mask of those `stamp_ns` that have any of `candidate_stamps_ns` within `tolerance_s`."""
    sorted_ns = np.sort(candidate_stamps_ns)
    tolerance_ns = round(tolerance_s * 1e9)
    window_start = np.searchsorted(sorted_ns, stamp_ns - tolerance_ns)
    window_end = np.searchsorted(sorted_ns, stamp_ns + tolerance_ns, side="right")
    return window_start < window_end


def select_periodic_stamps(stamp_ns: IntArray, period_s: float) -> BoolArray:
    """Return the mask of the first of the ascending `stamp_ns` in each `period_s`."""
    period_index = stamp_ns // max(round(period_s * 1e9), 1)
    return np.diff(period_index, prepend=period_index[:1] - 1) > 0


def find_ground_truth_source(recording: Recording) -> GroundTruthSource | None:
    """Select the ground truth source of `recording`; None if it has neither ground truth nor odometry in motion."""
    odometry = recording.odometry
    has_moved = odometry and len(odometry.pose) and np.ptp(odometry.pose[:, :2], axis=0).max() > MIN_ODOMETRY_EXTENT_M
    return select_ground_truth_source(recording) if has_ground_truth(recording) or has_moved else None


def evaluate_gnb(
    recording: Recording, link_statistics: LinkStatistics, fixes: Sequence[Fix], start_ns: int, use_tracker: bool
) -> GnbEvaluation:
    """Join the `link_statistics` of `recording` with its ground truth from `start_ns` on, if it has any.

    `fixes` are used to validate the poses, including the odometry if `use_tracker`, and to fit a trajectory. Raise
    `Refusal` if either fails.
    """
    evaluation = create_unscored_evaluation(recording, link_statistics, start_ns)
    if not find_ground_truth_source(recording):
        return evaluation
    validate_poses(recording, fixes, use_tracker)
    ground_truth, pose_in_map = compute_ground_truth(recording, link_statistics.stamp_ns, fixes, link_statistics.timing)
    evaluation = replace(evaluation, ground_truth=ground_truth[evaluation.is_evaluated], pose_in_map=pose_in_map)
    return _add_outage_positions(evaluation, recording, start_ns)


def create_unscored_evaluation(recording: Recording, link_statistics: LinkStatistics, start_ns: int) -> GnbEvaluation:
    """Wrap the `link_statistics` of `recording` without ground truth. Snapshots from `start_ns` on are evaluated."""
    is_evaluated = link_statistics.stamp_ns >= start_ns
    return GnbEvaluation(
        link_statistics,
        is_evaluated,
        ground_truth=GroundTruth.from_angles(np.full(np.count_nonzero(is_evaluated), np.nan)),
        pose_in_map=recording.site.get_gnb(recording.gnb).pose_in_map,
        outage_stamps_ns=np.empty(0, int),
        outage_positions_m=np.empty((0, 2)),
    )


def add_gnb_pose_uncertainty(estimates: Estimates, recording: Recording) -> Estimates:
    """Add the uncertainty of the gNB's pose to the covariances of `estimates` if `recording` is scored in the map."""
    gnb = recording.site.get_gnb(recording.gnb)
    if not (recording.reference and gnb.pose_in_map) or recording.position_m is not None:
        return estimates
    gnb_pose = np.array(gnb.pose_in_map)
    covariance_m2 = gnb.compute_pose_covariance(transform_points(gnb_pose, estimates.position_m))[:, :2, :2]
    return replace(estimates, covariance_m2=estimates.covariance_m2 + rotate_covariances(covariance_m2, -gnb_pose[2:]))


def _add_outage_positions(evaluation: GnbEvaluation, recording: Recording, start_ns: int) -> GnbEvaluation:
    """Return `evaluation` with the antenna's true positions in the gNB frame during CSI outages from `start_ns` on.

    A gNB that loses the UE sends nothing, so not even an invalid fix marks those positions. They come from the
    reference of `recording`, so there are none without a reference or without the gNB's pose in the map.
    """
    reference = recording.reference
    if not (reference and evaluation.pose_in_map):
        return evaluation
    link_statistics = evaluation.link_statistics
    has_csi = has_stamp_within(reference.stamp_ns, link_statistics.stamp_ns, link_statistics.outage_threshold_s)
    is_outage = (reference.stamp_ns >= start_ns) & ~has_csi
    is_outage &= select_periodic_stamps(reference.stamp_ns, link_statistics.median_period_s)
    base_in_gnb = compose_poses(invert_pose(np.array(evaluation.pose_in_map)), reference.pose[is_outage])
    antenna_m = transform_points(base_in_gnb, np.array(recording.site.get_robot(recording.ue_id).antenna_in_base))
    return replace(evaluation, outage_stamps_ns=reference.stamp_ns[is_outage], outage_positions_m=antenna_m)
