"""Parsing of OCUDU's log, which says where each slot is in the dump, and which UEs sounded in it.

An `SRS:` entry describes one UE's resource. At the debug level, indented lines follow it with further fields. An
`RX_SYMBOL:` entry locates a slot's grid, and can come before, between or after that slot's `SRS:` entries.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from nr_positioning.core.errors import RecordingError
from nr_positioning.sources.capture import CaptureLosses
from nr_positioning.sources.cell import SUBCARRIERS_PER_RESOURCE_BLOCK
from nr_positioning.sources.srs.estimator import MAX_UES_PER_SLOT
from nr_positioning.sources.srs.resource import PORT_COUNTS, SrsResource

BYTES_PER_SAMPLE = 8  # Specified by OCUDU: the dump's samples, which the log counts, are complex64.
MAX_LINE_LENGTH = 4096  # The rest of a longer line is read as further lines, which match nothing. Assumed.
END_MARKER = "(END)"  # the last line of a closed log, without a newline
MAX_QUOTED_LENGTH = 160  # Of a line in a warning. Assumed.
MAX_DETAIL_COUNT = 64  # Indented lines of one entry. Assumed.
# A slot's entries lie within this time of each other. Derived: under half of the 10.24 s after which frames repeat.
MAX_SLOT_SPAN_NS = 5 * 10**9
MAX_PENDING_SLOTS = 10_000  # Assumed: bounds the memory if the log's time does not advance; 5 s of 0.5 ms slots.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NUMBER = r"\d{1,18}"
_FIRST_PRACH_TEXT = re.compile(r"RX_PRACH: sector=\d+ offset=0 ")  # PRACH samples share the dump, and can start it
_ENTRY_KEYWORD = re.compile(rf"\] (SRS: |RX_SYMBOL: |{_FIRST_PRACH_TEXT.pattern})")
_ENTRY = re.compile(
    r"(?P<time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}) +\[PHY *\] +\[(?P<level>[ID])\] "
    r" *\[ *(?P<slot>\d+\.\d+)\] (?P<text>.*)"
)
_GRID_TEXT = re.compile(rf"RX_SYMBOL: sector=({_NUMBER}) offset=({_NUMBER}) size=({_NUMBER})\s*")
_SRS_TEXT = re.compile(
    rf"SRS: sector_id=(?P<sector>{_NUMBER}) rnti=0x(?P<rnti>[0-9a-f]{{1,4}}) (?:ue_ul_slot=\S+ )?"
    r"(?:crb=\[(?P<first_block>\d{1,3})\.\.(?P<stop_block>\d{1,3})\) "
    r"re=\{\[(?P<subcarriers>\d\d?(?:, \d\d?){0,11})\]\}|crb=invalid re=invalid) "
    r"symb=\[(?P<first_symbol>\d\d?), (?P<stop_symbol>\d\d?)\) sequence_id=(?P<sequence_id>\d{1,5}) "
)
_POWER_TEXT = re.compile(r" epre=([+-]\d{1,3}\.\d)dB ")
_DETAIL = re.compile(rf"\s+(\w+)=({_NUMBER})\s*")
_REQUIRED_DETAILS = {"nof_antenna_ports", "comb_size", "comb_offset", "cyclic_shift", "hopping"}


class GridLocation(NamedTuple):
    """The part of the dump that holds one slot's grid, in complex samples."""

    offset: int
    size: int

    @property
    def offset_bytes(self) -> int:
        """`offset` in bytes."""
        return self.offset * BYTES_PER_SAMPLE


@dataclass
class LoggedSlot:
    """The entries of one slot of one sector."""

    stamp_ns: int  # of its first entry
    sector: int
    location: GridLocation | None = None
    resources: list[tuple[int, SrsResource]] = field(default_factory=list)  # each with its UE's RNTI
    power_db_by_rnti: dict[int, float] = field(default_factory=dict)  # the energy per resource element (EPRE)
    has_assumed_ports: bool = False  # an entry lacks the cyclic shift and the port count


