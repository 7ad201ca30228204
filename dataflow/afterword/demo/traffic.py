"""Generates a support agent's synthetic traffic, as beam-agents trace events and outcomes."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Final

import orjson
from msgspec import Struct

from afterword.ingestion.identity import derive_trace_id
from afterword.ingestion.trace_event_pb2 import TraceEvent

_MINUTE_MS: Final = 60_000
_OUTCOME_RATE: Final = 0.9


class _SliceProfile(Struct, frozen=True, kw_only=True):
    """The traffic share of one slice, the outcomes that it gets and the tools that its activations call."""

    traffic_share: float
    scenario: str
    good_label: str
    bad_label: str
    lookup_tool: str
    intent_tool: str


_SLICE_PROFILES: Final = {
    "billing": _SliceProfile(
        traffic_share=0.15,
        scenario="refund_review",
        good_label="upheld",
        bad_label="overturned",
        lookup_tool="lookup_invoice",
        intent_tool="issue_refund",
    ),
    "delivery": _SliceProfile(
        traffic_share=0.35,
        scenario="ticket",
        good_label="resolved",
        bad_label="reopened",
        lookup_tool="track_parcel",
        intent_tool="reship_order",
    ),
    "howto": _SliceProfile(
        traffic_share=0.5,
        scenario="ticket",
        good_label="resolved",
        bad_label="escalated",
        lookup_tool="search_docs",
        intent_tool="send_reply",
    ),
}


class SyntheticTraffic(Struct, frozen=True):
    """A generator of `activation_count` activations, evenly spaced over `duration_ms` from `start_ms`.

    The output is a function of the fields, including `seed`. From the midpoint on, release r42 serves half
    the traffic. It is worse than r41 in the billing slice, and better enough in the others that the overall
    success rate hides the regression.
    """

    activation_count: int
    start_ms: int
    duration_ms: int
    anomaly_rate: float = 0.0
    """The probability of each of: a failure, a duplicate event, a duplicate outcome and an orphan outcome."""
    seed: int = 0

    def write_files(self, traces_path: Path, outcomes_path: Path) -> None:
        """Write the events to `traces_path` and the outcomes to `outcomes_path`, in activation order."""
        with traces_path.open("wb") as trace_file, outcomes_path.open("wb") as outcome_file:
            for events, outcomes in self.generate_activations():
                trace_file.writelines(encode_trace_lines(events))
                outcome_file.writelines(orjson.dumps(outcome) + b"\n" for outcome in outcomes)

    def generate_activations(self) -> Iterator[tuple[list[TraceEvent], list[dict[str, object]]]]:
        """Yield the trace events and the outcome records of each activation, in time order."""
        random = Random(self.seed)
        slices = list(_SLICE_PROFILES)
        traffic_shares = [profile.traffic_share for profile in _SLICE_PROFILES.values()]
        for index in range(self.activation_count):
            time_ms = self.start_ms + index * self.duration_ms // self.activation_count
            release = "r42" if 2 * index > self.activation_count and random.random() < 0.5 else "r41"
            [slice] = random.choices(slices, traffic_shares)
            entity_key = f"customer-{index:07}".encode()
            has_failed = random.random() < self.anomaly_rate
            events = _generate_events(
                random,
                entity_key=entity_key,
                time_ms=time_ms,
                release=release,
                slice=slice,
                has_failed=has_failed,
            )
            if random.random() < self.anomaly_rate:
                events.append(random.choice(events))

            profile = _SLICE_PROFILES[slice]
            success_rate = _get_success_rate(release, slice, has_failed)
            outcome = {
                "entity_key": entity_key.hex(),
                "seq": 0,
                "scenario": profile.scenario,
                "label": profile.good_label if random.random() < success_rate else profile.bad_label,
                "event_time_ms": time_ms + random.randrange(1, 50 * _MINUTE_MS),
            }
            outcomes = [outcome] if random.random() < _OUTCOME_RATE else []
            if random.random() < self.anomaly_rate:
                outcomes *= 2
            if random.random() < self.anomaly_rate:
                outcomes.append(outcome | {"seq": 1})  # An orphan: every activation has `seq` 0.
            yield events, outcomes


def encode_trace_lines(events: Iterable[TraceEvent]) -> list[bytes]:
    """Return each of `events` as a line of the file that `afterword replay --traces` reads."""
    return [b'{"data": "%b"}\n' % b64encode(event.SerializeToString()) for event in events]


def _get_success_rate(release: str, slice: str, has_failed: bool) -> float:
    """Return the probability that an activation of `release` in `slice` has a good outcome."""
    if has_failed:
        return 0.2
    if release == "r41":
        return 0.88
    return 0.7 if slice == "billing" else 0.912


def _generate_llm_attributes(random: Random) -> dict[str, str]:
    """Return the attributes of a billed model call with random token counts."""
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "support-large",
        "gen_ai.usage.input_tokens": str(random.randrange(400, 4000)),
        "gen_ai.usage.output_tokens": str(random.randrange(20, 400)),
        "beam_agents.billed": "true",
        "beam_agents.cache_hit": "false",
    }


def _generate_events(
    random: Random, *, entity_key: bytes, time_ms: int, release: str, slice: str, has_failed: bool
) -> list[TraceEvent]:
    """Return the six events of one activation or, if `has_failed`, its first three and an error."""
    profile = _SLICE_PROFILES[slice]
    kind_attribute = {"beam_agents.activation.kind": "start"}
    steps = [
        (TraceEvent.ACTIVATION_START, kind_attribute | {"release": release, "slice": slice}),
        (TraceEvent.LLM_CALL, _generate_llm_attributes(random)),
        (TraceEvent.TOOL_CALL, {"beam_agents.tool_name": profile.lookup_tool}),
        (TraceEvent.LLM_CALL, _generate_llm_attributes(random)),
        (
            TraceEvent.INTENT_EMITTED,
            {
                "beam_agents.tool_name": profile.intent_tool,
                "beam_agents.intent_kind": "TOOL",
                "beam_agents.intent_id": random.randbytes(18).hex(),
                "beam_agents.expires_at_ms": str(time_ms + 60 * _MINUTE_MS),
            },
        ),
        (TraceEvent.ACTIVATION_END, kind_attribute | {"beam_agents.activation.status": "completed"}),
    ]
    if has_failed:
        steps[3:] = [
            (TraceEvent.ERROR, {"beam_agents.reason": "activation_error", "error.type": "ToolTimeout"})
        ]
    trace_id, root_span_id = bytes.fromhex(derive_trace_id(entity_key.hex(), 0)), random.randbytes(8)
    root_event_types = (TraceEvent.ACTIVATION_START, TraceEvent.ACTIVATION_END)
    return [
        TraceEvent(
            trace_id=trace_id,
            span_id=root_span_id if event_type in root_event_types else random.randbytes(8),
            parent_span_id=b"" if event_type in root_event_types else root_span_id,
            entity_key=entity_key,
            step_index=index,
            event_type=event_type,
            attributes=attributes,
            start_ms=time_ms,
            end_ms=time_ms,
        )
        for index, (event_type, attributes) in enumerate(steps)
    ]
