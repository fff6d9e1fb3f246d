"""Reading of Aerial's trace files, version 1.2.

A trace is little-endian and packed. After the file's header, each record has a tag, a length and a body. The body of
an SRS record is a slot header, a description of each UE, and length-prefixed blobs: first the received grid, and then
two for each UE. Records have no checksum, but an intact one is exactly filled by its parts.
"""

import os
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nr_positioning.core.errors import RecordingError
from nr_positioning.sources.aerial.slot import AerialCellConfig, CellReport, UeReport
from nr_positioning.sources.capture import Capture, CaptureLosses, OccasionFilter
from nr_positioning.sources.occasion import Occasion
from nr_positioning.sources.srs.estimator import MAX_UES_PER_SLOT, SrsEstimator
from nr_positioning.sources.srs.grid import SrsSlot

# These values and the layouts below are specified by Aerial's trace format.
MAGIC = b"E3RT"
VERSION = 0x010200
PUSCH_TAG = 1
SRS_TAG = 2
BLOBS_PER_UE = 2

SEARCH_CHUNK_BYTES = 256 * 1024  # Read at once in the search for an intact record. Assumed.

_FILE_HEADER = struct.Struct("<4sI8x")  # magic, version
_RECORD_HEADER = struct.Struct("<II")  # the tag with two reserved zero bytes, the length of the body
_BLOB_HEADER = struct.Struct("<I")  # length
# The TAI stamp, the cell id, the antenna count, the grid's first symbol, the UE count, the carrier's resource blocks.
_SLOT_HEADER = struct.Struct("<8xQ4xH2xHBxHH")
_UE_RECORD = struct.Struct("<H29xBBxBBBBxHB23xHBBB4x")  # the fields of UeReport, in their order
_UE_FIELD_NAMES = tuple(UeReport.model_fields)


