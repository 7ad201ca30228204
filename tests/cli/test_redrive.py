"""End-to-end tests of `afterword redrive`, for the service and for a replay."""

import json
import time
from contextlib import closing

import pytest

from afterword.cli.redrive import RedrivePlanner, parse_failed_rows
from afterword.errors import AfterwordError
from afterword.ingestion.base import DecodeContext
from afterword.model.limits import MAX_CLOCK_SKEW_MS
from tests.simulation.process import REDRIVE_SUBSCRIPTION
from tests.simulation.service import SimulatedService
from tests.support.anthropic_server import build_message_response, build_verdict_response
from tests.support.command import get_error_line, run_in_process, run_replay
from tests.support.inputs import (
    SANITIZER,
    build_llm_call,
    build_outcome,
    build_start,
    build_turn,
    get_now_s,
    write_files,
)
from tests.support.live import LiveTraffic
from tests.support.rows import filter_outcome_aggregates, get_final_aggregates, index_by_row_id, read_rows
from tests.support.scripted_provider import ScriptedProvider, build_reply
from tests.support.waiting import wait_until

COUNT_FIELDS = ("joined", "judged", "judge_errors", "pending", "no_outcome")
MAX_CLOCK_SKEW_S = MAX_CLOCK_SKEW_MS / 1000
DEAD_LETTER = {
    "kind": "dead_letter",
    "row_id": "x",
    "agent_id": "agent",
    "event_time_ms": 1000,
    "input": "traces",
    "reason": "",
    "detail": "",
    "payload_sha256": "",
    "message_id": "expired",
}


def sum_outcome_counts(rows):
    """Return the non-zero totals of `COUNT_FIELDS` over the final aggregates of the `outcome` rubric."""
    aggregates = get_final_aggregates(filter_outcome_aggregates(rows["aggregates"])).values()
    return {field: total for field in COUNT_FIELDS if (total := sum(row[field] for row in aggregates))}


