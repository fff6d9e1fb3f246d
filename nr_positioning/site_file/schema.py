"""The site file's schema: its keys, their ranges, and the error messages for invalid values."""

import difflib
import logging
import math
import re
from dataclasses import astuple, replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.site import (
    COMPASS_STD_RAD,
    MAX_ANTENNA_HEIGHT_M,
    MAX_GNB_HEIGHT_M,
    TAPE_MEASURE_STD_M,
    Frames,
    Gnb,
    Robot,
    Site,
)
from nr_positioning.core.snapshot import ARRAY_FRAME_SUFFIX

# Limits on magnitudes, which catch values in the wrong unit. All are assumed.
MAX_MAP_COORDINATE_M = 1e7  # allows UTM coordinates
MAX_ANGLE_DEG = 720
MAX_TILT_DEG = 90
MAX_CLOCK_OFFSET_S = 4e9  # allows a gNB whose clock starts at zero
MAX_DELAY_OFFSET_NS = 1e6
MAX_ANTENNA_OFFSET_M = 5
MAX_POSITION_STD_M = 5
MAX_YAW_STD_DEG = 20  # the covariance of a larger rotation is not Gaussian

_UNIT_BY_KEY_SUFFIX = {"m": "metres", "deg": "degrees", "s": "seconds", "ns": "nanoseconds"}
_FRAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_/.-]*$"
_NAMESPACE_PATTERN = r"^(/|/?[A-Za-z_][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*)$"
_NOT_A_MAPPING_MESSAGE = "must hold `key: value` pairs, with a space after each colon"
# π/2, π and 3π/2 as they are typed with 2 to 8 decimals.
_RIGHT_ANGLES_IN_RADIANS = {f"{multiple * math.pi / 2:.{digits}f}" for multiple in (1, 2, 3) for digits in range(2, 9)}

_logger = logging.getLogger(__name__)


class SchemaError(ValueError):
    """An invalid value at `key_path`. `problem` is the rest of a sentence whose subject is that path."""

    def __init__(self, key_path: tuple[str, ...], problem: str) -> None:
        super().__init__(key_path, problem)
        self.key_path = key_path
        self.problem = problem


def _normalize_number(text: Any, info: ValidationInfo) -> Any:
    """Convert the digits and the minus sign of `text` to ASCII, which pydantic needs.

    Log a warning if the field in `info` is in degrees and `text` is a multiple of a right angle in radians.
    """
    if not isinstance(text, str):
        return text
    if str(info.field_name).endswith("_deg") and text.lstrip("+-−") in _RIGHT_ANGLES_IN_RADIANS:
        _logger.warning(
            "%s: %s is %s, which looks like radians: it is read as degrees", info.context, info.field_name, text
        )
    return re.sub(r"\d", lambda digit: str(int(digit[0])), text.replace("−", "-"))


_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_normalize_number)]


class _Section(BaseModel):
    """A mapping with a fixed set of keys. A key with an empty value counts as absent, unless it is `nullable_key`."""

    nullable_key: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, section: Any) -> Any:
        """Return `section` without its empty values. Raise `SchemaError` for an unknown or a missing key."""
        if section is None:
            section = {}
        key_list = ", ".join(cls.model_fields)
        if not isinstance(section, dict):
            raise SchemaError((), f"{_NOT_A_MAPPING_MESSAGE}: {key_list}")
        for key, value in section.items():
            if key.isdigit() and value is None:  # YAML reads {x_m: 12,5} as the two keys x_m and 5
                raise SchemaError((), f"has a decimal comma before {key}: write a point, as in 1.5")
            if key not in cls.model_fields:
                similar_keys = difflib.get_close_matches(key, cls.model_fields, 1)
                if similar_keys:
                    raise SchemaError((key,), f"is not a known key: did you mean {similar_keys[0]}?")
                raise SchemaError((key,), f"is not a known key: check its indentation; the keys here are {key_list}")
        required_keys = [key for key, field in cls.model_fields.items() if field.is_required()]
        missing_keys = [key for key in required_keys if section.get(key) is None]
        if missing_keys:
            raise SchemaError((), f"lacks {' and '.join(missing_keys)}: give all of {', '.join(required_keys)}")
        return {key: value for key, value in section.items() if value is not None or key == cls.nullable_key}


