"""The inputs for an external EKF, against closed forms. The tests in test/ros run robot_localization itself."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from positioned_fixes import generate_positioned_fixes
from simulated_scenario import SimulatedScenario

from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import Fix
from nr_positioning.core.se2 import compose_poses, transform_points, wrap_angle
from nr_positioning.core.site import Gnb, Robot, Site
from nr_positioning.localization.ekf_adapter.ekf_state import EkfInitializer, EkfState
from nr_positioning.localization.ekf_adapter.position_converter import (
    BasePositionConverter,
    ConversionOutcome,
    compute_antenna_offset,
)
from nr_positioning.localization.ekf_adapter.twist_converter import OdometryTwistConverter
from nr_positioning.localization.models.odometry_model import ODOMETRY_NOISE_LEVELS

SECOND_NS = 10**9
NOW_NS = 10**18
BASE_POSE = np.array([9.0, 6.0, 2.0])
ANTENNA_IN_BASE = np.array([0.4, -0.2])
ANGLE_STD_RAD = 0.01


def create_site(**gnb_fields):
    gnb = Gnb(3.0, pose_in_map=(2.0, 1.0, 0.5), **gnb_fields)
    return Site({"gnb": gnb, "second": replace(gnb, pose_in_map=(15.0, 0.0, 2.0))}, Robot(0.5, tuple(ANTENNA_IN_BASE)))


SITE = create_site()


def create_exact_fix(stamp_ns=NOW_NS, site=SITE, gnb="gnb", base_pose=BASE_POSE, **changes):
    position_m = site.compute_antenna_in_gnb(base_pose, gnb)
    angle_rad, range_m = site.get_mounting(gnb).compute_angle_and_range(position_m)
    fix = Fix(
        stamp_ns,
        "agv",
        gnb,
        position_m=np.append(position_m, -2.5),
        covariance_m2=0.01 * np.eye(2),
        angle_rad=angle_rad,
        angle_std_rad=ANGLE_STD_RAD,
        range_m=range_m,
        range_std_m=0.1,
        site_trained=True,
    )
    return replace(fix, **changes)


def create_ekf_state(stamp_ns=NOW_NS, pose=BASE_POSE, std=(0.5, 0.5, 0.01), speed_m_s=0.0):
    return EkfState(np.array(pose, float), np.diag(np.square(std)), stamp_ns, np.array([speed_m_s, 0, 0]))


def create_converter(ekf_state, site=SITE):
    converter = BasePositionConverter(site)
    if ekf_state:
        converter.ekf_state_buffer.add_state(ekf_state)
    return converter


def compute_relative_tangential_std(rate_hz, speed_m_s, **fix_changes):
    """Return the std across the bearing that an EKF without process noise reaches in 5 s, relative to one fix's."""
    converter = create_converter(create_ekf_state(speed_m_s=speed_m_s))
    buffer = converter.ekf_state_buffer
    stamps_ns = range(NOW_NS, NOW_NS + 5 * SECOND_NS, SECOND_NS // rate_hz)
    for stamp_ns in stamps_ns:
        buffer.add_state(replace(buffer.get_state(stamp_ns), pose=BASE_POSE))
        converter.convert_fix(create_exact_fix(stamp_ns, **fix_changes), stamp_ns)

    x_m, y_m = transform_points(BASE_POSE, ANTENNA_IN_BASE) - SITE.get_gnb("gnb").pose_in_map[:2]
    tangent = np.array([-y_m, x_m, 0]) / math.hypot(x_m, y_m)
    std_m = math.sqrt(tangent @ buffer.get_state(stamps_ns[-1]).covariance @ tangent)
    return std_m / (ANGLE_STD_RAD * create_exact_fix().range_m)


@pytest.mark.parametrize("seed", range(10))
def test_tilted_and_rolled_gnb_gives_base_position_in_map(seed):
    rng = np.random.default_rng(seed)
    site = create_site(tilt_rad=rng.uniform(-0.6, 0.6), roll_rad=rng.uniform(-0.4, 0.4) + math.pi * (seed % 2))
    converter = create_converter(create_ekf_state(pose=BASE_POSE + np.append(rng.normal(0, 0.1, 2), 0)), site)

    position = converter.convert_fix(create_exact_fix(site=site), NOW_NS)

    assert position.stamp_ns == NOW_NS
    assert position.position_m == pytest.approx(BASE_POSE[:2], abs=0.01)


@pytest.mark.parametrize("yaw_std_rad", [0.02, 0.2, 0.5])
def test_antenna_offset_covariance_matches_sampled_headings(yaw_std_rad):
    sampled_poses = np.outer(np.random.default_rng(0).normal(BASE_POSE[2], yaw_std_rad, 20_000), [0, 0, 1])

    antenna = compute_antenna_offset(ANTENNA_IN_BASE, create_ekf_state(std=(1, 1, yaw_std_rad)))

    errors_m = transform_points(sampled_poses, ANTENNA_IN_BASE) - antenna.offset_m
    variance_ratios = np.linalg.eigvals(np.linalg.solve(antenna.covariance_m2, errors_m.T @ errors_m / len(errors_m)))
    assert variance_ratios.min() > 0.7
    assert variance_ratios.max() < 1.1


@pytest.mark.parametrize("ekf_state", [None, create_ekf_state(std=(2, 2, 1.8))], ids=["no_output", "no_heading"])
def test_covariance_covers_lever_arm_without_heading(ekf_state):
    position = create_converter(ekf_state).convert_fix(create_exact_fix(), NOW_NS)

    assert position.position_m == pytest.approx(transform_points(BASE_POSE, ANTENNA_IN_BASE), abs=0.02)
    assert np.linalg.eigvalsh(position.covariance_m2).min() >= ANTENNA_IN_BASE @ ANTENNA_IN_BASE * 0.999


@pytest.mark.parametrize("has_ekf_output", [True, False], ids=["with_ekf_output", "without_ekf_output"])
def test_covariance_includes_gnb_pose_uncertainty(has_ekf_output):
    site = create_site(position_std_m=0.2, yaw_std_rad=0.05)
    converter = create_converter(create_ekf_state(std=(1.5, 1.5, 0.01)) if has_ekf_output else None, site)

    position = converter.convert_fix(create_exact_fix(), NOW_NS)

    distance_m = math.dist(BASE_POSE[:2], (2, 1))
    minor_std_m, major_std_m = np.sqrt(np.linalg.eigvalsh(position.covariance_m2))
    assert minor_std_m > 0.2
    assert major_std_m > math.hypot(0.2, 0.05 * distance_m)


def test_bearing_carries_no_range_information():
    bearing = create_exact_fix(bearing_only=True, range_m=15.5, range_std_m=7.0)

    position = create_converter(create_ekf_state()).convert_fix(bearing, NOW_NS)

    assert position.position_m == pytest.approx(BASE_POSE[:2], abs=1e-6)
    tangential_variance_m2, radial_variance_m2 = np.linalg.eigvalsh(position.covariance_m2)
    assert tangential_variance_m2 < 0.2**2
    assert radial_variance_m2 > 100**2


def test_bearing_is_dropped_without_ekf_output():
    converter = create_converter(None)

    position = converter.convert_fix(create_exact_fix(bearing_only=True, range_m=15.5, range_std_m=7.0), NOW_NS)

    assert position is None
    assert converter.outcome_counts == {ConversionOutcome.NO_PRIOR: 1}


@pytest.mark.parametrize(
    ("speed_m_s", "fix_changes", "min_ratio"),
    [
        pytest.param(0, {}, 1, id="standstill"),
        pytest.param(1, {"site_trained": False}, 1, id="array_bias"),
        pytest.param(1, {"rotation_std_rad": 0.009}, 0.85, id="frame_rotation"),
    ],
)
def test_correlated_errors_do_not_average_out(speed_m_s, fix_changes, min_ratio):
    assert compute_relative_tangential_std(10, speed_m_s, **fix_changes) > min_ratio


def test_motion_reduces_std_independently_of_fix_rate():
    ratio = compute_relative_tangential_std(rate_hz=10, speed_m_s=1)

    assert 0.3 < ratio < 0.6
    assert compute_relative_tangential_std(rate_hz=100, speed_m_s=1) == pytest.approx(ratio, rel=0.02)


def test_persistent_outliers_are_rejected_and_mark_ekf_inconsistent():
    converter = create_converter(create_ekf_state(std=(0.1, 0.1, 0.01)))
    wrong_pose = BASE_POSE + np.array([2, 0, 0])
    positions = []
    was_inconsistent = []

    for stamp_ns in range(NOW_NS, NOW_NS + 15 * SECOND_NS // 10, SECOND_NS // 10):
        was_inconsistent.append(converter.is_inconsistent)
        positions.append(converter.convert_fix(create_exact_fix(stamp_ns, base_pose=wrong_pose), stamp_ns))

    assert positions == [None] * 15
    assert not any(was_inconsistent[:11])
    assert converter.is_inconsistent
    assert converter.outcome_counts == {ConversionOutcome.REJECTED: 15}


def test_out_of_order_fix_of_second_gnb_is_extrapolated():
    converter = create_converter(create_ekf_state(NOW_NS - SECOND_NS // 2, speed_m_s=1.0))
    current_pose = compose_poses(BASE_POSE, np.array([0.5, 0, 0]))
    earlier_pose = compose_poses(BASE_POSE, np.array([0.2, 0, 0]))
    converter.convert_fix(create_exact_fix(base_pose=current_pose), NOW_NS)
    late_fix = create_exact_fix(NOW_NS - 3 * SECOND_NS // 10, gnb="second", base_pose=earlier_pose)

    position = converter.convert_fix(late_fix, NOW_NS)

    assert position.stamp_ns == NOW_NS
    assert position.position_m == pytest.approx(current_pose[:2], abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_output_stamps_are_monotonic_and_not_in_future(seed):
    rng = np.random.default_rng(seed)
    scenario = SimulatedScenario.from_simulation(10, seed=seed)
    fixes = generate_positioned_fixes(scenario, has_range=seed % 2 == 1, outlier_probability=0.1)
    converter = BasePositionConverter(scenario.site)
    output_stamps_ns = []

    for fix, pose in zip(fixes, scenario.reference.pose, strict=True):
        now_ns = fix.stamp_ns
        std = np.full(3, rng.choice([1e-3, 0.3, 30]))
        converter.ekf_state_buffer.add_state(create_ekf_state(now_ns, pose, std, speed_m_s=1.0))
        stamp_error_ns = int(rng.choice([0, 0, 0, -0.1, -0.7, 0.2, 3, 1e7, -1e7]) * SECOND_NS)
        if position := converter.convert_fix(replace(fix, stamp_ns=now_ns + stamp_error_ns), now_ns):
            assert position.stamp_ns <= now_ns
            assert np.isfinite(position.position_m).all()
            assert np.linalg.eigvalsh(position.covariance_m2).min() > 0
            output_stamps_ns.append(position.stamp_ns)

    assert output_stamps_ns == sorted(output_stamps_ns)
    assert output_stamps_ns[-1] > fixes[-1].stamp_ns - 2 * SECOND_NS


def test_site_without_any_gnb_pose_raises():
    with pytest.raises(Refusal, match="pose_in_map"):
        BasePositionConverter(Site.from_ue_height(-2))


def test_fix_of_gnb_without_pose_raises():
    converter = BasePositionConverter(replace(SITE, gnbs=SITE.gnbs | {"second": Gnb(3.0)}))

    with pytest.raises(Refusal, match="'second' cannot be fused"):
        converter.convert_fix(create_exact_fix(gnb="second"), NOW_NS)


@pytest.mark.parametrize("rate_hz", [5, 100])
def test_twists_integrate_to_odometry_across_reset(rate_hz):
    duration_s = 12
    continuous_odometry = SimulatedScenario.from_simulation(duration_s, rate_hz=rate_hz).odometry
    reset_odometry = SimulatedScenario.from_simulation(duration_s, rate_hz=rate_hz, odometry_reset_at_s=6).odometry
    converter = OdometryTwistConverter()

    outputs = [
        converter.convert_pose(stamp_ns, pose, ODOMETRY_NOISE_LEVELS[0], None)
        for stamp_ns, pose in zip(reset_odometry.stamp_ns.tolist(), reset_odometry.pose, strict=True)
    ]

    twists = [twist for twist in outputs if twist]
    integrated_pose = np.zeros(3)
    for twist, next_twist in pairwise(twists):
        integrated_pose = compose_poses(integrated_pose, twist.velocity * (next_twist.stamp_ns - twist.stamp_ns) / 1e9)
    error = integrated_pose - continuous_odometry.interpolate_pose(np.array([twists[-1].stamp_ns]))[0]
    assert len(twists) <= duration_s * 23
    assert math.hypot(*error[:2]) < 1 / rate_hz + 0.1
    assert abs(wrap_angle(error[2])) < 0.2


def test_late_pose_is_propagated_to_start_of_next_twist():
    converter = OdometryTwistConverter()
    for index in range(11):  # 1 m forward
        converter.convert_pose(
            NOW_NS + index * SECOND_NS // 10, np.array([5, index / 10, np.pi / 2]), ODOMETRY_NOISE_LEVELS[0], None
        )

    state = converter.propagate_state(create_ekf_state(pose=(2, 3, np.pi)))

    assert state.pose == pytest.approx([1, 3, np.pi])
    assert state.stamp_ns == NOW_NS + SECOND_NS


def test_twist_variances_sum_to_random_walk_without_peaks():
    converter = OdometryTwistConverter()
    noise = ODOMETRY_NOISE_LEVELS[-1]
    yaws_rad = np.clip(np.arange(400) - 20, 0, 10) * 0.15  # a turn by 1.5 rad in 1 s, sampled at 10 Hz

    twists = [
        converter.convert_pose(NOW_NS + index * SECOND_NS // 10, np.array([0, 0, yaw_rad]), noise, None)
        for index, yaw_rad in enumerate(yaws_rad)
    ]

    yaw_variances = np.array([twist.variance[2] for twist in twists[1:]]) * 0.1**2
    assert yaw_variances.sum() == pytest.approx(noise.heading_std_rad**2 * (1 + 1.5), rel=0.01)
    assert yaw_variances.max() < yaw_variances.sum() / 40


def test_tracker_pose_starts_ekf_and_is_repeated_until_accepted():
    initializer = EkfInitializer()
    tracker_pose = create_ekf_state(std=(0.2, 0.2, 0.05))

    initializer.add_tracker_pose(tracker_pose, None)

    assert initializer.poll_initial_pose(NOW_NS, None).pose == pytest.approx(BASE_POSE)
    assert initializer.poll_initial_pose(NOW_NS + 1, None) is None
    assert initializer.poll_initial_pose(NOW_NS + 3 * SECOND_NS, None).pose == pytest.approx(BASE_POSE)
    for now_ns in range(NOW_NS + 4 * SECOND_NS, NOW_NS + 20 * SECOND_NS, SECOND_NS):
        initializer.add_tracker_pose(replace(tracker_pose, stamp_ns=now_ns), create_ekf_state(now_ns))
        assert initializer.poll_initial_pose(now_ns, create_ekf_state(now_ns)) is None


def test_tracker_without_heading_does_not_reset_ekf():
    initializer = EkfInitializer()
    state_without_heading = create_ekf_state(std=(0.2, 0.2, 1.0))

    initializer.add_tracker_pose(state_without_heading, state_without_heading)

    assert initializer.poll_initial_pose(NOW_NS, state_without_heading) is None


@pytest.mark.parametrize(
    "ekf_state",
    [
        pytest.param(create_ekf_state(pose=(0, 0, 0)), id="wrong_pose"),
        pytest.param(create_ekf_state(std=(3, 3, 0.1)), id="imprecise_position"),
        pytest.param(create_ekf_state(std=(0.2, 0.2, 1)), id="no_heading"),
    ],
)
def test_ekf_is_reset_after_three_seconds_without_agreement(ekf_state):
    initializer = EkfInitializer()
    initializer.set_initial_pose(ekf_state)
    assert initializer.poll_initial_pose(NOW_NS, None) is ekf_state
    sent_poses = []

    for elapsed_s in (1, 2, 3, 4):
        now_ns = NOW_NS + elapsed_s * SECOND_NS
        initializer.add_tracker_pose(create_ekf_state(now_ns), ekf_state)
        sent_poses.append(initializer.poll_initial_pose(now_ns, ekf_state))

    assert sent_poses[:3] == [None, None, None]
    assert sent_poses[3].pose == pytest.approx(BASE_POSE)


def test_tracker_that_converges_elsewhere_resets_ekf_immediately():
    initializer = EkfInitializer()
    ekf_state = create_ekf_state()
    converged_pose = create_ekf_state(NOW_NS + SECOND_NS, BASE_POSE + np.array([4, 0, 0]))

    initializer.add_tracker_pose(create_ekf_state(std=(3, 3, 0.3)), ekf_state)
    pose_before_convergence = initializer.poll_initial_pose(NOW_NS, ekf_state)
    initializer.add_tracker_pose(converged_pose, ekf_state)

    assert pose_before_convergence is None
    assert initializer.poll_initial_pose(NOW_NS + SECOND_NS, ekf_state).pose == pytest.approx(converged_pose.pose)


def test_unconverged_tracker_pose_starts_uninitialized_ekf():
    initializer = EkfInitializer()

    initializer.add_tracker_pose(create_ekf_state(std=(0.5, 0.5, 0.7)), None)

    assert initializer.poll_initial_pose(NOW_NS, None).pose == pytest.approx(BASE_POSE)


def test_pending_pose_is_dropped_after_robot_moves():
    initializer = EkfInitializer()
    initializer.set_initial_pose(create_ekf_state())

    initializer.add_odometry_step(np.array([0, 0, 0.5]))

    assert initializer.poll_initial_pose(NOW_NS, None) is None
