"""How settings that change across a restart apply to the stored state."""

from tests.simulation.service import SimulatedService
from tests.simulation.traffic import UnreliableProvider
from tests.support.inputs import build_outcome, build_start
from tests.support.rows import filter_outcome_aggregates, get_final_aggregates


def test_shorter_deadline_applies_to_waiting_activations(tmp_path):
    with SimulatedService(tmp_path) as service:
        service.start().publish([build_start(0, key=f"{index:04x}") for index in range(64)])
        service.advance(30)
        service.stop()
        rows = service.start(deadline_s=1).advance(30)
    assert [row["event_time_ms"] - row["started_ms"] for row in rows["no_outcome"]] == [1000] * 64


def test_new_model_judges_the_queue_and_new_rates_apply_to_new_rows(tmp_path):
    def get_counts_by_model(rows):
        return {
            window["judge_model"]: (
                window["pending"],
                window["judged"],
                window["unsampled"],
                sum(label["count"] for label in window["outcome_labels"]),
            )
            for window in get_final_aggregates(filter_outcome_aggregates(rows["aggregates"])).values()
        }

    old_model, new_model, provider = "claude-haiku-4-5", "claude-haiku-5-5", UnreliableProvider()
    provider.model, provider.is_available = old_model, False
    with SimulatedService(tmp_path, provider=provider, judge_provider="anthropic", window_s=60) as service:
        service.start(judge_model=old_model).publish([build_start(0), build_outcome(1)])
        assert get_counts_by_model(service.advance(90)) == {old_model: (1, 0, 0, 1)}
        service.stop()

        provider.model, provider.is_available = new_model, True
        service.publish([build_start(0, key="bb"), build_outcome(1, key="bb")])
        rows = service.start(judge_model=new_model, judge_sample_rate=0).advance(90)
    assert get_counts_by_model(rows) == {old_model: (0, 0, 0, 0), new_model: (0, 1, 1, 2)}
