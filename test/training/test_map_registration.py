"""The registration of a training run to a map's walls and to floor marks, with reflections from known walls."""

from dataclasses import replace

import numpy as np
import pytest
from drawn_maps import draw_room
from simulated_scenario import SimulatedScenario, compute_array_bias, select_poses

from nr_positioning.core.errors import FitError
from nr_positioning.core.se2 import Similarity, subtract_states, transform_points
from nr_positioning.core.site import COMPASS_STD_RAD, TAPE_MEASURE_STD_M, Gnb
from nr_positioning.localization.smoother.map_frame import transform_to_map
from nr_positioning.localization.smoother.trajectory_smoother import smooth_trajectory
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations
from nr_positioning.localization.smoother.wall_factors import add_free_space
from nr_positioning.localization.smoother.wall_search import PARAMETERS as SEARCH_PARAMETERS
from nr_positioning.localization.smoother.wall_search import LineScores
from nr_positioning.localization.smoother.walls import LocatedReflections
from nr_positioning.training.labelling.gnb_placement import register_graph

SCENARIO = SimulatedScenario.from_simulation(120, seed=1, rate_hz=3)
STAMP_NS = SCENARIO.reference.stamp_ns
TRUE_POSE = np.array(SCENARIO.site.get_gnb("gnb").pose_in_map)
# Rooms in the gNB frame. The first edge of each is behind the gNB, and does not reflect.
IRREGULAR_ROOM_M = np.array([[-0.5, 14], [-0.5, -14], [27, -14], [19, 14]])
MIRRORED_ROOM_M = IRREGULAR_ROOM_M * [1, -1]  # its two side walls still fit
RECTANGULAR_ROOM_M = np.array([[-0.5, 15], [-0.5, -13], [19, -13], [19, 15]])
OTHER_ROOM_M = np.array([[-0.5, 19], [-0.5, -20], [30, -20], [30, 19]])


def measure_gnb(x_error_m=0.15, y_error_m=-0.15, yaw_error_deg=3):
    pose = TRUE_POSE + np.array([x_error_m, y_error_m, np.radians(yaw_error_deg)])
    return Gnb(pose_in_map=tuple(pose), position_std_m=TAPE_MEASURE_STD_M, yaw_std_rad=COMPASS_STD_RAD)


def draw_map(room_m):
    return draw_room(transform_points(TRUE_POSE, room_m))


def simulate_reflections(room_m):
    """Return four clutter components in each snapshot, and in 40% of them a reflection off each edge of `room_m`."""
    rng = np.random.default_rng(0)
    mounting = SCENARIO.site.get_mounting("gnb")
    position_m = SCENARIO.compute_true_positions()
    components = [rng.uniform([0, -1, 0], [60, 1, 1], (len(position_m), 3)) for _ in range(4)]
    for start_m, end_m in zip(room_m[1:], np.roll(room_m, -1, axis=0)[1:], strict=True):
        direction = (end_m - start_m) / np.linalg.norm(end_m - start_m)
        foot_m = start_m + np.outer((position_m - start_m) @ direction, direction)
        image_m = 2 * foot_m - position_m
        length_m, direct_m = (np.hypot(np.hypot(*points_m.T), mounting.ue_z_m) for points_m in (image_m, position_m))
        direction_cosine = image_m[:, 1] / length_m
        direction_cosine += compute_array_bias(direction_cosine.clip(-0.85, 0.85))
        mean = np.c_[length_m - direct_m, direction_cosine, rng.random(len(position_m)) < 0.4]
        components.append(rng.normal(mean, [0.3, 0.02, 0]))
    return MultipathObservations("gnb", mounting, 3.0, 2.0, STAMP_NS, np.stack(components, 1))


def compute_map_errors_m(graph, gnb):
    position_m = graph.compute_antenna_positions("gnb", STAMP_NS)
    true_position_m = transform_points(TRUE_POSE, SCENARIO.compute_true_positions())
    return np.linalg.norm(transform_points(np.array(gnb.pose_in_map), position_m) - true_position_m, axis=1)


@pytest.fixture(scope="module")
def graph():
    """Return the graph from bearings and from odometry that is 2% long."""
    odometry = replace(SCENARIO.odometry, pose=SCENARIO.odometry.pose * [1.02, 1.02, 1])
    return smooth_trajectory(SCENARIO.generate_fixes(False, compute_array_bias), odometry, SCENARIO.site)


