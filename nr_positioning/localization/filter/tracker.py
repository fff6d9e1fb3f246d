"""The tracker: fixes and odometry in, as they arrive, and the pose of the robot's base out."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import ConfigurationError
from nr_positioning.core.fix import Fix, Reason
from nr_positioning.core.gnb_faults import GNB_FAULT_REASONS
from nr_positioning.core.pose_buffer import POSE_BUFFER_DURATION_NS, OdometrySample, PoseBuffer
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.se2 import wrap_angle
from nr_positioning.core.site import Site
from nr_positioning.estimation.model.model import Model
from nr_positioning.localization.filter.clock_offset import TrackHistory
from nr_positioning.localization.filter.gaussian_mixture import CLOCK_SOURCE_NAME, ODOMETRY_SOURCE_NAME
from nr_positioning.localization.filter.gnb_slots import GnbSlots
from nr_positioning.localization.filter.localization_monitor import LocalizationMonitor
from nr_positioning.localization.filter.localizer import Localizer
from nr_positioning.localization.filter.map_staleness import MapStalenessDetector
from nr_positioning.localization.filter.observation_builder import ObservationBuilder, create_gnb_model
from nr_positioning.localization.filter.protection_level import compute_protection_level
from nr_positioning.localization.filter.standstill import StandstillMonitor
from nr_positioning.localization.filter.state_machine import State
from nr_positioning.localization.models.decorrelation import compute_decorrelation_distance
from nr_positioning.localization.models.measurement_model import (
    MIN_MEASUREMENT_PERIOD_NS,
    GnbMeasurementModel,
)
from nr_positioning.localization.models.odometry_model import ODOMETRY_BIAS_STD, OdometryBiasIndex, OdometryStep

MAX_PENDING_FIX_COUNT = 256  # fixes that wait for odometry; the oldest is dropped. Assumed.


@dataclass(frozen=True)
class TrackerParameters:
    """The parameters of time alignment and rate limiting."""

    # Without fixes, the filter stays at its stamp for this long, so that a late fix needs no step back. Assumed.
    fix_timeout_ns: int = 2_000_000_000
    # The minimum time between two used fixes of a gNB at a standstill, where they add less information. Assumed.
    stationary_period_ns: int = 3 * MIN_MEASUREMENT_PERIOD_NS
    # Up to this many gNBs are each used at the full rate. Measured: four lose no accuracy at half of it.
    full_rate_gnb_count: int = 2
    # The decorrelation distance of a gNB's first fix. Assumed: enough for its full weight in line of sight.
    first_fix_distance_m: float = 1.0
    # The longest time step of the localization monitor, so that an outage does not end an NLOS burst. Assumed.
    max_monitor_step_s: float = 1.0
    # The shortest interval of the zero-velocity update, which discards motion below the next two limits. Assumed.
    standstill_interval_ns: int = 1_000_000_000
    # The largest translation in that interval, on each axis, that counts as a standstill. Assumed.
    standstill_translation_m: float = 1e-3
    # The largest mean yaw rate that counts as gyro drift. Derived: three prior standard deviations of the gyro's bias.
    standstill_yaw_rate_rad_s: float = 3 * ODOMETRY_BIAS_STD[OdometryBiasIndex.GYRO_BIAS]
    # A rotation is real once it exceeds that drift by this much. Assumed: above the gyro's noise.
    standstill_rotation_rad: float = 0.02
    # A larger offset between the stamps of fixes and odometry is reported as a fault. Assumed: 0.3 m at walking speed.
    max_clock_offset_s: float = 0.3


TRACKER_PARAMETERS = TrackerParameters()


@dataclass(frozen=True, kw_only=True)
class TrackerStatus:
    """A snapshot of all that a tracker reports besides the pose."""

    state: State
    ue_id: str
    frame: str  # of the poses; empty until it is known
    gnb_poses: Mapping[str, tuple[float, float, float]]  # x, y and yaw in that frame
    localization_count: int  # transitions to LOCALIZED, at each of which the pose may jump
    used_fix_count: int
    rejected_fix_count: int  # outliers
    out_of_window_count: int  # fixes without odometry at their stamps
    odometry_reset_count: int
    odometry_stamp_ns: int | None  # of the latest accepted odometry
    mirror_probability: float  # that the array is mirrored; 0 without a filter
    clock_offset_s: float  # by which the fixes are stamped later than the odometry of the same instant
    has_unverified_initial_pose: bool
    odometry_noise_level: int | None  # the index into ODOMETRY_NOISE_LEVELS; None until the pose is verified
    protection_level_m: float  # of the pose at the latest odometry; infinite without a pose
    last_fix_age_s: float  # from the last accepted fix to the latest odometry; infinite before the first
    excluded_gnbs: Mapping[str, Reason]  # those that have reported a fault, and no valid fix since
    excluded_sources: Sequence[str]  # those that the others contradict, named as in `LocalizationStatus`
    stale_areas_m: Mapping[str, FloatArray]  # [areas, 2] by gNB, in its frame: the centres of its stale areas


class Tracker:
    """Tracks the robot `ue_id` causally: aligns its fixes with its odometry, and passes both to a `Localizer`.

    Poses are in the map if `site` has the pose of any gNB, and else in the frame of the first fix's gNB. The multipath
    maps of `model` are used for the fixes that this model computed.
    """

    def __init__(self, site: Site, ue_id: str = "", model: Model | None = None) -> None:
        self._ue_id = ue_id
        self.gnb_poses = {name: gnb.pose_in_map for name, gnb in site.gnbs.items() if gnb.pose_in_map is not None}
        self.frame = site.frames.map if self.gnb_poses else ""
        self.antenna_in_base = np.array(site.get_robot(ue_id).antenna_in_base)
        self._odometry_buffer = PoseBuffer()
        self._track_history = TrackHistory(self.antenna_in_base)
        self._out_of_window_count = 0
        self._site = site
        self._model = model
        self._localizer = Localizer()
        self._gnb_slots = GnbSlots()
        self._filter_sample = OdometrySample(0, np.zeros(3), 0.0)  # the odometry at the filter's stamp
        self._last_fix_samples: dict[str, OdometrySample] = {}  # the odometry at each gNB's last used fix
        self._observation_builders: dict[str, ObservationBuilder] = defaultdict(ObservationBuilder)  # by gNB
        self._standstill_monitors: dict[str, StandstillMonitor] = defaultdict(
            lambda: StandstillMonitor(self._odometry_buffer, self.antenna_in_base)
        )
        self._pending_fixes: deque[Fix] = deque(maxlen=MAX_PENDING_FIX_COUNT)  # newer than the odometry
        self._pending_initial_pose: PoseWithCovariance2D | None = None  # of the base
        self._last_accepted_fix_ns: int | None = None
        self._excluded_gnbs: dict[str, Reason] = {}

    @property
    def state(self) -> State:
        """The localization state."""
        return self._localizer.state

    @property
    def localization_monitor(self) -> LocalizationMonitor | None:
        """The monitor of the current filter, if there is one."""
        return self._localizer.monitor

    def get_status(self) -> TrackerStatus:
        """Return the current state, counters and diagnostics."""
        localizer = self._localizer
        monitor = localizer.monitor
        latest_sample = self._odometry_buffer.latest_sample
        last_fix_age_s = math.inf
        if latest_sample and self._last_accepted_fix_ns is not None:
            last_fix_age_s = (latest_sample.stamp_ns - self._last_accepted_fix_ns) / 1e9
        return TrackerStatus(
            state=localizer.state,
            ue_id=self._ue_id,
            frame=self.frame,
            gnb_poses=self.gnb_poses,
            localization_count=localizer.localization_count,
            used_fix_count=localizer.used_fix_count,
            rejected_fix_count=localizer.rejected_fix_count,
            out_of_window_count=self._out_of_window_count,
            odometry_reset_count=self._odometry_buffer.reset_count,
            odometry_stamp_ns=latest_sample.stamp_ns if latest_sample else None,
            mirror_probability=monitor.primary_filter.mirror_probability if monitor else 0.0,
            clock_offset_s=monitor.primary_filter.clock_offset_s if monitor else 0.0,
            has_unverified_initial_pose=monitor is not None and monitor.has_unverified_initial_pose,
            odometry_noise_level=(
                monitor.primary_filter.odometry_noise_level if monitor and monitor.is_verified else None
            ),
            protection_level_m=compute_protection_level(
                self.estimate_pose(latest_sample.stamp_ns) if latest_sample else None
            ),
            last_fix_age_s=last_fix_age_s,
            excluded_gnbs=dict(self._excluded_gnbs),
            excluded_sources=self._get_excluded_sources(),
            stale_areas_m={
                gnb: builder.staleness_detector.stale_area_centres_m
                for gnb, builder in self._observation_builders.items()
                if builder.staleness_detector.has_stale_areas
            },
        )

    def restart_search(self) -> None:
        """Discard the pose and any initial pose, and search for the robot anywhere."""
        self._localizer.restart_search()
        self._pending_initial_pose = None
        self._last_accepted_fix_ns = None

    def replace_model(self, model: Model) -> None:
        """Use the multipath maps of `model` for all further fixes that it computed. The pose is kept."""
        self._model = model
        for builder in self._observation_builders.values():
            builder.staleness_detector = MapStalenessDetector()

    def set_initial_pose(self, base_pose: PoseWithCovariance2D) -> None:
        """Restart from `base_pose` at the next odometry. It remains a hypothesis until fixes have verified it."""
        self._pending_initial_pose = base_pose

    def add_odometry(self, stamp_ns: int, pose: FloatArray) -> bool:
        """Add the base's `pose` [3] in the odometry frame at `stamp_ns`, and return whether that stamp was accepted.

        If time goes back and `pose` jumps too, as when a bag loops, the search restarts. If only the clock has stepped
        back, tracking continues.
        """
        previous_sample = self._odometry_buffer.latest_sample
        previous_reset_count = self._odometry_buffer.reset_count
        has_time_gone_back = self._odometry_buffer.add_pose(stamp_ns, pose)
        latest_sample = self._odometry_buffer.latest_sample
        assert latest_sample is not None
        if has_time_gone_back and previous_sample:
            self._shift_stamps(latest_sample.stamp_ns - previous_sample.stamp_ns)
            if self._odometry_buffer.reset_count > previous_reset_count:
                self._localizer.restart_search()
                self._last_accepted_fix_ns = None

        if self._pending_initial_pose:
            self._localizer.set_initial_pose(self._pending_initial_pose.apply_lever_arm(self.antenna_in_base))
            self._pending_initial_pose = None
            self._filter_sample = latest_sample
        elif latest_sample.stamp_ns - self._filter_sample.stamp_ns > TRACKER_PARAMETERS.fix_timeout_ns:
            self._predict_to_sample(latest_sample)
            self._localizer.handle_fix_timeout()

        for _ in range(len(self._pending_fixes)):
            self._process_fix(self._pending_fixes.popleft())
        return latest_sample is not previous_sample

    def add_fix(self, fix: Fix) -> None:
        """Add a `fix` of this robot, in any order. Of an invalid fix only the reflections are used.

        Raise `Refusal` if the site lacks the heights or the gNB pose that the fix needs.
        """
        if fix.reason is Reason.EXCLUDED_GNB:  # training has not fitted its pose, so the site may lack that
            self._excluded_gnbs[fix.gnb] = fix.reason
            return
        GnbMeasurementModel.from_site(self._site, fix)  # raises now, even if the fix would be queued or dropped
        if not self.frame:
            self.frame = fix.gnb
            self.gnb_poses = {fix.gnb: (0.0, 0.0, 0.0)}
        if fix.gnb not in self.gnb_poses:
            raise ConfigurationError(
                f"several gNBs need each one's pose in the map: give pose_in_map of {fix.gnb!r} in the site file"
            )
        if fix.reason is None:
            self._excluded_gnbs.pop(fix.gnb, None)
        elif fix.reason in GNB_FAULT_REASONS:
            self._excluded_gnbs[fix.gnb] = fix.reason
            self._localizer.handle_gnb_fault(fix.gnb)
        if fix.has_angle and (fix.valid or fix.paths):
            self._process_fix(fix)

    def estimate_pose(self, stamp_ns: int) -> PoseWithCovariance2D | None:
        """Return the base's pose at `stamp_ns`, or None unless the robot is localized and has odometry at that stamp.

        The covariance includes that of the nearest used gNB's pose in the map. That error moves the whole
        trajectory, so it does not affect the state.
        """
        estimate = self.estimate_relative_pose(stamp_ns)
        gnbs = [self._site.get_gnb(name) for name in self._get_used_gnbs()]
        if estimate is None or not gnbs or self.frame != self._site.frames.map:
            return estimate
        position_m = estimate.pose[:2]
        nearest_gnb = min(gnbs, key=lambda gnb: math.dist(position_m, np.array(gnb.pose_in_map)[:2]))
        return replace(estimate, covariance=estimate.covariance + nearest_gnb.compute_pose_covariance(position_m))

    def estimate_relative_pose(self, stamp_ns: int) -> PoseWithCovariance2D | None:
        """Return `estimate_pose` at `stamp_ns` with its covariance relative to the gNBs, instead of to the map.

        The covariance includes the errors that no fix can reduce, for the gNB where that is smallest.
        """
        monitor = self._localizer.monitor
        sample = self._odometry_buffer.interpolate_sample(stamp_ns)
        if monitor is None or self.state is not State.LOCALIZED or sample is None:
            return None
        antenna = monitor.estimate_pose(None if sample is self._filter_sample else self._compute_step(sample))

        position_m = antenna.pose[:2]
        covariance = antenna.covariance.copy()
        irreducible_covariances = [
            self._observation_builders[gnb].compute_irreducible_covariance(position_m, covariance[:2, :2])
            for gnb in self._get_used_gnbs()
        ]
        if irreducible_covariances:
            covariance[:2, :2] += min(irreducible_covariances, key=np.trace)
        pose = np.concatenate([position_m, wrap_angle(antenna.pose[2:])])
        return PoseWithCovariance2D(pose, covariance).apply_lever_arm(-self.antenna_in_base)

    def estimate_latest_pose(self) -> PoseWithCovariance2D | None:
        """Return an initial pose that still waits for odometry, or else `estimate_pose` at the latest odometry."""
        if self._pending_initial_pose:
            return self._pending_initial_pose
        latest_sample = self._odometry_buffer.latest_sample
        return self.estimate_pose(latest_sample.stamp_ns) if latest_sample else None

    def _get_used_gnbs(self) -> list[str]:
        """Return the gNBs whose fixes the filter has used, or for a new initial pose all that have been received."""
        monitor = self._localizer.monitor
        return (monitor.primary_filter.gnbs if monitor else []) or list(self._observation_builders)

    def _get_excluded_sources(self) -> list[str]:
        """Return the sorted names of the sources that the filter, a standstill or the clock offset shows faulty."""
        monitor = self._localizer.monitor
        names = set(monitor.primary_filter.excluded_sources if monitor else ())
        if any(standstill_monitor.has_alarm for standstill_monitor in self._standstill_monitors.values()):
            names.add(ODOMETRY_SOURCE_NAME)
        if monitor and abs(monitor.primary_filter.clock_offset_s) > TRACKER_PARAMETERS.max_clock_offset_s:
            names.add(CLOCK_SOURCE_NAME)
        return sorted(names)

    def _shift_stamps(self, clock_step_ns: int) -> None:
        """Add `clock_step_ns` to the stamps of the filter and of its last fix, and restart the gNBs' rate limits."""
        self._filter_sample = replace(self._filter_sample, stamp_ns=self._filter_sample.stamp_ns + clock_step_ns)
        if self._last_accepted_fix_ns is not None:
            self._last_accepted_fix_ns += clock_step_ns
        self._last_fix_samples.clear()
        self._track_history = TrackHistory(self.antenna_in_base)
        self._gnb_slots.shift_stamps(clock_step_ns)

    def _process_fix(self, fix: Fix) -> None:
        """Queue `fix` if it is newer than the odometry, or else use it, subject to the rate limit and the gNB slots."""
        latest_sample = self._odometry_buffer.latest_sample
        if latest_sample is None or 0 < fix.stamp_ns - latest_sample.stamp_ns < POSE_BUFFER_DURATION_NS:
            self._pending_fixes.append(fix)
            return
        sample = self._odometry_buffer.interpolate_sample(fix.stamp_ns)
        if sample is None:
            self._out_of_window_count += 1
            return
        self._test_standstill(fix, sample)
        previous_sample = self._last_fix_samples.get(fix.gnb)
        active_gnb_count = self._gnb_slots.count_active_gnbs(fix.stamp_ns)
        if previous_sample and not _has_measurement_period_elapsed(previous_sample, sample, active_gnb_count):
            return
        has_slot = self._gnb_slots.acquire_slot(fix.gnb, fix.stamp_ns)
        if not has_slot:
            return

        if previous_sample:
            elapsed_s = (sample.stamp_ns - previous_sample.stamp_ns) / 1e9
            travel_m = sample.distance_travelled_m - previous_sample.distance_travelled_m
            distance_m = float(compute_decorrelation_distance(travel_m, elapsed_s))
        else:
            elapsed_s = 0.0
            travel_m = 0.0
            distance_m = TRACKER_PARAMETERS.first_fix_distance_m
        self._last_fix_samples[fix.gnb] = sample
        self._update_localizer(fix, sample, travel_m, distance_m, elapsed_s)

    def _update_localizer(
        self, fix: Fix, sample: OdometrySample, travel_m: float, distance_m: float, elapsed_s: float
    ) -> None:
        """Move the filter to the odometry `sample`, and update it with `fix`.

        Since that gNB's previous fix, `elapsed_s` have passed, the robot has driven `travel_m`, and the decorrelation
        distance is `distance_m`.
        """
        builder = self._observation_builders[fix.gnb]
        has_other_gnbs = len(self._observation_builders) > 1
        gnb_model = create_gnb_model(fix, self._site, self.gnb_poses, self._model, has_other_gnbs)
        track_m = self._track_history.add_sample(sample)
        observation = builder.build_observation(fix, gnb_model, travel_m, distance_m, self._gnb_slots.gnbs, track_m)
        self._predict_to_sample(sample)
        if monitor := self._localizer.monitor:
            observation = builder.apply_staleness_test(observation, monitor.primary_filter, travel_m)

        previous_used_count = self._localizer.used_fix_count
        self._localizer.update(observation, distance_m, min(elapsed_s, TRACKER_PARAMETERS.max_monitor_step_s))
        if self._localizer.used_fix_count > previous_used_count:
            self._last_accepted_fix_ns = fix.stamp_ns
        monitor = self._localizer.monitor
        if monitor and monitor.primary_filter.scale_evidence:
            builder.error_scale.update_scale(monitor.primary_filter.scale_evidence, travel_m)

    def _test_standstill(self, fix: Fix, sample: OdometrySample) -> None:
        """Add the motion up to the odometry `sample` that the reflections of `fix` contradict to the pose's error."""
        if fix.paths and fix.paths.coherent_interval:
            monitor = self._standstill_monitors[fix.gnb]
            error_m = monitor.add_interval(fix.paths.coherent_interval, fix.stamp_ns, sample.pose)
            if error_m is not None:
                self._localizer.predict(OdometryStep.from_position_error(error_m))

    def _predict_to_sample(self, sample: OdometrySample) -> None:
        """Move the filter to the odometry `sample`, which is backwards in time for a late fix.

        At a standstill the motion accumulates. After `standstill_interval_ns`, it is discarded as soon as a gyro's
        drift explains its rotation: a zero-velocity update. A slow turn is never explained, and is applied as a whole.
        """
        parameters = TRACKER_PARAMETERS
        x_change_m, y_change_m, yaw_change_rad = abs(sample.pose - self._filter_sample.pose)
        elapsed_ns = abs(sample.stamp_ns - self._filter_sample.stamp_ns)
        unexplained_rotation_rad = yaw_change_rad - parameters.standstill_yaw_rate_rad_s * elapsed_ns / 1e9
        is_stationary = (
            max(x_change_m, y_change_m) < parameters.standstill_translation_m
            and unexplained_rotation_rad < parameters.standstill_rotation_rad
            and sample.gap_variance == self._filter_sample.gap_variance
        )
        if not is_stationary:
            self._localizer.predict(self._compute_step(sample))
            self._filter_sample = sample
        elif elapsed_ns > parameters.standstill_interval_ns and unexplained_rotation_rad < 0:
            self._filter_sample = sample

    def _compute_step(self, end_sample: OdometrySample) -> OdometryStep:
        """Return the antenna's motion from the filter's stamp to `end_sample`."""
        start_sample = self._filter_sample
        elapsed_s = (end_sample.stamp_ns - start_sample.stamp_ns) / 1e9
        gap_variance = abs(end_sample.gap_variance - start_sample.gap_variance)
        return OdometryStep.from_poses(
            start_sample.pose, end_sample.pose, elapsed_s, gap_variance, self.antenna_in_base
        )


def _has_measurement_period_elapsed(previous_sample: OdometrySample, sample: OdometrySample, gnb_count: int) -> bool:
    """Return whether a gNB whose last used fix was at `previous_sample` may contribute another at `sample`.

    If `gnb_count` exceeds `full_rate_gnb_count`, the gNBs share the rate of that many, which bounds the CPU load.
    """
    if sample.distance_travelled_m == previous_sample.distance_travelled_m:
        period_ns: float = TRACKER_PARAMETERS.stationary_period_ns
    else:
        period_ns = MIN_MEASUREMENT_PERIOD_NS * max(gnb_count / TRACKER_PARAMETERS.full_rate_gnb_count, 1)
    return sample.stamp_ns - previous_sample.stamp_ns >= period_ns
