from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TraceEvent(_message.Message):
    __slots__ = ("trace_id", "span_id", "parent_span_id", "entity_key", "seq", "step_index", "event_type", "attributes", "start_ms", "end_ms")
    class EventType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        EVENT_TYPE_UNSPECIFIED: _ClassVar[TraceEvent.EventType]
        ACTIVATION_START: _ClassVar[TraceEvent.EventType]
        LLM_CALL: _ClassVar[TraceEvent.EventType]
        TOOL_CALL: _ClassVar[TraceEvent.EventType]
        INTENT_EMITTED: _ClassVar[TraceEvent.EventType]
        ACTIVATION_END: _ClassVar[TraceEvent.EventType]
        ERROR: _ClassVar[TraceEvent.EventType]
        SUSPENDED: _ClassVar[TraceEvent.EventType]
    EVENT_TYPE_UNSPECIFIED: TraceEvent.EventType
    ACTIVATION_START: TraceEvent.EventType
    LLM_CALL: TraceEvent.EventType
    TOOL_CALL: TraceEvent.EventType
    INTENT_EMITTED: TraceEvent.EventType
    ACTIVATION_END: TraceEvent.EventType
    ERROR: TraceEvent.EventType
    SUSPENDED: TraceEvent.EventType
    class AttributesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_SPAN_ID_FIELD_NUMBER: _ClassVar[int]
    ENTITY_KEY_FIELD_NUMBER: _ClassVar[int]
    SEQ_FIELD_NUMBER: _ClassVar[int]
    STEP_INDEX_FIELD_NUMBER: _ClassVar[int]
    EVENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    END_MS_FIELD_NUMBER: _ClassVar[int]
    trace_id: bytes
    span_id: bytes
    parent_span_id: bytes
    entity_key: bytes
    seq: int
    step_index: int
    event_type: TraceEvent.EventType
    attributes: _containers.ScalarMap[str, str]
    start_ms: int
    end_ms: int
    def __init__(self, trace_id: _Optional[bytes] = ..., span_id: _Optional[bytes] = ..., parent_span_id: _Optional[bytes] = ..., entity_key: _Optional[bytes] = ..., seq: _Optional[int] = ..., step_index: _Optional[int] = ..., event_type: _Optional[_Union[TraceEvent.EventType, str]] = ..., attributes: _Optional[_Mapping[str, str]] = ..., start_ms: _Optional[int] = ..., end_ms: _Optional[int] = ...) -> None: ...