@pytest.mark.parametrize(
    ("room_m", "measured_gnb"),
    [
        pytest.param(RECTANGULAR_ROOM_M, measure_gnb(), id="tape_and_compass"),
        pytest.param(RECTANGULAR_ROOM_M, measure_gnb(yaw_error_deg=30), id="wrong_yaw"),
        pytest.param(RECTANGULAR_ROOM_M, Gnb(position_in_map=(2.1, 0.8), position_std_m=0.2), id="without_yaw"),
        pytest.param(IRREGULAR_ROOM_M, Gnb(), id="without_pose"),
    ],
)
def test_walls_determine_the_pose(graph, room_m, measured_gnb):
    graph, placement = register_graph(
        graph, [simulate_reflections(room_m)], {"gnb": measured_gnb}, False, occupancy_map=draw_map(room_m)
    )

    gnb = placement.fitted_gnbs["gnb"]
    error = abs(subtract_states(np.array(gnb.pose_in_map), TRUE_POSE))
    assert np.nanquantile(compute_map_errors_m(graph, gnb), 0.9) < 0.15
    assert error[:2].max() < 3 * gnb.position_std_m < 0.4
    assert error[2] < np.radians(1)
    assert gnb.yaw_std_rad < np.radians(0.6)
    assert placement.list_problems() == []
    assert "3 walls" in placement.evidence[0]
    (points_m,) = placement.reflection_points_m.values()
    wall_distance_m = np.min([abs(wall.convert_to_wall_frame(points_m).real) for wall in placement.walls], axis=0)
    assert np.count_nonzero(wall_distance_m < 0.3) > 0.3 * len(STAMP_NS)  # the far wall reflects in 40% of them


@pytest.mark.parametrize("offset_m", [-0.3, 0.3])
def test_common_offset_of_the_excess_lengths_does_not_displace_the_route(graph, offset_m):
    observations = simulate_reflections(RECTANGULAR_ROOM_M)
    components = observations.multipath_components + np.array([offset_m, 0, 0])

    graph, placement = register_graph(
        graph,
        [replace(observations, multipath_components=components)],
        {"gnb": measure_gnb()},
        needs_scale=False,
        occupancy_map=draw_map(RECTANGULAR_ROOM_M),
    )

    assert np.nanquantile(compute_map_errors_m(graph, placement.fitted_gnbs["gnb"]), 0.9) < 0.15


@pytest.mark.parametrize(
    ("true_room_m", "drawn_room_m", "measured_gnb", "expected_problem"),
    [
        pytest.param(RECTANGULAR_ROOM_M, OTHER_ROOM_M, measure_gnb(), "too few of its walls", id="other_site"),
        pytest.param(IRREGULAR_ROOM_M, MIRRORED_ROOM_M, measure_gnb(), "mirror image", id="mirrored"),
        pytest.param(IRREGULAR_ROOM_M, MIRRORED_ROOM_M, Gnb(), "too few of its walls", id="mirrored_without_pose"),
        pytest.param(RECTANGULAR_ROOM_M, RECTANGULAR_ROOM_M, Gnb(), "several poses", id="symmetric_without_pose"),
        pytest.param(RECTANGULAR_ROOM_M[:1], RECTANGULAR_ROOM_M, measure_gnb(), "reflect weakly", id="no_reflections"),
        pytest.param(RECTANGULAR_ROOM_M, RECTANGULAR_ROOM_M, measure_gnb(1.75, 0.96), "metres from", id="displaced"),
        pytest.param(RECTANGULAR_ROOM_M, RECTANGULAR_ROOM_M / 2, measure_gnb(), "outside its free", id="too_small"),
    ],
)
def test_unusable_map_leaves_the_measured_pose(graph, true_room_m, drawn_room_m, measured_gnb, expected_problem):
    _, placement = register_graph(
        graph, [simulate_reflections(true_room_m)], {"gnb": measured_gnb}, False, occupancy_map=draw_map(drawn_room_m)
    )

    assert placement.fitted_gnbs == {}
    assert expected_problem in str(placement.list_problems()[0])


