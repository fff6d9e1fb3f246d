"""Fits the weight of the multipath map in the tracker, from how well the map locates parts of a labelled route."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import softmax

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import FloatArray
from nr_positioning.estimation.model.multipath_map import MultipathMap
from nr_positioning.localization.filter.map_update import compute_map_likelihood
from nr_positioning.localization.filter.parameters import FILTER_PARAMETERS
from nr_positioning.localization.models.measurement_model import GNB_BIAS_PARAMETERS


@dataclass(frozen=True)
class MapTemperingFitParameters:
    """The parameters of `fit_map_tempering`."""

    # The positive weights that are compared. Derived: above 1, a fix would count as more than one observation.
    candidate_weights: tuple[float, ...] = (0.125, 0.25, 0.5, 1.0)
    # The map is used only if its best score exceeds this many standard errors. Assumed: 2% false positives.
    min_significance: float = 2.0
    # The std of the position on each axis before the map is used. Assumed: typical of tracking on bearings.
    prior_std_m: float = 0.3
    # The offsets extend to this distance on each axis. Derived: five of those stds.
    max_offset_m: float = 1.5


PARAMETERS = MapTemperingFitParameters()


@dataclass(frozen=True, eq=False)
class LabelledReflections(ArrayBatch):
    """The reflections of fixes that a map was not built from, in the order in which they were measured."""

    reflections: FloatArray  # [fixes, reflections, 3]
    position_m: FloatArray  # [fixes, 2] the labels
    distance_m: FloatArray  # [fixes] the decorrelation distance from the previous fix
    exponent: FloatArray  # [fixes] of `compute_map_exponent`


def compute_window_log_likelihoods(multipath_map: MultipathMap, samples: LabelledReflections) -> list[FloatArray]:
    """Return the tempered log-likelihood [offsets] under `multipath_map` of each window of `samples`.

    A window is as long as the correlation distance of the map's position error. All its labels are shifted together by
    each of the offsets of `_create_offsets`, as by an error of the tracker's position.
    """
    offsets_m = _create_offsets()
    window_index = np.cumsum(samples.distance_m) // GNB_BIAS_PARAMETERS.map_shift_distance_m
    log_likelihoods = []
    for index in np.unique(window_index):
        window = samples[window_index == index]
        likelihood = compute_map_likelihood(multipath_map, window.reflections, window.position_m[:, None] + offsets_m)
        log_likelihoods.append(window.exponent @ np.log(likelihood))
    return log_likelihoods


def fit_map_tempering(window_log_likelihoods: list[FloatArray]) -> float:
    """Return the smallest candidate weight whose score is within one standard error of the best.

    `window_log_likelihoods` are results of `compute_window_log_likelihoods`. The weight is zero unless the map
    gives significant information.
    """
    if not window_log_likelihoods:
        return 0.0
    log_likelihood = np.array(window_log_likelihoods)
    scores = np.array([_score_windows(weight * log_likelihood) for weight in PARAMETERS.candidate_weights])
    best_scores = scores[scores.mean(1).argmax()]
    if best_scores.sum() <= PARAMETERS.min_significance * best_scores.std() * math.sqrt(len(best_scores)):
        return 0.0
    losses = best_scores - scores  # [weights, windows]
    standard_errors = losses.std(1) / math.sqrt(len(log_likelihood))
    return PARAMETERS.candidate_weights[np.argmax(losses.mean(1) <= standard_errors)]


def _score_windows(log_likelihood: FloatArray) -> FloatArray:
    """Return, for each row of `log_likelihood` [windows, offsets], the information in nats that it gives of the label.

    L is the likelihood, blurred by the map's position error as in the filter. For a prior N(m, `prior_std_m`²), the
    log-ratio of the posterior to the prior at the label is log L(0) - log Σ N(offset; m) L(offset). The result is its
    mean over m, which has the prior's distribution about the label. It is negative for a misleading likelihood.
    """
    blur_variance_m2 = GNB_BIAS_PARAMETERS.map_shift_std_m**2 + FILTER_PARAMETERS.map_resolution_m**2
    blur_kernel = _create_gaussian_kernel(blur_variance_m2)
    priors = _create_gaussian_kernel(PARAMETERS.prior_std_m**2)
    label_index = len(priors) // 2

    likelihood = softmax(log_likelihood, axis=1) @ blur_kernel
    return np.asarray(np.log(likelihood[:, label_index]) - np.log(likelihood @ priors) @ priors[:, label_index])


@cache
def _create_gaussian_kernel(variance_m2: float) -> FloatArray:
    """Return the [offsets, means] weights of a Gaussian with `variance_m2` about each offset. Each column sums to 1."""
    offsets_m = _create_offsets()
    squared_distance_m2 = ((offsets_m[:, None] - offsets_m) ** 2).sum(-1)
    return np.asarray(softmax(-squared_distance_m2 / (2 * variance_m2), axis=0))


def _create_offsets() -> FloatArray:
    """Return the [offsets, 2] points of a square grid in metres, at the map's resolution. The middle one is zero."""
    step_count = round(PARAMETERS.max_offset_m / FILTER_PARAMETERS.map_resolution_m)
    axis_m = np.arange(-step_count, step_count + 1) * FILTER_PARAMETERS.map_resolution_m
    return np.stack(np.meshgrid(axis_m, axis_m), axis=-1).reshape(-1, 2)
