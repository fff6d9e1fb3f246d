"""The factors of the smoother's graph: odometry, direct path, reflections and the map, each with its Jacobians.

Besides the poses, factors depend on static parameters: blocks of unknowns that are constant over a recording.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, Self, override

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray, IntArray
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, Mounting
from nr_positioning.core.se2 import compute_relative_pose, create_rotation_matrix, wrap_angle
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.localization.models.array_bias_prior import evaluate_array_bias_modes
from nr_positioning.localization.models.odometry_model import OdometryNoise, compute_bias_jacobian


class GnbParameter(StrEnum):
    """The blocks of static parameters of a gNB. Each virtual anchor adds a block under another name."""

    POSE = "pose"  # [3] x, y and yaw of the gNB in the graph's frame
    CLOCK_OFFSET = "clock_offset"  # [1] the seconds to add to the gNB's stamps
    MEASUREMENT_OFFSETS = "measurement_offsets"  # [2] of the direction cosine u, and of the range in metres
    ARRAY_BIAS = "array_bias"  # [ARRAY_BIAS_MODE_COUNT] the weights of the modes of the bias in u
    GROUND_REFLECTION_BIAS = "ground_reflection_bias"  # [harmonics] the amplitudes of the range bias, in metres
    SCATTERING_BIAS = "scattering_bias"  # [modes] the weights of the bias in u from scatterers; absent without them
    EXCESS_LENGTH_OFFSET = "excess_length_offset"  # [1] of the reflections off walls, in metres; absent without a map


type ParameterKey = tuple[str, str]  # the gNB's name and the block's name
type StaticParameters = dict[ParameterKey, FloatArray]

ODOMETRY_BIAS_KEY = ("", "odometry_bias")  # belongs to no gNB; `odometry_model` defines its elements
ANTENNA_KEY = ("", "antenna_in_base")  # x and y of the antenna in the robot's base frame, in metres

DIRECT_PATH_AXES = (U_INDEX, RANGE_INDEX)  # the axes of (u, v, range) that `DirectPathFactor` uses
DIRECT_PATH_U_COLUMN = DIRECT_PATH_AXES.index(U_INDEX)
DIRECT_PATH_RANGE_COLUMN = DIRECT_PATH_AXES.index(RANGE_INDEX)

FIRST_GROUND_REFLECTION_HARMONIC = 8  # Assumed: slower harmonics are left out of the range bias
MIN_TOTAL_DISTANCE_M = 1e-9  # Assumed: avoids a division by zero if the robot never moves forward or back.
MIN_ODOMETRY_VARIANCE = 1e-6  # Assumed: (1 mm)² and (1 mrad)², so that a step at standstill has a finite weight
GRADIENT_STEP_M = 1e-3  # Assumed: far below the pixel of a map


class Prediction(NamedTuple):
    """A factor's predicted measurements and their Jacobians."""

    value: FloatArray  # [n, axes]
    position_jacobian: FloatArray  # [n, axes, 2] by the antenna's position in the gNB frame
    parameter_jacobians: StaticParameters  # [n, axes, block size] for each block that the factor depends on


class LinearizedFactor(NamedTuple):
    """A factor's n residuals and their Jacobians at one estimate of the graph."""

    residual: FloatArray  # [n, axes] predicted minus measured
    std: FloatArray  # [n, axes]
    squared_distance: FloatArray  # [n, axes] the squared normalized residual, which the robust loss is applied to
    weight: FloatArray  # [n]
    node_index: IntArray  # [n]
    node_jacobian: FloatArray  # [n, axes, 3] by that node's pose; or [n, axes, 6] by it and the next node's
    parameter_jacobians: StaticParameters  # [n, axes, block size] for each block that the factor depends on


