import asyncio
import inspect
import json
import time
from contextlib import closing
from datetime import datetime
from functools import wraps
from uuid import UUID

import pytest
from pydantic import BaseModel

from afterword.capture import Capture, current_turn, tool
from afterword.capture._message import _sender_lock
from afterword.model.limits import MAX_MESSAGE_BYTES, MAX_TEXT_LENGTH


@tool
def look_up(order):
    """Finds an order."""
    return {"a": "shipped"}[order]


@tool
async def refund():
    await asyncio.sleep(0)


def test_turn_record_has_all_fields_and_the_start_time(capture, read_turns):
    with capture.turn("Where is it?", session_id="s1") as turn:
        during_turn_s = time.time()
        time.sleep(0.02)
        turn.tool_call("look_up", failed=True)
        turn.llm_call(10, 2)
        turn.llm_call(20, 3)
        turn.final_text = "On its way."
    [record] = read_turns()
    assert during_turn_s - 60 < datetime.fromisoformat(record.pop("at")).timestamp() <= during_turn_s
    assert record.pop("latency_ms") >= 20
    assert record == {
        "turn_id": turn.id,
        "session_id": "s1",
        "release": "r1",
        "slice": "billing",
        "user_text": "Where is it?",
        "final_text": "On its way.",
        "tool_calls": ["look_up"],
        "tool_errors": ["look_up"],
        "error": None,
        "versions": {"code": "abc123", "instruction": "", "model": "", "tools": ""},
        "llm_calls": 2,
        "input_tokens": 30,
        "output_tokens": 5,
    }


@pytest.mark.parametrize(("failed", "expected_errors"), [(None, None), (False, [])])
def test_tool_errors_are_null_unless_a_status_is_reported(capture, read_turns, failed, expected_errors):
    with capture.turn() as turn:
        turn.tool_call("look_up", failed=failed)
    assert read_turns()[0]["tool_errors"] == expected_errors


def test_exception_is_recorded_and_reraised(capture, read_turns):
    @capture.agent
    def answer(question):
        return look_up(question)

    with pytest.raises(KeyError):
        answer("b")
    assert look_up("a") == "shipped"
    assert current_turn() is None
    [record] = read_turns()
    assert (record["error"], record["tool_calls"], record["tool_errors"]) == (
        "KeyError: 'b'",
        ["look_up"],
        ["look_up"],
    )


def test_cancelled_turn_is_recorded(capture, read_turns):
    async def answer():
        async with asyncio.timeout(0.01), capture.turn("Hi"):
            await tool(asyncio.sleep)(60)

    with pytest.raises(TimeoutError):
        asyncio.run(answer())
    assert [(record["error"], record["tool_errors"]) for record in read_turns()] == [("CancelledError", [])]


def test_concurrent_turns_record_tool_calls_separately(capture, read_turns):
    class Agent:
        @capture.agent
        async def answer(self, session_id, question):
            for _ in range(int(question)):
                await refund()
            await asyncio.to_thread(look_up, "a")
            return current_turn().id

    async def main():
        await asyncio.gather(*(Agent().answer(f"s{index}", question=str(index)) for index in range(5)))

    asyncio.run(main())
    assert all(record["final_text"] == record["turn_id"] for record in read_turns())
    assert {record["session_id"]: (record["user_text"], record["tool_calls"]) for record in read_turns()} == {
        f"s{index}": (str(index), ["refund"] * index + ["look_up"]) for index in range(5)
    }


def test_generator_output_is_concatenated_before_redaction(capture, read_turns):
    @capture.agent
    def answer(question):
        domain = yield "Write to user@"
        try:
            yield domain
        except LookupError:
            yield f", it {look_up('a')}"
        return 7

    stream = answer("Hi")
    next(stream)
    assert current_turn() is None
    stream.send("example.com")
    stream.throw(LookupError())
    with pytest.raises(StopIteration, match="7"):
        next(stream)
    stream = answer("Hi")
    next(stream)
    stream.close()
    assert inspect.isgeneratorfunction(answer)
    assert [(record["final_text"], record["tool_calls"], record["error"]) for record in read_turns()] == [
        ("Write to [EMAIL], it shipped", ["look_up"], None),
        ("Write to user@", [], "GeneratorExit"),
    ]


def test_async_generator_can_be_consumed_by_several_tasks_or_closed_early(capture, read_turns):
    @capture.agent
    async def answer(question):
        try:
            yield "a"
            yield "b"
        finally:
            await refund()

    async def main():
        stream = answer("Hi")
        await asyncio.ensure_future(anext(stream))
        assert [chunk async for chunk in stream] == ["b"]
        stream = answer("Hi")
        await anext(stream)
        await stream.aclose()

    asyncio.run(main())
    assert [(record["final_text"], record["tool_calls"], record["error"]) for record in read_turns()] == [
        ("ab", ["refund"], None),
        ("a", ["refund"], "GeneratorExit"),
    ]


def test_coroutine_returned_by_a_sync_wrapper_is_instrumented(capture, read_turns):
    def wrap_synchronously(function):
        return wraps(function)(lambda *args: function(*args))

    @tool
    @wrap_synchronously
    async def pay(amount):
        return 1 / int(amount)

    @capture.agent
    @wrap_synchronously
    async def answer(question):
        return await pay(question)

    assert asyncio.run(answer("2")) == 0.5
    with pytest.raises(ZeroDivisionError):
        asyncio.run(answer("0"))
    assert [
        (record["final_text"], record["tool_errors"], bool(record["error"])) for record in read_turns()
    ] == [
        ("0.5", [], False),
        ("", ["pay"], True),
    ]


