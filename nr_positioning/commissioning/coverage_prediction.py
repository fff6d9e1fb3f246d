"""Prediction of each gNB's visibility on an occupancy map, and of the tracker's error with a site model.

A gNB with line of sight (LOS) measures the direction cosine u and the range r of the antenna's position x. Odometry
averages out their white noise, so the errors that remain are those common to nearby fixes, with covariance R. The
information matrix of x is then Σ Hᵀ R⁻¹ H over those gNBs, with the Jacobian H = ∂(u, r)/∂x. If the timing gives no
ToA range, the reflections and the motion across bearings give a coarser one.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from nr_positioning.commissioning.occupancy_map import FREE, UNKNOWN, OccupancyMap
from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.messages import Setting
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.core.site import Site
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model import DEFAULT_MAX_RANGE_M

# Radii that contain 90% of a two-dimensional Gaussian, in standard deviations of its major axis.
P90_RADIUS_OF_LINE = 1.645  # Derived: the normal distribution's 95% quantile.
P90_RADIUS_OF_CIRCLE = 2.146  # Derived: √(-2 ln 0.1).
P90_RADIUS_EXPONENT = 2.5  # Fitted: interpolates between those two to 1%.
MIN_INFORMATION_PER_M2 = 1e-6  # Assumed: keeps the radius finite along an unobserved direction.


@dataclass(frozen=True)
class CoveragePredictionParameters:
    """The error model and the ray casting. `benchmarks.plan` compares the prediction with simulated tracking."""

    # The std of the correlated error of u. Assumed: mostly the frame's rotation after training without ground truth.
    direction_cosine_std: float = 0.009
    # The std of the correlated error of a ToA range. Assumed.
    toa_range_std_m: float = 0.05
    # The std of the horizontal distance without ToA. Assumed.
    distance_std_m: float = 0.1
    # The relative std of that distance, from the scale of the frame in which the site model was trained. Assumed.
    scale_std: float = 0.015
    # The resolution of the prediction. Assumed.
    resolution_m: float = 0.2
    # The most grid cells along one side; a larger map gets a coarser resolution. Assumed: bounds the run time.
    max_grid_size: int = 1000
    # How far a gNB can lie inside the wall or pillar that it is mounted on. Assumed: errors of tape and map.
    mounting_clearance_m: float = 0.5
    # The area up to which an obstacle is ignored. Assumed: the wave diffracts around anything smaller.
    min_obstacle_area_m2: float = 0.009
    # The shortest step along a ray, which is otherwise half a pixel. Assumed: bounds the memory.
    min_ray_step_m: float = 0.01
    # The interpolated occupancy above which a ray is blocked. Derived: below the 0.5 where two pixels' corners touch.
    occupancy_threshold: float = 0.4


COVERAGE_PREDICTION_PARAMETERS = CoveragePredictionParameters()


class Visibility(IntEnum):
    """The state of a grid cell with respect to one gNB."""

    NOT_FREE = 0
    OUT_OF_COVERAGE = 1  # outside the sector or the maximum range
    NLOS = 2
    LOS = 3


@dataclass(frozen=True, eq=False)
class CoveragePrediction:
    """The predicted visibility and error on the grid of `coarse_map`."""

    occupancy_map: OccupancyMap
    coarse_map: OccupancyMap  # `occupancy_map`, subsampled
    gnb_poses: dict[str, FloatArray]  # [3] each, in the map
    visibility: dict[str, IntArray]  # [rows, columns] of `Visibility` values, by gNB
    p90_m: FloatArray  # [rows, columns] position error; NaN where no gNB has LOS
    is_hidden_by_unknown: BoolArray  # [rows, columns] no gNB has LOS, but one would if unknown pixels were free
    exterior_area_m2: float  # the free space around the building, which is not counted as floor

    @property
    def free_area_m2(self) -> float:
        """Return the area of the free grid cells."""
        return float(self._free_cell_count * self.coarse_map.resolution_m**2)

    @property
    def _free_cell_count(self) -> int:
        """Return the number of free grid cells in `coarse_map`."""
        return int(np.count_nonzero(self.coarse_map.occupancy == FREE))

    @property
    def unenclosed_fraction(self) -> float:
        """The fraction of the free area that is outside the bounding box of all other pixels.

        It is 0 unless the map's whole border is free. A high value suggests that the space around the building is
        counted as floor, because an open door connects it to the interior.
        """
        is_outside = self.occupancy_map.occupancy == FREE
        free_count = np.count_nonzero(is_outside)
        boxes = ndimage.find_objects((self.occupancy_map.occupancy != FREE).astype(np.uint8))
        has_free_border = is_outside[[0, -1]].all() and is_outside[:, [0, -1]].all()
        if not (boxes and has_free_border):
            return 0.0
        is_outside[boxes[0]] = False
        return float(np.count_nonzero(is_outside) / free_count)

    def is_on_map(self, gnb: str) -> bool:
        """Return whether `gnb` lies within the map's extent, enlarged by the mounting clearance."""
        pixel = self.occupancy_map.convert_to_pixel(self.gnb_poses[gnb][:2])
        margin_pixels = COVERAGE_PREDICTION_PARAMETERS.mounting_clearance_m / self.occupancy_map.resolution_m
        is_after_start = pixel > -margin_pixels  # [2] for the row and the column
        is_before_end = pixel - margin_pixels < self.occupancy_map.occupancy.shape
        return bool((is_after_start & is_before_end).all())

    def compute_area_fraction(self, mask: BoolArray) -> float:
        """Compute the area of `mask`, [rows, columns], as a fraction of the free area."""
        return float(np.count_nonzero(mask) / max(self._free_cell_count, 1))


