"""Random rooms for pretraining, one for each snapshot, and the rays in them.

In the parameter classes, `*_limits` bound a uniform distribution and `log_*` values are base-10 logarithms.
"""

from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.simulation.dense_multipath import DenseMultipath
from nr_positioning.simulation.rays import Rays, draw_complex_normal, draw_diffuse_rays, rotate_about_z
from nr_positioning.simulation.room import (
    CONCRETE_PERMITTIVITY,
    IMAGE_SOURCE_COUNT,
    METAL_PERMITTIVITY,
    NO_CEILING_REFLECTION_MASK,
    OVERHEAD_IMAGE_MASK,
    VERTICAL_IMAGE_SOURCE_COUNT,
    Room,
)


@dataclass(frozen=True)
class RandomRoomParameters:
    """The distribution of a kind of room. The defaults describe an office or a hall with an open floor."""

    # Assumed: this fraction of the rooms is rotated against the boresight, by up to this angle.
    rotation_probability: float = 0.5
    max_yaw_rad: float = np.pi / 4
    # Assumed: limits of the clearance in metres from the gNB and the UE to the back wall, right wall and floor.
    min_log_lower_clearance: tuple[float, float, float] = (-1, -0.2, -0.7)
    max_log_lower_clearance: tuple[float, float, float] = (1.2, 1.4, 0.2)
    # Assumed: the same for the front wall, left wall and ceiling.
    min_log_upper_clearance: tuple[float, float, float] = (-0.2, -0.2, -0.9)
    max_log_upper_clearance: tuple[float, float, float] = (1.5, 1.4, 0.7)
    # Assumed: probabilities that a rack replaces the side wall next to the UE, and the front wall.
    side_rack_probability: float = 0.0
    front_rack_probability: float = 0.0
    # Assumed: distance from the UE to such a rack.
    rack_clearance_limits_m: tuple[float, float] = (0.4, 2)
    # Assumed: height of the ceiling above the gNB. None keeps the clearance above.
    ceiling_limits_m: tuple[float, float] | None = None
    # Assumed: probability that the surfaces normal to x, y and z are metal.
    metal_probabilities: tuple[float, float, float] = (0.12, 0.12, 0.04)
    # Assumed: permittivity of the other surfaces, relative to that of concrete.
    permittivity_factor_limits: tuple[float, float] = (0.5, 1.5)
    # Assumed: see `Room.specular_fraction`.
    specular_fraction_limits: tuple[float, float] = (0.3, 1)
    # Assumed: number of point scatterers, and their rms size in metres.
    scatterer_count: int = 6
    log_scatterer_size_limits: tuple[float, float] = (-1.3, 0.3)

    # Assumed: attenuation of a blocked direct path.
    blockage_loss_limits_db: tuple[float, float] = (4, 60)
    # Assumed: each room's furniture obstructs a reflection with a probability up to this one, and with this gain.
    max_obstruction_probability: float = 0.5
    obstruction_gain_limits_db: tuple[float, float] = (-30, -5)
    # Assumed: probability that a blockage is so low that the paths from the ceiling pass over it.
    low_blockage_probability: float = 0.3
    # Assumed: probability that a low blockage also attenuates the wall reflections that do not reach the ceiling.
    wide_blockage_probability: float = 0.7
    # Assumed: amplitude factor that absorbers apply to all rays but the direct one. None means no absorbers.
    log_absorber_gain_limits: tuple[float, float] | None = None

    # Assumed: minimum, mode and maximum of the triangular distribution of the diffuse power over the other rays'.
    diffuse_power_db: tuple[float, float, float] = (-25, -14, 2)
    # Assumed: spreads of the diffuse rays, in seconds (8 to 63 ns) and in radians (0.2 to 2.5).
    log_delay_spread_limits: tuple[float, float] = (-8.1, -7.2)
    log_angular_spread_limits: tuple[float, float] = (-0.7, 0.4)

    # Assumed: power of the dense multipath over that of an unblocked direct path. None means no dense multipath.
    dense_power_limits_db: tuple[float, float] | None = None
    # Assumed: its number of rays, and its reverberation time in seconds (8 to 63 ns).
    dense_ray_count: int = 80
    log_reverberation_time_limits: tuple[float, float] = (-8.1, -7.2)


