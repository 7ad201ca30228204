"""Tests of loading the TOML config file."""

import re
from pathlib import Path

import pytest

from afterword.config.file import load_config
from afterword.config.sampling import SamplingSettings
from afterword.config.settings import Settings
from afterword.errors import AfterwordError


@pytest.fixture
def load_toml(tmp_path, monkeypatch):
    """A function that writes `text` as the config file and loads it."""
    monkeypatch.syspath_prepend(tmp_path)  # Restores `sys.path`, which a custom check extends.

    def load_toml(text, encoding="utf-8"):
        (tmp_path / "afterword.toml").write_text(text, encoding)
        return load_config(Settings(config=tmp_path / "afterword.toml"))

    return load_toml


def read_doc_examples(page, language):
    """Return the code blocks in `language` from the documentation page `page`."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def test_documented_scorer_examples_are_valid(load_toml, tmp_path):
    (tmp_path / "my_checks.py").write_text(read_doc_examples("scoring.md", "python")[0])
    (tmp_path / "answer.schema.json").write_text("{}", "utf-8-sig")
    config = load_toml("\n".join(read_doc_examples("scoring.md", "toml")), "utf-8-sig")
    names = [check.scorer.name for check in config.checks]
    assert names == ["no_error", "latency", "valid_output", "claims_backed", "no_apology"]


@pytest.mark.parametrize("page_name", ["inputs.md", "judge.md", "settings.md"])
def test_other_documented_examples_are_valid(load_toml, page_name):
    [example] = read_doc_examples(page_name, "toml")
    assert load_toml(example).rubrics


@pytest.mark.parametrize(
    ("edit", "changes_version"),
    [
        ("criteria = 'Be blunt.'", True),
        ("criteria = 'Be kind.'\nscale = 'pass/fail'", True),
        ("criteria = 'Be kind.'\njudges = 'session'", True),
        ("criteria = 'Be kind.'\nmodel = 'claude-sonnet-5-5'", True),
        ("criteria = 'Be kind.'\neffort = 'low'", True),
        ("criteria = 'Be kind.'\nslices = ['a']", False),
        ("criteria = '''\r\n  Be kind. \r\n'''", False),
    ],
)
def test_rubric_version_changes_only_with_fields_that_affect_scores(load_toml, edit, changes_version):
    before, after = (
        load_toml(f"[rubrics.tone]\n{text}").rubrics["tone"] for text in ("criteria = 'Be kind.'", edit)
    )
    assert (before.scorer.prompt_version != after.scorer.prompt_version) is changes_version


def test_sampling_precedence_is_file_then_environment_then_unexpired_override(load_toml):
    judge = load_toml(
        "[judge]\nsample_rate = 0.2\nsample_rates = {a = 0.3, b = 0.4}\ndaily_budget_usd = 5\n"
        "[[judge.overrides]]\nuntil = 1970-01-01T00:00:10Z\nsample_rates = {a = 1}\n"
    ).judge
    settings = Settings(judge_sample_rate=0.1, judge_sample_rates="a=0.5")
    assert judge.resolve_sampling(settings, 9999) == SamplingSettings(0.1, {"a": 1, "b": 0.4}, 5)
    assert judge.resolve_sampling(settings, 10_000) == SamplingSettings(0.1, {"a": 0.5, "b": 0.4}, 5)


def test_editing_a_check_changes_only_its_version(load_toml):
    before, after = (load_toml(f"[checks.latency]\nmax_ms = {max_ms}").checks for max_ms in (1, 2))
    assert [old.scorer == new.scorer for old, new in zip(before, after, strict=True)] == [True, True, False]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[checks", "Expected ']'"),
        ("[check.latency]", "unknown field `check`"),
        ("[checks.latncy]\nmax_ms = 1", "latncy.*none of"),
        ("[checks.latency]\nmax_s = 1", "latency.*max_s"),
        ("[checks.latency]", "latency.*max_ms"),
        ("[checks.response]\nfunction = 'a:b'", "rubric"),
        ("[checks.custom]\nfunction = 'missing_module:check'", "missing_module"),
        ("[checks.custom]\nfunction = 'asyncio:sleep'", "async"),
        ("[checks.custom]\nfunction = 'os:getcwd'", "too many"),
        ("[checks.valid_output]\nschema = 'missing.json'", "missing.json"),
        ("[checks.valid_output]\nschema = {type = 'thing'}", "valid_output.*thing"),
        ("[checks.valid_output]\nschema = {'$ref' = 'http://127.0.0.1:0/s.json'}", "nothing is fetched"),
        ("[[checks.claims_backed.claims]]\nsays = '(?<=a)'\ntools = []", "no RE2 pattern"),
        ("[[signals]]\nlabel = 'down'", "unknown field `label`"),
        ("[rubrics.tone]\nscale = '1-5'", "tone.*needs criteria"),
        ("[rubrics.tone]\ncriteria = 'Kind'\nscale = '1-10'", "tone.*scale"),
        ("[rubrics.tone]\ncriteria = 'Kind'\nmodel = 'claude-next'", "price of claude-next"),
        ("[rubrics.again]\nscorer = 'response'", "same as another"),
        ("[rubrics.no_error]\ncriteria = 'Kind'", "name of a rubric"),
        ("[judge]\nsample_rate = 10", "sample_rate"),
        ("[[judge.overrides]]\nsample_rate = 1", "until"),
        ("[[judge.overrides]]\nuntil = 2027-01-01T10:00:00", "timezone"),
        ("[outcomes]\nhorizon_s = 999999999", "DEADLINE_S"),
        ("[redact]\nmember = '('", "member"),
    ],
)
def test_invalid_config_is_reported_in_one_line(load_toml, text, expected_message):
    with pytest.raises(AfterwordError, match=f"^[^\n]*afterword.toml[^\n]*{expected_message}[^\n]*$"):
        load_toml(text)
