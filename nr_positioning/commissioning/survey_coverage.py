"""The area that a training run has covered, and whether the run is sufficient to train a site model.

The area in which the robot will operate is unknown, so the route represents it. The run is sufficient once nearly all
of the route lies in an area that another pass covers too, because more of the same would then rarely add new area.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from nr_positioning.commissioning.occupancy_map import FREE, OccupancyMap
from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.se2 import invert_pose, transform_points
from nr_positioning.estimation.model.coverage import COVERAGE_RADIUS_M, COVERAGE_SAMPLE_SPACING_M, CoverageMap

type GnbPoseAndMounting = tuple[FloatArray, Mounting]  # a gNB's pose, [3] in the route's frame, and its mounting


@dataclass(frozen=True)
class SurveyParameters:
    """The requirements on a training run, and the sampling of its route."""

    # The distance to travel while each gNB receives the UE. Assumed.
    min_distance_m: float = 200.0
    # The fraction of the route that must lie in an area with several passes. Assumed.
    min_repeated_fraction: float = 0.9
    # The lowest std of the route along its minor axis. Assumed: a straight line does not determine the fit.
    min_lateral_std_m: float = 0.5
    # The shortest step that counts as motion. Assumed: a shorter one can be jitter.
    min_step_m: float = 0.25
    # The step from which a change of position is a jump of the pose source, and not motion. Assumed.
    max_step_m: float = 2.5
    # The distance travelled that separates two passes. Assumed: twice a straight pass through the coverage radius.
    min_pass_separation_m: float = 4 * COVERAGE_RADIUS_M
    # The resolution of the grid. Assumed.
    resolution_m: float = 0.5
    # The most grid cells along the route's extent; a larger route gets a coarser grid. Assumed: bounds the run time.
    max_grid_size: int = 400
    # The multiple to which a recommended distance is rounded up. Assumed: the live message then changes rarely.
    recommendation_step_m: int = 20


SURVEY_PARAMETERS = SurveyParameters()


class PassCount(IntEnum):
    """How often the robot passed near a grid cell. RViz's costmap colours show the values as clear, red and cyan."""

    NONE = 0
    ONE = 90
    SEVERAL = 99


class RouteSamples(NamedTuple):
    """The samples of a route at which one gNB received the UE."""

    position_m: FloatArray  # [n, 2]
    distance_m: FloatArray  # [n] travelled since the start of the route


@dataclass(eq=False)
class SurveyRoute:
    """The antenna's route in `frame`, sampled about every `COVERAGE_SAMPLE_SPACING_M`."""

    frame: str
    samples_by_gnb: dict[str, list[tuple[float, float, float]]] = field(default_factory=dict)  # x, y, `distance_m`
    distance_m: float = 0.0  # travelled so far, without jitter and jumps
    _previous_position_m: tuple[float, float] | None = None

    def add_position(self, x_m: float, y_m: float, gnbs: list[str]) -> None:
        """Extend the route in a straight line to (`x_m`, `y_m`), and add the samples to the receiving `gnbs`.

        A step below `min_step_m` is ignored. One of `max_step_m` or more is a jump, which adds no samples or distance.
        """
        if self._previous_position_m is None:
            self._previous_position_m = (x_m, y_m)
        previous_x_m, previous_y_m = self._previous_position_m
        step_m = math.hypot(x_m - previous_x_m, y_m - previous_y_m)
        if step_m < SURVEY_PARAMETERS.min_step_m:
            return

        sample_count = round(step_m / COVERAGE_SAMPLE_SPACING_M) if step_m < SURVEY_PARAMETERS.max_step_m else 0
        for remaining_count in reversed(range(sample_count)):
            remaining_fraction = remaining_count / sample_count
            sample_x_m = x_m + remaining_fraction * (previous_x_m - x_m)
            sample_y_m = y_m + remaining_fraction * (previous_y_m - y_m)
            self.distance_m += step_m / sample_count
            for gnb in gnbs:
                self.samples_by_gnb.setdefault(gnb, []).append((sample_x_m, sample_y_m, self.distance_m))
        self._previous_position_m = (x_m, y_m)

    def get_sample_arrays(self, expected_gnbs: Iterable[str]) -> dict[str, RouteSamples]:
        """Return each gNB's samples as arrays, with empty ones for the `expected_gnbs` that received nothing."""
        arrays = {}
        for gnb in dict.fromkeys([*expected_gnbs, *self.samples_by_gnb]):
            rows = np.array(self.samples_by_gnb.get(gnb, [])).reshape(-1, 3)
            arrays[gnb] = RouteSamples(position_m=rows[:, :2], distance_m=rows[:, 2])
        return arrays


