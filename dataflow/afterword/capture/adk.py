"""A Google ADK plugin that records each invocation as a turn."""

import asyncio
import logging
import re
import sys
import time
import weakref
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Final, override

try:
    from google.adk.agents.callback_context import CallbackContext
    from google.adk.agents.invocation_context import InvocationContext
    from google.adk.events import Event
    from google.adk.models.llm_request import LlmRequest
    from google.adk.models.llm_response import LlmResponse
    from google.adk.plugins import BasePlugin
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.tool_context import ToolContext
    from google.genai.types import Content
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "afterword.capture.adk needs google-adk: install Afterword with its extra, as 'afterword[adk]'"
    ) from error

from afterword.capture._adk_versions import compute_agent_versions
from afterword.capture._capture import Capture
from afterword.capture._turn import Turn, set_published_id
from afterword.ingestion.tool_result import is_error_result
from afterword.logs import RateLimitedLogger
from afterword.model.activation import Versions

__all__ = ["CapturePlugin"]

_CANCELLATION_POLL_INTERVAL_S: Final = 0.25
# ADK generates "e-" and a random UUID. It holds no personal data, so a pattern can match it only by chance.
_GENERATED_INVOCATION_ID: Final = re.compile(
    r"e-[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
)

_logger = RateLimitedLogger(logging.getLogger("afterword.capture"))


