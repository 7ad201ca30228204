"""The executor that calls the provider directly, with concurrency, retries and rate limiting."""

import asyncio
import logging
from collections.abc import Sequence
from math import inf
from typing import Final, override

from afterword.backoff import generate_backoff_delays
from afterword.clock import SYSTEM_CLOCK, Clock
from afterword.errors import AfterwordError
from afterword.judge.budget import Budget
from afterword.judge.circuit_breaker import CircuitBreaker
from afterword.judge.executor import EventLoopRunner, Job, JudgeExecutor
from afterword.judge.provider import (
    AccountError,
    NoResponseError,
    Provider,
    RateLimitError,
    Request,
    TransientError,
)
from afterword.judge.rate_limiter import AdaptiveRateLimiter
from afterword.logs import RateLimitedLogger
from afterword.scoring.rubric import JudgeFailure, JudgeScore

_CALL_TIMEOUT_S: Final = 120
_INITIAL_RETRY_DELAY_S: Final = 0.5
_MAX_RETRY_DELAY_S: Final = 30
_ADMISSION_POLL_INTERVAL_S: Final = 1
_RESERVATION_POLL_INTERVAL_S: Final = 0.05
# Enough for one shard of sixteen to keep every worker busy between ticks.
_PREFETCHED_CALLS_PER_WORKER: Final = 32

_log = RateLimitedLogger(logging.getLogger(__name__))


