"""Finds user text, assistant text and tool requests in the chat message formats of the common libraries."""

from typing import Any, Final

import msgspec

from afterword.ingestion.otlp.attributes import get_field, parse_embedded_json, to_list

_USER_ROLES: Final = ("user", "human")
_ASSISTANT_ROLES: Final = (None, "assistant", "model", "ai")
_KNOWN_ROLES: Final = (*_USER_ROLES, "assistant", "model", "ai", "system", "developer")
_TEXT_PART_TYPES: Final = (None, "text", "input_text", "output_text")
_TOOL_CALL_PART_TYPES: Final = ("tool_call", "tool_use", "function_call")
_KNOWN_PART_TYPES: Final = (
    *_TEXT_PART_TYPES,
    *_TOOL_CALL_PART_TYPES,
    *("image_url", "image", "tool_result", "thinking"),
)
_QUESTION_KEYS: Final = ("input", "question", "query", "task", "prompt", "user_input", "new_message")
_ANSWER_KEYS: Final = ("answer", "final_answer", "output", "final_output", "result", "response")
# The keys that frameworks return with an answer. An object with any other key is the agent's structured
# output, and is the answer as a whole.
_ENVELOPE_KEYS: Final = frozenset(
    (
        *_QUESTION_KEYS,
        *_ANSWER_KEYS,
        *("messages", "history", "chat_history", "intermediate_steps", "metadata", "usage", "session_id"),
        *("context", "documents", "sources", "source_documents", "source_nodes"),
    )
)


def find_user_text(messages: Any) -> str:
    """Return the text of the last user message in `messages` that has any, or "".

    Some libraries give tool results the user role. They have no text, so they are skipped.
    """
    return _find_last_text(messages, _USER_ROLES)


def find_assistant_text(messages: Any) -> str:
    """Return the last assistant text that follows the last user message in `messages`, or ""."""
    return _find_last_text(messages, _ASSISTANT_ROLES)


def find_requested_tools(messages: Any) -> list[str]:
    """Return the names of the tools that the model requested in `messages`, in order."""
    names = []
    for message in to_list(messages):
        calls = [*to_list(get_field(message, "tool_calls"))]
        for part in to_list(get_field(message, "parts", "content")):
            if get_field(part, "type") in _TOOL_CALL_PART_TYPES:
                calls.append(part)
            elif call := get_field(part, "function_call", "functionCall", "toolUse"):
                calls.append(call)
        names += [get_field(get_field(call, "function") or call, "name") for call in calls]
    return [name for name in names if isinstance(name, str)]


def parse_content_parts(content: Any) -> Any:
    """Return the list of message parts that `content` encodes as JSON, or else `content` unchanged.

    Senders use this encoding where a convention requires the content to be a string.
    """
    parts = parse_embedded_json(content)
    if isinstance(parts, list) and parts and all(map(_is_content_part, parts)):
        return parts
    return content


def unwrap_agent_input(value: Any) -> str:
    """Return the user's text from an agent's input `value`, without the framework's JSON envelope."""
    return _unwrap_text(value, _QUESTION_KEYS, _USER_ROLES)


def unwrap_agent_output(value: Any) -> str:
    """Return the answer's text from an agent's output `value`, without the framework's JSON envelope."""
    return _unwrap_text(value, _ANSWER_KEYS, _ASSISTANT_ROLES)


def _unwrap_text(value: Any, keys: tuple[str, ...], roles: tuple[str | None, ...]) -> str:
    """Return the text in `value` under one of `keys`, or in its last message with one of `roles`.

    JSON that matches no known envelope is returned whole, as text.
    """
    if isinstance(envelope := parse_embedded_json(value), str):
        return envelope
    payload = get_field(envelope, *keys)
    if isinstance(payload, str) and (roles is _USER_ROLES or envelope.keys() <= _ENVELOPE_KEYS):
        return payload
    for container in (payload, envelope):
        for messages in (get_field(container, "messages"), get_field(container, "content"), container):
            if any(_get_role_and_content(message)[0] in _KNOWN_ROLES for message in to_list(messages)[:1]):
                return _find_last_text(messages, roles)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _find_last_text(messages: Any, roles: tuple[str | None, ...]) -> str:
    """Return the text of the last of `messages` that has text and one of `roles`, or ""."""
    for message in reversed(to_list(messages)):
        role, content = _get_role_and_content(message)
        if role in roles and (text := _join_content_text(content)):
            return text
        # Assistant text before the last user message answers an earlier question.
        if role in _USER_ROLES and roles is _ASSISTANT_ROLES:
            break
    return ""


def _get_role_and_content(message: Any) -> tuple[Any, Any]:
    """Return the role and the content of `message`.

    LangChain writes a message as a pair, or nests its fields one level down with the role in `type`.
    """
    if isinstance(message, list) and len(message) == 2:
        return message[0], message[1]
    body = get_field(message, "kwargs", "data") or message
    content = get_field(body, "parts", "content")
    return get_field(body, "role", "type") if content else None, content


def _join_content_text(content: Any) -> str:
    """Return `content` if it is a string, or else its text parts joined by newlines."""
    if isinstance(content, str):
        return content
    texts = (part if isinstance(part, str) else _get_part_text(part) for part in to_list(content))
    return "\n".join(text for text in texts if text and isinstance(text, str))


def _get_part_text(part: Any) -> Any:
    """Return the text of a message `part`, or None if it is reasoning or not a text part."""
    if get_field(part, "type") in _TEXT_PART_TYPES and not get_field(part, "thought"):
        return get_field(part, "text", "content")
    return None


def _is_content_part(value: Any) -> bool:
    """Return True if `value` has the shape of a message part in a known format."""
    if not isinstance(value, dict):
        return False
    if "type" in value:
        return value["type"] in _KNOWN_PART_TYPES
    return len(value) == 1 and not value.keys().isdisjoint(("text", "toolUse", "toolResult"))
