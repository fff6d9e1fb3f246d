"""The conversion of fixes to measurements, for the filter, the smoother and every other user of the model."""

import math
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from nr_positioning.core.error_budget import ErrorBudget, RangeOrigin
from nr_positioning.core.error_model import ERROR_STD_FRACTIONS
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.localization.models.fix_decoding import get_error_budget
from nr_positioning.localization.models.measurement_model import (
    GNB_BIAS_PARAMETERS,
    OUTLIER_SPAN,
    GnbMeasurementModel,
    MeasurementBatch,
)

MAX_MEASUREMENT_VALUE = 1e4  # Assumed: a larger u, v or range is corrupt, and counts as not measured.
MIN_MEASUREMENT_STD = 1e-3  # on every axis. Assumed: keeps the innovation covariance invertible.
OFFSET_RANGE_STD_M = 0.3  # replaces the stated std of every range with `RangeSource.OFFSET`. Assumed.


class RangeSource(Enum):
    """Which ranges become measurements. Only OFFSET takes that of a bearing-only or an `OUT_OF_RANGE` fix."""

    NONE = auto()
    # Ranges from the ToA. One from multipath counts only if the fix lacks the v and the reflections that it came from.
    MEASURED = auto()
    # Ranges of either origin with their stated std, for a consumer that uses neither v nor the reflections.
    REPORTED = auto()
    # Every `range_m`, with OFFSET_RANGE_STD_M, for a consumer that fits an arbitrary offset to them.
    OFFSET = auto()


def build_measurements(
    fixes: Sequence[Fix], gnb_model: GnbMeasurementModel, range_source: RangeSource = RangeSource.MEASURED
) -> MeasurementBatch:
    """Convert `fixes` of the gNB that `gnb_model` describes, with the ranges that `range_source` selects.

    An axis counts as not measured if its value is corrupt, or its standard deviation is outside (0, OUTLIER_SPAN).
    """
    values = []
    stds = []
    rotation_stds_rad = []
    for fix in fixes:
        budget = get_error_budget(fix)
        direction_cosine_u = math.sin(fix.angle_rad) if abs(fix.angle_rad) < math.pi else math.nan
        direction_cosine_v = fix.paths.direction_cosine_v if fix.paths else math.nan
        v_std = fix.paths.direction_cosine_v_std if fix.paths else math.inf
        yaw_std_rad = 0.0 if fix.site_trained else GNB_BIAS_PARAMETERS.factory_yaw_std_rad
        frame_rotation_std_rad = math.hypot(budget.frame_rotation_std_rad, yaw_std_rad, gnb_model.yaw_std_rad)

        values.append((direction_cosine_u, direction_cosine_v, fix.range_m))
        stds.append((budget.noise_u_std, v_std, _select_range_std(fix, budget, gnb_model, range_source)))
        rotation_stds_rad.append((frame_rotation_std_rad, budget.calibration_rotation_std_rad))

    value = np.array(values).reshape(-1, 3)
    std = np.array(stds).reshape(-1, 3)
    is_measured = (abs(value) < MAX_MEASUREMENT_VALUE) & (std > 0) & (std < OUTLIER_SPAN)
    return MeasurementBatch(
        gnb_model=gnb_model,
        stamp_ns=np.array([fix.stamp_ns for fix in fixes], np.int64),
        value=np.where(is_measured, value, 0),
        std=np.where(is_measured, np.maximum(std, MIN_MEASUREMENT_STD), np.inf),
        rotation_std_rad=np.array(rotation_stds_rad).reshape(-1, 2),
        is_site_trained=np.array([fix.site_trained for fix in fixes], bool),
    )


def _select_range_std(
    fix: Fix, budget: ErrorBudget, gnb_model: GnbMeasurementModel, range_source: RangeSource
) -> float:
    """Return the range std in metres of `fix` from its `budget`, or infinity if `range_source` excludes that range.

    It combines the noise, the calibration error and the error of the site model's frame. The part of the last that
    `gnb_model` describes is subtracted, since the consumer adds `compute_map_covariance` to its own result.
    """
    if range_source is RangeSource.OFFSET:
        return OFFSET_RANGE_STD_M
    has_range = budget.range_origin is not RangeOrigin.NONE and fix.reason is not Reason.OUT_OF_RANGE
    if range_source is RangeSource.NONE or not has_range or not budget.noise_range_std_m > 0:
        return math.inf

    std_factor = 1.0
    if range_source is RangeSource.MEASURED and budget.range_origin is RangeOrigin.MULTIPATH:
        if fix.paths:  # the range came from v and the reflections, which would then count twice
            return math.inf
        # The error of such a range persists over an area. With this factor, its regional part equals the stated std.
        std_factor = 1 / ERROR_STD_FRACTIONS.regional_multipath

    frame_std_m = std_factor * budget.frame_range_std_m
    modelled_std_m = fix.range_m * math.hypot(gnb_model.scale_std, gnb_model.distortion_std)
    unmodelled_variance_m2 = (frame_std_m - modelled_std_m) * (frame_std_m + modelled_std_m)  # raises no OverflowError
    return math.hypot(
        std_factor * budget.noise_range_std_m,
        std_factor * budget.calibration_range_std_m,
        math.sqrt(max(unmodelled_variance_m2, 0.0)),
    )
