"""The selection of one gNB's snapshot for each moment of a run, so that every part of the run is scored once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nr_positioning.core.array_types import BoolArray, IntArray
from nr_positioning.core.se2 import transform_points
from nr_positioning.evaluation.gnb_evaluation import GnbEvaluation
from nr_positioning.evaluation.metrics import Estimates, GroundTruth
from nr_positioning.recordings.poses.pose_topic import rotate_covariances


class RunSnapshots:
    """Selects the evaluated snapshots of each of `gnbs` that fall in a CSI outage of all gNBs before it.

    The attribute `gnbs` lists those that contribute any. The methods take one item for each of them, with a row for
    each of its evaluated snapshots, and return the selected rows in time order.
    """

    def __init__(self, gnbs: Sequence[GnbEvaluation]) -> None:
        self.gnbs: list[GnbEvaluation] = []
        masks = []
        earlier_stamps_ns = np.empty(0, int)
        for gnb in gnbs:
            mask = _select_stamps_in_gaps(gnb.stamp_ns, earlier_stamps_ns, gnb.link_statistics.outage_threshold_s)
            earlier_stamps_ns = np.union1d(earlier_stamps_ns, gnb.stamp_ns)
            if mask.any():
                self.gnbs.append(gnb)
                masks.append(mask)
        self._gnb_poses = [gnb.compute_pose_in_frame_of(gnbs[0]) for gnb in self.gnbs]
        self._indices = np.flatnonzero(np.concatenate(masks))
        if len(self.gnbs) > 1:  # a single gNB keeps the order of its recording
            stamp_ns = self.join_arrays([gnb.stamp_ns for gnb in self.gnbs])
            self._indices = self._indices[np.argsort(stamp_ns, kind="stable")]

    def join_arrays(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Join the selected rows of `arrays`."""
        return np.asarray(np.concatenate(arrays)[self._indices])

    def join_ground_truth(self) -> GroundTruth:
        """Join the gNBs' ground truth, with its positions in the first gNB's frame."""
        transformed = [
            replace(gnb.ground_truth, position_m=transform_points(pose, gnb.ground_truth.position_m))
            for gnb, pose in zip(self.gnbs, self._gnb_poses, strict=True)
        ]
        return GroundTruth.concatenate(transformed)[self._indices]

    def join_estimates(self, estimates_by_gnb: Sequence[Estimates]) -> Estimates:
        """Join `estimates_by_gnb`, with their positions and covariances in the first gNB's frame."""
        transformed = [
            replace(
                estimates,
                position_m=transform_points(pose, estimates.position_m),
                covariance_m2=rotate_covariances(estimates.covariance_m2, pose[2:]),
            )
            for estimates, pose in zip(estimates_by_gnb, self._gnb_poses, strict=True)
        ]
        return Estimates.concatenate(transformed)[self._indices]


def _select_stamps_in_gaps(stamp_ns: IntArray, other_stamps_ns: IntArray, min_gap_s: float) -> BoolArray:
    """Return which `stamp_ns` lie inside a gap of over `min_gap_s` in the ascending `other_stamps_ns`.

    The time before their first and after their last stamp is a gap, as far as `stamp_ns` extend.
    """
    if not (len(stamp_ns) and len(other_stamps_ns)):
        return np.ones(len(stamp_ns), bool)
    bounds_ns = np.r_[stamp_ns.min() - 1, other_stamps_ns, stamp_ns.max() + 1]
    next_index = np.searchsorted(other_stamps_ns, stamp_ns) + 1
    gap_ns = bounds_ns[next_index] - bounds_ns[next_index - 1]
    return np.asarray((gap_ns > min_gap_s * 1e9) & (stamp_ns != bounds_ns[next_index]))
