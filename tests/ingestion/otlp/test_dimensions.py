"""Tests of where an assembled activation gets its release, slice, session and versions."""

import pytest

from afterword.model.activation import Activation, Versions
from tests.support.inputs import to_epoch_ms
from tests.support.spans import (
    assemble_spans,
    build_agent_span,
    build_model_span,
    build_span,
    build_trace,
    decode_and_assemble,
    decode_message,
    encode_request,
    format_trace_id,
)


@pytest.mark.parametrize("source_index", range(5))
def test_release_comes_from_source_with_highest_precedence(source_index):
    sources = ["agent", "request", "resource", "message", "subscription"]
    agent, root, resource, message, _ = [
        {"release": source} if index >= source_index else {} for index, source in enumerate(sources)
    ]
    messages = [
        encode_request(build_span(1, attributes=root), resource=resource),
        encode_request(build_agent_span(2, 1, attributes=agent)),
    ]
    spans = [
        span
        for data in messages
        for span in decode_message(data, message, "subscription").spans_by_trace[format_trace_id()]
    ]
    assert assemble_spans(spans).activation.release == sources[source_index]


BLANKS = ["", " ", "\t\r\n", "\u00a0\u3000"]
SOURCES = ["agent", "root", "resource", "message"]


@pytest.mark.parametrize("blank", BLANKS, ids=ascii)
@pytest.mark.parametrize("blank_count", range(1, len(SOURCES) + 1))
@pytest.mark.parametrize("dimension", ["release", "slice"])
def test_blank_dimension_falls_through_to_next_source(dimension, blank_count, blank):
    agent, root, resource, message = [
        {dimension: blank if index < blank_count else f" {source} "} for index, source in enumerate(SOURCES)
    ]
    # The agent span has a separate resource, since it would inherit from a shared one before the root span.
    requests = [
        encode_request(build_span(1, attributes=root), resource=resource),
        encode_request(build_agent_span(2, 1, attributes=agent)),
    ]
    spans = [
        span for data in requests for span in decode_message(data, message).spans_by_trace[format_trace_id()]
    ]
    activation, _ = assemble_spans(spans)
    assert getattr(activation, dimension) == [*SOURCES, "default"][blank_count]


@pytest.mark.parametrize("blank", BLANKS, ids=ascii)
def test_blank_release_in_every_attribute_falls_through_to_subscription(blank):
    attributes = {"release": blank, "slice": blank}
    data = encode_request(build_agent_span(1, attributes=attributes), resource=attributes)
    spans = decode_message(data, attributes, "subscription").spans_by_trace[format_trace_id()]
    activation = assemble_spans(spans).activation
    assert (activation.release, activation.slice) == ("subscription", "default")


def test_session_and_versions_come_from_any_span():
    activation, _ = decode_and_assemble(
        build_span(1, attributes={"session_id": 7}),
        build_agent_span(2, 1, attributes={"gen_ai.conversation.id": "c"}),
        build_model_span(3, 2, attributes={"gen_ai.request.model": "m"}),
        resource={"service.version": "1.2", "slice": "billing"},
    )
    assert activation == Activation(
        record_type="span",
        agent_id="agent",
        trace_id=format_trace_id(),
        started_ms=to_epoch_ms(0),
        status="completed",
        billed_llm_calls=1,
        session_id="7",
        release="default",
        slice="billing",
        versions=Versions(code="1.2", model="m"),
        span_id=f"{2:016x}",
    )


def test_redelivered_span_with_different_dimensions_counts_once():
    data = encode_request(*build_trace())
    spans = [
        span
        for release in "ab"
        for span in decode_message(data, release=release).spans_by_trace[format_trace_id()]
    ]
    assert assemble_spans(spans).activation.input_tokens == 30
