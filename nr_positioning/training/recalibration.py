"""Stores in a site model the calibration correction that the locator otherwise estimates again after each start."""

import math
from dataclasses import replace

from nr_positioning.core.errors import FitError, ModelMismatchError
from nr_positioning.core.recording import Recording
from nr_positioning.estimation.integrity.change_likelihood import ChangeType
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.monitor import CalibrationMonitor
from nr_positioning.estimation.integrity.search_window import compute_rotated_calibration
from nr_positioning.estimation.model.model import GnbModel, Model
from nr_positioning.estimation.model.monitor_profile import ArrayChange
from nr_positioning.training.calibration.array_fit import fit_rf_chains
from nr_positioning.training.labelling.label_validation import validate_labels
from nr_positioning.training.sequences import TrainingSequence, read_training_sequences

WINDOW_UPDATE_COUNT = 400  # the most monitor updates that the fit uses. Assumed: 80 s of motion


def recalibrate_model(recording: Recording, model: Model) -> tuple[Model, CalibrationCorrection]:
    """Return `model` with the calibration that the gNB had at the end of `recording`, and the correction applied.

    The networks, the array manifold error, the multipath maps and the models of other gNBs do not change.
    """
    if not model.gnb_models:
        raise ModelMismatchError("only a site model can be calibrated: make one with nr-positioning train")
    (sequence,) = read_training_sequences([recording], model.gnb_models.get(recording.gnb, model).pretrained)
    gnb_model = model.get_gnb_model(sequence.template_snapshot)
    gnb_model.check_timing(replace(sequence.template_snapshot, delay_offset_s=None))  # the offset may have changed

    correction, added_rotation_std_rad = _fit_correction(sequence, gnb_model)
    rotated_calibration = compute_rotated_calibration(gnb_model, sequence.radio, correction, sequence.mounting)
    frame = gnb_model.frame_uncertainty
    corrected_model = replace(
        gnb_model,
        calibration=correction.apply_chain_correction(rotated_calibration),
        frame_uncertainty=replace(frame, rotation_std_rad=math.hypot(frame.rotation_std_rad, added_rotation_std_rad)),
    )
    return replace(model, gnb_models=model.gnb_models | {gnb_model.gnb: corrected_model}), correction


def _fit_correction(sequence: TrainingSequence, model: GnbModel) -> tuple[CalibrationCorrection, float]:
    """Return the correction of `model` at the end of `sequence`, and the rotation std in radians that it adds.

    The calibration monitor processes the sequence and fits the correction. If the monitor cannot find RF chains with
    this model and the sequence has labels, they are instead fitted to the labels since the last calibration change.
    Raise `Refusal` if the sequence does not determine the correction.
    """
    monitor = CalibrationMonitor(model, sequence.radio, WINDOW_UPDATE_COUNT)
    context = monitor.add_tone_list(sequence.front_end)
    for batch in sequence.split_into_batches():
        monitor.process_snapshots(context, batch.build_snapshots(), batch.subbands)
    calibrator = monitor.online_calibrator
    assert calibrator

    is_gradient_detectable = model.monitor_profile.is_detectable(ArrayChange.PHASE_GRADIENT_Y)
    needs_labels = not model.multipath_maps or not is_gradient_detectable  # format 1 has no multipath map
    if sequence.position_m is not None and needs_labels:
        recent_sequence = sequence.select_snapshots(sequence.stamp_ns >= calibrator.last_change_stamp_ns)
        recent_sequence = recent_sequence.select_labelled()
        validate_labels(recent_sequence)
        previous = calibrator.calibration
        current = fit_rf_chains(recent_sequence, previous)
        correction = CalibrationCorrection(
            current.chain_phase_rad - previous.chain_phase_rad,
            current.chain_delay_s - previous.chain_delay_s,
            current.delay_offset_s - previous.delay_offset_s,
        )
        return correction, 0.0

    if fit := calibrator.fit_correction(context):
        # The gradient is in units of u, which equal radians of AoA near the boresight.
        gradient_std = fit.change_std.get(ChangeType.PHASE_GRADIENT_Y, 0.0)
        yaw_std_rad = fit.change_std.get(ChangeType.YAW, 0.0)
        return fit.correction, math.hypot(gradient_std, yaw_std_rad)
    if not is_gradient_detectable:
        raise FitError(
            "at this site the CSI alone does not determine the calibration: use a recording with true positions, or "
            "train a new model"
        )
    cause = f"{calibrator.reason.explanation}; and " if calibrator.reason else ""
    raise FitError(
        f"{cause}this recording does not determine the calibration. Drive for a minute after the gNB's last restart, "
        "from side to side in the area that the model covers; if that does not help, train a new model"
    )
