"""Late and re-driven records in the simulated service."""

import msgspec
import pytest

from afterword.ingestion.base import decode_messages
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.model.envelopes import FileMessage
from afterword.state.redrive_message import RedriveMessage
from tests.simulation.service import SimulatedService
from tests.support.inputs import build_end, build_start, build_turn, build_turn_outcome, encode_input
from tests.support.tasks import DECODE_CONTEXT


def build_redrive_message(format_name, records):
    """Return the message that `afterword redrive` sends for `records`, with the default `agent_id`."""
    messages = [FileMessage(encode_input(record)) for record in records]
    updates = decode_messages(INPUT_FORMATS[format_name], messages, DECODE_CONTEXT).updates
    return RedriveMessage(version=2, updates=updates)


@pytest.mark.parametrize("published_s", [460, 505, 515, 525])
def test_late_bad_outcome_received_before_the_horizon_is_never_scored_as_a_pass(tmp_path, published_s):
    config = "[outcomes]\nbad = ['bad']\nhorizon_s = 300"
    with SimulatedService(tmp_path, config=config, settle_s=30, window_s=60) as service:
        service.start()
        service.publish([build_turn(200)], at_s=200)
        service.publish([build_turn_outcome(400, "bad")], at_s=published_s)
        rows = service.advance(700)
    revisions = [row for row in rows["aggregates"] if row["scorer"] == "no_bad_outcome"]
    assert {(row["judged"], row["passed"]) for row in revisions} == {(0, 0), (1, 0)}


@pytest.mark.parametrize(
    ("format_name", "records"), [("turns", [build_turn(90)]), ("traces", [build_start(90), build_end(90)])]
)
def test_redriven_activation_takes_the_agent_id_of_the_service(tmp_path, format_name, records):
    with SimulatedService(tmp_path, agent_id="shop", window_s=60) as service:
        service.start()
        service.advance(100)
        service.publish(
            [msgspec.msgpack.encode(build_redrive_message(format_name, records))], topic="redrive"
        )
        rows = service.advance(150)
    assert {row["agent_id"] for row in rows["aggregates"]} == {"shop"}


def test_redrive_message_without_its_transcript_is_a_dead_letter(tmp_path):
    message = build_redrive_message("turns", [build_turn(90)])
    message.updates[0][1].transcripts = ()
    with SimulatedService(tmp_path) as service:
        service.start()
        service.publish([msgspec.msgpack.encode(message)], topic="redrive")
        rows = service.advance(20)
    assert [(row["input"], row["reason"]) for row in rows["dead_letters"]] == [("redrive", "invalid_field")]
