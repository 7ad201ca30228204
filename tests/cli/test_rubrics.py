"""End-to-end tests of custom rubrics, dry runs and adaptive sampling."""

import json
from collections import defaultdict
from subprocess import PIPE, Popen

import pytest

from tests.simulation.service import SimulatedService
from tests.support.anthropic_server import build_verdict_response
from tests.support.command import (
    COMMAND,
    build_environment,
    build_file_options,
    get_error_line,
    run_in_process,
    run_replay,
)
from tests.support.inputs import build_turn, build_turn_outcome, to_epoch_ms, write_files
from tests.support.rows import sum_aggregate_fields
from tests.support.scripted_provider import ScriptedProvider

RUBRICS = """
[rubrics.response]
enabled = false
[rubrics.tone]
criteria = "Polite."
[rubrics.tone_next]
scorer = "tone"
criteria = "Very polite."
scale = "pass/fail"
model = "claude-sonnet-5-5"
[rubrics.fair]
judges = "outcome"
criteria = "Fair."
slices = ["billing"]
[rubrics.whole]
judges = "session"
criteria = "Helpful."
"""


@pytest.fixture
def config_path(tmp_path):
    """Return the path of a config file with `RUBRICS`."""
    (path := tmp_path / "afterword.toml").write_text(RUBRICS)
    return path


@pytest.fixture
def files(tmp_path):
    """Return input files with 20 sessions of three turns and their outcomes. Half are in `billing`."""
    inputs = []
    for index in range(60):
        fields = {"session_id": f"s{index % 20}", "slice": "billing" if index % 2 else "other"}
        inputs.append(build_turn(index, str(index), user_text=f"Q{index}", **fields))
        inputs.append(build_turn_outcome(99, "good", str(index)))
    return write_files(tmp_path, inputs)


def test_rubrics_share_one_sample_and_dry_run_prints_their_exact_prompts(
    files, config_path, tmp_path, anthropic_server
):
    anthropic_server.respond = lambda _: build_verdict_response(1)
    settings = {"config": config_path, "judge_provider": "anthropic", "judge_sample_rate": 0.5}
    rows, _ = run_replay(files, tmp_path / "out", **settings)

    session_ids = defaultdict(list)
    for row in rows["verdicts"]:
        session_ids[row["scorer"], row["judge_model"], row["passed"]].append(row["session_id"])
    sampled_ids = session_ids["whole", "claude-haiku-5-5", False]
    assert sorted(session_ids["tone", "claude-haiku-5-5", False]) == sorted(3 * sampled_ids)
    assert sorted(session_ids["tone", "claude-sonnet-5-5", True]) == sorted(3 * sampled_ids)
    assert sum_aggregate_fields(rows["aggregates"], "whole", "joined", "judged") == (20, len(sampled_ids))
    assert sum_aggregate_fields(rows["aggregates"], "fair", "joined", "not_applicable") == (30, 30)
    assert sum_aggregate_fields(rows["aggregates"], "response", "joined") == (0,)

    prompts = [request["messages"][0]["content"] for request in anthropic_server.requests]
    session = json.loads(next(prompt for prompt in prompts if "earlier_turns" in prompt).splitlines()[1])
    first_index, *later_indexes = (
        int(turn["user_text"].removeprefix("Q"))
        for turn in (*session["earlier_turns"], session["activation"])
    )
    assert later_indexes == [first_index + 20, first_index + 40]

    stdout = run_in_process("replay", *build_file_options(files), "--dry-run", **settings).stdout
    assert all(prompt in stdout for prompt in prompts)
    assert f"there would be {len(prompts)}:" in stdout
    assert len(anthropic_server.requests) == len(prompts)


def test_rubric_option_selects_one_rubric(files, config_path, tmp_path):
    rows, _ = run_replay(files, tmp_path / "out", "--rubric", "tone_next", config=config_path)
    assert [(row["scorer"], row["score"]) for row in rows["verdicts"]] == [("tone", 1)] * 60


def test_rubric_option_rejects_an_unknown_key(files, config_path):
    args = ("replay", "--turns", files["turns"], "--dry-run", "--rubric", "tome")
    result = run_in_process(*args, config=config_path, judge_provider="anthropic")
    assert "tome is none of" in get_error_line(result)


@pytest.mark.parametrize("hour_of_day", [0, 12, 23])
def test_small_budget_lowers_the_sample_rate_and_raises_an_alert(tmp_path, hour_of_day):
    provider = ScriptedProvider()
    with SimulatedService(
        tmp_path,
        start_ms=to_epoch_ms(3600 * hour_of_day),
        provider=provider,
        judge_provider="anthropic",
        judge_daily_budget_usd=0.02,
        window_s=10,
    ) as service:
        service.publish([build_turn(service.now_s, str(index)) for index in range(2000)])
        rows = service.start().run_until(
            lambda rows: (
                sum_aggregate_fields(rows["aggregates"], "response", "joined", "pending") == (2000, 0)
            )
        )
        assert 0 < len(provider.requests) <= 200
        assert sum_aggregate_fields(rows["aggregates"], "response", "unsampled") >= (1800,)
        service.run_until(lambda rows: "sampling_reduced" in [row["alert"] for row in rows["alerts"]], 60)


def test_dry_run_prints_utf8_and_exits_when_stdout_is_closed(tmp_path):
    files = write_files(tmp_path, [build_turn(0, str(index), user_text="é" * 1000) for index in range(200)])
    command = [*COMMAND, "replay", "--turns", files["turns"], "--dry-run"]
    environment = build_environment() | {"PYTHONIOENCODING": "ascii"}
    with Popen(command, stdout=PIPE, stderr=PIPE, env=environment) as process:
        assert "é".encode() in process.stdout.read(10_000)
        process.stdout.close()
        assert b"cannot print the prompts" in process.stderr.read()
