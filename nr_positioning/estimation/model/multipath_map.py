"""A fingerprint map of a site: the excess path lengths and directions of the reflections at each position.

The reflections depend on the building and not on the UE's timing, so they locate a UE whose range is not measured.
A reflection is a row of three columns, which the `REFLECTION_*` constants name.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, V_INDEX, Mounting
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.estimation.model.anchor_map import AnchorMap
from nr_positioning.estimation.model.back_lobe import BackLobeModel

REFLECTION_EXCESS_LENGTH = 0  # the path length minus the first path's, in metres
REFLECTION_U = 1  # the direction cosine along the array's y axis
REFLECTION_STRENGTH = 2  # from zero to one


class MultipathMapParameters(NamedTuple):
    """The tuning of the multipath map. The kernels read `PARAMETERS` as compile-time constants."""

    # The interval of excess path lengths in the table, in range resolutions c / bandwidth. Assumed.
    min_excess_resolutions: float = 0.7
    max_excess_resolutions: float = 20.0
    # The number of bins of the excess path length. Assumed.
    delay_bin_count: int = 160
    # The number of bins of u for each beam that the array resolves, and its upper limit. Assumed.
    u_bins_per_beam: int = 7
    max_u_bin_count: int = 32
    # The half width of the triangular density kernel in delay and in u, in bins; at most two. Assumed.
    kernel_half_width_bins: float = 1.25

    # The side of a grid cell, which is also the std of the Gaussian density kernel in position. Assumed.
    min_cell_size_m: float = 0.3
    # On a large site, the cell size grows by this factor until the table fits into `max_table_bytes`. Assumed.
    cell_growth_factor: float = 1.1
    max_table_bytes: int = 16_000_000
    # The distance up to which a training sample contributes to a cell. Derived: three stds of that kernel.
    kernel_radius_cells: int = 3

    # The fraction of reflections that move with the UE as those off a wall do; the others stay constant. Assumed.
    specular_fraction: float = 0.7
    # The weight of the site's background density in each cell, in training samples. Assumed.
    prior_sample_count: float = 0.5
    # The fraction of reflections that the map cannot predict, such as those off people and moved goods. Assumed.
    clutter_fraction: float = 0.55
    # The likelihood ratio of a position that the training run did not visit. Assumed.
    unmapped_likelihood_ratio: float = 0.02
    # The fraction of a fix's posterior that ignores the reflections, however well they match: a moved object can mimic
    # another position. Measured: the fraction of fixes that were misleading without it, in a simulated car park whose
    # cars had moved.
    outlier_fraction: float = 0.03
    # The number of values of u in `PolarTables`. Assumed.
    polar_u_count: int = 401


PARAMETERS = MultipathMapParameters()

# The odds that a snapshot's reflections carry no position information, as in NLOS or with sparse training. Assumed.
UNINFORMATIVE_ODDS = 1.0
QUANTIZATION_SCALE = 20  # table units for each unit of the natural logarithm. Assumed.
MAX_TABLE_VALUE = 127  # of an int8
DELAY_MARGIN_BINS = 3  # Assumed: keeps the density kernel inside the table.
EPSILON = 1e-9  # Assumed: prevents division by zero.
WEIGHT_EPSILON = 1e-300  # likewise for sums of weights, which can be far below `EPSILON`


@dataclass(frozen=True, eq=False)
class FingerprintSamples(ArrayBatch):
    """The training samples of a multipath map. The model file stores these, and not the table."""

    position_m: FloatArray  # [samples, 2] in the gNB frame
    reflections: FloatArray  # [samples, reflections, 3]


class MapWeights(NamedTuple):
    """The factors on the two log-likelihoods of a multipath map. Each is zero if its source tells nothing."""

    table: float = 1.0
    anchors: float = 0.0


DEFAULT_MAP_WEIGHTS = MapWeights()  # those of format 2, which has no anchors


class PolarTables(NamedTuple):
    """The multipath map indexed by what the array measures: u, evenly over its unambiguous interval, and the range."""

    log_ratio: IntArray  # [delay bins, u bins, cells] in units of 1 / QUANTIZATION_SCALE
    cell_index: IntArray  # [polar_u_count, ranges] into the last axis of `log_ratio`; -1 if unmapped
    direction_cosine_v: FloatArray  # [polar_u_count, ranges]
    range_m: FloatArray  # [ranges] slant range
    u_arcs: FloatArray  # [ranges, 2] the centre and the signed amplitude of u on a horizontal circle about the gNB


class _Binning(NamedTuple):
    """The conversion of a reflection to the bins of the table."""

    delay_bin_m: float
    min_excess_length_m: float
    max_unambiguous_u: float
    u_bin_count: int


class _TrainingGeometry(NamedTuple):
    """The geometry with which the reflections of the training samples are moved to the centres of nearby cells."""

    position_m: FloatArray  # [samples, 2]
    position_cells: FloatArray  # [samples, 2] the same in grid coordinates
    image_position_m: FloatArray  # [samples, reflections, 2] where each reflection appears to come from
    y_axis: tuple[float, float, float]  # of the array, in the gNB frame
    ue_z_m: float
    cell_size_m: float


class MultipathMap:
    """The likelihood of reflections by position, from a table of `fingerprints` and from `anchor_map`.

    `weights` multiply their log-likelihoods. The table is a kernel density estimate:

        log p(reflections | position) / p(reflections) = Σ strength log(ε + (1 - ε) p(r | position) / p(r))

    The sum is over the reflections r, and ε is `clutter_fraction`. The logarithm is tabulated in one byte by delay, u
    and grid cell, for the cells near a training sample. `radio` sets the bins, and `mounting` the geometry.

    Attributes:
        ground_range_quantiles_m: The minimum, median and maximum ground range of the training samples.
    """

    def __init__(
        self,
        fingerprints: FingerprintSamples,
        radio: Radio,
        mounting: Mounting,
        anchor_map: AnchorMap | None = None,
        weights: MapWeights = DEFAULT_MAP_WEIGHTS,
    ) -> None:
        self.anchor_map = anchor_map
        self._weights = weights
        reflections = fingerprints.reflections
        range_resolution_m = SPEED_OF_LIGHT_M_PER_S / radio.bandwidth_hz
        u_bin_count = min(round(PARAMETERS.u_bins_per_beam * radio.beam_count_uv[U_INDEX]), PARAMETERS.max_u_bin_count)
        self._binning = _Binning(
            delay_bin_m=range_resolution_m * PARAMETERS.max_excess_resolutions / PARAMETERS.delay_bin_count,
            min_excess_length_m=range_resolution_m * PARAMETERS.min_excess_resolutions,
            max_unambiguous_u=radio.max_unambiguous_u,
            u_bin_count=u_bin_count,
        )
        self._mounting = mounting
        self.ground_range_quantiles_m = np.percentile(np.linalg.norm(fingerprints.position_m, axis=1), [0, 50, 100])
        self._back_lobe_model = BackLobeModel(
            u=mounting.predict_measurement(fingerprints.position_m)[:, U_INDEX],
            mean_strength=reflections[..., REFLECTION_STRENGTH].mean(1),
        )

        position_m = fingerprints.position_m.astype(float)
        bytes_per_cell = PARAMETERS.delay_bin_count * u_bin_count
        self._origin_m, self._cell_size_m, self._cell_index = _create_grid(position_m, bytes_per_cell)
        direct_length_m = mounting.predict_measurement(position_m)[:, RANGE_INDEX, None]
        path_length_m = reflections[..., REFLECTION_EXCESS_LENGTH] + direct_length_m
        geometry = _TrainingGeometry(
            position_m=position_m,
            position_cells=(position_m - self._origin_m) / self._cell_size_m,
            image_position_m=mounting.compute_position(np.arcsin(reflections[..., REFLECTION_U]), path_length_m),
            y_axis=tuple(mounting.y_axis.tolist()),
            ue_z_m=float(mounting.ue_z_m),
            cell_size_m=self._cell_size_m,
        )
        self._log_ratio = _build_table(reflections.astype(np.float32), geometry, self._cell_index, self._binning)

    def compute_log_likelihood(
        self, reflections: FloatArray, position_m: FloatArray, length_offsets_m: FloatArray | None = None
    ) -> FloatArray:
        """Return the log-likelihood ratio, [snapshots, positions], of `reflections` at each of `position_m`.

        `reflections` is [snapshots, reflections, 3] and `position_m` is [snapshots, positions, 2]. The result is the
        weighted sum of the table's and the anchors' ratios, and NaN at the positions that neither maps. With
        `length_offsets_m`, [snapshots, reflections], it assumes that the map's excess path lengths are longer by those.
        """
        # One type of each array for all callers, so that the warm-up has compiled the kernels for them.
        reflections = np.array(reflections, np.float32, order="C")
        position_m = np.ascontiguousarray(position_m, float)
        corrected = reflections
        if length_offsets_m is not None:
            corrected = reflections.copy()
            corrected[..., REFLECTION_EXCESS_LENGTH] += length_offsets_m
        log_ratio = self.compute_table_log_likelihood(corrected, position_m, self._weights.table)
        if self.anchor_map and self._weights.anchors > 0:
            self.anchor_map.add_log_likelihood(reflections, position_m, self._weights.anchors, log_ratio, corrected)
        return log_ratio

    def compute_table_log_likelihood(
        self, reflections: FloatArray, position_m: FloatArray, weight: float = 1.0
    ) -> FloatArray:
        """Return the table's part of `compute_log_likelihood` for `reflections` at `position_m`, with `weight`."""
        grid = (self._origin_m, self._cell_size_m)
        return _look_up_log_likelihood(
            self._log_ratio, self._cell_index, self._binning, grid, reflections, position_m, weight
        )

    def reweight_samples(
        self, reflections: FloatArray, position_m: FloatArray, weight: FloatArray, unchanged_fraction: float
    ) -> None:
        """Multiply `weight`, [samples], in place by the likelihood of `reflections` at `position_m`, [samples, 2].

        `reflections` is [reflections, 3]. The likelihood is `UNINFORMATIVE_ODDS` plus the map's ratio, or
        `unmapped_likelihood_ratio` at an unmapped position. `outlier_fraction` of the result has a ratio of one
        instead. The sum of the weights is preserved, and `unchanged_fraction` of each weight is not redistributed.
        """
        log_ratio = self.compute_log_likelihood(reflections[None], position_m[None])[0]
        _reweight_samples(log_ratio, weight, unchanged_fraction)

    def compute_back_lobe_log_odds(self, u: float, reflections: FloatArray) -> float:
        """Return the log-likelihood ratio that a first path at `u` with `reflections` arrives from behind the array."""
        mean_strength = sum(reflections[:, REFLECTION_STRENGTH].tolist()) / len(reflections)
        return self._back_lobe_model.get_log_odds(u, mean_strength)

    def bin_reflections(self, reflections: FloatArray) -> FloatArray:
        """Return the rows of `reflections`, [reflections, 3], with a positive strength and a delay inside the table.

        In the result, the index of the nearest delay bin replaces the excess path length.
        """
        return _bin_reflections(reflections, self._binning)

    @cached_property
    def polar_tables(self) -> PolarTables:
        """The map on a polar grid that spans the training ranges in steps of half a cell."""
        mounting = self._mounting
        min_range_m, _, max_range_m = np.hypot(self.ground_range_quantiles_m, mounting.ue_z_m)
        first_range_m = max(min_range_m - self._cell_size_m, abs(mounting.ue_z_m), self._cell_size_m / 2)  # never zero
        range_m = np.arange(first_range_m, max_range_m + 2 * self._cell_size_m, self._cell_size_m / 2)
        u = np.linspace(-1, 1, PARAMETERS.polar_u_count)[:, None] * self._binning.max_unambiguous_u
        position_m = mounting.compute_position(np.arcsin(u), range_m)
        # The grid's border cells are unmapped, so clipping marks all positions outside it as unmapped.
        x_index, y_index = np.moveaxis((position_m - self._origin_m) // self._cell_size_m, -1, 0).astype(int)
        x_count, y_count = self._cell_index.shape
        cell_index = self._cell_index[x_index.clip(0, x_count - 1), y_index.clip(0, y_count - 1)]

        axis_x, axis_y, axis_z = mounting.y_axis
        elevation_sine = mounting.ue_z_m / range_m
        u_amplitude = math.copysign(math.hypot(axis_x, axis_y), axis_y) * np.sqrt(1 - elevation_sine**2)
        return PolarTables(
            log_ratio=self._log_ratio,
            cell_index=cell_index.astype(np.int32),
            direction_cosine_v=mounting.predict_measurement(position_m)[..., V_INDEX].astype(np.float32),
            range_m=range_m,
            u_arcs=np.column_stack([axis_z * elevation_sine, u_amplitude]),
        )


def _create_grid(position_m: FloatArray, bytes_per_cell: int) -> tuple[FloatArray, float, IntArray]:
    """Return the finest grid around `position_m`, [samples, 2], whose mapped cells of `bytes_per_cell` fit the limit.

    The result is the origin in metres, [2]; the cell size in metres; and the table index of each cell, [x, y], which is
    -1 for an unmapped cell.
    """
    margin_cells = PARAMETERS.kernel_radius_cells + 1
    cell_size_m = PARAMETERS.min_cell_size_m
    while True:
        origin_m = position_m.min(0) - margin_cells * cell_size_m
        position_cells = (position_m - origin_m) / cell_size_m
        x_count, y_count = (position_cells.max(0) + margin_cells + 1).astype(int)
        is_mapped = _count_nearby_samples(position_cells, x_count, y_count) > 0
        mapped_count = np.count_nonzero(is_mapped)
        if mapped_count * bytes_per_cell <= PARAMETERS.max_table_bytes:
            break
        cell_size_m *= PARAMETERS.cell_growth_factor
    cell_index = np.full(is_mapped.shape, -1)
    cell_index[is_mapped] = np.arange(mapped_count)
    return origin_m, cell_size_m, cell_index


@compile_kernel
def _count_nearby_samples(position_cells: FloatArray, x_count: int, y_count: int) -> IntArray:
    """Count the `position_cells` within the kernel radius of each cell's centre, [`x_count`, `y_count`]."""
    radius = PARAMETERS.kernel_radius_cells
    sample_count = np.zeros((x_count, y_count), np.int64)
    for x, y in position_cells:
        for x_index in range(int(x) - radius, int(x) + radius + 1):
            for y_index in range(int(y) - radius, int(y) + radius + 1):
                if (x_index + 0.5 - x) ** 2 + (y_index + 0.5 - y) ** 2 < radius**2:
                    sample_count[x_index, y_index] += 1
    return sample_count


@compile_kernel
def _convert_to_bins(reflection: FloatArray, binning: _Binning) -> tuple[float, float, float]:
    """Return the fractional delay bin and u bin of `reflection` under `binning`, and its strength.

    The strength is zero if the delay is outside the table.
    """
    delay_bin = reflection[REFLECTION_EXCESS_LENGTH] / binning.delay_bin_m
    u_bin = (reflection[REFLECTION_U] / binning.max_unambiguous_u + 1) / 2 * binning.u_bin_count
    is_resolved = reflection[REFLECTION_EXCESS_LENGTH] > binning.min_excess_length_m
    if is_resolved and delay_bin < PARAMETERS.delay_bin_count - DELAY_MARGIN_BINS:
        return delay_bin, u_bin, np.float64(reflection[REFLECTION_STRENGTH])
    return 0.0, u_bin, 0.0


@compile_kernel
def _bin_reflections(reflections: FloatArray, binning: _Binning) -> FloatArray:
    """Return those of `reflections` that have a strength under `binning`, with the delay bin as the first column."""
    binned = np.empty_like(reflections)
    count = 0
    for reflection in reflections:
        delay_bin, _, strength = _convert_to_bins(reflection, binning)
        if strength > 0:
            binned[count, REFLECTION_EXCESS_LENGTH] = round(delay_bin)
            binned[count, REFLECTION_U] = reflection[REFLECTION_U]
            binned[count, REFLECTION_STRENGTH] = strength
            count += 1
    return binned[:count]


@compile_kernel
def _add_to_density(density: FloatArray, reflections: FloatArray, weight: float, binning: _Binning) -> None:
    """Add a triangular kernel for each of `reflections` to `density`, [delay bins, u bins] under `binning`.

    Its height is `weight` times the reflection's strength. u wraps around, as grating lobes do.
    """
    for reflection in reflections:
        delay_bin, u_bin, strength = _convert_to_bins(reflection, binning)
        if strength == 0:
            continue
        for row in range(int(delay_bin) - 1, int(delay_bin) + 3):
            delay_kernel = max(1 - abs(row - delay_bin) / PARAMETERS.kernel_half_width_bins, 0)
            for column in range(int(u_bin) - 1, int(u_bin) + 3):
                u_kernel = max(1 - abs(column - u_bin) / PARAMETERS.kernel_half_width_bins, 0)
                density[row, column % binning.u_bin_count] += weight * strength * delay_kernel * u_kernel


@compile_kernel
def _move_reflections(
    reflections: FloatArray, geometry: _TrainingGeometry, sample: int, step_m: tuple[float, float], moved: FloatArray
) -> None:
    """Write to `moved` the `reflections`, [reflections, 3], as predicted after the UE moves by `step_m` (x, y).

    `sample` is their index in `geometry`. A reflection appears to come from the UE's mirror image in a vertical wall
    midway between the two. That image moves by `step_m` mirrored in the wall, which gives the new excess path length
    and u.
    """
    ue_x_m, ue_y_m = geometry.position_m[sample]
    step_x_m, step_y_m = step_m
    axis_x, axis_y, axis_z = geometry.y_axis
    z_m = geometry.ue_z_m
    direct_length_m = math.sqrt((ue_x_m + step_x_m) ** 2 + (ue_y_m + step_y_m) ** 2 + z_m**2)
    for index in range(len(reflections)):
        image_x_m = geometry.image_position_m[sample, index, 0]
        image_y_m = geometry.image_position_m[sample, index, 1]
        normal_x = image_x_m - ue_x_m
        normal_y = image_y_m - ue_y_m
        projection = (step_x_m * normal_x + step_y_m * normal_y) / (normal_x**2 + normal_y**2 + EPSILON)
        x_m = image_x_m + step_x_m - 2 * projection * normal_x
        y_m = image_y_m + step_y_m - 2 * projection * normal_y
        length_m = math.sqrt(x_m**2 + y_m**2 + z_m**2) + EPSILON
        moved[index, REFLECTION_EXCESS_LENGTH] = length_m - direct_length_m
        moved[index, REFLECTION_U] = (x_m * axis_x + y_m * axis_y + z_m * axis_z) / length_m
        moved[index, REFLECTION_STRENGTH] = reflections[index, REFLECTION_STRENGTH]


@compile_kernel
def _build_table(
    reflections: FloatArray, geometry: _TrainingGeometry, cell_index: IntArray, binning: _Binning
) -> IntArray:
    """Return the quantized log-likelihood ratios, [delay bins, u bins, cells], of the training `reflections`.

    `geometry` gives their positions, `cell_index` the mapped cells and `binning` the bins. Each of n samples in one
    cell has the weight 1 / √n, so that a stop does not dominate its neighbourhood.
    """
    position_cells = geometry.position_cells
    samples_per_cell = np.zeros(cell_index.shape)
    for x, y in position_cells:
        samples_per_cell[int(x), int(y)] += 1
    sample_weight = np.array([1 / math.sqrt(samples_per_cell[int(x), int(y)]) for x, y in position_cells])

    density = np.zeros((PARAMETERS.delay_bin_count, binning.u_bin_count), np.float32)
    sample_weight_sum = sample_weight.sum()
    for index in range(len(reflections)):
        _add_to_density(density, reflections[index], sample_weight[index] / sample_weight_sum, binning)
    # Averaging with a uniform density limits the ratio of a reflection that is rare on the site.
    background_density = 0.5 * (density + density.mean()) + EPSILON

    table = np.empty((*density.shape, cell_index.max() + 1), np.int8)
    moved = np.empty_like(reflections[0])
    for x_index in range(cell_index.shape[0]):
        is_near_in_x = np.abs(position_cells[:, 0] - x_index - 0.5) < PARAMETERS.kernel_radius_cells
        nearby_samples = np.flatnonzero(is_near_in_x)
        for y_index in range(cell_index.shape[1]):
            if cell_index[x_index, y_index] < 0:
                continue
            density[:] = 0
            weight_sum = PARAMETERS.prior_sample_count
            for sample in nearby_samples:
                step_x = x_index + 0.5 - position_cells[sample, 0]  # to the cell's centre, in cells
                step_y = y_index + 0.5 - position_cells[sample, 1]
                squared_distance = step_x**2 + step_y**2
                if squared_distance < PARAMETERS.kernel_radius_cells**2:
                    weight = sample_weight[sample] * math.exp(-squared_distance / 2)
                    weight_sum += weight
                    step_m = (step_x * geometry.cell_size_m, step_y * geometry.cell_size_m)
                    _move_reflections(reflections[sample], geometry, int(sample), step_m, moved)
                    _add_to_density(density, reflections[sample], weight * (1 - PARAMETERS.specular_fraction), binning)
                    _add_to_density(density, moved, weight * PARAMETERS.specular_fraction, binning)
            _write_log_ratios(density, weight_sum, background_density, table[:, :, cell_index[x_index, y_index]])
    return table


@compile_kernel
def _write_log_ratios(density: FloatArray, weight_sum: float, background_density: FloatArray, output: IntArray) -> None:
    """Write one cell's quantized log(ε + (1 - ε) p / `background_density`) to `output`, [delay bins, u bins].

    p = (`density` + `prior_sample_count` `background_density`) / `weight_sum`, and ε is `clutter_fraction`.
    """
    predictable_fraction = 1 - PARAMETERS.clutter_fraction
    empty_ratio = PARAMETERS.clutter_fraction + predictable_fraction * PARAMETERS.prior_sample_count / weight_sum
    empty_value = round(QUANTIZATION_SCALE * math.log(empty_ratio))  # most bins are empty, which saves the logarithm
    for row, column in np.ndindex(density.shape):
        if density[row, column] == 0:
            output[row, column] = empty_value
        else:
            relative_density = density[row, column] / (weight_sum * background_density[row, column])
            ratio = empty_ratio + predictable_fraction * relative_density
            output[row, column] = min(round(QUANTIZATION_SCALE * math.log(ratio)), MAX_TABLE_VALUE)


@compile_kernel
def _look_up_log_likelihood(
    table: IntArray,
    cell_index: IntArray,
    binning: _Binning,
    grid: tuple[FloatArray, float],
    reflections: FloatArray,
    position_m: FloatArray,
    weight: float,
) -> FloatArray:
    """Implement `MultipathMap.compute_table_log_likelihood` for `reflections`, `position_m` and `weight`.

    Each reflection selects the nearest bin of `table` under `binning`, and each position its cell in `cell_index`.
    `grid` is the cells' origin and size.
    """
    origin_m, cell_size_m = grid
    log_likelihood = np.full(position_m.shape[:2], np.nan)
    flat_table = table.reshape(-1, table.shape[2])  # [bins, cells]
    bin_indices = np.empty(reflections.shape[1], np.int64)
    strengths = np.empty(reflections.shape[1])
    for snapshot in range(len(reflections)):
        count = 0
        for reflection in reflections[snapshot]:
            delay_bin, u_bin, strength = _convert_to_bins(reflection, binning)
            if strength > 0:
                bin_indices[count] = round(delay_bin) * binning.u_bin_count + round(u_bin) % binning.u_bin_count
                strengths[count] = strength
                count += 1
        for position in range(position_m.shape[1]):
            x = (position_m[snapshot, position, 0] - origin_m[0]) / cell_size_m
            y = (position_m[snapshot, position, 1] - origin_m[1]) / cell_size_m
            is_on_grid = 0 <= x < cell_index.shape[0] and 0 <= y < cell_index.shape[1]
            cell = cell_index[int(x), int(y)] if is_on_grid else -1
            if cell >= 0:
                total = 0.0
                for index in range(count):
                    total += strengths[index] * flat_table[bin_indices[index], cell]
                log_likelihood[snapshot, position] = weight * total / QUANTIZATION_SCALE
    return log_likelihood


@compile_kernel
def _reweight_samples(log_ratio: FloatArray, weight: FloatArray, unchanged_fraction: float) -> None:
    """Implement `MultipathMap.reweight_samples` for its `weight` and `unchanged_fraction`, given their `log_ratio`."""
    likelihood = np.full(len(weight), PARAMETERS.unmapped_likelihood_ratio)
    outlier_likelihood = likelihood.copy()
    prior_sum = 0.0
    posterior_sum = WEIGHT_EPSILON
    outlier_sum = WEIGHT_EPSILON
    for sample in range(len(weight)):
        if not math.isnan(log_ratio[sample]):
            likelihood[sample] = UNINFORMATIVE_ODDS + math.exp(log_ratio[sample])
            outlier_likelihood[sample] = UNINFORMATIVE_ODDS + 1
        prior_sum += weight[sample]
        posterior_sum += weight[sample] * likelihood[sample]
        outlier_sum += weight[sample] * outlier_likelihood[sample]
    for sample in range(len(weight)):
        ratio = (1 - PARAMETERS.outlier_fraction) * likelihood[sample] / posterior_sum
        ratio += PARAMETERS.outlier_fraction * outlier_likelihood[sample] / outlier_sum
        weight[sample] *= unchanged_fraction + (1 - unchanged_fraction) * ratio * prior_sum
