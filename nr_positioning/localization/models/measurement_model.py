"""The measurement model: what a gNB measures of the UE's antenna, and which errors its fixes have in common.

For an antenna at the position p, a fix measures

    z = h(p) + B(p) e + white noise.

z = (u, v, range) holds the direction cosines along the array's y and z axes (the AoA) and the slant range (the ToA).
e is the gNB's bias vector (see `BiasIndex`). Each element is a Gauss-Markov process of unit variance in the distance
travelled, so that it does not average out while the robot is stationary. B scales it to the measurement's units.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray, IntArray
from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, ERROR_STD_FRACTIONS, FixErrorModel
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX, V_INDEX, Mounting
from nr_positioning.core.se2 import create_rotation_matrix, rotate_by_right_angle, transform_points
from nr_positioning.core.site import Site
from nr_positioning.localization.models.array_bias_prior import ARRAY_BIAS_MODE_COUNT, evaluate_array_bias_modes
from nr_positioning.localization.models.odometry_model import BIAS_CORRELATION_DISTANCE_M

if TYPE_CHECKING:  # so that the base_pose node does not import Numba
    from nr_positioning.estimation.model.aoa_bias_map import AoaBiasMap
    from nr_positioning.estimation.model.multipath_map import MultipathMap

# The minimum time between two used fixes of one gNB, since faster ones add no information. Assumed: just under the
# period of a 10 Hz stream, so that jitter drops none of its fixes.
MIN_MEASUREMENT_PERIOD_NS = 85_000_000
# The widths of the uniform distribution of an outlier's u, v and range in metres. Assumed.
OUTLIER_SPAN = np.array([2.0, 1.0, 30.0])

AXIS_IDENTITY = np.eye(3)
POSITION_IDENTITY = np.eye(2)

MIN_GROUND_RANGE_M = 0.5  # of a position computed from a bearing. Assumed.
MAX_BEARING_DIRECTION_COSINE = 0.95  # likewise. Assumed: keeps the position in front of the array.


class ErrorStds(NamedTuple):
    """The standard deviations of the parts of a fix's error. Each array is [..., 3], for u, v and the range."""

    white_noise: FloatArray  # the scale of a Student's t distribution
    local_multipath: FloatArray
    regional_multipath: FloatArray
    lateral_m: float = 0.0  # a further local error of u, times the range


class DelayBiasStd(NamedTuple):
    """The standard deviation of a gNB's delay offset, as a range in metres."""

    nominal: float
    site_trained: float  # if training has measured the offset, and the calibration monitor follows it
    faulty: float  # if the offset is wrong or drifts


DELAY_BIAS_STD_M = DelayBiasStd(nominal=0.03, site_trained=0.01, faulty=3.0)  # Assumed.


@dataclass(frozen=True)
class GnbBiasParameters:
    """The other standard deviations in B, and the correlation distances of e."""

    # The correlation distance of the AoA offset that the calibration monitor has not resolved. Assumed.
    calibration_distance_m: float = 300.0
    # The correlation distance of the multipath map's position error. Assumed.
    map_shift_distance_m: float = 4.0
    # The standard deviation of that error on each axis. Assumed.
    map_shift_std_m: float = 0.1
    # The factor on the array bias modes without a site model. Assumed.
    factory_mode_scale: float = 1.3
    # The same with a site model, which removes almost all of the bias. Assumed.
    site_trained_mode_scale: float = 0.02
    # The standard deviation of the bias of v without a site model; with one it is zero. Assumed.
    factory_v_std: float = 0.03
    # The standard deviation of the array's yaw error without a site model; with one the fix reports it. Assumed.
    factory_yaw_std_rad: float = 0.012
    # The filter's further yaw error without a site model, relative to the persistent error of u: the stated std of a
    # small array includes large RF chain errors. Measured: 1.5 to 2 was best for six arrays of three antennas.
    factory_offset_ratio: float = 1.6


GNB_BIAS_PARAMETERS = GnbBiasParameters()


