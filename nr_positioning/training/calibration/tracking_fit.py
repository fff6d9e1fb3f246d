"""Fits the tracker's parameters for one gNB, on held-out sequences."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import U_INDEX, Mounting
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.localization.filter.map_update import compute_map_exponent
from nr_positioning.localization.models.decorrelation import compute_decorrelation_distance
from nr_positioning.localization.models.measurement_model import MIN_MEASUREMENT_PERIOD_NS, GnbMeasurementModel
from nr_positioning.localization.models.measurements import build_measurements
from nr_positioning.training.calibration.aoa_bias_fit import compute_aoa_loss, fit_aoa_bias_map
from nr_positioning.training.calibration.error_model_fit import FixErrors, fit_error_model
from nr_positioning.training.calibration.map_tempering_fit import (
    LabelledReflections,
    compute_window_log_likelihoods,
    fit_map_tempering,
)
from nr_positioning.training.sequences import TrainingSequence


class _LabelledRun(NamedTuple):
    """The fixes of one run that the tracker would use, in the order of their stamps, with their errors."""

    fixes: list[Fix]
    errors: FixErrors
    ue_z_m: float


def calibrate_tracking(
    model: GnbModel, training_sequences: Sequence[TrainingSequence], held_out_sequences: Sequence[TrainingSequence]
) -> GnbModel:
    """Return `model` with `error_model` and `map_tempering` fitted to its fixes for `held_out_sequences`.

    It also gets AoA bias maps from `training_sequences`, if they reduce the held-out errors. Labels that are only
    angles give no distances along the route, so they leave `model` unchanged.
    """
    if held_out_sequences[0].has_only_angles:
        return model
    recordings = [sequence.recording for sequence in held_out_sequences]
    has_independent_labels = all(
        recording.position_m is not None or recording.reference is not None for recording in recordings
    )
    runs = [_locate_run(sequence, model) for sequence in held_out_sequences]
    errors = FixErrors.concatenate([run.errors for run in runs])
    model = replace(
        model,
        height_layers=tuple(replace(layer, aoa_bias_map=None) for layer in model.height_layers),
        error_model=fit_error_model(errors, has_independent_labels),
        map_tempering=_fit_tempering(model, runs),
    )

    corrected_model = add_aoa_bias_maps(model, training_sequences)
    corrected_errors = FixErrors.concatenate([_subtract_aoa_bias(run, corrected_model) for run in runs])
    if compute_aoa_loss(corrected_errors, model.error_model) >= compute_aoa_loss(errors, model.error_model):
        return model
    error_model = fit_error_model(corrected_errors, has_independent_labels)
    return replace(corrected_model, error_model=error_model)


def add_aoa_bias_maps(model: GnbModel, sequences: Sequence[TrainingSequence]) -> GnbModel:
    """Return `model` with each height layer's AoA bias map fitted to those `sequences` that have its height."""
    runs = [_locate_run(sequence, model) for sequence in sequences]
    layers = []
    for layer in model.height_layers:
        batches = [run.errors for run in runs if model.get_height_layer(run.ue_z_m) is layer]
        bias_map = fit_aoa_bias_map(FixErrors.concatenate(batches), model.error_model) if batches else None
        layers.append(replace(layer, aoa_bias_map=bias_map))
    return replace(model, height_layers=tuple(layers))


def _locate_run(sequence: TrainingSequence, model: GnbModel) -> _LabelledRun:
    """Return the fixes of `model` for the labelled `sequence` that the tracker would use, and their errors."""
    assert sequence.position_m is not None
    all_fixes = sequence.compute_fixes(model)
    indices = _select_tracked_fixes(all_fixes)
    fixes = [all_fixes[index] for index in indices]
    errors = _compute_fix_errors(fixes, sequence.position_m[indices], sequence.mounting)
    return _LabelledRun(fixes, errors, sequence.mounting.ue_z_m)


def _subtract_aoa_bias(run: _LabelledRun, model: GnbModel) -> FixErrors:
    """Return the errors of `run` less the bias in the map of `model` for its height, if there is one."""
    value = run.errors.value.copy()
    if bias_map := model.get_aoa_bias_map(run.ue_z_m):
        bias_u, _ = bias_map.interpolate_bias(run.errors.position_m)
        value[:, U_INDEX] -= bias_u
    return replace(run.errors, value=value)


def _fit_tempering(model: GnbModel, runs: Sequence[_LabelledRun]) -> float:
    """Return the result of `fit_map_tempering` for the multipath maps of `model` and the held-out `runs`."""
    window_log_likelihoods = []
    for fixes, errors, ue_z_m in runs:
        multipath_map = model.get_multipath_map(ue_z_m)
        if multipath_map and fixes:
            exponents = [
                compute_map_exponent(distance_m, u_std, outlier_probability=0.0)
                for distance_m, u_std in zip(errors.distance_m, errors.std[:, U_INDEX], strict=True)
            ]
            reflections = np.array([fix.paths.reflections for fix in fixes if fix.paths])
            samples = LabelledReflections(reflections, errors.position_m, errors.distance_m, np.array(exponents))
            window_log_likelihoods += compute_window_log_likelihoods(multipath_map, samples)
    return fit_map_tempering(window_log_likelihoods)


def _select_tracked_fixes(fixes: Sequence[Fix]) -> IntArray:
    """Return the indices of those `fixes` that have multipath data and pass the tracker's rate limit."""
    indices = []
    previous_stamp_ns = -math.inf
    for index, fix in enumerate(fixes):
        if fix.paths and abs(fix.stamp_ns - previous_stamp_ns) >= MIN_MEASUREMENT_PERIOD_NS:
            indices.append(index)
            previous_stamp_ns = fix.stamp_ns
    return np.array(indices, np.int64)


def _compute_fix_errors(fixes: Sequence[Fix], position_m: FloatArray, mounting: Mounting) -> FixErrors:
    """Return the errors of `fixes` with the labels `position_m` [fixes, 2] and `mounting`.

    An invalid fix counts as not measured.
    """
    measurements = build_measurements(fixes, GnbMeasurementModel(mounting))
    travel_m = np.linalg.norm(np.diff(position_m, axis=0, prepend=position_m[:1]), axis=1)
    elapsed_s = abs(np.diff(measurements.stamp_ns, prepend=measurements.stamp_ns[:1])) / 1e9
    is_valid = np.array([fix.valid for fix in fixes], bool)
    return FixErrors(
        value=measurements.value,
        true_value=mounting.predict_measurement(position_m),
        std=np.where(is_valid[:, None], measurements.std, np.inf),
        distance_m=compute_decorrelation_distance(travel_m, elapsed_s),
        position_m=position_m,
    )
