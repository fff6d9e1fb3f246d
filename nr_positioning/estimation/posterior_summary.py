"""The point estimate of a position posterior, and the second moments about it."""

import math
from typing import NamedTuple

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_subroutine
from nr_positioning.estimation.position_posterior import SampleArray


class SummaryParameters(NamedTuple):
    """The tuning of the point estimate. The kernels read `PARAMETERS` as compile-time constants."""

    # The distance at which the pseudo-Huber loss of the estimate changes from quadratic to linear. Assumed.
    huber_scale_m: float = 1.0
    # The number of reweighted least squares iterations. Assumed.
    iteration_count: int = 6
    # The standard deviation that is added to x and y, so that the covariance is positive definite.
    # Assumed: negligible beside a site model's stds of a few centimetres, whose fit does not include it.
    min_position_std_m: float = 0.001


PARAMETERS = SummaryParameters()


class PosteriorSummary(NamedTuple):
    """The posterior of one snapshot. The estimate and its second moments are NaN if no sample has any weight."""

    # The robust estimate.
    x_m: float
    y_m: float
    u: float
    range_m: float
    # The second moments of the samples about that estimate.
    xx_m2: float
    xy_m2: float
    yy_m2: float
    u_variance: float
    range_variance_m2: float
    # The mixture component with the largest weight.
    dominant_u: float
    dominant_v: float
    dominant_range_m: float
    dominant_u_std: float
    dominant_v_std: float
    dominant_range_std_m: float

    los_probability: float  # the sum of the mixture's weights
    feasible_weight: float  # the part of that sum which is consistent with a position at the UE's height


class _Estimate(NamedTuple):
    """The point estimate in `PosteriorSummary`."""

    x_m: float
    y_m: float
    u: float
    range_m: float


@compile_subroutine
def summarize_posterior(
    samples: SampleArray,
    sample_weight: FloatArray,
    feasible_weight: float,
    component_weight: FloatArray,
    mean: FloatArray,
    std: FloatArray,
    has_toa_range: bool,
) -> PosteriorSummary:
    """Summarize the posterior of one snapshot, whose delay gives the range if `has_toa_range`.

    `samples`, `sample_weight` and `feasible_weight` are its part of `PositionSamples`, and `component_weight`, `mean`
    and `std` its row of the `DirectPathMixture` from which they were sampled.
    """
    dominant = component_weight.argmax()
    dominant_u, dominant_v, dominant_range_m = mean[dominant]
    dominant_u_std, dominant_v_std, dominant_range_std_m = std[dominant]

    estimate = _Estimate(math.nan, math.nan, math.nan, math.nan)
    moments = (math.nan, math.nan, math.nan, math.nan, math.nan)
    if sample_weight.sum() > 0:
        estimate = _compute_robust_estimate(samples, sample_weight)
        if dominant_v_std == math.inf and not has_toa_range:
            # Neither the elevation nor the ToA gives a range. Use the component's nominal range unless it is NaN:
            # for a round trip with an unknown delay offset, that is the range with a zero offset.
            estimate = _move_to_range(estimate, samples, dominant_range_m)
        moments = _compute_second_moments(estimate, samples, sample_weight)
    xx_m2, xy_m2, yy_m2, u_variance, range_variance_m2 = moments
    return PosteriorSummary(
        x_m=estimate.x_m,
        y_m=estimate.y_m,
        u=estimate.u,
        range_m=estimate.range_m,
        xx_m2=xx_m2,
        xy_m2=xy_m2,
        yy_m2=yy_m2,
        u_variance=u_variance,
        range_variance_m2=range_variance_m2,
        dominant_u=dominant_u,
        dominant_v=dominant_v,
        dominant_range_m=dominant_range_m,
        dominant_u_std=dominant_u_std,
        dominant_v_std=dominant_v_std,
        dominant_range_std_m=dominant_range_std_m,
        los_probability=float(component_weight.sum()),
        feasible_weight=feasible_weight,
    )


