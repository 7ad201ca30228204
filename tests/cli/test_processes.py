"""Tests of `afterword replay --processes`, and of how a replay's processes exit."""

import gzip
import os
import signal
import subprocess
from random import Random

import pytest

from afterword.transports.lines import CHUNK_BYTES
from tests.support import spans
from tests.support.command import (
    COMMAND,
    build_environment,
    build_file_options,
    get_error_line,
    parse_summary_table,
    run_afterword,
    run_replay,
)
from tests.support.inputs import (
    OtlpRequest,
    build_end,
    build_outcome,
    build_start,
    build_turn,
    build_turn_outcome,
    to_epoch_ms,
    write_files,
)
from tests.support.rows import read_rows, to_multiset
from tests.support.waiting import wait_until

ENTITY_KEYS = [f"{index:02x}" for index in range(40)]

# Each process creates the file `called-<pid>`, blocks until `fail-<pid>` exists, and then raises.
BLOCKING_PROVIDER_SOURCE = """
import asyncio, os, pathlib
from afterword.judge.provider import AccountError

class BlockingProvider:
    model, batch_size = "blocking", 100

    async def judge(self, requests):
        directory = pathlib.Path(__file__).parent
        (directory / f"called-{os.getpid()}").touch()
        while not (directory / f"fail-{os.getpid()}").exists():
            await asyncio.sleep(0.02)
        raise AccountError("the account is closed")
"""


@pytest.fixture
def files(tmp_path):
    """Return input files with 40 activations, each with an outcome."""
    inputs = []
    for key in ENTITY_KEYS:
        inputs += build_start(0, key=key), build_end(0, key=key), build_outcome(9, key=key)
    return write_files(tmp_path, inputs)


