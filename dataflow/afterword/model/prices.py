"""Token prices of judge models."""

import re
from typing import Annotated, Final

from msgspec import Meta, Struct

_Usd = Annotated[float, Meta(ge=0, le=1e6)]

_LONG_PROMPT_TOKENS: Final = 100_000
_CACHE_WRITE_FACTOR: Final = 1.25


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """A model's prices in USD per million tokens. The field names are config keys, and are stored."""

    input: _Usd
    output: _Usd
    cache_read: _Usd | None = None
    """Defaults to a tenth of `input`."""
    long_prompt: "Price | None" = None
    """The prices for the entire call if its prompt exceeds 100,000 tokens."""

    def compute_cost_usd(
        self,
        input_tokens: float,
        output_tokens: float,
        cache_write_tokens: float = 0,
        cache_read_tokens: float = 0,
    ) -> float:
        """Return the cost of one call. `input_tokens` excludes the cache write and cache read tokens."""
        if self.long_prompt and input_tokens + cache_write_tokens + cache_read_tokens > _LONG_PROMPT_TOKENS:
            return self.long_prompt.compute_cost_usd(
                input_tokens, output_tokens, cache_write_tokens, cache_read_tokens
            )
        cache_read_price = self.input / 10 if self.cache_read is None else self.cache_read
        uncached_cost = (input_tokens + _CACHE_WRITE_FACTOR * cache_write_tokens) * self.input
        return (uncached_cost + cache_read_tokens * cache_read_price + output_tokens * self.output) / 1e6


# As of January 2027.
LIST_PRICES: Final = {
    "claude-haiku-5-5": Price(0.10, 0.50, long_prompt=Price(0.50, 2.50)),
    "claude-haiku-4-5": Price(1.0, 5.0),
    "claude-sonnet-5-5": Price(2.0, 10.0, cache_read=0.10),
    "claude-sonnet-5-6": Price(2.0, 10.0),
    "claude-opus-5-5": Price(4.0, 20.0, cache_read=0.20),
    "claude-fable-5-2": Price(8.0, 40.0),
}


def get_list_price(model: str) -> Price | None:
    """Return the list price of `model`, ignoring a snapshot date suffix, or None if it is unknown."""
    return LIST_PRICES.get(re.sub(r"[-@]\d{8}$", "", model))
