"""The smoother's labels in dense multipath: with fringes in the AoA, and with scatterers that pass for a wall."""

from dataclasses import replace

import numpy as np
import pytest
from simulated_scenario import SimulatedScenario

from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.localization.smoother.trajectory_smoother import extract_smoothing_result, smooth_trajectory
from nr_positioning.localization.smoother.virtual_anchors import MultipathObservations, refine_with_virtual_anchors

SCENARIO = SimulatedScenario.from_simulation(300, seed=1, rate_hz=3)
STAMP_NS = SCENARIO.reference.stamp_ns
TRUE_POSITION_M = SCENARIO.compute_true_positions()
WALL_X_M = 20.0


def compute_frame_error(graph):
    """Return the complex factor from the true positions to the labels of `graph`, and the smoother's result."""
    result = extract_smoothing_result(graph, "gnb", STAMP_NS)
    has_label = np.isfinite(result.position_m[:, 0])
    truth = TRUE_POSITION_M[has_label] @ [1, 1j]
    return np.vdot(truth, result.position_m[has_label] @ [1, 1j]) / np.vdot(truth, truth), result


def test_fringes_do_not_distort_the_labels():
    """The AoA's error oscillates by 1.7°, which is 0.3 m at a typical range of 10 m."""
    fixes = SCENARIO.generate_fixes(False, lambda u: -0.03 * np.cos(25 * u))

    graph = smooth_trajectory(fixes, SCENARIO.odometry, SCENARIO.site, boresight_std=0.003)

    frame_error, result = compute_frame_error(graph)
    error_m = np.linalg.norm(result.position_m / abs(frame_error) - TRUE_POSITION_M, axis=1)
    assert np.nanquantile(error_m, 0.9) < 0.16


def test_anchor_with_widely_spread_residuals_does_not_set_the_scale():
    """A cluster of scatterers gives lengths that spread over 2 m, and vary 7% less than those of a wall."""
    rng = np.random.default_rng(0)
    mounting = SCENARIO.site.get_mounting("gnb")
    direction_cosine, _, range_m = mounting.predict_measurement(TRUE_POSITION_M * [-1, 1] + [2 * WALL_X_M, 0]).T
    excess_m = 0.93 * (range_m - mounting.predict_measurement(TRUE_POSITION_M)[:, RANGE_INDEX])
    components = np.c_[excess_m + rng.uniform(-1, 1, len(excess_m)), direction_cosine, np.ones(len(excess_m))]
    observations = MultipathObservations("gnb", mounting, 3.0, 2.0, STAMP_NS, components[:, None])
    odometry = replace(SCENARIO.odometry, pose=SCENARIO.reference.pose)
    graph = smooth_trajectory(SCENARIO.generate_fixes(False, np.zeros_like), odometry, SCENARIO.site)

    graph = refine_with_virtual_anchors(graph, [observations])

    frame_error, _ = compute_frame_error(graph)
    assert len(graph.factors) > 1
    assert abs(frame_error) == pytest.approx(1, abs=0.02)
