"""The session with Aerial's E3 agent: ZeroMQ for its messages, and shared memory for the samples.

The agent's rows have neither a lock nor a sequence number, so a reader cannot detect an overwritten row. But the
agent announces each row that it writes, and reuses a row only after it has filled the other buffer. A row is therefore
intact if, after it was read, fewer rows than one buffer holds have been announced behind it.
"""

import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import zmq

from nr_positioning.core.errors import Refusal
from nr_positioning.sources.aerial import messages
from nr_positioning.sources.aerial.messages import CellIndication, Indication
from nr_positioning.sources.aerial.shared_memory import SrsBuffers
from nr_positioning.sources.aerial.slot import AerialCellConfig
from nr_positioning.sources.client import LiveSource
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.occasion import Occasion
from nr_positioning.sources.srs.estimator import SrsEstimator

# The limits and the timing of a session. All are assumed.
MAX_MESSAGE_BYTES = 2**20  # the setup response has 25 kB, and an indication 350 bytes for each UE
MAX_QUEUED_MESSAGES = 1000  # ZeroMQ's default; the agent discards what a full queue cannot take
SETUP_TIMEOUT_MS = 2000  # for the setup request and its response
RELEASE_TIMEOUT_MS = 200  # for sending the release message when the session closes
POLL_PERIOD_MS = 10  # how often an idle session checks the stop event and the connection
# A subscription expires, because the agent would otherwise serve a killed bridge for ever, in its real-time path.
SUBSCRIPTION_DURATION_S = 60
RENEWAL_PERIOD_S = 50.0
REQUEST_PERIOD_S = 0.25  # a request is repeated, since ZeroMQ discards it until both directions are connected
MAX_REQUEST_COUNT = 20  # of unanswered subscription requests, after which the session fails

# After a longer pause between reads, the whole process can have been suspended, and ZeroMQ's thread gets this long to
# deliver the backlog. Derived: less than the 40 ms in which the default 80 rows fill at one row in each 0.5 ms slot.
MAX_READ_GAP_S = 0.03

type ZmqSocket = zmq.Socket[bytes]


class AgentAddress(NamedTuple):
    """The agent's host and its three TCP ports. The default ports are Aerial's."""

    host: str = "127.0.0.1"
    setup_port: int = 5555
    indication_port: int = 5556
    command_port: int = 5557


def create_aerial_source(address: AgentAddress, cell: AerialCellConfig) -> LiveSource:
    """Describe the E3 agent at `address`, whose gNB serves `cell`."""
    return LiveSource(
        address=f"{address.host}:{address.setup_port}",
        connect=lambda: AgentConnection(address, cell),
        connection_remedy="start Aerial with e3_agent_enable set to 1, and check the three ports",
        idle_remedy="attach a UE, set enable_srs, check cell_id, and give an idle UE uplink grants (padding_grant)",
    )


