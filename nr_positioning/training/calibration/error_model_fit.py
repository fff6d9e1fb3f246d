"""Fits the tracker's `FixErrorModel` to the errors of labelled fixes, by maximum a posteriori estimation."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_model import (
    DEFAULT_ERROR_MODEL,
    ERROR_STD_FRACTIONS,
    MAX_PARAMETER_VALUE,
    MIN_PARAMETER_VALUE,
    FixErrorModel,
)
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.models.error_scale import StatedStdAverage
from nr_positioning.localization.models.measurement_model import MIN_GROUND_RANGE_M, OUTLIER_SPAN

FINITE_DIFFERENCE_STEP = 1e-5  # In standard deviations of the prior, for the gradient of the fit. Assumed.


@dataclass(frozen=True)
class ErrorModelFitParameters:
    """The prior of the fit, which is log-normal about DEFAULT_ERROR_MODEL."""

    # The std of the logarithm of the factor that an axis's three fractions have in common. Assumed.
    scale_log_std: float = 1.0
    # That of each parameter's own factor. Assumed.
    shape_log_std: float = 0.5
    # The median of the lateral error. Assumed: the size of a robot's antenna mount and of a label's error.
    lateral_median_m: float = 0.1
    # The std of its logarithm. Assumed: it may be a hundredth of that.
    lateral_log_std: float = 2.0
    # The quantile of the ranges below which the run has too few fixes to show that error. Assumed.
    near_range_quantile: float = 0.05
    # Those of the gains at the boresight and at ±90°, relative to the median stated std of u. Assumed.
    boresight_gain_log_std: float = 0.25
    edge_gain_log_std: float = 1.0
    # The least ratio of the regional error to the whole, if the labels were smoothed from the same fixes, which hides
    # that error. Derived: the ratio of the default model.
    min_regional_ratio: float = ERROR_STD_FRACTIONS.regional_multipath / math.hypot(*ERROR_STD_FRACTIONS)
    # The same for independent labels, since one run does not show how the site changes between days. Assumed: half.
    min_independent_regional_ratio: float = min_regional_ratio / 2


PARAMETERS = ErrorModelFitParameters()
# The upper limit on an innovation's degrees of freedom. Assumed: it limits the rounding error of the log-gamma
# function, which would disturb the optimizer's finite differences.
MAX_EFFECTIVE_DEGREES = 200.0


@dataclass(frozen=True, eq=False)
class FixErrors(ArrayBatch):
    """The errors of one gNB's fixes, in the order in which they were measured."""

    value: FloatArray  # [fixes, 3] the measured u, v and range
    true_value: FloatArray  # [fixes, 3] from the labels
    std: FloatArray  # [fixes, 3] as stated; infinite on an axis that was not measured
    distance_m: FloatArray  # [fixes] the decorrelation distance from the previous fix
    position_m: FloatArray  # [fixes, 2] the labels


def fit_error_model(errors: FixErrors, has_independent_labels: bool = False) -> FixErrorModel:
    """Return the most probable model of `errors`. An axis without measurements keeps the default fractions.

    `has_independent_labels` says that the true values were not estimated from the same fixes.
    """
    u_stds = errors.std[np.isfinite(errors.std[:, U_INDEX]), U_INDEX]
    if not len(u_stds):
        return DEFAULT_ERROR_MODEL
    part_stds = _compute_part_stds(errors)
    median_values = replace(DEFAULT_ERROR_MODEL, lateral_std_m=PARAMETERS.lateral_median_m).to_array()
    prior_factor = _create_prior_factor(float(np.median(u_stds)))

    def create_model(deviations: FloatArray) -> FixErrorModel:
        """Return the model for `deviations` from the medians, whose prior is N(0, I)."""
        values = median_values * np.exp(prior_factor @ deviations)
        return FixErrorModel.from_array(values.clip(MIN_PARAMETER_VALUE, MAX_PARAMETER_VALUE))

    def compute_negative_log_posterior(deviations: FloatArray) -> float:
        return float(deviations @ deviations / 2 - _compute_log_likelihood(create_model(deviations), errors, part_stds))

    initial_deviations = np.zeros(prior_factor.shape[1])
    options = {"eps": FINITE_DIFFERENCE_STEP}
    result = minimize(compute_negative_log_posterior, initial_deviations, method="L-BFGS-B", options=options)
    model = create_model(result.x)
    min_ratio = PARAMETERS.min_independent_regional_ratio if has_independent_labels else PARAMETERS.min_regional_ratio
    u, v, slant_range = (
        fractions._replace(regional_multipath=max(fractions.regional_multipath, min_ratio * math.hypot(*fractions)))
        for fractions in (model.u, model.v, model.range)
    )
    lateral_std_m = max(model.lateral_std_m, _compute_hidden_lateral_std(model, errors))
    return replace(model, u=u, v=v, range=slant_range, lateral_std_m=lateral_std_m)


def _compute_hidden_lateral_std(model: FixErrorModel, errors: FixErrors) -> float:
    """Return the lateral error in metres that the local error of `model` would hide at the nearest ranges of `errors`.

    The robot can later come nearer to the gNB, where that error dominates. The result is at most `lateral_median_m`.
    """
    is_measured = np.isfinite(errors.std[:, U_INDEX])
    local_u_std = model.u.local_multipath * np.median(errors.std[is_measured, U_INDEX])
    near_range_m = np.quantile(errors.true_value[is_measured, RANGE_INDEX], PARAMETERS.near_range_quantile)
    return min(float(local_u_std * near_range_m), PARAMETERS.lateral_median_m)


