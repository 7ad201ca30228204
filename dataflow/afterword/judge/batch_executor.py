"""The executor that scores tasks through a provider's batch API, and never pays for a task twice."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import Final, override
from uuid import uuid4

from msgspec import Struct

from afterword.backoff import generate_backoff_delays
from afterword.clock import HOUR_MS, SYSTEM_CLOCK, Clock
from afterword.errors import AfterwordError
from afterword.judge.budget import Budget
from afterword.judge.circuit_breaker import CircuitBreaker
from afterword.judge.executor import EventLoopRunner, Job, JudgeExecutor
from afterword.judge.journal import BatchJournal
from afterword.judge.provider import (
    AccountError,
    BatchClient,
    BatchResults,
    NoResponseError,
    Reply,
    Request,
    RequestRejectedError,
    TransientError,
)
from afterword.state.files import OpenBatch
from afterword.telemetry.counters import JudgeUsage

_MAX_IN_FLIGHT: Final = 32_000
_MAX_ATTEMPTS: Final = 3
_MAX_SEND_DELAY_S: Final = 300
_MAX_CLOCK_SKEW_MS: Final = 600_000
_BATCH_EXPIRY_MS: Final = 25 * HOUR_MS
# The size of a request's schema and JSON fields, excluding its prompts.
_REQUEST_OVERHEAD_BYTES: Final = 1000


class BatchLimits(Struct, frozen=True, kw_only=True):
    """The size limits and timing parameters of a `BatchJudgeExecutor`."""

    max_requests: int = 10_000
    max_bytes: int = 32 << 20
    """JSON escaping expands a byte to at most six, so this is within the API's limit of 256 MB."""
    linger_s: float = 2
    """How long requests accumulate before a batch is sent, when no batch is open."""
    poll_interval_s: float = 1
    """The initial interval between polls of a batch. It backs off to 120 times this."""
    listing_timeout_s: float = 300
    """A batch that the provider does not list this long after it was sent is treated as never created."""
    retention_s: float = 3600
    """How long a finished batch stays in the journal after its results were last requested."""


class _PendingRequest(Struct):
    """A request without a result, and the jobs that wait for it."""

    request: Request
    jobs: list[Job]
    failed_attempts: int = 0

    def complete(self, reply: Reply) -> None:
        """Complete every waiting job with the result parsed from `reply`."""
        for job in self.jobs:
            job.complete(self.request.parse_reply(reply))


type _PendingRequests = dict[str, _PendingRequest]
"""Pending requests by `custom_id`."""


