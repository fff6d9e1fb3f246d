"""The calibration monitor: estimates the paths of a stream of snapshots, and checks the calibration behind them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from nr_positioning.core.fix import CoherentInterval, Reason
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.subbands import REASON_BY_ERROR_CODE, SubbandExtractor, Subbands
from nr_positioning.estimation.integrity.change_filter_bank import ZERO_CALIBRATION_STD, CalibrationStd
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.online_calibrator import CalibrationEvent, OnlineCalibrator
from nr_positioning.estimation.integrity.phase_residuals import PhaseResidualDetector
from nr_positioning.estimation.integrity.tone_list_context import ToneListContext
from nr_positioning.estimation.model.model import GnbModel


@dataclass(frozen=True)
class MonitorParameters:
    """The tuning of `CalibrationMonitor`."""

    # The fraction of snapshots with a step at the band's centre above which all are invalid. Its cause is detected in
    # most snapshots, and corrupts all of them. Assumed: two recent detections exceed it, and one does not.
    max_discontinuity_rate: float = 0.15
    # The time constant of that fraction's moving average. Assumed.
    discontinuity_time_constant_snapshots: int = 10
    # The default number of informative updates that a batch search uses. Assumed: 20 s of motion.
    window_size: int = 100


PARAMETERS = MonitorParameters()


@dataclass(eq=False)
class CalibrationStatus:
    """The monitor's output for a batch, with one list element per snapshot."""

    reasons: list[Reason | None]  # why the fix is invalid, or None
    calibration_stds: list[CalibrationStd]  # the uncertainty that the calibration adds to the fix
    coherent_intervals: list[CoherentInterval | None]  # None unless the snapshot has updated the calibrator

    @classmethod
    def create_nominal(cls, count: int) -> Self:
        """Return the status of `count` snapshots whose calibration is taken to be exact."""
        return cls([None] * count, [ZERO_CALIBRATION_STD] * count, [None] * count)


class MonitorResult(NamedTuple):
    """Consecutive snapshots that were processed with the same correction."""

    snapshots: list[Snapshot]
    multipath_estimator: MultipathEstimator  # which extracted `paths`
    subbands: Subbands  # with the correction applied
    paths: Paths
    status: CalibrationStatus


