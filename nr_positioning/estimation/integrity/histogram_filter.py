"""A histogram filter for one type of calibration change: the correction to apply, and the error that remains.

A name that ends in `_steps` counts grid spacings. Other sizes are in the unit of the change.

A change is *small* within `tracking_radius_steps` of the applied correction, and *large* beyond. The *deadband* is the
range of sizes around zero that local multipath can imitate.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.estimation.integrity.change_distribution import (
    ALL_STATES,
    GRID_STEPS,
    ZERO_RATE,
    ZERO_SIZE,
    ChangeDistribution,
    DetectableStates,
    DriftPrior,
    OffGridLogLikelihoods,
)
from nr_positioning.estimation.position_posterior import inflate_tail_weight


class HistogramFilterParameters(NamedTuple):
    """The tuning of `HistogramFilter`."""

    # The rate of steps of any size that no motion detector reports. Assumed.
    step_rate_per_s: float = 1e-6
    # The rate at which the drift rate is drawn anew. Assumed.
    drift_onset_rate_per_s: float = 3e-4
    # The distance from the applied correction within which a change is small, and is tracked without an alarm. Assumed.
    tracking_radius_steps: int = 4
    # The distance from its peak within which probability counts towards a large change. Assumed.
    peak_radius_steps: int = 5
    # The size that the multipath of one route segment can suggest although nothing has changed. Assumed.
    deadband_steps: int = 2
    # The probability of no change above which the trained calibration stays in effect. Assumed.
    min_unchanged_probability: float = 0.1
    # The probability of a zero drift rate above which a drift has stopped. Assumed.
    min_stopped_probability: float = 0.9
    # The probability of a large change above which drift tracking pauses. Assumed: above the probability that a drift
    # has stopped during half a minute without evidence.
    max_tracking_change_probability: float = 0.3
    # The smallest adjustment of the correction that is worth applying. Assumed.
    min_adjustment_steps: float = 0.3
    # The correction above which the grid is recentred on it. Assumed.
    recentring_distance_steps: int = 10
    # The kernel that blurs the size, and the probability of a new drift rate, after the chain phases have drifted.
    # Assumed.
    phase_drift_kernel: tuple[int, ...] = (1, 2, 3, 2, 1)
    phase_drift_onset_probability: float = 0.7
    # The size that stands for the off-grid states in the variance. Assumed.
    off_grid_size_steps: int = 90
    # The probability up to which large changes are left out of the variance. Assumed.
    negligible_probability: float = 0.01
    # The probability of a size from which `refine_size` evaluates it. Assumed: those below sum to a negligible one.
    min_refined_probability: float = 1e-4


PARAMETERS = HistogramFilterParameters()

# Numerical guards. Both are assumed.
_MIN_PROBABILITY = 1e-300  # prevents a division by zero and log(0)
_MIN_RESET_STEPS = 1e-9  # any larger correction is reset to exactly zero if the trained calibration is plausible


class DriftMode(Enum):
    """How far a filter has departed from the trained calibration.

    AS_TRAINED becomes PROVISIONAL when a drift is applied, and returns if the drift stops within the deadband. Either
    becomes COMMITTED, for good, when the chain phases drift too or the grid is recentred.
    """

    AS_TRAINED = auto()  # no correction is applied, and the deadband widens the likelihood
    PROVISIONAL = auto()  # a small correction is applied, which local multipath alone may have suggested
    COMMITTED = auto()  # the array has certainly changed


class StepEstimate(NamedTuple):
    """The most probable large change."""

    log_odds: float  # against no change
    size: float  # in the unit of the change
    probability: float  # that the change has about this size


class HistogramFilter:
    """Estimates one change on a grid with the spacing `grid_step`, which sets the unit of the other arguments too.

    Initially the size has the std `initial_std`, which is zero for the trained calibration. Drifts follow
    `drift_prior`. `first_path_error` is the error that multipath causes at this site; the filter tolerates it where it
    exceeds the deadband. Only the `detectable` states occur.
    """

    def __init__(
        self,
        grid_step: float,
        initial_std: float,
        drift_prior: DriftPrior,
        first_path_error: float,
        detectable: DetectableStates = ALL_STATES,
    ) -> None:
        self._distribution = ChangeDistribution(initial_std / grid_step, drift_prior, detectable)
        self._are_sizes_detectable = detectable.sizes
        self.mode = DriftMode.COMMITTED if initial_std else DriftMode.AS_TRAINED
        self.change_grid = GRID_STEPS * grid_step  # [sizes] the change that would remain after the applied correction
        self._grid_step = grid_step
        self._applied_steps = 0.0  # the position of the applied correction on the grid
        self._site_tolerance_steps = max(round(first_path_error / grid_step) - PARAMETERS.deadband_steps, 0)
        can_drift = drift_prior.odds > 0 and detectable.sizes
        self._drift_onset_rate_per_s = PARAMETERS.drift_onset_rate_per_s if can_drift else 0.0

        # These summarize the distribution as of the latest `update`, `track_drift` or `mix_with_uniform_prior`.
        self.large_change_probability = 0.0  # of a step that is too large to track
        self.variance = 0.0  # of the remaining change, in its unit squared
        self.correctable_variance = 0.0  # the same without the states of a reversed array, which no correction removes
        self._mean_steps = 0.0  # of the size, without the large steps
        self._update_summary()

    @property
    def reversal_probability(self) -> float:
        """The probability that the array is mirrored, gives conjugated CSI or faces backwards."""
        return self._distribution.reversal_probability

    @property
    def tolerance_steps(self) -> int:
        """The distance within which each size takes the highest likelihood: the site's error, and any deadband."""
        deadband_steps = PARAMETERS.deadband_steps if self.mode is DriftMode.AS_TRAINED else 0
        return self._site_tolerance_steps + deadband_steps

    def mix_with_uniform_prior(self, probability: float) -> None:
        """Give `probability` to an arbitrary change, as after a time without observations."""
        self._distribution.mix_with_uniform_prior(probability)
        self._update_summary()

    def apply_step_change(self, probability: float, size: float, fits_mirroring: bool) -> None:
        """Shift the fraction `probability` of the distribution by an observed step of `size`, in the change's unit.

        `fits_mirroring` says that the step is about what reversing the array would cause, which negates the first
        path's u. The states of a reversed array then gain probability too.
        """
        self._distribution.apply_step_change(probability, size / self._grid_step, fits_mirroring)

    def predict(self, elapsed_s: float, observed_s: float) -> None:
        """Advance the drifts by `elapsed_s`, and let new drifts and steps begin during `observed_s`.

        `observed_s` is the part of the time with new evidence. Otherwise a parked UE's variance would grow unbounded.
        """
        self._distribution.predict_probabilities(
            elapsed_s, self._drift_onset_rate_per_s * observed_s, PARAMETERS.step_rate_per_s * observed_s
        )

    def increase_drift_probability(self) -> None:
        """Blur the distribution of the size, and move probability to new drift rates.

        Call this after a drift of single chain phases. Such a drift probably has a linear gradient too, which the first
        path's residuals cannot show. If a drift is already the probable state, its estimated rate is kept.
        """
        is_drift_probable = self._distribution.constant_probability < 0.5  # more probable than not
        if not self._are_sizes_detectable or is_drift_probable:
            return
        self.mode = DriftMode.COMMITTED
        self._distribution.blur_sizes(PARAMETERS.phase_drift_kernel)
        self._distribution.predict_probabilities(
            elapsed_s=0.0, onset_probability=PARAMETERS.phase_drift_onset_probability, step_probability=0.0
        )

    def decay_alarm(self, fraction: float) -> None:
        """Move `fraction` of the probability of the large constant sizes and off-grid states to the applied size."""
        is_large = abs(GRID_STEPS - self._applied_steps) > PARAMETERS.tracking_radius_steps
        self._distribution.move_probability(is_large, round(self._applied_steps), fraction)
        self._distribution.move_off_grid_probability(round(self._applied_steps), fraction)

    def update(self, log_likelihood: FloatArray, off_grid: OffGridLogLikelihoods, weight: float) -> None:
        """Apply Bayes' rule with `log_likelihood` at `change_grid`, [sizes], and `off_grid`, both times `weight`.

        Each size takes the highest log-likelihood within a tolerance, so that the site's multipath errors are no
        evidence of a change. While no correction is applied, the tolerance includes the deadband.
        """
        self._distribution.apply_likelihood(log_likelihood, off_grid, weight, self._applied_steps, self.tolerance_steps)
        self._update_summary()

    def refine_size(self, compute_log_likelihood: Callable[[FloatArray], FloatArray], weight: float) -> float:
        """Apply Bayes' rule among the applied size and the plausible ones, with `compute_log_likelihood` × `weight`.

        That costly function receives their entries of `change_grid`. The other sizes and the off-grid states keep their
        probabilities. Return the highest log-likelihood, or 0 if no size is plausible. Call `update` afterwards.
        """
        is_selected = self._distribution.probabilities.sum(0) > PARAMETERS.min_refined_probability
        if not is_selected.any():
            return 0.0
        is_selected[ZERO_SIZE + round(self._applied_steps)] = True
        log_likelihood = compute_log_likelihood(self.change_grid[is_selected])
        self._distribution.redistribute_probability(is_selected, weight * log_likelihood, self.tolerance_steps)
        return float(log_likelihood.max())

    def track_drift(self) -> float:
        """Return the increment that the caller must now add to its correction, in its unit, and count it as applied.

        The total correction follows the mean size, but is zero while the trained calibration remains plausible. The
        increment is zero if it is below `min_adjustment_steps`, and while a large change is probable.
        """
        if self._has_drift_stopped_in_deadband():
            self._restore_trained_calibration()
        is_unchanged = self.mode is DriftMode.AS_TRAINED and self._is_zero_size_plausible()
        target_steps = 0.0 if is_unchanged else self._mean_steps
        adjustment_steps = target_steps - self._applied_steps
        min_adjustment_steps = _MIN_RESET_STEPS if is_unchanged else PARAMETERS.min_adjustment_steps
        if self.large_change_probability > PARAMETERS.max_tracking_change_probability:
            return 0.0
        if abs(adjustment_steps) < min_adjustment_steps:
            return 0.0

        self._applied_steps = target_steps
        if abs(target_steps) > PARAMETERS.recentring_distance_steps:
            self.mode = DriftMode.COMMITTED  # the grid's centre no longer is the trained calibration
            self._distribution.recentre_grid(round(target_steps))
            self._applied_steps -= round(target_steps)
        elif self.mode is DriftMode.AS_TRAINED and not is_unchanged:
            self.mode = DriftMode.PROVISIONAL
        self.change_grid = (GRID_STEPS - self._applied_steps) * self._grid_step
        self._update_summary()
        return adjustment_steps * self._grid_step

    def estimate_step_change(self) -> StepEstimate:
        """Return the most probable large change: the highest peak of the sizes outside the tracking radius.

        The peak consists of the sizes within `peak_radius_steps` of its maximum, except those in the deadband. Its size
        is their mean, relative to the applied correction, and its probability is their sum.
        """
        size_probabilities = self._distribution.probabilities.sum(0)
        distance_steps = abs(GRID_STEPS - self._applied_steps)
        is_large = distance_steps > PARAMETERS.tracking_radius_steps
        peak_steps = GRID_STEPS[np.where(is_large, size_probabilities, 0).argmax()]
        is_near_peak = abs(GRID_STEPS - peak_steps) <= PARAMETERS.peak_radius_steps
        is_outside_deadband = distance_steps > PARAMETERS.deadband_steps
        peak_probabilities = np.where(is_near_peak & is_outside_deadband, size_probabilities, 0) + _MIN_PROBABILITY

        probability = float(peak_probabilities.sum())
        unchanged_probability = size_probabilities[ZERO_SIZE + round(self._applied_steps)] + _MIN_PROBABILITY
        size = float(peak_probabilities @ self.change_grid / probability)
        return StepEstimate(math.log(probability / unchanged_probability), size, probability)

    def _is_zero_size_plausible(self) -> bool:
        """Return whether the state with neither a change nor a drift has more than `min_unchanged_probability`."""
        return bool(self._distribution.probabilities[ZERO_RATE, ZERO_SIZE] > PARAMETERS.min_unchanged_probability)

    def _has_drift_stopped_in_deadband(self) -> bool:
        """Return whether an apparent drift has stopped so near zero that local multipath explains it."""
        if self.mode is DriftMode.COMMITTED:
            return False
        has_left_zero = self._applied_steps != 0 or not self._is_zero_size_plausible()
        return bool(
            has_left_zero
            and abs(self._mean_steps) < PARAMETERS.deadband_steps
            and self._distribution.constant_probability > PARAMETERS.min_stopped_probability
        )

    def _restore_trained_calibration(self) -> None:
        """Move the probability of all small, constant changes to the size zero, and return to `AS_TRAINED`."""
        self._distribution.move_probability(abs(GRID_STEPS) <= PARAMETERS.tracking_radius_steps, target_steps=0)
        self.mode = DriftMode.AS_TRAINED

    def _update_summary(self) -> None:
        """Recompute `large_change_probability`, the mean size and the variances from the distribution.

        The *tail* is the alternatives to the applied correction: large steps, the off-grid states and, until a drift is
        followed, large drifting sizes. `inflate_tail_weight` enlarges its probability, so that a fix's covariance
        covers that case. Up to `negligible_probability`, it is left out.

        While no correction is applied, the sizes within `tolerance_steps` add no variance: they cannot be told from the
        site's own errors, which the stds that training has fitted contain. Nor do the other small sizes, if negligible.
        """
        is_as_trained = self.mode is DriftMode.AS_TRAINED
        ignored_steps = self.tolerance_steps if is_as_trained else 0
        step_probability, self._mean_steps, core_variance, tail_probability, tail_variance = _compute_moments(
            self._distribution.probabilities, self._applied_steps, ignored_steps, not is_as_trained
        )
        if is_as_trained and core_variance < PARAMETERS.negligible_probability * PARAMETERS.tracking_radius_steps**2:
            core_variance = 0.0

        off_grid_probability = float(self._distribution.off_grid_probabilities.sum())
        off_grid_square = PARAMETERS.off_grid_size_steps**2
        self.large_change_probability = step_probability + off_grid_probability
        tail_probability += off_grid_probability
        tail_variance += off_grid_probability * off_grid_square
        correctable_tail_variance = max(tail_variance - self.reversal_probability * off_grid_square, 0.0)

        tail_gain = 0.0
        if tail_probability > PARAMETERS.negligible_probability:
            tail_gain = inflate_tail_weight(tail_probability) / tail_probability
        self.variance = (core_variance + tail_gain * tail_variance) * self._grid_step**2
        self.correctable_variance = (core_variance + tail_gain * correctable_tail_variance) * self._grid_step**2


