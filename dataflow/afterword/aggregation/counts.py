"""The accumulator of one series in one window. It holds integers, so arrival order cannot change a rate."""

from afterword.aggregation.cardinality import MAX_LABELS, OVERFLOW_VALUE, has_capacity
from afterword.model.stored import StoredRecord
from afterword.scoring.counts import CountDelta, PairCounts


class ScoreCounts(StoredRecord):
    """The totals of the scored rows with one sampling weight."""

    judged: int = 0
    passed: int = 0
    score_sum: int = 0


class SeriesCounts(StoredRecord):
    """The row counts of one series in one window. The integer fields are those of `AggregateRow`."""

    pending: int = 0
    unsampled: int = 0
    judge_errors: int = 0
    not_applicable: int = 0
    check_errors: int = 0
    no_outcome: int = 0
    ambiguous: int = 0
    late: int = 0
    labels: dict[str, int] = {}
    """The number of joined rows by outcome label."""
    scores_by_weight: dict[float, ScoreCounts] = {}
    pairs: PairCounts = {}

    @property
    def judged(self) -> int:
        """The number of rows that passed or failed."""
        return sum(scores.judged for scores in self.scores_by_weight.values())

    @property
    def joined(self) -> int:
        """The number of rows that were eligible for scoring, whether or not they were sampled."""
        return self.judged + self.judge_errors + self.unsampled + self.pending

    def apply_delta(self, delta: CountDelta) -> None:
        """Add the rows of `delta` to the count for its result. Reclassified rows leave `pending`."""
        row_count = delta.row_count
        match delta.result:
            case "drawn":
                self.pending += row_count
            case "unsampled":
                self.unsampled += row_count
            case "not_applicable":
                self.not_applicable += row_count
            case "no_outcome":
                self.no_outcome += row_count
            case "error" if delta.is_reclassification:
                self.pending -= row_count
                self.judge_errors += row_count
            case "error":
                self.check_errors += row_count
            case "passed" | "failed":
                self.pending -= row_count * delta.is_reclassification
                scores = self.scores_by_weight.setdefault(delta.weight, ScoreCounts())
                scores.judged += row_count
                scores.passed += row_count * (delta.result == "passed")
                scores.score_sum += row_count * delta.score
        if label := delta.outcome_label:
            self.ambiguous += row_count * delta.is_ambiguous
            if not has_capacity(self.labels, label, MAX_LABELS):
                label = OVERFLOW_VALUE
            self.labels[label] = self.labels.get(label, 0) + row_count
