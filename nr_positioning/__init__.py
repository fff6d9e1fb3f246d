"""Indoor positioning from the channel estimates of one 5G base station."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nr_positioning.core.errors import Refusal
    from nr_positioning.core.fix import Fix
    from nr_positioning.core.snapshot import Snapshot
    from nr_positioning.estimation.locator import Locator
    from nr_positioning.recordings.reader import read_snapshots

# ONNX Runtime sends usage events and a device ID to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"  # as in package.xml, which a pip installation does not include
__all__ = ["Fix", "Locator", "Refusal", "Snapshot", "read_snapshots"]
_MODULE_BY_NAME = {
    "Fix": "core.fix",
    "Locator": "estimation.locator",
    "Refusal": "core.errors",
    "Snapshot": "core.snapshot",
    "read_snapshots": "recordings.reader",
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that a node loads only the libraries it needs, after limiting their threads."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
