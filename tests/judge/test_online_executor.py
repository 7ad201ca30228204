"""Tests of the online executor and its budget: on simulated time, and on a thread with the real SDK."""

import asyncio
import time
from collections import deque
from contextlib import ExitStack, closing

import pytest

from afterword.clock import DAY_MS
from afterword.errors import AfterwordError
from afterword.judge import RateLimitError, Reply, TransientError
from afterword.judge.budget import Budget
from afterword.judge.online_executor import OnlineJudgeExecutor
from afterword.judge.provider import NoResponseError, Request
from afterword.judge.providers.anthropic import AnthropicProvider
from afterword.scoring.rubric import SCALES, JudgeFailure, JudgeScore
from tests.simulation.clock import SimulatedClock
from tests.support.anthropic_server import (
    DISCONNECT,
    TokenBucket,
    build_error_response,
    build_verdict_response,
)
from tests.support.inputs import build_outcome, build_start
from tests.support.tasks import RUBRICS, build_outcome_task
from tests.support.waiting import wait_until

VALID_REPLY = Reply('{"score": 5, "rationale": "ok"}', cost_usd=1)
TASK = build_outcome_task()


class StubProvider:
    """A provider whose `judge` is the given coroutine function."""

    model = "stub"

    def __init__(self, judge, batch_size=1):
        self.judge, self.batch_size = judge, batch_size


async def reply_immediately(_requests):
    return [VALID_REPLY]


@pytest.fixture
def start_executor():
    """A function that starts an executor, submits `task_count` tasks, and returns it with its results."""
    with ExitStack() as stack:

        def start_executor(provider, task_count=1, **options):
            defaults = {"budget": None, "concurrency": 1, "retry_s": 60, "fail_fast": False}
            executor = stack.enter_context(closing(OnlineJudgeExecutor(provider, **defaults | options)))
            executor.rubrics = RUBRICS
            executor.submit([(key, TASK) for key in range(task_count)], results := deque())
            return executor, results

        yield start_executor


@pytest.fixture
def start_simulated_executor(start_executor, loop):
    """Like `start_executor`, on simulated time, for a provider that calls the coroutine function `judge`."""

    def start_simulated_executor(judge, task_count=1, *, batch_size=1, **options):
        provider = StubProvider(judge, batch_size)
        return start_executor(provider, task_count, clock=loop.clock, runner=loop, **options)

    return start_simulated_executor


@pytest.fixture
def judge_with_claude(anthropic_server, anthropic_settings, start_executor):
    """A function that returns one task's result when the server sends `responses`, repeating the last."""

    def judge_with_claude(*responses, retry_s=60):
        remaining = deque(responses)
        anthropic_server.respond = lambda _: remaining.popleft() if len(remaining) > 1 else remaining[0]
        _, results = start_executor(AnthropicProvider(anthropic_settings), retry_s=retry_s)
        return wait_until(lambda: results)[0][1]

    return judge_with_claude


def test_claude_request_uses_structured_output(judge_with_claude, anthropic_server):
    result = judge_with_claude(build_verdict_response(4))
    assert result == JudgeScore(4, True, "Because.", cost_usd=result.cost_usd)
    assert result.cost_usd > 0
    [request] = anthropic_server.requests
    assert request["output_config"] == {"format": {"type": "json_schema", "schema": SCALES["1-5"].schema}}
    assert request.keys() == {"model", "max_tokens", "system", "messages", "output_config"}


@pytest.mark.parametrize(
    "error_response",
    [
        (*build_error_response(429), {"retry-after-ms": "10"}),
        build_error_response(529),
        build_error_response(401),
        DISCONNECT,
    ],
)
def test_transient_http_error_is_retried(judge_with_claude, error_response):
    assert judge_with_claude(error_response, build_verdict_response(2)).score == 2


