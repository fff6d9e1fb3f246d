"""Statistics of one gNB's radio link, collected while its snapshots are located. They need no ground truth."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.estimation.frontend.clean import PEAK_TAP_INDEX
from nr_positioning.estimation.integrity.correction import CalibrationCorrection
from nr_positioning.estimation.integrity.monitor import CalibrationMonitor
from nr_positioning.estimation.integrity.online_calibrator import CalibrationEvent
from nr_positioning.estimation.locator import Locator
from nr_positioning.evaluation.metrics import EstimateCollector, Estimates

MAX_CHANNEL_SAMPLE_COUNT = 1000  # For each gNB. Assumed: bounds the run time of the front end's second pass.
MIN_OUTAGE_S = 1.0  # An outage is an interval without CSI that is longer than this...
MIN_OUTAGE_PERIODS = 5  # ...and than this many median snapshot periods. Both are assumed.
CALIBRATION_POLL_SNAPSHOTS = 8  # The calibration state is read after at most this many snapshots. Assumed.
LEVEL_LIMIT_DB = 60  # Relative to the median antenna. Assumed: keeps the level of an antenna without signal finite.


@dataclass(frozen=True, eq=False)
class ChannelSamples(ArrayBatch):
    """The front end's output for a subset of the snapshots. Antennas are in the recording's order."""

    stamp_ns: IntArray  # [n]
    snr_db: FloatArray  # [n] NaN for a snapshot that the front end rejects
    level_db: FloatArray  # [n, antennas] relative to the median antenna
    active_antenna_mask: BoolArray  # [n, antennas] false where the front end excludes the antenna
    first_path_residual: ComplexArray  # [n, antennas] the first path times the conjugate of its modelled response
    delay_s: FloatArray  # [n, paths] excess delay over the first path
    angle_rad: FloatArray  # [n, paths] AoA
    power: FloatArray  # [n, paths] zero for an absent path
    correction_phase_rad: FloatArray  # [n, antennas] of the active calibration correction
    correction_delay_s: FloatArray  # [n, antennas] likewise, including the common delay
    correction_yaw_rad: FloatArray  # [n] likewise

    @classmethod
    def from_snapshots(cls, snapshots: Sequence[Snapshot], monitor: CalibrationMonitor) -> Self:
        """Run the latest front end of `monitor`, with its current correction, on `snapshots` of its radio."""
        context = monitor.latest_context
        front_end = context.front_end
        radio = front_end.radio
        calibrator = monitor.online_calibrator
        correction = (calibrator and calibrator.correction) or CalibrationCorrection.create_identity(radio)
        csi = [snapshot.csi for snapshot in snapshots]
        subbands = correction.correct_subbands(front_end, front_end.compute_subbands(csi))
        paths = context.multipath_estimator.estimate_paths(subbands)

        is_usable = subbands.error_code == 0
        # The first path's phase at each antenna that its AoA does not explain, with its polarisation's phase removed.
        polarisation_index = radio.polarisation_index[radio.antenna_order]
        residual = paths.local_cir_taps[:, 0, PEAK_TAP_INDEX] * paths.jones_vector[:, 0, polarisation_index].conj()
        residual = np.where(subbands.active_antenna_mask & is_usable[:, None], residual, 0)

        recording_order = np.argsort(radio.antenna_order)
        correction_delay_s = correction.chain_delay_s[recording_order] + correction.delay_offset_s
        return cls(
            stamp_ns=np.array([snapshot.stamp_ns for snapshot in snapshots]),
            snr_db=np.where(is_usable, subbands.snr_db, np.nan),
            level_db=_compute_relative_levels_db(np.array(csi, complex)),
            active_antenna_mask=subbands.active_antenna_mask[:, recording_order],
            first_path_residual=residual[:, recording_order],
            delay_s=paths.delay_s - paths.delay_s[:, :1],
            angle_rad=np.arcsin(paths.direction_cosines[..., 0].clip(-1, 1)),
            power=np.where(is_usable[:, None], paths.power, 0),
            correction_phase_rad=np.tile(correction.chain_phase_rad[recording_order], (len(snapshots), 1)),
            correction_delay_s=np.tile(correction_delay_s, (len(snapshots), 1)),
            correction_yaw_rad=np.full(len(snapshots), correction.yaw_offset_rad),
        )

    def compute_level_percentiles_db(self) -> FloatArray:
        """Compute p10, p50 and p90 of the levels, [3, antennas], over the snapshots with a signal if there are any."""
        is_finite = np.isfinite(self.level_db).all(axis=1)
        has_signal = is_finite & self.active_antenna_mask.any(axis=1)
        level_db = self.level_db[has_signal if has_signal.any() else is_finite]
        if not len(level_db):
            return np.full((3, self.level_db.shape[1]), np.nan)
        return np.percentile(level_db, [10, 50, 90], axis=0)

    def find_inactive_antennas(self) -> list[int]:
        """Return the indices of the antennas that are excluded from most of the snapshots that have a signal."""
        masks = self.active_antenna_mask[self.active_antenna_mask.any(axis=1)]
        active_counts = np.count_nonzero(masks, axis=0)
        return [int(index) for index in np.flatnonzero(active_counts < len(masks) / 2)]


@dataclass(frozen=True, eq=False)
class LinkStatistics:
    """One gNB's untracked fixes, and the state of its radio and calibration during a recording."""

    gnb: str
    radio: Radio | None  # None if no message described a usable radio
    timing: Timing
    has_site_model: bool
    stamp_ns: IntArray  # [snapshots]
    median_period_s: float  # between snapshots; zero if there is only one
    outage_duration_s: float  # total time without CSI, including that before the first snapshot and after the last
    estimates: Estimates
    is_bearing_only: bool  # most valid fixes have no measured range
    channel_samples: ChannelSamples | None  # None if no snapshot could be read
    calibration_events: list[CalibrationEvent]  # the last entry states the calibration monitor's final status
    final_reason: Reason | None  # why the calibration monitor invalidates all fixes at the end, if it does

    @property
    def outage_threshold_s(self) -> float:
        """Return the interval between snapshots above which there is an outage."""
        return _compute_outage_threshold_s(self.median_period_s)

    def concatenate_with(self, later: Self) -> Self:
        """Append the statistics of a `later` recording. Its channel samples are dropped if its radio differs."""
        channel_samples = self.channel_samples
        has_same_radio = self.radio and later.radio and self.radio.cache_key == later.radio.cache_key
        if channel_samples and later.channel_samples and has_same_radio:
            channel_samples = ChannelSamples.concatenate([channel_samples, later.channel_samples])
        return replace(
            self,
            stamp_ns=np.concatenate([self.stamp_ns, later.stamp_ns]),
            outage_duration_s=self.outage_duration_s + later.outage_duration_s,
            estimates=Estimates.concatenate([self.estimates, later.estimates]),
            channel_samples=channel_samples,
            calibration_events=self.calibration_events + later.calibration_events,
            final_reason=later.final_reason,
        )


