"""Fits the calibration monitor's thresholds and evidence weights to held-out sequences, in which nothing changes.

The monitor multiplies likelihood ratios. If their mean is at most 1 while nothing changes, the product reaches any
level x with a probability of at most 1 / x (Ville's inequality), which bounds the rate of false alarms. The weights
are the ones that give the most evidence under that condition.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, median_filter
from scipy.special import logsumexp

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.frontend.chain_estimation import estimate_relative_delay_bins
from nr_positioning.estimation.integrity import (
    change_distribution,
    histogram_filter,
    motion_detector,
    online_calibrator,
)
from nr_positioning.estimation.integrity.chain_errors import ChainErrorTracker
from nr_positioning.estimation.integrity.change_distribution import GRID_STEPS
from nr_positioning.estimation.integrity.change_evidence import EvidenceExtractor, UpdateEvidence
from nr_positioning.estimation.integrity.change_filter_bank import create_filter, select_observable_changes
from nr_positioning.estimation.integrity.change_likelihood import ChangeLikelihood, ChangeType
from nr_positioning.estimation.integrity.motion_detector import FirstPathObservation
from nr_positioning.estimation.integrity.phase_residuals import PhaseResidualDetector
from nr_positioning.estimation.integrity.update_schedule import UpdateSchedule
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.estimation.model.monitor_profile import ArrayChange, ChainLimits, EvidenceWeights, MonitorProfile
from nr_positioning.training.sequences import TrainingSequence

_INITIAL_PROBABILITY = online_calibrator.PARAMETERS.unobserved_change_probability
_NEGLIGIBLE_PROBABILITY = histogram_filter.PARAMETERS.negligible_probability


@dataclass(frozen=True)
class MonitorFitParameters:
    """Settings of `fit_monitor_profile`."""

    # The fraction of the time for which each statistic of the RF chains may exceed its limit while nothing is wrong.
    # Assumed.
    false_alarm_fraction: float = 1e-3
    # The probability per update that steps of the first path may give to a change while nothing is wrong. Assumed: one
    # step with the highest probability in 100 s.
    false_step_probability: float = 4e-4
    # The upper fraction of each statistic's values to which an exponential tail is fitted. Assumed.
    tail_fraction: float = 0.2
    # The speed from which the labels count as moving. Assumed: half a wavelength at 3.5 GHz between two updates.
    min_moving_speed_m_per_s: float = 0.2
    # The fraction of a moving UE's updates that must get the full weight. Assumed.
    full_weight_fraction: float = 0.75
    # The least limit on the distance moved while the reflections stay coherent. Measured: simulated halls reach 0.7 to
    # 1.2 m in rare places, which a short run misses.
    min_coherent_distance_m: float = 0.8
    # The number of consecutive updates in motion whose evidence is summed. Assumed: 10 s, over which the errors of the
    # multipath map decorrelate.
    block_update_count: int = 50
    # The weights that are tried for the reflections. Assumed: a factor of two changes little.
    reflection_weights: tuple[float, ...] = (1.0, 0.5, 0.25, 0.125, 0.0)
    # Those for the manifold. Assumed: its errors decorrelate sooner than the map's, for which the updates are tempered.
    manifold_weights: tuple[float, ...] = (2.0, 1.0, 0.5, 0.25, 0.125, 0.0)
    # The log-odds against a change that the average block must give for its sources to get any weight. Assumed.
    min_useful_evidence: float = 0.5
    # The same for the change to be detectable. Derived: within an assumed 1.1 blocks, or 11 s, it reduces the
    # monitor's initial probability of a change to the probability that the monitor neglects.
    min_detectable_evidence: float = math.log(_INITIAL_PROBABILITY / _NEGLIGIBLE_PROBABILITY) / 1.1
    # The site's error of the first path, as a fraction of a filter's grid radius, above which its change is
    # undetectable too: the sizes within that error are never ruled out. Assumed.
    max_tolerance_fraction: float = 0.5


PARAMETERS = MonitorFitParameters()


class _WeightFit(NamedTuple):
    """Admissible weights for one change, and the mean log-odds against that change which one block gives with them."""

    evidence: float
    weights: EvidenceWeights


_NO_EVIDENCE = _WeightFit(0.0, EvidenceWeights(0.0, 0.0))
_DESCRIPTION_BY_CHANGE = {
    ArrayChange.PHASE_GRADIENT_Y: "a phase gradient along the array, which a gNB restart can cause",
    ArrayChange.PHASE_GRADIENT_Z: "a vertical phase gradient",
    ArrayChange.YAW: "a rotated or moved gNB",
    ArrayChange.COMMON_DELAY: "a changed delay or a drifting clock",
    ArrayChange.MIRRORED: "a mirrored array",
    ArrayChange.CONJUGATED: "conjugated CSI",
    ArrayChange.BACKWARDS: "an array that faces backwards",
}


@dataclass
class _MonitorStatistics:
    """The monitor's statistics over some sequences, named as in `ChainLimits`, and its evidence from a moving UE."""

    phase_variance: list[float] = field(default_factory=list)
    phase_error_power_ratio: list[float] = field(default_factory=list)
    delay_variance: list[float] = field(default_factory=list)
    phase_drift_variance: list[float] = field(default_factory=list)
    moving_coherence: list[float] = field(default_factory=list)
    coherent_distance_m: list[float] = field(default_factory=list)  # that the labels move in each coherent interval
    step_probabilities: list[tuple[float, float]] = field(default_factory=list)  # of u and of the range
    evidence: list[UpdateEvidence] = field(default_factory=list)


