"""The virtual anchors of a site: fixed points from which its reflections appear to come.

An anchor is a mirror image of the gNB in one or more walls, or a scatterer such as a pillar. With the UE's antenna at
the position p and height z, an anchor at g predicts a reflection with

    excess path length = r + b - √(|p|² + z²),    u = a · (p - g) / r + u₀,    where r = √(|p - g|² + z²)

A mirror image has b = u₀ = 0, and a is the mirrored array's y axis. A scatterer has a = 0, and b is its distance from
the gNB. Unlike a table of reflections, this geometry also holds where the training run did not pass.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine

# The columns of an anchor: g, b, a, u₀, and the scales of the errors of the excess path length and of u.
ANCHOR_X, ANCHOR_Y, ANCHOR_EXTRA_LENGTH, ANCHOR_AXIS_X, ANCHOR_AXIS_Y, ANCHOR_U_OFFSET = range(6)
ANCHOR_LENGTH_SCALE, ANCHOR_U_SCALE = 6, 7

# As in `multipath_map.py`. A cached kernel must not read another file's constants; a test checks that they agree.
REFLECTION_EXCESS_LENGTH, REFLECTION_U, REFLECTION_STRENGTH = range(3)

# Of the Student's t distribution of a reflection's error, whose density has the exponent -3 with this value. Assumed:
# unresolved paths give heavy tails.
DEGREES_OF_FREEDOM = 4
MAX_ANCHOR_COUNT = 32  # Assumed. Fewer are padded to this count, so that the compiler vectorizes their loops.


class AnchorGrid(NamedTuple):
    """The geometry that the arrays of an `AnchorMap` refer to."""

    origin_x_m: float  # of the cells, in the gNB frame
    origin_y_m: float
    cell_size_m: float
    ue_z_m: float
    u_period: float  # of the grating lobes; the clutter's bins of u span one period about zero
    min_excess_length_m: float  # the lower edge of the clutter's first bin of the excess path length
    length_bin_m: float


@dataclass(frozen=True, eq=False)
class AnchorMap:
    """The likelihood of reflections by position, as a Poisson point process of anchors' reflections and clutter.

        log p(reflections | p) / p(reflections | clutter alone) = Σᵢ log(1 + Σₖ λₖ(p) tₖ(ρᵢ | p) / c(ρᵢ)) - Σₖ λₖ(p)

    ρᵢ is a reflection's excess path length and u, tₖ its density about the prediction of anchor k, λₖ that anchor's
    detection rate, and c the clutter's intensity. The last sum penalizes anchors that should have been detected.
    """

    anchors: FloatArray  # [anchors, 8] with the `ANCHOR_*` columns
    detection_rate: FloatArray  # [x cells, y cells, anchors] reflections per snapshot; NaN if the cell is unmapped
    clutter_intensity: FloatArray  # [length bins, u bins] reflections per snapshot, metre and unit of u
    grid: AnchorGrid

    def __post_init__(self) -> None:
        """Raise `ValueError` if the arrays do not match, since the kernels do not check their indices."""
        anchor_count = self.detection_rate.shape[-1]
        if self.anchors.shape != (anchor_count, 8) or not 0 < anchor_count <= MAX_ANCHOR_COUNT:
            raise ValueError("the anchors of a multipath map do not match their detection rates")

    @classmethod
    def create_synthetic(cls) -> Self:
        """Create a map with arbitrary values of the types that `train` fits, for compiling the kernels."""
        return cls(
            anchors=np.ones((1, 8)),
            detection_rate=np.ones((1, 1, 1), np.float32),
            clutter_intensity=np.ones((1, 1), np.float32),
            grid=AnchorGrid(*[1.0] * len(AnchorGrid._fields)),
        )

    def add_log_likelihood(
        self,
        reflections: FloatArray,
        position_m: FloatArray,
        weight: float,
        log_likelihood: FloatArray,
        corrected_reflections: FloatArray | None = None,
    ) -> None:
        """Add `weight` times the log-likelihood ratio of `reflections` to `log_likelihood`, [snapshots, positions].

        `reflections` is [snapshots, reflections, 3] and `position_m` is [snapshots, positions, 2]. Only mapped
        positions change, and their NaN counts as zero. An empty list of reflections was omitted, as in the replay of
        a training run, so it changes nothing: it does not mean that no anchor was detected.

        The anchors are compared with `corrected_reflections` if they are given. The clutter's intensity stays that of
        `reflections`, so that the likelihoods of different corrections are comparable.
        """
        if reflections.shape[1] == 0:
            return
        _add_log_likelihood(
            *self._padded_arrays,
            self.clutter_intensity,
            self.grid,
            reflections,
            reflections if corrected_reflections is None else corrected_reflections,
            position_m,
            weight,
            log_likelihood,
        )

    @cached_property
    def _padded_arrays(self) -> tuple[FloatArray, FloatArray]:
        """The transposed `anchors` and the `detection_rate`, with undetectable anchors up to `MAX_ANCHOR_COUNT`."""
        padding = (0, MAX_ANCHOR_COUNT - len(self.anchors))
        columns = np.pad(self.anchors.T, ((0, 0), padding), mode="edge")
        detection_rate = np.pad(self.detection_rate, ((0, 0), (0, 0), padding))
        return np.ascontiguousarray(columns, np.float32), np.ascontiguousarray(detection_rate, np.float32)


@compile_kernel
def compute_residuals(
    anchors: FloatArray, grid: AnchorGrid, reflections: FloatArray, position_m: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compare `reflections`, [snapshots, reflections, 3], with `anchors` at `position_m`, [snapshots, 2], on `grid`.

    Return the residuals of the excess path length and of u in units of their scales, and their density t. Each is
    [snapshots, reflections, anchors].
    """
    length_residual, u_residual, density = np.empty((3, *reflections.shape[:2], len(anchors)), np.float32)
    columns = anchors.T.astype(np.float32)
    prediction = np.empty((4, len(anchors)), np.float32)
    for snapshot, (x_m, y_m) in enumerate(position_m):
        _predict_paths(columns, x_m, y_m, grid.ue_z_m, prediction)
        for row, reflection in enumerate(reflections[snapshot]):
            for anchor in range(len(anchors)):
                index = (snapshot, row, anchor)
                length_residual[index], u_residual[index], density[index] = _compare_paths(
                    reflection[REFLECTION_EXCESS_LENGTH], reflection[REFLECTION_U], prediction, anchor, grid.u_period
                )
    return length_residual, u_residual, density


