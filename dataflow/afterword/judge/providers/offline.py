"""A deterministic stub provider for demos, tests and benchmarks. Its scores do not measure quality."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Final

import orjson

from afterword.judge.provider import JudgeSettings, Reply, Request
from afterword.model.transcript import Transcript

_NEGATIVE_LABEL: Final = re.compile(
    r"(?<![a-z])(abandoned|bad|churned|complaint|down|escalated|fail|failed|failure|false|incorrect"
    r"|negative|no|not|overturned|rejected|reopened|reversed|unresolved|wrong)(?![a-z])"
)


class OfflineProvider:
    """Scores requests with a fixed rule over the status, the outcome label and the transcript."""

    model = "offline"
    batch_size = 256

    async def judge(self, requests: Sequence[Request]) -> list[Reply]:
        """Return the rule's reply to each of `requests`."""
        return list(map(_score_request, requests))


def create_offline_provider(_settings: JudgeSettings) -> OfflineProvider:
    """Return an `OfflineProvider`, which uses no settings."""
    return OfflineProvider()


def _score_request(request: Request) -> Reply:
    """Extract the rule's inputs from `request`, and return its reply."""
    context = request.context
    defect = _describe_defect(context.transcript) if context.transcript else ""
    return _build_reply(
        context.activation.status, context.outcome.label if context.outcome else "", defect, request.scores
    )


def _describe_defect(transcript: Transcript) -> str:
    """Return a description of a missing answer or a tool error in `transcript`, or an empty string."""
    if transcript.user_text and not transcript.final_text.strip():
        return "there is no answer"
    return "a tool failed" if transcript.tool_errors else ""


@lru_cache(maxsize=1024)
def _build_reply(status: str, label: str, defect: str, allowed_scores: tuple[int, ...]) -> Reply:
    """Return the reply for `status`, `label` and `defect`. On a pass/fail scale, only a 5 passes."""
    if status == "error":
        score, reason = 1, "the activation failed"
    elif _NEGATIVE_LABEL.search(label.lower()):
        score, reason = 2, "the label reads as bad"
    elif status != "completed":
        score, reason = 3, "the activation had not finished"
    elif defect and not label:
        score, reason = 3, defect
    else:
        score, reason = 5, "the activation completed, and nothing reads as bad"
    if 5 not in allowed_scores:
        score = int(score == 5)
    return Reply(orjson.dumps({"score": score, "rationale": f"Offline rule: {reason}."}).decode())
