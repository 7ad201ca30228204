"""Tests of an operator's state store and its collections, and of opening a state directory."""

from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from afterword.errors import AfterwordError
from afterword.model.cluster import SINGLE_PROCESS
from afterword.state import keys
from afterword.state.descriptors import SpillBufferKey, TableKey, TimersKey
from afterword.state.directory import open_state
from afterword.state.store import StateStore, WriteSet
from tests.support.joining import DatabaseNamespace

OPERATOR = keys.JOIN
TABLE = TableKey(OPERATOR, "table", int)
TIMERS = TimersKey(OPERATOR, "timers")
SPILL_BUFFER = SpillBufferKey(OPERATOR, "buffer", int)


def prepare_changes(store, table, **records):
    """Put `records` in `table`, or delete those that are None, and return the epoch's write set."""
    for name, record in records.items():
        if record is None:
            table.delete(name)
        else:
            table.put(name, record)
    return store.prepare_commit()


def open_directory(path):
    """Return the context manager of the state directory `path`, for one process with 60 s windows."""
    return open_state(path, SINGLE_PROCESS, "agent", 60, lambda *_: None)


def test_prepared_changes_are_recovered_only_from_their_snapshot(database):
    store = StateStore(database, OPERATOR, WriteSet())
    table = store.open_table(TABLE)
    store.commit(first := prepare_changes(store, table, a=1, b=1))
    second = prepare_changes(store, table, a=2, b=None)

    assert StateStore(database, OPERATOR, first).open_table(TABLE).get_many("ab") == {"a": 1, "b": 1}
    for _restart in range(2):
        assert StateStore(database, OPERATOR, second).open_table(TABLE).get_many("ab") == {"a": 2}


@pytest.mark.parametrize("write_set", [WriteSet(), WriteSet(2), WriteSet(3, {b"k": b"v"})])
def test_snapshot_of_another_generation_is_rejected(database, write_set):
    store = StateStore(database, OPERATOR, WriteSet())
    store.commit(prepare_changes(store, store.open_table(TABLE), a=1))
    with pytest.raises(AfterwordError, match="is at generation 1"):
        StateStore(database, OPERATOR, write_set)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(random=st.randoms(use_true_random=True))
def test_every_timer_fires_once_when_due_across_commits_and_restarts(database, random):
    namespace, due_ms_by_name, names = DatabaseNamespace(database), {}, map(str, count())
    store = StateStore(namespace, OPERATOR, WriteSet())
    timers = store.open_timers(TIMERS)
    for _ in range(30):
        for _ in range(random.choice([0, 3, 700])):
            name = next(names)
            due_ms_by_name[name] = random.randrange(1000)
            timers.schedule(due_ms_by_name[name], name)
        until_ms, limit = random.randrange(1000), random.choice([1, 300, 5000])
        due_names = {name for name, due_ms in due_ms_by_name.items() if due_ms <= until_ms}
        fired_names = timers.pop_due(until_ms, limit)
        assert set(fired_names) <= due_names
        assert len(set(fired_names)) == len(fired_names) == min(limit, len(due_names))
        for name in fired_names:
            del due_ms_by_name[name]
        if (draw := random.random()) < 0.3:
            store = StateStore(namespace, OPERATOR, store.prepare_commit())
            timers = store.open_timers(TIMERS)
        elif draw < 0.7:
            store.commit(store.prepare_commit())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(random=st.randoms(use_true_random=True))
def test_spill_buffer_keeps_the_order_of_each_name_across_commits_and_restarts(database, monkeypatch, random):
    monkeypatch.setattr("afterword.state.spill_buffer._BUCKET_COUNT", 4)
    namespace, expected_by_name, numbers = DatabaseNamespace(database), {}, count()
    store = StateStore(namespace, OPERATOR, WriteSet())
    buffer = store.open_spill_buffer(SPILL_BUFFER, keys.SPILL_SEQUENCE)
    for _ in range(40):
        records = [(name, next(numbers)) for name in random.sample("abcdefghij", random.choice([0, 0, 2, 7]))]
        buffer.append(records)
        for name, record in records:
            expected_by_name.setdefault(name, []).append(record)
        while buffer and random.random() < 0.5:
            popped, is_exhausted = buffer.pop_bucket(random.choice([1, 1000]))
            assert [record for _, record in popped] == [expected_by_name[name].pop(0) for name, _ in popped]
            assert not (is_exhausted and any(expected_by_name[name] for name, _ in popped))
        assert bool(buffer) == any(expected_by_name.values())
        if (draw := random.random()) < 0.3:
            store = StateStore(namespace, OPERATOR, store.prepare_commit())
            buffer = store.open_spill_buffer(SPILL_BUFFER, keys.SPILL_SEQUENCE)
        elif draw < 0.7:
            store.commit(store.prepare_commit())


def test_state_directory_is_locked_against_a_second_process(tmp_path):
    with open_directory(tmp_path), pytest.raises(AfterwordError, match="another process"):
        open_directory(tmp_path).__enter__()


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("format.json", '{"version": 2, "agent_id": "other"}', "belongs to other"),
        ("format.json", '{"version": 2, "agent_id": "agent", "window_s": 30}', "AFTERWORD_WINDOW_S is 60"),
        ("format.json", '{"version": 3}', "format 3"),
        ("format.json", "{", "damaged"),
        ("notes.txt", "", "holds other files"),
    ],
)
def test_incompatible_state_directory_is_rejected(tmp_path, file_name, content, expected_message):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(AfterwordError, match=expected_message):
        open_directory(tmp_path).__enter__()
