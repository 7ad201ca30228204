"""The command line: every command with its options, and the entry point.

Each command imports its implementation when it runs, so that `--help` is quick. A command's docstring is its
help text.
"""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from afterword.cli.inputs import FileOptions, add_file_options, validate_files
from afterword.errors import AfterwordError
from afterword.logs import configure_json_logging, configure_text_logging
from afterword.runtime.signals import block_shutdown_signals

if TYPE_CHECKING:
    from afterword.config.settings import Settings

app = typer.Typer(
    help="Continuous evaluation for AI agents. Settings are AFTERWORD_* environment variables.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_GC_THRESHOLD: Final = 200_000
_OUTPUT_OPTION: Final = typer.Option("--out", metavar="DIR", help="Where to write <stream>.jsonl.")

# Typer reads these at run time, and does not resolve a `type` statement.
_AsOfOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="What is due later stays pending. Default: now.")
]
_ConsoleDirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A replay's --out, or the console's directory.")
]
_SavepointLocationArgument = Annotated[str, typer.Argument(help="A directory, or gs://bucket/path.")]


@app.callback()
def _check_python_version() -> None:
    """Raise `AfterwordError` on a Python version that Bytewax does not support. Runs before every command."""
    if sys.version_info >= (3, 13):
        raise AfterwordError(
            "the commands need Python 3.12, as Bytewax has no later build: install Afterword with it"
        )


@app.command("demo")
def replay_demo_traffic(output_directory: Annotated[Path, _OUTPUT_OPTION] = Path("demo-out")) -> None:
    """Generate synthetic traffic and replay it with the offline judge. Needs no account."""
    from afterword.cli.demo import run_demo

    run_demo(output_directory)


@app.command("replay")
@add_file_options
def replay_input_files(
    files: FileOptions,
    output_directory: Annotated[Path | None, _OUTPUT_OPTION] = None,
    as_of: _AsOfOption = None,
    rubric_keys: Annotated[
        list[str] | None, typer.Option("--rubric", metavar="NAME", help="Judge by this rubric only.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the prompts and their cost, without calling the judge.")
    ] = False,
    process_count: Annotated[
        int,
        typer.Option(
            "--processes", metavar="N", min=1, max=16, help="Run N processes, ideally one per core."
        ),
    ] = 1,
) -> None:
    """Run the dataflow over files, in any line order. Each input may be given several times."""
    from afterword.cli.replay import ReplayRequest, print_dry_run, replay_files
    from afterword.clock import parse_time_ms

    request = ReplayRequest(
        settings=_load_settings(),
        files=validate_files(files),
        as_of_ms=parse_time_ms(as_of),
        rubric_keys=rubric_keys or (),
    )
    if dry_run:
        print_dry_run(request)
    elif output_directory:
        replay_files(request, output_directory, process_count=process_count)
    else:
        raise AfterwordError("give --out, a directory for the results")


@app.command("run")
def start_service() -> None:
    """Run the service: Pub/Sub subscriptions in, Pub/Sub topics out."""
    block_shutdown_signals()
    if not sys.stderr.isatty():
        configure_json_logging()
    from afterword.cli.run import run_service

    run_service(_load_settings())


@app.command("setup")
def set_up_resources(
    with_console: Annotated[
        bool, typer.Option("--console", help="Also create the console's subscriptions.")
    ] = False,
) -> None:
    """Create the topics and subscriptions that the settings name, where they are missing."""
    from afterword.cli.topics import create_resources

    create_resources(_load_settings(), with_console)


@app.command("doctor")
def check_deployment() -> None:
    """Check the settings, subscriptions, topics, state directory and a call to each judge model."""
    from afterword.cli.doctor import run_doctor

    run_doctor(_load_settings())