OPEN_ROOM = RandomRoomParameters()
# Assumed: racks act as metal walls close to the UE, under a ceiling that is often metal too.
RACKED_AISLE = RandomRoomParameters(
    min_log_lower_clearance=(-1, -0.4, -0.7),
    min_log_upper_clearance=(-0.4, -0.4, -0.9),
    side_rack_probability=0.5,
    front_rack_probability=0.3,
    ceiling_limits_m=(0.3, 5),
    metal_probabilities=(0.6, 0.6, 0.5),
    max_obstruction_probability=0.7,
    low_blockage_probability=0.65,
)
# Assumed: furniture and goods obstruct the walls, and scatter up to four times the power of the direct path.
CLUTTERED_ROOM = RandomRoomParameters(specular_fraction_limits=(0.15, 0.8), dense_power_limits_db=(-12, 6))
# Assumed: absorbers attenuate the reflections by 10 to 40 dB.
ANECHOIC_CHAMBER = RandomRoomParameters(log_absorber_gain_limits=(-2, -0.5), diffuse_power_db=(-45, -30, -15))


def draw_room_rays(
    rng: np.random.Generator,
    ue_m: FloatArray,
    is_blocked: BoolArray,
    parameters: RandomRoomParameters,
    wavelength_m: float,
) -> Rays:
    """Draw a room from `parameters` around each UE position in `ue_m` [snapshots, 3], and trace its rays.

    The first ray is the direct path, which is attenuated where `is_blocked` [snapshots]. Diffuse rays come last.
    """
    snapshot_count = len(ue_m)
    blockage_loss_db = np.where(is_blocked, rng.uniform(*parameters.blockage_loss_limits_db, snapshot_count), 0.0)
    rooms = draw_rooms(rng, ue_m, parameters)
    rays = rooms.trace_rays(rng, ue_m, blockage_loss_db, wavelength_m)

    gain = rays.gain.copy()
    gain[:, :IMAGE_SOURCE_COUNT] *= 10 ** (_draw_image_gain_db(rng, blockage_loss_db, parameters)[..., None] / 20)
    if parameters.log_absorber_gain_limits is not None:
        gain[:, 1:] *= 10 ** rng.uniform(*parameters.log_absorber_gain_limits, (snapshot_count, 1, 1))
    rays = replace(rays, gain=gain)

    diffuse_power = rays.total_power * 10 ** (rng.triangular(*parameters.diffuse_power_db, snapshot_count) / 10)
    delay_spread_s = 10 ** rng.uniform(*parameters.log_delay_spread_limits, snapshot_count)
    angular_spread_rad = 10 ** rng.uniform(*parameters.log_angular_spread_limits, snapshot_count)
    if parameters.dense_power_limits_db is not None:
        dense_power_db = rng.uniform(*parameters.dense_power_limits_db, snapshot_count)
        dense_power = 10 ** (dense_power_db / 10) / (ue_m**2).sum(1)
        reverberation_time_s = 10 ** rng.uniform(*parameters.log_reverberation_time_limits, snapshot_count)
        dense_multipath = DenseMultipath.draw_random(rng, rooms, parameters.dense_ray_count, reverberation_time_s)
        rays += dense_multipath.trace_rays(ue_m, dense_power, wavelength_m)
    return rays + draw_diffuse_rays(
        rng, diffuse_power, rays.delay_s[:, 0], rays.direction[:, 0], delay_spread_s, angular_spread_rad
    )


def _draw_image_gain_db(
    rng: np.random.Generator, blockage_loss_db: FloatArray, parameters: RandomRoomParameters
) -> FloatArray:
    """Draw the gain [snapshots, images] by which furniture and the shape of a blockage change each image source.

    `Room.trace_rays` has applied `blockage_loss_db` [snapshots] to all vertical image sources. A low blockage spares
    the paths from the ceiling, so their loss is cancelled here. If it is also wide, only those paths remain.
    """
    snapshot_count = len(blockage_loss_db)
    shape = (snapshot_count, IMAGE_SOURCE_COUNT)
    is_obstructed = rng.random(shape) < rng.uniform(0, parameters.max_obstruction_probability, (snapshot_count, 1))
    is_obstructed[:, 0] = False  # the direct path has its own loss
    gain_db = np.where(is_obstructed, rng.uniform(*parameters.obstruction_gain_limits_db, shape), 0.0)

    is_low = rng.random((snapshot_count, 1)) < parameters.low_blockage_probability
    is_wide = rng.random((snapshot_count, 1)) < parameters.wide_blockage_probability
    is_vertical = np.arange(IMAGE_SOURCE_COUNT) < VERTICAL_IMAGE_SOURCE_COUNT
    gain_db += np.where(is_low & is_vertical & OVERHEAD_IMAGE_MASK, blockage_loss_db[:, None], 0.0)
    gain_db -= np.where(is_low & is_wide & ~is_vertical & NO_CEILING_REFLECTION_MASK, blockage_loss_db[:, None], 0.0)
    return gain_db


