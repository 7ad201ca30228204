"""Benchmarks `afterword replay` on each input format, and on skewed traffic."""

from math import ceil
from operator import itemgetter
from pathlib import Path
from tempfile import mkdtemp

from afterword.scoring.sessions import MAX_SESSION_ROWS
from benchmarks.inputs import DEADLINE_S, count_lines
from benchmarks.meter import measure_command

ALL_CHECKS_CONFIG = """
[checks.latency]
max_ms = 8000
[checks.valid_output]
schema = {type = "object", required = ["reply"], properties = {reply = {type = "string"}}}
[checks.claims_backed]
claims = [
    {says = "(has been|I have) refunded", tools = ["issue_refund"]},
    {says = "(has been|I have) cancell?ed", tools = ["cancel_*"]},
]
[redact]
member = 'MEM-\\d{8}'
"""
_SESSION_RUBRIC_CONFIG = """
[rubrics.resolved]
judges = "session"
criteria = "The user got what they came for."
"""
_LONG_TURN_COUNT = 300


def benchmark_traces(inputs, activation_count, directory):
    """Yield the measurement of the standard workload's traffic, in event-time order."""
    files = inputs.write_traces(activation_count)
    yield _measure_trace_replay("`replay`, traces", files, activation_count, directory)


def benchmark_shuffled_traces(inputs, activation_count, directory):
    """Yield the measurement of the standard workload's traffic, in random order."""
    files = inputs.write_shuffled_traces(activation_count)
    yield _measure_trace_replay("`replay`, shuffled traces", files, activation_count, directory)


def benchmark_two_processes(inputs, activation_count, directory):
    """Yield the measurement of a replay on two processes, with its speedup over one process."""
    files = inputs.write_traces(activation_count)

    def measure_processes(process_count):
        run_directory = Path(mkdtemp(dir=directory))
        return _measure_trace_replay(
            "`replay`, two processes", files, activation_count, run_directory, "--processes", process_count
        )

    def measure_speedup():
        serial, parallel = measure_processes(1), measure_processes(2)
        return serial.wall_s / parallel.wall_s, parallel

    # Wall-clock time can't be corrected for the machine's speed, so this is the median of three.
    trials = sorted((measure_speedup() for _ in range(3)), key=itemgetter(0))
    (min_speedup, _), (speedup, measurement), (max_speedup, _) = trials
    measurement.figures["speedup"] = speedup
    measurement.note = f"{speedup:.2f} times the throughput of one ({min_speedup:.2f} to {max_speedup:.2f})"
    yield measurement


def benchmark_turns(inputs, turn_count, directory):
    """Yield the measurement of turns of 2 KB, with redaction and every check."""
    yield _measure_text_replay("`replay`, turns", inputs.write_turns(turn_count), turn_count, directory)


def benchmark_otlp(inputs, trace_count, directory, encoding):
    """Yield the measurement of OTLP traces in `encoding`, with the default config."""
    files = inputs.write_otlp(trace_count, encoding)
    yield _measure_text_replay(f"`replay`, OTLP {encoding}", files, trace_count, directory, config="")


def benchmark_huge_session(inputs, turn_count, directory):
    """Yield the measurement of `turn_count` turns in a single session, with a session rubric."""
    files = inputs.write_turns(turn_count, turns_per_session=turn_count)
    # The session is never idle for long enough to close, so it is judged each time it reaches the limit.
    verdict_count = turn_count + ceil(turn_count / MAX_SESSION_ROWS)
    config = ALL_CHECKS_CONFIG + _SESSION_RUBRIC_CONFIG
    yield _measure_text_replay(
        "One huge session", files, verdict_count, directory, config, session_idle_s=86_400
    )


def benchmark_hot_entity(inputs, activation_count, directory):
    """Yield the measurement of `activation_count` activations under a single entity key."""
    files = inputs.write_hot_entity(activation_count)
    yield _measure_trace_replay("One hot entity", files, activation_count, directory)


def benchmark_long_transcripts(inputs, turn_bytes, directory):
    """Yield the measurement of a fixed number of turns of `turn_bytes` each."""
    files = inputs.write_turns(_LONG_TURN_COUNT, turn_bytes=turn_bytes)
    yield _measure_text_replay(f"{_LONG_TURN_COUNT} long transcripts", files, _LONG_TURN_COUNT, directory)


def benchmark_many_slices(inputs, turn_count, directory):
    """Yield the measurement of `turn_count` turns spread over 1,000 slices."""
    files = inputs.write_turns(turn_count, slice_count=1000)
    yield _measure_text_replay("A thousand slices", files, turn_count, directory)


def measure_replay(case_name, files, directory, expected_counts, *args, config="", **settings):
    """Return the measurement of a replay of `files`, which must write `expected_counts` rows by stream."""
    output_directory, config_file = directory / "out", directory / "afterword.toml"
    config_file.write_text(config)
    input_args = [arg for format_name, path in files.items() for arg in (f"--{format_name}", path)]
    settings = {"judge_provider": "offline", "deadline_s": DEADLINE_S, "config": config_file} | settings
    measurement, _ = measure_command(
        case_name,
        *("replay", *input_args, "--out", output_directory, *args),
        list_state_directories=lambda: output_directory.glob(".replay-*/state-*/rocksdb"),
        **settings,
    )
    expected_counts = expected_counts | {"dead_letters": 0, "judge_errors": 0}
    actual_counts = {stream: count_lines(output_directory / f"{stream}.jsonl") for stream in expected_counts}
    assert actual_counts == expected_counts, f"{case_name}: expected {expected_counts}, got {actual_counts}"
    return measurement


def compute_expected_counts(activation_count, outcome_count):
    """Return the row counts by stream when `outcome_count` of the activations get one outcome each."""
    return {
        "joined": outcome_count,
        "verdicts": outcome_count,
        "no_outcome": activation_count - outcome_count,
    }


def _measure_trace_replay(case_name, files, activation_count, directory, *args):
    """Return the measurement of a replay of traces and outcomes, with its throughput in events."""
    expected_counts = compute_expected_counts(activation_count, count_lines(files["outcomes"]))
    measurement = measure_replay(case_name, files, directory, expected_counts, *args)
    measurement.record_throughput(count_lines(*files.values()))
    return measurement


def _measure_text_replay(case_name, files, verdict_count, directory, config=ALL_CHECKS_CONFIG, **settings):
    """Return the measurement of a replay of inputs with text, with its throughput in verdicts and bytes."""
    measurement = measure_replay(
        case_name, files, directory, {"verdicts": verdict_count}, config=config, **settings
    )
    input_mb, cpu_s = sum(path.stat().st_size for path in files.values()) / 2**20, measurement.cpu_s
    measurement.note = f"{verdict_count / cpu_s:,.0f} verdicts, {input_mb / cpu_s:.1f} MB a CPU-second"
    return measurement
