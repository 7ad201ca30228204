"""Encodes an ended turn as a JSON message. Everything that capture publishes is redacted here."""

import hashlib
import os
import threading
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Final

import msgspec
from msgspec import Struct

from afterword.model.activation import Versions
from afterword.model.limits import MAX_MESSAGE_BYTES, MAX_NAME_LENGTH, MAX_TEXT_LENGTH
from afterword.model.transcript import truncate_text
from afterword.redaction import Redactor

_MAX_ERROR_LENGTH: Final = 2000
_NAME_CACHE_SIZE: Final = 256
_STRING_OVERHEAD_BYTES: Final = 64

# A fork waits for both locks, because a child that inherited a held RE2 mutex would deadlock on it.
# The agent's threads take only the second, so they never wait for the sender to redact a long text. It is
# re-entrant because a signal handler or a finalizer can read a turn's id on a thread that holds it.
_sender_lock: Final = threading.Lock()
_agent_lock: Final = threading.RLock()
if hasattr(os, "register_at_fork"):
    for _lock in (_agent_lock, _sender_lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class TurnSnapshot(Struct, frozen=True, kw_only=True, gc=False):
    """An immutable copy of a turn at its end, before redaction."""

    turn_id: str
    is_id_publishable: bool
    """True if `turn_id` is published as it is: it is random, or was converted when the agent read it."""
    session_id: str
    slice: str
    user_text: str
    final_text: str
    tool_calls: tuple[str, ...]
    tool_errors: tuple[str, ...] | None
    started_s: float
    latency_ms: int
    error: str
    versions: Versions
    usage: tuple[int, int, int] | None
    """The numbers of model calls, input tokens and output tokens."""

    def estimate_size_bytes(self) -> int:
        """Return the approximate memory use of the snapshot's strings."""
        size_bytes = self.user_text.__sizeof__() + self.final_text.__sizeof__() + self.error.__sizeof__()
        for name in (self.turn_id, self.session_id, self.slice, *self.tool_calls, *(self.tool_errors or ())):
            size_bytes += _STRING_OVERHEAD_BYTES + len(name)
        return size_bytes


class TurnEncoder:
    """Redacts turns with `redactor`, and encodes them as turn records of `release`."""

    def __init__(self, release: str, redactor: Redactor) -> None:
        self._release = release
        self._redactor = redactor
        # An RE2 search releases the GIL, which a busy agent is slow to return, so repeated names are cached.
        self._sanitize_dimension = lru_cache(_NAME_CACHE_SIZE)(self._sanitize_id)
        self._sanitize_tool_name = lru_cache(_NAME_CACHE_SIZE)(
            lambda name: _replace_lone_surrogates(redactor(name)[:MAX_NAME_LENGTH])
        )

    def get_published_id(self, identifier: str) -> str:
        """Return the form in which `identifier` is published. Any of the agent's threads may call this."""
        with _agent_lock:
            return self._sanitize_id(identifier)

    def encode_turn(self, turn: TurnSnapshot) -> bytes:
        """Return the redacted JSON of `turn`, within `MAX_MESSAGE_BYTES`. The sender thread calls this."""
        with _sender_lock:
            record = self._build_record(turn)
        # The truncated texts fit however they are escaped, so only a tool list can exceed the limit.
        while len(data := msgspec.json.encode(record)) >= MAX_MESSAGE_BYTES:
            tool_names = max(record["tool_calls"], record["tool_errors"] or [], key=len)
            del tool_names[len(tool_names) // 2 :]
            record["truncated"] = True
        return data

    def _build_record(self, turn: TurnSnapshot) -> dict[str, Any]:
        """Return the fields of the turn record for `turn`, with its texts redacted and then truncated."""
        turn_id = turn.turn_id if turn.is_id_publishable else self._sanitize_id(turn.turn_id)
        user_text, final_text, error = (
            text and self._redactor(text) for text in (turn.user_text, turn.final_text, turn.error)
        )
        record: dict[str, Any] = {
            "turn_id": turn_id,
            "session_id": self._sanitize_id(turn.session_id) if turn.session_id else turn_id,
            "user_text": _replace_lone_surrogates(truncate_text(user_text)),
            "final_text": _replace_lone_surrogates(truncate_text(final_text)),
            "tool_calls": [*map(self._sanitize_tool_name, turn.tool_calls)],
            "tool_errors": (
                None if turn.tool_errors is None else [*map(self._sanitize_tool_name, turn.tool_errors)]
            ),
            "latency_ms": turn.latency_ms,
            "error": _replace_lone_surrogates(error[:_MAX_ERROR_LENGTH]) or None,
            "at": datetime.fromtimestamp(turn.started_s, UTC).isoformat(timespec="milliseconds"),
            "versions": Versions(
                code=self._sanitize_dimension(turn.versions.code),
                instruction=turn.versions.instruction,
                model=self._sanitize_dimension(turn.versions.model),
                tools=turn.versions.tools,
            ),
        }
        # If these two are omitted, the service uses the subscription's label or its default.
        for field, value in (("release", self._release), ("slice", turn.slice)):
            if value:
                record[field] = self._sanitize_dimension(value)
        if turn.usage:
            record["llm_calls"], record["input_tokens"], record["output_tokens"] = turn.usage
        if max(len(user_text), len(final_text)) > MAX_TEXT_LENGTH or len(error) > _MAX_ERROR_LENGTH:
            record["truncated"] = True
        return record

    def _sanitize_id(self, identifier: object) -> str:
        """Return `identifier` as valid Unicode, or a hash of it if it is sensitive or too long."""
        # The service also replaces surrogates before it pseudonymizes, so both compute the same pseudonym.
        text = self._redactor.pseudonymize(_replace_lone_surrogates(str(identifier)))
        return text if len(text) <= MAX_NAME_LENGTH else hashlib.sha256(text.encode()).hexdigest()


def _replace_lone_surrogates(text: str) -> str:
    """Return `text` with U+FFFD for each unpaired surrogate, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
