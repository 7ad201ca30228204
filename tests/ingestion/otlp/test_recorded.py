"""Tests on traces recorded from real agents."""

from random import Random

import pytest

from afterword.transports.otlp_files import read_requests
from tests.support.spans import assemble_spans, decode_trace, shuffle_into_requests

ANY_AGENT_TOOLS = ("get_current_time", "write_file")
# Question prefix, answer prefix, called tools, failed tools, and (input tokens, output tokens, model calls).
EXPECTED_BY_TRACE = {
    "adk_kagent_helm_2": ("get me all the Helm", "To help you effectively", (), (), (1822, 43, 1)),
    "adk_kagent_tempo": ("list all helm", "There are two Helm", ("helm_list_releases",), (), (4648, 129, 2)),
    "anyagent_openai": ("Find what year", '{"steps": [', ANY_AGENT_TOOLS, (), (1020, 76, 3)),
    "anyagent_langchain": ("Find what year", '{\n  "steps": [', ANY_AGENT_TOOLS, (), (1262, 125, 4)),
    "openinference_rag_earnings_agent": ("what was meta's", "Meta Platforms Inc.'s", (), (), (629, 19, 1)),
    "openinference_smol_deep_research_agent": (
        "You are a world expert",
        "Thought: We have already",
        ("web_search", "final_answer"),
        None,
        (17_952, 7122, 6),
    ),
}


@pytest.fixture(params=EXPECTED_BY_TRACE)
def trace_path(request, recorded):
    """Return the path of a recorded trace's protobuf file."""
    return recorded.parent / "otlp" / f"{request.param}.pb"


def read_spans(trace_path):
    """Return the distinct, sorted spans in the OTLP file `trace_path`."""
    return decode_trace(*(data for _, data in read_requests(trace_path)))


def test_recorded_trace_gives_expected_text_tools_and_tokens(trace_path):
    question, answer, tools, failed_tools, usage = EXPECTED_BY_TRACE[trace_path.stem]
    activation, transcript = assemble_spans(read_spans(trace_path))
    assert activation.status == "completed"
    assert transcript.user_text.startswith(question)
    assert transcript.final_text.startswith(answer)
    assert (transcript.tool_calls, transcript.tool_errors) == (tools, failed_tools)
    assert (activation.input_tokens, activation.output_tokens, activation.billed_llm_calls) == usage


def test_json_and_protobuf_files_decode_to_same_spans(trace_path):
    assert read_spans(trace_path.with_suffix(".json")) == read_spans(trace_path)


@pytest.mark.parametrize("seed", range(3))
def test_shuffling_spans_over_requests_does_not_change_activation(trace_path, seed):
    spans = decode_trace(*shuffle_into_requests(trace_path.read_bytes(), Random(seed)))
    assert spans == read_spans(trace_path)
    assert assemble_spans(Random(seed).sample(spans, len(spans))) == assemble_spans(spans)
