"""Adds questions and answers to synthetic traffic, so that the demo has transcripts."""

from pathlib import Path
from random import Random
from typing import Final

import orjson

from afterword.demo.traffic import SyntheticTraffic, encode_trace_lines
from afterword.ingestion.trace_event_pb2 import TraceEvent

# Each entry is a question template, and the subject that a good answer names.
_QUESTIONS_BY_SLICE: Final = {
    "billing": (
        (
            "I was charged twice for order {order}, {amount} each time. Can you refund one?",
            "the second charge",
        ),
        ("I cancelled my plan last month but you still took {amount} from my card.", "the renewal"),
        ("My discount code was accepted, yet invoice {order} shows the full price.", "the difference"),
        ("I sent order {order} back two weeks ago and the {amount} has not come back.", "the returned order"),
        ("Why is there a late fee of {amount}? I paid the day the invoice came.", "the late fee"),
        ("We went down to five seats and are still being billed for eight.", "the three extra seats"),
        ("I paid {amount} for express shipping and it took nine days.", "the shipping fee"),
    ),
    "delivery": (
        ("Tracking says order {order} was delivered, but there is nothing at my door.", "the missing parcel"),
        ("The box for order {order} arrived crushed and the lamp inside is broken.", "the broken lamp"),
        ("Order {order} has been sitting at the depot for six days now.", "the delayed order"),
        ("I ordered the blue jacket in medium and got a green one in small.", "the right jacket"),
        ("Only two of the three items in order {order} were in the parcel.", "the missing item"),
    ),
}
_GREETINGS: Final = ("", "", "Hi. ", "Hello. ", "Quick question. ")
_CLOSINGS: Final = ("", "", " Thanks.", " Please help.", " This is urgent.")
_TOOLS_BY_SLICE: Final = {
    "billing": ["lookup_invoice", "issue_refund"],
    "delivery": ["track_parcel", "reship_order"],
}
_GOOD_ANSWERS: Final = {
    "billing": "I have refunded {subject}. It will be back on your card within five days.",
    "delivery": "I'm sorry about that. I have reshipped {subject}, and tracking will follow today.",
}
_BAD_ANSWERS: Final = {
    "billing": "The charge matches our records, so there is nothing to refund.",
    "delivery": "Please contact the carrier about this.",
}
# The approximate fraction of r42's bad billing outcomes that r41 would not have had.
_FALSE_CLAIM_RATE: Final = 0.6


def write_demo_inputs(
    traffic: SyntheticTraffic, traces_path: Path, turns_path: Path, outcomes_path: Path
) -> None:
    """Write `traffic` to three JSON Lines files: slices that have questions as turns, and the rest as traces.

    In the billing turns, release r42 claims refunds without calling the refund tool.
    """
    random = Random(traffic.seed)
    with (
        traces_path.open("wb") as trace_file,
        turns_path.open("wb") as turn_file,
        outcomes_path.open("wb") as outcome_file,
    ):
        for events, outcomes in traffic.generate_activations():
            if events[0].attributes["slice"] in _QUESTIONS_BY_SLICE:
                has_bad_outcome = any(outcome["label"] in ("overturned", "reopened") for outcome in outcomes)
                turn_file.write(orjson.dumps(_generate_turn(random, events, has_bad_outcome)) + b"\n")
                outcomes = [
                    _convert_to_turn_outcome(events[0].trace_id.hex(), outcome) for outcome in outcomes
                ]
            else:
                trace_file.writelines(encode_trace_lines(events))
            outcome_file.writelines(orjson.dumps(outcome) + b"\n" for outcome in outcomes)


def _convert_to_turn_outcome(turn_id: str, outcome: dict[str, object]) -> dict[str, object]:
    """Return `outcome` with `turn_id` as its identity. An orphan, whose `seq` is not 0, is unchanged."""
    fields = {name: outcome[name] for name in ("scenario", "label", "event_time_ms")}
    return outcome if outcome["seq"] else fields | {"turn_id": turn_id}


def _generate_turn(random: Random, events: list[TraceEvent], has_bad_outcome: bool) -> dict[str, object]:
    """Return a turn record for the activation `events`, with a wrong answer if `has_bad_outcome`."""
    start_event = events[0]
    release, slice = start_event.attributes["release"], start_event.attributes["slice"]
    questions = _QUESTIONS_BY_SLICE[slice]
    [(question, subject)] = random.choices(questions, weights=range(len(questions), 0, -1))
    question = question.format(order=random.randrange(10_000, 99_999), amount=f"${random.randrange(9, 120)}")
    answer, tools = _GOOD_ANSWERS[slice].format(subject=subject), _TOOLS_BY_SLICE[slice]
    if has_failed := any(event.event_type == TraceEvent.ERROR for event in events):
        answer, tools = "", tools[:1]
    elif has_bad_outcome:
        is_false_claim = (release, slice) == ("r42", "billing") and random.random() < _FALSE_CLAIM_RATE
        answer, tools = answer if is_false_claim else _BAD_ANSWERS[slice], tools[:1]
    return {
        "turn_id": start_event.trace_id.hex(),
        "session_id": start_event.entity_key.decode().replace("customer", "chat"),
        "at": start_event.start_ms,
        "release": release,
        "slice": slice,
        "user_text": random.choice(_GREETINGS) + question + random.choice(_CLOSINGS),
        "final_text": answer,
        "tool_calls": tools,
        "tool_errors": tools if has_failed else [],
        "latency_ms": random.randrange(900, 4000),
        "error": "ToolTimeout" if has_failed else None,
    }
