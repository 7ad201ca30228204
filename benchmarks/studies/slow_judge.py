"""Measures whether a slow judge delays joins: python -m benchmarks.studies.slow_judge

The real Anthropic client calls a local server, and Pub/Sub is the emulator.
"""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from afterword.clock import now_ms
from benchmarks.loopback import clear_external_environment, create_emulated_service, run_anthropic_server
from tests.support.anthropic_server import build_verdict_response
from tests.support.inputs import build_outcome, build_start, get_now_s

CONCURRENCY = 32
ROWS_PER_S = 40
DURATION_S = 20


def measure_service(latency_s):
    """Return the median seconds from an outcome to its joined row, and the verdicts per second."""
    with (
        TemporaryDirectory() as directory,
        create_emulated_service(Path(directory)) as service,
        run_anthropic_server() as server,
    ):
        server.respond = lambda _: time.sleep(latency_s) or build_verdict_response(5)
        service.set_up(judge_provider="anthropic", judge_concurrency=CONCURRENCY).start()
        time.sleep(5)

        total_count, sent_count = ROWS_PER_S * DURATION_S, 0
        delays_s, verdict_times_s, start_s = [], [], time.monotonic()
        while len(verdict_times_s) < total_count:
            due_count, event_time = (
                min(total_count, int((time.monotonic() - start_s) * ROWS_PER_S)),
                get_now_s(),
            )
            service.publish(
                [
                    build(event_time, key=f"{index:08x}")
                    for index in range(sent_count, due_count)
                    for build in (build_start, build_outcome)
                ]
            )
            rows, sent_count = service.read_rows(), due_count
            delays_s += [(now_ms() - row["event_time_ms"]) / 1000 for row in rows["joined"][len(delays_s) :]]
            verdict_times_s += [time.monotonic()] * (len(rows["verdicts"]) - len(verdict_times_s))
            time.sleep(0.05)
        # Timing starts after the first verdict of every worker, so those verdicts are not counted.
        return median(delays_s), (total_count - CONCURRENCY) / (
            verdict_times_s[-1] - verdict_times_s[CONCURRENCY - 1]
        )


def main():
    """Print the join delay with an instant and a slow judge, and the slow judge's throughput."""
    clear_external_environment()
    instant_s, _ = measure_service(0)
    slow_s, rate = measure_service(2)
    print(f"outcome to joined row: {instant_s:.2f} s with an instant judge, {slow_s:.2f} s with a slow one")
    print(f"verdicts at 2 s a call: {rate:.1f}/s, {rate / (CONCURRENCY / 2):.0%} of concurrency over latency")


if __name__ == "__main__":
    main()
