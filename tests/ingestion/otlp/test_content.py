"""Tests of text and tool request extraction under each semantic convention."""

from json import dumps

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.ingestion.otlp.spans import Span
from tests.support.spans import (
    assemble_spans,
    build_agent_span,
    build_model_span,
    build_span,
    build_tool_span,
    convert_to_json,
    decode_and_assemble,
    decode_trace,
    encode_request,
)


def build_message(role, *message_parts):
    """Return a GenAI chat message from `role` with `message_parts`."""
    return {"role": role, "parts": list(message_parts)}


def build_text_part(content):
    """Return a GenAI text part with `content`."""
    return {"type": "text", "content": content}


CHAT_ATTRIBUTES = {"gen_ai.operation.name": "chat"}
GENAI_INPUT = [
    build_message("user", build_text_part("Earlier")),
    build_message("user", build_text_part("Q")),
    build_message("user", {"type": "tool_call_response", "response": "42"}),
]
GENAI_OUTPUT = [
    build_message(
        "assistant",
        {"type": "reasoning", "content": "Hm"},
        build_text_part("A"),
        {"type": "tool_call", "name": "t"},
    )
]
GENAI_ATTRIBUTES = {"gen_ai.input.messages": GENAI_INPUT, "gen_ai.output.messages": GENAI_OUTPUT}
OPENAI_INPUT = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Q"}]
OPENAI_OUTPUT = {"role": "assistant", "content": "A", "tool_calls": [{"function": {"name": "t"}}]}
ADK_INPUT = {
    "contents": [
        build_message("user", {"text": "Q"}),
        build_message("user", {"function_response": {"name": "t"}}),
    ]
}
ADK_OUTPUT = build_message(
    "model", {"text": "Hm", "thought": True}, {"text": "A"}, {"function_call": {"name": "t"}}
)

MODEL_SPAN_CASES = {
    "structured": (CHAT_ATTRIBUTES | GENAI_ATTRIBUTES, []),
    "as JSON": (CHAT_ATTRIBUTES | {key: dumps(value) for key, value in GENAI_ATTRIBUTES.items()}, []),
    "with content": (
        CHAT_ATTRIBUTES | {"gen_ai.input.messages": OPENAI_INPUT, "gen_ai.output.messages": [OPENAI_OUTPUT]},
        [],
    ),
    "in one event": (CHAT_ATTRIBUTES, [("gen_ai.client.inference.operation.details", GENAI_ATTRIBUTES)]),
    "one event per message": (
        CHAT_ATTRIBUTES,
        [("gen_ai.user.message", {"content": "Q"}), ("gen_ai.choice", {"message": dumps(OPENAI_OUTPUT)})],
    ),
    "events with parts": (
        CHAT_ATTRIBUTES,
        [
            ("gen_ai.user.message", {"content": '[{"text": "Q"}]'}),
            ("gen_ai.choice", {"message": '[{"text": "A"}, {"toolUse": {"name": "t"}}]'}),
        ],
    ),
    "legacy content events": (
        {"gen_ai.request.model": "m"},
        [
            ("gen_ai.content.prompt", {"gen_ai.prompt": dumps(OPENAI_INPUT)}),
            ("gen_ai.content.completion", {"gen_ai.completion": dumps([OPENAI_OUTPUT])}),
        ],
    ),
    "indexed": (
        {
            "gen_ai.prompt.10.role": "user",
            "gen_ai.prompt.10.content": '[{"type": "text", "text": "Q"}]',
            "gen_ai.prompt.9.role": "user",
            "gen_ai.prompt.9.content": "Earlier",
            "gen_ai.completion.0.content": "A",
            "gen_ai.completion.0.tool_calls.0.name": "t",
        },
        [],
    ),
    "ADK": (
        {
            "gcp.vertex.agent.llm_request": dumps(ADK_INPUT),
            "gcp.vertex.agent.llm_response": dumps({"content": ADK_OUTPUT}),
        },
        [],
    ),
    "OpenInference": (
        {
            "openinference.span.kind": "LLM",
            "llm.input_messages.0.message.role": "user",
            "llm.input_messages.0.message.contents.0.message_content.text": "Q",
            "llm.output_messages.0.message.contents.0.message_content.type": "reasoning",
            "llm.output_messages.0.message.contents.0.message_content.text": "Hm",
            "llm.output_messages.0.message.contents.1.message_content.text": "A",
            "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "t",
        },
        [],
    ),
    "OpenInference, raw": (
        {
            "openinference.span.kind": "LLM",
            "input.value": dumps({"messages": OPENAI_INPUT}),
            "output.value": dumps({"choices": [{"message": OPENAI_OUTPUT}]}),
        },
        [],
    ),
}


