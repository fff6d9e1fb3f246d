"""Errors of position estimates against ground truth, and the consistency of their covariances."""

import math
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.se2 import wrap_angle

# Quantiles of the chi-square distribution with two degrees of freedom: -2 ln(1 - p) for p = 0.5, 0.95 and 0.999.
CHI2_50 = 2 * math.log(2)
CHI2_95 = 5.991
CHI2_999 = 13.816
MISLEADING_ERROR_M = 1.0  # Assumed: a smaller error does not count as hazardous, whatever the covariance.


@dataclass(frozen=True, eq=False)
class Estimates(ArrayBatch):
    """One method's estimate of the UE's antenna at each snapshot, in the gNB frame."""

    reason: NDArray[np.object_]  # [n] the string that says why the fix is invalid; "" if it is valid
    position_m: FloatArray  # [n, 2]
    covariance_m2: FloatArray  # [n, 2, 2]
    angle_rad: FloatArray  # [n] AoA
    range_m: FloatArray  # [n] slant range

    @property
    def is_valid(self) -> BoolArray:
        """Return the [n] mask of valid fixes."""
        return np.asarray(self.reason == "", bool)

    @property
    def invalid_counts(self) -> dict[str, int]:
        """Return the number of invalid fixes for each reason, the most frequent first."""
        return dict(Counter(self.reason[~self.is_valid].tolist()).most_common())


class EstimateCollector:
    """Accumulates `Estimates` from a stream of fixes, in far less memory than the `Fix` objects need."""

    def __init__(self) -> None:
        self._reasons: list[str] = []
        self._positions_m = array("d")
        self._covariances_m2 = array("d")
        self._angles_rad = array("d")
        self._ranges_m = array("d")

    def add_fix(self, fix: Fix) -> None:
        """Append `fix`, whether it is valid or not."""
        self._reasons.append(fix.reason.value if fix.reason else "")
        self._positions_m.extend(fix.position_m[:2].tolist())
        self._covariances_m2.extend(fix.covariance_m2.ravel().tolist())
        self._angles_rad.append(fix.angle_rad)
        self._ranges_m.append(fix.range_m)

    def get_estimates(self) -> Estimates:
        """Return a copy of all the fixes added so far."""
        return Estimates(
            reason=np.array(self._reasons, object),
            position_m=np.array(self._positions_m).reshape(-1, 2),
            covariance_m2=np.array(self._covariances_m2).reshape(-1, 2, 2),
            angle_rad=np.array(self._angles_rad),
            range_m=np.array(self._ranges_m),
        )


@dataclass(frozen=True, eq=False)
class GroundTruth(ArrayBatch):
    """The true position of the UE's antenna at each snapshot, in the gNB frame. Unknown values are NaN."""

    position_m: FloatArray  # [n, 2]
    angle_rad: FloatArray  # [n] AoA
    range_m: FloatArray  # [n] slant range

    @classmethod
    def from_angles(cls, angle_rad: FloatArray) -> Self:
        """Create ground truth that has the [n] AoAs `angle_rad`, and neither positions nor ranges."""
        return cls(np.full((len(angle_rad), 2), np.nan), angle_rad, np.full(len(angle_rad), np.nan))

    @property
    def has_positions(self) -> bool:
        """Return whether any position is known."""
        return bool(np.isfinite(self.position_m).any())

    @property
    def is_known(self) -> BoolArray:
        """Return the [n] mask of snapshots with a true position, or with a true AoA if there are no positions."""
        return np.isfinite(self.position_m.sum(axis=1) if self.has_positions else self.angle_rad)


@dataclass(frozen=True, eq=False)
class EstimationErrors:
    """Absolute errors at the m snapshots that have ground truth.

    An invalid fix has an infinite error, so that a method cannot improve a percentile by invalidating its bad fixes.
    """

    is_valid: BoolArray  # [m]
    angle_deg: FloatArray  # [m]
    range_m: FloatArray  # [m]
    position_m: FloatArray  # [m] horizontal distance
    nees: FloatArray  # [m] normalized estimation error squared; NaN unless the covariance is positive definite

    @property
    def is_misleading(self) -> BoolArray:
        """Whether each of the [m] fixes is valid, over MISLEADING_ERROR_M wrong, and outside its 99.9% ellipse."""
        is_outside_ellipse = ~(self.nees <= CHI2_999)  # negated so that a NaN counts as outside
        return self.is_valid & (self.position_m > MISLEADING_ERROR_M) & is_outside_ellipse

    @classmethod
    def from_estimates(cls, estimates: Estimates, ground_truth: GroundTruth) -> Self:
        """Compare `estimates` with the `ground_truth` of the same snapshots, where that is known."""
        is_known = ground_truth.is_known
        estimates = estimates[is_known]
        ground_truth = ground_truth[is_known]
        is_valid = estimates.is_valid

        def compute_magnitude(error: FloatArray) -> FloatArray:
            """Return |`error`|, [m], with infinity where the fix is invalid or the error is not finite."""
            return np.where(is_valid & np.isfinite(error), abs(error), np.inf)

        error_m = estimates.position_m - ground_truth.position_m
        return cls(
            is_valid=is_valid,
            angle_deg=compute_magnitude(np.degrees(estimates.angle_rad - ground_truth.angle_rad)),
            range_m=compute_magnitude(estimates.range_m - ground_truth.range_m),
            position_m=compute_magnitude(np.hypot(*error_m.T)),
            nees=_compute_nees(error_m, estimates.covariance_m2),
        )


