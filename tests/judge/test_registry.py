"""Tests of the provider registry, and of the executor that its capabilities select."""

import subprocess
import sys
from contextlib import closing

import pytest
from pydantic import ValidationError

from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.judge.batch_executor import BatchJudgeExecutor
from afterword.judge.factory import create_executor
from afterword.judge.online_executor import OnlineJudgeExecutor
from afterword.judge.providers.dry_run import DryRunProvider
from afterword.judge.providers.offline import OfflineProvider
from afterword.judge.providers.registry import PROVIDERS, ProviderSpec, create_provider
from afterword.telemetry.counters import JudgeUsage


def test_registry_entry_is_sufficient_to_add_a_provider(monkeypatch):
    spec = ProviderSpec(
        factory=PROVIDERS["offline"].factory,
        fixed_model="local-1",
        required_settings={"region": "should name a rack"},
    )
    monkeypatch.setitem(PROVIDERS, "local", spec)
    with pytest.raises(ValidationError, match="should name a rack"):
        Settings(judge_provider="local")
    with pytest.raises(ValidationError, match="local has no Message Batches"):
        Settings(judge_provider="local", judge_region="a", judge_batches=True)

    settings = Settings(judge_provider="local", judge_region="a")
    assert isinstance(create_provider(settings.get_judge_settings()), OfflineProvider)
    assert load_config(settings).rubrics["outcome"].scorer.model == "local-1"


def test_settings_and_factory_do_not_import_the_sdk():
    code = "import sys, afterword.config.file, afterword.judge.factory; print('anthropic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("options", "provider", "expected_type", "expects_budget"),
    [
        ({"judge_provider": "offline"}, OfflineProvider(), OnlineJudgeExecutor, False),
        ({"judge_provider": "custom:factory"}, OfflineProvider(), OnlineJudgeExecutor, True),
        ({"judge_batches": True}, OfflineProvider(), BatchJudgeExecutor, True),
        ({"judge_batches": True}, DryRunProvider("model"), OnlineJudgeExecutor, False),
    ],
)
def test_settings_select_the_executor_and_the_budget(
    loop, tmp_path, monkeypatch, options, provider, expected_type, expects_budget
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    executor = create_executor(
        provider,
        Settings(**options).get_judge_settings(),
        concurrency=1,
        fail_fast=False,
        spend_file=tmp_path / "spend.json",
        journal_file=tmp_path / "batches.json",
        usage=JudgeUsage(),
        clock=loop.clock,
        runner=loop,
    )
    with closing(executor):
        assert (type(executor), executor.budget is not None) == (expected_type, expects_budget)
