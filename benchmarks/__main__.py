"""The command line of the benchmarks, which runs those selected and prints the report."""

import argparse
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import benchmarks
from benchmarks import capture, console, judge, replay, service
from benchmarks.inputs import STANDARD_ACTIVATION_COUNT, InputGenerator
from benchmarks.loopback import clear_external_environment
from benchmarks.meter import measure_command, measure_floor_rate
from benchmarks.report import print_results, print_targets
from benchmarks.sizing import DAILY_ACTIVATION_COUNTS, print_sizing

_SIZES_TO_STANDARD = 200, STANDARD_ACTIVATION_COUNT // 10, STANDARD_ACTIVATION_COUNT
_SIZES_AROUND_STANDARD = 200, STANDARD_ACTIVATION_COUNT, 10 * STANDARD_ACTIVATION_COUNT


class Benchmark(NamedTuple):
    """A benchmark function, and the sizes at which it runs."""

    run: Callable
    """Takes an `InputGenerator`, a size and an empty directory, and yields a `Measurement` for each case."""
    unit: str
    sizes: tuple[int, ...]


def benchmark_help(_inputs, _size, _directory):
    """Yield the median of nine measurements of `afterword --help`."""
    measurements, outputs = zip(*(measure_command("`--help`", "--help") for _ in range(9)), strict=True)
    assert all("replay" in output for output in outputs)
    yield sorted(measurements, key=attrgetter("wall_s"))[4]


BENCHMARKS = {
    "replay": Benchmark(replay.benchmark_traces, "activations", _SIZES_AROUND_STANDARD),
    "shuffled": Benchmark(replay.benchmark_shuffled_traces, "activations", _SIZES_TO_STANDARD),
    "processes": Benchmark(replay.benchmark_two_processes, "activations", _SIZES_TO_STANDARD),
    "turns": Benchmark(replay.benchmark_turns, "turns", (100, 5000, 50_000)),
    "otlp": Benchmark(partial(replay.benchmark_otlp, encoding="protobuf"), "traces", (100, 1500, 15_000)),
    "otlp-json": Benchmark(partial(replay.benchmark_otlp, encoding="JSON"), "traces", (100, 1500, 15_000)),
    "session": Benchmark(replay.benchmark_huge_session, "turns", (100, 5000, 50_000)),
    "entity": Benchmark(replay.benchmark_hot_entity, "activations", (100, 8000, 80_000)),
    "transcripts": Benchmark(replay.benchmark_long_transcripts, "bytes a turn", (2000, 50_000, 500_000)),
    "slices": Benchmark(replay.benchmark_many_slices, "turns", (100, 3000, 30_000)),
    "run": Benchmark(partial(service.benchmark_backlog, process_count=1), "activations", _SIZES_TO_STANDARD),
    "cluster": Benchmark(
        partial(service.benchmark_backlog, process_count=2), "activations", (200, 3000, 30_000)
    ),
    "live": Benchmark(service.benchmark_live_traffic, "activations a day", DAILY_ACTIVATION_COUNTS),
    "state": Benchmark(service.benchmark_state, "waiting", (200, 5000, 50_000)),
    "judge": Benchmark(judge.benchmark_judge_calls, "calls", (100, 500, 5000)),
    "capture": Benchmark(capture.benchmark_capture, "turns", (100, 1000, 10_000)),
    "console": Benchmark(console.benchmark_console, "verdicts", (1000, 20_000, 200_000)),
    "help": Benchmark(benchmark_help, "", (1,)),
}


def parse_arguments():
    """Return the command-line arguments. Exits with a usage error if one is invalid."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the generated inputs")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    args = parser.parse_args()
    if unknown_names := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"unknown benchmark {unknown_names[0]}: choose from {', '.join(BENCHMARKS)}")
    if not args.scale >= 0.01:
        parser.error("--scale must be 0.01 or more")
    return args


def run_benchmark(benchmark, inputs, scale):
    """Yield the measurements of `benchmark` at each of its sizes times `scale`, and log them to stderr."""
    for base_size in benchmark.sizes:
        size = max(1, round(base_size * scale))
        with TemporaryDirectory(dir=inputs.directory) as directory:
            for measurement in benchmark.run(inputs, size, Path(directory)):
                measurement.size, measurement.unit = size, benchmark.unit
                print(f"{time.strftime('%T')} {measurement}", file=sys.stderr)
                yield measurement


def main():
    """Run the selected benchmarks and print the report. Exits with an error if any of them failed."""
    args, cases, failed_names = parse_arguments(), defaultdict(list), []
    start_s = time.monotonic()
    clear_external_environment()
    measure_floor_rate()  # Generates its messages before anything is timed.
    with TemporaryDirectory(prefix="afterword-bench-") as directory:
        inputs = InputGenerator(Path(directory), args.seed)
        for name in dict.fromkeys(args.names or BENCHMARKS):
            try:
                # A list, so that a benchmark that fails at a later size contributes nothing.
                for measurement in list(run_benchmark(BENCHMARKS[name], inputs, args.scale)):
                    cases[measurement.case_name].append(measurement)
            except Exception:  # The other benchmarks' results are too expensive to discard.
                traceback.print_exc()
                failed_names.append(name)
    print_targets(cases, args.scale)
    print_results(cases, args.seed, time.monotonic() - start_s)
    print_sizing(cases)
    if failed_names:
        raise SystemExit(f"These benchmarks failed, and count towards no target: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
