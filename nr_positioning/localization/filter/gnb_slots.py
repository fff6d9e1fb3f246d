"""The policy that selects the gNBs whose biases the filter estimates."""

MAX_GNB_COUNT = 4  # Assumed: limits the state vector, since the filter's cost grows with the square of its length.
# A gNB keeps its slot for this long after its last used fix. Assumed.
SLOT_TIMEOUT_NS = 3_000_000_000


class GnbSlots:
    """Admits at most MAX_GNB_COUNT gNBs. A further one replaces the least recently updated, once that has timed out.

    An active gNB is never evicted: resetting its bias states would count its correlated errors as new information.
    """

    def __init__(self) -> None:
        self._last_update_ns: dict[str, int] = {}  # of each gNB that holds a slot

    @property
    def gnbs(self) -> frozenset[str]:
        """The gNBs that hold a slot."""
        return frozenset(self._last_update_ns)

    def count_active_gnbs(self, stamp_ns: int) -> int:
        """Return the number of gNBs whose slots have not timed out at `stamp_ns`."""
        return sum(stamp_ns - update_ns < SLOT_TIMEOUT_NS for update_ns in self._last_update_ns.values())

    def shift_stamps(self, clock_step_ns: int) -> None:
        """Add `clock_step_ns` to the time of each gNB's last update, so that a step of the clock frees no slot."""
        self._last_update_ns = {gnb: stamp_ns + clock_step_ns for gnb, stamp_ns in self._last_update_ns.items()}

    def acquire_slot(self, gnb: str, stamp_ns: int) -> bool:
        """Take or renew a slot for a fix of `gnb` at `stamp_ns`, and return whether there was one."""
        if gnb not in self._last_update_ns and len(self._last_update_ns) == MAX_GNB_COUNT:
            least_recent_gnb = min(self._last_update_ns, key=self._last_update_ns.__getitem__)
            if stamp_ns - self._last_update_ns[least_recent_gnb] < SLOT_TIMEOUT_NS:
                return False
            del self._last_update_ns[least_recent_gnb]
        self._last_update_ns[gnb] = stamp_ns
        return True