class OnlineJudgeExecutor(JudgeExecutor):
    """Scores tasks with `concurrency` workers, each sending up to `provider.batch_size` requests a call.

    While the circuit breaker is open the workers probe the provider in rotation, so that one request that
    always fails cannot keep it open. An outage fails one call's tasks every `retry_s`, and the other tasks
    wait in the durable queue. With `fail_fast`, all tasks fail once the outage has lasted `retry_s`.
    """

    def __init__(
        self,
        provider: Provider,
        *,
        budget: Budget | None,
        concurrency: int,
        retry_s: float,
        fail_fast: bool,
        clock: Clock = SYSTEM_CLOCK,
        runner: EventLoopRunner | None = None,
    ) -> None:
        self._provider = provider
        self._concurrency = concurrency
        self._retry_s = retry_s
        self._rate_limiter = AdaptiveRateLimiter(clock)
        self._circuit_breaker = CircuitBreaker(clock)
        self._admission_lock = asyncio.Lock()
        self._first_denial_s: dict[str, float] = {}
        """By model, the monotonic time of its first `AccountError` since its last successful call."""
        self._last_success_start_s = -inf
        """The latest start time of a successful call."""
        self._last_admission_s = self._last_abandonment_s = -inf
        super().__init__(
            budget=budget,
            fail_fast=fail_fast,
            max_in_flight=_PREFETCHED_CALLS_PER_WORKER * concurrency * provider.batch_size,
            clock=clock,
            runner=runner,
        )

    @property
    @override
    def pause_reason(self) -> str:
        return self._circuit_breaker.open_reason

    @override
    async def _process_jobs(self, task_group: asyncio.TaskGroup) -> None:
        for _ in range(self._concurrency):
            task_group.create_task(self._run_worker())

    async def _run_worker(self) -> None:
        """Repeatedly dequeue the jobs for one call, score them and complete them."""
        while True:
            await self._wait_for_jobs()
            job_count = min(len(self._queue), self._provider.batch_size)
            jobs = [self._queue.popleft() for _ in range(job_count)]
            results = await self._score_with_retries(jobs)
            for job, result in zip(jobs, results, strict=True):
                job.complete(result)

    async def _score_with_retries(self, jobs: list[Job]) -> Sequence[JudgeScore | JudgeFailure]:
        """Return a result for each of `jobs`, retrying transient errors. Removes superseded jobs from it."""
        delays_s, deadline_s = generate_backoff_delays(_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S), inf
        while admission := await self._wait_for_admission(jobs):
            requests, reserved_usd = admission
            start_s, model = self._rate_limiter.record_call(), requests[0].model
            try:
                results = await self._call_provider(requests, reserved_usd)
                self._last_success_start_s = max(self._last_success_start_s, start_s)
                self._first_denial_s.pop(model, None)
                return results
            except TransientError as error:
                if isinstance(error, AccountError):
                    if self._fail_fast:
                        raise AfterwordError(str(error)) from error
                    # If another model has succeeded since, this model's tasks must not occupy every worker.
                    first_denial_s = self._first_denial_s.setdefault(model, self._clock.monotonic_s())
                    if first_denial_s < self._last_success_start_s:
                        return [JudgeFailure("provider_unavailable", f"{model}: {error}")] * len(jobs)
                self._circuit_breaker.record_failure(error)
                if isinstance(error, RateLimitError):
                    self._rate_limiter.record_rejection(start_s, error.retry_after_s)
                    deadline_s, delay_s = inf, 0.0
                else:
                    deadline_s = min(deadline_s, start_s + self._retry_s)
                    delay_s = max(next(delays_s), error.retry_after_s)
                if self._try_abandon_call(deadline_s):
                    return [JudgeFailure("provider_unavailable", str(error))] * len(jobs)
                await asyncio.sleep(min(delay_s, deadline_s - self._clock.monotonic_s()))
            except (Exception, asyncio.CancelledError) as error:
                if (worker := asyncio.current_task()) and worker.cancelling():
                    raise
                # Only the type is published, because the message might quote an API key or a prompt.
                _log.warning(f"the judge provider raised {type(error).__name__}", error)
                return [JudgeFailure("provider_error", type(error).__name__)] * len(jobs)
        return []

    def _try_abandon_call(self, deadline_s: float) -> bool:
        """Return True if a failed call with the retry deadline `deadline_s` must not be retried.

        While judging is paused this returns True at most once every `retry_s`, unless `fail_fast` is set.
        """
        now_s = self._clock.monotonic_s()
        if self._fail_fast:
            return now_s >= deadline_s or self._circuit_breaker.outage_duration_s >= self._retry_s
        if now_s < deadline_s or (self.pause_reason and now_s < self._last_abandonment_s + self._retry_s):
            return False
        self._last_abandonment_s = now_s
        return True

    async def _wait_for_admission(self, jobs: list[Job]) -> tuple[list[Request], float] | None:
        """Wait until the rate limiter, the circuit breaker and the budget allow a call for `jobs`.

        Returns the requests and the cost reserved for them. Superseded jobs are removed from `jobs`, and
        the result is None if no job remains.
        """
        async with self._admission_lock:
            while active_jobs := self._build_requests(jobs):
                jobs[:] = [job for job, _ in active_jobs]
                requests = [request for _, request in active_jobs]
                if (delay_s := max(self._rate_limiter.get_delay_s(), self._get_probe_delay_s())) > 0:
                    await asyncio.sleep(min(delay_s, _ADMISSION_POLL_INTERVAL_S))
                elif (reserved_usd := await self._reserve_cost_or_sleep(requests)) is not None:
                    self._last_admission_s = self._clock.monotonic_s()
                    return requests, reserved_usd
        jobs.clear()
        return None

    def _get_probe_delay_s(self) -> float:
        """Return the time until the open circuit breaker allows a call, or at most 0 if it allows one now."""
        if self._fail_fast or not self.pause_reason:
            return 0
        interval_s = min(
            0.25 + self._circuit_breaker.outage_duration_s / 4, _MAX_RETRY_DELAY_S, self._retry_s
        )
        return self._last_admission_s + interval_s - self._clock.monotonic_s()

    async def _reserve_cost_or_sleep(self, requests: list[Request]) -> float | None:
        """Reserve and return the maximum cost of `requests`, or sleep briefly and return None."""
        if not (budget := self.budget):
            return 0.0
        if (reserved_usd := budget.reserve_cost(_sum_max_cost_usd(requests), len(requests))) is not None:
            return reserved_usd
        if budget.has_reservations():
            await asyncio.sleep(_RESERVATION_POLL_INTERVAL_S)
        else:
            await self._handle_exhausted_budget(budget)
        return None

    async def _call_provider(
        self, requests: list[Request], reserved_usd: float
    ) -> Sequence[JudgeScore | JudgeFailure]:
        """Call the provider once, replace `reserved_usd` with the actual cost, and parse the replies."""
        cost_usd, succeeded, request_count = 0.0, False, len(requests)
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                replies = await self._provider.judge(requests)
            if not 0 <= (reported_usd := sum(reply.cost_usd for reply in replies)) < inf:
                raise ValueError("Reply.cost_usd must be finite and non-negative")
            cost_usd, succeeded = reported_usd, True
        except (TimeoutError, ConnectionError, NoResponseError, asyncio.CancelledError) as error:
            if self.budget and not isinstance(error, ConnectionError):  # The call may have been billed.
                cost_usd = self.budget.average_call_usd * request_count or _sum_max_cost_usd(requests) or 0
            if isinstance(error, TimeoutError | ConnectionError):
                raise TransientError(type(error).__name__) from error
            raise
        finally:
            if self.budget:
                self.budget.commit_cost(reserved_usd, cost_usd, request_count, succeeded=succeeded)
        self._circuit_breaker.record_success()
        if len(replies) != request_count:
            detail = f"{len(replies)} replies to {request_count} requests"
            return [JudgeFailure("provider_error", detail)] * request_count
        return [request.parse_reply(reply) for request, reply in zip(requests, replies, strict=True)]


def _sum_max_cost_usd(requests: list[Request]) -> float | None:
    """Return an upper bound on the total cost of `requests`, or None if any price is unknown."""
    costs_usd = [cost_usd for request in requests if (cost_usd := request.max_cost_usd) is not None]
    return sum(costs_usd) if len(costs_usd) == len(requests) else None
