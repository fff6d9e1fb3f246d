"""The area in which a site's networks have enough training data, and how their uncertainty grows with less of it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray

# The polar grid, which is specified by the model format.
ANGLE_STEP_RAD = math.radians(1)
RANGE_STEP_M = 0.5
GRID_ANGLES_RAD = np.arange(-90, 91) * ANGLE_STEP_RAD
GRID_RANGES_M = np.arange(201) * RANGE_STEP_M

COVERAGE_SAMPLE_SPACING_M = 0.1  # training positions are rounded to this grid, so that a stop counts once. Assumed.
COVERAGE_RADIUS_M = 2.5  # of the neighbourhood in which positions are counted. Assumed.
COVERAGE_HALF_ANGLE_RAD = math.radians(3)  # of the sector in which positions are counted, at any range. Assumed.
MIN_POSITION_COUNT = 12  # in the neighbourhood and in the sector of a covered cell. Assumed.
NOMINAL_POSITION_COUNT = 400  # in a neighbourhood after a ten-minute training run; the inflation is one there. Assumed.
INFLATION_EXPONENT = 0.25  # of the nominal count over the actual count. Assumed.


@dataclass(frozen=True, eq=False)
class CoverageMap:
    """The factor on a site network's standard deviations by AoA and slant range; zero outside the covered area."""

    std_inflation: FloatArray  # [GRID_ANGLES_RAD, GRID_RANGES_M]; a stored map may end at a shorter range

    @classmethod
    def from_polar_positions(cls, angle_rad: FloatArray, range_m: FloatArray) -> Self:
        """Create the map of the training positions with AoA `angle_rad` and slant range `range_m`, both [positions].

        A cell is covered if both its neighbourhood and its sector hold `MIN_POSITION_COUNT` distinct positions. With n
        positions in the neighbourhood, its inflation is (`NOMINAL_POSITION_COUNT` / n) ^ `INFLATION_EXPONENT`.

        In a grid of at least `MIN_POSITION_COUNT` separate positions, each counts as the route to its neighbour.
        """
        from scipy.spatial import KDTree  # imported here, because only training needs it

        # Points of the plane are complex numbers.
        grid_indices = np.round(range_m * np.exp(1j * angle_rad) / COVERAGE_SAMPLE_SPACING_M)
        positions = np.unique(grid_indices) * COVERAGE_SAMPLE_SPACING_M
        cells = np.outer(np.exp(1j * GRID_ANGLES_RAD), GRID_RANGES_M)
        # Balancing crashes on many tied coordinates.
        tree = KDTree(np.column_stack([positions.real, positions.imag]), balanced_tree=False)
        weight = 1
        if len(positions) >= MIN_POSITION_COUNT:
            spacing_m = float(np.median(tree.query(tree.data, k=2)[0][:, 1]))  # to the nearest other position
            weight = round(min(spacing_m, COVERAGE_RADIUS_M) / COVERAGE_SAMPLE_SPACING_M)
        cell_xy = np.stack([cells.real, cells.imag], -1)
        neighbour_count = weight * tree.query_ball_point(cell_xy, COVERAGE_RADIUS_M, return_length=True)
        is_in_sector = abs(GRID_ANGLES_RAD[:, None] - np.angle(positions)) <= COVERAGE_HALF_ANGLE_RAD
        sector_count = weight * np.count_nonzero(is_in_sector, axis=1, keepdims=True)

        is_covered = (neighbour_count >= MIN_POSITION_COUNT) & (sector_count >= MIN_POSITION_COUNT)
        inflation = (NOMINAL_POSITION_COUNT / np.maximum(neighbour_count, MIN_POSITION_COUNT)) ** INFLATION_EXPONENT
        return cls(np.where(is_covered, inflation, 0).astype(np.float32))

    @classmethod
    def from_angles(cls, angle_rad: FloatArray) -> Self:
        """Create the map of labels that have only the AoA `angle_rad`, [labels]: their sectors, at every range."""
        is_covered = (abs(GRID_ANGLES_RAD[:, None] - np.unique(angle_rad)) <= COVERAGE_HALF_ANGLE_RAD).any(1)
        return cls(np.outer(is_covered, np.ones(len(GRID_RANGES_M))).astype(np.float32))

    @classmethod
    def create_uniform(cls, is_covered: bool) -> Self:
        """Create a map that covers every cell without inflation if `is_covered`, and otherwise no cell."""
        return cls(np.full((len(GRID_ANGLES_RAD), len(GRID_RANGES_M)), 1.0 if is_covered else 0.0))

    @cached_property
    def _is_angle_covered(self) -> BoolArray:
        """Whether each of `GRID_ANGLES_RAD` is covered at any range, [angles]."""
        return np.asarray(self.std_inflation.any(1))

    @property
    def covered_angles_rad(self) -> FloatArray:
        """The grid angles that are covered at any range, in ascending order."""
        return np.asarray(GRID_ANGLES_RAD[self._is_angle_covered])

    @property
    def covered_ranges_m(self) -> FloatArray:
        """The grid ranges that are covered at any angle, in ascending order."""
        return GRID_RANGES_M[np.flatnonzero(self.std_inflation.any(0))]

    def get_std_inflation(self, angle_rad: float, range_m: float) -> float:
        """Return the inflation of the cell nearest to `angle_rad` and `range_m`, or zero if it is not covered.

        If `range_m` is NaN, return one if the angle is covered at any range.
        """
        angle_index = round(angle_rad / ANGLE_STEP_RAD) + len(GRID_ANGLES_RAD) // 2
        if math.isnan(range_m):
            return 1.0 if self._is_angle_covered[angle_index] else 0.0
        max_range_m = (self.std_inflation.shape[1] - 1) * RANGE_STEP_M
        if not 0 <= range_m <= max_range_m:
            return 0.0
        return float(self.std_inflation.item(angle_index, round(range_m / RANGE_STEP_M)))
