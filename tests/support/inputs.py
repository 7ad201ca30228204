"""Builders of trace events, turns and outcomes. Times are in seconds after `T0`."""

import json

from hypothesis import strategies as st

from afterword.clock import now_ms
from afterword.demo.traffic import encode_trace_lines
from afterword.ingestion.identity import derive_trace_id
from afterword.ingestion.sanitizer import AttributeKeys, InputSanitizer
from afterword.ingestion.trace_event_pb2 import TraceEvent
from afterword.redaction import Redactor

T0 = 1_767_225_600_000
SANITIZER = InputSanitizer(AttributeKeys(), Redactor())


def to_epoch_ms(seconds):
    """Return the time `seconds` after `T0`, in epoch milliseconds."""
    return T0 + round(1000 * seconds)


def get_now_s():
    """Return the wall-clock time, in seconds after `T0`."""
    return (now_ms() - T0) / 1000


def build_event(event_type, at, attributes=None, key="aa", span=b"\1" * 8):
    """Return a beam-agents event of the activation whose entity key is the hex `key`."""
    return TraceEvent(
        trace_id=bytes.fromhex(derive_trace_id(key, 0)),
        entity_key=bytes.fromhex(key),
        span_id=span,
        event_type=event_type,
        attributes=attributes,
        start_ms=to_epoch_ms(at),
    )


def build_start(at, kind="start", key="aa", **attributes):
    """Return an `ACTIVATION_START` event. `kind` is `start` or `resume`."""
    return build_event("ACTIVATION_START", at, {"beam_agents.activation.kind": kind, **attributes}, key)


def build_end(at, status="completed", key="aa"):
    """Return an `ACTIVATION_END` event. `status` is `completed` or `suspended`."""
    return build_event("ACTIVATION_END", at, {"beam_agents.activation.status": status}, key)


def build_llm_call(at, tokens=10, billed="true", key="aa"):
    """Return an `LLM_CALL` event with `tokens` input tokens and one output token."""
    usage = {"gen_ai.usage.input_tokens": str(tokens), "gen_ai.usage.output_tokens": "1"}
    return build_event("LLM_CALL", at, {"beam_agents.billed": billed, **usage}, key)


def build_tool_call(at, name, key="aa"):
    """Return a `TOOL_CALL` event for the tool `name`."""
    return build_event("TOOL_CALL", at, {"beam_agents.tool_name": name}, key)


def build_error(at, reason="activation_error", key="aa"):
    """Return an `ERROR` event with `reason`."""
    return build_event("ERROR", at, {"beam_agents.reason": reason}, key)


def build_suspension(at, until, key="aa"):
    """Return a `SUSPENDED` event whose own deadline is `until`."""
    return build_event("SUSPENDED", at, {"beam_agents.deadline_ms": str(to_epoch_ms(until))}, key)


def build_outcome(at, label="good", scenario="s", key="aa", **overrides):
    """Return an outcome that names a beam-agents activation by `key`. `overrides` set further fields."""
    return {
        "entity_key": key,
        "seq": 0,
        "scenario": scenario,
        "label": label,
        "event_time_ms": to_epoch_ms(at),
        **overrides,
    }


def build_turn(at, id="t", **overrides):
    """Return a turn record with a question and an answer. `overrides` set further fields."""
    texts = {"user_text": "Where is my parcel?", "final_text": "It comes on Friday."}
    return {"turn_id": id, "at": to_epoch_ms(at) / 1000, **texts, **overrides}


def build_turn_outcome(at, label="good", id="t", scenario="s"):
    """Return an outcome that names a turn or an OpenTelemetry trace by `id`."""
    return {"turn_id": id, "scenario": scenario, "label": label, "event_time_ms": to_epoch_ms(at)}


class OtlpRequest(bytes):
    """An encoded OTLP export request. `write_files` requires the JSON encoding."""


def get_format_name(record):
    """Return the name of the input format of `record`, which a builder in this module returned."""
    if isinstance(record, dict):
        return "turns" if "at" in record else "outcomes"
    return "otlp" if isinstance(record, OtlpRequest) else "traces"


def get_event_time_s(record):
    """Return the event time of an event, a turn or an outcome."""
    if not isinstance(record, dict):
        return (record.start_ms - T0) / 1000
    return (record.get("event_time_ms", 1000 * record.get("at", 0)) - T0) / 1000


def encode_input(record):
    """Return `record` as the data of a message."""
    if isinstance(record, dict):
        return json.dumps(record).encode()
    return bytes(record) if isinstance(record, bytes) else record.SerializeToString()


def group_by_format(inputs):
    """Return the message data of `inputs` by format name. `traces` and `outcomes` are always present."""
    payloads = {"traces": [], "outcomes": []}
    for record in inputs:
        payloads.setdefault(get_format_name(record), []).append(encode_input(record))
    return payloads


def write_files(directory, inputs):
    """Write `inputs` to one file for each format in `directory`, and return the paths by format name."""
    lines = {"traces": [], "outcomes": []}
    for record in inputs:
        if (format_name := get_format_name(record)) == "traces":
            lines[format_name] += encode_trace_lines([record])
        else:
            lines.setdefault(format_name, []).append(encode_input(record) + b"\n")
    for format_name in lines:
        (directory / f"{format_name}.jsonl").write_bytes(b"".join(lines[format_name]))
    return {format_name: directory / f"{format_name}.jsonl" for format_name in lines}


def generate_input_sequences(keys, max_size):
    """Return a strategy for arbitrary inputs on `keys`, dense enough to collide with a 100 s deadline."""
    at, key = st.integers(0, 40).map(lambda step: 10 * step), st.sampled_from(keys)
    record = st.one_of(
        st.builds(build_start, at, st.sampled_from(["start", "start", "start", "resume"]), key),
        st.builds(build_end, at, st.sampled_from(["completed", "suspended"]), key),
        st.builds(build_llm_call, at, st.integers(1, 3), st.sampled_from(["true", "false"]), key),
        st.builds(
            build_error, at, st.sampled_from(["activation_error", "hitl_timeout", "orphaned_result"]), key
        ),
        st.builds(build_suspension, at, at, key),
        st.builds(build_outcome, at, st.sampled_from(["good", "bad"]), st.sampled_from("st"), key),
        st.builds(build_outcome, at, key=key, activation_time_ms=at.map(to_epoch_ms)),
        st.builds(build_turn, at, key, error=st.sampled_from([None, "timeout"])),
        st.builds(build_turn_outcome, at, st.sampled_from(["good", "thumbs_down"]), key),
    )
    return st.lists(record, min_size=max_size // 3, max_size=max_size)
