"""The estimate of the antenna's position on the robot, and the correction of a site file that has a wrong one."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario, compute_array_bias

from nr_positioning.core.site import Robot, Site
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.localization.smoother.trajectory_smoother import extract_smoothing_result, smooth_trajectory
from nr_positioning.simulation.scenario import Scenario
from nr_positioning.simulation.simulator import simulate_recording
from nr_positioning.training.labelling.antenna_offset import AntennaOffset
from nr_positioning.training.labelling.label_assignment import assign_labels
from nr_positioning.training.sequences import read_training_sequences

TRUE_ANTENNA_M = (0.6, -0.3)


def replace_antenna(site, antenna_in_base):
    return replace(site, robot=replace(site.robot, antenna_in_base=antenna_in_base))


@pytest.mark.parametrize(
    ("stated_m", "expected_contradiction"),
    [pytest.param(TRUE_ANTENNA_M, False, id="correct"), pytest.param((0.0, 0.0), True, id="wrong")],
)
def test_bearings_and_odometry_give_the_antenna_offset(stated_m, expected_contradiction):
    scenario = SimulatedScenario.from_simulation(180, seed=1, rate_hz=5, antenna_in_base=TRUE_ANTENNA_M)
    fixes = scenario.generate_fixes(False, compute_array_bias)

    graph = smooth_trajectory(fixes, scenario.odometry, replace_antenna(scenario.site, stated_m))

    result = extract_smoothing_result(graph, "gnb", scenario.reference.stamp_ns)
    offset = AntennaOffset("", np.array(stated_m), result.antenna_in_base, result.antenna_in_base_std_m)
    assert offset.estimate_m == pytest.approx(TRUE_ANTENNA_M, abs=0.1)
    assert (abs(offset.estimate_m - TRUE_ANTENNA_M) <= 3 * offset.std_m).all()
    assert offset.contradicts_site is expected_contradiction


@pytest.fixture(scope="module")
def sequence():
    recording = simulate_recording(Scenario(90, rate_hz=3, antenna_in_base=TRUE_ANTENNA_M))
    return read_training_sequences([recording], load_model().pretrained)[0]


@pytest.mark.parametrize("label_source", ["true_positions", "reference", "odometry"])
def test_labelling_corrects_a_wrong_site_file(sequence, label_source):
    true_position_m = sequence.position_m
    recording = replace(
        sequence.recording,
        site=replace_antenna(sequence.recording.site, (0.0, 0.0)),
        position_m=np.c_[true_position_m, np.zeros(len(sequence))] if label_source == "true_positions" else None,
        reference=sequence.recording.reference if label_source == "reference" else None,
    )
    sequence = replace(sequence, recording=recording, position_m=recording.compute_true_positions(sequence.stamp_ns))

    labels = assign_labels([sequence], load_model().pretrained)

    (labelled,) = labels.sequences
    (correction,) = labels.antenna_corrections
    x_m, y_m = labelled.recording.site.robot.antenna_in_base
    assert (x_m, y_m) == pytest.approx(TRUE_ANTENNA_M, abs=0.1)
    assert f"write antenna_in_base: {{x_m: {x_m:.2f}, y_m: {y_m:.2f}}}" in correction.format_problem()
    error_m = labelled.position_m - true_position_m[np.isin(sequence.stamp_ns, labelled.stamp_ns)]
    assert np.median(np.linalg.norm(error_m, axis=1)) < 0.2


def test_correction_of_one_robot_among_several_keeps_the_default_robot():
    offset = AntennaOffset("agv2", np.zeros(2), np.array(TRUE_ANTENNA_M), np.full(2, 0.02))

    site = offset.correct_site(Site(robot=Robot(antenna_height_m=0.5)), is_only_robot=False)

    assert site.get_robot("agv1") == Robot(0.5, (0.0, 0.0))
    assert site.get_robot("agv2") == Robot(0.5, TRUE_ANTENNA_M)
