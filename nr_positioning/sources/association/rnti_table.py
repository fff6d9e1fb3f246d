"""The bindings of RNTIs to UE ids.

The radio network temporary identifier (RNTI) is the only identity that a gNB's physical layer exports. The gNB assigns
a new RNTI at each connection, and can later reuse it for another UE.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from nr_positioning.core.errors import ConfigurationError

MAX_RNTI = 0xFFF2  # Specified by TS 38.321, table 7.1-1: the highest RNTI of a UE.
MAX_UE_ID_LENGTH = 256  # In characters. Assumed.
MAX_ACTIVE_RNTIS = 1024  # Assumed: bounds the memory.
NO_OCCASION = 0  # occasion indices start at 1


def format_rnti(rnti: int) -> str:
    """Format `rnti` as four hexadecimal digits, such as 0x4601."""
    return f"0x{rnti:04x}"


def parse_rnti(text: str) -> int:
    """Parse the hexadecimal `text`, with or without 0x. Raise ValueError unless it is an RNTI."""
    rnti = int(text, base=16)
    if not 0 < rnti <= MAX_RNTI:
        raise ValueError(f"{text!r} is not an RNTI")
    return rnti


class RrcConnection(NamedTuple):
    """One UE's use of an RNTI: an RRC connection, as far as its SRS occasions show it."""

    rnti: int
    first_occasion_index: int  # counted over the occasions of all RNTIs


@dataclass
class _RntiActivity:
    """The reception history of an active RNTI. An occasion has a signal if it contains more than noise."""

    connection: RrcConnection
    last_occasion_ns: int
    last_signal_ns: int  # the stamp of the first occasion, until one has a signal
    last_signal_index: int = NO_OCCASION  # the index of its latest occasion with a signal
    has_concurrent_rnti: bool = False  # another RNTI had a signal between two signals of this RNTI
    is_manually_unbound: bool = False


