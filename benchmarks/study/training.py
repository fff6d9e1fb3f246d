"""The training procedure of every network: the same examples, loss, optimizer, hyperparameter search and CPU time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from benchmarks.study.methods import compute_absolute_errors, create_network_estimator
from benchmarks.study.samples import SampleSet, StudyData
from nr_positioning.estimation.frontend.array_calibration import ArrayCalibration
from nr_positioning.estimation.model.model import Architecture
from nr_positioning.training.networks.dataset import TrainingExamples, split_by_region
from nr_positioning.training.networks.fine_tuning import generate_sequence_examples
from nr_positioning.training.networks.onnx_export import export_network
from nr_positioning.training.networks.training_loop import BatchSampler, create_batch_sampler, train_network
from nr_positioning.training.networks.transformer import MixtureDensityNetwork

REGION_INDICES = (0, 1)  # small and large angles
TIMED_STEP_COUNT = 20


@dataclass(frozen=True)
class ScheduleParameters:
    """The augmentation, the hyperparameter search and the fine-tuning that follows it."""

    # Augmented copies of each sample. Assumed.
    augmentation_count: int = 3
    # A batch holds this many original examples and as many augmented ones. Assumed.
    half_batch_size: int = 96
    # The learning rates to search. Assumed: half a decade apart.
    learning_rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2)
    # The schedule on which every rate is tried, as a fraction of the longest. Assumed.
    search_step_fraction: float = 1 / 9
    # The schedules on which the best rate is then tried, likewise. Assumed: each is three times the previous one.
    longer_step_fractions: tuple[float, ...] = (1 / 3, 1.0)
    # Fine-tuning steps, as a fraction of the best trial's. Assumed.
    fine_tuning_step_fraction: float = 1 / 5
    # Fine-tuning learning rate, as a fraction of the best trial's. Assumed.
    fine_tuning_rate_fraction: float = 1 / 6


SCHEDULE = ScheduleParameters()


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The training samples as the input features of one architecture, with what validation needs."""

    original: TrainingExamples
    augmented: TrainingExamples
    architecture: Architecture
    calibration: ArrayCalibration
    validation: SampleSet

    @classmethod
    def from_samples(
        cls, architecture: Architecture, data: StudyData, calibration: ArrayCalibration, seed: int
    ) -> Self:
        """Compute the features of `architecture` for `data` with `calibration`. `seed` seeds the augmentation."""
        sequence = data.training.create_valid_sequence()
        rng = np.random.default_rng(seed)
        batches = generate_sequence_examples(rng, sequence, calibration, architecture, SCHEDULE.augmentation_count)
        examples = TrainingExamples.concatenate(list(batches))  # the original examples come first
        return cls(examples[: len(sequence)], examples[len(sequence) :], architecture, calibration, data.validation)

    @property
    def feature_count(self) -> int:
        """The length of an example's feature vector."""
        return int(self.original.features.shape[1])

    def create_sampler(self, rng: np.random.Generator, region_index: int | None = None) -> BatchSampler:
        """Create a sampler that draws batches with `rng`, from the region `region_index` or else from all angles."""
        sources = [self.original, self.augmented]
        if region_index is not None:
            sources = [split_by_region(examples)[region_index] for examples in sources]
        return create_batch_sampler(rng, [(examples, SCHEDULE.half_batch_size) for examples in sources])

    def compute_validation_error_m(self, network: MixtureDensityNetwork) -> float:
        """Compute the mean position error of `network` on the validation samples."""
        onnx_network = export_network(network, self.feature_count)
        estimator = create_network_estimator([onnx_network], self.architecture, self.calibration)
        return float(compute_absolute_errors(estimator, self.validation).position_m.mean())


class TrainingTask(NamedTuple):
    """An untrained network and its data. Training works on copies, so every trial starts from the same weights."""

    initial_network: MixtureDensityNetwork
    data: TrainingData