class _PlannedGnb(NamedTuple):
    """A gNB of the site file whose pose and height are known."""

    name: str
    pose: FloatArray  # [3] in the map
    mounting: Mounting
    height_m: float  # above the ground


def predict_coverage(
    occupancy_map: OccupancyMap, site: Site, timing: Timing, obstacle_height_m: float = math.inf, ue_id: str = ""
) -> CoveragePrediction:
    """Predict the coverage of `occupancy_map` by the gNBs of `site`, for the robot `ue_id` with `timing`.

    It assumes the default radio, and that all obstacles are opaque and `obstacle_height_m` high. Unknown pixels are
    obstacles, since walls that a mapper saw too rarely are saved as unknown.
    """
    gnbs = _list_planned_gnbs(site, ue_id)
    free_pixel_count = np.count_nonzero(occupancy_map.occupancy == FREE)
    front_positions_m = np.array([_find_front_position(occupancy_map, gnb.pose) for gnb in gnbs])
    occupancy_map = occupancy_map.exclude_exterior(front_positions_m)
    exterior_pixel_count = free_pixel_count - np.count_nonzero(occupancy_map.occupancy == FREE)
    optimistic_occupancy = np.where(occupancy_map.occupancy == UNKNOWN, np.uint8(FREE), occupancy_map.occupancy)
    optimistic_map = replace(occupancy_map, occupancy=optimistic_occupancy)

    coarse_map = _subsample_map(occupancy_map)
    is_free = coarse_map.occupancy == FREE
    positions_m = coarse_map.convert_to_position(np.argwhere(is_free).astype(float))
    radio = Radio.create_uniform()

    has_optimistic_los = np.zeros(len(positions_m), bool)
    information = np.zeros((len(positions_m), 2, 2))  # each inverse covariance, in 1/m² in the map frame
    visibility: dict[str, IntArray] = {}
    for gnb in gnbs:
        radio.check_mounting(gnb.mounting)
        positions_in_gnb_m = transform_points(invert_pose(gnb.pose), positions_m)
        is_in_coverage = _compute_coverage_mask(positions_in_gnb_m, gnb.mounting, radio)
        covered_positions_m = positions_in_gnb_m[is_in_coverage]
        is_los = is_in_coverage.copy()
        is_los[is_in_coverage] = ~_compute_blockage_mask(occupancy_map, gnb, covered_positions_m, obstacle_height_m)
        is_blocked_by_known = _compute_blockage_mask(optimistic_map, gnb, covered_positions_m, obstacle_height_m)
        has_optimistic_los[is_in_coverage] |= ~is_blocked_by_known

        yaw_only_pose = gnb.pose * [0, 0, 1]
        map_to_gnb = transform_points(yaw_only_pose, np.eye(2))  # [2, 2] rotation; its rows are the gNB's axes
        gnb_information = _compute_information(gnb.mounting, positions_in_gnb_m[is_los], timing)
        pose_covariance_m2 = _compute_pose_covariance(site, gnb.name, positions_m[is_los])
        information[is_los] += _add_covariance(map_to_gnb.T @ gnb_information @ map_to_gnb, pose_covariance_m2)
        visibility[gnb.name] = np.full(is_free.shape, Visibility.NOT_FREE, np.int8)
        visibility[gnb.name][is_free] = np.select(
            [is_los, is_in_coverage], [Visibility.LOS, Visibility.NLOS], Visibility.OUT_OF_COVERAGE
        )

    p90_m = np.full(is_free.shape, np.nan)
    p90_m[is_free] = compute_p90_radius(information)
    is_hidden_by_unknown = np.zeros_like(is_free)
    is_hidden_by_unknown[is_free] = has_optimistic_los & np.isnan(p90_m[is_free])
    return CoveragePrediction(
        occupancy_map,
        coarse_map,
        gnb_poses={gnb.name: gnb.pose for gnb in gnbs},
        visibility=visibility,
        p90_m=p90_m,
        is_hidden_by_unknown=is_hidden_by_unknown,
        exterior_area_m2=float(exterior_pixel_count * occupancy_map.resolution_m**2),
    )


