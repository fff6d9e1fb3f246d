"""Pretraining on simulated channels, the networks' loss, and their export."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from command_line import run_command
from plane_waves import RADIO, compute_nees, create_snapshot
from scipy.stats import norm

from nr_positioning import Locator, Refusal
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot, Timing
from nr_positioning.estimation.direct_path.inference import OnnxRunner
from nr_positioning.estimation.model.model import Architecture, Model, PretrainedModel
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.estimation.pipeline import EstimationPipeline, Method
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.channels import draw_channels
from nr_positioning.training.networks import pretraining
from nr_positioning.training.networks.dataset import simulate_examples
from nr_positioning.training.networks.factory import build_network
from nr_positioning.training.networks.onnx_export import export_network, restore_network
from nr_positioning.training.networks.transformer import NLOS_LOG_DENSITY

MISSING_FIX_ERROR_M = 99


@pytest.fixture(scope="module")
def examples():
    """Return examples from a seed that no training in this module uses."""
    rng = np.random.default_rng(100)
    return simulate_examples(rng, RADIO, count=1000, max_range_m=60, calibrated_fraction=0.5, toa_fraction=0.5)


@pytest.fixture(scope="module")
def untrained_model(examples):
    torch.manual_seed(0)
    network = export_network(build_network(Architecture.ALIGNED), examples.features.shape[1])
    return Model(PretrainedModel(None, (network, network)))


def restore_aligned_network(stored_network):
    return restore_network(stored_network, build_network(Architecture.ALIGNED))


def compute_mean_loss(stored_network, examples):
    features = torch.from_numpy(examples.features).float()
    network = restore_aligned_network(stored_network)
    return network.compute_negative_log_likelihood(features, torch.from_numpy(examples.target)).mean().item()


def compute_median_error_m(model, method, channels):
    """Return the median position error on `channels`, over valid and invalid fixes."""
    pipeline = EstimationPipeline(RADIO, model.pretrained, method)
    snapshots = [Snapshot(0, None, RADIO, Timing.ONE_WAY, mounting=mounting) for mounting in channels.mountings]
    fixes = pipeline.locate_without_monitoring(snapshots, pipeline.front_end.compute_subbands(channels.csi))
    errors_m = np.linalg.norm([fix.position_m for fix in fixes] - channels.position_m, axis=1)
    return np.median(np.nan_to_num(errors_m, nan=MISSING_FIX_ERROR_M))


@pytest.mark.parametrize(
    "radio",
    [
        pytest.param(Radio.create_uniform(tone_count=273, tone_spacing_hz=360e3), id="fapi_resource_blocks"),
        pytest.param(
            Radio.create_uniform(3.6e9, column_count=2, tone_count=48, tone_spacing_hz=400e3, polarisation_count=2),
            id="dual_polarised",
        ),
        pytest.param(
            Radio.create_uniform(3.6e9, column_count=8, tone_count=300, antenna_spacing_m=0.06, row_count=4), id="panel"
        ),
    ],
)
def test_pretrain_command_writes_model_for_the_radio_and_maximum_range(radio, tmp_path):
    position_m = np.array([88.0, 20.0, -6.0])
    snapshot = create_snapshot(position_m, radio)
    recording_path = tmp_path / "recording.npz"
    model_path = tmp_path / "radio.model"
    radio_arrays = {"frequency_hz": radio.frequency_hz, "antenna_position_m": radio.antenna_position_m}
    np.savez(recording_path, csi=snapshot.csi[None], stamp_ns=[1], timing="one_way", **radio_arrays)

    run_command("pretrain", recording_path, "--out", model_path, "--effort", "0.04", "--reach-m", "100")

    locator = Locator.load(model_path)
    fix = locator.locate(snapshot)
    assert locator.model_id != load_model().id
    assert fix.valid
    assert compute_nees(fix, position_m) < 9
    assert np.linalg.norm(fix.position_m - position_m) < 1.6  # 1° at this range
    with pytest.raises(Refusal, match="another radio"):
        locator.locate(create_snapshot(position_m))


def test_pretraining_from_random_weights_reduces_loss_on_unseen_channels(examples, untrained_model, monkeypatch):
    """The default model is replaced, because its weights would pass this test without any training."""
    schedule = pretraining.PretrainingSchedule(channel_count=3000, step_count=80, learning_rate=5e-3)
    parameters = replace(pretraining.PARAMETERS, radio_schedule=schedule, batch_size=128)
    monkeypatch.setattr(pretraining, "PARAMETERS", parameters)
    monkeypatch.setattr(pretraining, "load_model", lambda: untrained_model)

    small_angle_network, large_angle_network = pretraining.pretrain_radio_model(RADIO).pretrained.networks

    untrained_loss = compute_mean_loss(untrained_model.pretrained.networks[0], examples)
    assert compute_mean_loss(small_angle_network, examples) < untrained_loss - 0.8
    assert compute_mean_loss(large_angle_network, examples) < untrained_loss - 0.8


def test_adapted_model_beats_first_path_and_untrained_model_does_not(untrained_model):
    rng = np.random.default_rng(1)
    channels = draw_channels(rng, RADIO, ArrayErrors.draw_random(rng, RADIO, np.ones(50)), 1500)

    adapted_model = pretraining.pretrain_radio_model(RADIO, training_scale=0.01)

    first_path_error_m = compute_median_error_m(adapted_model, Method.FIRST_PATH, channels)
    assert compute_median_error_m(adapted_model, Method.TRANSFORMER, channels) < 0.9 * first_path_error_m
    assert compute_median_error_m(untrained_model, Method.TRANSFORMER, channels) > 0.97 * first_path_error_m


def test_stored_weights_match_the_onnx_graph(examples):
    stored_network = load_model().pretrained.networks[1]
    features = examples.features[:128].astype(np.float32)

    onnx_output = OnnxRunner(stored_network).run_inference(features)
    torch_output = restore_aligned_network(stored_network)(torch.from_numpy(features)).detach()

    np.testing.assert_allclose(onnx_output, torch_output, rtol=2e-3, atol=1e-3)


def test_each_export_has_the_weights_of_its_network(examples):
    features = examples.features[:16].astype(np.float32)

    for stored_network in load_model().pretrained.networks:
        exported_network = export_network(restore_aligned_network(stored_network), features.shape[1])

        expected_output = OnnxRunner(stored_network).run_inference(features)
        output = OnnxRunner(exported_network).run_inference(features)
        np.testing.assert_allclose(output, expected_output, rtol=2e-3, atol=1e-3)


def test_loss_equals_negative_log_likelihood_of_the_mixture(examples):
    network = restore_aligned_network(load_model().pretrained.networks[0])
    features = torch.from_numpy(examples.features[:50]).float()
    target = examples.target[:50]

    loss = network.compute_negative_log_likelihood(features, torch.from_numpy(target)).detach()

    output = network(features).detach().double().numpy().reshape(50, 4, -1)  # [examples, candidates, outputs]
    weight, mean, std = np.split(output, [4, 13], -1)
    densities = norm.pdf(target[:, :, None], mean.reshape(50, 4, 3, 3), std.reshape(50, 4, 3, 3)) * np.sqrt(2 * np.pi)
    los_density = (weight[..., :3] * np.nanprod(densities, -1)).sum((1, 2))
    measured_axis_count = np.count_nonzero(np.isfinite(target[:, 0]), axis=1)
    nlos_density = weight[..., 3].sum(1) * np.exp(NLOS_LOG_DENSITY * measured_axis_count)
    np.testing.assert_allclose(loss, -np.log(los_density + nlos_density), atol=1e-3)


def test_exported_graph_contains_no_source_paths(untrained_model):
    assert b".py" not in untrained_model.pretrained.networks[0].onnx_graph
