"""The classification of the calibration monitor's confidence."""

from dataclasses import replace

import pytest

from nr_positioning.core.error_budget import CalibrationConfidence
from nr_positioning.estimation.integrity import online_calibrator
from nr_positioning.estimation.integrity.confidence import assess_calibration, compute_confidence_limits
from nr_positioning.localization.models.fix_decoding import STORED_CONFIDENCE_LIMITS


@pytest.fixture(autouse=True)
def clear_cached_limits():
    compute_confidence_limits.cache_clear()
    yield
    compute_confidence_limits.cache_clear()


def test_paths_messages_are_classified_as_by_monitor():
    """An older tracker, or a bag of Paths messages, sees only the std. A retuned monitor must keep its scale."""
    assert compute_confidence_limits() == pytest.approx(STORED_CONFIDENCE_LIMITS, rel=0.02)


def test_unmonitored_calibration_is_precise():
    assert assess_calibration(0.0, 0.0) == (CalibrationConfidence.PRECISE, 0.0)


def test_limits_follow_tuning_of_monitor(monkeypatch):
    std_rad = 0.45
    assert assess_calibration(std_rad, std_rad).confidence is CalibrationConfidence.SUSPECT

    parameters = replace(online_calibrator.PARAMETERS, unobserved_change_probability=0.3)  # starts at about `std_rad`
    monkeypatch.setattr(online_calibrator, "PARAMETERS", parameters)
    compute_confidence_limits.cache_clear()

    assert assess_calibration(std_rad, std_rad).confidence is CalibrationConfidence.UNCONFIRMED
