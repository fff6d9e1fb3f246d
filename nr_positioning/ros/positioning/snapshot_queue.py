"""The queue of snapshots that wait to be located, with fair scheduling among UEs and load shedding."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from nr_positioning.core.snapshot import Snapshot

MAX_QUEUED_BYTES = 24_000_000  # Of CSI, summed over all UEs. Assumed.
# The minimum transit time is taken over the current and the previous window only, so that it follows a clock change.
TRANSIT_WINDOW_S = 2.0  # Assumed.


class _QueuedSnapshot(NamedTuple):
    earliest_arrival_s: float  # on the receiver's clock, had it not waited in the middleware
    snapshot: Snapshot


class _UeQueue:
    """One UE's snapshots, oldest first."""

    def __init__(self) -> None:
        self.entries: deque[_QueuedSnapshot] = deque()
        self._window_start_s = -math.inf
        self._previous_min_transit_s = math.inf
        self._current_min_transit_s = math.inf

    def append_snapshot(self, snapshot: Snapshot, sent_s: float, now_s: float) -> None:
        """Append `snapshot`, sent at `sent_s` on the publisher's clock and received at `now_s` on the receiver's.

        The offset between those clocks is unknown. The recent minimum of the transit time, now_s - sent_s, estimates
        it, so that earliest_arrival = sent_s + min(transit).
        """
        if now_s - self._window_start_s > TRANSIT_WINDOW_S:
            self._window_start_s = now_s
            self._previous_min_transit_s = self._current_min_transit_s
            self._current_min_transit_s = math.inf
        self._current_min_transit_s = min(self._current_min_transit_s, now_s - sent_s)
        min_transit_s = min(self._previous_min_transit_s, self._current_min_transit_s)
        self.entries.append(_QueuedSnapshot(sent_s + min_transit_s, snapshot))


class SnapshotQueue:
    """Returns the snapshots of all UEs in round-robin order.

    If a UE's oldest snapshot has waited longer than `max_age_s`, that UE skips to its newest snapshot.
    """

    def __init__(self, max_age_s: float) -> None:
        self.dropped_count = 0
        self._max_age_s = max_age_s
        self._queue_by_ue: dict[str, _UeQueue] = defaultdict(_UeQueue)
        self._round_robin: dict[str, _UeQueue] = {}  # the queues that may have entries, in the order of service
        self._queued_bytes = 0

    def put_snapshot(self, ue_id: str, snapshot: Snapshot, sent_s: float, now_s: float) -> None:
        """Queue `snapshot` for `ue_id`. `sent_s` is on the publisher's clock, and `now_s` on the receiver's.

        Above MAX_QUEUED_BYTES, the oldest snapshots of the UE with the longest queue are dropped.
        """
        queue = self._queue_by_ue[ue_id]
        queue.append_snapshot(snapshot, sent_s, now_s)
        self._round_robin[ue_id] = queue
        self._queued_bytes += snapshot.csi.nbytes
        while self._queued_bytes > MAX_QUEUED_BYTES:
            longest_queue = max(self._round_robin.values(), key=lambda candidate: len(candidate.entries))
            self._drop_oldest(longest_queue)

    def pop_snapshot(self, now_s: float) -> Snapshot | None:
        """Remove and return the next snapshot that has not expired at `now_s`, or None if there is none."""
        while self._round_robin:
            ue_id = next(iter(self._round_robin))
            queue = self._round_robin.pop(ue_id)
            self._drop_expired(queue, now_s)
            if len(queue.entries) > 1:
                self._round_robin[ue_id] = queue  # at the end of the order
            if queue.entries:
                return self._pop_oldest(queue)
        return None

    def _drop_expired(self, queue: _UeQueue, now_s: float) -> None:
        """If the oldest entry of `queue` has expired at `now_s`, keep only the newest, unless that has expired too."""
        while queue.entries and now_s - queue.entries[0].earliest_arrival_s > self._max_age_s:
            drop_count = max(len(queue.entries) - 1, 1)
            for _ in range(drop_count):
                self._drop_oldest(queue)

    def _drop_oldest(self, queue: _UeQueue) -> None:
        """Discard the oldest snapshot of `queue`, and count it in `dropped_count`."""
        self._pop_oldest(queue)
        self.dropped_count += 1

    def _pop_oldest(self, queue: _UeQueue) -> Snapshot:
        """Remove and return the oldest snapshot of `queue`."""
        snapshot = queue.entries.popleft().snapshot
        self._queued_bytes -= snapshot.csi.nbytes
        return snapshot
