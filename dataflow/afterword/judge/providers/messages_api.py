"""Requests, responses and errors of the Messages API, which Anthropic and Vertex AI both serve."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from json import JSONDecodeError
from math import inf
from typing import Any, Final, cast

import anthropic
import httpx2
from anthropic.types import Message, OutputConfigParam
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from google.auth.exceptions import GoogleAuthError
from msgspec import Struct

from afterword.judge.provider import (
    MAX_OUTPUT_TOKENS,
    AccountError,
    NoResponseError,
    RateLimitError,
    Reply,
    Request,
    RequestRejectedError,
    TransientError,
)
from afterword.logs import RateLimitedLogger
from afterword.model.prices import Price

# These are raised before a request is sent, so it cannot have been billed.
_PRE_SEND_ERRORS: Final = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
    GoogleAuthError,
)
_ERRORS_BY_STOP_REASON: Final = {
    "refusal": "refused",
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
}

_log = RateLimitedLogger(logging.getLogger(__name__))


class Endpoint(Struct, frozen=True, kw_only=True):
    """A service that hosts the Messages API, with the rules that classify and describe its errors."""

    name: str
    address_variable: str
    """The environment variable that determines the service's address."""
    remedies_by_status: Mapping[int, str]
    """The remedy for each HTTP status that indicates an account error."""
    remedies_by_body_text: Mapping[str, str]
    """The remedy for each substring of a response body that indicates an account error, at any status."""
    rate_limit_message: str = "a rate limit is reached"
    price_factor: float = 1.0
    """The cost of a call as a multiple of its list price."""

    async def send_request(
        self, client: anthropic.AsyncAnthropic | anthropic.AsyncAnthropicVertex, request: Request
    ) -> Reply:
        """Send `request` through `client` and return the reply. Raises `TransientError` if retryable."""
        try:
            with self.translate_errors():
                message = await client.messages.create(**build_message_params(request))
        except RequestRejectedError as error:
            return error.reply
        if not isinstance(message, Message) or message.usage is None:
            raise self.build_invalid_response_error()
        return parse_message(message, request.price, self.price_factor)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise SDK errors, which can quote a request, as `TransientError` or `RequestRejectedError`."""
        try:
            yield
        except (anthropic.APIConnectionError, httpx2.RequestError, JSONDecodeError) as error:
            remedy = f"({type(error).__name__}): check the network and {self.address_variable}"
            if isinstance(error.__cause__, _PRE_SEND_ERRORS):
                raise TransientError(f"{self.name} is unreachable {remedy}") from error
            raise NoResponseError(f"{self.name} gave no answer {remedy}") from error
        except anthropic.APIStatusError as error:
            retry_after_s = _parse_retry_after_s(error.response.headers)
            if transient_error := self.classify_error(error.status_code, str(error.body), retry_after_s):
                raise transient_error from error
            summary = f"{self.name} answered {error.status_code}"
            _log.warning(f"{summary} to request {error.request_id}: if all fail, run `afterword doctor`")
            detail = f"{summary} ({error.type})" if error.type else summary
            raise RequestRejectedError(
                Reply(error="request_rejected", detail=detail, private_detail=error.message)
            ) from error

    def classify_error(self, status: int, body: str, retry_after_s: float = 0) -> TransientError | None:
        """Return the retryable error for a response's `status` and `body`, or None for an invalid request."""
        summary = f"{self.name} answered {status}"
        body_remedies = (remedy for text, remedy in self.remedies_by_body_text.items() if text in body)
        if remedy := next(body_remedies, self.remedies_by_status.get(status)):
            return AccountError(f"{summary}: {remedy}")
        if status == 429:
            return RateLimitError(f"{summary}: {self.rate_limit_message}", retry_after_s)
        return TransientError(summary, retry_after_s) if status in (408, 409, 499) or status >= 500 else None

    def build_invalid_response_error(self) -> AccountError:
        """Return the error for a successful response whose body is not from the Messages API."""
        return AccountError(f"the answer is not one of {self.name}: check {self.address_variable}")


def build_message_params(request: Request) -> MessageCreateParamsNonStreaming:
    """Return the Messages API parameters for `request`, with structured output."""
    output_config: OutputConfigParam = {"format": {"type": "json_schema", "schema": request.schema}}
    if request.effort:  # Some models reject the parameter.
        output_config["effort"] = cast(Any, request.effort)
    return {
        "model": request.model,
        "max_tokens": MAX_OUTPUT_TOKENS,
        # `cache_control` on a prompt below the minimum cacheable length is accepted, at no extra cost.
        "system": [{"type": "text", "text": request.system, "cache_control": {"type": "ephemeral"}}],
        "messages": [{"role": "user", "content": request.prompt}],
        "output_config": output_config,
    }


def parse_message(message: Message, price: Price | None, price_factor: float) -> Reply:
    """Convert `message` to a reply, with its cost at `price` multiplied by `price_factor`."""
    usage = message.usage
    write_tokens, read_tokens = usage.cache_creation_input_tokens or 0, usage.cache_read_input_tokens or 0
    cost_usd = 0.0
    if price:
        cost_usd = price.compute_cost_usd(usage.input_tokens, usage.output_tokens, write_tokens, read_tokens)
    build_reply = partial(
        Reply,
        cost_usd=cost_usd * price_factor,
        input_tokens=usage.input_tokens + write_tokens + read_tokens,
        output_tokens=usage.output_tokens,
    )
    if message.stop_reason != "end_turn":
        reason = _ERRORS_BY_STOP_REASON.get(message.stop_reason or "", "invalid_verdict")
        return build_reply(error=reason, detail=f"stop_reason is {message.stop_reason}")
    return build_reply("".join(block.text for block in message.content or () if block.type == "text"))


def _parse_retry_after_s(headers: Mapping[str, str]) -> float:
    """Return the retry delay that `headers` request, in seconds, or 0 if they have no valid one."""
    for name, units_per_s in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (delay_s := float(headers[name]) / units_per_s) < inf:
                return delay_s
    return 0
