"""The external EKF's state as its output shows it, and the decision to initialize or reset that EKF."""

from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.pose_buffer import PoseBuffer
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.se2 import compose_poses

MAX_STAMP_LEAD_NS = 250_000_000  # of a usable stamp, ahead of the clock. Assumed.
MAX_STAMP_AGE_NS = 1_500_000_000  # likewise, behind the clock. Assumed; the EKF's history must be longer.
MAX_INITIALIZED_STD_M = 100.0  # of an initialized EKF's position. Assumed: the default configuration starts at 1000 m.
MAX_INPUT_VARIANCE = 900.0  # stands for no information. Derived: robot_localization warns of entries over 1000
MAHALANOBIS_GATE = 4.0  # a fix or a tracked pose beyond this distance contradicts the EKF. Assumed.


@dataclass(frozen=True)
class EkfInitializerParameters:
    """The parameters of `EkfInitializer`."""

    # The EKF is reset after it has not agreed with the tracker for this long. Assumed.
    agreement_timeout_ns: int = 3_000_000_000
    # The period at which an initial pose is sent again. Assumed.
    retry_period_ns: int = 3_000_000_000
    # The standard deviations of the x, y (m) and yaw (rad) motion that the EKF misses during a reset. Assumed.
    handover_std: tuple[float, float, float] = (0.15, 0.15, 0.1)
    # A pending pose is dropped once the robot has moved by this multiple of `handover_std`. Assumed.
    max_handover_motion: float = 2.0
    # The EKF agrees with the tracker only if its position std is below this multiple of the tracker's. Assumed.
    max_std_ratio: float = 3.0
    # A position std below this is acceptable, whatever the tracker's is. Assumed.
    acceptable_std_m: float = 1.0


INITIALIZER_PARAMETERS = EkfInitializerParameters()


@dataclass(frozen=True, eq=False)
class EkfState(PoseWithCovariance2D):
    """The pose of the robot's base in the map, with its stamp and velocity."""

    stamp_ns: int
    velocity: FloatArray  # [3] forward and left in m/s, yaw in rad/s

    def extrapolate_pose(self, stamp_ns: int) -> FloatArray:
        """Return the [3] pose at `stamp_ns`, at constant velocity."""
        return compose_poses(self.pose, self.velocity * ((stamp_ns - self.stamp_ns) / 1e9))


def is_stamp_in_window(stamp_ns: int, now_ns: int) -> bool:
    """Return whether `stamp_ns` is close enough to `now_ns` for the EKF.

    The EKF holds a future measurement until its stamp, and drops all later messages of that topic as out of order.
    """
    return -MAX_STAMP_AGE_NS <= stamp_ns - now_ns <= MAX_STAMP_LEAD_NS


def limit_covariance(covariance: FloatArray) -> FloatArray:
    """Return the symmetric `covariance` with its eigenvalues, and so all its entries, at most MAX_INPUT_VARIANCE."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if eigenvalues[-1] <= MAX_INPUT_VARIANCE:
        return covariance
    return np.asarray(eigenvectors * np.minimum(eigenvalues, MAX_INPUT_VARIANCE) @ eigenvectors.T)


def is_ekf_initialized(ekf_state: EkfState | None) -> bool:
    """Return whether `ekf_state` exists and shows that the EKF has received a position."""
    return ekf_state is not None and ekf_state.position_std_m < MAX_INITIALIZED_STD_M


class EkfStateBuffer:
    """The EKF's recent outputs. The covariance also includes positions that were sent but are not yet in an output."""

    def __init__(self) -> None:
        self._latest_state: EkfState | None = None
        self._pose_history = PoseBuffer(is_odometry=False)
        self._pending_update_ns = 0  # the stamp of the last position that was sent

    def add_state(self, output: EkfState) -> None:
        """Add an `output` of the EKF. Its covariance is ignored if it precedes the last position that was sent."""
        self._pose_history.add_pose(output.stamp_ns, output.pose)
        latest_state = self._latest_state
        if latest_state and latest_state.stamp_ns <= output.stamp_ns <= self._pending_update_ns:
            output = replace(output, covariance=latest_state.covariance)
        self._latest_state = output

    def apply_pending_update(self, stamp_ns: int, covariance_m2: FloatArray) -> None:
        """Apply the Kalman covariance update for a position with `covariance_m2` [2, 2], sent with `stamp_ns`."""
        if self._latest_state is None:
            return
        cross_covariance = self._latest_state.covariance[:, :2]
        innovation_covariance = cross_covariance[:2] + covariance_m2
        reduction = cross_covariance @ np.linalg.solve(innovation_covariance, cross_covariance.T)
        self._latest_state = replace(self._latest_state, covariance=self._latest_state.covariance - reduction)
        self._pending_update_ns = stamp_ns

    def get_state(self, stamp_ns: int) -> EkfState | None:
        """Return the pose at `stamp_ns` with the latest covariance and velocity, or None without a recent output."""
        latest_state = self._latest_state
        if latest_state is None or stamp_ns - latest_state.stamp_ns > MAX_STAMP_AGE_NS:
            return None
        past_sample = self._pose_history.interpolate_sample(stamp_ns) if stamp_ns < latest_state.stamp_ns else None
        pose = past_sample.pose if past_sample else latest_state.extrapolate_pose(stamp_ns)
        return replace(latest_state, stamp_ns=stamp_ns, pose=pose)


