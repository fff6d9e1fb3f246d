"""Inputs that make an EKF follow the tracker's pose, without counting the odometry or the fixes twice.

The tracker's successive poses share almost all their errors, so the EKF must discard as much information as each pose
adds. That is covariance intersection. With the tracker's covariance P, the interval Δt between poses and a time
constant τ,

    the twists add the process noise  Q = P Δt / τ,    and each pose has the covariance  R = P (1 + τ / Δt).

Then ((P + Q)⁻¹ + R⁻¹)⁻¹ = P: the EKF's covariance settles at the tracker's, and its pose follows within about τ.
"""

from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.pose_buffer import MAX_POSE_GAP_NS
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.se2 import create_rotation_matrix
from nr_positioning.localization.ekf_adapter.ekf_state import MAHALANOBIS_GATE, EkfState
from nr_positioning.localization.ekf_adapter.twist_converter import MIN_STEP_NS


@dataclass(frozen=True)
class CouplingParameters:
    """The parameters of `TrackerCoupling`."""

    # τ. Assumed: long enough to smooth the tracker's corrections, and short against the drift of the odometry.
    time_constant_s: float = 1.0
    # Further sensors can make the EKF more precise than the tracker. A pose's weight on an axis then falls linearly,
    # to zero at this ratio of their variances, so that repeating it adds no information. Assumed.
    min_variance_ratio: float = 0.5
    # The weight that stands for zero. Assumed: negligible, but the covariance stays finite.
    min_weight: float = 1e-6


COUPLING_PARAMETERS = CouplingParameters()


class TrackerCoupling:
    """Converts the tracker's poses to measurements and process noise for the EKF."""

    def __init__(self) -> None:
        self._tracker_pose: EkfState | None = None  # the last one that was converted
        self._last_agreement_ns: int | None = None

    @property
    def is_active(self) -> bool:
        """Whether the tracker has given a pose. The EKF must then get no fixes, since that pose contains them."""
        return self._tracker_pose is not None

    def has_recent_agreement(self, stamp_ns: int) -> bool:
        """Return whether the tracker gave a pose that agreed with the EKF's, within MAX_POSE_GAP_NS of `stamp_ns`."""
        return self._last_agreement_ns is not None and abs(stamp_ns - self._last_agreement_ns) <= MAX_POSE_GAP_NS

    def convert_pose(self, tracker_pose: EkfState, ekf_state: EkfState) -> PoseWithCovariance2D | None:
        """Return the measurement for `tracker_pose`, given `ekf_state` at its stamp, or None within MIN_STEP_NS."""
        parameters = COUPLING_PARAMETERS
        interval_ns = tracker_pose.stamp_ns - self._tracker_pose.stamp_ns if self._tracker_pose else MIN_STEP_NS
        if interval_ns < MIN_STEP_NS:
            return None
        self._tracker_pose = tracker_pose
        if tracker_pose.compute_mahalanobis_distance(ekf_state) < MAHALANOBIS_GATE:
            self._last_agreement_ns = tracker_pose.stamp_ns

        variance_ratio = np.diag(ekf_state.covariance) / np.diag(tracker_pose.covariance)
        weight = np.interp(variance_ratio, [parameters.min_variance_ratio, 1], [parameters.min_weight, 1])
        covariance = tracker_pose.covariance * (1 + parameters.time_constant_s / (interval_ns / 1e9))
        return PoseWithCovariance2D(tracker_pose.pose, covariance / np.sqrt(np.outer(weight, weight)))

    def compute_velocity_covariance(self, duration_s: float) -> FloatArray:
        """Return Q / Δt², [3, 3] in the base's frame, for a twist that lasts `duration_s`; zero unless `is_active`."""
        if self._tracker_pose is None:
            return np.zeros((3, 3))
        map_to_base = create_rotation_matrix(-self._tracker_pose.pose[2])
        covariance = map_to_base @ self._tracker_pose.covariance @ map_to_base.T
        return np.asarray(covariance / (COUPLING_PARAMETERS.time_constant_s * duration_s))
