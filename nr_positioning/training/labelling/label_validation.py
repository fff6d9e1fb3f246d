"""Rejects labels that contradict the CSI, and names the cause. Such labels would train a confidently wrong model."""

import math
from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.errors import FitError
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.core.radio import Radio
from nr_positioning.core.se2 import compose_poses, wrap_angle
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.frontend.chain_estimation import compute_response_ratio, estimate_chain_phases
from nr_positioning.training.calibration.array_fit import fit_rf_chains
from nr_positioning.training.labelling.blind_calibration import compare_with_best_direction
from nr_positioning.training.labelling.label_alignment import LabelErrors, fit_label_alignments
from nr_positioning.training.sequences import TrainingSequence

MIN_MAGNITUDE = 1e-30  # Assumed: avoids a division by zero for an inactive antenna.


@dataclass(frozen=True)
class LabelValidationParameters:
    """Thresholds of the label checks. A phase residual is the result of `_compute_phase_residual`."""

    # Labels contradict the phases if their residual exceeds both of these.
    max_phase_residual: float = 0.2  # Assumed: an array with large errors has about 0.05 without dense multipath.
    # Relative to that of the same labels in random order. Measured: at most 0.25 for eight good receivers in dense
    # multipath, and 0.63 for one with unstable RF chains.
    max_shuffled_residual_ratio: float = 0.4
    max_mirrored_residual_ratio: float = 0.3  # Relative to that of the labels, for a mirrored array. Assumed.

    # The search for a gNB restart, at the boundaries between equal segments of a sequence
    restart_segment_count: int = 12  # Assumed.
    min_segment_length: int = 20  # In snapshots; shorter sequences are not searched. Assumed.
    min_restart_residual: float = 0.1  # The fraction of the phase change's power that no direction explains. Assumed.
    max_stable_residual: float = 0.05  # The phase residual on each side of the restart. Assumed.

    # An estimated error is real if it exceeds its tolerance by `error_sigma` of its standard deviations.
    error_sigma: float = 3.0  # Assumed.
    max_clock_offset_s: float = 0.08  # Assumed.
    max_gnb_position_error_m: float = 0.5  # Assumed.
    max_gnb_yaw_error_rad: float = math.radians(4)  # Assumed.
    max_height_error_m: float = 0.6  # Assumed.

    max_range_error_bins: float = 0.3  # The median, in units of the range resolution. Assumed.


PARAMETERS = LabelValidationParameters()


def validate_labels(sequence: TrainingSequence) -> None:
    """Raise `Refusal` if the recorded labels of `sequence` contradict its CSI.

    The checks for specific causes come first: a mirrored array, a gNB restart, the clock, and the mounting.
    """
    sequence = sequence.select_labelled()
    if not len(sequence):
        raise FitError("no snapshot has a label: the reference pose does not cover the time of the CSI")
    radio = sequence.radio.to_canonical_order()
    calibration = fit_rf_chains(sequence, ArrayCalibration.create_ideal(radio))
    paths = sequence.estimate_paths(calibration)
    response = paths.first_path_response
    direction_cosines = sequence.true_measurements[:, :2]

    phase_residual = _compute_phase_residual(radio, response, direction_cosines)
    shuffled_residual = _compute_phase_residual(
        radio, response, np.random.default_rng(0).permutation(direction_cosines)
    )
    max_residual = max(PARAMETERS.max_phase_residual, PARAMETERS.max_shuffled_residual_ratio * shuffled_residual)
    mirrored_residual = _compute_phase_residual(radio, response, direction_cosines * [-1, 1])  # (-u, v)
    if mirrored_residual < min(PARAMETERS.max_mirrored_residual_ratio * phase_residual, max_residual):
        raise FitError(
            "the array is mirrored: its angles are the opposite of the labels'. Reverse the order of the antennas "
            "(the sign of y in their positions), or check that the labels' y points left"
        )
    validate_phase_stability(sequence)

    for alignment in [] if sequence.has_only_angles else fit_label_alignments(sequence):
        corrected_direction_cosines = alignment.corrected_sequence.true_measurements[:, :2]
        # A correction that still leaves the phases unexplained is not the cause, so it must not be advised.
        if _compute_phase_residual(radio, response, corrected_direction_cosines) <= max_residual:
            _validate_clock(sequence, alignment.estimate, alignment.std)
            _validate_gnb_pose(sequence, alignment.estimate, alignment.std)
            _validate_gnb_height(sequence, alignment.estimate, alignment.std)
    if sequence.timing is not Timing.UNKNOWN:
        _validate_ranges(sequence, sequence.compute_first_path_ranges(paths, calibration))
    if phase_residual > max_residual:
        raise FitError(
            f"labels and radio disagree on the angles: the labels leave {phase_residual:.0%} of the first path's power "
            f"unexplained, and random directions {shuffled_residual:.0%}. The gNB's RF chain phases are unstable, or "
            "it mostly has no line of sight. Otherwise check its mounting in the site file (",
            Setting.SITE,
            "), the antennas' positions, and that the labels are this robot's",
        )


