"""The subroutines that kernels share, against NumPy, and the invalidation of their callers' cache."""

import importlib
import sys

import numpy as np
import pytest

from nr_positioning.core.kernel_math import find_max_index, partition_at_median, partition_at_rank

SUBROUTINE_MODULE = """
from nr_positioning.core.jit import compile_subroutine
{imports}

@compile_subroutine
def {name}():
    return {expression}
"""

KERNEL_MODULE = """
from nr_positioning.core.jit import compile_kernel
from outer_module import get_outer_value

@compile_kernel
def get_value():
    return get_outer_value()
"""


@pytest.fixture(params=[1, 3, 1000], ids=["equal_values", "many_ties", "few_ties"])
def arrays(request):
    """Return float32 arrays of 1 to 40 elements, drawn from as many distinct values as the parameter says."""
    generator = np.random.default_rng(0)
    return [generator.integers(request.param, size=length).astype(np.float32) / 7 for length in range(1, 41)]


def test_max_index_equals_argmax(arrays):
    assert [find_max_index(values) for values in arrays] == [values.argmax() for values in arrays]


def test_median_equals_numpy_median(arrays):
    expected = [np.median(values) for values in arrays]

    assert [partition_at_median(values) for values in arrays] == pytest.approx(expected)


def test_partition_returns_order_statistic(arrays):
    for values in arrays:
        assert [partition_at_rank(values.copy(), rank) for rank in range(len(values))] == sorted(values)


def test_cached_kernel_follows_change_of_indirectly_imported_subroutine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "kernel_module.py").write_text(KERNEL_MODULE)
    outer_source = SUBROUTINE_MODULE.format(
        imports="from inner_module import get_inner_value", name="get_outer_value", expression="get_inner_value()"
    )
    (tmp_path / "outer_module.py").write_text(outer_source)

    results = []
    for value in (1, 1, 2):
        inner_source = SUBROUTINE_MODULE.format(imports="", name="get_inner_value", expression=value)
        (tmp_path / "inner_module.py").write_text(inner_source)
        importlib.invalidate_caches()
        kernel = importlib.import_module("kernel_module").get_value
        results.append((kernel(), bool(kernel.stats.cache_hits)))
        for name in ("kernel_module", "outer_module", "inner_module"):
            del sys.modules[name]

    assert results == [(1, False), (1, True), (2, False)]
