"""The base class of the executors, which score judge tasks asynchronously for the dataflow."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, Protocol

from msgspec import Struct

from afterword.clock import Clock
from afterword.judge.budget import Budget
from afterword.judge.provider import Request
from afterword.logs import RateLimitedLogger
from afterword.scoring.rubric import RUBRIC_SUPERSEDED, JudgeFailure, JudgeScore, Rubric
from afterword.scoring.state import JudgeTask

_STOP_TIMEOUT_S: Final = 2
_BUDGET_POLL_INTERVAL_S: Final = 1

_log = RateLimitedLogger(logging.getLogger(__name__))


class EventLoopRunner(Protocol):
    """Runs an executor's main coroutine on an event loop. Tests inject one that runs on simulated time."""

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Schedule `coroutine` and return its task, without blocking."""

    def stop_task(self, task: asyncio.Task[None]) -> None:
        """Cancel `task`, and wait a bounded time for it to finish."""


class ThreadedEventLoopRunner:
    """Runs one task on a new event loop in a daemon thread."""

    _thread: threading.Thread

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start the thread that runs `coroutine`, and return its task."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(coroutine)

        def run_loop() -> None:
            # The task keeps its exception, which `JudgeExecutor.has_stopped` raises on the caller's thread.
            with suppress(asyncio.CancelledError, Exception):
                loop.run_until_complete(task)

        self._thread = threading.Thread(target=run_loop, name="judge", daemon=True)
        self._thread.start()
        return task

    def stop_task(self, task: asyncio.Task[None]) -> None:
        """Cancel `task`, and wait up to `_STOP_TIMEOUT_S` for the thread to exit."""
        task.get_loop().call_soon_threadsafe(task.cancel)
        self._thread.join(timeout=_STOP_TIMEOUT_S)


class Job(Struct, gc=False):
    """A submitted task, with the caller's key for it and the queue that receives its result."""

    key: Any
    task: JudgeTask
    results: deque[Any]

    def complete(self, result: JudgeScore | JudgeFailure) -> None:
        """Append `result` to the submitter's queue."""
        self.results.append((self.key, result))


class _BudgetExhaustedError(Exception):
    """Stops a fail-fast executor, without an error, once the daily budget is spent."""


class JudgeExecutor(ABC):
    """Scores submitted tasks on an event loop, within a budget, and returns the results through queues.

    The dataflow's thread calls the public methods, of which only `close` blocks. With `fail_fast`, as in
    `replay`, an account error or an exhausted budget stops the executor. Otherwise it waits for recovery.
    """

    def __init__(
        self,
        *,
        budget: Budget | None,
        fail_fast: bool,
        max_in_flight: int,
        clock: Clock,
        runner: EventLoopRunner | None,
    ) -> None:
        """Start the executor on `runner`, or on a new thread. A subclass must therefore call this last."""
        self.budget = budget
        """None if the provider is free."""
        self.max_in_flight = max_in_flight
        """How many submitted tasks without a result the shards should maintain, in total."""
        self.rubrics: Mapping[str, Rubric] = {}
        """The active rubrics, by key. The dataflow replaces the mapping when the config is reloaded."""
        self._fail_fast = fail_fast
        self._clock = clock
        self._queue: deque[Job] = deque()
        self._jobs_available = asyncio.Event()
        self._runner = runner or ThreadedEventLoopRunner()
        self._main_task = self._runner.start_task(self._run_until_stopped())

    @property
    @abstractmethod
    def pause_reason(self) -> str:
        """The error that has paused judging, or an empty string if judging is not paused."""

    def submit[K](
        self, tasks: Sequence[tuple[K, JudgeTask]], results: deque[tuple[K, JudgeScore | JudgeFailure]]
    ) -> None:
        """Enqueue `tasks`. Each task's key is later appended to `results` with its result, in any order."""
        self._queue.extend([Job(key, task, results) for key, task in tasks])
        self._main_task.get_loop().call_soon_threadsafe(self._jobs_available.set)

    def has_stopped(self) -> bool:
        """Return True if no more results will be produced. If an error stopped the executor, raise it."""
        if self._main_task.done():
            self._main_task.result()
            return True
        return False

    def close(self) -> None:
        """Cancel the calls in flight and persist the budget."""
        self._runner.stop_task(self._main_task)
        if self.budget:
            with suppress(OSError):  # A full disk must not mask the error that it caused earlier.
                self.budget.close()

    @abstractmethod
    async def _process_jobs(self, task_group: asyncio.TaskGroup) -> None:
        """Complete the jobs in `_queue` indefinitely, directly or by starting tasks in `task_group`."""

    async def _run_until_stopped(self) -> None:
        """Run `_process_jobs` until a task fails, and raise its error unless the budget was exhausted."""
        try:
            async with asyncio.TaskGroup() as task_group:
                await self._process_jobs(task_group)
        except ExceptionGroup as errors:
            if not isinstance(errors.exceptions[0], _BudgetExhaustedError):
                raise errors.exceptions[0] from None

    async def _handle_exhausted_budget(self, budget: Budget) -> None:
        """Stop the executor if it is fail-fast. Otherwise log a warning and sleep for one poll interval."""
        if self._fail_fast:
            raise _BudgetExhaustedError
        _log.warning(f"the judge's daily budget of ${budget.daily_usd:g} is exhausted until midnight UTC")
        await asyncio.sleep(_BUDGET_POLL_INTERVAL_S)

    async def _wait_for_jobs(self) -> None:
        """Return once `_queue` is not empty."""
        while not self._queue:
            self._jobs_available.clear()
            await self._jobs_available.wait()

    def _build_requests(self, jobs: Iterable[Job]) -> list[tuple[Job, Request]]:
        """Pair each job whose rubric is active with its request, and complete the others as superseded."""
        rubrics_by_scorer = {rubric.scorer: rubric for rubric in self.rubrics.values()}
        active_jobs = []
        for job in jobs:
            if rubric := rubrics_by_scorer.get(job.task.scorer):
                active_jobs.append((job, Request(job.task, rubric)))
            else:
                job.complete(RUBRIC_SUPERSEDED)
        return active_jobs
