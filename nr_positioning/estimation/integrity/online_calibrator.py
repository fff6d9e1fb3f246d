"""Online calibration of one gNB under a site model: confirms the calibration, tracks drifts and corrects steps."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from nr_positioning.core.array_types import ComplexArray
from nr_positioning.core.fix import CoherentInterval, Reason
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.frontend.chain_estimation import estimate_relative_delay_bins
from nr_positioning.estimation.frontend.multipath import Paths
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.estimation.integrity.chain_errors import ChainErrorTracker
from nr_positioning.estimation.integrity.change_evidence import compute_update_weight
from nr_positioning.estimation.integrity.change_filter_bank import (
    MAX_STEP_ERROR_PROBABILITY,
    ZERO_CALIBRATION_STD,
    ChangeFilterBank,
)
from nr_positioning.estimation.integrity.change_likelihood import AOA_CHANGE_TYPES, ChangeLikelihood, ChangeType
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.delay_ambiguity import DelayAmbiguity
from nr_positioning.estimation.integrity.incremental_task import IncrementalTask, run_to_completion
from nr_positioning.estimation.integrity.motion_detector import FirstPathObservation, MotionEstimate
from nr_positioning.estimation.integrity.recalibration import (
    MAX_SEARCH_ERROR_PROBABILITY,
    MAX_YAW_OFFSET_RAD,
    RecalibrationResult,
    search_correction,
)
from nr_positioning.estimation.integrity.search_window import compute_rotated_calibration
from nr_positioning.estimation.integrity.state_machine import Diagnosis, MonitorState, MonitorStatus, select_transition
from nr_positioning.estimation.integrity.tone_list_context import ToneListContext
from nr_positioning.estimation.integrity.update_schedule import UpdateSchedule
from nr_positioning.estimation.model.model import GnbModel
from nr_positioning.estimation.model.monitor_profile import ArrayChange

MAX_EVENT_COUNT = 100  # the latest calibration events that are kept. Assumed.
_INITIAL_STAMP_NS = -(2**62)  # far in the past, so that the first snapshot follows an input gap


@dataclass(frozen=True)
class OnlineCalibratorParameters:
    """The tuning of `OnlineCalibrator`."""

    # The shortest interval between two snapshots that counts as an input gap. It also limits one prediction step.
    # Assumed.
    min_gap_s: float = 2.0
    # The number of nominal snapshot periods that a gap must exceed too, so that a slow stream has no gaps. Assumed.
    min_gap_periods: int = 3
    # The probability of an arbitrary change after a gap. Assumed.
    unobserved_change_probability: float = 0.15
    # The probability of a large change up to which drifts are tracked. Assumed.
    max_drift_tracking_probability: float = 0.3
    # The first path's fraction of the power, relative to the site's median, below which it is blocked.
    # Assumed: in simulation, 95% of the updates in line of sight are above it, and 75% of the blocked ones below.
    min_los_power_ratio: float = 0.7
    # The excess of updates in line of sight over blocked ones at which a blockage has ended. Assumed: 2 s.
    blockage_end_update_count: int = 10
    # The std of a correction that a histogram filter has determined, in steps of its grid. Assumed.
    step_correction_std_steps: int = 2
    # The number of informative updates that a batch search needs. Assumed.
    min_search_update_count: int = 25
    # The number of informative updates between two searches, before any backoff. Assumed.
    search_interval_updates: int = 10
    # The number of informative updates after which the backoff level n rises. The interval is multiplied by n².
    # Assumed.
    backoff_update_count: int = 100
    # The highest backoff level. Assumed.
    max_backoff_level: int = 3
    # The number of informative updates from which a failed search is followed by a diagnosis. Assumed.
    min_diagnosis_update_count: int = 50
    # The limit on the distance moved in a coherent interval, for a model without a fitted one. Measured: fits give
    # 1.0 to 1.1 m for radios whose reflections decorrelate fully in motion.
    unfitted_coherent_distance_m: float = 1.2


PARAMETERS = OnlineCalibratorParameters()


class CalibrationEventKind(Enum):
    """The kind of a `CalibrationEvent`."""

    STATE = auto()  # the state has changed
    DRIFT = auto()  # a small change was corrected while fixes stayed valid
    RECALIBRATION = auto()  # a large change was corrected, which ended an alarm


@dataclass(frozen=True)
class CalibrationEvent:
    """An entry of the calibration log, which the node and the report show."""

    stamp_ns: int
    message: str  # for users
    kind: CalibrationEventKind = CalibrationEventKind.STATE


class OnlineCalibrator:
    """The calibration state and the correction of one gNB, relative to its `model`.

    `radio` describes its array. `contexts` is the monitor's own list of the tone lists in use: the calibrator resets
    all of them when the array changes. A `stored_correction` from an earlier run applies at once, and is checked as
    the trained calibration would be.
    """

    def __init__(
        self,
        model: GnbModel,
        radio: Radio,
        contexts: Sequence[ToneListContext],
        stored_correction: CalibrationCorrection | None = None,
    ) -> None:
        self.state = MonitorState.CONFIRMING
        self.correction: CalibrationCorrection | None = None  # None while the trained calibration holds
        self.calibration = model.calibration  # for corrected sub-bands: rotated by the correction's yaw offset
        self.calibration_std = ZERO_CALIBRATION_STD  # the uncertainty that remains after the correction
        self.coherent_interval: CoherentInterval | None = None  # of the latest update's UE, if its limit is known
        self.events: deque[CalibrationEvent] = deque(maxlen=MAX_EVENT_COUNT)
        self.last_change_stamp_ns = 0  # when the latest alarm was raised
        self.schedule = UpdateSchedule(model)
        self._model = model
        self._radio = radio
        self._contexts = contexts
        self._last_snapshot_stamp_ns = _INITIAL_STAMP_NS
        self._last_update_stamp_ns = 0
        self._gap_end_stamp_ns = 0
        self._nominal_period_s = 0.0
        self._los_update_count = 0  # as in `MonitorStatus`
        self._status = MonitorStatus()  # of the latest update
        self._search: IncrementalTask[RecalibrationResult | Diagnosis] | None = None
        self._delay_ambiguity = DelayAmbiguity(model.timing)
        self._reset_estimators({})
        if stored_correction:
            self._set_correction(stored_correction, model.height_layers[0].mounting)

    @property
    def reason(self) -> Reason | None:
        """The reason why the gNB's fixes are currently invalid, or None."""
        return self.state.reason

    @property
    def are_delays_aligned(self) -> bool:
        """Whether the first path has, on average, the same delay at all antennas."""
        return self._chain_errors.are_delays_aligned

    def register_snapshot(self, snapshot: Snapshot) -> None:
        """Record the stamp of `snapshot`, and restart the confirmation if it follows a gap in the input.

        Call this for every snapshot that the front end accepts, whether or not it becomes an update.
        """
        interval_s = abs(snapshot.stamp_ns - self._last_snapshot_stamp_ns) / 1e9
        self._last_snapshot_stamp_ns = snapshot.stamp_ns
        if interval_s > max(PARAMETERS.min_gap_s, PARAMETERS.min_gap_periods * self._nominal_period_s):
            self.state = select_transition(self.state, MonitorStatus(has_input_gap=True))
            self._gap_end_stamp_ns = snapshot.stamp_ns
            self.schedule.clear_sources()
            self._discard_search()
            self._filter_bank.mix_with_uniform_prior(PARAMETERS.unobserved_change_probability)
        # The period can at most double and gain 1 s per snapshot, so that one long gap does not become the period.
        max_period_s = 2 * self._nominal_period_s + 1
        self._nominal_period_s = min(interval_s, max_period_s)

    def update_calibration(
        self,
        context: ToneListContext,
        snapshot: Snapshot,
        raw_subbands: Subbands,
        paths: Paths,
        residual: ComplexArray,
        has_phase_alarm: bool,
    ) -> bool:
        """Run one update with `snapshot`, and return whether it has corrected a drift or accepted a recalibration.

        `context` belongs to the snapshot's tone list. `raw_subbands` are its uncorrected sub-bands, and `paths` were
        extracted from the corrected sub-bands. The first path's `residual`, [antennas], and `has_phase_alarm` come from
        the `PhaseResidualDetector`.
        """
        motion = self._update_estimators(context, snapshot, raw_subbands, paths)
        self._update_coherent_interval(motion)
        # A stationary UE repeats its multipath errors, which therefore do not average out and can imitate a change of
        # the chains. Its fixes are then invalid, but only motion can overturn a confirmed calibration.
        can_show_chain_change = motion.is_informative or self.state is not MonitorState.NOMINAL
        self._status = MonitorStatus(
            time_since_gap_s=abs(snapshot.stamp_ns - self._gap_end_stamp_ns) / 1e9,
            has_chain_change=can_show_chain_change and (has_phase_alarm or not self.are_delays_aligned),
            large_change_probability=self._filter_bank.large_change_probability,
            los_update_count=self._los_update_count,
        )
        self._apply_transition(self._status, snapshot.stamp_ns)

        if motion.is_informative:
            context.add_informative_update(snapshot, raw_subbands, compute_update_weight(motion.decorrelation_weight))

        has_correction_changed = False
        if self.state.has_alarm:
            if motion.is_informative:
                has_correction_changed = self._recalibrate_array(context, snapshot)
        elif self._status.large_change_probability < PARAMETERS.max_drift_tracking_probability:
            has_correction_changed = self._track_drift(context, snapshot, residual, motion.decorrelation_weight)
        self._update_calibration_std()
        return has_correction_changed

    def continue_search(self, snapshot: Snapshot) -> bool:
        """Run a slice of a pending batch search at `snapshot`, and return whether that has corrected the array."""
        result = self._search.run_slice(snapshot.stamp_ns) if self._search else None
        if result is None:
            return False
        self._search = None
        if isinstance(result, Diagnosis):
            self._apply_transition(self._status._replace(diagnosis=result), snapshot.stamp_ns)
            return False
        self._accept_recalibration(result.correction, result.change_std, MAX_SEARCH_ERROR_PROBABILITY, snapshot)
        return True

    def fit_correction(self, context: ToneListContext) -> RecalibrationResult | None:
        """Run a whole batch search from the trained calibration, over the updates in `context` since an alarm or gap.

        Return None if they are too few or do not determine a correction. No state changes.
        """
        if context.window_length < PARAMETERS.min_search_update_count:
            return None
        identity = CalibrationCorrection.create_identity(self._radio)
        window = context.build_window(self._model)
        result = run_to_completion(search_correction(window, identity, self._filter_bank.reversal_probability))
        return None if isinstance(result, Diagnosis) else result

    @property
    def _correction_or_identity(self) -> CalibrationCorrection:
        return self.correction or CalibrationCorrection.create_identity(self._radio)

    def _update_coherent_interval(self, motion: MotionEstimate) -> None:
        """Set `coherent_interval` from `motion`, once the distance that the UE can move within it is known.

        Without a fitted distance, the reflections must first have decorrelated. A receive filter's ripple prevents
        that, and would make every drive look like a standstill.
        """
        max_distance_m = self._model.monitor_profile.max_coherent_distance_m
        if not max_distance_m and motion.has_decorrelated:
            max_distance_m = PARAMETERS.unfitted_coherent_distance_m
        self.coherent_interval = (
            CoherentInterval(motion.coherent_duration_s, max_distance_m) if max_distance_m else None
        )

    def _update_calibration_std(self) -> None:
        """Set `calibration_std` to that of the filters, plus the ambiguity between the common delay and moved walls."""
        std = self._filter_bank.calibration_std
        if self.correction:
            std = std._replace(range_m=math.hypot(std.range_m, self._delay_ambiguity.compute_std(self.correction)))
        self.calibration_std = std

    def _reset_estimators(self, change_std: dict[ChangeType, float]) -> None:
        """Discard all accumulated evidence. `change_std` is the uncertainty of each change that was just corrected."""
        self._corrected_types = set(change_std)
        self._filter_bank = ChangeFilterBank(self._model, change_std)
        self._chain_errors = ChainErrorTracker(self._model)
        self.schedule.clear_sources()
        for context in self._contexts:
            context.informative_update_count = 0

    def _discard_search(self) -> None:
        """Discard a pending batch search and the updates for the next, because the array may have changed since."""
        self._search = None
        for context in self._contexts:
            context.clear_window()

    def _update_estimators(
        self, context: ToneListContext, snapshot: Snapshot, raw_subbands: Subbands, paths: Paths
    ) -> MotionEstimate:
        """Pass `snapshot`, its `raw_subbands` and `paths` to the motion detector, the filters and the delay average.

        `context` is that of its tone list. Return the motion detector's estimate.
        """
        (likelihood,) = ChangeLikelihood.from_paths(self._model, context.multipath_estimator, [snapshot], paths)
        elapsed_s = min(abs(snapshot.stamp_ns - self._last_update_stamp_ns) / 1e9, PARAMETERS.min_gap_s)
        self._last_update_stamp_ns = snapshot.stamp_ns

        observation = FirstPathObservation.from_likelihood(likelihood, float(paths.power[0, 0]))
        raw_delay_s = paths.delay_s[0, 0] + (self.correction.delay_offset_s if self.correction else 0)
        motion = self.schedule.estimate_motion(snapshot, context.front_end, raw_subbands, raw_delay_s, observation)

        self._filter_bank.apply_step_changes(motion, observation.u, 1 / self.schedule.source_count)
        self._filter_bank.predict(elapsed_s, motion.decorrelation_weight, likelihood.multipath_map is not None)
        is_los = observation.power_fraction > PARAMETERS.min_los_power_ratio * self._model.first_path.power_fraction
        if is_los:
            self._filter_bank.refine_aoa_sizes(likelihood, motion.decorrelation_weight)
        self._filter_bank.update(likelihood, motion.decorrelation_weight, observation.power_fraction)
        self._delay_ambiguity.register_update(motion.range_step, self._filter_bank.large_change_probability)
        self._chain_errors.update_delays(estimate_relative_delay_bins(paths)[0])

        # Only updates in line of sight can show a moved gNB: behind an obstacle, no correction fits either.
        has_evidence = likelihood.multipath_map and self._model.monitor_profile.is_detectable(ArrayChange.YAW)
        if motion.is_informative and has_evidence:
            self._los_update_count = max(self._los_update_count + (1 if is_los else -1), 0)
            has_blockage_ended = is_los and self._los_update_count == PARAMETERS.blockage_end_update_count
            was_blockage_long = context.window_length > 2 * PARAMETERS.min_search_update_count
            if has_blockage_ended and was_blockage_long and not self._status.has_chain_change:
                self._discard_search()  # the blocked updates would bias its result
        return motion

    def _apply_transition(self, status: MonitorStatus, stamp_ns: int, event: CalibrationEvent | None = None) -> None:
        """Enter the state that `select_transition` returns for `status`, at `stamp_ns`.

        A new alarm empties the search windows, and the end of an alarm cancels the search. A change of state is logged
        as `event`, or else with the new state's reason.
        """
        next_state = select_transition(self.state, status)
        if next_state is self.state:
            return
        if next_state is MonitorState.RECALIBRATING:  # only updates after the change can determine its correction
            self.last_change_stamp_ns = stamp_ns
            self._los_update_count = 0
            self._discard_search()
            for context in self._contexts:
                context.informative_update_count = 0
        elif not next_state.has_alarm:
            self._search = None
        self.state = next_state
        message = next_state.reason.explanation if next_state.reason else "confirmed"
        self.events.append(event or CalibrationEvent(stamp_ns, message))

    def _track_drift(
        self, context: ToneListContext, snapshot: Snapshot, residual: ComplexArray, decorrelation_weight: float
    ) -> bool:
        """Correct slow drifts at `snapshot` of the tone list of `context`, and return whether there were any.

        The histogram filters estimate the drift of each `ChangeType`. The remaining chain phases come from the average
        of the first path's `residual`, [antennas], to which this update adds with `decorrelation_weight`. Nothing is
        corrected at a site that cannot show the gradient which such a drift may have; an alarm is then right.
        """
        if not self._model.monitor_profile.is_detectable(ArrayChange.PHASE_GRADIENT_Y):
            return False
        projector = context.multipath_estimator.off_manifold_projector
        self._chain_errors.update_phases(residual, projector, decorrelation_weight)
        phase_drift_rad = self._chain_errors.extract_phase_drift()
        if phase_drift_rad is not None:
            self._filter_bank.register_phase_drift(phase_drift_rad)
        change_sizes = self._filter_bank.track_drift()
        if phase_drift_rad is None and not any(change_sizes.values()):
            return False

        correction = self._add_changes(change_sizes, snapshot)
        if phase_drift_rad is not None:
            correction = replace(correction, chain_phase_rad=correction.chain_phase_rad + phase_drift_rad)
        self._set_correction(correction, snapshot.mounting)

        if self.events and self.events[-1].kind is CalibrationEventKind.DRIFT:
            self.events.pop()  # a long drift would otherwise displace all other events
        message = f"followed a drift: {correction}"
        self.events.append(CalibrationEvent(snapshot.stamp_ns, message, CalibrationEventKind.DRIFT))
        return True

    def _recalibrate_array(self, context: ToneListContext, snapshot: Snapshot) -> bool:
        """Try to end the alarm at `snapshot` of the tone list of `context`, and return whether that succeeded.

        The histogram filters' estimate comes first, because it costs nothing; it cannot explain a change of single
        chains. Otherwise a batch search starts if it is due, and `continue_search` runs it.
        """
        has_chain_change = self._status.has_chain_change
        if not has_chain_change and self._correct_step(snapshot):
            return True
        update_count = context.informative_update_count
        has_enough_updates = context.window_length >= PARAMETERS.min_search_update_count
        if self._search is None and has_enough_updates and update_count >= context.next_search_update_count:
            context.next_search_update_count = update_count + _compute_search_interval(update_count)
            computation = search_correction(
                context.build_window(self._model),
                self._correction_or_identity,
                self._filter_bank.reversal_probability,
                has_chain_change,
                needs_diagnosis=self.state.needs_diagnosis and update_count >= PARAMETERS.min_diagnosis_update_count,
            )
            self._search = IncrementalTask(computation)
        return False

    def _correct_step(self, snapshot: Snapshot) -> bool:
        """Apply the step that the histogram filters have determined at `snapshot`, and return whether there is one.

        A step is left to the batch search if it would make the yaw offset exceed `MAX_YAW_OFFSET_RAD`. So is a gradient
        of that size, which may be a rotation beyond the yaw filter's grid.
        """
        change_sizes = self._filter_bank.detect_step_change()
        if not change_sizes:
            return False
        correction = self._add_changes(change_sizes, snapshot)
        shift_u = change_sizes.get(ChangeType.PHASE_GRADIENT_Y, 0.0)
        if max(abs(correction.yaw_offset_rad), abs(shift_u)) > MAX_YAW_OFFSET_RAD:
            return False
        std_steps = PARAMETERS.step_correction_std_steps
        change_std = {change_type: std_steps * change_type.grid_step for change_type in change_sizes}
        self._accept_recalibration(correction, change_std, MAX_STEP_ERROR_PROBABILITY, snapshot)
        return True

    def _accept_recalibration(
        self,
        correction: CalibrationCorrection,
        change_std: dict[ChangeType, float],
        error_probability: float,
        snapshot: Snapshot,
    ) -> None:
        """End the alarm at `snapshot` with `correction`, whose estimated changes have `change_std`.

        If the correction is negligible, the trained calibration applies: the alarm was false, as in NLOS behind a
        pillar, or an earlier change has been undone. Either result is wrong with `error_probability`, so later
        updates must confirm it.
        """
        event = None
        if correction.is_negligible(self._radio):
            self._set_correction(CalibrationCorrection.create_identity(self._radio), snapshot.mounting)
            self.correction = None
            self._reset_estimators({})
        else:
            self._set_correction(correction, snapshot.mounting)
            self._reset_estimators(self._include_earlier_changes(change_std))
            event = CalibrationEvent(snapshot.stamp_ns, f"repaired: {correction}", CalibrationEventKind.RECALIBRATION)
        self._filter_bank.mix_with_uniform_prior(error_probability)
        self._delay_ambiguity.register_recalibration(self._correction_or_identity, self._status.has_chain_change)
        self._update_calibration_std()
        self._apply_transition(self._status._replace(is_recalibrated=True), snapshot.stamp_ns, event)

    def _include_earlier_changes(self, change_std: dict[ChangeType, float]) -> dict[ChangeType, float]:
        """Return `change_std` with the types that earlier recalibrations have corrected, which are not exact either.

        A yaw offset and a horizontal gradient are nearly equal, so only the one that was corrected last is included.
        """
        earlier_types = self._corrected_types
        if change_std.keys() & AOA_CHANGE_TYPES:
            earlier_types = earlier_types.difference(AOA_CHANGE_TYPES)
        std_steps = PARAMETERS.step_correction_std_steps
        return {change_type: std_steps * change_type.grid_step for change_type in earlier_types} | change_std

    def _add_changes(self, change_sizes: dict[ChangeType, float], snapshot: Snapshot) -> CalibrationCorrection:
        """Return the current correction plus `change_sizes`, each in the unit of its type, without applying it.

        The timing of `snapshot` converts the common delay from a range in metres to seconds.
        """
        shift_u = change_sizes.get(ChangeType.PHASE_GRADIENT_Y, 0.0)
        shift_v = change_sizes.get(ChangeType.PHASE_GRADIENT_Z, 0.0)
        path_length_m = change_sizes.get(ChangeType.COMMON_DELAY, 0.0) * snapshot.timing.path_length_factor
        correction = self._correction_or_identity.add_phase_gradient(self._radio, np.array([shift_u, shift_v]))
        return replace(
            correction,
            delay_offset_s=correction.delay_offset_s + path_length_m / SPEED_OF_LIGHT_M_PER_S,
            yaw_offset_rad=correction.yaw_offset_rad + change_sizes.get(ChangeType.YAW, 0.0),
        )

    def _set_correction(self, correction: CalibrationCorrection, mounting: Mounting | None) -> None:
        """Put `correction` into effect. A new yaw offset changes the manifold, for a UE with `mounting`."""
        if correction.yaw_offset_rad != self._correction_or_identity.yaw_offset_rad:
            self.calibration = compute_rotated_calibration(self._model, self._radio, correction, mounting)
            for context in self._contexts:
                context.multipath_estimator = context.multipath_estimator.replace_calibration(self.calibration)
        self.correction = correction


def _compute_search_interval(update_count: int) -> int:
    """Return the number of informative updates until the next batch search, after `update_count` of the current alarm.

    A search is slow, so the interval is `search_interval_updates` × n², where the backoff level n rises with
    `update_count`.
    """
    backoff_level = min(1 + update_count // PARAMETERS.backoff_update_count, PARAMETERS.max_backoff_level)
    return PARAMETERS.search_interval_updates * backoff_level**2
