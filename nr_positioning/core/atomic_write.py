"""Output that replaces its destination only when it is complete and on the disk."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

TEMPORARY_DIRECTORY_PREFIX = "nr-positioning-unfinished-"  # not hidden, since a killed process leaves it behind


@contextmanager
def write_atomically(output_path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `output_path` if the block succeeds.

    The block must close its files. After a crash or a power cut, `output_path` has either the previous or the complete
    new content. Missing parent directories are created. A device or a pipe, such as /dev/stdout, is written directly.
    The unfinished output of a killed process is removed by the next write to the same directory.
    """
    if output_path.is_char_device() or output_path.is_fifo():
        yield output_path
        return
    output_path = output_path.resolve()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_directories(output_path.parent)
    # A rename is atomic only within one file system, so the temporary directory is beside the destination.
    with (
        TemporaryDirectory(prefix=TEMPORARY_DIRECTORY_PREFIX, dir=output_path.parent) as temporary_directory,
        _open_descriptor(Path(temporary_directory)) as descriptor,
    ):
        with suppress(OSError):  # NFS cannot lock a directory, and then none is removed as abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        content_directory = Path(temporary_directory, "content")
        content_directory.mkdir()  # shows that the lock was taken, even if the block is killed before it writes
        temporary_path = content_directory / output_path.name
        yield temporary_path
        for path in content_directory.rglob("*"):
            _sync_to_disk(path)  # otherwise the rename can reach the disk before the content
        temporary_path.replace(output_path)
    _sync_to_disk(output_path.parent)  # makes the rename durable


def _remove_abandoned_directories(parent: Path) -> None:
    """Remove the temporary directories in `parent` that no process has locked. An empty one can be about to be."""
    for directory in parent.glob(f"{TEMPORARY_DIRECTORY_PREFIX}*"):
        with suppress(OSError), _open_descriptor(directory) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if any(directory.iterdir()):
                shutil.rmtree(directory)


def _sync_to_disk(path: Path) -> None:
    """Call fsync on the file or directory `path`."""
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    """Yield a read-only descriptor of the file or directory `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