class MapOverlay(NamedTuple):
    """The map, and the evidence for the gNBs' poses in it, which a plot of a training run shows."""

    occupancy_map: OccupancyMap | None
    wall_ends_m: list[ComplexArray]  # [2] x + jy for each wall that the poses were fitted to
    reflection_points_m: ComplexArray  # [n] x + jy
    measured_poses: dict[str, FloatArray]  # [3] each, before the fit


@dataclass(frozen=True, eq=False)
class SurveyCoverage:
    """The assessment of a training run in one frame."""

    frame: str
    pass_grid: IntArray  # [rows, columns] of `PassCount` values, along y and x
    origin_m: FloatArray  # [2] the outer corner of grid cell (0, 0)
    resolution_m: float
    positions_m: FloatArray  # [samples, 2] of the route, once for each gNB that received them
    gnb_poses: dict[str, FloatArray]  # [3] each, for the gNBs whose pose in the frame is known
    recommendation: str  # what the operator should do next; empty if the run is sufficient
    goal_m: FloatArray | None = None  # [2] the position that the recommendation names, if any
    overlay: MapOverlay | None = None

    def add_overlay(self, overlay: MapOverlay) -> Self:
        """Return a copy with `overlay`, in which only the free space of its map counts as covered."""
        pass_grid = self.pass_grid.copy()
        if overlay.occupancy_map is not None:
            is_covered = pass_grid != PassCount.NONE
            centres_m = _Grid(self.origin_m, self.resolution_m, pass_grid.shape).compute_cell_centres(is_covered)
            is_free = overlay.occupancy_map.sample_occupancy(centres_m) == FREE
            pass_grid[is_covered] = np.where(is_free, pass_grid[is_covered], PassCount.NONE)
        return replace(self, pass_grid=pass_grid, overlay=overlay)

    @property
    def covered_area_m2(self) -> float:
        """Return the area of the grid cells with at least one pass."""
        return float(np.count_nonzero(self.pass_grid) * self.resolution_m**2)