def test_returned_generator_is_instrumented(capture, read_turns):
    async def generate_chunks(question):
        yield look_up(question)

    @capture.agent
    async def answer(question):
        return generate_chunks(question)

    async def main():
        return [chunk async for chunk in await answer("a")]

    assert asyncio.run(main()) == ["shipped"]
    assert list(capture.agent(lambda question: (look_up(order) for order in question))("a")) == ["shipped"]
    assert [(record["final_text"], record["tool_calls"]) for record in read_turns()] == [
        ("shipped", ["look_up"])
    ] * 2


def test_error_of_false_is_published_as_null(capture, read_turns):
    with capture.turn() as turn:
        turn.error = False
    assert read_turns()[0]["error"] is None


def test_truncation_sets_the_truncated_flag(capture, read_turns):
    for length in (MAX_TEXT_LENGTH, MAX_TEXT_LENGTH + 1):
        with capture.turn() as turn:
            turn.final_text = "x" * length
    assert [record.get("truncated") for record in read_turns()] == [None, True]


def test_every_field_is_redacted(turns_path):
    sensitive_text = "user@example.com EMP-1234"
    capture = Capture(
        file=turns_path, instruction=sensitive_text, tools=[sensitive_text], patterns={"staff": r"EMP-\d+"}
    )
    with (
        closing(capture),
        capture.turn(
            sensitive_text, session_id=sensitive_text, turn_id=sensitive_text, slice=sensitive_text
        ) as turn,
    ):
        turn.tool_call(sensitive_text, failed=True)
        turn.final_text = {"to": sensitive_text}
        turn.error = ValueError(sensitive_text)
    assert json.loads(turns_path.read_text())["user_text"] == "[EMAIL] [STAFF]"
    assert "example" not in turns_path.read_text()
    assert "EMP" not in turns_path.read_text()


def test_text_is_redacted_before_truncation(capture, read_turns):
    for offset in range(5, 20):
        capture.turn(
            "x" * (MAX_TEXT_LENGTH // 2 - offset) + " 4111111111111111 " + "y" * MAX_TEXT_LENGTH
        ).end()
    assert all(
        "41" not in record["user_text"] and len(record["user_text"]) <= MAX_TEXT_LENGTH
        for record in read_turns()
    )


def test_largest_turn_is_within_the_message_size_limit(capture, read_turns, turns_path):
    oversized_text = "\0" * 100_000
    with capture.turn(
        oversized_text, session_id=oversized_text, turn_id=oversized_text, slice=oversized_text
    ) as turn:
        turn.final_text = turn.error = oversized_text
        for _ in range(2000):
            turn.tool_call(oversized_text[:300], failed=True)
    assert read_turns()[0]["tool_errors"]
    assert turns_path.stat().st_size <= MAX_MESSAGE_BYTES


class RaisingObject:
    """An object that raises when it is inspected or converted."""

    def __getattr__(self, name):
        raise RuntimeError

    def __bool__(self):
        raise RuntimeError

    __str__ = __repr__ = __bool__


class Answer(BaseModel):
    total: int


CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)


@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (None, ""),
        (b"a\xff", "a�"),
        ("a\ud800", "a�"),
        (UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (Answer(total=1), '{"total":1}'),
        ({"a": [1]}, '{"a":[1]}'),
        (float("nan"), "null"),
        (CYCLIC_LIST, "<list>"),
        ([RaisingObject()], "<list>"),
        (lambda: RaisingObject(), "<RaisingObject>"),
    ],
    ids=range(10),
)
def test_every_attribute_accepts_any_value(capture, read_turns, value, expected_text):
    value = value() if callable(value) else value
    with capture.turn(value, session_id=value, turn_id=value, slice=value) as turn:
        turn.tool_call(value, failed=value)
        turn.llm_call(value, value)
        turn.final_text = turn.error = turn.latency_ms = value
    assert [(record["user_text"], record["final_text"]) for record in read_turns()] == [
        (expected_text, expected_text)
    ]


def test_unrecordable_turn_is_counted_as_failed(capture):
    with capture.turn() as turn:
        turn.tool_calls = 3
        turn.tool_call("look_up")
    assert capture.counts.failed == 1


def test_versions_depend_on_tool_definitions_but_not_their_order(turns_path):
    def capture_versions(instruction, *tools):
        with closing(Capture(file=turns_path, instruction=instruction, tools=tools)) as capture:
            capture.turn().end()
        return json.loads(turns_path.read_text().splitlines()[-1])["versions"]

    baseline = capture_versions("Be kind.", look_up, {"a": 1, "b": object()}, Answer)
    assert capture_versions("Be kind.", Answer, {"b": object(), "a": 1}, look_up) == baseline
    changed = capture_versions("Be brief.", refund, {"a": 1, "b": object()}, Answer)
    assert {part for part in baseline if baseline[part] != changed[part]} == {"instruction", "tools"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a topic or a file"),
        ({"topic": "projects/p/topics/t", "file": "f"}, "either a topic or a file"),
        ({"topic": "turns"}, "full name"),
        ({"file": "f", "patterns": {"staff": "("}}, "staff"),
    ],
)
def test_invalid_argument_raises_in_the_constructor(arguments, message):
    with pytest.raises(ValueError, match=message):
        Capture(**arguments)


def test_reading_the_id_does_not_wait_for_the_sender(capture):
    with _sender_lock:  # Held while the sender thread redacts a turn.
        assert capture.turn(turn_id="user@example.com").id.startswith("anon-")
