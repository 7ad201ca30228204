"""Tests of reading the Anthropic API key from a file."""

import asyncio

import pytest
from msgspec.structs import replace

from afterword.errors import AfterwordError
from afterword.judge.provider import AccountError, Request
from afterword.judge.providers.anthropic import AnthropicProvider
from tests.support.tasks import RUBRICS, build_outcome_task


def test_key_file_overrides_the_environment_and_can_be_rotated(
    anthropic_server, anthropic_settings, tmp_path
):
    request = Request(build_outcome_task(), RUBRICS["outcome"])

    async def rotate_key_and_judge():
        with pytest.raises(AccountError, match="401"):
            await provider.judge([request])
        key_file.write_text("dummy\r\n", "utf-8-sig")
        return await provider.judge([request])

    (key_file := tmp_path / "key").write_text("revoked")
    provider = AnthropicProvider(replace(anthropic_settings, key_file=key_file))
    assert request.parse_reply(asyncio.run(rotate_key_and_judge())[0]).score


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No such file"),
        (b"\n", "is empty"),
        (b"sk-one\nsk-two", "the key alone"),
        ("sk-one".encode("utf-16"), "plain ASCII"),
    ],
)
def test_invalid_key_file_is_reported_without_its_content(
    anthropic_settings, tmp_path, content, expected_message
):
    if content:
        (tmp_path / "key").write_bytes(content)
    with pytest.raises(AfterwordError, match=f"AFTERWORD_JUDGE_KEY_FILE=.*{expected_message}") as raised:
        AnthropicProvider(replace(anthropic_settings, key_file=tmp_path / "key"))
    assert "sk-one" not in str(raised.value)