@compile_kernel
def _compute_moments(
    probabilities: FloatArray, applied_steps: float, ignored_steps: int, is_drift_followed: bool
) -> tuple[float, float, float, float, float]:
    """Summarize `probabilities` p, [rates, sizes], about `applied_steps`.

    The tail is the large sizes; if `is_drift_followed`, only those that do not drift. Return, in grid steps:

    1. the probability of a large step: of the large sizes that do not drift
    2. the mean size of all other states, which the correction follows
    3. Σ p (size - applied)² outside the tail, over the sizes further than `ignored_steps` from the applied one
    4. the probability of the tail
    5. Σ p (size - applied)² over the tail
    """
    step_probability = 0.0
    tail_probability = 0.0
    tail_square_sum = 0.0
    core_square_sum = 0.0
    tracked_probability = _MIN_PROBABILITY
    tracked_size_sum = 0.0
    for column, size_steps in enumerate(GRID_STEPS):
        probability = float(probabilities[:, column].sum())
        distance_steps = abs(size_steps - applied_steps)
        core_probability = probability
        if distance_steps > PARAMETERS.tracking_radius_steps:
            constant_probability = probabilities[ZERO_RATE, column]
            size_tail_probability = constant_probability if is_drift_followed else probability
            tail_probability += size_tail_probability
            tail_square_sum += size_tail_probability * distance_steps**2
            core_probability -= size_tail_probability
            step_probability += constant_probability
            probability -= constant_probability
        if distance_steps > ignored_steps:
            core_square_sum += core_probability * distance_steps**2
        tracked_probability += probability
        tracked_size_sum += probability * size_steps
    mean_steps = tracked_size_sum / tracked_probability
    return step_probability, mean_steps, core_square_sum, tail_probability, tail_square_sum
