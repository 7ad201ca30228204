"""Measures capture's overhead on an agent's thread, for turns of 2 KB with two tool calls."""

import json
import os
import socket
import sys
from unittest.mock import patch

import numpy as np

from benchmarks.loopback import create_emulated_service
from benchmarks.meter import measure_command


def benchmark_capture(inputs, turn_count, directory):
    """Yield the results of capturing `turn_count` turns, with the Pub/Sub emulator up and with it down."""
    turn_count = max(2, turn_count)  # At least one for the `with` block and one for the decorators.
    turns_path = inputs.write_turns(turn_count)["turns"]
    with create_emulated_service(directory) as service:
        service.create_subscription("turns")
        topic = service.get_resource_name("topics", "turns")
        yield _measure_agent("Capture", topic, turns_path, flush_timeout_s=60, expected_sent_count=turn_count)
    with socket.socket() as refusing_socket:  # Bound but not listening, so it refuses connections.
        refusing_socket.bind(("127.0.0.1", 0))
        with patch.dict(os.environ, PUBSUB_EMULATOR_HOST=f"127.0.0.1:{refusing_socket.getsockname()[1]}"):
            yield _measure_agent(
                "Capture, Pub/Sub down", topic, turns_path, flush_timeout_s=0, expected_sent_count=0
            )


def _measure_agent(case_name, topic, turns_path, *, flush_timeout_s, expected_sent_count):
    """Run the agent program on `turns_path`, and return its result with the turn latencies as the note."""
    result, stdout = measure_command(
        case_name,
        topic,
        turns_path,
        flush_timeout_s,
        program=[sys.executable, "-m", "benchmarks.programs.agent"],
    )
    report = json.loads(stdout.splitlines()[-1])
    sent_count = report["sent_count"]
    assert sent_count == expected_sent_count, f"expected {expected_sent_count} sent turns, got {sent_count}"
    block_latency, decorator_latency = (
        "{:.0f} µs (p99 {:.0f})".format(*np.percentile(latencies_us, [50, 99]))
        for latencies_us in report["latencies_us"]
    )
    result.note = f"A block takes {block_latency}, decorators {decorator_latency}"
    return result
