"""Solution separation: the algebra of its steps, and the tracker with one faulty source."""

from dataclasses import replace

import numpy as np
import pytest
from plane_waves import RADIO
from simulated_scenario import SimulatedScenario
from tracker_harness import compute_bearing_direction, compute_tracking_errors, corrupt_odometry, find_misleading_poses

from nr_positioning.core.fix import CoherentInterval, Multipath
from nr_positioning.core.pose_with_covariance import PoseWithCovariance2D
from nr_positioning.core.se2 import transform_points
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MultipathMap
from nr_positioning.evaluation.metrics import CHI2_95, CHI2_999
from nr_positioning.localization.filter.gaussian_mixture import (
    ODOMETRY_SOURCE,
    GaussianMixture,
    append_gnb_block,
    remove_gnb_block,
    resize_gnb_blocks,
)
from nr_positioning.localization.filter.map_staleness import STALENESS_PARAMETERS, describe_stale_areas
from nr_positioning.localization.filter.observation_builder import create_gnb_model
from nr_positioning.localization.filter.protection_level import compute_protection_level
from nr_positioning.localization.filter.reduction import collapse_poses
from nr_positioning.localization.filter.solution_separation import (
    SEPARATION_PARAMETERS,
    branch_exclusions,
    cover_separations,
    discount_light_components,
    replace_excluded_likelihood,
    update_separation_memory,
)
from nr_positioning.localization.filter.tracker import Tracker
from nr_positioning.localization.models.measurement_model import BiasIndex

POSE_COVARIANCE = np.diag([0.01, 0.01, 0.001])
WALLS = [(0, 35.0), (1, 22.0), (1, -25.0)]  # the index of each wall's normal, and its coordinate in the gNB frame


def create_mixture(positions_m, weights):
    poses = np.pad(np.array(positions_m, float), ((0, 0), (0, 1)))
    mixture = append_gnb_block(GaussianMixture.from_poses(poses, np.array([POSE_COVARIANCE] * len(poses))))
    mixture.weight[:] = weights
    return mixture


def compute_wall_reflections(positions_m, mounting):
    """Return the [n, walls, 3] reflections off `WALLS` at `positions_m` [n, 2], by the image method."""
    direct_length_m = np.hypot(np.linalg.norm(positions_m, axis=1), mounting.ue_z_m)
    reflections = np.ones((len(positions_m), len(WALLS), 3))
    for index, (axis, coordinate_m) in enumerate(WALLS):
        images_m = positions_m.copy()
        images_m[:, axis] = 2 * coordinate_m - images_m[:, axis]
        length_m = np.hypot(np.linalg.norm(images_m, axis=1), mounting.ue_z_m)
        reflections[:, index, 0] = length_m - direct_length_m
        reflections[:, index, 1] = images_m[:, 1] / length_m
    return reflections


def track_with_map(scenario, length_offsets_m):
    """Track bearings with a map of the true reflections, while the measured ones have `length_offsets_m` [n].

    Return the final status, and the errors.
    """
    mounting = scenario.site.get_mounting("gnb")
    positions_m = scenario.compute_true_positions()
    reflections = compute_wall_reflections(positions_m, mounting)
    multipath_map = MultipathMap(FingerprintSamples(positions_m, reflections.copy()), RADIO, mounting)
    reflections[..., 0] += length_offsets_m[:, None]
    fixes = [
        replace(fix, paths=Multipath(0.0, np.inf, fix_reflections))
        for fix, fix_reflections in zip(scenario.generate_fixes(has_range=False), reflections, strict=True)
    ]
    tracker = Tracker(scenario.site)

    def create_mapped_gnb_model(*arguments):
        return replace(create_gnb_model(*arguments), multipath_map=multipath_map)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nr_positioning.localization.filter.tracker.create_gnb_model", create_mapped_gnb_model)
        patch.setattr("nr_positioning.evaluation.tracker_replay.Tracker", lambda *arguments: tracker)
        errors = compute_tracking_errors(scenario, fixes)
    return tracker.get_status(), errors


@pytest.mark.parametrize(
    ("has_map", "expected_exclusions"),
    [
        (False, [(1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 1)]),
        (True, [(1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 1), (0, 0, 1, 0), (0, 0, 0, 1)]),
    ],
)
def test_each_source_gets_a_subsolution_at_the_heaviest_component(has_map, expected_exclusions):
    mixture = branch_exclusions(create_mixture([(1, 2), (5, 6)], [0.2, 0.8]), [has_map])

    subsolutions = mixture[mixture.is_excluded.any(1)]
    np.testing.assert_array_equal(subsolutions.is_excluded, expected_exclusions)
    assert (subsolutions.mean[:, :2] == (5, 6)).all()


