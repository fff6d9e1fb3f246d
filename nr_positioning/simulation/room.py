"""Ray tracing in a box-shaped room: the image source method, point scatterers, and diffraction at a blockage."""

from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.simulation.rays import Rays, draw_complex_normal, rotate_about_z

CONCRETE_PERMITTIVITY = 5.3  # Assumed: the relative permittivity of concrete, without its conductivity
METAL_PERMITTIVITY = 1000.0  # Assumed: large enough to reflect almost all power

# An image source has one code for each axis: not mirrored (0), mirrored in the lower surface (1), in the upper (2),
# in the lower and then the upper (3), or in the upper and then the lower (4).
# Assumed: only the images below are traced.
_WALL_CODES = [(1, 0), (2, 0), (0, 1), (0, 2), (2, 1), (2, 2)]  # x and y: the four walls and the two far corners
VERTICAL_IMAGE_SOURCE_COUNT = 5  # the first images: the direct path, and its reflections at floor and ceiling alone
_IMAGE_CODES = np.array(
    [(0, 0, z) for z in range(VERTICAL_IMAGE_SOURCE_COUNT)] + [(x, y, z) for x, y in _WALL_CODES for z in range(3)]
)
IMAGE_SOURCE_COUNT = len(_IMAGE_CODES)
NO_CEILING_REFLECTION_MASK = _IMAGE_CODES[:, 2] < 2  # [images] paths that never reach the ceiling
OVERHEAD_IMAGE_MASK = np.isin(_IMAGE_CODES[:, 2], (2, 3))  # [images] paths that arrive from the ceiling


@dataclass(frozen=True)
class ScatteringParameters:
    """The polarisation of point scatterers, and the distribution of the diffracting edges of a blockage."""

    # Assumed: the horizontal field that a scatterer radiates, relative to the vertical field.
    cross_polar_amplitude: float = 0.4
    # Assumed: number of edges that diffract power around a blockage.
    edge_count: int = 2
    # Assumed: limits of the blockage's position, as a fraction of the direct path's length.
    path_fraction_limits: tuple[float, float] = (0.15, 0.85)
    # Assumed: standard deviation of an edge's offset from the direct path, along x, y and z.
    edge_offset_std_m: tuple[float, float, float] = (0.5, 0.5, 0.2)
    # Assumed: limits of log10 of an edge's rms amplitude, relative to the unblocked direct path (-40 to -16 dB).
    log_edge_amplitude_limits: tuple[float, float] = (-2, -0.8)


PARAMETERS = ScatteringParameters()


