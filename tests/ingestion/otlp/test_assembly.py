"""Tests of assembling the spans of a trace into an activation."""

import json
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.ingestion.otlp.assembly import get_completion_time_ms
from afterword.model.activation import Activation
from afterword.model.limits import MAX_TEXT_LENGTH, MAX_TOOL_CALLS
from afterword.model.transcript import Transcript
from tests.support.inputs import to_epoch_ms
from tests.support.spans import (
    assemble_spans,
    build_agent_span,
    build_model_span,
    build_span,
    build_tool_span,
    build_trace,
    decode_and_assemble,
    decode_message,
    decode_trace,
    encode_request,
    format_trace_id,
    shuffle_into_requests,
)


def build_chain_span(id, parent=0, output="", **options):
    """Return an OpenInference `CHAIN` span whose output is `output`."""
    return build_span(
        id, parent, attributes={"openinference.span.kind": "CHAIN", "output.value": output}, **options
    )


def test_complete_trace_gives_one_activation():
    assert decode_and_assemble(*build_trace()) == (
        Activation(
            record_type="span",
            agent_id="agent",
            trace_id=format_trace_id(),
            started_ms=to_epoch_ms(0),
            status="completed",
            release="default",
            slice="default",
            span_id=f"{1:016x}",
            input_tokens=30,
            output_tokens=7,
            billed_llm_calls=2,
        ),
        Transcript(
            user_text="Where is my order?",
            final_text="It ships today.",
            tool_calls=("lookup",),
            latency_ms=3000,
            error="",
            truncated=False,
            tool_errors=(),
        ),
    )


def test_trace_without_agent_or_model_span_gives_no_activation():
    embedding = {"gen_ai.operation.name": "embeddings", "gen_ai.request.model": "e"}
    assert (
        decode_and_assemble(
            build_span(1),
            build_tool_span(2, 1),
            build_chain_span(3, 1),
            build_span(4, 3, attributes=embedding),
        )
        is None
    )


def test_trace_without_root_is_incomplete():
    activation, transcript = decode_and_assemble(*build_trace()[:-1])
    assert (activation.status, transcript.latency_ms, activation.input_tokens) == (
        "incomplete",
        None,
        30,
    )


def test_start_and_latency_come_from_agent_span_not_root():
    activation, transcript = decode_and_assemble(build_span(1, 0, 0, 9), build_agent_span(2, 1, 2, 5))
    assert (activation.started_ms, transcript.latency_ms) == (to_epoch_ms(2), 3000)


USAGE_CASES = {
    "wrapped": (
        [build_model_span(1, tokens=(5, 1)), build_span(2, 1), build_model_span(3, 2, tokens=(5, 1))],
        (5, 1, 1),
    ),
    "usage only on the wrapper": ([build_model_span(1, tokens=(5, 1)), build_model_span(2, 1)], (5, 1, 1)),
    "retried": (
        [
            build_model_span(1, tokens=(5, 1)),
            build_model_span(2, 1, tokens=(5, 0)),
            build_model_span(3, 1, tokens=(5, 1)),
        ],
        (10, 1, 2),
    ),
    "model call inside a tool": (
        [build_model_span(1, tokens=(5, 1)), build_tool_span(2, 1), build_model_span(3, 2, tokens=(2, 2))],
        (7, 3, 2),
    ),
    "handoff": (
        [build_model_span(1, tokens=(5, 1)), build_agent_span(2, 1), build_model_span(3, 2, tokens=(2, 2))],
        (7, 3, 2),
    ),
    "an agent's total": (
        [build_agent_span(1, tokens=(9, 9)), build_model_span(2, 1, tokens=(5, 1))],
        (5, 1, 1),
    ),
    "usage only on agents": (
        [build_agent_span(1, tokens=(9, 9)), build_agent_span(2, 1, tokens=(9, 9)), build_model_span(3, 2)],
        (9, 9, 1),
    ),
    "string and float counts": ([build_model_span(1, tokens=("12", 3.0))], (12, 3, 1)),
    "invalid counts": (
        [build_model_span(1, tokens=(2**63 - 1, -1)), build_model_span(2, tokens=("9" * 5000, float("nan")))],
        (0, 0, 2),
    ),
}


@pytest.mark.parametrize(("spans", "usage"), USAGE_CASES.values(), ids=USAGE_CASES)
def test_tokens_are_counted_once(spans, usage):
    activation, _ = decode_and_assemble(*spans)
    assert (activation.input_tokens, activation.output_tokens, activation.billed_llm_calls) == usage


