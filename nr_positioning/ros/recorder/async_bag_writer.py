"""A bag writer with a worker thread, so that a slow disk does not block the node."""

import itertools
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from nr_positioning.core.errors import OutputError, Refusal
from nr_positioning.core.site import Site
from nr_positioning.recordings.rosbag.bag_writer import FLUSH_PERIOD_S, BagWriter

MAX_QUEUED_BYTES = 48_000_000  # A message that would exceed this is counted as lost. Assumed.
MESSAGE_OVERHEAD_BYTES = 400  # The approximate size of the Python objects of one queued message. Assumed.
BYTES_PER_MB = 10**6


class _Job(NamedTuple):
    size_bytes: int  # counted towards MAX_QUEUED_BYTES
    run: Callable[[], None]


class AsyncBagWriter:
    """Writes a bag with `site` to `path`, or if that exists, to the first free name of path_2, path_3 and so on.

    It starts a new file every `split_bytes`. It stops when the disk has less than `min_free_bytes` free, and raises
    Refusal if that is so from the start.
    """

    def __init__(self, path: Path, site: Site, split_bytes: int, min_free_bytes: int) -> None:
        numbered_paths = (Path(f"{path}_{number}") for number in itertools.count(2))
        candidates = itertools.chain([path], numbered_paths)
        self.path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        self._min_free_bytes = min_free_bytes
        existing_directory = next(directory for directory in self.path.parents if directory.exists())
        if space_error := self._get_disk_space_error(existing_directory):
            raise OutputError(space_error)

        self._writer = BagWriter(self.path, site, split_bytes)
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()  # None stops the worker
        # Each counter is written by only one thread, so neither needs a lock.
        self._enqueued_bytes = 0
        self._dequeued_bytes = 0
        self._worker = threading.Thread(target=self._process_jobs, name="bag", daemon=True)
        self._worker.start()

    @property
    def written_count(self) -> int:
        """The number of messages written."""
        return self._writer.written_count

    @property
    def dropped_count(self) -> int:
        """The number of messages that are known to be missing from the bag."""
        return self._writer.lost_counts.total()

    @property
    def error_message(self) -> str:
        """The error that stopped the recording, or an empty string."""
        return self._writer.error_message

    @property
    def is_writing(self) -> bool:
        """Whether the worker thread is still running."""
        return self._worker.is_alive()

    def write_message(self, topic: str, msgtype: str, log_ns: int, data: bytes, latched: bool = False) -> None:
        """Queue the serialized `data` of type `msgtype` for `topic`, received at `log_ns`, unless the queue is full."""
        size_bytes = len(data) + MESSAGE_OVERHEAD_BYTES
        queued_bytes = self._enqueued_bytes - self._dequeued_bytes
        if queued_bytes + size_bytes > MAX_QUEUED_BYTES:
            self.count_lost_messages(topic)
            return
        self._enqueued_bytes += size_bytes
        self._jobs.put(_Job(size_bytes, partial(self._writer.write_message, topic, msgtype, log_ns, data, latched)))

    def count_lost_messages(self, topic: str, count: int = 1) -> None:
        """Record that `count` messages of `topic` are missing from the bag."""
        self._writer.count_lost_messages(topic, count)

    def mark_as_derived(self, topic: str) -> None:
        """Record in the bag that `topic` depends on the fixes, so that it is never used as ground truth."""
        self._jobs.put(_Job(0, partial(self._writer.mark_as_derived, topic)))

    def stop_writing(self, timeout_s: float | None) -> None:
        """Make the worker write the queue and close the bag. Wait for that up to `timeout_s`, or without limit."""
        if self.is_writing:
            self._jobs.put(None)
            self._worker.join(timeout_s)

    def _process_jobs(self) -> None:
        """Run jobs until `stop_writing` is called, and then close the bag.

        The loop continues after an error, which the writer stores, so that every later message is counted as lost.
        """
        for job in iter(self._wait_for_job, None):
            with suppress(Refusal):
                job.run()
                if not self.error_message and (space_error := self._get_disk_space_error(self.path)):
                    self._writer.close(space_error)
            self._dequeued_bytes += job.size_bytes
        with suppress(Refusal):
            self._writer.close()

    def _wait_for_job(self) -> _Job | None:
        """Return the next queue entry, or a job that flushes the bag if none arrives within FLUSH_PERIOD_S."""
        try:
            return self._jobs.get(timeout=FLUSH_PERIOD_S)
        except Empty:
            return _Job(0, self._writer.flush)

    def _get_disk_space_error(self, directory: Path) -> str:
        """Return an error message if the disk of `directory` is too full or cannot be queried, and otherwise ""."""
        try:
            free_bytes = shutil.disk_usage(directory).free
        except OSError as error:
            return str(error)
        if free_bytes >= self._min_free_bytes:
            return ""
        return (
            f"under {self._min_free_bytes // BYTES_PER_MB} MB are free on the disk of {self.path}: "
            "free disk space, record elsewhere, or lower min_free_mb"
        )
