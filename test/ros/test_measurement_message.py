"""The Measurement and Paths messages, which carry a fix to the tracker."""

import math
from dataclasses import replace

import numpy as np
import pytest
from nr_positioning_msgs.msg import Measurement
from rclpy.serialization import deserialize_message, serialize_message

from nr_positioning.core.error_budget import CalibrationConfidence, ErrorBudget, RangeOrigin
from nr_positioning.core.error_model import ErrorStdFractions, FixErrorModel
from nr_positioning.core.fix import CoherentInterval, Fix, Multipath, Reason
from nr_positioning.ros.common.conversions import (
    create_measurement_message,
    create_paths_message,
    parse_measurement_message,
    parse_paths_message,
)

BUDGET = ErrorBudget(
    range_origin=RangeOrigin.TOA,
    noise_u_std=0.01,
    noise_range_std_m=0.2,
    frame_rotation_std_rad=0.12,
    frame_range_std_m=0.3,
    calibration_rotation_std_rad=0.16,
    calibration_range_std_m=0.6,
    correctable_rotation_std_rad=0.15,
    calibration_confidence=CalibrationConfidence.UNCONFIRMED,
)
FIX = Fix(
    10**18,
    "agv",
    angle_rad=0.0,
    angle_std_rad=math.hypot(0.01, 0.2),
    rotation_std_rad=0.2,
    range_m=10.0,
    range_std_m=0.7,
    paths=Multipath(-0.3, 0.05, np.linspace(0, 1, 33, dtype=np.float32).reshape(11, 3), CoherentInterval(2.5, 0.9)),
    error_budget=BUDGET,
)


def reserialize_message(message):
    return deserialize_message(serialize_message(message), type(message))


def test_measurement_round_trip_is_exact():
    fix = parse_measurement_message(reserialize_message(create_measurement_message(FIX)))

    np.testing.assert_equal(vars(fix.paths), vars(FIX.paths))
    np.testing.assert_equal(vars(replace(fix, paths=None)), vars(replace(FIX, paths=None)))


def test_measurement_carries_fitted_error_model():
    error_model = FixErrorModel(v=ErrorStdFractions(0.1, 0.2, 0.3), local_distance_m=1.5, edge_gain=0.9)
    message = create_measurement_message(replace(FIX, error_budget=replace(BUDGET, error_model=error_model)))

    assert parse_measurement_message(reserialize_message(message)).error_budget.error_model == error_model


def test_paths_round_trip_keeps_angle_budget():
    budget = parse_paths_message(reserialize_message(create_paths_message(FIX))).error_budget

    range_stds_m = {name: value for name, value in vars(BUDGET).items() if name.endswith("range_std_m")}
    values = vars(budget) | range_stds_m
    expected_values = dict(vars(BUDGET))
    assert values.pop("error_model") == expected_values.pop("error_model")
    assert values == pytest.approx(expected_values, rel=1e-5)


def test_measurement_is_little_larger_than_paths():
    measurement_size = len(serialize_message(create_measurement_message(FIX)))

    assert measurement_size < len(serialize_message(create_paths_message(FIX))) + 100


@pytest.mark.parametrize(("prefix", "enum"), [("RANGE", RangeOrigin), ("CALIBRATION", CalibrationConfidence)])
def test_constants_match_enum(prefix, enum):
    assert [getattr(Measurement, f"{prefix}_{member.name}") for member in enum] == list(enum)


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("range_origin", 3),
        ("error_model", [1.0] * 14),
        ("error_model", [math.nan] * 15),
        ("error_model", [0.0] * 15),
        ("calibration_confidence", 255),
        ("frame_rotation_std_rad", math.nan),
        ("calibration_rotation_std_rad", -0.1),
        ("correctable_rotation_std_rad", math.inf),
    ],
)
def test_impossible_budget_gives_malformed_fix(field_name, value):
    message = create_measurement_message(FIX)
    setattr(message, field_name, value)

    fix = parse_measurement_message(message)

    assert fix.reason is Reason.MALFORMED
    assert fix.paths is None
