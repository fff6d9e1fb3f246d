"""Reading the storage files of a bag as one stream of messages."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import yaml
from rosbags.rosbag2.storage_mcap import zstd  # type: ignore[attr-defined]  # the standard module or its backport

from nr_positioning.core.errors import ConfigurationError, RecordingError
from nr_positioning.core.messages import Setting
from nr_positioning.core.site import Site
from nr_positioning.recordings import msg
from nr_positioning.recordings.limits import MAX_MESSAGE_BYTES, check_compression_ratio, check_size_limit
from nr_positioning.recordings.rosbag import mcap_reader, sqlite_reader
from nr_positioning.recordings.rosbag.storage import (
    CALIBRATION_TOPIC,
    LOST_COUNT_KEY_PREFIX,
    SITE_TOPIC,
    STOP_REASON_KEY,
    BagMessage,
    BagTopic,
    LossReport,
    TopicFilter,
)
from nr_positioning.site_file import parse_site

METADATA_FILE_NAME = "metadata.yaml"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_BLOCK_BYTES = 2**17  # the most that one block decompresses to (RFC 8878)
_MAGIC_READ_BYTES = 16  # the length of the longest magic, which is SQLite's
_SITE_SEARCH_MESSAGE_COUNT = 500  # Assumed: bounds the search in a bag that has no site
# The log time within which calibration corrections are searched. Assumed: longer than the positioning node's start-up.
_CORRECTION_SEARCH_NS = 30 * 10**9
_EXTENSION = r"\.(mcap|db3)(\.zstd?)?"
# rosbag2's SequentialWriter::format_storage_uri: NAME_N up to Kilted, N_NAME_YYYY_MM_DD-HH_MM_SS since Lyrical.
_INDEX_LAST_NAME = re.compile(rf"(?P<bag>.*?)(_(?P<index>\d+))?{_EXTENSION}")
_INDEX_FIRST_NAME = re.compile(rf"(?P<index>\d+)_(?P<bag>.*)_\d{{4}}_\d\d_\d\d-\d\d_\d\d_\d\d{_EXTENSION}")

_log = logging.getLogger(__name__)


def read_magic_bytes(path: Path) -> bytes:
    """Return the first bytes of the file `path`, enough to identify its format."""
    with path.open("rb") as file:
        return file.read(_MAGIC_READ_BYTES)


def is_bag_file(magic_bytes: bytes) -> bool:
    """Return whether a file that begins with `magic_bytes` is MCAP, SQLite or zstd-compressed."""
    return magic_bytes.startswith((mcap_reader.MAGIC_BYTES, sqlite_reader.MAGIC_BYTES, _ZSTD_MAGIC))


class _Metadata(NamedTuple):
    file_names: list[str]
    custom_data: dict[str, str]


class _DecompressedFile(NamedTuple):
    source: Path
    directory: TemporaryDirectory[str]
    is_complete: bool


class _FileName(NamedTuple):
    name: str
    bag_name: str
    split_index: int  # -1 if the name has none


class BagReader:
    """Reads the bag directory or the single storage file `path`, and logs a warning for data that it lacks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.topics: set[BagTopic] = set()  # those encountered so far, selected or not
        self._reported_files: set[Path] = set()
        self._is_intact: dict[Path, bool] = {}  # of each .db3 checked so far
        self._decompressed: _DecompressedFile | None = None
        metadata = _read_metadata(path if path.is_dir() else path.parent)
        self._files = _list_files(path, metadata.file_names) if path.is_dir() else [path]
        if path.is_dir() or path.name in metadata.file_names:
            _report_losses(path, metadata.custom_data)

    def read_messages(self, topic_filter: TopicFilter) -> Iterator[BagMessage]:
        """Yield the intact messages that pass `topic_filter`, decompressed and in their stored order."""

        def register_and_filter(topic: BagTopic) -> bool:
            """Add `topic` to `self.topics`, and return whether `topic_filter` accepts it."""
            self.topics.add(topic)
            return topic_filter(topic)

        for path in self._files:
            losses = LossReport()
            for message in self._read_file(path, register_and_filter, losses):
                yield _decompress_message(message) if message.data.startswith(_ZSTD_MAGIC) else message
            if losses.is_damaged and path not in self._reported_files:
                self._reported_files.add(path)
                _log.warning("%s was cut short or is damaged: %s", path, losses.format_gaps())

    def read_site(self) -> Site:
        """Return the stored site, or an empty one. In a recorded replay, it can follow the first CSI."""
        messages = self.read_messages(lambda topic: topic.msgtype == msg.CSI or topic.name.endswith(SITE_TOPIC))
        for topic, _, data in islice(messages, _SITE_SEARCH_MESSAGE_COUNT):
            if topic.msgtype == msg.STRING and (message := msg.decode_message(data, msg.STRING)):
                try:
                    return parse_site(message.data, f"the site file stored in {self.path}")
                except ConfigurationError as error:
                    raise RecordingError(error.message, ". Replace it with ", Setting.SITE, path=self.path) from None
        return Site()

    def read_initial_corrections(self) -> str:
        """Return the JSON document with each gNB's first recorded calibration correction, or "" if there is none.

        Each gNB can have its own positioning node, so the calibration messages within _CORRECTION_SEARCH_NS of the
        start are merged. Corrupt messages, and those with another model id than the first, are skipped.
        """
        messages = self.read_messages(lambda topic: topic.msgtype == msg.CSI or topic.name.endswith(CALIBRATION_TOPIC))
        initial = None
        start_ns = None
        for topic, log_ns, data in messages:
            start_ns = start_ns or log_ns
            if log_ns - start_ns > _CORRECTION_SEARCH_NS:
                break
            if topic.msgtype == msg.STRING and (message := msg.decode_message(data, msg.STRING)):
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    content = json.loads(message.data)
                    content = {"model": content["model"], "corrections": dict(content["corrections"])}
                    initial = initial or content
                    if content["model"] == initial["model"]:
                        initial["corrections"] = content["corrections"] | initial["corrections"]
        return json.dumps(initial) if initial else ""

    def _read_file(self, path: Path, topic_filter: TopicFilter, losses: LossReport) -> Iterator[BagMessage]:
        """Yield the intact messages of `path` that pass `topic_filter`, and add the gaps to `losses`."""
        plain_path = path
        is_complete = True
        if read_magic_bytes(path).startswith(_ZSTD_MAGIC):
            plain_path, is_complete = self._decompress_file(path)

        if _is_sqlite(plain_path):
            if path not in self._is_intact:
                self._is_intact[path] = sqlite_reader.check_integrity(plain_path)
            read_messages = (
                sqlite_reader.read_sqlite_messages if self._is_intact[path] else sqlite_reader.recover_sqlite_messages
            )
        else:
            read_messages = mcap_reader.read_mcap_messages
        yield from read_messages(plain_path, topic_filter, losses)
        if not is_complete:
            losses.add_gap()

    def _decompress_file(self, path: Path) -> tuple[Path, bool]:
        """Return a temporary decompressed copy of `path`, and whether it is complete. Only the last copy is kept."""
        if self._decompressed is None or self._decompressed.source != path:
            directory = TemporaryDirectory(prefix="nr_positioning_")
            is_complete = _decompress_intact_prefix(path, Path(directory.name, path.stem))
            self._decompressed = _DecompressedFile(path, directory, is_complete)
        return Path(self._decompressed.directory.name, path.stem), self._decompressed.is_complete


