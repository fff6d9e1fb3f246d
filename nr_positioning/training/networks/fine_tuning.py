"""Trains the two region networks of a site model on labelled sequences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from tqdm import tqdm

from nr_positioning.core.mounting import RANGE_INDEX
from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.model.model import Architecture, OnnxNetwork, PretrainedModel
from nr_positioning.training.networks.augmentation import augment_snapshots
from nr_positioning.training.networks.dataset import (
    REGION_NAMES,
    TrainingExamples,
    build_examples,
    simulate_examples,
    split_by_region,
)
from nr_positioning.training.networks.factory import build_network
from nr_positioning.training.networks.onnx_export import export_network, replace_network_weights, restore_network
from nr_positioning.training.networks.training_loop import create_batch_sampler, train_network
from nr_positioning.training.sequences import SNAPSHOT_BATCH_SIZE, TrainingSequence


@dataclass(frozen=True)
class TrainingSchedule:
    """The length and rate of training: first one network on all angles, and then a copy of it for each region."""

    shared_step_count: int
    region_step_count: int
    learning_rate: float


@dataclass(frozen=True)
class FineTuningParameters:
    """Settings of the training of a site's networks, at a `training_scale` of 1."""

    augmentations_per_snapshot: float = 6  # Assumed.
    max_augmented_example_count: int = 40_000  # Assumed.
    simulated_example_count: int = 8000  # Assumed.
    relative_range_jitter: float = 0.02  # The std of the shift of each example's delay and range label. Assumed.
    recorded_batch_size: int = 192  # Recorded and augmented examples in each batch. Assumed.
    simulated_batch_size: int = 48  # Simulated examples in each batch. Assumed.
    # For pretrained networks. Assumed: a longer one overfits the recording.
    fine_tuning_schedule: TrainingSchedule = TrainingSchedule(700, 100, 1.5e-3)
    random_start_schedule: TrainingSchedule = TrainingSchedule(3000, 400, 3e-3)  # For the paper's network. Assumed.
    region_learning_rate_divisor: float = 6  # Assumed.
    # With n snapshots, fewer than this count N, the step counts are scaled by (n / N) ** exponent.
    full_schedule_snapshot_count: int = 3000  # Assumed.
    short_schedule_exponent: float = 0.7  # Assumed.


PARAMETERS = FineTuningParameters()


def train_site_networks(
    rng: np.random.Generator,
    model: PretrainedModel,
    sequences: Sequence[TrainingSequence],
    calibration: ArrayCalibration,
    architecture: Architecture,
    training_scale: float = 1.0,
) -> tuple[OnnxNetwork, OnnxNetwork]:
    """Train the small-angle and large-angle networks on the labelled `sequences` with the array `calibration`.

    The aligned `architecture` starts from the pretrained `model`, and each batch includes simulated examples, so that
    its uncertainty stays realistic on channels that the recordings lack. The paper's starts from random weights.
    `training_scale` multiplies the step counts and, below 1, the amount of generated data.
    """
    snapshot_count = sum(map(len, sequences))
    augmentations_per_snapshot = min(training_scale, 1) * min(
        PARAMETERS.augmentations_per_snapshot, PARAMETERS.max_augmented_example_count / snapshot_count
    )
    batches = chain.from_iterable(
        generate_sequence_examples(rng, sequence, calibration, architecture, augmentations_per_snapshot)
        for sequence in sequences
    )
    recorded_examples = TrainingExamples.concatenate(list(tqdm(batches, "augmenting", unit=" batches", disable=None)))
    sources = [(recorded_examples, PARAMETERS.recorded_batch_size)]
    feature_count = recorded_examples.features.shape[1]
    snapshot_fraction = min(1, snapshot_count / PARAMETERS.full_schedule_snapshot_count)
    schedule_scale = training_scale * snapshot_fraction**PARAMETERS.short_schedule_exponent

    network = build_network(architecture, feature_count)
    schedule = PARAMETERS.random_start_schedule
    if architecture is Architecture.ALIGNED:
        network = restore_network(model.networks[0], network)
        schedule = PARAMETERS.fine_tuning_schedule
        has_toa_range = sequences[0].build_snapshot_metadata(calibration).has_toa_range[0]
        simulated_examples = simulate_examples(
            rng,
            sequences[0].radio,
            count=max(round(PARAMETERS.simulated_example_count * min(schedule_scale, 1)), 1),
            max_range_m=model.max_range_m,
            calibrated_fraction=1.0,
            toa_fraction=1.0 if has_toa_range else 0.0,
        )
        sources.append((simulated_examples, PARAMETERS.simulated_batch_size))

    shared_step_count = round(schedule.shared_step_count * schedule_scale)
    sampler = create_batch_sampler(rng, sources)
    shared_network = train_network(network, sampler, shared_step_count, schedule.learning_rate, "all angles")

    def train_region_network(region_index: int) -> OnnxNetwork:
        """Train and export a copy of the shared network for `region_index`: 0 for small angles, 1 for large."""
        # Half of each batch still comes from all angles, because a region can contain little of the route.
        half_sources = [
            (subset, batch_size // 2)
            for examples, batch_size in sources
            for subset in (examples, split_by_region(examples)[region_index])
        ]
        region_network = train_network(
            shared_network,
            create_batch_sampler(rng, half_sources),
            step_count=round(schedule.region_step_count * schedule_scale),
            learning_rate=schedule.learning_rate / PARAMETERS.region_learning_rate_divisor,
            progress_label=REGION_NAMES[region_index],
        )
        if architecture is Architecture.ALIGNED:
            return replace_network_weights(model.networks[0], region_network)
        return export_network(region_network, feature_count)

    return train_region_network(0), train_region_network(1)


def generate_sequence_examples(
    rng: np.random.Generator,
    sequence: TrainingSequence,
    calibration: ArrayCalibration,
    architecture: Architecture,
    augmentations_per_snapshot: float,
) -> Iterator[TrainingExamples]:
    """Yield batches of examples for `architecture` from the labelled `sequence` with the array `calibration`.

    The snapshots themselves come first, followed by `augmentations_per_snapshot` times as many augmented ones.
    Where the delay gives the range, each example's delay and range label are shifted by the same random distance, so
    that the network learns a range bias that is smooth in the range.
    """
    estimator = sequence.create_multipath_estimator(calibration)
    metadata = sequence.build_snapshot_metadata(calibration)
    truth = sequence.true_measurements
    index_batches = np.array_split(np.arange(len(sequence)), len(sequence) // SNAPSHOT_BATCH_SIZE + 1)
    original_batches = ((sequence.subbands[indices], indices) for indices in index_batches)
    augmented_count = round(augmentations_per_snapshot * len(sequence))
    augmented_batches = augment_snapshots(rng, estimator, sequence.subbands, truth, augmented_count)

    for subbands, indices in chain(original_batches, augmented_batches):
        labels = truth[indices]
        jitter_m = labels[:, RANGE_INDEX] * PARAMETERS.relative_range_jitter * rng.normal(size=len(indices))
        jitter_m = np.where(metadata.has_toa_range[indices], jitter_m, 0)
        labels[:, RANGE_INDEX] += jitter_m
        jitter_s = metadata.path_length_factor[indices] * jitter_m / SPEED_OF_LIGHT_M_PER_S
        shifted_subbands = replace(subbands, coarse_delay_s=subbands.coarse_delay_s + jitter_s)
        yield build_examples(
            estimator, architecture, shifted_subbands, metadata[indices], is_calibrated=True, truth=labels
        )
