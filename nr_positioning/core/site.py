"""The site configuration: how the gNBs are mounted, and where the antennas are on the robots."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.se2 import compose_poses, create_rotation_matrix, invert_pose, transform_points
from nr_positioning.core.snapshot import DEFAULT_GNB, Snapshot

# Larger heights are taken to be in the wrong unit. Both limits are assumed.
MAX_GNB_HEIGHT_M = 50.0
MAX_ANTENNA_HEIGHT_M = 12.0

# The standard deviations of a gNB's pose for which the site file states none.
TAPE_MEASURE_STD_M = 0.2  # Assumed: on each axis, including the transfer of the measurement to the map.
COMPASS_STD_RAD = math.radians(2.5)  # Assumed: a hand-held compass indoors.

_PERPENDICULAR_MATRIX = np.array([[0.0, 1.0, 0.0], [-1.0, 0.0, 0.0]])  # from the row (x, y) to (-y, x, 0)
_YAW_AXIS = np.array([0.0, 0.0, 1.0])
_POSITION_PROJECTION = np.diag([1.0, 1.0, 0.0])

MOUNTING_CACHE_SIZE = 256  # assumed
_get_cached_mounting = lru_cache(maxsize=MOUNTING_CACHE_SIZE)(Mounting)  # so that each computes its axes only once


@dataclass(frozen=True)
class Gnb:
    """The configuration of one gNB. None means unknown."""

    height_m: float | None = None  # of the array's centre, above the floor
    tilt_rad: float = 0.0  # as in `Mounting`
    roll_rad: float = 0.0  # as in `Mounting`
    pose_in_map: tuple[float, float, float] | None = None  # x, y, and the yaw of the boresight
    clock_offset_s: float = 0.0  # added to the gNB's stamps to give the robots' time
    delay_offset_s: float | None = None  # the measured delay minus the time of flight
    is_calibrated: bool = False  # the RF chains are known to have equal phases
    position_in_map: tuple[float, float] | None = None  # in place of `pose_in_map` if the yaw is unknown
    position_std_m: float = 0.0  # of x and of y in the map; zero means exact
    yaw_std_rad: float = 0.0  # likewise

    @property
    def clock_offset_ns(self) -> int:
        """`clock_offset_s` in nanoseconds."""
        return round(self.clock_offset_s * 1e9)

    def compute_pose_covariance(self, position_m: FloatArray) -> FloatArray:
        """Return the covariance, [..., 3, 3], that the error of `pose_in_map` adds to poses at `position_m`, [..., 2].

        Both are in the map. With (dx, dy) the offset from the gNB and j = (-dy, dx, 1), the result is

            position_std_m² diag(1, 1, 0) + yaw_std_rad² j jᵀ
        """
        assert self.pose_in_map is not None
        yaw_jacobian = (position_m - self.pose_in_map[:2]) @ _PERPENDICULAR_MATRIX + _YAW_AXIS
        rotation_covariance = self.yaw_std_rad**2 * yaw_jacobian[..., :, None] * yaw_jacobian[..., None, :]
        return np.asarray(self.position_std_m**2 * _POSITION_PROJECTION + rotation_covariance)

    @cached_property
    def rotation_in_map(self) -> FloatArray:
        """The matrix, [2, 2], that rotates from the gNB frame to the map. It needs `pose_in_map`."""
        assert self.pose_in_map is not None
        return create_rotation_matrix(self.pose_in_map[2])[:2, :2]


@dataclass(frozen=True)
class Robot:
    """The configuration of one robot and its UE's antenna."""

    antenna_height_m: float | None = None  # above the floor; None if unknown
    antenna_in_base: tuple[float, float] = (0.0, 0.0)  # x and y in metres
    namespace: str = ""  # the ROS namespace in which a fleet's node publishes this robot's fixes


@dataclass(frozen=True)
class Frames:
    """The names of the tf frames of REP 105."""

    map: str = "map"
    odom: str = "odom"
    base: str = "base_link"


