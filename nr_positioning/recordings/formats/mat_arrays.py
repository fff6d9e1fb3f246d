"""Reading the variables of a MATLAB .mat file (MAT-file level 5), which are held in memory."""

import math
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nr_positioning.core.errors import RecordingError
from nr_positioning.recordings.formats.npz_arrays import ArrayHeader
from nr_positioning.recordings.limits import check_compression_ratio

_MAGIC_BYTES = b"MATLAB 5.0"  # written by both -v6 and -v7
_OPAQUE_VARIABLE_NAME = "None"  # older SciPy's name for an object that only MATLAB can read, such as a string
_DOUBLE_BYTES = 8

# Specified by the MAT-file format: a file with one variable has a header of 128 bytes that ends with the byte order
# mark, and then a type, a size and the data.
_BYTE_ORDER_FIELD = slice(126, 128)
_SIZE_FIELD = slice(132, 136)


class MatArrayReader:
    """Loads the variables `requested_names` of the .mat file `path`. It has the interface of NpzArrayReader."""

    def __init__(self, path: Path, requested_names: Collection[str]) -> None:
        with path.open("rb") as file:
            if file.read(len(_MAGIC_BYTES)) != _MAGIC_BYTES:
                raise RecordingError(
                    f"{path} is not a .mat file of version 7 or 6 (7.3 and Octave's text format are not supported): "
                    "save it with save(FILE, '-v7'), in several files if csi takes over 2 GB",
                    path=path,
                )
            self._variables = _load_variables(path, file, requested_names)

        present_names = set(requested_names) & set(self._variables)
        if not present_names:
            raise RecordingError(
                f"{path} holds only {', '.join(self._variables) or 'a header'}: "
                "save each array as a separate variable, from a struct with save(FILE, '-struct', NAME)",
                path=path,
            )
        for name in present_names:
            value = self._variables[name]
            if type(value) is not np.ndarray or value.dtype.hasobject:
                raise RecordingError(
                    f"{path}: {name} is a string, cell or struct: save a plain array, and text in 'single quotes'",
                    path=path,
                )
        # MATLAB's empty array [] stands for an absent value.
        self.array_names = {name for name, value in self._variables.items() if value is None or value.size}

    def read_header(self, name: str) -> ArrayHeader:
        """Return the shape and dtype of the variable `name`."""
        return ArrayHeader(self._variables[name].shape, fortran_order=True, dtype=self._variables[name].dtype)

    def read_array(self, name: str) -> NDArray[Any]:
        """Return the variable `name` in C order."""
        return np.ascontiguousarray(self._variables[name])

    def iterate_rows(self, name: str) -> Iterator[NDArray[Any]]:
        """Yield the slices of the variable `name` along its first axis, in C order."""
        return map(np.ascontiguousarray, self._variables[name])


def _load_variables(path: Path, file: IO[bytes], requested_names: Collection[str]) -> dict[str, Any]:
    """Return the variables of `file`, opened from `path`, by name. Only `requested_names` have values.

    Any other variable, and an object that only MATLAB can read, can appear with the value None.
    """
    from scipy.io import matlab  # slow to import
    from scipy.io.matlab._mio5 import varmats_from_mat  # not yet public in the SciPy 1.11 of ROS 2 Jazzy

    variables: dict[str, Any] = {}
    try:
        for name, variable_file in varmats_from_mat(file):
            data = variable_file.getvalue()
            if _is_truncated(data):
                raise ValueError(f"{name} is truncated")
            if name == _OPAQUE_VARIABLE_NAME:
                # The object's first field holds its variable name.
                actual_name = matlab.loadmat(variable_file)[name].item(0)[0].decode()
                variables[actual_name] = None
            elif name in requested_names:
                try:
                    ((_, shape, _),) = matlab.whosmat(variable_file)
                except TypeError:  # SciPy 1.18 gives an opaque object its name, but it has no shape
                    shape = ()
                check_compression_ratio(f"{path}: {name}", len(data), _DOUBLE_BYTES * math.prod(shape))
                variables[name] = matlab.loadmat(variable_file)[name]
            elif name.isidentifier() and not name.startswith("_"):
                variables[name] = None
    except (matlab.MatReadError, OSError, zlib.error, ValueError, TypeError, IndexError) as error:
        raise RecordingError(f"{path} is cut short or damaged ({error}): copy or save it again", path=path) from None
    return variables


def _is_truncated(data: bytes) -> bool:
    """Return whether `data`, a .mat file with one variable, is shorter than its size field states."""
    is_little_endian = data[_BYTE_ORDER_FIELD] == b"IM"
    size_bytes = int.from_bytes(data[_SIZE_FIELD], "little" if is_little_endian else "big")
    return len(data) < _SIZE_FIELD.stop + size_bytes
