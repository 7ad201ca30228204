"""The batch in which scores travel to the session and window operators."""

from collections import defaultdict
from functools import lru_cache
from typing import Final

import msgspec
from msgspec import Struct, field

from afterword.model.series import SeriesKey
from afterword.scoring.counts import CountDelta, TrafficCount, get_series_key
from afterword.scoring.state import JudgeTask, ScorerResults, SessionScore
from afterword.scoring.statistics import ScorerGroup

_GROUPS_BY_DIGIT: Final = {f"{group:d}": group for group in ScorerGroup}


class ScoreBatch(Struct, kw_only=True):
    """Scores in two forms: as increments for their windows, and one by one for their sessions."""

    count_deltas: list[CountDelta] = []
    traffic_counts: list[TrafficCount] = []
    scores_by_session: dict[str, list[SessionScore]] = field(default_factory=lambda: defaultdict(list))
    """By `<scorer group>/<session_id>`."""
    single_turn_scores: list[SessionScore] = []
    """The scores that are each a whole session, and so need no state."""

    def add_session_score(self, group: ScorerGroup, session_id: str | None, score: SessionScore) -> None:
        """Add `score` to the session `session_id`, or as a whole session if that is None."""
        if session_id is None:
            self.single_turn_scores.append(score)
        else:
            self.scores_by_session[f"{group:d}/{session_id}"].append(score)

    def add_verdict(self, task: JudgeTask, passed: bool, window_ms: int) -> None:
        """Add the verdict on a sampled `task` to its session."""
        activation, outcome = task.activation, task.outcome
        group = ScorerGroup.OUTCOMES if outcome else ScorerGroup.RESPONSES
        series = get_series_key(activation, task.scorer, outcome.scenario if outcome else "")
        score = SessionScore(
            session_time_ms=task.session_time_ms,
            window_start_ms=task.event_time_ms - task.event_time_ms % window_ms,
            encoded_results=encode_results(group, task.weight, ((series, passed),)),
            failed_trace_id=None if passed else activation.published_trace_id,
            session_started_ms=task.session_started_ms,
        )
        self.add_session_score(group, None if task.covers_session else activation.published_session_id, score)

    def extend(self, other: "ScoreBatch") -> None:
        """Append everything in `other`."""
        self.count_deltas += other.count_deltas
        self.traffic_counts += other.traffic_counts
        self.single_turn_scores += other.single_turn_scores
        for name, scores in other.scores_by_session.items():
            self.scores_by_session[name] += scores

    def __bool__(self) -> bool:
        return bool(
            self.count_deltas or self.traffic_counts or self.scores_by_session or self.single_turn_scores
        )


def get_scorer_group(session_name: str) -> ScorerGroup:
    """Return the scorer group in a key of `ScoreBatch.scores_by_session`."""
    return _GROUPS_BY_DIGIT[session_name[0]]


@lru_cache(maxsize=4096)
def encode_results(
    group: ScorerGroup, weight: float, passed_by_series: tuple[tuple[SeriesKey, bool], ...]
) -> bytes:
    """Return the value of `SessionScore.encoded_results`."""
    return msgspec.msgpack.encode(ScorerResults(group, weight, passed_by_series))