class LinkStatisticsCollector:
    """Accumulates the `LinkStatistics` of `gnb` from a stream of about `snapshot_count` snapshots.

    Only every `fix_stride`-th fix is stored whole, in `decimated_fixes`.
    """

    def __init__(self, gnb: str, snapshot_count: int, fix_stride: int) -> None:
        self.decimated_fixes: list[Fix] = []
        self._gnb = gnb
        self._fix_stride = fix_stride
        self._channel_sample_stride = max(math.ceil(snapshot_count / MAX_CHANNEL_SAMPLE_COUNT), 1)
        self._stamps_ns = array("q")
        self._estimate_collector = EstimateCollector()
        self._channel_sample_batches: list[ChannelSamples] = []
        self._radio: Radio | None = None
        self._monitor: CalibrationMonitor | None = None
        self._timing = Timing.UNKNOWN

    def locate_all(self, locator: Locator, snapshots: Iterable[Snapshot]) -> Iterator[Fix]:
        """Yield the fixes of `locator` for `snapshots` of this gNB, like `Locator.locate_all`, and collect them."""
        for batch in locator.iterate_batches(snapshots):
            yield from self.locate_batch(locator, batch)

    def locate_batch(self, locator: Locator, snapshots: Sequence[Snapshot]) -> list[Fix]:
        """Return the fixes of `locator` for the next `snapshots` of this gNB, and collect them."""
        fixes = []
        for start in range(0, len(snapshots), CALIBRATION_POLL_SNAPSHOTS):
            chunk = snapshots[start : start + CALIBRATION_POLL_SNAPSHOTS]
            chunk_fixes = locator.locate_batch(chunk)
            self._add_batch(chunk, chunk_fixes, locator.calibration_monitors.get(self._gnb))
            fixes += chunk_fixes
        return fixes

    def _add_batch(
        self, snapshots: Sequence[Snapshot], fixes: Sequence[Fix], monitor: CalibrationMonitor | None
    ) -> None:
        """Add consecutive `snapshots` and their `fixes`. `monitor` is None until the gNB has had a usable radio.

        All fixes become estimates. A decimated subset of the snapshots also becomes `ChannelSamples`, as long as they
        are from the first radio that the gNB used.
        """
        previous_count = len(self._stamps_ns)
        self._stamps_ns.extend(fix.stamp_ns for fix in fixes)
        self.decimated_fixes += _decimate_batch(fixes, previous_count, self._fix_stride)
        for fix in fixes:
            self._estimate_collector.add_fix(fix)
        if monitor is None:
            return

        self._monitor = monitor
        radio = monitor.latest_context.front_end.radio
        if self._radio is None:
            self._radio = radio
            self._timing = next(snapshot.timing for snapshot in snapshots if snapshot.radio)
        sampled_snapshots = [
            snapshot
            for snapshot in _decimate_batch(snapshots, previous_count, self._channel_sample_stride)
            if snapshot.radio and snapshot.radio.cache_key == radio.cache_key and snapshot.csi.shape == radio.shape
        ]
        if sampled_snapshots and radio.cache_key == self._radio.cache_key:
            self._channel_sample_batches.append(ChannelSamples.from_snapshots(sampled_snapshots, monitor))

    def compute_statistics(self, trajectory: Trajectory | None) -> LinkStatistics:
        """Summarize all the batches. `trajectory`, on any clock, gives the duration of the recording."""
        monitor = self._monitor
        calibration_events = []
        if monitor:
            final_event = CalibrationEvent(self._stamps_ns[-1], f"at the end: {monitor.status_text}")
            calibration_events = [*monitor.events, final_event]

        intervals_s = np.diff(np.sort(self._stamps_ns)) / 1e9
        median_period_s = float(np.median(intervals_s)) if len(intervals_s) else 0.0
        valid_fixes = [fix for fix in self.decimated_fixes if fix.valid]
        bearing_only_fixes = [fix for fix in valid_fixes if fix.bearing_only]
        sample_batches = self._channel_sample_batches
        return LinkStatistics(
            gnb=self._gnb,
            radio=self._radio,
            timing=self._timing,
            has_site_model=bool(monitor and monitor.online_calibrator),
            stamp_ns=np.array(self._stamps_ns),
            median_period_s=median_period_s,
            outage_duration_s=compute_outage_duration_s(intervals_s, median_period_s, trajectory),
            estimates=self._estimate_collector.get_estimates(),
            is_bearing_only=len(bearing_only_fixes) > len(valid_fixes) / 2,
            channel_samples=ChannelSamples.concatenate(sample_batches) if sample_batches else None,
            calibration_events=calibration_events,
            final_reason=monitor.reason if monitor else None,
        )


