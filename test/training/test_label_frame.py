"""The scale and pose of the frame of odometry-based labels, from virtual anchors, a second gNB and ranges."""

import math
from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario, compute_array_bias
from training_runs import replace_gnb

from nr_positioning.core.errors import Refusal
from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S, Radio
from nr_positioning.core.se2 import compose_poses, invert_pose, transform_points, wrap_angle
from nr_positioning.core.site import Gnb
from nr_positioning.core.snapshot import Timing
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.localization.smoother.factors import GnbParameter
from nr_positioning.localization.smoother.map_frame import align_with_measured_poses
from nr_positioning.localization.smoother.multi_gnb import merge_gnb_graphs
from nr_positioning.localization.smoother.trajectory_smoother import extract_smoothing_result, smooth_trajectory
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations, refine_with_virtual_anchors
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.labelling.gnb_placement import register_graph
from nr_positioning.training.labelling.self_labelling import fit_trajectory_to_gnb, label_sequences
from nr_positioning.training.sequences import read_training_sequences

SCENARIO = SimulatedScenario.from_simulation(120, seed=1, rate_hz=5)
TWO_GNB_SCENARIO = SCENARIO.replace_gnb("side", pose_in_map=(16.0, -8.0, 2.1), height_m=4.0)
STAMP_NS = SCENARIO.reference.stamp_ns


def smooth_bearings(scenario, odometry_scale=1.0, gnb="gnb", fix_slice=slice(None)):
    odometry = replace(scenario.odometry, pose=scenario.odometry.pose * [odometry_scale, odometry_scale, 1])
    fixes = scenario.generate_fixes(False, compute_array_bias, gnb=gnb)[fix_slice]
    return smooth_trajectory(fixes, odometry, scenario.site)


def simulate_reflections(wall_pairs):
    """Return four clutter components, and a reflection for each pair of wall coordinates (x, y), where 0 is no wall."""
    rng = np.random.default_rng(0)
    mounting = SCENARIO.site.get_mounting("gnb")
    position_m = SCENARIO.compute_true_positions()
    direct_range_m = mounting.predict_measurement(position_m)[:, RANGE_INDEX]
    components = [rng.uniform([0, -1, 0], [60, 1, 1], (len(position_m), 3)) for _ in range(4)]
    for walls_m in np.array(wall_pairs):
        mirrored_m = np.where(walls_m, 2 * walls_m - position_m, position_m)
        direction_cosine, _, range_m = mounting.predict_measurement(mirrored_m).T
        mean = np.c_[range_m - direct_range_m, direction_cosine, np.ones(len(position_m))]
        components.append(rng.normal(mean, [0.2, 0.02, 0]))
    return MultipathObservations(
        gnb="gnb",
        mounting=mounting,
        range_resolution_m=3.0,
        grating_lobe_period=2.0,
        stamp_ns=STAMP_NS,
        multipath_components=np.stack(components, 1),
    )


def create_gnbs(poses, position_std_m=0.2, yaw_std_deg=2.5):
    return {
        name: Gnb(pose_in_map=pose, position_std_m=position_std_m, yaw_std_rad=np.radians(yaw_std_deg))
        for name, pose in poses.items()
    }


@pytest.fixture(scope="module")
def handover_graph():
    """Return the bearing-only graph of two gNBs that each cover 75% of the route, with odometry that is 4% long."""
    return merge_gnb_graphs(
        [
            smooth_bearings(TWO_GNB_SCENARIO, 1.04, "gnb", slice(450)),
            smooth_bearings(TWO_GNB_SCENARIO, 1.04, "side", slice(150, None)),
        ]
    )


@pytest.fixture(params=range(3))
def gnb_poses(request):
    """Return the true poses of both gNBs in a map with a random origin."""
    origin = np.random.default_rng(request.param).uniform(-1, 1, 3) * [100, 100, np.pi]
    gnbs = TWO_GNB_SCENARIO.site.gnbs
    return {name: tuple(compose_poses(origin, np.array(gnb.pose_in_map))) for name, gnb in gnbs.items()}


@pytest.mark.parametrize("odometry_scale", [0.94, 1.08])
def test_virtual_anchors_correct_the_scale(odometry_scale):
    graph = smooth_bearings(SCENARIO, odometry_scale)
    observations = simulate_reflections([(30, 0), (0, 16), (30, 16), (30, -14)])

    result = extract_smoothing_result(refine_with_virtual_anchors(graph, [observations]), "gnb", STAMP_NS)

    has_label = np.isfinite(result.position_m[:, 0])
    scale = np.linalg.norm(result.position_m[has_label]) / np.linalg.norm(SCENARIO.compute_true_positions()[has_label])
    assert scale == pytest.approx(1, abs=0.012)
    assert result.scale_std < 0.015


