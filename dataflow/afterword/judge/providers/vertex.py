"""The provider that calls Claude on Vertex AI."""

import asyncio
from collections.abc import Sequence
from typing import Final

from anthropic import AsyncAnthropicVertex
from google.auth.exceptions import GoogleAuthError

from afterword.judge.provider import AccountError, JudgeSettings, Reply, Request
from afterword.judge.providers.messages_api import Endpoint

_REGIONAL_PRICE_FACTOR: Final = 1.1
_CREDENTIALS_REMEDY: Final = "check Workload Identity, or the Application Default Credentials"


class VertexProvider:
    """Scores each request with one call to Vertex AI, using Application Default Credentials."""

    batch_size = 1

    def __init__(self, settings: JudgeSettings) -> None:
        self.model = settings.model
        project, region = settings.project, settings.region
        self._client = AsyncAnthropicVertex(
            project_id=project, region=region, max_retries=0, open_telemetry=False
        )
        model_remedy = f"check that the model is enabled in {project}'s Model Garden, and offered in {region}"
        self._endpoint = Endpoint(
            name="Vertex AI",
            address_variable="AFTERWORD_JUDGE_REGION",
            remedies_by_status={
                401: _CREDENTIALS_REMEDY,
                403: f"grant roles/aiplatform.user in {project}, and check that its API and billing are on",
                404: model_remedy,
            },
            remedies_by_body_text={"FAILED_PRECONDITION": model_remedy},
            rate_limit_message=(
                f"{project}'s quota for the model in {region} is used up, or capacity is short"
            ),
            price_factor=1 if region == "global" else _REGIONAL_PRICE_FACTOR,
        )

    async def judge(self, requests: Sequence[Request]) -> list[Reply]:
        """Send `requests` concurrently, and return their replies in order."""
        try:
            return await asyncio.gather(
                *(self._endpoint.send_request(self._client, request) for request in requests)
            )
        except GoogleAuthError as error:
            raise AccountError(
                f"no token for Vertex AI ({type(error).__name__}): {_CREDENTIALS_REMEDY}"
            ) from error
