"""Restart the mock gNB with four robots and an unknown UE, and measure how the bridge binds their new RNTIs.

PYTHONPATH=.:test/mocks python benchmarks/rebinding.py [--seeds 20] [--timing unknown] [--model site.model] [--cold]

Robots a and b move side by side until some time after the restart. Depending on the seed, the unknown UE moves at
random, stands still, or accompanies robot c. The modems reattach within 5 s, in any order. The bridge's and the
tracker's code run without ROS. Each tracker has a rough initial pose. With --cold it has none, and may still be
searching when the gNB stops. A site model must be of the simulator's default site; the restart then also changes the
RF chain phases.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice, repeat

import numpy as np
from oai_gnb import CELL_PARAMETERS, MockGnb, scale_to_int16
from threadpoolctl import threadpool_limits

from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.recording import Recording
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.locator import Locator
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.warm_up import warm_up_kernels
from nr_positioning.localization.filter.tracker import Tracker
from nr_positioning.simulation.route import Waypoint
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.sources.association.associator import RntiAssociator
from nr_positioning.sources.association.rnti_table import RntiTable, RrcConnection
from nr_positioning.sources.client import SourceClient
from nr_positioning.sources.oai import connection
from nr_positioning.sources.oai.cell import OaiCellConfig

ROBOT_IDS = ("a", "b", "c", "d")
UNKNOWN_UE_ID = "x"
UE_IDS = (*ROBOT_IDS, UNKNOWN_UE_ID)
RATE_HZ = 5
OUTAGE_START_S = 30
OUTAGE_END_S = 40
DURATION_S = 100
MAX_ATTACH_DELAY_S = 5.0
BINDING_TIMEOUT_S = 2.0
TARGET_BINDING_DELAY_S = 30
RNTI_COUNT = 0xFF00  # RNTIs, the gNB's temporary identifiers of UEs, are drawn from 1 to this
MAX_AZIMUTH_RAD = 0.85  # of the waypoints, from the gNB
DISTANCE_LIMITS_M = (4, 13)
SIDE_BY_SIDE_OFFSET_M = 1.2
SIDE_BY_SIDE_WAYPOINT_COUNT = 7
COMPANION_OFFSET_STD_M = 1
INITIAL_POSE_STD = np.array([0.5, 0.5, math.radians(15)])  # x, y and yaw, as RViz publishes on initialpose
WAIT_TIMEOUT_S = 60
POLL_PERIOD_S = 0.001


@dataclass
class TrialResult:
    """The outcome of one restart."""

    binding_delay_s: dict[str, float] = field(default_factory=dict)  # from the end of the outage, by bound robot
    wrong_binding_count: int = 0


def generate_random_waypoints(seed: int, route_index: int) -> Iterator[Waypoint]:
    """Yield waypoints in the gNB's sector without end. Equal `seed` and `route_index` give the same route."""
    rng = np.random.default_rng([seed, route_index])
    while True:
        azimuth_rad = rng.uniform(-MAX_AZIMUTH_RAD, MAX_AZIMUTH_RAD)
        distance_m = rng.uniform(*DISTANCE_LIMITS_M)
        yield Waypoint((distance_m * math.cos(azimuth_rad), distance_m * math.sin(azimuth_rad)))


def generate_side_by_side_waypoints(seed: int) -> Iterator[Waypoint]:
    """Yield robot b's route for `seed`: first beside robot a, then independent of it."""
    for waypoint in islice(generate_random_waypoints(seed, 0), SIDE_BY_SIDE_WAYPOINT_COUNT):
        yield Waypoint((waypoint.position_m[0], waypoint.position_m[1] + SIDE_BY_SIDE_OFFSET_M))
    yield from generate_random_waypoints(seed, 1)


def generate_unknown_ue_waypoints(seed: int) -> Iterator[Waypoint]:
    """Yield the unknown UE's route: random, stationary or near robot c's, for `seed` modulo 3."""
    random_waypoints = generate_random_waypoints(seed, 4)
    match seed % 3:
        case 0:
            yield from random_waypoints
        case 1:
            yield from repeat(Waypoint(next(random_waypoints).position_m, wait_s=DURATION_S))
        case 2:
            rng = np.random.default_rng([seed, 5])
            for waypoint in generate_random_waypoints(seed, 2):
                yield Waypoint(tuple(waypoint.position_m + rng.normal(0, COMPANION_OFFSET_STD_M, 2)))


