"""The provider of `replay --dry-run`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

from afterword.judge.provider import AccountError, Reply, Request

ESTIMATED_CHARS_PER_TOKEN: Final = 3
ESTIMATED_OUTPUT_TOKENS: Final = 300


class DryRunProvider:
    """Prints each prompt to standard output and estimates its cost, without calling a model."""

    batch_size = 256

    def __init__(self, model: str) -> None:
        self.model = model
        self._call_counts: Counter[str] = Counter()
        """By scorer version, as are the costs."""
        self._estimated_cost_usd: defaultdict[str, float] = defaultdict(float)
        self._max_cost_usd: defaultdict[str, float] = defaultdict(float)

    async def judge(self, requests: Sequence[Request]) -> list[Reply]:
        """Print and count `requests`, and return the error `dry_run` for each."""
        for request in requests:
            version, prompt = request.version, request.prompt
            if version not in self._call_counts:
                _print_prompt(f"=== The system prompt of {version}, for {request.model}\n{request.system}\n")
            _print_prompt(f"--- {version}\n{prompt}\n")
            self._call_counts[version] += 1
            if price := request.price:
                input_tokens = (len(request.system) + len(prompt)) / ESTIMATED_CHARS_PER_TOKEN
                cost_usd = price.compute_cost_usd(input_tokens, ESTIMATED_OUTPUT_TOKENS)
                self._estimated_cost_usd[version] += cost_usd
                self._max_cost_usd[version] += request.max_cost_usd or 0
        return [Reply(error="dry_run")] * len(requests)

    def format_summary(self) -> str:
        """Return a report of the number of calls and their estimated cost, by scorer version."""
        lines = [f"No call was made. Without --dry-run there would be {self._call_counts.total():,}:"]
        for version, call_count in sorted(self._call_counts.items()):
            cost = "at no known price"
            if version in self._estimated_cost_usd:
                estimated_usd, max_usd = self._estimated_cost_usd[version], self._max_cost_usd[version]
                cost = f"about ${estimated_usd:,.4f}, and ${max_usd:,.4f} at most"
            lines.append(f"  {version}: {call_count:,}, {cost}")
        lines.append(
            f"The estimate assumes {ESTIMATED_CHARS_PER_TOKEN} characters per token, "
            f"and {ESTIMATED_OUTPUT_TOKENS} output tokens per call."
        )
        return "\n".join(lines)


def _print_prompt(text: str) -> None:
    """Write `text` to standard output as UTF-8. Raises `AccountError` if that fails."""
    try:
        sys.stdout.buffer.write(f"{text}\n".encode())
    except OSError as error:  # For example, a closed pager. Only an `AccountError` stops the executor.
        raise AccountError(f"cannot print the prompts: {error.strerror}") from None