class _Entry(NamedTuple):
    """A line that `_ENTRY_KEYWORD` matches, with the integer fields of its indented lines."""

    line_number: int
    line: str
    details: dict[str, int]


def read_logged_slots(path: Path, losses: CaptureLosses) -> Iterator[LoggedSlot]:
    """Yield the slots in the log at `path`, in their order, and record unreadable entries in `losses`.

    Raise RecordingError if the log covers several runs of the gNB, since each run overwrites the dump.
    """
    with path.open("rb") as binary_file:
        is_utf_16 = binary_file.read(2) == codecs.BOM_UTF16_LE  # as Windows PowerShell writes it
    parser = LogParser(path, losses, MAX_SLOT_SPAN_NS)
    is_cut = False
    with path.open(encoding="utf-16" if is_utf_16 else "utf-8-sig", errors="replace") as file:
        while line := file.readline(MAX_LINE_LENGTH):
            yield from parser.add_line(line)
            is_cut = not line.endswith(("\n", END_MARKER))
    if is_cut:
        losses.add_defect(f"{path} is cut short in line {parser.line_number}")
    yield from parser.finish_entry()
    yield from parser.pending_slots.values()


class LogParser:
    """Joins the entries of the log at `path` by sector and slot, and records unreadable ones in `losses`.

    A slot is complete once an entry's time differs from that of its first entry by more than `slot_span_ns`.
    """

    def __init__(self, path: Path, losses: CaptureLosses, slot_span_ns: int) -> None:
        self.pending_slots: dict[tuple[int, str], LoggedSlot] = {}  # by sector and frame.slot, from the oldest
        self.line_number = 1
        self._path = path
        self._losses = losses
        self._slot_span_ns = slot_span_ns
        self._entry: _Entry | None = None  # the unfinished entry, which indented lines can continue
        self._has_later_grid = False  # whether a grid at a nonzero offset in the dump has been logged
        self._had_details = False  # whether an earlier SRS entry had its indented lines

    def add_line(self, line: str) -> list[LoggedSlot]:
        """Add the next `line`, which is not empty, and return the slots that are now complete."""
        completed_slots = []
        is_entry = _ENTRY_KEYWORD.search(line)
        if self._entry and line[0].isspace() and not is_entry:
            detail = _DETAIL.fullmatch(line)
            if detail and len(self._entry.details) < MAX_DETAIL_COUNT:
                self._entry.details[detail[1]] = int(detail[2])
        else:
            completed_slots = self.finish_entry()
            self._entry = _Entry(self.line_number, line, {}) if is_entry else None
        self.line_number += line.count("\n")
        return completed_slots

    def finish_entry(self) -> list[LoggedSlot]:
        """Process the entry of the latest lines, and return the slots that are now complete."""
        entry = self._entry
        self._entry = None
        if not entry:
            return []
        try:
            return self._add_entry(entry)
        except ValueError:
            self._losses.add_defect(
                f"line {entry.line_number} of {self._path} is damaged, reports a failure or is not from OCUDU 26.12 "
                f"({entry.line.strip()[:MAX_QUOTED_LENGTH]!r})"
            )
            return []

    def _add_entry(self, entry: _Entry) -> list[LoggedSlot]:
        """Add `entry` to its slot, and return the slots that are now complete. Raise ValueError if it is unreadable."""
        match = _ENTRY.search(entry.line)
        if not match:
            raise ValueError("the line has no time and slot")
        elapsed = datetime.fromisoformat(match["time"]).replace(tzinfo=UTC) - _EPOCH
        stamp_ns = elapsed // timedelta(microseconds=1) * 1000
        if _FIRST_PRACH_TEXT.match(match["text"]):
            self._check_first_record(entry.line_number)
            return []
        grid_match = _GRID_TEXT.fullmatch(match["text"])
        srs_match = _SRS_TEXT.match(match["text"])
        if grid_match:
            sector = int(grid_match[1])
        elif srs_match:
            sector = int(srs_match["sector"])
            self._check_details(entry, is_debug=match["level"] == "D")
        else:
            raise ValueError("the line has other fields than expected")

        key = (sector, match["slot"])
        completed_slots = self._pop_completed_slots(key, stamp_ns)
        slot = self.pending_slots.setdefault(key, LoggedSlot(stamp_ns, sector))
        if grid_match:
            slot.location = GridLocation(int(grid_match[2]), int(grid_match[3]))
            if slot.location.offset == 0:
                self._check_first_record(entry.line_number)
            else:
                self._has_later_grid = True
        elif srs_match and len(slot.resources) < MAX_UES_PER_SLOT:
            has_details = entry.details.keys() >= _REQUIRED_DETAILS
            rnti = int(srs_match["rnti"], 16)
            if power_match := _POWER_TEXT.search(match["text"]):
                slot.power_db_by_rnti[rnti] = float(power_match[1])
            ue_resource = (rnti, _parse_resource(srs_match, entry.details if has_details else {}))
            if ue_resource not in slot.resources:  # a repeated line is no second UE
                slot.resources.append(ue_resource)
            slot.has_assumed_ports = slot.has_assumed_ports or not has_details
        return completed_slots

    def _check_details(self, entry: _Entry, is_debug: bool) -> None:
        """Raise ValueError if the SRS `entry` has lost indented lines, so that its cyclic shift would be assumed.

        An entry that `is_debug` can lack them all only if the others do too, as after filtering with grep.
        """
        if entry.details.keys() >= _REQUIRED_DETAILS:
            self._had_details = True
        elif is_debug and (entry.details or self._had_details):
            raise ValueError("the entry lacks indented lines")

    def _pop_completed_slots(self, key: tuple[int, str], stamp_ns: int) -> list[LoggedSlot]:
        """Remove and return the slots that an entry for `key` at `stamp_ns` shows to be complete."""
        completed_slots = []
        while self.pending_slots:
            oldest_key = next(iter(self.pending_slots))
            is_expired = abs(stamp_ns - self.pending_slots[oldest_key].stamp_ns) > self._slot_span_ns
            if not is_expired and len(self.pending_slots) < MAX_PENDING_SLOTS:
                break
            if oldest_key == key and not is_expired:
                break
            completed_slots.append(self.pending_slots.pop(oldest_key))
        return completed_slots

    def _check_first_record(self, line_number: int) -> None:
        """Raise RecordingError if the dump's first record, which `line_number` logs, follows a later part of it."""
        if self._has_later_grid:
            raise RecordingError(
                f"the dump starts again at line {line_number} of {self._path}, so that log covers several runs of the "
                "gNB: keep only the run that wrote this dump",
                path=self._path,
            )


