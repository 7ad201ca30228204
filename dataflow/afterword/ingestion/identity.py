"""The ids of an activation: the `trace_id` that outcomes match, and the digest that detects a redelivery."""

import re
from hashlib import sha1
from typing import Final
from uuid import UUID

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from afterword.model.activation import Activation, Versions
from afterword.model.transcript import Transcript

_NAMESPACE: Final = UUID("b1d7c4e2-93a6-5f08-8c31-7e5a9d0f2b46").bytes
_UUID_VARIANT_DIGITS: Final = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
_HEX_ID: Final = re.compile(r"[0-9a-f]{32}")
_encode: Final = msgspec.msgpack.Encoder().encode


def derive_trace_id(entity_key: str, seq: int) -> str:
    """Return, in hex, the UUIDv5 that beam-agents gives an activation. For speed it builds no `UUID`."""
    digest = sha1(_NAMESPACE + f"{entity_key}|{seq}".encode()).hexdigest()
    return f"{digest[:12]}5{digest[13:16]}{_UUID_VARIANT_DIGITS[digest[16]]}{digest[17:32]}"


def normalize_trace_id(raw_id: str) -> str:
    """Return `raw_id` as lowercase hex if it is a UUID in any spelling, and otherwise unchanged."""
    if len(raw_id) < 32:
        return raw_id
    as_hex = raw_id.replace("-", "").lower()
    return as_hex if _HEX_ID.fullmatch(as_hex) else raw_id


class _DigestedMetadata(Struct, array_like=True, omit_defaults=True, kw_only=True, gc=False):
    """The fixed layout in which an activation's identity and dimensions are hashed."""

    entity_key: str
    seq: int
    session_id: str
    release: str
    slice: str
    versions: Versions | None = None
    turn_id: str = ""
    span_id: str = ""


def compute_transcript_id(activation: Activation, transcript: Transcript) -> int:
    """Return the digest of an activation's content, which is the same for a redelivery in any release.

    Verdict ids derive from it too. So the hashed layout is spelled out here, and doesn't follow the model.
    """
    hashed_transcript: dict[str, object] = {
        "user_text": transcript.user_text,
        "final_text": transcript.final_text,
        "tool_calls": transcript.tool_calls,
        "latency_ms": transcript.latency_ms,
        "error": transcript.error,
        "truncated": transcript.truncated,
    }
    if transcript.tool_errors is not None:
        hashed_transcript["tool_errors"] = transcript.tool_errors
    content = {
        "started_ms": activation.started_ms,
        "status": activation.status,
        "origin": _DigestedMetadata(
            entity_key=activation.entity_key,
            seq=activation.seq,
            session_id=activation.session_id or "",
            release=activation.release,
            slice=activation.slice,
            versions=activation.versions,
            turn_id=activation.turn_id or "",
            span_id=activation.span_id or "",
        ),
        "transcript": hashed_transcript,
        "input_tokens": activation.input_tokens,
        "output_tokens": activation.output_tokens,
        "llm_calls": activation.billed_llm_calls,
    }
    return xxh3_64_intdigest(_encode((activation.trace_id, content)))
