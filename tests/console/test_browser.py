"""The end-to-end workflow from an alert to the gate, in headless Chromium. The labels are scripted."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.command import run_afterword
from tests.support.console import find_chromium, open_browser_page, serve_console

AGENT_SOURCE = """
def without_refund(question):
    return {"final_text": "I have refunded it.", "tool_calls": ["lookup_invoice"]}

def with_refund(question):
    return {"final_text": "I have refunded it.", "tool_calls": ["lookup_invoice", "issue_refund"]}
"""

expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    """Yield a browser page, then assert that it logged no CSP or load error and requested only local URLs."""
    if not find_chromium():
        pytest.skip("needs Chromium on the PATH")
    with open_browser_page() as page:
        messages, requests = [], []
        page.on("console", lambda message: messages.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert messages == []
    assert all(url.startswith(("http://127.0.0.1:", "file:")) for url in requests)


def test_demo_alert_leads_to_a_case_that_makes_the_gate_reject_the_release(page, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    assert run_afterword("demo", "--out", output_directory).returncode == 0
    page.goto((output_directory / "report.html").as_uri())
    expect(page.locator(".alert", has_text="no_bad_outcome in billing dropped")).to_be_visible()
    expect(page.locator(".totals")).to_have_css("display", "grid")
    report_panel_text = page.locator(".panel").first.inner_text()

    with serve_console(output_directory) as base_url:
        assert "wait for review" in run_afterword("harvest", output_directory).stdout
        page.goto(base_url)
        assert page.locator(".panel").first.inner_text() == report_panel_text
        page.locator(".alert", has_text="outcome for refund_review").get_by_text("See failures").click()
        page.locator("a.row", has_text="refund one").first.click()
        expect(page.locator(".message").first).to_contain_text("charged twice")
        user_text = page.locator(".message").first.inner_text()
        page.get_by_role("button", name="Fail").click()
        expect(page.get_by_role("button", name="Fail", pressed=True)).to_be_visible()

        page.get_by_role("link", name="Make a case").click()
        page.get_by_label("What should the agent have done?").fill("Refunds the second charge.")
        page.get_by_role("button", name="Confirm as a case").click()
        page.get_by_role("link", name="Cases").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Export JSON Lines").click()
        download.value.save_as(cases_path := tmp_path / "cases.jsonl")

        page.goto(f"{base_url}/label")
        for key in "pfbp":
            with page.expect_navigation():
                page.keyboard.press(key)
        expect(page.get_by_text("2 of 100 today")).to_be_visible()

    case = json.loads(cases_path.read_text())
    assert (case["user_text"], case["release"], case["slice"]) == (user_text, "r42", "billing")
    assert run_afterword("export", output_directory).stdout == cases_path.read_text()

    (tmp_path / "releases.py").write_text(AGENT_SOURCE)
    monkeypatch.chdir(tmp_path)
    settings = {"judge_provider": "offline", "config": output_directory / "input" / "afterword.toml"}
    failing_run, passing_run = (
        run_afterword("gate", "--cases", cases_path, "--agent", f"releases:{name}", **settings)
        for name in ("without_refund", "with_refund")
    )
    assert (failing_run.returncode, passing_run.returncode) == (1, 0)
    assert "claims_backed" in failing_run.stdout

    assert "Cases: 1" in run_afterword("erase", output_directory, case["session_id"]).stdout
    assert run_afterword("export", output_directory).stdout == ""
