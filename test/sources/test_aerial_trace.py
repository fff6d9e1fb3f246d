"""Conversion of Aerial's trace files, and selection of a UE by its IMSI."""

import gzip
import struct
from dataclasses import replace

import numpy as np
import pytest
from aerial_agent import TRACE_HEADER, encode_pusch_record, encode_srs_record
from srs_signals import START_NS, SoundingUe, create_cell_parameters, measure_path

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.aerial.slot import AerialCellConfig
from nr_positioning.sources.aerial.trace import create_aerial_capture
from nr_positioning.sources.capture import open_capture

CELL = AerialCellConfig(**create_cell_parameters(51), cell_id=51)
UE = SoundingUe(comb=2)
UES = [
    UE,
    SoundingUe(0x4602, -45, 210, comb=2, comb_offset=1, port_count=2, sequence_id=700),
    SoundingUe(0x4603, 10, -50, comb=2, cyclic_shift=3),
]
PUSCH_RECORD = encode_pusch_record()
RECORDS = [encode_srs_record([UE], 51, START_NS + index * 10**9) for index in range(4)]
START_TAI_S = START_NS // 10**9 + 37
UE_MAP = f"""rnti,imsi,t_start,t_end
0x4601,001010000000001,{START_TAI_S - 5},
4601,001010000000001,{START_TAI_S - 5},{START_TAI_S + 0.5}
4601,001010000000002,{START_TAI_S + 1.5},
"""


def write_trace(directory, records):
    path = directory / "run.trace"
    path.write_bytes(TRACE_HEADER + b"".join(records))
    return path


def list_seconds(snapshots):
    return [(snapshot.stamp_ns - START_NS) / 1e9 for snapshot in snapshots]


def read_trace(path):
    return list(open_capture(create_aerial_capture(path, CELL), rntis=["4601"]).read_raw_snapshots())


def replace_bytes(data, offset, new_bytes):
    return data[:offset] + new_bytes + data[offset + len(new_bytes) :]


@pytest.mark.parametrize("ue", UES, ids=["first", "two_ports", "shares_pilots"])
def test_each_ue_has_its_angle_and_delay_in_utc(tmp_path, convert, caplog, ue):
    path = write_trace(tmp_path, [PUSCH_RECORD, encode_srs_record(UES, 51), PUSCH_RECORD])

    (snapshot,) = convert(path, "--rnti", hex(ue.rnti))

    assert measure_path(snapshot) == pytest.approx((ue.angle_deg, ue.delay_ns), abs=0.1)
    assert snapshot.stamp_ns == START_NS
    assert not caplog.text


def test_tai_offset_can_be_disabled(tmp_path, convert):
    assert list_seconds(convert(write_trace(tmp_path, RECORDS[:1]), "--tai-offset-s", 0)) == [37]


def test_cell_id_selects_among_cells(tmp_path, convert):
    path = write_trace(tmp_path, [RECORDS[0], encode_srs_record([replace(UE, angle_deg=-5)], 51, cell_id=7)])

    (snapshot,) = convert(path, "--cell-id", 7)

    assert measure_path(snapshot)[0] == pytest.approx(-5, abs=0.1)
    with pytest.raises(Refusal, match="cells 7, 51"):
        convert(path)


def test_changing_bandwidth_is_stored_in_a_bag_and_reported(tmp_path, convert, caplog):
    path = write_trace(tmp_path, [encode_srs_record([replace(UE, bandwidth_config=6)], 51, START_NS - 1), *RECORDS[:2]])

    snapshots = convert(path, suffix="")

    assert [snapshot.radio.shape[1] for snapshot in snapshots] == [144, 288, 288]
    assert "hops, or changes its bandwidth" in caplog.text


@pytest.mark.parametrize(
    ("damaged_record", "expected_warning"),
    [
        pytest.param(RECORDS[1][:5000], "are damaged", id="cut"),
        pytest.param(bytes(len(RECORDS[1])), "are damaged", id="zeros"),
        pytest.param(replace_bytes(RECORDS[1], 4, b"\xff" * 4), "are damaged", id="oversized"),
        pytest.param(replace_bytes(RECORDS[1], 36, b"\xff" * 2), "are damaged", id="too_many_ues"),
        pytest.param(replace_bytes(PUSCH_RECORD, 4, struct.pack("<I", 400_000)), "are damaged", id="long_pusch"),
        pytest.param(encode_srs_record([UE], 51, row=b""), "symbols are missing", id="no_grid"),
        pytest.param(encode_srs_record([UE], 51, row=b"\xff" * 314_496), "contain NaN", id="not_finite"),
    ],
)
def test_records_around_damage_are_read(tmp_path, caplog, damaged_record, expected_warning):
    snapshots = read_trace(write_trace(tmp_path, [RECORDS[0], damaged_record, *RECORDS[2:]]))

    assert list_seconds(snapshots) == [0, 2, 3]
    assert expected_warning in caplog.text


