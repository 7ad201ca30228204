"""Tests of the gauges and counters, on simulated time."""

import pytest

from afterword.telemetry.status import RuntimeStatus
from tests.simulation.clock import SimulatedClock
from tests.simulation.service import SimulatedService
from tests.support.inputs import build_end, build_error, build_outcome, build_start, build_turn
from tests.support.scripted_provider import ScriptedProvider
from tests.support.telemetry import read_simulated_metric


def test_idle_time_is_measured_from_the_last_message_or_from_the_start():
    clock = SimulatedClock()
    clock.advance(100)
    status = RuntimeStatus(clock)

    clock.advance(30)
    status.record_poll("traces", "busy", 1, has_messages=True)
    clock.advance(5)
    for subscription in ("busy", "idle"):
        status.record_poll("traces", subscription, 1, has_messages=False)
    assert status.get_idle_times_s() == {("traces", "busy"): 5, ("traces", "idle"): 35}


def test_waiting_for_the_judge_is_not_a_backlog(tmp_path):
    provider = ScriptedProvider()
    provider.is_stalled = True
    with SimulatedService(tmp_path, provider=provider, judge_provider="anthropic") as service:
        service.publish([build_turn(0, str(index)) for index in range(7)])
        service.start().run_until(lambda _: service.status.judge_queue_length == 7)
        control = service.processes[0].job.control

        control.report_backlog()
        assert control.get_caught_up_s() == 0
        service.advance(5)
        assert (control.get_caught_up_s(), service.status.judge_queue_length) == (5, 7)


def test_gauges_count_waiting_activations_and_queued_tasks_across_a_crash(tmp_path):
    def read_gauges():
        names = ("afterword_activations_waiting", "afterword_judge_queue")
        return [read_simulated_metric(service, name) for name in names]

    provider = ScriptedProvider()
    provider.is_stalled = True
    duplicated_and_joined = [build_start(2), build_start(2), build_outcome(2)]
    retried = [build_start(0, key="cc"), build_error(0, key="cc"), build_start(2, key="cc")]
    running, without_start = build_start(2, key="bb"), build_end(2, key="dd")
    with SimulatedService(tmp_path, provider=provider, judge_provider="anthropic") as service:
        service.start().advance(2)
        service.publish([*duplicated_and_joined, *retried, running, without_start])
        assert service.advance(20)["joined"]
        assert read_gauges() == [3, 1]

        service.crash()
        service.start().advance(20)
        assert read_gauges() == [3, 1]

        provider.is_stalled = False
        assert service.advance(5)["verdicts"]
        assert read_gauges() == [3, 0]
        assert read_simulated_metric(service, "afterword_judge_tokens_total")["input"] == 500
        assert read_simulated_metric(service, "afterword_judge_spend_usd_total") == pytest.approx(0.0001)
