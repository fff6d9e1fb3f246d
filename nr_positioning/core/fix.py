"""The position fix: the estimate of a UE's position from one snapshot, or the reason why there is none."""

import math
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import NamedTuple

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.error_budget import ErrorBudget
from nr_positioning.core.snapshot import DEFAULT_GNB

MAX_ANGLE_STD_RAD = 1e3  # assumed: a larger value can only come from a corrupt message


class Region(IntEnum):
    """The angular region whose network made a fix. The values are those of the `Fix` message."""

    NONE = 0
    SMALL_ANGLE = 1
    LARGE_ANGLE = 2


class Reason(StrEnum):
    """Why a fix is invalid. The values appear in messages, diagnostics and output files."""

    MALFORMED = "malformed"
    WRONG_LENGTH = "wrong_length"
    NOT_FINITE = "not_finite"
    ALL_ZERO = "all_zero"
    NO_SIGNAL = "no_signal"
    DEAD_ANTENNA = "dead_antenna"
    LATE_ANTENNA = "late_antenna"
    DUPLICATED_ANTENNA = "duplicated_antenna"
    MISSING_TONES = "missing_tones"
    TONE_ORDER = "tone_order"
    PHASE_STEP = "phase_step"
    REPEATED_CSI = "repeated_csi"
    BAND_CHANGED = "band_changed"
    WRONG_MODEL = "wrong_model"
    BAD_STAMP = "bad_stamp"
    OUT_OF_SECTOR = "out_of_sector"
    OUT_OF_RANGE = "out_of_range"
    NO_DIRECT_PATH = "no_direct_path"
    UNCERTAIN = "uncertain"
    ARRAY_MISMATCH = "array_mismatch"
    UNDECLARED = "undeclared"
    UNCALIBRATED = "uncalibrated"
    UNCONFIRMED = "unconfirmed"
    PHASES_CHANGED = "phases_changed"
    MIRRORED = "mirrored"
    CONJUGATED = "conjugated"
    MOVED = "moved"
    UNKNOWN_GNB = "unknown_gnb"
    EXCLUDED_GNB = "excluded_gnb"
    NOT_TRACKED = "not_tracked"

    @property
    def explanation(self) -> str:
        """The cause and, if there is one, the remedy, as a clause of a message to the user."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Reason.MALFORMED: "the message describes no usable tones, antennas or timing",
    Reason.WRONG_LENGTH: "the number of I/Q values does not match the antennas and tones",
    Reason.NOT_FINITE: "the CSI contains NaN or infinity",
    Reason.ALL_ZERO: "the CSI is all zeros",
    Reason.NO_SIGNAL: "no path exceeds the noise",
    Reason.DEAD_ANTENNA: "so many antennas carry no signal that the rest cannot resolve the direction",
    Reason.LATE_ANTENNA: "some antennas have a large delay: align the gNB's RF chains (in OAI, set nb_tx to nb_rx)",
    Reason.DUPLICATED_ANTENNA: "two antennas carry the same samples",
    Reason.MISSING_TONES: "most of the band is empty or jammed: list only the tones that carry pilots",
    Reason.TONE_ORDER: "the CSI jumps in the middle of the band, as if its tones were in FFT order: apply fftshift",
    Reason.PHASE_STEP: (
        "the CSI's phase jumps by over 45° in the middle of the band: "
        "align the phases of the parts that were joined there, or list the tones of only one part"
    ),
    Reason.REPEATED_CSI: "the gNB repeats earlier CSI under new stamps: restart it, or the publisher of its CSI",
    Reason.BAND_CHANGED: "the SRS hops or has changed its bandwidth: configure one fixed band in the gNB",
    Reason.WRONG_MODEL: "the model was made for another radio, gNB or timing",
    Reason.BAD_STAMP: "the stamp lies in the future: check the gNB's clock and clock_offset_s",
    Reason.OUT_OF_SECTOR: "the UE is outside the sector",
    Reason.OUT_OF_RANGE: "the range is outside the working range, or impossible at these heights: check the timing",
    Reason.NO_DIRECT_PATH: "only reflections arrive: the line of sight to the UE is blocked (NLOS)",
    Reason.UNCERTAIN: "the direct path cannot be distinguished from the reflections",
    Reason.ARRAY_MISMATCH: "the first path fits no direction of this array: NLOS, or wrong RF chain phases",
    Reason.UNDECLARED: "the array has no known calibration: give a site model, or calibrated: true in the site file",
    Reason.UNCALIBRATED: "the array's phases fit no direction, so it is uncalibrated: run nr-positioning train",
    Reason.UNCONFIRMED: "the calibration is being checked, as after every start and every gap in the CSI",
    Reason.PHASES_CHANGED: (
        "the calibration has changed, as after a gNB restart: a few metres of driving recalibrate the array. "
        "If that does not help, or train reported that the monitor cannot detect a phase gradient, train again"
    ),
    Reason.MIRRORED: "the array is mirrored: restore the order of its antennas",
    Reason.CONJUGATED: "the CSI is conjugated: check its sign convention, and the order of I and Q",
    Reason.MOVED: (
        "the reflections no longer match the site model: "
        "the gNB was moved or recabled, or the site changed. Train again"
    ),
    Reason.UNKNOWN_GNB: "the site file does not list this gNB",
    Reason.EXCLUDED_GNB: "train left this gNB out of the site model: correct the cause that it named, and train again",
    Reason.NOT_TRACKED: "the tracker has not localized the robot, or has no odometry: drive a few metres with a turn",
}


class CoherentInterval(NamedTuple):
    """The time up to a fix in which the phases of the reflections have not changed, so the UE has hardly moved."""

    duration_s: float
    max_distance_m: float  # that the UE can move within such an interval at this site


@dataclass(frozen=True, eq=False)
class Multipath:
    """The measurements that the tracker needs in addition to a fix's angle and range."""

    direction_cosine_v: float  # of the direct path, along the array's z axis
    direction_cosine_v_std: float  # infinite if the array has one row
    reflections: FloatArray  # [reflections, 3] excess path length in metres, direction cosine u, strength in [0, 1]
    coherent_interval: CoherentInterval | None = None  # with a site model, for the fixes that update its monitor


