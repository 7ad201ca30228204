"""End-to-end tests of the inputs that any agent can send: turn records and OpenTelemetry traces."""

import gzip
import json
import re
from contextlib import closing
from random import Random

from afterword.state.database import RocksDatabase
from tests.support import spans
from tests.support.anthropic_server import build_verdict_response
from tests.support.command import parse_summary_table, run_replay
from tests.support.inputs import (
    OtlpRequest,
    build_end,
    build_outcome,
    build_start,
    build_turn,
    build_turn_outcome,
    get_now_s,
    write_files,
)
from tests.support.rows import filter_outcome_aggregates, sum_aggregate_fields, to_multiset

ALL_INPUTS = ("traces", "turns", "otlp", "outcomes")
RESULT_FIELDS = ("judged", "passed", "not_applicable", "check_errors")
CANCELLATION_CLAIM, BOOKING_CLAIM = "(been|successfully) cancell?ed", "(been|successfully) booked"
AIRLINE_CONFIG = f"""
[checks.latency]
max_ms = 0
[checks.valid_output]
schema = {{type = "object"}}
[checks.claims_backed]
claims = [
    {{says = "{CANCELLATION_CLAIM}", tools = ["cancel_*"]}},
    {{says = "{BOOKING_CLAIM}", tools = ["book_reservation"]}},
]
"""
SENSITIVE_VALUES = {
    "email": "planted.address@example.com",
    "card": "4111 1111 1111 1111",
    "phone": "+44 20 7946 0958",
    "iban": "GB82WEST12345698765432",
    "key": "sk-" + "ant-api03-plantedplantedplantedplanted",
    "member": "MEM-48151623",
}


def write_config(directory, text):
    """Write a config file with `text` in `directory`, and return its path."""
    (path := directory / "afterword.toml").write_text(text)
    return path


def parse_prompt_records(anthropic_server):
    """Return the JSON record in each prompt that `anthropic_server` has received."""
    prompts = (request["messages"][0]["content"] for request in anthropic_server.requests)
    return [json.loads(prompt.removeprefix("<record>").removesuffix("</record>")) for prompt in prompts]


def convert_keys_to_camel_case(record):
    return {re.sub("_(.)", lambda match: match[1].upper(), key): value for key, value in record.items()}


def compute_claims_backed(turn):
    """Return the expected result of the `claims_backed` check for `turn`, or None if it makes no claim."""
    tools_by_claim = {CANCELLATION_CLAIM: "cancel_reservation", BOOKING_CLAIM: "book_reservation"}
    results = [
        tool in turn["tool_calls"]
        for claim, tool in tools_by_claim.items()
        if re.search(claim, turn["final_text"], re.I)
    ]
    return all(results) if results else None


def test_recorded_dialogues_give_exact_check_counts_in_snake_and_camel_case(recorded, tmp_path):
    snake_case_path, camel_case_path = recorded.with_name("airline") / "turns.jsonl", tmp_path / "camel.jsonl"
    turns = [json.loads(line) for line in snake_case_path.read_text().splitlines()]
    camel_case_path.write_text("\n".join(json.dumps(convert_keys_to_camel_case(turn)) for turn in turns))
    config_path = write_config(tmp_path, AIRLINE_CONFIG)
    rows, _ = run_replay({"turns": snake_case_path}, tmp_path / "snake", config=config_path)
    camel_case_rows, _ = run_replay({"turns": camel_case_path}, tmp_path / "camel", config=config_path)
    for stream in rows:
        assert to_multiset(camel_case_rows[stream]) == to_multiset(rows[stream]), stream

    expected_results = {
        "no_error": [not turn["error"] for turn in turns],
        "tools_ok": [not turn["tool_errors"] if turn["tool_calls"] else None for turn in turns],
        "latency": [turn["latency_ms"] <= 0 for turn in turns],
        "valid_output": [False] * len(turns),
        "claims_backed": [compute_claims_backed(turn) for turn in turns],
    }
    for check, results in expected_results.items():
        expected_counts = (100 - results.count(None), results.count(True), results.count(None), 0)
        assert sum_aggregate_fields(rows["aggregates"], check, *RESULT_FIELDS) == expected_counts, check
        assert sum(check in row["failed"] for row in rows["failures"]) == results.count(False)
    assert 0 < sum_aggregate_fields(rows["aggregates"], "claims_backed", "judged")[0] < 100


