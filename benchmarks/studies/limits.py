"""Measures the judge's throughput under a rate limit: python -m benchmarks.studies.limits

The real Anthropic client calls a local server with a token bucket. The three buckets run concurrently.
"""

import time
from collections import deque
from contextlib import ExitStack, closing

from afterword.judge.online_executor import OnlineJudgeExecutor
from afterword.judge.provider import JudgeSettings
from afterword.judge.providers.anthropic import AnthropicProvider
from benchmarks.loopback import clear_external_environment, run_anthropic_server
from tests.support.anthropic_server import TokenBucket, build_verdict_response
from tests.support.tasks import RUBRICS, build_outcome_task

RATE_PER_S = 1000 / 60
CAPACITIES = {"small": 4, "one second": 17, "one minute": 1000}
CONCURRENCY = 32
LATENCY_S = 0.5
DURATION_S = 120


def start_load(stack, capacity):
    """Start an executor that saturates a server with a token bucket of `capacity`, and return the bucket."""
    server = stack.enter_context(run_anthropic_server())
    server.respond = lambda _: time.sleep(LATENCY_S) or build_verdict_response(5)
    server.rate_limit = TokenBucket(RATE_PER_S, capacity)
    provider = AnthropicProvider(JudgeSettings(provider="anthropic", model="claude-haiku-5-5"))
    executor = OnlineJudgeExecutor(
        provider, budget=None, concurrency=CONCURRENCY, retry_s=900, fail_fast=False
    )
    stack.enter_context(closing(executor))
    executor.rubrics = RUBRICS
    executor.submit([(0, build_outcome_task())] * round(capacity + 2 * RATE_PER_S * DURATION_S), deque())
    return server.rate_limit


def main():
    """Print the utilization and the rejection rate for each bucket."""
    clear_external_environment()
    with ExitStack() as stack:
        buckets = {name: start_load(stack, capacity) for name, capacity in CAPACITIES.items()}
        time.sleep(DURATION_S)
        end_s = time.monotonic()
    for name, bucket in buckets.items():
        if not bucket.rejected_times_s:
            raise SystemExit(f"The {name} bucket was never empty: this machine is too busy for the study.")
        # Measured from the first rejection, so that the initial tokens do not inflate the result.
        start_s, rejected_count = bucket.rejected_times_s[0], len(bucket.rejected_times_s)
        accepted_count = sum(start_s <= time_s <= end_s for time_s in bucket.accepted_times_s)
        utilization = accepted_count / RATE_PER_S / (end_s - start_s)
        print(
            f"{name} bucket ({bucket.capacity}): {utilization:.1%} of the limit, "
            f"{rejected_count / (accepted_count + rejected_count):.1%} of calls rejected"
        )


if __name__ == "__main__":
    main()
