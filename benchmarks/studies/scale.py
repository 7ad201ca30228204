"""Measures the dataflow with millions of activations waiting: python -m benchmarks.studies.scale

It runs the real dataflow with durable state and the offline provider. The source generates both the traffic
and the watermark, so hours of event time pass in seconds. Each phase runs in a new process, and resumes the
state of the previous phase.
"""

import argparse
import gc
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import orjson

from afterword.clock import DAY_MS, HOUR_MS
from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.demo.traffic import SyntheticTraffic
from afterword.ingestion.identity import derive_trace_id
from afterword.ingestion.trace_event_pb2 import TraceEvent
from afterword.judge.providers.offline import OfflineProvider
from afterword.model.envelopes import FileMessage, SourceBatch, SourcePosition, SourceProgress, Watermarks
from afterword.runtime.execute import execute_job
from afterword.runtime.job import JobOptions
from afterword.telemetry.metrics import Telemetry
from afterword.transports.base import FlowControl
from afterword.transports.files import FileSink
from benchmarks.inputs import DEADLINE_S, STANDARD_ACTIVATION_COUNT
from benchmarks.loopback import clear_external_environment
from benchmarks.meter import measure_disk_mb

_START_MS = 1_767_225_600_000
_WEEK_MS = 7 * DAY_MS
# Later than every event time, so that none is rejected as being in the future.
_CLOCK_MS = 2**42
_ACTIVATIONS_PER_POLL = 500
_BASELINE_WAITING_COUNT = 100_000
_STEADY_DEADLINE_COUNT = 8


class PhaseUsage(NamedTuple):
    """The throughput and the peak memory of one phase's process."""

    events_per_cpu_s: float
    """Excludes the CPU time spent on generating the events."""
    peak_mb: float


class ScriptedSource:
    """A `Source` whose polls return the items of the iterator `polls`. It ends when they are exhausted."""

    def __init__(self, polls):
        self.formats_by_input = {"traces": "traces", "outcomes": "outcomes"}
        self.generation_cpu_s = 0
        self._polls = polls

    def start(self):
        """Do nothing, since there is no connection to open."""

    def poll(self):
        """Return the next list of batches or None, and add the time taken to `generation_cpu_s`."""
        start_s = time.thread_time()
        batches = next(self._polls, None)
        self.generation_cpu_s += time.thread_time() - start_s
        return batches

    def get_poll_delay_s(self):
        """Return 0, since the next poll is always available."""
        return 0

    def prepare_commit(self):
        """Do nothing, since no message needs an acknowledgement."""


def build_poll(watermark_ms, traces=(), outcomes=()):
    """Return the batches of one poll, with the messages `traces` and `outcomes`, at `watermark_ms`."""
    progress = SourceProgress(watermarks=Watermarks(event_time_ms=watermark_ms))
    return [
        SourceBatch(
            input_name=format_name,
            format_name=format_name,
            messages=messages,
            get_position=lambda _: SourcePosition(),
            estimate_progress=lambda _: progress,
            clock_ms=_CLOCK_MS,
        )
        for format_name, messages in (("traces", traces), ("outcomes", outcomes))
    ]


def generate_traffic(*, first_index=0, activation_count, start_ms, duration_ms, has_outcomes):
    """Yield polls of the standard workload's traffic. Entity keys are numbered from `first_index`."""
    templates, pending_outcomes = [], []
    for events, outcomes in SyntheticTraffic(_ACTIVATIONS_PER_POLL, _START_MS, 1).generate_activations():
        for event in events:
            event.trace_id, event.entity_key, event.start_ms = b"", b"", 0
        templates.append(([event.SerializeToString() for event in events], outcomes if has_outcomes else []))
    for offset in range(0, activation_count, _ACTIVATIONS_PER_POLL):
        time_ms, trace_messages = start_ms + duration_ms * offset // activation_count, []
        for index, (encoded_events, outcomes) in enumerate(templates, first_index + offset):
            key = b"customer-%09d" % index
            trace_id = bytes.fromhex(derive_trace_id(key.hex(), 0))
            # Concatenated protobuf messages parse as one.
            prefix = TraceEvent(trace_id=trace_id, entity_key=key, start_ms=time_ms).SerializeToString()
            trace_messages += [FileMessage(prefix + data) for data in encoded_events]
            for outcome in outcomes:
                due_ms = time_ms + outcome["event_time_ms"] - _START_MS
                data = orjson.dumps(outcome | {"entity_key": key.hex(), "event_time_ms": due_ms})
                pending_outcomes.append((due_ms, data))
        outcome_messages = [FileMessage(data) for due_ms, data in pending_outcomes if due_ms <= time_ms]
        pending_outcomes = [pending for pending in pending_outcomes if pending[0] > time_ms]
        yield build_poll(time_ms - 1, trace_messages, outcome_messages)


