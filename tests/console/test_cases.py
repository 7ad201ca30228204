"""Clustering of failures, reviews, cases and erasure. The reviews and labels are scripted."""

import json
from datetime import date

import pytest

from afterword.console import cases, review
from afterword.console.retention import erase_session
from afterword.errors import AfterwordError
from afterword.redaction import Redactor
from tests.support.console import build_failure, build_verdict

REFUND_TEXT = "I was charged twice for order {} and would like one of the charges back"
PARCEL_TEXT = "Tracking says that parcel {} was delivered but there is nothing at my door"


def compute_cluster_sizes(store):
    """Rebuild the review queue, and return the sizes of its clusters."""
    review.cluster_failures(store)
    return [size for _, size in review.get_review_queue(store)]


def confirm_case(store, row):
    """Confirm the failure `row` as a case."""
    assert review.record_review(store, row.row_id, "Refund it.", date(2026, 1, 2))


@pytest.fixture
def failures(insert_rows):
    """Insert failures that form clusters of 5 and 3 activations, and return one row for each activation."""
    rows = [
        build_failure(index, (REFUND_TEXT if index < 5 else PARCEL_TEXT).format(index)) for index in range(8)
    ]
    insert_rows(
        *rows, build_failure(0, REFUND_TEXT.format(0), cause="check", scorer="latency"), build_failure(9, "")
    )
    return rows


def test_clusters_are_queued_largest_first_and_create_no_case_without_review(store, failures):
    assert compute_cluster_sizes(store) == [5, 3]
    assert cases.export_cases(store, None) == b""


@pytest.mark.parametrize("decision", ["confirm", "reject"])
def test_reviewed_cluster_is_not_queued_again(store, insert_rows, http_client, failures, decision):
    review.cluster_failures(store)
    http_client.post(
        "/review", data={"failure": failures[2].row_id, "decision": decision, "expected": "Refund it."}
    )
    assert [size for _, size in review.get_review_queue(store)] == [3]
    insert_rows(build_failure(20, "Hi, " + REFUND_TEXT.format(20)))
    assert compute_cluster_sizes(store) == [3]
    assert len(cases.list_confirmed_cases(store)) == (decision == "confirm")


def test_confirmation_requires_the_expected_behavior(store, http_client, failures):
    form = {"failure": failures[0].row_id, "decision": "confirm", "expected": " \r\n"}
    assert http_client.post("/review", data=form).status_code == 400
    assert compute_cluster_sizes(store) == [5, 3]


def test_failure_labeled_as_a_pass_is_not_clustered(store, insert_rows, http_client, failures):
    insert_rows(row := build_verdict(7, passed=False))
    http_client.post("/trace", data={"verdict": row.row_id, "label": "pass"})
    assert compute_cluster_sizes(store) == [5, 2]


def test_case_records_its_source_and_can_be_expired(store, http_client, failures):
    confirm_case(store, failures[0])
    case = json.loads(http_client.get("/cases.jsonl").data)
    source_fields = {
        "trace_id": "t0",
        "release": "r1",
        "date": "2026-01-02",
        "failed": ["latency", "response"],
    }
    assert case.items() >= source_fields.items()
    assert len(http_client.get("/cases.evalset.json").json["eval_cases"]) == 1
    with pytest.raises(AfterwordError, match="no confirmed case"):
        cases.expire_cases(store, [case["id"], "other"], cases.get_utc_date())
    assert json.loads(http_client.get("/cases.jsonl").data) == case

    http_client.post("/cases", data={"expire": case["id"]})
    assert json.loads(http_client.get("/cases.jsonl").data) == case | {"expires": str(cases.get_utc_date())}
    assert http_client.get("/cases.evalset.json").json["eval_cases"] == []
    assert compute_cluster_sizes(store) == [3]


def test_erased_session_is_removed_from_disk_and_not_inserted_again(
    store, insert_rows, get_page_text, tmp_path
):
    session_rows = [
        *(
            build_failure(index, f"zanzibar {index} " * index, session_id="zanzibar-session")
            for index in range(1, 900, 9)
        ),
        build_verdict(1, False, "zanzibar", rationale="zanzibar", session_id="zanzibar-session"),
    ]
    for index, row in enumerate(session_rows):
        insert_rows(row, build_failure(1000 + index, "unrelated " * index))
    get_page_text("/label")
    review.cluster_failures(store)
    confirm_case(store, session_rows[0])

    def read_store_files():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    assert b"zanzibar" in read_store_files()
    counts = erase_session(store, "zanzibar-session")
    insert_rows(*session_rows)
    assert (counts.row_count, counts.case_count) == (len(session_rows), 1)
    assert b"zanzibar" not in read_store_files()
    assert b"unrelated" in read_store_files()
    assert "has been erased" in get_page_text("/trace", id="zanzibar-session")
    assert "Nothing to label" in get_page_text("/label")


@pytest.mark.parametrize("session_id", ["ann@example.com", "member 7"])
def test_pseudonymized_session_is_found_and_erased_by_its_original_id(
    store, insert_rows, get_page_text, session_id
):
    insert_rows(
        row := build_failure(
            1, "Why?", session_id=Redactor({"member": r"member \d"}).pseudonymize(session_id)
        )
    )
    confirm_case(store, row)
    assert "The traces of this session" in get_page_text("/trace", id=session_id)
    counts = erase_session(store, session_id)
    insert_rows(row)
    assert (counts.row_count, counts.case_count, compute_cluster_sizes(store)) == (1, 1, [])
    assert "has been erased" in get_page_text("/trace", id=session_id)
