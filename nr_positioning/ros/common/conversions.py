"""Conversions between rclpy's messages and the core types. `recordings.csi_message` decodes Csi messages."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from geometry_msgs.msg import Point, Pose, PoseWithCovarianceStamped, Quaternion, TransformStamped, Vector3
from nr_positioning_msgs.msg import Csi, Measurement, Paths
from nr_positioning_msgs.msg import Fix as FixMessage
from std_msgs.msg import Header
from tf2_msgs.msg import TFMessage

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.clock_validation import MAX_STAMP_NS
from nr_positioning.core.error_budget import CalibrationConfidence, ErrorBudget, RangeOrigin
from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, FixErrorModel
from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import MAX_ANGLE_STD_RAD, CoherentInterval, Fix, Multipath, Reason, Region
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import ARRAY_FRAME_SUFFIX, Snapshot
from nr_positioning.core.tf.feedback_detection import HEIGHT_VARIANCE_M2, UNKNOWN_ANGLE_VARIANCE_RAD2
from nr_positioning.localization.models.fix_decoding import decode_error_budget, get_error_budget
from nr_positioning.recordings.csi_message import TIMING_BY_CODE, compute_tone_runs

RADIO_CACHE_SIZE = 16  # Radios whose Csi message fields are cached. Assumed.

# A message's pose covariance is ordered x, y, z, roll, pitch, yaw.
COVARIANCE_SHAPE = (6, 6)
YAW_INDEX = 5
PLANAR_INDICES = [0, 1, YAW_INDEX]
MIN_VARIANCE = 1e-8  # In m² or rad², added to a received covariance so that it is invertible. Assumed.
DEFAULT_INITIAL_POSE_STD = np.array([0.5, 0.5, np.radians(15)])  # m, m, rad: those of RViz's 2D Pose Estimate

# Limits for received messages. All are assumed: they are outside real values, and prevent overflow in later arithmetic.
MAX_MAGNITUDE = 1e9  # of a coordinate, a range or a covariance element
MAX_REFLECTION_MAGNITUDES = (1e4, 1, 1)  # excess path length in m, direction cosine u, strength
MAX_REFLECTION_COUNT = 64
SYMMETRY_RELATIVE_TOLERANCE = 1e-4  # between a covariance's xy and yx
SYMMETRY_ABSOLUTE_TOLERANCE_M2 = 1e-12

_UNMEASURED_COVARIANCE = np.diag([0.0, 0.0, HEIGHT_VARIANCE_M2, *[UNKNOWN_ANGLE_VARIANCE_RAD2] * 3])
_REASON_BY_VALUE = {reason.value: reason for reason in Reason}


class ParsedPose(NamedTuple):
    """The planar part of a pose message."""

    pose: FloatArray  # [3] x and y in m, yaw in rad
    covariance: FloatArray  # [3, 3]


def get_stamp_ns(message: Any) -> int:
    """Return the header stamp of `message` in nanoseconds."""
    return int(message.header.stamp.sec * 10**9 + message.header.stamp.nanosec)


def create_header(stamp_ns: int, frame: str) -> Header:
    """Create a header in `frame`, with `stamp_ns` clamped to the range that a ROS stamp can hold."""
    header = Header()
    _set_header(header, stamp_ns, frame)
    return header


def _set_header(header: Header, stamp_ns: int, frame: str) -> None:
    """Write `stamp_ns` and `frame` to `header`, as `create_header` describes."""
    clamped_ns = min(max(int(stamp_ns), -MAX_STAMP_NS), MAX_STAMP_NS - 1)
    header.stamp.sec, header.stamp.nanosec = divmod(clamped_ns, 10**9)
    header.frame_id = frame


def create_csi_message(snapshot: Snapshot) -> Csi:
    """Convert `snapshot`, which must have a radio, to a Csi message."""
    assert snapshot.radio is not None
    iq_bytes = snapshot.csi.astype(np.complex64, copy=False).tobytes()
    return Csi(
        header=create_header(snapshot.stamp_ns, snapshot.gnb + ARRAY_FRAME_SUFFIX),
        ue_id=snapshot.ue_id,
        timing=TIMING_BY_CODE.index(snapshot.timing),
        iq=array("f", iq_bytes),  # assigning an ndarray takes 1000 times longer
        **_compute_radio_fields(snapshot.radio),
    )


@lru_cache(maxsize=RADIO_CACHE_SIZE)
def _compute_radio_fields(radio: Radio) -> dict[str, Any]:
    """Return the fields of a Csi message that describe the tones and antennas of `radio`."""
    tone_runs = compute_tone_runs(radio)
    return {
        "carrier_hz": tone_runs.carrier_hz,
        "tone_spacing_hz": tone_runs.tone_spacing_hz,
        "run_offset_hz": tone_runs.run_offset_hz.tolist(),
        "run_length": tone_runs.run_length.tolist(),
        "antenna_positions": [Point(x=x, y=y, z=z) for x, y, z in radio.antenna_position_m.astype(float).tolist()],
    }


def create_fix_message(fix: Fix) -> FixMessage:
    """Convert `fix` to a Fix message. Its multipath data and error budget need a Measurement message."""
    message = FixMessage()
    set_fix_fields(message, fix)
    return message


def set_fix_fields(message: FixMessage, fix: Fix) -> None:
    """Overwrite every field of `message` with `fix`, which takes a third of the time of creating a message."""
    _set_header(message.header, fix.stamp_ns, fix.gnb)
    message.ue_id = fix.ue_id
    message.valid = fix.valid
    message.reason = str(fix.reason or "")
    _set_point(message.position, fix.position_m)
    message.covariance = fix.covariance_m2.ravel()
    message.angle_rad = float(fix.angle_rad)
    message.angle_std_rad = float(fix.angle_std_rad)
    message.rotation_std_rad = float(fix.rotation_std_rad)
    message.range_m = float(fix.range_m)
    message.range_std_m = float(fix.range_std_m)
    message.bearing_only = bool(fix.bearing_only)
    message.site_trained = bool(fix.site_trained)
    message.region = int(fix.region)
    message.snr_db = float(fix.snr_db)
    message.model_id = fix.model_id


def parse_fix_message(message: FixMessage) -> Fix:
    """Convert `message` to a Fix, without ever raising.

    A message that is flagged valid but has impossible values gives an invalid fix, as does one that is flagged
    invalid. The reason is the message's if this version knows it, and otherwise MALFORMED.
    """
    is_valid = message.valid and _has_plausible_values(message)
    return Fix(
        stamp_ns=get_stamp_ns(message),
        ue_id=message.ue_id,
        gnb=message.header.frame_id,
        reason=None if is_valid else _REASON_BY_VALUE.get(message.reason, Reason.MALFORMED),
        position_m=np.array([message.position.x, message.position.y, message.position.z]),
        covariance_m2=message.covariance.reshape(2, 2),
        angle_rad=message.angle_rad,
        angle_std_rad=message.angle_std_rad,
        rotation_std_rad=message.rotation_std_rad,
        range_m=message.range_m,
        range_std_m=message.range_std_m,
        bearing_only=message.bearing_only,
        site_trained=message.site_trained,
        region=Region(message.region) if message.region < len(Region) else Region.NONE,
        snr_db=message.snr_db,
        model_id=message.model_id,
    )


def _has_plausible_values(message: FixMessage) -> bool:
    """Return whether the values in `message` are within limits, with a symmetric positive definite covariance."""
    has_plausible_angle = (
        abs(message.angle_rad) <= math.pi
        and 0 < message.angle_std_rad < MAX_ANGLE_STD_RAD
        and 0 <= message.rotation_std_rad < MAX_ANGLE_STD_RAD
    )
    if not has_plausible_angle:
        return False
    position = message.position
    if math.isnan(position.x):  # the fix has only an angle, because the site file gives no heights
        return True

    xx, xy, yx, yy = message.covariance.tolist()
    values = (position.x, position.y, position.z, xx, xy, yx, yy, message.range_m, message.range_std_m)
    is_bounded = all(abs(value) < MAX_MAGNITUDE for value in values)
    is_symmetric = math.isclose(xy, yx, rel_tol=SYMMETRY_RELATIVE_TOLERANCE, abs_tol=SYMMETRY_ABSOLUTE_TOLERANCE_M2)
    is_positive_definite: bool = xx > 0 and xx * yy > xy * yx
    return is_bounded and is_symmetric and is_positive_definite


def create_measurement_message(fix: Fix) -> Measurement:
    """Convert `fix`, which must have multipath data, to a Measurement message, without any loss of precision."""
    assert fix.paths is not None
    budget = get_error_budget(fix)
    coherent_interval = fix.paths.coherent_interval or CoherentInterval(0.0, 0.0)
    return Measurement(
        fix=create_fix_message(fix),
        direction_cosine_v=float(fix.paths.direction_cosine_v),
        direction_cosine_v_std=float(fix.paths.direction_cosine_v_std),
        reflections=_serialize_reflections(fix.paths.reflections),
        coherent_duration_s=coherent_interval.duration_s,
        max_coherent_distance_m=coherent_interval.max_distance_m,
        range_origin=int(budget.range_origin),
        noise_u_std=float(budget.noise_u_std),
        noise_range_std_m=float(budget.noise_range_std_m),
        error_model=[] if budget.error_model == DEFAULT_ERROR_MODEL else budget.error_model.to_array().tolist(),
        frame_rotation_std_rad=float(budget.frame_rotation_std_rad),
        frame_range_std_m=float(budget.frame_range_std_m),
        calibration_rotation_std_rad=float(budget.calibration_rotation_std_rad),
        calibration_range_std_m=float(budget.calibration_range_std_m),
        correctable_rotation_std_rad=float(budget.correctable_rotation_std_rad),
        calibration_confidence=int(budget.calibration_confidence),
    )


def parse_measurement_message(message: Measurement) -> Fix:
    """Convert `message` to a Fix with multipath data and an error budget, without ever raising.

    An unknown constant, a corrupt error model or a rotation std outside [0, π) gives a MALFORMED fix with neither.
    `Fix.has_angle` has that limit too, so a replay also ignores such a fix. `build_measurements` checks the other
    standard deviations, each of which affects one axis only.
    """
    fix = parse_fix_message(message.fix)
    rotation_stds_rad = (
        message.frame_rotation_std_rad,
        message.calibration_rotation_std_rad,
        message.correctable_rotation_std_rad,
    )
    is_plausible = (
        all(0 <= std_rad < math.pi for std_rad in rotation_stds_rad)
        and message.range_origin in RangeOrigin
        and message.calibration_confidence in CalibrationConfidence
    )
    if not is_plausible:
        return replace(fix, reason=Reason.MALFORMED)
    try:
        error_model = (
            FixErrorModel.from_array(np.array(message.error_model)) if message.error_model else DEFAULT_ERROR_MODEL
        )
    except ValueError:
        return replace(fix, reason=Reason.MALFORMED)

    budget = ErrorBudget(
        range_origin=RangeOrigin(message.range_origin),
        noise_u_std=message.noise_u_std,
        noise_range_std_m=message.noise_range_std_m,
        error_model=error_model,
        frame_rotation_std_rad=message.frame_rotation_std_rad,
        frame_range_std_m=message.frame_range_std_m,
        calibration_rotation_std_rad=message.calibration_rotation_std_rad,
        calibration_range_std_m=message.calibration_range_std_m,
        correctable_rotation_std_rad=message.correctable_rotation_std_rad,
        calibration_confidence=CalibrationConfidence(message.calibration_confidence),
    )
    reflections = _parse_reflections(message.reflections)
    coherent_interval = None
    if 0 <= message.coherent_duration_s < MAX_MAGNITUDE and message.max_coherent_distance_m > 0:
        coherent_interval = CoherentInterval(message.coherent_duration_s, message.max_coherent_distance_m)
    multipath = Multipath(message.direction_cosine_v, message.direction_cosine_v_std, reflections, coherent_interval)
    return replace(fix, paths=multipath, error_budget=budget)


def create_paths_message(fix: Fix) -> Paths:
    """Convert `fix`, which must have multipath data, to a Paths message, which holds only a part of its budget."""
    assert fix.paths is not None
    budget = get_error_budget(fix)
    return Paths(
        fix=create_fix_message(fix),
        timed=budget.range_origin is RangeOrigin.TOA,
        elevation=fix.paths.direction_cosine_v,
        elevation_std=fix.paths.direction_cosine_v_std,
        check_std_rad=budget.calibration_rotation_std_rad,
        echoes=_serialize_reflections(fix.paths.reflections),
    )


def parse_paths_message(message: Paths) -> Fix:
    """Convert `message` to a Fix with multipath data and an inferred error budget, without ever raising."""
    fix = parse_fix_message(message.fix)
    calibration_std_rad = message.check_std_rad if 0 <= message.check_std_rad < math.pi else 0.0
    multipath = Multipath(message.elevation, message.elevation_std, _parse_reflections(message.echoes))
    return replace(fix, paths=multipath, error_budget=decode_error_budget(fix, message.timed, calibration_std_rad))


def _serialize_reflections(reflections: FloatArray) -> array[float]:
    """Flatten `reflections`, [reflections, 3], to a message's float32 array."""
    return array("f", reflections.astype(np.float32).tobytes())


