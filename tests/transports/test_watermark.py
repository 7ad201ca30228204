"""Tests of the heuristic watermark. Times are in seconds, and the allowed out-of-orderness is 30 s."""

from random import Random

import pytest

from afterword.transports.watermark import HeuristicWatermarkEstimator, SubscriptionHealth
from tests.support.inputs import T0, to_epoch_ms

MONTH_S = 30 * 86_400


@pytest.fixture
def poll():
    """Return a function that passes one poll to an estimator, and returns its watermark."""
    estimator = HeuristicWatermarkEstimator(30_000)

    def estimate_watermark_s(clock_s, *messages, healthy_s=None, redelivery_deadline_s=0):
        """Each of `messages` is an event time, or None, and a publish time."""
        health = SubscriptionHealth(
            last_response_ms=to_epoch_ms(clock_s),
            healthy_duration_ms=1000 * (clock_s if healthy_s is None else healthy_s),
            redelivery_deadline_ms=1000 * redelivery_deadline_s,
        )
        publish_times_ms = [to_epoch_ms(published_s) for _, published_s in messages]
        event_times_ms = [0 if time_s is None else to_epoch_ms(time_s) for time_s, _ in messages]
        progress = estimator.estimate_progress(health, publish_times_ms, event_times_ms)
        return (progress.watermarks.event_time_ms - T0) / 1000

    return estimate_watermark_s


def test_idle_subscription_advances_to_the_clock_minus_out_of_orderness(poll):
    poll(100, (-MONTH_S, -MONTH_S))
    assert poll(129) < -MONTH_S
    assert poll(132) == 102


def test_failure_holds_the_watermark_until_the_redelivery_deadline(poll):
    assert poll(100) == 70
    assert poll(101, redelivery_deadline_s=901) == poll(900, redelivery_deadline_s=901) == 70
    assert poll(901, redelivery_deadline_s=901) == 871


def test_repeated_failures_delay_the_watermark_without_stalling_it(poll):
    watermarks_s = [poll(second, redelivery_deadline_s=second // 45 * 45 + 630) for second in range(3000)]
    assert 3000 - 30 - 630 - 45 <= watermarks_s[-1] <= 3000 - 630


def test_unhealthy_time_does_not_count_as_idle(poll):
    poll(100, (-5000, -5000))
    assert poll(9000, healthy_s=101) < -5000


@pytest.mark.parametrize("publish_delay_s", [0, MONTH_S], ids=["published punctually", "backfilled"])
def test_watermark_follows_the_oldest_message_of_a_backlog(poll, publish_delay_s):
    for second in range(600):
        oldest_s = -MONTH_S + 100 * second
        watermark_s = poll(
            second,
            *[
                (oldest_s + offset_s, oldest_s + offset_s if not publish_delay_s else second)
                for offset_s in range(100)
            ],
        )
        assert oldest_s - 4000 < watermark_s < oldest_s


def test_watermark_stays_below_a_shuffled_backlog(poll):
    times = list(range(-20_000, 0))
    Random(0).shuffle(times)
    for second in range(200):
        polled_times, times = times[:100], times[100:]
        assert poll(second, *[(time, time) for time in polled_times]) < min(times, default=0)


def test_watermark_decreases_when_a_backfill_begins(poll):
    assert poll(100) == 70
    assert poll(101, *[(-MONTH_S, 101)] * 40) < -MONTH_S


def test_backlog_of_invalid_messages_does_not_count_as_idle(poll):
    assert poll(100, (None, -5000)) < -5000


def test_future_timestamp_does_not_advance_the_watermark(poll):
    assert poll(100, (MONTH_S, -5000)) < -5000
    assert poll(200, (MONTH_S, 200)) == 170


@pytest.mark.parametrize(("live_per_s", "backfilled_per_s"), [(0, 0.1), (20, 0.1), (20, 5)])
def test_low_rate_of_backfilled_messages_does_not_hold_the_watermark(poll, live_per_s, backfilled_per_s):
    for second in range(300):
        backfilled = [(-MONTH_S, second)] * round(10 * backfilled_per_s) * (second % 10 == 0)
        watermark_s = poll(second, *backfilled, *[(second, second)] * live_per_s)
    assert watermark_s > 260
