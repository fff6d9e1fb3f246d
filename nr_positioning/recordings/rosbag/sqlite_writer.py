"""Writing one .db3 file with the schema of Jazzy's sqlite3 plugin. The file is valid after every commit."""

import os
import sqlite3
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from nr_positioning.recordings import msg
from nr_positioning.recordings.rosbag.storage import BagMessage, BagTopic

METADATA_VERSION = 8  # Of rosbag2's metadata: the last version whose QoS encoding Humble also reads.
_PAGE_BYTES = 8192  # SQLite's page size. Assumed.
_LOCK_TIMEOUT_S = 0.1  # Assumed: a reader's lock must not stall the recording.

# The values of rmw's QoS enums, and its infinite duration.
_HISTORY_KEEP_LAST = 1
_RELIABILITY_RELIABLE = 1
_DURABILITY_TRANSIENT_LOCAL = 1
_DURABILITY_VOLATILE = 2
_LIVELINESS_AUTOMATIC = 1
_INFINITE_DURATION = {"sec": 9223372036, "nsec": 854775807}
_QOS_DEPTH = 10  # ROS 2's default

_SCHEMA_SQL = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 0;
BEGIN;
CREATE TABLE schema(schema_version INTEGER PRIMARY KEY, ros_distro TEXT NOT NULL);
CREATE TABLE metadata(id INTEGER PRIMARY KEY, metadata_version INTEGER NOT NULL, metadata TEXT NOT NULL);
CREATE TABLE topics(id INTEGER PRIMARY KEY, name TEXT NOT NULL, type TEXT NOT NULL,
    serialization_format TEXT NOT NULL, offered_qos_profiles TEXT NOT NULL, type_description_hash TEXT NOT NULL);
CREATE TABLE message_definitions(id INTEGER PRIMARY KEY, topic_type TEXT NOT NULL, encoding TEXT NOT NULL,
    encoded_message_definition TEXT NOT NULL, type_description_hash TEXT NOT NULL);
CREATE TABLE messages(id INTEGER PRIMARY KEY, topic_id INTEGER NOT NULL, timestamp INTEGER NOT NULL,
    data BLOB NOT NULL);
CREATE INDEX timestamp_idx ON messages (timestamp ASC);
INSERT INTO schema VALUES (4, 'jazzy');
"""


@dataclass
class BagFileMetadata:
    """The contents of one storage file, as metadata.yaml lists them."""

    name: str
    topics: dict[BagTopic, dict[str, str]] = field(default_factory=dict)  # each one's topic_metadata entry
    message_counts: Counter[BagTopic] = field(default_factory=Counter)
    span_ns: tuple[int, ...] = ()  # the earliest and the latest log time; empty without messages


def build_bag_metadata(files: list[BagFileMetadata], custom_data: dict[str, str] | None = None) -> dict[str, Any]:
    """Return rosbag2's rosbag2_bagfile_information for a bag that consists of `files` and has `custom_data`."""
    topics = {topic: entry for file in files for topic, entry in file.topics.items()}
    return {
        "version": METADATA_VERSION,
        "storage_identifier": "sqlite3",
        **_summarize_files(files),
        "topics_with_message_count": [
            {"topic_metadata": entry, "message_count": sum(file.message_counts[topic] for file in files)}
            for topic, entry in topics.items()
        ],
        "compression_format": "",
        "compression_mode": "",
        "relative_file_paths": [file.name for file in files],
        "files": [{"path": file.name, **_summarize_files([file])} for file in files],
        "custom_data": custom_data or None,
        "ros_distro": "jazzy",
    }


def _summarize_files(files: list[BagFileMetadata]) -> dict[str, Any]:
    """Return the metadata entries for the start time, the duration and the message count of `files` together."""
    times_ns = [time_ns for file in files for time_ns in file.span_ns] or [0]
    return {
        "starting_time": {"nanoseconds_since_epoch": min(times_ns)},
        "duration": {"nanoseconds": max(times_ns) - min(times_ns)},
        "message_count": sum(file.message_counts.total() for file in files),
    }


