"""Conversion of fixes of the antenna to positions of the base, for an EKF that assumes independent errors.

Such an EKF would average out the errors that fixes have in common. So each fix, as a direction cosine u and a range, is
weighted only by the information that it adds, and not at all once the EKF is as precise as the correlated errors allow.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, ERROR_STD_FRACTIONS
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.fix import Fix
from nr_positioning.core.mounting import RANGE_INDEX, U_INDEX
from nr_positioning.core.se2 import transform_points
from nr_positioning.core.site import Site
from nr_positioning.localization.ekf_adapter.ekf_state import (
    MAHALANOBIS_GATE,
    EkfState,
    EkfStateBuffer,
    is_stamp_in_window,
)
from nr_positioning.localization.models.measurement_model import (
    MIN_MEASUREMENT_PERIOD_NS,
    GnbMeasurementModel,
    MeasurementBatch,
)
from nr_positioning.localization.models.measurements import build_measurements

FUSED_AXES = np.array([U_INDEX, RANGE_INDEX])


@dataclass(frozen=True)
class PositionConverterParameters:
    """The parameters of `BasePositionConverter`."""

    # The minimum time between two fixes of one gNB while the EKF's covariance is unknown. Assumed: 1 Hz, with jitter.
    no_prior_period_ns: int = 950_000_000
    # The relative distortion of the site model's frame, since the model is not loaded here. Assumed: a typical value.
    distortion_std: float = 0.003
    # The information on an axis that adds none, relative to the EKF's. Assumed: negligible, but a finite variance.
    min_relative_information: float = 1e-6
    # A fix's information is divided by its squared Mahalanobis distance over this, if that is larger. Assumed: 2 σ.
    downweighting_squared_distance: float = 4.0
    # The time constant of the moving average of rejections, in fixes. Assumed.
    rejection_window_count: int = 20
    # The EKF is inconsistent with the fixes while that average exceeds this. Assumed.
    max_rejection_rate: float = 0.5
    # A fix is linearized only if the EKF places the antenna further in front of the gNB than this. Assumed.
    min_forward_distance_m: float = 0.3
    # It is linearized only if the EKF predicts u with a standard deviation below this. Assumed.
    max_predicted_u_std: float = 0.25
    # The unmodelled acceleration while a position is extrapolated to a later stamp. Assumed.
    max_acceleration_m_s2: float = 1.0
    # The speed, in an unknown direction, while it is extrapolated without a heading. Assumed.
    max_speed_m_s: float = 1.0


CONVERTER_PARAMETERS = PositionConverterParameters()


class ConversionOutcome(StrEnum):
    """What became of a fix. The values are diagnostics keys."""

    PUBLISHED = "published"
    DECIMATED = "thinned"  # it adds no information
    OUT_OF_WINDOW = "untimely"  # its stamp is too far from the clock
    REJECTED = "rejected"  # it contradicts the EKF
    NO_PRIOR = "blind"  # it is a bearing, which cannot be weighted without the EKF's output


class BasePosition(NamedTuple):
    """A position measurement of the robot's base, for the EKF."""

    stamp_ns: int
    position_m: FloatArray  # [2] in the map
    covariance_m2: FloatArray  # [2, 2]


class AntennaOffset(NamedTuple):
    """The vector from the base to the antenna, in the map."""

    offset_m: FloatArray  # [2]
    covariance_m2: FloatArray  # [2, 2] the second moment of its error


