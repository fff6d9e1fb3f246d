"""Read-only access to the shared memory in which Aerial's E3 agent keeps its samples."""

import os
import re
import stat
import struct
from pathlib import Path

from nr_positioning.core.errors import Refusal

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
# The layout, specified by the E3 agent of Aerial 26.2.1.
LAYOUT_VERSION = 0x010100
HEADER_BYTES = 200
BUFFER_COUNT = 2  # each kind of data has two buffers, which the agent fills in turn
BYTES_PER_COMPONENT = 2  # I or Q, as float16

_NAME_PATTERN = re.compile(r"/e3_[A-Za-z0-9_]{1,64}")  # the agent uses /e3_ran_buffers
# The version; the size of three PUSCH buffers; and for the SRS grids, a buffer's size, a row's components, the rows.
_HEADER = struct.Struct("<I3I20x3I")


class SrsBuffers:
    """The two buffers of SRS grids in the shared memory object `name`.

    The name and all offsets come from the agent, which is not authenticated. An invalid one raises Refusal.
    """

    def __init__(self, name: str) -> None:
        if not _NAME_PATTERN.fullmatch(name):
            raise Refusal(f"the agent names the shared memory {name[:80]!r}, but Aerial's is like '/e3_ran_buffers'")
        self.name = name
        path = SHARED_MEMORY_DIRECTORY / name.removeprefix("/")
        try:
            self.file_descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise Refusal(
                f"cannot open {path} ({error.strerror}): run the bridge on Aerial's host, in its IPC namespace"
            ) from None
        try:
            self._read_header(path)
        except Refusal:
            self.close()
            raise

    def locate_row(self, buffer_index: int, row_offset_bytes: int) -> tuple[int, int]:
        """Return the object's offset for `row_offset_bytes` in the buffer `buffer_index`, and the row's largest size.

        Both are in bytes. The row ends within its buffer.
        """
        if not (0 <= buffer_index < BUFFER_COUNT and 0 <= row_offset_bytes < self._buffer_bytes):
            raise Refusal(
                f"the agent refers to byte {row_offset_bytes} of SRS buffer {buffer_index}, "
                f"but {self.name} has {BUFFER_COUNT} buffers of {self._buffer_bytes} bytes"
            )
        offset_bytes = self._first_buffer_offset + buffer_index * self._buffer_bytes + row_offset_bytes
        return offset_bytes, min(self._max_row_bytes, self._buffer_bytes - row_offset_bytes)

    def close(self) -> None:
        """Close the object."""
        os.close(self.file_descriptor)

    def _read_header(self, path: Path) -> None:
        """Read the buffers' layout. Raise Refusal, naming `path`, unless it is supported and fits the object."""
        status = os.fstat(self.file_descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size < HEADER_BYTES:
            raise Refusal(f"{path} is not the shared memory of an E3 agent: restart Aerial")
        header: tuple[int, ...] = _HEADER.unpack(os.pread(self.file_descriptor, _HEADER.size, 0))
        version, *pusch_buffer_bytes, buffer_bytes, row_component_count, row_count = header
        if version != LAYOUT_VERSION:
            raise Refusal(f"{path} has the layout {version:#08x}, but only {LAYOUT_VERSION:#08x} is supported")
        self.row_count = row_count  # in each buffer
        self._buffer_bytes = buffer_bytes
        self._max_row_bytes = BYTES_PER_COMPONENT * row_component_count
        self._first_buffer_offset = HEADER_BYTES + BUFFER_COUNT * sum(pusch_buffer_bytes)
        if not row_count or self._first_buffer_offset + BUFFER_COUNT * buffer_bytes > status.st_size:
            raise Refusal(f"the header of {path} does not fit its size of {status.st_size} bytes: restart Aerial")
