"""Tests of decoding beam-agents trace events and outcomes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.ingestion.base import DecodeContext
from afterword.ingestion.beam_agents.decode import create_event_decoder
from afterword.ingestion.identity import derive_trace_id
from afterword.ingestion.outcomes import decode_outcome
from afterword.ingestion.sanitizer import InvalidMessageError
from afterword.ingestion.trace_event_pb2 import TraceEvent
from afterword.model.envelopes import FileMessage
from afterword.model.events import EventKind
from tests.support.inputs import (
    SANITIZER,
    build_event,
    build_llm_call,
    build_outcome,
    build_start,
    build_suspension,
    to_epoch_ms,
)

CONTEXT = DecodeContext(
    sanitizer=SANITIZER, agent_id="agent", clock_ms=to_epoch_ms(0), default_release="subscription"
)


def decode_event(data, attributes=None):
    """Return the event in a message with `data` and `attributes`."""
    return create_event_decoder(CONTEXT)(FileMessage(data, attributes or {}))[2]


def decode_outcome_data(data):
    """Return the `trace_id` and the outcome in a message with `data`."""
    return decode_outcome(data, CONTEXT)


@pytest.mark.parametrize(
    ("event_attributes", "message_attributes", "release"),
    [
        ({"release": "event"}, {"release": "message"}, "event"),
        ({}, {"release": "message"}, "message"),
        ({}, {}, "subscription"),
    ],
)
def test_release_precedence_is_event_then_message_then_subscription(
    event_attributes, message_attributes, release
):
    assert (
        decode_event(
            build_start(0, **event_attributes).SerializeToString(), message_attributes
        ).metadata.release
        == release
    )


def test_unknown_types_and_fields_are_tolerated():
    assert decode_event(build_event(99, 0).SerializeToString() + b"\xa0\x06\x01").kind is EventKind.OTHER


def test_event_equality_ignores_the_encoded_order_of_attributes():
    first, second = (TraceEvent(attributes={name: "x"}).SerializeToString() for name in "ab")
    head = build_llm_call(0).SerializeToString()
    assert (
        decode_event(head + first + second)
        == decode_event(head + second + first)
        != decode_event(head + first)
    )


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\xff\xff", "invalid_protobuf"),
        (b"", "invalid_field"),
        (build_start(1e12).SerializeToString(), "invalid_field"),
        (build_start(2 * 86_400).SerializeToString(), "invalid_field"),
        (build_suspension(0, until=1e9).SerializeToString(), "invalid_field"),
        (build_start(0, key="aa" * 1025).SerializeToString(), "invalid_field"),
        (build_llm_call(0, "many").SerializeToString(), "invalid_field"),
        (build_llm_call(0, -1).SerializeToString(), "invalid_field"),
        (build_llm_call(0, 10**30).SerializeToString(), "invalid_field"),
        (bytes(2 << 20), "too_large"),
    ],
    ids=range(10),
)
def test_invalid_event_is_rejected_with_a_reason(data, reason):
    with pytest.raises(InvalidMessageError) as raised:
        decode_event(data)
    assert raised.value.reason == reason


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"{secret", "invalid_json"),
        (b'{"x": ' + b"[" * 100_000, "invalid_json"),
        (b'{"label": "\xff"}', "invalid_json"),
        (b'["secret"]', "invalid_field"),
        (build_outcome(0, event_time_ms="secret"), "invalid_field"),
        (build_outcome(0, event_time_ms=1_767_225_600_000_000), "invalid_field"),
        (build_outcome(0, event_time_ms=1_767_225_600), "invalid_field"),
        (build_outcome(0, label="secret" * 100), "invalid_field"),
        (build_outcome(0, key="secret"), "invalid_field"),
        (build_outcome(0, seq=None), "no_identity"),
    ],
    ids=range(10),
)
def test_invalid_outcome_is_rejected_with_a_reason_that_omits_its_data(data, reason):
    with pytest.raises(InvalidMessageError) as raised:
        decode_outcome_data(data if isinstance(data, bytes) else json.dumps(data).encode())
    assert raised.value.reason == reason
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "overrides",
    [{"seq": "0"}, {"seq": 0.0}, {"entity_key": "AA"}, {"note": {"any": []}}, {"scenario": " s "}],
)
def test_equivalent_encodings_give_the_same_outcome(overrides):
    assert decode_outcome_data(json.dumps(build_outcome(0) | overrides).encode()) == decode_outcome_data(
        json.dumps(build_outcome(0)).encode()
    )


@pytest.mark.parametrize(
    "zero_values",
    [{"trace_id": "", "activation_time_ms": 0}, {"entity_key": "", "trace_id": derive_trace_id("aa", 0)}],
)
def test_outcome_field_with_a_zero_value_counts_as_absent(zero_values):
    assert decode_outcome_data(json.dumps(build_outcome(0) | zero_values).encode())[0] == derive_trace_id(
        "aa", 0
    )


@pytest.mark.parametrize("id_field", ["turn_id", "turnId", "trace_id", "traceId"])
@pytest.mark.parametrize("time_field", ["event_time_ms", "eventTimeMs"])
@pytest.mark.parametrize("id", [7, "7"])
def test_outcome_accepts_camel_case_fields_and_numeric_ids(id_field, time_field, id):
    trace_id, outcome = decode_outcome_data(
        json.dumps({"scenario": "s", "label": "l", id_field: id, time_field: to_epoch_ms(0)}).encode()
    )
    assert (trace_id, outcome.event_time_ms) == ("7", to_epoch_ms(0))


@given(st.data())
def test_corrupted_message_is_decoded_or_rejected(data):
    for decode, valid_data in (
        (decode_event, build_llm_call(0).SerializeToString()),
        (decode_outcome_data, json.dumps(build_outcome(0)).encode()),
    ):
        offset = data.draw(st.integers(0, len(valid_data)))
        try:
            result = decode(valid_data[:offset] + data.draw(st.binary(max_size=4)) + valid_data[offset + 1 :])
        except InvalidMessageError as error:
            result = error.detail
        assert result
