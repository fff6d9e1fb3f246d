"""The live source for OCUDU: it follows the log and the dump as the gNB writes them, and frees what it has read.

The gNB never rotates either file, so the dump must be on a tmpfs. That bounds its size while no bridge runs: once the
tmpfs is full, the gNB's writes fail, which it ignores. The bridge frees memory by punching holes, which preserves the
offsets that the gNB writes at and logs.
"""

import mmap
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.capture import CaptureLosses
from nr_positioning.sources.client import LiveSource
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.occasion import Occasion
from nr_positioning.sources.ocudu.dump import DumpReader
from nr_positioning.sources.ocudu.log import MAX_LINE_LENGTH, LoggedSlot, LogParser
from nr_positioning.sources.srs.estimator import GridCellConfig

POLL_PERIOD_S = 0.01  # Of the log, while it has no new line. Assumed.
READ_CHUNK_BYTES = 64 * 1024  # Read from the log at once. Assumed.
TAIL_BYTES = 256  # The last bytes read from the log, which identify the run. Assumed: they include a line's time.
# A slot's entries lie within this time of each other. Assumed: the gNB keeps a slot's grid for only 5 slots.
SLOT_SPAN_NS = 15_000_000
RETAINED_LOG_BYTES = 64 * 2**20  # For troubleshooting, of a log that shares the dump's tmpfs. Assumed.


def create_ocudu_source(dump_path: Path, log_path: Path, cell: GridCellConfig) -> LiveSource:
    """Describe the gNB that serves `cell`, and writes its dump to `dump_path` and its log to `log_path`."""
    return LiveSource(
        address=f"{dump_path} and {log_path}",
        connect=lambda: FileConnection(dump_path, log_path, cell),
        connection_remedy="start OCUDU, check dump_path and log_path, and let the bridge's user read and write both",
        idle_remedy=(
            "attach a UE, and check dump_path, log_path, cell_id and the gNB's periodic SRS, phy_level and "
            "phy_rx_symbols_srs_threshold_rsrp_dB"
        ),
    )


