"""A deterministic asyncio event loop that runs on a `SimulatedClock`, in the caller's thread."""

import asyncio
import heapq
import itertools
import logging
from collections import deque

_log = logging.getLogger(__name__)


class SimulatedEventLoop(asyncio.AbstractEventLoop):
    """Runs callbacks and timers, but only inside `run_due`, `advance` and `run_until`. It never blocks.

    Timers run in order of their due time, and then of their creation. Sockets, threads and subprocesses are
    not supported. It implements `EventLoopRunner`, and any number of executors may share one loop.
    """

    def __init__(self, clock):
        self.clock = clock
        self._ready = deque()
        self._timers = []
        """A heap of (due time in microseconds, sequence number, handle)."""
        self._sequence_numbers = itertools.count()
        self._tasks = set()
        """Strong references, because asyncio holds only weak references to tasks."""

    def run_due(self):
        """Run every callback that is ready and every timer that is due, without advancing the clock."""
        outer_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            while True:
                while self._timers and self._timers[0][0] <= self.clock.elapsed_us:
                    self._ready.append(heapq.heappop(self._timers)[2])
                if not self._ready:
                    return
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()
        finally:
            asyncio._set_running_loop(outer_loop)

    def advance(self, seconds):
        """Advance the clock by `seconds`, stopping at each timer's due time to run it."""
        self._run_timers_until(lambda: False, seconds)

    def run_until(self, condition, timeout_s=3600):
        """Advance from timer to timer until `condition()` is truthy, and return its value.

        Raises `TimeoutError` after `timeout_s` simulated seconds.
        """
        if not (result := self._run_timers_until(condition, timeout_s)):
            raise TimeoutError(f"the condition was still false after {timeout_s} simulated seconds")
        return result

    def _run_timers_until(self, condition, duration_s):
        """Run timers until `condition()` is truthy or `duration_s` has elapsed, and return its last value."""
        end_us = self.clock.elapsed_us + round(duration_s * 1e6)
        self.run_due()
        while not (result := condition()) and self.clock.elapsed_us < end_us:
            next_us = min(self._timers[0][0], end_us) if self._timers else end_us
            self.clock.advance((next_us - self.clock.elapsed_us) / 1e6)
            self.run_due()
        return result

    # The interface of `afterword.judge.executor.EventLoopRunner`.

    def start_task(self, coroutine):
        """Schedule `coroutine` and return its task."""
        return self.create_task(coroutine)

    def stop_task(self, task):
        """Cancel `task`, and run the callbacks that process the cancellation."""
        task.cancel()
        self.run_due()

    # The part of `asyncio.AbstractEventLoop` that tasks, futures, locks and timeouts use.

    def time(self):
        return self.clock.monotonic_s()

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        # At least a microsecond ahead, or a loop that sleeps for a rounding error would never advance time.
        due_us = max(round(when * 1e6), self.clock.elapsed_us + 1)
        heapq.heappush(self._timers, (due_us, next(self._sequence_numbers), handle))
        return handle

    def _timer_handle_cancelled(self, handle):
        """Do nothing: `run_due` discards a cancelled timer when it is due."""

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        self._tasks.add(task := asyncio.Task(coro, loop=self, **options))
        task.add_done_callback(self._tasks.discard)
        return task

    def get_debug(self):
        return False

    def is_running(self):
        return asyncio._get_running_loop() is self

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        """Raise a callback's exception in the test. Log other reports, which come from finalizers."""
        if "handle" in context:
            raise context["exception"]
        _log.error(context["message"], exc_info=context.get("exception"))