def validate_phase_stability(sequence: TrainingSequence) -> None:
    """Raise `Refusal` if the gNB restarted during the labelled `sequence`. A short sequence is not checked.

    The sequence is split at each segment boundary in turn. A restart shows as an early and a late part that each match
    the labels, but with different chain phases.
    """
    sequence = sequence.select_labelled()
    segment_count = PARAMETERS.restart_segment_count
    if len(sequence) <= PARAMETERS.min_segment_length * segment_count:
        return
    radio = sequence.radio.to_canonical_order()
    estimator = sequence.create_multipath_estimator()
    response = sequence.estimate_paths().first_path_response
    direction_cosines = sequence.true_measurements[:, :2]

    for boundary in np.linspace(0, len(sequence), segment_count + 1)[1:-1].astype(int):
        parts = (slice(boundary), slice(boundary, None))
        early_phase_rad, late_phase_rad = (
            estimate_chain_phases(radio, response[part], radio.compute_steering_vector(direction_cosines[part]))
            for part in parts
        )
        # A label error can cause a linear phase gradient, so only the part that no direction explains is evidence.
        _, change_residual = compare_with_best_direction(estimator, early_phase_rad - late_phase_rad)
        if change_residual > PARAMETERS.min_restart_residual and all(
            _compute_phase_residual(radio, response[part], direction_cosines[part]) < PARAMETERS.max_stable_residual
            for part in parts
        ):
            raise FitError(
                "the chain phases change during the recording, as they do when the gNB restarts: "
                "make separate recordings before and after the restart"
            )


def has_clock_offset(offset_s: float, std_s: float) -> bool:
    """Return whether an estimated clock offset of `offset_s` ± `std_s` is real."""
    return _exceeds_tolerance(offset_s, std_s, PARAMETERS.max_clock_offset_s)


def _exceeds_tolerance(estimate: float, std: float, tolerance: float) -> bool:
    """Return whether |`estimate`| exceeds `tolerance` by over `error_sigma` times its `std`."""
    return abs(estimate) > tolerance + PARAMETERS.error_sigma * std


def _compute_phase_residual(radio: Radio, response: ComplexArray, direction_cosines: FloatArray) -> float:
    """Return the median fraction of the first paths' power whose phase the labels do not explain.

    The phases of `response`, [snapshots, antennas], are compared with the steering vectors of `radio` at
    `direction_cosines`, [snapshots, 2], after a fit of the chain phases.
    """
    unit_response = response / (abs(response) + MIN_MAGNITUDE)
    steering_vectors = radio.compute_steering_vector(direction_cosines)
    chain_phase_rad = estimate_chain_phases(radio, unit_response, steering_vectors)
    _, residual_power = compute_response_ratio(radio, unit_response, steering_vectors * np.exp(1j * chain_phase_rad))
    return float(np.median(residual_power))


