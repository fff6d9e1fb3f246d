"""Simulated recordings of a robot that moves through a building with one or more gNBs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import compress

import numpy as np

from nr_positioning.core.array_types import BoolArray, ComplexArray, FloatArray, IntArray
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.core.recording import Recording
from nr_positioning.core.se2 import compose_poses, invert_pose, transform_points
from nr_positioning.core.site import Frames, Gnb, Robot, Site
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.core.trajectory import Trajectory
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.environments import EnvironmentLayout, build_layout
from nr_positioning.simulation.fault_injection import InjectedFault
from nr_positioning.simulation.handover import compute_link_loss_db, select_serving_cells
from nr_positioning.simulation.rays import Rays, add_noise, draw_diffuse_rays, rotate_about_z
from nr_positioning.simulation.route import Waypoint, follow_waypoints, simulate_odometry
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.ue_timing import simulate_timing_offset_s

DEFAULT_GNB_IN_MAP = (2.0, 1.0, 0.5)  # x and y in metres, and the yaw in radians. Assumed.
BATCH_SIZE = 4  # Snapshots that are synthesized at once. Assumed: few, so that the live simulator never stalls.


@dataclass(frozen=True)
class SimulatorParameters:
    """The properties of a simulated recording that `Scenario` does not set."""

    # Assumed: limit of the RF chain delays in units of 1 / bandwidth, for a typical gNB and not pretraining's worst.
    max_chain_delay_bins: float = 0.05
    # Assumed: power of the diffuse rays relative to the traced rays, and their spreads.
    diffuse_power_db: float = -14.0
    diffuse_delay_spread_s: float = 25e-9
    diffuse_angular_spread_rad: float = 1.0
    # Assumed: the range at which dense multipath, whose power is the same everywhere, equals the direct path.
    reverberation_distance_m: float = 10.0
    # Assumed: the SNR outside coverage, far too low for a fix.
    outage_snr_db: float = -60
    # Assumed: a kidnapped robot continues this much further along its route.
    kidnapping_skip_s: float = 20.0


PARAMETERS = SimulatorParameters()


class _RandomStream(IntEnum):
    """The second word of a generator's seed, so that equal seeds give independent streams."""

    SITE = 0
    ODOMETRY_AND_TIMING = 1
    RESTART = 2
    CHANNEL = 3
    ROUTE = 4
    DENSE_MULTIPATH = 5
    MOVED_SCATTERERS = 6


def simulate_recording(scenario: Scenario, route: Iterator[Waypoint] | None = None) -> Recording:
    """Simulate the recording of the first gNB of `scenario`. See `simulate_gnb_recordings` for `route`."""
    return simulate_gnb_recordings(scenario, route)[0]


def simulate_gnb_recordings(scenario: Scenario, route: Iterator[Waypoint] | None = None) -> list[Recording]:
    """Simulate one recording for each gNB of `scenario`. `route` replaces the environment's own waypoints.

    The injected fault, the restart and the delay and clock offsets affect only the first gNB. The snapshots are
    synthesized while they are read, and are the same on every pass. With handovers, a gNB that never serves the UE
    has no recording.
    """
    site_rng = np.random.default_rng([scenario.site_seed, _RandomStream.SITE])
    rng = np.random.default_rng([scenario.seed, _RandomStream.ODOMETRY_AND_TIMING])
    move_rng = np.random.default_rng([scenario.site_seed, _RandomStream.MOVED_SCATTERERS])
    layout = build_layout(scenario.hall, site_rng).move_scatterers(move_rng, scenario.moved_fraction)
    if scenario.has_dense_multipath:
        layout = layout.add_dense_multipath(np.random.default_rng([scenario.site_seed, _RandomStream.DENSE_MULTIPATH]))
    origin_in_map = np.array(layout.origin_in_map or DEFAULT_GNB_IN_MAP)
    time_s = np.arange(round(scenario.duration_s * scenario.rate_hz)) / scenario.rate_hz
    stamp_ns = scenario.start_ns + np.rint(time_s * 1e9).astype(np.int64)
    if route is None:
        route = layout.generate_waypoints(np.random.default_rng([scenario.seed, _RandomStream.ROUTE]), scenario.radio)
    base_poses, odometry_poses = _simulate_motion(scenario, route, rng, time_s)
    antenna_xy_m = transform_points(base_poses, np.array(scenario.antenna_in_base))
    antenna_z_m = np.full(len(time_s), scenario.antenna_height_m - layout.gnb_height_m)

    gnb_poses = layout.gnbs or {scenario.gnb: (0.0, 0.0, 0.0)}
    uplinks = []
    gnbs = {}
    for gnb_index, (gnb_name, gnb_pose) in enumerate(gnb_poses.items()):
        gnb_scenario = scenario if gnb_index == 0 else _remove_gnb_faults(scenario)
        gnb_xy_m = np.array(gnb_pose[:2])
        ue_m = np.column_stack([antenna_xy_m - gnb_xy_m, antenna_z_m])
        flight_time_s = np.linalg.norm(ue_m, axis=1) / SPEED_OF_LIGHT_M_PER_S
        timing_offset_s = simulate_timing_offset_s(rng, scenario.timing, scenario.radio, time_s, flight_time_s)
        uplinks.append(
            _Uplink(
                scenario=gnb_scenario,
                gnb_name=gnb_name,
                gnb_index=gnb_index,
                layout=layout.shift_origin(gnb_xy_m),
                gnb_yaw_rad=gnb_pose[2],
                array_errors=_draw_typical_array_errors(site_rng, scenario.radio),
                ue_m=ue_m,
                added_delay_s=timing_offset_s + gnb_scenario.delay_offset_s,
                time_s=time_s,
                stamp_ns=stamp_ns,
            )
        )
        gnb_in_map = compose_poses(origin_in_map, np.array(gnb_pose))
        gnbs[gnb_name] = _build_gnb_configuration(gnb_scenario, layout.gnb_height_m, gnb_in_map)

    site = Site(gnbs, Robot(scenario.antenna_height_m, scenario.antenna_in_base))
    odometry = Trajectory(stamp_ns, odometry_poses, Frames().odom)
    reference = Trajectory(stamp_ns, compose_poses(origin_in_map, base_poses), Frames().map)
    is_served = np.ones((len(uplinks), len(time_s)), bool)
    if scenario.handover:
        is_served = select_serving_cells(time_s, np.array([uplink.compute_loss_db() for uplink in uplinks]))
    return [
        Recording(
            partial(uplink.generate_snapshots, mask),
            int(mask.sum()),
            site,
            uplink.gnb_name,
            scenario.ue_id,
            odometry,
            reference,
        )
        for uplink, mask in zip(uplinks, is_served, strict=True)
        if mask.any()
    ]


