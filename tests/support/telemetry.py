"""Reads the HTTP endpoints, the metrics and the log of a real or simulated service."""

import json
import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from afterword.telemetry.metrics import METRICS

_METRICS_BY_NAME = {metric.name: metric for metric in METRICS}


def fetch_endpoint(member, path):
    """Return the status and the body of a GET of `path` from the process `member`."""
    try:
        with urllib.request.urlopen(f"http://{member['http_address']}{path}", timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def scrape_samples(member):
    """Return the Prometheus samples that the process `member` serves at `/metrics`."""
    families = text_string_to_metric_families(fetch_endpoint(member, "/metrics")[1])
    return [sample for family in families for sample in family.samples]


def sum_samples(service, name, **labels):
    """Return the sum of the samples of the metric `name` that have `labels`, over all processes."""
    return sum(
        sample.value
        for member in service.members
        for sample in scrape_samples(member)
        if sample.name == name and labels.items() <= sample.labels.items()
    )


def read_simulated_metric(service, name):
    """Return the value of the metric `name`, or its values by label, in process 0 of a `SimulatedService`."""
    return _METRICS_BY_NAME[name].read(service.processes[0].telemetry)


def parse_log_entries(service):
    """Return the JSON entries of the log of `service`, skipping the lines that Bytewax prints."""
    return [json.loads(line) for line in service.read_log().splitlines() if not line.startswith("worker ")]
