"""Obtains the new release's turn for each case, decoded and redacted exactly as in the service."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from afterword.errors import AfterwordError
from afterword.gate.agent import AgentFailure, AgentProcess, AgentResponse
from afterword.gate.cases import EvalCase
from afterword.gate.results import CaseResult
from afterword.ingestion.base import DecodeContext
from afterword.ingestion.identity import normalize_trace_id
from afterword.ingestion.sanitizer import InvalidMessageError
from afterword.ingestion.turns import decode_turn
from afterword.model.activation import Activation
from afterword.model.envelopes import FileMessage
from afterword.model.transcript import Transcript, truncate_text
from afterword.transports.lines import read_file_batches

type _Turn = tuple[Activation, Transcript]

_log = logging.getLogger(__name__)


class Attempt(Struct, frozen=True):
    """A case, and the new release's turn for it, which has yet to be scored."""

    case: EvalCase
    activation: Activation
    transcript: Transcript


def run_agent_attempts(
    cases: Sequence[EvalCase], callable_name: str, timeout_s: float, context: DecodeContext
) -> Iterator[Attempt | CaseResult]:
    """Call the agent `callable_name` for each of `cases`, and yield its attempt or a `regressed` result.

    The calls are sequential, and each has `timeout_s`. Raises `AfterwordError` if the agent fails to load.
    """
    with closing(AgentProcess(callable_name, timeout_s)) as agent:
        for case in cases:
            response = agent.call_agent(case.user_text)
            if isinstance(response, AgentFailure):
                # An exception's message may contain lone surrogates, which the redactor rejects.
                reason = context.sanitizer.redactor(response.reason.encode(errors="replace").decode())
                yield CaseResult(case, "regressed", f"the agent {truncate_text(reason)}")
            else:
                yield _decode_response(case, response, context)


def read_recorded_attempts(
    cases: Sequence[EvalCase], path: Path, context: DecodeContext
) -> Iterator[Attempt | CaseResult]:
    """Yield for each of `cases` its turn in the file `path`, or an `undecided` result if it has none.

    A turn matches by its id, or else by its `user_text`. Of several matches the latest is used, because
    capture appends successive runs to one file.
    """
    redactor = context.sanitizer.redactor
    cases_with_ids = [(case, normalize_trace_id(redactor.pseudonymize(case.id))) for case in cases]
    case_trace_ids = {trace_id for _, trace_id in cases_with_ids}
    turns_by_id: dict[str, _Turn] = {}
    turns_by_text: dict[str, _Turn] = {}
    for activation, transcript in _read_latest_release_turns(path, context):
        if activation.trace_id in case_trace_ids:
            turns_by_id[activation.trace_id] = activation, transcript
        elif user_text := _normalize_whitespace(transcript.user_text):
            turns_by_text[user_text] = activation, transcript

    for case, trace_id in cases_with_ids:
        user_text = _normalize_whitespace(truncate_text(redactor(case.user_text)))
        if turn := turns_by_id.get(trace_id) or turns_by_text.get(user_text):
            activation, transcript = turn
            yield Attempt(case, activation, transcript)
        else:
            yield CaseResult(case, "undecided", f"no turn in {path} has its id or its user_text")


def _decode_response(case: EvalCase, response: AgentResponse, context: DecodeContext) -> Attempt | CaseResult:
    """Return `response` as an attempt at `case`, or a `regressed` result if it is not a valid turn record."""
    record = response.turn_fields | {"turn_id": "gate", "at": context.clock_ms}
    try:
        activation, transcript = decode_turn(FileMessage(json.dumps(record).encode()), context)
    except InvalidMessageError as error:
        return CaseResult(case, "regressed", f"the agent returned no readable turn: {error.detail}")
    if transcript.latency_ms is None:
        transcript = replace(transcript, latency_ms=response.latency_ms)
    return Attempt(case, activation, transcript)


def _read_latest_release_turns(path: Path, context: DecodeContext) -> list[_Turn]:
    """Return the turns in `path` that have the release of its latest turn, in order of start time.

    An earlier release's answer must not pass a case for which the new release recorded no turn.
    """
    turns = sorted(_read_turns(path, context), key=lambda turn: turn[0].started_ms)
    releases = [activation.release for activation, _ in turns]
    if len(set(releases)) > 1:
        _log.warning("%s has several releases, and only the turns of %s are used", path, releases[-1])
    return [turn for turn, release in zip(turns, releases, strict=True) if release == releases[-1]]


def _read_turns(path: Path, context: DecodeContext) -> list[_Turn]:
    """Return the valid turns in `path`. Invalid lines are logged, or raise `AfterwordError` if all are."""
    turns, errors = [], []
    for batch in read_file_batches("turns", [path], context.clock_ms):
        for index, message in enumerate(batch.messages):
            try:
                turns.append(decode_turn(message, context))
            except InvalidMessageError as error:
                errors.append(f"line {batch.get_position(index).line}: {error.detail}")
    if errors and not turns:
        raise AfterwordError(f"nothing in {path} could be read as turns in JSON Lines; {errors[0]}")
    if errors:
        _log.warning("%s: %d of its lines are invalid, the first at %s", path, len(errors), errors[0])
    return turns


def _normalize_whitespace(text: str) -> str:
    """Return `text` stripped, with each run of whitespace replaced by one space."""
    return " ".join(text.split())