def _decompress_intact_prefix(source_path: Path, output_path: Path) -> bool:
    """Decompress `source_path` to `output_path` up to its first damage, and return whether that is all of it.

    Without a checksum, zstd can decode damage without an error, and then copies wrong bytes into later messages whose
    structure is valid. The damage can also have begun anywhere in the block in which it is detected. The output is
    therefore truncated one block before the first damaged record or page.
    """
    is_complete = True
    with zstd.open(source_path) as source, output_path.open("wb") as output:
        try:
            while block := source.read1(_ZSTD_BLOCK_BYTES):
                output.write(block)
                check_compression_ratio(str(source_path), source_path.stat().st_size, output.tell())
        except (EOFError, zstd.ZstdError):
            is_complete = False
    find_damage = sqlite_reader.find_damage if _is_sqlite(output_path) else mcap_reader.find_damage
    damage_offset = find_damage(output_path)
    if damage_offset is None:
        return is_complete
    os.truncate(output_path, max(0, damage_offset - _ZSTD_BLOCK_BYTES))
    return False


def _is_sqlite(path: Path) -> bool:
    """Return whether `path` is a .db3 file, by its magic bytes or, if those are damaged, by its extension."""
    head = read_magic_bytes(path)
    return head.startswith(sqlite_reader.MAGIC_BYTES) or (
        path.suffix == ".db3" and not head.startswith(mcap_reader.MAGIC_BYTES)
    )


def _decompress_message(message: BagMessage) -> BagMessage:
    """Return `message` with its zstd data decompressed, or unchanged if that data is corrupt."""
    try:
        data = zstd.ZstdDecompressor().decompress(message.data, MAX_MESSAGE_BYTES + 1)
    except zstd.ZstdError:
        return message
    check_size_limit(f"a message on {message.topic.name}", len(data), MAX_MESSAGE_BYTES)
    return message._replace(data=data)