@dataclass(frozen=True, eq=False)
class OdometryFactor:
    """Constrains each pair of consecutive node poses x to the step Δ that odometry measured between them.

        eᵢ = xᵢ⁻¹ ∘ xᵢ₊₁ - Δᵢ - Jᵢ b

    b is the odometry bias and J its Jacobian from `compute_bias_jacobian`.
    """

    nodes: Trajectory  # the odometry's poses at the nodes
    noise: OdometryNoise

    def compute_linearization(self, node_poses: FloatArray, bias: FloatArray) -> LinearizedFactor:
        """Linearize the factor at the estimates `node_poses`, [nodes, 3], and `bias`, [5].

        The position noise is stated in the odometry's metres, so its standard deviation σ scales with the ratio of
        true to measured distance. Otherwise a smaller trajectory would have smaller residuals, and the fit would shrink
        it. The Jacobian by the bias is therefore σ ∂(e / σ)/∂b.
        """
        measured_step = compute_relative_pose(self.nodes.pose[:-1], self.nodes.pose[1:])
        estimated_step = compute_relative_pose(node_poses[:-1], node_poses[1:])
        elapsed_s = np.diff(self.nodes.stamp_ns) / 1e9
        bias_jacobian = compute_bias_jacobian(measured_step, elapsed_s)

        residual = estimated_step - measured_step - bias_jacobian @ bias
        residual[:, 2] = wrap_angle(residual[:, 2])

        forward_m = measured_step[:, 0]
        total_distance_m = abs(forward_m).sum() + MIN_TOTAL_DISTANCE_M
        distance_ratio_gradient = np.sign(forward_m) @ bias_jacobian[:, 0] / total_distance_m  # [5] by the bias
        distance_ratio = 1 + distance_ratio_gradient @ bias  # true over measured, for the whole trajectory
        variance = self.noise.compute_step_variance(measured_step, elapsed_s) + MIN_ODOMETRY_VARIANCE
        std = np.sqrt(variance) * [distance_ratio, distance_ratio, 1]
        bias_jacobian[:, :2] += residual[:, :2, None] * distance_ratio_gradient / distance_ratio

        return LinearizedFactor(
            residual=residual,
            std=std,
            # A slip corrupts the whole step, so its three axes share one outlier weight.
            squared_distance=((residual / std) ** 2).mean(1, keepdims=True).repeat(3, 1),
            weight=np.ones(len(residual)),
            node_index=np.arange(len(residual)),
            node_jacobian=_compute_step_jacobian(estimated_step, node_poses[:-1, 2]),
            parameter_jacobians={ODOMETRY_BIAS_KEY: -bias_jacobian},
        )


def _compute_step_jacobian(step: FloatArray, start_yaw_rad: FloatArray) -> FloatArray:
    """Return the [n, 3, 6] Jacobian of `step`, [n, 3], by its start pose, of yaw `start_yaw_rad`, and its end pose."""
    cos = np.cos(start_yaw_rad)
    sin = np.sin(start_yaw_rad)
    zeros = np.zeros(len(step))
    ones = np.ones(len(step))
    rows = [
        [-cos, -sin, step[:, 1], cos, sin, zeros],
        [sin, -cos, -step[:, 0], -sin, cos, zeros],
        [zeros, zeros, -ones, zeros, zeros, ones],
    ]
    return np.array(rows).transpose(2, 0, 1)


@dataclass(frozen=True, eq=False)
class RadioFactor(ABC):
    """A batch of n measurements by one gNB that depend on the position of the robot's antenna."""

    gnb: str
    stamp_ns: IntArray  # [n] on the gNB's clock
    value: FloatArray  # [n, axes]
    std: FloatArray  # [n, axes]; infinite where an axis was not measured
    weight: FloatArray  # [n] discounts correlated measurements; see `compute_decorrelation_weight`

    @abstractmethod
    def predict_measurement(self, position_m: FloatArray, parameters: StaticParameters) -> Prediction:
        """Predict `value` from the antenna's `position_m` in the gNB frame, [n, 2], and the static `parameters`."""


