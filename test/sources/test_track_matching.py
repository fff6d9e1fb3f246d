"""Matching of simulated fixes with known error statistics to robots on known paths."""

import numpy as np
import pytest

from nr_positioning.core.fix import Fix
from nr_positioning.core.se2 import compose_poses
from nr_positioning.core.site import Gnb, Robot, Site
from nr_positioning.sources.association.track_matching import TrackMatcher, find_unambiguous_assignments

GNB_IN_MAP = np.array([3.0, -2.0, 2.0])
LEVER_ARM_M = 0.8
SITE = Site({"gnb": Gnb(3.0, pose_in_map=tuple(GNB_IN_MAP))}, Robot(0.5, (LEVER_ARM_M, 0.0)))
TIME_S = np.arange(150) / 5
ANGLE_STD_RAD = 0.02


def interpolate_path(*waypoints_m):
    """Return the positions at TIME_S, [times, 2], of a path that reaches `waypoints_m` at equal intervals."""
    waypoint_times_s = np.linspace(0, TIME_S[-1], len(waypoints_m))
    return np.column_stack([np.interp(TIME_S, waypoint_times_s, column) for column in np.transpose(waypoints_m)])


ZIGZAG = interpolate_path((5, -4), (10, 1), (5, 4), (9, -3))
PARALLEL_ZIGZAG = ZIGZAG + np.array([0, 1.5])


def simulate_matching(robot_paths, ue_paths, has_range=False, seed=0, pose_std_m=0.2, range_std_m=0.2):
    """Return every (UE, robot) pair that is matched at any time. The paths are the antennas', in the gNB frame.

    The fixes' errors have a part with a correlation distance of 1 m. Each robot's tracked pose has a constant error.
    """
    rng = np.random.default_rng(seed)
    matcher = TrackMatcher(SITE, "gnb")
    pose_errors_m = {ue_id: rng.normal(0, pose_std_m, 2) for ue_id in robot_paths}
    pose_covariance = np.diag([pose_std_m**2, pose_std_m**2, 1e-4])
    biases = {rnti: rng.normal(size=2) for rnti in ue_paths}
    matches = set()
    for index, time_s in enumerate(TIME_S):
        stamp_ns = round(time_s * 1e9)
        for ue_id, path_m in robot_paths.items():
            base_in_gnb = np.r_[path_m[index] + pose_errors_m[ue_id] - [0, LEVER_ARM_M], np.pi / 2]
            matcher.add_pose(ue_id, stamp_ns, "map", compose_poses(GNB_IN_MAP, base_in_gnb), pose_covariance)
        for rnti, path_m in ue_paths.items():
            decay = np.exp(-np.linalg.norm(path_m[index] - path_m[max(index - 1, 0)]))
            biases[rnti] = decay * biases[rnti] + np.sqrt(1 - decay**2) * rng.normal(size=2)
            error = (0.8 * biases[rnti] + 0.6 * rng.normal(size=2)) * [ANGLE_STD_RAD, range_std_m]
            angle_rad, range_m = SITE.get_mounting("gnb").compute_angle_and_range(path_m[index]) + error
            fix = Fix(
                stamp_ns,
                angle_rad=angle_rad,
                angle_std_rad=ANGLE_STD_RAD,
                range_m=range_m,
                range_std_m=range_std_m,
                bearing_only=not has_range,
            )
            matcher.add_fix(rnti, fix)
        if index % 10 == 9:
            matches.update(matcher.find_matches(lambda *_: True))
    return matches


