"""The SRS resource: the symbols, subcarriers and sequence on which a UE sounds the channel (TS 38.211, 6.4.1.4)."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import ComplexArray
from nr_positioning.sources.cell import SUBCARRIERS_PER_RESOURCE_BLOCK
from nr_positioning.sources.drop_reasons import DropReason

# These values are specified by TS 38.211. The combs and the counts of ports and symbols are the supported subset.
SYMBOLS_PER_SLOT = 14
SEQUENCE_GROUP_COUNT = 30
MIN_SEQUENCE_LENGTH = 36  # shorter sequences are not Zadoff-Chu sequences
CYCLIC_SHIFT_COUNT_BY_COMB = {2: 8, 4: 12}
PORT_COUNTS = (1, 2, 4)
SYMBOL_COUNTS = (1, 2, 4)
# The SRS bandwidth in resource blocks for B_SRS = 0, indexed by C_SRS (table 6.4.1.4.3-1).
FULL_BANDWIDTH_BLOCKS = (
    *(4, 8, 12, 16, 16, 20, 24, 24, 28, 32, 36, 40, 48, 48, 52, 56),
    *(60, 64, 72, 72, 76, 80, 88, 96, 96, 104, 112, 120, 120, 120, 128, 128),
    *(128, 132, 136, 144, 144, 144, 144, 152, 160, 160, 160, 168, 176, 184, 192, 192),
    *(192, 192, 208, 216, 224, 240, 240, 240, 240, 256, 256, 256, 264, 272, 272, 272),
)


class SrsPort(NamedTuple):
    """The pilots of one of a UE's antenna ports."""

    subcarriers: range  # counted from the carrier's lowest
    cyclic_shift: int


@dataclass(frozen=True)
class SrsResource:
    """One UE's SRS configuration in one slot, as a gNB reports it. `find_defect` validates it."""

    symbols: range  # counted from the slot's first
    # The resource blocks, counted from the carrier's lowest. If `bandwidth_index` is above 0, those that the SRS can
    # occupy.
    blocks: range
    comb: int
    comb_offset: int
    sequence_id: int
    cyclic_shift: int = 0
    port_count: int = 1
    bandwidth_index: int = 0  # B_SRS
    has_frequency_hopping: bool = False
    has_sequence_hopping: bool = False  # of the group, or of the sequence within it

    @property
    def sequence_group(self) -> int:
        """The sequence group u."""
        return self.sequence_id % SEQUENCE_GROUP_COUNT

    @property
    def has_valid_layout(self) -> bool:
        """Whether the comb, the cyclic shift and the counts of ports, symbols and resource blocks are possible."""
        return (
            self.comb in CYCLIC_SHIFT_COUNT_BY_COMB
            and 0 <= self.comb_offset < self.comb
            and 0 <= self.cyclic_shift < CYCLIC_SHIFT_COUNT_BY_COMB[self.comb]
            and self.port_count in PORT_COUNTS
            and len(self.symbols) in SYMBOL_COUNTS
            and 0 <= self.symbols.start < self.symbols.stop <= SYMBOLS_PER_SLOT
            and 0 <= self.blocks.start < self.blocks.stop
        )

    def find_defect(self) -> DropReason | None:
        """Return why the pilots of this resource cannot be computed, or None if they can."""
        if self.has_frequency_hopping:
            return DropReason.FREQUENCY_HOPPING
        if self.has_sequence_hopping:
            return DropReason.SEQUENCE_HOPPING
        if self.bandwidth_index:
            return DropReason.PARTIAL_BANDWIDTH
        if not self.has_valid_layout:
            return DropReason.INVALID_RESOURCE
        if len(self.list_ports()[0].subcarriers) < MIN_SEQUENCE_LENGTH:
            return DropReason.SHORT_SEQUENCE
        return None

    def list_ports(self) -> list[SrsPort]:
        """Return the pilots of each port. The layout must be valid.

        With C cyclic shifts and P ports, port p has the shift (`cyclic_shift` + C p / P) mod C. With four ports and a
        `cyclic_shift` of at least C / 2, ports 1 and 3 move by half the comb.
        """
        shift_count = CYCLIC_SHIFT_COUNT_BY_COMB[self.comb]
        has_two_combs = self.port_count == 4 and self.cyclic_shift >= shift_count // 2
        band_start = SUBCARRIERS_PER_RESOURCE_BLOCK * self.blocks.start
        band_stop = SUBCARRIERS_PER_RESOURCE_BLOCK * self.blocks.stop
        ports = []
        for port in range(self.port_count):
            comb_offset = self.comb_offset
            if has_two_combs and port % 2:
                comb_offset = (comb_offset + self.comb // 2) % self.comb
            cyclic_shift = (self.cyclic_shift + shift_count * port // self.port_count) % shift_count
            ports.append(SrsPort(range(band_start + comb_offset, band_stop, self.comb), cyclic_shift))
        return ports


@lru_cache(maxsize=256)
def generate_sequence(length: int, group: int, cyclic_shift: int, comb: int) -> ComplexArray:
    """Return the pilots, [`length`], of sequence `group` u with `cyclic_shift` c, one of the C shifts of `comb`.

        r(n) = exp(-j π q m (m + 1) / N) exp(j 2π c n / C),    m = n mod N,    q = ⌊N (u + 1) / 31 + 1/2⌋

    N is the largest prime below `length`, which must be at least MIN_SEQUENCE_LENGTH (TS 38.211, 5.2.2.1).
    """
    prime = next(filter(_is_prime, range(length - 1, 1, -1)))
    root = math.floor(prime * (group + 1) / (SEQUENCE_GROUP_COUNT + 1) + 1 / 2)
    index = np.arange(length)
    wrapped_index = index % prime
    base_cycles = -(root * wrapped_index * (wrapped_index + 1) % (2 * prime)) / (2 * prime)
    shift_cycles = cyclic_shift * index / CYCLIC_SHIFT_COUNT_BY_COMB[comb]
    return np.asarray(np.exp(2j * np.pi * (base_cycles + shift_cycles)), np.complex64)


def _is_prime(number: int) -> bool:
    """Check whether `number`, which is at least 2, is prime."""
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