@dataclass(frozen=True, eq=False)
class PoseErrors(ArrayBatch):
    """Absolute errors of the base's pose at n true poses. They are infinite where there was no estimate."""

    position_m: FloatArray  # [n]
    heading_rad: FloatArray  # [n]; NaN if the true poses have no heading

    @classmethod
    def from_poses(cls, pose: FloatArray, true_pose: FloatArray) -> Self:
        """Compare `pose`, [n, 3] with NaN for no estimate, with `true_pose`, whose yaw is absent if always zero."""
        position_m = np.linalg.norm(pose[:, :2] - true_pose[:, :2], axis=1)
        heading_rad = abs(wrap_angle(pose[:, 2] - true_pose[:, 2]))
        has_pose = np.isfinite(position_m)
        heading_rad = np.where(has_pose, heading_rad, np.inf) if true_pose[:, 2].any() else np.full(len(pose), np.nan)
        return cls(np.where(has_pose, position_m, np.inf), heading_rad)


def compute_metrics(estimates: Estimates, ground_truth: GroundTruth) -> dict[str, float]:
    """Compute the metrics of docs/evaluation.md for `estimates`, keyed as in metrics.json.

    The angle metrics are absent if `ground_truth` is known nowhere, and the position metrics if it has no positions.
    A metric is NaN if there are no fixes to compute it from.
    """
    metrics = {"available": _compute_mean(estimates.is_valid)}
    if not ground_truth.is_known.any():
        return metrics

    errors = EstimationErrors.from_estimates(estimates, ground_truth)
    metrics["angle_p50_deg"] = compute_quantile(errors.angle_deg, 0.5)
    metrics["angle_p90_deg"] = compute_quantile(errors.angle_deg, 0.9)
    if not ground_truth.has_positions:
        return metrics

    valid_error_m = errors.position_m[errors.is_valid]
    valid_nees = errors.nees[errors.is_valid]
    has_covariance = np.isfinite(estimates.covariance_m2).any()
    return metrics | {
        "p50_m": compute_quantile(errors.position_m, 0.5),
        "p90_m": compute_quantile(errors.position_m, 0.9),
        "p99_m": compute_quantile(errors.position_m, 0.99),
        "max_m": compute_quantile(errors.position_m, 1),
        "rmse_m": math.sqrt(_compute_mean(valid_error_m**2)) if np.isfinite(valid_error_m).all() else math.nan,
        "inside_95": _compute_mean(valid_nees <= CHI2_95) if has_covariance else math.nan,
        "inside_50": _compute_mean(valid_nees <= CHI2_50) if has_covariance else math.nan,
        "misleading": _compute_mean(errors.is_misleading[errors.is_valid]),
    }


def compute_quantile(errors: FloatArray, probability: float) -> float:
    """Compute the quantile of `errors` at `probability`, or NaN if there are none.

    It takes the next higher sample and does not interpolate, because errors can be infinite.
    """
    return float(np.quantile(errors, probability, method="higher")) if len(errors) else math.nan


def _compute_nees(error_m: FloatArray, covariance_m2: FloatArray) -> FloatArray:
    """Compute eᵀ P⁻¹ e for `error_m` e, [n, 2], and `covariance_m2` P, [n, 2, 2]; NaN unless P is positive definite."""
    error_x, error_y = error_m.T
    p_xx, p_xy, _, p_yy = covariance_m2.reshape(-1, 4).T
    is_positive_definite = (p_xx > 0) & (p_xx * p_yy > p_xy**2)
    determinant = np.where(is_positive_definite, p_xx * p_yy - p_xy**2, np.nan)
    return np.asarray((p_yy * error_x**2 - 2 * p_xy * error_x * error_y + p_xx * error_y**2) / determinant)


def _compute_mean(values: FloatArray | BoolArray) -> float:
    """Return the mean of `values`, or NaN without NumPy's warning if there are none."""
    return float(values.mean()) if len(values) else math.nan
