"""The bounds on inputs, which docs/inputs.md lists."""

from typing import Final

MAX_MESSAGE_BYTES: Final = 1 << 20
MAX_KEY_BYTES: Final = 1024
MAX_NAME_LENGTH: Final = 200
MAX_TOKENS: Final = 1_000_000_000
MIN_PLAUSIBLE_TIME_MS: Final = 10**11  # 1973, or as seconds the year 5138.
MAX_TIME_MS: Final = 7_258_118_400_000  # The year 2200.
MAX_CLOCK_SKEW_MS: Final = 86_400_000
MAX_SUSPENSION_MS: Final = 366 * 86_400_000
MAX_ACTIVATION_EVENTS: Final = 1000
MAX_TRACE_RECORDS: Final = 10_000
MAX_ACTIVATION_SCENARIOS: Final = 100
MAX_TEXT_LENGTH: Final = 50_000
MAX_TOOL_CALLS: Final = 1000

# Of one OTLP export request.
MAX_REQUEST_BYTES: Final = 10 << 20
MAX_DECOMPRESSED_BYTES: Final = 32 << 20
MAX_REQUEST_SPANS: Final = 100_000
MAX_PROTOBUF_FIELDS: Final = 500_000
MAX_JSON_CONTAINERS: Final = 1_000_000

MAX_TIMESTAMP_MS: Final = 2**62
"""Later than any input time. It is the due time of what is never due."""
