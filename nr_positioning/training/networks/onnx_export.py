"""Converts between a PyTorch network and its form in a model file."""

import copy
import logging

import numpy as np
import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from nr_positioning.core.array_types import FloatArray
from nr_positioning.estimation.model.model import OnnxNetwork
from nr_positioning.training.networks.transformer import MixtureDensityNetwork

ONNX_OPSET = 20  # Assumed, and pinned so that a model from a newer PyTorch still runs with ONNX Runtime 1.20
INITIALIZER_DTYPE = "<f4"  # of the raw data of a weight in an ONNX graph

logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # each export would warn that torchvision is not installed

# Tracing takes seconds, so it runs once for each list of layers and feature count.
_graph_by_structure: dict[tuple[str, int], onnx.ModelProto] = {}


def export_network(network: MixtureDensityNetwork, feature_count: int) -> OnnxNetwork:
    """Export `network` as an ONNX graph that takes any number of snapshots with `feature_count` features each."""
    from onnxscript.optimizer import optimize_ir  # the import takes seconds, and fine-tuning does not need it

    weights = _extract_weights(network)
    structure = (str(network), feature_count)
    if structure not in _graph_by_structure:
        _graph_by_structure[structure] = _trace_network(copy.deepcopy(network).eval(), feature_count)
    model = onnx_ir.from_proto(_graph_by_structure[structure])
    for name, value in weights.items():
        model.graph.initializers[name].const_value = onnx_ir.tensor(value.astype(np.float32))
    optimize_ir(model)  # folds weights into other constants, so it must follow their replacement
    ClearMetadataAndDocStringPass()(model)  # the metadata has stack traces, with the training machine's paths
    return OnnxNetwork(onnx_ir.to_proto(model).SerializeToString(), weights)


def replace_network_weights(stored_network: OnnxNetwork, network: MixtureDensityNetwork) -> OnnxNetwork:
    """Return `stored_network` with the weights of `network`, which has the same architecture. Nothing is traced.

    The export has transposed and renamed the weight of each layer without a bias, so those are identified by value.
    """
    weights = _extract_weights(network)
    model = onnx.load_model_from_string(stored_network.onnx_graph)
    initializer_by_name = {initializer.name: initializer for initializer in model.graph.initializer}
    initializer_by_value = {initializer.raw_data: initializer for initializer in model.graph.initializer}
    for name, value in weights.items():
        if name in initializer_by_name:
            initializer_by_name[name].raw_data = value.astype(INITIALIZER_DTYPE).tobytes()
        else:
            initializer = initializer_by_value[stored_network.weights[name].T.astype(INITIALIZER_DTYPE).tobytes()]
            initializer.raw_data = value.T.astype(INITIALIZER_DTYPE).tobytes()
    return OnnxNetwork(model.SerializeToString(), weights)


def _extract_weights(network: MixtureDensityNetwork) -> dict[str, FloatArray]:
    """Return the weights of `network` by name, in the half precision that both a graph and a model file then hold."""
    return {name: value.half().numpy() for name, value in network.state_dict().items()}


def _trace_network(network: MixtureDensityNetwork, feature_count: int) -> onnx.ModelProto:
    """Return the unoptimized graph of `network` for `feature_count` features, with an initializer for each weight."""
    program = torch.onnx.export(
        network,
        (torch.zeros(2, feature_count),),  # an example input; the exporter would treat a batch size of 1 as fixed
        input_names=["features"],
        output_names=["answer"],  # the names are part of the model format
        dynamic_shapes=({0: torch.export.Dim("snapshots")},),
        opset_version=ONNX_OPSET,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def restore_network(stored_network: OnnxNetwork, template: MixtureDensityNetwork) -> MixtureDensityNetwork:
    """Return a copy of `template` with the weights of `stored_network`, which must have the same architecture."""
    network = copy.deepcopy(template)
    network.load_state_dict({name: torch.tensor(value) for name, value in stored_network.weights.items()})
    return network
