"""The correction for the changes of an array since its site model was trained."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import Radio
from nr_positioning.core.se2 import transform_points, wrap_angle
from nr_positioning.estimation.frontend.array_calibration import (
    ArrayCalibration,
    create_direction_grid,
    find_direction_grid_index,
)
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands

# The limits of `is_negligible`. Assumed: about the errors of a fit to the multipath of one short route segment.
MAX_NEGLIGIBLE_PHASE_RAD = 0.12  # peak to peak over the chains
MAX_NEGLIGIBLE_DELAY_BINS = 0.08  # a bin is 1 / bandwidth
MAX_NEGLIGIBLE_YAW_RAD = 0.015

PHASOR_CACHE_SIZE = 16  # pairs of a correction and a tone list. Assumed.


@dataclass(frozen=True, eq=False)
class CalibrationCorrection:
    """The changes against the trained calibration, for any tone list. Antennas are in `Radio.antenna_order`."""

    chain_phase_rad: FloatArray  # [antennas] the phase that each RF chain has gained
    chain_delay_s: FloatArray  # [antennas] the delay that each has gained, about their mean
    delay_offset_s: float = 0.0  # the delay that all have gained
    yaw_offset_rad: float = 0.0  # the gNB's rotation about the vertical, anticlockwise

    @classmethod
    def create_identity(cls, radio: Radio) -> Self:
        """Return the correction that changes nothing, for the antennas of `radio`."""
        antenna_count = radio.shape[0]
        return cls(np.zeros(antenna_count), np.zeros(antenna_count))

    def __str__(self) -> str:
        phases = ", ".join(f"{phase_deg:+.0f}°" for phase_deg in np.degrees(self._relative_phase_rad))
        delays = ", ".join(f"{delay_s * 1e9:+.1f}" for delay_s in self.chain_delay_s + self.delay_offset_s)
        return f"chain phases {phases}; delays {delays} ns; gNB rotated by {math.degrees(self.yaw_offset_rad):+.1f}°"

    @property
    def _relative_phase_rad(self) -> FloatArray:
        """[antennas] the chain phases against the first chain's, since a common phase has no effect."""
        return wrap_angle(self.chain_phase_rad - self.chain_phase_rad[0])

    def is_negligible(self, radio: Radio) -> bool:
        """Return whether this correction is within the error of its own estimate, at the bandwidth of `radio`."""
        delay_bins = (np.ptp(self.chain_delay_s) + abs(self.delay_offset_s)) * radio.bandwidth_hz
        return bool(
            np.ptp(self._relative_phase_rad) < MAX_NEGLIGIBLE_PHASE_RAD
            and delay_bins < MAX_NEGLIGIBLE_DELAY_BINS
            and abs(self.yaw_offset_rad) < MAX_NEGLIGIBLE_YAW_RAD
        )

    def add_phase_gradient(self, radio: Radio, shift_uv: FloatArray) -> Self:
        """Return this correction with a linear phase gradient across `radio` added to its chain phases.

        Uncorrected, that gradient adds `shift_uv`, [2], to the direction cosines (u, v) of every path.
        """
        gradient_rad = radio.electrical_position_rad[radio.antenna_order] @ shift_uv
        return replace(self, chain_phase_rad=self.chain_phase_rad + gradient_rad)

    def correct_subbands(self, front_end: SubbandExtractor, subbands: Subbands) -> Subbands:
        """Return `subbands` of `front_end` as the RF chains would have measured them during training.

        H(f) ← H(f) exp(j (2π f chain_delay - chain_phase)), and the common delay is subtracted from the coarse delay.
        The yaw offset is not applied here, but to the manifold: see `apply_yaw_offset`.
        """
        return replace(
            subbands,
            csi=subbands.csi * _compute_correction_phasors(self, front_end),
            coarse_delay_s=subbands.coarse_delay_s - self.delay_offset_s,
        )

    def apply_yaw_offset(
        self, calibration: ArrayCalibration, radio: Radio, mounting: Mounting, ground_range_m: float
    ) -> ArrayCalibration:
        """Return `calibration` with the manifold of the rotated `radio`, indexed by directions before the rotation.

        For each u of the direction grid, place a UE with `mounting` at `ground_range_m`, and store the response that
        the rotated array has to that UE. Fixes then stay in the frame of the training run. The result is exact at
        `ground_range_m`, and at other ranges within about a tenth of the yaw offset.
        """
        trained_u = create_direction_grid(radio)[0]
        slant_range_m = np.array(math.hypot(ground_range_m, mounting.ue_z_m))
        position_m = mounting.compute_position(np.arcsin(trained_u), slant_range_m)
        rotated_position_m = transform_points(np.array([0, 0, -self.yaw_offset_rad]), position_m)
        shift_uv = (mounting.predict_measurement(rotated_position_m) - mounting.predict_measurement(position_m))[:, :2]

        rotated_uv = np.column_stack([trained_u, np.zeros_like(trained_u)]) + shift_uv
        grid_index = find_direction_grid_index(radio, rotated_uv)[:, 0]
        shift_response = radio.to_canonical_order().compute_steering_vector(shift_uv)
        return replace(
            calibration,
            azimuth_gain_error=calibration.azimuth_gain_error[grid_index] * shift_response,
            phase_slope_rad=calibration.phase_slope_rad[grid_index],
        )

    def apply_chain_correction(self, calibration: ArrayCalibration) -> ArrayCalibration:
        """Return `calibration` with this correction's chain phases, chain delays and common delay added."""
        return replace(
            calibration,
            chain_phase_rad=calibration.chain_phase_rad + self.chain_phase_rad,
            chain_delay_s=calibration.chain_delay_s + self.chain_delay_s,
            delay_offset_s=calibration.delay_offset_s + self.delay_offset_s,
        )


@lru_cache(maxsize=PHASOR_CACHE_SIZE)
def _compute_correction_phasors(correction: CalibrationCorrection, front_end: SubbandExtractor) -> ComplexArray:
    """Return the inverse chain response of `correction` at the sub-bands of `front_end`, [antennas, subbands]."""
    delay_phase_rad = 2 * np.pi * np.outer(correction.chain_delay_s, front_end.subband_offset_hz)
    return compute_phasor(delay_phase_rad - correction.chain_phase_rad[:, None])