@dataclass(frozen=True, eq=False)
class _Uplink:
    """The link from the robot to one gNB. `layout` and `ue_m` are relative to it, along the building's axes."""

    scenario: Scenario
    gnb_name: str
    gnb_index: int
    layout: EnvironmentLayout
    gnb_yaw_rad: float  # of the boresight, from the building's x axis
    array_errors: ArrayErrors
    ue_m: FloatArray  # [snapshots, 3]
    added_delay_s: FloatArray  # [snapshots] the measured delay in excess of the time of flight
    time_s: FloatArray  # [snapshots] since the start
    stamp_ns: IntArray  # [snapshots] on the robot's clock

    def compute_loss_db(self) -> FloatArray:
        """Compute the loss [snapshots] by which the UE selects its serving cell."""
        return compute_link_loss_db(self.ue_m, self.gnb_yaw_rad, self.layout.compute_blockage_loss_db(self.ue_m))

    def generate_snapshots(self, is_served: BoolArray) -> Iterator[Snapshot]:
        """Yield the snapshots where `is_served` [snapshots], on the gNB's clock. Each call yields the same ones."""
        scenario = self.scenario
        rng = np.random.default_rng([scenario.seed, _RandomStream.CHANNEL, self.gnb_index])
        restart_rng = np.random.default_rng([scenario.restart_seed, _RandomStream.RESTART])
        restart_phasor = compute_phasor(restart_rng.uniform(0, 2 * np.pi, scenario.radio.shape[0]))
        clock_offset_ns = round(scenario.clock_offset_s * 1e9)
        for start_index in range(0, len(self.time_s), BATCH_SIZE):
            batch = slice(start_index, start_index + BATCH_SIZE)
            if not is_served[batch].any():
                continue
            batch_csi = self._synthesize_csi(rng, batch)
            batch_csi[_has_occurred(scenario.restart_at_s, self.time_s[batch])] *= restart_phasor[:, None]
            for stamp_ns, csi in compress(zip(self.stamp_ns[batch].tolist(), batch_csi, strict=True), is_served[batch]):
                gnb_stamp_ns = stamp_ns - clock_offset_ns
                yield Snapshot(gnb_stamp_ns, csi, scenario.radio, scenario.timing, scenario.ue_id, self.gnb_name)

    def _synthesize_csi(self, rng: np.random.Generator, batch: slice) -> ComplexArray:
        """Synthesize the CSI [snapshots, antennas, tones] of `batch`, with noise and the injected fault."""
        scenario = self.scenario
        fault = scenario.injected_fault
        ue_m = self.ue_m[batch]
        fault_elapsed_s = self.time_s[batch] - scenario.fault_at_s
        blockage_loss_db = self.layout.compute_blockage_loss_db(ue_m) + fault.compute_blockage_loss_db(fault_elapsed_s)
        rays = self.layout.room.trace_rays(rng, ue_m, blockage_loss_db, scenario.radio.wavelength_m)
        rays = _add_diffuse_rays(rng, rays)
        if self.layout.dense_multipath:
            dense_power = np.full(len(ue_m), PARAMETERS.reverberation_distance_m**-2)
            rays += self.layout.dense_multipath.trace_rays(ue_m, dense_power, scenario.radio.wavelength_m)
        rays = fault.apply_to_rays(rays, fault_elapsed_s)
        array_axes = rotate_about_z(Mounting(0, scenario.tilt_rad, scenario.roll_rad).axes, self.gnb_yaw_rad)
        rays = rays.transform_to_array_frame(array_axes).add_delay(self.added_delay_s[batch])

        is_outside_coverage = ue_m[:, 1] > self.layout.max_covered_y_m
        snr_db = np.where(is_outside_coverage, PARAMETERS.outage_snr_db, rng.uniform(*scenario.snr_db, len(ue_m)))
        csi = add_noise(rng, rays.compute_csi(scenario.radio, self.array_errors), snr_db)
        return fault.apply_to_csi(csi, scenario.radio, fault_elapsed_s, rng)


