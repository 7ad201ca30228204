"""The output rows, each defined once: their JSON, BigQuery schemas and tables in the docs come from here."""

from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from afterword.model.activation import Activation, Status, Versions
from afterword.model.transcript import Transcript

AlertName = Literal[
    "regression",
    "drift",
    "silent_slice",
    "judge_errors",
    "judge_paused",
    "sampling_reduced",
    "config_refused",
]
OrphanReason = Literal["no_activation", "duplicate", "over_limit"]

_encode = msgspec.msgpack.Encoder().encode


def compute_row_id(*identity: object) -> str:
    """Return a hash of `identity`, which is the same in every process and every release."""
    return xxh3_128_hexdigest(_encode(identity))


class Row(Struct, tag_field="kind", gc=False):
    """The fields of every row, besides `kind`."""

    row_id: Annotated[str, "Deterministic. Two rows with one `row_id` are the same row"]
    agent_id: Annotated[str, "`AFTERWORD_AGENT_ID`"]
    event_time_ms: Annotated[int, "Milliseconds since the epoch, like every `_ms` field"]


class ActivationRow(Row):
    """The fields of a row about an activation."""

    trace_id: Annotated[str, "Lowercase hex, or a turn's `turn_id`"]
    entity_key: Annotated[str, "From beam-agents, in lowercase hex. Otherwise empty"]
    seq: Annotated[int, "From beam-agents: the entity's activation counter. Otherwise 0"]
    started_ms: Annotated[int, "With `trace_id`, identifies the activation"]
    session_id: Annotated[str, "The unit of sampling"]
    release: Annotated[str, "The agent's release"]
    slice: Annotated[str, "The share of traffic that it belongs to"]
    activation_status: Annotated[
        Status, "From the latest end or error. `incomplete` is a trace that timed out"
    ]
    input_tokens: Annotated[int, "Over billed LLM calls"]
    output_tokens: Annotated[int, "Over billed LLM calls"]
    billed_llm_calls: Annotated[int, "Cache hits are not billed"]
    truncated: Annotated[bool, "It has over 1,000 events, and the sums cover the first 1,000"]
    versions: Annotated[Versions | None, "What the release is made of, if the input says"]
    span_id: Annotated[str | None, "From OpenTelemetry: the outermost agent or model span"]


def get_activation_fields(activation: Activation) -> dict[str, Any]:
    """Return the fields of an `ActivationRow` about `activation`, except `row_id` and `event_time_ms`."""
    return {
        "agent_id": activation.agent_id,
        "trace_id": activation.published_trace_id,
        "entity_key": activation.entity_key,
        "seq": activation.seq,
        "started_ms": activation.started_ms,
        "session_id": activation.published_session_id,
        "release": activation.release,
        "slice": activation.slice,
        "activation_status": activation.status,
        "input_tokens": activation.input_tokens,
        "output_tokens": activation.output_tokens,
        "billed_llm_calls": activation.billed_llm_calls,
        "truncated": activation.truncated,
        "versions": activation.versions,
        "span_id": activation.span_id,
    }


class NoOutcomeRow(ActivationRow, tag="no_outcome"):
    """An activation that reached its deadline without an outcome. Timed at the deadline."""


class ActivationOutcomeRow(ActivationRow):
    """The fields of a row about an activation and, if it has one, an outcome."""

    scenario: Annotated[str, "The outcome's `scenario`. Empty on a row about the activation alone"]
    outcome_label: Annotated[str, "The outcome's `label`, or likewise empty"]


class JoinedRow(ActivationOutcomeRow, tag="joined"):
    """An outcome and its activation, summarised as of the outcome. Timed at the outcome."""

    ambiguous: Annotated[bool, "Several live activations shared the outcome's identity"]
    sampled: Annotated[
        bool, "Sampled for the judge: a verdict or a judge error follows from each rubric that applies"
    ]


class JudgedRow(ActivationOutcomeRow):
    """The fields of a row from the judge. It is timed like the joined row, or at the activation's end."""

    scorer: Annotated[str, "The rubric's name"]
    judge_prompt_version: Annotated[str, "Changes whenever the rubric does"]
    judge_model: Annotated[str, "The model that was asked"]
    weight: Annotated[float, "One over the sampling rate that it was sampled at"]
    triggered: Annotated[
        bool, "Not sampled, but judged for a bad [signal](scoring.md#signals). Its weight is 0"
    ]
    prompt_truncated: Annotated[
        bool, "The judge saw a transcript that was [truncated](scoring.md#what-the-judge-sees)"
    ]


