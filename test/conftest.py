"""Set-up for all tests, and their distribution over the processes of pytest-xdist."""

import gc
from functools import cache

import pytest

import nr_positioning  # noqa: F401  # turns ONNX Runtime's telemetry off before a test imports it

SLOW_DIRECTORIES = {"cli", "integrity", "localization", "training"}


def pytest_collection_modifyitems(items):
    """Assign `items` to their groups, and put the slow ones first, so that the processes end at the same time."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(select_group(item.path)))
    items.sort(key=lambda item: item.path.parent.name not in SLOW_DIRECTORIES)


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would scan all of PyTorch in each full pass."""
    gc.freeze()


@cache
def select_group(path):
    """Return the group of the test file `path`. A group runs in one process, where it shares fixtures and models."""
    return "monitored_sites" if "from monitored_sites import" in path.read_text(encoding="utf-8") else str(path)
