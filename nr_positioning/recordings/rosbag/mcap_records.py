"""The record boundaries of an MCAP stream, found again after damage (https://mcap.dev/spec).

The library's readers stop at the first invalid record, and decode every index and every camera image.
"""

import os
import re
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from mcap.opcode import Opcode

from nr_positioning.recordings.rosbag.storage import may_contain_damage

END_OPCODES = (Opcode.DATA_END, Opcode.FOOTER)  # no message follows either
# The layouts of records, specified by the MCAP format.
RECORD_HEADER = struct.Struct("<BQ")  # opcode, length
MESSAGE_HEADER = struct.Struct("<HIQQ")  # channel id, sequence, log time, publish time
_CHUNK_HEADER = struct.Struct("<QQQII")  # start time, end time, uncompressed size, CRC, length of the compression name
_LENGTH_BYTES = 8  # of a chunk's data

_MAX_COMPRESSION_NAME_BYTES = 16  # Assumed: the specification names only "", "lz4" and "zstd".
_MAX_HEADER_BYTES = RECORD_HEADER.size + _CHUNK_HEADER.size + _MAX_COMPRESSION_NAME_BYTES + _LENGTH_BYTES
_MAX_RECORD_BYTES = 2**32  # Assumed: a random length is below this with a probability of 2⁻³².
_MIN_RECORD_BYTES = 4  # Specified by the MCAP format: the body of a data end record, which is the shortest.
# The opcode of a schema, channel, message or chunk, followed by a little-endian uint64 length below 2³².
_SEARCH_PATTERN = re.compile(rb"[\x03-\x06](?=.{4}\0{4})", re.DOTALL)
_SEARCH_BLOCK_BYTES = 2**16  # Read at once in the search for a record. Assumed.
_CONFIRMING_RECORD_COUNT = 3  # Consecutive valid records that end a search. Assumed: a payload can imitate one header.


class ChunkInfo(NamedTuple):
    """The header fields of a chunk record."""

    compression: str
    uncompressed_size: int
    crc: int  # 0 if the writer computed none, which is rosbag2's default
    data_offset: int


class Record(NamedTuple):
    """The type and the extent of a record."""

    opcode: int
    offset: int  # of the body
    end_offset: int
    chunk: ChunkInfo | None = None

    @property
    def next_offset(self) -> int:
        """Return the offset of the next record. For an uncompressed chunk, that is the first record inside it."""
        return self.chunk.data_offset if self.chunk and not self.chunk.compression else self.end_offset


class Damage(NamedTuple):
    """The start of a range in which records are lost."""

    offset: int  # of the first record that is lost
    is_truncation: bool  # whether the stream merely ends inside that record


class RecordScanner:
    """Finds the records in the seekable `stream`, which is an MCAP file or a decompressed chunk."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.size = stream.seek(0, os.SEEK_END)

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the stream."""
        self._stream.seek(offset)
        return self._stream.read(size)

    def iterate_records(self, offset: int) -> Iterator[Record | Damage]:
        """Yield the records from `offset` on, with those of uncompressed chunks, and a Damage where some are lost.

        A record is lost if its header is invalid, if it is truncated, or if damage can have begun inside it. The scan
        then resumes at the next confirmed record. A chunk is yielded even if it is truncated or its end is damaged.
        """
        record = self._parse_header(offset)
        while offset < self.size:
            if record:
                next_record = self._parse_header(record.next_offset)
                is_complete = record.end_offset <= self.size
                if record.chunk or (is_complete and (next_record or not self.is_end_damaged(record))):
                    yield record
                    offset = record.next_offset
                    record = next_record
                    continue
            next_offset = self._find_confirmed_record(offset + 1)
            end_offset = record.end_offset if record else offset + _MAX_HEADER_BYTES
            yield Damage(offset, is_truncation=end_offset > self.size and next_offset == self.size)
            offset = next_offset
            record = self._parse_header(offset)

    def find_damage(self, offset: int) -> int | None:
        """Return the offset of the first overwritten record from `offset` to the end of the data section, or None."""
        for record in self.iterate_records(offset):
            if isinstance(record, Damage):
                return None if record.is_truncation else record.offset
            if record.opcode in END_OPCODES:
                break
        return None

    def is_end_damaged(self, record: Record) -> bool:
        """Return whether the header after `record` is invalid, and that damage can have begun inside `record`."""
        # The record's last byte, and the next header.
        boundary = self.read_bytes(record.end_offset - 1, 1 + RECORD_HEADER.size)
        if len(boundary) <= RECORD_HEADER.size:  # the stream ends before a whole header
            return boundary[:2] == bytes(2)  # zeros on both sides of the record's end
        return self._parse_header(record.end_offset) is None and may_contain_damage(boundary[:1], boundary[1:])

    def _parse_header(self, offset: int) -> Record | None:
        """Return the record at `offset`, which can be truncated, or None if its header is invalid."""
        header = self.read_bytes(offset, RECORD_HEADER.size)
        if len(header) < RECORD_HEADER.size:
            return None
        opcode, length = RECORD_HEADER.unpack(header)
        min_length = MESSAGE_HEADER.size if opcode == Opcode.MESSAGE else _MIN_RECORD_BYTES
        if opcode == 0 or not min_length <= length < _MAX_RECORD_BYTES:
            return None
        record = Record(opcode, offset + RECORD_HEADER.size, offset + RECORD_HEADER.size + length)
        return self._parse_chunk_header(record) if opcode == Opcode.CHUNK else record

    def _parse_chunk_header(self, record: Record) -> Record | None:
        """Return `record` with its ChunkInfo, or None if the lengths in its header disagree."""
        header = self.read_bytes(record.offset, _MAX_HEADER_BYTES)
        if len(header) < _CHUNK_HEADER.size:
            return None
        _, _, uncompressed_size, crc, name_length = _CHUNK_HEADER.unpack_from(header)
        name_end = _CHUNK_HEADER.size + name_length
        data_size = int.from_bytes(header[name_end : name_end + _LENGTH_BYTES], "little")
        data_offset = record.offset + name_end + _LENGTH_BYTES
        if data_offset + data_size != record.end_offset:
            return None
        compression = header[_CHUNK_HEADER.size : name_end].decode(errors="replace")
        return record._replace(chunk=ChunkInfo(compression, uncompressed_size, crc, data_offset))

    def _find_confirmed_record(self, start_offset: int) -> int:
        """Return the first offset from `start_offset` on that passes `_is_record_confirmed`, or the stream's size."""
        for block_offset in range(start_offset, self.size, _SEARCH_BLOCK_BYTES):
            block = self.read_bytes(block_offset, _SEARCH_BLOCK_BYTES + RECORD_HEADER.size)
            for match in _SEARCH_PATTERN.finditer(block):
                if self._is_record_confirmed(block_offset + match.start()):
                    return block_offset + match.start()
        return self.size

    def _is_record_confirmed(self, offset: int) -> bool:
        """Return whether a chunk header, or _CONFIRMING_RECORD_COUNT complete records, begin at `offset`."""
        for _ in range(_CONFIRMING_RECORD_COUNT):
            record = self._parse_header(offset)
            if record and record.chunk:
                return True
            if record is None or record.end_offset > self.size or record.opcode > max(Opcode):
                return False
            offset = record.end_offset
        return True
