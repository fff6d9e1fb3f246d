"""The tracker's use of a site model's AoA bias map."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from simulated_scenario import SimulatedScenario

from nr_positioning.estimation.model.aoa_bias_map import NODE_SPACING_M, AoaBiasMap
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.evaluation.tracker_replay import track_fixes
from nr_positioning.localization.filter.observation_builder import ObservationBuilder, create_gnb_model

SITE_MODEL_PATH = Path(__file__).parents[1] / "released" / "hall.model"
GRID_ORIGIN_M = np.array([0.0, -20.0])


def compute_bias(x_m, y_m):
    return 0.05 * np.sin(x_m / 5) + 0.001 * y_m


def create_model(mounting):
    """Return a site model of the gNB "gnb" with `mounting`, whose only map is that of `compute_bias`."""
    node_m = GRID_ORIGIN_M[:, None, None] + NODE_SPACING_M * np.indices((160, 160))
    bias_map = AoaBiasMap(GRID_ORIGIN_M, compute_bias(*node_m).astype(np.float32))
    (gnb_model,) = load_model(SITE_MODEL_PATH).gnb_models.values()
    layer = replace(gnb_model.height_layers[0], mounting=mounting, aoa_bias_map=bias_map)
    return Model.from_gnb_models([replace(gnb_model, gnb="gnb", height_layers=(layer,))])


def test_bias_map_removes_the_error_of_biased_bearings():
    scenario = SimulatedScenario.from_simulation(30, rate_hz=5)
    model = create_model(scenario.site.get_mounting("gnb"))
    true_position_m = scenario.compute_true_positions()
    fixes = [
        replace(fix, angle_rad=np.arcsin(np.sin(fix.angle_rad) + bias_u), model_id=model.id)
        for fix, bias_u in zip(scenario.generate_fixes(), compute_bias(*true_position_m.T), strict=True)
    ]

    def compute_median_error(tracker_model):
        tracked_fixes = track_fixes(fixes, scenario.odometry, scenario.site, tracker_model)
        error_m = np.array([fix.position_m[:2] for fix in tracked_fixes]) - true_position_m
        return np.median(np.linalg.norm(error_m[50:], axis=1))

    assert compute_median_error(model) < 0.5 * compute_median_error(None)


def test_observation_of_a_stale_area_uses_neither_map():
    scenario = SimulatedScenario.from_simulation(1)
    model = create_model(scenario.site.get_mounting("gnb"))
    fix = replace(scenario.generate_fixes()[0], model_id=model.id)
    gnb_model = create_gnb_model(fix, scenario.site, {"gnb": (0, 0, 0)}, model, has_other_gnbs=False)
    observation = ObservationBuilder().build_observation(fix, gnb_model, 1.0, 1.0, frozenset(["gnb"]), np.zeros((3, 2)))
    assert observation.direct_path.gnb_model.aoa_bias_map is not None

    stale_observation = replace(observation, reflections=np.ones((2, 3))).remove_maps()

    assert stale_observation.direct_path.gnb_model.aoa_bias_map is None
    assert stale_observation.reflections is None
    np.testing.assert_array_equal(stale_observation.direct_path.value, observation.direct_path.value)