@dataclass(frozen=True, eq=False)
class DirectPathFactor(RadioFactor):
    """The direction cosine u (AoA) and the slant range r (ToA) of the direct path, for an antenna at p.

        û = u(p) + u₀ + Σₖ aₖ φₖ(u(p)) + Σₖ bₖ ψₖ
        r̂ = r(p) + r₀ + Σₖ cₖ (cos(π k z / r̃) - μₖ)

    u₀ and r₀ are the measurement offsets, and φₖ the modes of the array's bias. The last sum is the ground-reflection
    range bias, for an antenna at the height z in the gNB frame: the reflection's excess path length is inversely
    proportional to r, so the bias is a sum of harmonics in z / r. μₖ is each harmonic's mean over the route, which on a
    narrow route is indistinguishable from r₀. ψₖ are the modes of the bias from scatterers, at each measurement.

    r̃ is the range at an earlier estimate of p, and stays fixed. If the harmonics followed p, the solver could explain
    other errors by stretching the route along their oscillation.
    """

    mounting: Mounting
    harmonics: FloatArray | None = None  # cos(π k z / r̃) - μₖ, [n, harmonics]
    scattering_modes: FloatArray | None = None  # ψ, [n, modes]

    def add_harmonics(self, position_m: FloatArray, harmonic_count: int) -> Self:
        """Return the factor with `harmonic_count` harmonics at the estimated `position_m`, [n, 2]."""
        range_m = compute_slant_range(position_m, self.mounting.ue_z_m)
        harmonic_numbers = FIRST_GROUND_REFLECTION_HARMONIC + np.arange(harmonic_count)
        harmonics = np.cos(np.outer(np.pi * self.mounting.ue_z_m / range_m, harmonic_numbers))
        return replace(self, harmonics=np.nan_to_num(harmonics - np.nanmean(harmonics, 0)))

    @override
    def predict_measurement(self, position_m: FloatArray, parameters: StaticParameters) -> Prediction:
        all_axes, all_axes_jacobian = self.mounting.linearize_measurement(position_m)
        ideal_value = select_direct_path_axes(all_axes)
        position_jacobian = select_direct_path_axes(all_axes_jacobian)
        direction_cosine = ideal_value[:, DIRECT_PATH_U_COLUMN]
        harmonics = np.zeros((len(position_m), 0)) if self.harmonics is None else self.harmonics

        # The prediction is linear in the parameters, so each Jacobian is also the basis of its term.
        # The factor [[1], [0]] applies a basis to u alone, and [[0], [1]] to the range alone.
        parameter_jacobians: StaticParameters = {
            (self.gnb, GnbParameter.MEASUREMENT_OFFSETS): np.tile(np.eye(2), (len(position_m), 1, 1)),
            (self.gnb, GnbParameter.ARRAY_BIAS): evaluate_array_bias_modes(direction_cosine)[:, None] * [[1], [0]],
            (self.gnb, GnbParameter.GROUND_REFLECTION_BIAS): harmonics[:, None] * [[0], [1]],
        }
        if self.scattering_modes is not None:
            parameter_jacobians[self.gnb, GnbParameter.SCATTERING_BIAS] = self.scattering_modes[:, None] * [[1], [0]]
        bias = sum(jacobian @ parameters[key] for key, jacobian in parameter_jacobians.items())

        mode_slopes = evaluate_array_bias_modes(direction_cosine, derivative=1)
        array_bias_slope = mode_slopes @ parameters[self.gnb, GnbParameter.ARRAY_BIAS]
        position_jacobian[:, DIRECT_PATH_U_COLUMN] *= 1 + array_bias_slope[:, None]
        return Prediction(ideal_value + bias, position_jacobian, parameter_jacobians)


