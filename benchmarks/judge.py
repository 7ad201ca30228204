"""Compares the CPU cost of a replay that judges through Anthropic's SDK with that of the bare SDK calls.

The server runs in this process, so its CPU time counts for neither. The replay's time includes reading,
checking and writing each turn. The two run concurrently, because a shared machine's speed varies over time.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp
from unittest.mock import patch

import orjson

from afterword.judge.providers.dry_run import ESTIMATED_CHARS_PER_TOKEN, ESTIMATED_OUTPUT_TOKENS
from afterword.model.prices import get_list_price
from benchmarks.loopback import run_anthropic_server
from benchmarks.meter import measure_command
from benchmarks.replay import measure_replay

_CONCURRENCY = 32
_SAMPLE_SIZE = 100


def benchmark_judge_calls(inputs, call_count, work_directory):
    """Yield the measurement of a replay that makes `call_count` judge calls, then that of the bare calls."""

    def replay_turns(turn_count):
        settings = {"judge_provider": "anthropic", "judge_concurrency": _CONCURRENCY}
        directory = Path(mkdtemp(dir=work_directory))
        return measure_replay(
            "Judge calls", inputs.write_turns(turn_count), directory, {"verdicts": turn_count}, **settings
        )

    with run_anthropic_server() as server, ThreadPoolExecutor() as thread_pool:
        with patch.object(server, "handle_post", wraps=server.handle_post) as handle_post:
            replay_turns(_SAMPLE_SIZE)
        bodies = [call.args[1] for call in handle_post.call_args_list]
        requests_file = work_directory / "requests.jsonl"
        requests_file.write_bytes(b"\n".join(islice(cycle(map(orjson.dumps, bodies)), call_count)))
        program = [sys.executable, "-m", "benchmarks.programs.bare_calls"]
        bare_future = thread_pool.submit(
            measure_command, "Bare SDK calls", requests_file, _CONCURRENCY, program=program
        )
        replay_result, (bare_result, _) = replay_turns(call_count), bare_future.result()
        actual_count = len(server.requests) - _SAMPLE_SIZE
        assert actual_count == 2 * call_count, (
            f"expected {2 * call_count} calls, but {actual_count} were made"
        )

    # The local server does not count tokens, so they are estimated as in `replay --dry-run`.
    mean_chars = fmean(len(body["system"]) + len(body["messages"][0]["content"]) for body in server.requests)
    input_tokens, output_tokens = mean_chars / ESTIMATED_CHARS_PER_TOKEN, ESTIMATED_OUTPUT_TOKENS
    cost_usd = get_list_price(bodies[0]["model"]).compute_cost_usd(input_tokens, output_tokens)
    replay_result.figures = {"input_tokens": input_tokens, "output_tokens": output_tokens, "usd": cost_usd}
    for result in (replay_result, bare_result):
        result.note = f"{1000 * result.cpu_s / call_count:.2f} ms of CPU a call, with start-up"
        yield result
