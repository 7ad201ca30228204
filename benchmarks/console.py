"""Benchmarks the console on a replay with 10 slices, 2 releases and 5 scorers. 10% of the verdicts fail."""

import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from itertools import product
from random import Random
from statistics import median
from urllib.request import urlopen

import msgspec

from afterword.clock import DAY_MS
from afterword.console.store import DATABASE_FILE_NAME
from afterword.model.rows import STREAMS
from benchmarks.meter import ProcessMeter, measure_command
from tests.support.command import COMMAND
from tests.support.console import HOUR_MS, START_MS, build_aggregate, build_failure, build_verdict
from tests.support.emulator import find_free_port

_VERDICTS_PER_HOUR = 280
_SLICES = [f"slice-{index}" for index in range(10)]
_SCORERS = ["response", *(f"check-{index}" for index in range(4))]
_PAGE_PATHS = [
    *("/", "/?days=30", "/?days=0&scorer=check-1", "/rows?scorer=response", "/rows?scorer=check-1"),
    f"/rows?scorer=response&slice=slice-3&release=r2&failed=1&since={START_MS}&until={START_MS + DAY_MS}",
    "/rows?scorer=response&slice=matches-nothing",
    "/rows?scorer=response&release=matches-nothing",
    *("/trace?id=t5", "/label", "/calibration", "/review", "/cases", "/cases.jsonl"),
]
_REQUESTS_PER_PAGE = 5


def benchmark_console(inputs, verdict_count, directory):
    """Yield the results for ingestion, `harvest` and page requests, on `verdict_count` verdicts."""
    row_counts = _write_replay(directory, _generate_rows(Random(inputs.seed), verdict_count))
    with _serve_with_meter(directory) as (_, meter):
        ingest = meter.take_measurement("Console, ingest")
    with closing(sqlite3.connect(directory / DATABASE_FILE_NAME)) as store:
        [[stored_count]] = store.execute("SELECT count(*) FROM rows")
    assert stored_count == row_counts["verdicts"] + row_counts["failures"], (
        f"{stored_count} rows were stored of {row_counts}"
    )
    ingest.state_mb = (directory / DATABASE_FILE_NAME).stat().st_size / 2**20
    ingest.note = f"{row_counts.total() / ingest.cpu_s:,.0f} rows a CPU-second"
    yield ingest

    harvest, output = measure_command("`harvest`", "harvest", directory)
    assert f"{row_counts['failures']:,} failed activations" in output, output
    harvest.note = f"{row_counts['failures']:,} failures"
    yield harvest

    with _serve_with_meter(directory) as (address, meter):
        meter.reset()
        times_ms = {
            path: median(_measure_request_ms(address + path) for _ in range(_REQUESTS_PER_PAGE))
            for path in _PAGE_PATHS
        }
        pages = meter.take_measurement(f"Console, {_REQUESTS_PER_PAGE * len(_PAGE_PATHS)} pages")
    slowest_path = max(times_ms, key=times_ms.get)
    pages.note = (
        f"The median takes {median(times_ms.values()):.0f} ms, "
        f"and `{slowest_path}` {times_ms[slowest_path]:.0f}"
    )
    yield pages


def _generate_rows(random, verdict_count):
    """Yield `(stream, row)` for `verdict_count` synthetic verdicts, their failures and hourly aggregates."""
    hour_count = 1 + verdict_count // _VERDICTS_PER_HOUR
    words = ["".join(random.choices("abcdefghijklmnop", k=6)) for _ in range(3000)]
    topics = [" ".join(random.choices(words, k=30)) for _ in range(5000)]
    for index in range(verdict_count):
        dimensions = {
            "time_ms": START_MS + index * hour_count * HOUR_MS // verdict_count,
            "session_id": f"s{index // 3}",
        }
        dimensions |= {"slice": random.choice(_SLICES), "release": random.choice(("r1", "r2"))}
        passed, text = random.random() > 0.1, f"{random.choice(topics)} {random.choice(words)}"
        yield (
            "verdicts",
            build_verdict(index, passed, text if not passed or random.random() < 0.1 else "", **dimensions),
        )
        if not passed:
            yield "failures", build_failure(index, text, **dimensions)
    for hour, scorer, slice, release in product(range(hour_count), _SCORERS, ("*", *_SLICES), ("r1", "r2")):
        yield "aggregates", build_aggregate(hour, 70, random.randint(58, 68), release, slice, scorer=scorer)


def _write_replay(directory, rows):
    """Write the `(stream, row)` pairs in `rows` to a replay's files, and return the count of each stream."""
    row_counts = Counter()
    with ExitStack() as stack:
        files = {
            stream: stack.enter_context((directory / f"{stream}.jsonl").open("wb")) for stream in STREAMS
        }
        for stream, row in rows:
            files[stream].write(msgspec.json.encode(row) + b"\n")
            row_counts[stream] += 1
    return row_counts


@contextmanager
def _serve_with_meter(directory):
    """Run the console on `directory`, and yield its URL and a meter of its process."""
    address = f"127.0.0.1:{find_free_port()}"
    command = [*COMMAND, "console", directory, "--address", address]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
        ProcessMeter([process]) as meter,
    ):
        try:
            assert address in process.stdout.readline(), "the console did not start"
            yield f"http://{address}", meter
        finally:
            process.terminate()


def _measure_request_ms(url):
    """Return the time that a GET of `url` takes, including the response body."""
    start_s = time.perf_counter()
    with urlopen(url) as response:
        response.read()
    return 1000 * (time.perf_counter() - start_s)
