"""The protection level: a bound on the position error that holds with a stated probability."""

import math

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D

# The probability, at any one time, that the position error exceeds the protection level. Assumed: test runs of some
# thousand poses can refute it, and the Gaussian model does not describe rarer errors. It is not a safety rating.
INTEGRITY_RISK = 1e-3
DEFAULT_ALERT_LIMIT_M = 1.0  # Assumed: the error from which a pose counts as misleading.


def compute_protection_level(estimate: PoseWithCovariance2D | None) -> float:
    """Return the protection level in m of `estimate`, which is infinite without one."""
    return float(compute_protection_levels(estimate.covariance[:2, :2])) if estimate else math.inf


def compute_protection_levels(covariance_m2: FloatArray) -> FloatArray:
    """Return the radii in m that errors with `covariance_m2`, [..., 2, 2], exceed with a probability of at most p.

    With p = INTEGRITY_RISK and the largest eigenvalue λ of a covariance, it is √(-2 λ ln p) = 3.72 √λ. That circle
    encloses the ellipse which holds a Gaussian error with the probability 1 - p.
    """
    return np.asarray(np.sqrt(-2 * np.linalg.eigvalsh(covariance_m2)[..., -1] * math.log(INTEGRITY_RISK)))
