"""Derives the status of a release, which a canary controller reads from `/standing`."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final, Literal

from msgspec import Struct

from afterword.alerting.canary import ReleaseComparison

_MIN_COMPARED_SESSIONS: Final = 100

ReleaseStatusCode = Literal["ok", "regression", "not_enough_data"]


class ReleaseStatus(Struct):
    """The result of comparing a release with its baselines. Its field names are the keys of `/standing`."""

    release: str
    standing: ReleaseStatusCode = "not_enough_data"
    baseline: str | None = None
    regressions: list[dict[str, str]] = []
    sessions: dict[str, int] = {}
    """For each scorer that `ok` requires, the number of compared sessions in the smaller arm."""


def compute_release_status(
    comparisons: Sequence[ReleaseComparison], sampled_scorers: Collection[str]
) -> ReleaseStatus:
    """Return a release's status from all of its `comparisons`, of which the last must be the latest.

    `sampled_scorers` names the scorers with recently sampled rows on the latest baseline. `ok` requires
    enough sessions from those of them that are planned. If it is empty, as when the only scorer's outcomes
    all came after the traffic, `ok` requires every planned scorer.
    """
    latest = comparisons[-1]
    regressions = [
        {
            "baseline": comparison.baseline,
            "slice": key.slice,
            "scenario": key.scenario,
            "scorer": key.scorer.name,
        }
        for comparison in comparisons
        for key in comparison.get_fired_keys()
        if key in comparison.planned_keys
    ]
    compared_sessions: Counter[str] = Counter()
    for key, test in latest.tests.items():
        smaller_arm_size = min(test.candidate.session_count, test.baseline.session_count)
        compared_sessions[key.scorer.name] += round(smaller_arm_size)
    required_scorers = {key.scorer.name for key in latest.planned_keys}
    if sampled_scorers:
        required_scorers.intersection_update(sampled_scorers)
    sessions = {name: compared_sessions[name] for name in sorted(required_scorers)}
    # An advisory alert does not prove a regression, but it rules out `ok`.
    is_ok = min(sessions.values(), default=0) >= _MIN_COMPARED_SESSIONS and not latest.get_fired_keys()
    return ReleaseStatus(
        release=latest.release,
        standing="regression" if regressions else "ok" if is_ok else "not_enough_data",
        baseline=latest.baseline,
        regressions=regressions,
        sessions=sessions,
    )