def write_rows_file(directory, rows):
    """Write `rows` as JSON Lines, and return the file's path."""
    (path := directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plan_redrive(service, stream, rows):
    """Return the plan for `rows` of `stream`, with originals from the broker of the simulated `service`."""

    def fetch_originals(subscription, _published_ms_by_id):
        return {message.message_id: message for message in service.get_subscription(subscription).messages}

    planner = RedrivePlanner(
        context=DecodeContext(sanitizer=SANITIZER, agent_id="agent", clock_ms=service.clock.now_ms()),
        releases_by_subscription={"traces": "default", "turns": "r7"},
        fetch_originals=fetch_originals,
    )
    return planner.plan_rows(parse_failed_rows(stream, (json.dumps(row).encode() for row in rows)))


def assert_redrive_is_idempotent(service, stream, expected_counts):
    """Re-drive the rows of `stream` twice, assert the counts after each time, and return the summary."""
    failed_rows = service.rows[stream].copy()
    for _ in range(2):
        plan = plan_redrive(service, stream, failed_rows)
        service.publish(plan.encode_messages(), topic=REDRIVE_SUBSCRIPTION)
        assert sum_outcome_counts(service.advance(20)) == expected_counts
    service.stop()
    assert sum_outcome_counts(service.rows) == expected_counts
    return plan.format_summary()


def test_redriven_judge_errors_become_verdicts(tmp_path):
    provider = ScriptedProvider(lambda request: build_reply(request, "No JSON."))
    with SimulatedService(tmp_path, provider=provider, judge_provider="anthropic", window_s=2) as service:
        service.publish([build_start(0), build_outcome(1), build_outcome(1, scenario="t")])
        service.start().run_until(
            lambda rows: rows["judge_errors"] and sum_outcome_counts(rows) == {"joined": 2, "judge_errors": 2}
        )
        provider.respond = build_reply
        summary = assert_redrive_is_idempotent(service, "judge_errors", {"joined": 2, "judged": 2})
    assert summary == "re-drove 2 of 2 rows"
    assert len(provider.requests) == 4


def test_redriven_orphan_joins_a_late_trace_and_retracts_its_no_outcome(tmp_path):
    with SimulatedService(tmp_path, window_s=2, deadline_s=60) as service:
        service.advance(120)
        service.publish([build_outcome(1), build_outcome(1, key="bb")])
        service.start().run_until(lambda rows: len(rows["orphaned_outcomes"]) == 2)
        service.publish([build_start(0)])
        service.run_until(lambda rows: sum_outcome_counts(rows) == {"no_outcome": 1})
        assert_redrive_is_idempotent(service, "orphaned_outcomes", {"joined": 1, "judged": 1})
    assert len(index_by_row_id(service.rows["orphaned_outcomes"])) == 2


def test_redriven_dead_letter_is_scored_once_under_the_release_of_its_subscription(tmp_path):
    with SimulatedService(tmp_path, window_s=2, epoch_s=5) as service:
        # The turn is rejected for its future timestamp, which the clock then passes.
        service.publish([b"\xff", build_turn(MAX_CLOCK_SKEW_S + 60)])
        service.start().run_until(lambda rows: len(rows["dead_letters"]) == 2)
        service.stop()
        service.advance(MAX_CLOCK_SKEW_S + 120)
        summary = assert_redrive_is_idempotent(service.start(), "dead_letters", {})
    assert summary == "re-drove 1 of 2 rows\n  1 are still unreadable: not a TraceEvent"
    assert [row["release"] for row in service.rows["verdicts"]] == ["r7"]
    assert "2 re-driven" in str(service.get_counters())


def test_duplicates_and_rows_without_an_original_are_skipped(tmp_path):
    with SimulatedService(tmp_path) as service:
        service.publish([build_start(0), build_outcome(1), build_outcome(2, "bad")])
        [duplicate] = service.start().run_until(lambda rows: rows["orphaned_outcomes"])["orphaned_outcomes"]

    plan = plan_redrive(service, "orphaned_outcomes", [duplicate, duplicate])
    assert plan.format_summary() == "re-drove 0 of 1 rows\n  1 are duplicates, which a re-drive cannot join"
    assert not plan.is_retryable(duplicate["row_id"])

    dead_letters = [DEAD_LETTER | {"row_id": name, "subscription": name} for name in ("traces", "unknown")]
    plan = plan_redrive(service, "dead_letters", dead_letters)
    assert plan.skip_reasons == {
        "traces": "are no longer retained",
        "unknown": "are not from a subscription that the settings name",
    }
    assert all(map(plan.is_retryable, plan.skip_reasons))


def test_dead_letter_of_an_unknown_input_format_is_rejected():
    with pytest.raises(AfterwordError, match="`input` is none of traces, "):
        parse_failed_rows("dead_letters", [json.dumps(DEAD_LETTER | {"input": "unknown"}).encode()])


def test_original_of_a_dead_letter_is_fetched_from_topic_retention(pubsub, service):
    service.set_up().start()
    service.publish([b"\xff"])
    service.wait_until(lambda rows: rows["dead_letters"])
    # The event is rejected for its future timestamp, which is acceptable from `valid_from_s` on.
    valid_from_s = get_now_s() + 4
    service.publish([build_start(valid_from_s + MAX_CLOCK_SKEW_S)])
    rows = service.wait_until(lambda rows: len(rows["dead_letters"]) == 2)
    time.sleep(max(0, valid_from_s - get_now_s()))

    # The harness has consumed the output subscription, so the rows are passed in a file.
    rows_file = write_rows_file(service.directory, rows["dead_letters"])
    stdout = service.run_successfully("redrive", "dead_letters", "--rows", rows_file)
    assert stdout == "re-drove 1 of 2 rows\n  1 are still unreadable: not a TraceEvent\n"
    time.sleep(2 * service.settings["settle_s"])  # The re-driven event produces no row to wait for.
    service.stop()
    assert "1 re-driven" in service.read_log()


def test_redriven_rows_are_acked_and_skipped_rows_stay_on_the_subscription(fake, service):
    def count_unacked_rows():
        return [
            fake.count_unacked(service.get_resource_name("subscriptions", f"afterword-{stream}"))
            for stream in ("orphaned_outcomes", "dead_letters")
        ]

    service.set_up().start()
    service.publish([build_outcome(1), b"\xff"])
    wait_until(lambda: count_unacked_rows() == [1, 1])  # `service.wait_until` would consume the rows.
    service.stop()
    assert service.run_successfully("redrive", "orphaned_outcomes") == "re-drove 1 of 1 rows\n"
    assert service.run_successfully("redrive", "dead_letters").startswith("re-drove 0 of 1 rows")
    assert count_unacked_rows() == [0, 1]


def test_search_for_an_expired_original_terminates_on_a_busy_topic(fake, service, tmp_path):
    subscription = service.set_up().get_resource_name("subscriptions", "traces")
    rows_file = write_rows_file(tmp_path, [DEAD_LETTER | {"subscription": subscription}])
    with closing(LiveTraffic(service, seed=0)):
        stdout = service.run_successfully("redrive", "dead_letters", "--rows", rows_file)
    assert "1 are no longer retained" in stdout


def test_rows_of_another_stream_are_rejected(fake, service, tmp_path):
    rows_file = write_rows_file(tmp_path, [{"kind": "verdict"}])
    result = service.set_up().run_command("redrive", "judge_errors", "--rows", rows_file)
    assert "not rows of judge_errors" in get_error_line(result)


def test_redrive_of_a_replay_reads_corrected_files_and_reuses_verdicts(tmp_path, anthropic_server):
    def write_inputs(token_count, label):
        inputs = [
            *(build_start(0, key=key) for key in ("aa", "bb", "cc", "dd")),
            build_outcome(1, key="aa"),
            build_outcome(1, "unparsable", key="bb"),
            build_outcome(1, label, key="cc"),
            build_llm_call(0, token_count, key="dd"),
            build_outcome(1, key="dd"),
        ]
        return write_files(tmp_path, inputs)

    anthropic_server.respond = lambda request: (
        build_message_response("") if "unparsable" in str(request) else build_verdict_response(5)
    )
    rows, _ = run_replay(write_inputs("many", ""), tmp_path / "out", judge_provider="anthropic")
    assert sum_outcome_counts(rows) == {"joined": 3, "judged": 2, "judge_errors": 1, "no_outcome": 1}

    anthropic_server.respond = lambda _: build_verdict_response(1)
    files = write_inputs(7, "good")
    args = ("redrive", "--out", tmp_path / "out", "--traces", files["traces"])
    assert run_in_process(*args).returncode == 0  # Omitting the outcomes must not discard any verdict.
    assert run_in_process(*args, "--outcomes", files["outcomes"]).returncode == 0
    rows = read_rows(tmp_path / "out")
    assert sum_outcome_counts(rows) == {"joined": 4, "judged": 4}
    assert rows["dead_letters"] == []
    scores = {row["entity_key"]: row["score"] for row in rows["verdicts"]}
    assert scores == {"aa": 5, "bb": 1, "cc": 1, "dd": 1}