def _validate_clock(sequence: TrainingSequence, estimate: LabelErrors, std: LabelErrors) -> None:
    """Raise `Refusal` if `estimate`, with its `std`, shows that the labels of `sequence` have another clock."""
    offset_s = estimate.clock_offset_s
    if not has_clock_offset(offset_s, std.clock_offset_s):
        return
    if sequence.recording.position_m is not None:  # these labels have no stamps, so clock_offset_s cannot move them
        remedy = Message(f"Give each row of position_m the value that it now has at its stamp {offset_s:+.2f} s")
    else:
        total_offset_s = offset_s + sequence.recording.site.get_gnb(sequence.gnb).clock_offset_s
        remedy = Message(
            "Synchronise the clocks, or give ", Setting.SITE, f" with clock_offset_s: {total_offset_s:.2f} for the gNB"
        )
    raise FitError(
        f"there is a clock offset of {offset_s:+.2f} s (±{std.clock_offset_s:.2f} s) between the labels and the CSI. ",
        remedy,
    )


def _validate_gnb_pose(sequence: TrainingSequence, estimate: LabelErrors, std: LabelErrors) -> None:
    """Raise `Refusal` if `estimate`, with its `std`, shows that the labels of `sequence` have a wrong gNB pose."""
    if not (
        _exceeds_tolerance(estimate.gnb_x_m, std.gnb_x_m, PARAMETERS.max_gnb_position_error_m)
        or _exceeds_tolerance(estimate.gnb_y_m, std.gnb_y_m, PARAMETERS.max_gnb_position_error_m)
        or _exceeds_tolerance(estimate.gnb_yaw_rad, std.gnb_yaw_rad, PARAMETERS.max_gnb_yaw_error_rad)
    ):
        return
    if sequence.recording.position_m is not None:  # these labels do not depend on pose_in_map
        remedy = Message("Give position_m in the gNB frame: subtract that position, and then undo that rotation")
    else:
        stated_pose = sequence.recording.site.get_gnb(sequence.gnb).pose_in_map
        x_m, y_m, yaw_rad = compose_poses(np.array(stated_pose), estimate.gnb_pose)
        pose_text = f"{{x_m: {x_m:.2f}, y_m: {y_m:.2f}, yaw_deg: {math.degrees(wrap_angle(yaw_rad)):.1f}}}"
        remedy = Message(
            "Give ", Setting.SITE, f" with pose_in_map: {pose_text}, or omit that pose to have it estimated"
        )
    raise FitError(
        f"wrong mounting: the CSI puts the gNB {estimate.gnb_x_m:+.2f} m ahead and {estimate.gnb_y_m:+.2f} m left "
        f"of its position in the labels' frame, rotated by {math.degrees(estimate.gnb_yaw_rad):+.1f}°. ",
        remedy,
    )


def _validate_gnb_height(sequence: TrainingSequence, estimate: LabelErrors, std: LabelErrors) -> None:
    """Raise `Refusal` if `estimate`, with its `std`, shows that the mounting of `sequence` has a wrong height."""
    stated_height_m = abs(sequence.mounting.ue_z_m)
    fitted_height_m = abs(sequence.mounting.ue_z_m - estimate.gnb_height_m)  # a level array cannot observe its sign
    if _exceeds_tolerance(fitted_height_m - stated_height_m, std.gnb_height_m, PARAMETERS.max_height_error_m):
        raise FitError(
            f"wrong mounting: the CSI puts the gNB {fitted_height_m:.1f} m above or below the robot's antenna, not "
            f"{stated_height_m:.1f} m. Correct the heights and give ",
            Setting.SITE,
        )


def _validate_ranges(sequence: TrainingSequence, measured_range_m: FloatArray) -> None:
    """Raise `Refusal` if `measured_range_m`, [snapshots], contradicts the labels of `sequence` beyond an offset."""
    error_m = measured_range_m - sequence.true_measurements[:, RANGE_INDEX]
    error_mad_m = np.median(abs(error_m - np.median(error_m)))  # the median absolute deviation
    if error_mad_m > PARAMETERS.max_range_error_bins * sequence.front_end.range_resolution_m:
        raise FitError(
            f"labels and radio disagree on the ranges, by {error_mad_m:.1f} m in the median. Check that the timing "
            f"is really {sequence.timing} (a commercial UE's is unknown), the gNB's mounting, and the clock offset"
        )
