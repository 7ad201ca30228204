"""A provider decorator that reuses the verdicts of an earlier replay."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import orjson

from afterword.errors import AfterwordError
from afterword.judge.provider import Provider, Reply, Request
from afterword.model.rows import ActivationOutcomeRow, VerdictRow, compute_row_id


class CachingProvider:
    """Replies from the verdict rows in `verdicts_file`, and calls `provider` only for cache misses."""

    def __init__(self, provider: Provider, verdicts_file: Path) -> None:
        self.model, self.batch_size = provider.model, provider.batch_size
        self._provider = provider
        self._cache: dict[str, Reply] = {}
        with verdicts_file.open("rb") as lines:
            try:
                for row in map(msgspec.json.Decoder(VerdictRow).decode, lines):
                    reply_json = orjson.dumps({"score": row.score, "rationale": row.rationale})
                    self._cache[_compute_cache_key(row.row_id, row)] = Reply(reply_json.decode())
            except msgspec.DecodeError as error:
                raise AfterwordError(f"{verdicts_file} is not as `replay` wrote it: {error}") from None

    def get_cached_reply(self, request: Request) -> Reply | None:
        """Return the earlier verdict for `request` as a reply without cost, or None if there is none."""
        return self._cache.get(_compute_cache_key(request.verdict_id, request.row))

    async def judge(self, requests: Sequence[Request]) -> list[Reply]:
        """Return a cached reply for each of `requests` that has one, and the provider's for the others."""
        cached_replies = [self.get_cached_reply(request) for request in requests]
        misses = [request for request, reply in zip(requests, cached_replies, strict=True) if reply is None]
        new_replies = iter(await self._provider.judge(misses) if misses else ())
        return [reply or next(new_replies) for reply in cached_replies]


def _compute_cache_key(verdict_id: str, row: ActivationOutcomeRow) -> str:
    """Return a hash of `verdict_id`, which covers the scorer and the transcript, and of `row`'s fields.

    The fields are included so that a row that was changed by a corrected event is judged again.
    """
    return compute_row_id(
        verdict_id,
        [getattr(row, name) for name in ActivationOutcomeRow.__struct_fields__ if name != "row_id"],
    )
