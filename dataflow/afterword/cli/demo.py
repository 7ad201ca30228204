"""`afterword demo`: generates a day of synthetic traffic, and replays it with the offline judge."""

from collections import defaultdict
from pathlib import Path
from shlex import quote
from typing import Any, Final

import msgspec
from rich.console import Console
from rich.table import Table

from afterword.cli.replay import ReplayRequest, replay_files
from afterword.clock import DAY_MS, HOUR_MS, now_ms
from afterword.config.settings import Settings
from afterword.demo.dialogue import write_demo_inputs
from afterword.demo.traffic import SyntheticTraffic
from afterword.rates import combine
from afterword.scoring.outcome_labels import OUTCOME_LABEL_SCORER_NAME
from afterword.transports.lines import InputFiles

_ACTIVATION_COUNT: Final = 10_000
_CONFIG_TOML: Final = """\
[outcomes]
bad = ["overturned", "reopened", "escalated"]
horizon_s = 3600

[[checks.claims_backed.claims]]
says = "I have refunded"
tools = ["issue_refund"]
"""
_INVALID_OUTCOME_LINE: Final = '{"scenario": "ticket", "label": "resolved", "event_time_ms": "yesterday"}\n'


def run_demo(output_directory: Path) -> None:
    """Write synthetic inputs and the results of their replay to `output_directory`, and print the rates.

    It reads no setting from the environment, so that it can neither fail on one nor call a paid judge.
    """
    input_directory, as_of_ms = output_directory / "input", now_ms()
    input_directory.mkdir(parents=True, exist_ok=True)
    config_path = input_directory / "afterword.toml"
    config_path.write_text(_CONFIG_TOML)
    files = _write_input_files(input_directory, as_of_ms)
    print(f"Generated a day of a support agent's traffic in {input_directory}. Halfway, r42 rolls out.\n")

    settings = Settings.model_construct(
        agent_id="support-agent", judge_provider="offline", deadline_s=7200, config=config_path
    )
    request = ReplayRequest(settings=settings, files=files, as_of_ms=as_of_ms, rubric_keys=["outcome"])
    replay_files(request, output_directory)
    _print_pass_rates(output_directory / "aggregates.jsonl")
    console_command = f"afterword console {quote(str(output_directory))}"
    print(f"\nOpen {output_directory / 'report.html'}, or read the transcripts: {console_command}")


def _write_input_files(directory: Path, as_of_ms: int) -> InputFiles:
    """Write the day of traffic before `as_of_ms` to `directory`, with one invalid line. Return the files."""
    paths = {name: directory / f"{name}.jsonl" for name in ("traces", "turns", "outcomes")}
    # Aligned to the hour, so that the windows, and therefore the results, are the same in every run.
    start_ms = as_of_ms - as_of_ms % HOUR_MS - DAY_MS
    traffic = SyntheticTraffic(
        activation_count=_ACTIVATION_COUNT, start_ms=start_ms, duration_ms=DAY_MS, anomaly_rate=0.02
    )
    write_demo_inputs(traffic, paths["traces"], paths["turns"], paths["outcomes"])
    with paths["outcomes"].open("a") as file:
        file.write(_INVALID_OUTCOME_LINE)
    return {format_name: [path] for format_name, path in paths.items()}


def _print_pass_rates(aggregates_path: Path) -> None:
    """Print a table of the `no_bad_outcome` rate and its interval, by slice and release."""
    rows_by_series: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for row in msgspec.json.Decoder().decode_lines(aggregates_path.read_bytes()):
        if row["scorer"] == OUTCOME_LABEL_SCORER_NAME:
            rows_by_series[row["slice"], row["release"]].append(row)

    table = Table("Slice", "Release", box=None, pad_edge=False)
    for heading in ("Activations", "No bad outcome", "95% interval"):
        table.add_column(heading, justify="right")
    for (slice, release), rows in sorted(rows_by_series.items()):
        if estimate := combine(rows):
            table.add_row(
                "all" if slice == "*" else slice,
                release,
                f"{sum(row['judged'] for row in rows):,}",
                f"{estimate.rate:.1%}",
                f"{estimate.low:.1%} to {estimate.high:.1%}",
            )
    print("\nThe rate over all slices hides what the alerts found:\n")
    Console().print(table)
