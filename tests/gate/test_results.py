"""The gate's JUnit XML report."""

from datetime import date
from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from afterword.gate.cases import EvalCase
from afterword.gate.results import CaseResult, build_junit_report
from afterword.model.transcript import build_transcript


@given(st.text(st.characters(exclude_categories=())))
@example('\x00\x1b[31m]]></failure>&"\ud800\uffff')
def test_junit_report_is_well_formed_for_any_text(text):
    case = EvalCase(id=text, user_text=text, expected=text, slice=text, date=date(2026, 1, 1))
    transcript = build_transcript(user_text=text, final_text=text, latency_ms=1500)
    results = [
        CaseResult(case=case, status=status, reason=text, transcript=transcript)
        for status in ("passed", "regressed", "regressed", "undecided", "expired")
    ]
    [suite] = ElementTree.fromstring(build_junit_report(results))
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "1"]
    assert [child.tag for test in suite for child in test] == ["failure", "failure", "error", "skipped"]