@dataclass(frozen=True, eq=False)
class Trial:
    """A trained network with its hyperparameters, its training time and its mean position error."""

    network: MixtureDensityNetwork
    learning_rate: float
    step_count: int
    cpu_s: float
    validation_error_m: float


def run_trial(rng: np.random.Generator, task: TrainingTask, learning_rate: float, step_count: int) -> Trial:
    """Train the network of `task` for `step_count` steps at `learning_rate`, with batches from `rng`."""
    start_s = time.process_time()
    sampler = task.data.create_sampler(rng)
    network = train_network(task.initial_network, sampler, step_count, learning_rate, f"rate {learning_rate}")
    cpu_s = time.process_time() - start_s
    return Trial(network, learning_rate, step_count, cpu_s, task.data.compute_validation_error_m(network))


def select_best_trial(trials: list[Trial]) -> Trial:
    """Select the one of `trials` with the lowest validation error."""
    return min(trials, key=lambda trial: trial.validation_error_m)


def measure_step_times(tasks: Sequence[TrainingTask], round_count: int) -> list[float]:
    """Measure the CPU time in s of one training step for each of `tasks`, as the median of `round_count` rounds.

    The tasks are interleaved, because even CPU time increases while the machine is busy.
    """
    rng = np.random.default_rng(0)
    times_s = [
        [run_trial(rng, task, SCHEDULE.learning_rates[0], TIMED_STEP_COUNT).cpu_s for task in tasks]
        for _ in range(round_count)
    ]
    return list((np.median(times_s, axis=0) / TIMED_STEP_COUNT).tolist())


def search_hyperparameters(seed: int, task: TrainingTask, max_step_count: float) -> list[Trial]:
    """Try each learning rate briefly on `task`, then the best rate for up to `max_step_count` steps, with `seed`."""
    rng = np.random.default_rng(seed)
    search_step_count = math.ceil(SCHEDULE.search_step_fraction * max_step_count)
    trials = [run_trial(rng, task, learning_rate, search_step_count) for learning_rate in SCHEDULE.learning_rates]
    for fraction in SCHEDULE.longer_step_fractions:
        learning_rate = select_best_trial(trials).learning_rate
        trials.append(run_trial(rng, task, learning_rate, math.ceil(fraction * max_step_count)))
    return trials


def fine_tune_network(
    rng: np.random.Generator, trial: Trial, data: TrainingData, is_split: bool
) -> list[MixtureDensityNetwork]:
    """Fine-tune the network of `trial` on `data`, with batches from `rng`.

    With `is_split`, each region gets its own copy and half of the steps, so that the total is the same.
    """
    region_indices = REGION_INDICES if is_split else (None,)
    step_count = round(trial.step_count * SCHEDULE.fine_tuning_step_fraction / len(region_indices))
    learning_rate = trial.learning_rate * SCHEDULE.fine_tuning_rate_fraction
    return [
        train_network(trial.network, data.create_sampler(rng, region_index), step_count, learning_rate, "fine-tuning")
        for region_index in region_indices
    ]


def train_independent_networks(
    rng: np.random.Generator, task: TrainingTask, trial: Trial
) -> list[MixtureDensityNetwork]:
    """Train the network of `task` from scratch for each region, as the paper does, with batches from `rng`.

    The steps of `trial` and of its fine-tuning are divided in proportion to the regions' sample counts.
    """
    sample_counts = np.array([len(examples) for examples in split_by_region(task.data.original)])
    total_step_count = trial.step_count * (1 + SCHEDULE.fine_tuning_step_fraction)
    step_counts = np.rint(total_step_count * sample_counts / sample_counts.sum()).astype(int).tolist()
    networks = []
    for region_index, step_count in zip(REGION_INDICES, step_counts, strict=True):
        sampler = task.data.create_sampler(rng, region_index)
        networks.append(train_network(task.initial_network, sampler, step_count, trial.learning_rate, "independent"))
    return networks
