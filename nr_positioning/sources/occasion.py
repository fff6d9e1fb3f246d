"""The SRS occasion: one transmission of a UE's sounding reference signal, as every source reports it."""

from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import ComplexArray
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.sources.drop_reasons import DropReason


@dataclass(frozen=True)
class SrsOccasion:
    """The channel estimate of one SRS transmission."""

    rnti: int
    snapshot: Snapshot  # without a UE id
    is_too_weak: bool = False  # the CSI is unusable, because noise or rounding errors could pass for a path

    @property
    def stamp_ns(self) -> int:
        """The time of the transmission, on the gNB's clock."""
        return self.snapshot.stamp_ns


@dataclass(frozen=True)
class DroppedOccasion:
    """An SRS transmission that gives no channel estimate, but shows that its RNTI is in use."""

    rnti: int
    stamp_ns: int
    reason: DropReason


type Occasion = SrsOccasion | DroppedOccasion


def average_symbols(symbols: ComplexArray) -> ComplexArray:
    """Average `symbols`, [antennas, symbols, pilots], to [antennas, pilots], after aligning their phases.

    The result is mean(xₛ exp(j θₛ)) with θₛ = arg(xₛᴴ x₀). The phase θₛ is common to all antennas. It removes the UE's
    frequency offset, which could make the symbols cancel.
    """
    if symbols.shape[1] == 1:
        return symbols[:, 0]
    correlation = (symbols[:, :1] * symbols.conj()).sum(axis=(0, 2))  # xₛᴴ x₀, [symbols]
    phase_rotation = np.exp(1j * np.angle(correlation))
    return np.asarray((symbols * phase_rotation[:, None]).mean(axis=1), np.complex64)