@dataclass(frozen=True, eq=False)
class Room:
    """One room for all snapshots, or one for each. The gNB is at the origin."""

    lower_m: FloatArray  # [rooms, 3] back wall, right wall and floor, along the room's axes
    upper_m: FloatArray  # [rooms, 3] front wall, left wall and ceiling, along the room's axes
    yaw_rad: FloatArray  # [rooms] of the room's axes in the gNB frame
    permittivity: FloatArray  # [rooms, 3] relative permittivity of the two surfaces normal to each axis
    specular_fraction: FloatArray  # [rooms, 3] fraction of the reflected amplitude that is specular
    scatterer_m: FloatArray  # [rooms, scatterers, 3] positions of pillars, ducts and vehicles in the gNB frame
    scatterer_size_m: ComplexArray  # [rooms, scatterers] √(radar cross-section / 4π), with the scattering phase

    def draw_positions(self, rng: np.random.Generator, count: int) -> FloatArray:
        """Draw `count` positions uniformly in each room, [rooms, `count`, 3] in the gNB frame."""
        position_in_room_m = rng.uniform(self.lower_m[:, None], self.upper_m[:, None], (len(self.lower_m), count, 3))
        return rotate_about_z(position_in_room_m, self.yaw_rad[:, None])

    def trace_rays(
        self, rng: np.random.Generator, ue_m: FloatArray, blockage_loss_db: FloatArray, wavelength_m: float
    ) -> Rays:
        """Trace the rays from the UE positions `ue_m` [snapshots, 3] to the gNB.

        The rays are ordered: image sources, starting with the direct path; scatterers; diffracting edges.
        `blockage_loss_db` [snapshots] attenuates the direct path and its reflections at floor and ceiling alone.

        A path of length d has the phase -2π d / `wavelength_m`. An image source's amplitude is its reflection
        coefficient over d. A scatterer's is size / (d₁ d₂), by the bistatic radar equation, but at most 1 / (2 d)
        with d = d₁ + d₂.
        """
        snapshot_count = len(ue_m)
        image_m, reflection_coefficient = self._compute_image_sources(ue_m)
        image_distance_m = np.linalg.norm(image_m, axis=-1)
        image_amplitude = reflection_coefficient / image_distance_m
        image_amplitude[:, :VERTICAL_IMAGE_SOURCE_COUNT] *= 10 ** (-blockage_loss_db[:, None] / 20)

        edge_m, edge_size_m = _draw_diffracting_edges(rng, ue_m, blockage_loss_db)
        fixed_scatterer_m = np.broadcast_to(self.scatterer_m, (snapshot_count, *self.scatterer_m.shape[1:]))
        scatterer_m = np.hstack([fixed_scatterer_m, edge_m])
        size_m = np.hstack([self.scatterer_size_m * np.ones((snapshot_count, 1)), edge_size_m])
        gnb_distance_m = np.linalg.norm(scatterer_m, axis=-1)
        ue_distance_m = np.linalg.norm(scatterer_m - ue_m[:, None], axis=-1)
        scattered_length_m = gnb_distance_m + ue_distance_m
        # This lower limit on d₁ d₂ caps the amplitude at 1 / (2 d). The 1e-9 prevents 0 / 0 for a size of zero.
        min_product_m2 = abs(size_m) * scattered_length_m * 2 + 1e-9
        scattered_amplitude = size_m / np.maximum(gnb_distance_m * ue_distance_m, min_product_m2)

        direction = np.hstack([image_m / image_distance_m[..., None], scatterer_m / gnb_distance_m[..., None]])
        length_m = np.hstack([image_distance_m, scattered_length_m])
        phase_cycles = length_m / wavelength_m % 1  # without whole cycles, because the phasor is single precision
        propagation_phasor = compute_phasor(-2 * np.pi * phase_cycles)
        vertical_gain = np.hstack([image_amplitude, scattered_amplitude]) * propagation_phasor
        # Deriving the cross-polar phase from the scattering phase keeps it constant for each scatterer.
        scattering_phasor = size_m / (abs(size_m) + 1e-30)  # zero where the size is zero
        scattered_cross_polar = PARAMETERS.cross_polar_amplitude * scattering_phasor**2
        horizontal_gain = vertical_gain * np.hstack([np.zeros_like(image_amplitude), scattered_cross_polar])
        return Rays(np.stack([vertical_gain, horizontal_gain], -1), length_m / SPEED_OF_LIGHT_M_PER_S, direction)

    def _compute_image_sources(self, ue_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the images [snapshots, images, 3] of `ue_m`, and their reflection coefficients [snapshots, images].

        Each reflection at the angle of incidence θ contributes specular_fraction times Fresnel's (a - b) / (a + b)
        with b = √(ε - sin² θ). The field is vertical, so a = cos θ at a wall (TE), and a = ε cos θ at the floor and
        the ceiling (TM).
        """
        ue_in_room_m = rotate_about_z(ue_m, -self.yaw_rad)
        period_m = 2 * (self.upper_m - self.lower_m)
        coordinates_by_code = [
            ue_in_room_m,
            2 * self.lower_m - ue_in_room_m,
            2 * self.upper_m - ue_in_room_m,
            ue_in_room_m + period_m,
            ue_in_room_m - period_m,
        ]
        image_m = np.stack(coordinates_by_code, axis=1)[:, _IMAGE_CODES, np.arange(3)]

        cos_incidence = abs(image_m) / np.linalg.norm(image_m, axis=-1, keepdims=True)  # [snapshots, images, 3]
        permittivity = self.permittivity[:, None]
        is_transverse_magnetic = [False, False, True]
        incident_term = cos_incidence * np.where(is_transverse_magnetic, permittivity, 1)  # a
        refracted_term = np.sqrt(permittivity - 1 + cos_incidence**2)  # b
        fresnel_coefficient = (incident_term - refracted_term) / (incident_term + refracted_term)
        coefficient = fresnel_coefficient * self.specular_fraction[:, None]
        first_reflection = np.where(_IMAGE_CODES > 0, coefficient, 1)
        second_reflection = np.where(_IMAGE_CODES > 2, coefficient, 1)
        return rotate_about_z(image_m, self.yaw_rad[:, None]), (first_reflection * second_reflection).prod(-1)


def _draw_diffracting_edges(
    rng: np.random.Generator, ue_m: FloatArray, blockage_loss_db: FloatArray
) -> tuple[FloatArray, ComplexArray]:
    """Draw the edges of an obstacle between the gNB and `ue_m` [snapshots, 3], as point scatterers.

    Return their positions [snapshots, edges, 3] and their sizes [snapshots, edges], as in `Room`. The sizes are zero
    where `blockage_loss_db` [snapshots] is zero.
    """
    snapshot_count = len(ue_m)
    shape = (snapshot_count, PARAMETERS.edge_count)
    path_fraction = rng.uniform(*PARAMETERS.path_fraction_limits, (snapshot_count, 1))
    offset_m = rng.normal(size=(*shape, 3)) * np.array(PARAMETERS.edge_offset_std_m)
    edge_m = (ue_m * path_fraction)[:, None] + offset_m
    rms_amplitude = 10 ** rng.uniform(*PARAMETERS.log_edge_amplitude_limits, (snapshot_count, 1))
    relative_gain = draw_complex_normal(rng, shape) * np.where(blockage_loss_db[:, None] > 0, rms_amplitude, 0.0)
    # The size d₁ d₂ / d gives a scatterer the amplitude 1 / d of the direct path.
    range_m = np.linalg.norm(ue_m, axis=1, keepdims=True)
    return edge_m, np.asarray(relative_gain * range_m * (path_fraction * (1 - path_fraction)))
