"""The base_pose node with robot_localization's real ekf_node. Skipped where that is not installed."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
from ament_index_python import get_packages_with_prefixes
from positioned_fixes import generate_positioned_fixes
from simulated_scenario import SimulatedScenario, compute_array_bias

from benchmarks.fusion import CHI2_95, CHI2_99, compute_position_errors
from benchmarks.fusion_harness import (
    FusionHarness,
    create_fix_events,
    create_initial_pose_event,
    create_odometry_events,
)
from nr_positioning.core.se2 import compose_poses
from nr_positioning.site_file import dump_site

pytestmark = pytest.mark.skipif(
    "robot_localization" not in get_packages_with_prefixes(), reason="robot_localization is not installed"
)
SECOND_NS = 10**9
CLOCK_PERIOD_NS = SECOND_NS // 10


@pytest.fixture
def start_harness(tmp_path, monkeypatch):
    """Provide a function that starts a FusionHarness for a scenario's site. The harness ends with the test."""
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))
    with ExitStack() as stack:

        def enter_harness(scenario, use_tracker=False):
            site_path = tmp_path / "site.yaml"
            site_path.write_text(dump_site(scenario.site))
            return stack.enter_context(FusionHarness(site_path, use_tracker))

        yield enter_harness


def create_base_events(scenario):
    """Create the odometry events of `scenario`, and an initial pose at its true start."""
    events = create_odometry_events(scenario.odometry)
    return [*events, create_initial_pose_event(events[0].arrival_ns, scenario.reference.pose[0])]


def assert_accurate_and_consistent(outputs, scenario, max_p90_m, output_count):
    """Assert that the last `output_count` outputs meet `max_p90_m`, and that 85 % lie in their 95 % ellipse."""
    errors_m, nees = compute_position_errors(outputs[-output_count:], scenario.reference)
    assert len(errors_m) > 0.8 * output_count
    assert np.quantile(errors_m, 0.9) < max_p90_m
    assert np.mean(nees <= CHI2_95) >= 0.85


@pytest.mark.parametrize("rate_hz", [10, 100])
def test_fusion_is_consistent_and_more_accurate_than_fixes(start_harness, rate_hz):
    scenario = SimulatedScenario.from_simulation(20, rate_hz=rate_hz).replace_gnb(tilt_rad=0.3, roll_rad=-0.2)
    fixes = generate_positioned_fixes(scenario, outlier_probability=0.02)
    fix_positions_m = np.array([fix.position_m[:2] for fix in fixes])
    fix_errors_m = np.linalg.norm(fix_positions_m - scenario.compute_true_positions(), axis=1)
    events = create_base_events(scenario) + create_fix_events(fixes)

    outputs = start_harness(scenario).replay_events(events, CLOCK_PERIOD_NS)

    assert_accurate_and_consistent(outputs, scenario, np.quantile(fix_errors_m, 0.9), output_count=150)


def test_stationary_robot_stays_consistent_with_biased_bearings(start_harness):
    scenario = SimulatedScenario.from_simulation(310, rate_hz=1, park_at_s=10)
    fixes = generate_positioned_fixes(scenario, has_range=False, bias_function=compute_array_bias)
    events = create_base_events(scenario) + create_fix_events(fixes)

    outputs = start_harness(scenario).replay_events(events, SECOND_NS)

    assert len(outputs) > 300
    _, nees = compute_position_errors(outputs[-300:], scenario.reference)
    assert nees.max() < CHI2_99


