"""Virtual anchors in a room with known walls and a pillar, against reflections from the image method."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_t

from nr_positioning.core.errors import ModelFileError
from nr_positioning.core.mounting import Mounting
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model import anchor_map as anchor_map_module
from nr_positioning.estimation.model import multipath_map as multipath_map_module
from nr_positioning.estimation.model.anchor_map import ANCHOR_LENGTH_SCALE, AnchorGrid, AnchorMap, compute_residuals
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model, save_model
from nr_positioning.estimation.model.multipath_map import FingerprintSamples, MapWeights, MultipathMap
from nr_positioning.estimation.warm_up import _create_synthetic_gnb_model
from nr_positioning.training.calibration.anchor_fit import extend_anchor_map, fit_anchor_map
from nr_positioning.training.calibration.map_weight_fit import compute_information_gain, select_map_weights

RADIO = Radio.create_uniform()
MOUNTING = Mounting(ue_z_m=-1.5)
FAR_WALL_X_M = 24.0
SIDE_WALL_Y_M = 11.0
PILLAR_M = np.array([12.0, -9.0])
CLUTTER_COUNT = 4
LENGTH_STD_M = 0.2


def simulate_samples(position_m, seed, detection_probability=0.8):
    """Return the reflections at `position_m` off both walls, their corner and the pillar, with noise and clutter."""
    rng = np.random.default_rng(seed)
    x_m, y_m = position_m.T
    z_m = np.full_like(x_m, MOUNTING.ue_z_m)
    paths = []
    for image_x_m, image_y_m in (
        (2 * FAR_WALL_X_M - x_m, y_m),
        (x_m, 2 * SIDE_WALL_Y_M - y_m),
        (2 * FAR_WALL_X_M - x_m, 2 * SIDE_WALL_Y_M - y_m),
    ):
        length_m = np.linalg.norm([image_x_m, image_y_m, z_m], axis=0)
        paths.append((length_m, image_y_m / length_m))
    pillar_range_m = np.linalg.norm(PILLAR_M)
    pillar_length_m = pillar_range_m + np.linalg.norm([x_m - PILLAR_M[0], y_m - PILLAR_M[1], z_m], axis=0)
    paths.append((pillar_length_m, np.full_like(x_m, PILLAR_M[1] / pillar_range_m)))

    length_m, u = np.transpose(paths, (1, 2, 0))
    excess_m = length_m - np.linalg.norm([x_m, y_m, z_m], axis=0)[:, None] + rng.normal(0, LENGTH_STD_M, u.shape)
    is_detected = rng.random(u.shape) < detection_probability
    reflections = np.stack([excess_m, (u + rng.normal(0, 0.03, u.shape)).clip(-1, 1), is_detected], -1)
    clutter = rng.uniform([0, -1, 0.1], [50, 1, 1], (len(u), CLUTTER_COUNT, 3))
    return FingerprintSamples(position_m.astype(np.float32), np.hstack([reflections, clutter]).astype(np.float32))


def draw_positions(seed, count, min_x_m, max_x_m):
    return np.random.default_rng(seed).uniform([min_x_m, -4], [max_x_m, 4], (count, 2))


@pytest.fixture(scope="module")
def training_samples():
    """Return samples from two strips, 4 m apart."""
    return simulate_samples(np.vstack([draw_positions(0, 400, 4, 8), draw_positions(1, 400, 12, 16)]), seed=0)


@pytest.fixture(scope="module")
def anchor_map(training_samples):
    return fit_anchor_map(training_samples, RADIO, MOUNTING)


@pytest.mark.parametrize(
    "expected_m",
    [
        pytest.param((2 * FAR_WALL_X_M, 0), id="far_wall"),
        pytest.param((0, 2 * SIDE_WALL_Y_M), id="side_wall"),
        pytest.param((2 * FAR_WALL_X_M, 2 * SIDE_WALL_Y_M), id="corner"),
    ],
)
def test_mirror_image_is_detected(anchor_map, expected_m):
    distance_m = np.linalg.norm(anchor_map.anchors[:, :2] - expected_m, axis=1)

    assert distance_m.min() < 0.05 * np.linalg.norm(expected_m)


def test_every_path_has_an_anchor_that_predicts_its_length(anchor_map):
    samples = simulate_samples(draw_positions(2, 200, 4, 16), seed=2)
    paths = samples.reflections[:, :-CLUTTER_COUNT]

    residual, _, density = compute_residuals(
        anchor_map.anchors, anchor_map.grid, paths, samples.position_m.astype(float)
    )

    best_index = density.mean(0).argmax(1)
    error_m = residual[:, np.arange(len(best_index)), best_index] * anchor_map.anchors[best_index, ANCHOR_LENGTH_SCALE]
    np.testing.assert_allclose(np.sqrt(np.mean(error_m**2, axis=0)), LENGTH_STD_M, rtol=0.2)


def test_anchors_give_the_range_between_the_training_strips(training_samples, anchor_map):
    multipath_map = MultipathMap(training_samples, RADIO, MOUNTING, anchor_map, MapWeights(table=0.5, anchors=1.0))
    samples = simulate_samples(draw_positions(2, 200, 9.5, 10.5), seed=2)
    position_m = samples.position_m[:, None] * np.linspace(0.4, 1.6, 240)[:, None]

    log_likelihood = multipath_map.compute_log_likelihood(samples.reflections, position_m)

    estimate_m = position_m[np.arange(len(samples)), np.nanargmax(log_likelihood, axis=1)]
    assert np.isnan(multipath_map.compute_table_log_likelihood(samples.reflections, samples.position_m[:, None])).all()
    assert np.quantile(np.linalg.norm(estimate_m - samples.position_m, axis=1), 0.9) < 0.3


def test_omitted_reflections_favour_no_position(training_samples, anchor_map):
    multipath_map = MultipathMap(training_samples, RADIO, MOUNTING, anchor_map, MapWeights(table=1.0, anchors=1.0))

    log_likelihood = multipath_map.compute_log_likelihood(np.empty((1, 0, 3)), training_samples.position_m[None])

    np.testing.assert_array_equal(log_likelihood, 0)


def test_extension_adds_a_new_wall_and_repeats_no_anchor(training_samples):
    old_reflections = training_samples.reflections.copy()
    old_reflections[:, 1:3] = 0  # the paths off the side wall
    old_map = fit_anchor_map(replace(training_samples, reflections=old_reflections), RADIO, MOUNTING)

    new_map = extend_anchor_map(training_samples, RADIO, MOUNTING, old_map)

    images_m = np.array([[2 * FAR_WALL_X_M, 0], [0, 2 * SIDE_WALL_Y_M]])[:, None]
    old_counts, new_counts = (
        np.count_nonzero(np.linalg.norm(item.anchors[:, :2] - images_m, axis=2) < 3, axis=1)
        for item in (old_map, new_map)
    )
    assert old_counts.tolist() == [1, 0]
    assert new_counts.tolist() == [1, 1]


def test_refit_drops_the_anchors_of_a_room_that_has_only_clutter(training_samples, anchor_map):
    samples = simulate_samples(training_samples.position_m, seed=3, detection_probability=0)

    assert fit_anchor_map(samples, RADIO, MOUNTING, anchor_map) is None


@pytest.mark.parametrize(("is_shuffled", "expects_weight"), [(False, True), (True, False)], ids=["same", "shuffled"])
def test_anchors_get_weight_only_if_they_predict_held_out_samples(
    training_samples, anchor_map, is_shuffled, expects_weight
):
    samples = simulate_samples(draw_positions(4, 300, 4, 16), seed=4)
    reflections = np.random.default_rng(0).permutation(samples.reflections) if is_shuffled else samples.reflections
    multipath_map = MultipathMap(training_samples, RADIO, MOUNTING, anchor_map)

    weights = select_map_weights(compute_information_gain(multipath_map, reflections, samples.position_m))

    assert (weights.anchors > 0) == expects_weight


def test_anchors_with_a_significant_but_negligible_gain_get_no_weight():
    table_gain = np.linspace(0, 0.15, 11)[:, None]
    anchor_gain = np.linspace(0, 0.005, 11)
    gain = np.random.default_rng(0).uniform(0.5, 1.5, (200, 1, 1)) * (table_gain + anchor_gain)

    assert select_map_weights(gain) == MapWeights(table=1.0, anchors=0.0)


def test_log_likelihood_matches_scipy():
    # One anchor, of the far wall, on one cell. Its second reflection has the predicted u plus a grating lobe period.
    anchor_map = AnchorMap(
        anchors=np.array([[48.0, 0, 0, 0, 1, 0, 0.3, 0.05]]),
        detection_rate=np.full((1, 1, 1), 0.7, np.float32),
        clutter_intensity=np.full((1, 1), 0.02, np.float32),
        grid=AnchorGrid(0.0, 0.0, 10.0, ue_z_m=-1.5, u_period=1.0, min_excess_length_m=2.0, length_bin_m=60.0),
    )
    length_m = np.linalg.norm([40, 3, 1.5])
    expected_path = np.array([length_m - np.linalg.norm([8, 3, 1.5]), 3 / length_m, 1])
    errors = np.array([[0.2, 0.04, 0], [-0.5, -1, 0], [0, 0, -1]])  # the last has no strength
    log_likelihood = np.full((1, 2), np.nan)

    reflections = (expected_path + errors).astype(np.float32)
    anchor_map.add_log_likelihood(reflections[None], np.array([[[8.0, 3], [11, 3]]]), 0.5, log_likelihood)

    density = multivariate_t(shape=np.diag([0.3, 0.05]) ** 2, df=4).pdf([[0.2, 0.04], [-0.5, 0]])
    expected = 0.5 * (np.log1p(0.7 * density / 0.02).sum() - 0.7)
    np.testing.assert_allclose(log_likelihood, [[expected, np.nan]], rtol=1e-4)


def test_corrected_reflection_keeps_the_clutter_of_its_measured_length():
    # The anchor is midway between the measured and the corrected length, whose bin has a tenth of the clutter.
    anchor_map = AnchorMap(
        anchors=np.array([[18.0, 0, 0, 0, 1, 0, 1.0, 0.05]]),
        detection_rate=np.full((1, 1, 1), 0.7, np.float32),
        clutter_intensity=np.array([[0.2], [0.02]], np.float32),
        grid=AnchorGrid(0.0, -5.0, 10.0, ue_z_m=0.0, u_period=2.0, min_excess_length_m=0.0, length_bin_m=10.0),
    )
    measured = np.array([[[9, 0, 1]]], np.float32)
    corrected = np.array([[[11, 0, 1]]], np.float32)
    position_m = np.array([[[4.0, 0]]])
    log_likelihood = np.zeros((1, 1))
    corrected_log_likelihood = np.zeros((1, 1))

    anchor_map.add_log_likelihood(measured, position_m, 1.0, log_likelihood)
    anchor_map.add_log_likelihood(measured, position_m, 1.0, corrected_log_likelihood, corrected)

    assert log_likelihood.item() > 0
    assert corrected_log_likelihood == pytest.approx(log_likelihood)


def test_kernel_constants_match_the_reflections():
    for name in ("REFLECTION_EXCESS_LENGTH", "REFLECTION_U", "REFLECTION_STRENGTH"):
        assert getattr(anchor_map_module, name) == getattr(multipath_map_module, name)


@pytest.fixture
def model_path(training_samples, anchor_map, tmp_path):
    gnb_model = _create_synthetic_gnb_model(load_model().pretrained, RADIO)
    layer = replace(gnb_model.height_layers[0], mounting=MOUNTING, fingerprints=training_samples, anchor_map=anchor_map)
    gnb_model = replace(gnb_model, height_layers=(layer,), map_weights=MapWeights(0.3, 0.7))
    save_model(Model.from_gnb_models([gnb_model]), tmp_path / "site.model")
    return tmp_path / "site.model"


def test_stored_model_has_the_same_likelihood(model_path, training_samples, anchor_map):
    samples = simulate_samples(draw_positions(5, 50, 0, 20), seed=5)
    arguments = (samples.reflections, samples.position_m[:, None])
    expected = MultipathMap(training_samples, RADIO, MOUNTING, anchor_map, MapWeights(0.3, 0.7))

    (gnb_model,) = load_model(model_path).gnb_models.values()

    log_likelihood = gnb_model.get_multipath_map(MOUNTING.ue_z_m).compute_log_likelihood(*arguments)
    np.testing.assert_array_equal(log_likelihood, expected.compute_log_likelihood(*arguments))


def test_model_with_rates_of_a_missing_anchor_is_rejected(model_path):
    entries = dict(np.load(model_path))
    entries["anchors0/parameters"] = entries["anchors0/parameters"][:1]
    with model_path.open("wb") as file:
        np.savez(file, **entries)

    with pytest.raises(ModelFileError, match="corrupt"):
        load_model(model_path)
