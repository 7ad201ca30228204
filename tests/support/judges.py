"""A judge provider for a service under test."""

import asyncio
import json
import random

from afterword.judge import Reply

RANDOM_SLICE = "howto"


class FlakyProvider:
    """Has random latency, and scores `RANDOM_SLICE` randomly."""

    model = "flaky"
    batch_size = 4

    async def judge(self, requests):
        """Return a score for each of `requests` after an exponential delay with a mean of 50 ms."""
        await asyncio.sleep(random.expovariate(20))
        scores = [_compute_score(request.row) for request in requests]
        return [Reply(json.dumps({"score": score, "rationale": ""})) for score in scores]


def _compute_score(row):
    """Return a score from 1 to 5 that is random in `RANDOM_SLICE`, and otherwise a function of `row`."""
    return 1 + (random.randrange(5) if row.slice == RANDOM_SLICE else row.input_tokens % 5)
