"""`afterword run`: the service."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Final

from afterword.cli.summary import log_progress
from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.judge.instrumentation import InstrumentedProvider
from afterword.judge.providers.registry import create_provider
from afterword.model.cluster import split_address
from afterword.runtime.execute import execute_job
from afterword.runtime.job import JobOptions
from afterword.runtime.signals import handle_shutdown_signals
from afterword.state.directory import MANIFEST_FILE
from afterword.telemetry.events import emit_evaluation_events
from afterword.telemetry.export import export_telemetry
from afterword.telemetry.liveness import LivenessProbe
from afterword.telemetry.metrics import Telemetry, register_metrics
from afterword.telemetry.server import start_telemetry_server
from afterword.transports.base import FlowControl, Sink
from afterword.transports.registry import open_transports
from afterword.transports.subscriptions import SubscriptionSource

_PROGRESS_INTERVAL_S: Final = 60

_log = logging.getLogger(__name__)


def run_service(settings: Settings) -> None:
    """Run the dataflow from the input subscriptions to the output topics, until SIGTERM or SIGINT."""
    control, telemetry = FlowControl(), Telemetry()
    handle_shutdown_signals(control.shutdown_event)
    with ExitStack() as stack:
        output_transport, transports = stack.enter_context(open_transports(settings))
        state_directory, cluster = settings.require_state_dir(), settings.get_cluster()
        provider = create_provider(settings.get_judge_settings())
        reload_config = partial(load_config, settings, provider.model)
        config = reload_config()

        meter, tracer, event_logger = stack.enter_context(
            export_telemetry(settings.agent_id, settings.evaluation_events)
        )
        if event_logger:
            telemetry.counters.on_output = partial(emit_evaluation_events, event_logger)
        register_metrics(meter, telemetry)
        provider = InstrumentedProvider(provider, telemetry.counters.judge_usage, meter, tracer)
        sink: Sink | None = None  # The probes answer while it is being opened.
        if settings.http_address:
            host, port = split_address(settings.http_address)
            peer_addresses = [(peer_host, port) for peer_host in cluster.other_hosts]
            probe = LivenessProbe(
                telemetry.status, lambda: sink is not None and sink.is_blocked(), peer_addresses
            )
            start_telemetry_server((host, port), probe)

        subscribers = {
            subscription: subscriber
            for transport in transports
            for subscription, subscriber in transport.open_subscribers().items()
        }
        sink = output_transport.open_sink()
        if not (state_directory / MANIFEST_FILE).exists():
            _log.warning("%s holds no state, so no activation from before now is waiting", state_directory)
        _log.info(
            "reading %s; judging with %s; publishing to %s*",
            ", ".join(subscription.name for subscription in subscribers),
            provider.model,
            settings.topic_prefix,
        )
        stack.enter_context(log_progress(telemetry.counters.take_snapshot, _PROGRESS_INTERVAL_S))
        options = JobOptions(
            settings=settings,
            config=config,
            source=SubscriptionSource(subscribers, control, telemetry.status, settings.max_out_of_order_ms),
            sink=sink,
            control=control,
            telemetry=telemetry,
            cluster=cluster,
            reload_config=reload_config,
        )
        execute_job(options, provider, state_directory)
    _log.info("stopped: %s", telemetry.counters.take_snapshot())
