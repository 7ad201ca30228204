"""Runs the examples of the 0.1.0 documentation, unchanged, against the current code."""

import asyncio
import json
import re
import shlex
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from typer.main import get_command

from afterword.cli.app import app
from afterword.config.file import load_config
from afterword.config.settings import Settings, load_settings
from tests.support.command import run_afterword, run_replay
from tests.support.rows import sum_aggregate_fields

EXAMPLES = (Path(__file__).parent / "fixtures" / "released-examples" / "0.1.0.md").read_text()

# The options that the documentation names in prose instead of in a code block.
PROSE_COMMANDS = [
    "demo",
    "replay --otlp a --otlp b --traces c --out results --as-of 2026-01-31 --processes 2",
    "publish --otlp a",
    "console store --address 0.0.0.0:8470",
    "calibrate --pairs labels.csv --pass-mark 4",
    "erase DIR SESSION_ID",
    "gate --cases cases.jsonl --agent shop.agent:answer --timeout-s 120",
    "redrive orphaned_outcomes",
    "restore gs://my-bucket/2027-01-31 --rewound",
]

RECORDING_CHECK = """
import json
from pathlib import Path

FIELD_NAMES = (
    "trace_id session_id release slice status input_tokens output_tokens "
    "user_text final_text tool_calls latency_ms error truncated tool_errors"
).split()

def record_fields(activation):
    fields = {name: getattr(activation, name) for name in FIELD_NAMES}
    Path(__file__).with_name("finished.json").write_text(json.dumps(fields))
    return True
"""

# The service that the example provider calls. Its first call is rejected.
STUB_SERVICE = """
import json

class Busy(Exception):
    pass

call_count = 0

async def complete(requests):
    global call_count
    call_count += 1
    if call_count == 1:
        raise Busy
    return [
        json.dumps({"score": 5, "rationale": json.dumps([bool(system), "twice" in prompt, schema["type"]])})
        for system, prompt, schema in requests
    ]
"""

REFUSING_PROVIDER = """
import json
from pathlib import Path

from afterword.judge import RateLimitError, Reply

class RefusingJudge:
    model = "my-model-1"
    batch_size = 1
    is_rate_limited = True

    async def judge(self, requests):
        if self.is_rate_limited:
            self.is_rate_limited = False
            raise RateLimitError("slow down")
        [request] = requests
        row, transcript = request.row, request.transcript
        attributes = [request.scorer, request.model, row.trace_id, row.session_id, row.release, row.slice]
        attributes += [row.scenario, row.outcome_label, transcript.user_text, transcript.tool_calls]
        Path(__file__).with_name(f"{request.scorer}.json").write_text(json.dumps(attributes))
        return [Reply(error="refused")]
"""

# It returns an answer for the example case, and the fields of a failed turn for any other.
GATE_AGENT = """
def answer(text):
    return "It was already refunded." if "1029" in text else {"final_text": "No.", "error": "out of stock"}
"""


def find_examples(language):
    """Return the code blocks in `language`."""
    return re.findall(rf"```{language}\n(.*?)```", EXAMPLES, re.DOTALL)


def find_example(language, substring):
    """Return the only code block in `language` that contains `substring`."""
    [example] = [block for block in find_examples(language) if substring in block]
    return example


def find_commands():
    """Return the arguments of each `afterword` command in the shell examples."""
    script = "".join(find_examples("sh")).replace("\\\n", "")
    return re.findall(r"(?m)(?:^(?:\w+=\S+ )*|bin/| -- )afterword ([a-z][^#>&\n]*)", script)


def write_json_lines(path, *records):
    """Write `records` to `path` as JSON Lines, and return `path`."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


TURN = json.loads(find_example("json", '"final_text"'))
OUTCOME = json.loads(find_example("json", '"scenario"'))


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    """Return the files of the example turn and its outcome, and put `tmp_path` on `PYTHONPATH`."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return {
        "turns": write_json_lines(tmp_path / "turns.jsonl", TURN),
        "outcomes": write_json_lines(tmp_path / "outcomes.jsonl", OUTCOME),
    }


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    """Return the path for a config file, beside the module and the schema that the examples name."""
    monkeypatch.syspath_prepend(tmp_path)  # Restores `sys.path`, which a custom check extends.
    (tmp_path / "my_checks.py").write_text(find_example("python", "def no_apology"))
    (tmp_path / "answer.schema.json").write_text('{"type": "object"}')
    return tmp_path / "afterword.toml"


