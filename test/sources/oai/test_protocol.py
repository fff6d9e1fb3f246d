"""Parsing of the T tracer's byte stream, including damaged streams."""

import struct
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from oai_gnb import encode_buffer, encode_record
from oai_streams import SMALL_CELL, SMALL_RELEASE, encode_small_events, parse_stream

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.oai.protocol import EventDatabase

DATABASE = SMALL_RELEASE.encode_event_database()
BYTES_BEFORE_SAMPLES = 52  # a record's header, six int fields and the buffer length


def test_all_field_types_are_decoded():
    database = EventDatabase.parse_text("ID=A\r\n FORMAT = int,a : float,b:string , c : ulong,d : buffer,e\r\n")
    payload = struct.pack("<if3sQ", -1, 0.5, b"hi\0", 2**63) + encode_buffer(b"xy")

    (event_type,) = database.event_types

    assert event_type.decode_payload(payload) == {"a": -1, "b": 0.5, "c": b"hi", "d": 2**63, "e": b"xy"}


@pytest.mark.parametrize(
    ("stream", "expected_message"),
    [
        pytest.param(struct.pack("<iqqi", 2**31 - 1, 0, 0, 0), "a length of 2147483647", id="oversized_record"),
        pytest.param(struct.pack("<iqqi", -4, 0, 0, 0), "a length of -4", id="negative_length"),
        pytest.param(struct.pack("<iqqi", 20, -1, 0, 0), "an invalid stamp of -1 s", id="negative_stamp"),
        pytest.param(
            encode_record(-1, encode_buffer(bytes(250_000))) * 17, "a description of over", id="oversized_database"
        ),
        pytest.param(DATABASE + encode_record(4), "undescribed event id 4", id="unknown_event_id"),
        pytest.param(
            DATABASE + encode_record(2, bytes(24) + struct.pack("<i", 2**31 - 1)),
            "does not match its description",
            id="buffer_exceeds_payload",
        ),
        pytest.param(
            replace(SMALL_RELEASE, event_name="OTHER").encode_event_database(),
            "no event GNB_PHY_UL_FREQ",
            id="missing_event",
        ),
        pytest.param(
            replace(SMALL_RELEASE, fields=("frame", "antenna")).encode_event_database(),
            "must have the int fields rnti",
            id="missing_field",
        ),
    ],
)
def test_invalid_stream_error_names_cause(stream, expected_message):
    with pytest.raises(Refusal, match=expected_message):
        parse_stream(stream)


def corrupt_stream(stream, record_offsets, rng, corruption_index):
    """Overwrite or delete 1 to 3 ranges of `stream`: in a record's fields, in the database, or anywhere."""
    stream = bytearray(stream)
    for _ in range(rng.integers(1, 4)):
        field_offset = rng.choice(record_offsets) + rng.integers(BYTES_BEFORE_SAMPLES)
        offset = int(rng.choice([field_offset, rng.integers(record_offsets[1]), rng.integers(record_offsets[-1])]))
        size = int(2 ** rng.uniform(0, rng.choice([2, 11])))
        replacements = [rng.bytes(size), bytes(size), b"\xff" * size, b"", stream[:size]]
        stream[offset : offset + size] = replacements[corruption_index % len(replacements)]
    return bytes(stream)


@pytest.mark.filterwarnings("error")
def test_fuzzed_streams_give_finite_csi_and_raise_only_refusal():
    records = [DATABASE, *encode_small_events(rnti=1), *encode_small_events(rnti=2)]
    record_offsets = np.cumsum([0, *map(len, records[:-1])])
    outcomes = Counter()

    for seed in range(3000):
        rng = np.random.default_rng(seed)
        stream = corrupt_stream(b"".join(records), record_offsets, rng, corruption_index=seed)
        try:
            occasions, drop_counts = parse_stream(stream, SMALL_CELL, rng.integers(len(stream) + 1, size=3))
        except Refusal:
            outcomes[Refusal] += 1
            continue
        outcomes.update([*drop_counts, len(occasions)])
        for occasion in occasions:
            assert occasion.snapshot.csi.shape == occasion.snapshot.radio.shape
            assert np.isfinite(occasion.snapshot.csi).all()

    assert {Refusal, 1, 2, DropReason.INCOMPLETE, DropReason.WRONG_BAND} <= outcomes.keys()