ERROR_CASES = {
    "the agent failed": ([build_agent_span(1, error="boom"), build_model_span(2, 1, answer="Hi")], "boom"),
    "without a message": ([build_agent_span(1, error="")], "error"),
    "with a type": (
        [build_agent_span(1, attributes={"error.type": "Timeout"}, error="30 s")],
        "Timeout: 30 s",
    ),
    "an exception": (
        [build_agent_span(1, error="", events=[("exception", {"exception.type": "Oops"})])],
        "Oops",
    ),
    "the last call failed": (
        [build_agent_span(1, 0, 0, 3), build_model_span(2, 1), build_model_span(3, 1, 1, 2, error="429")],
        "429",
    ),
    "behind a gateway": (
        [build_agent_span(1), build_span(2, 1), build_agent_span(3, 2, error="boom")],
        "boom",
    ),
    "a retry": (
        [build_agent_span(1, 0, 0, 3), build_model_span(2, 1, error="429"), build_model_span(3, 1, 1, 2)],
        "",
    ),
    "a fallback answer": ([build_agent_span(1, answer="Try later"), build_model_span(2, 1, error="429")], ""),
    "a failed tool": (
        [build_agent_span(1), build_tool_span(2, 1, error="down"), build_agent_span(3, 2, error="down")],
        "",
    ),
    "a failed request": ([build_span(1, error="broken pipe"), build_agent_span(2, 1)], ""),
}


