"""The probability that the filter's pose is wrong, from a hidden Markov model (HMM) with three hypotheses.

    Hypothesis    The primary filter's pose   The fixes are predicted by
    nominal       is correct                  the primary filter
    NLOS burst    is correct                  the relocalization filter, since they show a reflection
    mislocalized  is wrong                    the relocalization filter

The relocalization filter is a global search that starts at a fix which contradicts the primary filter. The last two
hypotheses, together called a mismatch, have the same likelihood. Only time separates them, since an NLOS burst ends.
"""

import math

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_budget import CalibrationConfidence
from nr_positioning.core.pose_with_covariance import CONVERGED_POSITION_STD_M, PoseWithCovariance2D
from nr_positioning.core.se2 import subtract_states
from nr_positioning.estimation.position_posterior import inflate_tail_weight
from nr_positioning.localization.filter.gaussian_mixture import POSITION
from nr_positioning.localization.filter.gaussian_sum_filter import GaussianSumFilter
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.parameters import LOCALIZATION_PARAMETERS
from nr_positioning.localization.filter.solution_separation import (
    SEPARATION_PARAMETERS,
    cover_separations,
    update_separation_memory,
)
from nr_positioning.localization.filter.state_machine import FilterStatus
from nr_positioning.localization.models.odometry_model import OdometryStep


