"""A harness that calls the decode, join and score operators directly, on a real database."""

from collections import Counter, defaultdict
from itertools import count

from afterword.join.output import JoinSettings
from afterword.model.envelopes import (
    NO_WATERMARK,
    FileMessage,
    SourceBatch,
    SourcePosition,
    SourceProgress,
    Watermarks,
)
from afterword.model.output import OutputBatch
from afterword.operators.decode import DecodeOperator, TraceUpdates
from afterword.operators.join import JoinOperator
from afterword.operators.score import ScoreOperator
from afterword.scoring.outcome_labels import OUTCOME_LABEL_SCORER_NAME, OutcomeLabelScorer
from afterword.scoring.sampling import Sampler
from afterword.scoring.scorer import ActivationScorer
from afterword.state import keys
from afterword.state.store import StateStore, WriteSet
from afterword.transports.watermark import HeuristicWatermarkEstimator, SubscriptionHealth
from tests.support.inputs import SANITIZER, get_event_time_s, group_by_format, to_epoch_ms

BAD_LABEL_SCORER = OutcomeLabelScorer(50_000, frozenset({"bad"}))
"""Fails an activation that gets the label `bad` within 50 s of its start."""

_DISABLED_LABEL_SCORER = OutcomeLabelScorer(50_000)
_MAX_OUT_OF_ORDER_MS = 5000
_namespace_indexes = count()


class DatabaseNamespace:
    """An initially empty `Database` within `database`, which is much cheaper than opening another."""

    def __init__(self, database):
        self._database = database
        self._prefix = f"{next(_namespace_indexes)}/".encode()

    def get_many(self, database_keys):
        return self._database.get_many([self._prefix + key for key in database_keys])

    def scan(self, start, end):
        for key, value in self._database.scan(self._prefix + start, self._prefix + end):
            yield key.removeprefix(self._prefix), value

    def write(self, writes):
        self._database.write({self._prefix + key: value for key, value in writes.items()})

    def sync(self):
        """Do nothing, since no test that uses a namespace kills its process."""


