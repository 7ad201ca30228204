"""Tests of parsing the judge's replies."""

import json

import pytest

from afterword.scoring.rubric import SCALES, JudgeScore


def test_valid_reply_gives_a_score():
    assert SCALES["1-5"].parse_reply('{"score": 4, "rationale": "ok"}') == JudgeScore(4, True, "ok")


@pytest.mark.parametrize(
    "reply",
    [
        *(f'{{"score": {score}, "rationale": "ok"}}' for score in ("0", "6", "4.5", '"4"', "true", "null")),
        *(
            "",
            "5",
            '{"score": 4}',
            '{"score": 4, "rationale": "cut',
            'Sure: {"score": 4, "rationale": "ok"}',
            None,
        ),
    ],
)
def test_invalid_reply_gives_a_failure(reply):
    assert SCALES["1-5"].parse_reply(reply).reason == "invalid_verdict"


def test_pass_fail_scale_accepts_only_zero_and_one():
    parse_reply = SCALES["pass/fail"].parse_reply
    assert [parse_reply(json.dumps({"score": score, "rationale": ""})).passed for score in (0, 1)] == [
        False,
        True,
    ]
    assert parse_reply('{"score": 5, "rationale": ""}').reason == "invalid_verdict"
