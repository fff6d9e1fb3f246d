"""The likelihood, from one snapshot, of the changes after which the first path still fits the array perfectly.

Each such change shifts the position that is computed from the first path. The reflections were measured at the true
position, so they match the multipath map only once the change is undone.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths, extract_reflections
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.integrity.manifold_residuals import ArrayManifold, compute_gradient_residuals
from nr_positioning.estimation.integrity.map_selection import select_multipath_map
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.estimation.model.monitor_profile import ArrayChange
from nr_positioning.estimation.model.multipath_map import (
    QUANTIZATION_SCALE,
    REFLECTION_STRENGTH,
    UNINFORMATIVE_ODDS,
    MultipathMap,
)

# The weight of the reflections' evidence between an array and its mirror image. Assumed: low because
# the two sides of a building often differ only in their goods.
MIRROR_EVIDENCE_WEIGHT = 0.25
# The least mean log-likelihood that strong reflections have at the true position. Assumed.
MIN_MEAN_LOG_LIKELIHOOD = 0.2

ZERO_CHANGE_GRID = np.zeros(1)  # the sizes at which to evaluate a likelihood for no change only


class ChangeLikelihoodParameters(NamedTuple):
    """The tuning of `ChangeLikelihood`."""

    # The spacing of the sizes of a horizontal phase gradient, in u. Assumed.
    gradient_y_step: float = 0.01
    # The spacing of the yaw offsets. Assumed.
    yaw_step_rad: float = 0.01
    # The spacing of the common delays, as ranges. Assumed.
    common_delay_step_m: float = 0.1
    # The spacing of the sizes of a vertical phase gradient, in v. Assumed.
    gradient_z_step: float = 0.004
    # The stride over the map's ranges where the range is unknown. Assumed.
    unknown_range_stride: int = 2
    # The number of the map's ranges on each side of a ToA range over which the likelihood is averaged. Assumed.
    toa_range_radius: int = 1
    # The std of the first path's v about the value that a position implies. Assumed.
    elevation_std: float = 0.016
    # The weight of a fictitious cell with a likelihood ratio of 1, which defines the result outside the map. Assumed.
    uninformative_cell_weight: float = 0.1
    # The total strength of the reflections that yields `MIN_MEAN_LOG_LIKELIHOOD`, with a ToA range and without.
    # Assumed.
    reference_strength_with_range: float = 2.0
    reference_strength_without_range: float = 4.0
    # The expected log-likelihood grows with this power of the relative strength, up to this relative strength. Assumed.
    strength_exponent: int = 3
    max_relative_strength: float = 1.1
    # The delay, in units of 1 / bandwidth, by which a path is clearly earlier or later than the strongest. Assumed.
    min_path_separation_bins: int = 2
    # The pseudo-count that is added to the numbers of earlier and of later paths. Assumed.
    path_pseudo_count: float = 0.5


PARAMETERS = ChangeLikelihoodParameters()

_GRID_STEP_BY_TYPE = (
    PARAMETERS.gradient_y_step,
    PARAMETERS.yaw_step_rad,
    PARAMETERS.common_delay_step_m,
    PARAMETERS.gradient_z_step,
)
_MIRROR_SIGNS = np.array([1, -1, 1], np.float32)  # for a reflection's excess length, u and strength


class ChangeType(IntEnum):
    """A type of calibration change, with the unit of its size."""

    PHASE_GRADIENT_Y = 0  # a linear phase across the array, as the shift that it adds to every path's u
    YAW = 1  # an anticlockwise rotation of the gNB about the vertical, in radians
    COMMON_DELAY = 2  # a delay of all RF chains, as the range that it adds, in metres
    PHASE_GRADIENT_Z = 3  # a linear phase along the vertical, as the shift that it adds to every path's v

    @property
    def grid_step(self) -> float:
        """The spacing of the sizes at which this change is evaluated."""
        return _GRID_STEP_BY_TYPE[self]

    @property
    def change(self) -> ArrayChange:
        """The key of this type in a `MonitorProfile`."""
        return ArrayChange[self.name]


AOA_CHANGE_TYPES = (ChangeType.PHASE_GRADIENT_Y, ChangeType.YAW)  # those that shift the first path's u


class _PolarMap(NamedTuple):
    """A multipath map, indexed by the first path's u and range. The arrays are `MultipathMap.polar_tables`."""

    log_ratio_table: IntArray  # [delay bins, u bins, cells] the quantized log-likelihood ratio of one reflection
    cell_index: IntArray  # [u samples, ranges] the cell at that position, or -1 outside the map
    expected_v: FloatArray  # [u samples, ranges] the first path's v at that position
    range_m: FloatArray  # [ranges], evenly spaced
    ground_circles: FloatArray  # [ranges, 2] the centre and the signed radius of the u of all positions at that range
    quantization_scale: int  # the table's steps per nat
    uninformative_odds: float  # that a snapshot's reflections carry no information on the position