def _parse_reflections(values: Sequence[float]) -> FloatArray:
    """Return the first MAX_REFLECTION_COUNT reflections in `values` as [reflections, 3], without impossible ones."""
    field_count = len(MAX_REFLECTION_MAGNITUDES)
    reflection_count = min(len(values) // field_count, MAX_REFLECTION_COUNT)
    reflections = np.array(values[: field_count * reflection_count], np.float32).reshape(-1, field_count)
    is_plausible = (abs(reflections) <= MAX_REFLECTION_MAGNITUDES).all(axis=1)
    return np.asarray(reflections[is_plausible])


def create_pose_message(
    stamp_ns: int, frame: str, position_m: FloatArray, covariance: FloatArray, yaw_rad: float = 0.0
) -> PoseWithCovarianceStamped:
    """Create a pose in `frame` at `stamp_ns`, from `position_m` ([2] or [3]) and `yaw_rad`.

    `covariance` is [2, 2] for x and y, or [3, 3] for x, y and yaw. The other axes get fixed variances, by which
    `core.tf.feedback_detection` later recognises this package's poses.
    """
    full_covariance = _UNMEASURED_COVARIANCE.copy()
    full_covariance[:2, :2] = covariance[:2, :2]
    if len(covariance) == 3:
        full_covariance[YAW_INDEX, PLANAR_INDICES] = covariance[2]
        full_covariance[PLANAR_INDICES, YAW_INDEX] = covariance[2]
    message = PoseWithCovarianceStamped()
    _set_header(message.header, stamp_ns, frame)
    set_pose(message.pose.pose, position_m, yaw_rad)
    message.pose.covariance = full_covariance.ravel()
    return message


def parse_pose_with_covariance(message: Any) -> ParsedPose | None:
    """Return the planar pose and covariance of `message`, an Odometry or a PoseWithCovarianceStamped.

    Return None if a value is out of limits or the covariance is not positive semidefinite.
    """
    pose = parse_planar_pose(message)
    covariance = message.pose.covariance.reshape(COVARIANCE_SHAPE)[np.ix_(PLANAR_INDICES, PLANAR_INDICES)]
    if pose is None or not (abs(covariance) < MAX_MAGNITUDE).all():
        return None
    covariance = (covariance + covariance.T) / 2
    smallest_eigenvalue = np.linalg.eigvalsh(covariance)[0]
    if smallest_eigenvalue < -MIN_VARIANCE / 2:
        return None
    return ParsedPose(pose, covariance + MIN_VARIANCE * np.eye(3))


def parse_initial_pose(message: PoseWithCovarianceStamped, topic: str, frame: str) -> ParsedPose:
    """Parse the initial pose `message`, with DEFAULT_INITIAL_POSE_STD on each axis whose variance is zero.

    Raise Refusal, naming `topic`, if the values are invalid or the frame is neither `frame` nor empty.
    """
    parsed = parse_pose_with_covariance(message)
    if parsed is None or message.header.frame_id.lstrip("/") not in ("", frame):
        raise Refusal(
            f"ignoring a pose in {message.header.frame_id!r} on {topic}: "
            f"it needs finite numbers and a valid covariance, in the frame {frame!r}"
        )
    is_unset = parsed.covariance.diagonal() <= MIN_VARIANCE
    default_variance = np.where(is_unset, DEFAULT_INITIAL_POSE_STD**2, 0.0)
    return ParsedPose(parsed.pose, parsed.covariance + np.diag(default_variance))


def create_tf_message(stamp_ns: int, parent: str, child: str, pose: FloatArray) -> TFMessage:
    """Create a tf message at `stamp_ns` with the planar `pose` ([3]) of the frame `child` in the frame `parent`."""
    edge = TransformStamped(header=create_header(stamp_ns, parent), child_frame_id=child)
    edge.transform.translation.x = float(pose[0])
    edge.transform.translation.y = float(pose[1])
    edge.transform.rotation.z = math.sin(pose[2] / 2)
    edge.transform.rotation.w = math.cos(pose[2] / 2)
    return TFMessage(transforms=[edge])


def set_pose(pose: Pose, position_m: FloatArray, yaw_rad: float) -> None:
    """Write `position_m` ([2] or [3]) and `yaw_rad` into the default-constructed message `pose`."""
    _set_point(pose.position, position_m)
    pose.orientation.z = math.sin(yaw_rad / 2)
    pose.orientation.w = math.cos(yaw_rad / 2)


def get_pose_field(message: Any) -> Pose:
    """Return the Pose inside `message`, an Odometry, a PoseStamped or a PoseWithCovarianceStamped."""
    return getattr(message.pose, "pose", message.pose)


def parse_planar_pose(message: Any) -> FloatArray | None:
    """Return [3] x, y and yaw of the pose in `message` (see `get_pose_field`), or None if it is out of limits."""
    pose = get_pose_field(message)
    return convert_to_planar_pose(pose.position, pose.orientation)


def convert_to_planar_pose(position: Point | Vector3, q: Quaternion) -> FloatArray | None:
    """Return [3] x, y and yaw of `position` and the quaternion `q`, or None if a value is out of limits."""
    if not all(abs(value) < MAX_MAGNITUDE for value in (position.x, position.y, q.x, q.y, q.z, q.w)):
        return None
    # This form of the yaw does not require a unit quaternion.
    yaw_rad = math.atan2(2 * (q.w * q.z + q.x * q.y), q.w * q.w + q.x * q.x - q.y * q.y - q.z * q.z)
    return np.array([position.x, position.y, yaw_rad])


def _set_point(point: Point, position_m: FloatArray) -> None:
    """Write `position_m` ([2] or [3]) to `point`, whose z defaults to zero."""
    coordinates_m = position_m.tolist()
    point.x = float(coordinates_m[0])
    point.y = float(coordinates_m[1])
    point.z = float(coordinates_m[2]) if len(coordinates_m) > 2 else 0.0
