"""Generates seeded input files in each format, all of which span the same six hours."""

import json
from datetime import UTC, datetime
from itertools import batched, chain
from random import Random

import orjson

from afterword.demo.traffic import SyntheticTraffic, encode_trace_lines
from afterword.ingestion.identity import derive_trace_id
from tests.support import spans
from tests.support.inputs import T0

STANDARD_ACTIVATION_COUNT = 200_000
DEADLINE_S = 2 * 3600

_DURATION_S = 6 * 3600
_TURN_BYTES = 2000
_TRACES_PER_REQUEST = 100
_SENTENCES = (
    "My order {number:09} was due on 2026-03-{day:02} and it still has not arrived.",
    "The invoice shows ${day}.{day:02} for shipping, though the page said that it was free.",
    "Could you look at booking R{number:X} again, and tell me what the options are?",
    "The parcel left the depot at {day}:30 and should be with you within two working days.",
    "I understand that this is frustrating, and I have checked the account once more.",
    "A replacement can be sent to the same address, or you can pick it up in a shop.",
)
_PERSONAL_DATA_SENTENCES = (
    "Write to customer{number}@example.com please.",
    "You can call me on +44 20 7946 09{day:02}.",
)


class InputGenerator:
    """Writes synthetic inputs to `directory`. Each `write_` method returns their paths by format name."""

    def __init__(self, directory, seed):
        self.directory, self.seed = directory, seed

    def create_traffic(self, activation_count):
        """Return the standard workload's traffic: six events an activation, and an outcome for 90%."""
        return SyntheticTraffic(activation_count, T0, 1000 * _DURATION_S, seed=self.seed)

    def write_traces(self, activation_count):
        """Write the standard workload's traffic. The files are reused, since they are slow to generate."""
        files = {name: self.directory / f"{name}-{activation_count}.jsonl" for name in ("traces", "outcomes")}
        if not files["traces"].exists():
            self.create_traffic(activation_count).write_files(files["traces"], files["outcomes"])
        return files

    def write_shuffled_traces(self, activation_count):
        """Write the lines of `write_traces` in random order."""
        files = {}
        for format_name, path in self.write_traces(activation_count).items():
            lines = path.read_bytes().splitlines(keepends=True)
            Random(self.seed).shuffle(lines)
            files |= self._write_file(format_name, lines)
        return files

    def write_hot_entity(self, activation_count):
        """Write the standard workload's traffic under a single entity key, which is also its session id."""
        key, trace_lines, outcome_lines = Random(self.seed).randbytes(16), [], []
        activations = self.create_traffic(activation_count).generate_activations()
        for seq, (events, outcomes) in enumerate(activations):
            trace_id = bytes.fromhex(derive_trace_id(key.hex(), seq))
            for event in events:
                event.entity_key, event.seq, event.trace_id = key, seq, trace_id
            events[0].attributes["session_id"] = key.hex()
            trace_lines += encode_trace_lines(events)
            identity = {"entity_key": key.hex(), "seq": seq}
            outcome_lines += [_encode_line(outcome | identity) for outcome in outcomes]
        return self._write_file("traces", trace_lines) | self._write_file("outcomes", outcome_lines)

    def write_turns(self, turn_count, *, turns_per_session=3, slice_count=3, turn_bytes=_TURN_BYTES):
        """Write `turn_count` turn records of about `turn_bytes` each. About 5% of them fail a check."""
        random = Random(self.seed)

        def generate_turn(index):
            question, answer = _generate_exchange(random, turn_bytes)
            has_refund = random.random() < 0.3
            return {
                "turn_id": f"t-{random.getrandbits(64):016x}",
                "session_id": f"s-{index // turns_per_session}",
                "release": random.choice(["r41", "r42"]),
                "slice": f"slice-{random.randrange(slice_count)}",
                "user_text": question,
                "final_text": json.dumps({"reply": answer + " It has been refunded." * has_refund}),
                "tool_calls": ["look_up_order", "track_parcel", *["issue_refund"] * has_refund],
                "tool_errors": ["track_parcel"] * (random.random() < 0.03),
                "latency_ms": round(random.expovariate(1 / 2000)),
                "at": datetime.fromtimestamp(T0 / 1000 + index * _DURATION_S / turn_count, UTC),
                "versions": {"code": "9c1e07b", "instruction": "v12", "model": "large", "tools": "v3"},
            }

        return self._write_file("turns", (_encode_line(generate_turn(index)) for index in range(turn_count)))

    def write_otlp(self, trace_count, encoding):
        """Write `trace_count` traces of four spans with a turn's text, in `encoding` (protobuf or JSON)."""
        random = Random(self.seed)
        traces = (
            spans.build_trace(
                random.getrandbits(128), index * _DURATION_S / trace_count, *_generate_exchange(random)
            )
            for index in range(trace_count)
        )
        requests = (
            spans.encode_request(*chain.from_iterable(batch))
            for batch in batched(traces, _TRACES_PER_REQUEST)
        )
        if encoding == "JSON":
            return self._write_file("otlp", (spans.convert_to_json(request) + b"\n" for request in requests))
        return self._write_file("otlp", requests)  # Concatenated protobuf requests parse as one.

    def _write_file(self, format_name, chunks):
        """Write `chunks` to the file named `format_name`, and return `{format_name: path}`."""
        path = self.directory / format_name
        with path.open("wb") as file:
            file.writelines(chunks)
        return {format_name: path}


def count_lines(*paths):
    """Return the total number of lines in the files at `paths`."""
    line_count = 0
    for path in paths:
        with path.open("rb") as lines:
            line_count += sum(1 for _ in lines)
    return line_count


def _generate_exchange(random, turn_bytes=_TURN_BYTES):
    """Return a question and an answer for a turn of about `turn_bytes`. 20% contain personal data."""

    def generate_text(sentence_count, extra_sentences=()):
        templates = [*random.choices(_SENTENCES, k=sentence_count), *extra_sentences]
        return " ".join(
            template.format(number=random.randrange(10**9), day=random.randint(1, 23))
            for template in templates
        )

    personal_data = [random.choice(_PERSONAL_DATA_SENTENCES)] * (random.random() < 0.2)
    return generate_text(turn_bytes // 220, personal_data), generate_text(turn_bytes // 150)


def _encode_line(record):
    """Return `record` as a line of JSON."""
    return orjson.dumps(record) + b"\n"
