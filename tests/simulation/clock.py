"""A clock that advances only when a test advances it."""

DEFAULT_START_MS = 1_798_761_600_000  # 2027-01-01T00:00:00Z


class SimulatedClock:
    """Implements `afterword.clock.Clock`. Wall-clock time starts at `start_ms`, and monotonic time at 0."""

    def __init__(self, start_ms=DEFAULT_START_MS):
        self._start_ms = start_ms
        self.elapsed_us = 0
        """An integer, so that repeated advances accumulate no rounding error."""

    def now_ms(self):
        """Return the simulated wall-clock time, in milliseconds since the epoch."""
        return self._start_ms + self.elapsed_us // 1000

    def monotonic_s(self):
        """Return the simulated seconds since the clock was created."""
        return self.elapsed_us / 1e6

    def advance(self, seconds):
        """Move the time forward by `seconds`, rounded to a microsecond. This runs no timers."""
        if seconds < 0:
            raise ValueError(f"seconds must not be negative, but is {seconds}")
        self.elapsed_us += round(seconds * 1e6)