class BatchJudgeExecutor(JudgeExecutor):
    """Groups tasks into batches, sends them through `client`, and polls for their results.

    A batch is in `journal` from before it is sent until long after its verdicts are committed. A task that
    is resubmitted after a crash therefore waits for its existing batch, and is not sent again.
    """

    def __init__(
        self,
        client: BatchClient,
        *,
        journal: BatchJournal,
        budget: Budget,
        usage: JudgeUsage,
        retry_s: float,
        fail_fast: bool,
        get_cached_reply: Callable[[Request], Reply | None] | None = None,
        limits: BatchLimits | None = None,
        clock: Clock = SYSTEM_CLOCK,
        runner: EventLoopRunner | None = None,
    ) -> None:
        self._client = client
        self._journal = journal
        self._budget = budget
        self._usage = usage
        self._retry_s = retry_s
        self._get_cached_reply = get_cached_reply
        self._limits = limits or BatchLimits()
        self._unsent: _PendingRequests = {}
        self._pending_by_batch: defaultdict[str, _PendingRequests] = defaultdict(dict)
        """By `OpenBatch.key`, the requests that wait for that batch."""
        self._foreign_batch_ids: defaultdict[str, set[str]] = defaultdict(set)
        """By `OpenBatch.key`, the listed batches whose results showed that they are not that batch."""
        self._send_breaker, self._poll_breaker = CircuitBreaker(clock), CircuitBreaker(clock)
        self._blocked_reason, self._blocked_until_s = "", -inf
        for batch in journal.batches:
            if batch.key == budget.last_charged_batch_key:  # A crash may have preceded the journal's update.
                batch.unpaid_fraction = 0
                journal.save()
        super().__init__(
            budget=budget, fail_fast=fail_fast, max_in_flight=_MAX_IN_FLIGHT, clock=clock, runner=runner
        )

    @property
    @override
    def pause_reason(self) -> str:
        blocked_reason = self._blocked_reason if self._is_blocked() else ""
        return blocked_reason or self._send_breaker.open_reason or self._poll_breaker.open_reason

    def _is_blocked(self) -> bool:
        """Return True while sending is suspended because a batch's results contained an `AccountError`."""
        return self._clock.monotonic_s() < self._blocked_until_s

    @override
    async def _process_jobs(self, task_group: asyncio.TaskGroup) -> None:
        for batch in self._journal.batches:
            task_group.create_task(self._track_batch(batch))
        task_group.create_task(self._run_sender(task_group))
        while True:
            await self._wait_for_jobs()
            for job, request in self._build_requests(
                [self._queue.popleft() for _ in range(len(self._queue))]
            ):
                pending = _PendingRequest(request, [job])
                if self._get_cached_reply and (reply := self._get_cached_reply(request)):
                    pending.complete(reply)
                else:
                    self._route_request(f"{request.verdict_id}-{job.task.retries}", pending)

    def _route_request(
        self, custom_id: str, pending: _PendingRequest, failed_batch: OpenBatch | None = None
    ) -> None:
        """Attach `pending` to the latest batch with `custom_id`, or queue it if there is none.

        It is also queued if that batch is `failed_batch`. Requests with equal ids are merged.
        """
        batch = self._journal.get_latest_batch(custom_id)
        if batch and batch is not failed_batch and custom_id not in self._unsent:
            destination = self._pending_by_batch[batch.key]
        else:
            destination = self._unsent
        if destination.setdefault(custom_id, pending) is not pending:
            destination[custom_id].jobs += pending.jobs

    async def _run_sender(self, task_group: asyncio.TaskGroup) -> None:
        """Periodically send the unsent requests as batches, each tracked by a task in `task_group`."""
        has_backlog = False
        while True:
            # The linger time grows with the number of open batches, which bounds how many are polled.
            open_batch_count = (
                0 if has_backlog else sum(batch.unpaid_fraction > 0 for batch in self._journal.batches)
            )
            await asyncio.sleep(self._limits.linger_s * (1 + open_batch_count))
            has_backlog = False
            if self._is_blocked():
                continue
            if next_batch := self._take_next_batch():
                has_backlog = bool(self._unsent)
                await self._send_batch(next_batch, task_group)
            elif self._unsent and not self._journal.reserved_usd and not any(self._pending_by_batch.values()):
                await self._handle_exhausted_budget(self._budget)

    def _take_next_batch(self) -> _PendingRequests:
        """Remove and return as many unsent requests, all at one price, as the limits and the budget allow."""
        available_usd = self._budget.get_remaining_usd() - self._journal.reserved_usd
        available_bytes = self._limits.max_bytes
        selected: _PendingRequests = {}
        for custom_id, pending in list(self._unsent.items()):
            pending.jobs = [job for job, _ in self._build_requests(pending.jobs)]
            request = pending.request
            if not pending.jobs:
                del self._unsent[custom_id]
            elif request.price == next(iter(selected.values()), pending).request.price:
                available_usd -= self._get_max_cost_usd(request)
                available_bytes -= len((request.system + request.prompt).encode()) + _REQUEST_OVERHEAD_BYTES
                is_full = (selected and available_bytes < 0) or len(selected) == self._limits.max_requests
                if available_usd < 0 or is_full:
                    break
                selected[custom_id] = self._unsent.pop(custom_id)
        return selected

    def _get_max_cost_usd(self, request: Request) -> float:
        """Return an upper bound on the cost of `request` at the batch price."""
        return (request.max_cost_usd or 0) * self._client.price_factor

    async def _send_batch(self, pending_requests: _PendingRequests, task_group: asyncio.TaskGroup) -> None:
        """Journal and create a batch of `pending_requests`, and track it in `task_group` if it may exist."""
        requests = {custom_id: pending.request for custom_id, pending in pending_requests.items()}
        batch = OpenBatch(
            key=uuid4().hex,
            sent_ms=self._clock.now_ms(),
            requests=list(requests),
            price=next(iter(requests.values())).price,
            max_cost_usd=sum(map(self._get_max_cost_usd, requests.values())),
        )
        self._journal.add_batch(batch)
        self._pending_by_batch[batch.key] = pending_requests
        try:
            batch.id = await self._client.create_batch(requests)
        except RequestRejectedError as error:
            for pending in self._remove_batch(batch).values():
                pending.complete(error.reply)
        except TransientError as error:
            if isinstance(error, NoResponseError):
                task_group.create_task(self._track_batch(batch))
            else:
                self._unsent = self._remove_batch(batch) | self._unsent
            self._handle_call_failure(self._send_breaker, error)
            delay_s = max(error.retry_after_s, self._send_breaker.outage_duration_s / 4)
            await asyncio.sleep(min(delay_s, self._retry_s, _MAX_SEND_DELAY_S))
        else:
            self._journal.save()
            self._send_breaker.record_success()
            task_group.create_task(self._track_batch(batch))

    def _handle_call_failure(self, breaker: CircuitBreaker, error: TransientError) -> None:
        """Record `error` in `breaker`.

        With `fail_fast`, raise `AfterwordError` for an `AccountError`, and fail the requests that are in no
        confirmed batch once the outage has lasted `retry_s`.
        """
        self._usage.calls["failed"] += 1
        if self._fail_fast and isinstance(error, AccountError):
            raise AfterwordError(str(error)) from error
        breaker.record_failure(error)
        if self._fail_fast and breaker.outage_duration_s >= self._retry_s:
            # A batch with an id will be billed, so its requests keep waiting.
            unconfirmed = [
                self._pending_by_batch[batch.key] for batch in self._journal.batches if not batch.id
            ]
            for pending_requests in (self._unsent, *unconfirmed):
                while pending_requests:
                    pending_requests.popitem()[1].complete(_build_unavailable_reply(error))

    def _remove_batch(self, batch: OpenBatch) -> _PendingRequests:
        """Remove `batch` from the journal, and return the requests that were waiting for it."""
        self._journal.remove_batch(batch)
        self._foreign_batch_ids.pop(batch.key, None)
        return self._pending_by_batch.pop(batch.key, {})

    async def _track_batch(self, batch: OpenBatch) -> None:
        """Poll `batch` while it is unpaid or has waiting requests, and remove it after the retention time."""
        limits, pending_requests = self._limits, self._pending_by_batch[batch.key]
        last_poll_s = self._clock.monotonic_s()
        for delay_s in generate_backoff_delays(limits.poll_interval_s, 120 * limits.poll_interval_s):
            if batch.unpaid_fraction or pending_requests:
                await self._poll_batch(batch)
                last_poll_s = self._clock.monotonic_s()
            elif not batch.id or self._clock.monotonic_s() > last_poll_s + limits.retention_s:
                break
            await asyncio.sleep(delay_s)
        self._remove_batch(batch)

    async def _poll_batch(self, batch: OpenBatch) -> None:
        """Request the results of `batch` once. If it has ended, charge it and deliver them."""
        try:
            results = await (self._fetch_results(batch.id, batch) if batch.id else self._recover_batch(batch))
        except RequestRejectedError as error:
            account_error = AccountError(f"{error.reply.detail} when asked about a batch")
            self._handle_call_failure(self._poll_breaker, account_error)
        except TransientError as error:
            self._handle_call_failure(self._poll_breaker, error)
        else:
            self._poll_breaker.record_success()
            if results is not None:
                self._charge_batch(
                    batch, [result for result in results.values() if isinstance(result, Reply)]
                )
                self._deliver_results(batch, results)

    async def _fetch_results(self, batch_id: str, batch: OpenBatch) -> BatchResults | None:
        """Return the results of the provider's batch `batch_id` for `batch`, or None while it runs."""
        # A wrong API key or base URL also gives a 404, and can be fixed until the batch expires.
        has_expired = self._clock.now_ms() >= batch.sent_ms + _BATCH_EXPIRY_MS
        return await self._client.fetch_results(batch_id, batch.requests, batch.price, missing_ok=has_expired)

    async def _recover_batch(self, batch: OpenBatch) -> BatchResults | None:
        """Search the provider's listing for `batch`, whose id was never received, and return its results.

        Only its results distinguish it from a foreign batch of the same size. Returns None while that is
        undecided, and empty results if the batch was never created.
        """
        deadline_ms = batch.sent_ms + round(self._limits.listing_timeout_s * 1000)
        is_lost, foreign_ids = self._clock.now_ms() > deadline_ms, self._foreign_batch_ids[batch.key]
        listed_ids = await self._client.list_batch_ids(
            batch.sent_ms - _MAX_CLOCK_SKEW_MS, deadline_ms + _MAX_CLOCK_SKEW_MS, len(batch.requests)
        )
        journaled_ids = {journaled.id for journaled in self._journal.batches}
        for batch_id in sorted(set(listed_ids) - foreign_ids - journaled_ids):
            if results := await self._fetch_results(batch_id, batch):
                batch.id = batch_id
                return results
            if results is None:
                is_lost = False
            else:
                foreign_ids.add(batch_id)
        return {} if is_lost else None

    def _charge_batch(self, batch: OpenBatch, replies: list[Reply]) -> None:
        """Add this process's unpaid share of the cost of `replies` to the budget and the usage counters."""
        if not (share := batch.unpaid_fraction):
            return
        usage, cost_usd = self._usage, sum(reply.cost_usd for reply in replies)
        self._budget.charge_batch(batch.key, cost_usd * share, cost_usd / len(replies) if replies else None)
        batch.unpaid_fraction = 0
        self._journal.save()
        usage.usd += cost_usd * share
        usage.calls["answered"] += round(len(replies) * share)
        usage.calls["failed"] += round((len(batch.requests) - len(replies)) * share)
        usage.tokens["input"] += round(sum(reply.input_tokens for reply in replies) * share)
        usage.tokens["output"] += round(sum(reply.output_tokens for reply in replies) * share)

    def _deliver_results(self, batch: OpenBatch, results: BatchResults) -> None:
        """Complete the requests that wait for `batch`, or requeue them until `_MAX_ATTEMPTS` fail."""
        pending_requests, lost_error = self._pending_by_batch[batch.key], TransientError("the batch was lost")
        for custom_id in list(pending_requests):
            pending, result = pending_requests.pop(custom_id), results.get(custom_id, lost_error)
            if isinstance(result, Reply):
                pending.complete(result)
                continue
            if isinstance(result, AccountError):
                if self._fail_fast:
                    raise AfterwordError(str(result))
                self._blocked_reason = str(result)
                self._blocked_until_s = self._clock.monotonic_s() + self._retry_s
            elif batch.id:
                pending.failed_attempts += 1
            if pending.failed_attempts < _MAX_ATTEMPTS:
                self._route_request(custom_id, pending, failed_batch=batch)
            else:
                pending.complete(_build_unavailable_reply(result))


def _build_unavailable_reply(error: TransientError) -> Reply:
    """Return the reply for a request whose last attempt failed with `error`."""
    return Reply(error="provider_unavailable", detail=str(error))
