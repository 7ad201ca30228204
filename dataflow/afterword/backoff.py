"""Exponential backoff for retry loops."""

import random
from collections.abc import Iterator


def generate_backoff_delays(initial_delay_s: float, max_delay_s: float) -> Iterator[float]:
    """Yield an endless sequence of delays that double from `initial_delay_s` up to `max_delay_s`.

    Each is multiplied by a jitter of 0.5 to 1, so that callers that failed together don't retry together.
    """
    delay_s = initial_delay_s
    while True:
        yield delay_s * random.uniform(0.5, 1)
        delay_s = min(2 * delay_s, max_delay_s)