class SqliteWriter:
    """Writes messages to the new .db3 file `path`. Errors are raised as OSError or sqlite3.Error."""

    def __init__(self, path: Path) -> None:
        self.committed_metadata = BagFileMetadata(path.name)
        self.size_bytes = 0  # exact after a commit, and then increased by the size of each message
        self._metadata = BagFileMetadata(path.name)  # including uncommitted messages
        self._topic_ids: dict[BagTopic, int] = {}
        self._file = path.open("xb")  # stays open: closing any handle of a file drops SQLite's locks on it
        self._database = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S, check_same_thread=False)
        try:
            self._database.executescript(_SCHEMA_SQL)
            self.commit()
        except (OSError, sqlite3.Error):
            self.close()
            path.unlink()
            raise

    @property
    def is_empty(self) -> bool:
        """Whether no message has been written, committed or not."""
        return not self._metadata.message_counts

    def write_message(self, message: BagMessage, latched: bool) -> None:
        """Insert `message` in the open transaction. If its topic is new, `latched` sets that topic's durability."""
        topic, log_ns, data = message
        if topic not in self._topic_ids:
            self._register_topic(topic, latched)
        self._database.execute("INSERT INTO messages VALUES (NULL, ?, ?, ?)", (self._topic_ids[topic], log_ns, data))
        self.size_bytes += len(data)
        self._metadata.message_counts[topic] += 1
        times_ns = (log_ns, *self._metadata.span_ns)
        self._metadata.span_ns = (min(times_ns), max(times_ns))

    def commit(self) -> None:
        """Commit the transaction, and checkpoint it into the main file, since some readers ignore the write-ahead log.

        The main file's space is allocated first, so that a full disk fails the commit rather than the checkpoint.
        """
        metadata_yaml = yaml.safe_dump(build_bag_metadata([self._metadata]), sort_keys=False)
        self._database.execute("REPLACE INTO metadata VALUES (1, ?, ?)", (METADATA_VERSION, metadata_yaml))
        self.size_bytes = self._database.execute("PRAGMA page_count").fetchone()[0] * _PAGE_BYTES
        allocated_bytes = os.fstat(self._file.fileno()).st_size
        if self.size_bytes > allocated_bytes:
            os.posix_fallocate(self._file.fileno(), allocated_bytes, self.size_bytes - allocated_bytes)
        self._database.commit()
        self.committed_metadata = replace(
            self._metadata, topics=dict(self._metadata.topics), message_counts=self._metadata.message_counts.copy()
        )
        with suppress(sqlite3.Error):  # the data is then still in the write-ahead log
            self._database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()

    def close(self) -> None:
        """Discard uncommitted messages, remove the write-ahead log if possible, and close the file."""
        with suppress(sqlite3.Error):
            self._database.rollback()
            self._database.execute("PRAGMA journal_mode = DELETE").fetchone()
        self._database.close()
        self._file.close()

    def _register_topic(self, topic: BagTopic, latched: bool) -> None:
        """Insert `topic` with the durability `latched`, and its message definition if the type is new."""
        typestore = msg.load_typestore()
        type_hash = typestore.hash_rihs01(topic.msgtype)
        if all(registered.msgtype != topic.msgtype for registered in self._topic_ids):
            definition, _ = typestore.generate_msgdef(topic.msgtype, ros_version=2)
            row = (topic.msgtype, definition, type_hash)
            self._database.execute("INSERT INTO message_definitions VALUES (NULL, ?, 'ros2msg', ?, ?)", row)
        entry = {  # in the order of the table's columns
            "name": topic.name,
            "type": topic.msgtype,
            "serialization_format": "cdr",
            "offered_qos_profiles": _format_qos_profiles(latched),
            "type_description_hash": type_hash,
        }
        topic_id = len(self._topic_ids) + 1
        self._topic_ids[topic] = topic_id
        self._database.execute("INSERT INTO topics VALUES (?, ?, ?, ?, ?, ?)", (topic_id, *entry.values()))
        self._metadata.topics[topic] = entry


def _format_qos_profiles(latched: bool) -> str:
    """Return the YAML of one QoS profile, transient local if `latched`. It is reliable, which suits any subscriber."""
    profile = {
        "history": _HISTORY_KEEP_LAST,
        "depth": _QOS_DEPTH,
        "reliability": _RELIABILITY_RELIABLE,
        "durability": _DURABILITY_TRANSIENT_LOCAL if latched else _DURABILITY_VOLATILE,
        "deadline": dict(_INFINITE_DURATION),  # copies, since YAML would emit an alias for a repeated object
        "lifespan": dict(_INFINITE_DURATION),
        "liveliness": _LIVELINESS_AUTOMATIC,
        "liveliness_lease_duration": dict(_INFINITE_DURATION),
        "avoid_ros_namespace_conventions": False,
    }
    return yaml.safe_dump([profile], sort_keys=False).strip()
