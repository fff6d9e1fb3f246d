"""The error budget of a fix: its uncertainty by error source, which a filter needs because the sources differ in time.

Noise and multipath average out as the robot moves. The errors of the site model's frame and of the calibration are
common to consecutive fixes.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from nr_positioning.core.error_model import DEFAULT_ERROR_MODEL, FixErrorModel


class RangeOrigin(IntEnum):
    """What a fix's range was computed from. The values are those of the `Measurement` message."""

    NONE = 0  # the fix is `bearing_only`
    TOA = 1
    MULTIPATH = 2  # the elevation and the reflections; its error is the same over several metres


class CalibrationConfidence(IntEnum):
    """The calibration monitor's confidence in a gNB's calibration, best first, as in the `Measurement` message."""

    PRECISE = 0  # confirmed so well that a later correction is observable as a step in the AoA
    CONFIRMED = 1  # fixes can verify a pose
    UNCONFIRMED = 2  # as after a start; a pose that depends on it is valid only while fixes arrive
    SUSPECT = 3  # less certain than at a start, although without an alarm; no pose may depend on it alone


class ConfidenceLimits(NamedTuple):
    """The limits on the standard deviation of the AoA offset that the calibration monitor has not resolved."""

    precise_std_rad: float  # the exclusive upper limit of CalibrationConfidence.PRECISE
    confirmed_std_rad: float  # that of CONFIRMED
    unconfirmed_std_rad: float  # that of UNCONFIRMED
    correctable_std_rad: float  # the largest value of `ErrorBudget.correctable_rotation_std_rad`

    def classify_confidence(self, std_rad: float) -> CalibrationConfidence:
        """Return the confidence in a calibration whose AoA offset has `std_rad`. NaN gives SUSPECT."""
        if std_rad < self.precise_std_rad:
            return CalibrationConfidence.PRECISE
        if std_rad < self.confirmed_std_rad:
            return CalibrationConfidence.CONFIRMED
        if std_rad < self.unconfirmed_std_rad:
            return CalibrationConfidence.UNCONFIRMED
        return CalibrationConfidence.SUSPECT


@dataclass(frozen=True, kw_only=True)
class ErrorBudget:
    """The standard deviations of a fix's independent errors, and the monitor's confidence in the calibration.

    The variances add up to those of the fix. Away from ±90°, where the AoA's linearization holds:

        angle_std_rad² = (noise_u_std / cos(AoA))² + frame_rotation_std_rad² + calibration_rotation_std_rad²
        range_std_m²   = noise_range_std_m² + frame_range_std_m² + calibration_range_std_m²
    """

    range_origin: RangeOrigin

    # Noise and multipath, including the possibility of NLOS.
    noise_u_std: float  # of the direction cosine u
    noise_range_std_m: float
    error_model: FixErrorModel = DEFAULT_ERROR_MODEL  # how they are correlated between fixes

    # The frame in which the site model was trained: its rotation, and its scale and distortion.
    frame_rotation_std_rad: float = 0.0
    frame_range_std_m: float = 0.0

    # What the calibration monitor has not resolved: the AoA offset and the common delay.
    calibration_rotation_std_rad: float = 0.0
    calibration_range_std_m: float = 0.0

    # The part of `calibration_rotation_std_rad` that the monitor may correct without raising an alarm.
    correctable_rotation_std_rad: float = 0.0
    calibration_confidence: CalibrationConfidence = CalibrationConfidence.PRECISE