class VerdictRow(JudgedRow, tag="verdict"):
    """The judge's score."""

    score: Annotated[int, "1 to 5, or for a pass-or-fail rubric 0 or 1"]
    passed: Annotated[bool, "The score is 4 or more, or for a pass-or-fail rubric 1"]
    rationale: Annotated[str, "The judge's explanation"]
    cost_usd: Annotated[float, "Of the call that gave it. 0 if an earlier replay's verdict was reused"] = 0.0
    transcript: Annotated[
        Transcript | None,
        "On those that failed and a tenth of the others. Null from beam-agents, and for a whole session",
    ] = None


class JudgeErrorRow(JudgedRow, tag="judge_error"):
    """A sampled row that got no score."""

    judge_error: Annotated[str, "The [reason](judge.md#judge-errors)"]
    detail: Annotated[str, "Human-readable. Never the reply's text"]


class FailureRow(ActivationOutcomeRow, tag="failure"):
    """An activation to review: one row for its checks, and one for each verdict or signal against it."""

    cause: Annotated[Literal["check", "rubric", "signal"], "What kind of thing failed"]
    failed: Annotated[list[str], "The checks, the rubric, or the signal's label"]
    score: Annotated[int | None, "From a rubric"]
    rationale: Annotated[str | None, "From a rubric"]
    transcript: Annotated[Transcript, "Redacted. From beam-agents it has no text"]


class UnmatchedOutcomeRow(Row, tag="orphaned_outcome", omit_defaults=True):
    """An outcome that joined nothing. Timed at the outcome."""

    reason: Annotated[OrphanReason, "See [the join](results.md#the-join)"]
    scenario: Annotated[str, "As in the outcome"]
    label: Annotated[str, "As in the outcome"]
    entity_key: Annotated[str | None, "If the outcome had it"] = None
    seq: Annotated[int | None, "If the outcome had it"] = None
    trace_id: Annotated[str | None, "If the outcome had it"] = None
    turn_id: Annotated[str | None, "If the outcome had it"] = None
    activation_time_ms: Annotated[int | None, "If the outcome had it"] = None


class DeadLetterRow(Row, tag="dead_letter", omit_defaults=True):
    """A message that could not be read, without its payload. Timed at its publication; from a file, at 0."""

    input: Annotated[str, "`traces`, `turns`, `otlp`, `outcomes` or `redrive`"]
    reason: Annotated[str, "The [cause](inputs.md#dead-letters)"]
    detail: Annotated[str, "Human-readable. Names fields, never their values"]
    payload_sha256: Annotated[str, "Of the message's data, or of the line if no data could be read from it"]
    subscription: Annotated[str | None, "From Pub/Sub"] = None
    message_id: Annotated[str | None, "From Pub/Sub"] = None
    publish_time: Annotated[str | None, "From Pub/Sub, in RFC 3339"] = None
    file: Annotated[str | None, "From a file"] = None
    line: Annotated[int | None, "From a file, counted from 1"] = None


class LabelCount(Struct, gc=False):
    """How many joined rows of a series have one outcome label."""

    label: Annotated[str, "An outcome's `label`"]
    count: Annotated[int, "Joined rows"]


