import asyncio
import gc
from contextlib import aclosing, closing

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow
from google.genai.types import Content, GenerateContentResponseUsageMetadata, Part

from afterword.capture import Capture, Turn
from afterword.capture.adk import CapturePlugin
from tests.support.captured_outcomes import PATTERNS, replay_with_outcomes

USAGE = GenerateContentResponseUsageMetadata(
    prompt_token_count=10, candidates_token_count=2, thoughts_token_count=1
)


def build_response(*parts, **fields):
    """Return a model response with `parts`, each a text or a `Part`, and `USAGE`."""
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    return LlmResponse(content=Content(role="model", parts=parts), usage_metadata=USAGE, **fields)


def build_tool_call(name, **args):
    """Return a model response that calls the tool `name` with `args`."""
    return build_response(Part.from_function_call(name=name, args=args))


class ScriptedLlm(BaseLlm):
    """A stateless stub model. The number of tool results in a request indexes its response in `steps`."""

    model: str = "scripted"
    steps: list

    async def generate_content_async(self, llm_request, stream=False):
        tool_result_count = sum(
            bool(part.function_response) for content in llm_request.contents for part in content.parts
        )
        step = self.steps[tool_result_count]
        await asyncio.sleep(0)
        if isinstance(step, Exception):
            raise step
        for response in step if isinstance(step, list) else [step]:
            yield response.model_copy(deep=True)


def look_up(order: str) -> dict:
    """Finds an order."""
    return {"a": {"state": "shipped"}, "b": {"status": "error"}}[order]


async def block_forever() -> None:
    await asyncio.sleep(600)


def build_agent(*steps, name="support", tools=(look_up, block_forever), **fields):
    """Return an agent whose model responds with `steps`."""
    return LlmAgent(name=name, model=ScriptedLlm(steps=list(steps)), tools=list(tools), **fields)


@pytest.fixture
def create_runner(capture):
    """A factory of runners with the plugin. Teardown asserts that no turn or recorder has leaked."""
    runners = []  # Retained, as in a server, so that a leak in the plugin is detectable.

    def create(root_agent):
        runners.append(
            InMemoryRunner(app=App(name="shop", root_agent=root_agent, plugins=[CapturePlugin(capture)]))
        )
        return runners[-1]

    yield create
    gc.collect()
    assert not [value for value in gc.get_objects() if type(value) is Turn and value._outbox]
    assert not any(runner.plugin_manager.plugins[0]._recorders for runner in runners)


async def start_invocation(runner, text="Hi", session_id="s1", state=None, invocation_id=None):
    """Send `text` to `runner` in a new session, and return the event stream."""
    await runner.session_service.create_session(
        app_name="shop", user_id="u", session_id=session_id, state=state
    )
    message = Content(role="user", parts=[Part(text=text)])
    return runner.run_async(
        user_id="u", session_id=session_id, new_message=message, invocation_id=invocation_id
    )


async def run_invocation(runner, *args, **kwargs):
    """Run an invocation to its end, and return its events."""
    return [event async for event in await start_invocation(runner, *args, **kwargs)]


def test_invocation_is_recorded_as_a_turn(create_runner, read_turns):
    root_agent = build_agent(
        build_tool_call("look_up", order="a"), build_response(Part(text="Hm.", thought=True), "Shipped.")
    )
    events = asyncio.run(run_invocation(create_runner(root_agent), "I am user@example.com"))
    [turn] = read_turns()
    expected = {
        "turn_id": events[0].invocation_id,
        "session_id": "s1",
        "release": "r1",
        "user_text": "I am [EMAIL]",
        "final_text": "Shipped.",
        "tool_calls": ["look_up"],
        "tool_errors": [],
        "error": None,
        "llm_calls": 2,
        "input_tokens": 20,
        "output_tokens": 6,
    }
    assert {field: turn[field] for field in expected} == expected


def test_streamed_response_counts_as_one_model_call(create_runner, read_turns):
    asyncio.run(
        run_invocation(
            create_runner(
                build_agent(
                    [
                        build_response("a", partial=True),
                        build_response("b", partial=True),
                        build_response("ab"),
                    ]
                )
            )
        )
    )
    assert [
        (record["final_text"], record["llm_calls"], record["input_tokens"]) for record in read_turns()
    ] == [("ab", 1, 10)]


@pytest.mark.parametrize("order", ["b", "raises"])
def test_handled_tool_error_is_recorded_once(create_runner, read_turns, order):
    root_agent = build_agent(
        build_tool_call("look_up", order=order),
        build_response("No."),
        on_tool_error_callback=lambda **_: {"error": "no"},
    )
    asyncio.run(run_invocation(create_runner(root_agent)))
    assert [(record["tool_errors"], record["error"]) for record in read_turns()] == [(["look_up"], None)]


@pytest.mark.parametrize(
    ("step", "tool_errors"), [(build_tool_call("look_up", order="c"), ["look_up"]), (KeyError("c"), [])]
)
def test_tool_or_model_exception_fails_the_turn(create_runner, read_turns, step, tool_errors):
    with pytest.raises(KeyError):
        asyncio.run(run_invocation(create_runner(build_agent(step))))
    assert [(record["tool_errors"], record["error"]) for record in read_turns()] == [
        (tool_errors, "KeyError: 'c'")
    ]


def test_error_response_fails_the_turn(create_runner, read_turns):
    asyncio.run(
        run_invocation(create_runner(build_agent(LlmResponse(error_code="SAFETY", error_message="blocked"))))
    )
    assert [record["error"] for record in read_turns()] == ["SAFETY: blocked"]


