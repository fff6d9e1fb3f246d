"""Rejection of stamps that jump into the future. After one, a downstream EKF would drop all later poses as older."""

import statistics
from collections import deque
from typing import NamedTuple

# A lead is a stamp minus the ROS time of its arrival. All thresholds are assumed.
STAMP_LEAD_TOLERANCE_S = 1.0  # a stream with a larger lead is taken to be on another clock
MAX_STAMP_JUMP_S = 2.0  # by which a stamp's lead may exceed the recent leads
MAX_UNSYNCHRONIZED_JUMP_S = 60.0  # replaces MAX_STAMP_JUMP_S for a stream on another clock
MIN_STEP_DURATION_S = 3.0  # above MAX_STAMP_JUMP_S, so that a constant future stamp never passes as a clock step
LEAD_HISTORY_LENGTH = 50  # accepted stamps


class _ClockStep(NamedTuple):
    lead_s: float  # of the first stamp after the step
    start_ns: int  # ROS time of that stamp's arrival


class StampFilter:
    """Rejects a stamp whose lead (the stamp minus the ROS time) is far above that of the recent stamps.

    A stream that leads from its start, or keeps a new lead for MIN_STEP_DURATION_S, is on another clock. Its stamps are
    accepted, and `stamp_lead_s` reports the offset.
    """

    def __init__(self) -> None:
        self._recent_leads_s: deque[float] = deque(maxlen=LEAD_HISTORY_LENGTH)
        self._pending_step_by_gnb: dict[str, _ClockStep] = {}

    @property
    def stamp_lead_s(self) -> float:
        """The median time by which the recently accepted stamps were ahead of the ROS clock."""
        return statistics.median_high(self._recent_leads_s) if self._recent_leads_s else 0.0

    def accept_stamp(self, stamp_ns: int, now_ns: int, gnb: str) -> bool:
        """Register `stamp_ns`, which arrives from `gnb` at the ROS time `now_ns`, and return whether it is usable."""
        if now_ns == 0:  # simulated time has not started
            return True
        lead_s = (stamp_ns - now_ns) / 1e9
        if self._is_jump(lead_s):
            step = self._pending_step_by_gnb.get(gnb)
            if step is None or abs(lead_s - step.lead_s) > MAX_STAMP_JUMP_S:
                step = _ClockStep(lead_s, now_ns)
                self._pending_step_by_gnb[gnb] = step
            if now_ns - step.start_ns < MIN_STEP_DURATION_S * 1e9:
                return False
        self._pending_step_by_gnb.pop(gnb, None)
        self._recent_leads_s.append(lead_s)
        return True

    def _is_jump(self, lead_s: float) -> bool:
        """Return whether `lead_s` exceeds both zero and the largest recent lead by more than the allowed jump."""
        if lead_s <= MAX_STAMP_JUMP_S or not self._recent_leads_s:
            return False
        max_recent_lead_s = max(self._recent_leads_s)
        is_synchronized = max_recent_lead_s < STAMP_LEAD_TOLERANCE_S
        max_jump_s = MAX_STAMP_JUMP_S if is_synchronized else MAX_UNSYNCHRONIZED_JUMP_S
        return lead_s > max(max_recent_lead_s, 0) + max_jump_s
