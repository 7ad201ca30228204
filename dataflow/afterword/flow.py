"""The dataflow behind `run`, `replay` and `demo`. Only the source and the sink differ between them.

source
  -> decode   -> dead_letters
  -> join     -> no_outcome, orphaned_outcomes
  -> score    -> joined, failures
  -> judge    -> verdicts, judge_errors, failures
  -> sessions
  -> window   -> aggregates
  -> alert    -> alerts
"""

from typing import Protocol

from afterword.alerting.operational import OperationalConditions
from afterword.ingestion.base import DecodeResult
from afterword.model.cluster import Cluster
from afterword.model.envelopes import SourceBatch
from afterword.operators.alert import AlertOperator
from afterword.operators.decode import partition_retries_by_session, partition_updates_by_trace
from afterword.operators.graph import Emission, Flow
from afterword.operators.join import JoinOperator
from afterword.operators.judge import JudgeOperator
from afterword.operators.operational_alert import OperationalAlertOperator
from afterword.operators.score import ScoreOperator, partition_by_session
from afterword.operators.sessions import SessionOperator
from afterword.operators.window import WindowOperator
from afterword.state import keys
from afterword.state.store import StateStore


class OperatorSet(Protocol):
    """The stateless functions of the dataflow, and the factories of its stateful operators."""

    def decode(self, batch: SourceBatch) -> Emission[DecodeResult]:
        """Decode and redact one batch of messages."""

    def poll_conditions(self, batch: SourceBatch) -> Emission[OperationalConditions]:
        """Reload the config, and emit the conditions of the alerts about the service itself."""

    def create_join_operator(self, store: StateStore) -> JoinOperator:
        """Return the operator that matches activations with outcomes."""

    def create_score_operator(self, store: StateStore) -> ScoreOperator:
        """Return the operator that runs the checks, and samples for the judge."""

    def create_judge_operator(self, store: StateStore) -> JudgeOperator:
        """Return the operator that queues the sample, and emits the judge's verdicts."""

    def create_session_operator(self, store: StateStore) -> SessionOperator:
        """Return the operator that groups scores by session."""

    def create_window_operator(self, store: StateStore) -> WindowOperator:
        """Return the operator that aggregates scores in tumbling windows."""

    def create_alert_operator(self, store: StateStore) -> AlertOperator:
        """Return the operator that tests each complete window for regressions and drift."""

    def create_operational_alert_operator(self, store: StateStore) -> OperationalAlertOperator:
        """Return the operator that fires and resolves the alerts about the service itself."""


def build_flow(ops: OperatorSet, cluster: Cluster, input_count: int) -> Flow:
    """Return one process's dataflow graph of `ops`, for a source with `input_count` inputs."""
    flow = Flow(cluster, input_count)
    add = flow.add_operator

    decoded = flow.map_source("decode", ops.decode)
    retries = decoded.side_input(partition_retries_by_session)
    joined = add(keys.JOIN, ops.create_join_operator, decoded.shuffle(partition_updates_by_trace))
    scored = add(keys.SCORE, ops.create_score_operator, joined.forward())
    judged = add(keys.JUDGE, ops.create_judge_operator, scored.shuffle(partition_by_session), retries)
    sessions = add(keys.SESSIONS, ops.create_session_operator, judged.forward())
    windows = add(keys.WINDOW, ops.create_window_operator, sessions.gather())
    add(keys.ALERT, ops.create_alert_operator, windows.forward(), ends_flow=True)

    conditions = flow.map_source("poll_conditions", ops.poll_conditions)
    add(keys.OPERATIONAL_ALERT, ops.create_operational_alert_operator, conditions.gather())
    return flow
