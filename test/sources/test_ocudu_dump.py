"""Conversion of OCUDU's resource grid dump with its log."""

import gzip
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from ocudu_files import PERIOD_NS, format_grid_entry, format_srs_entry, write_ocudu_files
from srs_signals import START_NS, SoundingUe, compute_grid, create_cell_parameters, measure_path

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.capture import open_capture
from nr_positioning.sources.ocudu.dump import create_ocudu_capture
from nr_positioning.sources.srs.estimator import GridCellConfig

CELL = GridCellConfig(**create_cell_parameters(51))
UE = SoundingUe()
TWO_PORT_UE = SoundingUe(0x4602, -45, 210, comb_offset=1, port_count=2)
SHIFTED_UE = SoundingUe(0x4603, 10, -50, comb_offset=2, first_symbol=12, cyclic_shift=6)
TWO_COMB_UE = SoundingUe(0x4604, 50, 0, first_symbol=8, symbol_count=2, cyclic_shift=7, port_count=4)
UES = [UE, TWO_PORT_UE, SHIFTED_UE, TWO_COMB_UE]


def read_indices(dump_path, log_path):
    """Return the indices of the slots that give UE's channel, and assert that no slot gives another."""
    snapshots = list(open_capture(create_ocudu_capture(dump_path, log_path, CELL), rntis=["4601"]).read_raw_snapshots())
    for snapshot in snapshots:
        assert measure_path(snapshot) == pytest.approx((30, 80), abs=0.1)
    return [(snapshot.stamp_ns - START_NS) / PERIOD_NS for snapshot in snapshots]


@pytest.mark.parametrize(
    ("ue", "is_debug"),
    [(UE, False), (TWO_PORT_UE, False), (UE, True), (TWO_PORT_UE, True), (SHIFTED_UE, True), (TWO_COMB_UE, True)],
)
def test_each_ue_has_its_angle_and_delay(tmp_path, convert, caplog, ue, is_debug):
    dump_path, log_path = write_ocudu_files(tmp_path, [UES] * 3, is_debug=is_debug)

    snapshots = convert(dump_path, "--log", log_path, "--rnti", hex(ue.rnti))

    assert [snapshot.stamp_ns - START_NS for snapshot in snapshots] == [0, PERIOD_NS, 2 * PERIOD_NS]
    assert measure_path(snapshots[2]) == pytest.approx((ue.angle_deg, ue.delay_ns), abs=0.2)
    assert not caplog.text


def test_same_frame_number_after_wrap_is_another_slot(tmp_path, convert):
    slots = [[replace(UE, angle_deg=angle_deg)] for angle_deg in (10, 20, 30)]
    dump_path, log_path = write_ocudu_files(tmp_path, slots, period_ns=10_240_000_000)

    snapshots = convert(dump_path, "--log", log_path)

    assert [measure_path(snapshot)[0] for snapshot in snapshots] == pytest.approx([10, 20, 30], abs=0.1)


@pytest.mark.parametrize(
    ("ues", "file_options", "options", "expected_message"),
    [
        pytest.param([SHIFTED_UE], {}, [], "phy_level set to debug", id="unknown_shift"),
        pytest.param(
            [UE, replace(SHIFTED_UE, comb_offset=0, first_symbol=13)],
            {},
            ["--rnti", "4603"],
            "two UEs share pilots",
            id="unknown_shift_on_shared_pilots",
        ),
        pytest.param([replace(UE, cyclic_shift=1)], {}, [], "phy_level set to debug", id="unknown_shift_1"),
        pytest.param([replace(UE, cyclic_shift=11)], {}, [], "phy_level set to debug", id="unknown_shift_11"),
        pytest.param([replace(TWO_PORT_UE, delay_ns=900)], {}, [], "timing advance", id="delay_between_assumed_ports"),
        pytest.param([TWO_PORT_UE], {}, ["--ue-port", 1], "does not state the UEs' ports", id="unknown_ports"),
        pytest.param([UE], {"antenna_count": 1}, [], "phy_rx_symbols_port", id="one_antenna"),
        pytest.param([UE], {"resource_blocks": 52}, [], "check resource_blocks", id="other_carrier"),
        pytest.param([replace(UE, bandwidth_index=1)], {"is_debug": True}, [], "frequency hopping", id="hopping"),
        pytest.param([replace(UE, bandwidth_index=1)], {}, [], "it hops", id="hopping_at_info_level"),
        pytest.param([], {}, [], "has no SRS entry", id="no_srs"),
    ],
)
def test_unusable_dump_error_names_cause(tmp_path, convert, ues, file_options, options, expected_message):
    dump_path, log_path = write_ocudu_files(tmp_path, [ues], **file_options)

    with pytest.raises(Refusal, match=expected_message):
        convert(dump_path, "--log", log_path, *options)


def test_dump_without_log_is_rejected(tmp_path, convert):
    dump_path, _ = write_ocudu_files(tmp_path, [[UE]])

    with pytest.raises(Refusal, match="needs --log"):
        convert(dump_path)


