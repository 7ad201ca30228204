"""The console's HTTP routes. Names and ids are query parameters, which unlike paths can encode any text."""

from typing import Annotated, Final, Literal

import msgspec
from flask import Blueprint, Response, abort, g, redirect, request
from flask.typing import ResponseReturnValue
from msgspec import Meta, Struct

from afterword.clock import now_ms
from afterword.console import cases, labels, review
from afterword.console.agreement import compute_agreements
from afterword.console.listing import RowFilter, list_rows
from afterword.console.lookup import look_up_id
from afterword.console.overview import build_overview
from afterword.console.render import build_url, render_page
from afterword.errors import AfterwordError

_CASES_PER_PAGE: Final = 100
_DELETED_MESSAGE: Final = "It is no longer in the store: it was erased, or its retention period has ended."

blueprint: Final = Blueprint("console", __name__)


class _OverviewQuery(Struct):
    """The query parameters of `GET /`."""

    days: Annotated[int, Meta(ge=0, le=3650)] = 7
    scorer: str = ""
    slice: str = ""


class _LabelForm(Struct):
    """The form fields of `POST /label` and `POST /trace`. `verdict` is a `row_id`."""

    verdict: str
    label: labels.Label


class _ReviewForm(Struct):
    """The form fields of `POST /review`. `failure` is a `row_id`."""

    failure: str
    decision: Literal["confirm", "reject"]
    expected: str = ""


class _CasesQuery(Struct):
    """The query parameters of `GET /cases`. `skip` is the offset of the page."""

    skip: Annotated[int, Meta(ge=0)] = 0


@blueprint.get("/")
def show_overview() -> str:
    """Render the alerts, one scorer's charts and the totals for the requested period."""
    query = _parse_request(_OverviewQuery)
    overview = build_overview(
        g.store,
        days=query.days,
        baseline=g.settings.baseline_release,
        scorer=query.scorer,
        pinned_slice=query.slice,
    )
    return render_page("overview", overview=overview, days=query.days)


@blueprint.get("/rows")
def show_rows() -> str:
    """Render one page of the verdicts or failures that match the query parameters."""
    row_filter = _parse_request(RowFilter)
    page = list_rows(g.store, row_filter)
    return render_page("rows", row_filter=row_filter, page=page, to_query=msgspec.to_builtins)


@blueprint.get("/trace")
def show_trace() -> str:
    """Render the details of the trace or session that the `id` parameter identifies."""
    raw_id = request.args.get("id", "").strip()
    result = look_up_id(g.store, raw_id, g.settings.judge_sample_salt)
    trace_ids = {activation.summary.trace_id for activation in result.activations}
    return render_page("trace", id=raw_id, result=result, labels=labels.get_trace_labels(g.store, trace_ids))


@blueprint.post("/trace")
def submit_non_blind_label() -> ResponseReturnValue:
    """Record a label from a trace's page, which shows the verdict, and redirect to that page."""
    form = _parse_request(_LabelForm)
    verdict = labels.record_non_blind_label(g.store, form.verdict, form.label) or abort(404, _DELETED_MESSAGE)
    return redirect(build_url("/trace", id=verdict.trace_id), 303)


@blueprint.get("/label")
def show_labeling_task() -> str:
    """Render the next task in today's labelling queue, or the task that the `verdict` parameter names."""
    queue = labels.get_or_fill_queue(g.store, now_ms(), request.args.get("verdict", ""))
    return render_page("label", queue=queue)


@blueprint.post("/label")
def submit_blind_label() -> ResponseReturnValue:
    """Record a label for a task in the labelling queue, and redirect to the next task."""
    form = _parse_request(_LabelForm)
    if not labels.record_blind_label(g.store, form.verdict, form.label):
        abort(404, "That turn is no longer in the queue.")
    return redirect("/label", 303)


@blueprint.get("/calibration")
def show_calibration() -> str:
    """Render the agreement between the judge and the blind labels."""
    return render_page("calibration", agreements=compute_agreements(g.store))


@blueprint.get("/review")
def show_review() -> str:
    """Render the review form for the `failure` parameter, by default the first failure in the queue."""
    queue = review.get_review_queue(g.store)
    failure_id = request.args.get("failure") or (queue[0][0].row_id if queue else "")
    failures, case = [], None
    if failure_id:
        failures = review.get_activation_failures(g.store, failure_id) or abort(404, _DELETED_MESSAGE)
        cases_by_id = {case.id: case for case in cases.list_confirmed_cases(g.store)}
        case = cases_by_id.get(review.compute_case_id(failures[0]))
    return render_page("review", queue=queue, failures=failures, case=case)


@blueprint.post("/review")
def submit_review() -> ResponseReturnValue:
    """Confirm a failure as a case or reject it, and redirect to the next review or to the cases."""
    form = _parse_request(_ReviewForm)
    expected = form.expected.replace("\r\n", "\n").strip() if form.decision == "confirm" else None
    if expected == "":
        abort(400, "To confirm a case, enter the expected behaviour.")
    if not review.record_review(g.store, form.failure, expected, cases.get_utc_date()):
        abort(404, _DELETED_MESSAGE)
    return redirect("/review" if expected is None or review.get_review_queue(g.store) else "/cases", 303)


@blueprint.get("/cases")
def show_cases() -> str:
    """Render one page of the confirmed cases."""
    offset = _parse_request(_CasesQuery).skip
    return render_page(
        "cases",
        cases=cases.list_confirmed_cases(g.store),
        today=cases.get_utc_date(),
        offset=offset,
        page_size=_CASES_PER_PAGE,
    )


@blueprint.post("/cases")
def expire_case() -> ResponseReturnValue:
    """Expire the case whose id is in the `expire` field, and redirect to the cases."""
    try:
        cases.expire_cases(g.store, [request.form["expire"]], cases.get_utc_date())
    except AfterwordError:
        abort(404, _DELETED_MESSAGE)
    return redirect("/cases", 303)


@blueprint.get("/cases.jsonl", defaults={"evalset_name": None})
@blueprint.get("/cases.evalset.json", defaults={"evalset_name": "cases"})
def download_cases(evalset_name: str | None) -> Response:
    """Return the confirmed cases as a file: an ADK eval set if `evalset_name` is set, or JSON Lines."""
    mimetype = "application/json" if evalset_name else "application/jsonl"
    body = cases.export_cases(g.store, evalset_name)
    return Response(body, 200, {"Content-Disposition": "attachment"}, mimetype)


def _parse_request[T](struct_type: type[T]) -> T:
    """Return the current request's query parameters and form fields as a `struct_type`, or abort with 400."""
    fields = {name: values if len(values) > 1 else values[0] for name, values in request.values.lists()}
    try:
        return msgspec.convert(fields, struct_type, strict=False)
    except msgspec.ValidationError as error:
        abort(400, str(error))