class _ScanMeasurement(NamedTuple):
    """One snapshot, as `_scan_change_sizes` reads it."""

    u: float  # of the first path
    v: float
    range_m: float  # NaN to consider every range
    u_period: float  # of the grating lobes
    v_period: float
    binned_reflections: FloatArray  # [reflections, 3] delay bin, u and strength


# The records enter the kernel as plain tuples, because Numba dispatches on named tuples more slowly.
type _PolarMapFields = tuple[IntArray, IntArray, FloatArray, FloatArray, FloatArray, int, float]
type _ScanMeasurementFields = tuple[float, float, float, float, float, FloatArray]


@dataclass(eq=False)
class ChangeLikelihood:
    """One snapshot's evidence on the calibration: its first path, its reflections and the map to compare them with.

    A multipath log-likelihood is a log ratio against the site's average distribution of reflections. It is positive
    where the reflections match the map, and zero if they carry no information.
    """

    multipath_estimator: MultipathEstimator
    multipath_map: MultipathMap | None  # None if there is none for this UE's mounting
    direction_cosines: FloatArray  # [2] u and v of the first path
    range_m: float  # NaN unless the timing gives a ToA range
    first_path_response: ComplexArray  # [antennas]
    reflections: FloatArray  # [reflections, 3] as from `extract_reflections`
    conjugation_log_odds: float  # that the CSI is conjugated, which reverses the order of the delays
    # These exist only with a map. They are built once, because each update scans several types of change.
    _binned_reflections: FloatArray = field(init=False, repr=False)  # those that the map covers
    _map_fields: _PolarMapFields = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.multipath_map:
            self._binned_reflections = self.multipath_map.bin_reflections(self.reflections)
            self._map_fields = (*self.multipath_map.polar_tables, QUANTIZATION_SCALE, UNINFORMATIVE_ODDS)

    @classmethod
    def from_paths(
        cls, model: GnbModel, estimator: MultipathEstimator, snapshots: list[Snapshot], paths: Paths
    ) -> list[Self]:
        """Return the evidence of each of `snapshots`, with their `paths` from `estimator` and the maps of `model`."""
        front_end = estimator.front_end
        metadata = SnapshotMetadata.from_snapshots(snapshots, estimator.calibration.delay_offset_s)
        range_m = metadata.compute_range_m(paths.delay_s, front_end.delay_period_s)[:, 0].tolist()
        reflections = extract_reflections(paths)
        delay_bin_s = 1 / front_end.radio.bandwidth_hz
        conjugation_log_odds = _compute_conjugation_log_odds(paths.delay_s, paths.power, delay_bin_s).tolist()
        return [
            cls(
                estimator,
                select_multipath_map(model, snapshot.mounting),
                paths.direction_cosines[index, 0],
                range_m[index],
                paths.first_path_response[index],
                reflections[index],
                conjugation_log_odds[index],
            )
            for index, snapshot in enumerate(snapshots)
        ]

    def compute_multipath_log_likelihood(
        self, change_type: ChangeType, sizes: FloatArray, use_toa_range: bool = True
    ) -> FloatArray:
        """Return the log-likelihood of the reflections for each of `sizes`, [sizes], of a change of `change_type`.

        The likelihood is averaged over the positions that the first path allows once the change is undone. Without
        `use_toa_range`, and for a vertical gradient, those are at any range. `sizes` must have an odd length. The
        result is zero without a multipath map.
        """
        if self.multipath_map is None:
            return np.zeros(len(sizes))
        has_range = use_toa_range and change_type is not ChangeType.PHASE_GRADIENT_Z
        u, v = self.direction_cosines.tolist()
        u_period, v_period = self.multipath_estimator.front_end.radio.grating_lobe_period_uv.tolist()
        range_m = self.range_m if has_range else math.nan
        measurement = (u, v, range_m, u_period, v_period, self._binned_reflections)
        log_likelihood: FloatArray = _scan_change_sizes(self._map_fields, measurement, int(change_type), sizes)
        return log_likelihood

    def compute_expected_log_likelihood(self) -> float:
        """Return the multipath log-likelihood that reflections of this strength should reach at the true position.

            MIN_MEAN_LOG_LIKELIHOOD min(Σ strength / reference strength, max_relative_strength) ^ strength_exponent

        If no size of a change reaches it, the gNB has probably moved. It tends to zero for weak reflections, which
        match no position even with a correct calibration. It is zero without a multipath map.
        """
        if self.multipath_map is None:
            return 0.0
        total_strength: float = sum(self._binned_reflections[:, REFLECTION_STRENGTH].tolist())
        reference_strength = PARAMETERS.reference_strength_with_range
        if math.isnan(self.range_m):
            reference_strength = PARAMETERS.reference_strength_without_range
        relative_strength = min(total_strength / reference_strength, PARAMETERS.max_relative_strength)
        return MIN_MEAN_LOG_LIKELIHOOD * relative_strength**PARAMETERS.strength_exponent

    def compute_back_lobe_log_odds(self) -> float:
        """Return the log-likelihood ratio that the array faces backwards, which makes the reflections seem stronger."""
        if self.multipath_map is None:
            return 0.0
        return self.multipath_map.compute_back_lobe_log_odds(float(self.direction_cosines[0]), self.reflections)

    def create_mirror_image(self) -> ChangeLikelihood:
        """Return the evidence that this snapshot would give with the antennas in reverse order along y.

        That negates every path's u. The first path's response had each RF chain's phase removed at its original
        antenna, so `mirrored_chain_ratio` replaces that phase by the one of the new antenna.
        """
        estimator = self.multipath_estimator
        mirrored_response = self.first_path_response[estimator.front_end.radio.mirrored_antenna_order]
        return ChangeLikelihood(
            estimator,
            self.multipath_map,
            np.array([-self.direction_cosines[0], self.direction_cosines[1]]),
            self.range_m,
            mirrored_response * estimator.mirrored_chain_ratio,
            self.reflections * _MIRROR_SIGNS,
            self.conjugation_log_odds,
        )

    def compute_manifold_residuals(self, sizes: FloatArray) -> FloatArray:
        """Return the first path's phase residuals in rad, [sizes, antennas], for horizontal gradients of `sizes`."""
        manifold = ArrayManifold.from_estimator(self.multipath_estimator)
        residuals_rad: FloatArray = compute_gradient_residuals(
            manifold, self.first_path_response, self.direction_cosines, sizes
        )
        return residuals_rad


