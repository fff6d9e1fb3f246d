"""The conversion of one gNB's fixes to observations, with what the tracker has learned about that gNB's errors."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.fix import Fix
from nr_positioning.core.pose_with_covariance import CONVERGED_POSITION_STD_M
from nr_positioning.core.site import Site
from nr_positioning.estimation.model.model import Model
from nr_positioning.localization.filter.gaussian_sum_filter import GaussianSumFilter
from nr_positioning.localization.filter.map_staleness import MapStalenessDetector
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.models.error_scale import ErrorScaleEstimator
from nr_positioning.localization.models.fix_decoding import get_error_budget
from nr_positioning.localization.models.measurement_model import GNB_BIAS_PARAMETERS, GnbMeasurementModel
from nr_positioning.localization.models.measurements import build_measurements


def create_gnb_model(
    fix: Fix,
    site: Site,
    gnb_poses: Mapping[str, tuple[float, float, float]],
    model: Model | None,
    has_other_gnbs: bool,
) -> GnbMeasurementModel:
    """Return the measurement model for `fix` from `site` and `gnb_poses`, with the map of `model` if that computed it.

    If the tracker `has_other_gnbs`, it includes this gNB's yaw error, which makes their bearings disagree.
    """
    gnb_model = GnbMeasurementModel.from_site(site, fix, gnb_poses[fix.gnb])
    if model and not model.matches_id(fix.model_id):
        model = None
    if has_other_gnbs:
        gnb = site.get_gnb(fix.gnb)
        origin = model.origins.get(fix.gnb) if model else None
        gnb_model = replace(gnb_model, yaw_std_rad=origin.get_relative_yaw_std(gnb) if origin else gnb.yaw_std_rad)
    trained_model = model.gnb_models.get(fix.gnb) if model else None
    if trained_model is None:
        return gnb_model
    return replace(
        gnb_model,
        multipath_map=trained_model.get_multipath_map(gnb_model.mounting.ue_z_m),
        map_tempering=trained_model.map_tempering,
        aoa_bias_map=trained_model.get_aoa_bias_map(gnb_model.mounting.ue_z_m),
        scale_std=trained_model.frame_uncertainty.scale_std,
        distortion_std=trained_model.frame_uncertainty.distortion_std,
    )


class ObservationBuilder:
    """Converts the fixes of one gNB, in the order of their use. It outlasts the filters that use them."""

    gnb_model: GnbMeasurementModel  # of the latest fix

    def __init__(self) -> None:
        self.error_scale = ErrorScaleEstimator()
        self.staleness_detector = MapStalenessDetector()
        self._stationary_distance_m = 0.0  # the decorrelation distance since the robot last moved
        self._uncovered_distance_m: float | None = None  # see `_update_uncovered_distance`

    def build_observation(
        self,
        fix: Fix,
        gnb_model: GnbMeasurementModel,
        travel_m: float,
        distance_m: float,
        admitted_gnbs: frozenset[str],
        track_m: FloatArray,
    ) -> Observation:
        """Convert `fix` with `gnb_model`, for a filter with the `admitted_gnbs` and the antenna's `track_m`.

        Since the previous fix, the robot has driven `travel_m`, and the decorrelation distance is `distance_m`.
        """
        self.gnb_model = gnb_model
        direct_path = build_measurements([fix], gnb_model)
        budget = get_error_budget(fix)
        stated_std = direct_path.std[0] if fix.valid else np.full(3, np.inf)
        error_stds = self.error_scale.split_error(stated_std, distance_m, budget.error_model)
        if not fix.site_trained:
            offset_std_rad = GNB_BIAS_PARAMETERS.factory_offset_ratio * self.error_scale.persistent_u_std
            direct_path = direct_path.add_frame_rotation_std(offset_std_rad)

        uncovered_distance_m = self._update_uncovered_distance(fix, travel_m)

        # A stationary robot receives the same reflections again, so together they count as one measurement.
        self._stationary_distance_m = 0.0 if travel_m else self._stationary_distance_m + distance_m
        are_reflections_new = self._stationary_distance_m < FILTER_PARAMETERS.reflection_decorrelation_distance_m
        uses_map = gnb_model.multipath_map is not None and gnb_model.map_tempering > 0 and are_reflections_new
        return Observation(
            gnb=fix.gnb,
            direct_path=direct_path,
            measured_axes=np.flatnonzero(np.isfinite(stated_std)),
            error_model=budget.error_model,
            error_stds=error_stds,
            reflections=fix.paths.reflections if fix.paths and uses_map else None,
            calibration_confidence=budget.calibration_confidence,
            correctable_rotation_std_rad=budget.correctable_rotation_std_rad,
            admitted_gnbs=admitted_gnbs,
            track_m=track_m,
            needs_array_modes=uncovered_distance_m > FILTER_PARAMETERS.array_mode_distance_m,
        )

    def _update_uncovered_distance(self, fix: Fix, travel_m: float) -> float:
        """Return the distance driven outside a site model's coverage minus that inside, after `travel_m` to `fix`.

        Above `array_mode_distance_m`, the filter needs states for the array's bias. The result is clamped between zero
        and twice that threshold. It starts at zero if the first fix is covered, and otherwise at the upper limit.
        """
        limit_m = 2 * FILTER_PARAMETERS.array_mode_distance_m
        if self._uncovered_distance_m is None:
            self._uncovered_distance_m = 0.0 if fix.site_trained else limit_m
        change_m = -travel_m if fix.site_trained else travel_m
        self._uncovered_distance_m = min(max(self._uncovered_distance_m + change_m, 0.0), limit_m)
        return self._uncovered_distance_m

    def apply_staleness_test(
        self, observation: Observation, primary_filter: GaussianSumFilter, travel_m: float
    ) -> Observation:
        """Return `observation` with the evidence that its map is stale, and without the maps where it is.

        The test needs an approximate position from `primary_filter`. `travel_m` is the distance since the previous fix.
        """
        if observation.reflections is None:
            return observation
        if primary_filter.estimate_pose().position_std_m > CONVERGED_POSITION_STD_M:
            return observation
        position_m = primary_filter.estimate_measured_position(observation.track_m)
        is_map_excluded = primary_filter.is_map_excluded(observation.gnb)
        return self.staleness_detector.test_observation(observation, position_m, travel_m, is_map_excluded)

    def compute_irreducible_covariance(self, position_m: FloatArray, covariance_m2: FloatArray) -> FloatArray:
        """Return the [2, 2] covariance that no fix can reduce, at `position_m` [2] with `covariance_m2` [2, 2]."""
        offset_m = position_m - self.gnb_model.pose[:2]
        persistent_covariance = self.error_scale.compute_persistent_covariance(offset_m, covariance_m2)
        return self.gnb_model.compute_map_covariance(position_m) + persistent_covariance
