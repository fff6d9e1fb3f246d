"""The two steps of a Kalman update that touch the whole covariance, for any measurement of one gNB."""

from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.localization.filter.clock_offset import MeasuredPositions
from nr_positioning.localization.filter.gaussian_mixture import COMMON_STATE_COUNT, GaussianMixture, GnbBlock
from nr_positioning.localization.models.measurement_model import Linearization


class MeasurementPrediction(NamedTuple):
    """The moments of a measurement with the Jacobian H under each component."""

    mean: FloatArray  # [c, k]
    cross_covariance: FloatArray  # [c, k, n] H P
    covariance: FloatArray  # [c, k, k] H P Hᵀ


def predict_measurement(
    mixture: GaussianMixture, block: GnbBlock, positions: MeasuredPositions, linearization: Linearization
) -> MeasurementPrediction:
    """Return the moments under `mixture` of h(p) + B e, given by `linearization` at the `positions` p.

    e is the states `block`.
    """
    value, position_jacobian, bias_jacobian = linearization
    jacobian = np.zeros((*value.shape, mixture.state_count))
    jacobian[..., :COMMON_STATE_COUNT] = position_jacobian @ positions.jacobian
    jacobian[..., block.states] = bias_jacobian[..., : mixture.block_length]
    bias, cross_covariance, covariance = _project_moments(
        mixture.mean, mixture.covariance, jacobian, block.states.start
    )
    return MeasurementPrediction(value + bias, cross_covariance, covariance)


@compile_kernel
def _project_moments(
    mean: FloatArray, covariance: FloatArray, jacobian: FloatArray, first_bias_index: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return B e [c, k], H P [c, k, n] and H P Hᵀ [c, k, k] for x = `mean`, P = `covariance` and H = `jacobian`.

    B and e are the parts of H and x from `first_bias_index` on. Most elements of H are zero, and are skipped.
    """
    component_count, axis_count, state_count = jacobian.shape
    bias = np.zeros((component_count, axis_count))
    cross_covariance = np.zeros((component_count, axis_count, state_count))
    projected_covariance = np.zeros((component_count, axis_count, axis_count))
    for component in range(component_count):
        for axis in range(axis_count):
            for row in range(state_count):
                factor = jacobian[component, axis, row]
                if factor == 0:
                    continue
                if row >= first_bias_index:
                    bias[component, axis] += factor * mean[component, row]
                for column in range(state_count):
                    cross_covariance[component, axis, column] += factor * covariance[component, row, column]
            for other_axis in range(axis_count):
                element = 0.0
                for column in range(state_count):
                    element += cross_covariance[component, axis, column] * jacobian[component, other_axis, column]
                projected_covariance[component, axis, other_axis] = element
    return bias, cross_covariance, projected_covariance


@compile_kernel
def apply_correction(
    mean: FloatArray,
    covariance: FloatArray,
    cross_covariance: FloatArray,
    mean_change: FloatArray,
    covariance_change: FloatArray,
) -> None:
    """Apply x ← x + Cᵀ m and P ← P + Cᵀ D C in place to x = `mean` [c, n] and P = `covariance` [c, n, n].

    C is `cross_covariance` [c, k, n], m is `mean_change` [c, k], and D is `covariance_change` [c, k, k].
    """
    component_count, axis_count, state_count = cross_covariance.shape
    for component in range(component_count):
        for row in range(state_count):
            for axis in range(axis_count):
                mean[component, row] += cross_covariance[component, axis, row] * mean_change[component, axis]
                factor = 0.0  # an element of Cᵀ D
                for inner in range(axis_count):
                    factor += cross_covariance[component, inner, row] * covariance_change[component, inner, axis]
                if factor != 0:  # it is zero for an excluded source, and for the states of an unmeasured axis
                    for column in range(state_count):
                        covariance[component, row, column] += factor * cross_covariance[component, axis, column]
