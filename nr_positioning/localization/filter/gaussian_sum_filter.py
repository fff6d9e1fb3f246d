"""The Gaussian sum filter: weighted extended Kalman filters that differ in pose, odometry noise level and fault."""

from itertools import compress
from typing import Self

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_budget import CalibrationConfidence
from nr_positioning.core.error_model import FixErrorModel
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.localization.filter.calibration_change import compute_calibration_change
from nr_positioning.localization.filter.clock_offset import compute_measured_positions
from nr_positioning.localization.filter.gaussian_mixture import (
    CLOCK_OFFSET,
    CLOCK_OFFSET_STD_S,
    COMMON_SOURCE_NAMES,
    GNB_SOURCE_NAMES,
    POSITION,
    FaultMode,
    GaussianMixture,
    GnbBlock,
    append_gnb_block,
    build_correlation_distances,
    propagate_gauss_markov,
    remove_gnb_block,
    resize_gnb_blocks,
)
from nr_positioning.localization.filter.initialization import create_initial_mixture
from nr_positioning.localization.filter.mode_transitions import branch_modes
from nr_positioning.localization.filter.observability import (
    add_rotation_uncertainty,
    constrain_mean_to_zero,
    transport_covariance,
)
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.filter.prediction import predict_mixture, predict_poses
from nr_positioning.localization.filter.reduction import (
    collapse_poses,
    merge_components,
    prune_components,
    select_heaviest_components,
)
from nr_positioning.localization.filter.solution_separation import (
    branch_exclusions,
    discount_light_components,
    find_excluded_sources,
)
from nr_positioning.localization.filter.update import update_mixture
from nr_positioning.localization.models.error_scale import ScaleEvidence
from nr_positioning.localization.models.measurement_model import BiasIndex
from nr_positioning.localization.models.odometry_model import OdometryStep


