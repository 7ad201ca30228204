"""A provider decorator that records metrics and spans."""

from collections.abc import Sequence

from opentelemetry.metrics import Meter
from opentelemetry.trace import SpanKind, StatusCode, Tracer

from afterword.clock import SYSTEM_CLOCK, Clock
from afterword.judge.provider import Provider, Reply, Request
from afterword.telemetry.counters import JudgeUsage
from afterword.telemetry.metrics import create_judge_call_histogram


class InstrumentedProvider:
    """Records the duration, the usage and a span for each call to `provider`.

    A span has the trace ids of its requests, and never a prompt, a reply or an error message.
    """

    def __init__(
        self, provider: Provider, usage: JudgeUsage, meter: Meter, tracer: Tracer, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.model, self.batch_size = provider.model, provider.batch_size
        self._provider = provider
        self._usage = usage
        self._duration_histogram = create_judge_call_histogram(meter)
        self._tracer = tracer
        self._clock = clock

    async def judge(self, requests: Sequence[Request]) -> Sequence[Reply]:
        """Return the wrapped provider's replies to `requests`, and record the call."""
        start_s, usage = self._clock.monotonic_s(), self._usage
        with self._tracer.start_as_current_span(
            f"judge {self.model}", kind=SpanKind.CLIENT, record_exception=False, set_status_on_exception=False
        ) as span:
            if span.is_recording():
                span.set_attribute("gen_ai.request.model", self.model)
                span.set_attribute("afterword.trace_ids", [request.row.trace_id for request in requests])
            try:
                replies = await self._provider.judge(requests)
            except BaseException as error:  # A timeout is raised as `CancelledError`.
                usage.calls["failed"] += 1
                span.set_status(StatusCode.ERROR)
                span.set_attribute("error.type", type(error).__name__)
                raise
            finally:
                self._duration_histogram.record(self._clock.monotonic_s() - start_s)
            usage.calls["answered"] += 1
            usage.usd += sum(reply.cost_usd for reply in replies)
            for token_type in usage.tokens:
                token_count = sum(getattr(reply, f"{token_type}_tokens") for reply in replies)
                usage.tokens[token_type] += token_count
                span.set_attribute(f"gen_ai.usage.{token_type}_tokens", token_count)
            return replies
