"""`afterword doctor`. It consumes no message and modifies no state, so it can run beside the service."""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Final, Literal

from afterword.clock import now_ms
from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.errors import AfterwordError, BrokerUnreachableError
from afterword.judge.provider import Provider, Request, TransientError
from afterword.judge.providers.registry import create_provider
from afterword.model.activation import Activation, EvaluationContext
from afterword.model.outcome import Outcome
from afterword.scoring.rubric import JudgeFailure, Rubric
from afterword.scoring.tasks import create_task
from afterword.state.directory import JOURNAL_FILE, inspect_state
from afterword.state.files import read_journal
from afterword.transports.registry import DEFAULT_TRANSPORT_NAME, HealthCheck, open_transports

_JUDGE_TIMEOUT_S: Final = 60
_MIN_RECOMMENDED_SETTLE_S: Final = 20


class _HealthReport:
    """Runs health checks, prints their results as they complete, and counts the failures."""

    def __init__(self) -> None:
        self.failure_count = 0

    def run_check(self, subject: str, check: HealthCheck) -> None:
        """Run `check`, and print its failure, each of its warnings, or `ok`, under the name `subject`.

        A `BrokerUnreachableError` is raised instead, so that the caller can skip the broker's other checks.
        """
        try:
            warnings = list(check())
        except BrokerUnreachableError:
            raise
        except AfterwordError as error:
            self.add_failure(f"{subject}: {str(error).removeprefix(subject).strip()}")
            return
        for warning in warnings:
            _print_line("warning", f"{subject}: {warning}")
        if not warnings:
            _print_line("ok", subject)

    def add_failure(self, message: str) -> None:
        """Print `message` as a failure, and count it."""
        self.failure_count += 1
        _print_line("FAILED", message)


def run_doctor(settings: Settings) -> None:
    """Check the settings, the state directory, the transports and the judge, and print a line for each.

    Raises `AfterwordError` at the end if any check failed.
    """
    report = _HealthReport()
    report.run_check("settings", partial(_check_settings, settings))
    report.run_check("state", partial(_check_state, settings))
    _run_transport_checks(settings, report)
    report.run_check("judge", partial(_check_judge, settings))
    if report.failure_count:
        raise AfterwordError(f"{report.failure_count} of the checks failed")


def _print_line(level: Literal["ok", "warning", "FAILED"], message: str) -> None:
    """Print `message` after `level` in a fixed-width column, unbuffered."""
    print(f"{level:8}{message}", flush=True)


def _check_settings(settings: Settings) -> Iterator[str]:
    """Yield warnings about `settings`. Raises `AfterwordError` if the cluster or the config is invalid."""
    settings.get_cluster()
    sampling = load_config(settings).judge.resolve_sampling(settings, now_ms())
    if not settings.get_subscriptions()["outcomes"]:
        yield "nothing will be joined: set AFTERWORD_OUTCOMES_SUBSCRIPTION"
    if settings.settle_s < _MIN_RECOMMENDED_SETTLE_S:
        yield (
            "after a crash, messages can come late: "
            f"set AFTERWORD_SETTLE_S to {_MIN_RECOMMENDED_SETTLE_S} or more"
        )
    if settings.judge_provider == "offline":
        yield "the offline judge measures no quality: set AFTERWORD_JUDGE_PROVIDER=anthropic"
    elif not sampling.daily_budget_usd:
        yield "nothing will be judged: raise AFTERWORD_JUDGE_DAILY_BUDGET_USD"


def _check_state(settings: Settings) -> Iterator[str]:
    """Yield warnings about the state directory. Raises `AfterwordError` if the service could not open it.

    It also warns if Message Batches are open while `judge_batches` is off.
    """
    path = settings.require_state_dir()
    yield from inspect_state(path, settings.get_cluster(), settings.agent_id, settings.window_s)
    has_open_batches = any(batch.unpaid_fraction for batch in read_journal(path / JOURNAL_FILE).batches)
    if has_open_batches and not settings.judge_batches:
        yield "batches are open, and their rows would be billed again: set AFTERWORD_JUDGE_BATCHES=true"


def _run_transport_checks(settings: Settings, report: _HealthReport) -> None:
    """Run the health checks of every transport in `settings`. An unreachable broker is one failure."""
    try:
        with open_transports(settings) as (_, transports):
            for transport in transports:
                try:
                    for resource_name, check in transport.list_health_checks().items():
                        report.run_check(resource_name, check)
                except BrokerUnreachableError as error:
                    report.add_failure(error.summary)
    except AfterwordError as error:
        report.add_failure(f"{DEFAULT_TRANSPORT_NAME}: {error}")


def _check_judge(settings: Settings) -> Iterable[str]:
    """Call the judge once for each model and effort in use. Raises `AfterwordError` if a call fails."""
    provider = create_provider(settings.get_judge_settings())
    rubrics = load_config(settings, provider.model).rubrics.values()
    rubrics_by_model_and_effort = {(rubric.scorer.model, rubric.effort): rubric for rubric in rubrics}
    with asyncio.Runner() as runner:
        for rubric in rubrics_by_model_and_effort.values():
            runner.run(_probe_judge(provider, rubric))
    return ()


async def _probe_judge(provider: Provider, rubric: Rubric) -> None:
    """Have `provider` score a synthetic activation by `rubric`. Raises `AfterwordError` if it gives no score.

    The request has no user content, so the error may quote the provider's response.
    """
    activation = Activation(
        record_type="event",
        agent_id="doctor",
        trace_id="0" * 32,
        started_ms=1,
        release="default",
        slice="default",
    )
    outcome = Outcome(scenario="check", label="good", event_time_ms=1)
    context = EvaluationContext(activation=activation, event_time_ms=outcome.event_time_ms, outcome=outcome)
    request = Request(create_task(context, rubric, weight=1.0), rubric)
    try:
        [reply] = await asyncio.wait_for(provider.judge([request]), _JUDGE_TIMEOUT_S)
    except TransientError as error:
        # By convention, a message with a colon already names its remedy.
        raise AfterwordError(str(error) if ":" in str(error) else f"{error}: try again later") from error
    except Exception as error:
        raise AfterwordError(f"the call raised {error!r}: check AFTERWORD_JUDGE_PROVIDER") from error
    if isinstance(result := request.parse_reply(reply), JudgeFailure):
        raise AfterwordError(
            f"{result.reason}, {reply.private_detail or result.detail}: "
            "check that AFTERWORD_JUDGE_MODEL can answer with structured output"
        )