class GaussianSumFilter:
    """Runs the filter's steps in order on one mixture, and keeps what they need to know of earlier fixes.

    Create it by `from_pose` or `from_observation`. Its poses are those of the UE's antenna.
    """

    def __init__(
        self,
        mixture: GaussianMixture,
        error_models: dict[str, FixErrorModel],
        calibration_confidence: CalibrationConfidence,
    ) -> None:
        self.mixture = mixture
        self.scale_evidence: ScaleEvidence | None = None  # of the latest update, if that had a direct path
        self._error_models = error_models  # by gNB, in the order of their blocks in the state vector
        self.best_calibration_confidence = calibration_confidence  # among all the fixes that the pose depends on
        self._outlier_probabilities: dict[str, float] = {}  # of each gNB's latest direct path
        self._correctable_stds_rad: dict[str, float] = {}  # of each gNB's latest fix
        self._needs_array_modes: dict[str, bool] = {}  # as in each gNB's latest observation
        self._mapped_gnbs: set[str] = set()  # whose multipath maps have been used
        self._motion_since_transition = 0.0  # metres plus radians
        self._gnbs_since_transition = set(error_models)  # that measured a direct path

    @classmethod
    def from_pose(cls, initial_pose: PoseWithCovariance2D) -> Self:
        """Create a filter with one component at `initial_pose`, which depends on no gNB's calibration."""
        mixture = GaussianMixture.from_poses(initial_pose.pose[None], initial_pose.covariance[None])
        return cls(mixture, {}, CalibrationConfidence.PRECISE)

    @classmethod
    def from_observation(cls, observation: Observation, previous_pose: PoseWithCovariance2D | None = None) -> Self:
        """Create a filter over the poses that `create_initial_mixture` gives for `observation` and `previous_pose`."""
        mixture = create_initial_mixture(observation, previous_pose)
        return cls(mixture, {observation.gnb: observation.error_model}, observation.calibration_confidence)

    @property
    def gnbs(self) -> list[str]:
        """The gNBs, in the order of their blocks in the state vector."""
        return list(self._error_models)

    @property
    def mirror_probability(self) -> float:
        """The probability that the array is mirrored."""
        return float(self.mixture.weight[self.mixture.fault_mode == FaultMode.MIRRORED_ARRAY.value].sum())

    @property
    def odometry_noise_level(self) -> int:
        """The rounded mean of the components' indices into ODOMETRY_NOISE_LEVELS."""
        return round(float(self.mixture.weight @ self.mixture.odometry_noise_level))

    @property
    def clock_offset_s(self) -> float:
        """The mean time by which the fixes are stamped later than the odometry of the same instant."""
        return CLOCK_OFFSET_STD_S * float(self.mixture.weight @ self.mixture.mean[:, CLOCK_OFFSET])

    @property
    def excluded_sources(self) -> list[str]:
        """The names of the sources that the others contradict, as in `LocalizationStatus`."""
        gnb_source_names = [f"{gnb}/{source}" for gnb in self.gnbs for source in GNB_SOURCE_NAMES]
        return list(compress([*COMMON_SOURCE_NAMES, *gnb_source_names], find_excluded_sources(self.mixture)))

    def is_map_excluded(self, gnb: str) -> bool:
        """Return whether the multipath map of `gnb` is among the `excluded_sources`."""
        if gnb not in self.gnbs:
            return False
        return bool(find_excluded_sources(self.mixture)[self.mixture.get_gnb_block(self.gnbs.index(gnb)).map_source])

    def get_outlier_probability(self, gnb: str) -> float:
        """Return the probability that the latest direct path of `gnb` was an outlier, or 0 before its first update."""
        return self._outlier_probabilities.get(gnb, 0.0)

    def is_outlier(self, observation: Observation) -> bool:
        """Return whether the direct path of `observation`, which was just passed to `update`, was rejected."""
        outlier_probability = self.get_outlier_probability(observation.gnb)
        return observation.has_direct_path and outlier_probability > FILTER_PARAMETERS.outlier_threshold

    def estimate_pose(self, step: OdometryStep | None = None) -> PoseWithCovariance2D:
        """Return the mean and covariance of the antenna's pose in the world frame, extrapolated by `step` if given."""
        return collapse_poses(self.mixture if step is None else predict_poses(self.mixture, step))

    def estimate_likely_pose(self, step: OdometryStep | None = None) -> PoseWithCovariance2D:
        """Return `estimate_pose` for `step`, after `discount_light_components`."""
        mixture = discount_light_components(self.mixture)
        return collapse_poses(mixture if step is None else predict_poses(mixture, step))

    def estimate_measured_position(self, track_m: FloatArray) -> FloatArray:
        """Return the mean position [2] that a fix measures despite the clock offset, for the antenna's `track_m`."""
        weight = self.mixture.weight
        return np.asarray(weight @ compute_measured_positions(self.mixture, track_m).position_m / weight.sum())

    def predict(self, step: OdometryStep) -> None:
        """Move the filter by `step`. After each `transition_interval`, branch and merge the components."""
        correlation_distances_m = build_correlation_distances(self._error_models.values(), self.mixture.block_length)
        predict_mixture(self.mixture, step, correlation_distances_m)
        self._motion_since_transition += step.motion
        if self._motion_since_transition > FILTER_PARAMETERS.transition_interval:
            can_observe_delay_jump = len(self._gnbs_since_transition) > 1
            mixture = branch_modes(self.mixture, can_observe_delay_jump)
            mixture = branch_exclusions(mixture, [gnb in self._mapped_gnbs for gnb in self.gnbs])
            self.mixture = merge_components(mixture)
            self._motion_since_transition = 0.0
            self._gnbs_since_transition.clear()

    def update(self, observation: Observation, distance_m: float, association_probability: float = 1.0) -> float:
        """Correct the filter with `observation`, and return its tempered log-likelihood.

        For the tempering, `distance_m` and `association_probability` see `update_mixture`. After that update,
        the covariances are adjusted so that unobservable rotations gain no information, and components of negligible
        weight are removed.
        """
        block = self._allocate_gnb_block(observation)
        self._apply_calibration_change(observation, block)
        if observation.reflections is not None:
            self._mapped_gnbs.add(observation.gnb)

        prior_positions_m = self.mixture.mean[:, POSITION].copy()
        previous_outlier_probability = self.get_outlier_probability(observation.gnb)
        result = update_mixture(
            self.mixture, block, observation, previous_outlier_probability, distance_m, association_probability
        )
        self._outlier_probabilities[observation.gnb] = result.outlier_probability
        self.scale_evidence = result.scale_evidence
        if observation.has_direct_path:
            self._gnbs_since_transition.add(observation.gnb)

        if len(self.mixture) > 1:  # a single component is an initial pose, whose heading does not come from the fixes
            transport_covariance(self.mixture, self.mixture.mean[:, POSITION] - prior_positions_m)
        if len(self.gnbs) == 1:
            self._constrain_unobservable_rotations(block)
        self.mixture = prune_components(self.mixture)
        return result.log_likelihood

    def _allocate_gnb_block(self, observation: Observation) -> GnbBlock:
        """Return the indices of the bias states for the gNB of `observation`, appending a block if it has none.

        The block of a gNB that has lost its slot is removed first.
        """
        for evicted_gnb in set(self.gnbs) - observation.admitted_gnbs:
            self.mixture = remove_gnb_block(self.mixture, self.gnbs.index(evicted_gnb))
            del self._error_models[evicted_gnb]
        if observation.gnb not in self.gnbs:
            self.mixture = append_gnb_block(self.mixture)
        self._error_models[observation.gnb] = observation.error_model
        self._needs_array_modes[observation.gnb] = observation.needs_array_modes
        self.mixture = resize_gnb_blocks(self.mixture, any(self._needs_array_modes.get(gnb) for gnb in self.gnbs))
        return self.mixture.get_gnb_block(self.gnbs.index(observation.gnb))

    def _apply_calibration_change(self, observation: Observation, block: GnbBlock) -> None:
        """Increase the uncertainty after a change of the calibration since the previous fix of the same gNB.

        The change is inferred from `observation`. The AoA offset in `block`, that gNB's bias states, decays towards its
        prior. After a correction, a copy of the heaviest component is added, with an uncertain rotation about the gNB.
        `best_calibration_confidence` is updated too.
        """
        self.best_calibration_confidence = min(self.best_calibration_confidence, observation.calibration_confidence)
        current_std_rad = observation.correctable_rotation_std_rad
        previous_std_rad = self._correctable_stds_rad.get(observation.gnb, current_std_rad)
        self._correctable_stds_rad[observation.gnb] = current_std_rad

        change = compute_calibration_change(previous_std_rad, current_std_rad)
        if change.correlation < 1:
            propagate_gauss_markov(
                self.mixture, block.states.start + BiasIndex.CALIBRATION_ROTATION, change.correlation
            )
        if change.correction_std_rad > 0:  # the pose may have followed the wrong AoA, and must be able to rotate back
            rotated = select_heaviest_components(self.mixture, 1)
            rotated.weight *= FILTER_PARAMETERS.rotated_pose_odds
            add_rotation_uncertainty(rotated, observation.direct_path.gnb_model.pose[:2], change.correction_std_rad)
            self.mixture = GaussianMixture.concatenate([self.mixture, rotated])
            self.mixture.weight /= self.mixture.weight.sum()

    def _constrain_unobservable_rotations(self, block: GnbBlock) -> None:
        """Reset the estimated rotations in `block` to zero: with one gNB, they can only be linearization errors.

        One gNB cannot distinguish its own yaw error from a rotation of the whole trajectory about it.
        The calibration's rotation is exempt once the calibration has been precise, since its changes are observable.
        """
        constrain_mean_to_zero(self.mixture, block.states.start + BiasIndex.FRAME_ROTATION)
        if self.best_calibration_confidence is not CalibrationConfidence.PRECISE:
            constrain_mean_to_zero(self.mixture, block.states.start + BiasIndex.CALIBRATION_ROTATION)
