"""Tests of the ids that must stay equal to those of beam-agents and of earlier releases."""

import json

import pytest

from afterword.ingestion.identity import compute_transcript_id, derive_trace_id
from tests.support.inputs import OtlpRequest, build_turn
from tests.support.joining import JoinHarness
from tests.support.spans import build_trace, encode_request

# Verdict ids and stored transcripts depend on these digests, which the release with state format 1 computed.
RELEASED_DIGESTS = {
    "no tool_errors": (build_turn(0), 0xE4D76373E0D3F2F3),
    "empty tool_errors": (build_turn(0, tool_calls=["a"], tool_errors=[]), 0xC2EF3BDF102416F2),
    "tool_errors": (build_turn(0, tool_calls=["a", "b"], tool_errors=["b"]), 0x241C0DA17037DF52),
    "versions": (build_turn(0, versions={"code": "abc", "model": "m"}), 0xF3C34B17EA4D6D39),
    "UUID turn_id": (build_turn(0, "00000000-0000-0000-0000-000000ABCDEF"), 0x41497E72AE53F283),
    "remaining turn fields": (
        build_turn(
            0,
            session_id="s",
            release="r",
            slice="l",
            latency_ms=7,
            error="timeout",
            truncated=True,
            input_tokens=3,
            output_tokens=2,
            llm_calls=1,
        ),
        0xD1A2279D4DB96238,
    ),
    "OTLP": (OtlpRequest(encode_request(*build_trace())), 0x16F86F15718C9FBF),
    "OTLP with dimensions and versions": (
        OtlpRequest(
            encode_request(
                *build_trace(attributes={"session_id": "s"}),
                resource={"service.version": "1.2", "release": "r"},
            )
        ),
        0xA879C1355C7D2982,
    ),
    "incomplete OTLP": (OtlpRequest(encode_request(*build_trace()[:-1])), 0xC51942EDCEB5817C),
}


def test_derived_trace_ids_equal_those_of_beam_agents(recorded):
    vectors = json.loads((recorded / "trace_id_vectors.json").read_text())["vectors"]
    assert vectors
    for vector in vectors:
        assert derive_trace_id(vector["entity_key"], vector["seq"]) == vector["trace_id"]


@pytest.mark.parametrize(("record", "digest"), RELEASED_DIGESTS.values(), ids=RELEASED_DIGESTS)
def test_transcript_id_equals_the_released_digest(database, record, digest):
    [context] = JoinHarness(database).send([record]).advance(1000).completed
    assert compute_transcript_id(context.activation, context.transcript) == digest
    assert context.activation.transcript_id == digest