@dataclass(frozen=True, eq=False)
class VirtualAnchorFactor(RadioFactor):
    """The excess path length of the reflections from one virtual anchor, a mirror image of the gNB.

        d̂ = √(|p - g|² + z²) - √(|p|² + z²) + s d₀

    The antenna is at p and the height z. The factor's parameter block is (gₓ, g_y, s): the anchor's position g, and
    a scale error s that applies to the variation d₀ of the excess path length. s absorbs the bias from unresolved
    reflections off floor and ceiling. Positions are in the gNB frame, and all lengths in metres.
    """

    name: str  # of its parameter block
    ue_z_m: float  # z
    centered_excess_path_m: FloatArray  # [n, 1] d₀: the excess path length as first predicted, minus its mean

    @override
    def predict_measurement(self, position_m: FloatArray, parameters: StaticParameters) -> Prediction:
        key = (self.gnb, self.name)
        anchor_m, scale_error = np.split(parameters[key], [2])
        reflected_range_m = compute_slant_range(position_m - anchor_m, self.ue_z_m)[:, None]
        direct_range_m = compute_slant_range(position_m, self.ue_z_m)[:, None]
        reflected_range_gradient = (position_m - anchor_m) / reflected_range_m
        return Prediction(
            value=reflected_range_m - direct_range_m + scale_error * self.centered_excess_path_m,
            position_jacobian=(reflected_range_gradient - position_m / direct_range_m)[:, None],
            parameter_jacobians={key: np.c_[-reflected_range_gradient, self.centered_excess_path_m][:, None]},
        )


@dataclass(frozen=True, eq=False)
class WallReflectionFactor(RadioFactor):
    """The direction cosine u and the excess path length of the reflections off one wall of the map.

        û = u(p') + u₀ + Σₖ aₖ φₖ(u(p')),    d̂ = r(p') - r(p) + d₀,    p' = c - n² conj(p - c)

    p' is the mirror image of the antenna's position p in the wall with the centre c and the unit normal n. All are
    complex numbers in the gNB frame. u₀ and aₖ are those of `DirectPathFactor`. The wall's parameter block holds its
    errors in the map: a shift along its normal in metres, and a rotation about its centre in radians.

    d₀ is the gNB's excess length offset, which all walls share. Unresolved reflections off floor and ceiling bias the
    delays of the direct path and of a wall's reflection by different amounts.
    """

    mounting: Mounting
    wall_key: ParameterKey
    centre_m: complex  # in the graph's frame
    normal: complex  # likewise

    @staticmethod
    def correct_wall(centre_m: complex, normal: complex, wall_error: FloatArray) -> tuple[complex, complex]:
        """Return `centre_m` and `normal` of a wall after the shift and the rotation in `wall_error`, [2]."""
        shift_m, rotation_rad = wall_error
        return complex(centre_m + shift_m * normal), complex(normal * np.exp(1j * rotation_rad))

    @override
    def predict_measurement(self, position_m: FloatArray, parameters: StaticParameters) -> Prediction:
        x_m, y_m, yaw_rad = parameters[self.gnb, GnbParameter.POSE]
        to_gnb = np.exp(-1j * yaw_rad)
        centre_m, normal = self.correct_wall(self.centre_m, self.normal, parameters[self.wall_key])
        centre_m = to_gnb * (centre_m - complex(x_m, y_m))
        mirror = -((to_gnb * normal) ** 2)
        image_offset_m = mirror * (position_m @ [1, 1j] - centre_m).conj()
        image_m = centre_m + image_offset_m
        reflected, reflected_jacobian = self.mounting.linearize_measurement(np.c_[image_m.real, image_m.imag])
        direct, direct_jacobian = self.mounting.linearize_measurement(position_m)

        array_bias = parameters[self.gnb, GnbParameter.ARRAY_BIAS]
        modes = evaluate_array_bias_modes(reflected[:, U_INDEX])
        direction_offset = parameters[self.gnb, GnbParameter.MEASUREMENT_OFFSETS][DIRECT_PATH_U_COLUMN]
        excess_length_offset_m = parameters[self.gnb, GnbParameter.EXCESS_LENGTH_OFFSET]
        bias_slope = evaluate_array_bias_modes(reflected[:, U_INDEX], derivative=1) @ array_bias
        reflected_jacobian[:, U_INDEX] *= 1 + bias_slope[:, None]
        image_gradient = select_direct_path_axes(reflected_jacobian) @ [1, -1j]  # [n, 2]; Re(this · δp') is the change

        def compute_derivative(antenna_change: complex, centre_change: complex, rotation_rad: float) -> FloatArray:
            """Return the change, [n, 2], of u(p') and r(p') for unit changes of p, of c and of the angle of n."""
            image_change = centre_change + mirror * np.conj(antenna_change - centre_change)
            total_change: ComplexArray = image_change + 2j * rotation_rad * image_offset_m
            return np.asarray((image_gradient * total_change[:, None]).real)

        position_jacobian = np.dstack([compute_derivative(1, 0, 0), compute_derivative(1j, 0, 0)])
        position_jacobian[:, DIRECT_PATH_RANGE_COLUMN] -= direct_jacobian[:, RANGE_INDEX]
        pose_columns = [
            compute_derivative(0, -to_gnb, 0),
            compute_derivative(0, -1j * to_gnb, 0),
            compute_derivative(0, -1j * centre_m, -1),
        ]
        return Prediction(
            value=np.c_[
                reflected[:, U_INDEX] + direction_offset + modes @ array_bias,
                reflected[:, RANGE_INDEX] - direct[:, RANGE_INDEX] + excess_length_offset_m,
            ],
            position_jacobian=position_jacobian,
            parameter_jacobians={
                (self.gnb, GnbParameter.POSE): np.dstack(pose_columns),
                (self.gnb, GnbParameter.MEASUREMENT_OFFSETS): np.tile(np.diag([1.0, 0]), (len(position_m), 1, 1)),
                (self.gnb, GnbParameter.ARRAY_BIAS): modes[:, None] * [[1], [0]],
                (self.gnb, GnbParameter.EXCESS_LENGTH_OFFSET): np.tile([[0.0], [1.0]], (len(position_m), 1, 1)),
                self.wall_key: np.dstack([compute_derivative(0, to_gnb * self.normal, 0), compute_derivative(0, 0, 1)]),
            },
        )


