"""The exceptions for errors in a user's input.

Launch files import this module, so it must not import packages from pip.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nr_positioning.core.messages import Message, MessagePart, Setting


class Refusal(Exception):  # noqa: N818
    """Input that cannot be used. Its `message` names the cause and the remedy, and is shown without a traceback.

    `parts` are those of a `Message`. `str(error)` is the complete text, with settings named as Python parameters.
    """

    gnb: str | None = None  # the name of the gNB, if the cause is known to concern only one

    def __init__(self, *parts: MessagePart) -> None:
        self.message = Message(*parts)
        super().__init__(str(self.message))

    @property
    def settings(self) -> frozenset[Setting]:
        """The settings that caused the error or can resolve it."""
        return self.message.settings

    def append_message(self, *parts: MessagePart) -> None:
        """Append `parts` to the message, so that a caller can add a remedy and keep the error's type and fields."""
        self.message = Message(self.message, *parts)
        self.args = (str(self.message),)


class ConfigurationError(Refusal):
    """A site file, a map, a parameter or an option is invalid, or lacks a value that the operation needs.

    `parameter` is the name of the parameter or site file key at fault, if there is a single one.
    """

    def __init__(self, *parts: MessagePart, parameter: str | None = None) -> None:
        super().__init__(*parts)
        self.parameter = parameter


class ModelMismatchError(Refusal):
    """The model does not support the radio, the mounting, the timing or the gNB of a snapshot.

    `gnb` is the name of that snapshot's gNB, if it is known.
    """

    def __init__(self, *parts: MessagePart, gnb: str | None = None) -> None:
        super().__init__(*parts)
        self.gnb = gnb


class FitError(Refusal):
    """Readable data is insufficient or inconsistent, so a trajectory, a calibration or a model cannot be fitted."""


class _FileError(Refusal):
    """An error that concerns the file or directory `path`, which is None if no single one is known."""

    def __init__(self, *parts: MessagePart, path: Path | None = None) -> None:
        super().__init__(*parts)
        self.path = path


class RecordingError(_FileError):
    """The recording at `path` is unreadable or invalid, or does not hold exactly one source for the selection."""


class ModelFileError(_FileError):
    """The model file at `path` is missing, corrupt or from a newer release."""


class OutputError(_FileError):
    """The output cannot be written to `path`, or would replace a file that must be kept."""


@contextmanager
def attribute_errors_to_gnb(gnb: str) -> Iterator[None]:
    """Set `Refusal.gnb` to `gnb` for an error in the block, so that a caller can continue with the other gNBs."""
    try:
        yield
    except Refusal as error:
        error.gnb = gnb
        raise
