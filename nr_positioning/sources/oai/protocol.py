"""The T tracer's byte stream, which is the same on its socket and in a `record` file.

Each record consists of a length, a stamp, an event id and the event's fields, little-endian and without padding. The
stream starts with the event database, which describes all events: the text of OAI's T_messages.txt in records with
id -1, terminated by a record with id -2.
"""

import re
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from nr_positioning.core.clock_validation import MAX_STAMP_NS
from nr_positioning.core.errors import Refusal

MAX_RECORD_BYTES = 256 * 1024  # Specified by OAI, as T_BUFFER_MAX.
MAX_DATABASE_BYTES = 4 * 1024 * 1024  # Assumed: about 30 times the size in OAI's 2026 releases.

# These values and the layouts below are specified by OAI's T tracer.
DATABASE_TEXT_ID = -1
DATABASE_END_ID = -2
ENABLE_EVENTS_COMMAND = 1

_INT32 = struct.Struct("<i")
_HEADER = struct.Struct("<iqqi")  # the number of bytes after this field, seconds, nanoseconds, event id
_NUMBER_FORMATS = {"int": _INT32, "float": struct.Struct("<f"), "ulong": struct.Struct("<Q")}
_DATABASE_LINE = re.compile(r"^[ \t]*(ID|FORMAT)[ \t]*=(.*)", re.MULTILINE)

HEADER_BYTES = _HEADER.size


class EventField(NamedTuple):
    """A field of an event's payload."""

    type_name: str  # int, float, ulong, string or buffer
    name: str


@dataclass(frozen=True)
class EventType:
    """An entry of the event database."""

    name: str
    fields: tuple[EventField, ...] = ()

    def decode_payload(self, payload: bytes) -> dict[str, Any]:
        """Decode `payload` to its fields by name, or raise a Refusal. Strings and buffers become bytes."""
        values: dict[str, Any] = {}
        offset = 0
        try:
            for type_name, name in self.fields:
                values[name], offset = _decode_field(type_name, payload, offset)
        except (struct.error, ValueError):
            raise self._create_mismatch_error() from None
        if offset != len(payload):
            raise self._create_mismatch_error()
        return values

    def _create_mismatch_error(self) -> Refusal:
        """Create the error for a payload that does not match `fields`."""
        return Refusal(f"an event {self.name!r} does not match its description: use an unmodified OAI")


@dataclass(frozen=True)
class EventDatabase:
    """The event types of one OAI build."""

    event_types: tuple[EventType, ...]  # indexed by event id

    @classmethod
    def parse_text(cls, text: str) -> Self:
        """Parse `text`, in which each line `ID = name` can be followed by `FORMAT = type,name : type,name`."""
        event_types: list[EventType] = []
        for key, value in _DATABASE_LINE.findall(text):
            if key == "ID":
                event_types.append(EventType(value.strip()))
            elif event_types:
                declarations = (declaration.partition(",") for declaration in value.split(":") if declaration.strip())
                fields = tuple(EventField(type_name.strip(), name.strip()) for type_name, _, name in declarations)
                event_types[-1] = replace(event_types[-1], fields=fields)
        return cls(tuple(event_types))

    def build_enable_message(self, event_names: Collection[str]) -> bytes:
        """Build the message that enables the events in `event_names` and disables all others.

        It consists of a command byte, a count, and an int32 flag for each event id. OAI does not validate the count.
        """
        flags = [event_type.name in event_names for event_type in self.event_types]
        return struct.pack(f"<Bi{len(flags)}i", ENABLE_EVENTS_COMMAND, len(flags), *flags)


@dataclass(frozen=True)
class TraceEvent:
    """An event whose payload has not been decoded yet."""

    event_type: EventType
    stamp_ns: int  # on the gNB host's clock
    payload: bytes


