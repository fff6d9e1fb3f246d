"""The states of a gNB's calibration under a site model, and the rules for the transitions between them.

From                     To                      When
NOMINAL                  CONFIRMING              the input resumes after a gap
CONFIRMING               NOMINAL                 the confirmation time has passed
CONFIRMING, NOMINAL      RECALIBRATING           the RF chains have changed, or a large change is probable
RECALIBRATING, MOVED     MIRRORED, CONJUGATED    the CSI fits with that wiring or sign error
RECALIBRATING            MOVED                   nothing has fitted for a long time in line of sight
any state with an alarm  NOMINAL                 a correction is determined, or the evidence of a change has gone
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from nr_positioning.core.fix import Reason


@dataclass(frozen=True)
class TransitionParameters:
    """The thresholds of `select_transition`."""

    # The probability of a large change that raises the alarm. Assumed.
    alarm_probability: float = 0.8
    # The probability below which the alarm clears. Assumed: far below `alarm_probability`, for hysteresis.
    alarm_clear_probability: float = 0.1
    # The least time in CONFIRMING. Assumed: about seven updates.
    min_confirmation_time_s: float = 1.3
    # Updates in line of sight without a correction, after which the gNB counts as moved. Assumed: 20 s of motion.
    moved_update_count: int = 100
    # The same after a change of the RF chains, which is no sign of a moved gNB. Assumed: four times as long.
    moved_update_count_after_chain_change: int = 400


PARAMETERS = TransitionParameters()


class MonitorState(Enum):
    """The state of one gNB's calibration. Fixes are valid only in NOMINAL."""

    CONFIRMING = auto()  # after a start or an input gap, in which the gNB may have restarted
    NOMINAL = auto()
    RECALIBRATING = auto()  # a change was detected, and its correction is not known yet
    MOVED = auto()  # no correction fits the multipath map
    MIRRORED = auto()  # the CSI fits with the antennas in reverse order
    CONJUGATED = auto()  # the CSI fits with the opposite sign convention

    @cached_property
    def reason(self) -> Reason | None:
        """The reason why fixes are invalid in this state, or None in NOMINAL."""
        return _REASON_BY_STATE[self]

    @cached_property
    def has_alarm(self) -> bool:
        """Whether a change has been detected and not corrected. Recalibration continues in all such states."""
        return self not in (MonitorState.CONFIRMING, MonitorState.NOMINAL)

    @cached_property
    def needs_diagnosis(self) -> bool:
        """Whether there is an alarm whose cause has not been identified."""
        return self in (MonitorState.RECALIBRATING, MonitorState.MOVED)


_REASON_BY_STATE = {
    MonitorState.CONFIRMING: Reason.UNCONFIRMED,
    MonitorState.NOMINAL: None,
    MonitorState.RECALIBRATING: Reason.PHASES_CHANGED,
    MonitorState.MOVED: Reason.MOVED,
    MonitorState.MIRRORED: Reason.MIRRORED,
    MonitorState.CONJUGATED: Reason.CONJUGATED,
}


class Diagnosis(Enum):
    """The cause of an alarm for which the batch search finds no correction."""

    UNEXPLAINED = auto()
    MIRRORED = auto()
    CONJUGATED = auto()


class MonitorStatus(NamedTuple):
    """The inputs of `select_transition`."""

    has_input_gap: bool = False  # this snapshot is the first, or the first after a gap
    time_since_gap_s: float = 0.0
    has_chain_change: bool = False  # the phases or delays of single RF chains fit no direction
    large_change_probability: float = 0.0  # of a change that is too large to track as a drift
    is_recalibrated: bool = False  # this update has determined the correction
    diagnosis: Diagnosis | None = None  # None unless this update has run one
    los_update_count: int = 0  # since the alarm was raised: informative updates in line of sight, minus blocked ones


def select_transition(state: MonitorState, status: MonitorStatus) -> MonitorState:
    """Return the state that follows `state`, given `status`. The first matching rule applies."""
    if status.has_input_gap:  # a gap is no evidence that the cause of an alarm has gone
        return state if state.has_alarm else MonitorState.CONFIRMING
    if state.has_alarm:
        return _select_transition_during_alarm(state, status)
    if not _is_calibration_consistent(status, PARAMETERS.alarm_probability):
        return MonitorState.RECALIBRATING
    if state is MonitorState.CONFIRMING and status.time_since_gap_s < PARAMETERS.min_confirmation_time_s:
        return MonitorState.CONFIRMING
    return MonitorState.NOMINAL


def _select_transition_during_alarm(state: MonitorState, status: MonitorStatus) -> MonitorState:
    """Return the state that follows `state`, which has an alarm, given `status`."""
    if status.is_recalibrated or _is_calibration_consistent(status, PARAMETERS.alarm_clear_probability):
        return MonitorState.NOMINAL
    if status.diagnosis is None or not state.needs_diagnosis:
        return state
    if status.diagnosis is Diagnosis.MIRRORED:
        return MonitorState.MIRRORED
    if status.diagnosis is Diagnosis.CONJUGATED:
        return MonitorState.CONJUGATED

    moved_update_count = PARAMETERS.moved_update_count
    if status.has_chain_change:
        moved_update_count = PARAMETERS.moved_update_count_after_chain_change
    return MonitorState.MOVED if status.los_update_count >= moved_update_count else state


def _is_calibration_consistent(status: MonitorStatus, max_change_probability: float) -> bool:
    """Return whether `status` has no chain change, and a large change has less than `max_change_probability`."""
    return not status.has_chain_change and status.large_change_probability < max_change_probability
