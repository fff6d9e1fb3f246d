"""The session with a mock E3 agent on loopback."""

import itertools
import os
import struct
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from aerial_agent import MockAgent
from srs_signals import START_NS, SoundingUe, create_cell_parameters, measure_path

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.aerial.connection import AgentAddress, AgentConnection
from nr_positioning.sources.aerial.shared_memory import SrsBuffers
from nr_positioning.sources.aerial.slot import AerialCellConfig
from nr_positioning.sources.drop_reasons import DropReason

CELL = AerialCellConfig(**create_cell_parameters(51))
UE = SoundingUe()
TIMEOUT_S = 60
ROW_COUNT = 8


class StopCondition:
    """Replaces the stop event of a connection, and is set while `predicate` holds."""

    def __init__(self, predicate):
        self._predicate = predicate
        self._deadline_s = time.monotonic() + TIMEOUT_S

    def is_set(self):
        assert time.monotonic() < self._deadline_s
        return self._predicate()


class Session:
    """A connection to `agent` that is subscribed, and reads only during `receive_until`."""

    def __init__(self, agent):
        self.occasions = []
        self.drop_counts = Counter()
        self.connection = AgentConnection(AgentAddress("127.0.0.1", *agent.bridge_parameters.values()), CELL)
        self.receive_until(lambda: self.connection.is_ready and agent.has_subscriber)

    def receive_until(self, predicate):
        for occasion in self.connection.receive_occasions(self.drop_counts, StopCondition(predicate)):
            self.occasions.append(occasion)


@pytest.fixture
def agent():
    with closing(MockAgent(ROW_COUNT)) as agent:
        yield agent


@pytest.fixture
def session(agent):
    session = Session(agent)
    with closing(session.connection):
        yield session


def test_every_slot_in_both_buffers_is_read_once(agent, session):
    for index in range(2 * ROW_COUNT + 1):
        agent.publish_message({"type": "indicationMessage", "dAppIdentifier": 99, "protocolData": "of another client"})
        agent.send_slot([replace(UE, angle_deg=index)], 51, START_NS + index)
        session.receive_until(lambda index=index: len(session.occasions) > index)

    assert [occasion.stamp_ns - START_NS for occasion in session.occasions] == list(range(17))
    assert [measure_path(occasion.snapshot)[0] for occasion in session.occasions] == pytest.approx(range(17), abs=0.1)
    assert agent.commands[0]["periodicity"] == 0


def test_overwritten_rows_are_dropped_and_reading_resumes(agent, session):
    backlog_count = 2 * ROW_COUNT + 3
    for index in range(backlog_count):
        agent.send_slot([replace(UE, angle_deg=-20)], 51, START_NS + index)
    time.sleep(0.1)
    session.receive_until(lambda: session.drop_counts)
    stamps_ns = itertools.count(START_NS + backlog_count)

    def send_until_received():
        agent.send_slot([UE], 51, next(stamps_ns))
        time.sleep(0.02)
        return session.occasions

    session.receive_until(send_until_received)

    assert session.drop_counts == {DropReason.OVERWRITTEN: backlog_count}
    assert measure_path(session.occasions[0].snapshot)[0] == pytest.approx(30, abs=0.1)


def test_backlog_within_one_buffer_is_not_dropped(agent, session):
    for index in range(ROW_COUNT):
        agent.send_slot([replace(UE, angle_deg=index)], 51, START_NS + index)

    session.receive_until(lambda: len(session.occasions) == ROW_COUNT)

    assert [measure_path(occasion.snapshot)[0] for occasion in session.occasions] == pytest.approx(range(8), abs=0.1)


def test_renewed_subscription_gives_no_duplicates_and_is_released(agent, monkeypatch):
    monkeypatch.setattr("nr_positioning.sources.aerial.connection.RENEWAL_PERIOD_S", 0.02)
    session = Session(agent)
    with closing(session.connection):
        session.receive_until(lambda: len(agent.commands) >= 4)
        for index in range(2):
            agent.send_slot([UE], 51, START_NS + index)
        session.receive_until(lambda: len(session.occasions) >= 2)
    is_released = StopCondition(lambda: not agent.has_subscriber)
    while not is_released.is_set():
        time.sleep(0.01)

    assert [occasion.stamp_ns - START_NS for occasion in session.occasions] == [0, 1]
    assert agent.commands[-1]["type"] == "releaseMessage"


def test_restart_ends_the_session(agent, session):
    agent.simulate_restart()

    with pytest.raises(ConnectionError):
        session.receive_until(lambda: False)


@pytest.mark.parametrize(
    ("reference", "expected_message"),
    [
        ({"shm_name": "/e3_../x"}, "names the shared memory"),
        ({"shm_name": "/other"}, "names the shared memory"),
        ({"shm_name": "/e3_test_missing"}, "IPC namespace"),
        ({"srs_iq_buffer_index": 2}, "SRS buffer 2"),
        ({"srs_iq_buffer_index": -1}, "SRS buffer -1"),
        ({"srs_iq_row_byte_offset": -4}, "byte -4"),
        ({"srs_iq_row_byte_offset": 2**70}, "refers to byte"),
        ({"srs_iq_row_byte_offset": None}, "srs_iq_row_byte_offset"),
    ],
)
def test_invalid_row_reference_is_rejected(agent, session, reference, expected_message):
    agent.send_slot([UE], 51, **reference)

    with pytest.raises(Refusal, match=expected_message):
        session.receive_until(lambda: False)


def test_row_that_exceeds_its_buffer_is_dropped(agent, session):
    agent.send_slot([UE], 51, srs_iq_row_byte_offset=ROW_COUNT * 314_496 - 100)

    session.receive_until(lambda: session.occasions)

    assert session.occasions[0].reason is DropReason.MISSING_GRID


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        pytest.param(b"\xff{", Refusal, id="not_json"),
        pytest.param(b"[" * 100_000, Refusal, id="deeply_nested"),
        pytest.param({"type": "indicationMessage", "dAppIdentifier": 1}, Refusal, id="no_data"),
        pytest.param({"type": "releaseMessage", "dAppIdentifier": 1}, ConnectionError, id="released"),
        pytest.param(bytes(2**20 + 1), ConnectionError, id="oversized"),
    ],
)
def test_invalid_message_ends_the_session(agent, session, message, expected_error):
    agent.publish_message(message)

    with pytest.raises(expected_error):
        session.receive_until(lambda: False)


def test_old_agent_is_rejected():
    with closing(MockAgent(max_telemetry_id=80)) as agent, pytest.raises(Refusal, match=r"srs_sequence_id.*26\.2\.1"):
        Session(agent)


@pytest.mark.parametrize(
    ("word_index", "value", "expected_message"),
    [(0, 0x020000, "has the layout 0x020000"), (1, 2**32 - 1, "does not fit"), (11, 0, "does not fit")],
)
def test_invalid_shared_memory_header_is_rejected(agent, word_index, value, expected_message):
    with agent.memory_path.open("r+b") as memory:
        os.pwrite(memory.fileno(), struct.pack("<I", value), 4 * word_index)

    with pytest.raises(Refusal, match=expected_message):
        SrsBuffers(f"/{agent.memory_path.name}")
