"""The array manifold: how a real array and its RF chains deviate from the ideal response of their geometry."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import Radio

DIRECTION_GRID_SIZE = 801  # specified by the model format; odd, so that the boresight is a grid point
MIN_GRID_RADIUS = 1e-9  # Assumed: prevents a division by zero along v for a linear array.


def create_direction_grid(radio: Radio) -> FloatArray:
    """Return the values of u and of v, [2, directions], that span the unambiguous directions of `radio`."""
    return np.outer(radio.max_unambiguous_uv, np.linspace(-1, 1, DIRECTION_GRID_SIZE))


def find_direction_grid_index(radio: Radio, direction: FloatArray) -> IntArray:
    """Return the indices, [..., 2], of the points nearest to `direction` (u, v), [..., 2], in the grid of `radio`.

    A direction cosine outside the grid wraps around, as a grating lobe does.
    """
    period = 2 * np.maximum(radio.max_unambiguous_uv, MIN_GRID_RADIUS)
    grid_fraction = (direction / period + 0.5) % 1
    return np.asarray(np.rint(grid_fraction * (DIRECTION_GRID_SIZE - 1)), int)


@dataclass(frozen=True, eq=False)
class ArrayCalibration:
    """The measured response of one array, with antennas in `Radio.antenna_order`.

    At frequency f from the centre of a band of width B, the antenna at electrical position k responds to (u, v) with

        exp(j (k·(u, v) + chain_phase - 2π f chain_delay + phase_slope(u) f / B))
            × azimuth_gain_error(u) × elevation_gain_error(v)
    """

    chain_phase_rad: FloatArray  # [antennas] can change when the gNB restarts
    chain_delay_s: FloatArray  # [antennas] can change when the gNB restarts
    azimuth_gain_error: ComplexArray  # [directions, antennas] by u
    elevation_gain_error: ComplexArray  # [directions, antennas] by v
    phase_slope_rad: FloatArray  # [directions, antennas] by u, across the whole band: -2π B times a group delay
    delay_offset_s: float = 0.0  # common to all RF chains

    @classmethod
    def create_ideal(cls, radio: Radio) -> Self:
        """Return the calibration of an error-free array with the antennas of `radio`."""
        antenna_count = radio.shape[0]
        unit_gain = np.ones((DIRECTION_GRID_SIZE, antenna_count), np.complex64)
        return cls(
            chain_phase_rad=np.zeros(antenna_count),
            chain_delay_s=np.zeros(antenna_count),
            azimuth_gain_error=unit_gain,
            elevation_gain_error=unit_gain,
            phase_slope_rad=np.zeros(unit_gain.shape),
        )

    def compute_chain_response(self, offset_hz: FloatArray) -> ComplexArray:
        """Return the RF chains' response, [antennas, frequencies], at `offset_hz` from the centre of the band."""
        return compute_phasor(self.chain_phase_rad[:, None] - 2 * np.pi * np.outer(self.chain_delay_s, offset_hz))

    def compute_manifold_tables(self, radio: Radio) -> ComplexArray:
        """Return the factors a_u(u) and a_v(v), [2, directions, antennas], of the response of the array of `radio`.

        Their product is the response at the centre of the band, without the RF chains.
        """
        position_rad = radio.electrical_position_rad[radio.antenna_order].T  # [2, antennas]
        ideal_response = compute_phasor(create_direction_grid(radio)[..., None] * position_rad[:, None])
        return np.asarray(ideal_response * [self.azimuth_gain_error, self.elevation_gain_error], np.complex64)
