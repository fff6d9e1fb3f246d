"""The probability distribution of one type of calibration change, with its transition model and Bayes' rule.

The state is the change's size, on a grid, and its drift rate. Four more states lie off the grid: a change that no size
explains, a mirrored array, conjugated CSI, and an array that faces backwards. Sizes are in grid spacings, called steps.
"""

import math
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import BoolArray, FloatArray
from nr_positioning.core.jit import compile_kernel


class ChangeDistributionParameters(NamedTuple):
    """The grid and the transition model of `ChangeDistribution`."""

    # The extent of the grid on each side of zero. Assumed.
    grid_radius_steps: int = 30
    # The slowest drift, in steps per second, and the ratio between neighbouring drift rates. Assumed.
    min_drift_rate: float = 0.03
    drift_rate_ratio: float = 1.5
    # The rate at which a drift changes to each neighbouring drift rate. Assumed.
    drift_change_rate_per_s: float = 0.03
    # The least std of the initial size, which puts practically all probability on zero. Assumed.
    min_initial_std_steps: float = 0.1
    # The rate at which a drift stops. Assumed.
    drift_stop_rate_per_s: float = 0.01
    # The fractions of arbitrary changes that go to each size together, and to the unexplained, the mirrored and the
    # conjugated state. Assumed.
    sized_fraction: float = 0.6
    unexplained_fraction: float = 0.2
    mirrored_fraction: float = 0.15
    conjugated_fraction: float = 0.05
    # The odds of a backwards array relative to an arbitrary change after a gap, or to an observed mirroring step.
    # Assumed.
    backwards_odds: float = 0.04
    # The std of the size of a step that a motion detector reports. Assumed.
    observed_step_std_steps: float = 2.5
    # The distance from the applied correction from which sizes supply the likelihood of the unexplained state. Assumed.
    background_distance_steps: int = 8


PARAMETERS = ChangeDistributionParameters()

GRID_STEPS = np.arange(-PARAMETERS.grid_radius_steps, PARAMETERS.grid_radius_steps + 1.0)
ZERO_SIZE = PARAMETERS.grid_radius_steps  # the column of no change
ZERO_RATE = 0  # the row of no drift
_UNEXPLAINED = 0  # the indices of the off-grid states
_MIRRORED = 1
_CONJUGATED = 2
_BACKWARDS = 3
_OFF_GRID_FRACTIONS = np.array(
    [PARAMETERS.unexplained_fraction, PARAMETERS.mirrored_fraction, PARAMETERS.conjugated_fraction, 0.0]
)


class OffGridLogLikelihoods(NamedTuple):
    """The log-likelihoods of the off-grid states, each relative to a reference on the grid."""

    unexplained: float  # relative to the mean of the distant sizes: if nothing fits, no size is better than those
    mirrored: float  # relative to no change
    conjugated: float  # relative to no change
    backwards: float  # relative to no change


class DetectableStates(NamedTuple):
    """The states on which a site gives evidence. The others get no probability, because it would never go away."""

    sizes: bool = True  # all sizes other than zero, their drifts, and the unexplained state
    mirrored: bool = True
    conjugated: bool = True
    backwards: bool = True


ALL_STATES = DetectableStates()


class DriftPrior(NamedTuple):
    """The drifts that a filter expects."""

    odds: float = 0.0  # of a drift, initially; if they are zero, drifts never begin by themselves
    max_rate: float = 1.0  # of a drift, in steps per second. The default, for a phase gradient, is assumed.

    def create_rates(self) -> FloatArray:
        """Return the drift rates in steps per second: zero, and then both signs of each magnitude in rising order."""
        count = 1 + int(math.log(self.max_rate / PARAMETERS.min_drift_rate, PARAMETERS.drift_rate_ratio))
        magnitudes = PARAMETERS.min_drift_rate * PARAMETERS.drift_rate_ratio ** np.arange(count)
        return np.append(0.0, np.outer(magnitudes, [-1, 1]))