def simulate_recordings(seed: int, timing: Timing, has_site_model: bool) -> dict[str, Recording]:
    """Simulate each UE's recording for `seed` and `timing`, in the default site if `has_site_model`."""
    scenario = Scenario(
        duration_s=DURATION_S,
        rate_hz=RATE_HZ,
        site_seed=0 if has_site_model else seed,
        timing=timing,
        restart_at_s=OUTAGE_START_S if has_site_model else None,
        restart_seed=seed,
    )
    routes = {
        "a": generate_random_waypoints(seed, 0),
        "b": generate_side_by_side_waypoints(seed),
        "c": generate_random_waypoints(seed, 2),
        "d": generate_random_waypoints(seed, 3),
        UNKNOWN_UE_ID: generate_unknown_ue_waypoints(seed),
    }
    return {
        ue_id: simulate_recording(replace(scenario, seed=len(routes) * seed + index), route)
        for index, (ue_id, route) in enumerate(routes.items())
    }


def wait_until(condition: Callable[[], object]) -> None:
    """Poll `condition` until it is true, or raise TimeoutError after WAIT_TIMEOUT_S."""
    deadline_s = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"the tracer client did not respond within {WAIT_TIMEOUT_S} s")
        time.sleep(POLL_PERIOD_S)


def receive_snapshots(client: SourceClient, count: int) -> tuple[list[Snapshot], list[tuple[RrcConnection, Snapshot]]]:
    """Wait until `client` has queued `count` snapshots, and remove them. Return the bound and the unbound ones."""
    wait_until(lambda: len(client.bound_snapshots) + len(client.unbound_snapshots) == count)
    bound_snapshots = [client.bound_snapshots.popleft() for _ in range(len(client.bound_snapshots))]
    unbound_snapshots = [client.unbound_snapshots.popleft() for _ in range(len(client.unbound_snapshots))]
    return bound_snapshots, unbound_snapshots


def connect_client(exit_stack: ExitStack, gnb: MockGnb, timing: Timing, rnti_table: RntiTable) -> SourceClient:
    """Connect a tracer client with `timing` and `rnti_table` to `gnb`, until `exit_stack` closes."""
    source = connection.create_oai_source("127.0.0.1", gnb.port, OaiCellConfig(**CELL_PARAMETERS, timing=timing))
    client = SourceClient(source, rnti_table, lambda: None)
    client.start()
    exit_stack.callback(client.close)
    wait_until(gnb.tracing_started.is_set)
    return client


