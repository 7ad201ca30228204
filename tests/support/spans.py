"""Builders of OTLP spans and export requests. Times are in seconds after `T0`, and ids are small integers."""

import base64
import json
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from afterword.ingestion.otlp.assembly import assemble_activation
from afterword.ingestion.otlp.decode import decode_request
from afterword.ingestion.sanitizer import AttributeKeys, InputSanitizer
from afterword.model.activation import Activation
from afterword.model.envelopes import FileMessage
from afterword.model.transcript import Transcript
from tests.support.inputs import SANITIZER, T0, to_epoch_ms

REMOTE_PARENT_FLAGS = 0x300
DECODE_TIME_S = 365 * 86_400


class AssembledTrace(NamedTuple):
    """The result of `assemble_activation`, with named parts."""

    activation: Activation
    transcript: Transcript


def format_trace_id(trace=1):
    """Return the integer `trace` as a hex trace id."""
    return f"{trace:032x}"


def build_span(
    id, parent=0, start=0, end=1, attributes=None, *, trace=1, name="", error=None, events=(), flags=0
):
    """Return a protobuf span. `events` are `(name, attributes)` pairs, and `error` sets an error status."""
    return Span(
        trace_id=trace.to_bytes(16),
        span_id=id.to_bytes(8),
        parent_span_id=parent.to_bytes(8) if parent else b"",
        name=name,
        flags=flags,
        start_time_unix_nano=T0 * 10**6 + round(start * 10**6) * 1000,
        end_time_unix_nano=T0 * 10**6 + round(end * 10**6) * 1000,
        attributes=_build_key_values(attributes),
        status=None if error is None else Status(code=Status.STATUS_CODE_ERROR, message=error),
        events=[Span.Event(name=name, attributes=_build_key_values(values)) for name, values in events],
    )


def build_agent_span(
    id, parent=0, start=0, end=1, attributes=None, *, question="", answer="", tokens=None, **options
):
    """Return a GenAI `invoke_agent` span. `tokens` is `(input, output)`, and `options` go to `build_span`."""
    genai_attributes = _build_genai_attributes("invoke_agent", question, answer, tokens)
    return build_span(id, parent, start, end, genai_attributes | (attributes or {}), **options)


def build_model_span(
    id, parent=0, start=0, end=1, attributes=None, *, question="", answer="", tokens=None, **options
):
    """Return a GenAI `chat` span, like `build_agent_span`. The option `requests` names requested tools."""
    genai_attributes = _build_genai_attributes("chat", question, answer, tokens, options.pop("requests", ()))
    return build_span(id, parent, start, end, genai_attributes | (attributes or {}), **options)


def build_tool_span(id, parent=0, start=0, end=1, attributes=None, *, name="lookup", **options):
    """Return a GenAI `execute_tool` span for the tool `name`. `options` go to `build_span`."""
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name} | (attributes or {})
    return build_span(id, parent, start, end, attributes, name=f"execute_tool {name}", **options)


def build_trace(trace=1, at=0, question="Where is my order?", answer="It ships today.", attributes=None):
    """Return the spans of a complete 3 s trace that starts at `at`, in order of end time.

    It has one agent with `attributes`, one tool call, and two model calls with 30 input and 7 output tokens.
    """
    return [
        build_model_span(
            2, 1, at, at + 1, question=question, requests=["lookup"], tokens=(10, 2), trace=trace
        ),
        build_tool_span(3, 1, at + 1, at + 2, trace=trace),
        build_model_span(4, 1, at + 2, at + 3, question=question, answer=answer, tokens=(20, 5), trace=trace),
        build_agent_span(1, 0, at, at + 3, attributes, trace=trace),
    ]


def encode_request(*spans, resource=None):
    """Return a protobuf export request with `spans`, under a resource with the attributes `resource`."""
    resource_spans = {
        "resource": {"attributes": _build_key_values(resource)},
        "scope_spans": [{"spans": spans}],
    }
    return ExportTraceServiceRequest(resource_spans=[resource_spans]).SerializeToString()


