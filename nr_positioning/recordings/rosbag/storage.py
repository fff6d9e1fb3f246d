"""Types and constants that the MCAP and the SQLite storage formats have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

# Topics that only this package writes. They are matched by suffix, so a bag may be remapped into a namespace.
SITE_TOPIC = "/nr_positioning/site"
CALIBRATION_TOPIC = "/nr_calibration"
DERIVED_MARKER_TOPIC = "/nr_positioning/fed_topic"
TRUE_POSITION_TOPIC = "/nr_positioning/true_position"
TRUE_ANGLE_TOPIC = "/nr_positioning/true_angle"

# Keys of the custom_data in metadata.yaml, with which BagWriter reports missing data.
LOST_COUNT_KEY_PREFIX = "nr_positioning lost "  # followed by a topic name; the value is a message count
STOP_REASON_KEY = "nr_positioning stopped"  # why the recording ended early

_MAX_LISTED_GAPS = 5  # In one warning. Assumed.


class BagTopic(NamedTuple):
    """A topic's name and its message type, such as nav_msgs/msg/Odometry."""

    name: str
    msgtype: str


class BagMessage(NamedTuple):
    """A serialized message in a bag."""

    topic: BagTopic
    log_time_ns: int  # when it was recorded
    data: bytes


type TopicFilter = Callable[[BagTopic], bool]  # called for every topic of a file; true selects it


@dataclass
class Gap:
    """A run of lost messages, between the log times of two intact messages. None stands for an unknown value."""

    message_count: int | None
    start_ns: int | None
    end_ns: int | None = None

    def __str__(self) -> str:
        count = "any messages" if self.message_count is None else f"{self.message_count} message(s)"
        start = "the start of the file" if self.start_ns is None else f"log time {self.start_ns / 1e9:.3f} s"
        end = "the end of the file" if self.end_ns is None else f"log time {self.end_ns / 1e9:.3f} s"
        return f"{count} between {start} and {end}"


class LossReport:
    """The gaps that one pass over a file has found, on all topics."""

    def __init__(self) -> None:
        self.is_damaged = False  # can be true without a gap, as when only an index is damaged
        self._gaps: list[Gap] = []
        self._last_log_ns: int | None = None
        self._is_in_gap = False

    def add_message(self, log_ns: int) -> None:
        """Record an intact message with the log time `log_ns`, which ends the current gap."""
        if self._is_in_gap:
            self._gaps[-1].end_ns = log_ns
            self._is_in_gap = False
        self._last_log_ns = log_ns

    def add_gap(self, message_count: int | None = None) -> None:
        """Record that `message_count` messages, or an unknown number, are lost after the last intact message."""
        if self._is_in_gap:
            gap = self._gaps[-1]
            if gap.message_count is None or message_count is None:
                gap.message_count = None
            else:
                gap.message_count += message_count
        else:
            self._gaps.append(Gap(message_count, self._last_log_ns))
        self.is_damaged = True
        self._is_in_gap = True

    def format_gaps(self) -> str:
        """Return a clause that lists the gaps."""
        if not self._gaps:
            return "no message is lost"
        descriptions = [str(gap) for gap in self._gaps[:_MAX_LISTED_GAPS]]
        if len(self._gaps) > _MAX_LISTED_GAPS:
            descriptions.append(f"those in {len(self._gaps) - _MAX_LISTED_GAPS} more gap(s)")
        return f"lost {', '.join(descriptions)}"


def may_contain_damage(last_byte: bytes, damaged_bytes: bytes) -> bool:
    """Return whether damage can have begun inside the data that ends with `last_byte`.

    `damaged_bytes` follow that data in the file, and are not the header that belongs there. If they are zeros and
    `last_byte` is not, the damage begins exactly after the data. Otherwise its start is unknown.
    """
    return any(damaged_bytes) or not any(last_byte)