class TraceParser:
    """Parses a stream incrementally from chunks of any length. It buffers at most one chunk and one record."""

    def __init__(self) -> None:
        self.parsed_bytes = 0  # the total length of the complete records
        self._buffer = bytearray()
        self._database_text = bytearray()
        self._database: EventDatabase | None = None

    def parse_chunk(self, chunk: bytes) -> Iterator[EventDatabase | TraceEvent]:
        """Yield the databases and events that `chunk` completes. After a Refusal, the stream cannot be resumed."""
        self._buffer += chunk
        while len(self._buffer) >= HEADER_BYTES:
            length, seconds, nanoseconds, event_id = _HEADER.unpack_from(self._buffer)
            record_bytes = _INT32.size + length
            if record_bytes < HEADER_BYTES or length > MAX_RECORD_BYTES:
                raise self._create_damage_error(f"a length of {length} bytes")
            if not (0 <= seconds * 10**9 < MAX_STAMP_NS and 0 <= nanoseconds < 10**9):
                raise self._create_damage_error(f"an invalid stamp of {seconds} s and {nanoseconds} ns")
            if len(self._buffer) < record_bytes:
                return
            payload = bytes(self._buffer[HEADER_BYTES:record_bytes])
            record = self._parse_record(event_id, seconds * 10**9 + nanoseconds, payload)
            del self._buffer[:record_bytes]
            self.parsed_bytes += record_bytes
            if record:
                yield record

    def _parse_record(self, event_id: int, stamp_ns: int, payload: bytes) -> EventDatabase | TraceEvent | None:
        """Return the database or the event that a record with `event_id` and `payload` completes, if any.

        `stamp_ns` is the record's stamp. Parts of the database's text are accumulated until its end record, and events
        before the first database are ignored.
        """
        if event_id == DATABASE_TEXT_ID:
            if len(self._database_text) + len(payload) > MAX_DATABASE_BYTES:
                raise self._create_damage_error(f"a description of over {MAX_DATABASE_BYTES} bytes")
            self._database_text += payload[_INT32.size :]  # the text follows its length
            return None
        if event_id == DATABASE_END_ID:
            self._database = EventDatabase.parse_text(self._database_text.decode("latin-1"))
            self._database_text.clear()
            return self._database
        if self._database is None:
            return None  # OAI can still have events queued for its previous client
        if not 0 <= event_id < len(self._database.event_types):
            raise self._create_damage_error(f"the undescribed event id {event_id}")
        return TraceEvent(self._database.event_types[event_id], stamp_ns, payload)

    def _create_damage_error(self, defect: str) -> Refusal:
        """Create the error for the current record, which has `defect`."""
        return Refusal(
            f"the record at byte {self.parsed_bytes} has {defect}: "
            "the data is damaged, or not from the T tracer of OAI on a 64-bit little-endian host"
        )


def has_trace_header(first_bytes: bytes) -> bool:
    """Check whether the `first_bytes` of a stream are the header of an event database record."""
    if len(first_bytes) < HEADER_BYTES:
        return False
    length, _, _, event_id = _HEADER.unpack_from(first_bytes)
    return bool(0 < length <= MAX_RECORD_BYTES and event_id == DATABASE_TEXT_ID)  # a ZIP64 header also has that id


def _decode_field(type_name: str, payload: bytes, offset: int) -> tuple[float | bytes, int]:
    """Decode the field of `type_name` at `offset` in `payload`, and return its value and the next field's offset.

    A string is null-terminated, and a buffer starts with its int32 length.
    """
    if type_name in _NUMBER_FORMATS:
        number_format = _NUMBER_FORMATS[type_name]
        return number_format.unpack_from(payload, offset)[0], offset + number_format.size
    if type_name == "string":
        end = payload.index(0, offset)
        return payload[offset:end], end + 1
    (length,) = _INT32.unpack_from(payload, offset)
    if type_name != "buffer" or length < 0:
        raise ValueError(f"cannot decode a field of type {type_name!r} and length {length}")
    start = offset + _INT32.size
    return payload[start : start + length], start + length
