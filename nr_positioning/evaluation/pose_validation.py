"""Diagnosis of reference poses or odometry that disagree with the fixes: wrong units, axes, clock or frame.

An error is reported only if one simple correction of the poses is clearly better than none. Otherwise the fixes may
simply be inaccurate, which the metrics show. A second pose source, if there is one, decides which side is wrong.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core import clock_validation
from nr_positioning.core.errors import RecordingError
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.messages import Message, Setting
from nr_positioning.core.mounting import U_INDEX, V_INDEX, Mounting
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import wrap_angle
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.evaluation.kinematic_validation import (
    KINEMATIC_PARAMETERS,
    diagnose_heading_error,
    diagnose_heading_mismatch,
    estimate_sustained_speed,
)
from nr_positioning.evaluation.trajectory_comparison import (
    COMPARISON_PARAMETERS,
    METRES_PER_UNIT,
    PoseSourceKind,
    ReportedTrajectory,
    TrajectoryComparison,
    find_correction,
)
from nr_positioning.localization.models.measurement_model import GnbMeasurementModel, MeasurementBatch
from nr_positioning.localization.models.measurements import build_measurements

MAX_VALIDATION_FIX_COUNT = 20_000  # Assumed: bounds the memory for a long recording.

_MIRRORED_FIXES_CAUSE = (
    "the array's antennas are listed in the wrong order (reverse the sign of y in their positions), or the CSI is "
    "conjugated (as by MATLAB's ' in place of .')"
)
_MIRRORED_POSES_CAUSE = "left-handed or with z down, as north-east-down is (give x, y and yaw right-handed, with z up)"


@dataclass(frozen=True)
class PoseValidationParameters:
    """Thresholds for reporting an error that `find_correction` has detected."""

    # The error of the gNB's position from which the frame is wrong. Assumed: more than a bumped gNB explains.
    min_frame_offset_m: float = 1.5
    # The same for the gNB's yaw. Assumed: likewise.
    min_frame_rotation_rad: float = math.radians(60)
    # The span of the direction cosine u, from p10 to p90, that bearings need to determine the gNB's pose. Assumed.
    min_direction_cosine_span: float = 0.5
    # The ratio of costs below which a second source is clearly mirrored, or clearly not. Assumed.
    mirror_cost_ratio: float = 2 * COMPARISON_PARAMETERS.decisive_cost_ratio


POSE_VALIDATION_PARAMETERS = PoseValidationParameters()


def validate_poses(recording: Recording, fixes: Sequence[Fix], use_tracker: bool = False) -> None:
    """Raise `Refusal` if the ground truth of `recording`, or odometry that is used, has wrong units, axes or clock.

    `fixes` are the untracked fixes of all its snapshots, or of any subset, in order. The odometry is used if
    `use_tracker` is set or if there is no ground truth.
    """
    clock_offset_s = recording.site.get_gnb(recording.gnb).clock_offset_s
    mounting = _get_mounting(recording)
    ground_truth = _create_ground_truth_trajectory(recording)
    odometry = None
    if recording.odometry:
        antenna_in_base = np.array(recording.site.get_robot(recording.ue_id).antenna_in_base)
        odometry = ReportedTrajectory("the odometry", recording.odometry, antenna_in_base, has_drift=True)

    # A trajectory that is fitted to the fixes has its clock offset fitted too, so its clock is not checked.
    message: str | Message | None = None
    if ground_truth and mounting:
        is_fitted = ground_truth.gnb_pose is None
        message = diagnose_pose_error(fixes, mounting, ground_truth, odometry, None if is_fitted else clock_offset_s)
    elif not ground_truth and recording.angle_rad is not None:
        message = _diagnose_mirrored_angles(recording, fixes)

    is_odometry_used = use_tracker or (ground_truth is None and recording.angle_rad is None)
    if not message and odometry and mounting and is_odometry_used:
        message = diagnose_pose_error(fixes, mounting, odometry, ground_truth, clock_offset_s if use_tracker else None)
    if message:
        raise RecordingError(message)


def compute_validation_stride(recording: Recording) -> int:
    """Compute the stride that decimates the fixes of `recording` to at most `MAX_VALIDATION_FIX_COUNT`."""
    return recording.snapshot_count // MAX_VALIDATION_FIX_COUNT + 1


def diagnose_pose_error(
    fixes: Sequence[Fix],
    mounting: Mounting,
    reported: ReportedTrajectory,
    second_source: ReportedTrajectory | None = None,
    clock_offset_s: float | None = 0.0,
) -> str | Message | None:
    """Describe the error in the poses of `reported` and its remedy, or return None if none is detected.

    `fixes` come from one gNB with `mounting`; without any, only the kinematic checks apply. `second_source` is an
    independent trajectory of the same robot. `clock_offset_s` is the site file's current value, or None if a clock
    offset is harmless and must not be reported.
    """
    speed_m_per_s = 0.0
    if reported.kind is PoseSourceKind.ROBOT_POSES:
        speed_m_per_s = estimate_sustained_speed(reported.trajectory)
    is_too_fast = speed_m_per_s >= KINEMATIC_PARAMETERS.max_speed_m_per_s

    is_heading_used = reported.has_drift or reported.antenna_in_base.any()
    if is_heading_used and not is_too_fast:
        heading_error = diagnose_heading_error(reported.trajectory)
        if not heading_error and second_source:
            heading_error = diagnose_heading_mismatch(reported.trajectory, second_source.trajectory, second_source.name)
        if heading_error:
            return f"{reported.name} {heading_error}"

    measurements = _convert_to_measurements(fixes, mounting)
    if is_too_fast and measurements.has_range.any():
        cost = TrajectoryComparison(measurements, reported).compute_cost(reported)
        if cost < COMPARISON_PARAMETERS.max_explained_cost:
            return None  # the poses are correct, but they are separate static points

    corrected = find_correction(measurements, reported, speed_m_per_s)
    if is_too_fast or (corrected and corrected.scale != 1):
        speed_note = f" (it moves at {speed_m_per_s:.0f} m/s)" if is_too_fast else ""
        unit = _get_unit_name(corrected, measurements)
        return f"{reported.name} is in {unit}, not in metres{speed_note}: convert it"
    if corrected is None:
        return None
    if corrected.is_mirrored:
        return _describe_mirror_error(reported.name, measurements, second_source)
    if not corrected.clock_lead_s:  # the only other correction is a rigid change of frame
        return _describe_frame_error(reported, measurements)
    if clock_offset_s is None:
        return None
    return _describe_clock_error(corrected, measurements, second_source, clock_offset_s)


def _get_mounting(recording: Recording) -> Mounting | None:
    """Return the mounting of `recording` from its site file, or else a level one at the median stored height."""
    mounting = recording.site.get_mounting(recording.gnb, recording.ue_id)
    if mounting or recording.position_m is None:
        return mounting
    height_m = recording.position_m[np.isfinite(recording.position_m[:, 2]), 2]
    return Mounting(float(np.median(height_m))) if len(height_m) else None


def _create_ground_truth_trajectory(recording: Recording) -> ReportedTrajectory | None:
    """Wrap the stored positions of `recording`, or else its reference. Return None if it has neither."""
    if recording.position_m is not None:
        stamp_ns, indices = np.unique(recording.stamp_ns, return_index=True)
        return ReportedTrajectory(
            "the recording's position_m",
            Trajectory(stamp_ns, recording.position_m[indices] * [1, 1, 0]),  # (x, y, z) becomes (x, y, yaw = 0)
            antenna_in_base=np.zeros(2),
            gnb_pose=np.zeros(3),
            kind=PoseSourceKind.STORED_POSITIONS,
        )
    if not recording.reference:
        return None
    gnb_in_map = recording.site.get_gnb(recording.gnb).pose_in_map
    return ReportedTrajectory(
        "the reference",
        recording.reference,
        antenna_in_base=np.array(recording.site.get_robot(recording.ue_id).antenna_in_base),
        gnb_pose=None if gnb_in_map is None else np.array(gnb_in_map),
    )


def _convert_to_measurements(fixes: Sequence[Fix], mounting: Mounting) -> MeasurementBatch:
    """Convert `fixes` at `mounting` to measurements of u and range, sorted by stamp.

    A fix that is invalid only for its range contributes its bearing, which can still reveal the error.
    """
    usable_fixes = [
        fix for fix in fixes if fix.reason in (None, Reason.OUT_OF_RANGE) and math.isfinite(fix.angle_std_rad)
    ]
    usable_fixes.sort(key=lambda fix: fix.stamp_ns)
    return build_measurements(usable_fixes, GnbMeasurementModel(mounting)).exclude_axes(V_INDEX)


def _get_unit_name(corrected: ReportedTrajectory | None, measurements: MeasurementBatch) -> str:
    """Return the unit of length that `corrected` assumes, or the likely units if `measurements` cannot determine it."""
    # Bearings determine a scale only if the gNB's pose is known.
    if corrected and (corrected.gnb_pose is not None or measurements.has_range.any()):
        for unit, scale in METRES_PER_UNIT.items():
            if scale == corrected.scale:
                return unit
    return "millimetres or centimetres"


def _describe_mirror_error(name: str, measurements: MeasurementBatch, second_source: ReportedTrajectory | None) -> str:
    """Explain that the source `name` mirrors `measurements`, and use `second_source` to say which side is wrong."""
    if second_source is None:
        return _describe_ambiguous_mirror_error(name)

    realigned = replace(second_source, gnb_pose=None)
    comparison = TrajectoryComparison(measurements, realigned)
    unmirrored_cost = comparison.compute_cost(realigned)
    mirrored_cost = min(map(comparison.compute_cost, realigned.create_mirrored_candidates()))
    cost_ratio = POSE_VALIDATION_PARAMETERS.mirror_cost_ratio
    if mirrored_cost < cost_ratio * unmirrored_cost:
        return f"the fixes are the mirror image of both {name} and {second_source.name}: {_MIRRORED_FIXES_CAUSE}"
    if unmirrored_cost < cost_ratio * mirrored_cost:
        return f"{name} is mirrored, since the fixes agree with {second_source.name}: it is {_MIRRORED_POSES_CAUSE}"
    return _describe_ambiguous_mirror_error(name)


def _describe_ambiguous_mirror_error(name: str) -> str:
    """Explain that either the fixes or the source `name` are mirrored."""
    return (
        f"the fixes are the mirror image of {name}: {_MIRRORED_FIXES_CAUSE}; or else {name} is {_MIRRORED_POSES_CAUSE}"
    )


def _describe_clock_error(
    corrected: ReportedTrajectory,
    measurements: MeasurementBatch,
    second_source: ReportedTrajectory | None,
    clock_offset_s: float,
) -> str | Message:
    """Explain the clock offset of `corrected`, and the value that should replace the site file's `clock_offset_s`.

    If `second_source` agrees with `measurements` only on the current clock, advise against that replacement.
    """
    lead_s = round(corrected.clock_lead_s, 1)
    if corrected.kind is PoseSourceKind.STORED_POSITIONS:
        direction = "late" if lead_s > 0 else "early"
        return f"{corrected.name} is {abs(lead_s)} s {direction}: each row must be its snapshot's"

    message = clock_validation.format_clock_mismatch(corrected.name, lead_s, clock_offset_s)
    if second_source:
        comparison = TrajectoryComparison(measurements, second_source)
        shifted_cost = comparison.compute_cost(replace(second_source, clock_lead_s=lead_s))
        if comparison.compute_cost(second_source) < COMPARISON_PARAMETERS.decisive_cost_ratio * shifted_cost:
            return Message(
                message,
                f". But {second_source.name} is on the CSI's clock, and would then be off: shift these stamps instead",
            )
    return message


def _describe_frame_error(reported: ReportedTrajectory, measurements: MeasurementBatch) -> Message | None:
    """Explain that `measurements` put the gNB far from `reported.gnb_pose`; None if it is near or unobservable."""
    assert reported.gnb_pose is not None
    parameters = POSE_VALIDATION_PARAMETERS
    if not measurements.has_range.any():
        # Bearings alone locate the gNB only if they differ. The quantiles exclude outliers from their span.
        low_u, high_u = np.quantile(measurements.value[:, U_INDEX], [0.1, 0.9])
        if high_u - low_u < parameters.min_direction_cosine_span:
            return None

    estimated_pose = TrajectoryComparison(measurements, reported).estimate_gnb_pose(reported)
    offset_m = math.dist(estimated_pose[:2], reported.gnb_pose[:2])
    rotation_rad = abs(wrap_angle(estimated_pose - reported.gnb_pose)[2])
    if offset_m < parameters.min_frame_offset_m and rotation_rad < parameters.min_frame_rotation_rad:
        return None

    remedy = Message("correct its axes, or the gNB's pose_in_map with ", Setting.SITE)
    if reported.kind is PoseSourceKind.STORED_POSITIONS:
        remedy = Message("give it in the gNB frame")
    x_m, y_m, _ = estimated_pose
    yaw_deg = math.degrees(wrap_angle(estimated_pose)[2])
    return Message(
        f"{reported.name} has other axes or another origin than it should, or the mounting is wrong: the fixes put "
        f"the gNB at x {x_m:.1f} m, y {y_m:.1f} m and yaw {yaw_deg:.0f}° in its frame: ",
        remedy,
    )


def _diagnose_mirrored_angles(recording: Recording, fixes: Sequence[Fix]) -> str | None:
    """Describe the error if the AoAs of `fixes` are the negatives of the stored AoAs of `recording`."""
    assert recording.angle_rad is not None
    true_angle_by_stamp = dict(zip(recording.stamp_ns.tolist(), recording.angle_rad.tolist(), strict=True))
    valid_fixes = [fix for fix in fixes if fix.valid and math.isfinite(true_angle_by_stamp[fix.stamp_ns])]
    if len(valid_fixes) < COMPARISON_PARAMETERS.min_fix_count:
        return None

    measured_rad = np.array([fix.angle_rad for fix in valid_fixes])
    true_rad = np.array([true_angle_by_stamp[fix.stamp_ns] for fix in valid_fixes])
    mirrored_error_rad = np.median(abs(measured_rad + true_rad))
    unmirrored_error_rad = np.median(abs(measured_rad - true_rad))
    # A constant AoA, as from a faulty array, can match the mirror image spuriously, so that must fit clearly worse too.
    constant_error_rad = np.median(abs(measured_rad - np.median(measured_rad)))
    if mirrored_error_rad < COMPARISON_PARAMETERS.decisive_cost_ratio * min(unmirrored_error_rad, constant_error_rad):
        return _describe_ambiguous_mirror_error("the recording's angle_rad")
    return None
