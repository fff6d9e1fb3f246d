"""A batch search for the correction of an array that may have changed in any way, over some seconds of motion.

It fits three hypotheses (new RF chains, a yaw offset, a new common delay) and takes the one with the highest posterior.
The search is a pure function of a `SearchWindow`. Its functions are computations in the sense of `incremental_task.py`.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.estimation.frontend.chain_estimation import (
    CHAIN_PARAMETERS,
    estimate_chain_delay_errors,
    estimate_chain_phases,
    iterate_blind_fits,
)
from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.integrity.change_likelihood import (
    MIN_MEAN_LOG_LIKELIHOOD,
    MIRROR_EVIDENCE_WEIGHT,
    ZERO_CHANGE_GRID,
    ChangeLikelihood,
    ChangeType,
)
from nr_positioning.estimation.integrity.correction import MAX_NEGLIGIBLE_DELAY_BINS, CalibrationCorrection
from nr_positioning.estimation.integrity.incremental_task import CHUNK_COST, Computation
from nr_positioning.estimation.integrity.search_window import SearchWindow
from nr_positioning.estimation.integrity.state_machine import Diagnosis
from nr_positioning.estimation.model.monitor_profile import ArrayChange

MAX_YAW_OFFSET_RAD = math.radians(12)  # a larger rotation is not corrected. Assumed.
# The array elements that take one unit of a `Computation`'s cost. Measured from the run time of each step.
RESPONSES_PER_COST = 4  # in a blind fit
RESIDUALS_PER_COST = 800  # in the manifold's likelihood, mostly for the median


@dataclass(frozen=True)
class RecalibrationParameters:
    """The tuning of `search_correction`."""

    # The log-likelihood by which a fit must exceed every size outside its peak, and uninformative reflections. Assumed.
    min_log_bayes_factor: float = 4.0
    # The margin over every distant size that new chain phases need if the reflections do not confirm them. Assumed.
    min_unconfirmed_log_bayes_factor: float = 6.0
    # The log priors relative to that of a new common delay. They include a penalty for each one's free parameters.
    # Assumed.
    chains_log_prior: float = -7.0
    yaw_log_prior: float = -1.5
    reversal_log_prior: float = -3.0  # of a mirrored, conjugated or backwards array
    # The log-odds of a backwards array that are added per unit of the histogram filter's reversal probability. Assumed.
    reversal_probability_gain: float = 8.0
    # The spread of the chain delays, in units of 1 / bandwidth, that neither a yaw offset nor a common delay explains.
    # Assumed.
    min_chain_delay_spread_bins: float = 0.3
    # The yaw offset from which the yaw hypothesis competes with the common delay, instead of nearly equalling it.
    # Assumed.
    min_competing_yaw_rad: float = 0.04
    # The extent of the scan of the yaw on each side. Assumed: far beyond `MAX_YAW_OFFSET_RAD`, so that a larger
    # rotation is not mistaken for another change.
    yaw_radius_rad: float = math.pi / 2
    # The extent of the second, local scan of the phase gradient on each side, in u. Assumed.
    fine_gradient_radius_u: float = 0.1
    # The extent of the scan of the common delay on each side, in addition to the span of the map's ranges. Assumed.
    delay_margin_m: float = 3.0
    # The distance from a likelihood's maximum within which sizes belong to the same peak. Assumed.
    peak_radius_steps: int = 8
    # The std that is added in quadrature to that of a peak. Assumed.
    min_std_steps: float = 1.2
    # The relative error of a yaw correction, which `CalibrationCorrection.apply_yaw_offset` makes exact at one range.
    # Assumed.
    yaw_relative_error: float = 0.1


PARAMETERS = RecalibrationParameters()
MAX_SEARCH_ERROR_PROBABILITY = math.exp(-PARAMETERS.min_log_bayes_factor)  # of a fit that `search_correction` returns


class ChangeHypothesis(Enum):
    """What has changed. Each hypothesis also allows a new common delay."""

    RF_CHAINS = auto()  # arbitrary chain phases and delays, as after a restart of the gNB
    YAW = auto()
    COMMON_DELAY = auto()


_LOG_PRIOR_BY_HYPOTHESIS = {
    ChangeHypothesis.RF_CHAINS: PARAMETERS.chains_log_prior,
    ChangeHypothesis.YAW: PARAMETERS.yaw_log_prior,
    ChangeHypothesis.COMMON_DELAY: 0.0,
}


@dataclass(frozen=True, eq=False)
class RecalibrationResult:
    """The fit of one hypothesis to a window."""

    hypothesis: ChangeHypothesis
    correction: CalibrationCorrection  # against the trained calibration
    change_std: dict[ChangeType, float]  # of each change that was fitted
    multipath_log_likelihood: float
    manifold_log_likelihood: float
    log_likelihood_margin: float  # the smallest margin of a fitted size over its best distant alternative
    back_lobe_log_odds: float  # that the array faces backwards, from the strength of the reflections

    @property
    def log_posterior(self) -> float:
        """The log posterior probability of this fit, up to a constant."""
        return self.multipath_log_likelihood + self.manifold_log_likelihood + _LOG_PRIOR_BY_HYPOTHESIS[self.hypothesis]


class _Peak(NamedTuple):
    """The highest peak of a likelihood over the sizes of one change."""

    size: float
    std: float
    margin: float  # in log-likelihood, over the best size outside the peak


def search_correction(
    window: SearchWindow,
    initial_correction: CalibrationCorrection,
    reversal_probability: float = 0.0,
    has_chain_change: bool = False,
    needs_diagnosis: bool = False,
) -> Computation[RecalibrationResult | Diagnosis]:
    """Return the best fit to `window`, searching from `initial_correction`, or else the reason why there is none.

    A fit must be decisive, and beat a mirrored and a backwards array as far as the site can detect those.
    `reversal_probability` is the probability of those from earlier updates. `has_chain_change` says that the RF chains
    are known to have changed; the manifold alone may then determine them where the reflections are weak. Only with
    `needs_diagnosis` does a failed search try whether the antennas fit in reverse order.
    """
    profile = window.model.monitor_profile
    estimator = yield from window.create_estimator(initial_correction)
    likelihoods = yield from window.compute_likelihoods(estimator, initial_correction)
    conjugation_log_odds = float(window.weight @ [likelihood.conjugation_log_odds for likelihood in likelihoods])
    conjugation_log_odds *= profile.get_weights(ArrayChange.CONJUGATED).reflections
    if conjugation_log_odds + PARAMETERS.reversal_log_prior > PARAMETERS.min_log_bayes_factor:
        return Diagnosis.CONJUGATED
    if not _can_determine_gradients(window):
        return Diagnosis.UNEXPLAINED

    fit = yield from _find_best_fit(window, estimator, initial_correction)
    is_decisive = _is_decisive(window, fit, has_chain_change)
    if window.multipath_map and not has_chain_change:
        # Nothing has shown which hypothesis is true, so a spurious match among its many sizes must overcome its prior.
        log_odds = fit.multipath_log_likelihood + _LOG_PRIOR_BY_HYPOTHESIS[fit.hypothesis]
        is_decisive = is_decisive and log_odds > PARAMETERS.min_log_bayes_factor
    if not is_decisive and not needs_diagnosis:
        return Diagnosis.UNEXPLAINED

    mirrored_fit = yield from _find_best_fit(window.mirror_antennas(), estimator, initial_correction)
    mirror_log_odds = _compute_mirror_margin(mirrored_fit, fit)
    is_mirror_probable = mirror_log_odds + PARAMETERS.reversal_log_prior > PARAMETERS.min_log_bayes_factor
    if is_mirror_probable and _is_decisive(window, mirrored_fit):
        return Diagnosis.MIRRORED
    log_odds_by_change = {
        ArrayChange.MIRRORED: mirror_log_odds,
        ArrayChange.CONJUGATED: conjugation_log_odds,
        ArrayChange.BACKWARDS: (
            fit.back_lobe_log_odds
            + MIRROR_EVIDENCE_WEIGHT * (mirrored_fit.multipath_log_likelihood - fit.multipath_log_likelihood)
            + PARAMETERS.reversal_probability_gain * reversal_probability
        ),
    }
    may_be_reversed = any(
        log_odds + PARAMETERS.reversal_log_prior > -PARAMETERS.min_log_bayes_factor
        for change, log_odds in log_odds_by_change.items()
        if profile.is_detectable(change)
    )
    return fit if is_decisive and not may_be_reversed else Diagnosis.UNEXPLAINED


def _can_determine_gradients(window: SearchWindow) -> bool:
    """Return whether the site of `window` gives evidence on each phase gradient that new RF chains can have."""
    profile = window.model.monitor_profile
    has_vertical_evidence = window.multipath_map is not None and profile.has_evidence(ArrayChange.PHASE_GRADIENT_Z)
    if window.front_end.radio.is_planar and not has_vertical_evidence:
        return False
    return profile.has_evidence(ArrayChange.PHASE_GRADIENT_Y)


def _is_decisive(window: SearchWindow, fit: RecalibrationResult, has_chain_change: bool = False) -> bool:
    """Return whether `window` determines `fit`.

    The margin of its sizes must exceed `min_log_bayes_factor` and, with a multipath map, the reflections must match
    that map. With `has_chain_change`, new RF chains need no such match, but a higher margin.
    """
    min_log_likelihood = max(PARAMETERS.min_log_bayes_factor, MIN_MEAN_LOG_LIKELIHOOD * float(window.weight.sum()))
    if window.multipath_map is None or fit.multipath_log_likelihood > min_log_likelihood:
        return fit.log_likelihood_margin > PARAMETERS.min_log_bayes_factor
    is_expected = has_chain_change and fit.hypothesis is ChangeHypothesis.RF_CHAINS
    return is_expected and fit.log_likelihood_margin > PARAMETERS.min_unconfirmed_log_bayes_factor


def _find_best_fit(
    window: SearchWindow, estimator: MultipathEstimator, initial_correction: CalibrationCorrection
) -> Computation[RecalibrationResult]:
    """Fit each possible hypothesis to `window`, and return the most probable fit, however poor.

    The fits start from `initial_correction`, for whose yaw offset `estimator` was created. Only new RF chains are
    possible without a multipath map, or if the chain delays have changed relative to each other. If the yaw fit finds a
    distinct rotation, the common delay's margin is limited to its multipath log-likelihood minus that fit's.
    """
    chains_fit = yield from _fit_rf_chains(window, estimator, initial_correction)
    delay_spread_s = np.ptp(chains_fit.correction.chain_delay_s - initial_correction.chain_delay_s)
    delay_spread_bins = delay_spread_s * window.front_end.radio.bandwidth_hz
    if window.multipath_map is None or delay_spread_bins >= PARAMETERS.min_chain_delay_spread_bins:
        return chains_fit

    yaw_fit = yield from _fit_yaw(window, estimator, initial_correction)
    delay_fit = yield from _complete_fit(window, estimator, ChangeHypothesis.COMMON_DELAY, initial_correction, {})
    yaw_change_rad = yaw_fit.correction.yaw_offset_rad - initial_correction.yaw_offset_rad
    if abs(yaw_change_rad) > PARAMETERS.min_competing_yaw_rad:
        margin_over_yaw = delay_fit.multipath_log_likelihood - yaw_fit.multipath_log_likelihood
        delay_fit = replace(delay_fit, log_likelihood_margin=min(delay_fit.log_likelihood_margin, margin_over_yaw))
    return max(chains_fit, yaw_fit, delay_fit, key=lambda fit: fit.log_posterior)


def _fit_rf_chains(
    window: SearchWindow, estimator: MultipathEstimator, correction: CalibrationCorrection
) -> Computation[RecalibrationResult]:
    """Fit arbitrary chain delays and phases to `window`, starting from `correction` with its `estimator`.

    The first paths give the delays, and the phases up to a gradient. One scan over all directions then finds the
    gradient and its margin, and a local scan refines it.
    """
    paths = yield from window.estimate_paths(estimator, correction)
    for _ in range(CHAIN_PARAMETERS.delay_iteration_count):
        delay_error_s = estimate_chain_delay_errors(window.front_end, paths)
        correction = replace(correction, chain_delay_s=correction.chain_delay_s + delay_error_s)
        if abs(delay_error_s).max() * window.front_end.radio.bandwidth_hz < MAX_NEGLIGIBLE_DELAY_BINS:
            break  # the paths would hardly change
        paths = yield from window.estimate_paths(estimator, correction)

    blind_fits = []
    for blind_fit in iterate_blind_fits(estimator, paths.first_path_response):
        blind_fits.append(blind_fit)
        yield CHUNK_COST + paths.first_path_response.size // RESPONSES_PER_COST
    phase_rad = min(blind_fits, key=lambda fit: fit.median_residual_ratio).chain_phase_rad
    correction = replace(correction, chain_phase_rad=correction.chain_phase_rad + phase_rad)

    global_radius_u = window.front_end.radio.max_unambiguous_u
    correction, global_peak = yield from _fit_gradient(window, estimator, correction, global_radius_u)
    correction, local_peak = yield from _fit_gradient(window, estimator, correction, PARAMETERS.fine_gradient_radius_u)
    peaks = {ChangeType.PHASE_GRADIENT_Y: local_peak._replace(margin=global_peak.margin)}
    return (yield from _complete_fit(window, estimator, ChangeHypothesis.RF_CHAINS, correction, peaks))


def _fit_gradient(
    window: SearchWindow, estimator: MultipathEstimator, correction: CalibrationCorrection, radius_u: float
) -> Computation[tuple[CalibrationCorrection, _Peak]]:
    """Add the most likely horizontal gradient of `window` within ±`radius_u` to `correction`; return it and its peak.

    The other chain phases are then refitted against the manifold of `estimator`, at the corrected directions.
    """
    radio = window.front_end.radio
    sizes = _create_size_grid(ChangeType.PHASE_GRADIENT_Y, radius_u)
    likelihoods = yield from window.compute_likelihoods(estimator, correction)
    log_likelihood = yield from window.sum_multipath_log_likelihood(likelihoods, ChangeType.PHASE_GRADIENT_Y, sizes)
    residuals_rad = yield from window.compute_manifold_residuals(likelihoods, sizes)
    # The median over the snapshots is an error of the chain phases, and no evidence of a gradient.
    log_likelihood += window.sum_manifold_log_likelihood(residuals_rad - np.median(residuals_rad, axis=0))
    yield residuals_rad.size // RESIDUALS_PER_COST
    peak = _find_peak(ChangeType.PHASE_GRADIENT_Y, sizes, log_likelihood, radio.grating_lobe_period_uv[0])
    correction = correction.add_phase_gradient(radio, np.array([peak.size, 0]))

    paths = yield from window.estimate_paths(estimator, correction)
    expected_response = estimator.compute_array_response(paths.direction_cosines[:, 0])
    phase_rad = estimate_chain_phases(radio, paths.first_path_response, expected_response)
    chain_phase_rad = correction.chain_phase_rad + phase_rad @ estimator.off_manifold_projector
    return replace(correction, chain_phase_rad=chain_phase_rad), peak


def _fit_yaw(
    window: SearchWindow, estimator: MultipathEstimator, initial_correction: CalibrationCorrection
) -> Computation[RecalibrationResult]:
    """Fit a yaw offset to the reflections of `window`, in addition to `initial_correction` with its `estimator`.

    If the total offset reaches `MAX_YAW_OFFSET_RAD`, the margin is zero, so that the fit is never accepted.
    """
    likelihoods = yield from window.compute_likelihoods(estimator, initial_correction)
    sizes = _create_size_grid(ChangeType.YAW, PARAMETERS.yaw_radius_rad)
    peak = yield from _scan_change(window, likelihoods, ChangeType.YAW, sizes)
    yaw_offset_rad = initial_correction.yaw_offset_rad + peak.size
    correction = replace(initial_correction, yaw_offset_rad=yaw_offset_rad)
    peak = peak._replace(
        std=math.hypot(peak.std, PARAMETERS.yaw_relative_error * yaw_offset_rad),
        margin=peak.margin if abs(yaw_offset_rad) < MAX_YAW_OFFSET_RAD else 0.0,
    )
    rotated_estimator = yield from window.create_estimator(correction)
    return (
        yield from _complete_fit(window, rotated_estimator, ChangeHypothesis.YAW, correction, {ChangeType.YAW: peak})
    )


def _complete_fit(
    window: SearchWindow,
    estimator: MultipathEstimator,
    hypothesis: ChangeHypothesis,
    correction: CalibrationCorrection,
    horizontal_peaks: dict[ChangeType, _Peak],
) -> Computation[RecalibrationResult]:
    """Fit the remaining changes of `hypothesis` to `window`, and return the result with its log-likelihoods.

    `correction`, with its `estimator`, already has the changes in `horizontal_peaks`. The remaining ones need a
    multipath map: the common delay if there is a ToA range, and a vertical gradient for a planar array's RF chains.
    """
    radio = window.front_end.radio
    multipath_map = window.multipath_map
    likelihoods = yield from window.compute_likelihoods(estimator, correction)
    peaks: dict[ChangeType, _Peak] = {}
    if multipath_map and window.has_toa_range and window.model.monitor_profile.is_detectable(ArrayChange.COMMON_DELAY):
        # Centre the scan on the delay that puts the median range in the middle of the map.
        min_range_m, _, max_range_m = multipath_map.ground_range_quantiles_m
        median_range_m = float(np.median([likelihood.range_m for likelihood in likelihoods]))
        sizes = _create_size_grid(ChangeType.COMMON_DELAY, max_range_m - min_range_m + PARAMETERS.delay_margin_m)
        sizes += median_range_m - (min_range_m + max_range_m) / 2
        peaks[ChangeType.COMMON_DELAY] = yield from _scan_change(window, likelihoods, ChangeType.COMMON_DELAY, sizes)
        path_length_m = peaks[ChangeType.COMMON_DELAY].size * window.snapshots[0].timing.path_length_factor
        delay_offset_s = correction.delay_offset_s + path_length_m / SPEED_OF_LIGHT_M_PER_S
        correction = replace(correction, delay_offset_s=delay_offset_s)
    if multipath_map and radio.is_planar and hypothesis is ChangeHypothesis.RF_CHAINS:
        sizes = _create_size_grid(ChangeType.PHASE_GRADIENT_Z, radio.max_unambiguous_uv[1])
        peak = yield from _scan_change(window, likelihoods, ChangeType.PHASE_GRADIENT_Z, sizes)
        peaks[ChangeType.PHASE_GRADIENT_Z] = peak
        correction = correction.add_phase_gradient(radio, np.array([0, peak.size]))

    if peaks:
        likelihoods = yield from window.compute_likelihoods(estimator, correction)
    multipath_log_likelihood = yield from window.sum_multipath_log_likelihood(
        likelihoods, ChangeType.PHASE_GRADIENT_Y, ZERO_CHANGE_GRID
    )
    residuals_rad = yield from window.compute_manifold_residuals(likelihoods, ZERO_CHANGE_GRID)
    peaks |= horizontal_peaks
    return RecalibrationResult(
        hypothesis,
        correction,
        change_std={change_type: peak.std for change_type, peak in peaks.items()},
        multipath_log_likelihood=float(multipath_log_likelihood[0]),
        manifold_log_likelihood=float(window.sum_manifold_log_likelihood(residuals_rad)[0]),
        log_likelihood_margin=min((peak.margin for peak in peaks.values()), default=math.inf),
        back_lobe_log_odds=float(
            window.weight @ [likelihood.compute_back_lobe_log_odds() for likelihood in likelihoods]
        ),
    )


def _scan_change(
    window: SearchWindow, likelihoods: list[ChangeLikelihood], change_type: ChangeType, sizes: FloatArray
) -> Computation[_Peak]:
    """Return the peak of the multipath log-likelihood of `likelihoods` in `window`, over `sizes` of `change_type`."""
    is_periodic = change_type is ChangeType.PHASE_GRADIENT_Z
    period = window.front_end.radio.grating_lobe_period_uv[1] if is_periodic else math.inf
    log_likelihood = yield from window.sum_multipath_log_likelihood(likelihoods, change_type, sizes)
    return _find_peak(change_type, sizes, log_likelihood, period)


def _compute_mirror_margin(fit: RecalibrationResult, mirrored_fit: RecalibrationResult) -> float:
    """Return the log posterior of `fit` minus that of `mirrored_fit`, which has the opposite antenna order.

    The multipath log-likelihoods count only with the factor `MIRROR_EVIDENCE_WEIGHT`.
    """
    multipath_margin = fit.multipath_log_likelihood - mirrored_fit.multipath_log_likelihood
    return fit.log_posterior - mirrored_fit.log_posterior - (1 - MIRROR_EVIDENCE_WEIGHT) * multipath_margin


def _create_size_grid(change_type: ChangeType, radius: float) -> FloatArray:
    """Return the sizes from -`radius` to `radius` in the grid steps of `change_type`. Their number is odd."""
    step_count = round(radius / change_type.grid_step)
    return np.arange(-step_count, step_count + 1) * change_type.grid_step


def _find_peak(change_type: ChangeType, sizes: FloatArray, log_likelihood: FloatArray, period: float) -> _Peak:
    """Return the mean, the std and the margin of the highest peak of `log_likelihood` over `sizes` of `change_type`.

    The peak is the sizes within `peak_radius_steps` of the maximum. The margin is the maximum minus the highest
    log-likelihood outside the peak, or infinite if there is none. Sizes that differ by `period` are the same change,
    as gradients are at the grating lobe; it is infinite for the other types.
    """
    best_size = sizes[log_likelihood.argmax()]
    offsets = sizes - best_size
    if math.isfinite(period):
        offsets -= period * np.round(offsets / period)
    is_in_peak = np.round(abs(offsets) / change_type.grid_step) <= PARAMETERS.peak_radius_steps

    probabilities = softmax(log_likelihood[is_in_peak])
    mean_offset = probabilities @ offsets[is_in_peak]
    variance = probabilities @ (offsets[is_in_peak] - mean_offset) ** 2
    std = math.sqrt(variance + (PARAMETERS.min_std_steps * change_type.grid_step) ** 2)
    margin = float(log_likelihood.max() - log_likelihood[~is_in_peak].max(initial=-np.inf))
    return _Peak(float(best_size + mean_offset), std, margin)
