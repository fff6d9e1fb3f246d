"""Inference of the small-angle and the large-angle network with ONNX Runtime."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import onnxruntime

from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.errors import ModelFileError
from nr_positioning.estimation.direct_path.features import COMPONENTS_PER_CANDIDATE, FeatureExtractor
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.estimation.model.model import Architecture, Model, OnnxNetwork

# The tensor names in the ONNX graphs of stored models.
INPUT_NAME = "features"
OUTPUT_NAME = "answer"

SESSION_CACHE_SIZE = 16  # sessions, of which each network has two. Assumed.
BUFFER_CACHE_SIZE = 8  # batch sizes of each network. Assumed.

# In a narrower band, reflections are indistinguishable from the gains and filters of an uncalibrated array. The
# pretrained networks then only weight the candidates and do not correct their directions: those corrections reduce the
# error by a tenth in simulation, but increase it by more on measured CSI. Assumed.
MIN_CORRECTION_BANDWIDTH_HZ = 8e6


@lru_cache(maxsize=SESSION_CACHE_SIZE)
def _load_session(onnx_graph: bytes, unit_dimension: str = "") -> onnxruntime.InferenceSession:
    """Return the session of `onnx_graph`, which all radios share. It has one thread, so that no other core spins.

    If `unit_dimension` names the input's batch dimension, the session is optimized for a single snapshot.
    """
    options = onnxruntime.SessionOptions()
    if unit_dimension:
        options.add_free_dimension_override_by_name(unit_dimension, 1)
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(onnx_graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no other common base
        raise ModelFileError(
            f"the model has an ONNX graph that is corrupt or cut short ({str(error).strip()}): copy or train it again"
        ) from error


def check_networks(model: Model) -> None:
    """Raise `ModelFileError` unless ONNX Runtime can load every network of `model`."""
    networks = list(model.pretrained.networks)
    for gnb_model in model.gnb_models.values():
        networks += [*gnb_model.pretrained_networks, *gnb_model.networks]
    for network in networks:
        _load_session(network.onnx_graph)


class _BoundBuffers(NamedTuple):
    """The input and output arrays of one batch size, and their binding to a session."""

    features: FloatArray
    output: FloatArray
    session: onnxruntime.InferenceSession
    binding: onnxruntime.IOBinding


class OnnxRunner:
    """Runs `network` on preallocated buffers, which saves a sixth of the time for a single snapshot."""

    def __init__(self, network: OnnxNetwork) -> None:
        self._session = _load_session(network.onnx_graph)
        batch_dimension, feature_count = self._session.get_inputs()[0].shape
        self._single_session = _load_session(network.onnx_graph, str(batch_dimension))
        (output,) = self._session.run([OUTPUT_NAME], {INPUT_NAME: np.zeros((1, feature_count), np.float32)})
        self._rows_per_snapshot, *self._row_shape = output.shape
        self._get_buffers = lru_cache(maxsize=BUFFER_CACHE_SIZE)(self._bind_buffers)

    def run_inference(self, features: FloatArray) -> FloatArray:
        """Return the output for `features`, [snapshots, features]. The rows of each snapshot are consecutive."""
        buffers = self._get_buffers(features.shape)
        buffers.features[:] = features
        buffers.session.run_with_iobinding(buffers.binding)
        return buffers.output.copy()

    def _bind_buffers(self, input_shape: tuple[int, ...]) -> _BoundBuffers:
        """Allocate and bind the buffers for features of `input_shape`."""
        features = np.zeros(input_shape, np.float32)
        output = np.empty((input_shape[0] * self._rows_per_snapshot, *self._row_shape), np.float32)
        session = self._single_session if input_shape[0] == 1 else self._session
        binding = session.io_binding()
        binding.bind_cpu_input(INPUT_NAME, features)
        binding.bind_output(OUTPUT_NAME, "cpu", 0, output.dtype.type, output.shape, output.ctypes.data)
        return _BoundBuffers(features, output, session, binding)


class RegionNetworks:
    """The small-angle and the large-angle network of one `architecture`, in that order in `networks`.

    `is_calibrated` says that they are a site's networks, for which `multipath_estimator` has the learned manifold.
    """

    def __init__(
        self,
        networks: Sequence[OnnxNetwork],
        architecture: Architecture,
        multipath_estimator: MultipathEstimator,
        is_calibrated: bool,
    ) -> None:
        self._small_angle_runner, self._large_angle_runner = map(OnnxRunner, networks)
        self._architecture = architecture
        self._feature_extractor = FeatureExtractor(multipath_estimator)
        self._is_calibrated = is_calibrated
        self._radio = multipath_estimator.front_end.radio
        self._corrects_direction = is_calibrated or self._radio.bandwidth_hz >= MIN_CORRECTION_BANDWIDTH_HZ

    def predict_mixture(
        self, subbands: Subbands, paths: Paths, metadata: SnapshotMetadata, is_large_angle: list[bool]
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the `weight`, `mean` and `std` of a `DirectPathMixture` for `subbands`, `paths` and `metadata`.

        `is_large_angle` selects the network for each snapshot.
        """
        inputs = self._feature_extractor.extract_features(
            self._architecture, subbands, paths, metadata, self._is_calibrated
        )
        output = self._run_networks(inputs.features, is_large_angle)
        weight, mean, std = inputs.decode_output(output, self._radio.grating_lobe_period_uv)
        if not self._corrects_direction:  # the discarded correction is added to the standard deviation
            candidate_direction = inputs.anchor.repeat(COMPONENTS_PER_CANDIDATE, 1)[..., :2]
            correction = self._radio.wrap_direction_cosines(mean[..., :2] - candidate_direction)
            std[..., :2] = np.hypot(std[..., :2], correction)
            mean[..., :2] = candidate_direction
        return weight, mean, std

    def _run_networks(self, features: FloatArray, is_large_angle: list[bool]) -> FloatArray:
        """Run each row of `features` through the network that `is_large_angle` selects, and preserve their order."""
        if not any(is_large_angle):
            return self._small_angle_runner.run_inference(features)
        if all(is_large_angle):
            return self._large_angle_runner.run_inference(features)
        order = np.argsort(is_large_angle, kind="stable")
        small_angle_count = is_large_angle.count(False)
        small_angle_output = self._small_angle_runner.run_inference(features[order[:small_angle_count]])
        large_angle_output = self._large_angle_runner.run_inference(features[order[small_angle_count:]])
        sorted_output = np.concatenate([small_angle_output, large_angle_output])
        return sorted_output.reshape(len(features), -1)[order.argsort()].reshape(sorted_output.shape)
