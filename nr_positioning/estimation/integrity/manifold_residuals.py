"""The evidence that the learned array manifold gives on a horizontal phase gradient.

On an ideal array, a phase gradient equals another AoA. A real array's manifold error depends on the AoA, so the first
path fits the learned manifold best at its true direction.
"""

from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.estimation.frontend.multipath import MultipathEstimator


class ManifoldLikelihoodParameters(NamedTuple):
    """The tuning of the manifold log-likelihood."""

    # The exponent of the heavy-tailed likelihood. Assumed.
    exponent: float = 1.5
    # The mean square phase residual, in rad², that even an undisturbed first path has. Assumed.
    min_noise_variance: float = 0.001
    # The same per unit of the first path residual power that training has measured, if that gives more. Assumed.
    variance_per_residual_power: float = 0.4
    # The limit to which one update's residuals are clipped in their moving average. Assumed.
    mean_clip_rad: float = 0.2


PARAMETERS = ManifoldLikelihoodParameters()

_MIN_V_PERIOD = 1e-9  # Assumed: prevents a division by zero for a linear array, which has no extent in v.


class ArrayManifold(NamedTuple):
    """The calibrated response of an array, as a kernel reads it. Antennas are in `Radio.antenna_order`."""

    tables: ComplexArray  # [2, directions, antennas] the response's factors over the grids of u and of v
    max_unambiguous_uv: FloatArray  # [2] the extent of those grids on each side of zero
    electrical_position_rad: FloatArray  # [antennas, 2] the phase per unit of u and of v
    off_manifold_projector: FloatArray  # [antennas, antennas] removes what another direction or amplitude explains
    second_polarisation_index: int  # the first antenna of the second polarisation

    @classmethod
    def from_estimator(cls, estimator: MultipathEstimator) -> Self:
        """Return the manifold with which `estimator` fits paths."""
        return cls(
            estimator.manifold_tables,
            estimator.front_end.radio.max_unambiguous_uv,
            estimator.electrical_position_rad,
            estimator.off_manifold_projector,
            estimator.second_polarisation_index,
        )


@compile_kernel
def compute_gradient_residuals(
    manifold: ArrayManifold, response: ComplexArray, direction_cosines: FloatArray, shifts_u: FloatArray
) -> FloatArray:
    """Return the first path's phase residuals in rad, [shifts, antennas], for each phase gradient in `shifts_u`.

    If a gradient has added s to the u of the measured `direction_cosines` (u, v), the expected response is a(u - s, v)
    exp(j s k), where a is `manifold` and k are the electrical positions along y. The residual is the phase of the
    measured `response`, [antennas], divided by the expected one. Each polarisation's common phase is removed from it,
    and so is the linear phase that another direction would explain.
    """
    antenna_count = len(response)
    last_index = manifold.tables.shape[1] - 1
    u_period = 2 * manifold.max_unambiguous_uv[0]
    v_period = 2 * manifold.max_unambiguous_uv[1] + _MIN_V_PERIOD
    v_index = round((direction_cosines[1] / v_period + 0.5) % 1 * last_index)
    residuals_rad = np.zeros((len(shifts_u), antenna_count))
    ratio = np.empty(antenna_count, np.complex128)
    for row, shift_u in enumerate(shifts_u):
        u_index = round(((direction_cosines[0] - shift_u) / u_period + 0.5) % 1 * last_index)
        first_polarisation_sum = 0j
        second_polarisation_sum = 0j
        for antenna in range(antenna_count):
            gradient = np.exp(1j * shift_u * manifold.electrical_position_rad[antenna, 0])
            expected = manifold.tables[0, u_index, antenna] * manifold.tables[1, v_index, antenna] * gradient
            ratio[antenna] = response[antenna] * expected.conjugate()
            if antenna < manifold.second_polarisation_index:
                first_polarisation_sum += ratio[antenna]
            else:
                second_polarisation_sum += ratio[antenna]
        for antenna in range(antenna_count):
            is_first_polarisation = antenna < manifold.second_polarisation_index
            amplitude = first_polarisation_sum if is_first_polarisation else second_polarisation_sum
            phase_rad = np.angle(ratio[antenna] * amplitude.conjugate())
            for column in range(antenna_count):
                residuals_rad[row, column] += phase_rad * manifold.off_manifold_projector[antenna, column]
    return residuals_rad


@compile_kernel
def compute_manifold_log_likelihood(residuals_rad: FloatArray, first_path_residual_power: float) -> FloatArray:
    """Return -exponent log(noise variance + mean square) for each row of `residuals_rad`, [rows, antennas].

    The tail is heavy because the residuals' scale differs between snapshots. The noise variance grows with the site's
    `first_path_residual_power`.
    """
    multipath_variance = PARAMETERS.variance_per_residual_power * first_path_residual_power
    mean_square: FloatArray = (residuals_rad**2).sum(1) / residuals_rad.shape[1]
    return -PARAMETERS.exponent * np.log(max(PARAMETERS.min_noise_variance, multipath_variance) + mean_square)


@compile_kernel
def subtract_moving_mean(
    residuals_rad: FloatArray, mean_residuals_rad: FloatArray, smoothing_factor: float
) -> FloatArray:
    """Return `residuals_rad` minus `mean_residuals_rad`, both [rows, antennas], and then update the means in place.

    This removes small constant errors of the chain phases, which are no evidence of a gradient. Each mean moves by
    `smoothing_factor` times that difference, clipped to ±`mean_clip_rad`.
    """
    centred_residuals_rad = residuals_rad - mean_residuals_rad
    clip_rad = PARAMETERS.mean_clip_rad
    mean_residuals_rad += np.clip(centred_residuals_rad, -clip_rad, clip_rad) * smoothing_factor
    return centred_residuals_rad
