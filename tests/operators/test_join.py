"""Tests of the join's ten rules in docs/results.md, with a deadline of 100 s."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import to_builtins

from afterword.ingestion.identity import derive_trace_id
from tests.support.inputs import (
    T0,
    build_end,
    build_error,
    build_llm_call,
    build_outcome,
    build_start,
    build_suspension,
    build_turn,
    generate_input_sequences,
    to_epoch_ms,
)
from tests.support.joining import JoinHarness, stream_inputs
from tests.support.rows import JOIN_STREAMS, to_multiset


def format_seconds(time_ms):
    """Return the epoch time `time_ms` in seconds after `T0`."""
    return f"{(time_ms - T0) / 1000:g}"


def summarize_rows(harness):
    """Return a sorted one-line summary of each row that `harness` has collected."""
    joined = [
        f"{row.outcome_label} joins {format_seconds(row.started_ms)} {row.activation_status} "
        f"{row.input_tokens}{' ambiguous' if row.ambiguous else ''}"
        for row in harness.rows["joined"]
    ]
    expired = [
        f"{format_seconds(row.started_ms)} {row.activation_status} "
        f"expires at {format_seconds(row.event_time_ms)}"
        for row in harness.rows["no_outcome"]
    ]
    orphans = [f"{row.label} is {row.reason}" for row in harness.rows["orphaned_outcomes"]]
    return sorted(joined + expired + orphans)


SUSPENSION = [build_start(0), build_suspension(0, until=500), build_end(0, "suspended")]
RULE_CASES = {
    "a repeated event changes nothing": (
        [
            build_start(0),
            build_llm_call(0),
            build_llm_call(0),
            build_start(0),
            build_end(0),
            build_outcome(5),
        ],
        ["good joins 0 completed 10"],
    ),
    "different events may share a span": (
        [build_start(0), build_llm_call(0, 10), build_llm_call(0, 7), build_outcome(5)],
        ["good joins 0 unknown 17"],
    ),
    "only billed calls count": (
        [build_start(0), build_llm_call(0), build_llm_call(0, 7, "false"), build_outcome(5)],
        ["good joins 0 unknown 10"],
    ),
    "each start begins an activation": (
        [build_start(0), build_end(0), build_start(10), build_end(10)],
        ["0 completed expires at 100", "10 completed expires at 110"],
    ),
    "an error begins an activation if none is running": (
        [build_start(0), build_end(0), build_error(10), build_error(20)],
        ["0 completed expires at 100", "10 error expires at 110", "20 error expires at 120"],
    ),
    "an error ends the running activation": ([build_start(0), build_error(10)], ["0 error expires at 110"]),
    "a timeout belongs to the preceding activation": (
        [*SUSPENSION, build_error(500, "hitl_timeout")],
        ["0 error expires at 600"],
    ),
    "an orphaned result belongs to no activation": (
        [build_start(0), build_end(0), build_error(50, "orphaned_result")],
        ["0 completed expires at 100"],
    ),
    "a suspension moves the deadline": (SUSPENSION, ["0 suspended expires at 600"]),
    "a resume restores the deadline": (
        [*SUSPENSION, build_start(30, "resume"), build_end(30)],
        ["0 completed expires at 130"],
    ),
    "the row is as of the outcome": (
        [*SUSPENSION, build_outcome(20), build_start(30, "resume"), build_llm_call(30), build_end(30)],
        ["good joins 0 suspended 0"],
    ),
    "an outcome just before the deadline joins": (
        [build_start(0), build_outcome(99.999)],
        ["good joins 0 unknown 0"],
    ),
    "an outcome at the deadline is an orphan": (
        [build_start(0), build_outcome(100)],
        ["0 unknown expires at 100", "good is no_activation"],
    ),
    "an outcome may be a minute early": (
        [build_outcome(0), build_start(60), build_end(61)],
        ["good joins 60 unknown 0"],
    ),
    "an outcome over a minute early is an orphan": (
        [build_outcome(0), build_start(60.001)],
        ["60.001 unknown expires at 160.001", "good is no_activation"],
    ),
    "the latest of several is an ambiguous choice": (
        [build_error(0), build_start(10), build_outcome(20)],
        ["0 error expires at 100", "good joins 10 unknown 0 ambiguous"],
    ),
    "the outcome may name its activation": (
        [build_error(0), build_start(10), build_outcome(20, activation_time_ms=to_epoch_ms(0))],
        ["10 unknown expires at 110", "good joins 0 error 0"],
    ),
    "an outcome that names an expired activation is an orphan": (
        [build_start(0), build_start(30), build_outcome(120, activation_time_ms=to_epoch_ms(0))],
        ["0 unknown expires at 100", "30 unknown expires at 130", "good is no_activation"],
    ),
    "the earliest outcome of each scenario wins": (
        [
            build_start(0),
            build_outcome(9, "later"),
            build_outcome(5, "first"),
            build_outcome(7, "other", scenario="t"),
        ],
        ["first joins 0 unknown 0", "later is duplicate", "other joins 0 unknown 0"],
    ),
    "a repeated outcome is a duplicate": (
        [build_start(0), build_outcome(5), build_outcome(5)],
        ["good is duplicate", "good joins 0 unknown 0"],
    ),
    "an outcome may give the trace id, written as a UUID": (
        [
            build_start(0),
            build_outcome(5) | {"entity_key": None, "trace_id": "-".join(derive_trace_id("aa", 0).upper())},
        ],
        ["good joins 0 unknown 0"],
    ),
}


@pytest.mark.parametrize("is_backlog", [False, True])
@pytest.mark.parametrize(("inputs", "expected_rows"), RULE_CASES.values(), ids=RULE_CASES)
def test_rule_gives_the_expected_rows(database, inputs, expected_rows, is_backlog):
    harness = JoinHarness(database, is_backlog=is_backlog).send(inputs).advance(1000)
    assert summarize_rows(harness) == expected_rows


def test_joined_row_is_emitted_when_the_watermark_reaches_the_outcome(database):
    harness = JoinHarness(database).send([build_start(0), build_outcome(5)])
    assert summarize_rows(harness.advance(4.999)) == []
    assert summarize_rows(harness.advance(5)) == ["good joins 0 unknown 0"]


@pytest.mark.parametrize("is_backlog", [False, True])
def test_activation_expires_at_its_deadline_and_leaves_no_state(database, is_backlog):
    harness = JoinHarness(database, is_backlog=is_backlog).send([build_start(0)])
    assert summarize_rows(harness.advance(99.999)) == []
    assert summarize_rows(harness.advance(100)) == ["0 unknown expires at 100"]
    harness.advance(200)
    assert harness.list_record_keys() == []


def test_no_outcome_rows_require_an_outcomes_input(database):
    harness = JoinHarness(database, expects_outcomes=False).send([build_start(0)]).advance(1000)
    assert summarize_rows(harness) == []
    assert harness.dispositions["activation_unjoined"] == 1


def test_records_not_due_at_the_end_of_input_are_counted_as_pending(database):
    harness = JoinHarness(database).send([build_start(0), build_outcome(60)]).advance(50, is_final=True)
    assert summarize_rows(harness) == []
    assert (harness.dispositions["activation_pending"], harness.dispositions["outcome_pending"]) == (1, 1)


@pytest.mark.parametrize("first_index", [0, 1])
def test_record_behind_the_watermark_waits_for_the_other_input(database, first_index):
    late_inputs = [build_start(0), build_outcome(5)]
    harness = (
        JoinHarness(database).send([], published_s=9000).send([late_inputs[first_index]], published_s=9001)
    )
    assert summarize_rows(harness.advance(8999)) == []
    harness.send([late_inputs[1 - first_index]], published_s=9002)
    assert summarize_rows(harness.advance(9002)) == ["good joins 0 unknown 0"]


def test_events_redelivered_after_their_activation_expired_change_nothing(database):
    harness = (
        JoinHarness(database)
        .send([], published_s=9000)
        .send([build_start(0), build_outcome(5)], published_s=9001)
    )
    harness.advance(9010).send([build_start(0), build_outcome(5)], published_s=9020)
    assert summarize_rows(harness.advance(20_000)) == ["good is duplicate", "good joins 0 unknown 0"]


def test_backfilled_records_wait_up_to_an_hour_while_the_backfill_continues(database):
    harness = JoinHarness(database).send([build_start(0), build_outcome(5, key="bb")], published_s=9000)
    assert summarize_rows(harness.advance(12_599, backfill_published_s=12_700)) == []
    assert len(summarize_rows(harness.advance(12_600, backfill_published_s=12_700))) == 2


@pytest.mark.parametrize("is_backlog", [False, True])
@pytest.mark.parametrize("call_count", [1500, 30_000])
def test_activation_over_the_event_limit_is_marked_truncated_and_keeps_its_end(
    database, call_count, is_backlog, monkeypatch
):
    monkeypatch.setattr("afterword.operators.join._MAX_SPILLED_BYTES_PER_CALL", 200_000)
    events = [
        build_start(0),
        *(build_llm_call(index / 1000, 1) for index in range(call_count)),
        build_end(50),
        build_outcome(60),
    ]
    harness = JoinHarness(database, is_backlog=is_backlog)
    for offset in range(0, len(events), 4000):
        harness.send(events[::-1][offset : offset + 4000])
    assert summarize_rows(harness.advance(1000)) == ["good joins 0 completed 999"]
    assert harness.rows["joined"][0].truncated
    assert harness.dispositions["event_used"] + harness.dispositions["event_over_limit"] == call_count + 2
    assert harness.dispositions["event_used"] <= 10_000


@pytest.mark.parametrize(
    ("outcomes", "decided_s", "row"),
    [([build_outcome(6)], 10, "good joins 5 error 0"), ([], 105, "5 error expires at 105")],
)
def test_start_that_arrives_after_its_error_was_decided_adds_no_row(database, outcomes, decided_s, row):
    harness = (
        JoinHarness(database).send([build_error(5), *outcomes]).advance(decided_s).send([build_start(4)])
    )
    assert summarize_rows(harness.advance(1000)) == [row]


def test_outcomes_over_the_limits_are_orphans(database):
    harness = (
        JoinHarness(database)
        .send([build_start(0), *(build_outcome(1, scenario=str(index)) for index in range(10_500))])
        .advance(2)
    )
    assert (harness.dispositions["outcome_joined"], harness.dispositions["outcome_over_limit"]) == (
        100,
        10_400,
    )


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(inputs=generate_input_sequences(["aa"], 18), random=st.randoms(use_true_random=False))
def test_live_stream_gives_the_rows_of_a_backlog_and_counts_every_record(database, inputs, random):
    backlog = JoinHarness(database, is_backlog=True).send(inputs).advance(2000, is_final=True)

    live = stream_inputs(JoinHarness(database), inputs, random)

    for stream in JOIN_STREAMS:
        assert to_multiset(to_builtins(live.rows[stream])) == to_multiset(to_builtins(backlog.rows[stream]))
    assert to_multiset(to_builtins(live.completed)) == to_multiset(to_builtins(backlog.completed))
    for dispositions in (live.dispositions, backlog.dispositions):
        for record_type in ("event", "turn", "outcome"):
            counts = [count for name, count in dispositions.items() if name.startswith(record_type)]
            assert sum(counts) == 2 * dispositions[f"{record_type}_read"]


def test_shorter_deadline_expires_stored_traces_earlier(database):
    harness = JoinHarness(database).send([build_start(0), build_end(0)]).advance(1)
    assert summarize_rows(harness.restart(outcome_timeout_s=10).advance(9.999)) == []
    assert summarize_rows(harness.advance(10)) == ["0 completed expires at 10"]


def test_rescan_covers_every_trace_across_calls_and_a_restart(database, monkeypatch):
    monkeypatch.setattr("afterword.operators.join._MAX_TRACES_PER_CALL", 4)
    turn_ids = [f"turn-{index:02}" for index in range(18)]
    harness = JoinHarness(database).send([build_turn(0, turn_id) for turn_id in turn_ids]).advance(1)
    harness.restart(outcome_timeout_s=10).advance(20)
    assert 0 < len(harness.rows["no_outcome"]) < len(turn_ids)
    harness.restart(outcome_timeout_s=10)
    for _ in range(4):
        harness.advance(20)
    assert [(row.trace_id, row.event_time_ms) for row in harness.rows["no_outcome"]] == [
        (turn_id, to_epoch_ms(10)) for turn_id in turn_ids
    ]
    assert harness.advance(1000).list_record_keys() == []
    assert (len(harness.rows["no_outcome"]), harness.waiting_count) == (len(turn_ids), 0)
