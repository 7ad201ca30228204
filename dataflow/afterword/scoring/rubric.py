"""A rubric, its scale, and the validation of the judge's replies."""

from typing import Final

import msgspec
from msgspec import Struct

from afterword.model.prices import Price
from afterword.model.series import Scorer, compute_scorer_version
from afterword.scoring.prompts import PROMPT_FORMAT_VERSION
from afterword.scoring.state import Subject

MAX_RATIONALE_LENGTH: Final = 2000


class JudgeScore(Struct, frozen=True, gc=False):
    """A valid reply of the judge, which becomes a verdict."""

    score: int
    passed: bool
    rationale: str
    cost_usd: float = 0.0


class JudgeFailure(Struct, frozen=True, gc=False):
    """Why a task got no score. It becomes a judge error, and never counts as a score."""

    reason: str
    detail: str = ""


RUBRIC_SUPERSEDED: Final = JudgeFailure("rubric_superseded")
"""Not an error: the task was returned unjudged, because its rubric has been edited or removed."""


class _ReplyBody(Struct, gc=False):
    """The JSON object that the judge must reply with."""

    score: int
    rationale: str


_parse_reply_body: Final = msgspec.json.Decoder(_ReplyBody).decode


class Scale(Struct, frozen=True):
    """The scores that a rubric allows, the lowest that passes, and the prompt's description of them."""

    scores: tuple[int, ...]
    pass_mark: int
    description: str

    @property
    def schema(self) -> dict[str, object]:
        """The JSON Schema of a reply. Structured output supports no minimum or maximum, hence the enum."""
        return {
            "type": "object",
            "properties": {
                "rationale": {"type": "string"},  # First, so that the model reasons before it scores.
                "score": {"type": "integer", "enum": [*self.scores]},
            },
            "required": ["rationale", "score"],
            "additionalProperties": False,
        }

    def parse_reply(self, text: str, cost_usd: float = 0.0) -> JudgeScore | JudgeFailure:
        """Return the score in `text`, or a failure. Nothing is repaired, coerced or extracted from prose."""
        try:
            body = _parse_reply_body(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
            return JudgeFailure("invalid_verdict", str(error))
        if body.score not in self.scores:
            return JudgeFailure("invalid_verdict", f"the score is none of {self.scores}")
        if len(rationale := body.rationale) > MAX_RATIONALE_LENGTH:
            rationale = rationale[: MAX_RATIONALE_LENGTH - 1] + "…"
        return JudgeScore(
            score=body.score, passed=body.score >= self.pass_mark, rationale=rationale, cost_usd=cost_usd
        )


SCALES: Final = {
    "1-5": Scale(
        (1, 2, 3, 4, 5),
        4,
        "5 if it meets them fully, 4 if any flaws are minor, 3 if it meets them in part, 2 if it mostly does "
        "not, and 1 if it plainly goes against them",
    ),
    "pass/fail": Scale((0, 1), 1, "1 if it meets them, and 0 if it does not"),
}


class Rubric(Struct, frozen=True, kw_only=True):
    """A scorer that is a prompt, which the judge applies to a sample."""

    key: str
    """The name of its table in the config file. Two keys may share a scorer's name, as two versions of it."""
    scorer: Scorer
    subject: Subject
    system_prompt: str
    scale: Scale
    effort: str | None = None
    slices: frozenset[str] | None = None
    price: Price | None = None

    def applies_to(self, slice: str) -> bool:
        """Return whether the rubric judges activations of `slice`."""
        return self.slices is None or slice in self.slices


def build_rubric_scorer(
    *, name: str, subject: Subject, system_prompt: str, scale: Scale, model: str, effort: str | None
) -> Scorer:
    """Return a rubric's scorer, whose version is a hash of everything that affects its scores."""
    definition = [PROMPT_FORMAT_VERSION, subject, system_prompt, scale.schema, scale.pass_mark, model, effort]
    return Scorer(name, compute_scorer_version(name, definition), model)