class EkfInitializer:
    """Decides when to set the EKF's pose: to an initial pose, or to the tracker's after they have disagreed.

    An initial pose is not verified here, since the tracker verifies it against the fixes.
    """

    def __init__(self) -> None:
        self._pending_pose: EkfState | None = None
        self._motion_since_pending_pose = np.zeros(3)
        self._last_sent_ns = 0  # 0 until the pending pose has been sent
        self._last_agreement_ns = 0

    def set_initial_pose(self, pose: EkfState) -> None:
        """Schedule `pose` for the next `poll_initial_pose`."""
        self._pending_pose = pose
        self._motion_since_pending_pose = np.zeros(3)
        self._last_sent_ns = 0

    def add_tracker_pose(self, tracker_pose: EkfState, ekf_state: EkfState | None) -> None:
        """Compare `tracker_pose` with `ekf_state` at the same stamp, and schedule it after `agreement_timeout_ns`.

        A tracker that has not converged neither confirms nor resets an EKF, but it does start an uninitialized one.
        """
        has_converged = tracker_pose.normalized_std < 1
        if has_converged and ekf_state and _agrees_with_tracker(ekf_state, tracker_pose):
            self._last_agreement_ns = tracker_pose.stamp_ns

        has_timed_out = tracker_pose.stamp_ns - self._last_agreement_ns > INITIALIZER_PARAMETERS.agreement_timeout_ns
        if has_timed_out and (has_converged or not is_ekf_initialized(ekf_state)):
            handover_covariance = np.diag(np.square(INITIALIZER_PARAMETERS.handover_std))
            self.set_initial_pose(replace(tracker_pose, covariance=tracker_pose.covariance + handover_covariance))

    def add_odometry_step(self, step: FloatArray) -> None:
        """Accumulate the odometry `step` [3], and drop the pending pose once the robot has moved away from it."""
        self._motion_since_pending_pose += step
        max_motion = INITIALIZER_PARAMETERS.max_handover_motion * np.array(INITIALIZER_PARAMETERS.handover_std)
        if (abs(self._motion_since_pending_pose) > max_motion).any():
            self._pending_pose = None

    def poll_initial_pose(self, now_ns: int, ekf_state: EkfState | None) -> EkfState | None:
        """Return the pose to send at `now_ns`, if any. It is repeated until `ekf_state` shows an initialized EKF."""
        if self._last_sent_ns and is_ekf_initialized(ekf_state):
            self._pending_pose = None
        if self._pending_pose is None or abs(now_ns - self._last_sent_ns) < INITIALIZER_PARAMETERS.retry_period_ns:
            return None
        self._last_sent_ns = now_ns
        self._last_agreement_ns = now_ns
        return self._pending_pose


def _agrees_with_tracker(ekf_state: EkfState, tracker_pose: EkfState) -> bool:
    """Return whether `ekf_state` is consistent with `tracker_pose`, and not much less precise."""
    parameters = INITIALIZER_PARAMETERS
    max_std_m = max(parameters.max_std_ratio * tracker_pose.position_std_m, parameters.acceptable_std_m)
    return (
        ekf_state.has_heading
        and ekf_state.position_std_m < max_std_m
        and tracker_pose.compute_mahalanobis_distance(ekf_state) < MAHALANOBIS_GATE
    )
