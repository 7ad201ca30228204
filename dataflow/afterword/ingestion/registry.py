"""The input formats. Each entry yields its subscription setting, file option, counters and summary lines.

To add a format, write a decoder and add an entry. Decoders are imported lazily, so that `--help` is quick.
"""

from typing import Final, Literal

from msgspec import Struct

from afterword.model.limits import MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES


class RecordType(Struct, frozen=True):
    """A kind of input record. It is counted as `<name>_read`, and then as `<name>_<disposition>`."""

    name: str
    title: str
    dispositions: tuple[str, ...] = ("used", "repeated", "over_limit", "dead")

    @property
    def counter_names(self) -> list[str]:
        """The name of the counter of each of its dispositions."""
        return [f"{self.name}_{disposition}" for disposition in self.dispositions]


class InputFormat(Struct, frozen=True, kw_only=True):
    """One kind of input: how its messages are decoded, framed in files, counted and described."""

    name: str
    """The name in `--<name>`, `AFTERWORD_<NAME>_SUBSCRIPTION` and a dead letter's `input`."""
    decoder: str
    """`module:function` of a `Decoder`."""
    content: Literal["activations", "outcomes", "redrives"] = "activations"
    message_type: RecordType
    nested_type: RecordType | None = None
    """The record type, if one message contains several records."""
    file_framing: Literal["json_lines", "base64_lines", "otlp"] = "json_lines"
    max_message_bytes: int = MAX_MESSAGE_BYTES
    file_help: str = ""
    subscription_help: str = ""

    @property
    def record_types(self) -> tuple[RecordType, ...]:
        """Its message type, followed by its nested type if it has one."""
        return (self.message_type, self.nested_type) if self.nested_type else (self.message_type,)

    @property
    def read_disposition(self) -> str:
        """The name of the counter of its messages."""
        return f"{self.message_type.name}_read"

    @property
    def invalid_disposition(self) -> str:
        """The name of the counter of its messages that became dead letters."""
        return f"{self.message_type.name}_dead"


_FORMATS: Final = (
    InputFormat(
        name="traces",
        decoder="afterword.ingestion.beam_agents.decode:decode_events",
        message_type=RecordType(
            "event", "Trace events", ("used", "repeated", "orphaned_result", "stray", "over_limit", "dead")
        ),
        file_framing="base64_lines",
        file_help="Trace events of beam-agents.",
        subscription_help="For beam-agents. A short or full name, or several with their releases: "
        "`r41=sub-a,r42=sub-b`",
    ),
    InputFormat(
        name="turns",
        decoder="afterword.ingestion.turns:decode_turns",
        message_type=RecordType("turn", "Turns"),
        file_help="Turn records.",
        subscription_help="Likewise, for [turns](inputs.md#turns)",
    ),
    InputFormat(
        name="otlp",
        decoder="afterword.ingestion.otlp.decode:decode_requests",
        message_type=RecordType("otlp", "OTLP requests", ("dead",)),
        nested_type=RecordType(
            "span", "Spans", ("used", "repeated", "late", "no_agent", "own", "over_limit", "pending", "dead")
        ),
        file_framing="otlp",
        max_message_bytes=MAX_REQUEST_BYTES,
        file_help="OpenTelemetry traces: .pb, .json or .jsonl.",
        subscription_help="Likewise, for [OpenTelemetry](inputs.md#opentelemetry). `run` needs at least one "
        "input of activations",
    ),
    InputFormat(
        name="outcomes",
        decoder="afterword.ingestion.outcomes:decode_outcomes",
        content="outcomes",
        message_type=RecordType(
            "outcome", "Outcomes", ("joined", "duplicate", "no_activation", "over_limit", "pending", "dead")
        ),
        file_help="Outcomes.",
        subscription_help="One, or several with commas. Without it nothing is joined, and nothing becomes "
        "`no_outcome`",
    ),
    InputFormat(
        name="redrive",
        decoder="afterword.state.redrive_message:decode_redrive_messages",
        content="redrives",
        message_type=RecordType("redrive", "Re-drives", ("without_effect", "dead")),
    ),
)

INPUT_FORMATS: Final = {input_format.name: input_format for input_format in _FORMATS}
ACTIVATION_FORMATS: Final = [
    input_format for input_format in _FORMATS if input_format.content == "activations"
]
USER_FORMATS: Final = [input_format for input_format in _FORMATS if input_format.content != "redrives"]
"""The formats that users send, which have a setting and a file option."""
