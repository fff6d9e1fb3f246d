"""One histogram filter for each type of change after which the first path still fits the array perfectly."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.integrity.anchor_likelihood import AnchorLikelihood
from nr_positioning.estimation.integrity.change_distribution import (
    GRID_STEPS,
    DetectableStates,
    DriftPrior,
    OffGridLogLikelihoods,
)
from nr_positioning.estimation.integrity.change_evidence import EvidenceExtractor, compute_update_weight
from nr_positioning.estimation.integrity.change_likelihood import AOA_CHANGE_TYPES, ChangeLikelihood, ChangeType
from nr_positioning.estimation.integrity.histogram_filter import HistogramFilter
from nr_positioning.estimation.integrity.motion_detector import MotionEstimate
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.estimation.model.monitor_profile import ArrayChange


@dataclass(frozen=True)
class FilterBankParameters:
    """The tuning of `ChangeFilterBank`."""

    # The initial odds that a phase gradient drifts, and that the common delay does. The yaw does not drift. Assumed.
    gradient_drift_odds: float = 0.02
    delay_drift_odds: float = 0.2
    # The fastest drift of the common delay that is tracked, in grid steps per second. Assumed: 1.3 ns/s one way.
    max_delay_drift_rate: float = 4.0
    # Without a multipath map: the time in motion over which an alarm decays that the manifold cannot resolve. Assumed.
    alarm_decay_time_s: float = 20.0
    # The tolerance within which a step of the first path's u counts as one from -u to u, as a mirrored array makes.
    # Assumed.
    mirror_step_tolerance_u: float = 0.135
    # The probability that a step of u comes with a change of the common delay, as at a gNB restart. Assumed.
    joint_change_probability: float = 0.1
    # The probability above which a large change is corrected. Assumed.
    min_step_probability: float = 0.9
    # The margin, in log-odds, that it needs over every other type of change. Assumed.
    min_step_log_odds_margin: float = 2.0
    # The time constant of the average match of the virtual anchors that it needs too. Assumed: 3 s of motion.
    anchor_time_constant_updates: int = 15


PARAMETERS = FilterBankParameters()
MAX_STEP_ERROR_PROBABILITY = 1 - PARAMETERS.min_step_probability  # of a result of `detect_step_change`


class CalibrationStd(NamedTuple):
    """The standard deviations that the calibration's uncertainty adds to the direction cosines and the range."""

    u: float
    v: float
    range_m: float
    correctable_u: float  # `u` without the probability of a reversed array


ZERO_CALIBRATION_STD = CalibrationStd(0.0, 0.0, 0.0, 0.0)


