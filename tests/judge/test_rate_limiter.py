"""Tests of the adaptive rate limiter against a token bucket, on simulated time."""

import heapq

import pytest

from afterword.judge.rate_limiter import AdaptiveRateLimiter
from tests.simulation.clock import SimulatedClock
from tests.support.anthropic_server import TokenBucket


def simulate_callers(get_rate_per_s, capacity, duration_s):
    """Run 32 callers against a bucket that refills at `get_rate_per_s(now_s)`, and return the bucket.

    An accepted call takes 1 s, and a rejected call 50 ms.
    """
    clock = SimulatedClock()
    limiter, bucket = AdaptiveRateLimiter(clock), TokenBucket(get_rate_per_s(0), capacity, clock)
    idle_count, in_flight = 32, []
    while (now_s := clock.monotonic_s()) < duration_s:
        bucket.rate_per_s = get_rate_per_s(now_s)
        if in_flight and in_flight[0][0] <= now_s:
            _, start_s, retry_after_s = heapq.heappop(in_flight)
            idle_count += 1
            if retry_after_s:
                limiter.record_rejection(start_s, retry_after_s)
        elif idle_count and not limiter.get_delay_s():
            idle_count, retry_after_s = idle_count - 1, bucket.try_acquire()
            end_s = now_s + (0.05 if retry_after_s else 1)
            heapq.heappush(in_flight, (end_s, limiter.record_call(), retry_after_s))
        else:
            delays_s = [limiter.get_delay_s()] if idle_count else []
            clock.advance(min(delays_s + [end_s - now_s for end_s, _, _ in in_flight[:1]]) + 1e-6)
    return bucket


@pytest.mark.parametrize(
    ("rate_per_s", "capacity"), [(17, 2), (17, 4), (17, 17), (17, 1000), (2, 2), (2, 120)]
)
def test_utilization_is_high_and_few_calls_are_rejected(rate_per_s, capacity):
    bucket = simulate_callers(lambda _: rate_per_s, capacity, 900)
    assert len(bucket.accepted_times_s) >= 0.85 * (capacity + rate_per_s * 900)
    assert len(bucket.rejected_times_s) < 0.05 * len(bucket.accepted_times_s)


@pytest.mark.parametrize(("initial_rate", "final_rate"), [(20, 4), (4, 20)])
def test_rate_adapts_to_a_changed_limit(initial_rate, final_rate):
    bucket = simulate_callers(lambda now_s: final_rate if now_s > 200 else initial_rate, 20, 600)
    accepted_count = sum(time_s > 300 for time_s in bucket.accepted_times_s)
    rejected_count = sum(time_s > 300 for time_s in bucket.rejected_times_s)
    assert accepted_count >= 0.85 * final_rate * 300
    assert rejected_count < 0.05 * accepted_count