def test_array_mode_states_can_be_removed_and_added_without_changing_the_others():
    rng = np.random.default_rng(0)
    mixture = append_gnb_block(create_mixture([(0, 0)], [1.0]))
    factor = rng.normal(size=mixture.covariance.shape)
    mixture = replace(mixture, mean=rng.normal(size=mixture.mean.shape), covariance=factor @ factor.swapaxes(1, 2))
    is_mode = np.zeros(mixture.state_count, bool)
    for block_index in range(2):
        is_mode[mixture.get_gnb_block(block_index).states][BiasIndex.ARRAY_MODES] = True

    restored = resize_gnb_blocks(resize_gnb_blocks(mixture, has_array_modes=False), has_array_modes=True)

    expected_covariance = np.where(is_mode[:, None] | is_mode, np.eye(mixture.state_count), mixture.covariance)
    np.testing.assert_array_equal(restored.mean, np.where(is_mode, 0, mixture.mean))
    np.testing.assert_array_equal(restored.covariance, expected_covariance)


def test_removing_a_gnb_keeps_the_memory_order_that_the_kernels_are_compiled_for():
    mixture = remove_gnb_block(append_gnb_block(create_mixture([(0, 0), (3, 0)], [0.9, 0.1])), 0)

    assert all(array.flags.c_contiguous for array in vars(mixture).values())


@pytest.mark.parametrize(("fault_probability", "is_remembered"), [(0.01, False), (0.3, True)])
def test_separation_is_remembered_only_if_a_fault_is_plausible(fault_probability, is_remembered):
    mixture = create_mixture([(0, 0), (3, 0)], [1 - fault_probability, fault_probability])
    mixture.is_excluded[1, ODOMETRY_SOURCE] = True

    assert (update_separation_memory(mixture, variance_m2=0.0, distance_m=0.1) > 0) == is_remembered


def test_recovery_conserves_the_weight_of_a_subsolution():
    mixture = create_mixture([(0, 0), (3, 0)], [0.9, 0.1])
    mixture.is_excluded[1, ODOMETRY_SOURCE] = True

    branched = branch_exclusions(mixture, [False])

    descendants = branched[branched.mean[:, 0] == 3]
    assert descendants.is_excluded[:, ODOMETRY_SOURCE].tolist() == [True, False]
    assert descendants.weight.sum() == pytest.approx(0.1)


def test_excluded_source_does_not_change_the_probability_of_its_fault():
    rng = np.random.default_rng(0)
    mixture = create_mixture(np.zeros((6, 2)), rng.dirichlet(np.ones(6)))
    mixture.is_excluded[:2, ODOMETRY_SOURCE] = True

    posterior = mixture.weight * np.exp(replace_excluded_likelihood(mixture, ODOMETRY_SOURCE, 5 * rng.normal(size=6)))

    np.testing.assert_allclose(posterior[:2] / posterior.sum(), mixture.weight[:2])


@pytest.mark.parametrize("seed", range(5))
def test_covariance_covers_components_above_the_integrity_risk(seed):
    positions_m = np.vstack([[0, 0], np.random.default_rng(seed).uniform(-3, 3, (3, 2))])
    mixture = create_mixture(positions_m, [0.994, 0.002, 0.002, 0.002])

    covariance = cover_separations(mixture, POSE_COVARIANCE, has_recent_fault=True)

    offsets_m = positions_m - mixture.weight @ positions_m
    squared_distances = np.einsum("ci,ij,cj->c", offsets_m, np.linalg.inv(covariance[:2, :2]), offsets_m)
    assert squared_distances.max() < CHI2_95
    assert squared_distances.max() > 0.6 * SEPARATION_PARAMETERS.covered_distance**2


def test_covering_does_not_depend_on_the_origin_of_the_map():
    mixture = create_mixture([(5e5, 5e6), (5e5, 5e6)], [0.5, 0.499999])  # pruning leaves such a sum

    np.testing.assert_allclose(cover_separations(mixture, POSE_COVARIANCE, has_recent_fault=True), POSE_COVARIANCE)


def test_component_below_the_integrity_risk_is_not_covered():
    mixture = create_mixture([(0, 0), (3, 0)], [0.9995, 0.0005])

    np.testing.assert_array_equal(cover_separations(mixture, POSE_COVARIANCE, has_recent_fault=True), POSE_COVARIANCE)


@pytest.mark.parametrize("slip", [(0, 1.5, 0), (-2, 0, 0)], ids=["pushed_sideways", "skidding"])
def test_odometry_fault_does_not_mislead(slip):
    scenario = SimulatedScenario.from_simulation(45)
    odometry = corrupt_odometry(scenario.odometry, slip=slip)

    errors = compute_tracking_errors(scenario, scenario.generate_fixes(), odometry)

    assert not find_misleading_poses(errors).any()
    assert errors.position_m[-50:].max() < 0.3


