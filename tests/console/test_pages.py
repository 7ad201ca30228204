"""The console's pages and access control, through Flask's test client."""

import html
import re
from random import Random

import pytest
from msgspec.structs import replace

from afterword.config.settings import Settings
from afterword.console.app import create_app
from afterword.console.retention import delete_expired_rows
from afterword.console.review import cluster_failures
from afterword.model.rows import AggregateRow, AlertRow, JudgeErrorRow, NoOutcomeRow, UnmatchedOutcomeRow
from afterword.scoring.sampling import Sampler
from tests.support.console import (
    HOUR_MS,
    START_MS,
    build_activation_fields,
    build_aggregate,
    build_failure,
    build_joined_row,
    build_judged_fields,
    build_verdict,
)
from tests.support.tasks import build_outcome_task

PAGE_PATHS = ("/", "/rows", "/trace?id=t1", "/label", "/calibration", "/review", "/cases")


@pytest.fixture
def insert_rows(insert_rows):
    """Extend `insert_rows` to add each aggregate's total over all slices, as the real stream does."""
    return lambda *rows: insert_rows(
        *rows, *(replace(row, slice="*") for row in rows if isinstance(row, AggregateRow))
    )


def build_alert(state):
    """Return a `silent_slice` alert in `state`."""
    fields = {
        "row_id": state,
        "agent_id": "agent",
        "event_time_ms": START_MS,
        "alert_id": "a",
        "state": state,
    }
    fields |= {
        "alert": "silent_slice",
        "advisory": True,
        "message": "No traffic in billing.",
        "trace_ids": [],
    }
    return AlertRow(
        **dict.fromkeys(AlertRow.__struct_fields__) | fields | {"release": "*", "slice": "billing"}
    )


def extract_links(http_client, path, prefix):
    """Return the targets of the links on the page `path` that start with `prefix`."""
    return [
        html.unescape(link)
        for link in re.findall(f'href="({re.escape(prefix)}[^"]*)"', http_client.get(path).text)
    ]


@pytest.mark.parametrize("path", PAGE_PATHS)
def test_empty_store_shows_an_empty_state(get_page_text, path):
    assert re.search("Nothing|No ", get_page_text(path))


@pytest.mark.parametrize("seed", range(3))
def test_row_order_and_duplicates_do_not_change_the_overview(insert_rows, get_page_text, seed):
    rows = [
        build_aggregate(0, 100, passed, revision=revision) for revision, passed in enumerate((10, 50, 90))
    ]
    rows += [build_verdict(1), build_verdict(2), build_alert("firing"), build_alert("resolved")]
    insert_rows(*Random(seed).sample(2 * rows, 2 * len(rows)))
    page = get_page_text("/")
    assert "r1 90.0% 82.6\N{EN DASH}94.5 100 baseline" in page
    assert "Judge spend $0.5000 Verdicts 2" in page
    assert "No alert is firing. Recently resolved" in page


def test_releases_are_compared_only_in_shared_windows_and_one_scorer_version(insert_rows, get_page_text):
    insert_rows(
        build_aggregate(0, 100, 10),
        build_aggregate(3, 100, 90),
        build_aggregate(3, 100, 80, "r2"),
        build_aggregate(6, 100, 50, "r2", version="v2"),
    )
    page = get_page_text("/")
    assert re.search(r"r2 v1 80.0% \S+ 100 \N{MINUS SIGN}10.0 r2 v2 50.0% \S+ 100 \N{EN DASH}", page)
    assert "new version" in page


def test_alert_marks_only_its_series(insert_rows, get_page_text):
    fields = {"alert": "drift", "release": "r1", "scorer": "response", "judge_prompt_version": "v1"}
    insert_rows(build_aggregate(0, 100, 50), build_aggregate(0, 100, 60, judge_model="other"))
    insert_rows(replace(build_alert("firing"), **fields, judge_model="judge"))
    assert re.search(r"r1 50.0% \S+ 100 drift r1 60.0% \S+ 100 baseline", get_page_text("/"))


def test_small_sample_shows_no_rate(insert_rows, get_page_text):
    insert_rows(build_aggregate(0, 5, 4))
    assert "r1 Not enough data 5" in get_page_text("/")


def test_omitted_slices_are_linked(insert_rows, http_client, get_page_text):
    insert_rows(*(build_aggregate(0, 100 - index, 50, slice=f"s{index}") for index in range(20)))
    assert "Smaller slices: s11" in get_page_text("/")
    assert (
        " s19 "
        in get_page_text(extract_links(http_client, "/", "/?days=7&amp;scorer=response&amp;slice")[-1]).split(
            "Smaller"
        )[0]
    )


def test_chart_point_links_to_each_of_its_verdicts_once(insert_rows, http_client):
    insert_rows(
        build_aggregate(0, 120, 120),
        build_aggregate(1, 1, 1),
        *(build_verdict(index) for index in range(120)),
    )
    insert_rows(
        build_verdict(200, time_ms=START_MS + HOUR_MS),
        build_verdict(201, slice="other"),
        build_verdict(202, version="v0"),
    )
    pages, trace_links = extract_links(http_client, "/", "/rows")[:1], []
    for page in pages:
        trace_links += extract_links(http_client, page, "/trace?")
        pages += [link for link in extract_links(http_client, page, "/rows") if "after=" in link]
    assert sorted(trace_links) == sorted(f"/trace?id=t{index}" for index in range(120))


