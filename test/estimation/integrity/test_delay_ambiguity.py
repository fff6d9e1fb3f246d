"""The range uncertainty of a common delay that only the multipath map supports."""

import numpy as np
import pytest

from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.delay_ambiguity import DelayAmbiguity
from nr_positioning.estimation.integrity.motion_detector import StepChange


def create_correction(range_m):
    return CalibrationCorrection(np.zeros(4), np.zeros(4), range_m / SPEED_OF_LIGHT_M_PER_S)


@pytest.mark.parametrize("range_m", [-1.6, -0.8, 0.3, 1.2])
def test_shift_that_a_stale_map_can_cause_is_within_99_9_percent_ellipse(range_m):
    ambiguity = DelayAmbiguity(Timing.ONE_WAY)

    assert (range_m / ambiguity.compute_std(create_correction(range_m))) ** 2 < 13.8


def test_long_clock_drift_adds_no_uncertainty():
    assert DelayAmbiguity(Timing.ONE_WAY).compute_std(create_correction(8.0)) < 1e-3


@pytest.mark.parametrize(
    ("step_probability", "later_change_probability", "has_chain_change", "expected_is_verified"),
    [
        pytest.param(0.0, 0.9, False, False, id="map_alone"),
        pytest.param(0.2, 0.9, False, True, id="range_step"),
        pytest.param(0.2, 0.0, False, False, id="refuted_range_step"),
        pytest.param(0.0, 0.9, True, True, id="restart"),
    ],
)
def test_other_evidence_verifies_delay(
    step_probability, later_change_probability, has_chain_change, expected_is_verified
):
    ambiguity = DelayAmbiguity(Timing.ONE_WAY)
    correction = create_correction(1.2)

    ambiguity.register_update(StepChange(1.2, step_probability), step_probability)
    ambiguity.register_update(StepChange(), later_change_probability)
    ambiguity.register_recalibration(correction, has_chain_change)

    assert (ambiguity.compute_std(correction) == 0) is expected_is_verified
