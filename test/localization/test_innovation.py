"""The weighting of innovations, against SciPy's multivariate t distribution."""

import numpy as np
import pytest
from scipy.stats import multivariate_t

from nr_positioning.localization.filter.innovation import weight_innovations

DEGREES_OF_FREEDOM = 4.0


@pytest.mark.parametrize("axis_count", [1, 2, 3])
def test_density_information_and_score_match_reference(axis_count):
    rng = np.random.default_rng(axis_count)
    factors = rng.normal(size=(5, axis_count, axis_count))
    covariances = factors @ factors.swapaxes(1, 2)
    innovations = 3 * rng.normal(size=(5, axis_count))
    noise_variance = rng.uniform(0.1, 2, axis_count)
    log_std_step = 1e-6

    results = weight_innovations(innovations, covariances, noise_variance, DEGREES_OF_FREEDOM)

    for innovation, covariance, weighted, information, density, score in zip(
        innovations, covariances, *results, strict=True
    ):
        scale_matrix = covariance + np.diag(noise_variance)
        noise_fraction = np.trace(np.linalg.solve(scale_matrix, np.diag(noise_variance))) / axis_count
        expected_density = multivariate_t(shape=scale_matrix, df=DEGREES_OF_FREEDOM / noise_fraction).pdf(innovation)
        t_density = multivariate_t(shape=scale_matrix, df=DEGREES_OF_FREEDOM).pdf(innovation)
        squared_distance = innovation @ np.linalg.solve(scale_matrix, innovation)
        noise_factor = (DEGREES_OF_FREEDOM + squared_distance) / (DEGREES_OF_FREEDOM + axis_count)
        expected_information = np.linalg.inv(covariance + noise_factor * np.diag(noise_variance))
        perturbed_densities = [
            multivariate_t(shape=covariance + np.diag(variance), df=DEGREES_OF_FREEDOM).pdf(innovation)
            for variance in noise_variance * np.exp(2 * log_std_step * np.eye(axis_count))
        ]
        assert density == pytest.approx(expected_density)
        np.testing.assert_allclose(information, expected_information)
        np.testing.assert_allclose(weighted, expected_information @ innovation)
        np.testing.assert_allclose(score, np.log(perturbed_densities / t_density) / log_std_step, atol=1e-4)
