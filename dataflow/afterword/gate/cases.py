"""Eval cases, which are confirmed failures kept as regression tests, and their file formats."""

import datetime
import json
import re
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from afterword.errors import AfterwordError

_NonBlankText = Annotated[str, Meta(pattern=r"\S")]


# Users keep these in their repositories, encoded by field name. A new field needs a default.
class EvalCase(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A regression test for the agent: a user's message, and a description of the expected behavior."""

    version: Literal[1] = 1
    """The version of this format."""
    id: _NonBlankText
    user_text: str
    expected: _NonBlankText
    """What the agent should do, in natural language."""
    bad_answer: str = ""
    """The agent's answer in the original failure."""
    slice: str = "default"
    failed: tuple[str, ...] = ()
    """The checks, rubrics or signals that the original answer failed."""
    trace_id: str = ""
    session_id: str = ""
    release: str = ""
    date: datetime.date
    """When the failure was confirmed."""
    expires: datetime.date | None = None
    """The first day on which the gate skips the case."""

    def is_expired(self, today: datetime.date) -> bool:
        """Return True if `today` is on or after the expiry date."""
        return self.expires is not None and self.expires <= today


def read_cases(path: Path) -> list[EvalCase]:
    """Return the cases in the JSON Lines file `path`.

    Raises `AfterwordError` for any invalid line or duplicate id: a gate must not pass by dropping a case.
    """
    data = path.read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data)).split("\n")
    except UnicodeError:
        raise AfterwordError(f"{path}: save the file as UTF-8") from None
    cases_by_id: dict[str, EvalCase] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            case = msgspec.json.decode(line, type=EvalCase)
        except msgspec.DecodeError as error:
            raise AfterwordError(f"{path}, line {line_number} is not a case in JSON Lines: {error}") from None
        if cases_by_id.setdefault(case.id, case) is not case:
            raise AfterwordError(f"{path}, line {line_number}: an earlier case has the id {case.id} too")
    return list(cases_by_id.values())


def encode_cases(cases: Iterable[EvalCase]) -> bytes:
    """Encode `cases` as JSON Lines, sorted by id, so that a change to one case is a one-line diff."""
    return msgspec.json.Encoder().encode_lines(_sort_by_id(cases))


def encode_adk_evalset(cases: Iterable[EvalCase], name: str) -> bytes:
    """Encode `cases` as a Google ADK `.evalset.json` file for the eval set `name`."""
    evalset = {
        "eval_set_id": re.sub(r"\W", "_", name, flags=re.ASCII) or "afterword",
        "name": name,
        "eval_cases": [_build_adk_case(case) for case in _sort_by_id(cases)],
    }
    return msgspec.json.format(msgspec.json.encode(evalset)) + b"\n"


def _build_adk_case(case: EvalCase) -> dict[str, object]:
    """Return `case` as an ADK eval case. `expected` becomes a rubric, as it is not a reference answer."""
    user_content = {"role": "user", "parts": [{"text": case.user_text}]}
    rubric = {
        "rubric_id": "expected",
        "rubric_content": {"text_property": case.expected},
        "type": "FINAL_RESPONSE_QUALITY",
    }
    return {
        "eval_id": case.id,
        "conversation": [{"invocation_id": case.id, "user_content": user_content}],
        "rubrics": [rubric],
        "creation_timestamp": (case.date - datetime.date(1970, 1, 1)).total_seconds(),
    }


def _sort_by_id(cases: Iterable[EvalCase]) -> list[EvalCase]:
    """Return `cases` in ascending order of id."""
    return sorted(cases, key=attrgetter("id"))
