"""Queries the data of the overview, which the console's home page and report.html both show."""

from typing import Final

import msgspec
from msgspec import Struct

from afterword.clock import DAY_MS
from afterword.console.store import Store
from afterword.console.timeline import IMPLICIT_AGENT_ID, ScorerTimeline, build_timeline
from afterword.model.rows import AlertRow
from afterword.model.series import ALL_SLICES, Scorer, SeriesKey

_MAX_SLICES: Final = 12
_MAX_RESOLVED_ALERTS: Final = 10


class ScorerTotals(Struct, frozen=True, kw_only=True):
    """One scorer's row counts by result, over all slices, releases and versions."""

    scorer: str
    is_rubric: bool
    passed: int
    failed: int
    errors: int
    unsampled: int
    pending: int
    not_applicable: int
    no_outcome: int
    late: int


class Overview(Struct, frozen=True, kw_only=True):
    """The alerts, pass rates and totals from `since_ms` to `end_ms`."""

    since_ms: int
    end_ms: int
    firing_alerts: list[AlertRow]
    resolved_alerts: list[AlertRow]
    scorer_totals: list[ScorerTotals]
    """Scorers with a firing alert are first, and rubrics precede checks."""
    timelines: list[ScorerTimeline]
    row_counts: dict[str, int]
    """By the rows' `kind`."""
    judge_cost_usd: float

    def find_firing_alert(self, key: SeriesKey) -> AlertRow | None:
        """Return the first firing alert on the series `key`, or None."""
        return next((alert for alert in self.firing_alerts if _build_series_key(alert) == key), None)


def get_latest_window_end_ms(store: Store) -> int:
    """Return the end of the latest window that has rows, or 0 if there is none.

    The console's periods end at this time and not at the wall clock, so that a replay of old data is visible.
    """
    [[end_ms]] = store.execute("SELECT coalesce(max(window_end_ms), 0) FROM windows WHERE joined > 0")
    return int(end_ms)


def build_overview(
    store: Store, *, days: int, baseline: str, scorer: str | None, pinned_slice: str = ""
) -> Overview:
    """Return the overview of the latest `days` days, or of all data if `days` is 0.

    It has a timeline for `scorer`, for the first scorer if that name is unknown, or for every scorer if it is
    None. `pinned_slice` is charted first, and defaults to the slices with a firing alert. The release
    `baseline` defaults to the baseline of a firing alert.
    """
    end_ms = get_latest_window_end_ms(store)
    since_ms = max(0, end_ms - days * DAY_MS) if days else 0
    firing = _query_alerts(
        store,
        """SELECT body FROM alerts
           WHERE alert_id NOT IN (SELECT alert_id FROM alerts WHERE state = 'resolved')
           ORDER BY time_ms DESC, alert_id""",
    )
    firing.sort(key=lambda alert: alert.advisory)
    resolved = _query_alerts(
        store,
        "SELECT body FROM alerts WHERE state = 'resolved' AND time_ms >= ? ORDER BY time_ms DESC LIMIT ?",
        since_ms,
        _MAX_RESOLVED_ALERTS,
    )
    alerting_scorers = {alert.scorer for alert in firing}
    scorer_totals = _query_scorer_totals(store, since_ms)
    scorer_totals.sort(key=lambda totals: (totals.scorer not in alerting_scorers, not totals.is_rubric))
    scorer_names = [totals.scorer for totals in scorer_totals if totals.passed + totals.failed]
    if scorer is not None:
        scorer_names = [scorer] if scorer in scorer_names else scorer_names[:1]
    baseline = baseline or next((alert.baseline for alert in firing if alert.baseline), "")
    timelines = []
    for name in scorer_names:
        alerting_slices = {alert.slice for alert in firing if alert.scorer == name} - {ALL_SLICES}
        timeline = build_timeline(
            store,
            name,
            since_ms=since_ms,
            baseline=baseline,
            pinned_slices=[pinned_slice] if pinned_slice else alerting_slices,
            max_slices=_MAX_SLICES,
        )
        if timeline:
            timelines.append(timeline)
    # A dead letter from a file has the time 0, and counts in every period.
    totals_by_kind = store.execute(
        """SELECT kind, sum(row_count), sum(cost_usd) FROM hourly_counts
           WHERE hour_ms >= ? OR hour_ms = 0 GROUP BY kind""",
        [since_ms],
    ).fetchall()
    return Overview(
        since_ms=since_ms,
        end_ms=end_ms,
        firing_alerts=firing,
        resolved_alerts=resolved,
        scorer_totals=scorer_totals,
        timelines=timelines,
        row_counts={kind: row_count for kind, row_count, _ in totals_by_kind},
        judge_cost_usd=sum(cost_usd for *_, cost_usd in totals_by_kind),
    )


def _build_series_key(alert: AlertRow) -> SeriesKey | None:
    """Return the key of the series that `alert` is about, or None if it is about no scorer."""
    if alert.scorer is None:
        return None
    return SeriesKey(
        agent_id=IMPLICIT_AGENT_ID,
        release=alert.release,
        slice=alert.slice,
        scenario=alert.scenario or "",
        scorer=Scorer(alert.scorer, alert.judge_prompt_version or "", alert.judge_model or ""),
    )


def _query_alerts(store: Store, query: str, *parameters: int) -> list[AlertRow]:
    """Run `query`, which selects only the `body` of alerts, and return the decoded alerts."""
    return [msgspec.json.decode(body, type=AlertRow) for [body] in store.execute(query, parameters)]


def _query_scorer_totals(store: Store, since_ms: int) -> list[ScorerTotals]:
    """Return each scorer's totals over the windows from `since_ms`."""
    # The recursive query skip-scans the primary key by scorer, so only the rows of `ALL_SLICES` are read.
    cursor = store.execute(
        """WITH RECURSIVE scorers (name) AS (
               SELECT min(scorer) FROM windows UNION ALL
               SELECT (SELECT min(scorer) FROM windows WHERE scorer > name) FROM scorers WHERE name NOT NULL)
           SELECT name AS scorer, max(judge_model != '') AS is_rubric, sum(passed) AS passed,
                  sum(judged - passed) AS failed, sum(judge_errors + check_errors) AS errors,
                  sum(unsampled) AS unsampled, sum(pending) AS pending, sum(not_applicable) AS not_applicable,
                  sum(no_outcome) AS no_outcome, sum(late) AS late
           FROM scorers CROSS JOIN windows ON windows.scorer = name AND slice = ? AND window_start_ms >= ?
           GROUP BY name""",
        [ALL_SLICES, since_ms],
    )
    column_names = [name for name, *_ in cursor.description]
    return [ScorerTotals(**dict(zip(column_names, record, strict=True))) for record in cursor]
