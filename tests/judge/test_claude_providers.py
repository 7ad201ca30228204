"""Tests of the Anthropic and Vertex AI providers, with the real SDK against the local server."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import anthropic
import pytest
from google.auth.exceptions import DefaultCredentialsError
from msgspec.structs import replace

from afterword.config.settings import load_settings
from afterword.errors import AfterwordError
from afterword.judge.provider import AccountError, NoResponseError, RateLimitError, Request, TransientError
from afterword.judge.providers.anthropic import AnthropicProvider
from afterword.judge.providers.messages_api import build_message_params
from afterword.judge.providers.registry import create_provider
from afterword.model.prices import get_list_price
from afterword.scoring.rubric import JudgeScore
from tests.support.anthropic_server import (
    DISCONNECT,
    AnthropicServer,
    build_error_response,
    build_message_response,
    build_verdict_response,
)
from tests.support.tasks import RUBRICS, build_outcome_task

VALID_TEXT = '{"rationale": "ok", "score": 4}'
REQUEST = Request(build_outcome_task(), RUBRICS["outcome"])
THINKING_BLOCK = {"type": "thinking", "thinking": VALID_TEXT, "signature": "x"}


def build_modified_response(**fields):
    """Return a valid response whose body has `fields` replaced."""
    return 200, build_message_response(VALID_TEXT)[1] | fields


@pytest.fixture(scope="module")
def shared_client(anthropic_settings):
    """A server, an event loop and a provider for the whole module, because a client is slow to create."""
    with closing(AnthropicServer()) as server, asyncio.Runner() as runner:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("os.environ", {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy"})
            provider = AnthropicProvider(anthropic_settings)
        yield server, runner, provider


@pytest.fixture
def call_provider(shared_client, monkeypatch):
    """A function that returns the provider's reply to `request` when the server sends `response`."""
    server, runner, provider = shared_client
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")

    def call_provider(response, request=REQUEST):
        server.respond = lambda _: response
        return runner.run(provider.judge([request]))[0]

    return call_provider


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_message_response(VALID_TEXT), 4),
        (build_message_response(f" {VALID_TEXT}\n"), 4),
        (build_message_response('{"rationale": "it says \\"score\\": 5", "score": 1}'), 1),
        (
            build_modified_response(
                content=[{"type": "text", "text": part} for part in (VALID_TEXT[:9], VALID_TEXT[9:])]
            ),
            4,
        ),
        *(
            (build_modified_response(content=content), "invalid_verdict")
            for content in ([THINKING_BLOCK], [], None)
        ),
        *(
            (build_message_response(text), "invalid_verdict")
            for text in (
                *(
                    "",
                    "Looks fine.",
                    "4",
                    f"[{VALID_TEXT}]",
                    f"```json\n{VALID_TEXT}\n```",
                    VALID_TEXT + VALID_TEXT,
                    VALID_TEXT[:-1],
                ),
                *('{"score": 4}', '{"rationale": "ok"}', '{"rationale": null, "score": 4}'),
                *(
                    VALID_TEXT.replace("4", score)
                    for score in ("0", "6", "4.5", '"4"', "true", "null", "NaN")
                ),
                VALID_TEXT.replace("score", "Score"),
                '{"score": 1, "rationale": "ok", "score": 5}',
                '{"score": 1, "rationale": "ok", "\\u0073core": 5}',
            )
        ),
        (build_message_response(VALID_TEXT, "refusal"), "refused"),
        *(
            (build_message_response(VALID_TEXT, stop_reason), "truncated")
            for stop_reason in ("max_tokens", "model_context_window_exceeded")
        ),
        *(
            (build_message_response(VALID_TEXT, stop_reason), "invalid_verdict")
            for stop_reason in (
                "stop_sequence",
                "tool_use",
                "pause_turn",
                "schema_enforcement_failed",
                "new",
                None,
            )
        ),
    ],
)
def test_response_is_billed_and_parsed_to_a_score_or_a_failure(call_provider, response, expected):
    result = REQUEST.parse_reply(reply := call_provider(response))
    assert (result.score if isinstance(result, JudgeScore) else result.reason) == expected
    assert reply.cost_usd == pytest.approx(0.0001)


