"""The error metrics against closed forms."""

import numpy as np
import pytest

from nr_positioning.evaluation.metrics import Estimates, GroundTruth, compute_metrics

DIAGONAL_COVARIANCE_M2 = np.array([[9, 8.9], [8.9, 9]])  # elongated along x = y


def create_estimates(position_m, covariance_m2, invalid_count=0):
    """Create estimates with zero AoA, of which the first `invalid_count` are invalid."""
    count = len(position_m)
    reason = np.array(["uncertain"] * invalid_count + [""] * (count - invalid_count), object)
    return Estimates(reason, position_m, np.tile(covariance_m2, (count, 1, 1)), np.zeros(count), np.zeros(count))


def create_ground_truth(count):
    """Create ground truth at the origin, with an AoA of 2°."""
    return GroundTruth(np.zeros((count, 2)), np.full(count, np.radians(2)), np.zeros(count))


def test_gaussian_errors_give_rayleigh_metrics():
    std_m = 0.2
    errors_m = np.random.default_rng(0).normal(0, std_m, (50_000, 2))

    metrics = compute_metrics(create_estimates(errors_m, np.eye(2) * std_m**2), create_ground_truth(50_000))

    expected = {
        "available": 1,
        "angle_p50_deg": 2,
        "angle_p90_deg": 2,
        "p50_m": std_m * np.sqrt(2 * np.log(2)),
        "p90_m": std_m * np.sqrt(2 * np.log(10)),
        "p99_m": std_m * np.sqrt(-2 * np.log(0.01)),
        "max_m": np.linalg.norm(errors_m, axis=1).max(),
        "rmse_m": std_m * np.sqrt(2),
        "inside_50": 0.5,
        "inside_95": 0.95,
        "misleading": 0,
    }
    assert metrics == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize(
    ("error_m", "covariance_m2", "expected_key"),
    [
        pytest.param([2.0, 2.0], DIAGONAL_COVARIANCE_M2, "inside_50", id="along_major_axis"),
        pytest.param([2.0, -2.0], DIAGONAL_COVARIANCE_M2, "misleading", id="along_minor_axis"),
        pytest.param([2.0, 2.0], -DIAGONAL_COVARIANCE_M2, "misleading", id="negative_definite"),
    ],
)
def test_ellipse_membership_uses_full_covariance(error_m, covariance_m2, expected_key):
    metrics = compute_metrics(create_estimates(np.array([error_m]), covariance_m2), create_ground_truth(1))

    assert metrics[expected_key] == 1


def test_invalidating_worst_fixes_does_not_improve_percentiles():
    errors_m = np.column_stack([np.linspace(5, 0, 100), np.zeros(100)])

    all_valid = compute_metrics(create_estimates(errors_m, np.eye(2)), create_ground_truth(100))
    worst_invalid = compute_metrics(create_estimates(errors_m, np.eye(2), invalid_count=20), create_ground_truth(100))

    assert worst_invalid["available"] == 0.8
    assert worst_invalid["p90_m"] == np.inf
    assert worst_invalid["p50_m"] == all_valid["p50_m"]


def test_snapshots_without_ground_truth_are_excluded():
    ground_truth = create_ground_truth(10)
    ground_truth.position_m[:5] = np.nan
    errors_m = np.repeat([[9.0, 0], [0.3, 0.4]], 5, axis=0)

    metrics = compute_metrics(create_estimates(errors_m, np.eye(2)), ground_truth)

    assert metrics["rmse_m"] == pytest.approx(0.5)