def convert_to_json(data, hex_ids=True, indent=None, **options):
    """Return the protobuf request `data` as OTLP JSON. `options` go to `MessageToDict`."""
    document = MessageToDict(ExportTraceServiceRequest.FromString(data), **options)

    def convert_ids_to_hex(fields):
        return {
            key: base64.b64decode(value).hex() if key.endswith(("Id", "_id")) else value
            for key, value in fields.items()
        }

    if hex_ids:
        document = json.loads(json.dumps(document), object_hook=convert_ids_to_hex)
    return json.dumps(document, indent=indent, ensure_ascii=False).encode()


def shuffle_into_requests(data, random, max_span_count=4):
    """Yield the spans of the request `data`, shuffled over many requests. Each span keeps its resource."""
    resource_spans = [
        {"resource": group.resource, "scope_spans": [{"spans": [span]}]}
        for group in ExportTraceServiceRequest.FromString(data).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]
    random.shuffle(resource_spans)
    while resource_spans:
        span_count = random.randint(1, max_span_count)
        yield ExportTraceServiceRequest(resource_spans=resource_spans[:span_count]).SerializeToString()
        del resource_spans[:span_count]


def decode_message(data, attributes=None, release="default", keys=None):
    """Return the `DecodedRequest` of a message with `data` and `attributes`, decoded at `DECODE_TIME_S`."""
    sanitizer = InputSanitizer(keys or AttributeKeys(), SANITIZER.redactor)
    return decode_request(FileMessage(data, attributes or {}), sanitizer, release, to_epoch_ms(DECODE_TIME_S))


def decode_trace(*requests):
    """Return the distinct, sorted spans in `requests`, asserting that all are valid and in one trace."""
    results = [decode_message(data) for data in requests]
    assert not any(result.span_errors for result in results)
    assert len({trace_id for result in results for trace_id in result.spans_by_trace}) == 1
    return sorted({span for result in results for spans in result.spans_by_trace.values() for span in spans})


def decode_and_assemble(*spans, resource=None):
    """Return the activation and the transcript that the protobuf `spans` of one trace give, or None."""
    return assemble_spans(decode_trace(encode_request(*spans, resource=resource)))


def assemble_spans(decoded_spans):
    """Return the activation and the transcript that the `decoded_spans` of one trace give, or None."""
    assembled = assemble_activation(decoded_spans, format_trace_id(), "agent")
    return assembled and AssembledTrace(*assembled)


def _build_genai_attributes(operation, question, answer, tokens, requested_tools=()):
    """Return the attributes of an `operation` span in the OpenTelemetry GenAI convention."""
    attributes = {"gen_ai.operation.name": operation}
    if question:
        input_messages = [{"role": "user", "parts": [{"type": "text", "content": question}]}]
        attributes["gen_ai.input.messages"] = json.dumps(input_messages)
    if answer or requested_tools:
        parts = [{"type": "text", "content": answer}]
        parts += [{"type": "tool_call", "name": name} for name in requested_tools]
        attributes["gen_ai.output.messages"] = json.dumps([{"role": "assistant", "parts": parts}])
    if tokens:
        attributes["gen_ai.usage.input_tokens"], attributes["gen_ai.usage.output_tokens"] = tokens
    return attributes


def _build_key_values(attributes):
    """Return the dictionary `attributes` as a list of protobuf `KeyValue`s."""
    return [KeyValue(key=key, value=_build_any_value(value)) for key, value in (attributes or {}).items()]


def _build_any_value(value):
    """Return the Python `value` as a protobuf `AnyValue`."""
    if isinstance(value, dict):
        return AnyValue(kvlist_value={"values": _build_key_values(value)})
    if isinstance(value, list):
        return AnyValue(array_value={"values": map(_build_any_value, value)})
    type_names = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}
    return AnyValue() if value is None else AnyValue(**{f"{type_names[type(value)]}_value": value})