@app.command("plan")
def plan_sampling(
    traffic: Annotated[str, typer.Option(help="Turns a day by slice, like billing=2000,howto=20000.")],
    pass_rate: Annotated[float, typer.Option(help="The baseline's pass rate.")] = 0.9,
    drop: Annotated[float, typer.Option(help="The smallest drop to detect, in percentage points.")] = 5,
    days: Annotated[float, typer.Option(help="The time within which to detect it.")] = 7,
    canary_share: Annotated[float, typer.Option(help="The canary's fraction of the traffic.")] = 0.5,
    turns_per_session: Annotated[float, typer.Option(help="The mean length of a session.")] = 1,
    correlation: Annotated[float, typer.Option(help="Between the verdicts of one session.")] = 0.3,
    scorers: Annotated[int, typer.Option(help="In a slice: checks, and rubrics for each scenario.")] = 3,
    input_tokens: Annotated[int, typer.Option(help="Per judge call.")] = 1500,
    output_tokens: Annotated[int, typer.Option(help="Per judge call.")] = 150,
    model: Annotated[str, typer.Option(help="The judge's model.")] = "claude-haiku-5-5",
) -> None:
    """Compute the sampling rates that detect a drop in time, and their daily cost. Needs no settings."""
    from afterword.cli.plan import PlanOptions, print_sampling_plan

    options = PlanOptions(
        traffic=traffic,
        pass_rate=pass_rate,
        drop=drop,
        days=days,
        canary_share=canary_share,
        turns_per_session=turns_per_session,
        correlation=correlation,
        scorers=scorers,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        model=model,
    )
    print_sampling_plan(options)


@app.command("publish")
@add_file_options
def publish_input_files(
    files: FileOptions,
    release: Annotated[
        str | None, typer.Option(help="Selects the subscription for the activations, if there are several.")
    ] = None,
) -> None:
    """Publish files to the topics that the service reads."""
    from afterword.cli.topics import publish_files

    publish_files(_load_settings(), validate_files(files), release)


@app.command("tail")
def tail_output_stream(
    stream: Annotated[str, typer.Argument(help="For example verdicts, or aggregates.")],
) -> None:
    """Print and ack a stream's rows as they arrive, from the subscription that `setup` created for it."""
    from afterword.cli.topics import tail_stream

    tail_stream(_load_settings(), stream)


@app.command("redrive")
@add_file_options
def redrive_failed_rows(
    files: FileOptions,
    stream: Annotated[
        str | None, typer.Argument(help="judge_errors, orphaned_outcomes or dead_letters.")
    ] = None,
    rows_path: Annotated[
        Path | None,
        typer.Option("--rows", metavar="FILE", help="The failed rows. Default: the stream's subscription."),
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="The results of a replay.")
    ] = None,
    as_of: _AsOfOption = None,
) -> None:
    """Reprocess failed rows after fixing their cause.

    For the service, name the stream. For a replay, give its --out and all its files: verdicts are reused.
    """
    if stream and not (output_directory or files or as_of):
        from afterword.cli.redrive import redrive_stream

        redrive_stream(_load_settings(), stream, rows_path)
    elif output_directory and not (stream or rows_path):
        from afterword.cli.replay import ReplayRequest, replay_files
        from afterword.clock import parse_time_ms

        request = ReplayRequest(
            settings=_load_settings(), files=validate_files(files), as_of_ms=parse_time_ms(as_of)
        )
        replay_files(request, output_directory, reuse_verdicts=True)
    else:
        raise AfterwordError("give either a stream, for the service, or the --out and the files of a replay")


@app.command("savepoint")
def save_state(location: _SavepointLocationArgument) -> None:
    """Save a stopped service's state. In a cluster, run it for every process."""
    from afterword.cli.savepoint import create_savepoint

    create_savepoint(_load_settings(), location)


@app.command("restore")
def restore_state(
    location: _SavepointLocationArgument,
    is_rewound: Annotated[
        bool, typer.Option("--rewound", help="The service has run again since the savepoint.")
    ] = False,
) -> None:
    """Restore a savepoint into an empty state directory, at any process count."""
    from afterword.cli.savepoint import restore_savepoint

    restore_savepoint(_load_settings(), location, is_rewound)


@app.command("console")
def serve_console(
    directory: _ConsoleDirectoryArgument,
    subscribe: Annotated[
        bool, typer.Option("--subscribe", help="Read the output topics, and keep the store in DIR.")
    ] = False,
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A non-loopback address needs AFTERWORD_CONSOLE_TOKEN.")
    ] = "127.0.0.1:8470",
) -> None:
    """Serve the web console: quality by slice, transcripts, labelling and the review of failures."""
    from afterword.cli.console import run_console

    run_console(_load_settings(), directory, subscribe, address)


