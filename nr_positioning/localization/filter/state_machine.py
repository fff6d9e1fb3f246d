"""The localization states, and the rules for the transitions between them."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from nr_positioning.localization.filter.parameters import LOCALIZATION_PARAMETERS


class State(StrEnum):
    """Whether the robot's pose is known. A pose is published only in LOCALIZED and DEGRADED."""

    SEARCHING = "searching"  # not yet localized
    LOCALIZED = "localized"
    DEGRADED = "degraded"  # reported in place of LOCALIZED while the pose is not reliable enough to drive on
    LOST = "lost"  # localized earlier, and searching again


@dataclass(frozen=True, kw_only=True)
class FilterStatus:
    """All that the next state depends on."""

    was_localized: bool  # this filter's pose has been published
    has_unverified_initial_pose: bool  # it started from an initial pose that no fix has verified yet
    has_converged: bool  # its pose is precise enough to start publishing it
    has_diverged: bool  # its pose is too uncertain to continue publishing it
    has_calibration_fault: bool  # its pose depends on no confirmed calibration, and fixes are absent or faulty
    mislocalization_probability: float


class Transition(NamedTuple):
    """The next state, and whether the filter is discarded so that the next fix starts a new one."""

    state: State
    discard_filter: bool


def get_fallback_state(state: State) -> State:
    """Return the state that follows `state` when the pose is not reliable."""
    return State.SEARCHING if state is State.SEARCHING else State.LOST


def select_transition(state: State, status: FilterStatus) -> Transition:
    """Return the transition from `state` for the filter's `status`. The first matching rule applies."""
    fallback_state = get_fallback_state(state)
    had_pose = status.was_localized or status.has_unverified_initial_pose

    if had_pose and status.has_diverged:
        return Transition(fallback_state, discard_filter=True)
    if status.has_calibration_fault:
        return Transition(fallback_state, discard_filter=True)
    if status.mislocalization_probability > LOCALIZATION_PARAMETERS.lost_threshold:
        return Transition(fallback_state, discard_filter=False)  # later fixes can still confirm the pose

    has_pose = status.has_converged or status.has_unverified_initial_pose
    if has_pose and status.mislocalization_probability < LOCALIZATION_PARAMETERS.localized_threshold:
        return Transition(State.LOCALIZED, discard_filter=False)
    return Transition(state, discard_filter=False)


def select_reported_state(
    state: State, is_ue_ambiguous: bool, has_output_stopped: bool, has_integrity_alert: bool = False
) -> State:
    """Return the state to report for the tracker's `state`, which does not change.

    It is LOST if `is_ue_ambiguous`, since the fixes may be another robot's. In place of LOCALIZED it is LOST if
    `has_output_stopped`, since the robot then receives no pose, and else DEGRADED if `has_integrity_alert`.
    """
    if is_ue_ambiguous or (state is State.LOCALIZED and has_output_stopped):
        return State.LOST
    if state is State.LOCALIZED and has_integrity_alert:
        return State.DEGRADED
    return state