class LocalizationMonitor:
    """Runs `primary_filter`, the relocalization filter and the HMM. It reports a `FilterStatus`, and sets no state."""

    def __init__(
        self,
        primary_filter: GaussianSumFilter,
        has_unverified_initial_pose: bool = False,
        separation_variance_m2: float = 0.0,
    ) -> None:
        self.primary_filter = primary_filter
        self._separation_variance_m2 = separation_variance_m2  # see `update_separation_memory`
        # An initial pose stays unverified until a relocalization filter has found no better one.
        self.has_unverified_initial_pose = has_unverified_initial_pose
        self.mislocalization_probability = 0.0
        self._mismatch_probability = 0.0  # of an NLOS burst or mislocalization
        self._was_localized = False
        self._clock_covariance_m2: FloatArray = np.zeros((2, 2))  # see `_compute_clock_covariance`
        self._unverified_distance_m = 0.0  # travelled from an initial pose since a fix that could verify it
        self._relocalization_filter: GaussianSumFilter | None = None
        # The distance over which that filter accepted the fixes, less a penalty for the distance where it did not.
        # The filter is discarded when this becomes negative.
        self._explained_distance_m = 0.0

    @property
    def is_verified(self) -> bool:
        """Whether the pose has been published, and the fixes either determined or verified it."""
        return self._was_localized and not self.has_unverified_initial_pose

    @property
    def has_confirmed_calibration(self) -> bool:
        """Whether the pose rests on an initial pose, or on any fix from a confirmed calibration."""
        return self.primary_filter.best_calibration_confidence <= CalibrationConfidence.CONFIRMED

    def mark_localized(self) -> None:
        """Record that the pose is published, after which it takes more evidence to replace it."""
        self._was_localized = True

    def get_status(self, has_usable_fix: bool) -> FilterStatus:
        """Return the primary filter's status.

        `has_usable_fix` is false after a fix from a faulty calibration, and when fixes have stopped. A pose that
        depends on no confirmed calibration is valid only while it is true.
        """
        parameters = LOCALIZATION_PARAMETERS
        pose = self.primary_filter.estimate_pose()
        mirror_probability = self.primary_filter.mirror_probability
        is_within_limits = (
            pose.normalized_std < parameters.diverged_normalized_std
            and mirror_probability < parameters.diverged_mirror_probability
            and self._unverified_distance_m < parameters.max_unverified_distance_m
        )
        return FilterStatus(
            was_localized=self._was_localized,
            has_unverified_initial_pose=self.has_unverified_initial_pose,
            has_converged=_has_converged(pose, mirror_probability),
            has_diverged=not is_within_limits,
            has_calibration_fault=not (has_usable_fix or self.has_confirmed_calibration),
            mislocalization_probability=self.mislocalization_probability,
        )

    def get_replacement_filter(self) -> GaussianSumFilter | None:
        """Return the relocalization filter if it should replace the primary filter, and else None.

        The primary filter must be lost. If its pose was published, the replacement must have converged. If its pose was
        also verified, the replacement must have explained the fixes for longer than an NLOS burst can.
        """
        candidate = self._relocalization_filter
        if candidate is None or not self.mislocalization_probability > LOCALIZATION_PARAMETERS.lost_threshold:
            return None
        min_distance_m = LOCALIZATION_PARAMETERS.max_nlos_burst_distance_m if self.is_verified else 0.0
        if self._explained_distance_m <= min_distance_m:
            return None
        if self._was_localized and not _has_converged(candidate.estimate_pose(), candidate.mirror_probability):
            return None
        return candidate

    def compute_inherited_variance(self, replacement_filter: GaussianSumFilter | None = None) -> float:
        """Return the `separation_variance_m2` for the monitor of the next filter, which may be `replacement_filter`.

        The fault that ends this filter may continue. So its separations are still covered, as is the distance from a
        verified pose to its replacement, lengthened by both standard deviations. The result is limited to the standard
        deviation of a converged position.
        """
        variance_m2 = self._separation_variance_m2
        if replacement_filter and self.is_verified:
            old_pose = self.primary_filter.estimate_pose()
            new_pose = replacement_filter.estimate_pose()
            separation_m = math.dist(old_pose.pose[POSITION], new_pose.pose[POSITION])
            separation_m += old_pose.position_std_m + new_pose.position_std_m
            variance_m2 = max(variance_m2, (separation_m / SEPARATION_PARAMETERS.covered_distance) ** 2)
        return min(variance_m2, CONVERGED_POSITION_STD_M**2 / 2)

    def discard_relocalization(self, faulty_gnb: str) -> None:
        """Drop the relocalization filter if it has used fixes of `faulty_gnb`, whose fault explains the contradiction.

        A fault is reported some seconds after it begins, so that filter follows wrong fixes and must not replace the
        primary one. The probabilities stay, and a contradiction that continues starts a new search.
        """
        if self._relocalization_filter and faulty_gnb in self._relocalization_filter.gnbs:
            self._relocalization_filter = None
            self._explained_distance_m = 0.0

    def estimate_pose(self, step: OdometryStep | None = None) -> PoseWithCovariance2D:
        """Return the primary filter's pose, extrapolated by `step`, with a covariance that covers the alternatives.

        The covariance covers the subsolutions, and is widened for an unverified initial pose. It
        also gains the relocalization filter's covariance
        and the offset to that filter's pose, weighted by the probability that the primary filter is wrong.
        """
        primary = self.primary_filter.estimate_likely_pose(step)
        remembered_covariance = self._separation_variance_m2 * np.diag([1, 1, 0])
        has_recent_fault = self._separation_variance_m2 > SEPARATION_PARAMETERS.recent_fault_std_m**2
        covariance = cover_separations(
            self.primary_filter.mixture, primary.covariance + remembered_covariance, has_recent_fault
        )
        covariance[:2, :2] += self._clock_covariance_m2
        if self.has_unverified_initial_pose:
            covariance[:2, :2] += CONVERGED_POSITION_STD_M**2 * np.eye(2)

        tail_weight = inflate_tail_weight(self.mislocalization_probability)
        if self._relocalization_filter and tail_weight > 0:
            alternative = self._relocalization_filter.estimate_pose(step)
            separation = subtract_states(alternative.pose, primary.pose)
            covariance_weight = max(tail_weight, self._mismatch_probability)
            covariance += tail_weight * np.outer(separation, separation) + covariance_weight * alternative.covariance
        return PoseWithCovariance2D(primary.pose, covariance)

    def predict(self, step: OdometryStep) -> None:
        """Move both filters by `step`."""
        if self.has_unverified_initial_pose:
            self._unverified_distance_m += math.hypot(*step.displacement[:2])
        self.primary_filter.predict(step)
        if self._relocalization_filter:
            self._relocalization_filter.predict(step)

    def update(self, observation: Observation, distance_m: float, elapsed_s: float) -> None:
        """Update both filters and the HMM with `observation`.

        `distance_m` is the decorrelation distance since the previous fix of the same gNB, and `elapsed_s` the time.
        """
        primary_log_likelihood = self.primary_filter.update(observation, distance_m, 1 - self._mismatch_probability)
        if self._was_localized:
            mixture = self.primary_filter.mixture
            self._separation_variance_m2 = update_separation_memory(mixture, self._separation_variance_m2, distance_m)
            self._clock_covariance_m2 = self._compute_clock_covariance(observation.track_m)
        if observation.can_verify_pose:
            self._unverified_distance_m = 0.0

        candidate = self._relocalization_filter
        if candidate:
            log_likelihood_ratio = candidate.update(observation, distance_m) - primary_log_likelihood
            if observation.has_direct_path:
                outlier_probability = candidate.get_outlier_probability(observation.gnb)
                penalty = LOCALIZATION_PARAMETERS.outlier_distance_penalty * outlier_probability
                self._explained_distance_m += distance_m * (1 - outlier_probability - penalty)
            if self._explained_distance_m >= 0:
                self._compare_filters(candidate, observation, log_likelihood_ratio, elapsed_s)
                return
        if observation.has_direct_path:
            self._update_without_candidate(observation, elapsed_s)

    def _compute_clock_covariance(self, track_m: FloatArray) -> FloatArray:
        """Return the [2, 2] covariance that covers the position which the fixes measure, for the antenna's `track_m`.

        With a clock offset, that differs from the filter's position, and nothing tells which of the clocks is right.
        """
        mixture = self.primary_filter.mixture
        position_m = mixture.weight @ mixture.mean[:, POSITION] / mixture.weight.sum()
        offset_m = self.primary_filter.estimate_measured_position(track_m) - position_m
        return np.asarray(offset_m[:, None] * offset_m / SEPARATION_PARAMETERS.covered_distance**2)

    def _compare_filters(
        self, candidate: GaussianSumFilter, observation: Observation, log_likelihood_ratio: float, elapsed_s: float
    ) -> None:
        """Advance the HMM by `elapsed_s` with the `log_likelihood_ratio` of `candidate` to the primary filter.

        Then drop `candidate` if it is no longer needed. If `observation` leaves a negligible probability that an
        initial pose is wrong, that pose is verified.
        """
        likelihood_ratio = math.exp(log_likelihood_ratio)
        if self.is_verified and self.primary_filter.is_outlier(observation):
            # A rejected fix is evidence of a mismatch even if `candidate` does not explain it either.
            likelihood_ratio = max(likelihood_ratio, LOCALIZATION_PARAMETERS.outlier_likelihood_ratio)
        self._advance_hmm(likelihood_ratio, elapsed_s)

        is_improbable = self._mismatch_probability < LOCALIZATION_PARAMETERS.min_mismatch_probability
        # A candidate that predicts worse and has reached the same pose is redundant.
        if is_improbable or (log_likelihood_ratio < 0 and self._has_converged_to_primary_pose(candidate)):
            self._relocalization_filter = None
            self._mismatch_probability = 0.0
            self.mislocalization_probability = 0.0

        can_test_initial_pose = observation.can_verify_pose and not candidate.is_outlier(observation)
        if can_test_initial_pose and inflate_tail_weight(self.mislocalization_probability) == 0:
            self.has_unverified_initial_pose = False

    def _has_converged_to_primary_pose(self, candidate: GaussianSumFilter) -> bool:
        """Return whether `candidate` has converged, and to the same pose as the primary filter."""
        pose = candidate.estimate_pose()
        if not _has_converged(pose, candidate.mirror_probability):
            return False
        distance = pose.compute_mahalanobis_distance(self.primary_filter.estimate_pose())
        return distance < LOCALIZATION_PARAMETERS.redundancy_distance

    def _update_without_candidate(self, observation: Observation, elapsed_s: float) -> None:
        """Advance the HMM by `elapsed_s` with a fixed likelihood ratio, and relocalize from `observation` if needed.

        This applies when there is no relocalization filter, or it has failed to explain the fixes. Its failure is no
        evidence for the primary filter, since it may never have covered the true pose.
        """
        parameters = LOCALIZATION_PARAMETERS
        self._relocalization_filter = None
        self._explained_distance_m = 0.0

        is_outlier = self.primary_filter.is_outlier(observation)
        should_verify = (
            self.has_unverified_initial_pose
            and observation.can_verify_pose
            and self.mislocalization_probability < parameters.localized_threshold
        )
        if is_outlier or should_verify:
            self._start_relocalization(observation)
        likelihood_ratio = parameters.outlier_likelihood_ratio if is_outlier else parameters.inlier_likelihood_ratio
        self._advance_hmm(likelihood_ratio, elapsed_s)

    def _start_relocalization(self, observation: Observation) -> None:
        """Start a global search from `observation`, and move probability from the nominal hypothesis to the others.

        For a verified pose, the likelier cause is an NLOS burst, and the search includes that pose with a wrong delay
        offset. For any other pose, the only cause considered is that it is wrong.
        """
        nominal_probability = 1 - self._mismatch_probability
        if self.is_verified:
            previous_pose = self.primary_filter.estimate_pose()
            nlos_onset = nominal_probability * LOCALIZATION_PARAMETERS.nlos_onset_probability
            error_onset = nominal_probability * LOCALIZATION_PARAMETERS.verified_error_probability
        else:
            previous_pose = None
            nlos_onset = 0.0
            error_onset = nominal_probability * LOCALIZATION_PARAMETERS.unverified_error_probability
        self._relocalization_filter = GaussianSumFilter.from_observation(observation, previous_pose)
        self._mismatch_probability += nlos_onset + error_onset
        self.mislocalization_probability += error_onset

    def _advance_hmm(self, likelihood_ratio: float, elapsed_s: float) -> None:
        """Run one step of the forward algorithm, over `elapsed_s`, in which an NLOS burst may end.

        `likelihood_ratio` is the likelihood of the fix under a mismatch, divided by that under the nominal hypothesis.
        """
        parameters = LOCALIZATION_PARAMETERS
        nlos_probability = self._mismatch_probability - self.mislocalization_probability
        nlos_prior = nlos_probability * math.exp(-elapsed_s / parameters.mean_nlos_burst_duration_s)
        mislocalization_prior = self.mislocalization_probability * (1 - parameters.recovery_probability)
        mismatch_prior = mislocalization_prior + nlos_prior

        evidence = 1 - mismatch_prior + mismatch_prior * likelihood_ratio
        self._mismatch_probability = mismatch_prior * likelihood_ratio / evidence
        self.mislocalization_probability = mislocalization_prior * likelihood_ratio / evidence


def _has_converged(pose: PoseWithCovariance2D, mirror_probability: float) -> bool:
    """Return whether a filter with `pose` and `mirror_probability` has narrowed down to one precise hypothesis."""
    return (
        pose.normalized_std < LOCALIZATION_PARAMETERS.converged_normalized_std
        and mirror_probability < LOCALIZATION_PARAMETERS.converged_mirror_probability
    )