class BasePositionConverter:
    """Converts the fixes of one robot, from any number of the gNBs in `site`. Raises if none has a pose in the map."""

    def __init__(self, site: Site) -> None:
        if not any(gnb.pose_in_map for gnb in site.gnbs.values()):
            raise ConfigurationError(
                "fixes cannot be fused without the gNB's pose in the map: give pose_in_map in the site file. "
                "nr-positioning train estimates it from a recording with a reference"
            )
        self._site = site
        self.outcome_counts = Counter[ConversionOutcome]()
        self.reset_state()

    @property
    def is_inconsistent(self) -> bool:
        """Whether most of the recent fixes contradict the EKF."""
        return self._rejection_rate > CONVERTER_PARAMETERS.max_rejection_rate

    def reset_state(self) -> None:
        """Forget the EKF's outputs and all stamps, after a reset of the EKF or a jump of the clock."""
        self.ekf_state_buffer = EkfStateBuffer()
        self._last_fix_stamps_ns: dict[str, int] = {}  # by gNB
        self._last_published_ns = 0
        self._rejection_rate = 0.0

    def convert_fix(self, fix: Fix, now_ns: int, target_stamp_ns: int | None = None) -> BasePosition | None:
        """Return the measurement to send for a valid `fix`, or None, and count the outcome.

        The result is moved to `target_stamp_ns` if given. Its stamps never exceed `now_ns`, and do not decrease.
        Raise `Refusal` if the site lacks the heights or the gNB pose that the fix needs.
        """
        gnb_pose = self._site.get_gnb(fix.gnb).pose_in_map
        if gnb_pose is None:
            raise ConfigurationError(f"the fixes of {fix.gnb!r} cannot be fused: give its pose_in_map in the site file")
        gnb_model = GnbMeasurementModel.from_site(self._site, fix, gnb_pose)
        gnb_model = replace(gnb_model, distortion_std=CONVERTER_PARAMETERS.distortion_std)
        if not is_stamp_in_window(fix.stamp_ns, now_ns):
            self.outcome_counts[ConversionOutcome.OUT_OF_WINDOW] += 1
            return None

        ekf_state = self.ekf_state_buffer.get_state(fix.stamp_ns)
        result = self._compute_base_position(fix, gnb_model, ekf_state)
        if isinstance(result, ConversionOutcome):
            self.outcome_counts[result] += 1
            return None
        self.outcome_counts[ConversionOutcome.PUBLISHED] += 1

        # The EKF drops a stamp that goes back, so a fix that arrives after a newer one of another gNB is extrapolated.
        self._last_published_ns = min(max(target_stamp_ns or fix.stamp_ns, self._last_published_ns), now_ns)
        position = _extrapolate_position(result, self._last_published_ns, ekf_state)
        self.ekf_state_buffer.apply_pending_update(position.stamp_ns, position.covariance_m2)
        return position

    def _compute_base_position(
        self, fix: Fix, gnb_model: GnbMeasurementModel, ekf_state: EkfState | None
    ) -> BasePosition | ConversionOutcome:
        """Return the base's position at the stamp of `fix`, or the reason why there is none.

        Where `gnb_model` is nearly linear around `ekf_state`, the fix is weighted by the information that it adds.
        Elsewhere its position and covariance are transformed to the map as they are.
        """
        no_prior_period_ns = CONVERTER_PARAMETERS.no_prior_period_ns
        elapsed_ns = abs(fix.stamp_ns - self._last_fix_stamps_ns.get(fix.gnb, 0))
        if elapsed_ns < (MIN_MEASUREMENT_PERIOD_NS if ekf_state else no_prior_period_ns):
            return ConversionOutcome.DECIMATED
        self._last_fix_stamps_ns[fix.gnb] = fix.stamp_ns

        antenna = compute_antenna_offset(np.array(self._site.get_robot(fix.ue_id).antenna_in_base), ekf_state)
        gnb = self._site.get_gnb(fix.gnb)
        if ekf_state and _is_nearly_linear(gnb_model, ekf_state, antenna):
            # Like the error of the lever arm, that of the gNB's pose is common to all fixes.
            pose_covariance_m2 = gnb.compute_pose_covariance(ekf_state.pose[:2])[:2, :2]
            antenna = antenna._replace(covariance_m2=antenna.covariance_m2 + pose_covariance_m2)
            travel_m = math.hypot(*ekf_state.velocity[:2]) * min(elapsed_ns, no_prior_period_ns) / 1e9
            # The EKF cannot use the reflections, so it takes the range that was estimated from them.
            measurement = build_measurements([replace(fix, paths=None)], gnb_model)
            return self._compute_weighted_position(measurement, ekf_state, antenna, travel_m)
        if fix.bearing_only and ekf_state is None:
            return ConversionOutcome.NO_PRIOR

        fix_in_map = self._site.transform_fix_to_map(fix)
        position_m = fix_in_map.position_m[:2] - antenna.offset_m
        return BasePosition(fix.stamp_ns, position_m, fix_in_map.covariance_m2 + antenna.covariance_m2)

    def _compute_weighted_position(
        self, measurement: MeasurementBatch, ekf_state: EkfState, antenna: AntennaOffset, travel_m: float
    ) -> BasePosition | ConversionOutcome:
        """Gate and weight one `measurement`, taken `travel_m` after the previous one, on u and range separately.

        It is linearized at `ekf_state` plus the `antenna` offset, so that a bearing carries no range information.
        Return the EKF's position in the map plus H⁻¹ y, with the covariance H⁻¹ R H⁻ᵀ, for the [2, 2] Jacobian H, the
        innovation y and the variances R from `_compute_added_information`. Return REJECTED if y is outside the gate,
        and DECIMATED if neither axis adds information. Each call updates the rejection rate of `is_inconsistent`.
        """
        parameters = CONVERTER_PARAMETERS
        antenna_position_m = ekf_state.pose[:2] + antenna.offset_m
        linearization = measurement.linearize_measurement(antenna_position_m[None]).select_axes(FUSED_AXES)
        jacobian = linearization.position_jacobian[0]
        innovation = measurement.value[0, FUSED_AXES] - linearization.value[0]
        std = measurement.std[0, FUSED_AXES]

        # `correlated_variance` [2] is the part that never averages out: all biases and the geometry's errors, except
        # the local multipath error, which decorrelates quickly.
        geometry_covariance = antenna.covariance_m2 + measurement.gnb_model.compute_map_covariance(antenna_position_m)
        geometry_variance = np.diag(jacobian @ geometry_covariance @ jacobian.T)
        local_variance = (ERROR_STD_FRACTIONS.local_multipath * np.nan_to_num(std, posinf=0)) ** 2
        correlated_variance = (linearization.bias_jacobian[0] ** 2).sum(1) - local_variance + geometry_variance
        prior_variance = np.diag(jacobian @ ekf_state.covariance[:2, :2] @ jacobian.T)

        squared_distance = innovation**2 / (prior_variance + std**2 + correlated_variance)
        is_rejected = squared_distance.max() > MAHALANOBIS_GATE**2
        rejection_sample = 1.0 if is_rejected else 0.0
        self._rejection_rate += (rejection_sample - self._rejection_rate) / parameters.rejection_window_count
        if is_rejected:
            return ConversionOutcome.REJECTED

        information = _compute_added_information(std, correlated_variance, prior_variance, travel_m)
        information /= np.maximum(squared_distance / parameters.downweighting_squared_distance, 1)
        is_informative = information * prior_variance > parameters.min_relative_information
        if not is_informative.any():
            return ConversionOutcome.DECIMATED

        # An axis without information gets no innovation and a huge variance, so the EKF does not change along it.
        variance = 1 / np.maximum(information, parameters.min_relative_information / prior_variance)
        inverse_jacobian = np.linalg.inv(jacobian)
        position_m = ekf_state.pose[:2] + inverse_jacobian @ np.where(is_informative, innovation, 0)
        return BasePosition(ekf_state.stamp_ns, position_m, inverse_jacobian * variance @ inverse_jacobian.T)


