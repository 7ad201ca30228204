"""Decodes the source's batches, and turns invalid messages into dead letters."""

from collections.abc import Callable
from hashlib import sha256
from operator import itemgetter
from typing import Final

from afterword.clock import DAY_MS, format_rfc3339
from afterword.ingestion.base import DecodeContext, DecodeResult, TraceUpdate, decode_messages
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.ingestion.sanitizer import InputSanitizer
from afterword.model.cluster import Cluster
from afterword.model.envelopes import (
    InvalidMessage,
    MsgpackPickleMixin,
    SourceBatch,
    SourceProgress,
    Watermarks,
)
from afterword.model.limits import MAX_TIMESTAMP_MS
from afterword.model.output import OutputBatch
from afterword.model.rows import DeadLetterRow, compute_row_id
from afterword.operators.graph import Emission

# Pub/Sub's longest ack deadline, and so the longest that an unacknowledged message takes to be redelivered.
_MAX_REDELIVERY_MS: Final = 600_000
# Its longest retention, and so the longest that a dead letter can be re-driven a second time.
_MAX_RETENTION_MS: Final = 31 * DAY_MS


class TraceUpdates(MsgpackPickleMixin):
    """The input of the join: one batch's updates for one process, each with its `trace_id`."""

    updates: list[tuple[str, TraceUpdate]]


class JudgeRetries(MsgpackPickleMixin):
    """A side input of the judge operator: the `row_id` and `session_id` of each re-driven judge error."""

    errors: list[tuple[str, str]]


class DecodeOperator:
    """Decodes and redacts a batch, and gets its watermarks from the transport. It keeps no state."""

    def __init__(
        self,
        *,
        agent_id: str,
        get_sanitizer: Callable[[], InputSanitizer],
        outcome_timeout_ms: int,
        max_out_of_order_ms: int,
    ) -> None:
        self._agent_id = agent_id
        self._get_sanitizer = get_sanitizer
        self._deduplication_ms = max(outcome_timeout_ms, _MAX_REDELIVERY_MS)
        self._max_out_of_order_ms = max_out_of_order_ms

    def process(self, batch: SourceBatch) -> Emission[DecodeResult]:
        """Return the records of `batch`, with its dead letters and counts as output."""
        input_format = INPUT_FORMATS[batch.format_name]
        context = DecodeContext(
            sanitizer=self._get_sanitizer(),
            agent_id=self._agent_id,
            clock_ms=batch.clock_ms,
            default_release=batch.default_release,
        )
        result = decode_messages(input_format, batch.messages, context)
        if input_format.content == "redrives":
            # Re-drives say nothing about the progress of time, so they hold no watermark back.
            watermarks = Watermarks(event_time_ms=MAX_TIMESTAMP_MS)
            self._set_redriven_update_deadlines(result, batch.clock_ms)
        else:
            progress = batch.estimate_progress(result.event_times_ms)
            watermarks = progress.watermarks
            self._set_update_deadlines(result, progress)

        output = OutputBatch(counters=result.counters)
        output.counters.add_disposition(input_format.read_disposition, len(batch.invalid_lines))
        output.counters.add_disposition(input_format.invalid_disposition, len(batch.invalid_lines))
        invalid_messages = [
            InvalidMessage(
                data=batch.messages[error.message_index].data,
                position=batch.get_position(error.message_index),
                reason=error.reason,
                detail=error.detail,
            )
            for error in result.errors
        ]
        output.add_rows(
            "dead_letters",
            [
                self._build_dead_letter(batch.format_name, message)
                for message in (*batch.invalid_lines, *invalid_messages)
            ],
        )
        return Emission(
            payload=result,
            watermarks=watermarks,
            input_name=batch.input_name,
            output=output,
            requests_shutdown=batch.is_stopping,
        )

    def _set_update_deadlines(self, result: DecodeResult, progress: SourceProgress) -> None:
        """Set each update's `retain_until_ms`, and if it is late or backfilled the times that defer it."""
        if progress.received_ms is None:
            return
        for _, update in result.updates:
            update.retain_until_ms = progress.received_ms + self._deduplication_ms
            if (event_time_ms := update.get_min_event_time_ms()) <= progress.max_late_time_ms:
                update.defer_until_ms = progress.max_late_time_ms + self._max_out_of_order_ms
            if event_time_ms <= progress.max_backfilled_time_ms:
                update.backfill_published_ms = progress.watermarks.backfill_published_ms

    def _set_redriven_update_deadlines(self, result: DecodeResult, clock_ms: int) -> None:
        """Set `defer_until_ms` so that the rest of the re-drive can arrive, and `retain_until_ms`.

        Activations are retained for as long as their dead letter could be re-driven again.
        """
        for _, update in result.updates:
            update.defer_until_ms = clock_ms + self._max_out_of_order_ms
            update.retain_until_ms = 0 if update.outcomes else clock_ms + _MAX_RETENTION_MS

    def _build_dead_letter(self, format_name: str, message: InvalidMessage) -> DeadLetterRow:
        """Return the row for an invalid `message`, which has its position and hash but not its data."""
        position, digest = message.position, sha256(message.data).hexdigest()
        return DeadLetterRow(
            row_id=compute_row_id(
                "dead_letter", self._agent_id, format_name, position, digest, message.detail
            ),
            agent_id=self._agent_id,
            event_time_ms=position.published_ms,
            input=format_name,
            reason=message.reason,
            detail=message.detail,
            payload_sha256=digest,
            subscription=position.subscription,
            message_id=position.message_id,
            publish_time=format_rfc3339(position.published_ms) if position.published_ms else None,
            file=position.file,
            line=position.line,
        )


def partition_updates_by_trace(result: DecodeResult, cluster: Cluster) -> dict[int, TraceUpdates]:
    """Return the updates in `result` by the process that owns their `trace_id`."""
    groups = cluster.partition_by_owner(result.updates, itemgetter(0))
    return {index: TraceUpdates(updates) for index, updates in groups.items()}


def partition_retries_by_session(result: DecodeResult, cluster: Cluster) -> dict[int, JudgeRetries]:
    """Return the judge retries in `result` by the process that owns their `session_id`."""
    groups = cluster.partition_by_owner(result.judge_retries, itemgetter(1))
    return {index: JudgeRetries(errors) for index, errors in groups.items()}