@pytest.mark.parametrize("status", [400, 412, 413, 422, 431])
def test_rejected_request_is_reported_without_the_error_text(call_provider, status):
    result = REQUEST.parse_reply(
        call_provider(build_error_response(status, "invalid_request_error", "secret"))
    )
    assert result.reason == "request_rejected"
    assert result.detail == f"Anthropic's API answered {status} (invalid_request_error)"


@pytest.mark.parametrize(
    ("response", "expected_type", "expected_message"),
    [
        (build_error_response(401), AccountError, "check the key"),
        (build_error_response(402), AccountError, "billing"),
        (build_error_response(403), AccountError, "what the key may use"),
        (build_error_response(404), AccountError, "AFTERWORD_JUDGE_MODEL"),
        (build_error_response(429, code="enforced_spend_limit_reached"), AccountError, "spend limit"),
        (
            build_error_response(400, text="You have reached your specified API usage limits"),
            AccountError,
            "spend limit",
        ),
        ((200, {"not": "a message"}), AccountError, "ANTHROPIC_BASE_URL"),
        (build_error_response(429), RateLimitError, "rate limit"),
        *(
            (build_error_response(status), TransientError, str(status))
            for status in (408, 409, 499, 500, 503, 504, 529)
        ),
        ((502, b"<html>"), TransientError, "502"),
        ((200, b'{"id": '), NoResponseError, "no answer"),
        (DISCONNECT, NoResponseError, "no answer"),
    ],
)
def test_retryable_error_is_raised_with_its_type(call_provider, response, expected_type, expected_message):
    with pytest.raises(TransientError, match=expected_message) as raised:
        call_provider(response)
    assert raised.type is expected_type


def test_connection_failure_is_not_treated_as_billed(anthropic_settings, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    with pytest.raises(TransientError, match="unreachable") as raised:
        asyncio.run(AnthropicProvider(anthropic_settings).judge([REQUEST]))
    assert raised.type is TransientError


@pytest.mark.parametrize(
    ("headers", "expected_s"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "1", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "7", "retry-after-ms": "soon"}, 7),
        *(({"retry-after": value}, 0) for value in ("-1", "nan", "inf", "tomorrow")),
    ],
)
def test_retry_after_headers_are_parsed(call_provider, headers, expected_s):
    with pytest.raises(RateLimitError) as raised:
        call_provider((*build_error_response(429), headers))
    assert raised.value.retry_after_s == expected_s


def test_long_rubric_is_billed_as_a_cache_write_and_then_a_cache_read(call_provider):
    request = Request(build_outcome_task(), replace(RUBRICS["outcome"], system_prompt="word" * 1000))
    first, second = (
        call_provider(build_verdict_response(5), request),
        call_provider(build_verdict_response(5), request),
    )
    assert (first.cost_usd, second.cost_usd) == pytest.approx((0.0001 + 0.000125, 0.0001 + 0.00001))
    assert first.input_tokens == second.input_tokens == 1500


def test_long_prompt_price_applies_and_counts_cached_tokens():
    price = get_list_price("claude-haiku-5-5")
    assert price.compute_cost_usd(100_000, 1000) == pytest.approx(0.0105)
    assert price.compute_cost_usd(100_000, 1000, cache_read_tokens=1000) == pytest.approx(
        0.05 + 0.0025 + 0.00005
    )


def test_effort_is_sent_if_the_rubric_sets_it(call_provider, shared_client):
    call_provider(
        build_verdict_response(5), Request(build_outcome_task(), replace(RUBRICS["outcome"], effort="low"))
    )
    assert shared_client[0].requests[-1]["output_config"]["effort"] == "low"