class BiasIndex:
    """The elements of a gNB's bias vector e."""

    DELAY_OFFSET = 0
    MAP_SHIFT = slice(1, 3)  # the multipath map's position error in x and y
    FRAME_ROTATION = 3  # the yaw error of the gNB frame
    CALIBRATION_ROTATION = 4  # the AoA offset that the calibration monitor has not resolved, modelled as a yaw error
    ROTATIONS = slice(3, 5)  # the previous two
    LOCAL_MULTIPATH = slice(5, 8)  # in u, v and range
    REGIONAL_MULTIPATH = slice(8, 11)  # in u, v and range
    ARRAY_MODES = slice(11, 11 + ARRAY_BIAS_MODE_COUNT)  # the weights of `evaluate_array_bias_modes`


GNB_BIAS_COUNT = BiasIndex.ARRAY_MODES.stop


@lru_cache
def compute_correlation_distances(error_model: FixErrorModel) -> FloatArray:
    """Return the [GNB_BIAS_COUNT] correlation distances of e in metres, for a gNB with `error_model`."""
    distances_m = np.full(GNB_BIAS_COUNT, BIAS_CORRELATION_DISTANCE_M)
    distances_m[BiasIndex.MAP_SHIFT] = GNB_BIAS_PARAMETERS.map_shift_distance_m
    distances_m[BiasIndex.CALIBRATION_ROTATION] = GNB_BIAS_PARAMETERS.calibration_distance_m
    distances_m[BiasIndex.LOCAL_MULTIPATH] = error_model.local_distance_m
    distances_m[BiasIndex.REGIONAL_MULTIPATH] = error_model.regional_distance_m
    return distances_m


GNB_BIAS_CORRELATION_DISTANCES_M = compute_correlation_distances(DEFAULT_ERROR_MODEL)


class Linearization(NamedTuple):
    """A function of the position p and the bias vector e with k outputs, linearized at n positions and e = 0."""

    value: FloatArray  # [n, k]
    position_jacobian: FloatArray  # [n, k, 2], or [1, k, 2] if it is constant
    bias_jacobian: FloatArray  # [n, k, GNB_BIAS_COUNT]

    def select_axes(self, axes: IntArray) -> Linearization:
        """Return only the outputs with the indices `axes`."""
        return Linearization(*(array.take(axes, axis=1) for array in self))


