"""The comparison of a site model's single fixes with those of the pretrained model."""

import numpy as np
import pytest

from nr_positioning.evaluation.metrics import Estimates, GroundTruth
from nr_positioning.training.gnb_training import describe_regressions
from nr_positioning.training.held_out_replay import ScoredFixes

FIX_COUNT = 1000
FIX_INDEX = np.arange(FIX_COUNT)
UNIFORM_ERROR = np.random.default_rng(0).permutation(np.linspace(0, 2, FIX_COUNT))  # with a median of 1


def create_fixes(error_m=0.2 * UNIFORM_ERROR, error_deg=UNIFORM_ERROR, is_valid=True):
    estimates = Estimates(
        reason=np.where(np.broadcast_to(is_valid, FIX_COUNT), "", "uncertain").astype(object),
        position_m=np.c_[error_m, np.zeros(FIX_COUNT)],
        covariance_m2=np.tile(np.eye(2), (FIX_COUNT, 1, 1)),
        angle_rad=np.radians(error_deg),
        range_m=error_m,
    )
    truth = GroundTruth(np.zeros((FIX_COUNT, 2)), np.zeros(FIX_COUNT), np.zeros(FIX_COUNT))
    return ScoredFixes(estimates, truth, FIX_INDEX // 100)


@pytest.mark.parametrize(
    ("after", "expected_regressions"),
    [
        pytest.param(create_fixes(error_m=0.21 * UNIFORM_ERROR), [], id="within_tolerance"),
        pytest.param(
            create_fixes(error_m=0.2 * UNIFORM_ERROR**2), ["its p90 position error is 0.65 m, against 0.36 m"], id="p90"
        ),
        pytest.param(
            create_fixes(error_deg=1.2 * UNIFORM_ERROR), ["its median angle error is 1.20°, against 1.00°"], id="angle"
        ),
        pytest.param(
            create_fixes(0.1 * UNIFORM_ERROR, 0.5 * UNIFORM_ERROR, is_valid=FIX_INDEX >= 300),
            ["70% of its fixes are valid and within 2.5°, against 100%"],
            id="better_medians_but_30_percent_invalid",
        ),
    ],
)
def test_regressions_quote_only_the_failed_metrics(after, expected_regressions):
    assert describe_regressions(create_fixes(), after) == expected_regressions


def test_invalidating_wrong_fixes_is_no_regression():
    is_nlos = FIX_INDEX < 300
    errors = (np.where(is_nlos, 5, 0.2 * UNIFORM_ERROR), np.where(is_nlos, 30, UNIFORM_ERROR))

    assert describe_regressions(create_fixes(*errors), create_fixes(*errors, is_valid=~is_nlos)) == []


def test_infinite_median_is_explained():
    regressions = describe_regressions(create_fixes(), create_fixes(is_valid=FIX_INDEX >= 600))

    assert regressions[0] == "its median position error is infinite (most fixes are invalid), against 0.20 m"


@pytest.mark.parametrize(
    ("factor", "expected_result"),
    [
        pytest.param(np.full(FIX_COUNT, 1.05), (False, False), id="equal"),
        pytest.param(np.where(FIX_INDEX < 100, 4.0, 1.0), (True, False), id="one_bad_segment"),
        pytest.param(np.full(FIX_COUNT, 1.5), (True, True), id="all_segments"),
    ],
)
def test_only_a_loss_in_most_segments_is_significant(factor, expected_result):
    baseline = create_fixes()
    tracked = create_fixes(error_m=factor * 0.2 * UNIFORM_ERROR)

    assert (tracked.is_worse_than(baseline), tracked.is_significantly_worse_than(baseline)) == expected_result