@compile_subroutine
def _compute_robust_estimate(samples: SampleArray, weight: FloatArray) -> _Estimate:
    """Return the position that minimizes the pseudo-Huber loss over `samples`, with its u and range.

    The loss is Σ `weight` mode_weight √(`huber_scale_m`² + |sample - estimate|²), which acts as a mean of near and a
    median of distant samples. Iteratively reweighted least squares minimizes it, starting at the weighted mean. u and
    the range are averaged with the same weights as x and y.
    """
    estimate = _Estimate(0.0, 0.0, 0.0, 0.0)
    for iteration in range(PARAMETERS.iteration_count):
        x_sum = 0.0
        y_sum = 0.0
        u_sum = 0.0
        range_sum = 0.0
        weight_sum = 0.0
        for row in range(len(weight)):
            sample = samples[row]
            robust_weight = weight[row] * sample["mode_weight"]
            if iteration > 0:
                squared_distance_m2 = (sample["x_m"] - estimate.x_m) ** 2 + (sample["y_m"] - estimate.y_m) ** 2
                robust_weight /= math.sqrt(PARAMETERS.huber_scale_m**2 + squared_distance_m2)
            x_sum += robust_weight * sample["x_m"]
            y_sum += robust_weight * sample["y_m"]
            u_sum += robust_weight * sample["u"]
            range_sum += robust_weight * sample["range_m"]
            weight_sum += robust_weight
        estimate = _Estimate(x_sum / weight_sum, y_sum / weight_sum, u_sum / weight_sum, range_sum / weight_sum)
    return estimate


@compile_subroutine
def _move_to_range(estimate: _Estimate, samples: SampleArray, range_m: float) -> _Estimate:
    """Return `estimate` with its position interpolated between the first two `samples` that enclose `range_m`.

    If no consecutive samples enclose it, as when `range_m` is NaN, return `estimate` unchanged.
    """
    for row in range(len(samples) - 1):
        near = samples[row]
        far = samples[row + 1]
        if near["range_m"] <= range_m < far["range_m"]:
            fraction = (range_m - near["range_m"]) / (far["range_m"] - near["range_m"])
            x_m = near["x_m"] + fraction * (far["x_m"] - near["x_m"])
            y_m = near["y_m"] + fraction * (far["y_m"] - near["y_m"])
            return _Estimate(x_m, y_m, estimate.u, range_m)
    return estimate


@compile_subroutine
def _compute_second_moments(
    estimate: _Estimate, samples: SampleArray, weight: FloatArray
) -> tuple[float, float, float, float, float]:
    """Return the moments xx, xy, yy, uu and range-range of `samples` about `estimate`, averaged with `weight`.

    A sample at p adds its own covariance, (radial variance p pᵀ + tangential variance p⊥ p⊥ᵀ) / |p|².
    """
    xx_m2 = PARAMETERS.min_position_std_m**2
    xy_m2 = 0.0
    yy_m2 = PARAMETERS.min_position_std_m**2
    u_variance = 0.0
    range_variance_m2 = 0.0
    weight_sum = weight.sum()
    for row in range(len(weight)):
        sample = samples[row]
        probability = weight[row] / weight_sum
        x_m = sample["x_m"]
        y_m = sample["y_m"]
        tangential = sample["tangential_variance_m2"] / (x_m**2 + y_m**2)
        radial = sample["radial_variance_m2"] / (x_m**2 + y_m**2)
        xx_m2 += probability * ((x_m - estimate.x_m) ** 2 + tangential * y_m**2 + radial * x_m**2)
        xy_m2 += probability * ((x_m - estimate.x_m) * (y_m - estimate.y_m) + (radial - tangential) * x_m * y_m)
        yy_m2 += probability * ((y_m - estimate.y_m) ** 2 + tangential * x_m**2 + radial * y_m**2)
        u_variance += probability * ((sample["u"] - estimate.u) ** 2 + sample["u_variance"])
        range_variance_m2 += probability * (sample["range_m"] - estimate.range_m) ** 2
    return xx_m2, xy_m2, yy_m2, u_variance, range_variance_m2