def _parse_resource(match: re.Match[str], details: dict[str, int]) -> SrsResource:
    """Convert the `match` of an SRS line, and the `details` of the debug level if there are any, to a resource.

    Without details, the resource has cyclic shift 0 and four ports, whose shifts include those of one and two ports.
    OCUDU logs no resource blocks for a resource that hops.
    """
    has_band = bool(match["subcarriers"])
    subcarriers = [int(text) for text in match["subcarriers"].split(",")] if has_band else [0]  # within a block
    resource = SrsResource(
        symbols=range(int(match["first_symbol"]), int(match["stop_symbol"])),
        blocks=range(int(match["first_block"]), int(match["stop_block"])) if has_band else range(0),
        comb=SUBCARRIERS_PER_RESOURCE_BLOCK // len(subcarriers),
        comb_offset=subcarriers[0],
        sequence_id=int(match["sequence_id"]),
        port_count=max(PORT_COUNTS),
    )
    if not details:
        return resource
    return replace(
        resource,
        comb=details["comb_size"],
        comb_offset=details["comb_offset"],
        cyclic_shift=details["cyclic_shift"],
        port_count=details["nof_antenna_ports"],
        has_frequency_hopping=details.get("freq_hopping", 0) < details.get("bandwidth_index", 0),
        has_sequence_hopping=details["hopping"] != 0,
    )
