"""Reading a trajectory in the TUM format, which has one line per pose: seconds x y z qx qy qz qw."""

import json
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from nr_positioning.core.clock_validation import MAX_STAMP_NS
from nr_positioning.core.errors import RecordingError
from nr_positioning.core.messages import Setting
from nr_positioning.core.tf.transform_tree import TransformHistory
from nr_positioning.recordings.limits import MAX_POSE_COUNT

_FORMAT_HINT = "a TUM file has a line for each pose: seconds x y z qx qy qz qw"
_MAX_LINE_BYTES = 210  # Derived: 8 numbers of up to 26 bytes in numpy.savetxt's default format, rounded up.
# Detects stamps that are not seconds. Derived: from each value on, a stamp would overflow a ROS time in the next
# coarser unit, so it must count this unit. The finest unit is tested first.
_MIN_STAMP_BY_UNIT = {
    "nanoseconds": MAX_STAMP_NS / 1e3,
    "microseconds": MAX_STAMP_NS / 1e6,
    "milliseconds": MAX_STAMP_NS / 1e9,
}


def read_tum_trajectory(path: Path, frame: str) -> TransformHistory:
    """Read the TUM file `path`, whose poses are in `frame`. Each log time is set to the stamp.

    Whitespace, commas or semicolons separate the numbers. The first line that is not a comment may name the columns.
    """
    if not path.is_file():
        raise RecordingError(Setting.REFERENCE.with_value(str(path)), ": there is no such file", path=path)
    if path.stat().st_size > MAX_POSE_COUNT * _MAX_LINE_BYTES:
        raise RecordingError(
            f"{path} is too large for a TUM file of at most {MAX_POSE_COUNT} poses: save a part of it", path=path
        )
    history = TransformHistory(frame, "")
    for row_index, (line_number, fields) in enumerate(_iterate_rows(path)):
        starts_with_number = fields[0].lstrip("+-.")[:1].isdigit()
        if row_index == 0 and not starts_with_number:
            continue
        try:
            stamp_s, x, y, z, qx, qy, qz, qw = map(float, fields)
            stamp_ns = round(stamp_s * 1e6) * 1000  # a float64 resolves a Unix time only to microseconds
        except (ValueError, OverflowError):
            raise RecordingError(f"{path}, line {line_number}: {_FORMAT_HINT}", path=path) from None
        for unit, min_stamp in _MIN_STAMP_BY_UNIT.items():
            if abs(stamp_s) >= min_stamp:
                raise RecordingError(f"{path}: its stamps count {unit}, but {_FORMAT_HINT}", path=path)
        point = SimpleNamespace(x=x, y=y, z=z)
        orientation = SimpleNamespace(x=qx, y=qy, z=qz, w=qw)
        history.add_transform(stamp_ns, stamp_ns, point, orientation)
    if not np.any(history.position_m):
        raise RecordingError(f"{path} holds no poses: {_FORMAT_HINT}", path=path)
    return history


def _iterate_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the fields of each line of `path` that is neither blank nor a comment."""
    with path.open("rb") as binary_file:
        encoding = json.detect_encoding(binary_file.read(4))  # of any text that starts in ASCII; PowerShell has UTF-16
    with path.open(encoding=encoding, errors="replace") as file:
        for line_number, line in enumerate(file, start=1):
            if fields := line.partition("#")[0].replace(",", " ").replace(";", " ").split():
                yield line_number, fields