def fit_monitor_profile(model: GnbModel, held_out_sequences: Sequence[TrainingSequence]) -> MonitorProfile:
    """Return the monitor's profile from the labelled `held_out_sequences`, which `model` was not fitted to.

    The `first_path` statistics of `model` must have been fitted. If the labels never move, as on a grid of static
    positions, or are angles alone, every change is undetectable. If they move for less than one block of updates, the
    weights are left at their defaults.
    """
    statistics = _collect_statistics(replace(model, monitor_profile=MonitorProfile()), held_out_sequences)
    profile = MonitorProfile(coherence_floor=_fit_coherence_floor(statistics.moving_coherence))
    model = replace(model, monitor_profile=profile)
    if profile.coherence_floor:  # it changes the weight of every update
        statistics = _collect_statistics(model, held_out_sequences)

    chain_limits = ChainLimits(
        phase_variance=_fit_limit(statistics.phase_variance),
        phase_error_power_ratio=_fit_limit(statistics.phase_error_power_ratio),
        delay_variance=_fit_limit(statistics.delay_variance),
        phase_drift_variance=_fit_limit(statistics.phase_drift_variance),
    )
    fits: dict[ArrayChange, _WeightFit] = {}
    if not statistics.moving_coherence or any(sequence.has_only_angles for sequence in held_out_sequences):
        fits = dict.fromkeys(_select_harmful_changes(model), _NO_EVIDENCE)
    elif len(statistics.evidence) >= PARAMETERS.block_update_count:
        fits = dict.fromkeys(_select_harmful_changes(model), _NO_EVIDENCE)  # some need a multipath map
        fits.update(_fit_weights_by_change(model, statistics.evidence))
    limit = PARAMETERS.false_step_probability
    u_step_weight, range_step_weight = limit / np.maximum(np.mean(statistics.step_probabilities, axis=0), limit)
    return replace(
        profile,
        chain_limits=chain_limits,
        max_coherent_distance_m=_fit_coherent_distance(statistics.coherent_distance_m),
        weights={change: fit.weights for change, fit in fits.items()},
        undetectable_changes=frozenset(
            change for change, fit in fits.items() if fit.evidence < PARAMETERS.min_detectable_evidence
        ),
        u_step_weight=float(u_step_weight),
        range_step_weight=float(range_step_weight),
    )


def describe_undetectable_changes(model: GnbModel) -> Iterator[str]:
    """Yield a sentence for the user on the changes that the monitor cannot detect with `model`, if there are any."""
    descriptions = [
        description
        for change, description in _DESCRIPTION_BY_CHANGE.items()
        if not model.monitor_profile.is_detectable(change)
    ]
    if descriptions:
        yield (
            f"At this site the calibration monitor cannot detect: {'; '.join(descriptions)}. Fixes stay valid after "
            "such a change, so train again whenever the gNB's hardware or mounting may have changed."
        )


def _select_harmful_changes(model: GnbModel) -> list[ArrayChange]:
    """Return the changes that would affect the fixes of `model`."""
    changes = list(ArrayChange)
    if model.timing is Timing.UNKNOWN:
        changes.remove(ArrayChange.COMMON_DELAY)
    if not model.radio.is_planar:
        changes.remove(ArrayChange.PHASE_GRADIENT_Z)
    return changes


def _collect_statistics(model: GnbModel, sequences: Sequence[TrainingSequence]) -> _MonitorStatistics:
    """Return what the monitor computes from `sequences` with `model`, without alarms or corrections."""
    statistics = _MonitorStatistics()
    for sequence in sequences:
        _append_statistics(model, sequence, statistics)
    return statistics