@dataclass(frozen=True, eq=False)
class MapPositionFactor(RadioFactor):
    """The antenna's position in the graph's frame, as on a floor mark. The gNB only gives its frame and clock."""

    @override
    def predict_measurement(self, position_m: FloatArray, parameters: StaticParameters) -> Prediction:
        key = (self.gnb, GnbParameter.POSE)
        rotation = create_rotation_matrix(parameters[key][2])[:2, :2]
        offset_m = position_m @ rotation.T
        translation_jacobian = np.tile(np.eye(2), (len(position_m), 1, 1))
        return Prediction(
            value=parameters[key][:2] + offset_m,
            position_jacobian=translation_jacobian @ rotation,
            parameter_jacobians={key: np.dstack([translation_jacobian, offset_m[:, ::-1] * [-1, 1]])},
        )


@dataclass(frozen=True, eq=False)
class FreeSpaceFactor(MapPositionFactor):
    """The distance from the antenna to the map's free space. Its `value` is zero, so it has no effect inside that."""

    compute_distance: Callable[[FloatArray], FloatArray]  # [n] in metres, for positions [n, 2] in the graph's frame

    @override
    def predict_measurement(self, position_m: FloatArray, parameters: StaticParameters) -> Prediction:
        map_position_m, position_jacobian, parameter_jacobians = super().predict_measurement(position_m, parameters)
        differences_m = [
            self.compute_distance(map_position_m + step_m) - self.compute_distance(map_position_m - step_m)
            for step_m in GRADIENT_STEP_M * np.eye(2)
        ]
        gradient = np.stack(differences_m, -1)[:, None] / (2 * GRADIENT_STEP_M)  # [n, 1, 2]
        return Prediction(
            value=self.compute_distance(map_position_m)[:, None],
            position_jacobian=gradient @ position_jacobian,
            parameter_jacobians={key: gradient @ jacobian for key, jacobian in parameter_jacobians.items()},
        )


def select_direct_path_axes(measurements: FloatArray) -> FloatArray:
    """Return a copy of the u and range columns, [n, 2, ...], of `measurements` of (u, v, range), [n, 3, ...]."""
    return measurements.take(DIRECT_PATH_AXES, axis=1)


def compute_slant_range(xy_m: FloatArray, z_m: float) -> FloatArray:
    """Return √(x² + y² + z²), [...], for the horizontal offsets `xy_m`, [..., 2], and the vertical offset `z_m`."""
    return np.asarray(np.sqrt((xy_m**2).sum(-1) + z_m**2))