@pytest.mark.parametrize("has_range", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_parallel_robots_are_matched_and_unknown_ue_is_not(has_range, seed):
    robot_paths = {"a": ZIGZAG, "b": PARALLEL_ZIGZAG}
    ue_paths = {1: ZIGZAG, 2: PARALLEL_ZIGZAG, 3: interpolate_path((6, -3), (11, 2), (12, 6))}

    assert simulate_matching(robot_paths, ue_paths, has_range, seed) == {(1, "a"), (2, "b")}


@pytest.mark.parametrize(
    ("robot_path", "ue_path"),
    [
        pytest.param(interpolate_path((8, 2), (8, 2)), interpolate_path((12, 3), (12, 3)), id="parked_on_same_bearing"),
        pytest.param(
            interpolate_path((4, 0), (24, 0), (4, 0)), interpolate_path((12, 0), (12, 0)), id="radial_motion_past_phone"
        ),
        pytest.param(interpolate_path((8, -5), (8, 5)), interpolate_path((12, -6.3), (12, 6.3)), id="adjacent_aisle"),
        pytest.param(ZIGZAG, PARALLEL_ZIGZAG, id="accompanying_person"),
    ],
)
def test_similar_unknown_ue_is_not_matched_to_disconnected_robot(robot_path, ue_path):
    matches_by_seed = [simulate_matching({"a": robot_path}, {1: ue_path}, seed=seed) for seed in range(5)]

    assert matches_by_seed == [set()] * 5


@pytest.mark.parametrize(("range_std_m", "range_ratio"), [(0.55, 1.3), (1.0, 1.6)])
def test_noisy_ranges_reject_unknown_ue_on_same_bearing(range_std_m, range_ratio):
    options = {"has_range": True, "range_std_m": range_std_m}

    assert simulate_matching({"a": ZIGZAG}, {1: ZIGZAG}, **options) == {(1, "a")}
    for seed in range(3):
        assert simulate_matching({"a": ZIGZAG}, {1: range_ratio * ZIGZAG}, seed=seed, **options) == set()


@pytest.mark.parametrize(
    ("ue_ids", "rntis", "expected_matches"),
    [
        pytest.param(["a"], [1], {(1, "a")}, id="unique"),
        pytest.param(["a", "b"], [1], set(), id="two_robots"),
        pytest.param(["a"], [1, 2], set(), id="robot_carries_phone"),
    ],
)
def test_identical_paths_are_matched_only_if_unique(ue_ids, rntis, expected_matches):
    assert simulate_matching(dict.fromkeys(ue_ids, ZIGZAG), dict.fromkeys(rntis, ZIGZAG)) == expected_matches


@pytest.mark.parametrize(
    ("odds", "expected_pairs"),
    [
        pytest.param([[5100]], [(0, 0)], id="above_threshold"),
        pytest.param([[4900]], [], id="below_threshold"),
        pytest.param([[1e5, 1e3]], [], id="competing_robot"),
        pytest.param([[1e5], [1e3]], [], id="competing_ue"),
        pytest.param([[1e5, 1e3], [10, 1e5]], [(0, 0), (1, 1)], id="competing_robot_is_assigned"),
        pytest.param([[1e5, 10], [10, 4900]], [(0, 0)], id="second_pair_below_threshold"),
        pytest.param([[1e9, 1e8], [1e8, 1e9]], [], id="swap_is_plausible"),
        pytest.param([[1e5, 1e6], [1, 1e6]], [(0, 0), (1, 1)], id="greedy_assignment_is_wrong"),
        pytest.param(np.ones((0, 2)), [], id="no_ues"),
    ],
)
def test_assignment_requires_both_odds_thresholds(odds, expected_pairs):
    assert find_unambiguous_assignments(np.log(odds)) == expected_pairs


def test_moving_robot_is_matched_despite_uncertain_pose():
    assert simulate_matching({"a": ZIGZAG}, {1: ZIGZAG}, has_range=True, pose_std_m=1.0) == {(1, "a")}


def test_robot_is_matched_despite_nlos_outlier_burst():
    measured_path = ZIGZAG.copy()
    measured_path[abs(TIME_S - 4) < 1] += [0, 6]

    assert simulate_matching({"a": ZIGZAG}, {1: measured_path}, has_range=True) == {(1, "a")}


def test_unusable_poses_are_ignored():
    matcher = TrackMatcher(SITE, "gnb")

    matcher.add_pose("unknown_frame", 0, "odom", np.zeros(3), np.eye(3))
    matcher.add_pose("nan_covariance", 0, "map", np.zeros(3), np.full((3, 3), np.nan))
    matcher.add_pose("nan_pose", 0, "map", np.full(3, np.nan), np.eye(3))
    matcher.add_pose("valid", 0, "gnb", np.zeros(3), np.eye(3))

    assert matcher.tracked_ue_ids == ["valid"]
