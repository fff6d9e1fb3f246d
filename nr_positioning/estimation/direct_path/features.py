"""The networks' inputs and the decoding of their outputs.

Stored models depend on every number here, so a change needs a new `NETWORK_FORMAT_VERSION`. `tokens.py` defines the
input of the aligned architecture.
"""

import math
from dataclasses import dataclass

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.jit import compile_kernel
from nr_positioning.core.phasor import compute_phasor
from nr_positioning.estimation.direct_path.tokens import TokenEncoder
from nr_positioning.estimation.frontend.multipath import MultipathEstimator, Paths
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.estimation.model.model import Architecture

# As in `core/mounting.py`. A cached kernel must not read another file's constants; a test checks that they agree.
U_INDEX, V_INDEX, RANGE_INDEX = range(3)

# A row of the output has one candidate's component weights, an NLOS weight, the means and the standard deviations.
COMPONENTS_PER_CANDIDATE = 3  # Assumed.
OUTPUT_MEANS_START = COMPONENTS_PER_CANDIDATE + 1
OUTPUT_STDS_START = OUTPUT_MEANS_START + 3 * COMPONENTS_PER_CANDIDATE

# The paper architecture has one candidate with a constant anchor and scale for (u, v, range in metres). Assumed.
PATCH_COUNT = 16  # of consecutive sub-bands
PAPER_ANCHOR = (0.0, 0.0, 8.0)
PAPER_OUTPUT_SCALE = (0.3, 0.3, 5.0)


@dataclass(eq=False)
class NetworkInputs(ArrayBatch):
    """A network's input, and the transform of its output: (u, v, range) = `anchor` + `output_scale` × output."""

    features: FloatArray  # [snapshots, features]
    anchor: FloatArray  # [snapshots, candidates, 3]; zero for an absent candidate
    output_scale: FloatArray  # [snapshots, 3]; infinite for an unmeasured quantity

    def decode_output(self, output: FloatArray, period_uv: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Convert `output`, [snapshots × candidates, columns], to the weight, mean and std of a `DirectPathMixture`.

        The weight is [snapshots, components]. The mean and std are [snapshots, components, 3], of (u, v, range in
        metres). The direction cosines are wrapped to the grating lobe periods `period_uv`, [2].
        """
        return _decode_output(output, self.anchor, self.output_scale, period_uv)


class FeatureExtractor:
    """Computes the network inputs for the radio and calibration of `multipath_estimator`."""

    def __init__(self, multipath_estimator: MultipathEstimator) -> None:
        front_end = multipath_estimator.front_end
        chain_response = multipath_estimator.calibration.compute_chain_response(front_end.subband_offset_hz)
        self._front_end = front_end
        self._chain_correction = chain_response.conj()
        self._token_encoder = TokenEncoder(multipath_estimator)

    def extract_features(
        self,
        architecture: Architecture,
        subbands: Subbands,
        paths: Paths,
        metadata: SnapshotMetadata,
        is_calibrated: bool,
    ) -> NetworkInputs:
        """Return the inputs of a network of `architecture` for the snapshots of `subbands`, `paths` and `metadata`.

        `is_calibrated` says that the learned array manifold is valid for these snapshots.
        """
        if architecture is Architecture.PAPER:
            return self._extract_paper_features(subbands, metadata)
        return NetworkInputs(*self._token_encoder.encode_paths(subbands, paths, metadata, is_calibrated))

    def _extract_paper_features(self, subbands: Subbands, metadata: SnapshotMetadata) -> NetworkInputs:
        """Return the I/Q of `subbands` by sub-band and antenna, without the RF chains' response and the common phase.

        The front end has removed the coarse delay. Where `metadata` has a ToA range, its flight time is restored.
        """
        front_end = self._front_end
        snapshot_count, antenna_count, subband_count = subbands.csi.shape
        flight_time_s = (subbands.coarse_delay_s - metadata.delay_offset_s) % front_end.delay_period_s
        restored_delay_s = np.where(metadata.has_toa_range, flight_time_s, 0)
        delay_phase_rad = 2 * np.pi * np.outer(restored_delay_s, front_end.subband_offset_hz)
        csi = subbands.csi * self._chain_correction
        common_phase_rad = np.angle(csi[:, 0].sum(1))
        csi *= compute_phasor(-delay_phase_rad - common_phase_rad[:, None])[:, None]
        padded_count = math.ceil(subband_count / PATCH_COUNT) * PATCH_COUNT
        padded = np.zeros((snapshot_count, padded_count, antenna_count), np.complex64)
        padded[:, :subband_count] = csi.transpose(0, 2, 1)

        output_scale = np.tile(PAPER_OUTPUT_SCALE, (snapshot_count, 1))
        output_scale[~metadata.has_toa_range, RANGE_INDEX] = np.inf
        if not front_end.radio.is_planar:
            output_scale[:, V_INDEX] = np.inf
        return NetworkInputs(
            features=padded.view(np.float32).reshape(snapshot_count, -1),
            anchor=np.tile(PAPER_ANCHOR, (snapshot_count, 1, 1)),
            output_scale=output_scale,
        )


@compile_kernel
def _decode_output(
    output: FloatArray, anchor: FloatArray, output_scale: FloatArray, period_uv: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Implement `NetworkInputs.decode_output` for `output` and `period_uv`, with its `anchor` and `output_scale`."""
    snapshot_count, candidate_count, _ = anchor.shape
    weight = np.empty((snapshot_count, candidate_count * COMPONENTS_PER_CANDIDATE))
    mean = np.empty((*weight.shape, 3))
    std = np.empty((*weight.shape, 3))
    for snapshot, component in np.ndindex(weight.shape):
        candidate, local_component = divmod(component, COMPONENTS_PER_CANDIDATE)
        row = output[snapshot * candidate_count + candidate]
        is_present = anchor[snapshot, candidate, RANGE_INDEX] != 0
        weight[snapshot, component] = row[local_component] if is_present else 0  # the lost weight counts as NLOS
        for axis in range(3):
            column = 3 * local_component + axis
            scale = output_scale[snapshot, axis]
            value = anchor[snapshot, candidate, axis]
            if scale < math.inf:
                value += row[OUTPUT_MEANS_START + column] * scale
            if axis != RANGE_INDEX:
                value -= period_uv[axis] * np.rint(value / period_uv[axis])
            mean[snapshot, component, axis] = value
            std[snapshot, component, axis] = row[OUTPUT_STDS_START + column] * scale
    return weight, mean, std
