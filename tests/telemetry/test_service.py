"""Tests of the metrics endpoint, the OTLP export, the logs and the probes of real service processes."""

import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from grpc import StatusCode
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from afterword.telemetry.liveness import STALL_TIMEOUT_S
from afterword.telemetry.metrics import METRICS
from tests.support import spans
from tests.support.anthropic_server import build_error_response, build_verdict_response
from tests.support.command import get_error_line
from tests.support.inputs import OtlpRequest, build_outcome, build_start, get_now_s
from tests.support.telemetry import fetch_endpoint, parse_log_entries, scrape_samples, sum_samples
from tests.support.waiting import wait_until

SECRET = "jane.doe@example.com"
# A standing exists only once two releases have been compared.
SINGLE_RELEASE_METRIC_NAMES = {metric.name for metric in METRICS} - {"afterword_release_standing"}


class PromptLeakingProvider:
    """Raises an exception whose message is the prompt."""

    model, batch_size = "leaking", 1

    async def judge(self, requests):
        raise ValueError(requests[0].prompt)


@pytest.fixture
def otlp_requests(monkeypatch):
    """Point the OTLP exporters at a loopback collector, and yield the request bodies it receives, by path."""
    bodies_by_path = {"/v1/traces": [], "/v1/metrics": [], "/v1/logs": []}

    class CollectorHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies_by_path[self.path].append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), CollectorHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield bodies_by_path
        server.shutdown()


def index_attributes(record):
    """Return the attribute values of the OTLP span or log `record`, by key."""
    return {attribute.key: attribute.value for attribute in record.attributes}


def test_metrics_endpoint_serves_every_metric(fake, anthropic_server, service):
    service.set_up(judge_provider="anthropic").enable_http().start()
    time_s = get_now_s()
    service.publish([build_start(time_s), build_outcome(time_s), build_start(time_s, key="bb")])
    service.wait_until(
        lambda rows: rows["verdicts"] and sum_samples(service, "afterword_activations_waiting") == 1
    )

    assert sum_samples(service, "afterword_judge_tokens_total", type="input") == 500
    assert sum_samples(service, "afterword_judge_spend_usd_total") == pytest.approx(0.0001)
    assert sum_samples(service, "afterword_judge_call_seconds_count") == 1
    served_names = {sample.name.removesuffix("_bucket") for sample in scrape_samples(service.members[0])}
    assert served_names >= SINGLE_RELEASE_METRIC_NAMES


def test_verdict_is_exported_as_an_evaluation_event_on_the_judged_trace(fake, otlp_requests, service):
    service.set_up(("traces", "otlp", "outcomes"), otlp_subscription="otlp", evaluation_events=True)
    service.publish([OtlpRequest(spans.encode_request(*spans.build_trace(trace=7)))])
    service.start()
    [verdict] = service.wait_until(lambda rows: rows["verdicts"] and otlp_requests["/v1/logs"])["verdicts"]

    request = ExportLogsServiceRequest.FromString(otlp_requests["/v1/logs"][0])
    [event] = request.resource_logs[0].scope_logs[0].log_records
    assert event.event_name == "gen_ai.evaluation.result"
    assert (event.trace_id.hex(), event.span_id) == (spans.format_trace_id(7), (1).to_bytes(8))
    attributes = index_attributes(event)
    assert attributes["gen_ai.evaluation.name"].string_value == "response"
    assert attributes["gen_ai.evaluation.score.value"].double_value == verdict["score"]


def test_metrics_and_judge_spans_are_exported_without_user_text(
    fake, anthropic_server, otlp_requests, service
):
    responses = iter([build_error_response(529), build_verdict_response(5)])
    anthropic_server.respond = lambda _: next(responses)
    service.set_up(judge_provider="anthropic").publish([build_start(0), build_outcome(1, SECRET)])
    service.start()
    [verdict] = service.wait_until(lambda rows: rows["verdicts"])["verdicts"]
    service.stop()

    failed_call, successful_call = (
        index_attributes(span)
        for request in map(ExportTraceServiceRequest.FromString, otlp_requests["/v1/traces"])
        for span in request.resource_spans[0].scope_spans[0].spans
    )
    assert failed_call["error.type"].string_value == "TransientError"
    assert successful_call["gen_ai.usage.output_tokens"].int_value == 100
    assert successful_call["afterword.trace_ids"].array_value.values[0].string_value == verdict["trace_id"]
    last_export = ExportMetricsServiceRequest.FromString(otlp_requests["/v1/metrics"][-1])
    exported_names = {metric.name for metric in last_export.resource_metrics[0].scope_metrics[0].metrics}
    assert exported_names == SINGLE_RELEASE_METRIC_NAMES
    assert SECRET.encode() not in b"".join(otlp_requests["/v1/traces"] + otlp_requests["/v1/metrics"])


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_unreachable_collector_blocks_neither_rows_nor_shutdown(fake, service, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    service.set_up().publish([build_start(0), build_outcome(1)])
    service.start()
    service.wait_until(lambda rows: rows["verdicts"])
    service.stop()


@pytest.mark.parametrize("provider", ["anthropic", f"{__name__}:PromptLeakingProvider"])
def test_logs_are_json_and_omit_exception_messages_and_library_debug_output(
    fake, anthropic_server, service, provider, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_LOG", "debug")
    anthropic_server.respond = lambda request: build_error_response(
        400, "invalid_request_error", str(request)
    )
    service.set_up(judge_provider=provider)
    service.publish([build_start(0), build_outcome(1, SECRET), SECRET.encode()])
    service.start()
    service.wait_until(lambda rows: rows["judge_errors"] and rows["dead_letters"])
    service.stop()
    assert {entry["severity"] for entry in parse_log_entries(service)} == {"INFO", "WARNING"}
    assert SECRET not in service.read_log()
    assert "dummy" not in service.read_log()  # The API key.


def test_liveness_passes_during_a_pubsub_outage_and_fails_for_a_frozen_peer(fake, service):
    def probe_liveness():
        return sorted(fetch_endpoint(member, "/livez") for member in service.members)

    service.set_process_count(2).set_up().enable_http().start()
    service.wait_until(lambda _: probe_liveness() == [(200, "committing\n")] * 2)
    fake.faults["Publish", "afterword-dead_letters"] = StatusCode.UNAVAILABLE
    service.publish([b"\xff"])
    wait_until(
        lambda: sum_samples(service, "afterword_commit_age_seconds") > 2 * STALL_TIMEOUT_S + 2, pause_s=0.5
    )
    assert probe_liveness() == [(200, "a peer is waiting for Pub/Sub\n"), (200, "waiting for Pub/Sub\n")]
    fake.faults.clear()
    service.wait_until(lambda _: probe_liveness() == [(200, "committing\n")] * 2)

    service.processes[1].send_signal(signal.SIGSTOP)
    wait_until(lambda: fetch_endpoint(service.members[0], "/livez")[0] == 503, pause_s=0.5)


def test_process_that_waits_for_its_peer_is_live_and_ready(fake, service):
    service.set_process_count(2).set_up().enable_http()
    del service.members[1]
    service.start()
    service.wait_until(lambda _: fetch_endpoint(service.members[0], "/readyz")[0] == 200)
    assert fetch_endpoint(service.members[0], "/livez")[0] == 200
    assert fetch_endpoint(service.members[0], "/")[0] == 404


def test_http_address_in_use_is_reported(fake, service):
    service.set_up(http_address=fake.host)
    assert "AFTERWORD_HTTP_ADDRESS: cannot listen" in get_error_line(service.run_command("run"))
