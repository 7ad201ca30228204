"""End-to-end tests of `afterword replay` and `afterword demo`."""

import gzip
import json
from random import Random

import pytest

from tests.support.anthropic_server import build_error_response
from tests.support.command import (
    get_error_line,
    parse_summary_table,
    run_afterword,
    run_in_process,
    run_replay,
)
from tests.support.inputs import build_end, build_outcome, build_start, to_epoch_ms, write_files
from tests.support.rows import assert_expected_rows, filter_outcome_aggregates, read_rows

CUSTOM_PROVIDER_SOURCE = """
from afterword.judge import Reply

class FailingScoreProvider:
    model, batch_size = "custom", 8

    async def judge(self, requests):
        return [Reply('{"score": 1, "rationale": "No."}') for _ in requests]
"""


@pytest.fixture
def files(tmp_path):
    """Return input files with 20 activations, each with an outcome whose label is not ASCII."""
    inputs = []
    for key in (f"{index:02x}" for index in range(20)):
        inputs += build_start(0, key=key), build_end(0, key=key), build_outcome(9, "très", key=key)
    return write_files(tmp_path, inputs)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_recorded_traffic_gives_exactly_the_expected_rows(recorded, tmp_path, is_shuffled):
    files = {format_name: tmp_path / f"{format_name}.jsonl" for format_name in ("traces", "outcomes")}
    for path in files.values():
        lines = (recorded / path.name).read_text().splitlines()
        path.write_text("\n".join(Random(0).sample(lines, len(lines)) if is_shuffled else lines))
    rows, _ = run_replay(files, tmp_path / "out", deadline_s=3600)
    assert_expected_rows(rows, recorded / "expected.jsonl")
    assert len(rows["verdicts"]) == len(rows["joined"])


@pytest.mark.integration
def test_demo_ignores_settings_and_counts_every_input(tmp_path):
    result = run_afterword("demo", "--out", tmp_path, judge_provider="anthropic", deadline_s="invalid")
    assert result.returncode == 0
    assert all(" INFO " in line for line in result.stderr.splitlines())
    sections, rows = parse_summary_table(result.stdout), read_rows(tmp_path)
    for title, format_name in (("Trace events", "traces"), ("Outcomes", "outcomes")):
        total, disposition_counts = sections[title]
        line_count = len((tmp_path / "input" / f"{format_name}.jsonl").read_text().splitlines())
        assert total == sum(disposition_counts.values()) == line_count
    aggregates = filter_outcome_aggregates(rows["aggregates"])
    for field, stream in (("joined", "joined"), ("judged", "verdicts"), ("no_outcome", "no_outcome")):
        assert sum(row[field] for row in aggregates) == len(rows[stream]) > 0