@dataclass(frozen=True, eq=False)
class _Grid:
    """An axis-aligned grid with rows along y and columns along x."""

    origin_m: FloatArray  # [2]
    resolution_m: float
    shape: tuple[int, ...]

    @classmethod
    def from_positions(cls, positions_m: FloatArray) -> Self:
        """Create a grid that extends the coverage radius around `positions_m`, [n, 2], or the origin if n = 0."""
        if not len(positions_m):
            positions_m = np.zeros((1, 2))
        extent_m = float(np.ptp(positions_m, axis=0).max())
        resolution_m = max(SURVEY_PARAMETERS.resolution_m, extent_m / SURVEY_PARAMETERS.max_grid_size)
        origin_m = np.floor((positions_m.min(axis=0) - COVERAGE_RADIUS_M) / resolution_m) * resolution_m
        column_count, row_count = (positions_m.max(axis=0) + COVERAGE_RADIUS_M - origin_m) // resolution_m + 1
        return cls(origin_m, resolution_m, (int(row_count), int(column_count)))

    def compute_cell_indices(self, positions_m: FloatArray) -> tuple[IntArray, IntArray]:
        """Compute the rows and the columns of the grid cells that contain `positions_m`, [n, 2]."""
        columns, rows = ((positions_m - self.origin_m) // self.resolution_m).astype(int).T
        return rows, columns

    def compute_cell_centres(self, mask: BoolArray) -> FloatArray:
        """Compute the positions, [n, 2], of the grid cells in `mask`, in row-major order."""
        return np.asarray(self.origin_m + (np.argwhere(mask)[:, ::-1] + 0.5) * self.resolution_m)

    def compute_local_maximum(self, positions_m: FloatArray, values: FloatArray) -> FloatArray:
        """Compute each grid cell's maximum of the `values` at `positions_m` within the coverage radius, or -inf.

        `positions_m` is [n, 2] and `values` is [n]. The result is [rows, columns].
        """
        cell_maximum = np.full(self.shape, -np.inf)
        np.maximum.at(cell_maximum, self.compute_cell_indices(positions_m), values)
        radius_cells = COVERAGE_RADIUS_M // self.resolution_m
        offset_m = np.arange(-radius_cells, radius_cells + 1) * self.resolution_m
        footprint = np.hypot(offset_m, offset_m[:, None]) <= COVERAGE_RADIUS_M
        return np.asarray(ndimage.maximum_filter(cell_maximum, footprint=footprint))


def assess_survey_coverage(
    route: SurveyRoute,
    gnbs: Mapping[str, GnbPoseAndMounting | None],
    complete_route: SurveyRoute | None = None,
    tolerance_factor: float = 1.0,
) -> SurveyCoverage:
    """Compute the area that `route` covers, and recommend how to continue the training run.

    `gnbs` are those that should receive the UE. A gNB without a placement covers all the area near its samples.
    `complete_route` is the same run in any frame, if `route` lacks a part, as a tracker's does before it localizes.
    `tolerance_factor` divides the required distance, and multiplies the allowed fraction with a single pass.
    """
    samples_by_gnb = route.get_sample_arrays(gnbs)
    positions_m = np.vstack([np.empty((0, 2)), *(samples.position_m for samples in samples_by_gnb.values())])
    grid = _Grid.from_positions(positions_m)

    pass_grid = np.full(grid.shape, PassCount.NONE, np.int8)
    gnbs_without_coverage = []
    for name, samples in samples_by_gnb.items():
        gnb_pass_grid = _count_passes(grid, samples, gnbs.get(name))
        pass_grid = np.maximum(pass_grid, gnb_pass_grid)
        if not gnb_pass_grid.any():
            gnbs_without_coverage.append(name)

    complete_samples = complete_route.get_sample_arrays(gnbs) if complete_route else samples_by_gnb
    recommendation = _recommend_more_motion(complete_samples, SURVEY_PARAMETERS.min_distance_m / tolerance_factor)
    if not recommendation and gnbs_without_coverage:
        recommendation = f"drive in front of {gnbs_without_coverage[0]}, or correct its pose_in_map"
    goal_m = None if recommendation else _find_revisit_goal(grid, pass_grid, positions_m, tolerance_factor)
    if goal_m is not None:
        x_m, y_m = np.rint(goal_m).astype(int)
        recommendation = (
            f"go again to x {x_m} m, y {y_m} m in {route.frame}, and wherever else the robot has passed only once"
        )
    return SurveyCoverage(
        frame=route.frame,
        pass_grid=pass_grid,
        origin_m=grid.origin_m,
        resolution_m=grid.resolution_m,
        positions_m=positions_m,
        gnb_poses={name: placement[0] for name, placement in gnbs.items() if placement},
        recommendation=recommendation,
        goal_m=goal_m,
    )


def _count_passes(grid: _Grid, samples: RouteSamples, placement: GnbPoseAndMounting | None) -> IntArray:
    """Compute the `PassCount` of each cell of `grid` from one gNB's `samples`.

    The result is [rows, columns]. A cell has several passes if the robot travelled over `min_pass_separation_m` between
    its first and its last visit. With a `placement`, only the cells that a site model of that gNB would cover count.
    """
    # The distance travelled at the route's last and first sample within the coverage radius of each cell.
    last_visit_m = grid.compute_local_maximum(samples.position_m, samples.distance_m)
    first_visit_m = -grid.compute_local_maximum(samples.position_m, -samples.distance_m)
    is_covered = np.isfinite(last_visit_m)
    if placement:
        centres_m = grid.compute_cell_centres(is_covered)
        is_covered[is_covered] = _compute_model_coverage_mask(centres_m, samples.position_m, placement)
    has_several_passes = last_visit_m - first_visit_m > SURVEY_PARAMETERS.min_pass_separation_m
    pass_count = np.where(has_several_passes, PassCount.SEVERAL, PassCount.ONE)
    return np.where(is_covered, pass_count, PassCount.NONE).astype(np.int8)


def _compute_model_coverage_mask(
    query_m: FloatArray, training_m: FloatArray, placement: GnbPoseAndMounting
) -> BoolArray:
    """Return which positions `query_m` a site model would cover, if trained at `training_m` for a gNB at `placement`.

    Both are [n, 2] in the route's frame.
    """
    gnb_pose, mounting = placement
    query_in_gnb_m = transform_points(invert_pose(gnb_pose), query_m)
    training_in_gnb_m = transform_points(invert_pose(gnb_pose), training_m)
    training_in_gnb_m = training_in_gnb_m[training_in_gnb_m[:, 0] > 0]
    if not len(training_in_gnb_m):
        return np.zeros(len(query_m), bool)
    coverage_map = CoverageMap.from_polar_positions(*mounting.compute_angle_and_range(training_in_gnb_m))
    angle_rad, range_m = mounting.compute_angle_and_range(query_in_gnb_m)
    std_inflation = np.fromiter(map(coverage_map.get_std_inflation, angle_rad.tolist(), range_m.tolist()), float)
    is_covered = std_inflation > 0  # the coverage map gives 0 outside the training area
    is_in_front = query_in_gnb_m[:, 0] > 0  # the AoA alone does not distinguish front from back
    return is_covered & is_in_front


def _recommend_more_motion(samples_by_gnb: Mapping[str, RouteSamples], min_distance_m: float) -> str:
    """Recommend more motion if a gNB of `samples_by_gnb` has under `min_distance_m`, or only a straight line.

    The gNB with the fewest samples is checked first. The result is empty if all have enough.
    """
    if not samples_by_gnb:
        samples_by_gnb = {"the gNB": RouteSamples(np.empty((0, 2)), np.empty(0))}
    for name, samples in sorted(samples_by_gnb.items(), key=lambda item: len(item[1].distance_m)):
        # The clipping excludes the distance that was travelled while this gNB received nothing.
        received_distance_m = np.diff(samples.distance_m).clip(max=2 * COVERAGE_SAMPLE_SPACING_M).sum()
        if received_distance_m < min_distance_m:
            step_m = SURVEY_PARAMETERS.recommendation_step_m
            missing_m = math.ceil((min_distance_m - received_distance_m) / step_m) * step_m
            return f"go {missing_m} m further in view of {name}, near and far, with turns"
        lateral_variance_m2 = np.linalg.eigvalsh(np.cov(samples.position_m.T)).min()
        if lateral_variance_m2 < SURVEY_PARAMETERS.min_lateral_std_m**2:
            return f"leave the straight line that the robot has followed in view of {name}"
    return ""


def _find_revisit_goal(
    grid: _Grid, pass_grid: IntArray, positions_m: FloatArray, tolerance_factor: float
) -> FloatArray | None:
    """Return a position, [2], on the largest connected part of the route `positions_m`, [n, 2], with a single pass.

    `pass_grid` holds the `PassCount` of each cell of `grid`. The position is the part's cell nearest to its centroid.
    The result is None if such parts are within their allowed fraction of the route, times `tolerance_factor`.
    """
    is_on_route = np.zeros(grid.shape, bool)
    is_on_route[grid.compute_cell_indices(positions_m)] = True
    has_single_pass = is_on_route & (pass_grid == PassCount.ONE)
    covered_count = np.count_nonzero(pass_grid[is_on_route])
    max_single_pass_fraction = tolerance_factor * (1 - SURVEY_PARAMETERS.min_repeated_fraction)
    if np.count_nonzero(has_single_pass) <= max_single_pass_fraction * covered_count:
        return None

    labels, _ = ndimage.label(has_single_pass, structure=np.ones((3, 3)))
    largest_label = np.bincount(labels[has_single_pass]).argmax()
    centres_m = grid.compute_cell_centres(labels == largest_label)
    distance_to_centroid_m = np.linalg.norm(centres_m - centres_m.mean(axis=0), axis=1)
    return np.asarray(centres_m[distance_to_centroid_m.argmin()])
