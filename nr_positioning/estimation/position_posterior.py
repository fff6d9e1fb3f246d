"""The posterior of the UE's position in the horizontal plane, as weighted samples.

Each Gaussian component over the direction cosines (u, v) and the slant range is integrated along the ground range. At
each step, the direction cosine of the array's more level axis gives the bearing in closed form, and one Gauss-Newton
step refines it with both. This works for any mounting, with or without a measured range or elevation.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nr_positioning.core.array_types import FloatArray, IntArray
from nr_positioning.core.jit import compile_kernel, compile_subroutine
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.direct_path.mixture import DirectPathMixture
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata


class PosteriorParameters(NamedTuple):
    """The tuning of the position posterior. The kernels read `PARAMETERS` as compile-time constants."""

    # The probability up to which a component is ignored in the covariance. Assumed.
    negligible_probability: float = 0.002
    # The factor on a small probability in a covariance. Assumed.
    tail_inflation_factor: float = 5.0
    # The limit of an inflated probability. Derived: a distant mode of this weight has a squared Mahalanobis distance of
    # about 1 / 0.1, which is inside the 99.9% ellipse (13.8).
    max_inflated_probability: float = 0.1

    # The half width of the integration interval of a measured range, in standard deviations. Assumed.
    range_half_width_stds: float = 3.5
    # The relative standard deviation above which a measured range gets additional steps. Assumed.
    wide_range_relative_std: float = 0.1
    # The lower limit of the integration without a measured range. Assumed.
    min_range_m: float = 1.0
    # The number of integration steps with a measured range. Assumed.
    range_step_count: int = 9
    # The number of steps with only a bearing. Assumed.
    bearing_step_count: int = 24
    # The number of steps with only a bearing, if the multipath map will reweight the samples. Assumed.
    dense_step_count: int = 130
    # The number of steps if the elevation determines the range; no other count may be larger. Assumed.
    elevation_step_count: int = 200
    # A component of weight w gets the fraction min(w × this, 1) of `dense_step_count`. Assumed.
    dense_steps_per_weight: float = 3.0
    # Steps are proportional to the ground range plus an offset. This offset makes them nearly equal. Assumed.
    uniform_step_offset_m: float = 1e3
    # The lower limit of that offset without a measured range, where it is the height difference. Assumed.
    min_step_offset_m: float = 2.0

    # The exponent of an antenna element's gain pattern, cosⁿ of the angle from the boresight. Assumed.
    element_gain_exponent: int = 4
    # The element gain, relative to the front solution, below which the mirrored solution gets no sample. Assumed.
    min_mirror_gain_ratio: float = 0.01
    # The prior information of the bearing in rad⁻², which bounds the Gauss-Newton step. Assumed: a std of 0.5 rad.
    bearing_prior_information: float = 4.0
    # The limit of a sample's squared direction residual, which keeps its likelihood above zero. Assumed.
    max_chi_square: float = 60.0

    # The squared normalized distance from the highest mode at which a component's mode weight falls to 1/e. Assumed.
    mode_squared_distance: float = 8.0
    # The relative mode weight of a component that is far from the highest mode. Assumed.
    min_mode_weight: float = 1e-3


PARAMETERS = PosteriorParameters()

# As in `core/mounting.py`. A cached kernel must not read another file's constants; a test checks that they agree.
U_INDEX, V_INDEX, RANGE_INDEX = range(3)

# Each sample is the mean of a small Gaussian.
SAMPLE_DTYPE = np.dtype(
    [
        ("x_m", float),  # in the gNB frame
        ("y_m", float),
        ("u", float),  # the direction cosine of the sample's component
        ("range_m", float),  # slant range
        ("tangential_variance_m2", float),  # perpendicular to the bearing
        ("radial_variance_m2", float),  # along the bearing
        ("u_variance", float),
        ("mode_weight", float),  # a factor on the sample's weight in the estimate, but not in the covariance
    ],
    align=True,
)
SAMPLE_FIELD_COUNT = SAMPLE_DTYPE.itemsize // np.dtype(float).itemsize
type SampleArray = NDArray[np.void]  # of `SAMPLE_DTYPE`

EPSILON = 1e-9  # Assumed: prevents division by zero.
WEIGHT_EPSILON = 1e-300  # likewise for sums of weights, which can be far below `EPSILON`


@dataclass(eq=False)
class PositionSamples:
    """The weighted position samples of a batch of snapshots, concatenated."""

    start_index: IntArray  # [snapshots + 1] snapshot n has the rows start_index[n] to start_index[n + 1], exclusive
    samples: SampleArray  # [samples]
    weight: FloatArray  # [samples] not normalized, and with `inflate_tail_weight` applied to each component
    feasible_weight: FloatArray  # [snapshots] the mixture's weight that is consistent with the UE's height

    @classmethod
    def from_mixture(
        cls, mixture: DirectPathMixture, metadata: SnapshotMetadata, radio: Radio, max_range_m: float, is_dense: bool
    ) -> Self:
        """Project `mixture` onto the horizontal plane of the UE's antenna, with the mountings in `metadata`.

        Without a mounting, the samples lie in the plane of the array's boresight and y axis. A component without a
        range extends to `max_range_m`. `radio` gives the grating lobe period of v. Set `is_dense` if the multipath map
        will reweight the samples, which needs a finer spacing.
        """
        start_index, samples, weight, feasible_weight = _sample_batch(
            mixture.weight,
            mixture.mean,
            mixture.std,
            metadata.ue_z_m,
            metadata.axes,
            max_range_m,
            float(radio.grating_lobe_period_uv[V_INDEX]),
            PARAMETERS.dense_step_count if is_dense else PARAMETERS.bearing_step_count,
        )
        return cls(start_index, samples, weight, feasible_weight)

    def get_snapshot_samples(self, index: int) -> tuple[FloatArray, FloatArray]:
        """Return views of the positions, [samples, 2], and the weights, [samples], of the snapshot at `index`."""
        rows = slice(self.start_index[index], self.start_index[index + 1])
        columns = self.samples.view(np.float64).reshape(-1, SAMPLE_FIELD_COUNT)  # x and y are the first two
        return columns[rows, :2], self.weight[rows]


class _Vector(NamedTuple):
    """A vector in the gNB frame."""

    x: float
    y: float
    z: float


class _ArrayGeometry(NamedTuple):
    """The array's unit axes and the plane of the UE's antenna."""

    boresight: _Vector
    y_axis: _Vector
    z_axis: _Vector
    ue_z_m: float
    v_period: float  # of the grating lobes


class _Component(NamedTuple):
    """One Gaussian of a `DirectPathMixture`. The standard deviation of an unmeasured quantity is infinite."""

    weight: float
    u: float
    v: float
    range_m: float
    u_std: float
    v_std: float
    range_std_m: float


class _RangeGrid(NamedTuple):
    """Integration steps whose length is proportional to the ground range plus `offset_m`."""

    min_range_m: float  # slant range
    max_range_m: float  # slant range
    offset_m: float
    step_count: int


@compile_subroutine
def inflate_tail_weight(probability: float) -> float:
    """Return the weight with which an alternative of `probability` p enters a covariance.

    It is max(p, min(`tail_inflation_factor` p, `max_inflated_probability`)), or zero for a negligible p. With its true
    weight, an improbable and distant mode would lie far outside the covariance ellipse.
    """
    if probability > PARAMETERS.negligible_probability:
        inflated = min(PARAMETERS.tail_inflation_factor * probability, PARAMETERS.max_inflated_probability)
        return max(probability, inflated)
    return 0.0


@compile_kernel
def _sample_batch(
    weight: FloatArray,
    mean: FloatArray,
    std: FloatArray,
    ue_z_m: FloatArray,
    axes: FloatArray,
    max_range_m: float,
    v_period: float,
    bearing_step_count: int,
) -> tuple[IntArray, SampleArray, FloatArray, FloatArray]:
    """Sample each mixture component of each snapshot, and return the fields of `PositionSamples`.

    A component's samples together weigh its inflated weight times the likelihood of its best position.
    `weight`, `mean` and `std` are fields of `DirectPathMixture`, and `ue_z_m` and `axes` of `SnapshotMetadata`.
    `v_period` is the grating lobe period. See `_plan_range_grid` for `max_range_m` and `bearing_step_count`.
    """
    snapshot_count, component_count = weight.shape
    max_samples_per_component = 2 * PARAMETERS.elevation_step_count  # a front and a mirrored solution at each step
    capacity = max_samples_per_component * np.count_nonzero(weight > PARAMETERS.negligible_probability)
    start_index = np.zeros(snapshot_count + 1, np.int64)
    samples = np.empty(capacity, SAMPLE_DTYPE)
    sample_weight = np.empty(capacity)
    feasible_weight = np.zeros(snapshot_count)

    end = 0
    for snapshot in range(snapshot_count):
        has_mounting = not math.isnan(ue_z_m[snapshot])
        geometry = _ArrayGeometry(
            boresight=_Vector(axes[snapshot, 0, 0], axes[snapshot, 0, 1], axes[snapshot, 0, 2]),
            y_axis=_Vector(axes[snapshot, 1, 0], axes[snapshot, 1, 1], axes[snapshot, 1, 2]),
            z_axis=_Vector(axes[snapshot, 2, 0], axes[snapshot, 2, 1], axes[snapshot, 2, 2]),
            ue_z_m=ue_z_m[snapshot] if has_mounting else 0.0,
            v_period=v_period,
        )
        peak = (weight[snapshot] / std[snapshot, :, U_INDEX]).argmax()  # the component with the highest density in u
        for index in range(component_count):
            component = _Component(
                weight=weight[snapshot, index],
                u=mean[snapshot, index, U_INDEX],
                v=mean[snapshot, index, V_INDEX],
                range_m=mean[snapshot, index, RANGE_INDEX],
                u_std=std[snapshot, index, U_INDEX],
                v_std=std[snapshot, index, V_INDEX] if has_mounting else math.inf,
                range_std_m=std[snapshot, index, RANGE_INDEX],
            )
            if not component.weight > PARAMETERS.negligible_probability:  # includes NaN, as `capacity` does
                feasible_weight[snapshot] += component.weight
                continue
            grid = _plan_range_grid(component, geometry.ue_z_m, max_range_m, bearing_step_count)
            if grid.step_count == 0:
                continue
            start = end
            end, max_likelihood = _sample_component(component, geometry, grid, samples, sample_weight, start)
            feasible_weight[snapshot] += component.weight * max_likelihood

            inflated_weight = inflate_tail_weight(component.weight)
            scale = inflated_weight * max_likelihood / (sample_weight[start:end].sum() + WEIGHT_EPSILON)
            # The tail inflation is for the covariance only, so the mode weight cancels it.
            mode_weight = _compute_mode_weight(mean[snapshot], std[snapshot], index, peak)
            for row in range(start, end):
                sample_weight[row] *= scale
                samples[row]["mode_weight"] = mode_weight * component.weight / inflated_weight
        start_index[snapshot + 1] = end
    return start_index, samples[:end], sample_weight[:end], feasible_weight


@compile_subroutine
def _compute_mode_weight(mean: FloatArray, std: FloatArray, index: int, peak: int) -> float:
    """Return the influence of component `index` on the estimate, which follows precise components near `peak`.

    `mean` and `std` are [components, 3]. The influence is (exp(-d² / `mode_squared_distance`) + `min_mode_weight`) /
    σᵤ², where d² = Σ (μ - μ_peak)² / (σ² + σ_peak²) over the measured axes.
    """
    squared_distance = 0.0
    for axis in range(3):
        if std[index, axis] < math.inf:
            variance = std[index, axis] ** 2 + std[peak, axis] ** 2
            squared_distance += (mean[index, axis] - mean[peak, axis]) ** 2 / variance
    proximity = math.exp(-squared_distance / PARAMETERS.mode_squared_distance) + PARAMETERS.min_mode_weight
    return float(proximity / std[index, U_INDEX] ** 2)


@compile_subroutine
def _plan_range_grid(component: _Component, ue_z_m: float, max_range_m: float, bearing_step_count: int) -> _RangeGrid:
    """Return the integration steps of `component`; none if its range is too short for the height `ue_z_m`.

    With a measured range, the grid spans `range_half_width_stds` on each side of it. Otherwise it extends to
    `max_range_m`, or to twice the height if that is further. `bearing_step_count` is the number of steps of a
    dominant component that has only a bearing.
    """
    height_m = abs(ue_z_m)
    if component.range_std_m < math.inf:
        half_width_m = PARAMETERS.range_half_width_stds * component.range_std_m
        lower_m = max(component.range_m - half_width_m, height_m)
        upper_m = component.range_m + half_width_m
        step_count = PARAMETERS.range_step_count
        if component.range_std_m > PARAMETERS.wide_range_relative_std * component.range_m:
            step_count += bearing_step_count // 2
        return _RangeGrid(lower_m, upper_m, PARAMETERS.uniform_step_offset_m, step_count if lower_m < upper_m else 0)

    if component.v_std < math.inf:
        step_count = PARAMETERS.elevation_step_count
    else:
        fraction = min(PARAMETERS.dense_steps_per_weight * component.weight, 1)
        step_count = max(round(bearing_step_count * fraction), PARAMETERS.bearing_step_count)
    return _RangeGrid(
        min_range_m=max(PARAMETERS.min_range_m, height_m),
        max_range_m=max(max_range_m, 2 * height_m),
        offset_m=max(height_m, PARAMETERS.min_step_offset_m),
        step_count=step_count,
    )


@compile_subroutine
def _sample_component(
    component: _Component,
    geometry: _ArrayGeometry,
    grid: _RangeGrid,
    samples: SampleArray,
    weight: FloatArray,
    row: int,
) -> tuple[int, float]:
    """Write the samples of `component` on `grid` to `samples` and `weight`, starting at `row`.

    A weight is the prior of its step times the likelihood of the range and of the direction, each at most one. The
    prior is uniform in the slant range, or in its logarithm if v is measured. The element gain divides it between the
    two solutions of `_solve_positions`. Return the next free row and the largest likelihood of any step.
    """
    ue_z_m = geometry.ue_z_m
    # The edges of the steps form a geometric series in the ground range plus the offset.
    edge_m = math.sqrt((grid.min_range_m - ue_z_m) * (grid.min_range_m + ue_z_m)) + grid.offset_m
    last_edge_m = math.sqrt((grid.max_range_m - ue_z_m) * (grid.max_range_m + ue_z_m)) + grid.offset_m
    growth = (last_edge_m / edge_m) ** (1 / grid.step_count)
    max_likelihood = 0.0
    for _ in range(grid.step_count):
        step_m = edge_m * (growth - 1)
        ground_range_m = edge_m + step_m / 2 - grid.offset_m
        edge_m *= growth
        range_m = math.sqrt(ground_range_m**2 + ue_z_m**2)
        prior = step_m * ground_range_m / range_m  # the step's length in slant range
        if component.v_std < math.inf:
            prior /= range_m
        range_likelihood = 1.0
        step_variance_m2 = step_m**2 / 12  # of a uniform distribution
        if component.range_std_m < math.inf:
            range_likelihood = math.exp(-0.5 * ((range_m - component.range_m) / component.range_std_m) ** 2)
            step_variance_m2 = 0.0

        front, mirrored = _solve_positions(component, geometry, ground_range_m, range_m)
        front_gain = _compute_element_gain(front, geometry.boresight, range_m) + EPSILON
        mirrored_gain = _compute_element_gain(mirrored, geometry.boresight, range_m)
        if mirrored_gain < PARAMETERS.min_mirror_gain_ratio * front_gain + EPSILON:
            mirrored_gain = 0.0

        step_likelihood = 0.0
        for position, gain in ((front, front_gain), (mirrored, mirrored_gain)):
            if gain == 0:
                continue
            rotation_rad, variance_m2, direction_likelihood = _refine_bearing(
                component, geometry, position, ground_range_m, range_m
            )
            likelihood = range_likelihood * direction_likelihood * gain / (front_gain + mirrored_gain)
            step_likelihood += likelihood
            weight[row] = prior * likelihood
            sample = samples[row]
            sample["x_m"] = position.x - rotation_rad * position.y
            sample["y_m"] = position.y + rotation_rad * position.x
            sample["u"] = component.u
            sample["range_m"] = range_m
            sample["tangential_variance_m2"] = variance_m2
            # A distance s along an arc of radius g is s² / 2g off its tangent, and E[s⁴] = 3 σ⁴.
            sample["radial_variance_m2"] = 3 / 4 * (variance_m2 / ground_range_m) ** 2 + step_variance_m2
            sample["u_variance"] = component.u_std**2
            row += 1
        max_likelihood = max(max_likelihood, step_likelihood)
    return row, max_likelihood


@compile_subroutine
def _compute_dot_product(left: _Vector, right: _Vector) -> float:
    return left.x * right.x + left.y * right.y + left.z * right.z


@compile_subroutine
def _compute_element_gain(position: _Vector, boresight: _Vector, range_m: float) -> float:
    """Return the gain towards `position`, at the distance `range_m`: one on the `boresight`, zero behind the array."""
    cosine = max(_compute_dot_product(position, boresight), 0) / range_m
    return cosine**PARAMETERS.element_gain_exponent


@compile_subroutine
def _solve_positions(
    component: _Component, geometry: _ArrayGeometry, ground_range_m: float, range_m: float
) -> tuple[_Vector, _Vector]:
    """Return the two positions p at `ground_range_m` with a · p = `range_m` c; the one with the larger x is first.

    a is the more level of the measured axes in `geometry`, and c its direction cosine in `component`. The positions are
    mirror images in the vertical plane through a. If there is no solution, both are the nearest point in that plane.
    """
    if component.v_std < math.inf and abs(geometry.z_axis.z) < abs(geometry.y_axis.z):
        axis = geometry.z_axis
        direction_cosine = component.v
    else:
        axis = geometry.y_axis
        direction_cosine = component.u
    horizontal_length = math.hypot(axis.x, axis.y) + EPSILON
    unit_x = axis.x / horizontal_length
    unit_y = axis.y / horizontal_length
    parallel_m = (range_m * direction_cosine - axis.z * geometry.ue_z_m) / horizontal_length
    parallel_m = min(max(parallel_m, -ground_range_m), ground_range_m)
    normal_m = math.copysign(math.sqrt(max(ground_range_m**2 - parallel_m**2, 0)), axis.y)
    return (
        _Vector(parallel_m * unit_x + normal_m * unit_y, parallel_m * unit_y - normal_m * unit_x, geometry.ue_z_m),
        _Vector(parallel_m * unit_x - normal_m * unit_y, parallel_m * unit_y + normal_m * unit_x, geometry.ue_z_m),
    )


@compile_subroutine
def _refine_bearing(
    component: _Component, geometry: _ArrayGeometry, position: _Vector, ground_range_m: float, range_m: float
) -> tuple[float, float, float]:
    """Take one Gauss-Newton step from `position` along the circle of radius `ground_range_m`, at slant `range_m`.

    With the residuals e of the direction cosines of `component`, in standard deviations, and the derivatives J of their
    predictions by the arc length, the information is H = Σ J² + prior and the step is Σ J e / H. Return the step as a
    rotation in radians, its variance 1 / H in m², and the likelihood exp(-χ² / 2) of the remaining residuals.
    """
    y_axis = geometry.y_axis
    residual = (component.u - _compute_dot_product(position, y_axis) / range_m) / component.u_std
    jacobian = (position.x * y_axis.y - position.y * y_axis.x) / (ground_range_m * range_m * component.u_std)
    information = PARAMETERS.bearing_prior_information / ground_range_m**2 + jacobian**2
    gradient = jacobian * residual
    chi_square = residual**2
    if component.v_std < math.inf:
        z_axis = geometry.z_axis
        v_error = component.v - _compute_dot_product(position, z_axis) / range_m
        residual = (v_error - geometry.v_period * round(v_error / geometry.v_period)) / component.v_std
        jacobian = (position.x * z_axis.y - position.y * z_axis.x) / (ground_range_m * range_m * component.v_std)
        information += jacobian**2
        gradient += jacobian * residual
        chi_square += residual**2
    remaining_chi_square = min(chi_square - gradient**2 / information, PARAMETERS.max_chi_square)
    return gradient / information / ground_range_m, 1 / information, math.exp(-0.5 * remaining_chi_square)
