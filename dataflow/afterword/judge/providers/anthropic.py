"""The provider that calls Claude through Anthropic's API."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from anthropic import AsyncAnthropic

from afterword.errors import AfterwordError
from afterword.judge.provider import AccountError, JudgeSettings, Reply, Request
from afterword.judge.providers.messages_api import Endpoint

ANTHROPIC_ENDPOINT: Final = Endpoint(
    name="Anthropic's API",
    address_variable="ANTHROPIC_BASE_URL",
    remedies_by_status={
        401: "check the key in ANTHROPIC_API_KEY or AFTERWORD_JUDGE_KEY_FILE",
        402: "check the account's billing",
        403: "check what the key may use",
        404: "check the rubric's model or AFTERWORD_JUDGE_MODEL, and ANTHROPIC_BASE_URL",
    },
    # The monthly spend limit gives a 429, and a limit configured by the account's owner gives a 400.
    remedies_by_body_text=dict.fromkeys(
        ("enforced_spend_limit_reached", "usage limits"), "the account has reached its spend limit"
    ),
)


class AnthropicProvider:
    """Scores each request with one call to Anthropic's Messages API."""

    batch_size = 1

    def __init__(self, settings: JudgeSettings) -> None:
        self.model = settings.model
        self._authenticator = ClientAuthenticator(settings.key_file)

    async def judge(self, requests: Sequence[Request]) -> list[Reply]:
        """Send `requests` concurrently, and return their replies in order."""
        client = self._authenticator.get_client()
        return await asyncio.gather(
            *(ANTHROPIC_ENDPOINT.send_request(client, request) for request in requests)
        )


class ClientAuthenticator:
    """Owns an SDK client, and rereads its API key for each use so that the key can be rotated."""

    def __init__(self, key_file: Path | None) -> None:
        """Create the client. Raises `AfterwordError` if the API key is missing or malformed."""
        self._key_file = key_file
        try:
            api_key = _read_api_key(key_file)
        except AccountError as error:
            raise AfterwordError(str(error)) from None
        # The executor retries, because the SDK would obey a Retry-After of any length and could create a
        # batch twice. The SDK's spans can contain prompt text.
        self._client = AsyncAnthropic(api_key=api_key, max_retries=0, open_telemetry=False)

    def get_client(self) -> AsyncAnthropic:
        """Return the client with the current API key. Raises `AccountError` if the key is unusable."""
        self._client.api_key = _read_api_key(self._key_file)
        return self._client


def _read_api_key(key_file: Path | None) -> str:
    """Return the API key in `key_file`, or else in `ANTHROPIC_API_KEY`. Raises `AccountError` if unusable."""
    if key_file:
        source, empty_description = f"AFTERWORD_JUDGE_KEY_FILE={key_file}", "is empty"
        try:
            api_key = key_file.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise AccountError(f"{source}: {error.strerror}") from None
    else:
        source, empty_description = "ANTHROPIC_API_KEY", "is not set"
        api_key = os.environ.get(source, "")
    if not (api_key := api_key.strip()):
        raise AccountError(
            f"{source} {empty_description}: give it the key, or try AFTERWORD_JUDGE_PROVIDER=offline"
        )
    # The HTTP client would reject any other character, and quote the key in its error.
    if not re.fullmatch(r"[!-~]+", api_key):
        raise AccountError(f"{source} is not an API key: it should hold the key alone, in plain ASCII")
    return api_key