@compile_kernel
def find_clutter_bin(reflection: FloatArray, grid: AnchorGrid, bin_counts: tuple[int, ...]) -> int:
    """Return the flat index of `reflection` among `bin_counts` (length, u) bins on `grid`, or -1 if it is unusable."""
    length_bin_count, u_bin_count = bin_counts
    length_bin = (reflection[REFLECTION_EXCESS_LENGTH] - grid.min_excess_length_m) / grid.length_bin_m
    u_bin = (reflection[REFLECTION_U] / grid.u_period + 0.5) % 1 * u_bin_count
    if reflection[REFLECTION_STRENGTH] > 0 and 0 <= length_bin < length_bin_count and u_bin >= 0:  # excludes NaN
        return int(length_bin) * u_bin_count + int(u_bin) % u_bin_count
    return -1


@compile_subroutine
def _predict_paths(columns: FloatArray, x_m: float, y_m: float, z_m: float, prediction: FloatArray) -> None:
    """Predict the paths of the anchors in `columns`, [8, anchors], for an antenna at `x_m`, `y_m` and `z_m`.

    The rows of `prediction`, [4, anchors], receive the excess path length, u, and the inverses of their scales. Like
    `_compare_paths`, this computes in single precision, which is twice as fast in vector instructions.
    """
    direct_length_m = np.float32(math.sqrt(x_m**2 + y_m**2 + z_m**2))
    for anchor in range(columns.shape[1]):
        offset_x_m = np.float32(x_m) - columns[ANCHOR_X, anchor]
        offset_y_m = np.float32(y_m) - columns[ANCHOR_Y, anchor]
        range_m = np.sqrt(offset_x_m * offset_x_m + offset_y_m * offset_y_m + np.float32(z_m**2))
        projection_m = offset_x_m * columns[ANCHOR_AXIS_X, anchor] + offset_y_m * columns[ANCHOR_AXIS_Y, anchor]
        prediction[0, anchor] = range_m + columns[ANCHOR_EXTRA_LENGTH, anchor] - direct_length_m
        prediction[1, anchor] = projection_m / range_m + columns[ANCHOR_U_OFFSET, anchor]
        prediction[2, anchor] = np.float32(1) / columns[ANCHOR_LENGTH_SCALE, anchor]
        prediction[3, anchor] = np.float32(1) / columns[ANCHOR_U_SCALE, anchor]


