"""The client of Anthropic's Message Batches API."""

from collections.abc import Mapping, Sequence
from typing import Final, override

from anthropic import APIStatusError, NotFoundError
from anthropic.types.messages import MessageBatch, MessageBatchResult

from afterword.judge.provider import (
    BatchClient,
    BatchResults,
    JudgeSettings,
    NoResponseError,
    Reply,
    Request,
    TransientError,
)
from afterword.judge.providers.anthropic import ANTHROPIC_ENDPOINT, ClientAuthenticator
from afterword.judge.providers.messages_api import build_message_params, parse_message
from afterword.model.prices import Price

_TIMEOUT_S: Final = 120
_STATUS_BY_ERROR_TYPE: Final = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


class AnthropicBatchClient(BatchClient):
    """Creates and lists Message Batches, and downloads their results."""

    price_factor = 0.5

    def __init__(self, settings: JudgeSettings) -> None:
        self._authenticator = ClientAuthenticator(settings.key_file)

    @override
    async def create_batch(self, requests: Mapping[str, Request]) -> str:
        with ANTHROPIC_ENDPOINT.translate_errors():
            try:
                batch = await self._authenticator.get_client().messages.batches.create(
                    requests=[
                        {"custom_id": custom_id, "params": build_message_params(request)}
                        for custom_id, request in requests.items()
                    ],
                    timeout=_TIMEOUT_S,
                )
            except APIStatusError as error:
                # A proxy can return these statuses after it has forwarded the request.
                if (status := error.status_code) in (408, 499) or (status >= 500 and status != 529):
                    raise NoResponseError(f"{ANTHROPIC_ENDPOINT.name} answered {status}") from error
                raise
        if not isinstance(batch, MessageBatch) or not batch.id:
            raise ANTHROPIC_ENDPOINT.build_invalid_response_error()
        return batch.id

    @override
    async def list_batch_ids(self, since_ms: int, until_ms: int, request_count: int) -> list[str]:
        batches_api = self._authenticator.get_client().messages.batches
        batch_ids = []
        with ANTHROPIC_ENDPOINT.translate_errors():
            async for batch in batches_api.list(limit=100, timeout=_TIMEOUT_S):
                if (created_ms := batch.created_at.timestamp() * 1000) < since_ms:  # Listed newest first.
                    break
                counts = batch.request_counts
                total = (
                    counts.processing + counts.succeeded + counts.errored + counts.canceled + counts.expired
                )
                if created_ms <= until_ms and total == request_count:
                    batch_ids.append(batch.id)
        return batch_ids

    @override
    async def fetch_results(
        self, batch_id: str, custom_ids: Sequence[str], price: Price | None, *, missing_ok: bool
    ) -> BatchResults | None:
        batches_api = self._authenticator.get_client().messages.batches
        with ANTHROPIC_ENDPOINT.translate_errors():
            try:
                batch = await batches_api.retrieve(batch_id, timeout=_TIMEOUT_S)
                if not isinstance(batch, MessageBatch):
                    raise ANTHROPIC_ENDPOINT.build_invalid_response_error()
                if batch.processing_status != "ended":
                    return None
                if batch.archived_at:
                    return {}
                return await self._download_results(batch_id, set(custom_ids), price)
            except NotFoundError:
                if not missing_ok:
                    raise
                return {}

    async def _download_results(
        self, batch_id: str, custom_ids: set[str], price: Price | None
    ) -> BatchResults:
        """Return the results of an ended batch, or empty results if it has an id outside `custom_ids`."""
        lines = await self._authenticator.get_client().messages.batches.results(batch_id, timeout=_TIMEOUT_S)
        results: BatchResults = {}
        try:
            async for line in lines:
                if line.custom_id not in custom_ids:
                    return {}
                results[line.custom_id] = self._parse_result(line.result, price)
        finally:
            await lines.close()
        if len(results) < len(custom_ids):  # Sending the missing requests again would pay for them twice.
            raise TransientError(f"the results of batch {batch_id} are incomplete")
        return results

    def _parse_result(self, result: MessageBatchResult, price: Price | None) -> Reply | TransientError:
        """Convert one request's `result` to a reply, or to an error if the request may be sent again."""
        if result.type == "succeeded":
            return parse_message(result.message, price, self.price_factor)
        if result.type != "errored":
            return TransientError(f"the request was {result.type} in its batch")
        error = result.error.error
        status = _STATUS_BY_ERROR_TYPE.get(error.type, 500)
        return ANTHROPIC_ENDPOINT.classify_error(status, str(error)) or Reply(
            error="request_rejected", detail=f"{ANTHROPIC_ENDPOINT.name} answered {status} ({error.type})"
        )