@compile_kernel
def _compute_conjugation_log_odds(delay_s: FloatArray, power: FloatArray, delay_bin_s: float) -> FloatArray:
    """Return log(paths clearly before the strongest / paths clearly after it), [snapshots].

    Reflections normally follow the strongest path, and precede it in conjugated CSI. `delay_s` and `power` are
    [snapshots, paths], and `delay_bin_s` is 1 / bandwidth. Both counts start at `path_pseudo_count`.
    """
    log_odds = np.empty(len(power))
    for row in range(len(power)):
        strongest_delay_s = delay_s[row, power[row].argmax()]
        earlier_count = PARAMETERS.path_pseudo_count
        later_count = PARAMETERS.path_pseudo_count
        for path in range(power.shape[1]):
            relative_delay_bins = (delay_s[row, path] - strongest_delay_s) / delay_bin_s
            if power[row, path] > 0 and relative_delay_bins < -PARAMETERS.min_path_separation_bins:
                earlier_count += 1
            elif power[row, path] > 0 and relative_delay_bins > PARAMETERS.min_path_separation_bins:
                later_count += 1
        log_odds[row] = math.log(earlier_count / later_count)
    return log_odds


@compile_kernel
def _select_range_indices(grid_m: FloatArray, range_m: float, radius: int) -> tuple[int, int, int]:
    """Return the start, stop and stride of the indices of the evenly spaced ranges `grid_m` to evaluate.

    They extend `radius` indices to each side of `range_m`. If that is NaN, they span the grid at a coarser stride.
    """
    if math.isnan(range_m):
        return 0, len(grid_m), PARAMETERS.unknown_range_stride
    nearest_index = round((range_m - grid_m[0]) / (grid_m[1] - grid_m[0]))
    return max(nearest_index - radius, 0), min(nearest_index + radius + 1, len(grid_m)), 1


@compile_kernel
def _rotate_u(u: float, centre: float, radius: float, cos_yaw: float, sin_yaw: float) -> float:
    """Return `u` after an anticlockwise rotation of its direction about the vertical, given as `cos_yaw`, `sin_yaw`.

    At a fixed elevation, u = `centre` + `radius` sin(azimuth), so the result is `centre` + `radius` sin(azimuth + yaw).
    The direction is taken to be in front of the array, where cos(azimuth) ≥ 0.
    """
    cosine_term = math.copysign(math.sqrt(max(radius**2 - (u - centre) ** 2, 0)), radius)
    return centre + (u - centre) * cos_yaw + cosine_term * sin_yaw


@compile_kernel
def _compute_elevation_weight(v_error: float, v_period: float) -> float:
    """Return the Gaussian weight of `v_error`, which is wrapped to the nearest grating lobe at `v_period`."""
    wrapped_error = v_error - v_period * round(v_error / v_period)
    return math.exp(-0.5 * (wrapped_error / PARAMETERS.elevation_std) ** 2)