def compute_p90_radius(information: FloatArray) -> FloatArray:
    """Compute the [n] radii that contain 90% of Gaussians with inverse covariances `information`, [n, 2, 2].

    With the major and minor standard deviations σ₁ and σ₂, r ≈ σ₁ (1.645 + 0.501 (σ₂ / σ₁)^2.5). That is accurate to
    1%, and exact for a line and a circle. The radius is NaN for a zero matrix.
    """
    is_observed = information.any(axis=(1, 2))
    eigenvalues = np.linalg.eigvalsh(information[is_observed]).clip(MIN_INFORMATION_PER_M2)  # ascending: 1/σ₁², 1/σ₂²
    major_std, minor_std = eigenvalues.T**-0.5
    roundness = (minor_std / major_std) ** P90_RADIUS_EXPONENT
    radius = np.full(len(information), np.nan)
    radius[is_observed] = major_std * (P90_RADIUS_OF_LINE + (P90_RADIUS_OF_CIRCLE - P90_RADIUS_OF_LINE) * roundness)
    return radius


def _subsample_map(occupancy_map: OccupancyMap) -> OccupancyMap:
    """Subsample `occupancy_map` to the prediction's resolution, with each grid cell centred on the pixel it copies."""
    parameters = COVERAGE_PREDICTION_PARAMETERS
    shape = occupancy_map.occupancy.shape
    stride = max(
        round(parameters.resolution_m / occupancy_map.resolution_m), math.ceil(max(shape) / parameters.max_grid_size)
    )
    first_pixel = np.minimum(stride // 2, np.array(shape) - 1)
    return OccupancyMap(
        occupancy_map.occupancy[first_pixel[0] :: stride, first_pixel[1] :: stride],
        resolution_m=stride * occupancy_map.resolution_m,
        origin=np.r_[occupancy_map.convert_to_position(first_pixel - stride / 2), occupancy_map.origin[2]],
    )


def _list_planned_gnbs(site: Site, ue_id: str) -> list[_PlannedGnb]:
    """List the gNBs of `site` with their mountings for `ue_id`. Raise `Refusal` if a height or a pose is missing."""
    if not site.gnbs:
        raise ConfigurationError("the site file lists no gNB: give each one's height_m and pose_in_map under gnbs")
    if ue_id and ue_id not in site.fleet:
        raise ConfigurationError(f"the site file's fleet has no UE {ue_id!r}: leave out ", Setting.UE_ID)
    gnbs = []
    for name, gnb in site.gnbs.items():
        if gnb.height_m is None or gnb.pose_in_map is None:
            raise ConfigurationError(
                f"the site file does not say where {name!r} is mounted: give its height_m and pose_in_map, with yaw_deg"
            )
        mounting = site.get_mounting(name, ue_id)
        if mounting is None:
            raise ConfigurationError(
                "the site file lacks robot.antenna_height_m: give it, or name a robot of the fleet with ",
                Setting.UE_ID,
                parameter="robot.antenna_height_m",
            )
        gnbs.append(_PlannedGnb(name, np.array(gnb.pose_in_map), mounting, gnb.height_m))
    return gnbs


def _compute_coverage_mask(positions_m: FloatArray, mounting: Mounting, radio: Radio) -> BoolArray:
    """Return which `positions_m`, [n, 2] in the gNB frame, are in range and in the sector of `radio` at `mounting`."""
    max_distance_m = math.sqrt(max(DEFAULT_MAX_RANGE_M**2 - mounting.ue_z_m**2, 0))  # horizontal
    is_in_front = positions_m[:, 0] > 0
    is_in_range = np.hypot(*positions_m.T) < max_distance_m
    mask = is_in_front & is_in_range
    angle_rad, _ = mounting.compute_angle_and_range(positions_m[mask])
    mask[mask] = abs(angle_rad) <= radio.sector_half_width_rad  # clears those outside the sector
    return np.asarray(mask)


def _compute_information(mounting: Mounting, positions_m: FloatArray, timing: Timing) -> FloatArray:
    """Compute Hᵀ R⁻¹ H, [n, 2, 2], at `positions_m`, [n, 2] in the frame of a gNB with `mounting`.

    H is the measurement Jacobian and R the noise covariance, so the result is an inverse covariance in 1/m². The rows
    of H are for the direction cosine u, for the horizontal distance and, unless `timing` is unknown, for the ToA range.
    """
    parameters = COVERAGE_PREDICTION_PARAMETERS
    _, jacobian = mounting.linearize_measurement(positions_m)
    u_gradient, _, range_gradient = jacobian.swapaxes(0, 1)  # each [n, 2]; the direction cosine v is unused
    distance_m = np.linalg.norm(positions_m, axis=1, keepdims=True)
    distance_std_m = np.hypot(parameters.distance_std_m, parameters.scale_std * distance_m)
    distance_gradient = positions_m / distance_m
    whitened_rows = [u_gradient / parameters.direction_cosine_std, distance_gradient / distance_std_m]
    if timing is not Timing.UNKNOWN:
        whitened_rows.append(range_gradient / parameters.toa_range_std_m)
    whitened_jacobian = np.stack(whitened_rows, axis=1)
    return np.asarray(whitened_jacobian.swapaxes(1, 2) @ whitened_jacobian)


def _compute_pose_covariance(site: Site, name: str, positions_m: FloatArray) -> FloatArray:
    """Return the covariance, [n, 2, 2], that the pose of the gNB `name` in `site` adds at `positions_m`, [n, 2].

    Training refines the yaws with the baseline to another gNB, whose direction is known to √(σ₁² + σ₂²) / length.
    """
    gnb = site.gnbs[name]
    yaw_std_rad = gnb.yaw_std_rad
    for other_gnb in site.gnbs.values():
        baseline_m = math.dist(np.array(gnb.pose_in_map)[:2], np.array(other_gnb.pose_in_map)[:2])
        if baseline_m > 0:
            yaw_std_rad = min(yaw_std_rad, math.hypot(gnb.position_std_m, other_gnb.position_std_m) / baseline_m)
    return replace(gnb, yaw_std_rad=yaw_std_rad).compute_pose_covariance(positions_m)[:, :2, :2]


def _add_covariance(information: FloatArray, covariance: FloatArray) -> FloatArray:
    """Return (`information`⁻¹ + `covariance`)⁻¹, all [n, 2, 2], in a form that allows either to be singular."""
    return np.asarray(np.linalg.solve(np.eye(2) + information @ covariance, information))


def _compute_blockage_mask(
    occupancy_map: OccupancyMap, gnb: _PlannedGnb, positions_m: FloatArray, obstacle_height_m: float
) -> BoolArray:
    """Return which `positions_m`, [n, 2] in the frame of `gnb`, are NLOS because of an obstacle in `occupancy_map`.

    An obstacle blocks only the part of the direct path that is below `obstacle_height_m`.
    """
    parameters = COVERAGE_PREDICTION_PARAMETERS
    ue_z_m = gnb.mounting.ue_z_m
    obstacle_top_z_m = obstacle_height_m - gnb.height_m  # relative to the gNB, as ue_z_m is
    if not len(positions_m) or obstacle_top_z_m <= min(ue_z_m, 0):
        return np.zeros(len(positions_m), bool)

    # Positions at nearly the same bearing use the same ray. Adjacent rays are at most half a grid cell apart.
    distance_m = np.linalg.norm(positions_m, axis=1)
    ray_length_m = float(distance_m.max()) + 2 * parameters.mounting_clearance_m
    bearing_step_rad = parameters.resolution_m / 2 / ray_length_m
    bearing_rad = np.arctan2(positions_m[:, 1], positions_m[:, 0])
    ray_bearing_in_steps, ray_index = np.unique(np.rint(bearing_rad / bearing_step_rad), return_inverse=True)
    step_m = max(occupancy_map.resolution_m / 2, parameters.min_ray_step_m)
    is_hit = _cast_rays(occupancy_map, gnb.pose, ray_bearing_in_steps * bearing_step_rad, ray_length_m, step_m)
    cumulative_hits = is_hit.cumsum(axis=1, dtype=np.int32)  # [rays, samples]; grows inside each obstacle

    # The direct path crosses the obstacles' height at `crossing_fraction` of the way from the gNB to the UE. Only the
    # part below that height can be blocked: from there to the UE if the UE is lower, or else from the gNB to there.
    nonzero_ue_z_m = ue_z_m or 1e-9  # avoids a division by zero for a horizontal path
    crossing_fraction = min(max(obstacle_top_z_m / nonzero_ue_z_m, 0), 1)
    start_fraction = crossing_fraction if ue_z_m < 0 else 0
    end_fraction = 1 if ue_z_m < 0 else crossing_fraction
    start_index = np.rint(start_fraction * distance_m / step_m).astype(int)
    end_index = np.rint(end_fraction * distance_m / step_m).astype(int)
    return np.asarray(cumulative_hits[ray_index, end_index] > cumulative_hits[ray_index, start_index])


def _find_front_position(occupancy_map: OccupancyMap, gnb_pose: FloatArray) -> FloatArray:
    """Find a position, [2] in the map frame, in the free space of `occupancy_map` into which `gnb_pose` faces.

    It is the middle of the first free interval of the boresight within the mounting clearance, or else the gNB's own.
    """
    distance_m = np.arange(0, COVERAGE_PREDICTION_PARAMETERS.mounting_clearance_m, occupancy_map.resolution_m / 2)
    positions_m = transform_points(gnb_pose, np.outer(distance_m, [1, 0]))
    labels, count = ndimage.label(occupancy_map.sample_occupancy(positions_m) == FREE)
    return np.asarray(positions_m[labels == 1].mean(axis=0)) if count else gnb_pose[:2]


def _cast_rays(
    occupancy_map: OccupancyMap, gnb_pose: FloatArray, bearings_rad: FloatArray, length_m: float, step_m: float
) -> BoolArray:
    """Return whether each sample of each ray lies in an obstacle of `occupancy_map`, [rays, samples].

    The rays start at `gnb_pose` with `bearings_rad` from its boresight, and have a sample every `step_m` up to
    `length_m`. Obstacles of up to `min_obstacle_area_m2` are ignored. Within `mounting_clearance_m`, each ray is bent
    to start in front of the gNB, so that a wall beside the gNB blocks it, but not the wall that the gNB is mounted on.
    """
    parameters = COVERAGE_PREDICTION_PARAMETERS
    gnb_pixel = occupancy_map.convert_to_pixel(gnb_pose[:2])
    length_pixels = length_m / occupancy_map.resolution_m
    local_map = occupancy_map.crop_pixels(gnb_pixel - length_pixels, gnb_pixel + length_pixels)
    labels, _ = ndimage.label(local_map.occupancy != FREE, structure=np.ones((3, 3)))
    is_large_obstacle = np.bincount(labels.ravel()) * local_map.resolution_m**2 > parameters.min_obstacle_area_m2
    is_large_obstacle[0] = False  # label 0 is the background

    directions = np.column_stack([np.cos(bearings_rad), np.sin(bearings_rad)])
    start_pixel = local_map.convert_to_pixel(gnb_pose[:2])
    pixels_per_m = local_map.convert_to_pixel(transform_points(gnb_pose, directions)) - start_pixel  # [rays, 2]
    distance_m = np.arange(0, length_m, step_m)
    sample_pixels = start_pixel[:, None, None] + pixels_per_m.T[..., None] * distance_m  # [2, rays, samples]
    front_offset_pixels = local_map.convert_to_pixel(_find_front_position(occupancy_map, gnb_pose)) - start_pixel
    sample_pixels += front_offset_pixels[:, None, None] * (1 - distance_m / parameters.mounting_clearance_m).clip(0)
    # Bilinear interpolation keeps a ray from passing between two pixels that touch at a corner.
    obstacle_image = is_large_obstacle[labels].astype(np.float32)
    occupancy = ndimage.map_coordinates(obstacle_image, sample_pixels, order=1, mode="grid-constant")
    return np.asarray(occupancy > parameters.occupancy_threshold)
