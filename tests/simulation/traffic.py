"""Generates seeded traffic of every input format, and compares a run's rows with those of a replay."""

import asyncio
import json
import re
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from afterword.demo.traffic import SyntheticTraffic
from afterword.judge import TransientError
from afterword.judge.providers.offline import OfflineProvider
from tests.support.inputs import T0, OtlpRequest, build_turn, build_turn_outcome
from tests.support.rows import get_final_aggregates, index_by_row_id
from tests.support.spans import build_trace, convert_to_json, encode_request, format_trace_id

_COMPARED_STREAMS = ("joined", "no_outcome", "orphaned_outcomes", "verdicts", "judge_errors", "failures")
_ANOMALY_RATE = 0.05
_MAX_OUTCOME_DELAY_S = 3 * 3600
_CALL_NUMBER_PATTERN = re.compile(r" Call \d+\.")


@dataclass(frozen=True)
class TimedInput:
    """An input record, and its event time in seconds after `T0`."""

    time_s: float
    record: object


class UnreliableProvider(OfflineProvider):
    """Gives the offline provider's scores after a random latency, and fails while `is_available` is False.

    Each rationale ends with the number of the call, so a verdict that is computed twice has two contents.
    """

    batch_size = 4

    def __init__(self, seed=0):
        self.is_available = True
        self.call_count = 0
        self._random = Random(seed)

    async def judge(self, requests):
        self.call_count += 1
        rationale_end = f' Call {self.call_count}."}}'
        await asyncio.sleep(self._random.expovariate(1))
        if not self.is_available:
            raise TransientError("the provider is unavailable")
        replies = await super().judge(requests)
        return [replace(reply, text=reply.text.removesuffix('"}') + rationale_end) for reply in replies]


def generate_traffic(seed, activation_count, duration_s):
    """Return `TimedInput`s for about `activation_count` activations of each format within `duration_s`.

    They include failures, duplicates, missing and orphaned outcomes, and turns that are not valid.
    """
    random = Random(seed)
    inputs = [
        *_generate_beam_agents_inputs(seed, activation_count, duration_s),
        *_generate_turn_inputs(random, activation_count, duration_s),
        *_generate_otlp_inputs(random, activation_count, duration_s),
    ]
    return sorted(inputs, key=lambda timed_input: timed_input.time_s)


def assert_equivalent_rows(rows, expected_rows):
    """Assert that `rows` equal `expected_rows`, apart from what depends on delivery and timing.

    That is repeated rows, `duplicate` orphans, earlier revisions, alerts and the positions of dead letters.
    """
    for stream in _COMPARED_STREAMS:
        assert _normalize_rows(rows[stream]) == _normalize_rows(expected_rows[stream]), f"{stream} differs"
    windows = get_final_aggregates(rows["aggregates"])
    assert windows == get_final_aggregates(expected_rows["aggregates"]), "aggregates differs"
    assert _get_payload_hashes(rows) == _get_payload_hashes(expected_rows), "dead_letters differs"


def _normalize_rows(rows):
    """Return `rows` by `row_id`, without `duplicate` orphans and the call numbers of `UnreliableProvider`."""
    return {
        row_id: _CALL_NUMBER_PATTERN.sub("", json.dumps(row, sort_keys=True))
        for row_id, row in index_by_row_id(rows).items()
        if row.get("reason") != "duplicate"
    }


def _get_payload_hashes(rows):
    return {dead_letter["payload_sha256"] for dead_letter in rows["dead_letters"]}


def _generate_beam_agents_inputs(seed, activation_count, duration_s):
    """Yield the trace events and outcomes of the demo's traffic."""
    traffic = SyntheticTraffic(activation_count, T0, 1000 * duration_s, anomaly_rate=_ANOMALY_RATE, seed=seed)
    for events, outcomes in traffic.generate_activations():
        yield from (TimedInput((event.start_ms - T0) / 1000, event) for event in events)
        yield from (TimedInput((outcome["event_time_ms"] - T0) / 1000, outcome) for outcome in outcomes)


def _generate_turn_inputs(random, turn_count, duration_s):
    """Yield sessions of one to three turns, with their outcomes."""
    for session_index in range(turn_count // 2):
        time_s, dimensions = random.randrange(duration_s), _choose_dimensions(random)
        for turn_index in range(random.randint(1, 3)):
            time_s += random.randrange(5, 1200)
            turn_id = f"turn-{session_index}-{turn_index}"
            turn = build_turn(time_s, turn_id, session_id=f"session-{session_index}", **dimensions)
            if random.random() < _ANOMALY_RATE:
                turn["error"] = "timeout"
            if random.random() < _ANOMALY_RATE:
                turn["at"] = f"not the time of {turn_id}"
            yield TimedInput(time_s, turn)
            yield from _generate_outcomes(random, turn_id, time_s)


def _generate_otlp_inputs(random, trace_count, duration_s):
    """Yield traces whose spans are split over two export requests, with their outcomes."""
    for trace in range(1, trace_count + 1):
        time_s = random.randrange(duration_s)
        spans = build_trace(trace, time_s, attributes=_choose_dimensions(random))
        split_index = random.randrange(1, len(spans))
        for part in (spans[:split_index], spans[split_index:]):
            yield TimedInput(time_s + 3, OtlpRequest(convert_to_json(encode_request(*part))))
        yield from _generate_outcomes(random, format_trace_id(trace), time_s + 3)


def _choose_dimensions(random):
    return {"release": random.choice(["r41", "r42"]), "slice": random.choice(["billing", "howto"])}


def _generate_outcomes(random, turn_id, time_s):
    """Yield up to two outcomes, of different scenarios, for the activation `turn_id` at `time_s`."""
    for scenario in random.sample(["ticket", "survey"], random.randint(0, 2)):
        outcome_s = time_s + random.randrange(1, _MAX_OUTCOME_DELAY_S)
        label = random.choice(["resolved", "resolved", "reopened", "thumbs_down"])
        yield TimedInput(outcome_s, build_turn_outcome(outcome_s, label, turn_id, scenario))