def test_bearings_of_two_gnbs_are_triangulated_despite_latency(start_harness):
    scenario = SimulatedScenario.from_simulation(12, park_at_s=0).replace_gnb("side", pose_in_map=(9.0, -3.0, 2.0))
    delayed_fixes = generate_positioned_fixes(scenario, has_range=False, gnb="side", seed=1)
    events = create_odometry_events(scenario.odometry)
    events += create_fix_events(generate_positioned_fixes(scenario, has_range=False))
    events += create_fix_events(delayed_fixes, latency_ns=4 * SECOND_NS // 10)
    events.append(create_initial_pose_event(events[0].arrival_ns, scenario.reference.pose[0] + [0.7, 0.4, 0]))

    outputs = start_harness(scenario).replay_events(events, CLOCK_PERIOD_NS)

    assert_accurate_and_consistent(outputs, scenario, max_p90_m=0.3, output_count=60)


def test_fast_in_place_rotations_are_tracked_without_fixes(start_harness):
    base_scenario = SimulatedScenario.from_simulation(12)
    increments = np.tile([0.1, 0, 0], (119, 1))
    increments[np.r_[20:35, 70:85]] = (0, 0, 0.15)
    poses = list(accumulate(increments, compose_poses, initial=base_scenario.reference.pose[0]))
    trajectory = replace(base_scenario.odometry, pose=np.array(poses))
    scenario = SimulatedScenario(base_scenario.site, trajectory, trajectory)

    outputs = start_harness(scenario).replay_events(create_base_events(scenario), CLOCK_PERIOD_NS)

    errors_m, _ = compute_position_errors(outputs, trajectory)
    assert errors_m.max() < 0.3


def test_invalid_stamps_do_not_block_later_inputs(start_harness):
    scenario = SimulatedScenario.from_simulation(15)
    events = create_base_events(scenario) + create_fix_events(generate_positioned_fixes(scenario))
    stamp_errors_s = (10**6, -(10**6), 2)
    for index, event in enumerate(events):
        if index % 7 == 3 or event.topic == "initialpose":
            getattr(event.message, "fix", event.message).header.stamp.sec += stamp_errors_s[index % 3]
    duplicate_events = events[160:200]

    outputs = start_harness(scenario).replay_events(events + duplicate_events, CLOCK_PERIOD_NS)

    assert_accurate_and_consistent(outputs, scenario, max_p90_m=0.3, output_count=60)
    assert outputs[-1].position_std_m < 0.2


def test_tracker_restarts_filter_after_clock_rewind_and_kidnapping(start_harness):
    nominal_scenario = SimulatedScenario.from_simulation(12, seed=1)
    kidnapped_scenario = SimulatedScenario.from_simulation(32, seed=1, carry_at_s=10)
    harness = start_harness(nominal_scenario, use_tracker=True)

    for scenario in (nominal_scenario, kidnapped_scenario):
        events = create_odometry_events(scenario.odometry) + create_fix_events(generate_positioned_fixes(scenario))
        outputs = harness.replay_events(events, CLOCK_PERIOD_NS)

        (initial_error_m,), _ = compute_position_errors(outputs[:1], scenario.reference)
        assert initial_error_m < 0.5
        assert_accurate_and_consistent(outputs, scenario, max_p90_m=0.3, output_count=40)


@pytest.mark.parametrize("position_std_m", [0.0, 1.0])
def test_filter_has_accuracy_and_covariance_of_tracker(start_harness, position_std_m):
    scenario = SimulatedScenario.from_simulation(20, seed=1).replace_gnb(position_std_m=position_std_m)
    harness = start_harness(scenario, use_tracker=True)
    events = create_odometry_events(scenario.odometry) + create_fix_events(generate_positioned_fixes(scenario))

    outputs = harness.replay_events(events, CLOCK_PERIOD_NS)

    tracked_errors_m, _ = compute_position_errors(harness.tracked_poses[-100:], scenario.reference)
    assert_accurate_and_consistent(outputs, scenario, 1.5 * np.quantile(tracked_errors_m, 0.9), output_count=100)
    assert 0.9 < outputs[-1].position_std_m / harness.tracked_poses[-1].position_std_m < 1.3


def test_filter_publishes_nothing_without_odometry_and_resumes_at_true_pose(start_harness):
    scenario = SimulatedScenario.from_simulation(15)
    start_ns = int(scenario.odometry.stamp_ns[0])
    gap_ns = range(start_ns + 5 * SECOND_NS, start_ns + 13 * SECOND_NS)
    odometry_events = [event for event in create_base_events(scenario) if event.arrival_ns not in gap_ns]
    events = odometry_events + create_fix_events(generate_positioned_fixes(scenario))

    outputs = start_harness(scenario).replay_events(events, CLOCK_PERIOD_NS)

    assert not [output for output in outputs if output.stamp_ns in gap_ns]
    assert outputs[-1].stamp_ns > gap_ns.stop
    assert compute_position_errors(outputs, scenario.reference)[0].max() < 0.5


def test_initial_pose_resets_running_filter(start_harness):
    scenario = SimulatedScenario.from_simulation(3, park_at_s=0)
    events = create_base_events(scenario)
    reset_event = replace(create_initial_pose_event(0, np.array([7.0, 8, 1])), arrival_ns=events[20].arrival_ns)

    outputs = start_harness(scenario).replay_events([*events, reset_event])

    assert outputs[0].pose == pytest.approx(scenario.reference.pose[0], abs=0.03)
    assert outputs[-1].pose == pytest.approx([7, 8, 1], abs=0.03)
