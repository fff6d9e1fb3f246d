"""Dense multipath: so many weak reflections, off furniture and goods, that no radio resolves them.

The power decays exponentially with the delay, as in the room electromagnetics of Andersen et al. (IEEE Antennas and
Propagation Magazine 49(2), 2007). As in the COST 2100 channel model, each ray has a fixed first and last scatterer, so
that its delay, phase and direction are spatially consistent: the same position always has the same channel.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.simulation import rays
from nr_positioning.simulation.rays import Rays, draw_complex_normal
from nr_positioning.simulation.room import Room

SINGLE_BOUNCE_PROBABILITY = 0.5  # Assumed: of a ray whose first scatterer is also its last


@dataclass(frozen=True, eq=False)
class DenseMultipath:
    """The fixed scatterers of one room for all snapshots, or of one room for each. The gNB is at the origin."""

    first_scatterer_m: FloatArray  # [rooms, rays, 3] where each ray arrives from the UE
    last_scatterer_m: FloatArray  # [rooms, rays, 3] where it leaves for the gNB
    gain: ComplexArray  # [rooms, rays, 2] of the vertical and the horizontal field, with about unit mean power
    reverberation_time_s: FloatArray  # [rooms] the delay over which the power falls to 1/e

    @classmethod
    def draw_random(
        cls, rng: np.random.Generator, room: Room, ray_count: int, reverberation_time_s: FloatArray
    ) -> Self:
        """Draw `ray_count` rays whose scatterers are uniform in each `room`, with `reverberation_time_s` [rooms]."""
        first_scatterer_m = room.draw_positions(rng, ray_count)
        shape = first_scatterer_m.shape[:2]
        is_single_bounce = rng.random((*shape, 1)) < SINGLE_BOUNCE_PROBABILITY
        last_scatterer_m = np.where(is_single_bounce, first_scatterer_m, room.draw_positions(rng, ray_count))
        gain = draw_complex_normal(rng, (*shape, 2)) * np.array(rays.PARAMETERS.diffuse_polarisation_amplitudes)
        return cls(first_scatterer_m, last_scatterer_m, gain, reverberation_time_s)

    def shift_origin(self, origin_m: FloatArray) -> Self:
        """Return a copy whose scatterers are relative to `origin_m` [3], the position of another gNB."""
        return replace(
            self, first_scatterer_m=self.first_scatterer_m - origin_m, last_scatterer_m=self.last_scatterer_m - origin_m
        )

    def trace_rays(self, ue_m: FloatArray, power: FloatArray, wavelength_m: float) -> Rays:
        """Trace the rays from the UE positions `ue_m` [snapshots, 3], with the mean total `power` [snapshots].

        A ray of length d has the phase -2π d / `wavelength_m`, and a mean power proportional to exp(-d / (c T)), where
        T is `reverberation_time_s`.
        """
        gnb_distance_m = np.linalg.norm(self.last_scatterer_m, axis=-1)
        link_length_m = np.linalg.norm(self.last_scatterer_m - self.first_scatterer_m, axis=-1)
        ue_distance_m = np.linalg.norm(self.first_scatterer_m - ue_m[:, None], axis=-1)
        length_m = ue_distance_m + link_length_m + gnb_distance_m
        delay_s = length_m / SPEED_OF_LIGHT_M_PER_S

        power_fraction = softmax(-delay_s / self.reverberation_time_s[:, None], axis=1)
        phase_cycles = length_m / wavelength_m % 1  # without whole cycles, because the phasor is single precision
        amplitude = np.sqrt(power[:, None] * power_fraction) * compute_phasor(-2 * np.pi * phase_cycles)
        direction = np.broadcast_to(self.last_scatterer_m / gnb_distance_m[..., None], (*delay_s.shape, 3))
        return Rays(self.gain * amplitude[..., None], delay_s, direction)