def test_current_map_is_not_reported():
    scenario = SimulatedScenario.from_simulation(50)

    status, errors = track_with_map(scenario, np.zeros(len(scenario.time_s)))

    assert status.stale_areas_m == {}
    assert status.excluded_sources == []
    assert errors.position_m[-200:].max() < 0.3


def test_stale_map_is_excluded_and_reported_where_it_is_stale():
    scenario = SimulatedScenario.from_simulation(50)
    is_stale = scenario.time_s > 30

    status, errors = track_with_map(scenario, np.where(is_stale, -2.0, 0.0))

    assert status.excluded_sources == ["gnb/multipath_map"]
    assert not find_misleading_poses(errors).any()
    offsets_m = status.stale_areas_m["gnb"][:, None] - scenario.compute_true_positions()[is_stale]
    assert (abs(offsets_m).max(2).min(1) < STALENESS_PARAMETERS.area_size_m / 2 + 0.5).all()


def test_stale_areas_are_described_in_the_map():
    message = describe_stale_areas("west", np.array([[10.0, 0.0]]), pose_in_map=(1.0, 2.0, np.pi / 2))

    assert "gNB 'west' is stale in the 5 m squares at (1.0, 12.0) in the map" in message


@pytest.mark.parametrize(("coherent_duration_s", "is_contradicted"), [(None, True), (0.5, False)])
def test_wheel_slip_along_the_bearing_is_contradicted_by_coherent_reflections(coherent_duration_s, is_contradicted):
    scenario = SimulatedScenario.from_simulation(40, antenna_in_base=(0, 0))
    stop_index = 300
    fixes = scenario.generate_fixes(has_range=False)
    true_pose = scenario.reference.pose[stop_index]
    odometry_pose = scenario.odometry.pose[stop_index]
    rotation = [0, 0, odometry_pose[2] - true_pose[2]]
    direction = transform_points(np.array(rotation), compute_bearing_direction(scenario, stop_index))
    tracker = Tracker(scenario.site)

    for index, fix in enumerate(fixes[: stop_index + 31]):
        spin_count = index - stop_index
        if spin_count < 0:
            tracker.add_odometry(fix.stamp_ns, scenario.odometry.pose[index])
            tracker.add_fix(fix)
            continue
        tracker.add_odometry(fix.stamp_ns, odometry_pose + np.append(0.05 * spin_count * direction, 0))
        interval = CoherentInterval(coherent_duration_s or 0.1 * spin_count, max_distance_m=0.8)
        paths = Multipath(0.0, np.inf, np.zeros((0, 3)), interval)
        tracker.add_fix(replace(fixes[stop_index], stamp_ns=fix.stamp_ns, paths=paths))

    estimate = tracker.estimate_relative_pose(fix.stamp_ns)
    error_m = estimate.pose[:2] - true_pose[:2]
    assert ("odometry" in tracker.get_status().excluded_sources) == is_contradicted
    assert (error_m @ np.linalg.solve(estimate.covariance[:2, :2], error_m) < CHI2_999) == is_contradicted
    for delay_s in range(1, 5):  # the gNB's fixes stop
        tracker.add_odometry(fix.stamp_ns + delay_s * 10**9, odometry_pose + np.append(1.5 * direction, 0))
    assert tracker.get_status().excluded_sources == []


def test_light_subsolution_does_not_enlarge_the_published_covariance():
    mixture = create_mixture([(0, 0), (0, 0)], [0.998, 0.002])
    mixture.covariance[1, :2, :2] = np.eye(2)

    pose = collapse_poses(discount_light_components(mixture))

    np.testing.assert_allclose(pose.covariance, POSE_COVARIANCE, rtol=0.03)


def test_replaced_pose_stays_covered():
    scenario = SimulatedScenario.from_simulation(60, seed=1)
    x_m, y_m, yaw_rad = scenario.site.get_gnb("gnb").pose_in_map
    moved_scenario = scenario.replace_gnb(pose_in_map=(x_m, y_m + 3, yaw_rad))
    fixes = scenario.generate_fixes()[:300] + moved_scenario.generate_fixes()[300:]

    errors = compute_tracking_errors(scenario, fixes)

    first_wrong_index = np.argmax(errors.is_valid & (errors.position_m > 2))
    assert first_wrong_index > 300
    assert not find_misleading_poses(errors)[: first_wrong_index + 20].any()


def test_improbable_component_lies_just_inside_the_protection_level():
    mixture = create_mixture([(0, 0), (3, 0)], [0.998, 0.002])

    covariance = cover_separations(mixture, POSE_COVARIANCE, has_recent_fault=False)

    assert 3 < compute_protection_level(PoseWithCovariance2D(np.zeros(3), covariance)) < 3.4
