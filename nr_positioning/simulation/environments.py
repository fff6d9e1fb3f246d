"""The simulated buildings and the robot's routes in them.

Coordinates are in metres, in the frame of each building's first gNB. All dimensions and materials are assumed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.radio import Radio
from nr_positioning.simulation.dense_multipath import DenseMultipath
from nr_positioning.simulation.rays import draw_complex_normal
from nr_positioning.simulation.room import CONCRETE_PERMITTIVITY, METAL_PERMITTIVITY, Room
from nr_positioning.simulation.route import Waypoint
from nr_positioning.simulation.scenario import Environment

type Pose = tuple[float, float, float]  # x and y in metres, and the yaw in radians
type Point = tuple[float, float, float]

_AISLES_Y_M = (-6.0, -3.0, 0.0, 3.0, 6.0)
_RACKS_Y_M = (-7.5, -4.5, -1.5, 1.5, 4.5, 7.5)
_NEAR_CROSS_AISLE_X_M = 7.0  # between the gNB and the racks
_FAR_CROSS_AISLE_X_M = 19.5  # behind the racks
_DOCK_M = (7.0, 12.5)  # behind a steel door, without coverage


@dataclass(frozen=True)
class EnvironmentParameters:
    """The materials of the buildings, and the distributions of the random waypoints."""

    # Assumed: attenuation of the direct path inside an obstacle, and its limit for all obstacles together.
    pillar_loss_db_per_m: float = 50.0
    rack_loss_db_per_m: float = 8.0
    max_blockage_loss_db: float = 45
    # Assumed: `Room.specular_fraction` of the walls normal to x and y, and of floor and ceiling.
    specular_fractions: tuple[float, float, float] = (0.7, 0.7, 0.8)
    # Assumed: rms of `Room.scatterer_size_m`.
    rms_scatterer_size_m: float = 0.3
    # Assumed: with dense multipath, its number of rays and its reverberation time, and the factor by which the
    # furniture reduces `specular_fractions`.
    dense_ray_count: int = 200
    reverberation_time_s: float = 25e-9
    cluttered_specular_factor: float = 0.5
    # Assumed: in the room, the horizontal distance of a goal from the gNB, and the equally likely waits there.
    room_distance_limits_m: tuple[float, float] = (3, 13)
    room_waits_s: tuple[float, ...] = (0, 0, 2)
    # Assumed: in the warehouse, the position and duration of a pick, the picks per tour, and the wait at the dock.
    pick_x_limits_m: tuple[float, float] = (12, 17)
    pick_wait_s: float = 3
    picks_per_tour: int = 3
    dock_wait_s: float = 50
    # Assumed: in the large warehouse, the area, number and duration of the stops on the open floor.
    stop_x_limits_m: tuple[float, float] = (21, 30)
    stop_y_limits_m: tuple[float, float] = (-5, 8)
    stops_per_tour: int = 2
    stop_wait_s: float = 1


PARAMETERS = EnvironmentParameters()


@dataclass(frozen=True, eq=False)
class EnvironmentLayout:
    """A building's geometry, its gNBs and the robot's route. One gNB is at the origin."""

    gnb_height_m: float  # of all gNBs, above the floor
    room: Room
    obstacles_m: FloatArray  # [obstacles, 2, 3] the lower and the upper corner of each axis-aligned box
    loss_db_per_m: FloatArray  # [obstacles]
    generate_waypoints: Callable[[np.random.Generator, Radio], Iterator[Waypoint]]  # an endless route
    max_covered_y_m: float = np.inf  # the gNB receives only noise from a UE with a larger y
    origin_in_map: Pose | None = None  # None stands for the simulator's DEFAULT_GNB_IN_MAP
    gnbs: dict[str, Pose] = field(default_factory=dict)  # by name; empty if the gNB at the origin is the only one
    dense_multipath: DenseMultipath | None = None

    def add_dense_multipath(self, rng: np.random.Generator) -> Self:
        """Return a copy with dense multipath drawn from `rng`, and with weaker specular reflections."""
        reverberation_time_s = np.array([PARAMETERS.reverberation_time_s])
        dense_multipath = DenseMultipath.draw_random(rng, self.room, PARAMETERS.dense_ray_count, reverberation_time_s)
        room = replace(self.room, specular_fraction=PARAMETERS.cluttered_specular_factor * self.room.specular_fraction)
        return replace(self, room=room, dense_multipath=dense_multipath)

    def move_scatterers(self, rng: np.random.Generator, fraction: float) -> Self:
        """Return a copy in which `fraction` of the point scatterers have new positions, drawn from `rng`."""
        scatterer_m = self.room.scatterer_m.copy()
        moved_count = round(fraction * scatterer_m.shape[1])
        scatterer_m[:, :moved_count] = self.room.draw_positions(rng, moved_count)
        return replace(self, room=replace(self.room, scatterer_m=scatterer_m))

    def shift_origin(self, xy_m: FloatArray) -> Self:
        """Return a copy whose geometry is relative to `xy_m` [2], the position of another gNB."""
        offset_m = np.append(xy_m, 0)
        room = replace(
            self.room,
            lower_m=self.room.lower_m - offset_m,
            upper_m=self.room.upper_m - offset_m,
            scatterer_m=self.room.scatterer_m - offset_m,
        )
        dense_multipath = self.dense_multipath.shift_origin(offset_m) if self.dense_multipath else None
        return replace(self, room=room, obstacles_m=self.obstacles_m - offset_m, dense_multipath=dense_multipath)

    def is_free(self, xy_m: FloatArray) -> BoolArray:
        """Return whether each point of `xy_m` [..., 2] lies between the walls and outside the obstacles."""
        is_in_room = ((self.room.lower_m[0, :2] < xy_m) & (xy_m < self.room.upper_m[0, :2])).all(-1)
        points_m = xy_m[..., None, :]
        is_in_obstacle = ((self.obstacles_m[:, 0, :2] < points_m) & (points_m < self.obstacles_m[:, 1, :2])).all(-1)
        return np.asarray(is_in_room & ~is_in_obstacle.any(-1))

    def compute_blockage_loss_db(self, ue_m: FloatArray) -> FloatArray:
        """Compute the loss [snapshots] of the direct paths to `ue_m` [snapshots, 3] from their lengths in obstacles.

        This is the slab method: the point t `ue_m` is inside a box if t lies between its two faces on every axis.
        """
        face_fraction = self.obstacles_m / np.where(ue_m == 0, 1e-9, ue_m)[:, None, None]  # t at each face
        entry_fraction = face_fraction.min(2).max(-1).clip(0, 1)  # [snapshots, obstacles]
        exit_fraction = face_fraction.max(2).min(-1).clip(0, 1)
        length_inside_m = np.maximum(exit_fraction - entry_fraction, 0) * np.linalg.norm(ue_m, axis=1, keepdims=True)
        return np.asarray(np.minimum(length_inside_m @ self.loss_db_per_m, PARAMETERS.max_blockage_loss_db))


def build_layout(environment: Environment, rng: np.random.Generator) -> EnvironmentLayout:
    """Build the layout of `environment`, with scatterers drawn from `rng`."""
    if environment is Environment.ROOM:
        return EnvironmentLayout(
            gnb_height_m=2.5,
            room=_build_room(rng, (-0.5, -13, -2.5), (19, 15, 0.7), CONCRETE_PERMITTIVITY, scatterer_count=8),
            obstacles_m=np.array([[[8.5, 2.6, -2.5], [9.0, 3.1, 0.7]]]),
            loss_db_per_m=np.array([PARAMETERS.pillar_loss_db_per_m]),
            generate_waypoints=_generate_random_waypoints,
        )
    racks_m = np.array([[[9.0, y_m - 0.5, -6.0], [18.0, y_m + 0.5, -3.8]] for y_m in _RACKS_Y_M])
    rack_loss_db_per_m = np.full(len(racks_m), PARAMETERS.rack_loss_db_per_m)
    if environment is Environment.WAREHOUSE:
        return EnvironmentLayout(
            gnb_height_m=6.0,
            room=_build_room(rng, (-0.5, -10, -6), (22, 14, 1.5), METAL_PERMITTIVITY, scatterer_count=16),
            obstacles_m=racks_m,
            loss_db_per_m=rack_loss_db_per_m,
            generate_waypoints=_generate_picking_waypoints,
            max_covered_y_m=10.0,
        )
    return EnvironmentLayout(
        gnb_height_m=6.0,
        room=_build_room(rng, (-0.5, -10, -6), (31.5, 10, 1.5), METAL_PERMITTIVITY, scatterer_count=20),
        obstacles_m=racks_m,
        loss_db_per_m=rack_loss_db_per_m,
        generate_waypoints=_generate_transport_waypoints,
        origin_in_map=(0.5, 10.0, 0.0),
        gnbs={"west": (0.0, 0.0, 0.0), "south": (24.5, -9.5, np.pi / 2)},
    )


def _build_room(
    rng: np.random.Generator, lower_m: Point, upper_m: Point, wall_permittivity: float, scatterer_count: int
) -> Room:
    """Build a room between the corners `lower_m` and `upper_m`, with concrete floor and ceiling."""
    return Room(
        lower_m=np.array([lower_m]),
        upper_m=np.array([upper_m]),
        yaw_rad=np.zeros(1),
        permittivity=np.array([[wall_permittivity, wall_permittivity, CONCRETE_PERMITTIVITY]]),
        specular_fraction=np.array([PARAMETERS.specular_fractions]),
        scatterer_m=rng.uniform(lower_m, upper_m, (1, scatterer_count, 3)),
        scatterer_size_m=PARAMETERS.rms_scatterer_size_m * draw_complex_normal(rng, (1, scatterer_count)),
    )


def _generate_random_waypoints(rng: np.random.Generator, radio: Radio) -> Iterator[Waypoint]:
    """Yield a start on the boresight, and then random goals within the sector of `radio`."""
    yield Waypoint((4.0, 0.0))
    while True:
        azimuth_rad = rng.uniform(-1, 1) * radio.sector_half_width_rad
        distance_m = rng.uniform(*PARAMETERS.room_distance_limits_m)
        goal_m = (distance_m * np.cos(azimuth_rad), distance_m * np.sin(azimuth_rad))
        yield Waypoint(goal_m, wait_s=float(rng.choice(PARAMETERS.room_waits_s)))


def _generate_picking_waypoints(rng: np.random.Generator, _radio: Radio) -> Iterator[Waypoint]:
    """Yield tours that enter random aisles, leave each in reverse, and end with a wait at the dock."""
    yield Waypoint((_NEAR_CROSS_AISLE_X_M, 0.0))
    while True:
        for aisle_y_m in rng.choice(_AISLES_Y_M, PARAMETERS.picks_per_tour, replace=False):
            yield Waypoint((_NEAR_CROSS_AISLE_X_M, aisle_y_m))
            yield Waypoint((rng.uniform(*PARAMETERS.pick_x_limits_m), aisle_y_m), wait_s=PARAMETERS.pick_wait_s)
            yield Waypoint((_NEAR_CROSS_AISLE_X_M, aisle_y_m), is_reverse=True)
        yield Waypoint(_DOCK_M, wait_s=PARAMETERS.dock_wait_s)


def _generate_transport_waypoints(rng: np.random.Generator, _radio: Radio) -> Iterator[Waypoint]:
    """Yield tours through a random aisle to stops on the open floor, and back through a random aisle."""
    yield Waypoint((_NEAR_CROSS_AISLE_X_M, 0.0))
    while True:
        for outbound_y_m, return_y_m in rng.permutation(_AISLES_Y_M * 2).reshape(-1, 2):  # each aisle twice
            yield Waypoint((_NEAR_CROSS_AISLE_X_M, outbound_y_m))
            yield Waypoint((_FAR_CROSS_AISLE_X_M, outbound_y_m))
            for _ in range(PARAMETERS.stops_per_tour):
                goal_m = (rng.uniform(*PARAMETERS.stop_x_limits_m), rng.uniform(*PARAMETERS.stop_y_limits_m))
                yield Waypoint(goal_m, wait_s=PARAMETERS.stop_wait_s)
            yield Waypoint((_FAR_CROSS_AISLE_X_M, return_y_m))
            yield Waypoint((_NEAR_CROSS_AISLE_X_M, return_y_m))
