"""Tests of the built-in checks."""

import pytest

from afterword.model.activation import Activation, EvaluationContext
from afterword.model.transcript import build_transcript, truncate_text
from afterword.scoring import checks
from afterword.scoring.checks import Claim

TRUNCATED_JSON = truncate_text('{"answer": "' + "x" * 60_000 + '"}')
LATENCY_CHECK = checks.LatencyCheck(100)
VALID_OUTPUT_CHECK = checks.ValidOutputCheck({"type": "object", "required": ["answer"]})
CLAIMS_CHECK = checks.ClaimsBackedCheck(
    [Claim("been refunded", ["refund_*"]), Claim("cancell?ed", ["cancel", "void"])]
)


def build_context(status="completed", **transcript_fields):
    """Return the context of a turn with `status`, and by default a short question and answer."""
    activation = Activation(
        record_type="turn",
        agent_id="agent",
        trace_id="t",
        started_ms=1,
        release="r",
        slice="all",
        status=status,
    )
    transcript = build_transcript(**{"user_text": "Hi", "final_text": "Hello"} | transcript_fields)
    return EvaluationContext(activation=activation, event_time_ms=1, transcript=transcript)


@pytest.mark.parametrize(
    ("check", "overrides", "expected_result"),
    [
        (checks.check_no_error, {}, True),
        *(
            (checks.check_no_error, {"status": status}, False)
            for status in ("error", "incomplete", "unknown")
        ),
        (checks.check_tools_ok, {"tool_calls": ("a",), "tool_errors": ()}, True),
        (checks.check_tools_ok, {"tool_calls": ("a",), "tool_errors": ("a",)}, False),
        (checks.check_tools_ok, {"tool_calls": ("a",)}, None),
        (checks.check_tools_ok, {"tool_errors": ()}, None),
        (LATENCY_CHECK, {"latency_ms": 100}, True),
        (LATENCY_CHECK, {"latency_ms": 101}, False),
        (LATENCY_CHECK, {}, None),
        (LATENCY_CHECK, {"latency_ms": 5, "status": "incomplete"}, None),
        (VALID_OUTPUT_CHECK, {"final_text": '{"answer": 1}'}, True),
        (VALID_OUTPUT_CHECK, {"final_text": '{"other": 1}'}, False),
        (VALID_OUTPUT_CHECK, {"final_text": '```json\n{"answer": 1}\n```'}, False),
        (VALID_OUTPUT_CHECK, {"final_text": "[" * 5000}, False),
        (VALID_OUTPUT_CHECK, {"final_text": ""}, False),
        (VALID_OUTPUT_CHECK, {"final_text": "", "user_text": ""}, None),
        (VALID_OUTPUT_CHECK, {"final_text": "", "status": "error"}, None),
        (VALID_OUTPUT_CHECK, {"final_text": '{"answer": […] 1', "truncated": True}, None),
        (VALID_OUTPUT_CHECK, {"final_text": TRUNCATED_JSON, "truncated": True}, None),
        (
            VALID_OUTPUT_CHECK,
            {"final_text": TRUNCATED_JSON, "user_text": TRUNCATED_JSON, "truncated": True},
            None,
        ),
        (VALID_OUTPUT_CHECK, {"final_text": '{"answer": ', "truncated": True}, None),
        (
            VALID_OUTPUT_CHECK,
            {"final_text": "No JSON", "user_text": TRUNCATED_JSON, "truncated": True},
            False,
        ),
        (CLAIMS_CHECK, {}, None),
        (CLAIMS_CHECK, {"final_text": "It has BEEN REFUNDED", "tool_calls": ("refund_card",)}, True),
        (CLAIMS_CHECK, {"final_text": "It has been refunded", "tool_calls": ("look_up",)}, False),
        (CLAIMS_CHECK, {"final_text": "Canceled, and it has been refunded", "tool_calls": ("void",)}, False),
    ],
)
def test_check_passes_fails_or_does_not_apply(check, overrides, expected_result):
    assert check(build_context(**overrides)) is expected_result


@pytest.mark.parametrize("says", ["I've paid", "I\u2019ve\xa0paid"])
@pytest.mark.parametrize("text", ["I've paid", "I\u2019ve\u202fpaid"])
def test_claim_matches_typographic_apostrophes_and_spaces(says, text):
    assert checks.ClaimsBackedCheck([Claim(says, ["pay"])])(build_context(final_text=text)) is False


@pytest.mark.parametrize("claim", [Claim("", ["pay"]), Claim("paid", []), Claim("paid", [""])])
def test_empty_claim_is_rejected(claim):
    with pytest.raises(ValueError, match="empty"):
        checks.ClaimsBackedCheck([claim])
