"""The intact rows of a damaged .db3 file, read from its leaf pages (https://sqlite.org/fileformat2.html).

SQLite reaches a leaf only through the schema and the interior pages, and does not tell which pages hold a row. Its
recovery extension is in neither Python's sqlite3 nor APSW.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from statistics import median_low
from typing import IO, NamedTuple

from nr_positioning.recordings.rosbag.storage import BagTopic, may_contain_damage

# These values and the serial types below are specified by SQLite's file format.
_PAGE_SIZES: list[int] = [2**exponent for exponent in range(9, 17)]  # 512 to 65536 bytes
_PAGE_SIZE_OFFSET = 16  # in the file header
_PAGE_SIZE_BYTES = 2
_TABLE_LEAF = 0x0D  # the page type that holds a table's rows
_BTREE_PAGE_TYPES = (0x02, 0x05, 0x0A, _TABLE_LEAF)  # index interior, table interior, index leaf
_BTREE_HEADER = struct.Struct(">BHHHB")  # page type, first freeblock, cell count, content offset, fragmented bytes
_MAX_FRAGMENTED_BYTES = 60  # in a well-formed b-tree page
_POINTER_BYTES = 4  # of a page number, with which an overflow page begins

_PROBE_BYTES = 16  # The bytes of a page or cell that are compared with zeros. Assumed.

# A serial type is the code in a record's header for one column's type and size.
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}  # by serial type
_CONSTANTS = {0: None, 8: 0, 9: 1}  # the values of the serial types that take no bytes
_FIRST_BLOB_TYPE = 12  # from here on, even serial types are blobs and odd ones are text
_PARSE_ERRORS = (ValueError, IndexError, KeyError, struct.error)


class Cell(NamedTuple):
    """A row in a leaf page."""

    row_id: int
    columns: list[tuple[int, slice]]  # each one's serial type and position in the payload
    local_payload: bytes  # the part in the leaf
    overflow_pages: list[int]
    end_offset: int  # in the leaf

    @property
    def payload_size(self) -> int:
        """The size of the whole payload in bytes, which is where its last column ends."""
        _, last_span = self.columns[-1]
        return int(last_span.stop)


class MessageRow(NamedTuple):
    """A row of the table `messages`, whose data has not been read yet."""

    row_id: int
    topic_id: int
    log_ns: int
    data_offset: int  # in the cell's payload
    size: int  # of the data
    cell: Cell


class PageScanner:
    """Finds the leaf pages and the damaged pages of a file. Pages are numbered from 1.

    Pages have no checksum. A row counts as intact if its structure is valid and no damage begins directly after it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._page_size = self._find_page_size()
        self._page_count = file.seek(0, os.SEEK_END) // self._page_size
        self._message_leaves: list[tuple[int, int]] = []  # median row id and page number
        self._other_leaves: list[int] = []
        self._damaged_pages: set[int] = set()
        self._partly_damaged_leaves: set[int] = set()
        self._classify_pages()

    def get_damage_offset(self) -> int | None:
        """Return the offset of the first page that is damaged or holds an invalid cell, or None."""
        page_numbers = self._damaged_pages | self._partly_damaged_leaves
        return (min(page_numbers) - 1) * self._page_size if page_numbers else None

    def read_topics(self) -> dict[int, BagTopic]:
        """Return the intact rows of the table `topics`, by id."""
        topics = {}
        for page_number in self._other_leaves:
            for cell in self._iterate_intact_cells(page_number):
                payload = self.read_payload(cell)
                with suppress(*_PARSE_ERRORS):
                    name, msgtype, serialization_format = (payload[span].decode() for _, span in cell.columns[1:4])
                    if serialization_format == "cdr":
                        topics[cell.row_id] = BagTopic(name, msgtype)
        return topics

    def iterate_messages(self) -> Iterator[MessageRow]:
        """Yield the intact rows of the table `messages` in the order of their ids, each once."""
        row_ids = set()  # a free page can hold an old copy of a row
        for _, page_number in sorted(self._message_leaves):
            for cell in self._iterate_intact_cells(page_number):
                if cell.row_id not in row_ids and (row := _parse_message_row(cell)):
                    row_ids.add(cell.row_id)
                    yield row

    def read_payload(self, cell: Cell) -> bytes:
        """Return the row's whole record: the part of `cell` in its leaf, joined with its overflow pages."""
        overflow = (self._read_page(page_number)[_POINTER_BYTES:] for page_number in cell.overflow_pages)
        return b"".join((cell.local_payload, *overflow))[: cell.payload_size]

    def _read_bytes(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""
        self._file.seek(offset)
        return self._file.read(size)

    def _read_page(self, page_number: int, size: int | None = None) -> bytes:
        """Return the first `size` bytes, by default all, of the page `page_number`, counted from 1."""
        return self._read_bytes((page_number - 1) * self._page_size, size or self._page_size)

    def _find_page_size(self) -> int:
        """Return the page size in bytes from the file header.

        If that field is invalid, return the smallest page size at whose offset a b-tree header lies, since page 2 is a
        table's root. If there is none, return the largest.
        """
        stored_size = int.from_bytes(self._read_bytes(_PAGE_SIZE_OFFSET, _PAGE_SIZE_BYTES))
        if stored_size in _PAGE_SIZES:
            return stored_size
        sizes = (size for size in _PAGE_SIZES if _is_btree_page(self._read_bytes(size, _PROBE_BYTES), size))
        return next(sizes, _PAGE_SIZES[-1])

    def _classify_pages(self) -> None:
        """Sort the table leaves into those with messages and the others, and find the damaged pages.

        A page is damaged if it begins with neither a b-tree header nor a plausible overflow pointer. Page 1, which
        holds the file header and the schema, is skipped.
        """
        invalid_pages = []
        last_overflow_pages: set[int] = set()
        for page_number in range(2, self._page_count + 1):
            head = self._read_page(page_number, _PROBE_BYTES)
            if not _is_btree_page(head, self._page_size):
                max_pointer = 2 * self._page_count  # in a truncated file, a valid pointer can exceed the page count
                if not any(head) or int.from_bytes(head[:_POINTER_BYTES]) > max_pointer:
                    invalid_pages.append(page_number)
            elif head[0] == _TABLE_LEAF:
                parsed_cells = self._parse_leaf(self._read_page(page_number)).values()
                cells = [cell for cell in parsed_cells if cell]
                if len(cells) < len(parsed_cells):
                    self._partly_damaged_leaves.add(page_number)
                last_overflow_pages.update(cell.overflow_pages[-1] for cell in cells if cell.overflow_pages)
                if row_ids := [cell.row_id for cell in cells if _parse_message_row(cell)]:
                    self._message_leaves.append((median_low(row_ids), page_number))
                else:
                    self._other_leaves.append(page_number)

        # The last page of an overflow chain can validly be zero, so it counts as damaged only next to a damaged page.
        # Consecutive page numbers have the same difference from their list index.
        for _, entries in groupby(enumerate(invalid_pages), lambda entry: entry[1] - entry[0]):
            adjacent_pages = {page_number for _, page_number in entries}
            if not adjacent_pages <= last_overflow_pages:
                self._damaged_pages |= adjacent_pages

    def _iterate_intact_cells(self, page_number: int) -> Iterator[Cell]:
        """Yield the valid cells of the leaf `page_number` whose overflow pages are intact.

        A cell is skipped if the cell or the page directly after it is damaged, and that damage can have begun inside
        it.
        """
        page = self._read_page(page_number)
        cells = self._parse_leaf(page)
        for cell in filter(None, cells.values()):
            end = cell.end_offset
            if end == self._page_size:
                is_damaged = self._is_end_damaged(page_number)
            else:
                is_next_invalid = end in cells and cells[end] is None
                is_damaged = is_next_invalid and may_contain_damage(page[end - 1 : end], page[end : end + _PROBE_BYTES])
            if not is_damaged and self._is_overflow_intact(cell):
                yield cell

    def _is_overflow_intact(self, cell: Cell) -> bool:
        """Return whether the overflow chain of `cell`, if it needs one, is complete and undamaged."""
        local_size = len(cell.local_payload)
        capacity = local_size + len(cell.overflow_pages) * (self._page_size - _POINTER_BYTES)
        if capacity < cell.payload_size:
            return False
        return not any(number in self._damaged_pages or self._is_end_damaged(number) for number in cell.overflow_pages)

    def _is_end_damaged(self, page_number: int) -> bool:
        """Return whether damage to the next page can have begun inside the page `page_number`."""
        if page_number + 1 not in self._damaged_pages:
            return False
        boundary = self._read_bytes(page_number * self._page_size - 1, 1 + _PROBE_BYTES)
        return may_contain_damage(boundary[:1], boundary[1:])

    def _parse_leaf(self, page: bytes) -> dict[int, Cell | None]:
        """Return the cells of the leaf `page` by offset, in row order, with None for an invalid one."""
        _, _, cell_count, _, _ = _BTREE_HEADER.unpack_from(page)
        cell_offsets = struct.unpack_from(f">{cell_count}H", page, _BTREE_HEADER.size)  # these follow the header
        cells: dict[int, Cell | None] = dict.fromkeys(cell_offsets)
        for offset in cells:
            with suppress(*_PARSE_ERRORS):
                cells[offset] = self._parse_cell(page, offset)
        return cells

    def _parse_cell(self, page: bytes, offset: int) -> Cell:
        """Parse the cell at `offset` in `page`, or raise one of _PARSE_ERRORS."""
        payload_size, offset = _parse_varint(page, offset)
        row_id, offset = _parse_varint(page, offset)

        # The file format's rule, with its constants, for splitting a payload between the leaf and the overflow pages.
        overflow_capacity = self._page_size - _POINTER_BYTES
        max_local_size = self._page_size - 35
        min_local_size = (self._page_size - 12) * 32 // 255 - 23
        local_size = payload_size
        if payload_size > max_local_size:
            local_size = min_local_size + (payload_size - min_local_size) % overflow_capacity
            if local_size > max_local_size:
                local_size = min_local_size

        end_offset = offset + local_size
        local_payload = page[offset:end_offset]
        columns = _parse_record_header(local_payload)
        if end_offset > len(page) or columns[-1][1].stop != payload_size:
            raise ValueError("the column sizes do not add up to the payload size")
        overflow_pages = []
        if local_size < payload_size:
            (first_page,) = struct.unpack_from(">I", page, end_offset)
            end_offset += _POINTER_BYTES
            overflow_size = payload_size - local_size
            overflow_page_count = (overflow_size + overflow_capacity - 1) // overflow_capacity  # rounded up
            overflow_pages = self._follow_overflow(first_page, overflow_page_count)
        return Cell(row_id, columns, local_payload, overflow_pages, end_offset)

    def _follow_overflow(self, page_number: int, expected_count: int) -> list[int]:
        """Return the linked list of overflow pages from `page_number` on; empty unless it has `expected_count`."""
        chain: list[int] = []
        while 1 < page_number <= self._page_count and len(chain) < min(expected_count, self._page_count):
            chain.append(page_number)
            page_number = int.from_bytes(self._read_page(page_number, _POINTER_BYTES))
        return chain if len(chain) == expected_count and page_number == 0 else []


def _is_btree_page(head: bytes, page_size: int) -> bool:
    """Return whether `head`, the first bytes of a page of `page_size` bytes, is a consistent b-tree page header."""
    if len(head) < _BTREE_HEADER.size:
        return False
    page_type, _, cell_count, content_offset, fragmented_bytes = _BTREE_HEADER.unpack_from(head)
    pointers_end = _BTREE_HEADER.size + 2 * cell_count
    has_valid_offset = pointers_end <= (content_offset or 2**16) <= page_size  # the format stores 65536 as 0
    return bool(page_type in _BTREE_PAGE_TYPES and has_valid_offset and fragmented_bytes <= _MAX_FRAGMENTED_BYTES)


def _parse_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the variable-length integer at `offset` in `data`, and the offset after it.

    It is big-endian. Each of up to 8 bytes holds 7 bits, and its top bit is set if another follows. A ninth holds 8.
    """
    value = 0
    for index in range(offset, offset + 8):
        value = (value << 7) | (data[index] & 0x7F)
        if data[index] < 0x80:
            return value, index + 1
    return (value << 8) | data[offset + 8], offset + 9


def _parse_record_header(payload: bytes) -> list[tuple[int, slice]]:
    """Return the serial type and the position of each column of the record `payload`."""
    header_size, offset = _parse_varint(payload, 0)
    columns = []
    start = header_size
    while offset < header_size:
        serial_type, offset = _parse_varint(payload, offset)
        if serial_type >= _FIRST_BLOB_TYPE:
            size = (serial_type - _FIRST_BLOB_TYPE) // 2
        else:
            size = 0 if serial_type in _CONSTANTS else _INTEGER_BYTES[serial_type]
        columns.append((serial_type, slice(start, start + size)))
        start += size
    return columns


def _parse_message_row(cell: Cell) -> MessageRow | None:
    """Return `cell` as a row of `messages` (id, topic_id, timestamp, data), or None if its column types differ.

    The id is stored as NULL (serial type 0), since it is the row id. The data must be a blob.
    """
    match cell.columns:
        case [(0, _), topic_column, time_column, (data_type, span)] if (
            data_type >= _FIRST_BLOB_TYPE and data_type % 2 == 0
        ):
            topic_id = _parse_integer(cell.local_payload, *topic_column)
            log_ns = _parse_integer(cell.local_payload, *time_column)
            if topic_id is not None and log_ns is not None:
                return MessageRow(cell.row_id, topic_id, log_ns, span.start, span.stop - span.start, cell)
    return None


def _parse_integer(payload: bytes, serial_type: int, span: slice) -> int | None:
    """Return the column at `span` in `payload`, or None unless `serial_type` is an integer type."""
    if serial_type in _INTEGER_BYTES:
        return int.from_bytes(payload[span], signed=True)
    return _CONSTANTS.get(serial_type)
