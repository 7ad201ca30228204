"""The message in which `afterword redrive` sends rows back to the service."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from afterword.ingestion.base import DecodeContext, DecodeResult, TraceUpdate
from afterword.ingestion.sanitizer import InvalidMessageError
from afterword.model.envelopes import Message
from afterword.model.stored import StoredRecord
from afterword.state.migrations import format_1_records as v1
from afterword.state.migrations.format_1_conversion import convert_trace_update


# Encoded by field name, so that any release can read `version`.
class RedriveMessage(StoredRecord, array_like=False, omit_defaults=True, kw_only=True):
    """Carries records that are already decoded and redacted, so that no raw text is published again."""

    version: Literal[2]
    updates: list[tuple[str, TraceUpdate]] = []
    """The `trace_id` and the update of each trace."""
    judge_retries: list[tuple[str, str]] = []
    """The `row_id` and `session_id` of each judge error."""

    def __post_init__(self) -> None:
        if any(len(update.activations) != len(update.transcripts) for _, update in self.updates):
            raise ValueError("an activation has no transcript")


class _VersionHeader(Struct):
    """The field that every version of the message has."""

    version: int


def decode_redrive_messages(messages: Sequence[Message], context: DecodeContext) -> DecodeResult:
    """Decode re-drive messages of either version. This is the `Decoder` of the re-drive input."""
    result = DecodeResult()
    decoded = result.decode_and_group_messages(
        messages, lambda message: (None, 0, _parse_message(message, context.agent_id))
    )
    for redrive in decoded[None]:
        for _, update in redrive.updates:
            update.is_redriven = True
            _assign_agent(update, context.agent_id)
        result.updates += redrive.updates
        result.judge_retries += redrive.judge_retries
    return result


def _assign_agent(update: TraceUpdate, agent_id: str) -> None:
    """Give the records of `update` the service's `agent_id`, which their sender may not know."""
    for activation in update.activations:
        activation.agent_id = agent_id
    update.events = [
        replace(event, metadata=replace(event.metadata, agent_id=agent_id)) if event.metadata else event
        for event in update.events
    ]


def _parse_message(message: Message, agent_id: str) -> RedriveMessage:
    """Return the content of `message` in the current version. Raises `InvalidMessageError` if it has none."""
    try:
        if msgspec.msgpack.decode(message.data, type=_VersionHeader).version != 1:
            return msgspec.msgpack.decode(message.data, type=RedriveMessage)
        redrive = msgspec.msgpack.decode(message.data, type=v1.RedriveMessage)
        return RedriveMessage(
            version=2,
            updates=[
                (trace_id, convert_trace_update(update, trace_id, agent_id))
                for trace_id, update in redrive.updates
            ],
            judge_retries=list(redrive.session_ids_by_error_id.items()),
        )
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise InvalidMessageError(
            "invalid_field", "not sent by this version of `afterword redrive`"
        ) from None
