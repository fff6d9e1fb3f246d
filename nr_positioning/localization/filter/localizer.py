"""The owner of the localization state."""

from nr_positioning.core.error_budget import CalibrationConfidence
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.localization.filter.gaussian_sum_filter import GaussianSumFilter
from nr_positioning.localization.filter.localization_monitor import LocalizationMonitor
from nr_positioning.localization.filter.observation import Observation
from nr_positioning.localization.filter.state_machine import State, get_fallback_state, select_transition
from nr_positioning.localization.models.odometry_model import OdometryStep


class Localizer:
    """Creates, replaces and discards the filter, and is the only class that changes the `State`.

    It takes odometry steps and observations that are already aligned in time. Its poses are those of the UE's antenna.
    """

    def __init__(self) -> None:
        self.state = State.SEARCHING
        self.monitor: LocalizationMonitor | None = None  # holds the filter; None until a fix or an initial pose
        self.localization_count = 0  # transitions to LOCALIZED
        self.used_fix_count = 0
        self.rejected_fix_count = 0
        self._inherited_variance_m2 = 0.0  # from the latest filter that was discarded or replaced

    def restart_search(self) -> None:
        """Discard the filter and return to SEARCHING. The counters continue."""
        self.monitor = None
        self.state = State.SEARCHING
        self._inherited_variance_m2 = 0.0

    def set_initial_pose(self, initial_pose: PoseWithCovariance2D) -> None:
        """Replace the filter by one at `initial_pose`, which is published at once if it is precise enough."""
        self.monitor = LocalizationMonitor(GaussianSumFilter.from_pose(initial_pose), has_unverified_initial_pose=True)
        self.state = State.SEARCHING
        self._apply_transition(has_usable_fix=True)

    def predict(self, step: OdometryStep) -> None:
        """Move the filter, if there is one, by `step`."""
        if self.monitor:
            self.monitor.predict(step)

    def update(self, observation: Observation, distance_m: float, elapsed_s: float) -> None:
        """Update the filter with `observation`, or start one from it, and then update the state.

        For `distance_m` and `elapsed_s` see `LocalizationMonitor.update`. A pose from a confirmed calibration ignores
        the measurements of a suspect one: the filter is linear in the AoA offset, which is then too large for that.
        """
        is_suspect = observation.calibration_confidence is CalibrationConfidence.SUSPECT
        if self.monitor:
            if is_suspect and self.monitor.has_confirmed_calibration:
                observation = observation.remove_measurements()
            self.monitor.update(observation, distance_m, elapsed_s)
            if self.monitor.primary_filter.is_outlier(observation):
                self.rejected_fix_count += 1
            elif observation.has_direct_path:
                self.used_fix_count += 1
            if replacement_filter := self.monitor.get_replacement_filter():
                self._inherited_variance_m2 = self.monitor.compute_inherited_variance(replacement_filter)
                self._start_monitor(replacement_filter)
                self.state = get_fallback_state(self.state)
        elif observation.has_direct_path:
            self._start_monitor(GaussianSumFilter.from_observation(observation))
        self._apply_transition(has_usable_fix=not is_suspect)

    def handle_fix_timeout(self) -> None:
        """Update the state after an interval without a fix, which discards a pose without a confirmed calibration."""
        self._apply_transition(has_usable_fix=False)

    def handle_gnb_fault(self, gnb: str) -> None:
        """Discard a relocalization that rests on the fixes with which `gnb` preceded its report of a fault."""
        if self.monitor:
            self.monitor.discard_relocalization(gnb)

    def _start_monitor(self, primary_filter: GaussianSumFilter) -> None:
        """Replace the monitor by one for `primary_filter`, which inherits the separations of the previous filter."""
        self.monitor = LocalizationMonitor(primary_filter, separation_variance_m2=self._inherited_variance_m2)

    def _apply_transition(self, has_usable_fix: bool) -> None:
        """Apply `select_transition`. For `has_usable_fix` see `LocalizationMonitor.get_status`."""
        if self.monitor is None:
            return
        transition = select_transition(self.state, self.monitor.get_status(has_usable_fix))
        if transition.state is State.LOCALIZED and self.state is not State.LOCALIZED:
            self.localization_count += 1
            self.monitor.mark_localized()
        self.state = transition.state
        if transition.discard_filter:
            self._inherited_variance_m2 = self.monitor.compute_inherited_variance()
            self.monitor = None