@pytest.mark.parametrize("slot_count", [3, 40])
def test_log_of_another_run_with_the_same_offsets_is_rejected(tmp_path, slot_count):
    other_ue = replace(TWO_PORT_UE, amplitude=0.5)
    swapped_ues = [replace(UE, comb_offset=1), replace(other_ue, comb_offset=0)]
    (tmp_path / "other").mkdir()
    dump_path, _ = write_ocudu_files(tmp_path, [[UE, other_ue]] * slot_count)
    _, log_path = write_ocudu_files(tmp_path / "other", [swapped_ues] * slot_count)

    with pytest.raises(Refusal, match="name the log of the run that wrote this dump"):
        read_indices(dump_path, log_path)


@pytest.mark.parametrize("file_index", [0, 1], ids=["dump", "log"])
def test_compressed_file_is_rejected_by_name(tmp_path, convert, file_index):
    paths = write_ocudu_files(tmp_path, [[UE]])
    paths[file_index].write_bytes(gzip.compress(paths[file_index].read_bytes()))

    with pytest.raises(Refusal, match=f"{paths[file_index]} is compressed"):
        convert(paths[0], "--log", paths[1])


@pytest.mark.parametrize("last_text", ["t=41.0us\n", "comb_offset=0\n"], ids=["all_details", "some_details"])
def test_debug_entry_that_lost_its_cyclic_shift_is_skipped(tmp_path, caplog, last_text):
    dump_path, log_path = write_ocudu_files(tmp_path, [[replace(UE, cyclic_shift=11)]] * 3, is_debug=True)
    text = log_path.read_text()
    log_path.write_text(text[: text.rindex(last_text)] + last_text)

    assert read_indices(dump_path, log_path) == [0, 1]
    assert "is damaged" in caplog.text


def test_log_of_two_runs_is_rejected(tmp_path):
    dump_path, log_path = write_ocudu_files(tmp_path, [[UE]] * 2)
    log_path.write_text((log_path.read_text() + "\n") * 2)

    with pytest.raises(Refusal, match="several runs"):
        read_indices(dump_path, log_path)


def test_truncated_dump_keeps_whole_slots(tmp_path, caplog):
    dump_path, log_path = write_ocudu_files(tmp_path, [[UE]] * 3)
    dump_path.write_bytes(dump_path.read_bytes()[:-1])

    assert read_indices(dump_path, log_path) == [0, 1]
    assert "1 dropped because the received symbols are missing" in caplog.text


@pytest.mark.parametrize("is_debug", [False, True])
def test_log_that_is_cut_inside_a_line_keeps_whole_slots(tmp_path, caplog, is_debug):
    dump_path, log_path = write_ocudu_files(tmp_path, [[UE]] * 3, is_debug=is_debug)
    text = log_path.read_text()
    last_slot_offset = text.rindex("RX_PRACH")
    end_offsets = range(last_slot_offset, text.rindex("sequence_id"), 7)

    for end_offset in (offset for offset in end_offsets if text[offset - 1] != "\n"):
        caplog.clear()
        log_path.write_text(text[:end_offset])

        assert read_indices(dump_path, log_path) == [0, 1]
        assert "gives 2 whole SRS occasions" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_random_log_damage_never_affects_other_slots(tmp_path, seed):
    dump_path, log_path = write_ocudu_files(tmp_path, [[UE]] * 3, is_debug=True)
    data = log_path.read_bytes()
    _, start_offset, end_offset = (match.start() for match in re.finditer(b"RX_PRACH", data))
    rng = np.random.default_rng(seed)

    for _ in range(40):
        offset = rng.integers(start_offset, end_offset)
        noise = rng.bytes(int(2 ** rng.uniform(2, 15)))
        log_path.write_bytes(data[:offset] + noise + data[offset + 1 :])

        assert set(read_indices(dump_path, log_path)) - {1} == {0, 2}


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), id="windows"),
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-16"), id="powershell"),
        pytest.param(lambda text: text.replace("\n", " \n\n").encode(), id="blank_lines"),
        pytest.param(lambda text: text.replace("2026-", "gnb-1  | 2026-").encode(), id="container_prefix"),
    ],
)
def test_copied_log_is_read(tmp_path, caplog, edit):
    dump_path, log_path = write_ocudu_files(tmp_path, [[UE]] * 2)
    log_path.write_bytes(edit(log_path.read_text()))

    assert read_indices(dump_path, log_path) == [0, 1]
    assert not caplog.text


def test_memory_is_small_for_a_sparse_dump_of_20_gb(tmp_path):
    grid = compute_grid([UE], 51)
    offsets = range(0, 20 * 10**9 // 8 + 1, 10**8 // 8)
    with (tmp_path / "dump").open("wb") as dump, (tmp_path / "log").open("w") as log:
        for index, offset in enumerate(offsets):
            stamp_ns = START_NS + index * PERIOD_NS
            log.write(format_srs_entry(UE, stamp_ns) + format_grid_entry(stamp_ns, offset, grid.size))
            dump.seek(8 * offset)
            dump.write(grid.tobytes())

    tracemalloc.start()
    recording = open_capture(create_ocudu_capture(tmp_path / "dump", tmp_path / "log", CELL))
    snapshot_count = sum(1 for _ in recording.read_raw_snapshots())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (tmp_path / "dump").unlink()

    assert snapshot_count == len(offsets)
    assert peak_bytes < 4 * 2**20
