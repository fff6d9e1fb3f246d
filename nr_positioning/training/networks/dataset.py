"""Training examples for the networks: built from snapshots, simulated, and split into the two angular regions."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nr_positioning.core.array_batch import ArrayBatch
from nr_positioning.core.array_types import FloatArray
from nr_positioning.core.mounting import U_INDEX
from nr_positioning.core.radio import Radio
from nr_positioning.estimation.direct_path.features import FeatureExtractor
from nr_positioning.estimation.direct_path.region import compute_region_boundary_u
from nr_positioning.estimation.frontend.multipath import MultipathEstimator
from nr_positioning.estimation.frontend.snapshot_metadata import SnapshotMetadata
from nr_positioning.estimation.frontend.subbands import SubbandExtractor, Subbands
from nr_positioning.estimation.model.model import Architecture
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.channels import draw_channels, draw_environment, draw_radio

REGION_NAMES = ("small angles", "large angles")
REGION_OVERLAP_U = 0.04  # Assumed: each region's network is also trained this far into the other region
REFERENCE_ANTENNA_COUNT = 4  # for which batch sizes and schedules are stated. Assumed: that of the default radio.
ESTIMATOR_CACHE_SIZE = 4  # radios. Assumed.


@dataclass(frozen=True)
class SimulationParameters:
    """Settings of the simulated examples. A severity scales an array's errors; 1 is a typical factory calibration."""

    batch_size: int = 256  # Snapshots in one environment, for the reference array. Assumed.
    antenna_count_exponent: float = 0.5  # A larger array's batch shrinks with this power of its antenna count. Assumed.
    arrays_per_batch: int = 16  # Assumed.
    calibrated_severity_range: tuple[float, float] = (0.02, 0.2)  # What a site calibration leaves. Assumed.
    uncalibrated_severity_range: tuple[float, float] = (0.25, 1.3)  # Assumed.
    # Of random chain phases, so that the networks learn to reject a first path that fits no direction. Assumed.
    restart_probability: float = 0.01
    unknown_height_probability: float = 0.15  # Assumed.
    # The SNR gain of averaging is at least that of tones with this spacing. Assumed.
    max_tone_spacing_hz: float = 90e3


PARAMETERS = SimulationParameters()


@dataclass(frozen=True, eq=False)
class TrainingExamples(ArrayBatch):
    """Network inputs with their targets."""

    features: FloatArray  # [examples, features] in half precision
    # [examples, candidates, 3] the true (u, v, range) minus the candidate's, in the network's output units.
    # NaN on an axis that is not measured.
    target: FloatArray
    region_margin: FloatArray  # [examples, 2] the true |u| and MUSIC's, minus the boundary between the regions


def build_examples(
    estimator: MultipathEstimator,
    architecture: Architecture,
    subbands: Subbands,
    metadata: SnapshotMetadata,
    is_calibrated: bool,
    truth: FloatArray,
) -> TrainingExamples:
    """Build examples for `architecture` from the valid `subbands` and their `metadata`, with the locator's own code.

    `is_calibrated` tells the network that `estimator` has a site calibration. `truth` is (u, v, range), [snapshots, 3].
    """
    radio = estimator.front_end.radio
    paths = estimator.estimate_paths(subbands)
    inputs = FeatureExtractor(estimator).extract_features(architecture, subbands, paths, metadata, is_calibrated)
    # The network predicts (truth - anchor) / output_scale, where the anchor is a candidate's (u, v, range).
    anchor_offset = truth[:, None] - inputs.anchor
    anchor_offset[..., :2] = radio.wrap_direction_cosines(anchor_offset[..., :2])
    output_scale = np.where(np.isfinite(inputs.output_scale), inputs.output_scale, np.nan)  # NaN if not measured
    target = anchor_offset / output_scale[:, None]
    true_and_music_u = np.column_stack([truth[:, U_INDEX], paths.music_estimate[:, U_INDEX]])
    region_margin = abs(true_and_music_u) - compute_region_boundary_u(radio)
    examples = TrainingExamples(inputs.features.astype(np.float16), target.astype(np.float32), region_margin)
    return examples[subbands.error_code == 0]