def _add_diffuse_rays(rng: np.random.Generator, rays: Rays) -> Rays:
    """Append diffuse scattering to `rays`, whose first ray is the direct path."""
    snapshot_count = len(rays.gain)
    return rays + draw_diffuse_rays(
        rng,
        power=rays.total_power * 10 ** (PARAMETERS.diffuse_power_db / 10),
        delay_s=rays.delay_s[:, 0],
        direction=rays.direction[:, 0],
        delay_spread_s=np.full(snapshot_count, PARAMETERS.diffuse_delay_spread_s),
        angular_spread_rad=np.full(snapshot_count, PARAMETERS.diffuse_angular_spread_rad),
    )


def _remove_gnb_faults(scenario: Scenario) -> Scenario:
    return replace(
        scenario, injected_fault=InjectedFault.NONE, restart_at_s=None, delay_offset_s=0.0, clock_offset_s=0.0
    )


def _draw_typical_array_errors(rng: np.random.Generator, radio: Radio) -> ArrayErrors:
    """Draw the errors of one array of `radio` at severity 1, without extreme RF chain delays."""
    errors = ArrayErrors.draw_random(rng, radio, np.ones(1))
    limit_bins = PARAMETERS.max_chain_delay_bins
    return replace(errors, chain_delay_bins=errors.chain_delay_bins.clip(-limit_bins, limit_bins))


def _build_gnb_configuration(scenario: Scenario, height_m: float, pose_in_map: FloatArray) -> Gnb:
    """Build the site file's entry for a gNB at `height_m` and `pose_in_map` [3].

    It states the delay offset only if `scenario` has round-trip timing and adds no offset.
    """
    x_m, y_m, yaw_rad = pose_in_map.tolist()
    is_delay_offset_known = scenario.timing is Timing.ROUND_TRIP and scenario.delay_offset_s == 0
    return Gnb(
        height_m=height_m,
        tilt_rad=scenario.tilt_rad,
        roll_rad=scenario.roll_rad,
        pose_in_map=(x_m, y_m, yaw_rad),
        delay_offset_s=0.0 if is_delay_offset_known else None,
        is_calibrated=True,
    )


def _simulate_motion(
    scenario: Scenario, route: Iterator[Waypoint], rng: np.random.Generator, time_s: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the true poses of the base along `route` at `time_s`, and its odometry. Both are [snapshots, 3].

    The robot parks, is kidnapped and resets its odometry at the times in `scenario`.
    """
    route_time_s = time_s if scenario.park_at_s is None else np.minimum(time_s, scenario.park_at_s)
    # `route` can be consumed only once, so one call evaluates it both without and with the kidnapping's skip.
    query_time_s = np.concatenate([route_time_s, route_time_s + PARAMETERS.kidnapping_skip_s])
    route_poses, skipped_poses = np.split(follow_waypoints(route, query_time_s), 2)
    is_kidnapped = _has_occurred(scenario.carry_at_s, time_s)
    true_poses = np.where(is_kidnapped[:, None], skipped_poses, route_poses)

    wheel_poses = route_poses  # the motion that the wheels measure, which has no jump
    if is_kidnapped.any():
        kidnapping_index = is_kidnapped.argmax()
        inverse_jump = compose_poses(route_poses[kidnapping_index], invert_pose(skipped_poses[kidnapping_index]))
        wheel_poses = np.where(is_kidnapped[:, None], compose_poses(inverse_jump, skipped_poses), route_poses)

    odometry_poses = simulate_odometry(rng, time_s, wheel_poses)
    is_reset = _has_occurred(scenario.odometry_reset_at_s, time_s)
    pose_at_reset = odometry_poses[is_reset.argmax()]  # becomes the origin of the odometry
    odometry_poses[is_reset] = compose_poses(invert_pose(pose_at_reset), odometry_poses[is_reset])
    return true_poses, odometry_poses


def _has_occurred(event_time_s: float | None, time_s: FloatArray) -> BoolArray:
    """Return whether each of `time_s` is at or after `event_time_s`, where None means never."""
    return time_s >= (np.inf if event_time_s is None else event_time_s)
