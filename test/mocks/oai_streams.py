"""Single-path SRS pilots for the mock OAI gNB, and offline parsing of its streams."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
from oai_gnb import CELL_PARAMETERS, OaiRelease

from nr_positioning.core.radio import SPEED_OF_LIGHT_M_PER_S
from nr_positioning.estimation.locator import Locator, Method
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.occasions import OccasionAssembler
from nr_positioning.sources.oai.protocol import TraceParser

CELL = OaiCellConfig(**CELL_PARAMETERS)
SMALL_CELL = replace(CELL, resource_blocks=24)
SMALL_RELEASE = OaiRelease(resource_blocks=24, fft_size=512, event_id=2, event_count=4)
PATH_DELAY_S = 60e-9

_load_default_model = cache(lambda: load_model(None))


def compute_path_csi(frequency_hz, antenna_y_m, direction_cosine):
    """Compute the CSI of one path, [antennas, tones], by the signal model of Csi.msg."""
    steering = np.exp(2j * np.pi * CELL.carrier_hz / SPEED_OF_LIGHT_M_PER_S * direction_cosine * antenna_y_m)
    return 3000 * np.outer(steering, np.exp(-2j * np.pi * (frequency_hz - CELL.carrier_hz) * PATH_DELAY_S))


def compute_pilot_frequencies_hz(release, block_count):
    subcarriers = release.first_pilot_subcarrier + np.arange(0, 12 * block_count, release.comb)
    return CELL.carrier_hz + (subcarriers - 6 * release.resource_blocks) * CELL.subcarrier_spacing_hz


def compute_path_pilots(release, block_count, direction_cosine=0.4, antenna_count=4):
    antenna_y_m = (np.arange(antenna_count) - (antenna_count - 1) / 2) * CELL.antenna_spacing_m
    return compute_path_csi(compute_pilot_frequencies_hz(release, block_count), antenna_y_m, direction_cosine)


def encode_small_events(direction_cosine=0.4, antenna_count=4, **event_options):
    """Encode one occasion of SMALL_RELEASE as a list with one record for each antenna."""
    pilots = compute_path_pilots(SMALL_RELEASE, 20, direction_cosine, antenna_count)
    return SMALL_RELEASE.encode_events(SMALL_RELEASE.compute_fft_bins(pilots), **event_options)


def parse_stream(stream, cell=CELL, split_offsets=()):
    """Parse `stream` in chunks that end at `split_offsets`, and return its occasions and drop counts."""
    parser = TraceParser()
    drop_counts = Counter()
    assembler = OccasionAssembler(cell, drop_counts)
    chunks = (stream[start:end] for start, end in pairwise([0, *sorted(split_offsets), len(stream)]))
    records = (record for chunk in chunks for record in parser.parse_chunk(chunk))
    occasions = list(filter(None, map(assembler.process_record, records)))
    assembler.close()
    return occasions, drop_counts


def assert_single_path(snapshot, direction_cosine=0.4, port_count=1):
    """Assert that the CSI is what the snapshot's radio measures of the path, up to OAI's averaging across pilots."""
    radio = snapshot.radio
    error = abs(snapshot.csi - compute_path_csi(radio.frequency_hz, radio.antenna_position_m[:, 1], direction_cosine))
    assert error[:, 1:-1].max() < 40 * port_count
    assert error.max() < 200


def locate_snapshots(snapshots):
    """Locate `snapshots` with a new Locator, because a Locator rejects CSI that repeats an earlier snapshot."""
    return list(Locator(_load_default_model(), Method.FIRST_PATH).locate_all(snapshots))
