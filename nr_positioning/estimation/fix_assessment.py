"""The kernel of `FixValidator`: add the errors that the position posterior omits, and apply the validity rules."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.estimation.position_posterior import SampleArray, inflate_tail_weight
from nr_positioning.estimation.posterior_summary import PosteriorSummary, summarize_posterior

EPSILON = 1e-9  # Assumed: prevents division by zero.


class ValidatorParameters(NamedTuple):
    """The error model and the validity limits of a fix. The kernel reads `PARAMETERS` as compile-time constants."""

    # The error without a line of sight: the std of u, and of the range relative to the range. Assumed.
    nlos_relative_std: float = 0.3
    # A path with an uncertain direction may be a reflection, and therefore too long. This is the std of its excess
    # length over its tangential std, for a site's networks. Assumed.
    site_excess_path_ratio: float = 0.25
    # The same for the other estimators. It is larger, because in an unknown building a single ceiling reflection is
    # indistinguishable from the direct path. Assumed.
    default_excess_path_ratio: float = 0.7
    # The lower limit of cos(AoA) in the conversion of the calibration's std from u to an angle. Assumed.
    min_calibration_cosine: float = 0.5
    # The lower limit of cos(AoA) in the conversion of the estimate's std from u to an angle. Assumed.
    min_cosine: float = 1e-3
    # The lower limit of cos(AoA) in the conversion of the AoA's std to the budget's std of u, which would otherwise
    # vanish at ±90°. Assumed.
    min_budget_cosine: float = 0.3

    # The NLOS probability above which a fix is `NO_DIRECT_PATH`. Assumed: NLOS is then the more probable case.
    max_nlos_probability: float = 0.5
    # The LOS probability above which an impossible range is `OUT_OF_RANGE` rather than `NO_DIRECT_PATH`. Assumed.
    min_los_probability: float = 0.5
    # The fraction of the mixture's weight that must be consistent with a position at the UE's height. Assumed.
    min_feasible_fraction: float = 0.005
    # The factor on the model's maximum range above which a fix is `OUT_OF_RANGE`. Assumed.
    max_range_factor: float = 1.2
    # The std of u from which a fix is `UNCERTAIN`. Derived: about 1/√3, that of a uniform distribution on [-1, 1].
    max_u_std: float = 0.6
    # The RMS position error above which a fix with a ToA range is `UNCERTAIN`. Assumed.
    max_position_std_m: float = 7.0
    # The number of standard deviations by which the AoA may exceed the sector. Assumed.
    sector_margin_stds: float = 2.0
    # The relative std of a range without ToA from which the fix is `bearing_only`. Assumed.
    max_relative_range_std: float = 0.4


PARAMETERS = ValidatorParameters()


class ValidityCode(IntEnum):
    """The result of the validity rules. Each failure has the name of its `Reason`."""

    NONE = 0
    OUT_OF_RANGE = 1
    NO_DIRECT_PATH = 2
    UNCERTAIN = 3
    OUT_OF_SECTOR = 4


class ModelLimits(NamedTuple):
    """What the radio and the model contribute to the assessment of all their fixes."""

    sector_half_width_rad: float
    max_range_m: float
    # From `FrameUncertainty`.
    frame_rotation_std_rad: float
    frame_relative_range_std: float  # its scale and its distortion
    # The fields of `Format1Limits`, which apply to site-trained fixes only.
    max_u_std: float
    max_range_std_m: float
    range_std_floor_m: float


class _SnapshotContext(NamedTuple):
    """What one snapshot contributes to the assessment, besides its posterior."""

    ue_z_m: float  # NaN without a mounting, for which a fix has no position
    has_toa_range: bool
    is_site_trained: bool
    calibration_u_std: float  # as in `CalibrationStd`
    calibration_range_std_m: float


class FixUncertainty(NamedTuple):
    """The uncertainty of a fix, with all error sources. `Fix` and `ErrorBudget` document the fields that they share."""

    u_std: float  # from noise and multipath, before the conversion to an angle
    angle_std_rad: float
    range_std_m: float
    xx_m2: float  # the covariance of x and y
    xy_m2: float
    yy_m2: float
    rotation_std_rad: float  # of the calibration and of the map frame, which consecutive fixes have in common
    noise_u_std: float
    noise_range_std_m: float
    frame_range_std_m: float
    calibration_cosine: float  # the divisor that converts the calibration's stds from u to an angle


class FixAssessment(NamedTuple):
    """The values of one fix. `Fix` and `Multipath` document the fields that they share."""

    validity_code: int  # a `ValidityCode`
    position_m: FloatArray
    covariance_m2: FloatArray
    angle_rad: float
    range_m: float
    is_range_precise: bool  # whether the posterior's relative range std is below `max_relative_range_std`
    direction_cosine_v: float
    direction_cosine_v_std: float
    uncertainty: FixUncertainty


class _PolarEstimate(NamedTuple):
    """The AoA and the slant range of one snapshot."""

    angle_rad: float
    u_variance: float
    range_m: float
    range_variance_m2: float
    nlos_probability: float
    is_feasible: bool  # whether a position at the UE's height is consistent with the measurement


@compile_kernel
def assess_fix(
    index: int,
    posterior_fields: tuple[IntArray, SampleArray, FloatArray, FloatArray],
    mixture_fields: tuple[FloatArray, FloatArray, FloatArray],
    context_fields: tuple[float, bool, bool, float, float],
    limit_fields: tuple[Any, ...],
) -> FixAssessment:
    """Assess the snapshot at `index` of a batch.

    `posterior_fields` are the fields of `PositionSamples`, and `mixture_fields` the weight, mean and std of
    `DirectPathMixture`. `context_fields` and `limit_fields` are the fields of a `_SnapshotContext` and `ModelLimits`.
    """
    start_index, samples, sample_weight, feasible_weight = posterior_fields
    weight, mean, std = mixture_fields
    context = _SnapshotContext(*context_fields)
    limits = ModelLimits(*limit_fields)
    rows = slice(start_index[index], start_index[index + 1])
    summary = summarize_posterior(
        samples[rows],
        sample_weight[rows],
        feasible_weight[index],
        weight[index],
        mean[index],
        std[index],
        context.has_toa_range,
    )
    estimate = _compute_polar_estimate(summary)
    uncertainty = _compute_uncertainty(summary, estimate, context, limits)
    position_m = np.array((summary.x_m, summary.y_m, context.ue_z_m))
    covariance_m2 = np.array(((uncertainty.xx_m2, uncertainty.xy_m2), (uncertainty.xy_m2, uncertainty.yy_m2)))
    if math.isnan(context.ue_z_m):
        position_m.fill(math.nan)
        covariance_m2.fill(math.nan)
    return FixAssessment(
        _select_validity_code(summary, estimate, uncertainty, context, limits).value,
        position_m,
        covariance_m2,
        estimate.angle_rad,
        estimate.range_m,
        estimate.range_variance_m2 < (PARAMETERS.max_relative_range_std * estimate.range_m) ** 2,
        summary.dominant_v,
        summary.dominant_v_std,
        uncertainty,
    )


@compile_subroutine
def _compute_polar_estimate(summary: PosteriorSummary) -> _PolarEstimate:
    """Return the AoA and range of `summary`, and the NLOS probability given that only feasible positions can occur.

    If no position is feasible, use the dominant component, so that the invalid fix still shows what was measured.
    """
    nlos_weight = 1 - summary.los_probability
    nlos_probability = max(nlos_weight, 0) / (nlos_weight + summary.feasible_weight + EPSILON)
    min_feasible_weight = PARAMETERS.min_feasible_fraction * summary.los_probability
    is_feasible = summary.feasible_weight > min_feasible_weight and not math.isnan(summary.x_m)
    if is_feasible:
        u = summary.u
        u_variance = summary.u_variance
        range_m = summary.range_m
        range_variance_m2 = summary.range_variance_m2
    else:
        u = summary.dominant_u
        u_variance = summary.dominant_u_std**2
        range_m = summary.dominant_range_m
        range_variance_m2 = summary.dominant_range_std_m**2
    angle_rad = math.asin(min(max(u, -1), 1))
    return _PolarEstimate(angle_rad, u_variance, range_m, range_variance_m2, nlos_probability, is_feasible)


@compile_subroutine
def _compute_uncertainty(
    summary: PosteriorSummary, estimate: _PolarEstimate, context: _SnapshotContext, limits: ModelLimits
) -> FixUncertainty:
    """Add NLOS, excess length, the frame in `limits` and the calibration in `context` to `summary` and `estimate`.

    They add variances along the position p = (x, y) and perpendicular to it:

        C = C₀ + radial p pᵀ + tangential p⊥ p⊥ᵀ

    C₀ is the posterior's covariance, and `radial` and `tangential` are variances divided by |p|².
    """
    cosine = math.cos(estimate.angle_rad)
    nlos_variance = inflate_tail_weight(estimate.nlos_probability) * PARAMETERS.nlos_relative_std**2
    u_std = math.sqrt(estimate.u_variance + nlos_variance)
    calibration_cosine = max(cosine, PARAMETERS.min_calibration_cosine)
    calibration_std_rad = context.calibration_u_std / calibration_cosine
    rotation_std_rad = math.hypot(limits.frame_rotation_std_rad, calibration_std_rad)
    # The linearization u_std / cos(AoA) diverges at ±90°, where the angle's error is of the order √u_std.
    noise_angle_std_rad = u_std / max(cosine, math.sqrt(u_std), PARAMETERS.min_cosine)
    angle_std_rad = math.hypot(noise_angle_std_rad, rotation_std_rad)

    excess_ratio = (
        PARAMETERS.site_excess_path_ratio if context.is_site_trained else PARAMETERS.default_excess_path_ratio
    )
    direction_variance = estimate.u_variance + context.calibration_u_std**2
    excess_path_variance_m2 = (excess_ratio * estimate.range_m) ** 2 * direction_variance
    nlos_variance_m2 = nlos_variance * estimate.range_m**2
    has_std_floor = context.is_site_trained and not context.has_toa_range
    floor_variance_m2 = limits.range_std_floor_m**2 if has_std_floor else 0.0
    multipath_variance_m2 = floor_variance_m2 + nlos_variance_m2 + excess_path_variance_m2
    frame_range_std_m = limits.frame_relative_range_std * abs(estimate.range_m)
    radial_variance_m2 = multipath_variance_m2 + frame_range_std_m**2 + context.calibration_range_std_m**2
    range_std_m = math.sqrt(estimate.range_variance_m2 + radial_variance_m2)

    x_m = summary.x_m
    y_m = summary.y_m
    radial = radial_variance_m2 / (x_m * x_m + y_m * y_m + EPSILON)
    tangential = rotation_std_rad**2 + nlos_variance
    xx_m2 = summary.xx_m2 + radial * x_m * x_m + tangential * y_m * y_m
    xy_m2 = summary.xy_m2 + (radial - tangential) * x_m * y_m
    yy_m2 = summary.yy_m2 + radial * y_m * y_m + tangential * x_m * x_m
    return FixUncertainty(
        u_std=u_std,
        angle_std_rad=angle_std_rad,
        range_std_m=range_std_m,
        xx_m2=xx_m2,
        xy_m2=xy_m2,
        yy_m2=yy_m2,
        rotation_std_rad=rotation_std_rad,
        noise_u_std=noise_angle_std_rad * max(cosine, PARAMETERS.min_budget_cosine),
        noise_range_std_m=math.sqrt(estimate.range_variance_m2 + multipath_variance_m2),
        frame_range_std_m=frame_range_std_m,
        calibration_cosine=calibration_cosine,
    )


@compile_subroutine
def _select_validity_code(
    summary: PosteriorSummary,
    estimate: _PolarEstimate,
    uncertainty: FixUncertainty,
    context: _SnapshotContext,
    limits: ModelLimits,
) -> ValidityCode:
    """Return the first rule that the fix of `summary`, `estimate` and `uncertainty` violates, with `limits`.

    The limits on the stds of the position and of the range apply only if `context` has a ToA range.
    """
    range_limit_m = PARAMETERS.max_range_factor * limits.max_range_m + uncertainty.range_std_m
    is_in_range = estimate.is_feasible and estimate.range_m < range_limit_m
    if summary.los_probability > PARAMETERS.min_los_probability and not is_in_range:
        return ValidityCode.OUT_OF_RANGE
    if not estimate.is_feasible or estimate.nlos_probability > PARAMETERS.max_nlos_probability:
        return ValidityCode.NO_DIRECT_PATH

    if not estimate.u_variance < PARAMETERS.max_u_std**2:  # includes NaN
        return ValidityCode.UNCERTAIN
    if context.has_toa_range and summary.xx_m2 + summary.yy_m2 > PARAMETERS.max_position_std_m**2:
        return ValidityCode.UNCERTAIN
    if context.is_site_trained and uncertainty.u_std > limits.max_u_std:
        return ValidityCode.UNCERTAIN
    if context.is_site_trained and context.has_toa_range and uncertainty.range_std_m > limits.max_range_std_m:
        return ValidityCode.UNCERTAIN

    off_boresight_rad = abs(estimate.angle_rad)
    if off_boresight_rad - PARAMETERS.sector_margin_stds * uncertainty.angle_std_rad > limits.sector_half_width_rad:
        return ValidityCode.OUT_OF_SECTOR
    # Beyond the midpoint between the sector's edge and 90°, the uncertainty is not considered.
    if off_boresight_rad > (limits.sector_half_width_rad + math.pi / 2) / 2:
        return ValidityCode.OUT_OF_SECTOR
    return ValidityCode.NONE