@pytest.mark.parametrize("truncated_size_bytes", [1, 8, 39, 200, len(RECORDS[1]) - 1])
def test_truncated_trace_keeps_whole_records(tmp_path, caplog, truncated_size_bytes):
    snapshots = read_trace(write_trace(tmp_path, [RECORDS[0], RECORDS[1][:truncated_size_bytes]]))

    assert list_seconds(snapshots) == [0]
    assert "cut short" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_random_header_damage_never_affects_other_records(tmp_path, seed):
    rng = np.random.default_rng(seed)
    intact_count = 0
    for _ in range(30):
        record = replace_bytes(RECORDS[1], rng.integers(8 + 32 + 74 + 4), rng.bytes(rng.integers(1, 9)))
        path = write_trace(tmp_path, [RECORDS[0], record, RECORDS[2]])

        snapshots = read_trace(path)

        assert list_seconds([snapshots[0], snapshots[-1]]) == [0, 2]
        intact_count += len(snapshots) - 2
    assert 0 < intact_count < 30


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param(b"", "does not start with the header", id="empty"),
        pytest.param(gzip.compress(TRACE_HEADER), "compressed", id="gzip"),
        pytest.param(replace_bytes(TRACE_HEADER, 4, struct.pack("<I", 0x010100)), "26.2.1 or later", id="version_1_1"),
        pytest.param(TRACE_HEADER + PUSCH_RECORD, "export the SRS tables", id="no_srs"),
        pytest.param(TRACE_HEADER + encode_srs_record([UE], 106), "check resource_blocks", id="other_carrier"),
        pytest.param(TRACE_HEADER + encode_srs_record(UES, 51), r"0x4601 \(1 occasions\), 0x4602", id="several_ues"),
        pytest.param(
            TRACE_HEADER + encode_srs_record([replace(UE, bandwidth_index=2)], 51), "frequency hopping", id="hopping"
        ),
        pytest.param(
            TRACE_HEADER + encode_srs_record([replace(UE, bandwidth_index=2, hopping_index=2)], 51),
            "set B_SRS to 0",
            id="partial_bandwidth",
        ),
        pytest.param(
            TRACE_HEADER + encode_srs_record([replace(UE, sequence_hopping=1)], 51),
            "sequence hopping",
            id="group_hopping",
        ),
    ],
)
def test_unusable_trace_error_names_cause(tmp_path, convert, content, expected_message):
    path = tmp_path / "run.trace"
    path.write_bytes(content)

    with pytest.raises(Refusal, match=expected_message):
        convert(path)

    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "ue_map",
    [
        pytest.param(UE_MAP, id="original"),
        pytest.param("\ufeff" + UE_MAP.replace("\n", "\r\n").replace(",00", ",") + ",,,\r\n", id="spreadsheet"),
        pytest.param(UE_MAP.replace(",", " , ").upper(), id="typed"),
    ],
)
def test_imsi_selects_the_occasions_while_the_rnti_is_assigned_to_it(tmp_path, convert, ue_map):
    path = write_trace(tmp_path, RECORDS)
    (tmp_path / "ue_map.csv").write_bytes(ue_map.encode())

    assert list_seconds(convert(path, "--imsi", "001010000000001")) == [0]
    assert list_seconds(convert(path, "--imsi", "001010000000002")) == [2, 3]


@pytest.mark.parametrize(
    ("ue_map", "expected_message"),
    [
        (UE_MAP.replace("001010000000001", "1.01E+12"), "line 2: imsi is '1.01E\\+12'"),
        (UE_MAP.replace("0x4601", "x"), "line 2: rnti must be hexadecimal"),
        (UE_MAP.replace("t_end", "end"), "line 1: the header must name"),
        (UE_MAP[:-2], "line 4: it has 3 values"),
        (UE_MAP.replace("0000000001", "0000000003"), "does not list the IMSI 001010000000001"),
    ],
)
def test_invalid_ue_map_error_names_line(tmp_path, convert, ue_map, expected_message):
    (tmp_path / "ue_map.csv").write_text(ue_map)

    with pytest.raises(Refusal, match=expected_message):
        convert(write_trace(tmp_path, RECORDS[:1]), "--imsi", "001010000000001")
