"""Plausibility checks of stamps: whether they are in nanoseconds, and whether poses and CSI have one clock."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nr_positioning.core.array_types import IntArray
from nr_positioning.core.messages import Message, Setting

MAX_STAMP_NS = 2**31 * 10**9  # specified by builtin_interfaces/Time, which has signed 32-bit seconds
NANOSECONDS_PER_UNIT = {"seconds": 1e9, "milliseconds": 1e6, "microseconds": 1e3}


@dataclass(frozen=True)
class ClockValidationParameters:
    """The thresholds of the checks in this module."""

    # Fewer stamps are not diagnosed. Assumed: too few for a reliable period.
    min_stamp_count: int = 10
    # The largest difference of two clocks that is not reported. Assumed: above any transport delay.
    max_skew_s: float = 2.0
    # The quantile of the stamp differences that estimates the period. Assumed: robust to bursts and to gaps.
    period_quantile: float = 0.75
    # The shortest plausible period. Derived: just below 125 µs, the shortest slot that carries SRS.
    min_period_ns: float = 110_000
    # The period that selects a unit for stamps that are no date. Assumed: 10 Hz.
    typical_period_ns: float = 1e8
    # The earliest stamp that is interpreted as a date. Assumed: September 2001.
    min_date_ns: float = 1e18
    # The longest period of a stream whose stamps are interpreted as dates in a coarser unit. Assumed.
    max_dated_period_ns: float = 3e9
    # The largest range of their raw values. Assumed: a fast stream in nanoseconds since boot lasts longer.
    max_dated_range: float = 4e9
    # A stream with milliseconds in its seconds field has at least this period. Assumed: true rates up to 500 Hz.
    min_inflated_period_ns: float = 2e9
    # Its duration is also inflated by at least this factor. Assumed: a fifth of the expected 1000.
    min_duration_ratio: float = 200
    # Stamps in whole seconds are truncated if more messages have each, on average. Assumed.
    max_messages_per_second_stamp: float = 2


PARAMETERS = ClockValidationParameters()


class MessageTimes(NamedTuple):
    """The times of one message stream, each [messages]."""

    stamp_ns: IntArray  # from the headers, on the publisher's clock
    log_time_ns: IntArray | None = None  # on the recorder's clock; only a bag has them


def are_stamps_unset(stamps: NDArray[Any]) -> bool:
    """Return whether there are several `stamps`, and they are all equal or are row numbers from 0 or from 1."""
    if len(stamps) < 2:
        return False
    first_row_number = 1 if stamps[0] > 0 else 0
    return not np.ptp(stamps) or np.array_equal(stamps, np.arange(len(stamps)) + first_row_number)


def detect_wrong_stamp_unit(stamps: NDArray[Any]) -> str | None:
    """Return the probable unit of `stamps`, a key of NANOSECONDS_PER_UNIT, or None if nanoseconds are plausible.

    That is the unit in which they are a recent date. Failing that, if the period is too short for nanoseconds, it
    is the unit that brings the period nearest to `typical_period_ns`, on a logarithmic scale.
    """
    steps = np.diff(np.unique(stamps))
    if not len(steps):
        return None
    period = float(np.quantile(steps, PARAMETERS.period_quantile))
    median_stamp = float(np.median(stamps))
    if np.ptp(stamps) < PARAMETERS.max_dated_range:
        for unit, unit_ns in NANOSECONDS_PER_UNIT.items():
            is_date = PARAMETERS.min_date_ns < median_stamp * unit_ns < MAX_STAMP_NS
            if is_date and period * unit_ns < PARAMETERS.max_dated_period_ns:
                return unit
    if period >= PARAMETERS.min_period_ns:
        return None
    return min(
        NANOSECONDS_PER_UNIT,
        key=lambda unit: abs(math.log(period * NANOSECONDS_PER_UNIT[unit] / PARAMETERS.typical_period_ns)),
    )


def diagnose_stamps(stamp_ns: IntArray, elapsed_ns: float) -> str | None:
    """Return what is wrong with `stamp_ns`, as a clause that follows "the stamps of X", or None.

    It detects unset stamps, a wrong unit, milliseconds in the seconds field, and truncation to whole seconds.
    `elapsed_ns` is the approximate duration of the stream by an independent clock, or 0 if that is unknown.
    """
    if len(stamp_ns) < PARAMETERS.min_stamp_count:
        return None
    if are_stamps_unset(stamp_ns):
        return "are unset, or all the same: stamp each message with the time of its measurement"
    if unit := detect_wrong_stamp_unit(stamp_ns):
        return f"count {unit} where nanoseconds belong: convert them"

    distinct_ns = np.unique(stamp_ns)
    period_ns = float(np.median(np.diff(distinct_ns)))
    is_duration_inflated = elapsed_ns > 0 and period_ns * len(distinct_ns) > PARAMETERS.min_duration_ratio * elapsed_ns
    if period_ns > PARAMETERS.min_inflated_period_ns and is_duration_inflated:
        return "count milliseconds where seconds belong: convert them"
    has_repeated_stamps = len(stamp_ns) > PARAMETERS.max_messages_per_second_stamp * len(distinct_ns)
    if has_repeated_stamps and not (distinct_ns % 10**9).any():
        return "hold only whole seconds, though several messages come in each: keep the fraction of the second"
    return None


def compute_disjoint_offset_s(csi_ns: IntArray, pose_ns: IntArray) -> float | None:
    """Return median(`pose_ns`) - median(`csi_ns`) in seconds: a coarse clock offset of streams that do not overlap.

    Return None if there are no poses, or if a CSI stamp lies within their span.
    """
    if not len(pose_ns) or ((csi_ns >= pose_ns.min()) & (csi_ns <= pose_ns.max())).any():
        return None
    return float(np.median(pose_ns) - np.median(csi_ns)) / 1e9


def estimate_clock_skew_s(csi_times: MessageTimes, pose_times: MessageTimes, clock_offset_s: float) -> float | None:
    """Return how far the pose clock leads the CSI clock after `clock_offset_s` is applied, or None if that is small.

    `csi_times` and `pose_times` need log times from one recorder. At equal log times,

        skew = median((pose stamp - log time) - (CSI stamp - log time))

    The result is skew - `clock_offset_s`, in seconds. It is also None if the log times do not overlap, or if the skew
    itself is small: log times that merely repeat the stamps, as after merging the bags of two hosts, are no evidence
    against `clock_offset_s`.
    """
    assert csi_times.log_time_ns is not None and pose_times.log_time_ns is not None
    log_order = np.argsort(pose_times.log_time_ns)
    pose_log_ns = pose_times.log_time_ns[log_order]
    is_overlapping = (csi_times.log_time_ns >= pose_log_ns[0]) & (csi_times.log_time_ns <= pose_log_ns[-1])
    if not is_overlapping.any():
        return None
    csi_log_ns = csi_times.log_time_ns[is_overlapping]
    csi_lead_ns = csi_times.stamp_ns[is_overlapping] - csi_log_ns
    pose_lead_ns = np.interp(csi_log_ns, pose_log_ns, pose_times.stamp_ns[log_order] - pose_log_ns)
    skew_s = float(np.median(pose_lead_ns - csi_lead_ns)) / 1e9
    residual_s = skew_s - clock_offset_s
    return residual_s if min(abs(skew_s), abs(residual_s)) > PARAMETERS.max_skew_s else None


def format_clock_mismatch(description: str, ahead_s: float, clock_offset_s: float) -> Message:
    """Return a message that the pose source named `description` leads the CSI by `ahead_s`, or lags if negative.

    `clock_offset_s` is the site file's value, which is already applied. The message suggests the sum of the two.
    """
    return Message(
        f"{description} is on another clock than the CSI, or from another time: its stamps are about "
        f"{abs(ahead_s):.1f} s {'ahead' if ahead_s > 0 else 'behind'}. Synchronise the clocks (and use_sim_time), "
        "or give ",
        Setting.SITE,
        f" with clock_offset_s: {clock_offset_s + ahead_s:.2f} for the gNB",
    )
