"""Fits of the simple systematic errors that explain a difference between estimates and independent ground truth."""

from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.evaluation.metrics import Estimates, GroundTruth
from nr_positioning.evaluation.trajectory_comparison import COMPARISON_PARAMETERS

MIN_SINE_SCALE_ERROR = 0.08  # Assumed: an array's own errors change the scale of the sines by less.
MIN_RIGID_ERROR_M = 0.15  # Assumed: a smaller median error is within that of a well-registered site.
REFIT_COUNT = 3  # Assumed: each fit after the first uses only the samples that the previous one explains best...
INLIER_FRACTION = 0.7  # ...which are this fraction of all. Assumed.


class RigidError(NamedTuple):
    """The rotation about the gNB and the shift that take estimated positions to the true ones."""

    rotation_rad: float
    shift_m: float
    remaining_median_m: float  # the median position error after both


def fit_sine_scale(estimates: Estimates, ground_truth: GroundTruth) -> float | None:
    """Fit k in sin(estimated AoA) = k sin(true AoA) + c, for the valid `estimates` with `ground_truth`.

    The phase step between antennas gives the sine times the spacing in wavelengths, so k is the true spacing over the
    stated one. Return None unless k differs from 1 and explains the errors clearly better than c alone.
    """
    is_usable = estimates.is_valid & np.isfinite(estimates.angle_rad + ground_truth.angle_rad)
    if np.count_nonzero(is_usable) < COMPARISON_PARAMETERS.min_fix_count:
        return None
    sine = np.sin(estimates.angle_rad[is_usable])
    true_sine = np.sin(ground_truth.angle_rad[is_usable])
    design = np.column_stack([true_sine, np.ones(len(sine))])
    is_inlier = np.ones(len(sine), bool)
    for _ in range(REFIT_COUNT):
        coefficients = np.linalg.lstsq(design[is_inlier], sine[is_inlier], rcond=None)[0]
        residual = abs(design @ coefficients - sine)
        is_inlier = residual <= np.quantile(residual, INLIER_FRACTION)
    scale = float(coefficients[0])
    is_explained = _is_clearly_smaller(residual, abs(sine - true_sine - np.median(sine - true_sine)))
    is_varying = _is_clearly_smaller(residual, abs(sine - np.median(sine)))  # a stuck AoA would have a scale of zero
    return scale if is_explained and is_varying and abs(scale - 1) > MIN_SINE_SCALE_ERROR else None


def fit_rigid_error(estimates: Estimates, ground_truth: GroundTruth) -> RigidError | None:
    """Fit the true position as exp(jθ) p + t of the valid `estimates` p, by least squares on `ground_truth`.

    Return None unless the errors are large and that transform removes most of them.
    """
    position_m = estimates.position_m @ [1, 1j]
    true_m = ground_truth.position_m @ [1, 1j]
    is_usable = estimates.is_valid & np.isfinite(position_m + true_m)
    position_m = position_m[is_usable]
    true_m = true_m[is_usable]
    error_m = abs(position_m - true_m)
    if len(error_m) < 3 or np.median(error_m) < MIN_RIGID_ERROR_M:  # two points would always fit
        return None
    is_inlier = np.ones(len(error_m), bool)
    for _ in range(REFIT_COUNT):
        centre_m = position_m[is_inlier].mean()
        true_centre_m = true_m[is_inlier].mean()
        rotation_rad = np.angle(np.vdot(position_m[is_inlier] - centre_m, true_m[is_inlier] - true_centre_m))
        shift_m = true_centre_m - np.exp(1j * rotation_rad) * centre_m
        residual_m = abs(np.exp(1j * rotation_rad) * position_m + shift_m - true_m)
        is_inlier = residual_m <= np.quantile(residual_m, INLIER_FRACTION, method="higher")
    if not _is_clearly_smaller(residual_m, error_m):
        return None
    return RigidError(float(rotation_rad), float(abs(shift_m)), float(np.median(residual_m)))


def _is_clearly_smaller(residual: FloatArray, alternative_residual: FloatArray) -> bool:
    """Return whether the median of `residual` is decisively below that of `alternative_residual`."""
    return bool(np.median(residual) < COMPARISON_PARAMETERS.decisive_cost_ratio * np.median(alternative_residual))