@compile_kernel
def _scan_change_sizes(
    map_fields: _PolarMapFields, measurement_fields: _ScanMeasurementFields, change_type: int, sizes: FloatArray
) -> FloatArray:
    """Return the log-likelihood of `measurement_fields` under `map_fields`, for each of `sizes` of `change_type`.

    For each size, undo the change in the first path and in the reflections. With the cells c that the first path then
    allows, their weights w, the table T and the map's uninformative odds o:

        L_c = exp(Σ_reflections strength T[delay bin, u bin, c]),    result = log((o + Σ w L / Σ w) / (o + 1))

    w is 1, except for a vertical gradient, where it is the Gaussian weight of the error of v. Both sums over the cells
    include a fictitious one with L = 1, so the result, [sizes], is zero where the first path allows no mapped cell.

    The map resolves a reflection's u far more coarsely than the sizes do. Horizontal changes are therefore evaluated
    at every second size and interpolated, and `sizes` must have an odd length.
    """
    polar_map = _PolarMap(*map_fields)
    measurement = _ScanMeasurement(*measurement_fields)
    u_sample_count, range_count = polar_map.cell_index.shape
    _, u_bin_count, map_cell_count = polar_map.log_ratio_table.shape
    table = polar_map.log_ratio_table.reshape(-1, map_cell_count)
    circles = polar_map.ground_circles
    u_span = min(measurement.u_period, 2.0)  # the width of the map's u axis; u lies in [-1, 1]
    unit_radius = math.copysign(1.0, circles[0, 1])  # reflections are taken to arrive horizontally
    nats_per_step = np.float32(1 / polar_map.quantization_scale)
    size_stride = 2 if change_type <= ChangeType.YAW else 1  # 2 for PHASE_GRADIENT_Y and YAW
    range_radius = 0 if change_type == ChangeType.COMMON_DELAY else PARAMETERS.toa_range_radius

    log_likelihood = np.empty(len(sizes))
    cells = np.empty(range_count, np.uint64)  # unsigned, so that indexing needs no check for negative values
    cell_weights = np.ones(range_count)
    cell_log_ratios = np.empty(range_count, np.float32)
    for index in range(0, len(sizes), size_stride):
        shift_u = sizes[index] if change_type == ChangeType.PHASE_GRADIENT_Y else 0.0
        yaw_rad = sizes[index] if change_type == ChangeType.YAW else 0.0
        shift_m = sizes[index] if change_type == ChangeType.COMMON_DELAY else 0.0
        cos_yaw = math.cos(yaw_rad)
        sin_yaw = math.sin(yaw_rad)

        # Collect the cells along the corrected first path.
        cell_count = 0
        start, stop, stride = _select_range_indices(polar_map.range_m, measurement.range_m - shift_m, range_radius)
        for range_index in range(start, stop, stride):
            u = measurement.u - shift_u
            if yaw_rad:
                u = _rotate_u(u, circles[range_index, 0], circles[range_index, 1], cos_yaw, sin_yaw)
            u_fraction = u / u_span + 0.5
            u_index = int((u_fraction - math.floor(u_fraction)) * (u_sample_count - 1) + 0.5)
            if polar_map.cell_index[u_index, range_index] >= 0:
                cells[cell_count] = polar_map.cell_index[u_index, range_index]
                cell_log_ratios[cell_count] = 0
                if change_type == ChangeType.PHASE_GRADIENT_Z:
                    v_error = measurement.v - sizes[index] - polar_map.expected_v[u_index, range_index]
                    cell_weights[cell_count] = _compute_elevation_weight(v_error, measurement.v_period)
                cell_count += 1

        # Add the table's entries for the corrected reflections.
        for delay_bin, reflection_u, strength in measurement.binned_reflections:
            u = _rotate_u(reflection_u, 0.0, unit_radius, cos_yaw, sin_yaw) - shift_u
            table_row = np.uint64(int(delay_bin) * u_bin_count + round((u / u_span + 0.5) * u_bin_count) % u_bin_count)
            for cell in range(cell_count):
                cell_log_ratios[cell] += strength * table[table_row, cells[cell]]

        likelihood_sum = PARAMETERS.uninformative_cell_weight
        weight_sum = PARAMETERS.uninformative_cell_weight
        for cell in range(cell_count):
            likelihood_sum += cell_weights[cell] * math.exp(cell_log_ratios[cell] * nats_per_step)
            weight_sum += cell_weights[cell]
        odds = polar_map.uninformative_odds
        log_likelihood[index] = math.log((odds + likelihood_sum / weight_sum) / (odds + 1))
        if size_stride > 1 and index > 0:
            log_likelihood[index - 1] = (log_likelihood[index - 2] + log_likelihood[index]) / 2
    return log_likelihood
