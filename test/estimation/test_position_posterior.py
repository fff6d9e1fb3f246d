"""The projection of a direct path mixture to positions, and the moments of the result."""

import numpy as np
import pytest
from plane_waves import RADIO, create_snapshot

from nr_positioning.core import mounting
from nr_positioning.estimation import position_posterior
from nr_positioning.estimation.direct_path.mixture import DirectPathMixture
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.position_posterior import PositionSamples
from nr_positioning.estimation.posterior_summary import summarize_posterior

POSITION_M = np.array([6.0, 2.0, -1.5])
MAX_RANGE_M = 60.0


def sample_posterior(mixture, snapshot):
    metadata = SnapshotMetadata.from_snapshots([snapshot])
    return PositionSamples.from_mixture(mixture, metadata, RADIO, MAX_RANGE_M, is_dense=False)


@pytest.mark.parametrize("name", ["U_INDEX", "V_INDEX", "RANGE_INDEX"])
def test_kernel_axis_index_matches_core(name):
    assert getattr(position_posterior, name) == getattr(mounting, name)


def test_sample_buffer_has_room_for_every_step_count():
    parameters = position_posterior.PARAMETERS
    wide_range_step_count = parameters.range_step_count + parameters.dense_step_count // 2

    largest_count = max(parameters.bearing_step_count, parameters.dense_step_count, wide_range_step_count)

    assert largest_count <= parameters.elevation_step_count


def test_component_with_nan_weight_has_no_samples():
    """A snapshot with a single active antenna gives such a component."""
    mixture = DirectPathMixture.from_gaussian(np.full((1, 3), np.nan), np.full((1, 3), np.nan))
    mixture.weight[:] = np.nan

    posterior = sample_posterior(mixture, create_snapshot(POSITION_M))

    assert posterior.start_index.tolist() == [0, 0]


def test_snapshot_samples_are_positions_and_writable_weights():
    mixture = DirectPathMixture.from_gaussian(np.array([[0.3, 0, 6.5]]), np.array([[0.01, np.inf, 0.1]]))
    posterior = sample_posterior(mixture, create_snapshot(POSITION_M))

    position_m, weight = posterior.get_snapshot_samples(0)

    np.testing.assert_array_equal(position_m.T, [posterior.samples["x_m"], posterior.samples["y_m"]])
    assert np.shares_memory(weight, posterior.weight)


@pytest.mark.parametrize("tilt_roll_rad", [(0.0, 0.0), (0.3, 0.0), (0.3, -0.4), (0.1, np.pi)])
def test_narrow_component_matches_linearized_covariance(tilt_roll_rad):
    snapshot = create_snapshot(POSITION_M, tilt_roll_rad=tilt_roll_rad)
    mean, jacobian = snapshot.mounting.linearize_measurement(POSITION_M[:2])
    std = np.array([0.02, np.inf, 0.2])
    mixture = DirectPathMixture.from_gaussian(mean[None], std[None])
    expected_covariance_m2 = np.linalg.inv(jacobian.T @ np.diag(std**-2) @ jacobian)

    posterior = sample_posterior(mixture, snapshot)

    summary = summarize_posterior(
        posterior.samples, posterior.weight, 1.0, mixture.weight[0], mean[None], std[None], has_toa_range=True
    )

    np.testing.assert_allclose([summary.x_m, summary.y_m], POSITION_M[:2], atol=2e-3)
    covariance_m2 = [[summary.xx_m2, summary.xy_m2], [summary.xy_m2, summary.yy_m2]]
    np.testing.assert_allclose(covariance_m2, expected_covariance_m2, rtol=0.02, atol=2e-4)