@pytest.mark.parametrize(
    "as_of",
    ["2026-01-01T00:00:05Z", "2026-01-01 01:00:05+01:00", str(to_epoch_ms(5)), str(to_epoch_ms(5) // 1000)],
)
def test_records_due_after_as_of_stay_pending(files, tmp_path, as_of):
    rows, stdout = run_replay(files, tmp_path / "out", "--as-of", as_of)
    assert [stream for stream in rows if rows[stream]] == ["aggregates"]
    sections = parse_summary_table(stdout)
    assert sections["Activations"] == sections["Outcomes"] == (20, {"pending": 20})


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n \n")]
)
def test_rows_are_independent_of_file_encoding_and_line_endings(files, tmp_path, encoding, newline):
    for path in files.values():
        lines = [json.dumps(json.loads(line), ensure_ascii=False) for line in path.read_text().splitlines()]
        path.write_bytes(newline.join(lines).encode(encoding))
    rows, _ = run_replay(files, tmp_path / "out")
    assert [row["outcome_label"] for row in rows["joined"]] == ["très"] * 20
    assert rows["dead_letters"] == []


def test_invalid_line_becomes_a_dead_letter_with_its_position_and_without_its_content(files, tmp_path):
    for path in files.values():
        path.write_bytes(b'\n{"secret": \xff}\n{"data": "//8="}\n' + path.read_bytes())
    rows, stdout = run_replay(files, tmp_path / "out")
    assert sorted((row["file"], row["line"], row["reason"]) for row in rows["dead_letters"]) == [
        (str(files["outcomes"]), 2, "invalid_json"),
        (str(files["outcomes"]), 3, "invalid_field"),
        (str(files["traces"]), 2, "invalid_json"),
        (str(files["traces"]), 3, "invalid_protobuf"),
    ]
    assert "secret" not in stdout + json.dumps(rows)
    assert len(rows["joined"]) == 20


def test_input_option_can_be_repeated(files, tmp_path):
    first_line, *other_lines = files["outcomes"].read_text().splitlines(keepends=True)
    (second_file := tmp_path / "more-outcomes.jsonl").write_text(first_line)
    files["outcomes"].write_text("".join(other_lines))
    rows, _ = run_replay(files, tmp_path / "out", "--outcomes", second_file)
    assert len(rows["joined"]) == 20


def test_failed_replay_keeps_earlier_results_and_leaves_no_temporary_files(files, tmp_path):
    output_directory = tmp_path / "out"
    rows, _ = run_replay(files, output_directory)
    files["traces"].write_bytes(gzip.compress(b""))
    args = ("replay", "--traces", files["traces"], "--out", output_directory)
    assert "is compressed" in get_error_line(run_in_process(*args, judge_provider="offline"))
    assert read_rows(output_directory) == rows
    assert {path.stem for path in output_directory.iterdir()} == {*rows, "report"}


def test_sampled_verdicts_are_weighted_and_unsampled_rows_are_counted(files, tmp_path):
    rows, _ = run_replay(files, tmp_path / "out", judge_sample_rate=0, judge_sample_rates="s=0.5")
    sampled_ids = {row["trace_id"] for row in rows["joined"] if row["sampled"]}
    weights = {(row["trace_id"], row["weight"]) for row in rows["verdicts"]}
    assert weights == {(trace_id, 2) for trace_id in sampled_ids}
    [aggregate] = filter_outcome_aggregates(rows["aggregates"])
    assert 0 < aggregate["judged"] == len(sampled_ids) == 20 - aggregate["unsampled"] < 20


def test_custom_provider_produces_the_verdicts(files, tmp_path, monkeypatch):
    (tmp_path / "custom_provider.py").write_text(CUSTOM_PROVIDER_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rows, _ = run_replay(files, tmp_path / "out", judge_provider="custom_provider:FailingScoreProvider")
    assert [(row["judge_model"], row["passed"]) for row in rows["verdicts"]] == [("custom", False)] * 20


def test_permanent_judge_outage_gives_judge_errors_and_no_pass_rate(files, tmp_path, anthropic_server):
    anthropic_server.respond = lambda _: build_error_response(529)
    rows, stdout = run_replay(files, tmp_path / "out", judge_provider="anthropic", judge_retry_s=1)
    [aggregate] = filter_outcome_aggregates(rows["aggregates"])
    assert (len(rows["judge_errors"]), aggregate["judge_errors"], aggregate["pass_rate"]) == (20, 20, None)
    assert "answered 529" in stdout


def test_judging_stops_at_the_budget_and_reports_the_pending_count(files, tmp_path, anthropic_server):
    settings = {"judge_provider": "anthropic", "judge_concurrency": 1, "judge_daily_budget_usd": 0.00045}
    rows, stdout = run_replay(files, tmp_path / "out", **settings)
    assert "with 16 pending" in stdout
    [aggregate] = filter_outcome_aggregates(rows["aggregates"])
    assert (aggregate["judged"], aggregate["pending"]) == (4, 16)


@pytest.mark.parametrize(
    ("args", "settings", "expected_error"),
    [
        ("", {}, "nothing to read"),
        ("--traces absent.jsonl", {}, "absent.jsonl is missing"),
        ("--traces traces.jsonl --as-of yesterday", {}, "'yesterday' is not a time"),
        ("--traces outcomes.jsonl", {}, "nothing in outcomes.jsonl could be read as traces"),
        ("--traces traces.jsonl --out traces.jsonl", {}, "traces.jsonl: File exists"),
        ("--traces traces.jsonl", {"judge_provider": "anthropic"}, "ANTHROPIC_API_KEY is not set"),
        ("--traces traces.jsonl", {"judge_provider": "absent:factory"}, "No module named 'absent'"),
        ("--traces traces.jsonl", {"window_s": "-1"}, "AFTERWORD_WINDOW_S"),
    ],
)
def test_user_error_is_reported_in_one_line(files, tmp_path, monkeypatch, args, settings, expected_error):
    monkeypatch.chdir(tmp_path)
    result = run_in_process(
        "replay", "--out", "out", *args.split(), **{"judge_provider": "offline"} | settings
    )
    assert expected_error in get_error_line(result)
