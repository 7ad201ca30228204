"""Conversions of format 1 records in the cases that the state fixtures don't have."""

from base64 import b64decode

import msgspec
import pytest

from afterword.ingestion.base import DecodeContext
from afterword.ingestion.identity import compute_transcript_id
from afterword.model.envelopes import FileMessage, Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.scoring.outcome_labels import LabelScoreCollector
from afterword.scoring.scores import ScoreBatch
from afterword.state.migrations import format_1_records as v1
from afterword.state.migrations.format_1_conversion import convert_label_scores
from afterword.state.redrive_message import decode_redrive_messages
from tests.state.format_1 import FIXTURES_DIRECTORY, read_json_lines

HORIZON_MS = 1000
BAD_LABELS = frozenset({"reopened"})


def build_join_state(*, scores, emitted=(), failed=(), joined=()):
    """Return a format 1 trace. `scores` maps the start time of each label score to its `failed` field."""
    label_scores = [
        v1.PendingLabelScore(
            version="v",
            started_ms=started_ms,
            horizon_end_ms=started_ms + HORIZON_MS,
            release="r1",
            slice="default",
            session_id="",
            trace_id="t",
            completed_within_horizon=True,
            failed=has_failed,
        )
        for started_ms, has_failed in scores.items()
    ]
    return v1.JoinState(
        events=[],
        outcomes=[],
        due_ms=0,
        retain_until_ms=0,
        defer_until_ms=0,
        backfill_published_ms=7,
        joined_scenarios={started_ms: ["ticket"] for started_ms in joined},
        expirations={},
        redriven_outcomes=[],
        waiting_count=0,
        emitted_start_times=set(emitted),
        label_scores=label_scores,
        failed_start_times=set(failed),
        spans=[],
    )


def finalize_scores(label_state):
    """Finalize `label_state` after its horizon, and return whether each of its scores passed."""
    LabelScoreCollector(ScoreBatch(), 60_000).finalize_scores(label_state, Watermarks(event_time_ms=10**9))
    return [score.passed for score in label_state.scores]


def decode_redrives(payloads):
    context = DecodeContext(sanitizer=None, agent_id="support-agent", clock_ms=0)
    return decode_redrive_messages([FileMessage(data) for data in payloads], context)


def read_redrive_payloads():
    lines = read_json_lines(FIXTURES_DIRECTORY / "redrive" / "messages.jsonl")
    return [b64decode(line["message"]["data"]) for line in lines]


@pytest.mark.parametrize("bad_labels", [BAD_LABELS, frozenset({"other"}), frozenset()])
def test_activation_with_a_bad_outcome_fails_under_any_config(bad_labels):
    state = build_join_state(scores={100: None, 200: None}, emitted=[100, 200], failed=[100])
    label_states = convert_label_scores(state, "agent", bad_labels)
    assert [label_states[100].due_ms, label_states[200].due_ms] == [1100, 1200]
    assert label_states[100].backfill_published_ms == 7
    assert finalize_scores(label_states[100]) == [False]
    assert finalize_scores(label_states[200]) == [True]


def test_pass_that_a_backfilled_outcome_contradicts_gets_a_timer():
    state = build_join_state(scores={100: False, 200: False}, emitted=[100, 200], failed=[100])
    label_states = convert_label_scores(state, "agent", BAD_LABELS)
    assert [label_states[100].due_ms, label_states[200].due_ms] == [1100, MAX_TIMESTAMP_MS]
    assert finalize_scores(label_states[100]) == [False]


def test_score_is_marked_evicted_or_follows_its_merged_activation():
    state = build_join_state(scores={100: None, 250: None}, emitted=[200], failed=[200])
    label_states = convert_label_scores(state, "agent", BAD_LABELS)
    assert {started_ms: value.is_evicted for started_ms, value in label_states.items()} == {
        100: True,
        200: False,
    }
    assert finalize_scores(label_states[200]) == [False]


def test_bad_outcome_of_a_running_activation_is_kept_and_a_stale_one_is_dropped():
    state = build_join_state(scores={}, failed=[100, 200], joined=[200])
    label_states = convert_label_scores(state, "agent", BAD_LABELS)
    assert {started_ms: value.label_times_ms for started_ms, value in label_states.items()} == {
        200: {"reopened": 200}
    }


def test_redrive_messages_of_version_1_are_decoded():
    result = decode_redrives(read_redrive_payloads())
    assert not result.errors
    assert result.judge_retries == [("4485e527c427955f2eabd735fe2bd690", "malformed-2")]
    updates = [update for _, update in result.updates]
    assert all(update.is_redriven for update in updates)
    assert sum(len(update.outcomes) for update in updates) == 2
    assert sum(len(update.events) for update in updates) == 4
    assert any(update.spans for update in updates)
    [turn_update] = [update for update in updates if update.activations]
    [activation], [transcript] = turn_update.activations, turn_update.transcripts
    assert activation.transcript_id == compute_transcript_id(activation, transcript)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda update: update.pop("transcripts"),
        lambda update: update["events"][0].__setitem__(1, 15),
        lambda update: update["events"][0].__setitem__(3, "sleeping"),
        lambda update: update["events"][0].__setitem__(7, None),
    ],
    ids=["transcript", "kind", "status", "metadata"],
)
def test_redriven_turn_of_version_1_with_an_invalid_field_is_a_dead_letter(corrupt):
    message = msgspec.msgpack.decode(read_redrive_payloads()[2])
    corrupt(message["traces"][0][1])
    result = decode_redrives([msgspec.msgpack.encode(message)])
    assert ([error.reason for error in result.errors], result.updates) == (["invalid_field"], [])
