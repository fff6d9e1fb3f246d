"""Serialization of the package's values as ROS 2 messages (CDR), without ROS."""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import OutputError
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import ARRAY_FRAME_SUFFIX, Snapshot
from nr_positioning.recordings import msg
from nr_positioning.recordings.csi_message import TIMING_BY_CODE, ToneRuns, compute_tone_runs

_NO_TONES = ToneRuns(0.0, 0.0, np.empty(0), np.empty(0, int))
_UNKNOWN_TWIST_VARIANCE = 1e6  # In m²/s² or rad²/s². Assumed: so large that a filter ignores the twist.
_INT32_LIMIT = 2**31

type _Triple = tuple[float, float, float]


def serialize_csi(snapshot: Snapshot) -> bytes:
    """Serialize `snapshot` as a Csi. Without a radio, the message has no tones and no antennas."""
    tone_runs = compute_tone_runs(snapshot.radio) if snapshot.radio else _NO_TONES
    antenna_positions_m = snapshot.radio.antenna_position_m.tolist() if snapshot.radio else []
    return _serialize_message(
        msg.CSI,
        header=_create_header(snapshot.stamp_ns, snapshot.gnb + ARRAY_FRAME_SUFFIX),
        ue_id=snapshot.ue_id,
        timing=TIMING_BY_CODE.index(snapshot.timing),
        carrier_hz=tone_runs.carrier_hz,
        tone_spacing_hz=tone_runs.tone_spacing_hz,
        run_offset_hz=tone_runs.run_offset_hz.astype(np.float64),
        run_length=tone_runs.run_length.astype(np.uint32),
        antenna_positions=[_create_geometry("Point", *position_m) for position_m in antenna_positions_m],
        iq=np.ascontiguousarray(snapshot.csi, np.complex64).view(np.float32).ravel(),
    )


def serialize_odometry(stamp_ns: int, pose: FloatArray, frame: str, child_frame: str) -> bytes:
    """Serialize the `pose` (x, y, yaw) of `child_frame` in `frame` at `stamp_ns` as an Odometry with unknown twist."""
    zero_vector = _create_geometry("Vector3", 0, 0, 0)
    zero_twist = _create_geometry("Twist", zero_vector, zero_vector)
    return _serialize_message(
        msg.ODOMETRY,
        header=_create_header(stamp_ns, frame),
        child_frame_id=child_frame,
        pose=_create_geometry("PoseWithCovariance", _create_pose(pose), np.zeros((6, 6)).ravel()),
        twist=_create_geometry("TwistWithCovariance", zero_twist, np.eye(6).ravel() * _UNKNOWN_TWIST_VARIANCE),
    )


def serialize_pose(stamp_ns: int, pose: FloatArray, frame: str) -> bytes:
    """Serialize `pose` (x, y, yaw) in `frame` at `stamp_ns` as a PoseStamped."""
    return _serialize_message(msg.POSE, header=_create_header(stamp_ns, frame), pose=_create_pose(pose))


def serialize_point(stamp_ns: int, position_m: FloatArray, frame: str) -> bytes:
    """Serialize `position_m`, [3], in `frame` at `stamp_ns` as a PointStamped."""
    point = _create_geometry("Point", *position_m.tolist())
    return _serialize_message(msg.POINT, header=_create_header(stamp_ns, frame), point=point)


def serialize_angle(stamp_ns: int, angle_rad: float, frame: str) -> bytes:
    """Serialize `angle_rad` in `frame` at `stamp_ns` as a Vector3Stamped that is a rotation vector about z."""
    vector = _create_geometry("Vector3", 0, 0, angle_rad)
    return _serialize_message(msg.VECTOR, header=_create_header(stamp_ns, frame), vector=vector)


def serialize_string(text: str) -> bytes:
    """Serialize `text` as a String."""
    return _serialize_message(msg.STRING, data=text)


def serialize_site_transforms(stamp_ns: int, site: Site) -> bytes:
    """Serialize a TFMessage at `stamp_ns` with, for each gNB of `site`, gNB to array and, if known, map to gNB."""
    transforms = []
    for name, gnb in site.gnbs.items():
        array_angles_rad = (gnb.roll_rad, gnb.tilt_rad, 0)
        transforms.append(_create_transform(stamp_ns, name, name + ARRAY_FRAME_SUFFIX, (0, 0, 0), array_angles_rad))
        if gnb.pose_in_map:
            x, y, yaw = gnb.pose_in_map
            position_m = (x, y, gnb.height_m or 0)
            transforms.append(_create_transform(stamp_ns, site.frames.map, name, position_m, (0, 0, yaw)))
    return _serialize_message(msg.TF, transforms=transforms)


def _create_transform(
    stamp_ns: int, parent_frame: str, child_frame: str, translation_m: _Triple, roll_pitch_yaw_rad: _Triple
) -> Any:
    """Return a TransformStamped at `stamp_ns` with the pose of `child_frame` in `parent_frame`.

    `translation_m` is (x, y, z), and `roll_pitch_yaw_rad` holds rotations about the fixed x, y and z axes.
    """
    quaternion = _create_geometry("Quaternion", *Rotation.from_euler("xyz", roll_pitch_yaw_rad).as_quat())
    transform = _create_geometry("Transform", _create_geometry("Vector3", *translation_m), quaternion)
    return _create_geometry("TransformStamped", _create_header(stamp_ns, parent_frame), child_frame, transform)


def _create_pose(planar_pose: FloatArray) -> Any:
    """Return a Pose at z = 0 for `planar_pose` (x, y, yaw)."""
    x, y, yaw = planar_pose.tolist()
    quaternion = _create_geometry("Quaternion", 0, 0, np.sin(yaw / 2), np.cos(yaw / 2))
    return _create_geometry("Pose", _create_geometry("Point", x, y, 0), quaternion)


def _create_header(stamp_ns: int, frame: str) -> Any:
    """Return a Header with `stamp_ns` and `frame`, or raise a Refusal if the seconds overflow."""
    sec, nanosec = divmod(stamp_ns, 10**9)
    if not -_INT32_LIMIT <= sec < _INT32_LIMIT:
        raise OutputError(f"the stamp {stamp_ns} ns does not fit in a ROS message: give nanoseconds since 1970")
    types = msg.load_typestore().types
    return types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](sec, nanosec), frame)


def _create_geometry(type_name: str, *fields: Any) -> Any:
    """Return the geometry_msgs message `type_name` with `fields`, in the order of its definition."""
    return msg.load_typestore().types[f"geometry_msgs/msg/{type_name}"](*fields)


def _serialize_message(msgtype: str, **fields: Any) -> bytes:
    """Return the CDR encoding of a message of `msgtype` with `fields`."""
    typestore = msg.load_typestore()
    return bytes(typestore.serialize_cdr(typestore.types[msgtype](**fields), msgtype))