class ChangeFilterBank:
    """One `HistogramFilter` for each `ChangeType` that is observable with `model`.

    `change_std` is the initial std of each change that was just corrected, in the unit of its type. The filters of the
    other types start with the size zero.
    """

    def __init__(self, model: GnbModel, change_std: dict[ChangeType, float]) -> None:
        self._profile = model.monitor_profile
        self._filters = {
            change_type: create_filter(model, change_type, change_std.get(change_type, 0.0))
            for change_type in select_observable_changes(model)
        }
        self._gradient_filter = self._filters[ChangeType.PHASE_GRADIENT_Y]
        # A yaw offset and a horizontal phase gradient are hard to tell from each other, so only one is tracked.
        self._untracked_type = ChangeType.PHASE_GRADIENT_Y if ChangeType.YAW in change_std else ChangeType.YAW
        self._extractor = EvidenceExtractor(model.first_path, model.radio.shape[0], len(GRID_STEPS))
        self._anchor_match = dict.fromkeys(self._filters, 0.0)  # the moving average of the best size's log-likelihood
        self._anchors_by_map = {
            multipath_map: AnchorLikelihood(
                layer.anchor_map, model.map_weights.anchors, layer.mounting, layer.fingerprints
            )
            for layer, multipath_map in model.multipath_maps.items()
            if layer.anchor_map
            and layer.fingerprints
            and model.map_weights.anchors > 0
            and model.timing is Timing.UNKNOWN
        }

    @property
    def large_change_probability(self) -> float:
        """The highest probability, over the types, of a change that is too large to track."""
        return max(change_filter.large_change_probability for change_filter in self._filters.values())

    @property
    def reversal_probability(self) -> float:
        """The probability that the array is mirrored, gives conjugated CSI or faces backwards."""
        return self._gradient_filter.reversal_probability

    @property
    def calibration_std(self) -> CalibrationStd:
        """The stds of u, v and the range that remain after the corrections. A yaw in rad counts as an equal u."""
        aoa_filters = [self._filters[change_type] for change_type in AOA_CHANGE_TYPES if change_type in self._filters]
        return CalibrationStd(
            math.sqrt(sum(aoa_filter.variance for aoa_filter in aoa_filters)),
            math.sqrt(self._get_variance(ChangeType.PHASE_GRADIENT_Z)),
            math.sqrt(self._get_variance(ChangeType.COMMON_DELAY)),
            math.sqrt(sum(aoa_filter.correctable_variance for aoa_filter in aoa_filters)),
        )

    def mix_with_uniform_prior(self, probability: float) -> None:
        """Give `probability` to an arbitrary change in every filter, as after a gap in the input."""
        for change_filter in self._filters.values():
            change_filter.mix_with_uniform_prior(probability)
        self._anchor_match = dict.fromkeys(self._filters, 0.0)  # it described the array before that change

    def apply_step_changes(self, motion: MotionEstimate, first_path_u: float, ue_fraction: float) -> None:
        """Pass the steps of u and of the range that `motion` reports to the filters that could explain them.

        A step of u may be a horizontal phase gradient or a yaw offset. If it leads from -u to u = `first_path_u`, it
        may also be a mirrored array. A step of the range may be a common delay. Each step's probability is multiplied
        by the site's weight, and by `ue_fraction`, 1 / (number of sources), because every source reports the same real
        change.
        """
        u_size = motion.u_step.size
        u_probability = motion.u_step.probability * self._profile.u_step_weight * ue_fraction
        range_probability = motion.range_step.probability * self._profile.range_step_weight * ue_fraction
        delay_filter = self._filters.get(ChangeType.COMMON_DELAY)
        if u_probability:
            fits_mirroring = abs(u_size - 2 * first_path_u) < PARAMETERS.mirror_step_tolerance_u
            self._gradient_filter.apply_step_change(u_probability, u_size, fits_mirroring)
            if yaw_filter := self._filters.get(ChangeType.YAW):  # an anticlockwise rotation of the gNB reduces the AoA
                earlier_rad, later_rad = np.arcsin(np.clip([first_path_u - u_size, first_path_u], -1, 1))
                yaw_filter.apply_step_change(u_probability, earlier_rad - later_rad, fits_mirroring=False)
            if delay_filter:
                delay_filter.mix_with_uniform_prior(u_probability * PARAMETERS.joint_change_probability)
        if range_probability and delay_filter:
            delay_filter.apply_step_change(range_probability, motion.range_step.size, fits_mirroring=False)

    def predict(self, elapsed_s: float, decorrelation_weight: float, has_multipath_map: bool) -> None:
        """Run the prediction step of every filter over `elapsed_s`.

        New drifts and steps can begin only during the time in motion, `elapsed_s` × `decorrelation_weight`. Unless
        `has_multipath_map`, the probability of a large change also decays during that time, because the manifold alone
        may never resolve it.
        """
        observed_s = elapsed_s * decorrelation_weight
        for change_filter in self._filters.values():
            change_filter.predict(elapsed_s, observed_s)
            if not has_multipath_map:
                change_filter.decay_alarm(observed_s / PARAMETERS.alarm_decay_time_s)

    def refine_aoa_sizes(self, likelihood: ChangeLikelihood, decorrelation_weight: float) -> None:
        """Apply the evidence of the anchors of the map of `likelihood`, if any, with `decorrelation_weight`.

        This does nothing unless the AoA is in doubt. The first path must be the direct one. Call `update` afterwards.
        """
        if likelihood.multipath_map not in self._anchors_by_map:
            return
        if decorrelation_weight == 0 or self.calibration_std.correctable_u == 0:
            return
        anchors = self._anchors_by_map[likelihood.multipath_map]
        smoothing_factor = decorrelation_weight / PARAMETERS.anchor_time_constant_updates
        for change_type in AOA_CHANGE_TYPES:
            site_weight = self._profile.get_weights(change_type.change).reflections
            best_log_likelihood = self._filters[change_type].refine_size(
                partial(anchors.compute_log_likelihood, likelihood, change_type),
                site_weight * compute_update_weight(decorrelation_weight),
            )
            self._anchor_match[change_type] += smoothing_factor * (
                best_log_likelihood - self._anchor_match[change_type]
            )

    def update(self, likelihood: ChangeLikelihood, decorrelation_weight: float, power_fraction: float) -> None:
        """Update the filters with one snapshot's `likelihood`, whose first path has `power_fraction` of the power.

        Each source's log-likelihood has the site's weight for that change, and a factor that falls with
        `decorrelation_weight`.
        """
        sizes_by_type = {change_type: change_filter.change_grid for change_type, change_filter in self._filters.items()}
        evidence = self._extractor.extract_evidence(likelihood, sizes_by_type, decorrelation_weight, power_fraction)
        log_likelihoods = {
            change: sources.apply_weights(self._profile.get_weights(change))
            for change, sources in evidence.log_likelihoods.items()
        }
        for change_type, change_filter in self._filters.items():
            off_grid = OffGridLogLikelihoods(
                # In the yaw filter, the unexplained state stands for a moved gNB, whose reflections fit no position.
                unexplained=float(log_likelihoods[ArrayChange.MOVED]) if change_type is ChangeType.YAW else 0.0,
                mirrored=float(log_likelihoods[ArrayChange.MIRRORED]),
                conjugated=float(log_likelihoods[ArrayChange.CONJUGATED]),
                backwards=float(log_likelihoods[ArrayChange.BACKWARDS]),
            )
            change_filter.update(np.asarray(log_likelihoods[change_type.change]), off_grid, evidence.weight)

    def register_phase_drift(self, phase_rad: FloatArray) -> None:
        """Prepare the filters for the caller's correction of the chain phases by `phase_rad`, [antennas].

        Such a drift makes a drifting gradient probable.
        """
        self._gradient_filter.increase_drift_probability()
        self._extractor.register_phase_correction(phase_rad)

    def track_drift(self) -> dict[ChangeType, float]:
        """Return the size by which the caller must now correct each type, usually zero, and count it as applied.

        The result omits the yaw, or the horizontal gradient after a yaw correction, since the two are nearly equal.
        """
        return {
            change_type: change_filter.track_drift()
            for change_type, change_filter in self._filters.items()
            if change_type is not self._untracked_type
        }

    def detect_step_change(self) -> dict[ChangeType, float]:
        """Return {type: size} of the one large change that is certain enough to correct, or else an empty dictionary.

        Both its probability and that of an array that is not reversed must exceed `min_step_probability`, and its
        log-odds must exceed every other type's by `min_step_log_odds_margin`. A bank with a single filter has no type
        to compare with, and never returns one. Any virtual anchors must match, since they favour some size even if all
        are wrong.
        """
        estimates = [
            (change_filter.estimate_step_change(), change_type) for change_type, change_filter in self._filters.items()
        ]
        if len(estimates) < 2:
            return {}
        (best, best_type), (second_best, _) = sorted(estimates, reverse=True)[:2]
        has_margin = best.log_odds > second_best.log_odds + PARAMETERS.min_step_log_odds_margin
        is_probable = min(best.probability, 1 - self.reversal_probability) > PARAMETERS.min_step_probability
        return {best_type: best.size} if has_margin and is_probable and self._anchor_match[best_type] >= 0 else {}

    def _get_variance(self, change_type: ChangeType) -> float:
        """Return the variance of the filter of `change_type`, in its unit squared, or 0 if there is no such filter."""
        return self._filters[change_type].variance if change_type in self._filters else 0.0


