"""A slot's received resource grid, which stays in its file or shared memory until pilots are read from it."""

import os
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray
from nr_positioning.sources.drop_reasons import DropReason, OccasionDroppedError
from nr_positioning.sources.srs.resource import SrsResource


class ResourceGrid(NamedTuple):
    """The location of samples that are stored as [antennas, symbols, subcarriers, I and Q], from the lowest subcarrier.

    They are read and never mapped, since access to a mapping kills the process if its file has shrunk.
    """

    file_descriptor: int
    offset_bytes: int
    component_type: str  # the NumPy type of I and of Q
    shape: tuple[int, int, int]  # as stored, which can include padding
    symbols: range  # the slot's symbols that the first stored symbols hold

    def read_pilots(self, antennas: tuple[int, ...], symbols: range, subcarriers: range) -> ComplexArray:
        """Return the samples of `antennas` in the slot's `symbols` on `subcarriers`, [antennas, symbols, subcarriers].

        The antennas and subcarriers must lie within `shape`. Raise OccasionDroppedError if a symbol is not stored.
        """
        if symbols[0] not in self.symbols or symbols[-1] not in self.symbols:
            raise OccasionDroppedError(DropReason.MISSING_GRID)
        _, symbol_count, subcarrier_count = self.shape
        sample_bytes = 2 * np.dtype(self.component_type).itemsize
        size_bytes = len(symbols) * subcarrier_count * sample_bytes  # for each antenna
        blocks = []
        for antenna in antennas:
            first_sample = (antenna * symbol_count + symbols.start - self.symbols.start) * subcarrier_count
            blocks.append(os.pread(self.file_descriptor, size_bytes, self.offset_bytes + first_sample * sample_bytes))
        data = b"".join(blocks)
        if len(data) < len(antennas) * size_bytes:
            raise OccasionDroppedError(DropReason.MISSING_GRID)

        # One integer holds a sample's I and Q, so that only the pilots are copied and converted.
        samples = np.frombuffer(data, f"u{sample_bytes}").reshape(len(antennas), len(symbols), subcarrier_count)
        pilots = samples[..., subcarriers.start : subcarriers.stop : subcarriers.step].copy()
        return pilots.view(self.component_type).astype(np.float32, copy=False).view(np.complex64)


class SrsSlot(NamedTuple):
    """One cell's received symbols in one slot, and the SRS resources of all UEs that sound in it."""

    stamp_ns: int
    cell_id: int
    subcarrier_count: int  # of the carrier, according to the gNB
    grid: ResourceGrid | None  # None if it was not exported
    resources: tuple[tuple[int, SrsResource], ...]  # each with its UE's RNTI
