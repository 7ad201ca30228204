"""Extracts a span's input and output text under each semantic convention. The caller redacts the results."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Final

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from afterword.ingestion.otlp.attributes import (
    Attributes,
    get_field,
    get_text,
    get_value,
    index_attributes,
    parse_embedded_json,
    to_list,
)
from afterword.ingestion.otlp.messages import (
    find_assistant_text,
    find_requested_tools,
    find_user_text,
    parse_content_parts,
    unwrap_agent_input,
    unwrap_agent_output,
)

_FLATTENED_INPUT_PREFIXES: Final = ("gen_ai.prompt.", "llm.input_messages.")
_FLATTENED_OUTPUT_PREFIXES: Final = ("gen_ai.completion.", "llm.output_messages.")
_FLATTENED_KEY_PATTERN: Final = re.compile(
    r"\w+\.\w+\.(?P<index>\d{1,9})\.(?:message\.)?(?:"
    r"(?P<role>role)|(?P<content>content)|(?P<call>function_call[._]name)"
    r"|contents\.(?P<part>\d{1,9})\.message_content\.text"
    r"|tool_calls\.(?P<tool>\d{1,9})\.(?:tool_call\.)?(?:function\.)?name)"
)


def extract_user_text(attributes: Attributes, events: Sequence[Span.Event], *, is_model_span: bool) -> str:
    """Return the text of the last user message in a span's `attributes` or `events`, or "" if it has none.

    If `is_model_span`, a JSON `input.value` or `gen_ai.prompt` is parsed as a request body.
    """
    for messages in _iterate_input_messages(attributes, events):
        if user_text := find_user_text(messages):
            return user_text
    if not (value := get_value(attributes, "input.value", "gen_ai.prompt")):
        return ""
    # A model span's raw request body is not user text, though a plain prompt string is.
    if is_model_span and not isinstance(request := parse_embedded_json(value), str):
        return find_user_text(get_field(request, "messages", "contents", "input"))
    return unwrap_agent_input(value)


def extract_response(
    attributes: Attributes, events: Sequence[Span.Event], *, is_model_span: bool
) -> tuple[str, list[str]]:
    """Return the answer text and the names of the requested tools in a span's `attributes` or `events`.

    If `is_model_span`, a JSON `output.value` or `gen_ai.completion` is parsed as a response body.
    """
    for messages in _iterate_output_messages(attributes, events):
        answer, requested_tools = find_assistant_text(messages), find_requested_tools(messages)
        if answer or requested_tools:
            return answer, requested_tools
    if not (value := get_value(attributes, "output.value", "gen_ai.completion")):
        return "", []
    if not is_model_span:
        return unwrap_agent_output(value), []
    if isinstance(response := parse_embedded_json(value), str):
        return response, []
    messages = [get_field(choice, "message") for choice in to_list(get_field(response, "choices"))]
    return find_assistant_text(messages), find_requested_tools(messages)


def has_json_output(attributes: Attributes) -> bool:
    """Return True if the `output.value` attribute starts like a JSON object."""
    return get_text(attributes, "output.value").startswith("{")


def _iterate_input_messages(attributes: Attributes, events: Sequence[Span.Event]) -> Iterator[Any]:
    """Yield a span's input messages under each convention that it uses, in order of precedence."""
    if value := get_value(attributes, "gen_ai.input.messages", "gen_ai.prompt"):
        yield parse_embedded_json(value)
    if value := get_value(attributes, "gcp.vertex.agent.llm_request"):
        yield get_field(parse_embedded_json(value), "contents")
    if keys := [key for key in attributes if key.startswith(_FLATTENED_INPUT_PREFIXES)]:
        yield [
            message | {"content": parse_content_parts(message["content"])}
            for message in _unflatten_messages(attributes, keys)
        ]
    if events:
        yield [_build_event_message(event, "user") for event in events if event.name == "gen_ai.user.message"]


def _iterate_output_messages(attributes: Attributes, events: Sequence[Span.Event]) -> Iterator[Any]:
    """Yield a span's output messages under each convention that it uses, in order of precedence."""
    if value := get_value(attributes, "gen_ai.output.messages", "gen_ai.completion"):
        yield parse_embedded_json(value)
    if value := get_value(attributes, "gcp.vertex.agent.llm_response"):
        yield get_field(parse_embedded_json(value), "content")
    # In any-agent, one attribute holds either the answer or the tool requests.
    if output := get_text(attributes, "gen_ai.output"):
        names = [get_field(call, "tool.name") for call in to_list(parse_embedded_json(output))]
        yield {"tool_calls": [{"name": name} for name in names]} if any(names) else {"content": output}
    if keys := [key for key in attributes if key.startswith(_FLATTENED_OUTPUT_PREFIXES)]:
        yield list(_unflatten_messages(attributes, keys))
    if events:
        yield [_build_event_message(event, "assistant") for event in events if event.name == "gen_ai.choice"]


def _unflatten_messages(attributes: Attributes, keys: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield, in index order, the chat messages that are spread over `keys` such as `gen_ai.prompt.0.role`."""
    parsed_keys = sorted(
        (int(match["index"]), int(match["part"] or match["tool"] or 0), key, match.lastgroup)
        for key in keys
        if (match := _FLATTENED_KEY_PATTERN.fullmatch(key))
    )
    for _, message_keys in groupby(parsed_keys, itemgetter(0)):
        role, content, parts, tool_calls = None, "", [], []
        for _, _, key, field_name in message_keys:
            value = get_text(attributes, key)
            if field_name == "role":
                role = value
            elif field_name == "content":
                content = value
            elif field_name == "part":
                parts.append({"type": get_text(attributes, key.removesuffix("text") + "type"), "text": value})
            else:
                tool_calls.append({"name": value})
        yield {"role": role, "content": content or parts, "tool_calls": tool_calls}


def _build_event_message(event: Span.Event, role: str) -> Any:
    """Return the chat message that a span `event` records, with its role set to `role`."""
    attributes = index_attributes(event.attributes)
    for key in ("gen_ai.event.content", "message"):
        body = parse_embedded_json(value := get_value(attributes, key))
        body = get_field(body, "message") or body
        if get_field(body, "content", "parts", "tool_calls"):
            return body | {"role": role}
        if value and not get_field(body, "role"):
            return {"role": role, "content": parse_content_parts(value)}
    content = parse_content_parts(get_value(attributes, "content", "message.content"))
    tool_calls = parse_embedded_json(get_value(attributes, "tool_calls"))
    return {"role": role, "content": content, "tool_calls": tool_calls}