def test_concurrent_invocations_are_separate_turns(create_runner, read_turns):
    async def main(runner):
        await asyncio.gather(*(run_invocation(runner, f"q{index}", f"s{index}") for index in range(10)))

    asyncio.run(
        main(create_runner(build_agent(build_tool_call("look_up", order="a"), build_response("Shipped."))))
    )
    assert sorted(
        (record["session_id"], record["user_text"], record["tool_calls"]) for record in read_turns()
    ) == [(f"s{index}", f"q{index}", ["look_up"]) for index in range(10)]


def test_sub_agent_is_recorded_in_the_same_turn(create_runner, read_turns):
    expert = build_agent(build_response("Refunded."), name="expert")
    asyncio.run(
        run_invocation(
            create_runner(
                build_agent(build_tool_call("transfer_to_agent", agent_name="expert"), sub_agents=[expert])
            )
        )
    )
    assert [(record["final_text"], record["llm_calls"]) for record in read_turns()] == [("Refunded.", 2)]


def test_agent_tool_is_recorded_in_its_callers_turn(create_runner, read_turns):
    expert = build_agent(build_tool_call("look_up", order="b"), build_response("Inner."), name="expert")
    asyncio.run(
        run_invocation(
            create_runner(
                build_agent(
                    build_tool_call("expert", request="?"),
                    build_response("Outer."),
                    tools=[AgentTool(expert)],
                )
            )
        )
    )
    [turn] = read_turns()
    assert (turn["final_text"], turn["llm_calls"]) == ("Outer.", 4)
    assert (turn["tool_calls"], turn["tool_errors"]) == (["expert", "look_up"], ["look_up"])


def test_workflow_is_recorded_as_one_turn(create_runner, read_turns):
    first, second = (
        build_agent(build_response("Draft."), name="first"),
        build_agent(build_response("Final."), name="second"),
    )
    asyncio.run(run_invocation(create_runner(Workflow(name="flow", edges=[("START", first, second)]))))
    assert [(record["final_text"], record["llm_calls"], record["error"]) for record in read_turns()] == [
        ("Final.", 2, None)
    ]


def test_versions_depend_on_agent_definitions_but_not_session_state(create_runner, read_turns):
    for instruction, tools, name in [
        ("Help {name}.", [look_up], "a"),
        ("Help {name}.", [look_up], "b"),
        ("Serve {name}.", [look_up], "a"),
        ("Help {name}.", [FunctionTool(block_forever)], "a"),
    ]:
        asyncio.run(
            run_invocation(
                create_runner(build_agent(build_response("Hi"), instruction=instruction, tools=tools)),
                state={"name": name},
            )
        )
    baseline, *variants = (record["versions"] for record in read_turns())
    assert (baseline["code"], baseline["model"]) == ("abc123", "scripted")
    assert [[part for part in baseline if baseline[part] != variant[part]] for variant in variants] == [
        [],
        ["instruction"],
        ["tools"],
    ]
    assert variants[-1]["tools"]


@pytest.mark.parametrize(
    ("step", "error"), [(build_tool_call("block_forever"), "CancelledError"), (build_response("Done."), None)]
)
def test_closing_the_event_stream_cancels_only_an_unanswered_turn(create_runner, read_turns, step, error):
    async def main():
        async with aclosing(await start_invocation(create_runner(build_agent(step)))) as stream:
            await anext(stream)

    asyncio.run(main())
    assert [record["error"] for record in read_turns()] == [error]


@pytest.mark.parametrize("keep_loop_running", [True, False])
def test_cancelled_run_is_recorded(create_runner, read_turns, keep_loop_running):
    async def main():
        stream = await start_invocation(create_runner(build_agent(build_tool_call("block_forever"))))
        await anext(stream)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await anext(stream)
        while keep_loop_running and not read_turns():
            await asyncio.sleep(0.05)

    asyncio.run(main())
    gc.collect()
    assert [(record["error"], record["tool_errors"]) for record in read_turns()] == [("CancelledError", [])]


def test_garbage_collected_run_is_recorded_as_cancelled(create_runner, read_turns):
    async def main():
        await anext(await start_invocation(create_runner(build_agent(build_tool_call("block_forever")))))
        while not read_turns():
            gc.collect()
            await asyncio.sleep(0.05)

    asyncio.run(main())
    assert [record["error"] for record in read_turns()] == ["CancelledError"]


@pytest.mark.parametrize("service_patterns", [{}, PATTERNS], ids=["no patterns", "same patterns"])
def test_outcomes_join_invocations_whose_ids_match_a_pattern(turns_path, service_patterns):
    with closing(Capture(file=turns_path, patterns=PATTERNS)) as capture:
        plugin = CapturePlugin(capture)
        root_agent = build_agent(build_response("Done."))
        runner = InMemoryRunner(app=App(name="shop", root_agent=root_agent, plugins=[plugin]))
        [event] = asyncio.run(run_invocation(runner, "generated", "generated"))
        turn_ids = {"generated": event.invocation_id}
        assert plugin.get_turn_id(event.invocation_id) == event.invocation_id
        for name, custom_id in {"plain": "order/a", "sensitive": "EMP-1234", "long": "x" * 201}.items():
            [event] = asyncio.run(run_invocation(runner, name, name, invocation_id=custom_id))
            assert event.invocation_id == custom_id
            turn_ids[name] = plugin.get_turn_id(custom_id)

    assert "EMP-" not in turns_path.read_text()
    assert replay_with_outcomes(turns_path, turn_ids, service_patterns) == {name: name for name in turn_ids}
