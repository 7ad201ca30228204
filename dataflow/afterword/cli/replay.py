"""`afterword replay`: runs the dataflow over files."""

import logging
import shutil
import signal
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from afterword.cli.summary import format_cause, print_summary, show_progress
from afterword.config.file import Config, load_config
from afterword.config.settings import Settings
from afterword.console.report import write_report
from afterword.errors import AfterwordError
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.judge.caching import CachingProvider
from afterword.judge.provider import Provider
from afterword.judge.providers.dry_run import DryRunProvider
from afterword.judge.providers.registry import create_provider
from afterword.model.cluster import SINGLE_PROCESS, Cluster
from afterword.model.rows import STREAMS
from afterword.runtime.execute import EPOCH_INTERVAL, execute_job
from afterword.runtime.job import JobOptions
from afterword.runtime.local_cluster import run_local_cluster
from afterword.runtime.temporary_directory import create_temporary_directory
from afterword.telemetry.counters import RunSummary
from afterword.telemetry.metrics import Telemetry
from afterword.transports.base import FlowControl
from afterword.transports.files import FileSink, FileSource
from afterword.transports.lines import InputFiles

# At the end of each epoch the processes wait for the slowest. A longer one would hold more in memory.
_MULTIPROCESS_EPOCH_INTERVAL: Final = timedelta(seconds=2)

_log = logging.getLogger(__name__)


class ReplayRequest(Struct, frozen=True, kw_only=True):
    """The input files, settings and final watermark of a replay."""

    settings: Settings
    files: InputFiles
    as_of_ms: int
    """The final watermark. What is due later stays pending."""
    rubric_keys: Sequence[str] = ()
    """The rubrics to apply, if not all."""


def replay_files(
    request: ReplayRequest, output_directory: Path, *, process_count: int = 1, reuse_verdicts: bool = False
) -> None:
    """Write the rows and the report to `output_directory`.

    Earlier results stay until the new ones are complete.
    With `reuse_verdicts`, the judge is called only for what the directory's earlier verdicts don't cover.
    """
    settings = request.settings
    output_paths = [output_directory / f"{stream}.jsonl" for stream in STREAMS]
    for path in chain.from_iterable(request.files.values()):
        if path.resolve() in map(Path.resolve, output_paths):
            raise AfterwordError(f"{path} would be overwritten: choose another --out")
    settings.validate_concurrency(process_count)
    reuse_verdicts = reuse_verdicts and not settings.get_provider_spec().is_free
    verdict_cache = _archive_verdicts(output_directory) if reuse_verdicts else None
    output_directory.mkdir(parents=True, exist_ok=True)

    def run_process(cluster: Cluster, telemetry: Telemetry) -> None:
        # Created in each process, since a provider's connections would not survive a fork.
        provider = create_provider(settings.get_judge_settings())
        config = load_config(settings, provider.model)
        provider = CachingProvider(provider, verdict_cache) if verdict_cache else provider
        _execute_replay(request, config, provider, work_directory, cluster, telemetry)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that SIGTERM cleans up too.
    # The state can be as large as the input, and the system's temporary directory is often in memory.
    with create_temporary_directory(".replay-", output_directory) as work_directory:
        try:
            summary = run_local_cluster(process_count, run_process, show_progress)
        except KeyboardInterrupt:
            _log.critical("interrupted, so no results were written")
            raise
        for path in output_paths:
            (work_directory / path.name).replace(path)

    write_report(output_directory, summary, settings)
    print_summary(summary, output_directory, request.as_of_ms)
    _report_unusable_inputs(request.files, summary)


def print_dry_run(request: ReplayRequest) -> None:
    """Print the prompts that a replay would send, and their cost.

    It creates no provider, so it needs no key.
    """
    provider, telemetry = DryRunProvider(request.settings.judge_model), Telemetry()
    config = load_config(request.settings)
    with create_temporary_directory("afterword-") as work_directory:
        _execute_replay(request, config, provider, work_directory, SINGLE_PROCESS, telemetry)
    print(provider.format_summary())
    for dead_letter in telemetry.counters.first_dead_letters.values():
        print(f"First {dead_letter.reason} in {dead_letter.file}: {format_cause(dead_letter)}")


def _execute_replay(
    request: ReplayRequest,
    config: Config,
    provider: Provider,
    work_directory: Path,
    cluster: Cluster,
    telemetry: Telemetry,
) -> None:
    """Run one process's part of the replay, with its state and its rows in `work_directory`."""
    control = FlowControl()
    with closing(FileSink(work_directory)) as sink:
        options = JobOptions(
            settings=request.settings,
            config=_select_rubrics(config, request.rubric_keys),
            source=FileSource(request.files, request.as_of_ms, control, cluster=cluster),
            sink=sink,
            control=control,
            telemetry=telemetry,
            cluster=cluster,
        )
        epoch_interval = EPOCH_INTERVAL if cluster.size == 1 else _MULTIPROCESS_EPOCH_INTERVAL
        execute_job(options, provider, work_directory / f"state-{cluster.index}", epoch_interval)


def _report_unusable_inputs(files: InputFiles, summary: RunSummary) -> None:
    """Print a note for an empty input, and raise `AfterwordError` for one with no valid message."""
    counts = summary.disposition_counts
    for format_name, paths in files.items():
        if not counts[INPUT_FORMATS[format_name].read_disposition]:
            print(f"{paths[0]} is empty, so these results are as if there had been no {format_name}.")
    for (format_name, _), dead_letter in sorted(summary.first_dead_letters.items()):
        input_format = INPUT_FORMATS[format_name]
        if counts[input_format.read_disposition] == counts[input_format.invalid_disposition]:
            expected = (
                "OTLP traces" if input_format.file_framing == "otlp" else f"{format_name} in JSON Lines"
            )
            raise AfterwordError(
                f"nothing in {dead_letter.file} could be read as {expected}; {format_cause(dead_letter)}"
            )


def _archive_verdicts(output_directory: Path) -> Path:
    """Append the last run's verdicts to the archive, and return its path.

    They were paid for, so all are kept.
    """
    archive_path = output_directory / "earlier_verdicts.jsonl"
    with (output_directory / "verdicts.jsonl").open("rb") as latest, archive_path.open("ab") as archive:
        shutil.copyfileobj(latest, archive)
    return archive_path


def _select_rubrics(config: Config, rubric_keys: Sequence[str]) -> Config:
    """Return `config` with only the rubrics in `rubric_keys`, or unchanged if that is empty.

    Raises `AfterwordError` for an unknown key.
    """
    for key in rubric_keys:
        if key not in config.rubrics:
            raise AfterwordError(f"--rubric: {key} is none of {', '.join(config.rubrics)}")
    return (
        replace(config, rubrics={key: config.rubrics[key] for key in rubric_keys}) if rubric_keys else config
    )
