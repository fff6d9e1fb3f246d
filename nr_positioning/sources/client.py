"""The thread that receives a live gNB's SRS occasions and queues them as snapshots."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Protocol, override

import numpy as np

from nr_positioning.core.errors import Refusal
from nr_positioning.core.fix import Reason
from nr_positioning.core.radio import Radio
from nr_positioning.core.snapshot import Snapshot
from nr_positioning.estimation.frontend.subbands import REASON_BY_ERROR_CODE, SubbandExtractor
from nr_positioning.sources.association.rnti_table import RntiTable, RrcConnection
from nr_positioning.sources.drop_reasons import DropReason
from nr_positioning.sources.occasion import DroppedOccasion, Occasion

QUEUE_LENGTH = 128  # In snapshots; a full queue drops its oldest. Assumed.
RECENT_OCCASION_COUNT = 20  # The window of the diagnostics. Assumed.
RECONNECT_DELAY_S = 1.0  # After a connection has ended or failed. Assumed.

_get_front_end = lru_cache(maxsize=64)(SubbandExtractor)  # one for each Radio, which changes with the SRS band


class Connection(Protocol):
    """One session with a gNB. A failure raises OSError, and invalid data raises Refusal."""

    is_ready: bool  # whether the handshake is complete

    def receive_occasions(self, drop_counts: Counter[DropReason], stop_event: threading.Event) -> Iterator[Occasion]:
        """Yield occasions until `stop_event` is set. Count in `drop_counts` the dropped ones that are not yielded."""

    def close(self) -> None:
        """Disconnect."""


class LiveSource(NamedTuple):
    """The connection factory for a gNB, and the remedies to report if connecting fails or no data arrives."""

    address: str
    connect: Callable[[], Connection]
    connection_remedy: str
    idle_remedy: str  # for a working connection without SRS occasions


def _detect_fault(snapshot: Snapshot) -> Reason | None:
    """Return the reason for which the estimator's front end rejects `snapshot`, or None if it accepts it."""
    subbands = _get_front_end(snapshot.radio).compute_subbands([snapshot.csi])
    return REASON_BY_ERROR_CODE[int(subbands.error_code[0])]


class SourceClient(threading.Thread):
    """Reads `source` regardless of the consumer's speed, and reconnects until it is closed.

    `rnti_table` decides which of the two queues a snapshot enters. This thread calls `on_snapshot`, which must not
    block, after each addition to `bound_snapshots`. Other threads can read the public attributes and pop the queues.
    """

    def __init__(self, source: LiveSource, rnti_table: RntiTable, on_snapshot: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.bound_snapshots: deque[Snapshot] = deque(maxlen=QUEUE_LENGTH)
        self.unbound_snapshots: deque[tuple[RrcConnection, Snapshot]] = deque(maxlen=QUEUE_LENGTH)
        self.recent_fault_reasons: deque[Reason | None] = deque(maxlen=RECENT_OCCASION_COUNT)
        self.recent_latencies_s: deque[float] = deque(maxlen=RECENT_OCCASION_COUNT)  # this host's time minus the stamp
        self.drop_counts = Counter(dict.fromkeys(DropReason, 0))  # with fixed keys, so that other threads can iterate
        self.connection_count = 0
        self.occasion_count = 0  # of those with a channel estimate
        self._source = source
        self._rnti_table = rnti_table
        self._on_snapshot = on_snapshot
        self._connection: Connection | None = None
        self._last_error_message = f"connecting to {source.address}"
        self._stop_event = threading.Event()

        # Compile the front end's kernels before connecting, since OAI's tracer queues without limit during a stall.
        radio = Radio.create_uniform()
        _detect_fault(Snapshot(0, np.ones(radio.shape, np.complex64), radio))

    @property
    def error_message(self) -> str:
        """The reason why there is no working connection. It is empty if there is one, or after an idle timeout."""
        connection = self._connection  # read once, since this object's thread can reset it
        return "" if connection and connection.is_ready else self._last_error_message

    @override
    def run(self) -> None:
        """Read the source until `close` is called. Store why a connection failed, and retry after a delay."""
        address = self._source.address
        while not self._stop_event.is_set():
            try:
                self._read_connection()
            except OSError as error:
                self._last_error_message = (
                    f"no connection to {address} ({error.strerror or error}): {self._source.connection_remedy}"
                )
            except UnicodeError:  # the socket raises it for an empty or overlong label in a host name
                self._last_error_message = f"{address} is no host name or address: correct the parameter host"
            except Refusal as error:
                self._last_error_message = f"cannot read from {address}: {error}"
            self._stop_event.wait(RECONNECT_DELAY_S)

    def close(self) -> None:
        """Stop the thread, and wait until it has disconnected."""
        self._stop_event.set()
        self.join()

    def _read_connection(self) -> None:
        """Connect, and queue occasions until the connection ends. Then clear the RNTI bindings.

        After an idle timeout or `close`, the bindings that have not had an occasion yet are kept.
        """
        with closing(self._source.connect()) as connection:
            self._connection = connection
            self.connection_count += 1
            has_failed = True
            try:
                for occasion in connection.receive_occasions(self.drop_counts, self._stop_event):
                    self._enqueue_occasion(occasion)
                has_failed = False
                self._last_error_message = ""
            finally:
                self._rnti_table.clear_bindings(keep_pending=not has_failed)  # a restarted gNB reassigns its RNTIs
                self._connection = None

    def _enqueue_occasion(self, occasion: Occasion) -> None:
        """Record `occasion` in the statistics and the RNTI table, and queue its snapshot if that is usable.

        The snapshot of an unbound RNTI counts as dropped, and goes to `unbound_snapshots` for automatic binding.
        """
        if isinstance(occasion, DroppedOccasion):
            self._rnti_table.record_occasion(occasion.rnti, occasion.stamp_ns)  # another UE is then not the only one
            self.drop_counts[occasion.reason] += 1
            return

        snapshot = occasion.snapshot
        self.recent_latencies_s.append((time.time_ns() - snapshot.stamp_ns) / 1e9)
        self.occasion_count += 1
        is_too_weak = occasion.is_too_weak
        fault_reason = Reason.NO_SIGNAL if is_too_weak else _detect_fault(snapshot)
        self.recent_fault_reasons.append(fault_reason)
        has_signal = fault_reason is not Reason.NO_SIGNAL
        sender = self._rnti_table.record_occasion(occasion.rnti, snapshot.stamp_ns, has_signal)

        if is_too_weak:
            self.drop_counts[DropReason.TOO_WEAK] += 1
        elif isinstance(sender, RrcConnection):
            self.drop_counts[DropReason.UNKNOWN_RNTI] += 1
            self.unbound_snapshots.append((sender, snapshot))
        else:
            if len(self.bound_snapshots) == QUEUE_LENGTH:
                self.drop_counts[DropReason.OVERLOAD] += 1
            self.bound_snapshots.append(replace(snapshot, ue_id=sender))
            self._on_snapshot()
