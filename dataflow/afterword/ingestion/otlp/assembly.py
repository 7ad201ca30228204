"""Decides when a trace is complete, and assembles its spans into one activation.

OTLP has no end-of-trace marker: each span is exported when it ends. Completion is therefore inferred from the
span tree.
"""

from collections.abc import Iterable, Sequence
from typing import Final, Literal

from afterword.ingestion.otlp.calls import Call, compute_usage, group_calls, has_call_failed
from afterword.ingestion.otlp.conventions import SpanKind
from afterword.ingestion.otlp.messages import unwrap_agent_output
from afterword.ingestion.otlp.spans import Span
from afterword.ingestion.otlp.tree import SpanNode, build_span_tree
from afterword.model.activation import Activation, Versions
from afterword.model.transcript import Transcript, build_transcript

_IDLE_GAP_MS: Final = 10_000
_CLOCK_SKEW_TOLERANCE_MS: Final = 1000
_AGENT_OR_MODEL: Final = (SpanKind.AGENT, SpanKind.MODEL)
_AGENT_MODEL_OR_TOOL: Final = (*_AGENT_OR_MODEL, SpanKind.TOOL)
_MODEL_OR_TOOL: Final = (SpanKind.MODEL, SpanKind.TOOL)
_NOT_USER_FACING: Final = (SpanKind.TOOL, SpanKind.AUXILIARY)

type _OrderedNodeSet = dict[SpanNode, None]
"""A set of nodes that iterates over parents before their children."""


def get_completion_time_ms(spans: Sequence[Span]) -> int | None:
    """Return the event time at which the trace of `spans` is complete, or None if spans are still missing.

    `spans` must be distinct and sorted. A span that arrives later can change the result, even back to None.
    """
    if not _has_trace_ended(build_span_tree(spans)):
        return None
    return max(span.end_ms for span in spans) + _IDLE_GAP_MS


def assemble_activation(
    spans: Sequence[Span], trace_id: str, agent_id: str
) -> tuple[Activation, Transcript] | None:
    """Return the activation and transcript of one trace's `spans`, or None if none is an agent or model span.

    The result doesn't depend on the order of `spans` or on duplicates among them.
    """
    spans = sorted(spans)
    nodes = build_span_tree(spans)
    if not (user_facing := _find_user_facing_nodes(nodes)):
        return None
    root_agents = sorted(
        (node for node in user_facing if node.parent not in user_facing and node.span.kind != SpanKind.MODEL),
        key=lambda node: node.span,
    )
    user_facing = _exclude_calls_outside_agents(root_agents, user_facing)
    model_calls = group_calls(nodes, SpanKind.MODEL)
    user_facing_calls = [call for call in model_calls if call[0] in user_facing]
    question = _find_question_span(root_agents, user_facing_calls, user_facing)
    answer = _find_answer_span(root_agents, user_facing_calls, user_facing)
    called_tools, failed_tools = _get_tool_names(
        group_calls(nodes, SpanKind.TOOL), model_calls, has_answer=answer is not None
    )
    error = _find_terminal_error(root_agents, user_facing)
    has_ended = _has_trace_ended(nodes)

    timed_spans = [node.span for node in nodes if node in user_facing or node.span.kind in _MODEL_OR_TOOL]
    started_ms = min(span.start_ms for span in timed_spans)
    latency_ms = max(span.end_ms for span in timed_spans) - started_ms if has_ended or root_agents else None
    transcript = build_transcript(
        user_text=question.user_text if question else "",
        final_text=answer.final_text if answer else "",
        tool_calls=called_tools,
        tool_errors=failed_tools,
        latency_ms=latency_ms,
        error=error,
        truncated=bool(
            (question and question.user_text_truncated) or (answer and answer.final_text_truncated)
        ),
    )
    final_status: Literal["completed", "error"] = "error" if error else "completed"
    agent_spans = [node.span for node in (*root_agents, *user_facing)]
    session_id, release, slice_name = _resolve_dimensions([*agent_spans, *spans])
    input_tokens, output_tokens, model_call_count = compute_usage(nodes)
    activation = Activation(
        record_type="span",
        agent_id=agent_id,
        trace_id=trace_id,
        started_ms=started_ms,
        status=final_status if has_ended else "incomplete",
        session_id=session_id or None,
        release=release,
        slice=slice_name,
        versions=_resolve_versions(agent_spans),
        span_id=agent_spans[0].span_id.hex() or None,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        billed_llm_calls=model_call_count,
    )
    return activation, transcript


def _has_trace_ended(nodes: Sequence[SpanNode]) -> bool:
    """Return True if an agent or model span is connected to a root, and no disconnected work outlasts it.

    A request can return while its agent keeps running. The agent's span is then still missing, and its
    children end after the root.
    """
    root_end_times_ms = [
        node.root.end_ms for node in nodes if node.root and node.span.kind in _AGENT_OR_MODEL
    ]
    if not root_end_times_ms:
        return False
    max_end_ms = max(root_end_times_ms) + _CLOCK_SKEW_TOLERANCE_MS
    return not any(
        node.root is None and node.span.kind in _AGENT_MODEL_OR_TOOL and node.span.end_ms > max_end_ms
        for node in nodes
    )


def _find_user_facing_nodes(nodes: Sequence[SpanNode]) -> _OrderedNodeSet:
    """Return the agent and model nodes, and the chains above them, that are under no tool or auxiliary span.

    Their output goes to the user. If there is none, as on a tool's own server, return those under such spans.
    """
    with_agent_or_model: set[SpanNode | None] = set()
    for node in reversed(nodes):
        if node.span.kind in _AGENT_OR_MODEL or node in with_agent_or_model:
            with_agent_or_model.update((node, node.parent))
    candidates = [
        node for node in nodes if node in with_agent_or_model and node.span.kind not in _NOT_USER_FACING
    ]
    user_facing: _OrderedNodeSet = {}
    for node in candidates:
        if node.parent is None or node.parent in user_facing:
            user_facing[node] = None
    return user_facing or dict.fromkeys(candidates)


