"""Tests that all input formats resolve a release and a slice in the same way."""

import pytest

from afterword.ingestion.base import decode_messages
from afterword.ingestion.registry import INPUT_FORMATS
from afterword.model.envelopes import FileMessage
from tests.support.inputs import OtlpRequest, build_start, build_turn, encode_input, get_format_name
from tests.support.spans import assemble_spans, build_agent_span, encode_request
from tests.support.tasks import DECODE_CONTEXT

BLANKS = ["", " ", "\t\r\n", "\u00a0\u3000"]


def decode_dimensions(in_record, in_message):
    """Return the release and slice from each input format, for the given value of both in each source."""
    record_fields, message_attributes = (
        {"release": value, "slice": value} for value in (in_record, in_message)
    )

    def decode_update(record):
        message = FileMessage(encode_input(record), message_attributes)
        input_format = INPUT_FORMATS[get_format_name(record)]
        [(_, update)] = decode_messages(input_format, [message], DECODE_CONTEXT).updates
        return update

    request = OtlpRequest(encode_request(build_agent_span(1, attributes=record_fields)))
    results = [
        decode_update(build_start(0, **record_fields)).events[0].metadata,
        decode_update(build_turn(0, **record_fields)).activations[0],
        assemble_spans(decode_update(request).spans).activation,
    ]
    return [(result.release, result.slice) for result in results]


@pytest.mark.parametrize("blank", BLANKS, ids=ascii)
def test_blank_dimension_gives_the_default_in_every_format(blank):
    assert decode_dimensions(blank, blank) == 3 * [(DECODE_CONTEXT.default_release, "default")]


@pytest.mark.parametrize("blank", BLANKS, ids=ascii)
def test_blank_dimension_falls_through_to_the_message_in_every_format(blank):
    assert decode_dimensions(blank, " message ") == 3 * [("message", "message")]
