"""Calibrates a site model's uncertainty on held-out sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_budget import RangeOrigin
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, V_INDEX
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.model import FirstPathStatistics, GnbModel, StdScales
from nr_positioning.evaluation.metrics import MISLEADING_ERROR_M
from nr_positioning.training.calibration.map_weight_fit import fit_map_weights
from nr_positioning.training.sequences import TrainingSequence


@dataclass(frozen=True)
class UncertaintyFitParameters:
    """Settings of the uncertainty calibration."""

    min_sample_count: int = 30  # Of valid held-out fixes in the covered area. Assumed.
    default_std_scale: float = 2.0  # Used if there are fewer. Assumed.
    outlier_probability: float = 0.001  # Derived: that outside the 99.9% ellipse, which defines a misleading fix.
    max_squared_error: float = 10.83  # Derived: χ² with one degree of freedom exceeds it with that probability.
    # Assumed: below it, a fix's std comes from NLOS and from other modes, which a smaller scale does not reduce.
    min_std_scale: float = 0.7
    iteration_count: int = 3  # Measured on three sites: a further one changes the scales by under 1%.
    max_integrity_factor: float = 2.0  # Assumed: an error that needs more is an outlier, which no std covers.
    error_bound_ratio: float = 2.5  # Assumed: most line-of-sight errors are below this many medians.


PARAMETERS = UncertaintyFitParameters()


@dataclass(frozen=True, eq=False)
class _FixErrors(ArrayBatch):
    """The errors of valid fixes against their labels."""

    squared_error: FloatArray  # [fixes, 3] z² of the AoA, v and the range, in units of the fix's stds; NaN if unknown
    hazardous_nees: FloatArray  # [fixes] the NEES of the position; zero unless its error exceeds `MISLEADING_ERROR_M`


@dataclass(frozen=True, eq=False)
class _FirstPathSamples(ArrayBatch):
    """The first paths' values, [snapshots] each, whose medians set the calibration monitor's tolerances."""

    residual_power: FloatArray  # the fraction of the power by which the antennas' magnitudes differ from the model
    power_fraction: FloatArray  # of the total power
    u_error: FloatArray  # absolute
    range_error_m: FloatArray  # absolute; zero if the timing gives no range


def calibrate_uncertainty(model: GnbModel, held_out_sequences: Sequence[TrainingSequence]) -> GnbModel:
    """Return `model` with `map_weights`, `std_scales` and `first_path` fitted to the labelled `held_out_sequences`.

    `map_weights` temper the multipath map, and `std_scales` multiply the networks' standard deviations.
    `first_path` holds the statistics that set the calibration monitor's tolerances.
    """
    model = replace(model, map_weights=fit_map_weights(model, held_out_sequences))
    return replace(
        model,
        std_scales=_fit_std_scales(model, held_out_sequences),
        first_path=_compute_first_path_statistics(model, held_out_sequences),
    )


def _fit_std_scales(model: GnbModel, sequences: Sequence[TrainingSequence]) -> StdScales:
    """Return the factors s on the networks' stds with which the fixes of `model` are consistent on `sequences`.

    The errors z are in units of each fix's own std. That includes the tail inflation and the NLOS term, which would
    come on top of a fit to the networks' mixture. On each axis, a fixed-point iteration makes the mean of
    min(z², `max_squared_error`) one. `_compute_integrity_factors` then widens the result. An axis without labels or
    measurements keeps s = 1. With under `min_sample_count` fixes, s is `default_std_scale`.
    """
    scales = np.ones(3)
    errors = _compute_fix_errors(replace(model, std_scales=StdScales()), sequences)
    if len(errors) < PARAMETERS.min_sample_count:
        return StdScales(*[PARAMETERS.default_std_scale] * 3)
    for _ in range(PARAMETERS.iteration_count):
        limited_error = np.ma.masked_invalid(np.minimum(errors.squared_error, PARAMETERS.max_squared_error))
        scales = np.maximum(scales * np.sqrt(limited_error.mean(0).filled(1)), PARAMETERS.min_std_scale)
        errors = _compute_fix_errors(replace(model, std_scales=StdScales(*scales.tolist())), sequences)
    return StdScales(*(scales * _compute_integrity_factors(errors)).tolist())


def _compute_integrity_factors(errors: _FixErrors) -> FloatArray:
    """Return the factor on each axis's std, [3], that keeps the hazardous `errors` within `max_squared_error`.

    The errors have heavier tails than a Gaussian, which matters where the position error exceeds `MISLEADING_ERROR_M`.
    An axis accounts for min(z², NEES) of such a fix, and may exceed the limit in `outlier_probability` of all fixes.
    The factor is from 1 to `max_integrity_factor`.
    """
    attributed_nees = np.nan_to_num(np.minimum(errors.squared_error, errors.hazardous_nees[:, None]))
    quantile = np.quantile(attributed_nees, 1 - PARAMETERS.outlier_probability, axis=0)
    return np.asarray(np.sqrt(quantile / PARAMETERS.max_squared_error).clip(1, PARAMETERS.max_integrity_factor))


def _compute_fix_errors(model: GnbModel, sequences: Sequence[TrainingSequence]) -> _FixErrors:
    """Return the errors of the valid fixes that the site networks of `model` give for the labelled `sequences`."""
    squared_errors = []
    hazardous_nees = []
    for sequence in sequences:
        assert sequence.position_m is not None
        fixes = sequence.compute_fixes(model)
        for fix, truth, label_m in zip(fixes, sequence.true_measurements, sequence.position_m, strict=True):
            if fix.valid and fix.site_trained:
                squared_errors.append(np.square(_compute_normalized_error(fix, truth, model.radio)))
                error_m = fix.position_m[:2] - label_m
                is_hazardous = not sequence.has_only_angles and math.hypot(*error_m) > MISLEADING_ERROR_M
                hazardous_nees.append(error_m @ np.linalg.solve(fix.covariance_m2, error_m) if is_hazardous else 0.0)
    return _FixErrors(np.reshape(squared_errors, (-1, 3)), np.array(hazardous_nees))


def _compute_normalized_error(fix: Fix, truth: FloatArray, radio: Radio) -> tuple[float, float, float]:
    """Return the errors of the AoA, v and range of the valid `fix` against `truth` (u, v, range), over their stds.

    That of v is NaN unless `radio` is planar, and that of the range unless the networks estimate it from the ToA.
    """
    assert fix.paths
    assert fix.error_budget
    angle_error = (fix.angle_rad - math.asin(truth[U_INDEX])) / fix.angle_std_rad
    v_error = math.nan
    if radio.is_planar:
        _, v_offset = radio.wrap_direction_cosines(np.array([0, fix.paths.direction_cosine_v - truth[V_INDEX]]))
        v_error = v_offset / fix.paths.direction_cosine_v_std
    range_error = math.nan
    if fix.error_budget.range_origin is RangeOrigin.TOA:
        range_error = (fix.range_m - truth[RANGE_INDEX]) / fix.range_std_m
    return angle_error, v_error, range_error


def _compute_first_path_statistics(model: GnbModel, sequences: Sequence[TrainingSequence]) -> FirstPathStatistics:
    """Return the statistics of the first paths of the labelled `sequences`, with the calibration of `model`."""
    batches = []
    for sequence in sequences:
        truth = sequence.true_measurements
        paths = sequence.estimate_paths(model.calibration)
        range_m = sequence.compute_first_path_ranges(paths, model.calibration)
        batches.append(
            _FirstPathSamples(
                residual_power=paths.residual_power_ratio[:, 0, 1].astype(float),
                power_fraction=paths.power[:, 0].astype(float),
                u_error=np.nan_to_num(abs(paths.direction_cosines[:, 0, U_INDEX] - truth[:, U_INDEX])),
                range_error_m=np.nan_to_num(abs(range_m - truth[:, RANGE_INDEX])),
            )
        )

    first_paths = _FirstPathSamples.concatenate(batches)
    return FirstPathStatistics(
        residual_power=float(np.median(first_paths.residual_power)),
        power_fraction=float(np.median(first_paths.power_fraction)),
        u_error=PARAMETERS.error_bound_ratio * float(np.median(first_paths.u_error)),
        range_error_m=PARAMETERS.error_bound_ratio * float(np.median(first_paths.range_error_m)),
    )