class ChangeDistribution:
    """The distribution of a change that starts with the std `initial_std_steps` about zero.

    Drifts follow `drift_prior`. Only the `detectable` states get any probability.
    """

    def __init__(self, initial_std_steps: float, drift_prior: DriftPrior, detectable: DetectableStates) -> None:
        self._detectable = detectable
        self._off_grid_mask = np.array(detectable, float)  # the unexplained state goes with the sizes
        # The sizes after an arbitrary change. Where they are undetectable, they all count as zero.
        size_weights = np.ones(len(GRID_STEPS)) if detectable.sizes else np.where(GRID_STEPS == 0, 1.0, 0.0)
        self._size_fractions = PARAMETERS.sized_fraction * size_weights / size_weights.sum()
        self._drift_rates = drift_prior.create_rates()
        rate_count = len(self._drift_rates)
        self._pending_shift_steps = np.zeros(rate_count)  # [rates] drift of under half a step, not shifted yet

        size_prior = np.exp(-0.5 * (GRID_STEPS / max(initial_std_steps, PARAMETERS.min_initial_std_steps)) ** 2)
        self.probabilities = np.empty((rate_count, len(GRID_STEPS)))  # [rates, sizes]
        self.probabilities[:] = size_prior * (drift_prior.odds if detectable.sizes else 0.0) / (rate_count - 1)
        self.probabilities[ZERO_RATE] = size_prior
        self.probabilities /= self.probabilities.sum()
        self.off_grid_probabilities = np.zeros(len(_OFF_GRID_FRACTIONS))

    @property
    def reversal_probability(self) -> float:
        """The probability that the array is mirrored, gives conjugated CSI or faces backwards."""
        return float(self.off_grid_probabilities[_MIRRORED:].sum())

    @property
    def constant_probability(self) -> float:
        """The probability of the sizes that do not drift."""
        return float(self.probabilities[ZERO_RATE].sum())

    def predict_probabilities(self, elapsed_s: float, onset_probability: float, step_probability: float) -> None:
        """Apply `_apply_transition_model` with `elapsed_s`, `onset_probability` and `step_probability`."""
        _apply_transition_model(
            self.probabilities,
            self.off_grid_probabilities,
            self._drift_rates,
            self._pending_shift_steps,
            elapsed_s,
            onset_probability,
            step_probability,
            self._size_fractions,
            _OFF_GRID_FRACTIONS * self._off_grid_mask,
        )

    def mix_with_uniform_prior(self, probability: float) -> None:
        """Divide `probability` between the off-grid states and, uniformly, all sizes without a drift."""
        self.predict_probabilities(elapsed_s=0.0, onset_probability=0.0, step_probability=probability)
        self.off_grid_probabilities[_BACKWARDS] += probability * PARAMETERS.backwards_odds
        self.off_grid_probabilities *= self._off_grid_mask

    def apply_step_change(self, probability: float, size_steps: float, fits_mirroring: bool) -> None:
        """Shift the fraction `probability` of the distribution by an observed step of `size_steps`.

        The shifted part is blurred by `observed_step_std_steps` and stops drifting. What leaves the grid becomes
        unexplained. With `fits_mirroring`, the states of a reversed array gain probability too. The next
        `apply_likelihood` normalizes the result.
        """
        if fits_mirroring:
            odds = np.array([0.0, 1.0, 1.0, PARAMETERS.backwards_odds])
            self.off_grid_probabilities += probability * odds * self._off_grid_mask
        if not self._detectable.sizes:
            return
        std_steps = PARAMETERS.observed_step_std_steps
        distance_steps = GRID_STEPS[:, None] - GRID_STEPS - size_steps  # [new sizes, old sizes]
        kernel = np.exp(-0.5 * (distance_steps / std_steps) ** 2)
        shifted = probability * kernel @ self.probabilities.sum(0) / (std_steps * np.sqrt(2 * np.pi))
        self.off_grid_probabilities[_UNEXPLAINED] += max(probability * self.probabilities.sum() - shifted.sum(), 0)
        self.probabilities *= 1 - probability
        self.probabilities[ZERO_RATE] += shifted

    def move_probability(self, is_source: BoolArray, target_steps: int, fraction: float = 1.0) -> None:
        """Move `fraction` of the probability of the constant sizes `is_source`, [sizes], to the size `target_steps`."""
        moved_probability = fraction * self.probabilities[ZERO_RATE, is_source].sum()
        self.probabilities[ZERO_RATE, is_source] *= 1 - fraction
        self.probabilities[ZERO_RATE, ZERO_SIZE + target_steps] += moved_probability

    def move_off_grid_probability(self, target_steps: int, fraction: float) -> None:
        """Move `fraction` of the probability of the off-grid states to the constant size `target_steps`."""
        self.probabilities[ZERO_RATE, ZERO_SIZE + target_steps] += fraction * self.off_grid_probabilities.sum()
        self.off_grid_probabilities *= 1 - fraction

    def blur_sizes(self, kernel: tuple[int, ...]) -> None:
        """Convolve the distribution of the size with the normalized `kernel`."""
        weights = np.array(kernel) / sum(kernel)
        self.probabilities[:] = [np.convolve(row, weights, "same") for row in self.probabilities]

    def recentre_grid(self, centre_steps: int) -> None:
        """Move the grid's centre to `centre_steps`. The sizes that leave the grid become unexplained."""
        is_leaving = abs(GRID_STEPS - centre_steps) > PARAMETERS.grid_radius_steps
        self.off_grid_probabilities[_UNEXPLAINED] += self.probabilities[:, is_leaving].sum()
        self.probabilities[:, is_leaving] = 0
        self.probabilities = np.roll(self.probabilities, -centre_steps, axis=1)

    def redistribute_probability(
        self, is_selected: BoolArray, log_likelihood: FloatArray, tolerance_steps: int
    ) -> None:
        """Apply Bayes' rule among the sizes `is_selected`, [sizes], whose total probability does not change.

        Each takes the highest of their `log_likelihood`, [selected sizes], within `tolerance_steps`.
        """
        steps = GRID_STEPS[is_selected]
        local_max = np.where(abs(steps[:, None] - steps) <= tolerance_steps, log_likelihood, -np.inf).max(1)
        prior = self.probabilities[:, is_selected]
        posterior = prior * np.exp(local_max - local_max.max())
        self.probabilities[:, is_selected] = posterior * prior.sum() / posterior.sum()

    def apply_likelihood(
        self,
        log_likelihood: FloatArray,
        off_grid: OffGridLogLikelihoods,
        weight: float,
        applied_steps: float,
        tolerance_steps: int,
    ) -> None:
        """Apply Bayes' rule and normalize the distribution. `_apply_likelihood` describes the arguments."""
        _apply_likelihood(
            self.probabilities,
            self.off_grid_probabilities,
            log_likelihood,
            off_grid,
            weight,
            applied_steps,
            tolerance_steps,
        )