def _decimate_batch[Item](batch: Sequence[Item], previous_count: int, stride: int) -> Sequence[Item]:
    """Select every `stride`-th item of a stream from `batch`, which follows `previous_count` items of that stream."""
    return batch[-previous_count % stride :: stride]


def _compute_relative_levels_db(csi: ComplexArray) -> FloatArray:
    """Compute each antenna's level relative to the median antenna, [n, antennas], of `csi`, [n, antennas, tones]."""
    with np.errstate(all="ignore"):  # the CSI can be zero or not finite
        amplitude = np.linalg.norm(csi, axis=2)
        median_amplitude = np.quantile(amplitude, 0.5, axis=1, keepdims=True, method="higher")
        level_db = 20 * np.log10(amplitude / median_amplitude)
    return np.asarray(level_db.clip(-LEVEL_LIMIT_DB, LEVEL_LIMIT_DB))


def _compute_outage_threshold_s(median_period_s: float) -> float:
    """Return the interval without CSI above which there is an outage, for snapshots every `median_period_s`."""
    return max(MIN_OUTAGE_S, MIN_OUTAGE_PERIODS * median_period_s)


def compute_outage_duration_s(intervals_s: FloatArray, median_period_s: float, trajectory: Trajectory | None) -> float:
    """Sum the `intervals_s` between snapshots that are outages at `median_period_s`.

    A gNB that starts late or stops early leaves no such interval, so the time by which `trajectory` outlasts the
    snapshots counts too.
    """
    threshold_s = _compute_outage_threshold_s(median_period_s)
    outage_s = float(intervals_s[intervals_s > threshold_s].sum())
    pose_intervals_s = np.diff(trajectory.stamp_ns if trajectory else []) / 1e9
    trajectory_duration_s = pose_intervals_s[pose_intervals_s <= threshold_s].sum()  # without its own gaps
    excess_s = float(trajectory_duration_s - intervals_s.sum())
    return outage_s + excess_s if excess_s > threshold_s else outage_s
