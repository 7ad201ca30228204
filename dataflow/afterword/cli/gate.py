"""`afterword gate`: runs eval cases against a new release, and reports the results for CI."""

import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import IntEnum
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from afterword.cli.summary import show_progress
from afterword.clock import now_ms
from afterword.config.file import load_config
from afterword.config.settings import Settings, load_settings
from afterword.errors import AfterwordError
from afterword.gate.attempts import Attempt, read_recorded_attempts, run_agent_attempts
from afterword.gate.cases import read_cases
from afterword.gate.expected_behavior import EXPECTED_BEHAVIOR_KEY, EXPECTED_BEHAVIOR_TABLE
from afterword.gate.results import CaseResult, CaseStatus, build_junit_report, escape_unprintable
from afterword.gate.scoring import score_attempts
from afterword.ingestion.base import DecodeContext
from afterword.ingestion.sanitizer import InputSanitizer
from afterword.judge.providers.registry import create_provider
from afterword.redaction import Redactor
from afterword.telemetry.counters import RunCounters


class GateExitCode(IntEnum):
    """The exit codes of `afterword gate`."""

    PASSED = 0
    REGRESSED = 1
    NOT_RUN = 2
    UNDECIDED = 3


def run_gate(
    *, cases_path: Path, turn_source: str | Path, timeout_s: float, junit_path: Path | None
) -> GateExitCode:
    """Run the cases in `cases_path`, print the results, write any JUnit report, and return the exit code.

    `turn_source` is the agent as `module:callable`, or the path of a file of its turns. Raises
    `AfterwordError` or `OSError` if the gate cannot run, and then leaves the report empty.
    """
    if junit_path:
        if junit_path.resolve() in (cases_path.resolve(), Path(turn_source).resolve()):
            raise AfterwordError(f"{junit_path} would be overwritten: choose another --junit")
        junit_path.parent.mkdir(parents=True, exist_ok=True)
        junit_path.write_bytes(b"")  # If this run fails, CI must not read an earlier run's report.
    settings = load_settings()
    with _interrupt_on_sigterm():
        results = _evaluate_cases(settings, cases_path, turn_source, timeout_s)
    if junit_path:
        junit_path.write_bytes(build_junit_report(results))

    _print_results(results)
    if settings.judge_provider == "offline":
        print("The offline judge sees empty answers and failed tools, but not what a case expects.")
    statuses = {result.status for result in results}
    if "regressed" in statuses:
        return GateExitCode.REGRESSED
    return GateExitCode.UNDECIDED if "undecided" in statuses else GateExitCode.PASSED


def _evaluate_cases(
    settings: Settings, cases_path: Path, turn_source: str | Path, timeout_s: float
) -> list[CaseResult]:
    """Return a redacted result for each case in `cases_path`, sorted by the case's id."""
    if not (cases := read_cases(cases_path)):
        raise AfterwordError(f"{cases_path} has no cases")
    today = datetime.now(UTC).date()
    if not (active_cases := [case for case in cases if not case.is_expired(today)]):
        raise AfterwordError(f"every case in {cases_path} has expired, so there is nothing to test")
    provider = create_provider(settings.get_judge_settings())
    config = load_config(settings, provider.model, {EXPECTED_BEHAVIOR_KEY: EXPECTED_BEHAVIOR_TABLE})
    context = DecodeContext(
        sanitizer=InputSanitizer(settings.get_attribute_keys(), config.redactor),
        agent_id=settings.agent_id,
        clock_ms=now_ms(),
    )

    results = [
        CaseResult(case, "expired", f"expired on {case.expires}") for case in cases if case.is_expired(today)
    ]
    attempts = []
    for attempt_or_result in (
        read_recorded_attempts(active_cases, turn_source, context)
        if isinstance(turn_source, Path)
        else run_agent_attempts(active_cases, turn_source, timeout_s, context)
    ):
        if isinstance(attempt_or_result, Attempt):
            attempts.append(attempt_or_result)
        else:
            results.append(attempt_or_result)
    counters = RunCounters()
    with show_progress(counters.take_snapshot):
        results += score_attempts(attempts, settings, config, provider, counters)
    results.sort(key=lambda result: result.case.id)
    return [_redact_case(result, config.redactor) for result in results]


def _redact_case(result: CaseResult, redactor: Redactor) -> CaseResult:
    """Return `result` with its case's texts redacted, as a manually written case may have personal data."""
    case = result.case
    return replace(
        result, case=replace(case, user_text=redactor(case.user_text), expected=redactor(case.expected))
    )


def _print_results(results: Sequence[CaseResult]) -> None:
    """Print one line for each regressed or undecided case, and then the counts by status."""
    for result in results:
        if result.status in ("regressed", "undecided"):
            line = f"{result.status.upper()} {result.case.id}: {result.reason}"
            print(escape_unprintable(" ".join(line.split())))
    status_counts = Counter(result.status for result in results)
    print(", ".join(f"{status_counts[status]:,} {status}" for status in get_args(CaseStatus)))


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM within the block, so that the agent's subprocess is killed too."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