def _exclude_calls_outside_agents(
    root_agents: Sequence[SpanNode], user_facing: _OrderedNodeSet
) -> _OrderedNodeSet:
    """Return `user_facing` without the model calls outside `root_agents`, unless no call would remain.

    If the agents make model calls, a call outside them serves another purpose, such as routing or a title.
    """
    root_agent_set = set(root_agents)
    inside_agents: _OrderedNodeSet = {}
    for node in user_facing:
        if node in root_agent_set or node.parent in inside_agents:
            inside_agents[node] = None
    return inside_agents if any(node.span.kind == SpanKind.MODEL for node in inside_agents) else user_facing


def _find_question_span(
    root_agents: Sequence[SpanNode], model_calls: Sequence[Call], user_facing: Iterable[SpanNode]
) -> Span | None:
    """Return the first span with user text, trying the first root agent, `model_calls` and `user_facing`."""
    candidates = (*root_agents[:1], *(node for call in model_calls for node in call), *user_facing)
    return next((node.span for node in candidates if node.span.user_text), None)


def _find_answer_span(
    root_agents: Sequence[SpanNode], model_calls: Sequence[Call], user_facing: Iterable[SpanNode]
) -> Span | None:
    """Return the span whose text the user received: the last root agent's, or else the last model call's.

    The text of an earlier call is intermediate output, never the answer. Without `model_calls`, the fallback
    is the span with text in `user_facing` that ended last.
    """
    if model_calls:
        candidates = [model_calls[-1][0], *reversed(model_calls[-1])]
    else:
        candidates = sorted(user_facing, key=lambda node: node.span.end_ms, reverse=True)
    inner_span = next((node.span for node in candidates if node.span.final_text), None)
    if not root_agents or not (agent_span := _get_last_ended_node(root_agents).span).final_text:
        return inner_span
    # If the model itself wrote the JSON that was unwrapped as an envelope, that JSON is the answer.
    if (
        inner_span
        and agent_span.has_json_output
        and unwrap_agent_output(inner_span.final_text) == agent_span.final_text
    ):
        return inner_span
    return agent_span


def _find_terminal_error(root_agents: Sequence[SpanNode], user_facing: Iterable[SpanNode]) -> str:
    """Return the error that ended the activation, or "" if there is none.

    The search descends through the last span to end at each level. An error off that path, or under a span
    that has an answer, was recovered from.
    """
    children: dict[SpanNode | None, list[SpanNode]] = {None: []}
    for node in user_facing:
        children[node] = []
        children[node.parent if node.parent in children else None].append(node)
    siblings = root_agents or children[None]
    while siblings:
        node = _get_last_ended_node(siblings)
        if node.span.error or node.span.final_text:
            return node.span.error
        siblings = children[node]
    return ""


def _get_last_ended_node(nodes: Sequence[SpanNode]) -> SpanNode:
    """Return the node with the latest end time. Span order breaks ties, so the result is deterministic."""
    return max(nodes, key=lambda node: (node.span.end_ms, node.span))


def _get_tool_names(
    tool_calls: Sequence[Call], model_calls: Sequence[Call], *, has_answer: bool
) -> tuple[list[str], list[str] | None]:
    """Return the names of the tools that were called, and of those that failed (None if that is unknown).

    Without `tool_calls`, the tools that `model_calls` requested count as called.
    If the trace `has_answer` and requested no tool, it is known that none failed.
    """
    if tool_calls:
        failed_tools = [call[0].span.name for call in tool_calls if has_call_failed(call)]
        return [call[0].span.name for call in tool_calls], failed_tools
    requested_tools: list[str] = []
    for call in model_calls:
        requested_tools += next(filter(None, (node.span.requested_tools for node in call)), ())
    return requested_tools, [] if has_answer and not requested_tools else None


def _resolve_dimensions(spans: Sequence[Span]) -> tuple[str, str, str]:
    """Return the trace's session id, release and slice. Earlier elements of `spans` take precedence.

    The caller puts the agent's spans first, since a gateway or a tool's server has a release of its own.
    """
    candidates = dict.fromkeys([span.dimensions for span in spans])
    with_session = [candidate for candidate in candidates if candidate.session_id]
    return (
        min(with_session, key=lambda candidate: candidate.session_rank).session_id if with_session else "",
        _get_first_nonempty(candidate.release for candidate in candidates)
        or _get_first_nonempty(candidate.fallback_release for candidate in candidates)
        or "default",
        _get_first_nonempty(candidate.slice for candidate in candidates)
        or _get_first_nonempty(candidate.fallback_slice for candidate in candidates)
        or "default",
    )


def _resolve_versions(agent_spans: Sequence[Span]) -> Versions | None:
    """Return the code version and the model that `agent_spans` name first, or None if they name neither."""
    code = _get_first_nonempty(span.name for span in agent_spans if span.kind != SpanKind.MODEL)
    code = code or _get_first_nonempty(span.dimensions.service_version for span in agent_spans)
    model = _get_first_nonempty(span.name for span in agent_spans if span.kind == SpanKind.MODEL)
    return Versions(code=code, model=model) if code or model else None


def _get_first_nonempty(names: Iterable[str]) -> str:
    """Return the first non-empty string in `names`, or "" if there is none."""
    return next(filter(None, names), "")