def draw_rooms(rng: np.random.Generator, ue_m: FloatArray, parameters: RandomRoomParameters) -> Room:
    """Draw one room for each UE position in `ue_m` [snapshots, 3], which contains that position and the gNB."""
    room_count = len(ue_m)
    yaw_rad = rng.uniform(-parameters.max_yaw_rad, parameters.max_yaw_rad, room_count)
    yaw_rad = np.where(rng.random(room_count) < parameters.rotation_probability, yaw_rad, 0.0)
    lower_m, upper_m = _draw_room_bounds(rng, rotate_about_z(ue_m, -yaw_rad), parameters)

    # The two surfaces normal to each of the 3 axes share a material.
    is_metal = rng.random((room_count, 3)) < np.array(parameters.metal_probabilities)
    wall_permittivity = CONCRETE_PERMITTIVITY * rng.uniform(*parameters.permittivity_factor_limits, (room_count, 3))
    specular_fraction = rng.uniform(*parameters.specular_fraction_limits, (room_count, 3))
    empty_rooms = Room(
        lower_m=lower_m,
        upper_m=upper_m,
        yaw_rad=yaw_rad,
        permittivity=np.where(is_metal, METAL_PERMITTIVITY, wall_permittivity),
        specular_fraction=specular_fraction,
        scatterer_m=np.empty((room_count, 0, 3)),
        scatterer_size_m=np.empty((room_count, 0), complex),
    )
    scatterer_m = empty_rooms.draw_positions(rng, parameters.scatterer_count)
    relative_size = draw_complex_normal(rng, (room_count, parameters.scatterer_count))
    rms_size_m = 10 ** rng.uniform(*parameters.log_scatterer_size_limits, (room_count, 1))
    return replace(empty_rooms, scatterer_m=scatterer_m, scatterer_size_m=relative_size * rms_size_m)


def _draw_room_bounds(
    rng: np.random.Generator, ue_in_room_m: FloatArray, parameters: RandomRoomParameters
) -> tuple[FloatArray, FloatArray]:
    """Draw `Room.lower_m` and `Room.upper_m` around the origin and `ue_in_room_m` [rooms, 3], along the room's axes."""
    room_count = len(ue_in_room_m)
    shape = (room_count, 3)
    lower_clearance_m = 10 ** rng.uniform(parameters.min_log_lower_clearance, parameters.max_log_lower_clearance, shape)
    upper_clearance_m = 10 ** rng.uniform(parameters.min_log_upper_clearance, parameters.max_log_upper_clearance, shape)
    lower_m = np.minimum(ue_in_room_m, 0) - lower_clearance_m
    upper_m = np.maximum(ue_in_room_m, 0) + upper_clearance_m

    # A side rack forms an aisle that leads away from the gNB.
    ue_x_m, ue_y_m, _ = ue_in_room_m.T
    has_side_rack = rng.random(room_count) < parameters.side_rack_probability
    rack_clearance_m = rng.uniform(*parameters.rack_clearance_limits_m, room_count)
    upper_m[:, 1] = np.where(has_side_rack & (ue_y_m > 0), ue_y_m + rack_clearance_m, upper_m[:, 1])
    lower_m[:, 1] = np.where(has_side_rack & (ue_y_m < 0), ue_y_m - rack_clearance_m, lower_m[:, 1])
    # Reversing the order gives each room an independent clearance without a second draw.
    has_front_rack = rng.random(room_count) < parameters.front_rack_probability
    upper_m[:, 0] = np.where(has_front_rack, np.maximum(ue_x_m, 0) + rack_clearance_m[::-1], upper_m[:, 0])
    if parameters.ceiling_limits_m is not None:
        upper_m[:, 2] = rng.uniform(*parameters.ceiling_limits_m, room_count)
    return lower_m, upper_m
