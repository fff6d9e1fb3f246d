"""A long computation that runs in slices between snapshots, so that it does not delay their fixes.

A computation is a generator. It yields the cost of each part that it has done, and returns its result. The unit of
cost is the path extraction for one antenna of one snapshot, which takes about 30 µs. The slices depend on the costs
and on the snapshots' stamps, and never on a clock, so a replay gives the same result at the same snapshot.
"""

from collections.abc import Callable, Generator

# The sizes and the rate of the slices. All are assumed.
SLICE_COST = 640  # after which a slice ends: about 20 ms, and at most twice that with its last part
CHUNK_COST = 128  # of one part of a computation over many snapshots
MIN_SLICE_INTERVAL_NS = 45_000_000  # limits the load to about half a core, at any snapshot rate

type Computation[Result] = Generator[int, None, Result]


class IncrementalTask[Result]:
    """Runs `computation`, whose result must not be None, one slice at a time."""

    def __init__(self, computation: Computation[Result]) -> None:
        self._computation = computation
        self._last_slice_stamp_ns: int | None = None

    def run_slice(self, stamp_ns: int) -> Result | None:
        """Run one slice, unless the previous one was just before `stamp_ns`. Return the result once it is complete."""
        last_stamp_ns = self._last_slice_stamp_ns
        if last_stamp_ns is not None and abs(stamp_ns - last_stamp_ns) < MIN_SLICE_INTERVAL_NS:
            return None
        self._last_slice_stamp_ns = stamp_ns
        cost = 0
        try:
            while cost < SLICE_COST:
                cost += next(self._computation)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        return None


def run_to_completion[Result](computation: Computation[Result]) -> Result:
    """Return the result of `computation`, without any pause."""
    try:
        while True:
            next(computation)
    except StopIteration as stop:
        result: Result = stop.value
        return result


def map_chunks[Part](
    function: Callable[[slice], Part], snapshot_count: int, snapshot_cost: int
) -> Computation[list[Part]]:
    """Call `function` on consecutive chunks of `snapshot_count` snapshots, and return the list of its results.

    This is a `Computation`: it yields each chunk's cost, which is `snapshot_cost` for each snapshot in it.
    """
    chunk_length = max(CHUNK_COST // snapshot_cost, 1)
    parts = []
    for start in range(0, snapshot_count, chunk_length):
        stop = min(start + chunk_length, snapshot_count)
        parts.append(function(slice(start, stop)))
        yield (stop - start) * snapshot_cost
    return parts