def test_point_scatterers_add_no_virtual_anchor():
    """A mirror image fits each of these scatterers, but only at a scale that is several percent too small."""
    rng = np.random.default_rng(0)
    observations = simulate_reflections([])
    antenna_m = np.c_[SCENARIO.compute_true_positions(), np.full(len(STAMP_NS), observations.mounting.ue_z_m)]
    components = [observations.multipath_components]
    for scatterer_m in np.array([[17.0, 2.0, 0.0], [12.0, 13.0, 0.0], [13.0, -13.0, 0.0]]):
        gnb_leg_m = np.linalg.norm(scatterer_m)
        excess_m = np.linalg.norm(antenna_m - scatterer_m, axis=1) + gnb_leg_m - np.linalg.norm(antenna_m, axis=1)
        mean = np.c_[excess_m, np.tile([scatterer_m[1] / gnb_leg_m, 1], (len(excess_m), 1))]
        components.append(rng.normal(mean, [0.2, 0.02, 0])[:, None])
    observations = replace(observations, multipath_components=np.hstack(components))

    graph = refine_with_virtual_anchors(smooth_bearings(SCENARIO), [observations])

    assert len(graph.factors) == 1


def test_clutter_adds_no_virtual_anchor():
    graph = refine_with_virtual_anchors(smooth_bearings(SCENARIO), [simulate_reflections([])])

    assert len(graph.factors) == 1


def test_two_surveyed_gnbs_correct_the_scale(handover_graph, gnb_poses):
    graph, _ = register_graph(handover_graph, [], create_gnbs(gnb_poses, 0, 0), needs_scale=False)

    first_in_map, side_in_map = (
        transform_points(np.array(gnb_poses[name]), graph.compute_antenna_positions(name, STAMP_NS))
        for name in ("gnb", "side")
    )
    assert np.nanmax(abs(first_in_map - side_in_map)) < 0.05
    position_m = transform_points(invert_pose(np.array(gnb_poses["gnb"])), side_in_map)
    assert np.nanquantile(abs(position_m - SCENARIO.compute_true_positions()), 0.9) < 0.15


def test_pose_of_unsurveyed_gnb_is_estimated(handover_graph, gnb_poses):
    gnbs = {"gnb": Gnb(), "side": Gnb(pose_in_map=gnb_poses["side"])}

    _, placement = register_graph(handover_graph, [], gnbs, needs_scale=False)

    assert placement.fitted_gnbs["side"].pose_in_map[:2] == gnb_poses["side"][:2]
    error = np.subtract(placement.fitted_gnbs["gnb"].pose_in_map, gnb_poses["gnb"])
    assert np.hypot(*error[:2]) < 1.4
    assert abs(wrap_angle(error[2])) < 0.03


def test_first_gnb_defines_the_frame_without_any_pose(handover_graph):
    _, placement = register_graph(handover_graph, [], {"gnb": Gnb(), "side": Gnb()}, needs_scale=False)

    assert placement.fitted_gnbs["gnb"] == Gnb(pose_in_map=(0, 0, 0))
    assert placement.list_problems() == []


def test_one_position_does_not_place_two_gnbs(handover_graph):
    gnbs = {"gnb": Gnb(position_in_map=(1, 2), position_std_m=0.2), "side": Gnb()}

    _, placement = register_graph(handover_graph, [], gnbs, needs_scale=False)

    assert placement.fitted_gnbs == {}
    assert "nothing determines the yaw of gnb" in str(*placement.list_problems())


@pytest.mark.parametrize("has_yaws", [True, False], ids=["compass", "positions_only"])
def test_two_taped_positions_give_the_yaws(handover_graph, gnb_poses, has_yaws):
    errors = {"gnb": [0.1, -0.1, np.radians(4)], "side": [-0.1, 0.1, np.radians(-4)]}
    gnbs = create_gnbs({name: tuple(np.add(pose, errors[name])) for name, pose in gnb_poses.items()})
    if not has_yaws:
        gnbs = {name: replace(gnb, pose_in_map=None, position_in_map=gnb.pose_in_map[:2]) for name, gnb in gnbs.items()}

    _, placement = register_graph(handover_graph, [], gnbs, needs_scale=False)

    assert placement.list_problems() == []
    for name, true_pose in gnb_poses.items():
        gnb = placement.fitted_gnbs[name]
        assert abs(wrap_angle(gnb.pose_in_map[2] - true_pose[2])) < 2 * gnb.yaw_std_rad
        assert gnb.yaw_std_rad < np.radians(1.5)  # 1.25°, with the error of its estimate from posterior samples


