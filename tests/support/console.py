"""Test support for the console: a server process, a browser, and builders of output rows."""

import shutil
import subprocess
from contextlib import contextmanager

from afterword.model.rows import AggregateRow, FailureRow, JoinedRow, VerdictRow, compute_row_id
from afterword.model.transcript import Transcript
from tests.support.command import COMMAND, build_environment
from tests.support.emulator import find_free_port

HOUR_MS = 3_600_000
START_MS = 1_767_225_600_000
_OFFLINE_CHROMIUM_ARGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def serve_console(directory, *args, **settings):
    """Run `afterword console` on `directory` and yield its URL. Asserts that it exits with 0 on SIGTERM."""
    address = f"127.0.0.1:{find_free_port()}"
    command = [*COMMAND, "console", directory, "--address", address, *args]
    with subprocess.Popen(
        command, env=build_environment(**settings), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert address in process.stdout.readline()
            yield f"http://{address}"
        finally:
            process.terminate()
        assert process.wait(30) == 0


def find_chromium():
    """Return the path of a Chromium executable on the PATH, or None."""
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def open_browser_page():
    """Yield a Playwright page in a headless Chromium that resolves no host but 127.0.0.1."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_OFFLINE_CHROMIUM_ARGS)
        yield browser.new_page(viewport={"width": 1280, "height": 800})
        browser.close()


def build_activation_fields(index, time_ms=START_MS, session_id=None, release="r1", slice="billing"):
    """Return the fields of `ActivationRow`, except `row_id`, for the trace `t<index>`."""
    return {
        "agent_id": "agent",
        "event_time_ms": time_ms,
        "trace_id": f"t{index}",
        "entity_key": "",
        "seq": 0,
        "started_ms": time_ms,
        "session_id": session_id or f"s{index}",
        "release": release,
        "slice": slice,
        "activation_status": "completed",
        "input_tokens": 0,
        "output_tokens": 0,
        "billed_llm_calls": 0,
        "truncated": False,
        "versions": None,
        "span_id": None,
    }


def build_judged_fields(index, weight=1.0, version="v1", **activation):
    """Return the fields of `JudgedRow`, except `row_id`, for the rubric `response` on trace `t<index>`."""
    return build_activation_fields(index, **activation) | {
        "scenario": "",
        "outcome_label": "",
        "scorer": "response",
        "judge_prompt_version": version,
        "judge_model": "judge",
        "weight": weight,
        "triggered": not weight,
        "prompt_truncated": False,
    }


def build_text_transcript(user_text, final_text="No."):
    """Return a transcript of `user_text` and `final_text`, without tool calls."""
    return Transcript(
        user_text=user_text, final_text=final_text, tool_calls=(), latency_ms=None, error="", truncated=False
    )


def build_verdict(index, passed=True, user_text="Why?", rationale="Because.", **judged):
    """Return a verdict on the trace `t<index>`. It has no transcript if `user_text` is empty."""
    return VerdictRow(
        row_id=compute_row_id("verdict", index),
        **build_judged_fields(index, **judged),
        score=5 if passed else 1,
        passed=passed,
        rationale=rationale,
        cost_usd=0.25,
        transcript=build_text_transcript(user_text) if user_text else None,
    )


def build_failure(index, user_text, final_text="No.", cause="rubric", scorer="response", **activation):
    """Return a failure of `scorer` on the trace `t<index>`."""
    return FailureRow(
        row_id=compute_row_id("failure", index, scorer),
        **build_activation_fields(index, **activation),
        scenario="",
        outcome_label="",
        cause=cause,
        failed=[scorer],
        score=None,
        rationale=None,
        transcript=build_text_transcript(user_text, final_text),
    )


def build_joined_row(index, sampled):
    """Return a joined row for the trace `t<index>` and a resolved ticket."""
    return JoinedRow(
        row_id=compute_row_id("joined", index),
        **build_activation_fields(index),
        scenario="ticket",
        outcome_label="resolved",
        ambiguous=False,
        sampled=sampled,
    )


def build_aggregate(hour, judged, passed, release="r1", slice="billing", version="v1", **overrides):
    """Return the aggregate of the window that starts `hour` hours after `START_MS`, with unit weights."""
    start_ms = START_MS + hour * HOUR_MS
    fields = dict.fromkeys(AggregateRow.__struct_fields__, 0)
    fields |= {"row_id": "", "agent_id": "agent", "release": release, "slice": slice, "scenario": ""}
    fields |= {"scorer": "response", "judge_prompt_version": version, "judge_model": "judge"}
    fields |= {"window_start_ms": start_ms, "window_end_ms": start_ms + HOUR_MS}
    fields |= {"status": "ok", "partial": False, "outcome_labels": []}
    fields |= dict.fromkeys(("joined", "judged", "weighted_judged", "sum_mm"), judged)
    fields |= dict.fromkeys(("passed", "weighted_passed", "sum_my", "sum_yy"), passed)
    return AggregateRow(**fields | overrides)