@pytest.mark.parametrize("example", find_examples("toml"), ids=lambda example: example.splitlines()[0])
def test_each_toml_example_loads(example, config_path):
    config_path.write_text(example)
    assert load_config(Settings(config=config_path)).source == example.encode()


def test_toml_examples_and_custom_check_score_a_replay(config_path, input_files, tmp_path):
    config_path.write_text("\n".join(find_examples("toml")))
    extraction = {"turn_id": "t-2", "slice": "extraction", "final_text": "Sorry, EMP-004217."}
    write_json_lines(input_files["turns"], TURN, TURN | extraction | {"latency_ms": 9000})
    signal = {"turn_id": "t-2", "scenario": "feedback", "label": "thumbs_down"}
    write_json_lines(input_files["outcomes"], OUTCOME, OUTCOME | signal)

    rows, _ = run_replay(input_files, tmp_path / "out", config=config_path, judge_sample_rates="billing=1")

    expected_judged_and_passed = {
        "no_error": (2, 2),
        "tools_ok": (0, 0),
        "latency": (2, 1),
        "valid_output": (1, 0),
        "claims_backed": (1, 1),
        "no_apology": (2, 1),
        "no_bad_outcome": (2, 1),
        "policy": (1, 1),
        "response": (0, 0),
    }
    assert expected_judged_and_passed == {
        scorer: sum_aggregate_fields(rows["aggregates"], scorer, "judged", "passed")
        for scorer in expected_judged_and_passed
    }
    [signal_failure] = [row for row in rows["failures"] if row["cause"] == "signal"]
    assert signal_failure["transcript"]["final_text"] == "Sorry, [EMPLOYEE]."

    namespace = {
        "rows": [row for row in rows["aggregates"] if (row["scorer"], row["slice"]) == ("no_apology", "*")]
    }
    exec(find_example("python", "combine(rows)"), namespace)
    week = namespace["week"]
    assert 0 < week.low < week.rate == 0.5 < week.high < 1
    assert week.effective_n == pytest.approx(namespace["rows"][0]["effective_n"], rel=1e-3)


def test_check_and_provider_receive_every_documented_attribute(config_path, input_files, tmp_path):
    (tmp_path / "recording_check.py").write_text(RECORDING_CHECK)
    (tmp_path / "refusing_judge.py").write_text(REFUSING_PROVIDER)
    config_path.write_text('[checks.fields]\nfunction = "recording_check:record_fields"')
    write_json_lines(input_files["turns"], TURN | {"input_tokens": 7, "output_tokens": 3})

    rows, _ = run_replay(
        input_files, tmp_path / "out", config=config_path, judge_provider="refusing_judge:RefusingJudge"
    )

    assert json.loads((tmp_path / "finished.json").read_text()) == {
        **{name: value for name, value in TURN.items() if name not in ("turn_id", "at")},
        "trace_id": "t-81f3",
        "status": "completed",
        "input_tokens": 7,
        "output_tokens": 3,
        "error": "",
        "truncated": False,
    }
    for scorer, outcome in {"response": ["", ""], "outcome": ["refund_review", "reopened"]}.items():
        assert json.loads((tmp_path / f"{scorer}.json").read_text()) == [
            *(scorer, "my-model-1", "t-81f3", "s-17", "r42", "billing"),
            *(*outcome, TURN["user_text"], TURN["tool_calls"]),
        ]
    assert [row["judge_error"] for row in rows["judge_errors"]] == ["refused", "refused"]


def test_custom_provider_retries_and_produces_verdicts(input_files, tmp_path):
    (tmp_path / "my_service.py").write_text(STUB_SERVICE)
    (tmp_path / "my_judge.py").write_text("import my_service\n" + find_example("python", "class MyJudge"))

    rows, _ = run_replay(input_files, tmp_path / "out", judge_provider="my_judge:MyJudge")

    assert sorted(row["scorer"] for row in rows["verdicts"]) == ["outcome", "response"]
    for verdict in rows["verdicts"]:
        assert (verdict["judge_model"], verdict["score"], verdict["cost_usd"]) == ("my-model-1", 5, 0.0002)
        assert json.loads(verdict["rationale"]) == [True, True, "object"]


