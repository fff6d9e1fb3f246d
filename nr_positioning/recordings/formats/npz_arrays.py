"""Reading the arrays of an .npz. Each header is validated before the data is read, and nothing is unpickled."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from nr_positioning.core.errors import RecordingError
from nr_positioning.recordings.limits import MIB, check_compression_ratio

_BLOCK_BYTES = 16 * MIB  # The part of a Fortran-ordered array that is in memory at once. Assumed.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    OSError,
    SyntaxError,  # an .npy header is a Python literal
    TokenError,
)


@dataclass(frozen=True)
class ArrayHeader:
    """The fields of an .npy header."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]

    @property
    def size_bytes(self) -> int:
        """The uncompressed size of the array's data."""
        return math.prod(self.shape) * self.dtype.itemsize


class NpzArrayReader:
    """Reads the arrays of the .npz `path` on demand, and raises a Refusal if it is corrupt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_errors(), zipfile.ZipFile(path) as archive:
            self.array_names = {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}

    def read_header(self, name: str) -> ArrayHeader:
        """Return the header of the array `name` without reading its data."""
        with self._open_array(name) as (header, _):
            return header

    def read_array(self, name: str) -> NDArray[Any]:
        """Return the whole array `name`. The caller must first check its size with `read_header`."""
        with self._open_array(name) as (header, file):
            values = np.frombuffer(file.read(header.size_bytes), header.dtype)
            return values.reshape(header.shape, order="F" if header.fortran_order else "C")

    def iterate_rows(self, name: str) -> Iterator[NDArray[Any]]:
        """Yield the slices of the array `name` along its first axis, in constant memory."""
        with self._open_array(name) as (header, file):
            if header.fortran_order:
                yield from _iterate_fortran_rows(header, file)
                return
            row_count, *row_shape = header.shape
            row_bytes = math.prod(row_shape) * header.dtype.itemsize
            for _ in range(row_count):
                yield np.frombuffer(file.read(row_bytes), header.dtype).reshape(row_shape)

    @contextmanager
    def _open_array(self, name: str) -> Iterator[tuple[ArrayHeader, IO[bytes]]]:
        """Yield the validated header of the array `name`, and a stream that is positioned at its data."""
        with self._translate_errors(), zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as file:
            member = archive.getinfo(f"{name}.npy")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("its compression is not NumPy's")
            check_compression_ratio(f"{self.path}: {name}", member.compress_size, member.file_size)
            if npy.read_magic(file) != (1, 0):  # NumPy writes later versions only for structured dtypes
                raise ValueError(f"{name} is not a plain array")
            header = ArrayHeader(*npy.read_array_header_1_0(file))
            if header.dtype.hasobject:
                raise RecordingError(
                    f"{self.path}: {name} holds Python objects, which are not read: save a plain array", path=self.path
                )
            if min(header.shape, default=0) < 0 or header.size_bytes != member.file_size - file.tell():
                raise ValueError(f"{name} does not have the size of its shape {header.shape}")
            yield header, file

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the exceptions that a corrupt file causes to a Refusal."""
        try:
            yield
        except _CORRUPTION_ERRORS as error:
            raise RecordingError(
                f"{self.path} is cut short or damaged ({error}): copy or save it again", path=self.path
            ) from None


def _iterate_fortran_rows(header: ArrayHeader, file: IO[bytes]) -> Iterator[NDArray[Any]]:
    """Yield the slices along the first axis of the Fortran-ordered array in `file`, which `header` describes.

    Arrays from MATLAB have this order. The first index varies fastest, so each block of rows needs one seek per
    column. The data is therefore decompressed to a temporary file first.
    """
    row_count, *row_shape = header.shape
    rows_per_block = max(_BLOCK_BYTES * row_count // header.size_bytes, 1)
    with TemporaryFile() as seekable_file:
        shutil.copyfileobj(file, seekable_file)
        for start_row in range(0, row_count, rows_per_block):
            block_row_count = min(rows_per_block, row_count - start_row)
            block = np.empty((math.prod(row_shape), block_row_count), header.dtype)  # [columns, rows]
            for column_index, column_bytes in enumerate(block.view(np.uint8)):
                seekable_file.seek((column_index * row_count + start_row) * header.dtype.itemsize)
                seekable_file.readinto(column_bytes.data)
            yield from (np.ascontiguousarray(row.reshape(row_shape, order="F")) for row in block.T)