def compute_antenna_offset(antenna_in_base: FloatArray, ekf_state: EkfState | None) -> AntennaOffset:
    """Rotate `antenna_in_base` [2] into the map by the heading of `ekf_state`.

    A heading error δ ~ N(0, σ²) moves the antenna by δ tangentially and δ² / 2 radially, in units of the lever arm,
    with the second moments σ² and 3 σ⁴ / 4. Without a heading, the offset is zero and the covariance covers all of it.
    """
    if ekf_state is None or not ekf_state.has_heading:
        return AntennaOffset(np.zeros(2), (antenna_in_base @ antenna_in_base) * np.eye(2))
    offset_m = transform_points(ekf_state.pose * [0, 0, 1], antenna_in_base)
    tangent_m = np.array([-offset_m[1], offset_m[0]])
    yaw_variance = ekf_state.covariance[2, 2]
    tangential_covariance = yaw_variance * np.outer(tangent_m, tangent_m)
    radial_covariance = 3 / 4 * yaw_variance**2 * np.outer(offset_m, offset_m)
    return AntennaOffset(offset_m, tangential_covariance + radial_covariance)


def _compute_added_information(
    std: FloatArray, correlated_variance: FloatArray, prior_variance: FloatArray, travel_m: float
) -> FloatArray:
    """Return the [2] information (inverse variance) on u and range that a fix with `std` adds after `travel_m`.

    That is the information in its white noise and its decorrelated local multipath error, within two limits. It at
    least reduces the EKF's `prior_variance` to the variance of one fix, and at most to `correlated_variance`, which
    is all that any number of fixes can achieve. It is negative if the EKF is already more precise than that.
    """
    # The fraction of an independent sample of the local multipath error: 0 at a standstill, and 1 after a long travel.
    independent_fraction = math.tanh(travel_m / DEFAULT_ERROR_MODEL.local_distance_m)
    white_variance_fraction = independent_fraction * ERROR_STD_FRACTIONS.white_noise**2
    variance_fraction = white_variance_fraction + ERROR_STD_FRACTIONS.local_multipath**2
    information = independent_fraction / (std**2 * variance_fraction)
    min_information = 1 / (std**2 + correlated_variance) - 1 / prior_variance
    max_information = 1 / correlated_variance - 1 / prior_variance
    return np.asarray(np.minimum(np.maximum(information, min_information), max_information))