class RntiTable:
    """Tracks the active RNTIs of one cell and the UE ids to which they are bound. All methods are thread-safe.

    A binding expires when its RNTI has had no occasion for `timeout_s`, measured by the gNB's stamps. The gNB keeps
    reporting noise for a UE that is out of coverage. An RNTI that has had only noise for `timeout_s` keeps its binding
    until another RNTI is bound to the UE.

    If `single_ue` is a UE id, an RNTI is bound to it at its second occasion with a signal, unless another RNTI has
    ever had a signal in between. By the second occasion, any other connected UE has sent an SRS too.
    """

    def __init__(self, timeout_s: float, single_ue: str = "") -> None:
        self._timeout_ns = timeout_s * 1e9
        self._single_ue = single_ue
        self._ue_id_by_rnti: dict[int, str] = {}
        self._activity_by_rnti: dict[int, _RntiActivity] = {}  # ordered from the least recently received
        self._occasion_count = 0
        self._last_signal_index = NO_OCCASION  # of any RNTI
        self._last_signal_index_by_ue: dict[str, int] = {}
        self._lock = threading.RLock()

    def list_rntis(self) -> tuple[dict[int, str], list[int]]:
        """Return the UE id of each bound RNTI, and the sorted list of active RNTIs that are unbound."""
        with self._lock:
            return dict(self._ue_id_by_rnti), sorted(self._activity_by_rnti.keys() - self._ue_id_by_rnti.keys())

    def bind_rnti(self, rnti: int, ue_id: str) -> None:
        """Bind `rnti` to `ue_id` manually, replacing the previous bindings of both.

        An empty `ue_id` unbinds `rnti`, and excludes its current connection from `bind_if_unassigned` and `single_ue`.
        """
        if not 0 < rnti <= MAX_RNTI:
            raise ConfigurationError(
                f"an RNTI is 0x0001 to {format_rnti(MAX_RNTI)}, not {format_rnti(rnti)}: "
                "take it from the diagnostics or the gNB's log",
                parameter="rnti",
            )
        if len(ue_id) > MAX_UE_ID_LENGTH:
            raise ConfigurationError(
                f"a UE id has at most {MAX_UE_ID_LENGTH} characters, but ue_id has {len(ue_id)}", parameter="ue_id"
            )
        with self._lock:
            # The previous binding can have been wrong, so its signals are no evidence about that UE.
            self._last_signal_index_by_ue.pop(self._ue_id_by_rnti.get(rnti, ""), None)
            self._replace_binding(rnti, ue_id)
            if ue_id:
                self._activity_by_rnti.pop(rnti, None)  # restarts the timeout at the next occasion
            elif rnti in self._activity_by_rnti:
                self._activity_by_rnti[rnti].is_manually_unbound = True

    def record_occasion(self, rnti: int, stamp_ns: int, has_signal: bool = True) -> str | RrcConnection:
        """Record an occasion of `rnti` at `stamp_ns`, and return its UE id, or its connection if it is unbound.

        `has_signal` is false for an occasion that contains only noise.
        """
        with self._lock:
            self._remove_expired_rntis(stamp_ns)
            self._occasion_count += 1
            activity = self._activity_by_rnti.pop(rnti, None)  # reinsertion moves it to the end of the order
            if activity is None:
                activity = _RntiActivity(RrcConnection(rnti, self._occasion_count), stamp_ns, stamp_ns)
            activity.last_occasion_ns = stamp_ns
            self._activity_by_rnti[rnti] = activity
            if has_signal:
                self._record_signal(activity)
            return self._ue_id_by_rnti.get(rnti, activity.connection)

    def get_unbound_connections(self) -> set[RrcConnection]:
        """Return the connections of the active RNTIs that are unbound."""
        with self._lock:
            return {
                activity.connection
                for rnti, activity in self._activity_by_rnti.items()
                if rnti not in self._ue_id_by_rnti
            }

    def find_missing_ues(self, ue_ids: Iterable[str]) -> set[str]:
        """Return those of `ue_ids` that have no RNTI, or whose RNTI has had only noise for longer than the timeout."""
        with self._lock:
            return set(ue_ids) - {
                ue_id for rnti, ue_id in self._ue_id_by_rnti.items() if not self._has_signal_timed_out(rnti)
            }

    def can_bind(self, connection: RrcConnection, ue_id: str) -> bool:
        """Check that `connection` began after the last signal of `ue_id`, since a UE has one RNTI at a time."""
        return self._last_signal_index_by_ue.get(ue_id, NO_OCCASION) < connection.first_occasion_index

    def bind_if_unassigned(self, connection: RrcConnection, ue_id: str) -> bool:
        """Bind `connection` to `ue_id` if both are still available, and return whether they were bound.

        The connection must be active, unbound and not manually unbound. `find_missing_ues` must return the UE, and
        the pair must satisfy `can_bind`.
        """
        with self._lock:
            if connection not in self.get_unbound_connections():
                return False
            if self._activity_by_rnti[connection.rnti].is_manually_unbound:
                return False
            if not (self.find_missing_ues([ue_id]) and self.can_bind(connection, ue_id)):
                return False
            self._replace_binding(connection.rnti, ue_id)
            return True

    def clear_bindings(self, keep_pending: bool = False) -> None:
        """Remove all bindings and activity. With `keep_pending`, keep bindings that have not had an occasion yet."""
        with self._lock:
            self._ue_id_by_rnti = {
                rnti: ue_id
                for rnti, ue_id in self._ue_id_by_rnti.items()
                if keep_pending and rnti not in self._activity_by_rnti
            }
            self._activity_by_rnti.clear()
            self._last_signal_index_by_ue.clear()

    def _record_signal(self, activity: _RntiActivity) -> None:
        """Record that the current occasion, which belongs to `activity`, has a signal.

        From the RNTI's second signal on, bind it to `single_ue` if it is the only RNTI in use and was not unbound
        manually.
        """
        rnti = activity.connection.rnti
        if activity.last_signal_index != NO_OCCASION:
            if activity.last_signal_index != self._last_signal_index:
                activity.has_concurrent_rnti = True
            is_excluded = activity.has_concurrent_rnti or activity.is_manually_unbound
            if self._single_ue and not is_excluded and self._is_unbound_and_alone(rnti):
                self._replace_binding(rnti, self._single_ue)

        activity.last_signal_index = self._occasion_count
        activity.last_signal_ns = activity.last_occasion_ns
        self._last_signal_index = self._occasion_count
        if rnti in self._ue_id_by_rnti:
            self._last_signal_index_by_ue[self._ue_id_by_rnti[rnti]] = self._occasion_count

    def _replace_binding(self, rnti: int, ue_id: str) -> None:
        """Remove the bindings of `rnti` and `ue_id`, and bind the two unless `ue_id` is empty."""
        self._ue_id_by_rnti = {
            bound_rnti: bound_ue_id
            for bound_rnti, bound_ue_id in self._ue_id_by_rnti.items()
            if bound_rnti != rnti and bound_ue_id != ue_id
        }
        if ue_id:
            self._ue_id_by_rnti[rnti] = ue_id

    def _has_signal_timed_out(self, rnti: int) -> bool:
        """Check whether the occasions of `rnti` have contained only noise for longer than the timeout."""
        activity = self._activity_by_rnti.get(rnti)
        return activity is not None and activity.last_occasion_ns - activity.last_signal_ns > self._timeout_ns

    def _is_unbound_and_alone(self, rnti: int) -> bool:
        """Check that `rnti` is unbound, and that the signal of every other active or bound RNTI has timed out."""
        remaining_rntis = (self._activity_by_rnti.keys() | self._ue_id_by_rnti.keys()) - {rnti}
        return rnti not in self._ue_id_by_rnti and all(map(self._has_signal_timed_out, remaining_rntis))

    def _remove_expired_rntis(self, now_ns: int) -> None:
        """Remove the RNTIs that have timed out at `now_ns`, and the least recently received one of a full table."""
        while self._activity_by_rnti:
            rnti, activity = next(iter(self._activity_by_rnti.items()))
            has_expired = abs(now_ns - activity.last_occasion_ns) > self._timeout_ns  # also if the clock stepped back
            if not has_expired and len(self._activity_by_rnti) < MAX_ACTIVE_RNTIS:
                return
            del self._activity_by_rnti[rnti]
            self._ue_id_by_rnti.pop(rnti, None)