@pytest.mark.parametrize(("attributes", "events"), MODEL_SPAN_CASES.values(), ids=MODEL_SPAN_CASES)
def test_model_text_and_tool_requests_are_extracted_under_every_convention(attributes, events):
    transcript = decode_and_assemble(build_span(1, attributes=attributes, events=events)).transcript
    assert (transcript.user_text, transcript.final_text, transcript.tool_calls) == ("Q", "A", ("t",))


LANGGRAPH_MESSAGES = [
    {"type": "human", "data": {"type": "human", "content": "Q"}},
    {"type": "ai", "content": "A"},
]


@pytest.mark.parametrize(
    ("input_value", "output_value"),
    [
        ("Q", "A"),
        (dumps({"question": "Q"}), dumps({"input": "Q", "context": ["…"], "answer": "A"})),
        (dumps({"messages": LANGGRAPH_MESSAGES[:1]}), dumps({"messages": LANGGRAPH_MESSAGES})),
        (dumps({"messages": [["user", "Q"]]}), dumps(OPENAI_OUTPUT)),
        (
            dumps({"user_id": "u", "new_message": build_message("user", {"text": "Q"})}),
            dumps({"content": ADK_OUTPUT}),
        ),
    ],
    ids=range(5),
)
def test_agent_input_and_output_are_unwrapped(input_value, output_value):
    attributes = {
        "openinference.span.kind": "AGENT",
        "input.value": input_value,
        "output.value": output_value,
    }
    transcript = decode_and_assemble(build_span(1, attributes=attributes)).transcript
    assert (transcript.user_text, transcript.final_text) == ("Q", "A")


@pytest.mark.parametrize(
    "answer",
    ['{"role": "admin", "content": "x"}', '[{"type": "text"}]', '{"messages": ["a"]}', '{"result": 3}'],
)
def test_json_answer_that_resembles_message_is_not_unwrapped(answer):
    attributes = {"openinference.span.kind": "AGENT", "output.value": answer}
    assert decode_and_assemble(build_span(1, attributes=attributes)).transcript.final_text == answer


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [('"a\\ud83d"', "a?"), ("[" * 5000 + "]" * 5000, ""), ("9" * 5000, "")],
    ids=range(3),
)
def test_unusual_json_in_one_attribute_does_not_affect_others(content, expected_text):
    _, transcript = decode_and_assemble(
        build_model_span(
            1, 0, 0, 1, {"gen_ai.input.messages": f'[{{"role": "user", "content": {content}}}]'}, answer="A"
        )
    )
    assert (transcript.user_text, transcript.final_text) == (expected_text, "A")


MESSAGE_KEYWORDS = st.sampled_from(
    [
        *("role", "type", "parts", "content", "contents", "text", "name", "function", "function_call"),
        *("tool_calls", "tool.name", "messages", "message", "choices", "data", "answer", "input", "isError"),
        *("user", "assistant", "tool_call"),
    ]
)
ATTRIBUTE_VALUES = st.recursive(
    MESSAGE_KEYWORDS | st.sampled_from([None, True, 0, -1, 2**63 - 1, 0.5, float("inf"), ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(MESSAGE_KEYWORDS, inner, max_size=4),
    max_leaves=8,
)
ATTRIBUTE_KEYS = {
    key
    for attributes, events in MODEL_SPAN_CASES.values()
    for attribute_set in (attributes, *dict(events).values())
    for key in attribute_set
}
ATTRIBUTE_KEYS |= {
    "gen_ai.output",
    "gen_ai.usage.input_tokens",
    "gen_ai.tool.call.result",
    "error.type",
    "session_id",
}


@given(
    st.dictionaries(
        st.sampled_from(sorted(ATTRIBUTE_KEYS)), ATTRIBUTE_VALUES | ATTRIBUTE_VALUES.map(dumps), max_size=6
    )
)
def test_arbitrary_attributes_decode_to_serializable_spans(attributes):
    events = [(name, attributes) for name in ("gen_ai.user.message", "gen_ai.choice", "exception")]
    data = encode_request(
        *(
            builder(id, 0, 0, 1, attributes, events=events)
            for id, builder in enumerate((build_agent_span, build_model_span, build_tool_span), 1)
        )
    )
    spans = decode_trace(data)
    assert (
        spans
        == decode_trace(convert_to_json(data))
        == msgspec.msgpack.decode(msgspec.msgpack.encode(spans), type=list[Span])
    )
    assemble_spans(spans)