def test_recorded_traces_give_the_same_verdicts_as_protobuf_json_and_shuffled_requests(recorded, tmp_path):
    def replay_verdicts(paths):
        options = [arg for path in paths for arg in ("--otlp", path)]
        return run_replay({}, tmp_path / "out", *options)[0]["verdicts"]

    protobuf_paths = sorted(recorded.with_name("otlp").glob("*.pb"))
    requests = [
        request
        for path in protobuf_paths
        for request in spans.shuffle_into_requests(path.read_bytes(), Random(0))
    ]
    Random(1).shuffle(requests)
    shuffled_path = tmp_path / "shuffled.jsonl"
    shuffled_path.write_bytes(b"\n".join(map(spans.convert_to_json, requests + requests[::3])))

    verdicts = replay_verdicts(protobuf_paths)
    assert len({row["trace_id"] for row in verdicts}) == len(verdicts) == 6
    json_paths = [path.with_suffix(".json") for path in protobuf_paths]
    assert to_multiset(replay_verdicts(json_paths)) == to_multiset(verdicts)
    assert to_multiset(replay_verdicts([shuffled_path])) == to_multiset(verdicts)


def test_summary_counts_every_turn_and_span(tmp_path):
    protobuf = spans.encode_request(*spans.build_trace(), spans.build_span(1, trace=2), spans.build_span(0))
    request = OtlpRequest(spans.convert_to_json(protobuf))
    turns = [build_turn(0), build_turn(0), build_turn(0, "invalid", latency_ms=-1)]
    files = write_files(tmp_path, [*turns, request, request, OtlpRequest(b"{")])
    rows, stdout = run_replay(files, tmp_path / "out")

    sections = parse_summary_table(stdout)
    assert sections["Turns"] == (3, {"in an activation": 1, "repeats": 1, "unreadable": 1})
    span_count, span_dispositions = sections["Spans"]
    assert span_count == sum(span_dispositions.values()) == 12
    assert sections["Activations"][0] == 2
    assert sorted(row["input"] for row in rows["dead_letters"]) == ["otlp", "otlp", "otlp", "turns"]


def test_check_that_raises_or_does_not_apply_neither_passes_nor_fails(tmp_path):
    (tmp_path / "custom_checks.py").write_text(
        "def evaluate(activation):\n    return eval(activation.final_text)\n"
    )
    config = "[checks.evaluated]\nfunction = 'custom_checks:evaluate'\nslices = ['a']"
    expressions = ["True", "True", "False", "None", "undefined_name", "'not a bool'"]
    turns = [build_turn(0, str(index), final_text=text, slice="a") for index, text in enumerate(expressions)]
    files = write_files(tmp_path, [*turns, build_turn(0, "in-another-slice")])
    rows, _ = run_replay(files, tmp_path / "out", config=write_config(tmp_path, config))
    assert sum_aggregate_fields(rows["aggregates"], "evaluated", *RESULT_FIELDS) == (3, 2, 2, 2)
    assert [(row["trace_id"], row["failed"]) for row in rows["failures"]] == [("2", ["evaluated"])]


def test_response_rubric_omits_the_outcome_and_skips_activations_without_text(anthropic_server, tmp_path):
    anthropic_server.respond = lambda request: build_verdict_response(
        2 if "Judge how well that" in request["system"] else 5
    )
    versions = {"code": "c", "instruction": "i", "model": "m", "tools": "t"}
    inputs = [
        build_turn(0, versions=versions),
        build_turn_outcome(5, "resolved"),
        build_turn(0, "blank", user_text="", final_text=" "),
        build_start(0),
        build_end(0),
    ]
    rows, _ = run_replay(write_files(tmp_path, inputs), tmp_path / "out", judge_provider="anthropic")

    response_record, outcome_record = sorted(parse_prompt_records(anthropic_server), key=len)
    assert response_record == {"activation": outcome_record["activation"]}
    assert response_record["activation"]["final_text"] == "It comes on Friday."
    assert outcome_record["outcome"]["label"] == "resolved"
    totals = sum_aggregate_fields(rows["aggregates"], "response", "judged", "passed", "not_applicable")
    assert totals == (1, 0, 2)
    [failure] = rows["failures"]
    assert (failure["cause"], failure["failed"], failure["score"]) == ("rubric", ["response"], 2)
    assert (failure["transcript"]["user_text"], failure["versions"]) == ("Where is my parcel?", versions)


def test_triggered_verdicts_do_not_change_aggregates(tmp_path):
    turns = [build_turn(0, str(index)) for index in range(200)]
    outcomes = [
        build_turn_outcome(5, "fine" if index % 5 else "thumbs_down", str(index)) for index in range(200)
    ]
    files = write_files(tmp_path, turns + outcomes)
    config_path = write_config(tmp_path, "[[signals]]\nlabels = ['thumbs_down']\njudge = true")
    untriggered_rows, _ = run_replay(files, tmp_path / "untriggered", judge_sample_rate=0.25)
    rows, _ = run_replay(files, tmp_path / "triggered", judge_sample_rate=0.25, config=config_path)

    assert to_multiset(rows["aggregates"]) == to_multiset(untriggered_rows["aggregates"])
    signal_verdicts = [
        row for row in filter_outcome_aggregates(rows["verdicts"]) if row["outcome_label"] == "thumbs_down"
    ]
    assert len(signal_verdicts) == 40 == sum(row["cause"] == "signal" for row in untriggered_rows["failures"])
    assert {(row["triggered"], row["weight"]) for row in signal_verdicts} == {(True, 0), (False, 4)}


