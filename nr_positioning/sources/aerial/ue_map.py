"""Reading of ue_map.csv, in which NVIDIA's tools record when each SIM held which RNTI."""

import csv
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from nr_positioning.core.errors import RecordingError
from nr_positioning.sources.association.rnti_table import parse_rnti
from nr_positioning.sources.capture import OccasionFilter

UE_MAP_FILE_NAME = "ue_map.csv"
COLUMNS = ("rnti", "imsi", "t_start", "t_end")
MAX_FILE_BYTES = 16 * 2**20  # Assumed: about 300,000 connections.
MAX_LISTED_IMSIS = 20  # In an error message. Assumed.


class _Connection(NamedTuple):
    """One row of the file. The times are TAI seconds since 1970."""

    rnti: int
    imsi: str  # empty while it is unresolved
    start_s: float
    end_s: float  # infinite while the UE is attached


def create_imsi_filter(path: Path, imsi: str, tai_offset_ns: int) -> OccasionFilter:
    """Return a filter for the occasions of `imsi` in the UE map `path`. Their stamps are TAI minus `tai_offset_ns`.

    IMSIs are compared without their leading zeros, which a spreadsheet removes.
    """
    connections = _read_connections(path)
    connections_by_rnti = defaultdict(list)
    for connection in sorted(connections, key=lambda connection: connection.start_s, reverse=True):
        connections_by_rnti[connection.rnti].append(connection)
    significant_digits = imsi.strip().lstrip("0")
    known_imsis = sorted({connection.imsi for connection in connections if connection.imsi})
    if significant_digits not in {known_imsi.lstrip("0") for known_imsi in known_imsis}:
        imsi_list = ", ".join(known_imsis[:MAX_LISTED_IMSIS]) or "none"
        raise RecordingError(f"{path} does not list the IMSI {imsi}: it lists {imsi_list}", path=path)

    def is_selected(rnti: int, stamp_ns: int) -> bool:
        """Check whether the SIM held `rnti` at `stamp_ns`. A later connection ends one whose end was not recorded."""
        time_s = (stamp_ns + tai_offset_ns) / 1e9
        for connection in connections_by_rnti.get(rnti, ()):
            if connection.start_s <= time_s:
                return time_s <= connection.end_s and connection.imsi.lstrip("0") == significant_digits
        return False

    return is_selected


def _read_connections(path: Path) -> list[_Connection]:
    """Read the rows of `path`. A row with the RNTI and the start of an earlier one replaces it."""
    if not path.is_file():
        raise RecordingError(f"{path} does not exist: copy it beside the trace, or select the UE by RNTI", path=path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RecordingError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB", path=path)
    connection_by_start = {}
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.reader(file, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        try:
            header = [name.lower() for name in next(rows, [])]
            if not set(COLUMNS) <= set(header):
                raise ValueError(f"the header must name the columns {','.join(COLUMNS)}, separated by commas")
            for row in rows:
                if len(row) != len(header):
                    raise ValueError(f"it has {len(row)} values, but the header has {len(header)}")
                connection = _parse_row(*(row[header.index(name)] for name in COLUMNS))
                connection_by_start[connection.rnti, connection.start_s] = connection
        except (ValueError, csv.Error) as error:
            raise RecordingError(f"{path}, line {reader.line_num}: {error}", path=path) from None
    return list(connection_by_start.values())


def _parse_row(rnti: str, imsi: str, start: str, end: str) -> _Connection:
    """Parse the cells `rnti`, `imsi`, `start` and `end` of one row, or raise ValueError."""
    if imsi and not imsi.isdecimal():
        raise ValueError(f"imsi is {imsi!r}, but must consist of digits: in a spreadsheet, import it as text")
    try:
        connection = _Connection(parse_rnti(rnti), imsi, float(start), float(end) if end else math.inf)
    except ValueError:
        raise ValueError(
            f"rnti must be hexadecimal, and t_start and t_end must be seconds, but they are {rnti!r}, {start!r} "
            f"and {end!r}"
        ) from None
    if not connection.start_s <= connection.end_s:
        raise ValueError(f"t_start is {start!r}, but must not be after t_end, {end!r}")
    return connection
