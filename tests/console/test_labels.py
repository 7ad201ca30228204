"""The labelling queue and the calibration page. The labels are scripted."""

from msgspec.structs import replace

from afterword.clock import DAY_MS
from afterword.console import labels
from afterword.console.agreement import compute_agreements
from afterword.model.rows import compute_row_id
from afterword.scoring.rows import build_verdict_row
from afterword.scoring.rubric import JudgeScore
from tests.support.console import (
    HOUR_MS,
    START_MS,
    build_aggregate,
    build_text_transcript,
    build_verdict,
)
from tests.support.tasks import build_outcome_task


def label_queue(store, rows, choose_label, day=0):
    """Label every task in the queue of `day` with `choose_label(verdict)`, and return their verdicts."""
    rows_by_id, labeled = {row.row_id: row for row in rows}, []
    while task := labels.get_or_fill_queue(store, day * DAY_MS).task:
        labeled.append(rows_by_id[task.row_id])
        labels.record_blind_label(store, task.row_id, choose_label(labeled[-1]))
    return labeled


def agree_with_judge(row):
    """Return the label that matches the verdict `row`."""
    return "pass" if row.passed else "fail"


def test_failures_and_a_tenth_of_passes_include_their_transcript():
    template = replace(build_outcome_task(), transcript=build_text_transcript("Why?"))
    tasks = [replace(template, subject_id=compute_row_id(index)) for index in range(1000)]
    assert all(build_verdict_row(task, JudgeScore(1, False, "")).transcript for task in tasks)
    assert 70 < sum(bool(build_verdict_row(task, JudgeScore(5, True, "")).transcript) for task in tasks) < 130


def test_daily_queue_is_half_failures_shuffled_and_has_one_verdict_per_session(insert_rows, store):
    insert_rows(
        *(
            rows := [
                build_verdict(index, passed=index % 5 > 0, session_id=f"s{index // 2}")
                for index in range(1000)
            ]
        )
    )
    first, second = (label_queue(store, rows, agree_with_judge, day) for day in (0, 1))
    for labeled in (first, second):
        assert (len(labeled), sum(row.passed for row in labeled)) == (100, 50)
        assert 10 < sum(row.passed for row in labeled[:50]) < 40
    assert len({row.session_id for row in first + second}) == 200


def test_sampling_is_weighted_and_requires_user_text(insert_rows, store):
    rows = [
        build_verdict(index, index % 2 > 0, weight=(9, 1, 0)[index % 3], user_text="Why?" * (index % 7 > 0))
        for index in range(6000)
    ]
    insert_rows(*rows)
    labeled = label_queue(store, rows, agree_with_judge)
    assert all(row.weight and row.transcript for row in labeled)
    assert 82 <= sum(row.weight == 9 for row in labeled) <= 97


def test_label_page_does_not_depend_on_the_verdict(insert_rows, store, http_client):
    pages = []
    for passed in (True, False):
        with store:
            store.executescript("DELETE FROM rows; DELETE FROM labels")
        insert_rows(build_verdict(1, passed, rationale=str(passed)))
        pages.append(http_client.get("/label").text)
    assert pages[0] == pages[1]
    assert "Why?" in pages[0]


def test_corrected_rate_uses_only_blind_labels(insert_rows, store, http_client, get_page_text):
    insert_rows(
        build_aggregate(0, 1000, 800),
        *(rows := [build_verdict(index, passed=index >= 200) for index in range(1000)]),
    )
    http_client.post("/trace", data={"verdict": rows[-1].row_id, "label": "fail"})
    labels_for_failures = iter(["pass", "fail"] * 25)
    label_queue(store, rows, lambda row: "pass" if row.passed else next(labels_for_failures))
    [_, billing] = compute_agreements(store)
    calibration = billing.current.calibration
    assert (
        calibration.label_count,
        round(calibration.corrected_rate, 6),
        round(calibration.agreement, 6),
    ) == (100, 0.9, 0.9)
    assert "0 25 80.0% 90.0%" in get_page_text("/calibration")


def test_drop_in_agreement_shows_a_warning(insert_rows, store, get_page_text):
    for week, choose_label in enumerate((agree_with_judge, lambda _: "fail")):
        time_ms = START_MS + week * 200 * HOUR_MS
        rows = [build_verdict((week, index), index % 2 > 0, time_ms=time_ms) for index in range(100)]
        insert_rows(build_aggregate(week * 200, 100, 50), *rows)
        label_queue(store, rows, choose_label, day=week)
        assert ("Agreement dropped" in get_page_text("/calibration")) == bool(week)