def is_aerial_trace(path: Path) -> bool:
    """Check whether `path` is a file that has the suffix .trace or starts like a trace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".trace" or file.read(len(MAGIC)) == MAGIC


def create_aerial_capture(path: Path, cell: AerialCellConfig) -> Capture:
    """Describe the trace at `path`, which was recorded in `cell`. Damaged records are skipped."""
    return Capture(
        path,
        read_occasions=partial(_read_occasions, path, cell),
        empty_remedy="export the SRS tables of a run in which a UE sent SRS, and check cell_id",
    )


def _read_occasions(
    path: Path, cell: AerialCellConfig, losses: CaptureLosses, is_selected: OccasionFilter
) -> Iterator[Occasion]:
    """Yield the occasions of `cell` in `path`, estimated if `is_selected`, and record damage in `losses`."""
    estimator = SrsEstimator(cell)
    with path.open("rb", buffering=0) as file:
        _check_file_header(path, file.read(_FILE_HEADER.size))
        for slot in _TraceReader(file, cell.tai_offset_ns).read_slots(losses):
            yield from estimator.estimate_slot(slot, is_selected)


def _check_file_header(path: Path, header: bytes) -> None:
    """Raise RecordingError unless `header`, the first bytes of `path`, starts a trace of the supported version."""
    if len(header) < _FILE_HEADER.size or not header.startswith(MAGIC):
        raise RecordingError(
            f"{path} does not start with the header of an Aerial trace: it is damaged, cut short or compressed",
            path=path,
        )
    _, version = _FILE_HEADER.unpack(header)
    if version != VERSION:
        raise RecordingError(
            f"{path} has the trace version {version:#08x}, but only {VERSION:#08x} is supported. "
            "Earlier versions lack the SRS sequence's parameters: record with Aerial 26.2.1 or later",
            path=path,
        )


class _TraceReader:
    """Finds the intact SRS records in `file`, and subtracts `tai_offset_ns` from their stamps."""

    def __init__(self, file: BinaryIO, tai_offset_ns: int) -> None:
        self._file_descriptor = file.fileno()
        self._size_bytes = os.fstat(self._file_descriptor).st_size
        self._tai_offset_ns = tai_offset_ns

    def read_slots(self, losses: CaptureLosses) -> Iterator[SrsSlot]:
        """Yield the slot of each intact SRS record, and record each damaged part of the file in `losses`."""
        offset = _FILE_HEADER.size
        while offset < self._size_bytes:
            try:
                slot, offset = self._parse_record(offset)
            except ValueError:
                damage_offset = offset
                offset = self._find_srs_record(offset + 1)
                if offset < self._size_bytes:
                    losses.add_defect(f"bytes {damage_offset} to {offset} are damaged")
                else:
                    losses.add_defect(f"it is cut short or damaged from the record at byte {damage_offset}")
                continue
            if slot:
                yield slot

    def _parse_record(self, offset: int) -> tuple[SrsSlot | None, int]:
        """Return the slot of the record at `offset`, or None for PUSCH, and the next record's offset.

        Raise ValueError if the record is damaged.
        """
        tag, length = self._read_fields(_RECORD_HEADER, offset)
        body_offset = offset + _RECORD_HEADER.size
        end_offset = body_offset + length
        if end_offset > self._size_bytes:
            raise ValueError("the record exceeds the file")
        if tag == SRS_TAG:
            return self._parse_srs_body(body_offset, end_offset), end_offset
        if tag != PUSCH_TAG:
            raise ValueError("the record's tag is unknown")
        # A damaged length would skip intact SRS records, so another record must follow.
        is_last = end_offset + _RECORD_HEADER.size > self._size_bytes
        if not is_last and self._read_fields(_RECORD_HEADER, end_offset)[0] not in (PUSCH_TAG, SRS_TAG):
            raise ValueError("no record follows the PUSCH record")
        return None, end_offset

    def _parse_srs_body(self, offset: int, end_offset: int) -> SrsSlot:
        """Parse the SRS record's body from `offset` to `end_offset`. Raise ValueError unless its parts fill that."""
        tai_ns, cell_id, antenna_count, first_symbol, ue_count, block_count = self._read_fields(_SLOT_HEADER, offset)
        if ue_count > MAX_UES_PER_SLOT:
            raise ValueError("the record has too many UEs")
        ue_offset = offset + _SLOT_HEADER.size
        blob_offset = ue_offset + ue_count * _UE_RECORD.size
        grid_offset = blob_offset + _BLOB_HEADER.size
        (grid_bytes,) = self._read_fields(_BLOB_HEADER, blob_offset)
        blob_offset = grid_offset + grid_bytes
        for _ in range(BLOBS_PER_UE * ue_count):
            blob_offset += _BLOB_HEADER.size + self._read_fields(_BLOB_HEADER, blob_offset)[0]
        if blob_offset != end_offset:
            raise ValueError("the blobs do not fill the record")

        ue_records = _UE_RECORD.iter_unpack(os.pread(self._file_descriptor, ue_count * _UE_RECORD.size, ue_offset))
        report = CellReport(
            cell_id=cell_id,
            n_rx_ant_srs=antenna_count,
            n_prb_ul_bwp=block_count,
            srs_cell_start_sym=first_symbol,
            ues=[UeReport(**dict(zip(_UE_FIELD_NAMES, values, strict=True))) for values in ue_records],
        )
        return report.create_slot(tai_ns - self._tai_offset_ns, self._file_descriptor, grid_offset, grid_bytes)

    def _find_srs_record(self, start_offset: int) -> int:
        """Return the offset of the first intact SRS record from `start_offset` on, or the file's size."""
        tag_bytes = struct.pack("<I", SRS_TAG)
        for chunk_offset in range(start_offset, self._size_bytes, SEARCH_CHUNK_BYTES):
            chunk = os.pread(self._file_descriptor, SEARCH_CHUNK_BYTES + len(tag_bytes) - 1, chunk_offset)
            index = chunk.find(tag_bytes)
            while index >= 0:
                try:
                    self._parse_record(chunk_offset + index)
                except ValueError:
                    index = chunk.find(tag_bytes, index + 1)
                else:
                    return chunk_offset + index
        return self._size_bytes

    def _read_fields(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        """Read the fields of `layout` at `offset`. Raise ValueError if the file ends before them."""
        data = os.pread(self._file_descriptor, layout.size, offset)
        if len(data) < layout.size:
            raise ValueError("the file ends inside a record")
        return layout.unpack(data)