def _append_statistics(model: GnbModel, sequence: TrainingSequence, statistics: _MonitorStatistics) -> None:
    """Append the values of `sequence` under `model` to `statistics`."""
    antenna_count = sequence.radio.shape[0]
    estimator = sequence.create_multipath_estimator(model.calibration)
    paths = sequence.estimate_paths(model.calibration)
    phase_detector = PhaseResidualDetector(sequence.radio, model)
    chain_errors = ChainErrorTracker(model)
    schedule = UpdateSchedule(model)
    extractor = EvidenceExtractor(model.first_path, antenna_count, len(GRID_STEPS))
    change_types = select_observable_changes(model)
    sizes_by_type = {change_type: GRID_STEPS * change_type.grid_step for change_type in change_types}

    residuals, phase_error_power_ratio = phase_detector.compute_residuals(paths)
    relative_delay_bins = estimate_relative_delay_bins(paths)
    follows_gap = abs(np.diff(sequence.stamp_ns, prepend=0)) / 1e9 > online_calibrator.PARAMETERS.min_gap_s
    is_moving = _compute_speed_m_per_s(sequence) > PARAMETERS.min_moving_speed_m_per_s
    statistics.phase_error_power_ratio += phase_error_power_ratio.tolist()
    for index, snapshot in enumerate(sequence.build_snapshots()):
        if follows_gap[index]:
            schedule.clear_sources()
        phase_detector.update_ue(snapshot.ue_id, snapshot.stamp_ns, residuals[index])
        statistics.phase_variance.append(phase_detector.latest_phase_variance)
        if not schedule.is_update_due(snapshot, sequence.front_end):
            continue
        rows = slice(index, index + 1)
        (likelihood,) = ChangeLikelihood.from_paths(model, estimator, [snapshot], paths[rows])
        observation = FirstPathObservation.from_likelihood(likelihood, float(paths.power[index, 0]))
        motion = schedule.estimate_motion(
            snapshot, sequence.front_end, sequence.subbands[rows], paths.delay_s[index, 0], observation
        )
        weight = motion.decorrelation_weight
        statistics.step_probabilities.append((motion.u_step.probability, motion.range_step.probability))
        if is_moving[index]:
            statistics.moving_coherence.append(motion.coherence)
            statistics.coherent_distance_m.append(_measure_displacement(sequence, index, motion.coherent_duration_s))
        chain_errors.update_delays(relative_delay_bins[index])
        chain_errors.update_phases(residuals[index], estimator.off_manifold_projector, weight)
        statistics.delay_variance.append(chain_errors.delay_variance)
        statistics.phase_drift_variance.append(chain_errors.phase_drift_variance)
        evidence = extractor.extract_evidence(likelihood, sizes_by_type, weight, observation.power_fraction)
        if motion.is_informative:
            statistics.evidence.append(evidence)


def _compute_speed_m_per_s(sequence: TrainingSequence) -> FloatArray:
    """Return the speed of the labels of `sequence`, [snapshots]. The median filter removes jumps between positions."""
    assert sequence.position_m is not None
    distance_m = np.linalg.norm(np.diff(sequence.position_m, axis=0, prepend=sequence.position_m[:1]), axis=1)
    interval_ns = np.maximum(abs(np.diff(sequence.stamp_ns, prepend=0)), 1)
    return np.asarray(median_filter(distance_m / interval_ns * 1e9, size=3))


def _measure_displacement(sequence: TrainingSequence, index: int, duration_s: float) -> float:
    """Return the distance in metres between the label `index` of `sequence` and the label `duration_s` earlier."""
    assert sequence.position_m is not None
    start_index = abs(sequence.stamp_ns[index] - sequence.stamp_ns - round(duration_s * 1e9)).argmin()
    return math.dist(sequence.position_m[index], sequence.position_m[start_index])


def _fit_coherent_distance(distances_m: Sequence[float]) -> float:
    """Return a limit on the `distances_m` moved in coherent intervals, or 0 if there are too few of them."""
    if len(distances_m) < PARAMETERS.block_update_count:
        return 0.0
    return max(_fit_limit(distances_m), *distances_m, PARAMETERS.min_coherent_distance_m)


def _fit_coherence_floor(moving_coherence: Sequence[float]) -> float:
    """Return the least floor that gives the full weight to `full_weight_fraction` of the `moving_coherence` values."""
    if len(moving_coherence) < PARAMETERS.block_update_count:
        return 0.0
    coherence = float(np.quantile(moving_coherence, PARAMETERS.full_weight_fraction))
    full_weight_coherence = motion_detector.PARAMETERS.moving_coherence
    return max((coherence - full_weight_coherence) / (1 - full_weight_coherence), 0.0)


