"""The training, validation and test samples, which all methods share."""

from dataclasses import dataclass

import numpy as np
from tqdm import trange

from benchmarks.study.channels import IndoorOfficeChannel
from benchmarks.study.configuration import (
    FRONT_END,
    MAX_ANGLE_RAD,
    MAX_RANGE_M,
    MIN_RANGE_M,
    MOUNTING,
    RADIO,
    SNRS_DB,
    TEMPLATE_SNAPSHOT,
    StudySize,
)
from nr_positioning.core.array_types import ComplexArray, FloatArray
from nr_positioning.core.recording import Recording
from nr_positioning.estimation.frontend.subbands import Subbands
from nr_positioning.simulation.array_errors import ArrayErrors
from nr_positioning.simulation.rays import add_noise
from nr_positioning.training.sequences import TrainingSequence

BATCH_SIZE = 50


@dataclass(frozen=True, eq=False)
class SampleSet:
    """Independent samples, with their true AoA, range and SNR, each [samples]."""

    subbands: Subbands
    angle_rad: FloatArray
    range_m: FloatArray
    snr_db: FloatArray
    first_batch_csi: ComplexArray  # [BATCH_SIZE, antennas, tones] before the front end, for measuring CPU time

    def create_sequence(self) -> TrainingSequence:
        """Create a training sequence of all samples, including those that the front end rejected."""
        position_m = self.range_m[:, None] * np.column_stack([np.cos(self.angle_rad), np.sin(self.angle_rad)])
        empty_recording = Recording(lambda: iter(()), 0)
        stamp_ns = np.arange(len(position_m))
        return TrainingSequence(
            empty_recording,
            TEMPLATE_SNAPSHOT,
            MOUNTING,
            FRONT_END,
            self.subbands,
            stamp_ns,
            position_m,
            TEMPLATE_SNAPSHOT.timing,
            {},
        )

    def create_valid_sequence(self) -> TrainingSequence:
        """Create a training sequence of the samples that the front end accepted."""
        return self.create_sequence().select_snapshots(self.subbands.error_code == 0)


@dataclass(frozen=True, eq=False)
class StudyData:
    """The three sample sets, and the errors of the array that received them."""

    array_errors: ArrayErrors
    training: SampleSet
    validation: SampleSet
    test: SampleSet


def draw_study_data(size: StudySize, seed: int) -> StudyData:
    """Draw from `seed` one array with typical errors, and an independent channel for each sample of `size`.

    Training and validation SNRs are uniform over the span of SNRS_DB. Test SNRs are the values of SNRS_DB.
    """
    rng = np.random.default_rng(seed)
    array_errors = ArrayErrors.draw_random(rng, RADIO, np.ones(1))
    channel = IndoorOfficeChannel(RADIO, array_errors, seed)
    return StudyData(
        array_errors,
        training=_draw_samples(rng, channel, rng.uniform(SNRS_DB[0], SNRS_DB[-1], size.training_count)),
        validation=_draw_samples(rng, channel, rng.uniform(SNRS_DB[0], SNRS_DB[-1], size.validation_count)),
        test=_draw_samples(rng, channel, np.tile(SNRS_DB, size.test_count_per_snr)),
    )


def _draw_samples(rng: np.random.Generator, channel: IndoorOfficeChannel, snr_db: FloatArray) -> SampleSet:
    """Draw a sample of `channel` for each element of `snr_db`, with uniform AoA and range from `rng`."""
    count = len(snr_db)
    angle_rad = rng.uniform(-MAX_ANGLE_RAD, MAX_ANGLE_RAD, count)
    range_m = rng.uniform(MIN_RANGE_M, MAX_RANGE_M, count)
    subband_batches = []
    for start in trange(0, count, BATCH_SIZE, desc="channels", unit=" batches", disable=None):
        batch = slice(start, start + BATCH_SIZE)
        csi = add_noise(rng, channel.draw_csi(angle_rad[batch], range_m[batch]), snr_db[batch])
        subband_batches.append(FRONT_END.compute_subbands(csi))
        if start == 0:
            first_batch_csi = np.ascontiguousarray(csi)
    return SampleSet(Subbands.concatenate(subband_batches), angle_rad, range_m, snr_db, first_batch_csi)
