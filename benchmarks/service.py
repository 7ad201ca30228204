"""Benchmarks `afterword run` on Google's Pub/Sub emulator. Only the service's own CPU time counts."""

import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from urllib.error import URLError
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from afterword.clock import now_ms
from afterword.demo.traffic import SyntheticTraffic
from benchmarks.inputs import DEADLINE_S
from benchmarks.load_generator import LoadGenerator
from benchmarks.loopback import create_emulated_service
from benchmarks.meter import ProcessMeter, measure_command, measure_disk_mb
from benchmarks.replay import compute_expected_counts
from tests.support.waiting import wait_until

# The minimum that Pub/Sub allows. After a start, the watermark is held back for this long.
_ACK_DEADLINE_S = 10
_TIMEOUT_S = 600
_IDLE_S = 10
_WAITING_METRIC = "afterword_activations_waiting"
_READ_METRIC = "afterword_messages_total"

# Long enough that a pause of the load generator is not mistaken for an idle input.
_SETTLE_S = 10

# Live traffic divides the standard workload's delays by this, so that they elapse during the benchmark.
_TIME_COMPRESSION = 1200
# Until the watermark has started to advance, and the rows that waited for it are published.
_WARM_UP_S = _ACK_DEADLINE_S + 8
_STEADY_STATE_S = 10
# A service has kept up if it has read this fraction of the messages. The last outcomes are not yet due.
_MIN_READ_FRACTION = 0.9


def benchmark_backlog(inputs, activation_count, directory, process_count):
    """Yield the measurement of `process_count` processes on a backlog, from their start to the last row."""
    case_name = "`run`, a backlog" + ", two processes" * (process_count > 1)
    with create_emulated_service(directory) as service:
        _set_up_service(service.set_process_count(process_count), deadline_s=DEADLINE_S, settle_s=_SETTLE_S)
        traffic = inputs.create_traffic(activation_count)
        with _create_load_generator(service, traffic) as load, _start_with_meter(service) as meter:
            load.publish_remaining(_TIMEOUT_S)
            _wait_for_rows(service, activation_count, load.sent_counts["outcomes"])
            measurement = meter.take_measurement(case_name)
    measurement.record_throughput(load.sent_counts.total())
    yield measurement


