"""The result of a case at the gate, and the JUnit XML report of all results."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Final, Literal
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from msgspec import Struct

from afterword.gate.cases import EvalCase
from afterword.model.transcript import Transcript

CaseStatus = Literal["passed", "regressed", "undecided", "expired"]

_JUNIT_TAGS: Final[dict[CaseStatus, str]] = {
    "regressed": "failure",
    "undecided": "error",
    "expired": "skipped",
}
# XML 1.0 forbids most of these even as character references, and a terminal would interpret some.
_UNPRINTABLE_PATTERN: Final = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class CaseResult(Struct, frozen=True):
    """The status of one case after the gate has run, and the reason for it."""

    case: EvalCase
    status: CaseStatus
    reason: str = ""
    """Empty if the case passed."""
    transcript: Transcript | None = None
    """The new release's turn, if there was one to score."""


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters, surrogates and noncharacters as backslash escapes."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def build_junit_report(results: Sequence[CaseResult]) -> bytes:
    """Return a JUnit XML document with one test suite, which has a test case for each of `results`."""
    status_counts = Counter(result.status for result in results)
    totals = {
        "name": "afterword gate",
        "tests": str(len(results)),
        "failures": str(status_counts["regressed"]),
        "errors": str(status_counts["undecided"]),
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(status_counts["expired"]))
    suite.extend([_build_testcase_element(result) for result in results])
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _build_testcase_element(result: CaseResult) -> Element:
    """Return the `<testcase>` for `result`. Unless it passed, a child has the reason and the dialogue."""
    case, transcript = result.case, result.transcript
    element = Element("testcase", classname=escape_unprintable(case.slice), name=escape_unprintable(case.id))
    if transcript and transcript.latency_ms is not None:
        element.set("time", f"{transcript.latency_ms / 1000:.3f}")
    if tag := _JUNIT_TAGS.get(result.status):
        details = f"{result.reason}\n\nUser: {case.user_text}\nExpected: {case.expected}"
        if transcript:
            details += f"\nAnswer: {transcript.final_text}"
        SubElement(element, tag, message=escape_unprintable(result.reason)).text = escape_unprintable(details)
    return element
