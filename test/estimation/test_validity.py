"""The error budget that the validator states for each fix."""

import math
from pathlib import Path

import pytest

from nr_positioning import Locator
from nr_positioning.core.error_budget import CalibrationConfidence, RangeOrigin
from nr_positioning.recordings.reader import open_recording
from nr_positioning.recordings.selection import SourceSelection

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
MIN_LINEAR_COSINE = 0.3  # above which the AoA's std is that of u over cos(AoA)


@pytest.fixture(scope="module")
def all_fixes():
    """Return the fixes of a stored site model, which has both a monitor and an uncertain frame."""
    recording = open_recording(RELEASED_DIRECTORY / "warehouse_bag", selection=SourceSelection(gnb="west"))
    locator = Locator.load(RELEASED_DIRECTORY / "warehouse.model")
    return list(locator.locate_all(recording.iterate_snapshots()))


@pytest.fixture(scope="module")
def fixes(all_fixes):
    valid_fixes = [fix for fix in all_fixes if fix.valid]
    assert len(valid_fixes) > 50
    return valid_fixes


def test_range_variances_add_up(fixes):
    for fix in fixes:
        budget = fix.error_budget
        total_std_m = math.hypot(budget.noise_range_std_m, budget.frame_range_std_m, budget.calibration_range_std_m)

        assert total_std_m == pytest.approx(fix.range_std_m)
        assert (budget.range_origin is RangeOrigin.NONE) == fix.bearing_only


def test_angle_variances_add_up(fixes):
    central_fixes = [fix for fix in fixes if math.cos(fix.angle_rad) > MIN_LINEAR_COSINE]
    assert central_fixes

    for fix in central_fixes:
        budget = fix.error_budget
        rotation_std_rad = math.hypot(budget.frame_rotation_std_rad, budget.calibration_rotation_std_rad)
        noise_std_rad = budget.noise_u_std / math.cos(fix.angle_rad)

        assert rotation_std_rad == pytest.approx(fix.rotation_std_rad)
        assert math.hypot(noise_std_rad, rotation_std_rad) == pytest.approx(fix.angle_std_rad)


def test_confidence_grows_while_robot_moves(all_fixes):
    assert all_fixes[0].error_budget.calibration_confidence is CalibrationConfidence.UNCONFIRMED
    assert all_fixes[-1].error_budget.calibration_confidence is CalibrationConfidence.PRECISE
