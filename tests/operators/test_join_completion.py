"""Tests of when the join emits an activation as completed, and how long it keeps spans and transcripts."""

from random import Random
from uuid import UUID

import pytest

from afterword.model.limits import MAX_TRACE_RECORDS
from afterword.state import keys
from tests.support import spans
from tests.support.inputs import (
    OtlpRequest,
    build_end,
    build_error,
    build_start,
    build_turn,
    build_turn_outcome,
    to_epoch_ms,
)
from tests.support.joining import JoinHarness


@pytest.fixture
def harness(database):
    return JoinHarness(database)


def build_request(*raw_spans):
    """Return an OTLP input with `raw_spans`."""
    return OtlpRequest(spans.encode_request(*raw_spans))


def list_completions(harness):
    """Return the event time and the status of each activation that has completed."""
    return [(context.event_time_ms, context.activation.status) for context in harness.completed]


@pytest.mark.parametrize(
    ("inputs", "at", "status"),
    [
        ([build_turn(5)], 5, "completed"),
        ([build_start(0), build_end(5)], 5, "completed"),
        ([build_start(0), build_error(5)], 5, "error"),
        ([build_start(0), build_end(5, "suspended"), build_start(9, "resume"), build_end(9)], 9, "completed"),
        ([build_start(0)], 100, "unknown"),
        ([build_start(0), build_end(5, "suspended")], 105, "suspended"),
    ],
)
def test_activation_completes_once_at_its_end_or_else_its_deadline(harness, inputs, at, status):
    assert list_completions(harness.send(inputs).advance(at - 0.001)) == []
    assert list_completions(harness.advance(at)) == [(to_epoch_ms(at), status)]
    assert len(harness.send(inputs).advance(1000).completed) == 1


def test_late_start_does_not_complete_its_activation_again(harness):
    assert len(harness.send([build_error(5)]).advance(10).send([build_start(0)]).advance(1000).completed) == 1


def test_transcript_is_retained_for_outcomes_and_deleted_with_its_turn(harness):
    harness.send([build_turn(0)]).advance(10).send([build_turn_outcome(20)]).advance(30)
    assert harness.joined[0].transcript.final_text == "It comes on Friday."
    assert len(harness.list_keys(keys.TRANSCRIPTS)) == 1
    harness.advance(1000)
    assert harness.list_keys(keys.TRANSCRIPTS) == []


def test_transcript_is_deleted_at_completion_without_an_outcomes_input(database):
    harness = JoinHarness(database, expects_outcomes=False)
    [context] = harness.send([build_turn(0)]).advance(1).completed
    assert context.transcript.user_text
    assert harness.list_keys(keys.TRANSCRIPTS) == []


def test_uuid_joins_in_any_format_and_is_published_as_written(harness):
    id = UUID(int=0xABCDEF)
    harness.send([build_turn(0, str(id)), build_turn_outcome(1, id=id.hex.upper())]).advance(10)
    assert [row.trace_id for row in harness.rows["joined"]] == [str(id)]


def test_turns_over_the_limit_are_counted_and_leave_no_transcript(harness):
    harness.send([build_turn(index / 1000) for index in range(MAX_TRACE_RECORDS + 5)]).advance(1000)
    assert (harness.dispositions["turn_used"], harness.dispositions["turn_over_limit"]) == (
        MAX_TRACE_RECORDS,
        5,
    )
    assert harness.list_keys(keys.TRANSCRIPTS) == []


def test_trace_in_several_requests_completes_once_after_its_root_arrives(harness):
    *children, root = spans.build_trace()
    for index, child in enumerate(children):
        harness.send([build_request(child, child)]).advance(100 * (index + 1))
    assert list_completions(harness) == []
    [context] = harness.send([build_request(root)]).advance(301).completed
    assert (context.activation.input_tokens, context.transcript.tool_calls) == (30, ("lookup",))
    assert (harness.dispositions["span_used"], harness.dispositions["span_repeated"]) == (4, 3)


def test_spans_of_a_completed_trace_are_counted_as_late(harness):
    request = build_request(*spans.build_trace())
    harness.send([request]).advance(20).send([request]).advance(1000)
    assert (list_completions(harness), harness.dispositions["span_late"]) == (
        [(to_epoch_ms(3), "completed")],
        4,
    )


def test_trace_without_root_times_out_as_incomplete_and_then_joins(harness):
    harness.send(
        [build_request(*spans.build_trace()[:-1]), build_turn_outcome(5, id=spans.format_trace_id())]
    ).advance(502)
    assert (list_completions(harness), harness.rows) == ([], {})
    assert list_completions(harness.advance(503)) == [(to_epoch_ms(503), "incomplete")]
    assert [row.activation_status for row in harness.rows["joined"]] == ["incomplete"]


def test_traces_without_an_agent_or_from_the_judge_are_counted_and_skipped(harness):
    judge_request = OtlpRequest(
        spans.encode_request(spans.build_model_span(1, trace=2), resource={"afterword.agent_id": "agent"})
    )
    harness.send([build_request(spans.build_span(1)), judge_request]).advance(1000)
    assert (
        list_completions(harness),
        harness.dispositions["span_no_agent"],
        harness.dispositions["span_own"],
    ) == ([], 1, 1)


def test_long_trace_stores_bounded_text_and_keeps_its_question_and_answer(harness):
    calls = [
        spans.build_model_span(
            index + 2, 1, index, index + 1, question=f"q{index} " * 2000, answer=f"a{index}"
        )
        for index in range(100)
    ]
    for call in Random(0).sample(2 * calls, 200):
        harness.send([build_request(call)])
    assert sum(len(value) for _, value in harness.database.scan(b"", b"\xff")) < 300_000
    [context] = harness.send([build_request(spans.build_agent_span(1, 0, 0, 100))]).advance(200).completed
    assert (context.transcript.user_text[:3], context.transcript.final_text) == ("q0 ", "a99")
    assert harness.dispositions["span_repeated"] == 100