@dataclass(frozen=True, eq=False)
class Fix:
    """The position of a UE's antenna in the level frame of one gNB.

    Unknown values are NaN. Use no estimate unless `valid` is true.
    """

    stamp_ns: int
    ue_id: str = ""
    gnb: str = DEFAULT_GNB
    reason: Reason | None = None  # why the fix is invalid
    position_m: FloatArray = field(default_factory=lambda: np.full(3, np.nan))  # [3]
    covariance_m2: FloatArray = field(default_factory=lambda: np.full((2, 2), np.nan))  # [2, 2] of x and y
    angle_rad: float = math.nan  # the AoA, asin(u)
    angle_std_rad: float = math.nan
    rotation_std_rad: float = 0.0  # the part of `angle_std_rad` that is common to all fixes: the frame's rotation
    range_m: float = math.nan  # slant range
    range_std_m: float = math.nan
    bearing_only: bool = False  # the range was not measured: it and the covariance only span the working range
    site_trained: bool = False  # made by a site model inside its coverage, so the array's errors are corrected
    region: Region = Region.NONE
    snr_db: float = math.nan  # per tone and antenna
    model_id: str = ""
    paths: Multipath | None = None  # None if the CSI or the calibration fails its checks
    error_budget: ErrorBudget | None = None  # None if the CSI fails its checks, or if read from a Fix message
    error_message: str = ""  # the details of `MALFORMED` and of a model mismatch; no ROS message or file stores it

    @property
    def valid(self) -> bool:
        """Whether the fix may be used."""
        return self.reason is None

    @property
    def has_angle(self) -> bool:
        """Whether the angle and its standard deviations are finite and in range, even if the fix is invalid."""
        return (
            abs(self.angle_rad) < math.pi
            and 0 < self.angle_std_rad < MAX_ANGLE_STD_RAD
            and 0 <= self.rotation_std_rad < math.pi
        )

    @property
    def has_valid_position(self) -> bool:
        """Whether the fix is valid and has a position, which needs a known mounting."""
        return self.valid and math.isfinite(self.position_m[0])
