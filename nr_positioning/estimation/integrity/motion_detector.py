"""Detects, from a UE's CSI alone, whether it moves and whether its first path has made a step.

A parked UE repeats the same multipath errors, so its updates add no evidence. A step that no robot can make suggests a
change of the calibration.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.estimation.integrity.change_likelihood import ChangeLikelihood
from nr_positioning.estimation.model.model import FirstPathStatistics
from nr_positioning.estimation.model.multipath_map import REFLECTION_EXCESS_LENGTH, REFLECTION_STRENGTH, REFLECTION_U

# Numerical guards. Both are assumed.
_POWER_EPSILON = 1e-30  # prevents a division by zero
_POWER_FRACTION_EPSILON = 1e-9  # likewise, and a logarithm of zero


@dataclass(frozen=True)
class MotionDetectorParameters:
    """The tuning of `MotionDetector`."""

    # The number of updates whose reflections are correlated, the older half with the newer. Assumed.
    coherence_history_updates: int = 8
    # The time constant of the coherence's moving average. Assumed.
    coherence_time_constant_updates: int = 4
    # The coherence up to which an update has the weight 1, and the coherence from which it has the weight 0. Assumed.
    moving_coherence: float = 0.04
    stationary_coherence: float = 0.11
    # The smoothed coherence with an interval's first update below which that interval ends. Fitted: in four simulated
    # training runs, it ended under a tenth of the updates at a standstill, and within about a metre of motion.
    min_interval_coherence: float = 0.4
    # The weight above which an update is informative. Assumed.
    min_informative_weight: float = 0.5
    # The number of consecutive informative updates which shows that motion decorrelates the CSI. Assumed: 4 s, several
    # times the few with which the coherence's average starts.
    min_decorrelated_update_count: int = 20
    # The number of polynomials over the band that represent the first path and the reflections that merge with it.
    # Assumed.
    first_path_polynomial_count: int = 8
    # The number of steady updates that a step needs on each side. Assumed.
    step_side_updates: int = 3
    # The smallest steps of u and of the range that noise and braking do not explain. Assumed.
    min_step_u: float = 0.045
    min_step_range_m: float = 0.6
    # The fraction of the smallest step that is added to the scatter of the other differences, to limit the sharpness.
    # Assumed.
    scatter_floor_fraction: float = 0.25
    # The probability that a step is a calibration change: scale · sharpness ^ exponent, up to the maximum. Assumed.
    u_step_probability_scale: float = 1e-4
    range_step_probability_scale: float = 5e-4
    step_sharpness_exponent: int = 6
    max_step_probability: float = 0.2
    # The probability of a step above which the coherence restarts, since the earlier CSI is no longer comparable.
    # Assumed.
    restart_step_probability: float = 0.02
    # The std of the change in log first path power at a calibration change. Blockage changes that power far more.
    # Assumed.
    log_power_std: float = 0.3
    # The std of one reflection's excess path length and u between updates. Assumed.
    reflection_length_std_m: float = 0.7
    reflection_u_std: float = 0.035
    # The excess path length up to which a reflection merges with the first path, and is ignored. Assumed.
    min_excess_length_m: float = 2.0
    # The likelihood ratio of a reflection that exactly matches an earlier one of full strength. Assumed.
    reflection_match_odds: int = 3
    # The least cos² of the first path's azimuth when a step of u is converted to a yaw angle. Assumed.
    min_squared_cosine: float = 0.1


PARAMETERS = MotionDetectorParameters()


class FirstPathObservation(NamedTuple):
    """The first path and the reflections of one update."""

    u: float
    range_m: float  # NaN unless the timing gives a ToA range
    power_fraction: float  # the first path's fraction of the CSI's total power
    reflections: FloatArray  # [reflections, 3] as from `extract_reflections`

    @classmethod
    def from_likelihood(cls, likelihood: ChangeLikelihood, power_fraction: float) -> Self:
        """Return the observation of the snapshot of `likelihood`, whose first path has `power_fraction`."""
        return cls(float(likelihood.direction_cosines[0]), likelihood.range_m, power_fraction, likelihood.reflections)


class StepChange(NamedTuple):
    """A step in the first path's u or range."""

    size: float = 0.0
    probability: float = 0.0  # that a calibration change has caused it


class MotionEstimate(NamedTuple):
    """The result of `MotionDetector.process_observation`."""

    decorrelation_weight: float  # 0 if the multipath repeats that of the previous updates, 1 if it is independent
    u_step: StepChange
    range_step: StepChange
    coherence: float  # the moving average behind `decorrelation_weight`, before the site's floor is removed
    coherent_duration_s: float  # for which the reflections have stayed coherent with those of one earlier update
    has_decorrelated: bool  # whether the UE has moved for long enough to show that this decorrelates its CSI

    @property
    def is_informative(self) -> bool:
        """Whether the update's multipath is new enough to enter a batch search."""
        return self.decorrelation_weight > PARAMETERS.min_informative_weight


