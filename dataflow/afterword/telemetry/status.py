"""The gauges and the readiness of this process."""

from collections.abc import Callable, Mapping

from afterword.alerting.release_status import ReleaseStatus
from afterword.clock import SYSTEM_CLOCK, Clock


class RuntimeStatus:
    """The current state of this process. The dataflow's thread writes it, and metrics and probes read it."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.is_ready = False
        """Whether its subscriptions, topics and state are in order. It may still be waiting for its peers."""
        self.is_running = False
        self.waiting_count: int | None = None
        self.judge_queue_length: int | None = None
        self.sampling_factor = 1.0
        self.get_remaining_budget_usd: Callable[[], float | None] = lambda: None
        self.release_statuses: Mapping[str, ReleaseStatus] | None = None
        """The status of each release that has been compared. Only process 0 has them."""
        self._clock = clock
        self._started_ms = clock.now_ms()
        self._started_s = self._last_commit_s = clock.monotonic_s()
        self._watermarks_ms: dict[tuple[str, str], int] = {}
        self._last_message_s: dict[tuple[str, str], float] = {}

    def record_commit(self) -> None:
        """Record that an epoch has been committed."""
        self._last_commit_s, self.is_running = self._clock.monotonic_s(), True

    def record_poll(
        self, format_name: str, subscription: str, watermark_ms: int, *, has_messages: bool
    ) -> None:
        """Record a subscription's watermark after a poll, and whether the poll had messages."""
        self._watermarks_ms[format_name, subscription] = watermark_ms
        if has_messages:
            self._last_message_s[format_name, subscription] = self._clock.monotonic_s()

    def get_uptime_s(self) -> float:
        """Return the time since this process started."""
        return self._clock.monotonic_s() - self._started_s

    def get_commit_age_s(self) -> float:
        """Return the time since the last commit, or before the first one since the start."""
        return self._clock.monotonic_s() - self._last_commit_s

    def get_watermark_lags_s(self) -> dict[tuple[str, str], float]:
        """Return how far each subscription's watermark is behind the clock.

        Without one, that is since the start.
        """
        return {
            key: (self._clock.now_ms() - (watermark_ms or self._started_ms)) / 1000
            for key, watermark_ms in self._watermarks_ms.copy().items()
        }

    def get_idle_times_s(self) -> dict[tuple[str, str], float]:
        """Return the time since each subscription's last message, or since the start if it has had none."""
        return {
            key: self._clock.monotonic_s() - self._last_message_s.get(key, self._started_s)
            for key in self._watermarks_ms.copy()
        }