class _PoseSection(_Section):
    x_m: _Number = Field(ge=-MAX_MAP_COORDINATE_M, le=MAX_MAP_COORDINATE_M)
    y_m: _Number = Field(ge=-MAX_MAP_COORDINATE_M, le=MAX_MAP_COORDINATE_M)
    yaw_deg: _Number | None = Field(None, ge=-MAX_ANGLE_DEG, le=MAX_ANGLE_DEG)
    position_std_m: _Number = Field(TAPE_MEASURE_STD_M, ge=0, le=MAX_POSITION_STD_M)
    yaw_std_deg: _Number | None = Field(None, ge=0, le=MAX_YAW_STD_DEG)

    def apply_to_gnb(self, gnb: Gnb) -> Gnb:
        """Return `gnb` with this pose, or with only its position if there is no yaw."""
        if self.yaw_deg is None:
            return replace(gnb, position_in_map=(self.x_m, self.y_m), position_std_m=self.position_std_m)
        return replace(
            gnb,
            pose_in_map=(self.x_m, self.y_m, math.radians(self.yaw_deg)),
            position_std_m=self.position_std_m,
            yaw_std_rad=COMPASS_STD_RAD if self.yaw_std_deg is None else math.radians(self.yaw_std_deg),
        )


class _GnbSection(_Section):
    height_m: _Number | None = Field(None, ge=0, le=MAX_GNB_HEIGHT_M)
    tilt_deg: _Number = Field(0.0, ge=-MAX_TILT_DEG, le=MAX_TILT_DEG)
    roll_deg: _Number = Field(0.0, ge=-MAX_ANGLE_DEG, le=MAX_ANGLE_DEG)
    pose_in_map: _PoseSection | None = None
    clock_offset_s: _Number = Field(0.0, ge=-MAX_CLOCK_OFFSET_S, le=MAX_CLOCK_OFFSET_S)
    delay_offset_ns: _Number | None = Field(None, ge=-MAX_DELAY_OFFSET_NS, le=MAX_DELAY_OFFSET_NS)
    calibrated: bool = False

    def to_gnb(self) -> Gnb:
        """Return this section in SI units."""
        gnb = Gnb(
            height_m=self.height_m,
            tilt_rad=math.radians(self.tilt_deg),
            roll_rad=math.radians(self.roll_deg),
            clock_offset_s=self.clock_offset_s,
            delay_offset_s=None if self.delay_offset_ns is None else self.delay_offset_ns * 1e-9,
            is_calibrated=self.calibrated,
        )
        return self.pose_in_map.apply_to_gnb(gnb) if self.pose_in_map else gnb


class _AntennaOffsetSection(_Section):
    x_m: _Number = Field(ge=-MAX_ANTENNA_OFFSET_M, le=MAX_ANTENNA_OFFSET_M)
    y_m: _Number = Field(ge=-MAX_ANTENNA_OFFSET_M, le=MAX_ANTENNA_OFFSET_M)


class _RobotSection(_Section):
    nullable_key = "antenna_height_m"  # an empty height is unknown, and is not inherited
    antenna_height_m: _Number | None = Field(None, ge=0, le=MAX_ANTENNA_HEIGHT_M)
    antenna_in_base: _AntennaOffsetSection | None = None

    def to_robot(self, default_robot: Robot, namespace: str = "") -> Robot:
        """Return the robot in `namespace`, with the values of `default_robot` for absent keys."""
        has_height = "antenna_height_m" in self.model_fields_set
        offset = self.antenna_in_base
        return Robot(
            antenna_height_m=self.antenna_height_m if has_height else default_robot.antenna_height_m,
            antenna_in_base=(offset.x_m, offset.y_m) if offset else default_robot.antenna_in_base,
            namespace=namespace,
        )


class _FleetMemberSection(_RobotSection):
    namespace: str = Field("", pattern=_NAMESPACE_PATTERN)


class _FramesSection(_Section):
    map: str = Field(Frames.map, pattern=_FRAME_PATTERN)
    odom: str = Field(Frames.odom, pattern=_FRAME_PATTERN)
    base: str = Field(Frames.base, pattern=_FRAME_PATTERN)