@pytest.mark.parametrize(
    ("along_fraction", "across_fraction", "yaw_error_deg", "yaw_std_deg"),
    [
        pytest.param(0, 0.3, 0, 0.7, id="across_baseline"),
        pytest.param(0.4, 0, 0, 2.5, id="along_baseline"),
        pytest.param(0, 0, 10, 0.7, id="surveyed_yaw"),
        pytest.param(0, 0, 30, 2.5, id="compass_yaw"),
    ],
)
def test_wrong_pose_is_rejected(handover_graph, gnb_poses, along_fraction, across_fraction, yaw_error_deg, yaw_std_deg):
    x, y, _ = np.subtract(gnb_poses["side"], gnb_poses["gnb"])
    position_error = complex(x, y) * complex(along_fraction, across_fraction)
    wrong_pose = np.add(gnb_poses["side"], [position_error.real, position_error.imag, np.radians(yaw_error_deg)])
    gnbs = create_gnbs(gnb_poses | {"side": tuple(wrong_pose)}, yaw_std_deg=yaw_std_deg)

    with pytest.raises(Refusal, match="disagree"):
        align_with_measured_poses(handover_graph, gnbs)


def test_true_poses_are_accepted_if_the_first_solution_is_not_the_best(handover_graph, gnb_poses):
    key = ("side", GnbParameter.POSE)
    displaced_pose = handover_graph.static_parameters[key] + np.array([3.0, 6.0, 0.0])
    graph = replace(handover_graph, static_parameters=handover_graph.static_parameters | {key: displaced_pose})

    graph = align_with_measured_poses(graph, create_gnbs(gnb_poses))

    assert math.dist(graph.static_parameters[key][:2], gnb_poses["side"][:2]) < 0.2


def test_ranges_detect_a_baseline_error_of_two_metres():
    scenario = TWO_GNB_SCENARIO
    true_poses = {name: gnb.pose_in_map for name, gnb in scenario.site.gnbs.items()}
    graph = merge_gnb_graphs(
        [
            smooth_trajectory(
                scenario.generate_fixes(True, compute_array_bias, gnb=name), scenario.odometry, scenario.site
            )
            for name in true_poses
        ]
    )

    assert align_with_measured_poses(graph, create_gnbs(true_poses)) is not None
    with pytest.raises(Refusal, match="disagree"):
        align_with_measured_poses(graph, create_gnbs(true_poses | {"side": (17.7, -9.1, 2.1)}))


def test_scale_std_covers_an_undetected_common_delay():
    radio = Radio.create_uniform(tone_count=408, tone_spacing_hz=240e3)
    model = load_model().pretrained
    recording = simulate_recording(Scenario(150, 5, radio=radio, delay_offset_s=0.1 / SPEED_OF_LIGHT_M_PER_S))
    (sequence,) = read_training_sequences([replace(recording, reference=None)], model)

    (result,), _ = label_sequences([sequence], model, recording.site.gnbs)

    true_distance_m = np.linalg.norm(recording.compute_true_positions(sequence.stamp_ns), axis=1)
    scale_error = np.nanmedian(np.linalg.norm(result.position_m, axis=1) / true_distance_m - 1)
    assert abs(scale_error) < 2.5 * result.scale_std < 0.03


@pytest.mark.parametrize(
    ("column_count", "gradient_u", "is_declared", "is_calibrated"),
    [
        pytest.param(4, 0.0, False, True, id="calibrated"),
        pytest.param(4, 0.25, False, False, id="linear_phases"),
        pytest.param(2, 0.1, False, False, id="two_antennas"),
        pytest.param(2, 0.0, True, True, id="two_declared_antennas"),
    ],
)
def test_linear_chain_phases_do_not_rotate_the_frame(column_count, gradient_u, is_declared, is_calibrated):
    radio = Radio.create_uniform(column_count=column_count, tone_count=136, tone_spacing_hz=720e3)
    recording = simulate_recording(Scenario(duration_s=200, rate_hz=3, radio=radio, timing=Timing.UNKNOWN))
    model = load_model().pretrained
    (sequence,) = read_training_sequences([replace_gnb(recording, is_calibrated=is_declared)], model)
    chain_response = np.exp(1j * np.pi * gradient_u * np.arange(column_count)).astype(np.complex64)
    subbands = replace(sequence.subbands, csi=sequence.subbands.csi * chain_response[:, None])

    fit = fit_trajectory_to_gnb(replace(sequence, subbands=subbands), model, recording.odometry, has_drift=True)

    result = fit.extract_result()
    true_m = recording.compute_true_positions(sequence.stamp_ns)
    rotation_rad = np.angle(np.nansum((result.position_m @ [1, 1j]) * (true_m @ [1, -1j])))
    assert fit.is_calibrated == is_calibrated
    assert abs(rotation_rad) < max(3 * result.rotation_std_rad, np.radians(3))  # a gradient of 0.1 gives 6°