def simulate_examples(
    rng: np.random.Generator,
    radio: Radio | None,
    count: int,
    max_range_m: float,
    calibrated_fraction: float,
    toa_fraction: float,
) -> TrainingExamples:
    """Simulate at least `count` examples within `max_range_m`, with random environments and array errors from `rng`.

    If `radio` is None, each batch has a random radio. On average `calibrated_fraction` of the examples have an array
    with a site calibration, and `toa_fraction` have a delay that gives the range.
    """
    batches = []
    while count > 0:
        batch = _simulate_batch(rng, radio or draw_radio(rng), max_range_m, calibrated_fraction, toa_fraction)
        batches.append(batch)
        count -= len(batch)
    return TrainingExamples.concatenate(batches)


def split_by_region(examples: TrainingExamples) -> tuple[TrainingExamples, TrainingExamples]:
    """Return the `examples` for the small-angle network and for the large-angle network.

    Each gets those whose true angle is in its region, and those that MUSIC assigns to it, even by mistake. Both
    regions are widened by `REGION_OVERLAP_U`, so an example can be in both results.
    """
    is_small_angle = examples.region_margin.min(1) < REGION_OVERLAP_U
    is_large_angle = examples.region_margin.max(1) > -REGION_OVERLAP_U
    return examples[is_small_angle], examples[is_large_angle]


def _simulate_batch(
    rng: np.random.Generator, radio: Radio, max_range_m: float, calibrated_fraction: float, toa_fraction: float
) -> TrainingExamples:
    """Simulate examples of `radio` within `max_range_m`, in one random environment from `rng`.

    `calibrated_fraction` is the probability that the whole batch has a site calibration, and `toa_fraction` that an
    example's delay gives the range. The channels are computed directly on the sub-bands, with the SNR that averaging
    the tones would give.
    """
    estimator = _create_subband_estimator(radio)
    subband_radio = estimator.front_end.radio
    antenna_count, tone_count = radio.shape
    array_count = PARAMETERS.arrays_per_batch
    batch_size_scale = min(REFERENCE_ANTENNA_COUNT / antenna_count, 1) ** PARAMETERS.antenna_count_exponent
    snapshots_per_array = math.ceil(PARAMETERS.batch_size / array_count * batch_size_scale)
    snapshot_count = array_count * snapshots_per_array

    is_calibrated = rng.random() < calibrated_fraction
    severity_range = PARAMETERS.calibrated_severity_range if is_calibrated else PARAMETERS.uncalibrated_severity_range
    array_errors = ArrayErrors.draw_random(rng, subband_radio, rng.uniform(*severity_range, array_count))
    array_errors = array_errors.randomize_chain_phases(rng, rng.random(array_count) < PARAMETERS.restart_probability)

    averaged_tone_count = max(tone_count, subband_radio.bandwidth_hz / PARAMETERS.max_tone_spacing_hz)
    snr_gain_db = 10 * math.log10(averaged_tone_count / subband_radio.shape[1])
    environment = draw_environment(rng)
    channels = draw_channels(rng, subband_radio, array_errors, snapshot_count, environment, max_range_m, snr_gain_db)

    has_toa_range = rng.random(snapshot_count) < toa_fraction
    has_height = rng.random(snapshot_count) > PARAMETERS.unknown_height_probability
    metadata = SnapshotMetadata(
        has_toa_range=has_toa_range,
        delay_offset_s=np.where(has_toa_range, 0.0, np.nan),
        path_length_factor=np.ones(snapshot_count),
        ue_z_m=np.where(has_height, channels.position_m[:, 2], np.nan),
        axes=channels.axes,
    )
    subbands = estimator.front_end.compute_subbands(channels.csi)
    return build_examples(
        estimator, Architecture.ALIGNED, subbands, metadata, is_calibrated, channels.true_measurements
    )


@lru_cache(maxsize=ESTIMATOR_CACHE_SIZE)
def _create_subband_estimator(radio: Radio) -> MultipathEstimator:
    """Return an estimator for an ideal array whose tones are the sub-bands of `radio`."""
    return MultipathEstimator(SubbandExtractor(radio).create_decimated_front_end())
