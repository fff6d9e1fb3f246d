"""The replacement of the weights in an exported network, against PyTorch."""

import numpy as np
import pytest
import torch
from plane_waves import RADIO

from nr_positioning.estimation.direct_path.inference import OnnxRunner
from nr_positioning.estimation.model.model import Architecture
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.training.networks.dataset import simulate_examples
from nr_positioning.training.networks.factory import build_network
from nr_positioning.training.networks.onnx_export import replace_network_weights


@pytest.mark.parametrize("region_index", [0, 1])
def test_graph_with_replaced_weights_computes_the_new_network(region_index):
    torch.manual_seed(0)
    network = build_network(Architecture.ALIGNED).half().float()
    examples = simulate_examples(np.random.default_rng(0), RADIO, 16, 30, calibrated_fraction=0.5, toa_fraction=0.5)
    features = examples.features.astype(np.float32)

    stored_network = replace_network_weights(load_model().pretrained.networks[region_index], network)

    expected_output = network(torch.from_numpy(features)).detach()
    np.testing.assert_allclose(OnnxRunner(stored_network).run_inference(features), expected_output, atol=1e-4)