def _parse_file_name(name: str) -> _FileName | None:
    """Split `name` by either of rosbag2's naming schemes. Return None if it is not the name of a storage file."""
    match = _INDEX_FIRST_NAME.fullmatch(name) or _INDEX_LAST_NAME.fullmatch(name)
    if match is None or name.startswith("._"):  # macOS stores attributes in ._NAME
        return None
    return _FileName(name, match["bag"], int(match["index"] or -1))


def _list_files(directory: Path, listed_names: list[str]) -> list[Path]:
    """Return the bag's files in `directory` in split order. `listed_names` are those in its metadata, if any.

    Files of other bags are skipped, and a missing file gives a warning. Raise a Refusal if there is no storage file.
    """
    files = [file for path in sorted(directory.iterdir()) if path.is_file() and (file := _parse_file_name(path.name))]
    names = {file.name for file in files}
    if not names:
        bag_directories = sorted(path.parent.name for path in directory.glob(f"*/{METADATA_FILE_NAME}"))
        hint = "name a bag's directory or an .npz"
        if bag_directories:
            hint = f"name one of the bags in it: {', '.join(bag_directories)}"
        raise RecordingError(f"{directory} holds no .mcap or .db3 file: {hint}", path=directory)

    if listed_names:
        # The stem of a compressed file's name is the name of its decompressed copy.
        if missing := [name for name in listed_names if not {name, Path(name).stem} & names]:
            _log.warning(
                "%s lacks %s, which its %s lists: using the other files",
                directory,
                ", ".join(missing),
                METADATA_FILE_NAME,
            )
        bag_names = {file.bag_name for file in files if file.name in listed_names}
        files = [file for file in files if file.bag_name in bag_names] or files
    else:
        _check_unlisted_files(directory, files)

    listed_index = {name: index for index, name in enumerate(listed_names)}
    files.sort(key=lambda file: (listed_index.get(file.name, len(listed_index)), file.split_index))
    # `ros2 bag play` leaves a decompressed copy beside each compressed file. Read only that copy.
    plain_names = [Path(file.name).stem if Path(file.name).stem in names else file.name for file in files]
    return [directory / name for name in dict.fromkeys(plain_names)]


def _check_unlisted_files(directory: Path, files: list[_FileName]) -> None:
    """Raise unless `files` are the splits of one bag, and warn that `directory` lacks metadata or a split."""
    indices = {file.split_index for file in files}
    plain_names = {file.name.removesuffix(".zstd").removesuffix(".zst") for file in files}
    if len({file.bag_name for file in files}) > 1 or len(plain_names) > len(indices):
        names = ", ".join(file.name for file in files)
        raise RecordingError(f"{directory} holds the files of several bags: name one of {names}", path=directory)
    _log.warning("%s has no usable %s, so its recording was probably cut short", directory, METADATA_FILE_NAME)
    for previous_index, index in pairwise(sorted(indices - {-1})):
        if index > previous_index + 1:
            _log.warning("%s lacks the files between split %d and split %d", directory, previous_index, index)


def _read_metadata(directory: Path) -> _Metadata:
    """Parse the metadata.yaml in `directory`. The result is empty if that file is missing or corrupt."""
    with suppress(OSError, yaml.YAMLError, RecursionError, ValueError, TypeError, KeyError):
        # Nested YAML aliases must not be expanded: this loader merges no keys, and nothing is converted to text.
        document = yaml.load((directory / METADATA_FILE_NAME).read_bytes(), yaml.BaseLoader)
        metadata = document["rosbag2_bagfile_information"]
        file_names = [Path(name).name for name in metadata["relative_file_paths"]]
        custom_items = metadata["custom_data"].items() if isinstance(metadata.get("custom_data"), dict) else ()
        custom_data = {key: value for key, value in custom_items if isinstance(value, str)}
        return _Metadata(file_names, custom_data)
    return _Metadata([], {})


def _report_losses(path: Path, custom_data: dict[str, str]) -> None:
    """Warn of an early end and of lost messages, if BagWriter stored them in the `custom_data` of the bag `path`."""
    if STOP_REASON_KEY in custom_data:
        _log.warning("the recording of %s ended early: %s", path, custom_data[STOP_REASON_KEY])
    losses = [
        f"{count} on {key.removeprefix(LOST_COUNT_KEY_PREFIX)}"
        for key, count in custom_data.items()
        if key.startswith(LOST_COUNT_KEY_PREFIX)
    ]
    if losses:
        _log.warning("the recording of %s lost messages: %s", path, ", ".join(losses))
