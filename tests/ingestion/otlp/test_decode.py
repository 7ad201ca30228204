"""Tests of decoding export requests: encodings, redaction, limits and invalid input."""

import gzip
import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.ingestion.otlp.conventions import SpanKind
from afterword.ingestion.otlp.spans import Span
from afterword.ingestion.sanitizer import AttributeKeys, InvalidMessageError
from afterword.model.limits import MAX_DECOMPRESSED_BYTES, MAX_REQUEST_BYTES, MAX_REQUEST_SPANS
from tests.support.inputs import to_epoch_ms
from tests.support.spans import (
    DECODE_TIME_S,
    assemble_spans,
    build_agent_span,
    build_model_span,
    build_span,
    build_tool_span,
    build_trace,
    convert_to_json,
    decode_and_assemble,
    decode_message,
    decode_trace,
    encode_request,
    format_trace_id,
)

REQUEST = encode_request(
    *build_trace(), build_tool_span(9, 1, error="down", flags=0x300), resource={"release": "r1"}
)
ENCODED_REQUESTS = {
    "gzip": gzip.compress(REQUEST),
    "hex ids": convert_to_json(REQUEST, use_integers_for_enums=True),
    "base64 ids": convert_to_json(REQUEST, hex_ids=False),
    "snake_case": convert_to_json(REQUEST, preserving_proto_field_name=True),
    "gzipped JSON": gzip.compress(convert_to_json(REQUEST)),
    "an array, with a BOM": b"\xef\xbb\xbf\n[" + convert_to_json(REQUEST) + b", {}]",
    "numbers": json.dumps(
        json.loads(
            convert_to_json(REQUEST),
            object_hook=lambda fields: {
                key: int(value) if key.endswith(("Nano", "intValue")) else value
                for key, value in fields.items()
            },
        )
    ).encode(),
}


@pytest.mark.parametrize("data", ENCODED_REQUESTS.values(), ids=ENCODED_REQUESTS)
def test_every_encoding_decodes_to_same_spans(data):
    assert decode_message(data) == decode_message(REQUEST)


def test_protobuf_with_json_prefix_is_parsed_as_protobuf():
    requests = (encode_request(build_span(1, name="x" * length)) for length in range(100))
    assert decode_trace(next(data for data in requests if data.startswith(b"\n{")))


def test_request_may_contain_many_traces_or_none():
    assert list(decode_message(encode_request(build_span(1, trace=0xAB), build_span(1))).spans_by_trace) == [
        format_trace_id(0xAB),
        format_trace_id(),
    ]
    assert decode_message(b"").spans_by_trace == decode_message(b"{}").spans_by_trace == {}


def test_judge_spans_are_counted_and_dropped():
    decoded = decode_message(
        encode_request(*build_trace(trace=2), resource={"afterword.agent_id": "a"}) + REQUEST
    )
    assert (decoded.judge_span_count, list(decoded.spans_by_trace)) == (4, [format_trace_id()])


def test_dimensions_are_read_from_configured_keys():
    data = encode_request(build_agent_span(1, attributes={"s": "1", "r": "2", "l": "3", "release": "no"}))
    activation = assemble_spans(
        decode_message(data, keys=AttributeKeys("s", "r", "l")).spans_by_trace[format_trace_id()]
    ).activation
    assert (activation.session_id, activation.release, activation.slice) == ("1", "2", "3")


def test_span_encoding_is_positional_with_integer_kind():
    [span] = decode_trace(encode_request(build_tool_span(2, 1), resource={"release": "r"}))
    fields = [
        to_epoch_ms(0),
        0,
        to_epoch_ms(1),
        (2).to_bytes(8),
        (1).to_bytes(8),
        False,
        ["default", "", "r"],
        4,
        "lookup",
    ]
    encoded = msgspec.msgpack.encode(fields)
    assert msgspec.msgpack.decode(encoded, type=Span) == span
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(span))[7:9] == [4, "lookup"]
    assert {kind.name: kind.value for kind in SpanKind} == {
        "OTHER": 0,
        "AGENT": 1,
        "CHAIN": 2,
        "MODEL": 3,
        "TOOL": 4,
        "AUXILIARY": 5,
    }


def test_decoded_spans_contain_no_unredacted_text():
    email = "jo@example.com"
    keys = (
        "session_id",
        "release",
        "slice",
        "service.version",
        "gen_ai.agent.version",
        "gen_ai.request.model",
    )
    attributes = dict.fromkeys((*keys, "error.type", "gen_ai.tool.call.id"), email)
    data = encode_request(
        build_span(1, name=email, error=email),
        build_agent_span(2, 1, 0, 1, attributes, question=email, answer=email, error=email),
        build_model_span(3, 2, 0, 1, attributes, question=email, answer=email, requests=[email]),
        build_tool_span(4, 2, 0, 1, attributes, name="x" * 190 + " " + email, error=email),
        resource=attributes,
    )
    assert b"jo@" not in msgspec.msgpack.encode(decode_message(data, attributes))


def test_session_ids_with_personal_data_stay_distinct():
    session_ids = {
        decode_and_assemble(
            build_agent_span(1, attributes={"session.id": f"{name}@example.com"})
        ).activation.session_id
        for name in "ab"
    }
    assert len(session_ids) == 2


