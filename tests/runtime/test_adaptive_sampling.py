"""Simulates a day of budget pacing with the real config reloader, sampler, budget, executor and client."""

import time
from collections import Counter, deque
from contextlib import closing
from math import pi, sin
from random import Random

from msgspec.structs import replace

from afterword.aggregation.estimators import compute_row_moments, estimate_pass_rate, sum_moments
from afterword.clock import DAY_MS
from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.judge.budget import Budget
from afterword.judge.online_executor import OnlineJudgeExecutor
from afterword.judge.providers.anthropic import AnthropicProvider
from afterword.runtime.config_reloader import ConfigReloader
from afterword.telemetry.metrics import Telemetry
from tests.support.anthropic_server import build_verdict_response
from tests.support.inputs import T0, build_outcome, build_start
from tests.support.tasks import build_outcome_task

CALL_USD = 0.0001
AFFORDABLE_CALL_COUNT = 600
TICKS_PER_DAY = 288


class ManualClock:
    """A `Clock` whose wall-clock time the test sets."""

    time_ms = T0
    monotonic_s = staticmethod(time.monotonic)

    def now_ms(self):
        return self.time_ms


def test_tenfold_overload_respects_the_budget_samples_every_hour_and_is_unbiased(anthropic_server, tmp_path):
    """The pass rate is lower after noon, so a sample that favoured the morning would overestimate it."""
    anthropic_server.respond = lambda request: build_verdict_response(
        5 if "good" in request["messages"][0]["content"][-80:] else 1
    )
    settings = Settings(judge_daily_budget_usd=AFFORDABLE_CALL_COUNT * CALL_USD)
    config, clock, random = load_config(settings), ManualClock(), Random(0)
    tasks_by_result = {
        passes: build_outcome_task(build_start(0), build_outcome(1, "good" if passes else "bad"))
        for passes in (True, False)
    }
    executor = OnlineJudgeExecutor(
        AnthropicProvider(settings.get_judge_settings()),
        budget=Budget(0, tmp_path / "spend", clock),
        concurrency=4,
        retry_s=60,
        fail_fast=False,
    )
    true_results, sample_counts_by_hour, moments = [], Counter(), []
    with closing(executor):
        reloader = ConfigReloader(
            settings=settings,
            config=config,
            reload_config=lambda: config,
            expects_outcomes=True,
            executor=executor,
            budget_fraction=1,
            telemetry=Telemetry(),
            clock=clock,
        )
        for tick in range(TICKS_PER_DAY):
            clock.time_ms, sampled, results = T0 + tick * DAY_MS // TICKS_PER_DAY, [], deque()
            reloader.poll()
            load_factor = 10 * (1 - 0.6 * sin(2 * pi * tick / TICKS_PER_DAY))
            for _ in range(round(load_factor * AFFORDABLE_CALL_COUNT / TICKS_PER_DAY)):
                true_results.append(random.random() < (0.95 if tick < TICKS_PER_DAY / 2 else 0.7))
                task = tasks_by_result[true_results[-1]]
                activation = replace(task.activation, session_id=str(len(true_results)))
                if weight := reloader.active.scorer.sampler.sample(activation, "s"):
                    sampled.append((weight, task))
            executor.submit(sampled, results)
            while len(results) < len(sampled):
                time.sleep(0.001)
            sample_counts_by_hour[24 * tick // TICKS_PER_DAY] += len(sampled)
            moments += [compute_row_moments(weight, 1, result.passed) for weight, result in results]
        assert "sampling_reduced" in reloader.get_operational_conditions()

    assert 0.9 * AFFORDABLE_CALL_COUNT < len(anthropic_server.requests) <= 1.01 * AFFORDABLE_CALL_COUNT
    assert min(sample_counts_by_hour[hour] for hour in range(24)) > 0
    estimate = estimate_pass_rate(sum_moments(moments))
    assert estimate.low < sum(true_results) / len(true_results) < estimate.high
