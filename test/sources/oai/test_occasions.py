"""Assembly of events into SRS occasions, and the reasons for dropping one."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from oai_gnb import START_NS, encode_record
from oai_streams import (
    CELL,
    SMALL_CELL,
    SMALL_RELEASE,
    assert_single_path,
    compute_path_pilots,
    encode_small_events,
    parse_stream,
)

from nr_positioning.sources.cell import parse_antenna_order
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.oai.occasions import OccasionAssembler
from nr_positioning.sources.oai.protocol import TraceParser

DATABASE = SMALL_RELEASE.encode_event_database()
BINS = SMALL_RELEASE.compute_fft_bins(compute_path_pilots(SMALL_RELEASE, 20))


def parse_events(events, cell=SMALL_CELL):
    return parse_stream(DATABASE + b"".join(events), cell)


@pytest.mark.parametrize(
    "cell_options",
    [
        pytest.param({"antenna_order": parse_antenna_order("[3, 2,1 0]")}, id="reversed_antenna_order"),
        pytest.param({"ue_port": 1}, id="second_ue_port"),  # the mock reverses the antennas on this port
    ],
)
def test_cell_option_selects_mirrored_array(cell_options):
    release = replace(SMALL_RELEASE, port_count=2)
    events = [release.encode_occasion(compute_path_pilots(release, 20, direction_cosine=0.4))]

    (occasion,), _ = parse_events(events, replace(SMALL_CELL, **cell_options))

    assert_single_path(occasion.snapshot, direction_cosine=-0.4, port_count=2)


def test_antenna_order_selects_subset():
    cell = replace(SMALL_CELL, antenna_order=(0, 2, 4, 6), antenna_spacing_m=0.1168)

    occasions, drop_counts = parse_events(encode_small_events(antenna_count=8) * 2, cell)

    assert len(occasions) == 2
    assert drop_counts == {}
    csi = occasions[1].snapshot.csi
    assert np.angle(csi[1, 9] / csi[0, 9]) == pytest.approx(2.51, abs=0.01)  # 2π · 0.4 at a spacing of one wavelength


def test_interleaved_ues_are_separated_for_any_chunking():
    event_pairs = zip(encode_small_events(0.4, rnti=1), encode_small_events(-0.2, rnti=2), strict=True)
    events = b"".join(first + encode_record(0, b"log\0") + second for first, second in event_pairs)
    stream = encode_record(3, b"stale\0") + DATABASE + events
    rng = np.random.default_rng(0)

    for split_offsets in (range(len(stream)), *(rng.integers(len(stream), size=30) for _ in range(20))):
        occasions, drop_counts = parse_stream(stream, SMALL_CELL, split_offsets)

        assert [occasion.rnti for occasion in occasions] == [1, 2]
        assert drop_counts == {}
        assert_single_path(occasions[0].snapshot, 0.4)
        assert_single_path(occasions[1].snapshot, -0.2)


@pytest.mark.parametrize(
    ("antennas", "expected_reason"),
    [
        pytest.param([1, 2, 3], DropReason.INCOMPLETE, id="first_missing"),
        pytest.param([0, 1, 3], DropReason.INCOMPLETE, id="middle_missing"),
        pytest.param([0, 1], DropReason.INCOMPLETE, id="last_missing"),
        pytest.param([0, 1, 1, 2, 3], DropReason.DUPLICATED_ANTENNA, id="duplicate"),
    ],
)
def test_invalid_occasion_is_not_merged_with_next_in_same_frame(antennas, expected_reason):
    events = encode_small_events(-0.7)
    invalid_events = [events[antenna] for antenna in antennas]

    (occasion,), drop_counts = parse_events(invalid_events + encode_small_events(0.4))

    assert_single_path(occasion.snapshot, 0.4)
    assert drop_counts == {expected_reason: 1}


def test_events_of_different_frames_are_not_merged():
    events = encode_small_events()[:2] + encode_small_events(stamp_ns=START_NS + 10**7)[2:]

    assert parse_events(events) == ([], {DropReason.INCOMPLETE: 2})


@pytest.mark.parametrize(
    ("bins", "cell", "occasion_count", "expected_reason"),
    [
        pytest.param(BINS[[0, 1, 0, 1]], SMALL_CELL, 1, DropReason.DUPLICATED_ANTENNA, id="identical_samples"),
        pytest.param(0 * BINS, SMALL_CELL, 1, DropReason.EMPTY, id="zeros"),
        pytest.param(BINS[:1], SMALL_CELL, 3, DropReason.ANTENNA_0_ONLY, id="single_antenna"),
        pytest.param(BINS, replace(SMALL_CELL, ue_port=1), 3, DropReason.NO_UE_PORT, id="absent_port"),
        pytest.param(BINS, CELL, 1, DropReason.WRONG_SIZE, id="carrier_too_wide"),
        pytest.param(BINS, replace(CELL, resource_blocks=11), 1, DropReason.WRONG_BAND, id="carrier_too_narrow"),
    ],
)
def test_unusable_occasions_are_counted_by_reason(bins, cell, occasion_count, expected_reason):
    events = SMALL_RELEASE.encode_events(bins) * occasion_count

    assert parse_events(events, cell) == ([], {expected_reason: occasion_count})


def test_memory_is_bounded_with_many_incomplete_occasions():
    parser = TraceParser()
    assembler = OccasionAssembler(SMALL_CELL, Counter())
    assembler.process_record(*parser.parse_chunk(DATABASE))
    bins = np.ones((1, 60_000, 2), "<i2")

    tracemalloc.start()
    for rnti in range(300):
        (event,) = parser.parse_chunk(SMALL_RELEASE.encode_events(bins, rnti)[0])
        assert assembler.process_record(event) is None
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 8e6  # of 72 MB sent
