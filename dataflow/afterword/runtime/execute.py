"""Runs a job on Bytewax, in a state directory."""

import threading
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Final

from afterword.errors import abort_process
from afterword.judge.factory import create_executor
from afterword.judge.provider import Provider
from afterword.runtime.bytewax.engine import initialize_snapshot_directory, run_job
from afterword.runtime.handshake import HandshakeRequest, run_handshake
from afterword.runtime.job import Job, JobOptions
from afterword.state.directory import StateDirectory, find_migration_error, open_state
from afterword.state.migrations.format_1_directory import migrate_directory

EPOCH_INTERVAL: Final = timedelta(milliseconds=500)
"""Rows and acknowledgements wait for a commit, so this is about the latency that the dataflow adds."""

_CONNECT_TIMEOUT_S: Final = 30


def execute_job(
    options: JobOptions, provider: Provider, state_directory: Path, epoch_interval: timedelta = EPOCH_INTERVAL
) -> None:
    """Open the state, wait for the peers, migrate if needed, and run the job until its source ends."""
    settings, cluster, is_service = options.settings, options.cluster, options.reload_config is not None
    with open_state(
        state_directory, cluster, settings.agent_id, settings.window_s, initialize_snapshot_directory
    ) as state:
        options.telemetry.status.is_ready = True
        options, run_ids = _join_cluster(options, state)
        state.update_manifest(runs=run_ids, is_stopped=False)

        executor = create_executor(
            provider,
            settings.get_judge_settings(),
            concurrency=cluster.get_local_share(settings.judge_concurrency),
            fail_fast=not is_service,
            spend_file=state.spend_file,
            journal_file=state.journal_file,
            usage=options.telemetry.counters.judge_usage,
        )
        with closing(executor):
            job = Job(
                options,
                database=state.database,
                executor=executor,
                first_revision=state.manifest.first_revision,
                # Once the dataflow runs, every process has recorded this start, so no earlier one is valid.
                on_start=lambda: state.update_manifest(runs=run_ids[-1:]),
            )
            if is_service and cluster.size > 1:
                _start_connection_watchdog(job)
            run_job(job, state.snapshot_directory, epoch_interval)
            if (watermark_ms := job.finish()) is not None:
                state.update_manifest(
                    is_stopped=True, complete_ms=max(watermark_ms, state.manifest.complete_ms)
                )


def _join_cluster(options: JobOptions, state: StateDirectory) -> tuple[JobOptions, tuple[str, ...]]:
    """Block until every process is ready and has a migrated directory. Return the options and the run ids.

    The previous release can't read a migrated directory, so a first handshake checks that all can migrate.
    A second one then waits for the slowest migration.
    """
    while True:
        request = HandshakeRequest(
            index=options.cluster.index,
            run_ids=state.manifest.runs,
            has_state=state.has_state(),
            needs_migration=state.needs_migration,
            startup_error=find_migration_error(state.path, state.manifest),
        )
        options, response = run_handshake(options, request)
        if not response.has_pending_migration:
            return options, response.run_ids
        if state.needs_migration:
            bad_labels = options.config.label_scorer.bad_labels if options.settings.config else None
            migrate_directory(state, options.cluster, bad_labels)


def _start_connection_watchdog(job: Job) -> None:
    """Abort unless `job` starts soon. Bytewax would wait for ever for a dead peer."""
    watchdog = threading.Timer(
        _CONNECT_TIMEOUT_S, lambda: job.has_started or abort_process("a peer never connected")
    )
    watchdog.daemon = True
    watchdog.start()