@dataclass(frozen=True)
class Site:
    """The contents of a site file, in SI units."""

    gnbs: dict[str, Gnb] = field(default_factory=dict)  # by name, which is also the name of the gNB's level frame
    robot: Robot = Robot()  # for any UE that `fleet` does not list
    fleet: dict[str, Robot] = field(default_factory=dict)  # by UE id
    frames: Frames = Frames()

    @classmethod
    def from_ue_height(cls, ue_z_m: float, gnb: str = DEFAULT_GNB) -> Self:
        """Return a site with one level gNB named `gnb`, in whose frame the UE's antenna is at height `ue_z_m`.

        Only the difference of the two heights matters, so the lower of the gNB and the antenna gets a height of zero.
        """
        return cls({gnb: Gnb(height_m=max(-ue_z_m, 0.0))}, Robot(antenna_height_m=max(ue_z_m, 0.0)))

    def get_gnb(self, name: str) -> Gnb:
        """Return the gNB called `name`, or defaults if none is listed. Raise `Refusal` if only others are listed."""
        if self.gnbs and name not in self.gnbs:
            raise ConfigurationError(
                f"the CSI comes from gNB {name!r}, but the site file lists only {', '.join(self.gnbs)}: "
                "add that gNB, or rename one after the CSI's frame_id without '_array'"
            )
        return self.gnbs[name] if self.gnbs else Gnb()

    def get_robot(self, ue_id: str) -> Robot:
        """Return the fleet's robot with `ue_id`, or else the default robot."""
        return self.fleet.get(ue_id, self.robot)

    def get_mounting(self, gnb: str, ue_id: str = "") -> Mounting | None:
        """Return the mounting of `gnb` relative to the antenna of `ue_id`, or None unless both heights are known."""
        gnb_config = self.get_gnb(gnb)
        antenna_height_m = self.get_robot(ue_id).antenna_height_m
        if gnb_config.height_m is None or antenna_height_m is None:
            return None
        return _get_cached_mounting(antenna_height_m - gnb_config.height_m, gnb_config.tilt_rad, gnb_config.roll_rad)

    def configure_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with its stamp on the robots' clock, and with its mounting and delay offset."""
        gnb_config = self.get_gnb(snapshot.gnb)
        return replace(
            snapshot,
            stamp_ns=snapshot.stamp_ns + gnb_config.clock_offset_ns,
            mounting=self.get_mounting(snapshot.gnb, snapshot.ue_id),
            delay_offset_s=gnb_config.delay_offset_s,
        )

    def transform_fix_to_map(self, fix: Fix) -> Fix:
        """Return `fix` with x, y and their covariance in the map, including the uncertainty of its gNB's pose.

        The angle, the range and z stay relative to the gNB. Raise `ConfigurationError` if the gNB has no pose.
        """
        gnb = self.get_gnb(fix.gnb)
        if gnb.pose_in_map is None:
            raise ConfigurationError(
                f"positions in the map need the pose of {fix.gnb!r}: give its pose_in_map with x_m, y_m and yaw_deg in "
                "the site file, or use the site file that nr-positioning train writes"
            )
        rotation = gnb.rotation_in_map
        position_m = fix.position_m.astype(float)
        position_m[:2] = rotation @ position_m[:2] + gnb.pose_in_map[:2]
        pose_covariance = gnb.compute_pose_covariance(position_m[:2])
        covariance_m2 = rotation @ fix.covariance_m2 @ rotation.T + pose_covariance[:2, :2]
        return replace(fix, position_m=position_m, covariance_m2=covariance_m2)

    def compute_antenna_in_gnb(self, base_in_map: FloatArray, gnb: str, ue_id: str = "") -> FloatArray | None:
        """Return the antenna's position in the frame of `gnb`, [..., 2], for robot `ue_id` at `base_in_map`, [..., 3].

        Return None if the gNB's pose in the map is unknown.
        """
        gnb_in_map = self.get_gnb(gnb).pose_in_map
        if gnb_in_map is None:
            return None
        base_in_gnb = compose_poses(invert_pose(np.array(gnb_in_map)), base_in_map)
        return transform_points(base_in_gnb, np.array(self.get_robot(ue_id).antenna_in_base))
