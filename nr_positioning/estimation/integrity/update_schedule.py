"""Selects the snapshots that update a gNB's calibration, and holds the motion detector of each of its sources."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands
from nr_positioning.estimation.integrity.motion_detector import FirstPathObservation, MotionDetector, MotionEstimate
from nr_positioning.estimation.integrity.phase_residuals import MAX_MONITORED_UE_COUNT
from nr_positioning.estimation.model.model import GnbModel


@dataclass(frozen=True)
class UpdateScheduleParameters:
    """The rate at which snapshots update the monitor."""

    # The least time between two updates from one source. Assumed: just under 0.2 s, so that 5 Hz with jitter passes.
    update_period_s: float = 0.19
    # The number of sources that get this full rate. More divide the same total, which bounds the CPU load. Assumed.
    full_rate_source_count: int = 2
    # The time without an update after which a source is removed, in addition to one period per source. Assumed.
    source_timeout_s: float = 2.0


PARAMETERS = UpdateScheduleParameters()

type _SourceKey = tuple[str, bytes]  # the UE's id, and `Radio.cache_key`


class UpdateSchedule:
    """The active sources of one gNB. A source is one UE on one tone list, because a motion detector compares sub-bands.

    The motion detectors take the statistics of the site from `model`.
    """

    def __init__(self, model: GnbModel) -> None:
        self._model = model
        self._motion_detectors: OrderedDict[_SourceKey, MotionDetector] = OrderedDict()  # least recently updated first

    @property
    def source_count(self) -> int:
        """The number of sources that have provided an update recently."""
        return len(self._motion_detectors)

    def is_update_due(self, snapshot: Snapshot, front_end: SubbandExtractor) -> bool:
        """Return whether the UE of `snapshot` is new on the tones of `front_end`, or its update period has passed."""
        detector = self._motion_detectors.get((snapshot.ue_id, front_end.radio.cache_key))
        if detector is None:
            return True
        period_s = PARAMETERS.update_period_s * max(self.source_count / PARAMETERS.full_rate_source_count, 1)
        return abs(snapshot.stamp_ns - detector.stamp_ns) / 1e9 >= period_s

    def estimate_motion(
        self,
        snapshot: Snapshot,
        front_end: SubbandExtractor,
        raw_subbands: Subbands,
        raw_delay_s: float,
        observation: FirstPathObservation,
    ) -> MotionEstimate:
        """Update the motion detector of the source of `snapshot`, and return its estimate. A new source is added.

        `raw_subbands` are the snapshot's uncorrected sub-bands from `front_end`, and `observation` has its paths.
        `raw_delay_s` is the first path's delay before the correction of the common delay.
        """
        key = (snapshot.ue_id, front_end.radio.cache_key)
        detector = self._motion_detectors.get(key)
        if detector is None:
            _, antenna_count, subband_count = raw_subbands.csi.shape
            detector = MotionDetector(
                antenna_count,
                subband_count,
                self._model.first_path,
                self._model.monitor_profile.coherence_floor,
            )
            self._motion_detectors[key] = detector
        self._motion_detectors.move_to_end(key)
        self._remove_inactive_sources(snapshot.stamp_ns)

        remaining_delay_s = raw_delay_s - raw_subbands.coarse_delay_s[0]  # the front end has removed the coarse delay
        phase_step_rad = math.tau * remaining_delay_s * front_end.subband_width_hz
        return detector.process_observation(snapshot.stamp_ns, raw_subbands.csi[0], phase_step_rad, observation)

    def clear_sources(self) -> None:
        """Remove all sources and their motion detectors."""
        self._motion_detectors.clear()

    def _remove_inactive_sources(self, stamp_ns: int) -> None:
        """Remove the sources that have timed out at `stamp_ns` or exceed the limit. The latest always stays."""
        while len(self._motion_detectors) > 1:
            oldest_detector = next(iter(self._motion_detectors.values()))
            timeout_s = PARAMETERS.source_timeout_s + PARAMETERS.update_period_s * self.source_count
            has_timed_out = abs(oldest_detector.stamp_ns - stamp_ns) / 1e9 > timeout_s
            if not has_timed_out and self.source_count <= MAX_MONITORED_UE_COUNT:
                return
            self._motion_detectors.popitem(last=False)