@pytest.mark.parametrize(
    ("error_response", "expected_reason"),
    [
        (build_error_response(429, "rate_limit_error", code="enforced_spend_limit_reached"), "spend limit"),
        (build_error_response(401, "authentication_error"), "check the key"),
    ],
)
def test_account_error_pauses_judging_until_it_is_fixed(
    anthropic_server, anthropic_settings, start_executor, error_response, expected_reason
):
    anthropic_server.respond, start_s = lambda _: error_response, time.monotonic()
    executor, results = start_executor(AnthropicProvider(anthropic_settings), 40, concurrency=8, retry_s=0.5)
    wait_until(lambda: len(results) >= 3)
    assert expected_reason in executor.pause_reason
    assert len(results) <= 3 + (time.monotonic() - start_s) / 0.5  # Three failures open the breaker.

    anthropic_server.respond = lambda _: build_verdict_response(5)
    wait_until(lambda: len(results) == 40)
    assert not executor.pause_reason
    assert sum(isinstance(result, JudgeScore) for _, result in results) >= 30


def test_http_retries_stop_after_retry_s(judge_with_claude, anthropic_server):
    result = judge_with_claude(build_error_response(503), retry_s=1)
    assert result == JudgeFailure("provider_unavailable", "Anthropic's API answered 503")
    assert 2 <= len(anthropic_server.requests) <= 4


