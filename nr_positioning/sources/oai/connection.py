"""The TCP connection to a gNB's T tracer, which accepts one client at a time."""

import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.client import LiveSource
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.occasions import OccasionAssembler
from nr_positioning.sources.oai.protocol import EventDatabase, TraceParser
from nr_positioning.sources.occasion import SrsOccasion

# The read size and the timing of a connection. All are assumed.
CHUNK_BYTES = 256 * 1024
SOCKET_TIMEOUT_S = 2.0  # for connecting, sending and disconnecting
EVENT_DATABASE_TIMEOUT_S = 10.0  # from connecting until the event database is complete
IDLE_TIMEOUT_S = 5.0  # longer than an SRS period of 2560 slots, which is 2.56 s at 15 kHz
POLL_PERIOD_S = 0.2  # how often an idle connection checks the stop event and the timeouts


def create_oai_source(host: str, port: int, cell: OaiCellConfig) -> LiveSource:
    """Describe the T tracer at `host`:`port`, whose gNB serves `cell`."""
    return LiveSource(
        address=f"{host}:{port}",
        connect=lambda: TracerConnection(host, port, cell),
        connection_remedy="start the gNB with --T_stdout 2 --T_nowait, and let no other tracer hold its port",
        idle_remedy='attach a UE, and set do_SRS = "periodic" in the gNB (1 up to 2026.w21)',
    )


class TracerConnection:
    """A connection to the tracer at `host`:`port`, whose gNB serves `cell`.

    The tracer does not guard against its client: it queues events without limit, and an invalid message can crash it.
    """

    def __init__(self, host: str, port: int, cell: OaiCellConfig) -> None:
        self.is_ready = False  # whether the enable message has been sent
        self._cell = cell
        self._socket = socket.create_connection((host, port), SOCKET_TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def receive_occasions(self, drop_counts: Counter[DropReason], stop_event: threading.Event) -> Iterator[SrsOccasion]:
        """Enable the estimate that the cell selects, and yield occasions until `stop_event` or the idle timeout.

        Dropped occasions are counted in `drop_counts`. A connection failure raises OSError, and an invalid stream
        raises Refusal. The caller must not block between occasions.
        """
        parser = TraceParser()
        with closing(OccasionAssembler(self._cell, drop_counts)) as assembler:
            for chunk in self._receive_chunks(stop_event):
                for record in parser.parse_chunk(chunk):
                    occasion = assembler.process_record(record)
                    if isinstance(record, EventDatabase):
                        self._send_enable_message(record.build_enable_message([self._cell.estimate.event_name]))
                    elif occasion:
                        yield occasion

    def close(self) -> None:
        """Disconnect cleanly. The tracer crashes if its first client disconnects without having sent a message."""
        with self._socket, suppress(OSError):
            if not self.is_ready:
                self._send_enable_message(EventDatabase(()).build_enable_message([]))
            self._socket.shutdown(socket.SHUT_WR)
            deadline_s = time.monotonic() + SOCKET_TIMEOUT_S
            while time.monotonic() < deadline_s:  # discards data until the tracer closes its side
                if not self._socket.recv(CHUNK_BYTES):
                    break

    def _receive_chunks(self, stop_event: threading.Event) -> Iterator[bytes]:
        """Yield the received bytes until `stop_event` is set or the connection has been idle for IDLE_TIMEOUT_S.

        The tracer process of a crashed gNB keeps the connection open, which looks the same as a cell without UEs.
        """
        start_s = time.monotonic()
        last_received_s = start_s
        while not stop_event.is_set():
            if not self.is_ready and time.monotonic() - start_s > EVENT_DATABASE_TIMEOUT_S:
                raise Refusal("the server does not describe its events as a T tracer does: check the host and port")
            readable_sockets, _, _ = select.select([self._socket], [], [], POLL_PERIOD_S)
            if readable_sockets:
                chunk = self._socket.recv(CHUNK_BYTES)
                if not chunk:
                    raise ConnectionError("the gNB closed the connection")
                last_received_s = time.monotonic()
                yield chunk
            elif self.is_ready and time.monotonic() - last_received_s > IDLE_TIMEOUT_S:
                return

    def _send_enable_message(self, message: bytes) -> None:
        """Send the command byte of `message` separately from its int32 values, so that no TCP segment splits a value.

        The tracer disconnects after a short read of a value.
        """
        self._socket.sendall(message[:1])
        self._socket.sendall(message[1:])
        self.is_ready = True