def test_bad_outcome_is_listed_by_activation_start_time(insert_rows, http_client):
    insert_rows(
        replace(build_failure(1, "a"), event_time_ms=START_MS + HOUR_MS),
        build_failure(2, "b", time_ms=START_MS + 1),
    )
    path = f"/rows?scorer=no_bad_outcome&since={START_MS}&until={START_MS + 1}"
    assert extract_links(http_client, path, "/trace?") == ["/trace?id=t1"]


def test_check_listing_matches_the_exact_name(insert_rows, http_client):
    insert_rows(
        build_failure(1, "a", cause="check", scorer="latency"),
        build_failure(2, "b", cause="check", scorer="latency_2"),
    )
    assert extract_links(http_client, "/rows?scorer=latency", "/trace?") == ["/trace?id=t1"]


@pytest.mark.parametrize(
    ("row", "expected_text"),
    [
        (build_joined_row(1, sampled=False), "Not sampled"),
        (build_joined_row(1, sampled=True), "Pending"),
        (
            JudgeErrorRow(row_id="e", **build_judged_fields(1), judge_error="refused", detail=""),
            "response gave no score: refused",
        ),
        (NoOutcomeRow(row_id="n", **build_activation_fields(1)), "None arrived by the deadline"),
        (
            UnmatchedOutcomeRow(
                row_id="o",
                agent_id="agent",
                event_time_ms=START_MS,
                reason="no_activation",
                scenario="ticket",
                label="ok",
                turn_id="t1",
            ),
            "matched no activation",
        ),
        (build_failure(1, "a", cause="check", scorer="latency"), "Failed check latency"),
        (build_verdict(2), "No row has this id"),
    ],
)
def test_trace_page_explains_a_missing_score(insert_rows, get_page_text, row, expected_text):
    insert_rows(row)
    assert expected_text in get_page_text("/trace", id="t1")


def test_displayed_sample_hash_matches_the_sampler(get_page_text):
    rate = float(re.search(r"rates over ([\d.]+)%", get_page_text("/trace", id="s1"))[1]) / 100
    activation = replace(build_outcome_task().activation, session_id="s1")
    weights = [Sampler(default_rate=rate + offset).sample(activation) for offset in (-0.001, 0.001)]
    assert [bool(weight) for weight in weights] == [False, True]


def test_user_text_is_escaped_on_every_page(insert_rows, store, http_client):
    text = "<i x='\">{{ 7*7 }}&#;%"
    dimensions = {"slice": text, "release": text, "session_id": text}
    rows = [
        build_verdict(1, False, text, rationale=text, **dimensions),
        build_failure(1, text, text, **dimensions),
    ]
    insert_rows(*rows, build_aggregate(0, 50, 40, text, text), replace(build_alert("firing"), message=text))
    cluster_failures(store)
    pages = [http_client.get(path).text for path in PAGE_PATHS if path not in ("/calibration", "/cases")]
    http_client.post("/label", data={"verdict": rows[0].row_id, "label": "fail"})
    http_client.post("/review", data={"failure": rows[1].row_id, "decision": "confirm", "expected": text})
    pages += [
        http_client.get(path).text
        for path in ("/calibration", "/cases", extract_links(http_client, "/", "/rows")[0])
    ]
    for page in pages:
        assert "<i x" not in page
        assert text in html.unescape(page)
    assert "/trace?id=t1" in pages[-1]


@pytest.mark.parametrize(
    "path", ["/?days=soon", "/rows?since=-1", f"/rows?after=1&after={2**64}", "/cases?skip=x"]
)
def test_invalid_query_returns_400(http_client, path):
    assert http_client.get(path).status_code == 400


def test_retention_deletes_old_rows_and_retains_a_firing_alert(insert_rows, store, get_page_text):
    insert_rows(
        build_verdict(1),
        build_aggregate(0, 50, 50),
        build_alert("firing"),
        build_verdict(2, time_ms=START_MS + 9 * HOUR_MS),
    )
    assert not delete_expired_rows(store, START_MS + 5 * HOUR_MS)
    assert "No row has this id" in get_page_text("/trace", id="t1")
    assert re.search("No traffic in billing.*Nothing is scored yet.*Verdicts 1", get_page_text("/"))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, 303),
        ({"Origin": "http://localhost"}, 303),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://localhost:81"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example", "Sec-Fetch-Site": "same-origin"}, 403),
    ],
)
def test_only_same_origin_requests_can_write(insert_rows, http_client, get_page_text, headers, status):
    insert_rows(row := build_verdict(1))
    form = {"verdict": row.row_id, "label": "fail"}
    assert http_client.post("/trace", data=form, headers=headers).status_code == status
    assert ("Not blind" in get_page_text("/trace", id="t1")) == (status == 303)


def test_token_is_required_for_every_page_on_any_host(store, tmp_path):
    http_client = create_app(tmp_path, Settings(console_token="é" * 16)).test_client()
    for path in (*PAGE_PATHS, "/cases.jsonl"):
        credentials = (None, ("", "wrong"), ("anyone", "é" * 16))
        responses = [
            http_client.get(path, auth=auth, headers={"Host": "console.example"}) for auth in credentials
        ]
        assert [response.status_code for response in responses] == [401, 401, 200]
        assert all(
            "default-src 'none'" in response.headers["Content-Security-Policy"] for response in responses
        )
