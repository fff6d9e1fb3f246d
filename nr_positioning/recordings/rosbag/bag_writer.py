"""A rosbag2 writer whose output remains readable after a crash or a full disk.

The storage is SQLite, since an MCAP file has no index or footer until it is closed.
"""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import yaml

from nr_positioning.core.atomic_write import write_atomically
from nr_positioning.core.errors import OutputError, Refusal
from nr_positioning.core.site import Site
from nr_positioning.recordings import msg
from nr_positioning.recordings.limits import MAX_MESSAGE_BYTES, MIB
from nr_positioning.recordings.rosbag import serialization
from nr_positioning.recordings.rosbag.bag_reader import METADATA_FILE_NAME
from nr_positioning.recordings.rosbag.sqlite_writer import BagFileMetadata, SqliteWriter, build_bag_metadata
from nr_positioning.recordings.rosbag.storage import (
    DERIVED_MARKER_TOPIC,
    LOST_COUNT_KEY_PREFIX,
    SITE_TOPIC,
    STOP_REASON_KEY,
    BagMessage,
    BagTopic,
)
from nr_positioning.site_file import dump_site

FLUSH_PERIOD_S = 0.5  # Assumed: bounds the data that a crash loses.
FLUSH_BYTES = 32 * MIB  # Assumed: bounds the write-ahead log when writing is faster than real time.
SPLIT_BYTES = 1024 * MIB  # The default size of one .db3 file. Assumed.

_SITE = BagTopic(SITE_TOPIC, msg.STRING)
_DERIVED_MARKER = BagTopic(DERIVED_MARKER_TOPIC, msg.STRING)
_TF_STATIC = BagTopic("/tf_static", msg.TF)