def run_dataflow(state_directory, generate_polls, deadline_s=_WEEK_MS // 1000):
    """Run a job on `state_directory` and return its `PhaseUsage`. `generate_polls` takes its counters."""
    telemetry, start_s = Telemetry(), time.process_time()
    source = ScriptedSource(generate_polls(telemetry.counters))
    output_directory = state_directory.parent / "out"
    output_directory.mkdir(exist_ok=True)
    for stream in ("joined", "verdicts", "no_outcome"):
        path = output_directory / f"{stream}.jsonl"
        path.unlink(missing_ok=True)
        path.symlink_to(os.devnull)
    gc.set_threshold(200_000)  # The same as the command line.
    settings = Settings.model_construct(judge_provider="offline", deadline_s=deadline_s)
    with closing(FileSink(output_directory)) as sink:
        options = JobOptions(
            settings=settings,
            config=load_config(settings),
            source=source,
            sink=sink,
            control=FlowControl(),
            telemetry=telemetry,
        )
        execute_job(options, OfflineProvider(), state_directory)
    counts = telemetry.counters.disposition_counts
    cpu_s = time.process_time() - start_s - source.generation_cpu_s
    return PhaseUsage(
        events_per_cpu_s=(counts["event_read"] + counts["outcome_read"]) / cpu_s,
        peak_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    )


def fill_state(state_directory, waiting_count):
    """Add `waiting_count` activations without outcomes over one day, and return the `PhaseUsage`."""
    polls = generate_traffic(
        activation_count=waiting_count, start_ms=_START_MS, duration_ms=DAY_MS, has_outcomes=False
    )
    return run_dataflow(state_directory, lambda _: polls)


def run_workload(state_directory, waiting_count, activation_count, repeat_count):
    """Run six hours of `activation_count` activations `repeat_count` times, and return the `PhaseUsage`."""
    polls = generate_traffic(
        first_index=waiting_count,
        activation_count=repeat_count * activation_count,
        start_ms=_START_MS + DAY_MS,
        duration_ms=repeat_count * 6 * HOUR_MS,
        has_outcomes=True,
    )
    return run_dataflow(state_directory, lambda _: polls)


def run_until_first_row(state_directory):
    """Send an outcome that matches no activation, and run until its row is committed and written."""
    orphan = {"trace_id": "none", "scenario": "s", "label": "l", "event_time_ms": _START_MS}
    watermark_ms = _START_MS + 2 * DAY_MS

    def generate_polls(counters):
        yield build_poll(watermark_ms, outcomes=[FileMessage(orjson.dumps(orphan))])
        while not counters.row_counts["orphaned_outcomes"]:
            yield build_poll(watermark_ms)

    run_dataflow(state_directory, generate_polls)


def expire_activations(state_directory, waiting_count):
    """Advance the watermark until `waiting_count` activations have expired, and return the `PhaseUsage`."""

    def generate_polls(counters):
        while counters.row_counts["no_outcome"] < waiting_count:
            yield build_poll(_START_MS + 3 * _WEEK_MS)

    return run_dataflow(state_directory, generate_polls)


def measure_disk_growth(state_directory, activations_per_deadline):
    """Return the peak size of the state, in MB, during each of several deadlines of steady traffic."""
    peaks_mb = [0] * _STEADY_DEADLINE_COUNT

    def generate_polls(_counters):
        polls = generate_traffic(
            activation_count=_STEADY_DEADLINE_COUNT * activations_per_deadline,
            start_ms=_START_MS,
            duration_ms=_STEADY_DEADLINE_COUNT * DEADLINE_S * 1000,
            has_outcomes=True,
        )
        for poll_index, batches in enumerate(polls):
            deadline_index = poll_index * _ACTIVATIONS_PER_POLL // activations_per_deadline
            peaks_mb[deadline_index] = max(peaks_mb[deadline_index], round(measure_disk_mb(state_directory)))
            yield batches

    run_dataflow(state_directory, generate_polls, DEADLINE_S)
    return peaks_mb


def run_in_subprocess(phase, *args):
    """Return the result of `phase(*args)` in a new interpreter, and its wall time including start-up."""
    start_s = time.monotonic()
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(phase, *args).result(), time.monotonic() - start_s


def main():
    """Run every phase, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=10_000_000, help="activations in the large state")
    parser.add_argument(
        "--per-deadline", type=int, default=300_000, help="activations per deadline, for the disk's growth"
    )
    args = parser.parse_args()
    clear_external_environment()

    baseline_count = min(_BASELINE_WAITING_COUNT, args.waiting)
    activation_count = min(STANDARD_ACTIVATION_COUNT, args.waiting)
    with TemporaryDirectory() as directory:
        small_state, large_state = Path(directory, "small"), Path(directory, "large")
        run_in_subprocess(fill_state, small_state, baseline_count)
        usage, wall_s = run_in_subprocess(fill_state, large_state, args.waiting)
        print(
            f"filling to {args.waiting:,}: {wall_s:.0f} s, {usage.peak_mb:.0f} MB, "
            f"{measure_disk_mb(large_state):,.0f} MB on disk",
            flush=True,
        )

        baseline, _ = run_in_subprocess(run_workload, small_state, baseline_count, activation_count, 1)
        # A large store compacts rarely and at length, so a longer run is needed to average that cost.
        usage, _ = run_in_subprocess(run_workload, large_state, args.waiting, activation_count, 4)
        print(
            f"standard workload with {baseline_count:,} waiting: {baseline.events_per_cpu_s:,.0f}/CPU-s, "
            f"{baseline.peak_mb:.0f} MB\n"
            f"and with {args.waiting:,}: {usage.events_per_cpu_s:,.0f}/CPU-s "
            f"({usage.events_per_cpu_s / baseline.events_per_cpu_s:.0%}), {usage.peak_mb:.0f} MB",
            flush=True,
        )

        _, wall_s = run_in_subprocess(run_until_first_row, large_state)
        print(f"restart, to the first row: {wall_s:.1f} s", flush=True)

        usage, wall_s = run_in_subprocess(expire_activations, large_state, args.waiting)
        print(f"all expiring at once: {wall_s:.0f} s, {usage.peak_mb:.0f} MB", flush=True)

        peaks_mb, _ = run_in_subprocess(measure_disk_growth, Path(directory, "steady"), args.per_deadline)
        print(f"peak disk in each of {_STEADY_DEADLINE_COUNT} deadlines of steady traffic, MB: {peaks_mb}")


if __name__ == "__main__":
    main()
