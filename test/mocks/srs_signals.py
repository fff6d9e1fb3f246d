"""Received SRS symbols, computed from TS 38.211, 6.4.1.4. This shares no code with the estimator under test."""

import cmath
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

SUBCARRIER_SPACING_HZ = 30e3
CARRIER_HZ = 2.565e9
ANTENNA_SPACING_M = 299_792_458 / CARRIER_HZ / 2
START_NS = 1_790_000_000 * 10**9
BLOCKS_BY_BANDWIDTH_CONFIG = {0: 4, 2: 12, 6: 24, 12: 48, 25: 104, 63: 272}


@dataclass(frozen=True)
class SoundingUe:
    """A UE's SRS configuration and its channel: one path, or `channel`, [antennas, pilots], for port 0."""

    rnti: int = 0x4601
    angle_deg: float = 30.0
    delay_ns: float = 80.0
    amplitude: float = 1.0
    bandwidth_config: int = 12  # C_SRS
    first_block: int = 1
    comb: int = 4
    comb_offset: int = 0
    cyclic_shift: int = 0
    port_count: int = 1
    first_symbol: int = 13
    symbol_count: int = 1
    sequence_id: int = 41
    bandwidth_index: int = 0  # B_SRS; this and the next two are only reported, and do not change the signal
    hopping_index: int = 0  # b_hop
    sequence_hopping: int = 0
    channel: np.ndarray | None = None

    @property
    def block_count(self):
        return BLOCKS_BY_BANDWIDTH_CONFIG[self.bandwidth_config]

    @property
    def shift_count(self):
        return 8 if self.comb == 2 else 12

    def list_subcarriers(self, port=0):
        is_moved = self.port_count == 4 and port in (1, 3) and self.cyclic_shift >= self.shift_count / 2
        offset = (self.comb_offset + self.comb // 2) % self.comb if is_moved else self.comb_offset
        return 12 * self.first_block + offset + self.comb * np.arange(12 * self.block_count // self.comb)

    def compute_channel(self, resource_blocks, port=0, antenna_count=4):
        """Return the channel of `port`, [antennas, pilots]. Each further port is 25° further to the right."""
        if self.channel is not None and port == 0:
            return self.channel
        offset_hz = (self.list_subcarriers(port) - 6 * resource_blocks) * SUBCARRIER_SPACING_HZ
        steering = np.exp(1j * np.pi * np.sin(np.radians(self.angle_deg - 25 * port)) * np.arange(antenna_count))
        return self.amplitude * np.outer(steering, np.exp(-2j * np.pi * offset_hz * self.delay_ns * 1e-9))


@cache
def compute_base_sequence(length, group):
    prime = max(number for number in range(2, length) if all(number % divisor for divisor in range(2, number)))
    root = math.floor(prime * (group + 1) / 31 + 0.5)
    return np.array([cmath.exp(-1j * math.pi * root * (n % prime) * (n % prime + 1) / prime) for n in range(length)])


def compute_grid(ues, resource_blocks, antenna_count=4, noise_std=0.0, seed=0):
    """Return the received slot, [antennas, 14 symbols, subcarriers], with noise only in the SRS symbols."""
    grid = np.zeros((antenna_count, 14, 12 * resource_blocks), np.complex64)
    for ue in ues:
        for port in range(ue.port_count):
            subcarriers = ue.list_subcarriers(port)
            shift = ue.cyclic_shift + ue.shift_count * port / ue.port_count
            pilots = compute_base_sequence(len(subcarriers), ue.sequence_id % 30)
            pilots = pilots * np.exp(2j * np.pi * shift / ue.shift_count * np.arange(len(subcarriers)))
            received = pilots * ue.compute_channel(resource_blocks, port, antenna_count)
            for index in range(ue.symbol_count):
                grid[:, ue.first_symbol + index, subcarriers] += received * np.exp(0.3j * index)  # frequency offset
    rng = np.random.default_rng(seed)
    for symbol in sorted({ue.first_symbol + index for ue in ues for index in range(ue.symbol_count)}):
        noise = rng.normal(0, noise_std / math.sqrt(2), (antenna_count, 2 * grid.shape[2]))
        grid[:, symbol] += noise.view(complex)
    return grid


def create_cell_parameters(resource_blocks):
    return {
        "carrier_hz": CARRIER_HZ,
        "subcarrier_spacing_hz": SUBCARRIER_SPACING_HZ,
        "resource_blocks": resource_blocks,
        "antennas": 4,
        "antenna_spacing_m": ANTENNA_SPACING_M,
    }


def measure_path(snapshot):
    """Return the AoA in degrees and the delay in ns of the single path in `snapshot`, from its phase slopes."""
    csi = snapshot.csi.astype(complex)
    angle_deg = np.degrees(np.arcsin(np.angle(np.vdot(csi[:-1], csi[1:])) / np.pi))
    tone_spacing_hz = np.diff(snapshot.radio.frequency_hz).mean()
    return angle_deg, -np.angle(np.vdot(csi[:, :-1], csi[:, 1:])) / (2 * np.pi * tone_spacing_hz) * 1e9