class BagWriter:
    """Writes a bag to the new directory `path`, in files of about `split_bytes` that each begin with `site`.

    Every message is eventually counted in either `written_count` or `lost_counts`; metadata.yaml stores the latter.
    A storage error closes the bag with all flushed messages, and raises a Refusal. Only `count_lost_messages` and
    `lost_counts` are thread-safe.
    """

    def __init__(self, path: Path | str, site: Site, split_bytes: int = SPLIT_BYTES) -> None:
        self.path = Path(path)
        self.written_count = 0  # of messages that are committed to the disk
        self.error_message = ""  # why writing stopped early
        self._site = site
        self._split_bytes = split_bytes
        self._derived_topics: list[str] = []
        self._closed_files: list[BagFileMetadata] = []
        self._current_file: SqliteWriter | None = None
        self._is_closed = False
        self._lost_counts: Counter[str] = Counter()  # by topic
        self._lost_counts_lock = threading.Lock()
        self._unflushed_counts: Counter[str] = Counter()  # by topic
        self._unflushed_bytes = 0
        self._last_log_ns = 0
        self._last_flush_s = time.monotonic()
        msg.load_typestore()  # slow on first use, which must not delay the first message
        try:
            self.path.mkdir(parents=True)
        except OSError as error:
            cause = "exists already" if self.path.exists() else f"cannot be created ({error.strerror})"
            raise OutputError(f"{self.path} {cause}: choose another name for the bag", path=self.path) from None
        with self._close_on_storage_error():
            self._start_next_file()

    def write_message(self, topic: str, msgtype: str, log_ns: int, data: bytes, latched: bool = False) -> None:
        """Append the serialized message `data` of `msgtype` on `topic`, with the log time `log_ns`.

        A topic's first message decides whether it is `latched` (transient local). The bag is flushed if FLUSH_PERIOD_S
        or FLUSH_BYTES is reached. A message that exceeds the reader's size limit is counted as lost.
        """
        if len(data) > MAX_MESSAGE_BYTES:
            self.count_lost_messages(topic)
            return
        try:
            self._append_message(BagMessage(BagTopic(topic, msgtype), log_ns, data), latched)
        except Refusal:
            self.count_lost_messages(topic)
            raise
        self._unflushed_counts[topic] += 1
        if time.monotonic() - self._last_flush_s >= FLUSH_PERIOD_S or self._unflushed_bytes >= FLUSH_BYTES:
            self.flush()

    def count_lost_messages(self, topic: str, count: int = 1) -> None:
        """Record that `count` messages on `topic` belong in the bag but will not be written."""
        with self._lost_counts_lock:
            self._lost_counts += {topic: count}  # unlike item assignment, this stores no count of 0

    @property
    def lost_counts(self) -> Counter[str]:
        """A copy of the numbers of lost messages, by topic."""
        with self._lost_counts_lock:
            return self._lost_counts.copy()

    def mark_as_derived(self, topic: str) -> None:
        """Record that `topic` depends on this package's fixes, so that readers never use it as ground truth."""
        if topic in self._derived_topics:
            return
        if not self._get_current_file().is_empty:  # otherwise the file's preamble will include the marker
            marker = BagMessage(_DERIVED_MARKER, self._last_log_ns, serialization.serialize_string(topic))
            self._append_message(marker, latched=True)
        self._derived_topics.append(topic)

    def flush(self) -> None:
        """Commit all messages and update metadata.yaml. Call this when messages pause: the writer has no timer."""
        if self._current_file and self._unflushed_bytes:
            with self._close_on_storage_error():
                self._current_file.commit()
                self.written_count += self._unflushed_counts.total()
                self._unflushed_counts.clear()
                self._write_metadata()
        self._last_flush_s = time.monotonic()
        self._unflushed_bytes = 0

    def close(self, error_message: str = "") -> None:
        """Flush and close the bag. `error_message` is the reason if the recording ends early.

        A second call updates metadata.yaml with the losses that were counted since the first.
        """
        self.flush()
        self._finalize_bag(error_message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _append_message(self, message: BagMessage, latched: bool) -> None:
        """Write `message` with the durability `latched`, starting the next file if the current one is full."""
        with self._close_on_storage_error():
            file = self._get_current_file()
            if not file.is_empty and file.size_bytes + len(message.data) > self._split_bytes:
                file = self._start_next_file()
            self._last_log_ns = message.log_time_ns
            if file.is_empty:
                self._write_preamble(file)
            file.write_message(message, latched)
        self._unflushed_bytes += len(message.data)

    def _get_current_file(self) -> SqliteWriter:
        """Return the open file, or raise a Refusal if the bag is closed."""
        if self._current_file is None:
            raise OutputError(self.error_message or f"{self.path} is closed: start another bag", path=self.path)
        return self._current_file

    def _start_next_file(self) -> SqliteWriter:
        """Flush and close the current file, if any. Create and return the bag's next .db3 file."""
        self.flush()
        self._close_current_file()
        self._current_file = SqliteWriter(self.path / f"{self.path.name}_{len(self._closed_files)}.db3")
        self._write_metadata()
        return self._current_file

    def _close_current_file(self) -> None:
        """Close the current file, if any, which discards its uncommitted messages."""
        file = self._current_file
        self._current_file = None
        if file:
            file.close()
            self._closed_files.append(file.committed_metadata)

    def _finalize_bag(self, error_message: str) -> None:
        """Close the bag, count unflushed messages as lost, and store `error_message` unless there is an earlier one."""
        self._close_current_file()  # deletes the write-ahead log, which makes room for the metadata on a full disk
        for topic, count in self._unflushed_counts.items():
            self.count_lost_messages(topic, count)
        self._unflushed_counts.clear()
        self._is_closed = True
        self.error_message = self.error_message or error_message
        with suppress(OSError):  # the previous metadata then says that the bag was not closed
            self._write_metadata()

    def _write_preamble(self, file: SqliteWriter) -> None:
        """Write the site, the derived-topic markers and the static transforms to `file`, so that it is usable alone."""
        entries = [(_SITE, serialization.serialize_string(dump_site(self._site)))]
        entries += [(_DERIVED_MARKER, serialization.serialize_string(topic)) for topic in self._derived_topics]
        if self._site.gnbs:
            entries.append((_TF_STATIC, serialization.serialize_site_transforms(self._last_log_ns, self._site)))
        for topic, data in entries:
            file.write_message(BagMessage(topic, self._last_log_ns, data), latched=True)

    def _write_metadata(self) -> None:
        """Replace metadata.yaml atomically with one that describes the committed messages and the losses."""
        files = list(self._closed_files)
        if self._current_file:
            files.append(self._current_file.committed_metadata)
        custom_data = {LOST_COUNT_KEY_PREFIX + topic: str(count) for topic, count in self.lost_counts.items()}
        if self.error_message or not self._is_closed:
            custom_data[STOP_REASON_KEY] = self.error_message or "it was not closed"
        metadata = {"rosbag2_bagfile_information": build_bag_metadata(files, custom_data)}

        with write_atomically(self.path / METADATA_FILE_NAME) as temporary_path:
            temporary_path.write_text(yaml.safe_dump(metadata, sort_keys=False), encoding="utf-8")

    @contextmanager
    def _close_on_storage_error(self) -> Iterator[None]:
        """Finalize the bag and raise a Refusal if the block fails with an error of the file system or of SQLite."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self._finalize_bag(f"writing {self.path} stopped ({error}): free some disk space, or write elsewhere")
            raise OutputError(self.error_message) from None