@compile_kernel
def _apply_transition_model(
    probabilities: FloatArray,
    off_grid_probabilities: FloatArray,
    drift_rates: FloatArray,
    pending_shift_steps: FloatArray,
    elapsed_s: float,
    onset_probability: float,
    step_probability: float,
    size_fractions: FloatArray,
    off_grid_fractions: FloatArray,
) -> None:
    """Predict `probabilities`, [rates, sizes], and `off_grid_probabilities`, [4], in place.

    First p(size, rate) ← p(size - rate `elapsed_s`, rate) for the `drift_rates`, in whole steps; `pending_shift_steps`,
    [rates], carries the remainders. Probability that drifts off the grid becomes unexplained. Then drifts change to a
    neighbouring rate or stop, and the rate is redrawn uniformly with `onset_probability`. With `step_probability` ×
    `size_fractions`, [sizes], the state is replaced by a size without a drift, and with that × `off_grid_fractions`,
    [4], by an off-grid state.
    """
    rate_count = len(drift_rates)
    for row in range(rate_count):
        pending_shift_steps[row] += drift_rates[row] * elapsed_s
        shift_steps = round(pending_shift_steps[row])
        if shift_steps:
            has_wrapped = np.abs(GRID_STEPS - shift_steps) > PARAMETERS.grid_radius_steps
            shifted = np.roll(probabilities[row], shift_steps)
            off_grid_probabilities[_UNEXPLAINED] += shifted[has_wrapped].sum()
            probabilities[row] = np.where(has_wrapped, 0.0, shifted)
            pending_shift_steps[row] -= shift_steps

    remaining_fraction = 1 - step_probability * (size_fractions.sum() + off_grid_fractions.sum())
    for column in range(len(GRID_STEPS)):
        mean_over_rates = probabilities[:, column].mean()
        for row in range(ZERO_RATE + 1, rate_count - 2):  # the next faster rate of the same sign is two rows on
            difference = probabilities[row, column] - probabilities[row + 2, column]
            probabilities[row, column] -= difference * PARAMETERS.drift_change_rate_per_s * elapsed_s
            probabilities[row + 2, column] += difference * PARAMETERS.drift_change_rate_per_s * elapsed_s
        for row in range(ZERO_RATE + 1, rate_count):
            stopped_probability = probabilities[row, column] * PARAMETERS.drift_stop_rate_per_s * elapsed_s
            probabilities[ZERO_RATE, column] += stopped_probability
            probabilities[row, column] -= stopped_probability
        for row in range(rate_count):
            probability = probabilities[row, column]
            probability += onset_probability * (mean_over_rates - probability)
            probabilities[row, column] = remaining_fraction * probability
        probabilities[ZERO_RATE, column] += step_probability * size_fractions[column]

    for state in range(len(off_grid_fractions)):
        off_grid_probabilities[state] *= remaining_fraction
        off_grid_probabilities[state] += step_probability * off_grid_fractions[state]


