"""The mean error of a site model's AoA by position, which unresolved reflections cause again on every pass."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel

NODE_SPACING_M = 0.25  # Fixed by the model format.


@dataclass(frozen=True, eq=False)
class AoaBiasMap:
    """The bias of the direction cosine u at the nodes of a square grid in the gNB frame. It is zero outside the grid.

    A single fix cannot use it, because its position is too uncertain. The tracker adds it to the predicted u.
    """

    origin_m: FloatArray  # [2] the position of the first node
    bias_u: FloatArray  # [x nodes, y nodes] float32

    def __post_init__(self) -> None:
        if self.origin_m.shape != (2,) or self.bias_u.ndim != 2 or not np.isfinite(self.bias_u).all():
            raise ValueError("an AoA bias map needs an origin of two coordinates and a grid of finite values")

    def interpolate_bias(self, position_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the bias [n] at `position_m` [n, 2] by bilinear interpolation, and its gradient [n, 2] per metre."""
        return _interpolate_grid(self.bias_u, self.origin_m, position_m)

    def clear_area(self, position_m: FloatArray, radius_m: float) -> Self:
        """Return a copy without a bias within `radius_m` of any of `position_m` [n, 2]."""
        node_m = self.origin_m + NODE_SPACING_M * np.moveaxis(np.indices(self.bias_u.shape), 0, -1)
        distance_m, _ = KDTree(position_m, balanced_tree=False).query(node_m, distance_upper_bound=radius_m)
        return replace(self, bias_u=np.where(distance_m < radius_m, np.float32(0), self.bias_u))


@compile_kernel
def _interpolate_grid(grid: FloatArray, origin_m: FloatArray, position_m: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Implement `AoaBiasMap.interpolate_bias` at `position_m`, for the `grid` whose first node is at `origin_m`."""
    value = np.zeros(len(position_m))
    gradient = np.zeros((len(position_m), 2))
    for index in range(len(position_m)):
        x = (position_m[index, 0] - origin_m[0]) / NODE_SPACING_M
        y = (position_m[index, 1] - origin_m[1]) / NODE_SPACING_M
        if not (0 <= x < grid.shape[0] - 1 and 0 <= y < grid.shape[1] - 1):
            continue
        row = int(x)
        column = int(y)
        lower_step = grid[row + 1, column] - grid[row, column]  # along x, at the cell's lower y
        upper_step = grid[row + 1, column + 1] - grid[row, column + 1]
        lower_value = grid[row, column] + (x - row) * lower_step
        upper_value = grid[row, column + 1] + (x - row) * upper_step
        value[index] = lower_value + (y - column) * (upper_value - lower_value)
        gradient[index, 0] = (lower_step + (y - column) * (upper_step - lower_step)) / NODE_SPACING_M
        gradient[index, 1] = (upper_value - lower_value) / NODE_SPACING_M
    return value, gradient