_NO_STEP = StepChange()


class MotionDetector:
    """Measures how the reflections of one UE decorrelate: half a wavelength of travel changes their relative phases.

    The CSI has `antenna_count` rows and `subband_count` columns. `first_path` bounds the errors of u and of the range
    that multipath causes at this site. They can change their sign, so a step must exceed twice its bound.
    `coherence_floor` is the part of the reflections' coherence that remains in motion.
    """

    def __init__(
        self, antenna_count: int, subband_count: int, first_path: FirstPathStatistics, coherence_floor: float = 0.0
    ) -> None:
        self.stamp_ns = 0  # of the latest update
        self._min_step_u = max(PARAMETERS.min_step_u, 2 * first_path.u_error)
        self._min_step_range_m = max(PARAMETERS.min_step_range_m, 2 * first_path.range_error_m)
        self._coherence_floor = coherence_floor
        self._observations: deque[FirstPathObservation] = deque(maxlen=2 * PARAMETERS.step_side_updates)
        history_shape = (PARAMETERS.coherence_history_updates, antenna_count, subband_count)
        self._reflection_history = np.zeros(history_shape, np.complex64)  # a ring buffer
        self._first_path_basis = _create_polynomial_basis(subband_count)
        self._update_count = 0  # since the coherence last restarted
        self._mean_coherence = 0.0
        self._interval_reflections = np.zeros(history_shape[1:], np.complex64)  # at the coherent interval's start
        self._informative_count = 0  # consecutive updates; it stays once it reaches `min_decorrelated_update_count`
        self._interval_start_ns = 0
        self._interval_coherence = 0.0

    def process_observation(
        self, stamp_ns: int, csi: ComplexArray, phase_step_rad: float, observation: FirstPathObservation
    ) -> MotionEstimate:
        """Add the update at `stamp_ns`, and return its decorrelation weight and any step of u or of the range.

        `csi` is [antennas, subbands], and its first path, which `observation` describes, lags by `phase_step_rad` from
        one sub-band to the next. The weight falls linearly from 1 to 0 as the reflections' mean coherence above the
        site's floor rises from `moving_coherence` to `stationary_coherence`. A step is reported once, when
        `step_side_updates` updates have followed it.
        """
        self.stamp_ns = stamp_ns
        self._observations.append(observation)
        self._update_count += 1
        coherence = _update_coherence(
            self._reflection_history, self._update_count, csi, phase_step_rad, self._first_path_basis
        )
        if self._update_count > 1:
            self._mean_coherence += (coherence - self._mean_coherence) / PARAMETERS.coherence_time_constant_updates

        coherent_duration_s = self._update_coherent_interval()

        u_step, range_step = self._detect_steps()
        if max(u_step.probability, range_step.probability) > PARAMETERS.restart_step_probability:
            self._mean_coherence = 0.0
            self._update_count = 0

        coherence_span = PARAMETERS.stationary_coherence - PARAMETERS.moving_coherence
        excess_coherence = (self._mean_coherence - self._coherence_floor) / (1 - self._coherence_floor)
        weight = (PARAMETERS.stationary_coherence - excess_coherence) / coherence_span
        weight = min(max(weight, 0.0), 1.0)
        has_decorrelated = self._informative_count >= PARAMETERS.min_decorrelated_update_count
        if not has_decorrelated:
            self._informative_count = self._informative_count + 1 if weight > PARAMETERS.min_informative_weight else 0
        return MotionEstimate(weight, u_step, range_step, self._mean_coherence, coherent_duration_s, has_decorrelated)

    def _update_coherent_interval(self) -> float:
        """Extend the coherent interval to the latest update or start a new one there, and return its duration in s.

        The coherence is averaged with its previous value, so that one noisy update does not end a long standstill.
        """
        reflections = self._reflection_history[self._update_count % len(self._reflection_history)]
        coherence = float(np.vdot(self._interval_reflections, reflections).real)
        excess_coherence = (coherence - self._coherence_floor) / (1 - self._coherence_floor)
        self._interval_coherence = (self._interval_coherence + excess_coherence) / 2
        if self._interval_coherence < PARAMETERS.min_interval_coherence or self.stamp_ns < self._interval_start_ns:
            self._interval_reflections = reflections.copy()
            self._interval_start_ns = self.stamp_ns
            self._interval_coherence = (1 + PARAMETERS.min_interval_coherence) / 2
        return (self.stamp_ns - self._interval_start_ns) / 1e9

    def _detect_steps(self) -> tuple[StepChange, StepChange]:
        """Return the steps of u and of the range between the older and the newer half of the observations.

        A step is less probable if the first path's power changes too, as by blockage.
        """
        if len(self._observations) < 2 * PARAMETERS.step_side_updates:
            return _NO_STEP, _NO_STEP
        u_values, ranges_m, power_fractions, reflections = zip(*self._observations, strict=True)
        log_power_ratio = _compute_log_power_ratio(power_fractions)
        constant_power_weight = math.exp(-((log_power_ratio / PARAMETERS.log_power_std) ** 2) / 2)

        u_step = _detect_step(u_values, self._min_step_u, PARAMETERS.u_step_probability_scale)
        if u_step.probability:
            odds = _compute_reflection_step_odds(reflections, u_step.size, u_values[-1])
            u_step = StepChange(u_step.size, u_step.probability * odds * constant_power_weight)

        range_step = _detect_step(ranges_m, self._min_step_range_m, PARAMETERS.range_step_probability_scale)
        if range_step.size * log_power_ratio < 0:  # blockage makes the first path both weaker and longer
            range_step = StepChange(range_step.size, range_step.probability * constant_power_weight)
        return u_step, range_step


