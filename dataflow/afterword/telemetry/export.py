"""Sets up OpenTelemetry: metrics for Prometheus to scrape, and metrics, spans and events pushed by OTLP."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points, version
from threading import Thread
from typing import Any, Final, Literal
from uuid import uuid4

from opentelemetry._logs import Logger
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Meter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import NoOpTracer, Tracer

from afterword.errors import AfterwordError

_ENTRY_POINTS_BY_PROTOCOL: Final = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# Short, so that an unavailable collector does not delay shutdown.
_SHUTDOWN_TIMEOUT_S: Final = 2


@contextmanager
def export_telemetry(agent_id: str, with_events: bool) -> Iterator[tuple[Meter, Tracer, Logger | None]]:
    """Start the exporters that the `OTEL_*` variables configure, and flush them on exit.

    Yields a meter, a tracer and, if `with_events`, a logger for evaluation events. Raises `AfterwordError`
    if the protocol is unsupported, or if `with_events` is set without an OTLP endpoint.
    """
    default_attributes = {
        "service.name": "afterword",
        "service.version": version("afterword"),
        "service.instance.id": str(uuid4()),
        "afterword.agent_id": agent_id,
    }
    resource = Resource.create(default_attributes).merge(OTELResourceDetector().detect())
    metric_readers: list[MetricReader] = [PrometheusMetricReader(scope_info_enabled=False)]
    if metric_exporter := _create_otlp_exporter("metrics"):
        metric_readers.append(PeriodicExportingMetricReader(metric_exporter))
    meter_provider = MeterProvider(metric_readers, resource, shutdown_on_exit=False)
    tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    logger_provider = LoggerProvider(resource, shutdown_on_exit=False)
    if with_events:
        if not (log_exporter := _create_otlp_exporter("logs")):
            raise AfterwordError("AFTERWORD_EVALUATION_EVENTS needs OTEL_EXPORTER_OTLP_ENDPOINT")
        logger_provider.add_log_record_processor(BatchLogRecordProcessor(log_exporter))
    if span_exporter := _create_otlp_exporter("traces"):
        tracer_provider.add_span_processor(BatchSpanProcessor(span_exporter))
    try:
        yield (
            meter_provider.get_meter("afterword"),
            tracer_provider.get_tracer("afterword") if span_exporter else NoOpTracer(),
            logger_provider.get_logger("afterword") if with_events else None,
        )
    finally:
        shutdown_threads = [
            Thread(target=provider.shutdown, daemon=True)
            for provider in (meter_provider, tracer_provider, logger_provider)
        ]
        for thread in shutdown_threads:
            thread.start()
        for thread in shutdown_threads:
            thread.join(_SHUTDOWN_TIMEOUT_S)


def _create_otlp_exporter(signal: Literal["metrics", "traces", "logs"]) -> Any:
    """Return an OTLP exporter for `signal`, or None unless `OTEL_*` sets an endpoint or selects OTLP."""
    signal_name = signal.upper()

    def get_option(key: str) -> str | None:
        """Return the OTLP option `key` of this signal, or else that of all signals."""
        return os.getenv(f"OTEL_EXPORTER_OTLP_{signal_name}_{key}") or os.getenv(f"OTEL_EXPORTER_OTLP_{key}")

    exporter_names = os.getenv(f"OTEL_{signal_name}_EXPORTER") or ("otlp" if get_option("ENDPOINT") else "")
    if "otlp" not in exporter_names:
        return None
    if (protocol := get_option("PROTOCOL") or "http/protobuf") not in _ENTRY_POINTS_BY_PROTOCOL:
        raise AfterwordError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL: {protocol!r} should be {' or '.join(_ENTRY_POINTS_BY_PROTOCOL)}"
        )
    entry_point = entry_points(group=f"opentelemetry_{signal}_exporter")[_ENTRY_POINTS_BY_PROTOCOL[protocol]]
    return entry_point.load()()