def select_observable_changes(model: GnbModel) -> list[ChangeType]:
    """Return the types of change that affect the fixes of `model`, and on which it has a source of evidence."""
    change_types = [ChangeType.PHASE_GRADIENT_Y]  # the only one that the manifold shows without a multipath map
    if model.multipath_maps:
        change_types.append(ChangeType.YAW)
        if model.timing is not Timing.UNKNOWN:
            change_types.append(ChangeType.COMMON_DELAY)
        if model.radio.is_planar:
            change_types.append(ChangeType.PHASE_GRADIENT_Z)
    return change_types


def create_filter(model: GnbModel, change_type: ChangeType, initial_std: float = 0.0) -> HistogramFilter:
    """Return a filter for `change_type` that starts with `initial_std` and tolerates the site's errors in `model`."""
    gradient_drift = DriftPrior(PARAMETERS.gradient_drift_odds)
    delay_drift = DriftPrior(PARAMETERS.delay_drift_odds, PARAMETERS.max_delay_drift_rate)
    drift_prior, first_path_error = {
        ChangeType.PHASE_GRADIENT_Y: (gradient_drift, model.first_path.u_error),
        ChangeType.YAW: (DriftPrior(), model.first_path.u_error),
        ChangeType.COMMON_DELAY: (delay_drift, model.first_path.range_error_m),
        ChangeType.PHASE_GRADIENT_Z: (gradient_drift, 0.0),
    }[change_type]
    profile = model.monitor_profile
    detectable = DetectableStates(
        sizes=profile.is_detectable(change_type.change),
        mirrored=profile.is_detectable(ArrayChange.MIRRORED),
        conjugated=profile.is_detectable(ArrayChange.CONJUGATED),
        backwards=profile.is_detectable(ArrayChange.BACKWARDS),
    )
    return HistogramFilter(change_type.grid_step, initial_std, drift_prior, first_path_error, detectable)
