"""Messages that refer to settings, which each user interface names differently.

The same setting is `odometry` in Python, `--odometry` on the command line and `odom_topic:=` in a launch file. Library
code therefore puts a `Setting` into a `Message`, and the interface formats that with its own `SettingFormatter`.

Launch files import this module, so it must not import packages from pip.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from typing import Any, override


class Setting(Enum):
    """A user's setting that a message can refer to. The value is the name of the Python parameter."""

    SITE = "site"
    MAP = "occupancy_map"
    UE_ID = "ue_id"
    GNB = "gnb"
    CSI_TOPIC = "csi_topic"
    ODOMETRY = "odometry"
    REFERENCE = "reference"
    RNTIS = "rntis"
    COMPARISON_TOPICS = "comparison_topics"
    USE_TRACKER = "use_tracker"
    FRAME = "frame"
    SKIP_S = "skip_s"
    MAX_RANGE_M = "max_range_m"
    OUTPUT_PATH = "output_path"

    def with_value(self, value: str | float) -> "SettingReference":
        """Return a reference to this setting with `value`, such as `--reference none` on the command line."""
        return SettingReference(self, value)


@dataclass(frozen=True)
class SettingReference:
    """A mention of `setting` in a message, optionally with a `value`."""

    setting: Setting
    value: str | float | None = None

    def format_shell_value(self) -> str:
        """Format `value` for a shell. The names of a CSI source are quoted, since they can be empty or have spaces."""
        if self.setting in (Setting.UE_ID, Setting.GNB, Setting.CSI_TOPIC):
            return repr(self.value)
        return f"{self.value:g}" if isinstance(self.value, float) else str(self.value)


type SettingFormatter = Callable[[SettingReference], str]
type MessagePart = str | Setting | SettingReference | Message


def format_python_parameter(reference: SettingReference) -> str:
    """Format `reference` as a Python parameter: `reference` or `reference='none'`, with the backticks."""
    assignment = "" if reference.value is None else f"={reference.value!r}"
    return f"`{reference.setting.value}{assignment}`"


class Message:
    """The concatenation of `parts`, such as `Message("give a site file with ", Setting.SITE)`.

    `str(message)` names the settings as Python parameters. Text parts are never parsed, so they can hold user input.
    """

    def __init__(self, *parts: MessagePart) -> None:
        self._parts: list[str | SettingReference] = []
        for part in parts:
            if isinstance(part, Message):
                self._parts += part._parts
            elif isinstance(part, Setting):
                self._parts.append(SettingReference(part))
            else:
                self._parts.append(part)

    @property
    def settings(self) -> frozenset[Setting]:
        """The settings that the message refers to."""
        return frozenset(part.setting for part in self._parts if isinstance(part, SettingReference))

    def format_text(self, format_setting: SettingFormatter) -> str:
        """Return the message's text, with each setting formatted by `format_setting`."""
        return "".join(format_setting(part) if isinstance(part, SettingReference) else part for part in self._parts)

    @override
    def __str__(self) -> str:
        return self.format_text(format_python_parameter)


_report_formatter: ContextVar[SettingFormatter] = ContextVar("setting_formatter", default=format_python_parameter)


def format_message(message: Message) -> str:
    """Return the text of `message` for a report, with its settings named as `use_setting_formatter` has selected."""
    return message.format_text(_report_formatter.get())


@contextmanager
def use_setting_formatter(format_setting: SettingFormatter) -> Iterator[None]:
    """Make `format_message` use `format_setting` within the block."""
    token = _report_formatter.set(format_setting)
    try:
        yield
    finally:
        _report_formatter.reset(token)


def set_log_setting_formatter(format_setting: SettingFormatter) -> None:
    """Format every `Message` that this process logs with `format_setting`. Only a program's entry point calls this."""

    def create_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        """Create a log record from `args` and `kwargs`, with a `Message` formatted by `format_setting`."""
        record = logging.LogRecord(*args, **kwargs)
        if isinstance(record.msg, Message):
            record.msg = record.msg.format_text(format_setting)
        return record

    logging.setLogRecordFactory(create_record)