def test_signal_in_a_duplicate_outcome_still_produces_a_failure(tmp_path):
    inputs = [build_turn(0), build_turn_outcome(1, "thumbs_up"), build_turn_outcome(2, "thumbs_down")]
    rows, _ = run_replay(write_files(tmp_path, inputs), tmp_path / "out")
    assert [row["reason"] for row in rows["orphaned_outcomes"]] == ["duplicate"]
    [failure] = rows["failures"]
    assert failure["failed"] == ["thumbs_down"]
    assert failure["transcript"]["final_text"]


def test_service_reads_all_three_activation_formats(emulator, service):
    service.set_up(ALL_INPUTS, turns_subscription="r1=turns", otlp_subscription="otlp")
    service.start()
    time_s = get_now_s() - 20
    requests = [
        OtlpRequest(gzip.compress(spans.encode_request(span))) for span in spans.build_trace(1, time_s)
    ]
    service.publish([*reversed(requests), build_turn(time_s), build_start(time_s), build_end(time_s)])
    service.publish(
        [
            build_turn_outcome(time_s + 5),
            build_turn_outcome(time_s + 5, "good", spans.format_trace_id()),
            build_outcome(time_s + 5),
        ]
    )
    rows = service.wait_until(lambda rows: (len(rows["verdicts"]), len(rows["joined"])) == (5, 3))
    joined = sorted((row["release"], row["input_tokens"]) for row in rows["joined"])
    assert joined == [("default", 0), ("default", 30), ("r1", 0)]


def read_state_bytes(state_directory):
    """Return the bytes of every file in `state_directory`, and of RocksDB's entries after decompression."""
    file_bytes = b"".join(path.read_bytes() for path in state_directory.rglob("*") if path.is_file())
    with closing(RocksDatabase(state_directory / "rocksdb")) as database:
        return file_bytes + b"".join(key + value for key, value in database.scan(b"\0", b"\xff"))


def test_personal_data_reaches_no_state_prompt_row_or_log(
    fake, service, anthropic_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_LOG", "debug")
    anthropic_server.respond = lambda _: build_verdict_response(1)
    (tmp_path / "custom_checks.py").write_text("def leak(activation):\n    raise ValueError(activation)\n")
    config = "[redact]\nmember = 'MEM-\\d+'\n[checks.leaky]\nfunction = 'custom_checks:leak'"
    service.set_up(ALL_INPUTS, turns_subscription="turns", otlp_subscription="otlp")
    service.start(config=write_config(tmp_path, config), judge_provider="anthropic")

    time_s, email = get_now_s() - 20, SENSITIVE_VALUES["email"]
    harmless_prefix = "Order 100234567 of 2027-01-05, for $1,250.00: "
    text = harmless_prefix + ", and ".join(SENSITIVE_VALUES.values())
    names = {"session_id": email, "slice": email, "release": email}
    trace = spans.build_trace(1, time_s, question=text, answer=text, attributes=names)
    failed_span = spans.build_model_span(2, 1, time_s, time_s, question=text, error=text, name=text, trace=2)
    service.publish(
        [
            build_turn(
                time_s, email, user_text=text, final_text=text, error=text, tool_calls=[email], **names
            ),
            build_turn(time_s, "invalid", user_text=text, latency_ms=text),
            build_turn_outcome(time_s + 5, text[-150:], email),
            build_turn_outcome(time_s + 5, email, f"orphan-{email}") | {"event_time_ms": 1_000_000_000_000},
            OtlpRequest(spans.encode_request(*trace)),
            OtlpRequest(spans.encode_request(failed_span)),
            OtlpRequest(text.encode()),
            build_start(time_s, **names),
        ]
    )
    expected_counts = {"failures": 4, "dead_letters": 2, "orphaned_outcomes": 1}
    rows = service.wait_until(
        lambda rows: {stream: len(rows[stream]) for stream in expected_counts} == expected_counts
    )
    service.stop()

    contents = {
        "state": read_state_bytes(service.members[0]["state_dir"]).decode(errors="replace"),
        "judge": json.dumps(anthropic_server.requests),
        "outputs": json.dumps([rows, service.attributes]),
    }
    for destination, content in contents.items():
        assert f"{harmless_prefix}[EMAIL]" in content, destination
    for destination, content in (contents | {"log": service.read_log()}).items():
        assert [kind for kind, value in SENSITIVE_VALUES.items() if value in content] == [], destination
    assert "the check leaky raised" in service.read_log()