@compile_subroutine
def _compare_paths(
    excess_length_m: np.float32, u: np.float32, prediction: FloatArray, anchor: int, u_period: float
) -> tuple[np.float32, np.float32, np.float32]:
    """Return the values of `compute_residuals` for a reflection's `excess_length_m` and `u`, and one `anchor`.

    `prediction` is from `_predict_paths`. The error of u is wrapped to half a `u_period` about zero.
    """
    u_error = u - prediction[1, anchor]
    u_error -= np.float32(u_period) * np.rint(u_error * np.float32(1 / u_period))
    length_residual = (excess_length_m - prediction[0, anchor]) * prediction[2, anchor]
    u_residual = u_error * prediction[3, anchor]
    squared_distance = length_residual * length_residual + u_residual * u_residual
    base = np.float32(1) + squared_distance * np.float32(1 / DEGREES_OF_FREEDOM)
    normalization = prediction[2, anchor] * prediction[3, anchor] * np.float32(1 / math.tau)
    return length_residual, u_residual, normalization / (base * base * base)


@compile_kernel
def _add_log_likelihood(
    columns: FloatArray,
    detection_rate: FloatArray,
    clutter_intensity: FloatArray,
    grid: AnchorGrid,
    reflections: FloatArray,
    corrected_reflections: FloatArray,
    position_m: FloatArray,
    weight: float,
    log_likelihood: FloatArray,
) -> None:
    """Implement `AnchorMap.add_log_likelihood`, which describes the arguments from `reflections` on.

    `columns` and `detection_rate` are those of `_padded_arrays`. `clutter_intensity` and `grid` are the map's fields.
    """
    prediction = np.empty((4, MAX_ANCHOR_COUNT), np.float32)
    inverse_clutter = np.empty(reflections.shape[1])
    for snapshot in range(len(reflections)):
        for row in range(len(inverse_clutter)):
            clutter_bin = find_clutter_bin(reflections[snapshot, row], grid, clutter_intensity.shape)
            inverse_clutter[row] = 1 / clutter_intensity.flat[clutter_bin] if clutter_bin >= 0 else 0.0

        for position in range(position_m.shape[1]):
            x_m = position_m[snapshot, position, 0]
            y_m = position_m[snapshot, position, 1]
            x_cells = (x_m - grid.origin_x_m) / grid.cell_size_m
            y_cells = (y_m - grid.origin_y_m) / grid.cell_size_m
            is_on_grid = 0 <= x_cells < detection_rate.shape[0] and 0 <= y_cells < detection_rate.shape[1]
            if not is_on_grid or math.isnan(detection_rate[int(x_cells), int(y_cells), 0]):
                continue
            rates = detection_rate[int(x_cells), int(y_cells)]
            _predict_paths(columns, x_m, y_m, grid.ue_z_m, prediction)
            ratio = 1.0
            for row in range(len(inverse_clutter)):
                if inverse_clutter[row] > 0:
                    excess_length_m = corrected_reflections[snapshot, row, REFLECTION_EXCESS_LENGTH]
                    u = corrected_reflections[snapshot, row, REFLECTION_U]
                    intensity = np.float32(0)
                    for anchor in range(MAX_ANCHOR_COUNT):
                        _, _, density = _compare_paths(excess_length_m, u, prediction, anchor, grid.u_period)
                        intensity += rates[anchor] * density
                    ratio *= 1 + float(intensity) * inverse_clutter[row]
            rate_sum = np.float32(0)
            for anchor in range(MAX_ANCHOR_COUNT):
                rate_sum += rates[anchor]
            if math.isnan(log_likelihood[snapshot, position]):
                log_likelihood[snapshot, position] = 0
            log_likelihood[snapshot, position] += weight * (math.log(ratio) - rate_sum)