def pad_to_three_chunks(path):
    """Add two invalid lines to `path`, and pad its lines so that each of three processes reads a chunk."""
    lines = path.read_text().splitlines()
    lines.insert(len(lines) // 2, "{")
    path.write_text("".join(line.ljust(3 * CHUNK_BYTES // len(lines)) + "\n" for line in [*lines, "{]"]))


def replay_in_processes(files, output_directory, process_count):
    """Replay `files` in `process_count` processes. Return the row multisets, stdout and the report."""
    args = ("--as-of", str(to_epoch_ms(999)), "--processes", str(process_count))
    rows, stdout = run_replay(files, output_directory, *args, deadline_s=99)
    row_multisets = {stream: to_multiset(stream_rows) for stream, stream_rows in rows.items()}
    return row_multisets, stdout, (output_directory / "report.html").read_text()


@pytest.mark.parametrize("process_count", [2, pytest.param(3, marks=pytest.mark.integration)])
@pytest.mark.integration
def test_rows_summary_and_report_are_independent_of_process_count(tmp_path, process_count):
    inputs = [
        *(event for key in ENTITY_KEYS for event in (build_start(0, key=key), build_end(1, key=key))),
        *(build_turn(index, f"t{index}", session_id=f"s{index % 7}") for index in range(40)),
        *(
            OtlpRequest(spans.convert_to_json(spans.encode_request(*spans.build_trace(index + 1))))
            for index in range(40)
        ),
        *(build_outcome(9, label, key=key) for key in ENTITY_KEYS[5:] for label in ("bad", "good")),
        *(build_turn_outcome(60, "good", f"t{index}") for index in range(30, 50)),
    ]
    Random(0).shuffle(inputs)
    files = write_files(tmp_path, inputs)
    for path in files.values():
        pad_to_three_chunks(path)
    files["otlp"].write_bytes(gzip.compress(files["otlp"].read_bytes()))

    expected = replay_in_processes(files, tmp_path / "out", 1)
    assert [stream for stream, rows in expected[0].items() if not rows] == ["judge_errors", "alerts"]
    assert replay_in_processes(files, tmp_path / "out", process_count) == expected


@pytest.mark.integration
def test_standard_input_is_read_once(files, tmp_path):
    file_options = build_file_options(files | {"traces": "/dev/stdin"})
    result = subprocess.run(
        [*COMMAND, "replay", *file_options, "--out", tmp_path / "out", "--processes", "2"],
        input=files["traces"].read_text(),
        env=build_environment(judge_provider="offline"),
        capture_output=True,
        text=True,
    )
    assert parse_summary_table(result.stdout)["Trace events"] == (80, {"in an activation": 80})
    assert len(read_rows(tmp_path / "out")["joined"]) == 40


@pytest.mark.integration
def test_processes_share_one_budget(files, tmp_path, anthropic_server):
    settings = {"judge_provider": "anthropic", "judge_concurrency": 2, "judge_daily_budget_usd": 0.0009}
    rows, stdout = run_replay(files, tmp_path / "out", "--processes", "2", **settings)
    assert len(rows["verdicts"]) == len(anthropic_server.requests) == 8
    assert "share (1/2) of the cap of $0.0009, with 32 pending" in stdout


@pytest.mark.integration
@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [({}, "ANTHROPIC_API_KEY is not set"), ({"judge_concurrency": 1}, "CONCURRENCY must be at least 2")],
)
def test_user_error_is_reported_once(files, tmp_path, settings, expected_error):
    args = ("replay", "--traces", files["traces"], "--out", tmp_path, "--processes", "2")
    assert expected_error in get_error_line(run_afterword(*args, **settings))


@pytest.fixture
def start_blocked_replay(files, tmp_path, monkeypatch):
    """Yield a function that starts a replay, and waits until each of its workers is blocked in the judge.

    The function takes the process count, and returns the parent's `Popen` and the workers' sorted pids.
    """
    (tmp_path / "blocking_provider.py").write_text(BLOCKING_PROVIDER_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command, parents = [*COMMAND, "replay", *build_file_options(files), "--out", tmp_path / "out"], []

    def list_worker_pids():
        return sorted(int(path.name.removeprefix("called-")) for path in tmp_path.glob("called-*"))

    def start_replay(process_count):
        parent = subprocess.Popen(
            [*command, "--processes", str(process_count)],
            env=build_environment(judge_provider="blocking_provider:BlockingProvider"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell's background job ignores SIGINT, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        parents.append(parent)
        wait_until(lambda: len(list_worker_pids()) == process_count)
        return parent, list_worker_pids()

    yield start_replay
    for parent in parents:
        parent.kill()
        parent.wait()


def wait_for_exit(parent, output_directory):
    """Return the exit code of `parent` and its output above INFO. Asserts that `output_directory` is empty.

    Every descendant inherits the pipe, so end-of-file proves that all of them have exited.
    """
    output, _ = parent.communicate()
    assert list(output_directory.iterdir()) == []
    return parent.returncode, [line for line in output.splitlines() if " INFO " not in line]


@pytest.mark.parametrize("worker_index", [pytest.param(0, marks=pytest.mark.integration), 1])
def test_error_in_one_worker_ends_all_and_is_reported(start_blocked_replay, tmp_path, worker_index):
    parent, worker_pids = start_blocked_replay(2)
    (tmp_path / f"fail-{worker_pids[worker_index]}").touch()
    assert wait_for_exit(parent, tmp_path / "out") == (1, ["afterword: the account is closed"])


@pytest.mark.integration
def test_killed_worker_is_reported_with_its_signal(start_blocked_replay, tmp_path):
    parent, worker_pids = start_blocked_replay(3)
    os.kill(worker_pids[0], signal.SIGKILL)
    exit_code, [line] = wait_for_exit(parent, tmp_path / "out")
    assert exit_code == 1
    assert "ended before its work was done (Killed" in line


@pytest.mark.integration
@pytest.mark.parametrize("process_count", [1, 2])
@pytest.mark.parametrize(
    ("send_signal", "signal_number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_interrupted_replay_leaves_no_process_or_file(
    start_blocked_replay, tmp_path, process_count, send_signal, signal_number
):
    parent, _ = start_blocked_replay(process_count)
    send_signal(parent.pid, signal_number)
    expected_line = "afterword: interrupted, so no results were written"
    assert wait_for_exit(parent, tmp_path / "out") == (130, [expected_line])


@pytest.mark.integration
@pytest.mark.parametrize(("process_count", "send_signal"), [(1, os.kill), (2, os.kill), (2, os.killpg)])
def test_killed_replay_leaves_no_process_or_file(start_blocked_replay, tmp_path, process_count, send_signal):
    parent, _ = start_blocked_replay(process_count)
    send_signal(parent.pid, signal.SIGKILL)
    assert wait_for_exit(parent, tmp_path / "out") == (-signal.SIGKILL, [])