@pytest.mark.parametrize(("spans", "error"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_only_terminal_error_fails_activation(spans, error):
    activation, transcript = decode_and_assemble(*spans)
    assert (activation.status, transcript.error) == ("error" if error else "completed", error)


def build_call_id_attributes(id):
    """Return the attributes that give a tool span the call id `id`."""
    return {"gen_ai.tool.call.id": id}


def build_tool_response_attributes(**response):
    """Return the attributes in which ADK records a tool's `response`."""
    return {"gcp.vertex.agent.tool_response": json.dumps(response)}


TOOL_CASES = {
    "within a millisecond": (
        [build_tool_span(3, 1, 0.0001, name="a"), build_tool_span(2, 1, 0.0002, name="b")],
        "ab",
        "",
    ),
    "merged": (
        [
            build_tool_span(2, 1, name="a"),
            build_tool_span(3, 1, name="(merged)"),
            build_tool_span(4, 1, name="(merged tools)"),
        ],
        "a",
        "",
    ),
    "wrapped": ([build_tool_span(2, 1, name="a"), build_tool_span(3, 2, name="a", error="")], "a", "a"),
    "renamed": (
        [
            build_tool_span(2, 1, 0, 1, build_call_id_attributes("x"), name="a"),
            build_tool_span(3, 2, 0, 1, build_call_id_attributes("x"), name="b"),
        ],
        "a",
        "",
    ),
    "recursive": (
        [
            build_tool_span(2, 1, 0, 1, build_call_id_attributes("x"), name="a"),
            build_tool_span(3, 2, 0, 1, build_call_id_attributes("y"), name="a"),
        ],
        "aa",
        "",
    ),
    "error.type": ([build_tool_span(2, 1, attributes={"error.type": "X"}, name="a")], "a", "a"),
    "MCP": (
        [build_tool_span(2, 1, 0, 1, {"gcp.vertex.agent.tool_response": '{"isError": true}'}, name="a")],
        "a",
        "a",
    ),
    "ADK": (
        [
            build_tool_span(
                2, 1, 0, 1, build_tool_response_attributes(status="error", error="declined"), name="a"
            )
        ],
        "a",
        "a",
    ),
    "ADK, no error": (
        [build_tool_span(2, 1, 0, 1, build_tool_response_attributes(status="ok", error=None), name="a")],
        "a",
        "",
    ),
    "only requested": (
        [build_model_span(2, 1, requests="ab"), build_model_span(3, 2, requests="ab")],
        "ab",
        None,
    ),
    "none": ([build_model_span(2, 1, answer="Hi")], "", ""),
    "no content": ([build_model_span(2, 1)], "", None),
}


@pytest.mark.parametrize(("spans", "called_tools", "failed_tools"), TOOL_CASES.values(), ids=TOOL_CASES)
def test_tool_calls_are_counted_once(spans, called_tools, failed_tools):
    transcript = decode_and_assemble(build_agent_span(1), *spans).transcript
    assert (transcript.tool_calls, transcript.tool_errors) == (
        tuple(called_tools),
        None if failed_tools is None else tuple(failed_tools),
    )


ENVELOPED_ANSWER = '{"answer": "Paris", "sources": []}'
STRUCTURED_ANSWER = '{"result":"approved","amount":12}'
GUARDRAIL_ATTRIBUTES = {"openinference.span.kind": "GUARDRAIL"}
ANSWER_CASES = {
    "the agent's": ([build_agent_span(1, answer="A"), build_model_span(2, 1, answer="B")], "A"),
    "the last agent's": (
        [build_span(1), build_agent_span(2, 1, answer="B"), build_agent_span(3, 1, 1, 2, answer="A")],
        "A",
    ),
    "an inner agent's": ([build_agent_span(1), build_agent_span(2, 1, answer="A")], "A"),
    "not a tool's": (
        [
            build_agent_span(1),
            build_model_span(2, 1, answer="A"),
            build_tool_span(3, 1),
            build_model_span(4, 3, 1, 2, answer="B"),
        ],
        "A",
    ),
    "not a guardrail's": (
        [
            build_model_span(1, answer="A"),
            build_span(2, 0, 1, 2, GUARDRAIL_ATTRIBUTES),
            build_model_span(3, 2, 1, 2, answer="B"),
        ],
        "A",
    ),
    "on a tool's server": ([build_tool_span(1), build_model_span(2, 1, answer="A")], "A"),
    "not intermediate output": (
        [
            build_agent_span(1),
            build_model_span(2, 1, answer="Let me see"),
            build_model_span(3, 1, 1, 2, error=""),
        ],
        "",
    ),
    "not a formatter's": (
        [build_span(1), build_model_span(2, 1, answer="A"), build_chain_span(3, 1, "B", end=2)],
        "A",
    ),
    "unwrapped": (
        [build_chain_span(1, 0, ENVELOPED_ANSWER), build_model_span(2, 1, answer="It is Paris")],
        "Paris",
    ),
    "the model's own JSON": (
        [build_chain_span(1, 0, ENVELOPED_ANSWER), build_model_span(2, 1, answer=ENVELOPED_ANSWER)],
        ENVELOPED_ANSWER,
    ),
    "parsed by the agent": (
        [build_chain_span(1, 0, "Paris"), build_model_span(2, 1, answer=ENVELOPED_ANSWER)],
        "Paris",
    ),
    "structured output": (
        [build_chain_span(1, 0, STRUCTURED_ANSWER), build_model_span(2, 1)],
        STRUCTURED_ANSWER,
    ),
    "outside an agent without calls": (
        [build_span(1), build_agent_span(2, 1), build_model_span(3, 1, answer="A")],
        "A",
    ),
    "other JSON": (
        [build_chain_span(1, 0, '{"total": 3}'), build_model_span(2, 1, answer="3")],
        '{"total": 3}',
    ),
}


@pytest.mark.parametrize(("spans", "answer"), ANSWER_CASES.values(), ids=ANSWER_CASES)
def test_final_text_is_user_facing_answer(spans, answer):
    assert decode_and_assemble(*spans).transcript.final_text == answer


def test_model_calls_outside_agent_are_counted_but_not_in_transcript():
    activation, transcript = decode_and_assemble(
        build_span(1, 0, 0, 9),
        build_model_span(2, 1, 0, 1, question="Classify this", answer="billing"),
        build_agent_span(3, 1, 2, 5),
        build_model_span(4, 3, 3, 4, question="Q", answer="A"),
        build_model_span(5, 1, 6, 7, question="Make a title", answer="Title"),
    )
    assert (transcript.user_text, transcript.final_text, activation.billed_llm_calls) == (
        "Q",
        "A",
        3,
    )


def test_redacted_json_answer_is_valid_json():
    answer = decode_and_assemble(
        build_model_span(1, answer='{"card": 4111111111111111, "to": "\\njo@example.com"}')
    ).transcript.final_text
    assert json.loads(answer) == {"card": "[CARD]", "to": "\n[EMAIL]"}


def test_truncated_flag_is_set_only_for_content_in_transcript():
    long_text = "a" * (MAX_TEXT_LENGTH + 1)
    assert not decode_and_assemble(
        build_agent_span(1, question="Q"), build_model_span(2, 1, question=long_text)
    ).transcript.truncated
    for transcript in (
        decode_and_assemble(build_model_span(1, question=long_text)).transcript,
        decode_and_assemble(build_model_span(1, answer=long_text)).transcript,
    ):
        assert transcript.truncated
        assert len(transcript.user_text + transcript.final_text) <= MAX_TEXT_LENGTH
    transcript = decode_and_assemble(build_model_span(1, requests=["t" * 300] * 2000)).transcript
    assert (transcript.tool_calls, transcript.truncated) == (("t" * 200,) * MAX_TOOL_CALLS, True)


@st.composite
def arbitrary_spans(draw):
    """Draw a span of any kind, with ids from a range small enough for duplicates and cycles."""
    builder, small_integers = (
        draw(
            st.sampled_from(
                [build_span, build_agent_span, build_model_span, build_tool_span, build_chain_span]
            )
        ),
        st.integers(0, 6),
    )
    content = {"answer": draw(st.sampled_from(["", "a", "b"])), "tokens": (draw(small_integers), 1)}
    return builder(
        1 + draw(small_integers),
        draw(small_integers),
        start=draw(small_integers),
        end=draw(small_integers),
        error=draw(st.sampled_from([None, None, "x"])),
        **(content if builder in (build_agent_span, build_model_span) else {}),
    )


@given(st.lists(arbitrary_spans(), min_size=1, max_size=10), st.integers())
def test_assembly_is_independent_of_order_batching_and_duplicates(spans, seed):
    data = encode_request(*spans)
    sorted_spans = decode_trace(data)
    delivered_spans = [
        span
        for chunk in shuffle_into_requests(data + data, Random(seed))
        for span in decode_message(chunk).spans_by_trace[format_trace_id()]
    ]
    assembled = assemble_spans(delivered_spans)
    assert assembled == assemble_spans(sorted_spans)
    assert (get_completion_time_ms(sorted_spans) is None) == (
        assembled is None or assembled.activation.status == "incomplete"
    )
    assert (
        msgspec.msgpack.decode(msgspec.msgpack.encode(assembled), type=tuple[Activation, Transcript] | None)
        == assembled
    )
