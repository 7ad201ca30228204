"""Tests of the event time at which a trace is complete."""

import pytest

from afterword.ingestion.otlp.assembly import get_completion_time_ms
from tests.support.inputs import to_epoch_ms
from tests.support.spans import (
    REMOTE_PARENT_FLAGS,
    assemble_spans,
    build_agent_span,
    build_model_span,
    build_span,
    build_tool_span,
    build_trace,
    decode_trace,
    encode_request,
)

CHAIN_ATTRIBUTES = {"openinference.span.kind": "CHAIN"}
COMPLETION_CASES = {
    "a single model call": ([build_model_span(1, 0, 0, 2)], 12),
    "a single agent": ([build_agent_span(1, 0, 0, 2)], 12),
    "no root yet": (build_trace()[:-1], None),
    "a root without agent or model spans": (
        [build_span(1), build_tool_span(2, 1), build_span(3, 1, attributes=CHAIN_ATTRIBUTES)],
        None,
    ),
    "a missing ancestor": ([build_span(1, 0, 0, 5), build_agent_span(3, 2)], None),
    "linked through other spans": ([build_span(1, 0, 0, 5), build_span(2, 1), build_agent_span(3, 2)], 15),
    "a remote parent": ([build_agent_span(2, 1, flags=REMOTE_PARENT_FLAGS)], 11),
    "a parent known to be local": ([build_agent_span(2, 1, flags=0x100)], None),
    "a remote parent whose own parent is missing": (
        [build_span(2, 1), build_agent_span(3, 2, flags=REMOTE_PARENT_FLAGS)],
        None,
    ),
    "an agent that outlasts the request": ([build_span(1), build_agent_span(2, 1, 0, 60)], 70),
    "an agent that is still running": (
        [build_span(1), build_model_span(2, 1), build_tool_span(4, 3, 1, 2.001)],
        None,
    ),
    "a lost span": ([build_span(1), build_model_span(2, 1), build_tool_span(4, 3, 1, 2)], 12),
    "an unrelated late span": ([build_agent_span(1), build_span(4, 3, 0, 30)], 40),
    "a cycle": ([build_agent_span(1, 2), build_span(2, 1, flags=REMOTE_PARENT_FLAGS)], None),
    "its own parent": ([build_agent_span(1, 1, flags=REMOTE_PARENT_FLAGS)], None),
}


@pytest.mark.parametrize(("spans", "expected_time_s"), COMPLETION_CASES.values(), ids=COMPLETION_CASES)
def test_trace_is_complete_once_agent_is_connected_to_root(spans, expected_time_s):
    assert get_completion_time_ms(decode_trace(encode_request(*spans))) == (
        expected_time_s and to_epoch_ms(expected_time_s)
    )


def test_empty_span_list_gives_no_completion_time_or_activation():
    assert get_completion_time_ms([]) is None
    assert assemble_spans([]) is None


@pytest.mark.parametrize("first_parent_id", [0, 20_000])
def test_deep_trace_does_not_overflow_stack(first_parent_id):
    spans = decode_trace(
        encode_request(
            build_model_span(1, first_parent_id),
            *(build_model_span(id, id - 1, tokens=(1, 1)) for id in range(2, 20_001)),
        )
    )
    assert (get_completion_time_ms(spans) is None) == bool(first_parent_id)
    assert assemble_spans(spans).activation.input_tokens == 1
