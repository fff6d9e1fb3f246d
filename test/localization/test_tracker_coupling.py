"""The coupling of an EKF to the tracker, against a Kalman filter for a stationary robot."""

import numpy as np
import pytest

from nr_positioning.core.se2 import create_rotation_matrix
from nr_positioning.localization.ekf_adapter.ekf_state import EkfState
from nr_positioning.localization.ekf_adapter.tracker_coupling import TrackerCoupling

TRACKER_POSE = np.array([4.0, 2.0, 0.8])
TRACKER_COVARIANCE = np.array([[0.04, 0.01, 0.001], [0.01, 0.01, 0.0], [0.001, 0.0, 0.0004]])


def run_kalman_filter(period_s, process_noise_factor=1.0, duration_s=60):
    """Return the last state of a filter that starts off the pose. Another sensor may reduce its process noise."""
    coupling = TrackerCoupling()
    base_to_map = create_rotation_matrix(TRACKER_POSE[2])
    pose = TRACKER_POSE + np.array([0.5, -0.5, 0.1])
    covariance = np.eye(3)
    for stamp_ns in range(0, duration_s * 10**9, round(period_s * 1e9)):
        step_covariance = base_to_map @ coupling.compute_velocity_covariance(period_s) @ base_to_map.T * period_s**2
        covariance = covariance + process_noise_factor * step_covariance
        tracker_pose = EkfState(TRACKER_POSE, TRACKER_COVARIANCE, stamp_ns, np.zeros(3))
        measurement = coupling.convert_pose(tracker_pose, EkfState(pose, covariance, stamp_ns, np.zeros(3)))
        gain = covariance @ np.linalg.inv(covariance + measurement.covariance)
        pose = pose + gain @ (measurement.pose - pose)
        covariance = covariance - gain @ covariance
    return pose, covariance


@pytest.mark.parametrize("period_s", [0.05, 0.1, 1.0])
def test_filter_settles_at_pose_and_covariance_of_tracker(period_s):
    pose, covariance = run_kalman_filter(period_s)

    assert pose == pytest.approx(TRACKER_POSE)
    assert covariance == pytest.approx(TRACKER_COVARIANCE, abs=1e-6)


def test_repeated_pose_does_not_average_out_with_perfect_motion_sensor():
    _, covariance = run_kalman_filter(0.1, process_noise_factor=0.0)
    assert (np.diag(covariance) > 0.4 * np.diag(TRACKER_COVARIANCE)).all()


@pytest.mark.parametrize(
    ("offset_m", "age_s", "expected"),
    [
        pytest.param(0.1, 0.5, True, id="agrees"),
        pytest.param(3.0, 0.5, False, id="contradicts"),
        pytest.param(0.1, 2.0, False, id="tracker_lost"),
    ],
)
def test_agreement_needs_recent_and_consistent_pose(offset_m, age_s, expected):
    coupling = TrackerCoupling()
    ekf_state = EkfState(TRACKER_POSE + np.array([offset_m, 0, 0]), TRACKER_COVARIANCE, 0, np.zeros(3))

    coupling.convert_pose(EkfState(TRACKER_POSE, TRACKER_COVARIANCE, 0, np.zeros(3)), ekf_state)

    assert coupling.has_recent_agreement(round(age_s * 1e9)) is expected
