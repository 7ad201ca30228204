"""Renders the Jinja templates, with autoescaping and the filters that format numbers and times."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Final
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from afterword.console.chart import build_charts


def render_page(template_name: str, **context: object) -> str:
    """Return the HTML of templates/`template_name`.html, rendered with the variables in `context`."""
    return _ENVIRONMENT.get_template(f"{template_name}.html").render(context)


def build_url(path: str, query: Mapping[str, object] | None = None, **overrides: object) -> str:
    """Return `path` with a query string of `query` and `overrides`, omitting None and empty values."""
    parameters = {
        name: value for name, value in {**(query or {}), **overrides}.items() if value not in (None, "")
    }
    return f"{path}?{urlencode(parameters, doseq=True)}" if parameters else path


def _format_time(time_ms: int, time_format: str = "%b %d, %H:%M") -> str:
    """Return `time_ms` in UTC, formatted with the `strftime` format `time_format`."""
    return datetime.fromtimestamp(time_ms / 1000, UTC).strftime(time_format)


_ENVIRONMENT: Final = Environment(
    loader=PackageLoader("afterword.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.globals |= {"build_url": build_url, "build_charts": build_charts}
_ENVIRONMENT.filters |= {
    "time": _format_time,
    "count": "{:,}".format,
    "percent": "{:.1%}".format,
    "percentage_points": lambda fraction: f"{100 * fraction:+.1f}".replace("-", "\N{MINUS SIGN}"),
    "usd": lambda usd: f"${usd:,.4f}" if 0 < usd < 1 else f"${usd:,.2f}",
}
