"""The decorators for kernels, the numerical loops that Numba compiles, and for the subroutines that they call.

The compiler does not vectorize loops over complex values. The long loops therefore work on float32 I and Q values,
either interleaved (a view of a complex64 array) or in separate rows, which is up to seven times faster.
"""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
from numba.extending import register_jitable

# Without the fast-math flags nnan and ninf, so that NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz", "afn"}, "error_model": "numpy"}

_subroutines: set[Callable[..., Any]] = set()


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` at its first call, and cache the machine code on disk if a cache directory is writable.

    The cache is invalidated when the function's own file changes, or a file from which that imports a subroutine. The
    function may use constants, functions and NamedTuples of those files only. The cache also refers to NamedTuple
    classes by name: after renaming one, delete `__pycache__`. Passing or returning a NamedTuple costs about 1 µs more
    than its separate fields.
    """
    source_paths = sorted(_find_subroutine_sources(function))
    if source_paths:  # Numba checks only the function's own file, but it names the cache files after `__qualname__`
        function.__qualname__ += f"_{zlib.crc32(b''.join(path.read_bytes() for path in source_paths)):08x}"
    # Numba caches beside `co_filename`. With colcon's --symlink-install, the checkout and the install share one cache.
    function.__code__ = function.__code__.replace(co_filename=str(Path(function.__code__.co_filename).resolve()))
    compile_function = partial(numba.njit, function, no_cfunc_wrapper=True, **_OPTIONS)
    try:
        return cast(Function, compile_function(cache=True))
    except RuntimeError:  # Numba can write neither to NUMBA_CACHE_DIR, nor beside the source, nor to the user's cache
        return cast(Function, compile_function(cache=False))


def compile_subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Let the kernels of any file call `function`, which is compiled into them. A call from Python interprets it.

    A subroutine compiles faster than a kernel, because it needs no conversion of Python's arguments.
    """
    _subroutines.add(function)
    return register_jitable(**_OPTIONS)(function)


def _find_subroutine_sources(function: Callable[..., Any]) -> set[Path]:
    """Return the files from which the module of `function` imports subroutines, directly or indirectly."""
    source_paths = set()
    for value in function.__globals__.values():
        if isinstance(value, FunctionType) and value in _subroutines and value.__module__ != function.__module__:
            source_paths |= {Path(value.__code__.co_filename), *_find_subroutine_sources(value)}
    return source_paths
