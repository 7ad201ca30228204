import shlex

import pytest

from afterword.config.settings import Settings, load_settings
from tests.support.command import get_error_line, run_afterword


def run_plan(traffic, *args):
    """Run `afterword plan` with an invalid setting, which it must not read, and return its output."""
    process = run_afterword("plan", "--traffic", traffic, *args, window_s="settings are not read")
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_printed_settings_are_valid(monkeypatch):
    output = run_plan("billing=8000,how to [eu]=80000", "--turns-per-session", "5")
    for line in output.split("\n\n")[-1].splitlines():
        [assignment] = shlex.split(line)
        monkeypatch.setenv(*assignment.split("=", 1))
    settings = load_settings()
    assert settings.judge_sample_rates == {"billing": 0.31, "how to [eu]": 0.031}
    assert settings.judge_one_turn
    assert settings.judge_model == Settings.model_fields["judge_model"].default


def test_cost_depends_on_the_model_and_the_token_counts():
    token_options = "--input-tokens", "1000", "--output-tokens", "200"
    output = run_plan("all=100", "--model", "claude-haiku-4-5", *token_options)
    assert ["all", "100%", "100", "0.20"] in [line.split() for line in output.splitlines()]


def test_slice_with_too_little_traffic_is_reported_and_disables_one_turn():
    output = run_plan("billing=2000,howto=20000", "--turns-per-session", "5")
    assert "Even 100% of billing can't see that drop in 7 days: it would take 8.8 days." in output
    assert "AFTERWORD_JUDGE_ONE_TURN=false" in output


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--traffic", "2000"),
        ("--traffic", "a=many"),
        ("--traffic", "a=1,a=2"),
        ("--pass-rate", "90"),
        ("--drop", "95"),
        ("--drop", "0.05"),
        ("--days", "nan"),
        ("--canary-share", "1"),
        ("--model", "unknown-model"),
    ],
)
def test_invalid_value_gives_a_one_line_error_that_names_the_option(option, value):
    assert option in get_error_line(run_afterword("plan", "--traffic", "a=1000", option, value))