def _validate_gnb_names(gnbs: Any) -> Any:
    """Return `gnbs`. Raise `SchemaError` if one of its keys cannot be the name of a gNB and of its frame."""
    if isinstance(gnbs, dict):
        for name in gnbs:
            if name in _GnbSection.model_fields:
                raise SchemaError((name,), "must be indented below a line with the gNB's name")
            if not re.match(_FRAME_PATTERN, name) or name.endswith(ARRAY_FRAME_SUFFIX):
                remedy = f"use the CSI's frame_id without {ARRAY_FRAME_SUFFIX!r}, in letters, digits and _"
                raise SchemaError((name,), f"is no gNB name: {remedy}")
    return gnbs


def _validate_ue_ids(fleet: Any) -> Any:
    """Return `fleet`. Raise `SchemaError` if it has a robot's key where a UE id belongs."""
    if isinstance(fleet, dict):
        for ue_id in fleet:
            if ue_id in _FleetMemberSection.model_fields:
                raise SchemaError((ue_id,), "must be indented below a line with the UE id")
    return fleet


class _RootSection(_Section):
    gnbs: Annotated[dict[str, _GnbSection], BeforeValidator(_validate_gnb_names)] = {}
    robot: _RobotSection = _RobotSection.model_construct()
    fleet: Annotated[dict[str, _FleetMemberSection], BeforeValidator(_validate_ue_ids)] = {}
    frames: _FramesSection = _FramesSection.model_construct()


def validate_site(document: Any, source: str) -> Site:
    """Convert `document`, the site file as nested dictionaries of strings, to a site. Messages call it `source`.

    Raise `SchemaError` for the first invalid value, and `ConfigurationError` for a duplicate frame or namespace.
    """
    try:
        root = _RootSection.model_validate(document, context=source)
    except ValidationError as error:
        raise _translate_error(error.errors()[0]) from None
    default_robot = root.robot.to_robot(Robot())
    site = Site(
        gnbs={name: section.to_gnb() for name, section in root.gnbs.items()},
        robot=default_robot,
        fleet={ue_id: section.to_robot(default_robot, section.namespace) for ue_id, section in root.fleet.items()},
        frames=Frames(**root.frames.model_dump()),
    )
    _check_unique_names([*site.gnbs, *astuple(site.frames)], "frame", source)
    namespaces = [robot.namespace.strip("/") for robot in site.fleet.values() if robot.namespace]
    _check_unique_names(namespaces, "namespace", source)
    return site


def _check_unique_names(names: list[str], kind: str, source: str) -> None:
    """Raise `ConfigurationError` for the first duplicate among `names`, which are of one `kind` in `source`."""
    for name in names:
        if names.count(name) > 1:
            raise ConfigurationError(f"{source}: the {kind} {name!r} is used twice: give each its own name")


def _translate_error(error: ErrorDetails) -> SchemaError:
    """Return pydantic's `error` as a `SchemaError` that states the value and the remedy."""
    key_path = tuple(map(str, error["loc"]))
    value = error["input"]
    context = error.get("ctx", {})
    unit = _UNIT_BY_KEY_SUFFIX.get("".join(key_path).rpartition("_")[2])
    match error["type"]:
        case "value_error":  # a `SchemaError` from a validator above, whose path is relative to its section
            key_path += context["error"].key_path
            problem = context["error"].problem
        case "float_parsing" | "finite_number":
            remedy = "write a decimal point and no comma" if "," in str(value) else f"write a plain number of {unit}"
            problem = f"is {value!r}: {remedy}, as in 1.5"
        case "greater_than_equal":
            problem = f"is {value}, under {context['ge']:g}: give it in {unit}"
        case "less_than_equal":
            problem = f"is {value}, over {context['le']:g}: give it in {unit}"
        case "bool_parsing":
            problem = f"is {value!r}: write true or false"
        case "string_pattern_mismatch":
            problem = f"is {value!r}, which is no ROS name: start with a letter, and use letters, digits and _"
        case "dict_type":
            problem = _NOT_A_MAPPING_MESSAGE
        case _:
            problem = "needs a single value"
    return SchemaError(key_path, problem)
