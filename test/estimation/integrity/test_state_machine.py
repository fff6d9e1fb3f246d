"""The transitions of the calibration monitor, and the reason that each state gives to fixes."""

import pytest

from nr_positioning.core.fix import Reason
from nr_positioning.estimation.integrity.state_machine import Diagnosis, MonitorState, MonitorStatus, select_transition

CONFIRMING = MonitorState.CONFIRMING
NOMINAL = MonitorState.NOMINAL
RECALIBRATING = MonitorState.RECALIBRATING
MOVED = MonitorState.MOVED
MIRRORED = MonitorState.MIRRORED
CONJUGATED = MonitorState.CONJUGATED

QUIET = MonitorStatus(time_since_gap_s=60.0)
LARGE_CHANGE = QUIET._replace(large_change_probability=0.8)
CHAIN_CHANGE = QUIET._replace(has_chain_change=True)
UNEXPLAINED = LARGE_CHANGE._replace(diagnosis=Diagnosis.UNEXPLAINED)
UNEXPLAINED_CHAIN_CHANGE = CHAIN_CHANGE._replace(diagnosis=Diagnosis.UNEXPLAINED)

STATES = (CONFIRMING, NOMINAL, RECALIBRATING, MOVED, MIRRORED, CONJUGATED)
ALARM_HOLDS = (RECALIBRATING, RECALIBRATING, RECALIBRATING, MOVED, MIRRORED, CONJUGATED)
MOVED_IS_DIAGNOSED = (RECALIBRATING, RECALIBRATING, MOVED, MOVED, MIRRORED, CONJUGATED)

# Each row has a status, and the state that follows each of STATES.
TRANSITIONS = {
    "input_gap": (LARGE_CHANGE._replace(has_input_gap=True), (CONFIRMING, CONFIRMING, *STATES[2:])),
    "no_change": (QUIET._replace(large_change_probability=0.09), (NOMINAL,) * 6),
    "before_confirmation_time": (QUIET._replace(time_since_gap_s=1.2), (CONFIRMING, *(NOMINAL,) * 5)),
    "at_confirmation_time": (QUIET._replace(time_since_gap_s=1.3), (NOMINAL,) * 6),
    "hysteresis_lower_end": (QUIET._replace(large_change_probability=0.1), (NOMINAL, NOMINAL, *STATES[2:])),
    "hysteresis_upper_end": (QUIET._replace(large_change_probability=0.79), (NOMINAL, NOMINAL, *STATES[2:])),
    "large_change": (LARGE_CHANGE, ALARM_HOLDS),
    "large_change_before_confirmation_time": (LARGE_CHANGE._replace(time_since_gap_s=0.2), ALARM_HOLDS),
    "chain_change": (CHAIN_CHANGE, ALARM_HOLDS),
    "recalibrated": (CHAIN_CHANGE._replace(is_recalibrated=True), (RECALIBRATING, RECALIBRATING, *(NOMINAL,) * 4)),
    "mirrored": (
        LARGE_CHANGE._replace(diagnosis=Diagnosis.MIRRORED),
        (RECALIBRATING, RECALIBRATING, MIRRORED, MIRRORED, MIRRORED, CONJUGATED),
    ),
    "conjugated": (
        LARGE_CHANGE._replace(diagnosis=Diagnosis.CONJUGATED),
        (RECALIBRATING, RECALIBRATING, CONJUGATED, CONJUGATED, MIRRORED, CONJUGATED),
    ),
    "long_alarm_without_diagnosis": (LARGE_CHANGE._replace(los_update_count=1000), ALARM_HOLDS),
    "briefly_unexplained": (UNEXPLAINED._replace(los_update_count=99), ALARM_HOLDS),
    "long_unexplained": (UNEXPLAINED._replace(los_update_count=100), MOVED_IS_DIAGNOSED),
    "briefly_unexplained_chains": (UNEXPLAINED_CHAIN_CHANGE._replace(los_update_count=399), ALARM_HOLDS),
    "long_unexplained_chains": (UNEXPLAINED_CHAIN_CHANGE._replace(los_update_count=400), MOVED_IS_DIAGNOSED),
}


@pytest.mark.parametrize(("status", "expected_states"), TRANSITIONS.values(), ids=TRANSITIONS)
def test_transition_from_every_state(status, expected_states):
    next_states = {state: select_transition(state, status) for state in MonitorState}

    assert next_states == dict(zip(STATES, expected_states, strict=True))


def test_only_nominal_state_gives_valid_fixes():
    assert {state: state.reason for state in MonitorState} == {
        CONFIRMING: Reason.UNCONFIRMED,
        NOMINAL: None,
        RECALIBRATING: Reason.PHASES_CHANGED,
        MOVED: Reason.MOVED,
        MIRRORED: Reason.MIRRORED,
        CONJUGATED: Reason.CONJUGATED,
    }