@compile_kernel
def _apply_likelihood(
    probabilities: FloatArray,
    off_grid_probabilities: FloatArray,
    log_likelihood: FloatArray,
    off_grid: OffGridLogLikelihoods,
    weight: float,
    applied_steps: float,
    tolerance_steps: int,
) -> None:
    """Update `probabilities`, [rates, sizes], and `off_grid_probabilities`, [4], in place, and normalize them.

        p(size, rate) ∝ p(size, rate) L(size),    L(size) = exp(`weight` max `log_likelihood`(size ± `tolerance_steps`))

    An off-grid state is multiplied by exp(`weight` × its entry in `off_grid`) and by a reference likelihood. That is
    L(`applied_steps`) for the states of a reversed array. For the unexplained state, it is the mean of L over the
    sizes further than `background_distance_steps` from `applied_steps`.
    """
    max_log_likelihood = log_likelihood.max()
    background_sum = 0.0
    background_count = 0
    for column in range(len(GRID_STEPS)):
        local_max = log_likelihood[max(column - tolerance_steps, 0) : column + tolerance_steps + 1].max()
        likelihood = math.exp(weight * (local_max - max_log_likelihood))
        for row in range(len(probabilities)):
            probabilities[row, column] *= likelihood
        if abs(GRID_STEPS[column] - applied_steps) > PARAMETERS.background_distance_steps:
            background_sum += likelihood
            background_count += 1
        elif GRID_STEPS[column] == round(applied_steps):
            off_grid_probabilities[_MIRRORED] *= likelihood * math.exp(weight * off_grid.mirrored)
            off_grid_probabilities[_CONJUGATED] *= likelihood * math.exp(weight * off_grid.conjugated)
            off_grid_probabilities[_BACKWARDS] *= likelihood * math.exp(weight * off_grid.backwards)
    off_grid_probabilities[_UNEXPLAINED] *= background_sum / background_count * math.exp(weight * off_grid.unexplained)

    total_probability = probabilities.sum() + off_grid_probabilities.sum()
    probabilities /= total_probability
    off_grid_probabilities /= total_probability
