"""Conversion of odometry poses to velocities with a consistent covariance, which few drivers provide."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.pose_buffer import OdometrySample, PoseBuffer
from nr_positioning.core.se2 import compose_poses, compute_relative_pose, create_rotation_matrix
from nr_positioning.localization.ekf_adapter.ekf_state import EkfState
from nr_positioning.localization.models.measurement_model import MIN_MEASUREMENT_PERIOD_NS
from nr_positioning.localization.models.odometry_model import OdometryNoise, compute_bias_jacobian

MIN_STEP_NS = MIN_MEASUREMENT_PERIOD_NS // 2  # faster odometry is combined into steps of this duration. Assumed.
MIN_VELOCITY_VARIANCE = 1e-8  # added to each variance. Assumed: the EKF treats a variance of zero as exact.


@dataclass(frozen=True)
class TwistConverterParameters:
    """The parameters of `OdometryTwistConverter`."""

    # The time constant over which a step's variance is spread. If the variance rose with each turn, the EKF would
    # smooth the turn away. Assumed.
    variance_time_constant_s: float = 5.0
    # The largest forward (m), left (m) and yaw (rad) std of the EKF that is attributed to odometry bias. Assumed.
    max_bias_induced_std: tuple[float, float, float] = (1.0, 1.0, 0.3)


TWIST_PARAMETERS = TwistConverterParameters()


class OdometryTwist(NamedTuple):
    """The mean velocity over one odometry step, in the base's frame."""

    stamp_ns: int  # of the step's start, since the EKF applies a velocity from its stamp onwards
    end_stamp_ns: int
    velocity: FloatArray  # [3] forward and left in m/s, yaw in rad/s
    variance: FloatArray  # [3] of the velocity
    displacement: FloatArray  # [3] the step, in metres and radians


class OdometryTwistConverter:
    """Converts a stream of odometry poses to twists. A reset of the odometry counts as no motion."""

    def __init__(self) -> None:
        self._odometry_buffer = PoseBuffer()
        self._start_sample: OdometrySample | None = None  # of the current step
        self._pending_variance = np.zeros(3)  # of the displacement, not yet assigned to a twist

    def propagate_state(self, state: EkfState) -> EkfState:
        """Move `state` by the odometry since its stamp, to the start of the next twist. The covariance is unchanged."""
        sample = self._odometry_buffer.interpolate_sample(state.stamp_ns)
        if sample is None or self._start_sample is None:
            return state
        pose = compose_poses(state.pose, compute_relative_pose(sample.pose, self._start_sample.pose))
        return replace(state, pose=pose, stamp_ns=self._start_sample.stamp_ns)

    def convert_pose(
        self, stamp_ns: int, pose: FloatArray, noise: OdometryNoise, ekf_state: EkfState | None
    ) -> OdometryTwist | None:
        """Add the odometry `pose` [3] at `stamp_ns`, and return the twist of the step that ends there, if one does.

        A step ends at the first pose after MIN_STEP_NS, also across a gap, in which the EKF would otherwise keep its
        last velocity. A step back in time yields None. The variance covers the random walk of `noise`, and also its
        bias if `ekf_state` is known.
        """
        self._odometry_buffer.add_pose(stamp_ns, pose)
        start_sample = self._start_sample
        end_sample = self._odometry_buffer.latest_sample
        assert end_sample is not None
        if start_sample is None:
            self._start_sample = end_sample
            return None
        elapsed_ns = end_sample.stamp_ns - start_sample.stamp_ns
        if 0 <= elapsed_ns < MIN_STEP_NS:
            return None
        self._start_sample = end_sample
        if elapsed_ns < 0:
            return None

        step = compute_relative_pose(start_sample.pose, end_sample.pose)
        elapsed_s = np.array(elapsed_ns / 1e9)
        self._pending_variance += noise.compute_step_variance(step, elapsed_s)
        if ekf_state:
            self._pending_variance += _compute_bias_variance(step, elapsed_s, noise, ekf_state)
        # A first-order low-pass filter spreads each step's variance over the following twists, and keeps the total.
        smoothed_variance = self._pending_variance * np.minimum(
            elapsed_s / TWIST_PARAMETERS.variance_time_constant_s, 1
        )
        self._pending_variance -= smoothed_variance

        step_variance = smoothed_variance + (end_sample.gap_variance - start_sample.gap_variance)
        return OdometryTwist(
            stamp_ns=start_sample.stamp_ns,
            end_stamp_ns=end_sample.stamp_ns,
            velocity=step / elapsed_s,
            variance=step_variance / elapsed_s**2 + MIN_VELOCITY_VARIANCE,
            displacement=step,
        )


def _compute_bias_variance(
    step: FloatArray, elapsed_s: FloatArray, noise: OdometryNoise, ekf_state: EkfState
) -> FloatArray:
    """Return the [3] variance that the odometry bias of `noise` adds to `ekf_state` in a `step` [3] of `elapsed_s`.

    A scale error or a gyro bias is the same in every step, so its contribution d adds to the EKF's standard deviation
    σ, not to its variance: (σ + d)² - σ² ≈ 2 σ d. The axes are forward, left and yaw, in m², m² and rad².
    """
    step_bias_std = np.linalg.norm(compute_bias_jacobian(step, elapsed_s) * noise.bias_std, axis=1)
    map_to_base = create_rotation_matrix(-ekf_state.pose[2])
    ekf_std = np.sqrt(np.diag(map_to_base @ ekf_state.covariance @ map_to_base.T))
    return np.asarray(2 * step_bias_std * np.minimum(ekf_std, TWIST_PARAMETERS.max_bias_induced_std))
