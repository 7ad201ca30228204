"""Tests of reading the settings from the environment."""

import pytest

from afterword.config.settings import load_settings
from afterword.errors import AfterwordError
from afterword.transports.pubsub.names import list_input_subscriptions
from afterword.transports.subscriptions import InputSubscription


@pytest.fixture
def load_environment(monkeypatch):
    """A function that sets `variables`, with the prefix `AFTERWORD_`, and loads the settings."""

    def load_environment(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"AFTERWORD_{name}", value)
        return load_settings()

    return load_environment


def test_lists_allow_whitespace_and_trailing_commas(load_environment):
    settings = load_environment(
        PROJECT="p",
        TRACES_SUBSCRIPTION="r41=sub-a, r42 = projects/q/subscriptions/sub-b,",
        OUTCOMES_SUBSCRIPTION="results\n",
        JUDGE_SAMPLE_RATES="billing=0.04, how to=.01",
        DEADLINE_S="",
    )
    assert list_input_subscriptions(settings) == [
        InputSubscription("traces", "projects/p/subscriptions/sub-a", "r41"),
        InputSubscription("traces", "projects/q/subscriptions/sub-b", "r42"),
        InputSubscription("outcomes", "projects/p/subscriptions/results", "default"),
    ]
    assert (settings.judge_sample_rates, settings.deadline_s) == ({"billing": 0.04, "how to": 0.01}, 604_800)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("DEADLINE_S", value) for value in ("0", "inf", "1h")),
        *(("JUDGE_SAMPLE_RATE", value) for value in ("1.5", "nan", "5%")),
        *(("JUDGE_SAMPLE_RATES", value) for value in ("0.5", "a=2", "a=0,5", "a=0.1,a=0.2")),
        ("JUDGE_CONCURRENCY", "0"),
        ("JUDGE_PROVIDER", "antropic"),
        ("TRACES_SUBSCRIPTION", "projects/p/topics/traces"),
        ("TURNS_SUBSCRIPTION", "no spaces"),
    ],
)
def test_invalid_value_is_reported_with_the_variable_name(load_environment, name, value):
    with pytest.raises(AfterwordError, match=rf"^AFTERWORD_{name}\b[^\n]+$"):
        load_environment(**{name: value})


def test_unknown_variable_is_reported_with_the_closest_setting(load_environment):
    with pytest.raises(
        AfterwordError, match="AFTERWORD_DEADLINE is not a setting: did you mean AFTERWORD_DEADLINE_S"
    ):
        load_environment(DEADLINE="60")


def test_kubernetes_service_variables_are_ignored(load_environment):
    names = ("SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_9090_TCP_ADDR", "METRICS_SERVICE_HOST")
    assert load_environment(**dict.fromkeys(names, "x")).agent_id == "agent"