def test_capture_examples_publish_their_turns(fake, client):
    topic, subscription = "projects/shop/topics/turns", "projects/shop/subscriptions/turns"
    client.create_topic(topic)
    client.create_subscription(subscription, topic=topic)
    saved_ids = []
    namespace = {
        "PROMPT": "Be helpful.",
        "question": "Where is order 7?",
        "session_id": "s-2",
        "save_for_the_outcome": saved_ids.append,
    }

    def run_agent(_question):
        namespace["look_up_order"]("7")
        return SimpleNamespace(text="It has shipped.", input_tokens=7, output_tokens=3)

    namespace["run_agent"] = run_agent
    exec(find_example("python", "@capture.agent"), namespace)
    with closing(namespace["capture"]) as capture:
        asyncio.run(namespace["answer"]("Hello", session_id="s-1"))
        exec(find_example("python", "with capture.turn"), namespace)
        assert capture.flush(10)
        counts = capture.counts
        assert (counts.sent, counts.pending, counts.dropped, counts.failed) == (2, 0, 0, 0)

    turns = {}
    while len(turns) < 2:
        for received in client.pull(subscription, max_messages=2).received_messages:
            turn = json.loads(received.message.data)
            turns[turn["session_id"]] = turn
    assert (turns["s-1"]["user_text"], turns["s-1"]["release"]) == ("Hello", "r42")
    expected_fields = {
        "turn_id": saved_ids[0],
        "slice": "billing",
        "user_text": "Where is order 7?",
        "final_text": "It has shipped.",
        "tool_calls": ["look_up_order"],
        "input_tokens": 7,
        "output_tokens": 3,
    }
    assert {name: turns["s-2"][name] for name in expected_fields} == expected_fields


def test_adk_example_records_an_invocation_under_its_id(tmp_path):
    # Imported here, so that collecting the other tests doesn't pay for ADK's slow import.
    from google.adk.agents import BaseAgent
    from google.adk.apps import App
    from google.adk.events import Event
    from google.adk.runners import InMemoryRunner
    from google.genai.types import Content, Part

    from afterword.capture import Capture

    class GreetingAgent(BaseAgent):
        async def _run_async_impl(self, context):
            content = Content(role="model", parts=[Part(text="Hello.")])
            yield Event(author=self.name, invocation_id=context.invocation_id, content=content)

    with closing(Capture(file=tmp_path / "turns.jsonl")) as capture:
        namespace = {"App": App, "root_agent": GreetingAgent(name="greeter"), "capture": capture}
        exec(find_example("python", "CapturePlugin"), namespace)
        [event] = asyncio.run(InMemoryRunner(app=namespace["app"]).run_debug("Hi", quiet=True))

    turn = json.loads((tmp_path / "turns.jsonl").read_text())
    assert (turn["turn_id"], turn["user_text"], turn["final_text"]) == (event.invocation_id, "Hi", "Hello.")


@pytest.mark.usefixtures("input_files")
def test_gate_runs_the_example_case_against_an_agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shop").mkdir()
    Path("shop/agent.py").write_text(GATE_AGENT)
    case = json.loads(find_example("json", "refund-twice"))
    write_json_lines(Path("cases.jsonl"), case, case | {"id": "reorder", "user_text": "Order it again"})
    [command] = [command for command in find_commands() if "--agent" in command]

    result = run_afterword(*shlex.split(command), judge_provider="offline")

    assert result.returncode == 1, result.stderr
    test_cases = ElementTree.parse("gate.xml").iter("testcase")
    has_failed = {test_case.get("name"): test_case.find("failure") is not None for test_case in test_cases}
    assert has_failed == {"refund-twice": False, "reorder": True}


def test_commands_and_options_are_accepted():
    commands = get_command(app).commands
    command_names = set()
    for name, *arguments in map(shlex.split, find_commands() + PROSE_COMMANDS):
        commands[name].make_context(name, arguments)  # Raises a usage error for an unknown option.
        command_names.add(name)
    assert len(command_names) == 18, "every command of 0.1.0 has an example"


def test_environment_variables_are_accepted(monkeypatch):
    variables = dict(re.findall(r"(AFTERWORD_\w+)=(\S+)", "".join(find_examples("sh"))))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert {f"AFTERWORD_{name.upper()}" for name in settings.model_fields_set} == variables.keys()
    assert settings.judge_sample_rates == {"billing": 0.2, "chargeback": 1}