def test_fake_server_enforces_the_documented_rules(anthropic_server):
    def build_schema_params(**fields):
        return {"output_config": {"format": {"type": "json_schema", "schema": fields}}}

    client, params = anthropic.Anthropic(max_retries=0), build_message_params(REQUEST)
    for invalid_params in (
        *({name: 1} for name in ("temperature", "top_p", "top_k")),
        {"messages": [*params["messages"], {"role": "assistant", "content": "{"}]},
        build_schema_params(type="integer", maximum=5),
        build_schema_params(type="object"),
        {"model": "claude-haiku-4-5", "output_config": {"effort": "low"}},
        {"system": params["system"] * 5},
    ):
        with pytest.raises(anthropic.BadRequestError):
            client.messages.create(**params, extra_body=invalid_params)
    for custom_ids in (["a", "a"], ["a:b"], ["a" * 65]):
        with pytest.raises(anthropic.BadRequestError):
            client.messages.batches.create(
                requests=[{"custom_id": custom_id, "params": params} for custom_id in custom_ids]
            )


@pytest.fixture
def call_vertex(anthropic_server, monkeypatch):
    """A function that calls Vertex AI with `settings`. Credentials are stubbed, so no lookup occurs."""
    credentials = SimpleNamespace(token="dummy", expired=False, refresh=lambda _request: None)
    monkeypatch.setattr("google.auth.default", lambda **_: (credentials, "not-this-one"))
    monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", f"{anthropic_server.url}/v1")
    monkeypatch.delenv("ANTHROPIC_API_KEY")

    def call_vertex(**settings):
        variables = {"judge_provider": "vertex", "project": "p", "judge_region": "europe-west1"} | settings
        for name, value in variables.items():
            monkeypatch.setenv(f"AFTERWORD_{name.upper()}", value)
        return asyncio.run(create_provider(load_settings().get_judge_settings()).judge([REQUEST]))[0]

    return call_vertex


@pytest.mark.parametrize(
    ("settings", "expected_location", "expected_usd"),
    [
        ({}, "p/locations/europe-west1", 0.00011),
        ({"judge_project": "q", "judge_region": "global"}, "q/locations/global", 0.0001),
    ],
)
def test_vertex_uses_the_configured_region_and_its_price(
    call_vertex, anthropic_server, settings, expected_location, expected_usd
):
    reply = call_vertex(**settings)
    assert REQUEST.parse_reply(reply).score
    assert reply.cost_usd == pytest.approx(expected_usd)
    assert anthropic_server.paths == [
        f"/v1/projects/{expected_location}/publishers/anthropic/models/claude-haiku-5-5:rawPredict"
    ]


@pytest.mark.parametrize(
    ("code", "status", "expected_type", "expected_message"),
    [
        (429, "RESOURCE_EXHAUSTED", RateLimitError, "quota for the model in europe-west1"),
        (403, "PERMISSION_DENIED", AccountError, "roles/aiplatform.user in p"),
        (400, "FAILED_PRECONDITION", AccountError, "offered in europe-west1"),
    ],
)
def test_vertex_errors_are_classified(
    call_vertex, anthropic_server, code, status, expected_type, expected_message
):
    anthropic_server.respond = lambda _: (code, [{"error": {"code": code, "message": "", "status": status}}])
    with pytest.raises(expected_type, match=f"Vertex AI answered {code}.*{expected_message}"):
        call_vertex()


def test_missing_credentials_raise_an_account_error(call_vertex, monkeypatch):
    def raise_missing_credentials(**_):
        raise DefaultCredentialsError

    monkeypatch.setattr("google.auth.default", raise_missing_credentials)
    with pytest.raises(AccountError, match="Workload Identity"):
        call_vertex()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"judge_region": ""}, "AFTERWORD_JUDGE_REGION"),
        ({"project": ""}, "AFTERWORD_JUDGE_PROJECT"),
        ({"judge_batches": "true"}, "AFTERWORD_JUDGE_BATCHES.*vertex has no Message Batches"),
    ],
)
def test_invalid_vertex_settings_are_reported_by_name(call_vertex, settings, expected_message):
    with pytest.raises(AfterwordError, match=expected_message):
        call_vertex(**settings)
