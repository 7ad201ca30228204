"""Creates the executor that the settings select."""

from pathlib import Path
from typing import Final

from afterword.clock import SYSTEM_CLOCK, Clock
from afterword.judge.batch_executor import BatchJudgeExecutor
from afterword.judge.budget import Budget
from afterword.judge.caching import CachingProvider
from afterword.judge.executor import EventLoopRunner, JudgeExecutor
from afterword.judge.journal import BatchJournal
from afterword.judge.online_executor import OnlineJudgeExecutor
from afterword.judge.provider import JudgeSettings, Provider
from afterword.judge.providers.dry_run import DryRunProvider
from afterword.judge.providers.registry import create_batch_client, get_provider_spec
from afterword.telemetry.counters import JudgeUsage

_DEFAULT_RETRY_S: Final = 900
_DEFAULT_FAIL_FAST_RETRY_S: Final = 60


def create_executor(
    provider: Provider,
    settings: JudgeSettings,
    *,
    concurrency: int,
    fail_fast: bool,
    spend_file: Path,
    journal_file: Path,
    usage: JudgeUsage,
    clock: Clock = SYSTEM_CLOCK,
    runner: EventLoopRunner | None = None,
) -> JudgeExecutor:
    """Create and start a batch executor if `settings.use_batches` is set, and an online executor otherwise.

    `concurrency` is this process's share of the calls in flight. The caller sets the executor's `rubrics`
    and, unless the provider is free, `budget.daily_usd`, which starts at 0. The caller also closes it.
    With `fail_fast`, an account error or a spent budget stops the executor instead of pausing it.
    """
    is_free = get_provider_spec(settings.provider).is_free or isinstance(provider, DryRunProvider)
    budget = None if is_free else Budget(0, spend_file, clock)
    default_retry_s = _DEFAULT_FAIL_FAST_RETRY_S if fail_fast else _DEFAULT_RETRY_S
    retry_s = default_retry_s if settings.retry_s is None else settings.retry_s
    if budget and settings.use_batches:
        return BatchJudgeExecutor(
            create_batch_client(settings),
            journal=BatchJournal(journal_file),
            budget=budget,
            usage=usage,
            retry_s=retry_s,
            fail_fast=fail_fast,
            get_cached_reply=provider.get_cached_reply if isinstance(provider, CachingProvider) else None,
            clock=clock,
            runner=runner,
        )
    return OnlineJudgeExecutor(
        provider,
        budget=budget,
        concurrency=concurrency,
        retry_s=retry_s,
        fail_fast=fail_fast,
        clock=clock,
        runner=runner,
    )