@app.command("calibrate")
def calibrate_judge(
    pairs_path: Annotated[
        Path, typer.Option("--pairs", metavar="FILE", help="JSON Lines or CSV, with judge and human.")
    ],
    pass_mark: Annotated[
        float | None, typer.Option(metavar="SCORE", help="The lowest score that passes.")
    ] = None,
    judge_pass_rate: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="Over all traffic, if labels were sampled by verdict."),
    ] = None,
    judged_count: Annotated[
        int | None, typer.Option("--judged", metavar="N", min=1, help="The sample size of that rate.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare the judge's verdicts with human labels, and correct its pass rate."""
    from afterword.cli.calibrate import run_calibrate

    run_calibrate(pairs_path, pass_mark, judge_pass_rate, judged_count, as_json)


@app.command("harvest")
def cluster_failures(directory: _ConsoleDirectoryArgument) -> None:
    """Cluster near-duplicate failures, and queue one of each cluster for review in the console."""
    from afterword.cli.console import run_harvest

    run_harvest(directory)


@app.command("export")
def export_cases(
    directory: _ConsoleDirectoryArgument,
    evalset_name: Annotated[
        str | None, typer.Option("--evalset", metavar="NAME", help="Print an ADK eval set of this name.")
    ] = None,
) -> None:
    """Print the confirmed cases as JSON Lines, which `gate` reads."""
    from afterword.cli.console import run_export

    run_export(directory, evalset_name)


@app.command("expire")
def expire_cases(
    directory: _ConsoleDirectoryArgument, case_ids: Annotated[list[str], typer.Argument(metavar="CASE...")]
) -> None:
    """Expire cases from today on. Their clusters are not queued for review again."""
    from afterword.cli.console import run_expire

    run_expire(directory, case_ids)


@app.command("erase")
def erase_session(
    directory: _ConsoleDirectoryArgument, session_id: Annotated[str, typer.Argument(metavar="SESSION")]
) -> None:
    """Permanently remove a session's text from the console's store and the cases."""
    from afterword.cli.console import run_erase

    run_erase(directory, session_id)


@app.command("gate")
def gate_release(
    cases_path: Annotated[Path, typer.Option("--cases", metavar="FILE", help="Eval cases, in JSON Lines.")],
    agent_name: Annotated[
        str | None, typer.Option("--agent", metavar="MODULE:CALLABLE", help="The new release's entry point.")
    ] = None,
    turns_path: Annotated[
        Path | None, typer.Option("--turns", metavar="FILE", help="Its turn records, instead of --agent.")
    ] = None,
    junit_path: Annotated[
        Path | None, typer.Option("--junit", metavar="FILE", help="Where to write JUnit XML.")
    ] = None,
    timeout_s: Annotated[float, typer.Option(min=0.1, max=86_400, help="For each call of the agent.")] = 120,
) -> None:
    """Run eval cases against a new release.

    Exits with 1 on a regression, 2 if it could not run, and 3 if a case is undecided.
    """
    from afterword.cli.gate import GateExitCode, run_gate

    with _exit_on_user_error(GateExitCode.NOT_RUN):
        if not (turn_source := agent_name or turns_path) or (agent_name and turns_path):
            raise AfterwordError("give either --agent or --turns")
        exit_code = run_gate(
            cases_path=cases_path, turn_source=turn_source, timeout_s=timeout_s, junit_path=junit_path
        )
    raise typer.Exit(exit_code)


def main() -> None:
    """Configure the process, run the command in `sys.argv` and exit. This is the `afterword` script."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Imports and an epoch's records allocate many objects and few cycles, so frequent collections are wasted.
    gc.set_threshold(_GC_THRESHOLD)
    configure_text_logging()
    with _exit_on_user_error(exit_code=1):
        app(prog_name="afterword")


def _load_settings() -> "Settings":
    """Return the settings from the environment. The import is deferred, because pydantic loads slowly."""
    from afterword.config.settings import load_settings

    return load_settings()


@contextmanager
def _exit_on_user_error(exit_code: int) -> Iterator[None]:
    """Log an `AfterwordError` or `OSError` from the block as one line, and exit with `exit_code`."""
    try:
        yield
    except (AfterwordError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        logging.getLogger(__name__).critical(" ".join(message.splitlines()))
        sys.exit(exit_code)