@cache
def _create_polynomial_basis(subband_count: int) -> FloatArray:
    """Return orthonormal low-order polynomials over `subband_count` sub-bands, [polynomials, subbands]."""
    polynomial_count = min(PARAMETERS.first_path_polynomial_count, subband_count // 2)
    basis, _ = np.linalg.qr(np.vander(np.linspace(-1, 1, subband_count), polynomial_count))
    return np.ascontiguousarray(basis.T, np.float32)


def _detect_step(values: Sequence[float], min_size: float, probability_scale: float) -> StepChange:
    """Return the step between the two halves of `values`, the u or the range of consecutive updates.

    Its size is the middle one of the consecutive differences minus their median, which stands for the UE's motion.
    There is no step unless its magnitude exceeds `min_size`. Its probability is `probability_scale` times a power of
    its sharpness, the ratio of the size to the scatter of the other differences: a robot cannot move that abruptly, and
    an outlier gives a second large difference.
    """
    side_count = PARAMETERS.step_side_updates
    differences = [later - earlier for earlier, later in pairwise(values)]
    middle_index = side_count - 1  # of the 2 side_count - 1 differences: the one between the two halves
    median_difference = sorted(differences)[middle_index]
    size = differences.pop(middle_index) - median_difference
    if math.isnan(size) or abs(size) <= min_size:
        return _NO_STEP

    scatter = max(abs(difference - median_difference) for difference in differences)
    sharpness = abs(size) / (scatter + PARAMETERS.scatter_floor_fraction * min_size)
    probability = probability_scale * sharpness**PARAMETERS.step_sharpness_exponent
    return StepChange(size, min(probability, PARAMETERS.max_step_probability))


def _compute_log_power_ratio(power_fractions: Sequence[float]) -> float:
    """Return the logarithm of the sum of the newer half of `power_fractions` over that of the older half."""
    earlier_power = sum(power_fractions[: PARAMETERS.step_side_updates]) + _POWER_FRACTION_EPSILON
    later_power = sum(power_fractions[PARAMETERS.step_side_updates :]) + _POWER_FRACTION_EPSILON
    return math.log(later_power / earlier_power)


def _compute_reflection_step_odds(reflections: Sequence[FloatArray], step_u: float, first_path_u: float) -> float:
    """Return the odds, limited to 1, that the reflections made the same step as the first path.

    At a pillar's edge, only the first path is deflected. `reflections` has one [reflections, 3] array per update, and
    in their middle the first path has moved by `step_u` to `first_path_u`. The earlier reflections i are predicted for
    no change, a phase gradient, a yaw offset and a mirrored array. Under each, a later reflection r adds

        strength log(1 + match odds Σᵢ strengthᵢ exp(-dᵢ² / 2))

    to the log-likelihood, where dᵢ is its normalized distance from the prediction in excess path length and u.
    """
    earlier = _stack_resolved_reflections(reflections[: PARAMETERS.step_side_updates])
    later = _stack_resolved_reflections(reflections[PARAMETERS.step_side_updates :])
    earlier_u = earlier[:, REFLECTION_U]
    # A yaw offset shifts u in proportion to cos(AoA), so this is each reflection's shift relative to the first path's.
    yaw_scale = np.sqrt((1 - earlier_u**2) / max(1 - first_path_u**2, PARAMETERS.min_squared_cosine))
    # The hypotheses are: no change, a phase gradient, a yaw offset, a mirrored array.
    predicted_u = np.array([earlier_u, earlier_u + step_u, earlier_u + step_u * yaw_scale, -earlier_u])

    length_error_m = later[:, REFLECTION_EXCESS_LENGTH, None] - earlier[:, REFLECTION_EXCESS_LENGTH]  # [later, earlier]
    u_difference = later[:, REFLECTION_U, None] - predicted_u[:, None]  # [hypotheses, later, earlier]
    u_error = (u_difference + 1) % 2 - 1  # wrapped into [-1, 1)
    squared_distance = (length_error_m / PARAMETERS.reflection_length_std_m) ** 2
    squared_distance = squared_distance + (u_error / PARAMETERS.reflection_u_std) ** 2
    density = np.exp(-squared_distance / 2) @ earlier[:, REFLECTION_STRENGTH]
    log_likelihoods = np.log1p(PARAMETERS.reflection_match_odds * density) @ later[:, REFLECTION_STRENGTH]
    log_odds = max(log_likelihoods[1:]) - log_likelihoods[0]  # of the most likely change against no change
    return math.exp(min(log_odds, 0))


def _stack_resolved_reflections(reflections: Sequence[FloatArray]) -> FloatArray:
    """Return the rows of all arrays in `reflections` that are resolved from the first path, [reflections, 3]."""
    stacked = np.vstack(reflections)
    return np.asarray(stacked[stacked[:, REFLECTION_EXCESS_LENGTH] > PARAMETERS.min_excess_length_m])


@compile_kernel
def _update_coherence(
    history: ComplexArray, update_count: int, csi: ComplexArray, phase_step_rad: float, basis: FloatArray
) -> float:
    """Store the reflections of `csi` in the ring buffer `history`, and return the coherence of its entries.

    `history` is [updates, antennas, subbands], and `update_count` includes this update. `phase_step_rad` and `basis`
    are those of `_isolate_reflections`. The coherence is the mean of Re(eᵢᴴ eⱼ) over all pairs of an entry i from the
    older half and an entry j from the newer half. It is near 0 in motion, and positive for a stationary UE.
    """
    capacity = len(history)
    _isolate_reflections(csi, phase_step_rad, basis, history[update_count % capacity])

    entry_count = min(update_count, capacity)
    older_count = entry_count // 2
    newer_count = entry_count - older_count
    entries = history.reshape(capacity, -1).view(np.float32)  # Re(aᴴ b) is the dot product of the real views
    product_sum = np.float32(0)
    for older_age in range(newer_count, entry_count):
        older_entry = entries[(update_count - older_age) % capacity]
        for newer_age in range(newer_count):
            newer_entry = entries[(update_count - newer_age) % capacity]
            for index in range(len(older_entry)):
                product_sum += older_entry[index] * newer_entry[index]
    return float(product_sum / max(older_count * newer_count, 1))


@compile_kernel
def _isolate_reflections(csi: ComplexArray, phase_step_rad: float, basis: FloatArray, output: ComplexArray) -> None:
    """Write `csi` without its first path to `output`, both [antennas, subbands], with unit norm.

    Undoing `phase_step_rad` per sub-band makes the first path constant over the band, so that projecting out `basis`,
    [polynomials, subbands], removes it. The rest is referred to the first path's phase at each antenna, which cancels
    the UE's oscillator phase and the chain phases.
    """
    antenna_count, subband_count = csi.shape
    step_phasor = np.exp(1j * phase_step_rad)
    phasor = 1 + 0j
    for subband in range(subband_count):
        for antenna in range(antenna_count):
            output[antenna, subband] = csi[antenna, subband] * phasor
        phasor *= step_phasor

    total_power = _POWER_EPSILON
    for antenna in range(antenna_count):
        row = output[antenna]
        first_path_sum = row.sum()
        is_present = row != 0
        # Subtract the mean first, so that a jammed sub-band, which is zero, leaves no step for the polynomials.
        mean = np.complex64(first_path_sum / max(is_present.sum(), 1))
        for subband in range(subband_count):
            if is_present[subband]:
                row[subband] -= mean
        for polynomial in range(len(basis)):
            coefficient = np.complex64(0)
            for subband in range(subband_count):
                coefficient += row[subband] * basis[polynomial, subband]
            for subband in range(subband_count):
                row[subband] -= coefficient * basis[polynomial, subband]
        for subband in range(subband_count):
            row[subband] *= first_path_sum.conjugate()
            total_power += row[subband].real ** 2 + row[subband].imag ** 2
    output *= np.float32(1 / math.sqrt(total_power))
