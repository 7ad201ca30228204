"""The baseline of the judge benchmark: sends a file of requests through Anthropic's SDK, and nothing else."""

import asyncio
import gc
import sys
from pathlib import Path

import orjson
from anthropic import AsyncAnthropic


async def send_requests(requests_file, concurrency):
    """Send each line of `requests_file` to the Messages API, with `concurrency` calls in flight."""

    async def run_worker():
        for line in lines:
            message = await client.messages.create(**orjson.loads(line))
            assert message.stop_reason == "end_turn"

    lines = iter(requests_file.read_bytes().splitlines())
    async with AsyncAnthropic(max_retries=0, open_telemetry=False) as client:
        await asyncio.gather(*(run_worker() for _ in range(concurrency)))


if __name__ == "__main__":
    gc.set_threshold(200_000)  # The same as `afterword`, so that the comparison is fair.
    asyncio.run(send_requests(Path(sys.argv[1]), int(sys.argv[2])))
