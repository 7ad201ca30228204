"""Builds evaluation contexts and judge tasks from brief inputs, through the real decoders and the join."""

from afterword.config.file import load_config
from afterword.config.settings import Settings
from afterword.ingestion.base import DecodeContext, decode_messages
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.join.buffering import merge_update
from afterword.join.evaluator import TraceEvaluator
from afterword.join.output import JoinOutput, JoinSettings
from afterword.join.state import JoinState
from afterword.model.envelopes import FileMessage, Watermarks
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import CounterDeltas
from afterword.scoring.tasks import create_task
from tests.support.inputs import SANITIZER, build_outcome, build_start, group_by_format

RUBRICS = load_config(Settings.model_construct()).rubrics
JOIN_SETTINGS = JoinSettings(agent_id="agent", outcome_timeout_ms=100_000, trace_timeout_ms=500_000)
DECODE_CONTEXT = DecodeContext(
    sanitizer=SANITIZER, agent_id="agent", clock_ms=MAX_TIMESTAMP_MS, default_release="r"
)


def build_outcome_task(*inputs):
    """Return the `outcome` rubric's task for the events of one trace and an outcome."""
    states, watermarks = {}, Watermarks(event_time_ms=MAX_TIMESTAMP_MS, is_final=True)
    output = JoinOutput(watermarks=watermarks, counters=CounterDeltas())
    for format_name, payloads in group_by_format(inputs or (build_start(0), build_outcome(1))).items():
        messages = [FileMessage(data) for data in payloads]
        for trace_id, update in decode_messages(INPUT_FORMATS[format_name], messages, DECODE_CONTEXT).updates:
            merge_update(trace_id, states.setdefault(trace_id, JoinState()), update, output)
    TraceEvaluator(JOIN_SETTINGS, output).evaluate_traces(states)
    return create_task(output.matches[0].context, RUBRICS["outcome"], weight=1.0)