class JoinHarness:
    """Runs the three operators with a commit after every call, and collects what they emit.

    Times are in seconds after `T0`. The outcome timeout is 100 s, and the trace timeout is 500 s. With
    `is_backlog`, inputs arrive without a watermark, as in a replay.
    """

    def __init__(
        self, database, *, expects_outcomes=True, label_scorer=_DISABLED_LABEL_SCORER, is_backlog=False
    ):
        self.database = DatabaseNamespace(database)
        self.rows = defaultdict(list)
        self.dispositions = Counter()
        self.completed = []
        """The context of each activation that the join emitted as completed."""
        self.joined = []
        """The context of each outcome that joined an activation."""
        self.label_deltas = []
        """The count deltas of `no_bad_outcome`."""
        self.waiting_count = 0
        self._expects_outcomes = expects_outcomes
        self._arrival_watermarks = NO_WATERMARK if is_backlog else Watermarks(event_time_ms=1)
        self._estimators = defaultdict(lambda: HeuristicWatermarkEstimator(_MAX_OUT_OF_ORDER_MS))
        self._write_sets = {keys.JOIN: WriteSet(), keys.SCORE: WriteSet()}
        self._scorer = ActivationScorer(
            checks=(),
            rubrics=(),
            signals=(),
            label_scorer=label_scorer,
            sampler=Sampler(default_rate=1),
            window_ms=60_000,
        )
        self.restart()

    def restart(self, outcome_timeout_s=100):
        """Replace the operators with ones that have only the committed state, and use `outcome_timeout_s`."""
        settings = JoinSettings(
            agent_id="agent",
            outcome_timeout_ms=1000 * outcome_timeout_s,
            trace_timeout_ms=500_000,
            expects_outcomes=self._expects_outcomes,
        )
        self._stores = {
            name: StateStore(self.database, name, write_set) for name, write_set in self._write_sets.items()
        }
        self._decode = DecodeOperator(
            agent_id="agent",
            get_sanitizer=lambda: SANITIZER,
            outcome_timeout_ms=settings.outcome_timeout_ms,
            max_out_of_order_ms=_MAX_OUT_OF_ORDER_MS,
        )
        self._join = JoinOperator(self._stores[keys.JOIN], settings, self._record_waiting_count)
        self._score = ScoreOperator(self._stores[keys.SCORE], lambda: self._scorer, 60_000)
        return self

    def send(self, inputs, published_s=None):
        """Deliver `inputs` without advancing the watermark.

        With `published_s`, they come from healthy subscriptions at that time, and otherwise from files.
        """
        for format_name, payloads in group_by_format(inputs).items():
            emission = self._decode.process(self._build_batch(format_name, payloads, published_s))
            self._run_epoch(
                [TraceUpdates(emission.payload.updates)], self._arrival_watermarks, emission.output
            )
        return self

    def advance(self, time_s, *, is_final=False, backfill_published_s=0):
        """Set the watermark to `time_s`, and call the operators until they report no more work."""
        watermarks = Watermarks(
            event_time_ms=to_epoch_ms(time_s),
            is_final=is_final,
            backfill_published_ms=to_epoch_ms(backfill_published_s),
        )
        self._run_epoch([], watermarks, OutputBatch())
        return self

    def count_label_results(self):
        """Return the net number of `no_bad_outcome` scores by result. `drawn` counts every score."""
        counts = Counter()
        for delta in self.label_deltas:
            counts[delta.result] += delta.row_count
        return {result: row_count for result, row_count in counts.items() if row_count}

    def list_keys(self, state_key):
        """Return the committed database keys of the collection `state_key`."""
        return [key for key, _ in self.database.scan(state_key.prefix, state_key.prefix + b"\xff")]

    def list_record_keys(self):
        """Return all committed database keys, except those of the operators' fixed set of single values."""
        value_keys = (*keys.GENERATIONS.values(), keys.RESCAN, keys.WAITING_COUNT, keys.SPILL_SEQUENCE)
        prefixes = {state_key.prefix for state_key in value_keys}
        return [key for key, _ in self.database.scan(b"", b"\xff") if key not in prefixes]

    def _build_batch(self, format_name, payloads, published_s):
        """Return the source batch of one input."""

        def estimate_progress(event_times_ms):
            if published_s is None:
                return SourceProgress(watermarks=NO_WATERMARK)
            published_ms = to_epoch_ms(published_s)
            health = SubscriptionHealth(
                last_response_ms=published_ms,
                healthy_duration_ms=1000 * published_s,
                redelivery_deadline_ms=0,
            )
            estimator = self._estimators[format_name]
            return estimator.estimate_progress(health, [published_ms] * len(payloads), event_times_ms)

        return SourceBatch(
            input_name=format_name,
            format_name=format_name,
            messages=[FileMessage(data) for data in payloads],
            get_position=lambda _: SourcePosition(),
            estimate_progress=estimate_progress,
            clock_ms=to_epoch_ms(10**6),
        )

    def _run_epoch(self, payloads, watermarks, output):
        """Call the join and score operators until neither has more work, then commit and collect `output`."""
        has_more_work = True
        while has_more_work:
            joined, payloads = self._join.process(payloads, watermarks, output), []
            decisions = [joined.payload] if joined.payload else []
            scored = self._score.process(
                decisions, NO_WATERMARK if joined.has_more_work else watermarks, output
            )
            has_more_work = joined.has_more_work or scored.has_more_work
            for decision in decisions:
                self.completed += [completed.context for completed in decision.completed]
                self.joined += [match.context for match in decision.matches if match.disposition == "joined"]
            deltas = scored.payload.scores.count_deltas if scored.payload else []
            self.label_deltas += [
                delta for delta in deltas if delta.series.scorer.name == OUTCOME_LABEL_SCORER_NAME
            ]
        for name, store in self._stores.items():
            self._write_sets[name] = store.prepare_commit()
            store.commit(self._write_sets[name])
        self.dispositions.update(output.counters.dispositions)
        for stream in output.row_counts:
            self.rows[stream] += output.decode_rows(stream)

    def _record_waiting_count(self, waiting_count):
        self.waiting_count = waiting_count


def stream_inputs(harness, inputs, random):
    """Send `inputs` one by one, up to 50 s out of order, with a watermark that is never wrong."""
    unsent = sorted(inputs, key=lambda record: get_event_time_s(record) + random.uniform(0, 50))
    while unsent:
        harness.send([unsent.pop(0)])
        harness.advance(min(map(get_event_time_s, unsent), default=2000) - 0.001)
    return harness
