"""The prior of the AoA bias of a factory-calibrated array: a Gaussian process over the angle, as a sum of modes."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline

from nr_positioning.core.array_types import FloatArray

# The size of the expansion. Both values are assumed.
ARRAY_BIAS_MODE_COUNT = 16  # of the truncated Karhunen-Loève expansion; each mode is a state of the filter
ANGLE_SAMPLE_COUNT = 61  # at which the covariance function is sampled; odd, so that the boresight is a sample


@dataclass(frozen=True)
class ArrayBiasParameters:
    """The covariance function of the bias of the direction cosine u. Standard deviations are in units of u."""

    # The largest angle that the modes cover. Assumed: the sector and a margin.
    max_angle_rad: float = math.radians(75)
    # The length scale of the squared exponential kernel. Assumed.
    correlation_angle_rad: float = math.radians(13)
    # The standard deviation at the boresight. Assumed: about 1°.
    boresight_std: float = 0.02
    # The additional standard deviation at `edge_angle_rad`, which grows with the angle's fourth power. Assumed.
    edge_std: float = 0.05
    # The edge of the sector. Assumed: that of the default radio.
    edge_angle_rad: float = math.radians(60)
    # The limit of that growth, as a multiple of `edge_std`. Assumed.
    max_edge_factor: float = 1.5
    # The relative standard deviation of the antenna spacing, since phase centres differ from the drawing. Assumed.
    spacing_relative_std: float = 0.04
    # The anticorrelation between opposite angles, since a symmetric array has an odd bias. Assumed.
    antisymmetry: float = 0.6
    # The factor on the only mode that is nonzero at the boresight, where many arrays have no bias. Assumed.
    boresight_mode_scale: float = 0.75


ARRAY_BIAS_PARAMETERS = ArrayBiasParameters()


def evaluate_array_bias_modes(direction_cosine_u: FloatArray, derivative: int = 0) -> FloatArray:
    """Return the [..., ARRAY_BIAS_MODE_COUNT] modes φ at the true `direction_cosine_u` [...].

    The bias is Σ wₖ φₖ(u), with independent wₖ ~ N(0, 1). `derivative` is the order of the derivative by u to return.
    Outside the sampled angles, the value at the nearest end is returned.
    """
    spline = _build_mode_spline()
    return np.asarray(spline(np.clip(direction_cosine_u, spline.x[0], spline.x[-1]), derivative))


@cache
def _build_mode_spline() -> CubicSpline:
    """Compute the Karhunen-Loève modes of the bias, and interpolate them over u.

    Mode 0 is the covariance with the boresight. The others are the largest eigenvectors of the covariance conditioned
    on the boresight, so they are zero there. A rotation of the gNB frame is indistinguishable from an even bias, so
    with one gNB this prior alone determines that rotation.
    """
    parameters = ARRAY_BIAS_PARAMETERS
    angle_rad = np.linspace(-parameters.max_angle_rad, parameters.max_angle_rad, ANGLE_SAMPLE_COUNT)
    edge_factor = np.minimum((angle_rad / parameters.edge_angle_rad) ** 4, parameters.max_edge_factor)
    bias_std = parameters.boresight_std + parameters.edge_std * edge_factor

    # The covariance of bias / bias_std: a smooth error, mostly odd in the angle, plus a spacing error ∝ u = sin(angle).
    direct_kernel = np.exp(-0.5 * ((angle_rad[:, None] - angle_rad) / parameters.correlation_angle_rad) ** 2)
    mirrored_kernel = np.exp(-0.5 * ((angle_rad[:, None] + angle_rad) / parameters.correlation_angle_rad) ** 2)
    spacing_mode = parameters.spacing_relative_std * np.sin(angle_rad) / bias_std
    covariance = direct_kernel - parameters.antisymmetry * mirrored_kernel + np.outer(spacing_mode, spacing_mode)

    boresight_index = ANGLE_SAMPLE_COUNT // 2
    boresight_mode = covariance[boresight_index] / math.sqrt(covariance[boresight_index, boresight_index])
    eigenvalues, eigenvectors = np.linalg.eigh(covariance - np.outer(boresight_mode, boresight_mode))
    largest = slice(1 - ARRAY_BIAS_MODE_COUNT, None)  # the eigenvalues ascend, and mode 0 is not among them
    modes = np.column_stack(
        [parameters.boresight_mode_scale * boresight_mode, eigenvectors[:, largest] * np.sqrt(eigenvalues[largest])]
    )
    return CubicSpline(np.sin(angle_rad), bias_std[:, None] * modes)
