"""A paid judge provider for the simulated service, whose replies a test controls."""

import asyncio
import json

from afterword.judge import Reply

_INPUT_TOKENS, _OUTPUT_TOKENS = 500, 100


def build_reply(request, text=None):
    """Return a reply to `request` with `text`, by default a passing verdict, at the price of its model."""
    return Reply(
        json.dumps({"score": 5, "rationale": "Because."}) if text is None else text,
        cost_usd=request.price.compute_cost_usd(_INPUT_TOKENS, _OUTPUT_TOKENS),
        input_tokens=_INPUT_TOKENS,
        output_tokens=_OUTPUT_TOKENS,
    )


class ScriptedProvider:
    """Answers each request with `respond(request)`, which may raise. Set `judge_provider` to "anthropic"."""

    model = "claude-haiku-5-5"
    batch_size = 1

    def __init__(self, respond=build_reply):
        self.respond = respond
        self.is_stalled = False
        """While it is True, no call returns."""
        self.requests = []

    async def judge(self, requests):
        """Record `requests`, and return their replies after at least 0.1 simulated seconds."""
        self.requests += requests
        await asyncio.sleep(0.1)
        while self.is_stalled:
            await asyncio.sleep(0.1)
        return [self.respond(request) for request in requests]