def test_api_key_with_a_trailing_newline_is_accepted(judge_with_claude, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy\n")
    assert judge_with_claude(build_verdict_response(4)).score == 4


def test_fail_fast_raises_for_a_wrong_api_key(
    anthropic_server, anthropic_settings, start_executor, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "wrong")
    executor, _ = start_executor(AnthropicProvider(anthropic_settings), fail_fast=True)
    with pytest.raises(AfterwordError, match="401: check the key in ANTHROPIC_API_KEY"):
        wait_until(executor.has_stopped)


def test_request_that_always_fails_does_not_keep_judging_paused(start_simulated_executor, loop):
    async def judge(requests):
        if requests[0].row.scenario == "bad":
            raise TransientError("down")
        return [VALID_REPLY]

    executor, results = start_simulated_executor(judge, 0, concurrency=4, retry_s=900)
    executor.submit(
        [(key, build_outcome_task(build_start(0), build_outcome(1, scenario="bad"))) for key in "abc"],
        results,
    )
    loop.run_until(lambda: executor.pause_reason)
    executor.submit([("good", TASK)], results)
    assert loop.run_until(lambda: results)[0][0] == "good"


def test_long_outage_fails_one_call_per_retry_period(start_simulated_executor, loop):
    outage_s = 2 * 3600

    async def judge(_requests):
        if loop.time() < outage_s:
            raise TransientError("down")
        return [VALID_REPLY]

    executor, results = start_simulated_executor(judge, 100, concurrency=8, retry_s=900)
    loop.advance(outage_s - 1)
    assert executor.pause_reason == "down"
    failure_count = len(results)
    assert failure_count == outage_s // 900 - 1

    loop.run_until(lambda: len(results) == 100, timeout_s=120)
    assert not executor.pause_reason
    assert sum(isinstance(result, JudgeFailure) for _, result in results) == failure_count


def test_rate_limited_calls_are_slowed_and_never_fail(start_simulated_executor, loop):
    bucket = TokenBucket(5, 5, loop.clock)

    async def judge(_requests):
        retry_after_s = bucket.try_acquire()
        await asyncio.sleep(0.05 if retry_after_s else 1)
        if retry_after_s:
            raise RateLimitError("limited", retry_after_s)
        return [VALID_REPLY]

    _, results = start_simulated_executor(judge, 1500, concurrency=32, retry_s=1)
    loop.run_until(lambda: len(results) == 1500, timeout_s=1500 / 5 / 0.85)
    assert all(isinstance(result, JudgeScore) for _, result in results)
    assert len(bucket.rejected_times_s) < 0.05 * 1500


def test_call_that_hangs_times_out(start_simulated_executor, loop):
    _, results = start_simulated_executor(lambda _: asyncio.Event().wait())
    assert loop.run_until(lambda: results)[0][1] == JudgeFailure("provider_unavailable", "TimeoutError")
    assert loop.time() == 120


def test_calls_use_the_batch_size_and_the_concurrency(start_simulated_executor, loop):
    batch_sizes, in_flight, in_flight_counts, barrier = [], set(), [], asyncio.Barrier(3)

    async def judge(requests):
        in_flight.add(call := object())
        batch_sizes.append(len(requests))
        in_flight_counts.append(len(in_flight))
        await barrier.wait()
        in_flight.remove(call)
        return [VALID_REPLY] * len(requests)

    _, results = start_simulated_executor(judge, 24, batch_size=4, concurrency=3)
    loop.run_until(lambda: len(results) == 24)
    assert (batch_sizes, max(in_flight_counts)) == ([4] * 6, 3)


def test_slow_call_does_not_delay_other_calls(start_simulated_executor, loop):
    calls = []

    async def judge(requests):
        calls.append(requests)
        await asyncio.sleep(100 if len(calls) == 1 else 0)
        return [VALID_REPLY]

    _, results = start_simulated_executor(judge, 10, concurrency=2)
    loop.run_due()
    assert [key for key, _ in results] == list(range(1, 10))


@pytest.mark.parametrize(
    "provider_result",
    [
        ValueError("secret"),
        asyncio.CancelledError(),
        [],
        [VALID_REPLY, VALID_REPLY],
        ["text"],
        None,
        [Reply(cost_usd=float("nan"))],
    ],
)
def test_faulty_provider_fails_its_tasks_without_leaking_its_message(
    start_simulated_executor, loop, provider_result
):
    async def judge(_requests):
        if isinstance(provider_result, BaseException):
            raise provider_result
        return provider_result

    _, results = start_simulated_executor(judge, 2)
    loop.run_until(lambda: len(results) == 2)
    assert all(result.reason == "provider_error" and "secret" not in result.detail for _, result in results)


def test_fail_fast_waits_for_an_outage_only_once(start_simulated_executor, loop):
    calls = []

    async def judge(requests):
        calls.append(requests)
        raise TransientError("down")

    _, results = start_simulated_executor(judge, 50, retry_s=1, fail_fast=True)
    loop.run_until(lambda: len(results) == 50, timeout_s=1)
    assert len(calls) < 55


def test_budget_holds_with_concurrent_calls_and_lost_responses(start_simulated_executor, loop, tmp_path):
    billed_usd, max_cost_usd = [], Request(TASK, RUBRICS["outcome"]).max_cost_usd

    async def judge(_requests):
        billed_usd.append(max_cost_usd / 4)
        is_lost = len(billed_usd) % 100 == 0
        await asyncio.sleep(0.001)
        if is_lost:
            raise NoResponseError("lost")
        return [Reply(VALID_REPLY.text, cost_usd=max_cost_usd / 4)]

    budget = Budget(100 * max_cost_usd, tmp_path / "spend", loop.clock)
    executor, _ = start_simulated_executor(judge, 1000, budget=budget, concurrency=32, fail_fast=True)
    loop.run_until(executor.has_stopped)
    assert sum(billed_usd) == pytest.approx(budget.daily_usd, rel=0.01)


def test_fail_fast_stops_when_the_budget_is_exhausted(start_simulated_executor, loop, tmp_path):
    budget = Budget(3, tmp_path / "spend", loop.clock)
    executor, results = start_simulated_executor(reply_immediately, 10, budget=budget, fail_fast=True)
    loop.run_until(executor.has_stopped)
    assert len(results) == 3


def test_exhausted_budget_pauses_calls_until_midnight(start_simulated_executor, loop, tmp_path):
    loop.clock.advance(DAY_MS / 1000 - 600)
    budget = Budget(3, tmp_path / "spend", loop.clock)
    _, results = start_simulated_executor(reply_immediately, 10, budget=budget)
    loop.advance(599)
    assert (len(results), budget.get_remaining_usd()) == (3, 0)
    loop.advance(2)
    assert len(results) == 6


def test_budget_survives_crashes_and_resets_each_day(tmp_path):
    def make_calls_then_crash(max_calls):
        budget, call_count = Budget(10, tmp_path / "spend", clock), 0
        while call_count < max_calls and (reserved_usd := budget.reserve_cost(0.1)):
            budget.commit_cost(reserved_usd, 0.0625)
            call_count += 1
        return call_count

    clock = SimulatedClock()
    assert 90 < sum(make_calls_then_crash(7) for _ in range(100)) <= 160
    clock.advance(DAY_MS / 1000)
    assert make_calls_then_crash(1000) == 160