def test_line_search_finds_a_distant_wall_beside_a_distant_route():
    """The wall is 65 m from a route at a range of 60 m, so its reflections are inside the window of 90 m."""
    rng = np.random.default_rng(0)
    mounting = SCENARIO.site.get_mounting("gnb")
    position_m = rng.uniform([58, -2], [62, 2], (len(STAMP_NS), 2))
    image_m = position_m * [1, -1] + [0, 2 * 65]
    direction_cosine, _, length_m = mounting.predict_measurement(image_m).T
    _, _, direct_m = mounting.predict_measurement(position_m).T
    components = np.c_[length_m - direct_m, direction_cosine, np.ones(len(STAMP_NS))][:, None]
    reflections = LocatedReflections(
        observations=MultipathObservations("gnb", mounting, 3.0, 2.0, STAMP_NS, components),
        gnb_pose=np.zeros(3),
        position_m=position_m @ [1, 1j],
        weight=np.ones(len(STAMP_NS)),
        inverse_clutter_density=np.full((len(STAMP_NS), 1), 100.0),
    )

    score = LineScores.from_reflections([reflections]).score

    assert score.max(0).argmax() * SEARCH_PARAMETERS.distance_step_m == pytest.approx(65, abs=0.5)


def solve_in_free_space(graph, occupancy_map, x_error_m, position_std_m):
    """Return the error of the gNB's position in a map that is its frame, from a prior that is `x_error_m` wrong."""
    gnb = Gnb(pose_in_map=(x_error_m, 0, 0), position_std_m=position_std_m, yaw_std_rad=0)
    graph = transform_to_map(graph, Similarity(complex(x_error_m), 1 + 0j), {"gnb": gnb})
    observations = simulate_reflections(RECTANGULAR_ROOM_M)
    graph = add_free_space(graph, observations, occupancy_map.compute_free_space_distance).solve_graph()
    return np.linalg.norm(graph.static_parameters["gnb", "pose"][:2])


def test_free_space_moves_a_route_out_of_a_wall(graph):
    wall_x_m = np.nanmax(graph.compute_antenna_positions("gnb", STAMP_NS)[:, 0])
    occupancy_map = draw_room([[-1, 15], [-1, -15], [wall_x_m, -15], [wall_x_m, 15]])

    assert solve_in_free_space(graph, occupancy_map, x_error_m=1.0, position_std_m=2.0) < 0.3


def test_moved_pallet_on_the_route_hardly_displaces_it(graph):
    pallet_m = graph.node_poses[100, :2] + [[-0.3, -0.3], [0.9, -0.3], [0.9, 0.9], [-0.3, 0.9]]

    assert solve_in_free_space(graph, draw_room(OTHER_ROOM_M, [pallet_m]), x_error_m=0.0, position_std_m=0.08) < 0.03


def test_single_measured_pose_is_reported_as_unchecked(graph):
    _, placement = register_graph(graph, [], {"gnb": measure_gnb(yaw_error_deg=30)}, False)

    assert placement.fitted_gnbs == {}
    assert "nothing has checked the measured pose of gnb" in str(*placement.list_problems())


def select_marks(indices):
    """Return the true poses at `indices` with a tape measure's errors, and with an arbitrary yaw."""
    marks = select_poses(SCENARIO.reference, indices)
    return replace(marks, pose=np.random.default_rng(0).normal(marks.pose * [1, 1, 0], [0.05, 0.05, 0]))


@pytest.mark.parametrize("measured_gnb", [measure_gnb(yaw_error_deg=30), Gnb()], ids=["wrong_yaw", "without_pose"])
def test_floor_marks_determine_the_pose(graph, measured_gnb):
    graph, placement = register_graph(graph, [], {"gnb": measured_gnb}, False, select_marks([0, 90, 160, 230, -1]))

    gnb = placement.fitted_gnbs["gnb"]
    assert np.nanquantile(compute_map_errors_m(graph, gnb), 0.9) < 0.2
    assert "5 positions" in placement.evidence[0]
    assert 0 < gnb.yaw_std_rad < np.radians(1)
    assert placement.list_problems() == []


def test_many_poses_on_two_marks_are_rejected(graph):
    with pytest.raises(FitError, match="only 2 distinct positions"):
        register_graph(graph, [], {"gnb": Gnb()}, False, select_marks([20, 21, 22, 160, 161]))


def test_wrong_floor_mark_is_rejected(graph):
    marks = select_marks(slice(20, None, 70))
    marks.pose[2, 0] += 2

    with pytest.raises(FitError, match=f"at x {marks.pose[2, 0]:.1f} m"):
        register_graph(graph, [], {"gnb": Gnb()}, False, marks)
