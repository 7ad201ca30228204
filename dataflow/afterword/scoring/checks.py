"""The built-in checks. Each returns whether an activation passes, or None where it does not apply."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NoReturn

import jsonschema_rs
import orjson
import re2
from msgspec import Struct

from afterword.model.activation import EvaluationContext
from afterword.model.series import Scorer
from afterword.model.transcript import Transcript

type CheckFunction = Callable[[EvaluationContext], bool | None]


class Check(Struct, frozen=True):
    """A scorer that is code, and runs on every completed activation."""

    scorer: Scorer
    function: CheckFunction
    slices: frozenset[str] | None = None
    """The slices that it applies to, if not all."""


def check_no_error(context: EvaluationContext) -> bool:
    """Pass a completed activation. One that never ended fails too, since a crash records no error."""
    return context.activation.status == "completed"


def check_tools_ok(context: EvaluationContext) -> bool | None:
    """Pass if tools were called and none failed. It doesn't apply if the input doesn't record failures."""
    if not (transcript := context.transcript) or transcript.tool_errors is None:
        return None
    if transcript.tool_errors:
        return False
    return True if transcript.tool_calls else None


class LatencyCheck(Struct, frozen=True):
    """Passes an activation that took at most `max_ms`. An incomplete one can only fail."""

    max_ms: int

    def __call__(self, context: EvaluationContext) -> bool | None:
        if not context.transcript or (latency_ms := context.transcript.latency_ms) is None:
            return None
        if latency_ms > self.max_ms:
            return False
        return None if context.activation.status == "incomplete" else True


class ValidOutputCheck:
    """Passes an answer that is JSON and satisfies a JSON Schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        """Raises `ValueError` if `schema` is invalid."""
        self._is_valid = jsonschema_rs.validator_for(schema, retriever=_refuse_remote_reference).is_valid

    def __call__(self, context: EvaluationContext) -> bool | None:
        if not (transcript := context.transcript):
            return None
        if not transcript.final_text:
            return False if transcript.user_text and context.activation.status == "completed" else None
        if transcript.truncated and not _is_only_question_truncated(transcript):
            return None
        try:
            return self._is_valid(orjson.loads(transcript.final_text))
        except orjson.JSONDecodeError:
            return False


class Claim(Struct, frozen=True, forbid_unknown_fields=True):
    """A statement that an answer may make only if a certain tool was called."""

    says: str
    """An RE2 pattern, which is searched for in the answer, ignoring case."""
    tools: list[str]
    """A call of any of these supports the claim. `*` matches any characters."""


class ClaimsBackedCheck:
    """Passes if, for each claim that matches the answer, one of its tools was called, even without success.

    It doesn't apply to an answer that matches no claim.
    """

    def __init__(self, claims: Sequence[Claim]) -> None:
        """Raises `ValueError` if a claim is invalid."""
        options = re2.Options()
        options.case_sensitive = options.log_errors = False
        self._claims = claims
        self._patterns = re2.Set.SearchSet(options)
        for claim in claims:
            pattern = _normalize_typography(claim.says)
            try:
                re2.compile(pattern, options)  # The set would not report what is wrong.
            except re2.error as error:
                raise ValueError(f"{claim.says!r} is no RE2 pattern: {error.args[0].decode()}") from None
            if not (claim.says.strip() and claim.tools and all(claim.tools)):
                raise ValueError("a claim's `says` and `tools` can't be empty")
            self._patterns.Add(pattern)
        self._patterns.Compile()

    def __call__(self, context: EvaluationContext) -> bool | None:
        if not (transcript := context.transcript) or not transcript.final_text:
            return None
        if not (claim_indexes := self._patterns.Match(_normalize_typography(transcript.final_text))):
            return None
        called_tools = set(transcript.tool_calls)
        return all(
            any(fnmatchcase(name, pattern) for pattern in self._claims[index].tools for name in called_tools)
            for index in claim_indexes
        )


def _is_only_question_truncated(transcript: Transcript) -> bool:
    """Return whether only the question has a truncation marker.

    A truncated answer may parse, but is altered.
    """
    return "[…]" in transcript.user_text and "[…]" not in transcript.final_text


def _normalize_typography(text: str) -> str:
    """Return `text` with ASCII apostrophes and spaces. `str.translate` would take many times as long."""
    if not text.isascii():
        for typeset, plain in (("\u2018", "'"), ("\u2019", "'"), ("\xa0", " "), ("\u202f", " ")):
            text = text.replace(typeset, plain)
    return text


def _refuse_remote_reference(uri: str) -> NoReturn:
    """Raise `ValueError` for a `$ref` that points outside the schema."""
    raise ValueError("a schema must be self-contained, as nothing is fetched")
