"""Writes a replay's overview page as one self-contained HTML file."""

from base64 import b64encode
from contextlib import closing
from hashlib import sha256
from pathlib import Path

from msgspec.structs import replace

from afterword.config.settings import Settings
from afterword.console.ingest import insert_rows, read_rows
from afterword.console.overview import build_overview
from afterword.console.render import render_page
from afterword.console.store import create_in_memory_database
from afterword.model.rows import STREAMS
from afterword.telemetry.counters import RunSummary


def write_report(output_directory: Path, summary: RunSummary, settings: Settings) -> None:
    """Write report.html for the completed replay in `output_directory`.

    It reads only the aggregates and alerts, and takes the row counts and the judge's cost from `summary`, so
    its run time hardly depends on the number of activations.
    """
    with closing(create_in_memory_database()) as store:
        for stream in ("aggregates", "alerts"):
            insert_rows(store, read_rows(output_directory / f"{stream}.jsonl"))
        overview = build_overview(store, days=0, baseline=settings.baseline_release, scorer=None)
    row_counts = {
        str(STREAMS[stream].__struct_config__.tag): count for stream, count in summary.row_counts.items()
    }
    stylesheet = (Path(__file__).parent / "static" / "console.css").read_text(encoding="utf-8")
    html = render_page(
        "report",
        overview=replace(overview, row_counts=row_counts, judge_cost_usd=summary.verdict_cost_usd),
        agent_id=settings.agent_id,
        stylesheet=stylesheet,
        stylesheet_hash=b64encode(sha256(stylesheet.encode()).digest()).decode(),
    )
    (output_directory / "report.html").write_text(html, encoding="utf-8")