class FileConnection:
    """One run of the gNB that serves `cell`, from the current ends of `dump_path` and `log_path`.

    A file is freed only as the gNB extends it, so those of a finished run stay intact.
    """

    def __init__(self, dump_path: Path, log_path: Path, cell: GridCellConfig) -> None:
        self.is_ready = True
        for path in (dump_path, log_path):
            if path.exists() and not path.is_file():  # opening a named pipe would block
                raise Refusal(f"{path} is not a regular file: correct dump_path and log_path")
        dump_device = dump_path.stat().st_dev
        if not _is_tmpfs(dump_device):
            raise Refusal(
                f"{dump_path} is not on a tmpfs, so it would fill the disk whenever the bridge stops: "
                "set the gNB's phy_rx_symbols_filename and dump_path to a file on a tmpfs of limited size"
            )
        self._is_log_freed = log_path.stat().st_dev == dump_device
        with ExitStack() as stack:
            self._dump = _GrowingFile(dump_path, stack, is_writable=True)
            self._log = _GrowingFile(log_path, stack, is_writable=self._is_log_freed)
            self._open_files = stack.pop_all()
        self._initial_dump_bytes = self._dump.get_size_bytes()
        self._log_offset_bytes = self._log.get_size_bytes()
        self._log_tail = self._read_log_tail()
        self._unfinished_line = self._log_tail.rpartition(b"\n")[2]
        self._losses = CaptureLosses()
        self._parser = LogParser(log_path, self._losses, SLOT_SPAN_NS)
        self._reader = DumpReader(self._dump.file_descriptor, log_path, cell)

    def receive_occasions(self, drop_counts: Counter[DropReason], stop_event: threading.Event) -> Iterator[Occasion]:
        """Yield occasions until `stop_event` is set. Count the log's unreadable entries in `drop_counts`.

        Raise ConnectionError if the gNB restarts, and Refusal if its files are unusable.
        """
        while not stop_event.is_set():
            lines = self._read_lines()
            slots = [slot for line in lines for slot in self._parser.add_line(line) if self._is_new_slot(slot)]
            occasions = [occasion for slot in slots for occasion in self._reader.estimate_slot(slot)]
            self._check_files()  # again, since the samples can be from the next run
            drop_counts[DropReason.UNREADABLE_ENTRY] += self._losses.defect_count
            self._losses.defect_count = 0
            self._free_dump(slots)
            if lines and self._is_log_freed:
                self._log.free_prefix(self._log_offset_bytes - RETAINED_LOG_BYTES)
            yield from occasions
            if not lines:
                stop_event.wait(POLL_PERIOD_S)

    def close(self) -> None:
        """Close both files."""
        self._open_files.close()

    def _read_lines(self) -> list[str]:
        """Return the next whole lines of the log. The gNB writes it in blocks, which end inside a line."""
        chunk = os.pread(self._log.file_descriptor, READ_CHUNK_BYTES, self._log_offset_bytes)
        self._check_files()  # before the chunk replaces the tail, since it can be from the next run
        self._log_offset_bytes += len(chunk)
        self._log_tail = (self._log_tail + chunk)[-TAIL_BYTES:]
        *lines, unfinished_line = (self._unfinished_line + chunk).split(b"\n")
        self._unfinished_line = unfinished_line[:MAX_LINE_LENGTH]
        return [line[:MAX_LINE_LENGTH].decode(errors="replace") + "\n" for line in lines]

    def _read_log_tail(self) -> bytes:
        """Read up to TAIL_BYTES that precede the log's current offset."""
        size_bytes = min(TAIL_BYTES, self._log_offset_bytes)
        return os.pread(self._log.file_descriptor, size_bytes, self._log_offset_bytes - size_bytes)

    def _is_new_slot(self, slot: LoggedSlot) -> bool:
        """Return False if the samples of `slot` were dumped before this connection opened, and so may be freed."""
        return not slot.location or slot.location.offset_bytes >= self._initial_dump_bytes

    def _check_files(self) -> None:
        """Raise ConnectionError if a file was replaced or truncated, and Refusal if the tmpfs is full."""
        is_truncated = self._read_log_tail() != self._log_tail or self._dump.get_size_bytes() < self._initial_dump_bytes
        if is_truncated or self._log.is_replaced() or self._dump.is_replaced():
            raise ConnectionError("the gNB has restarted")
        if not os.fstatvfs(self._dump.file_descriptor).f_bavail:
            raise Refusal(
                "the dump's tmpfs is full, so the gNB has stopped writing: restart the gNB while the bridge runs"
            )

    def _free_dump(self, read_slots: list[LoggedSlot]) -> None:
        """Free the dump before the last grid of `read_slots` that it holds, except for the pending slots."""
        dump_bytes = self._dump.get_size_bytes()
        read_offsets = [slot.location.offset_bytes for slot in read_slots if slot.location]
        last_offset = max((offset for offset in read_offsets if offset < dump_bytes), default=0)
        pending_offsets = [slot.location.offset_bytes for slot in self._parser.pending_slots.values() if slot.location]
        self._dump.free_prefix(min([last_offset, *pending_offsets]))


class _GrowingFile:
    """The file at `path`, to which the gNB appends. `stack` closes it."""

    def __init__(self, path: Path, stack: ExitStack, is_writable: bool) -> None:
        self.file_descriptor = os.open(path, os.O_RDWR if is_writable else os.O_RDONLY)
        stack.callback(os.close, self.file_descriptor)
        self._path = path
        self._freed_bytes = 0

    def get_size_bytes(self) -> int:
        """Return the size, including holes."""
        return os.fstat(self.file_descriptor).st_size

    def is_replaced(self) -> bool:
        """Check whether the path now names another file. Raise FileNotFoundError if it names none."""
        return not os.path.samestat(self._path.stat(), os.fstat(self.file_descriptor))

    def free_prefix(self, end_bytes: int) -> None:
        """Punch a hole in the whole pages before `end_bytes`. Raise ConnectionError if the file has shrunk."""
        end_bytes -= end_bytes % mmap.PAGESIZE
        if end_bytes <= self._freed_bytes:
            return
        try:
            with mmap.mmap(self.file_descriptor, end_bytes - self._freed_bytes, offset=self._freed_bytes) as mapping:
                mapping.madvise(mmap.MADV_REMOVE)
        except ValueError:
            raise ConnectionError("the gNB has restarted") from None
        self._freed_bytes = end_bytes


def _is_tmpfs(device: int) -> bool:
    """Check whether the file system with the number `device` is a tmpfs."""
    device_field = f" {os.major(device)}:{os.minor(device)} "
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    return any(device_field in mount and " - tmpfs " in mount for mount in mounts)
