"""The file formats of eval cases."""

from datetime import date
from pathlib import Path

import pytest
from msgspec.structs import replace

from afterword.errors import AfterwordError
from afterword.gate.cases import EvalCase, encode_adk_evalset, encode_cases, read_cases

FORMAT_1_CASES_PATH = Path(__file__).parents[1] / "fixtures" / "format-1" / "console" / "cases.jsonl"
PERMANENT_CASE = EvalCase(
    id="a", user_text="Größe?\n\u2028<b>", expected="Asks for the order.", date=date(2026, 3, 1)
)
EXPIRING_CASE = replace(PERMANENT_CASE, id="b", failed=("tools_ok",), expires=date(2026, 4, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_cases_round_trip_sorted_by_id(tmp_path, encoding):
    path = tmp_path / "cases.jsonl"
    path.write_text(encode_cases([EXPIRING_CASE, PERMANENT_CASE]).decode() + "\n", encoding, newline="\r\n")
    assert read_cases(path) == [PERMANENT_CASE, EXPIRING_CASE]


def test_format_1_cases_round_trip_byte_for_byte():
    assert encode_cases(read_cases(FORMAT_1_CASES_PATH)) == FORMAT_1_CASES_PATH.read_bytes()


@pytest.mark.parametrize(
    ("original", "replacement", "expected_error"),
    [
        (b'"version":1', b'"version":2', "line 1.*version"),
        (b'"id":"b"', b'"id":"a"', "line 2.*the id a"),
        (b"expires", b"expiry", "unknown field `expiry`"),
        (b"Asks for the order.", b" ", "expected"),
        (b"Asks", b"\xff", "UTF-8"),
    ],
)
def test_file_with_invalid_line_is_rejected(tmp_path, original, replacement, expected_error):
    path = tmp_path / "cases.jsonl"
    path.write_bytes(encode_cases([PERMANENT_CASE, EXPIRING_CASE]).replace(original, replacement))
    with pytest.raises(AfterwordError, match=expected_error):
        read_cases(path)


def test_case_is_expired_from_its_expiry_date():
    assert not EXPIRING_CASE.is_expired(date(2026, 3, 31))
    assert EXPIRING_CASE.is_expired(date(2026, 4, 1))
    assert not PERMANENT_CASE.is_expired(date.max)


def test_adk_loads_exported_eval_set(tmp_path):
    # Imported here, because ADK takes seconds to load.
    from google.adk.evaluation.local_eval_sets_manager import load_eval_set_from_file

    path = tmp_path / "shop.evalset.json"
    path.write_bytes(encode_adk_evalset([EXPIRING_CASE, PERMANENT_CASE], "shop agent-1"))
    eval_set = load_eval_set_from_file(str(path), "unused")
    assert eval_set.eval_set_id == "shop_agent_1"
    assert [case.eval_id for case in eval_set.eval_cases] == ["a", "b"]
    case = eval_set.eval_cases[0]
    assert case.conversation[0].user_content.parts[0].text == PERMANENT_CASE.user_text
    assert case.rubrics[0].rubric_content.text_property == PERMANENT_CASE.expected