def _fit_limit(values: Sequence[float]) -> float:
    """Return the limit that the statistic with the samples `values` exceeds for `false_alarm_fraction` of the time.

    A training run is too short to show so rare a value. The excesses over the quantile q, above which `tail_fraction`
    of the samples lie, are therefore taken as exponential with their mean m: limit = q + m log(tail / false alarms).
    """
    quantile = np.quantile(values, 1 - PARAMETERS.tail_fraction)
    mean_excess = np.maximum(np.subtract(values, quantile), 0).mean() / PARAMETERS.tail_fraction
    return float(quantile + mean_excess * math.log(PARAMETERS.tail_fraction / PARAMETERS.false_alarm_fraction))


def _fit_weights_by_change(
    model: GnbModel, evidence: Sequence[UpdateEvidence]
) -> Iterator[tuple[ArrayChange, _WeightFit]]:
    """Yield each `ArrayChange` that is observable with `model`, with the fitted weights of its two evidence sources.

    `evidence` holds the monitor's updates on an unchanged array. A change with a size is fitted at the sizes that are
    distant from zero. If the filter's tolerance spans too much of its grid, the change gets zero evidence, which marks
    it as undetectable.
    """
    is_distant = abs(GRID_STEPS) > change_distribution.PARAMETERS.background_distance_steps
    for change_type in select_observable_changes(model):
        tolerance_steps = create_filter(model, change_type).tolerance_steps
        log_likelihood = maximum_filter1d(
            _stack_sources(evidence, change_type.change), 2 * tolerance_steps + 1, axis=-1
        )
        log_odds = (log_likelihood - log_likelihood[..., GRID_STEPS == 0])[..., is_distant]
        fit = _fit_weights(log_odds)
        is_resolved = tolerance_steps <= PARAMETERS.max_tolerance_fraction * GRID_STEPS[-1]
        yield change_type.change, fit if is_resolved else fit._replace(evidence=0.0)

        if change_type is ChangeType.YAW:  # the yaw filter also holds the state of a moved gNB
            distant_log_odds = fit.weights.reflections * log_odds[0].mean(-1, keepdims=True)
            candidates = _evaluate_weights(_stack_sources(evidence, ArrayChange.MOVED), distant_log_odds)
            # This term only ever favours a change, so the highest admissible weight is the most sensitive.
            yield ArrayChange.MOVED, max(candidates, key=lambda candidate: candidate.weights, default=_NO_EVIDENCE)
    for change in (ArrayChange.MIRRORED, ArrayChange.CONJUGATED, ArrayChange.BACKWARDS):
        yield change, _fit_weights(_stack_sources(evidence, change))


def _stack_sources(evidence: Sequence[UpdateEvidence], change: ArrayChange) -> FloatArray:
    """Return the log-likelihoods of `change` in `evidence` times each update's weight, [2 sources, updates, sizes]."""
    rows = [update.weight * np.array(np.broadcast_arrays(*update.log_likelihoods[change])) for update in evidence]
    return np.stack(rows, axis=1).reshape(2, len(evidence), -1)


def _fit_weights(log_odds: FloatArray) -> _WeightFit:
    """Return the result of `_evaluate_weights(log_odds)` with the most evidence, or zero weights if there is none."""
    return max(_evaluate_weights(log_odds), default=_NO_EVIDENCE)


def _evaluate_weights(log_odds: FloatArray, fixed_log_odds: FloatArray | float = 0.0) -> Iterator[_WeightFit]:
    """Yield the admissible weights w for `log_odds` ℓ of a change, [2 sources, updates, sizes], with the evidence.

    A block of consecutive updates has the likelihood ratio B = mean over the sizes of exp(Σ (w·ℓ + `fixed_log_odds`)).
    Weights are admissible if mean(B) ≤ 1 over the blocks, and the evidence -mean(log B) exceeds `min_useful_evidence`.
    A source that is absent has the weight zero.
    """
    reflection_weights = PARAMETERS.reflection_weights if log_odds[0].any() else (0.0,)
    manifold_weights = PARAMETERS.manifold_weights if log_odds[1].any() else (0.0,)
    for weights in product(reflection_weights, manifold_weights):
        cumulative = np.cumsum(np.tensordot(weights, log_odds, 1) + fixed_log_odds, axis=0)
        cumulative = np.vstack([np.zeros_like(cumulative[0]), cumulative])
        block_sums = cumulative[PARAMETERS.block_update_count :] - cumulative[: -PARAMETERS.block_update_count]
        log_ratio = logsumexp(block_sums, axis=1) - math.log(block_sums.shape[1])  # log B, [blocks]
        is_consistent = logsumexp(log_ratio) <= math.log(len(log_ratio))
        evidence = -float(log_ratio.mean())
        if is_consistent and evidence > PARAMETERS.min_useful_evidence:
            yield _WeightFit(evidence, EvidenceWeights(*weights))