class CalibrationMonitor:
    """Monitors the calibration of one gNB, from the snapshots of all its UEs and tone lists with the array of `radio`.

    With the gNB's `model`, `online_calibrator` also corrects changes, from up to `window_size` updates of one
    tone list. It starts with `stored_correction`, if there is one. Without a model it is None, and the monitor only
    checks that the first path's phases fit some direction.
    """

    latest_context: ToneListContext  # of the tone list that was most recently added or processed

    def __init__(
        self,
        model: GnbModel | None,
        radio: Radio,
        window_size: int = PARAMETERS.window_size,
        stored_correction: CalibrationCorrection | None = None,
    ) -> None:
        self.radio = radio
        self._window_size = window_size
        self._contexts: list[ToneListContext] = []
        self.online_calibrator = OnlineCalibrator(model, radio, self._contexts, stored_correction) if model else None
        self._phase_detector = PhaseResidualDetector(radio, model)

    @property
    def reason(self) -> Reason | None:
        """The reason why all fixes of this gNB are currently invalid, or None."""
        if self.online_calibrator:
            return self.online_calibrator.reason
        return Reason.UNCALIBRATED if self._phase_detector.has_alarm else None

    @property
    def status_text(self) -> str:
        """The state and the current correction in a few words, for the diagnostics and the report."""
        if self.online_calibrator is None:
            return str(self.reason or "taken as the factory's")
        return f"{self.reason or 'confirmed'}; {self.online_calibrator.correction or 'as trained'}"

    @property
    def events(self) -> list[CalibrationEvent]:
        """The latest state changes and corrections, oldest first."""
        return list(self.online_calibrator.events) if self.online_calibrator else []

    def add_tone_list(self, front_end: SubbandExtractor) -> ToneListContext:
        """Return a new context for the tones of `front_end`, to which the current correction applies at once."""
        calibration = self.online_calibrator.calibration if self.online_calibrator else None
        self.latest_context = ToneListContext(MultipathEstimator(front_end, calibration), self._window_size)
        self._contexts.append(self.latest_context)
        return self.latest_context

    def remove_tone_list(self, context: ToneListContext) -> None:
        """Release `context`, which `add_tone_list` returned and which must not be used again."""
        self._contexts.remove(context)

    def process_snapshots(
        self, context: ToneListContext, snapshots: list[Snapshot], raw_subbands: Subbands
    ) -> list[MonitorResult]:
        """Correct the `raw_subbands` of `snapshots`, from the front end of `context`; estimate and check their paths.

        The results cover all snapshots in their order. A new result starts after each change of the correction,
        because the paths of the later snapshots must then be estimated again.
        """
        self.latest_context = context
        results = []
        while True:
            result = self._process_until_correction(context, snapshots, raw_subbands)
            results.append(result)
            processed_count = len(result.snapshots)
            if processed_count == len(snapshots):
                return results
            snapshots = snapshots[processed_count:]
            raw_subbands = raw_subbands[processed_count:]

    def _process_until_correction(
        self, context: ToneListContext, snapshots: list[Snapshot], raw_subbands: Subbands
    ) -> MonitorResult:
        """Estimate and check the paths of `snapshots` from their `raw_subbands`, for the tone list of `context`.

        Each snapshot updates the phase detector and, if an update is due, the online calibrator. The result ends with
        the first snapshot that changes the correction, or else with the last one.
        """
        estimator = context.multipath_estimator
        calibrator = self.online_calibrator
        subbands = raw_subbands
        if calibrator and calibrator.correction:
            subbands = calibrator.correction.correct_subbands(context.front_end, raw_subbands)
        paths = estimator.estimate_paths(subbands)
        residuals, phase_error_power_ratio = self._phase_detector.compute_residuals(paths)

        status = CalibrationStatus([], [], [])
        for index, (snapshot, error_code) in enumerate(zip(snapshots, raw_subbands.error_code.tolist(), strict=True)):
            front_end_reason = REASON_BY_ERROR_CODE[error_code]
            _update_discontinuity_rates(context, front_end_reason)
            has_mismatch = phase_error_power_ratio[index] > self._phase_detector.max_phase_error_power_ratio
            if front_end_reason is None:
                is_ue_anomalous = self._phase_detector.update_ue(snapshot.ue_id, snapshot.stamp_ns, residuals[index])
                has_mismatch = has_mismatch or is_ue_anomalous

            previous_reason = self.reason
            is_update_due = False
            if calibrator and front_end_reason is None:
                calibrator.register_snapshot(snapshot)
                is_update_due = calibrator.schedule.is_update_due(snapshot, context.front_end)

            has_correction_changed = False
            if calibrator and is_update_due:
                is_single = len(snapshots) == 1  # the live case, which saves the time of slicing
                has_correction_changed = calibrator.update_calibration(
                    context,
                    snapshot,
                    raw_subbands if is_single else raw_subbands[index : index + 1],
                    paths if is_single else paths[index : index + 1],
                    residuals[index],
                    self._phase_detector.has_alarm,
                )
            if calibrator and not has_correction_changed:
                has_correction_changed = calibrator.continue_search(snapshot)

            # This snapshot's paths come from the previous correction, so the previous reason applies to it.
            gnb_reason = previous_reason if has_correction_changed else self.reason
            if calibrator and not calibrator.are_delays_aligned:
                has_mismatch = True
            status.reasons.append(gnb_reason or _select_snapshot_reason(context, has_mismatch))
            status.calibration_stds.append(calibrator.calibration_std if calibrator else ZERO_CALIBRATION_STD)
            status.coherent_intervals.append(calibrator.coherent_interval if calibrator and is_update_due else None)
            if has_correction_changed:
                if previous_reason:
                    self._phase_detector.clear_history()  # its averages hold the error that is now corrected
                end = index + 1
                return MonitorResult(snapshots[:end], estimator, subbands[:end], paths[:end], status)
        return MonitorResult(snapshots, estimator, subbands, paths, status)


def _update_discontinuity_rates(context: ToneListContext, front_end_reason: Reason | None) -> None:
    """Add one snapshot's `front_end_reason` to the moving averages of the steps at the band's centre in `context`."""
    for reason, rate in context.discontinuity_rates.items():
        indicator = 1.0 if front_end_reason is reason else 0.0
        if indicator != rate:  # both are zero on a fault-free gNB
            context.discontinuity_rates[reason] += (indicator - rate) / PARAMETERS.discontinuity_time_constant_snapshots


def _select_snapshot_reason(context: ToneListContext, has_mismatch: bool) -> Reason | None:
    """Return why one snapshot is invalid although its gNB has no alarm, or None.

    If the tone list of `context` often has a step at the band's centre, the reason is its most frequent cause.
    Otherwise it is `ARRAY_MISMATCH` if `has_mismatch`, which says that this snapshot's first path, or its UE's average,
    fits no direction, or that the antennas' average delays differ.
    """
    rates = context.discontinuity_rates
    if sum(rates.values()) > PARAMETERS.max_discontinuity_rate:
        return max(rates, key=rates.__getitem__)
    return Reason.ARRAY_MISMATCH if has_mismatch else None
