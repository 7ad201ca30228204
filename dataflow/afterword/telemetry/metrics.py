"""Every metric, defined once. Most are read when they are collected, and cost the dataflow nothing."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Final, Literal, get_args

from msgspec import Struct, field
from opentelemetry.metrics import CallbackOptions, Histogram, Meter, Observation

from afterword.alerting.release_status import ReleaseStatusCode
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.model.rows import STREAMS
from afterword.telemetry.counters import ACTIVATION_COUNTS, RunCounters
from afterword.telemetry.status import RuntimeStatus

_CALL_BUCKETS_S: Final = (0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_DISPOSITIONS: Final = [
    *(
        name
        for input_format in INPUT_FORMATS.values()
        for record_type in input_format.record_types
        for name in record_type.counter_names
    ),
    *(
        f"{nested.name}_read"
        for input_format in INPUT_FORMATS.values()
        if (nested := input_format.nested_type)
    ),
    *ACTIVATION_COUNTS.counter_names,
    "outcome_triggered",
    "score_late",
]


class Telemetry(Struct, frozen=True):
    """The counters and gauges of one process, from which its metrics are read."""

    counters: RunCounters = field(default_factory=RunCounters)
    status: RuntimeStatus = field(default_factory=RuntimeStatus)


class Metric(Struct, frozen=True):
    """The definition of one metric, from which its instrument and its row in the docs are generated."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    description: str
    read: Callable[[Telemetry], Mapping[Any, float] | float | None] = lambda _: None
    """Returns the value, or the values by label or tuple of labels, or None while there is none."""


JUDGE_CALL_SECONDS: Final = Metric(
    "afterword_judge_call_seconds", "histogram", (), "How long a call to the judge took, failed ones included"
)
# Every counter starts at 0, since Prometheus would miss the increase by which one appeared.
METRICS: Final = (
    Metric(
        "afterword_messages_total",
        "counter",
        ("input",),
        "Messages read, redeliveries included",
        lambda telemetry: {
            name: telemetry.counters.disposition_counts[input_format.read_disposition]
            for name, input_format in INPUT_FORMATS.items()
        },
    ),
    Metric(
        "afterword_dead_letters_total",
        "counter",
        ("input",),
        "Messages that could not be read",
        lambda telemetry: {
            name: telemetry.counters.disposition_counts[input_format.invalid_disposition]
            for name, input_format in INPUT_FORMATS.items()
        },
    ),
    Metric(
        "afterword_fates_total",
        "counter",
        ("fate",),
        "Input records and activations, by disposition",
        lambda telemetry: {name: telemetry.counters.disposition_counts[name] for name in _DISPOSITIONS},
    ),
    Metric(
        "afterword_results_total",
        "counter",
        ("scorer", "result"),
        "The results of each check and rubric. Unweighted, so for a pass rate read the aggregates",
        lambda telemetry: dict(telemetry.counters.result_counts),
    ),
    Metric(
        "afterword_release_standing",
        "gauge",
        ("release", "standing"),
        "1 for the standing that a release has, and 0 for the other two",
        lambda telemetry: {
            (release, code): int(status.standing == code)
            for release, status in (telemetry.status.release_statuses or {}).items()
            for code in get_args(ReleaseStatusCode)
        },
    ),
    Metric(
        "afterword_rows_total",
        "counter",
        ("stream",),
        "Rows sent to the output topics",
        lambda telemetry: {stream: telemetry.counters.row_counts[stream] for stream in STREAMS},
    ),
    Metric(
        "afterword_watermark_lag_seconds",
        "gauge",
        ("input", "subscription"),
        "How far the watermark is behind the clock. Normally SETTLE_S",
        lambda telemetry: telemetry.status.get_watermark_lags_s(),
    ),
    Metric(
        "afterword_silence_seconds",
        "gauge",
        ("input", "subscription"),
        "The time since this process last had a message from the subscription, or else since it started",
        lambda telemetry: telemetry.status.get_idle_times_s(),
    ),
    Metric(
        "afterword_activations_waiting",
        "gauge",
        (),
        "Activations with no outcome yet, and their deadline ahead",
        lambda telemetry: telemetry.status.waiting_count,
    ),
    Metric(
        "afterword_commit_age_seconds",
        "gauge",
        (),
        "The time since the last commit. Normally under a second",
        lambda telemetry: telemetry.status.get_commit_age_s(),
    ),
    Metric(
        "afterword_uptime_seconds",
        "gauge",
        (),
        "The time since this process started",
        lambda telemetry: telemetry.status.get_uptime_s(),
    ),
    Metric(
        "afterword_judge_queue",
        "gauge",
        (),
        "Sampled rows that the judge has not answered yet",
        lambda telemetry: telemetry.status.judge_queue_length,
    ),
    Metric(
        "afterword_judge_sampling_factor",
        "gauge",
        (),
        "What the budget and the queue multiply the sampling rates by. Normally 1",
        lambda telemetry: telemetry.status.sampling_factor,
    ),
    Metric(
        "afterword_judge_calls_total",
        "counter",
        ("result",),
        "Calls to the judge, each retry included: answered or failed",
        lambda telemetry: telemetry.counters.judge_usage.calls,
    ),
    JUDGE_CALL_SECONDS,
    Metric(
        "afterword_judge_tokens_total",
        "counter",
        ("type",),
        "The judge's input and output tokens",
        lambda telemetry: telemetry.counters.judge_usage.tokens,
    ),
    Metric(
        "afterword_judge_spend_usd_total",
        "counter",
        (),
        "What the judge has cost since this process started",
        lambda telemetry: telemetry.counters.judge_usage.usd,
    ),
    Metric(
        "afterword_judge_budget_left_usd",
        "gauge",
        (),
        "What is left of this process's share of today's budget",
        lambda telemetry: telemetry.status.get_remaining_budget_usd(),
    ),
)


def register_metrics(meter: Meter, telemetry: Telemetry) -> None:
    """Create an observable instrument on `meter` for each counter and gauge."""
    for metric in METRICS:
        callbacks = [partial(_collect_observations, metric, telemetry)]
        if metric.kind == "counter":
            meter.create_observable_counter(metric.name, callbacks, description=metric.description)
        elif metric.kind == "gauge":
            meter.create_observable_gauge(metric.name, callbacks, description=metric.description)


def create_judge_call_histogram(meter: Meter) -> Histogram:
    """Return the histogram of the durations of judge calls."""
    return meter.create_histogram(
        JUDGE_CALL_SECONDS.name,
        description=JUDGE_CALL_SECONDS.description,
        explicit_bucket_boundaries_advisory=_CALL_BUCKETS_S,
    )


def _collect_observations(
    metric: Metric, telemetry: Telemetry, _options: CallbackOptions
) -> Iterable[Observation]:
    """Read the current values of `metric`, with their labels. OpenTelemetry calls it on each collection."""
    values = metric.read(telemetry)
    if not isinstance(values, Mapping):
        return [] if values is None else [Observation(values)]
    return [
        Observation(value, dict(zip(metric.labels, key if isinstance(key, tuple) else [key], strict=True)))
        for key, value in values.items()
    ]