def run_trial(seed: int, timing: Timing, model: Model, is_cold_start: bool) -> TrialResult:
    """Simulate the restart for `seed` with `timing` and `model`. With `is_cold_start`, trackers get no initial pose.

    Each step sends the attached UEs' CSI through the mock gNB and the tracer client. Snapshots with a bound RNTI go to
    their robot's tracker, and the others to the associator, which matches them with the trackers' poses once a second.
    The trial ends when all robots are bound again, or after DURATION_S.
    """
    recordings = simulate_recordings(seed, timing, has_site_model=bool(model.gnb_models))
    site = recordings["a"].site
    site = replace(site, fleet=dict.fromkeys(ROBOT_IDS, site.robot))
    rnti_table = RntiTable(BINDING_TIMEOUT_S)
    locator = Locator(model)
    associator = RntiAssociator(site, recordings["a"].gnb, Locator(model), rnti_table)
    trackers = {ue_id: Tracker(site, ue_id, model) for ue_id in ROBOT_IDS}
    odometry_poses = {ue_id: recording.odometry.pose for ue_id, recording in recordings.items() if recording.odometry}

    rng = np.random.default_rng(seed)
    initial_rntis = rng.choice(RNTI_COUNT, len(UE_IDS), replace=False) + 1
    rntis = dict(zip(UE_IDS, initial_rntis.tolist(), strict=True))
    attach_at_s = {ue_id: OUTAGE_END_S + rng.uniform(0, MAX_ATTACH_DELAY_S) for ue_id in UE_IDS}
    for ue_id, tracker in trackers.items():
        reference = recordings[ue_id].reference
        if reference and not is_cold_start:
            initial_pose = rng.normal(reference.pose[0], INITIAL_POSE_STD)
            tracker.set_initial_pose(PoseWithCovariance2D(initial_pose, np.diag(INITIAL_POSE_STD**2)))

    result = TrialResult()
    with ExitStack() as exit_stack:
        gnb = exit_stack.enter_context(closing(MockGnb()))
        client = connect_client(exit_stack, gnb, timing, rnti_table)
        for ue_id in ROBOT_IDS:
            rnti_table.bind_rnti(rntis[ue_id], ue_id)
        snapshot_streams = [recordings[ue_id].iterate_snapshots() for ue_id in UE_IDS]
        for step, snapshots in enumerate(zip(*snapshot_streams, strict=True)):
            now_s = step / RATE_HZ
            stamp_ns = snapshots[0].stamp_ns
            if now_s == OUTAGE_START_S:
                gnb.simulate_restart()
                wait_until(lambda: client.connection_count > 1)
                shift = 1 + seed % (len(UE_IDS) - 1)  # each UE gets another UE's previous RNTI
                rntis = dict(zip(UE_IDS, np.roll(initial_rntis, shift).tolist(), strict=True))

            attached_ids = [ue_id for ue_id in UE_IDS if now_s < OUTAGE_START_S or now_s >= attach_at_s[ue_id]]
            for ue_id in attached_ids:
                gnb.send_srs_occasion(scale_to_int16(snapshots[UE_IDS.index(ue_id)].csi), rntis[ue_id], stamp_ns)
            bound_snapshots, unbound_snapshots = receive_snapshots(client, len(attached_ids))

            for ue_id, tracker in trackers.items():
                tracker.add_odometry(stamp_ns, odometry_poses[ue_id][step])
            for fix in locator.locate_batch([site.configure_snapshot(snapshot) for snapshot in bound_snapshots]):
                trackers[fix.ue_id].add_fix(fix)
            for ue_id in associator.missing_ue_ids:
                tracker = trackers[ue_id]
                is_attached = now_s >= attach_at_s[ue_id]  # a robot's poses reach the bridge over its 5G link
                if is_attached and (estimate := tracker.estimate_pose(stamp_ns)):
                    associator.matcher.add_pose(ue_id, stamp_ns, tracker.frame, estimate.pose, estimate.covariance)
            associator.process_snapshots(unbound_snapshots)

            if step % RATE_HZ == 0:
                for rrc_connection, ue_id in associator.bind_matched_connections():
                    result.binding_delay_s[ue_id] = now_s - OUTAGE_END_S
                    if rrc_connection.rnti != rntis[ue_id]:
                        result.wrong_binding_count += 1
            if len(result.binding_delay_s) == len(ROBOT_IDS):
                break
    return result


def main() -> None:
    """Run one trial per seed, and print the binding delays."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20, help="number of trials")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--timing", type=Timing, choices=list(Timing), default=Timing.UNKNOWN)
    parser.add_argument("--model", help="path of a site model")
    parser.add_argument("--cold", action="store_true", help="start the trackers without an initial pose")
    arguments = parser.parse_args()
    threadpool_limits(1)
    # Time is simulated, so a busy machine must not be mistaken for a crashed gNB. mypy checks that the name exists.
    connection.IDLE_TIMEOUT_S = math.inf
    model = load_model(arguments.model)
    warm_up_kernels(model)

    delays_s = []  # [trials, robots]
    wrong_binding_count = 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        result = run_trial(seed, arguments.timing, model, arguments.cold)
        delays_s.append([result.binding_delay_s.get(ue_id, math.inf) for ue_id in ROBOT_IDS])
        wrong_binding_count += result.wrong_binding_count
        print(f"seed {seed}: bound after {delays_s[-1]} s, {result.wrong_binding_count} wrongly", flush=True)
    fleet_delay_s = np.max(delays_s, axis=1)
    on_time_count = np.count_nonzero(fleet_delay_s <= TARGET_BINDING_DELAY_S)
    print(f"median per robot: {np.median(delays_s)} s")
    print(f"all four: median {np.median(fleet_delay_s)} s, worst {fleet_delay_s.max()} s")
    print(f"all four within {TARGET_BINDING_DELAY_S} s: {on_time_count} of {arguments.seeds}")
    print(f"wrong bindings: {wrong_binding_count}")


if __name__ == "__main__":
    main()
