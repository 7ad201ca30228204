"""Tests of the simulated event loop."""

import asyncio

import pytest

from tests.simulation.clock import SimulatedClock
from tests.simulation.event_loop import SimulatedEventLoop


@pytest.fixture
def loop():
    return SimulatedEventLoop(SimulatedClock(start_ms=0))


def test_advance_runs_timers_in_order_at_their_due_times(loop):
    wakeups = []

    async def record_wakeup(name, delay_s):
        await asyncio.sleep(delay_s)
        wakeups.append((name, loop.clock.now_ms()))

    for name, delay_s in {"last": 86_400, "first": 0.3, "tied": 0.3, "not due": 86_401}.items():
        loop.start_task(record_wakeup(name, delay_s))
    loop.advance(86_400)
    assert wakeups == [("first", 300), ("tied", 300), ("last", 86_400_000)]


def test_run_due_runs_overdue_timers_without_advancing_the_clock(loop):
    task = loop.start_task(asyncio.sleep(5))
    loop.run_due()
    assert (task.done(), loop.time()) == (False, 0)
    loop.clock.advance(7)
    loop.run_due()
    assert (task.done(), loop.time()) == (True, 7)


def test_asyncio_timeouts_use_simulated_time(loop):
    task = loop.start_task(asyncio.wait_for(asyncio.Event().wait(), 120))
    loop.run_until(task.done)
    assert (type(task.exception()), loop.time()) == (TimeoutError, 120)


def test_run_until_raises_after_its_timeout(loop):
    with pytest.raises(TimeoutError, match="10 simulated seconds"):
        loop.run_until(lambda: False, timeout_s=10)


def test_an_exception_in_a_callback_is_raised_in_the_test(loop):
    loop.call_later(1, int, "invalid")
    with pytest.raises(ValueError, match="invalid"):
        loop.advance(1)