def _compute_part_stds(errors: FixErrors) -> FloatArray:
    """Return the [fixes, parts, axes] stds of `errors` that the fractions multiply: the stated one and two means."""
    average = StatedStdAverage()
    mean_stds = [
        average.add_std(std, distance_m, DEFAULT_ERROR_MODEL)[:2]
        for std, distance_m in zip(errors.std, errors.distance_m.tolist(), strict=True)
    ]
    return np.concatenate([errors.std[:, None], mean_stds], axis=1)


def _create_prior_factor(median_u_std: float) -> FloatArray:
    """Return A [15, 18], where A Aᵀ is the prior covariance of the logarithm of `FixErrorModel.to_array`.

    Each of the first 15 columns varies one parameter, and each of the last three scales all std fractions of one axis.
    The gains' stds are proportional to `median_u_std`.
    """
    log_stds = [
        *[PARAMETERS.shape_log_std] * DEFAULT_ERROR_MODEL.std_fractions.size,
        PARAMETERS.shape_log_std,  # local_distance_m
        PARAMETERS.shape_log_std,  # regional_distance_m
        PARAMETERS.shape_log_std,  # degrees_of_freedom
        PARAMETERS.lateral_log_std,
        PARAMETERS.boresight_gain_log_std * median_u_std,
        PARAMETERS.edge_gain_log_std * median_u_std,
    ]
    # The parameters are five groups of three, of which the first three groups are the fractions of u, v and the range.
    axis_indicator = np.eye(5, 3).repeat(3, axis=0)  # [15 parameters, 3 axes]
    return np.hstack([np.diag(log_stds), PARAMETERS.scale_log_std * axis_indicator])


def _compute_log_likelihood(model: FixErrorModel, errors: FixErrors, part_stds: FloatArray) -> float:
    """Return the log-likelihood of `errors` under `model`, for independent axes.

    `part_stds`, [fixes, parts, axes], come from `_compute_part_stds`. The parts are the white noise, the local error
    and the regional error.
    """
    mean_value = errors.true_value.copy()
    mean_value[:, U_INDEX], _ = model.predict_mean_u(errors.true_value[:, U_INDEX])
    error = errors.value - mean_value
    stds = part_stds * model.std_fractions
    local_u_std = stds[:, 1, U_INDEX]  # a view
    range_m = np.maximum(errors.true_value[:, RANGE_INDEX], MIN_GROUND_RANGE_M)
    local_u_std[:] = np.hypot(local_u_std, model.lateral_std_m / range_m)
    decay = np.exp(-errors.distance_m[:, None] / [model.local_distance_m, model.regional_distance_m])
    outlier_prior = FILTER_PARAMETERS.min_outlier_prior
    return sum(
        _filter_axis_errors(error[:, axis], stds[..., axis], decay, model.degrees_of_freedom, outlier_prior, span)
        for axis, span in enumerate(OUTLIER_SPAN.tolist())
    )


@compile_kernel
def _filter_axis_errors(
    error: FloatArray,
    stds: FloatArray,
    decay: FloatArray,
    degrees_of_freedom: float,
    outlier_prior: float,
    outlier_span: float,
) -> float:
    """Return the log-likelihood of one axis's `error` [fixes], from the tracker's update with a known pose.

    The two states are the local and the regional error. `stds` [fixes, 3] are those of the white, local and regional
    parts, and `decay` [fixes, 2] the states' correlations with the previous fix. The white noise has
    `degrees_of_freedom`. An outlier has the probability `outlier_prior`, and is uniform over `outlier_span`.
    """
    outlier_likelihood = outlier_prior / outlier_span
    mean = np.zeros(2)
    covariance = np.eye(2)
    cross_covariance = np.empty(2)
    log_likelihood = 0.0
    for index in range(len(error)):
        for row in range(2):
            mean[row] *= decay[index, row]
            for column in range(2):
                covariance[row, column] *= decay[index, row] * decay[index, column]
            covariance[row, row] += 1 - decay[index, row] ** 2
        white_std, local_std, regional_std = stds[index]
        if white_std == math.inf:
            continue

        for row in range(2):
            cross_covariance[row] = covariance[row, 0] * local_std + covariance[row, 1] * regional_std
        predicted_variance = local_std * cross_covariance[0] + regional_std * cross_covariance[1]
        innovation = error[index] - local_std * mean[0] - regional_std * mean[1]
        variance = predicted_variance + white_std**2
        squared_distance = innovation**2 / variance
        effective_degrees = min(degrees_of_freedom * variance / white_std**2, MAX_EFFECTIVE_DEGREES)
        exponent = (effective_degrees + 1) / 2
        log_gamma_ratio = math.lgamma(exponent) - math.lgamma(effective_degrees / 2)
        log_tail = -exponent * math.log1p(squared_distance / effective_degrees)
        density = math.exp(log_gamma_ratio + log_tail) / math.sqrt(effective_degrees * math.pi * variance)
        likelihood = (1 - outlier_prior) * density + outlier_likelihood
        log_likelihood += math.log(likelihood)

        noise_factor = (degrees_of_freedom + squared_distance) / (degrees_of_freedom + 1)
        information = 1 / (predicted_variance + noise_factor * white_std**2)
        beta = 1 - outlier_likelihood / likelihood
        covariance_change = beta * ((1 - beta) * (information * innovation) ** 2 - information)
        for row in range(2):
            mean[row] += beta * cross_covariance[row] * information * innovation
            for column in range(2):
                covariance[row, column] += covariance_change * cross_covariance[row] * cross_covariance[column]
    return log_likelihood
