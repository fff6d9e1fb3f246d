"""A temporary file of snapshots, so that a capture is parsed and estimated only once."""

import os
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing


class SnapshotSpool:
    """Holds the CSI of snapshots in an unnamed file in `directory`, or in the system's temporary one if that is None.

    Their `stamps_ns` and `radios` stay in memory. The file is deleted with this object or its process.
    """

    def __init__(self, directory: Path | None) -> None:
        self.stamps_ns = array("q")
        self.radios: list[Radio] = []  # a stream reuses a few objects
        self._timing = Timing.UNKNOWN  # that of the cell, so the same for all snapshots
        self._file = TemporaryFile(dir=directory)  # noqa: SIM115 - the finalizer closes it
        weakref.finalize(self, self._file.close)

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Append `snapshot`, whose CSI must have the shape of its radio."""
        assert snapshot.radio and snapshot.csi.shape == snapshot.radio.shape
        self._file.write(np.ascontiguousarray(snapshot.csi, np.complex64).data)
        self.stamps_ns.append(snapshot.stamp_ns)
        self.radios.append(snapshot.radio)
        self._timing = snapshot.timing

    def read_snapshots(self, ue_id: str, gnb: str) -> Iterator[Snapshot]:
        """Yield the snapshots, labelled with `ue_id` and `gnb`. Several passes can be in progress at once."""
        self._file.flush()
        offset_bytes = 0
        for stamp_ns, radio in zip(self.stamps_ns, self.radios, strict=True):
            csi = np.empty(radio.shape, np.complex64)
            offset_bytes += os.preadv(self._file.fileno(), [csi.data], offset_bytes)
            yield Snapshot(stamp_ns, csi, radio, self._timing, ue_id, gnb)
