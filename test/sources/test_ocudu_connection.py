"""The live OCUDU source, against a mock gNB that writes its files to a tmpfs."""

import os
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from ocudu_files import LOG_BLOCK_BYTES, MockOcudu, format_prefix, write_ocudu_files
from srs_signals import START_NS, SoundingUe, create_cell_parameters, measure_path

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.ocudu.connection import FileConnection
from nr_positioning.sources.srs.estimator import GridCellConfig

CELL = GridCellConfig(**create_cell_parameters(51))
UE = SoundingUe()
SLOT_BYTES = 4 * 14 * 612 * 8
OTHER_LINES = f"{format_prefix(START_NS, 'I')}PUCCH: rnti=0x4601\n" * (LOG_BLOCK_BYTES // 32)  # flush the log's buffer


class StopWhenIdle:
    """An event that is set when a connection has read the whole log."""

    def __init__(self):
        self._is_set = False

    def is_set(self):
        return self._is_set

    def wait(self, _timeout_s):
        self._is_set = True


@pytest.fixture
def gnb():
    with closing(MockOcudu()) as gnb:
        yield gnb


def open_connection(gnb):
    return closing(FileConnection(gnb.dump_path, gnb.log_path, CELL))


def read_occasions(connection, drop_counts=None):
    return list(connection.receive_occasions(Counter() if drop_counts is None else drop_counts, StopWhenIdle()))


def send_slots(gnb, slot_count):
    for _ in range(slot_count):
        gnb.send_slot([UE])
    gnb.write_log(OTHER_LINES)


def get_allocated_bytes(path):
    return path.stat().st_blocks * 512


@pytest.mark.parametrize("is_debug", [False, True])
def test_each_slot_is_read_once_in_bounded_memory(gnb, is_debug):
    angle_deg_by_stamp = {}
    occasions = []
    allocated_bytes = []

    with open_connection(gnb) as connection:
        for angle_deg in range(-40, 40):
            ue = replace(UE, angle_deg=angle_deg, port_count=1 if angle_deg < 0 else 2)
            angle_deg_by_stamp[gnb.send_slot([ue], is_debug=is_debug)] = angle_deg
            occasions += read_occasions(connection)
            allocated_bytes.append(get_allocated_bytes(gnb.dump_path))
        gnb.write_log(OTHER_LINES)
        occasions += read_occasions(connection)

    assert [occasion.stamp_ns for occasion in occasions] == list(angle_deg_by_stamp)[:-1]  # the last can be incomplete
    for occasion in occasions:
        assert measure_path(occasion.snapshot) == pytest.approx((angle_deg_by_stamp[occasion.stamp_ns], 80), abs=0.2)
    assert max(allocated_bytes) < 25 * SLOT_BYTES


def test_backlog_is_skipped_and_freed(gnb):
    for _ in range(30):
        gnb.send_slot([replace(UE, rnti=1)])

    with open_connection(gnb) as connection:
        send_slots(gnb, 3)
        occasions = read_occasions(connection)

    assert [occasion.rnti for occasion in occasions] == [UE.rnti] * 2
    assert get_allocated_bytes(gnb.dump_path) < 3 * SLOT_BYTES


def test_dump_of_a_finished_run_is_neither_read_nor_freed(gnb):
    (gnb.directory / "finished").mkdir()
    dump_path, _ = write_ocudu_files(gnb.directory / "finished", [[UE]] * 4)
    expected_bytes = dump_path.read_bytes()

    with closing(FileConnection(dump_path, gnb.log_path, CELL)) as connection:
        send_slots(gnb, 8)
        occasions = read_occasions(connection)

    assert {occasion.reason for occasion in occasions} == {DropReason.MISSING_GRID}
    assert dump_path.read_bytes() == expected_bytes


@pytest.mark.parametrize("slot_count", [0, 30], ids=["shorter_log", "longer_log"])
def test_restart_ends_the_connection(gnb, slot_count):
    with open_connection(gnb) as connection:
        send_slots(gnb, 3)
        read_occasions(connection)
        gnb.simulate_restart()
        send_slots(gnb, slot_count)

        with pytest.raises(ConnectionError, match="restarted"):
            next(connection.receive_occasions(Counter(), StopWhenIdle()))


def test_log_on_the_tmpfs_keeps_only_its_end(gnb, monkeypatch):
    monkeypatch.setattr("nr_positioning.sources.ocudu.connection.RETAINED_LOG_BYTES", 10_000)

    with open_connection(gnb) as connection:
        gnb.write_log(OTHER_LINES * 20)
        read_occasions(connection)

    assert 10_000 <= get_allocated_bytes(gnb.log_path) < 20_000


def test_failure_in_the_log_is_counted(gnb):
    drop_counts = Counter()

    with open_connection(gnb) as connection:
        gnb.write_log(f"{format_prefix(START_NS, 'W')}RX_SYMBOL: Failed to write UL samples.\n{OTHER_LINES}")
        read_occasions(connection, drop_counts)

    assert drop_counts == {DropReason.UNREADABLE_ENTRY: 1}


def test_full_tmpfs_is_reported(gnb, monkeypatch):
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([0] * 10))

    with open_connection(gnb) as connection, pytest.raises(Refusal, match="is full"):
        read_occasions(connection)


def test_dump_outside_a_tmpfs_is_rejected(gnb):
    gnb.dump_path.unlink()
    gnb.dump_path.symlink_to("/proc/self/status")  # a regular file that is never on a tmpfs

    with pytest.raises(Refusal, match="is not on a tmpfs"):
        open_connection(gnb)
