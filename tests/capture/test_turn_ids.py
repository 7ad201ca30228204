"""The id that an agent reads from capture is the published id, so an outcome that names it joins."""

import json
from contextlib import closing
from uuid import UUID

import pytest

from afterword.capture import Capture, current_turn
from afterword.model.limits import MAX_NAME_LENGTH
from tests.support.captured_outcomes import PATTERNS, replay_with_outcomes

CUSTOM_IDS = {
    "random": None,
    "plain": "order/a",
    "custom_pattern": "EMP-1234",
    "built_in_pattern": "user@example.com",
    "at_length_limit": "x" * MAX_NAME_LENGTH,
    "over_length_limit": "x" * (MAX_NAME_LENGTH + 1),
    "long_and_sensitive": "x" * MAX_NAME_LENGTH + "EMP-1234",
    "lone_surrogate": "a\ud800",
    "surrogate_pair": "b\ud83d\ude00",
    "surrogate_and_sensitive": "EMP-1234\udfff",
    "invalid_utf8": b"c\xff",
    "whitespace": " d\n",
    "integer": 7,
    "uuid": UUID(int=1),
}


@pytest.fixture
def capture(turns_path):
    """A `Capture` that redacts `PATTERNS`."""
    with closing(Capture(file=turns_path, patterns=PATTERNS)) as capture:
        yield capture


@pytest.mark.parametrize(
    "service_patterns",
    [{}, PATTERNS, {"other": r"order/|anon-|xxx"}],
    ids=["no patterns", "same patterns", "different patterns"],
)
def test_outcome_with_the_turn_id_joins(capture, turns_path, service_patterns):
    turn_ids = {}
    for name, custom_id in CUSTOM_IDS.items():
        with capture.turn(session_id=name, turn_id=custom_id) as turn:
            pass
        turn_ids[name] = turn.id
    capture.close(60)

    published_text = turns_path.read_text()
    assert [json.loads(line)["turn_id"] for line in published_text.splitlines()] == list(turn_ids.values())
    assert "EMP-" not in published_text
    assert "example.com" not in published_text
    assert replay_with_outcomes(turns_path, turn_ids, service_patterns) == {name: name for name in turn_ids}


def test_outcome_with_the_original_id_joins_if_the_service_has_the_same_patterns(capture, turns_path):
    names = ("custom_pattern", "built_in_pattern", "lone_surrogate", "surrogate_and_sensitive")
    for name in names:
        capture.turn(session_id=name, turn_id=CUSTOM_IDS[name]).end()
    capture.close(60)

    turn_ids = {name: CUSTOM_IDS[name] for name in names}
    assert replay_with_outcomes(turns_path, turn_ids, PATTERNS) == {name: name for name in names}


@pytest.mark.parametrize("name", [name for name in CUSTOM_IDS if name != "random"])
def test_every_way_to_read_a_custom_id_returns_the_published_id(capture, read_turns, name):
    custom_id = CUSTOM_IDS[name]

    @capture.agent
    def read_id_during_turn(turn_id):
        return current_turn().id

    id_during_turn = read_id_during_turn(custom_id)
    with capture.turn(session_id=custom_id) as turn:
        turn.id = custom_id

    decorated_record, assigned_record = read_turns()
    assert decorated_record["turn_id"] == assigned_record["turn_id"] == assigned_record["session_id"]
    assert id_during_turn == turn.id == capture.get_published_id(custom_id) == decorated_record["turn_id"]


def test_assigning_an_empty_id_restores_the_random_id(capture, read_turns):
    with capture.turn() as turn:
        random_id = turn.id
        turn.id = "EMP-1234"
        assert turn.id != random_id
        turn.id = None
    assert read_turns()[0]["turn_id"] == turn.id == random_id


def test_id_is_unchanged_by_self_assignment_or_assignment_after_the_end(capture, read_turns):
    with capture.turn() as turn:
        random_id = turn.id
        turn.id = random_id
    turn.id = "order/a"
    assert read_turns()[0]["turn_id"] == turn.id == random_id