@pytest.mark.parametrize(
    ("field", "value", "detail"),
    [
        ("traceId", "0" * 32, "trace_id"),
        ("traceId", "z" * 32, "trace_id"),
        ("spanId", 7, "span_id"),
        ("parentSpanId", "!", "parent_span_id"),
        ("startTimeUnixNano", None, "missing"),
        ("startTimeUnixNano", -1, "missing"),
        ("startTimeUnixNano", 1_767_225_600_000, "nanoseconds"),
        ("endTimeUnixNano", 10**40, "future"),
    ],
)
def test_invalid_span_does_not_affect_other_spans(field, value, detail):
    document = json.loads(convert_to_json(REQUEST))
    document["resourceSpans"][0]["scopeSpans"][0]["spans"][0][field] = value
    decoded = decode_message(json.dumps(document).encode())
    [(reason, actual_detail)] = decoded.span_errors
    assert (reason, detail in actual_detail, len(decoded.spans_by_trace[format_trace_id()])) == (
        "invalid_field",
        True,
        4,
    )


def test_span_may_end_up_to_one_day_in_future():
    decoded = decode_message(
        encode_request(build_span(1, end=DECODE_TIME_S + 86_400), build_span(2, end=DECODE_TIME_S + 86_401))
    )
    assert len(decoded.spans_by_trace[format_trace_id()]) == len(decoded.span_errors) == 1


INVALID_MESSAGE_CASES = [
    (lambda: b"secret", "invalid_protobuf"),
    (lambda: REQUEST[:-3], "invalid_protobuf"),
    (lambda: b'{"secret": ', "invalid_json"),
    (lambda: b'{"secret": "\xff"}', "invalid_json"),
    (lambda: b"[" * 100_000, "invalid_json"),
    (lambda: b'{"resourceLogs": ["secret"]}', "not_traces"),
    (lambda: b'{"resourceSpans": "secret"}', "invalid_field"),
    (lambda: gzip.compress(REQUEST)[:-9], "invalid_gzip"),
    (lambda: bytes(MAX_REQUEST_BYTES + 1), "too_large"),
    (lambda: gzip.compress(bytes(MAX_DECOMPRESSED_BYTES + 1), 1), "too_large"),
    (lambda: encode_request(*[{}] * (MAX_REQUEST_SPANS + 1)), "too_large"),
]


@pytest.mark.parametrize(
    ("build_data", "reason"), INVALID_MESSAGE_CASES, ids=range(len(INVALID_MESSAGE_CASES))
)
def test_invalid_message_error_has_reason_and_quotes_no_input(build_data, reason):
    with pytest.raises(InvalidMessageError) as raised:
        decode_message(build_data())
    assert raised.value.args[0] == reason
    assert "secret" not in raised.value.args[1]


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_excess_of_empty_spans_is_rejected_before_parsing(encoding, monkeypatch):
    monkeypatch.delattr("afterword.ingestion.otlp.request.parse_request")
    if encoding == "json":
        data = b'{"resourceSpans": [{"scopeSpans": [{"spans": [' + b"{}," * 1_000_000 + b"{}]}]}]}"
    else:
        data = encode_request(*[{}] * 1000) * 600
    with pytest.raises(InvalidMessageError, match="too_large"):
        decode_message(gzip.compress(data, 1))


def test_large_request_of_valid_spans_is_decoded():
    data = encode_request(*(build_model_span(span_id, question="{" * 2000) for span_id in range(1, 1001)))
    assert len(decode_trace(data)) == 1000


@pytest.mark.parametrize("signal", ["logs", "metrics"])
def test_non_trace_signal_is_named_in_error(signal):
    with pytest.raises(InvalidMessageError, match=f"not_traces.*{signal}"):
        decode_message(REQUEST, {"ce-type": f"org.opentelemetry.otlp.{signal}.v1"})


def iterate_json_positions(value):
    """Yield `(container, key)` for every value nested in the JSON `value`."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_json_positions(value[key])


def decode_or_reject(data):
    """Decode, assemble and serialize `data`, letting any exception but `InvalidMessageError` propagate."""
    with suppress(InvalidMessageError):
        msgspec.msgpack.encode(
            [(spans, assemble_spans(spans)) for spans in decode_message(data).spans_by_trace.values()]
        )


def test_any_value_at_any_json_position_is_decoded_or_rejected():
    deeply_nested = {}
    for _ in range(100):
        deeply_nested = {"arrayValue": {"values": [deeply_nested]}}
    unusual_values = [
        None,
        True,
        -1,
        10**400,
        1e300,
        float("nan"),
        "",
        "\ud800",
        "9" * 5000,
        [[1]],
        [1] * 16,
        {"a": 1},
        deeply_nested,
    ]
    span = build_model_span(
        2,
        1,
        attributes={"session_id": [{"a": 1.5}, True]},
        question="Q",
        tokens=(1, 1),
        error="e",
        flags=1,
        events=[("exception", {"a": 1})],
    )
    document = json.loads(convert_to_json(encode_request(span, resource={"release": "r"})))
    for container, key in list(iterate_json_positions(document)):
        original = container[key]
        for container[key] in unusual_values:
            decode_or_reject(json.dumps(document).encode())
        container[key] = original


@given(
    st.sampled_from([REQUEST, ENCODED_REQUESTS["gzip"], ENCODED_REQUESTS["hex ids"]]),
    st.randoms(use_true_random=False),
)
def test_corrupted_bytes_are_decoded_or_rejected(data, random):
    corrupted = bytearray(data)
    corrupted[random.randrange(len(data))] = random.randrange(256)
    decode_or_reject(bytes(corrupted))
