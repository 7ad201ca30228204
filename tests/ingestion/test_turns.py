"""Tests of decoding turn records."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterword.ingestion.base import DecodeContext
from afterword.ingestion.sanitizer import InvalidMessageError
from afterword.ingestion.turns import decode_turn
from afterword.model.activation import Versions
from afterword.model.envelopes import FileMessage
from afterword.model.limits import MAX_TEXT_LENGTH
from tests.support.inputs import SANITIZER, build_turn, to_epoch_ms

CONTEXT = DecodeContext(
    sanitizer=SANITIZER, agent_id="agent", clock_ms=to_epoch_ms(100), default_release="label"
)


def decode_record(record, attributes=None):
    """Return the activation and the transcript of the turn `record`, in a message with `attributes`."""
    return decode_turn(FileMessage(json.dumps(record).encode(), attributes or {}), CONTEXT)


def decode_activation(record, attributes=None):
    """Return the activation of the turn `record`."""
    return decode_record(record, attributes)[0]


def decode_transcript(record):
    """Return the transcript of the turn `record`."""
    return decode_record(record)[1]


@pytest.mark.parametrize(
    "at",
    [
        "2026-01-01T00:00:01.230Z",
        "2026-01-01t00:00:01.230999999z",
        "2026-01-01 05:30:01.23+05:30",
        1767225601.23,
        "1767225601.230000000",
        1767225601230,
    ],
)
def test_all_timestamp_formats_give_the_same_start_time(at):
    assert decode_activation(build_turn(0) | {"at": at}).started_ms == to_epoch_ms(1.23)


def test_camel_case_equals_snake_case_and_null_equals_absent():
    camel = {
        "turnId": "t",
        "at": to_epoch_ms(0),
        "sessionId": "s",
        "userText": "q",
        "finalText": "a",
        "latencyMs": 7,
    }
    snake = build_turn(0, session_id="s", user_text="q", final_text="a", latency_ms=7.0, tool_calls=["x"])
    assert decode_record(camel | {"toolCalls": ["x"], "toolErrors": None, "slice": None}) == decode_record(
        snake
    )


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (None, "completed"),
        ("", "completed"),
        (False, "completed"),
        (0, "completed"),
        (500, "error"),
        (True, "error"),
        ({"code": 5}, "error"),
    ],
)
def test_error_field_determines_status(error, status):
    assert decode_activation(build_turn(0, error=error)).status == status


def test_dimension_precedence_is_record_then_message_then_subscription():
    attributes = {"release": "message", "slice": "message"}
    activation = decode_activation(
        build_turn(0, release="record", versions={"code": "abc", "tools": None}), attributes
    )
    assert (activation.release, activation.slice, activation.versions) == (
        "record",
        "message",
        Versions(code="abc"),
    )
    assert decode_activation(build_turn(0)).release == "label"


def test_truncated_flag_of_the_producer_is_preserved():
    assert decode_transcript(build_turn(0, truncated=True)).truncated


def test_lone_surrogate_is_replaced_and_the_turn_is_accepted():
    transcript = decode_transcript(build_turn(0, user_text="\ude00 😀 \\ud83d", final_text="Bye \ud83d"))
    assert (transcript.user_text, transcript.final_text) == ("\ufffd 😀 \\ud83d", "Bye \ufffd")


def test_long_text_is_redacted_before_it_is_truncated():
    text = "x " * (MAX_TEXT_LENGTH // 4 - 6) + "someone@example.com " + "y " * MAX_TEXT_LENGTH + "the end"
    transcript = decode_transcript(build_turn(0, final_text=text))
    assert transcript.truncated
    assert "someone" not in transcript.final_text
    assert transcript.final_text.endswith("the end")


@pytest.mark.parametrize(
    ("overrides", "expected_detail"),
    [
        ({"at": "2026-01-01T00:00:00"}, "zone"),
        ({"at": "yesterday"}, "at"),
        ({"at": to_epoch_ms(100) * 1000}, "future"),
        ({"at": None}, "at"),
        ({"turn_id": ""}, "turn_id"),
        ({"turnId": "other"}, "turn_id"),
        ({"tool_calls": [{"name": "x"}]}, "tool_calls"),
        ({"latency_ms": -1}, "latency_ms"),
    ],
)
def test_error_names_the_invalid_field(overrides, expected_detail):
    with pytest.raises(InvalidMessageError, match=expected_detail):
        decode_activation(build_turn(0) | overrides)


@given(
    st.dictionaries(
        st.sampled_from(["turn_id", "at", "error", "versions", "latency_ms", "tool_errors", "session_id"]),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
            lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["code", "x"]), inner),
            max_leaves=3,
        ),
    )
)
def test_arbitrary_json_is_decoded_or_rejected(overrides):
    try:
        assert 0 < decode_activation(build_turn(0) | overrides).started_ms < to_epoch_ms(2 * 86_400)
    except InvalidMessageError as error:
        reason, _ = error.args
        assert reason in ("invalid_json", "invalid_field", "no_identity")
