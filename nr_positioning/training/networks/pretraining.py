"""Trains a model on simulated channels only."""

import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from nr_positioning.core.radio import Radio
from nr_positioning.estimation.model.model import DEFAULT_MAX_RANGE_M, Architecture, Model, OnnxNetwork, PretrainedModel
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.training.networks.dataset import (
    REFERENCE_ANTENNA_COUNT,
    REGION_NAMES,
    TrainingExamples,
    simulate_examples,
    split_by_region,
)
from nr_positioning.training.networks.factory import build_network
from nr_positioning.training.networks.onnx_export import export_network, restore_network
from nr_positioning.training.networks.training_loop import create_batch_sampler, train_network
from nr_positioning.training.networks.transformer import MixtureDensityNetwork

CHANNELS_PER_CHUNK = 20_000  # the most that a worker process is asked to simulate at a time. Assumed.


@dataclass(frozen=True)
class PretrainingSchedule:
    """The amount of data, and the length and rate of the training on all angles."""

    channel_count: int
    step_count: int
    learning_rate: float


@dataclass(frozen=True)
class PretrainingParameters:
    """Settings of the pretraining, at a `training_scale` of 1."""

    # Starts from random weights. Assumed.
    generic_schedule: PretrainingSchedule = PretrainingSchedule(
        channel_count=1_500_000, step_count=16_000, learning_rate=4e-3
    )
    # Starts from the default model's small-angle network. Assumed.
    radio_schedule: PretrainingSchedule = PretrainingSchedule(
        channel_count=100_000, step_count=1500, learning_rate=6e-4
    )
    # The radio schedule shrinks with this power of the antenna count, so that a larger array takes no longer. Assumed.
    antenna_count_exponent: float = 0.4
    batch_size: int = 384  # Assumed.
    region_step_fraction: float = 0.04  # Of the schedule's steps, for each region's network. Assumed.
    region_learning_rate_fraction: float = 0.06  # Likewise. Assumed.
    calibrated_fraction: float = 0.35  # Of the examples, with a site calibration. Assumed.
    toa_fraction: float = 0.65  # Of the examples, with a delay that gives the range. Assumed.


PARAMETERS = PretrainingParameters()


def pretrain_generic_model(
    seed: int = 0, training_scale: float = 1.0, max_range_m: float = DEFAULT_MAX_RANGE_M
) -> Model:
    """Train a model for any radio within `max_range_m`, like the default model, from the random weights of `seed`.

    Half of the channels have the default radio, and half have random radios. `training_scale` multiplies the number of
    channels and steps.
    """
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    schedule = PARAMETERS.generic_schedule
    channel_count = math.ceil(schedule.channel_count * training_scale)
    chunk_pair_count = math.ceil(channel_count / 2 / CHANNELS_PER_CHUNK)
    radios = [Radio.create_uniform(), None] * chunk_pair_count  # one for each chunk; None selects random radios
    simulate_chunk = partial(_simulate_chunk, count=math.ceil(channel_count / len(radios)), max_range_m=max_range_m)
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=threadpool_limits, initargs=(1,)) as pool:
        chunks = pool.map(simulate_chunk, rng.spawn(len(radios)), radios)
        progress = tqdm(chunks, "simulating", len(radios), unit=" chunks", disable=None)
        examples = TrainingExamples.concatenate(list(progress))
    networks = _train_region_networks(rng, build_network(Architecture.ALIGNED), examples, schedule, training_scale)
    return Model(PretrainedModel(None, networks, max_range_m=max_range_m))


def pretrain_radio_model(
    radio: Radio, seed: int = 0, training_scale: float = 1.0, max_range_m: float = DEFAULT_MAX_RANGE_M
) -> Model:
    """Adapt the default model to `radio` and `max_range_m`, reproducibly for a `seed`.

    `training_scale` multiplies the number of channels and steps.
    """
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    radio = radio.to_canonical_order()
    antenna_count, _ = radio.shape
    schedule = PARAMETERS.radio_schedule
    training_scale *= min(1, (REFERENCE_ANTENNA_COUNT / antenna_count) ** PARAMETERS.antenna_count_exponent)
    examples = _simulate_chunk(rng, radio, math.ceil(schedule.channel_count * training_scale), max_range_m)
    default_network = restore_network(load_model().pretrained.networks[0], build_network(Architecture.ALIGNED))
    networks = _train_region_networks(rng, default_network, examples, schedule, training_scale)
    return Model(PretrainedModel(radio, networks, max_range_m=max_range_m))


def _simulate_chunk(rng: np.random.Generator, radio: Radio | None, count: int, max_range_m: float) -> TrainingExamples:
    """Simulate at least `count` examples of `radio` within `max_range_m` from `rng`. None selects random radios."""
    return simulate_examples(rng, radio, count, max_range_m, PARAMETERS.calibrated_fraction, PARAMETERS.toa_fraction)


def _train_region_networks(
    rng: np.random.Generator,
    network: MixtureDensityNetwork,
    examples: TrainingExamples,
    schedule: PretrainingSchedule,
    training_scale: float,
) -> tuple[OnnxNetwork, OnnxNetwork]:
    """Train `network` on all `examples` for `training_scale` times the `schedule`, and then a copy for each region.

    Return the small-angle and the large-angle network. A region without examples is trained on all of them. `rng`
    draws the batches.
    """
    step_count = round(schedule.step_count * training_scale)
    sampler = create_batch_sampler(rng, [(examples, PARAMETERS.batch_size)])
    shared_network = train_network(network, sampler, step_count, schedule.learning_rate, "all angles")
    small_angle_network, large_angle_network = (
        train_network(
            shared_network,
            create_batch_sampler(rng, [(region_examples if len(region_examples) else examples, PARAMETERS.batch_size)]),
            step_count=round(step_count * PARAMETERS.region_step_fraction),
            learning_rate=schedule.learning_rate * PARAMETERS.region_learning_rate_fraction,
            progress_label=region_name,
        )
        for region_examples, region_name in zip(split_by_region(examples), REGION_NAMES, strict=True)
    )
    feature_count = examples.features.shape[1]
    return export_network(small_angle_network, feature_count), export_network(large_angle_network, feature_count)
