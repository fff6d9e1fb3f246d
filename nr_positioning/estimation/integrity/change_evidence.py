"""The log-likelihoods that one update gives to each change of the array, before the site's weights apply.

The histogram filters accumulate them in operation, and training fits their weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.estimation.integrity.change_likelihood import (
    MIRROR_EVIDENCE_WEIGHT,
    ZERO_CHANGE_GRID,
    ChangeLikelihood,
    ChangeType,
)
from nr_positioning.estimation.integrity.manifold_residuals import compute_manifold_log_likelihood, subtract_moving_mean
from nr_positioning.estimation.model.model import FirstPathStatistics
from nr_positioning.estimation.model.monitor_profile import ArrayChange, EvidenceWeights


@dataclass(frozen=True)
class EvidenceParameters:
    """The tuning of `EvidenceExtractor`."""

    # The factor on each update's log-likelihood, because the errors of successive updates are correlated. The site's
    # fitted weights multiply it. Assumed.
    tempering_exponent: float = 0.3
    # A further factor at a position outside the multipath map, whose reflections may resemble those of a mapped one.
    # Assumed.
    unmapped_weight: float = 0.25
    # The time constant of the manifold residuals' average, in fully decorrelated updates. Assumed.
    residual_time_constant_updates: int = 20
    # The exponent of the relative first path power by which a faded first path's evidence on the delay is reduced.
    # Assumed.
    fading_exponent: int = 5


PARAMETERS = EvidenceParameters()

_MIRROR_ROW = -1  # of the manifold residuals, after the rows of the phase gradients


class SourceLogLikelihoods(NamedTuple):
    """The log-likelihoods of one change from the two sources: [sizes] each, or log-odds against no change."""

    reflections: FloatArray | float
    manifold: FloatArray | float = 0.0

    def apply_weights(self, weights: EvidenceWeights) -> FloatArray | float:
        """Return the sum of the two log-likelihoods with `weights`."""
        return weights.reflections * self.reflections + weights.manifold * self.manifold


class UpdateEvidence(NamedTuple):
    """The result of `EvidenceExtractor.extract_evidence`."""

    log_likelihoods: dict[ArrayChange, SourceLogLikelihoods]
    weight: float  # the factor on all of them


def compute_update_weight(decorrelation_weight: float) -> float:
    """Return the factor on an update's log-likelihood: `tempering_exponent` × `decorrelation_weight`.

    `decorrelation_weight` is 0 for a stationary UE, whose update repeats earlier evidence, and 1 for a moving one.
    """
    return PARAMETERS.tempering_exponent * decorrelation_weight


class EvidenceExtractor:
    """Evaluates the updates of an array of `antenna_count` antennas at `size_count` sizes of each change.

    `first_path` holds the statistics of the site.
    """

    def __init__(self, first_path: FirstPathStatistics, antenna_count: int, size_count: int) -> None:
        self._first_path = first_path
        self._mean_residuals_rad = np.zeros((size_count + 1, antenna_count))

    def extract_evidence(
        self,
        likelihood: ChangeLikelihood,
        sizes_by_type: Mapping[ChangeType, FloatArray],
        decorrelation_weight: float,
        power_fraction: float,
    ) -> UpdateEvidence:
        """Return the evidence of one snapshot's `likelihood` at `sizes_by_type`, and on the changes without a size.

        `sizes_by_type` must include the horizontal gradient. The manifold counts only for that and for mirroring. The
        weight is `compute_update_weight(decorrelation_weight)`, reduced outside the multipath map. If the first path's
        `power_fraction` is below the site's median, that reduces the evidence on the common delay.
        """
        gradient_sizes = sizes_by_type[ChangeType.PHASE_GRADIENT_Y]
        mirror_image = likelihood.create_mirror_image()
        manifold = self._update_manifold_log_likelihood(likelihood, mirror_image, gradient_sizes, decorrelation_weight)
        multipath = {
            change_type: likelihood.compute_multipath_log_likelihood(change_type, sizes)
            for change_type, sizes in sizes_by_type.items()
        }
        # Where the ground reflection attenuates the first path, it also shortens its measured range by up to a metre.
        typical_power_fraction = self._first_path.power_fraction
        if ChangeType.COMMON_DELAY in multipath and power_fraction < typical_power_fraction:
            relative_power = power_fraction / typical_power_fraction
            multipath[ChangeType.COMMON_DELAY] *= relative_power**PARAMETERS.fading_exponent

        gradient_multipath = multipath[ChangeType.PHASE_GRADIENT_Y]
        unchanged_index = round(-gradient_sizes[0] / ChangeType.PHASE_GRADIENT_Y.grid_step)
        (mirrored_multipath,) = mirror_image.compute_multipath_log_likelihood(
            ChangeType.PHASE_GRADIENT_Y, ZERO_CHANGE_GRID
        )
        mirror_log_odds = MIRROR_EVIDENCE_WEIGHT * (mirrored_multipath - gradient_multipath[unchanged_index])
        log_likelihoods = {change_type.change: SourceLogLikelihoods(value) for change_type, value in multipath.items()}
        log_likelihoods |= {
            ArrayChange.PHASE_GRADIENT_Y: SourceLogLikelihoods(gradient_multipath, manifold[:_MIRROR_ROW]),
            ArrayChange.MIRRORED: SourceLogLikelihoods(
                mirror_log_odds, manifold[_MIRROR_ROW] - manifold[unchanged_index]
            ),
            ArrayChange.CONJUGATED: SourceLogLikelihoods(likelihood.conjugation_log_odds),
            ArrayChange.BACKWARDS: SourceLogLikelihoods(mirror_log_odds + likelihood.compute_back_lobe_log_odds()),
            # This one is relative to the distant yaw offsets, which a moved gNB's reflections fit equally badly.
            ArrayChange.MOVED: SourceLogLikelihoods(likelihood.compute_expected_log_likelihood()),
        }

        weight = compute_update_weight(decorrelation_weight)
        if likelihood.multipath_map and gradient_multipath[unchanged_index] == 0:  # exactly zero outside the map
            weight *= PARAMETERS.unmapped_weight
        return UpdateEvidence(log_likelihoods, weight)

    def register_phase_correction(self, phase_rad: FloatArray) -> None:
        """Shift the residuals' averages by -`phase_rad`, [antennas], as that correction shifts the residuals."""
        self._mean_residuals_rad -= phase_rad

    def _update_manifold_log_likelihood(
        self,
        likelihood: ChangeLikelihood,
        mirror_image: ChangeLikelihood,
        sizes: FloatArray,
        decorrelation_weight: float,
    ) -> FloatArray:
        """Return the manifold log-likelihoods, [sizes + 1]: of `likelihood` at `sizes`, then of `mirror_image`.

        This also moves the residuals' averages, in proportion to `decorrelation_weight`.
        """
        gradient_residuals_rad = likelihood.compute_manifold_residuals(sizes)
        mirror_residuals_rad = mirror_image.compute_manifold_residuals(ZERO_CHANGE_GRID)
        centred_residuals_rad = subtract_moving_mean(
            np.concatenate([gradient_residuals_rad, mirror_residuals_rad]),
            self._mean_residuals_rad,
            decorrelation_weight / PARAMETERS.residual_time_constant_updates,
        )
        residual_power = self._first_path.residual_power
        log_likelihood: FloatArray = compute_manifold_log_likelihood(centred_residuals_rad, residual_power)
        return log_likelihood
