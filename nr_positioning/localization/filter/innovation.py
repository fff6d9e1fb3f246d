"""The weighting of innovations whose white noise follows Student's t distribution."""

import math

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine

MIN_NOISE_FRACTION = 1e-3  # Assumed: keeps the degrees of freedom finite; the density is then almost normal.


@compile_kernel
def weight_innovations(
    innovation: FloatArray, predicted_covariance: FloatArray, noise_variance: FloatArray, degrees_of_freedom: float
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the terms of a Kalman update with the `innovation` y [c, k] and the `predicted_covariance` C [c, k, k].

    With R the diagonal matrix `noise_variance` [k], f = `degrees_of_freedom`, S = C + R and d² = yᵀ S⁻¹ y:

        w = (f + k) / (f + d²),    S' = C + R / w

    The results are S'⁻¹ y [c, k]; S'⁻¹ [c, k, k]; the density of y [c]; and each axis's expected squared noise in units
    of its variance, minus one: Rᵢᵢ (w (S⁻¹ y)ᵢ² - S⁻¹ᵢᵢ), [c, k].

    Only the noise has heavy tails, so the density is Student's t with the scale matrix S and f / s degrees of freedom,
    where s = tr(S⁻¹ R) / k is the noise's fraction of S. That approximation is exact for s = 1 and for s → 0.
    """
    component_count, axis_count = innovation.shape
    weighted_innovation = np.empty((component_count, axis_count))
    information = np.empty((component_count, axis_count, axis_count))
    density = np.empty(component_count)
    score = np.empty((component_count, axis_count))

    for component in range(component_count):
        covariance = predicted_covariance[component]
        inverse = information[component]
        solution = weighted_innovation[component]
        determinant = _solve_system(covariance, noise_variance, 1.0, innovation[component], inverse, solution)
        squared_distance = 0.0
        noise_fraction = 0.0
        for axis in range(axis_count):
            squared_distance += innovation[component, axis] * solution[axis]
            noise_fraction += noise_variance[axis] * inverse[axis, axis] / axis_count
        effective_degrees = degrees_of_freedom / max(noise_fraction, MIN_NOISE_FRACTION)
        density[component] = _compute_t_density(squared_distance, determinant, effective_degrees, axis_count)
        weight = (degrees_of_freedom + axis_count) / (degrees_of_freedom + squared_distance)
        for axis in range(axis_count):
            score[component, axis] = noise_variance[axis] * (weight * solution[axis] ** 2 - inverse[axis, axis])
        _solve_system(covariance, noise_variance, 1 / weight, innovation[component], inverse, solution)
    return weighted_innovation, information, density, score


@compile_kernel
def compute_pda_changes(
    weighted_innovation: FloatArray, information: FloatArray, inlier_probability: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the arguments of `apply_correction` for a fix that is an inlier with β = `inlier_probability` [c].

    With g = `weighted_innovation` [c, k] and S'⁻¹ = `information` [c, k, k], they are β g and β ((1 - β) g gᵀ - S'⁻¹).
    """
    component_count, axis_count = weighted_innovation.shape
    mean_change = np.empty((component_count, axis_count))
    covariance_change = np.empty((component_count, axis_count, axis_count))
    for component in range(component_count):
        beta = inlier_probability[component]
        for row in range(axis_count):
            mean_change[component, row] = beta * weighted_innovation[component, row]
            for column in range(axis_count):
                spread = (1 - beta) * weighted_innovation[component, row] * weighted_innovation[component, column]
                covariance_change[component, row, column] = beta * (spread - information[component, row, column])
    return mean_change, covariance_change


@compile_subroutine
def _compute_t_density(
    squared_distance: float, determinant: float, degrees_of_freedom: float, axis_count: int
) -> float:
    """Return the density of Student's t with `degrees_of_freedom` in `axis_count` dimensions.

    `squared_distance` is the squared Mahalanobis distance by its scale matrix, and `determinant` that matrix's.
    """
    exponent = (degrees_of_freedom + axis_count) / 2
    log_gamma_ratio = math.lgamma(exponent) - math.lgamma(degrees_of_freedom / 2)
    log_tail = -exponent * math.log1p(squared_distance / degrees_of_freedom)
    return math.exp(log_gamma_ratio + log_tail) / math.sqrt((degrees_of_freedom * math.pi) ** axis_count * determinant)


@compile_subroutine
def _solve_system(
    covariance: FloatArray,
    noise_variance: FloatArray,
    noise_factor: float,
    vector: FloatArray,
    inverse: FloatArray,
    solution: FloatArray,
) -> float:
    """Write S⁻¹ to `inverse` [k, k] and S⁻¹ `vector` to `solution` [k], and return the determinant of S.

    S is `covariance` plus the diagonal `noise_factor` `noise_variance`. It is positive definite, so Gauss-Jordan
    elimination needs no pivoting. For k ≤ 3 that is much faster than a call to LAPACK.
    """
    size = len(vector)
    for row in range(size):
        for column in range(size):
            inverse[row, column] = covariance[row, column]
        inverse[row, row] += noise_factor * noise_variance[row]

    determinant = 1.0
    for step in range(size):
        pivot = inverse[step, step]
        determinant *= pivot
        inverse[step, step] = 1
        for column in range(size):
            inverse[step, column] /= pivot
        for row in range(size):
            if row != step:
                factor = inverse[row, step]
                inverse[row, step] = 0
                for column in range(size):
                    inverse[row, column] -= factor * inverse[step, column]

    for row in range(size):
        solution[row] = 0
        for column in range(size):
            solution[row] += inverse[row, column] * vector[column]
    return determinant
