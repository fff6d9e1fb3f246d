"""Detection of a clock that jumps backwards, as when a looped bag restarts."""

MAX_BACKWARD_JUMP_NS = 10**9  # After a shorter step, the state is kept and the clock is left to catch up. Assumed.


class ClockJumpDetector:
    """Compares each clock reading with the previous reading.

    rclpy's jump callbacks cover only simulated time, whereas this also detects a step of the system clock.
    """

    def __init__(self) -> None:
        self._previous_ns = 0

    def detect_backward_jump(self, now_ns: int) -> bool:
        """Store the reading `now_ns`, and return whether it is over MAX_BACKWARD_JUMP_NS before the previous one."""
        has_jumped = now_ns < self._previous_ns - MAX_BACKWARD_JUMP_NS
        self._previous_ns = now_ns
        return has_jumped