class AgentConnection:
    """A session with the agent at `address`, whose gNB serves `cell`.

    No socket reconnects by itself: a restarted agent has new shared memory, and gives this client's identifier to
    another client.
    """

    def __init__(self, address: AgentAddress, cell: AerialCellConfig) -> None:
        self.is_ready = False  # whether the agent has confirmed a subscription
        self._address = address
        self._cell = cell
        self._estimator = SrsEstimator(cell)
        self._message_ids = itertools.count(1)
        self._buffers: SrsBuffers | None = None
        self._pending: deque[Indication] = deque()  # announced but not yet read
        self._pending_row_count = 0
        self._last_tai_ns = -1
        self._last_read_s = time.monotonic()
        self._next_request_s = -math.inf
        self._unanswered_request_count = 0
        self._context = zmq.Context()
        try:
            self._client_id = self._request_client_id()
            self._command_socket = self._connect_socket(self._create_socket(zmq.PUB), address.command_port)
            self._open_indication_socket()
        except BaseException:
            self._context.destroy()
            raise

    def receive_occasions(self, drop_counts: Counter[DropReason], stop_event: threading.Event) -> Iterator[Occasion]:
        """Subscribe, and yield occasions until `stop_event` is set. Count overwritten ones in `drop_counts`.

        A connection failure raises OSError, and an invalid message raises Refusal.
        """
        while not stop_event.is_set():
            self._renew_subscription()
            if not self._pending:
                if not self._indication_socket.poll(POLL_PERIOD_MS):
                    self._check_connection()
                self._receive_messages()
                continue

            indication = self._pending[0]
            occasions = [
                occasion
                for cell in indication.cells
                for occasion in self._estimate_cell(cell, indication.timestamp_tai)
            ]
            is_backlog_complete = self._receive_messages()
            later_row_count = self._pending_row_count - len(indication.cells)
            if not is_backlog_complete or (self._buffers and later_row_count >= self._buffers.row_count):
                drop_counts[DropReason.OVERWRITTEN] += self._discard_backlog()
                continue
            self._pending.popleft()
            self._pending_row_count = later_row_count
            yield from occasions

    def close(self) -> None:
        """End the subscriptions, and close the sockets and the shared memory."""
        self._send_message(self._command_socket, messages.create_release_message(self._client_id))
        self._command_socket.close(linger=RELEASE_TIMEOUT_MS)
        self._close_indication_socket()
        self._context.term()
        if self._buffers:
            self._buffers.close()

    def _estimate_cell(self, cell: CellIndication, tai_ns: int) -> Iterator[Occasion]:
        """Read the row of `cell`, whose slot began at `tai_ns`, and yield its occasions."""
        row = cell.srs_iq_samples
        self._buffers = self._buffers or SrsBuffers(row.shm_name)
        if row.shm_name != self._buffers.name:
            raise Refusal(f"the agent changed its shared memory from {self._buffers.name} to {row.shm_name[:80]!r}")
        offset_bytes, size_bytes = self._buffers.locate_row(row.srs_iq_buffer_index, row.srs_iq_row_byte_offset)
        stamp_ns = tai_ns - self._cell.tai_offset_ns
        return self._estimator.estimate_slot(
            cell.create_slot(stamp_ns, self._buffers.file_descriptor, offset_bytes, size_bytes)
        )

    def _receive_messages(self) -> bool:
        """Process the messages that have arrived. Return False if the queue is full, and so can lack some."""
        if time.monotonic() - self._last_read_s > MAX_READ_GAP_S:
            time.sleep(MAX_READ_GAP_S)
            self._check_connection()  # a restarted agent can have reused the rows
        for _ in range(MAX_QUEUED_MESSAGES):
            self._last_read_s = time.monotonic()
            if len(self._pending) >= MAX_QUEUED_MESSAGES:
                break
            if not self._indication_socket.poll(0):
                return True
            self._handle_message(messages.parse_message(self._indication_socket.recv()))
        return False

    def _handle_message(self, message: messages.AgentMessage) -> None:
        """Queue an indication or process a response, unless `message` is addressed to another client."""
        if message.d_app_identifier != self._client_id:
            return
        if message.type == "indicationMessage":
            indication = messages.parse_indication(message)
            if indication.timestamp_tai != self._last_tai_ns:  # overlapping subscriptions each announce the slot
                self._last_tai_ns = indication.timestamp_tai
                self._pending.append(indication)
                self._pending_row_count += len(indication.cells)
        elif message.type == "subscriptionResponse":
            message.check_response("subscriptionResponse")
            self.is_ready = True
            self._unanswered_request_count = 0
            self._next_request_s = time.monotonic() + RENEWAL_PERIOD_S
        elif message.type == "releaseMessage":
            raise ConnectionError("the agent released this client")

    def _discard_backlog(self) -> int:
        """Discard all indications so far, including those in transit. Return the queued ones' number of occasions.

        The newest of them are not safe either, because the agent discards later indications once its queue is full.
        """
        occasion_count = sum(len(cell.ues) for indication in self._pending for cell in indication.cells)
        self._pending.clear()
        self._pending_row_count = 0
        self._check_connection()
        self._close_indication_socket()
        self._open_indication_socket()
        return occasion_count

    def _check_connection(self) -> None:
        """Raise ConnectionError if the connection for the agent's messages has failed or ended."""
        if self._monitor_socket.poll(0):
            raise ConnectionError("the agent's indication port has closed, or carried an oversized message")

    def _renew_subscription(self) -> None:
        """Request a subscription if one is due. Raise TimeoutError if the agent does not answer."""
        if time.monotonic() < self._next_request_s:
            return
        if self._unanswered_request_count >= MAX_REQUEST_COUNT:
            raise TimeoutError("the agent does not confirm the subscription")
        request = messages.create_subscription_request(self._client_id, SUBSCRIPTION_DURATION_S)
        self._send_message(self._command_socket, request)
        self._unanswered_request_count += 1
        self._next_request_s = time.monotonic() + REQUEST_PERIOD_S

    def _request_client_id(self) -> int:
        """Register with the agent, and return the identifier that it assigns."""
        with self._connect_socket(self._create_socket(zmq.REQ), self._address.setup_port) as setup_socket:
            try:
                self._send_message(setup_socket, messages.create_setup_request())
                return messages.parse_setup_response(setup_socket.recv())
            except zmq.Again:
                raise TimeoutError("no E3 agent answers") from None

    def _open_indication_socket(self) -> None:
        """Subscribe to the agent's messages for all clients, with a monitor that reports the connection's end."""
        self._indication_socket = self._create_socket(zmq.SUB)
        self._indication_socket.subscribe(b"")
        self._monitor_socket = self._indication_socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, f"inproc://monitor_{next(self._message_ids)}"
        )
        self._connect_socket(self._indication_socket, self._address.indication_port)

    def _close_indication_socket(self) -> None:
        """Close the socket for the agent's messages, and its monitor."""
        self._indication_socket.disable_monitor()
        self._monitor_socket.close(linger=0)
        self._indication_socket.close()

    def _create_socket(self, socket_type: int) -> ZmqSocket:
        """Create a socket of `socket_type` with bounded messages, queues and timeouts, which does not reconnect."""
        socket: ZmqSocket = self._context.socket(socket_type)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RECONNECT_IVL, -1)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        socket.setsockopt(zmq.RCVHWM, MAX_QUEUED_MESSAGES)
        socket.setsockopt(zmq.SNDTIMEO, SETUP_TIMEOUT_MS)
        socket.setsockopt(zmq.RCVTIMEO, SETUP_TIMEOUT_MS)
        return socket

    def _connect_socket(self, socket: ZmqSocket, port: int) -> ZmqSocket:
        """Start to connect `socket` to the agent's `port`, and return it."""
        try:
            socket.connect(f"tcp://{self._address.host}:{port}")
        except zmq.ZMQError as error:
            socket.close()
            raise Refusal(f"it is no host name or address ({error.strerror}): correct the parameter host") from None
        return socket

    def _send_message(self, socket: ZmqSocket, message: dict[str, Any]) -> None:
        """Send `message` on `socket`, with the next message id."""
        socket.send_json(message | {"id": next(self._message_ids)})
