"""A turn in progress. This code runs on the agent's threads, so it does minimal work and never raises."""

import os
import time
from contextvars import ContextVar, Token
from random import Random
from typing import Any, Final, Self

import msgspec

from afterword.capture._message import TurnEncoder, TurnSnapshot
from afterword.capture._outbox import Outbox
from afterword.model.activation import Versions
from afterword.model.limits import MAX_TOKENS

active_turn: Final[ContextVar["Turn | None"]] = ContextVar("afterword.turn", default=None)

# `uuid4` makes a system call, which releases the GIL to the sender thread, and the agent may seed `random`.
_id_generator: Final = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_id_generator.seed)


def current_turn() -> "Turn | None":
    """Return the innermost turn in which the caller runs, or None outside a turn."""
    return active_turn.get()


class Turn:
    """The record of one run of the agent, created by `Capture.turn`. Its attributes may be set until it ends.

    As a context manager, it is the current turn inside the block, and ends when the block exits.
    """

    def __init__(
        self,
        outbox: Outbox,
        encoder: TurnEncoder,
        user_text: object,
        session_id: str | None,
        turn_id: str | None,
        slice: str,
        versions: Versions,
    ) -> None:
        self._encoder = encoder
        self._random_id = _id_generator.getrandbits(128).to_bytes(16).hex()
        self._custom_id = convert_to_text(turn_id)
        self._published_id: str | None = None if self._custom_id else self._random_id
        """None until a custom id is read: converting it takes an RE2 search, which releases the GIL."""
        self.session_id = session_id
        self.slice = slice
        self.versions = versions
        # Converted immediately, because the agent may append to a list of messages during the turn.
        self.user_text: object = convert_to_text(user_text)
        self.final_text: object = None
        self.error: object = None
        """A failure that the agent handled without raising."""
        self.tool_calls: list[str] = []
        self.tool_errors: list[str] | None = None
        self.latency_ms: float | None = None
        """Overrides the measured latency, if set."""
        self._usage: tuple[int, int, int] | None = None
        self._outbox: Outbox | None = outbox
        """None once the turn has ended."""
        self._context_token: Token[Turn | None] | None = None
        self._started_s = time.time()
        self._started_perf_counter_s = time.perf_counter()

    @property
    def id(self) -> str:
        """The published id of the turn, which an outcome gives as its `turn_id`.

        It is random unless a custom id was passed as `turn_id` or assigned here before the turn ended. A
        custom id that matches a redaction pattern, or exceeds the length limit, is replaced with a hash.
        """
        if self._published_id is None:
            self._published_id = self._encoder.get_published_id(self._custom_id)
        return self._published_id

    @id.setter
    def id(self, turn_id: object) -> None:
        if self._outbox and (custom_id := convert_to_text(turn_id)) != self._published_id:
            self._custom_id = custom_id
            self._published_id = None if custom_id else self._random_id

    def tool_call(self, name: str, *, failed: bool | None = None) -> None:
        """Record a call of the tool `name`. If `failed` is None, whether it failed is recorded as unknown."""
        try:
            self.tool_calls.append(name)
            if failed is not None and self.tool_errors is None:
                self.tool_errors = []
            if failed:
                self.tool_error(name)
        except Exception:
            return

    def tool_error(self, name: str) -> None:
        """Record that a call of the tool `name`, already recorded with `tool_call`, failed."""
        try:
            if self.tool_errors is None:
                self.tool_errors = []
            self.tool_errors.append(name)
        except Exception:
            return

    def llm_call(self, input_tokens: int | None = 0, output_tokens: int | None = 0) -> None:
        """Record a model call that used `input_tokens` and `output_tokens`."""
        call_count, input_total, output_total = self._usage or (0, 0, 0)
        self._usage = (
            call_count + 1,
            input_total + _clamp_count(input_tokens),
            output_total + _clamp_count(output_tokens),
        )

    def end(self, error: BaseException | None = None) -> None:
        """End the turn, as failed if `error` is given, and queue it for sending. Later calls do nothing."""
        outbox, self._outbox = self._outbox, None
        if outbox:
            try:
                outbox.enqueue_turn(self._take_snapshot(error))
            except Exception:
                outbox.record_failure()

    def __enter__(self) -> Self:
        self._context_token = active_turn.set(self)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.end(error)
        try:
            if self._context_token:
                active_turn.reset(self._context_token)
        except (ValueError, RuntimeError):  # A generator can exit the block in a different context.
            return

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.__exit__(_type, error, _traceback)

    def _take_snapshot(self, error: BaseException | None) -> TurnSnapshot:
        """Return an immutable copy of the turn. `error`, if given, overrides the `error` attribute."""
        measured_ms = (time.perf_counter() - self._started_perf_counter_s) * 1000
        failure = self.error if error is None else error
        published_id, tool_errors = self._published_id, self.tool_errors
        return TurnSnapshot(
            turn_id=published_id or self._custom_id,
            is_id_publishable=published_id is not None,
            session_id=convert_to_text(self.session_id),
            slice=convert_to_text(self.slice),
            user_text=convert_to_text(self.user_text),
            final_text=convert_to_text(self.final_text),
            tool_calls=tuple([convert_to_text(name) for name in self.tool_calls]),
            tool_errors=None
            if tool_errors is None
            else tuple([convert_to_text(name) for name in tool_errors]),
            started_s=self._started_s,
            latency_ms=int(measured_ms) if self.latency_ms is None else _clamp_count(self.latency_ms),
            error="" if failure is False else convert_to_text(failure),
            versions=self.versions,
            usage=self._usage,
        )


def set_published_id(turn: Turn, published_id: str) -> None:
    """Make `turn` publish `published_id` verbatim. It must be a valid id, and not sensitive."""
    turn._published_id = published_id


def convert_to_text(value: object) -> str:
    """Return `value` as a `str`, without raising. A structure becomes JSON, which a check can validate."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    try:
        if isinstance(value, BaseException):
            return f"{type(value).__name__}: {value}".removesuffix(": ")
        decoded = _convert_to_serializable(value) if isinstance(value, bytes | bytearray) else value
        if isinstance(decoded, str):
            return str.__str__(decoded)
        try:
            data = msgspec.json.encode(decoded, enc_hook=_convert_to_serializable)
        except (TypeError, ValueError):
            return str.__str__(str(value))
        return msgspec.json.decode(data, type=str) if data.startswith(b'"') else data.decode()
    except Exception:
        return f"<{type(value).__name__}>"


def _convert_to_serializable(value: Any) -> object:
    """Return `value` in a JSON-serializable form: decoded bytes, a Pydantic model's fields or its `str`."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def _clamp_count(value: Any) -> int:
    """Return `value` as an integer from 0 to `MAX_TOKENS`, or 0 if it is not a number."""
    try:
        return min(max(int(value), 0), MAX_TOKENS)
    except Exception:
        return 0