def benchmark_live_traffic(inputs, activations_per_day, directory):
    """Yield the measurement of the steady state of live traffic, when as many activations end as begin."""
    duration_s = _WARM_UP_S + _STEADY_STATE_S
    activation_count = max(1, round(activations_per_day * duration_s / 86_400))
    with create_emulated_service(directory) as service:
        _set_up_service(service, deadline_s=DEADLINE_S // _TIME_COMPRESSION, session_idle_s=1, settle_s=2)
        traffic = SyntheticTraffic(activation_count, now_ms(), 1000 * duration_s, seed=inputs.seed)
        with (
            _create_load_generator(service, traffic, _TIME_COMPRESSION) as load,
            _start_with_meter(service) as meter,
        ):
            load.publish_for(_WARM_UP_S)
            warm_up_read_count = _fetch_read_count(service)
            meter.reset()
            load.publish_for(_STEADY_STATE_S)
            measurement, read_count = meter.take_measurement("`run`, live"), _fetch_read_count(service)
            load.publish_remaining(_TIMEOUT_S)
            _wait_for_rows(service, activation_count, load.sent_counts["outcomes"])
    measured_count, sent_count = read_count - warm_up_read_count, load.sent_counts.total()
    measurement.record_throughput(max(1, measured_count))
    cores, read_rate = measurement.cpu_s / measurement.wall_s, measured_count / measurement.wall_s
    has_kept_up = read_count >= _MIN_READ_FRACTION * sent_count
    rate_fraction = 1 if has_kept_up else read_rate / (sent_count / duration_s)
    measurement.figures = {"cores": cores, "rate_fraction": rate_fraction}
    measurement.note = f"{cores:.2f} cores for {read_rate:,.0f} messages a second"
    yield measurement


def benchmark_state(inputs, waiting_count, directory):
    """Yield the measurements of idling, `savepoint`, `restore` and a start, with `waiting_count` in state."""
    with create_emulated_service(directory) as service:
        yield _measure_idle_service(service, inputs.create_traffic(waiting_count))
        savepoint_directory = directory / "savepoint"
        yield _measure_state_command(service, "savepoint", savepoint_directory, lambda: [savepoint_directory])
        service.set_process_count(1, "restored").enable_http()
        yield _measure_state_command(
            service, "restore", savepoint_directory, partial(_list_state_directories, service)
        )
        with _start_with_meter(service) as meter:
            _wait_for_waiting_count(service, waiting_count)
            yield meter.take_measurement("`run`, until ready")


def _measure_idle_service(service, traffic):
    """Fill `service` with the activations of `traffic`, measure it while it is idle, and stop it."""
    waiting_count = traffic.activation_count
    # A shorter `settle_s` would raise the heartbeat's frequency.
    _set_up_service(service, deadline_s=3650 * 86_400, settle_s=_SETTLE_S)
    with (
        _create_load_generator(service, traffic, format_names=["traces"]) as load,
        _start_with_meter(service) as meter,
    ):
        load.publish_remaining(_TIMEOUT_S)
        _wait_for_waiting_count(service, waiting_count)
        _wait_for_metrics(service, lambda metrics: metrics[_READ_METRIC] >= load.sent_counts.total())
        time.sleep(_WARM_UP_S + _SETTLE_S * waiting_count / 50_000)  # Until the checks have scored them all.
        meter.reset()
        time.sleep(_IDLE_S)
        measurement = meter.take_measurement("`run`, idle")
    service.stop()
    cores = measurement.cpu_s / measurement.wall_s
    activation_bytes = 2**20 * measure_disk_mb(*_list_state_directories(service)) / waiting_count
    measurement.figures = {"cores": cores, "bytes": activation_bytes}
    measurement.note = f"{cores:.1%} of a core, {activation_bytes:,.0f} bytes on disk for each"
    return measurement


def _measure_state_command(service, command, savepoint_directory, list_state_directories):
    """Return the measurement of `afterword <command> <savepoint_directory>` on the state of `service`."""
    measurement, _ = measure_command(
        f"`{command}`",
        command,
        savepoint_directory,
        list_state_directories=list_state_directories,
        **service.settings | service.members[0],
    )
    return measurement


def _set_up_service(service, **settings):
    """Create the topics and subscriptions of `service`, and give it `settings` and an HTTP address."""
    service.enable_http().set_up(ack_deadline_s=_ACK_DEADLINE_S, **settings)


def _start_with_meter(service):
    """Spawn the processes of `service` without waiting for them, and return a meter of them."""
    service.spawn()
    return ProcessMeter(service.processes, partial(_list_state_directories, service))


def _list_state_directories(service):
    """Return the state directory of each process of `service`."""
    return [member["state_dir"] for member in service.members]


def _create_load_generator(service, traffic, time_compression=1, format_names=("traces", "outcomes")):
    """Return a context manager of a `LoadGenerator` that publishes `traffic` to the inputs of `service`."""
    topics = {name: service.get_resource_name("topics", name) for name in format_names}
    return closing(LoadGenerator(topics, traffic, partial(_fetch_read_count, service), time_compression))


def _fetch_metrics(service):
    """Return each metric's total over the processes of `service`. Row counts are under the stream's name."""
    assert all(process.poll() is None for process in service.processes), service.read_log()
    metrics = Counter()
    for member in service.members:
        with suppress(URLError), urlopen(f"http://{member['http_address']}/metrics") as response:
            for family in text_string_to_metric_families(response.read().decode()):
                for sample in family.samples:
                    metrics[sample.labels.get("stream", sample.name)] += sample.value
    return metrics


def _fetch_read_count(service):
    """Return the number of messages that `service` has read."""
    return _fetch_metrics(service)[_READ_METRIC]


def _wait_for_metrics(service, condition, poll_interval_s=1):
    """Block until `condition` holds for the metrics of `service`."""
    wait_until(lambda: condition(_fetch_metrics(service)), _TIMEOUT_S, poll_interval_s)


def _wait_for_waiting_count(service, waiting_count):
    """Block until exactly `waiting_count` activations are waiting for an outcome in `service`."""
    _wait_for_metrics(service, lambda metrics: metrics[_WAITING_METRIC] == waiting_count, 0.2)


def _wait_for_rows(service, activation_count, outcome_count):
    """Block until every activation has its last row, and assert each stream's row count.

    The counts come from the metrics, since pulling the rows would slow the service.
    """
    final_streams = "verdicts", "judge_errors", "no_outcome"
    _wait_for_metrics(
        service, lambda metrics: sum(metrics[stream] for stream in final_streams) >= activation_count
    )
    metrics = _fetch_metrics(service)
    expected_counts = compute_expected_counts(activation_count, outcome_count)
    actual_counts = {stream: metrics[stream] for stream in expected_counts}
    assert actual_counts == expected_counts, f"expected {expected_counts} rows, got {actual_counts}"
