"""The interface between the judge executors and a provider: requests, replies, errors and settings."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final, Protocol, runtime_checkable

from msgspec import Struct

from afterword.model.activation import EvaluationContext
from afterword.model.prices import Price
from afterword.model.rows import ActivationOutcomeRow
from afterword.model.transcript import Transcript
from afterword.scoring import prompts
from afterword.scoring.rows import compute_verdict_id, get_context_fields
from afterword.scoring.rubric import JudgeFailure, JudgeScore, Rubric
from afterword.scoring.state import JudgeTask

# Includes thinking tokens, which current models generate by default.
MAX_OUTPUT_TOKENS: Final = 4096

_SCHEMA_TOKENS: Final = 500


class JudgeSettings(Struct, frozen=True, kw_only=True):
    """The `AFTERWORD_JUDGE_*` settings from which a provider and an executor are created."""

    provider: str
    """The name of a registered provider, or `package.module:factory`."""
    model: str
    key_file: Path | None = None
    project: str = ""
    region: str = ""
    use_batches: bool = False
    retry_s: float | None = None
    """How long a failing call is retried. None selects the executor's default."""


class Reply(Struct, frozen=True, gc=False):
    """A provider's response to one `Request`: the model's text or an error, and its cost."""

    text: str = ""
    """`{"score": <integer>, "rationale": "<text>"}`. Anything else becomes a judge error."""
    error: str = ""
    """If set, the `reason` of a judge error, and `text` is ignored."""
    detail: str = ""
    """Published with the error, so it must contain no secret."""
    cost_usd: float = 0.0
    """Counts against the daily budget."""
    input_tokens: int = 0
    output_tokens: int = 0
    private_detail: str = ""
    """Error text that might quote the request. Only `afterword doctor` prints it."""


class Request(Struct, frozen=True, gc=False):
    """A request to score one activation with one rubric, as a provider receives it."""

    _task: JudgeTask
    _rubric: Rubric

    @property
    def scorer(self) -> str:
        """The name of the rubric's scorer."""
        return self._rubric.scorer.name

    @property
    def version(self) -> str:
        """The scorer's version, which is published as `prompt_version`."""
        return self._rubric.scorer.prompt_version

    @property
    def model(self) -> str:
        """The rubric's model, which defaults to the provider's."""
        return self._rubric.scorer.model

    @property
    def effort(self) -> str | None:
        """The rubric's reasoning effort, or None for the model's default."""
        return self._rubric.effort

    @property
    def price(self) -> Price | None:
        """The token prices of `model`, or None if they are unknown."""
        return self._rubric.price

    @property
    def max_cost_usd(self) -> float | None:
        """An upper bound on the cost of this request, or None if `price` is unknown.

        It assumes one cache-write token for every two bytes of input, and `MAX_OUTPUT_TOKENS` of output.
        """
        if not self.price:
            return None
        prompt_tokens = len((self.system + self.prompt).encode()) / 2
        return self.price.compute_cost_usd(
            _SCHEMA_TOKENS, MAX_OUTPUT_TOKENS, cache_write_tokens=prompt_tokens
        )

    @property
    def system(self) -> str:
        """The system prompt, which states the rubric."""
        return self._rubric.system_prompt

    @property
    def prompt(self) -> str:
        """The user prompt: the activation's record, and its outcome if the rubric scores outcomes."""
        return prompts.build_prompt(self.context)

    @property
    def schema(self) -> dict[str, object]:
        """The JSON Schema that `Reply.text` must match."""
        return self._rubric.scale.schema

    @property
    def scores(self) -> tuple[int, ...]:
        """The scores that the rubric's scale allows."""
        return self._rubric.scale.scores

    @property
    def context(self) -> EvaluationContext:
        """The activation, transcript and outcome that are to be scored."""
        return self._task.context

    @property
    def row(self) -> ActivationOutcomeRow:
        """The activation's summary. `scenario` and `outcome_label` are empty unless an outcome is scored."""
        return ActivationOutcomeRow(row_id=self._task.subject_id, **get_context_fields(self.context))

    @property
    def transcript(self) -> Transcript | None:
        """The activation's transcript, or None if the input had none."""
        return self._task.transcript

    @property
    def verdict_id(self) -> str:
        """The `row_id` of the verdict that this request produces."""
        return compute_verdict_id(self._task)

    def parse_reply(self, reply: Reply) -> JudgeScore | JudgeFailure:
        """Return the score in `reply`, or a failure if `reply` is an error or its text is invalid."""
        if reply.error:
            return JudgeFailure(str(reply.error), str(reply.detail))
        result = self._rubric.scale.parse_reply(reply.text, float(reply.cost_usd))
        if isinstance(result, JudgeScore) and _has_duplicate_score(reply.text):
            return JudgeFailure("invalid_verdict", "the score is given twice")
        return result


def _has_duplicate_score(text: str) -> bool:
    """Return True if the JSON object `text` repeats the key `score`, which decoders silently accept."""
    if text.count("score") <= 1 and "\\u" not in text:
        return False
    return [key for key, _ in json.loads(text, object_pairs_hook=list, parse_int=str)].count("score") > 1


class TransientError(Exception):
    """A call failed, and may succeed if it is retried after `retry_after_s`.

    The message is published and logged, so it must contain no secret.
    """

    def __init__(self, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class RateLimitError(TransientError):
    """A call exceeded the provider's rate limit. The executor slows down, and retries without a deadline."""


class NoResponseError(TransientError):
    """A request was sent and no response arrived, so it may have been billed."""


class AccountError(TransientError):
    """No call can succeed until an operator fixes the API key, the model name or the billing."""


class RequestRejectedError(Exception):
    """The provider rejected a request as invalid, so it is not retried. `reply` describes the error."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


@runtime_checkable
class Provider(Protocol):
    """A client of the model that scores requests."""

    model: str
    """Published as `judge_model`."""
    batch_size: int
    """The maximum number of requests in one call of `judge`."""

    async def judge(self, requests: Sequence[Request]) -> Sequence[Reply]:
        """Return one reply for each of `requests`, in order.

        All calls share one event loop, so this must not block. Raise `TransientError` to have the call
        retried. Any other exception fails all of `requests`.
        """


type BatchResults = dict[str, Reply | TransientError]
"""The results of a batch by `custom_id`. A request with an error was not billed, and may be sent again."""


class BatchClient(Protocol):
    """A client of a provider's asynchronous batch API.

    Every method may raise `TransientError` or `RequestRejectedError`.
    """

    price_factor: float
    """The cost of a batched request as a fraction of its list price."""

    async def create_batch(self, requests: Mapping[str, Request]) -> str:
        """Create a batch of `requests`, which are keyed by `custom_id`, and return the batch's id.

        After a `NoResponseError` the batch may exist. After any other error it does not.
        """

    async def list_batch_ids(self, since_ms: int, until_ms: int, request_count: int) -> list[str]:
        """Return the ids of the batches of `request_count` requests created in [`since_ms`, `until_ms`]."""

    async def fetch_results(
        self, batch_id: str, custom_ids: Sequence[str], price: Price | None, *, missing_ok: bool
    ) -> BatchResults | None:
        """Return the results of batch `batch_id`, with costs at `price`, or None while it is in progress.

        The results are empty if the batch is archived, contains a request that is not in `custom_ids`, or
        does not exist and `missing_ok` is true.
        """
