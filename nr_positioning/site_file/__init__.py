"""Reading and writing of the site file.

The YAML is parsed to strings, and the schema converts them. YAML's implicit types would turn the UE id 007 into 7.
"""

import math
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.site import Gnb, Robot, Site

MAX_FILE_SIZE_BYTES = 256 * 1024  # of a site file. Assumed.
CONVERTED_DIGIT_COUNT = 12  # significant digits after a unit conversion. Assumed: hides its rounding error.
RAD_PER_DEGREE = math.radians(1)
S_PER_NS = 1e-9


def read_site(path: Path | str) -> Site:
    """Read the site file at `path`. Raise `ConfigurationError` if it is unreadable or invalid."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return parse_site(file.read(MAX_FILE_SIZE_BYTES + 1), f"site file {path}")
    except OSError as error:
        raise ConfigurationError(f"cannot read the site file {path}: {error.strerror}") from None


def parse_site(text: str | bytes, source: str = "site file") -> Site:
    """Parse the YAML in `text`. If invalid, raise a `ConfigurationError` with `source`, the line and the remedy."""
    from nr_positioning.site_file.schema import SchemaError, validate_site  # pydantic is slow to import

    if len(text) > MAX_FILE_SIZE_BYTES:
        raise ConfigurationError(f"{source} is over {MAX_FILE_SIZE_BYTES // 1024} kB: is it the right file?")
    try:
        root: Any = yaml.compose(text, yaml.SafeLoader)
        if root is None:
            raise ConfigurationError(
                f"{source} is empty: give at least the heights of the gNB and of the robot's antenna"
            )
        return validate_site(_convert_tree(root, source), source)
    except SchemaError as error:
        line_number = _find_line_number(root, error.key_path)
        subject = ".".join(error.key_path) or "the file"
        raise ConfigurationError(
            f"{source}, line {line_number}: {subject} {error.problem}", parameter=".".join(error.key_path) or None
        ) from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigurationError(
            f"{source}, line {line_number}: not valid YAML ({error.problem}): "
            "write one `key: value` on each line, with plain spaces and no tabs or no-break spaces"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigurationError(f"{source} is not YAML text: save it as UTF-8") from None


def dump_site(site: Site) -> str:
    """Return YAML from which `parse_site` restores `site`, with angles and delay offsets rounded to 12 digits."""
    sections = {
        "gnbs": {name: _serialize_gnb(gnb) for name, gnb in site.gnbs.items()},
        "robot": _serialize_robot(site.robot),
        "fleet": {ue_id: _serialize_robot(robot) for ue_id, robot in site.fleet.items()},
        "frames": asdict(site.frames),
    }
    return yaml.safe_dump({key: section for key, section in sections.items() if section}, sort_keys=False)


def _convert_tree(root: yaml.Node, source: str) -> Any:
    """Convert the nodes under `root` to dictionaries, strings and None.

    A duplicate key raises `ConfigurationError` for `source`.
    No key accepts a sequence, so a sequence becomes an empty list for the schema to reject.
    """

    @cache  # nested YAML aliases would otherwise take exponential time
    def convert_node(node: yaml.Node) -> Any:
        """Convert `node` and its children."""
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value.strip()
        if isinstance(node, yaml.SequenceNode):
            return []
        mapping = {}
        for key_node, value_node in node.value:
            key = _get_key_text(key_node)
            if key in mapping:
                raise ConfigurationError(
                    f"{source}, line {key_node.start_mark.line + 1}: {key} is given twice: keep one"
                )
            mapping[key] = convert_node(value_node)
        return mapping

    return convert_node(root)


def _get_key_text(key_node: yaml.Node) -> str:
    """Return the text of `key_node`, or "?" if it is not a scalar."""
    return str(key_node.value).strip() if isinstance(key_node, yaml.ScalarNode) else "?"


def _find_line_number(node: yaml.Node, key_path: tuple[str, ...]) -> int:
    """Return the 1-based line number of the key that `key_path` leads to from `node`.

    If a key of `key_path` is missing, return the first line of the node that should contain it.
    """
    if key_path and isinstance(node, yaml.MappingNode):
        remaining_path = key_path[1:]
        for key_node, value_node in node.value:
            if _get_key_text(key_node) == key_path[0]:
                return _find_line_number(value_node if remaining_path else key_node, remaining_path)
    return int(node.start_mark.line) + 1


def _serialize_gnb(gnb: Gnb) -> dict[str, Any]:
    """Return the site file's section for `gnb`, without the keys whose values are unknown."""
    section = {
        "height_m": _serialize_number(gnb.height_m),
        "tilt_deg": _serialize_number(gnb.tilt_rad, RAD_PER_DEGREE),
        "roll_deg": _serialize_number(gnb.roll_rad, RAD_PER_DEGREE),
        "pose_in_map": _serialize_pose(gnb),
        "clock_offset_s": _serialize_number(gnb.clock_offset_s),
        "delay_offset_ns": _serialize_number(gnb.delay_offset_s, S_PER_NS),
        "calibrated": True if gnb.is_calibrated else None,
    }
    return {key: value for key, value in section.items() if value is not None}


def _serialize_pose(gnb: Gnb) -> dict[str, float | None] | None:
    """Return the `pose_in_map` section of `gnb`, or None if not even its position is known."""
    coordinates = gnb.pose_in_map or gnb.position_in_map
    if coordinates is None:
        return None
    section = {"x_m": _serialize_number(coordinates[0]), "y_m": _serialize_number(coordinates[1])}
    if gnb.pose_in_map is None:
        return section | {"position_std_m": _serialize_number(gnb.position_std_m)}
    return section | {
        "yaw_deg": _serialize_number(gnb.pose_in_map[2], RAD_PER_DEGREE),
        "position_std_m": _serialize_number(gnb.position_std_m),
        "yaw_std_deg": _serialize_number(gnb.yaw_std_rad, RAD_PER_DEGREE),
    }


def _serialize_robot(robot: Robot) -> dict[str, Any]:
    """Return the site file's section for `robot`. An unknown height is written as null, so that it is not inherited."""
    x_m, y_m = robot.antenna_in_base
    section: dict[str, Any] = {
        "antenna_height_m": _serialize_number(robot.antenna_height_m),
        "antenna_in_base": {"x_m": _serialize_number(x_m), "y_m": _serialize_number(y_m)},
    }
    if robot.namespace:
        section["namespace"] = robot.namespace
    return section


def _serialize_number(value: float | None, unit: float = 1) -> float | None:
    """Return `value` / `unit` as a built-in float, since PyYAML cannot write NumPy's scalars. None stays None.

    `unit` is the size of the file's unit in SI units, such as `RAD_PER_DEGREE`. Unless it is 1, the result is rounded
    to `CONVERTED_DIGIT_COUNT` significant digits.
    """
    if value is None:
        return None
    if unit == 1:
        return float(value) + 0.0  # the sum turns -0.0 into 0.0
    return float(f"{value / unit:.{CONVERTED_DIGIT_COUNT}g}")
