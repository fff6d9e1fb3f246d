"""Detection of inputs that have stopped arriving."""

import math
import time

INPUT_TIMEOUT_S = 3.0  # Without odometry or fixes, after which that input counts as stopped. Assumed.


class InputTimeout:
    """Reports whether an input has arrived within the last `timeout_s` seconds.

    It uses the monotonic clock, so it also expires while simulated time is paused. To watch several sources, such as
    one for each gNB, pass a `key`. Keys are never removed, so the caller must limit their number.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._last_arrival_s: dict[str, float] = {}

    def record_input(self, key: str = "") -> None:
        """Restart the timeout of the source `key`."""
        self._last_arrival_s[key] = time.monotonic()

    def has_expired(self, key: str = "") -> bool:
        """Return whether the last input from `key` is older than the timeout, or none has arrived yet."""
        return self.get_age_s(key) > self._timeout_s

    def get_age_s(self, key: str = "") -> float:
        """Return the time since the last input from `key`, which is infinite before the first."""
        return time.monotonic() - self._last_arrival_s.get(key, -math.inf)

    def get_active_keys(self) -> list[str]:
        """Return the keys whose timeout has not expired, in the order of their first input."""
        return [key for key in self._last_arrival_s if not self.has_expired(key)]