def _suppress_errors[**P](
    callback: Callable[P, Coroutine[Any, Any, None]],
) -> Callable[P, Coroutine[Any, Any, None]]:
    """Decorate `callback` to log its exceptions instead of raising them, which would fail the agent's run."""

    @wraps(callback)
    async def call_and_log_errors(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            await callback(*args, **kwargs)
        except Exception as error:
            _logger.warning(f"{callback.__name__} recorded nothing: {type(error).__name__}")

    return call_and_log_errors


class _InvocationRecorder:
    """Accumulates the `turn` of the top-level invocation `invocation_id`, including its nested invocations.

    It references no ADK context, so that the context of a cancelled run can be garbage-collected.
    """

    def __init__(self, invocation_id: str, turn: Turn) -> None:
        self.invocation_id = invocation_id
        self.turn = turn
        self.has_final_response = False
        self.failed_tools_by_call_id: dict[object, str] = {}
        self.started_s = self.last_active_s = time.perf_counter()
        # Agents run in parallel, so each has a separate list in which the last entry is its current call.
        self._usage_by_agent: dict[tuple[str, str, str | None], list[tuple[int, int]]] = {}

    def get_model_usage(self, context: CallbackContext) -> list[tuple[int, int]]:
        """Return the mutable list of input and output token counts of each call by the agent of `context`."""
        return self._usage_by_agent.setdefault(
            (context.invocation_id, context.agent_name, context.branch), []
        )

    def end_turn(self, error: BaseException | None) -> None:
        """Add the tool errors and the model usage to the turn, and end it with `error`."""
        self.turn.tool_errors = list(self.failed_tools_by_call_id.values())
        for model_usage in self._usage_by_agent.values():
            for input_tokens, output_tokens in model_usage:
                self.turn.llm_call(input_tokens, output_tokens)
        self.turn.end(error)

    def cancel_turn(self) -> None:
        """End the turn as cancelled, with its latency measured to when the invocation was last active."""
        self.turn.latency_ms = (self.last_active_s - self.started_s) * 1000
        self.end_turn(asyncio.CancelledError())


class CapturePlugin(BasePlugin):
    """Records each ADK invocation, with its sub-agents, as one turn of `capture`.

    List it first: ADK skips the remaining plugins when one returns a value from a callback.
    """

    def __init__(self, capture: Capture) -> None:
        super().__init__("afterword")
        self._capture = capture
        self._recorders: dict[str, _InvocationRecorder] = {}
        """By invocation id. The invocation of an `AgentTool` shares its caller's recorder."""
        self._finalizers: dict[str, Any] = {}
        self._versions_by_agent_id: dict[int, Versions] = {}

    def get_turn_id(self, invocation_id: str) -> str:
        """Return the published id of the invocation `invocation_id`, which an outcome gives as its `turn_id`.

        An id that ADK generated is returned unchanged. A custom one is converted as for `Turn.id`.
        """
        if _GENERATED_INVOCATION_ID.fullmatch(invocation_id):
            return invocation_id
        return self._capture.get_published_id(invocation_id)

    @override
    @_suppress_errors
    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """Start a turn for a top-level invocation, or attach a nested one to its caller's turn."""
        context, invocation_id = invocation_context, invocation_context.invocation_id
        self._cancel_invocation(invocation_id)  # It may be resumed before its cancellation was detected.
        recorder = self._recorders.get(getattr(context, "_parent_invocation_id", ""))
        self._recorders[invocation_id] = recorder = recorder or self._create_recorder(context)
        # ADK has no callback for cancellation. A timer detects it or, after the loop stops, this finalizer.
        self._finalizers[invocation_id] = weakref.finalize(context, self._cancel_invocation, invocation_id)
        self._poll_for_cancellation(invocation_id, self._finalizers[invocation_id])
        if recorder.invocation_id == invocation_id:
            configured, derived = recorder.turn.versions, self._get_versions(context.agent)
            recorder.turn.versions = Versions(
                code=configured.code,
                instruction=configured.instruction or derived.instruction,
                model=configured.model or derived.model,
                tools=configured.tools or derived.tools,
            )

    @override
    @_suppress_errors
    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        """Record the final response or the error in `event`, if it belongs to a top-level invocation."""
        recorder = self._recorders.get(invocation_context.invocation_id)
        if not recorder or recorder.invocation_id != invocation_context.invocation_id:
            return
        recorder.has_final_response = event.is_final_response()
        if recorder.has_final_response and (answer := _extract_text(event.content) or event.output):
            recorder.turn.final_text, recorder.turn.error = answer, None
        if event.error_code:
            recorder.turn.error = ": ".join(filter(None, (event.error_code, event.error_message)))

    @override
    @_suppress_errors
    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        """Count a model call, with no tokens until its response reports them."""
        if recorder := self._recorders.get(callback_context.invocation_id):
            recorder.get_model_usage(callback_context).append((0, 0))

    @override
    @_suppress_errors
    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        """Set the token counts of the current model call from `llm_response`."""
        recorder = self._recorders.get(callback_context.invocation_id)
        if recorder and (usage := llm_response.usage_metadata):
            # A stream reports cumulative counts, so each report replaces the previous one.
            recorder.get_model_usage(callback_context)[-1:] = [
                (
                    (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0),
                    (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
                )
            ]

    @override
    @_suppress_errors
    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        """Record a call of `tool`."""
        if recorder := self._recorders.get(tool_context.invocation_id):
            recorder.turn.tool_call(tool.name)

    @override
    @_suppress_errors
    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, result: object
    ) -> None:
        """Record a tool error if `result` reports a failure."""
        if is_error_result(result):
            self._record_tool_error(tool, tool_context)

    @override
    @_suppress_errors
    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext, error: BaseException
    ) -> None:
        """Record a tool error if `error` is an `Exception`. Cancellation is not a tool error."""
        if isinstance(error, Exception):
            self._record_tool_error(tool, tool_context)

    @override
    @_suppress_errors
    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """End the invocation's turn, as cancelled if it was aborted or interrupted before its response."""
        if recorder := self._pop_recorder(invocation_context.invocation_id):
            # ADK calls this from a `finally` block, so also when the caller stops reading the events.
            is_interrupted = isinstance(sys.exception(), GeneratorExit | asyncio.CancelledError)
            is_cancelled = invocation_context.is_aborted or (
                is_interrupted and not recorder.has_final_response
            )
            recorder.end_turn(asyncio.CancelledError() if is_cancelled else None)

    @override
    @_suppress_errors
    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        """End the invocation's turn with `error`."""
        if recorder := self._pop_recorder(invocation_context.invocation_id):
            recorder.end_turn(error)

    def _create_recorder(self, context: InvocationContext) -> _InvocationRecorder:
        """Start the turn of the top-level invocation `context`, and return its recorder."""
        turn = self._capture.turn(_extract_text(context.user_content), session_id=context.session.id)
        set_published_id(turn, self.get_turn_id(context.invocation_id))
        return _InvocationRecorder(context.invocation_id, turn)

    def _record_tool_error(self, tool: BaseTool, context: ToolContext) -> None:
        """Record that the call of `tool` in `context` failed.

        Errors are deduplicated by call id: an exception that a callback converts to a result arrives twice.
        """
        if recorder := self._recorders.get(context.invocation_id):
            recorder.failed_tools_by_call_id[context.function_call_id or object()] = tool.name

    def _get_versions(self, agent: object) -> Versions:
        """Return the versions of the tree that contains `agent`, cached for the lifetime of its root."""
        root_agent = getattr(agent, "root_agent", agent)
        if root_agent is None:
            return Versions()
        if (agent_id := id(root_agent)) not in self._versions_by_agent_id:
            self._versions_by_agent_id[agent_id] = compute_agent_versions(root_agent)
            weakref.finalize(root_agent, self._versions_by_agent_id.pop, agent_id, None)
        return self._versions_by_agent_id[agent_id]

    def _poll_for_cancellation(self, invocation_id: str, finalizer: Any) -> None:
        """Cancel the turn of `invocation_id` if its context is aborted, or else schedule the next poll.

        `finalizer` holds the weak reference to the context. Polling stops once it has run or is detached.
        """
        if not (registration := finalizer.peek()):
            return
        context = registration[0]
        self._recorders[invocation_id].last_active_s = time.perf_counter()
        if context.is_aborted:
            self._cancel_invocation(invocation_id)
        else:
            asyncio.get_running_loop().call_later(
                _CANCELLATION_POLL_INTERVAL_S, self._poll_for_cancellation, invocation_id, finalizer
            )

    def _cancel_invocation(self, invocation_id: str) -> None:
        """Stop tracking `invocation_id`, and end its turn as cancelled if it is a top-level invocation."""
        if recorder := self._pop_recorder(invocation_id):
            recorder.cancel_turn()

    def _pop_recorder(self, invocation_id: str) -> _InvocationRecorder | None:
        """Stop tracking `invocation_id` and return its recorder, or None if it is nested or unknown."""
        if finalizer := self._finalizers.pop(invocation_id, None):
            finalizer.detach()
        recorder = self._recorders.pop(invocation_id, None)
        return recorder if recorder and recorder.invocation_id == invocation_id else None


def _extract_text(content: Content | None) -> str:
    """Return the concatenated text parts of `content`, without the model's reasoning."""
    parts = (content.parts if content else None) or ()
    return "".join(part.text for part in parts if part.text and not part.thought)
