"""A stub agent that captures the turns in a file, and prints its sent count and its latencies as JSON."""

import json
import logging
import sys
import time
from itertools import cycle
from pathlib import Path

from afterword.capture import Capture, tool

_SIMULATED_MODEL_LATENCY_S = 0.0005


def main(topic, turns_path, flush_timeout_s):
    """Publish the turns in `turns_path` to `topic`, alternating between a `with` block and the decorators."""
    logging.getLogger("afterword.capture").setLevel(logging.CRITICAL)
    capture, look_up = Capture(topic=topic, release="r1"), tool(lambda: None)

    def answer_with_block(question, session_id):
        with capture.turn(question, session_id=session_id) as turn:
            turn.tool_call("look_up", failed=False)
            turn.tool_call("look_up", failed=False)
            turn.final_text = record["final_text"]

    @capture.agent
    def answer_with_decorators(question, session_id):
        look_up()
        look_up()
        return record["final_text"]

    latencies_us = {answer_with_block: [], answer_with_decorators: []}
    with Path(turns_path).open() as lines:
        for record, answer_question in zip(map(json.loads, lines), cycle(latencies_us)):
            started_ns = time.perf_counter_ns()  # Wall-clock time, which includes waiting for the GIL.
            answer_question(record["user_text"], record["session_id"])
            latencies_us[answer_question].append((time.perf_counter_ns() - started_ns) / 1000)
            time.sleep(_SIMULATED_MODEL_LATENCY_S)
    capture.close(float(flush_timeout_s))
    print(json.dumps({"sent_count": capture.counts.sent, "latencies_us": list(latencies_us.values())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
