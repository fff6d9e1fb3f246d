"""The calibration monitor's confidence, classified on the scale of the monitor's own tuning.

The tracker acts on the class alone. The limits follow the monitor's parameters, so that a monitor which has just
started is UNCONFIRMED however it is tuned.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from nr_positioning.core.error_budget import CalibrationConfidence, ConfidenceLimits
from nr_positioning.estimation.integrity import histogram_filter, online_calibrator
from nr_positioning.estimation.integrity.change_distribution import DriftPrior, OffGridLogLikelihoods
from nr_positioning.estimation.integrity.change_likelihood import AOA_CHANGE_TYPES, ChangeType
from nr_positioning.estimation.integrity.histogram_filter import HistogramFilter


@dataclass(frozen=True)
class ConfidenceParameters:
    """The `ConfidenceLimits`, relative to quantities of the monitor."""

    # The limit of PRECISE divided by the largest change that is tracked without an alarm. Assumed.
    precise_ratio: float = 0.75
    # The limit of CONFIRMED divided by the std with which the monitor starts. Assumed.
    confirmed_ratio: float = 0.3
    # The limit of UNCONFIRMED divided by that std. Assumed: above 1, so that only evidence of a change exceeds it.
    unconfirmed_ratio: float = 1.2
    # The std from which the monitor is too uncertain to apply a correction, divided by that std. Assumed.
    correctable_ratio: float = 0.45


PARAMETERS = ConfidenceParameters()


class CalibrationAssessment(NamedTuple):
    """The two fields of `ErrorBudget` that describe the monitor's confidence in a calibration."""

    confidence: CalibrationConfidence
    correctable_rotation_std_rad: float


def assess_calibration(rotation_std_rad: float, correctable_std_rad: float) -> CalibrationAssessment:
    """Return the confidence class of a calibration whose unresolved AoA offset has the std `rotation_std_rad`.

    The result also has `correctable_std_rad`, the part of that std which a correction can remove, up to its limit.
    """
    if rotation_std_rad == 0:  # as always without a site model, where the filters' kernels need not be loaded
        return CalibrationAssessment(CalibrationConfidence.PRECISE, 0.0)
    limits = compute_confidence_limits()
    return CalibrationAssessment(
        limits.classify_confidence(rotation_std_rad), min(correctable_std_rad, limits.correctable_std_rad)
    )


@cache
def compute_confidence_limits() -> ConfidenceLimits:
    """Return the std of the AoA, in rad, up to which each confidence class applies.

    The limits are multiples of the histogram filters' tracking radius and initial std. Those are values of u, which
    equal angles in rad at the boresight.
    """
    tracking_radius = histogram_filter.PARAMETERS.tracking_radius_steps * ChangeType.PHASE_GRADIENT_Y.grid_step
    initial_std = math.sqrt(sum(_compute_initial_variance(change_type) for change_type in AOA_CHANGE_TYPES))
    return ConfidenceLimits(
        precise_std_rad=PARAMETERS.precise_ratio * tracking_radius,
        confirmed_std_rad=PARAMETERS.confirmed_ratio * initial_std,
        unconfirmed_std_rad=PARAMETERS.unconfirmed_ratio * initial_std,
        correctable_std_rad=PARAMETERS.correctable_ratio * initial_std,
    )


def _compute_initial_variance(change_type: ChangeType) -> float:
    """Return the variance that the filter of `change_type` has after a start or a gap, before any evidence."""
    change_filter = HistogramFilter(change_type.grid_step, 0.0, DriftPrior(), 0.0)
    change_filter.mix_with_uniform_prior(online_calibrator.PARAMETERS.unobserved_change_probability)
    # An update with the weight zero only normalizes the distribution.
    change_filter.update(np.zeros_like(change_filter.change_grid), OffGridLogLikelihoods(0.0, 0.0, 0.0, 0.0), 0.0)
    return change_filter.variance
