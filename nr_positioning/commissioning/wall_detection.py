"""Detection of the straight walls of an occupancy map, with a Hough transform of the border of its free space."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nr_positioning.commissioning.occupancy_map import FREE, OccupancyMap
from nr_positioning.core.array_types import ComplexArray, IntArray
from nr_positioning.localization.smoother.walls import Wall


@dataclass(frozen=True)
class WallDetectionParameters:
    """Settings of `detect_walls`."""

    min_length_m: float = 5.0  # Assumed: longer than a car or a stack of pallets, which move.
    max_gap_m: float = 3.0  # A longer gap ends a wall. Assumed: a door, or a pallet's shadow in the lidar scan.
    half_width_m: float = 0.1  # Of the band around a line whose pixels belong to it. Assumed: a SLAM map's distortion.
    max_normal_error_rad: float = math.radians(30)  # Of a pixel's normal. Assumed: the effect of pixel noise.
    normal_filter_std_pixels: float = 3.0  # Of the Gaussian derivative that gives those normals. Assumed.
    # The angles of the Hough grid. Derived: a step of 0.5° moves the ends of a 20 m wall by 0.09 m, which is within
    # `half_width_m`.
    angle_count: int = 720
    refinement_round_count: int = 3  # Of pixel selection and line fit. Assumed.
    max_line_count: int = 200  # Hough peaks that are tested, highest first. Assumed: bounds the run time.


PARAMETERS = WallDetectionParameters()


def detect_walls(occupancy_map: OccupancyMap) -> list[Wall]:
    """Return the straight boundaries of the free space in `occupancy_map`, in the map frame.

    Each pixel of such a boundary votes for the lines through it that are nearly parallel to the boundary. The line with
    the most votes is refined and split at its gaps, and its pixels' votes are removed before the next one is taken.
    """
    position_m, normal = _find_boundary_pixels(occupancy_map)
    if not len(position_m):
        return []
    half_width_m = max(PARAMETERS.half_width_m, occupancy_map.resolution_m)
    min_pixel_count = PARAMETERS.min_length_m / occupancy_map.resolution_m / math.sqrt(2)  # as on a diagonal
    vote_indices, distance_count = _compute_vote_indices(position_m - position_m.mean(), normal, 2 * half_width_m)
    votes = np.bincount(vote_indices.ravel())
    is_unused = np.ones(len(position_m), bool)

    walls = []
    for _ in range(PARAMETERS.max_line_count):
        peak_index = int(votes.argmax())
        if votes[peak_index] < min_pixel_count / 2:  # a wall can straddle two distance bins
            break
        has_voted = is_unused & (vote_indices == peak_index).any(1)
        line_normal = np.exp(2j * np.pi * (peak_index // distance_count) / PARAMETERS.angle_count)
        is_parallel = is_unused & (abs(np.angle(normal / line_normal)) < PARAMETERS.max_normal_error_rad)
        is_on_line = has_voted
        for _ in range(PARAMETERS.refinement_round_count):
            line = _fit_wall(position_m[is_on_line], line_normal)
            is_on_line = has_voted | (is_parallel & (abs(line.convert_to_wall_frame(position_m).real) < half_width_m))

        line_position_m = position_m[is_on_line]
        along_m = line.convert_to_wall_frame(line_position_m).imag
        order = along_m.argsort()
        gap_indices = np.flatnonzero(np.diff(along_m[order]) > PARAMETERS.max_gap_m) + 1
        pieces = [piece for piece in np.split(line_position_m[order], gap_indices) if len(piece) >= min_pixel_count]
        walls += [_fit_wall(piece, line_normal) for piece in pieces]
        votes -= np.bincount(vote_indices[is_on_line].ravel(), minlength=len(votes))
        is_unused &= ~is_on_line
    return [wall for wall in walls if wall.length_m >= PARAMETERS.min_length_m]


def _find_boundary_pixels(occupancy_map: OccupancyMap) -> tuple[ComplexArray, ComplexArray]:
    """Return the positions of the pixels that border the free space, and their unit normals towards it.

    Unknown pixels count too, since a wall that the mapper saw too rarely is saved as unknown. Both results
    are [pixels] complex numbers x + jy in the map frame.
    """
    is_free = occupancy_map.occupancy == FREE
    is_boundary = ~is_free & ndimage.binary_dilation(is_free)
    free_image = is_free.astype(np.float32)
    row_gradient, column_gradient = (
        ndimage.gaussian_filter(free_image, PARAMETERS.normal_filter_std_pixels, order, mode="constant")[is_boundary]
        for order in ((1, 0), (0, 1))
    )
    normal_angle_rad = np.arctan2(row_gradient, column_gradient) + occupancy_map.origin[2]
    position_m = occupancy_map.convert_to_position(np.argwhere(is_boundary).astype(float)) @ [1, 1j]
    return np.asarray(position_m, complex), np.exp(1j * normal_angle_rad)


def _compute_vote_indices(position_m: ComplexArray, normal: ComplexArray, bin_m: float) -> tuple[IntArray, int]:
    """Return the flat Hough bins, [pixels, angles], of the lines through `position_m` with nearly its `normal`.

    The Hough grid is [angle_count, distances], with distance bins of `bin_m`. The second result is their number.
    """
    step_rad = 2 * np.pi / PARAMETERS.angle_count
    max_shift = round(PARAMETERS.max_normal_error_rad / step_rad)
    nearest_angle_index = np.rint(np.angle(normal) / step_rad).astype(int)
    angle_index = (nearest_angle_index[:, None] + np.arange(-max_shift, max_shift + 1)) % PARAMETERS.angle_count
    distance_m = (position_m[:, None] * np.exp(-1j * step_rad * angle_index)).real
    distance_index = ((distance_m - distance_m.min()) / bin_m).astype(int)
    distance_count = int(distance_index.max()) + 1
    return angle_index * distance_count + distance_index, distance_count


def _fit_wall(position_m: ComplexArray, approximate_normal: complex) -> Wall:
    """Fit a wall to `position_m`, [n], by total least squares. It faces the side of `approximate_normal`.

    Positions and directions are complex numbers x + jy. The principal axis of positions p has the angle
    arg(Σ (p - mean(p))²) / 2. The wall spans their projections on that axis.
    """
    centroid_m = position_m.mean()
    direction = np.exp(0.5j * np.angle(((position_m - centroid_m) ** 2).sum()))
    normal = 1j * direction * math.copysign(1, (1j * direction / approximate_normal).real)
    along_m = ((position_m - centroid_m) / normal).imag
    centre_m = centroid_m + 1j * normal * (along_m.min() + along_m.max()) / 2
    return Wall(complex(centre_m), complex(normal), float(np.ptp(along_m)))