@dataclass(frozen=True, eq=False)
class GnbMeasurementModel:
    """The geometry h of one gNB. Positions are in a level world frame, usually the map, unless stated otherwise."""

    mounting: Mounting
    pose: FloatArray = field(default_factory=lambda: np.zeros(3))  # [3] x, y and yaw of the gNB frame
    multipath_map: MultipathMap | None = None
    map_tempering: float = 1.0  # the factor on that map's log-likelihood
    aoa_bias_map: AoaBiasMap | None = None  # of the site model's networks
    scale_std: float = 0.0  # the relative scale error of the frame in which the site model was trained
    distortion_std: float = 0.0  # that frame's non-rigid error, relative to the distance from the gNB
    yaw_std_rad: float = 0.0  # of `pose`; it adds to BiasIndex.FRAME_ROTATION

    @classmethod
    def from_site(cls, site: Site, fix: Fix, pose: Sequence[float] = (0, 0, 0)) -> Self:
        """Create the model for the gNB and the UE of `fix`, with the gNB at `pose`. Raise if `site` lacks heights."""
        mounting = site.get_mounting(fix.gnb, fix.ue_id)
        if mounting is None:
            raise ConfigurationError(
                "fixes cannot be joined with odometry without heights: "
                "give the gNB's height_m and the robot's antenna_height_m in a site file"
            )
        return cls(mounting, np.array(pose, float))

    @cached_property
    def rotation(self) -> FloatArray:
        """The [2, 2] matrix that rotates a vector from the gNB frame into the world frame."""
        return create_rotation_matrix(self.pose[2])[:2, :2].copy()

    def transform_to_gnb_frame(self, positions_m: FloatArray) -> FloatArray:
        """Transform `positions_m` [..., 2] from the frame in which `self.pose` is expressed to the gNB frame."""
        return (positions_m - self.pose[:2]) @ self.rotation

    def compute_boresight_distance(self, positions_m: FloatArray) -> FloatArray:
        """Return the [...] distances in metres of an antenna at `positions_m` [..., 2] from the array's plane.

        They are negative behind the array, where the AoA and the range equal those of the mirror image in front.
        """
        boresight = self.mounting.axes[0]
        return np.asarray(
            self.transform_to_gnb_frame(positions_m) @ boresight[:2] + self.mounting.ue_z_m * boresight[2]
        )

    def predict_measurement(self, positions_m: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return h(p) = (u, v, range in m), [..., 3], and its [..., 3, 2] Jacobian at `positions_m` [..., 2]."""
        predicted, jacobian = self.mounting.linearize_measurement(self.transform_to_gnb_frame(positions_m))
        return predicted, jacobian @ self.rotation.T

    def compute_map_covariance(self, position_m: FloatArray) -> FloatArray:
        """Return the [2, 2] covariance of `position_m` [2] due to the site model's frame, which no fix can reduce.

        With d the vector from the gNB to the position, it is scale_std² d dᵀ + distortion_std² |d|² I / 2.
        """
        offset_m = position_m - self.pose[:2]
        scale_covariance = self.scale_std**2 * offset_m[:, None] * offset_m
        return np.asarray(scale_covariance + self.distortion_std**2 * (offset_m @ offset_m) / 2 * POSITION_IDENTITY)

    def compute_positions_on_bearing(self, direction_cosine_u: float, range_m: FloatArray) -> FloatArray:
        """Return the [ranges, 2] world positions with `direction_cosine_u` at the slant ranges `range_m` [ranges].

        Both are first clipped, so that the positions are in front of the array and not directly below it.
        """
        range_m = np.maximum(range_m, math.hypot(self.mounting.ue_z_m, MIN_GROUND_RANGE_M))
        angle_rad = np.arcsin(np.clip(direction_cosine_u, -MAX_BEARING_DIRECTION_COSINE, MAX_BEARING_DIRECTION_COSINE))
        return transform_points(self.pose, self.mounting.compute_position(angle_rad, range_m))


@dataclass(frozen=True, eq=False)
class MeasurementBatch:
    """The direct-path measurements z of one antenna by one gNB, which `build_measurements` creates.

    The `linearize_` methods take one position for each measurement, or any number if there is one measurement.
    """

    gnb_model: GnbMeasurementModel
    stamp_ns: IntArray  # [n]
    value: FloatArray  # [n, 3] z; zero on an axis that was not measured
    std: FloatArray  # [n, 3] excludes the rotations and the array's bias; infinite on an axis not measured
    rotation_std_rad: FloatArray  # [n, 2] the standard deviations of BiasIndex.ROTATIONS
    is_site_trained: BoolArray  # [n]

    def __getitem__(self, rows: IntArray | BoolArray) -> MeasurementBatch:
        return MeasurementBatch(
            self.gnb_model,
            self.stamp_ns[rows],
            self.value[rows],
            self.std[rows],
            self.rotation_std_rad[rows],
            self.is_site_trained[rows],
        )

    def __len__(self) -> int:
        return len(self.stamp_ns)

    @property
    def has_range(self) -> BoolArray:
        """Whether each of the [n] measurements includes a range."""
        return np.isfinite(self.std[:, RANGE_INDEX])

    @property
    def array_bias_std(self) -> FloatArray:
        """The [n, 2] sizes of the array's bias: the factor on the bias modes of u, and the standard deviation of v."""
        return np.where(
            self.is_site_trained[:, None],
            (GNB_BIAS_PARAMETERS.site_trained_mode_scale, 0.0),
            (GNB_BIAS_PARAMETERS.factory_mode_scale, GNB_BIAS_PARAMETERS.factory_v_std),
        )

    def exclude_axes(self, *axes: int) -> Self:
        """Return a copy in which the `axes`, such as RANGE_INDEX, count as not measured."""
        return replace(self, std=np.where(np.isin(range(3), axes), np.inf, self.std))

    def add_range_std(self, std_m: float) -> Self:
        """Return a copy whose ranges have a further independent error with the standard deviation `std_m`."""
        std = self.std.copy()
        std[:, RANGE_INDEX] = np.hypot(std[:, RANGE_INDEX], std_m)
        return replace(self, std=std)

    def add_frame_rotation_std(self, std_rad: float) -> Self:
        """Return a copy whose BiasIndex.FRAME_ROTATION has a further error with the standard deviation `std_rad`."""
        return replace(self, rotation_std_rad=np.hypot(self.rotation_std_rad, [std_rad, 0]))

    def linearize_map_position(self, positions_m: FloatArray) -> Linearization:
        """Linearize the multipath map's coordinates of `positions_m` [n, 2].

        They are the position in the gNB frame, in metres, shifted by BiasIndex.MAP_SHIFT and rotated about the gNB by
        BiasIndex.ROTATIONS. The result has their [n, 2] value without those errors, and their Jacobians by p and e.
        """
        positions_in_gnb = self.gnb_model.transform_to_gnb_frame(positions_m)
        tangents_m = rotate_by_right_angle(positions_in_gnb)
        bias_jacobian = np.zeros((len(positions_m), 2, GNB_BIAS_COUNT))
        bias_jacobian[..., BiasIndex.MAP_SHIFT] = GNB_BIAS_PARAMETERS.map_shift_std_m * POSITION_IDENTITY
        bias_jacobian[..., BiasIndex.ROTATIONS] = tangents_m[..., None] * self.rotation_std_rad[:, None]
        return Linearization(positions_in_gnb, self.gnb_model.rotation.T[None], bias_jacobian)

    def linearize_measurement(
        self,
        positions_m: FloatArray,
        has_delay_fault: BoolArray | bool = False,
        error_stds: ErrorStds | None = None,
        bias_count: int = GNB_BIAS_COUNT,
    ) -> Linearization:
        """Return h(p) [n, 3], its Jacobian by p, and B(p) [n, 3, `bias_count`] at `positions_m` p, [n, 2].

        `has_delay_fault` [n] selects the larger standard deviation of the delay offset. `error_stds` scale the
        multipath states; by default they are ERROR_STD_FRACTIONS of `std`. A `bias_count` without
        BiasIndex.ARRAY_MODES neglects the array's bias in u.
        """
        if error_stds is None:
            finite_std = np.minimum(self.std, OUTLIER_SPAN)  # keeps B finite on an axis that was not measured
            error_stds = ErrorStds(
                white_noise=ERROR_STD_FRACTIONS.white_noise * finite_std,
                local_multipath=ERROR_STD_FRACTIONS.local_multipath * finite_std,
                regional_multipath=ERROR_STD_FRACTIONS.regional_multipath * finite_std,
            )
        positions_in_gnb = self.gnb_model.transform_to_gnb_frame(positions_m)
        predicted, jacobian_in_gnb = self.gnb_model.mounting.linearize_measurement(positions_in_gnb)

        # A rotation error moves the position in the gNB frame, so the chain rule gives its effect on z.
        bias_jacobian = np.zeros((len(positions_m), 3, bias_count))
        rotation_derivative = jacobian_in_gnb @ rotate_by_right_angle(positions_in_gnb)[..., None]
        bias_jacobian[..., BiasIndex.ROTATIONS] = rotation_derivative * self.rotation_std_rad[:, None]
        delay_std_m = np.where(self.is_site_trained, DELAY_BIAS_STD_M.site_trained, DELAY_BIAS_STD_M.nominal)
        bias_jacobian[:, RANGE_INDEX, BiasIndex.DELAY_OFFSET] = np.where(
            has_delay_fault, DELAY_BIAS_STD_M.faulty, delay_std_m
        )

        bias_jacobian[..., BiasIndex.LOCAL_MULTIPATH] = error_stds.local_multipath[..., None] * AXIS_IDENTITY
        bias_jacobian[..., BiasIndex.REGIONAL_MULTIPATH] = error_stds.regional_multipath[..., None] * AXIS_IDENTITY
        local_u_std = bias_jacobian[:, U_INDEX, BiasIndex.LOCAL_MULTIPATH.start + U_INDEX]  # a view
        range_m = np.maximum(predicted[:, RANGE_INDEX], MIN_GROUND_RANGE_M)
        local_u_std[:] = np.hypot(local_u_std, error_stds.lateral_m / range_m)

        # The array's bias in v has no state: it is added to the regional multipath error of v.
        array_bias_std = self.array_bias_std
        bias_jacobian[:, V_INDEX, BiasIndex.REGIONAL_MULTIPATH.start + V_INDEX] += array_bias_std[:, V_INDEX]
        if bias_count == GNB_BIAS_COUNT:
            modes = evaluate_array_bias_modes(predicted[:, U_INDEX])
            bias_jacobian[:, U_INDEX, BiasIndex.ARRAY_MODES] = array_bias_std[:, U_INDEX, None] * modes
        return Linearization(predicted, jacobian_in_gnb @ self.gnb_model.rotation.T, bias_jacobian)