class AggregateRow(Row, tag="aggregate"):
    """One series in one window, timed at the window's end. The highest `revision` supersedes the others."""

    window_start_ms: Annotated[int, "Key. Inclusive"]
    window_end_ms: Annotated[int, "Key. Exclusive"]
    release: Annotated[str, "Key"]
    slice: Annotated[str, "Key. `*` is the row [across slices](results.md#across-slices)"]
    scenario: Annotated[str, "Key. Empty for checks, for `response`, and where `no_outcome` is counted"]
    scorer: Annotated[str, "Key. A rubric or a check"]
    judge_prompt_version: Annotated[str, "Key. For a check, it changes whenever the check does"]
    judge_model: Annotated[str, "Key. Empty for a check"]
    revision: Annotated[int, "Rises with each publication"]
    partial: Annotated[bool, "Only in `replay`: the window had not ended by `--as-of`"]
    joined: Annotated[int, "`judged` + `judge_errors` + `unsampled` + `pending`"]
    judged: Annotated[int, "Verdicts, or activations that a check passed or failed"]
    passed: Annotated[int, "Those of them that passed"]
    judge_errors: Annotated[int, "In no rate or mean"]
    unsampled: Annotated[int, "Not sampled for the judge"]
    pending: Annotated[int, "Sampled, and waiting for the judge"]
    not_applicable: Annotated[int, "Activations that the scorer does not apply to. In no other count"]
    check_errors: Annotated[int, "Activations on which the check raised. In no other count"]
    ambiguous: Annotated[int, "Joined rows marked `ambiguous`"]
    no_outcome: Annotated[int, "Activations whose deadline fell in this window"]
    late: Annotated[int, "Rows whose own window could no longer be revised. In no other count"]
    outcome_labels: Annotated[list[LabelCount], "Joined rows by label"]
    status: Annotated[Literal["ok", "not_enough_data"], "Whether `effective_n` has reached 30"]
    mean_score: Annotated[
        float | None, "Weighted. A check scores 0 or 1. Null if none is judged, like the next four"
    ]
    pass_rate: Annotated[float | None, "Weighted"]
    pass_rate_low: Annotated[float | None, "95% [interval](results.md#rates-and-intervals)"]
    pass_rate_high: Annotated[float | None, "95% interval"]
    effective_n: Annotated[float | None, "The effective sample size, in independent rows of equal weight"]
    judge_error_rate: Annotated[float | None, "`judge_errors` over those and `judged`"]
    coverage: Annotated[float | None, "The share of `joined` in slices of which something was judged"]
    maturity: Annotated[float | None, "For `no_bad_outcome`: the share that has reached the horizon"]
    weighted_judged: Annotated[
        float, "This and the next five [add up](results.md#longer-periods) over windows"
    ]
    weighted_passed: Annotated[float, "The weights of the rows that passed"]
    weighted_score: Annotated[float, "Each score times its weight"]
    sum_mm: Annotated[float, "Over sessions, the square of `weighted_judged`"]
    sum_my: Annotated[float, "Over sessions, `weighted_judged` times `weighted_passed`"]
    sum_yy: Annotated[float, "Over sessions, the square of `weighted_passed`"]


class AlertRow(Row, tag="alert"):
    """An [alert](alerts.md) has begun or ended. Timed at when its window was complete, or by the clock."""

    alert_id: Annotated[str, "The same on a `firing` row and on the `resolved` row that ends it"]
    alert: Annotated[AlertName, "What kind it is"]
    state: Annotated[Literal["firing", "resolved"], "Each is published once for an `alert_id`"]
    advisory: Annotated[bool, "Outside the bound on false alarms: open a ticket, and roll nothing back"]
    message: Annotated[str, "One human-readable sentence"]
    release: Annotated[str, "`*` if it is about no one release"]
    baseline: Annotated[str | None, "For a `regression`"]
    slice: Annotated[str, "`*` if it is about no one slice"]
    scenario: Annotated[str | None, "As in aggregates, like the next three"]
    scorer: Annotated[str | None, "A rubric, a check or `no_bad_outcome`"]
    judge_prompt_version: Annotated[str | None, "The same on both sides"]
    judge_model: Annotated[str | None, "Likewise"]
    since_ms: Annotated[int | None, "The estimated onset of the change. The next five are from then on"]
    pass_rate: Annotated[float | None, "The release's, over sampled rows"]
    baseline_pass_rate: Annotated[float | None, "The baseline's, or for `drift` that of the week before"]
    sessions: Annotated[int | None, "The release's"]
    baseline_sessions: Annotated[int | None, "The baseline's"]
    z: Annotated[float | None, "The plain two-proportion z, for comparison. It decides nothing"]
    evidence: Annotated[float | None, "The test's e-value"]
    threshold: Annotated[float | None, "The e-value at which it fires"]
    trace_ids: Annotated[list[str], "Up to five recent failures"]


AnyRow = (
    JoinedRow
    | NoOutcomeRow
    | UnmatchedOutcomeRow
    | VerdictRow
    | JudgeErrorRow
    | FailureRow
    | AggregateRow
    | AlertRow
    | DeadLetterRow
)

STREAMS: Final[dict[str, type[AnyRow]]] = {
    "joined": JoinedRow,
    "no_outcome": NoOutcomeRow,
    "orphaned_outcomes": UnmatchedOutcomeRow,
    "verdicts": VerdictRow,
    "judge_errors": JudgeErrorRow,
    "failures": FailureRow,
    "aggregates": AggregateRow,
    "alerts": AlertRow,
    "dead_letters": DeadLetterRow,
}
