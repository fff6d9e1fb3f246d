"""Fits the map of the AoA's bias by robust kernel regression, and scores it on held-out fixes."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_model import FixErrorModel
from nr_positioning.core.mounting import U_INDEX
from nr_positioning.estimation.model.aoa_bias_map import NODE_SPACING_M, AoaBiasMap
from nr_positioning.localization.models.decorrelation import DECORRELATION_SPACING_M
from nr_positioning.training.calibration.error_model_fit import FixErrors


@dataclass(frozen=True)
class AoaBiasFitParameters:
    """The parameters of `fit_aoa_bias_map`."""

    # The std of the Gaussian kernel. Measured: in H-WILD's office, 0.3 to 0.8 m predict another training walk alike.
    kernel_std_m: float = 0.5
    # The kernel ends at this many stds. Assumed.
    kernel_radius_stds: float = 3.0
    # A bias of zero has the weight of this length of the route. Measured: likewise, for 1 to 5 m.
    prior_length_m: float = 2.0
    # The number of iterations of the reweighted least squares. Assumed.
    iteration_count: int = 4


PARAMETERS = AoaBiasFitParameters()


def fit_aoa_bias_map(errors: FixErrors, model: FixErrorModel) -> AoaBiasMap | None:
    """Return the map of those `errors` of u that the gains of `model` leave, or None if no u was measured.

    With the Gaussian kernel k, k(0) = 1, the residuals e at the positions p, and w₀ = `prior_length_m`:

        b(p) = Σ wᵢ k(p - pᵢ) eᵢ / (w₀ + Σ wᵢ k(p - pᵢ))

    wᵢ is the length of route that a fix represents, times its precision under Student's t relative to the median.
    """
    errors = errors[np.isfinite(errors.std[:, U_INDEX])]
    if not len(errors):
        return None
    margin_m = PARAMETERS.kernel_radius_stds * PARAMETERS.kernel_std_m + NODE_SPACING_M
    origin_m = errors.position_m.min(0).astype(float) - margin_m
    x_index, y_index = np.rint((errors.position_m - origin_m) / NODE_SPACING_M).astype(int).T
    x_count, y_count = np.ceil((np.ptp(errors.position_m, axis=0) + 2 * margin_m) / NODE_SPACING_M).astype(int) + 1
    kernel_std_nodes = PARAMETERS.kernel_std_m / NODE_SPACING_M

    def sum_with_kernel(values: FloatArray) -> FloatArray:
        """Return Σ k(p - pᵢ) `values`ᵢ at each node p."""
        grid = np.zeros((x_count, y_count))
        np.add.at(grid, (x_index, y_index), values)
        mean = gaussian_filter(grid, kernel_std_nodes, mode="constant", truncate=PARAMETERS.kernel_radius_stds)
        return np.asarray(math.tau * kernel_std_nodes**2 * mean)

    residual, scale = _compute_residuals(errors, model)
    length_m = np.minimum(errors.distance_m, DECORRELATION_SPACING_M)
    bias_u = np.zeros((x_count, y_count))
    for _ in range(PARAMETERS.iteration_count):
        precision = 1 / (model.degrees_of_freedom * scale**2 + (residual - bias_u[x_index, y_index]) ** 2)
        weight = length_m * precision / np.median(precision)
        bias_u = sum_with_kernel(weight * residual) / (PARAMETERS.prior_length_m + sum_with_kernel(weight))
    return AoaBiasMap(origin_m, bias_u.astype(np.float32))


def compute_aoa_loss(errors: FixErrors, model: FixErrorModel) -> float:
    """Return Σ w log(1 + e² / (f σ²)) over the `errors` of u: Student's t loss with the f and σ of `model`.

    w is the length of route that a fix represents.
    """
    residual, scale = _compute_residuals(errors, model)
    length_m = np.minimum(errors.distance_m, DECORRELATION_SPACING_M)
    return float(length_m @ np.log1p((residual / scale) ** 2 / model.degrees_of_freedom))


def _compute_residuals(errors: FixErrors, model: FixErrorModel) -> tuple[FloatArray, FloatArray]:
    """Return each of `errors` of u less its mean under `model`, and its scale, which is infinite without a u."""
    mean_u, _ = model.predict_mean_u(errors.true_value[:, U_INDEX])
    return errors.value[:, U_INDEX] - mean_u, math.hypot(*model.u) * errors.std[:, U_INDEX]