def _extrapolate_position(position: BasePosition, stamp_ns: int, ekf_state: EkfState | None) -> BasePosition:
    """Move `position` to `stamp_ns` at the velocity of `ekf_state`, and add the uncertainty of that motion."""
    position_m = position.position_m
    if ekf_state:
        position_m = position_m + (ekf_state.extrapolate_pose(stamp_ns)[:2] - ekf_state.pose[:2])
    duration_s = abs(stamp_ns - position.stamp_ns) / 1e9
    if ekf_state and ekf_state.has_heading:
        motion_std_m = CONVERTER_PARAMETERS.max_acceleration_m_s2 * duration_s**2 / 2
    else:
        motion_std_m = CONVERTER_PARAMETERS.max_speed_m_s * duration_s
    symmetric_covariance_m2 = (position.covariance_m2 + position.covariance_m2.T) / 2
    return BasePosition(stamp_ns, position_m, symmetric_covariance_m2 + motion_std_m**2 * np.eye(2))


def _is_nearly_linear(gnb_model: GnbMeasurementModel, ekf_state: EkfState, antenna: AntennaOffset) -> bool:
    """Return whether `gnb_model` is nearly linear over the uncertainty of `ekf_state`, at the `antenna`."""
    antenna_position_m = ekf_state.pose[:2] + antenna.offset_m
    forward_distance_m = gnb_model.transform_to_gnb_frame(antenna_position_m)[0]
    _, jacobian = gnb_model.predict_measurement(antenna_position_m)
    u_variance = jacobian[U_INDEX] @ ekf_state.covariance[:2, :2] @ jacobian[U_INDEX]
    return bool(
        forward_distance_m > CONVERTER_PARAMETERS.min_forward_distance_m
        and u_variance < CONVERTER_PARAMETERS.max_predicted_u_std**2
    )
