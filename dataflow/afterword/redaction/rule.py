"""The rule that detects one kind of sensitive value, and the pattern fragments that rules share."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Final

import re2

type ByteRange = tuple[int, int]
type MatchValidator = Callable[[bytes, int, int], int | None]
"""Takes a text and a candidate's start and end. Returns the value's end, or None for a false positive."""

_UNANCHORED: Final = re2._Anchor.UNANCHORED
_MAX_RESCAN_BYTES: Final = 100

# These also match the JSON-escaped or percent-encoded form of a character.
JSON_ESCAPE: Final = r"\\[nrtbf]|\\u[0-9a-fA-F]{4}"
LEFT_BOUNDARY: Final = rf"(?:{JSON_ESCAPE}|%[0-9A-F]{{2}}|^|[^0-9A-Za-z])"
SPACE: Final = r"(?:[ \x{A0}\x{2007}\x{2009}\x{202F}]|\\u(?:00[aA]0|202[fF]))"
SEPARATOR: Final = rf"(?:{SPACE}|[-.\x{{2010}}-\x{{2013}}]|\\u201[0-3])"
DIGIT_GROUP: Final = re.compile(rb"\\u....|%2B|\(0\)|(\d+)")
"""Captures a run of digits, and skips those of an escape or of a phone number's trunk prefix."""


def build_re2_options() -> Any:
    """Return the RE2 options of every pattern: a 32 MiB memory limit, and no logging to stderr."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 32 << 20
    return options


class RedactionRule:
    """Detects one kind of sensitive value, whose replacement is the marker `[name]`.

    A candidate is the one capture group of the RE2 `pattern` that participates in a match. `validator`, if
    given, rejects or shortens it. `prefilter` is a cheaper pattern that matches every text with a value.
    """

    def __init__(
        self, name: str, pattern: str, validator: MatchValidator | None = None, *, prefilter: str = ""
    ) -> None:
        self.marker = f"[{name}]".encode()
        self.prefilter = prefilter or pattern
        self._regex = re2.compile(pattern.encode(), build_re2_options())
        self._validator = validator

    def find_ranges(self, data: bytes) -> Iterator[ByteRange]:
        """Yield the start and end offsets of each sensitive value in `data`, in order."""
        offset = 0
        # This bypasses the Python wrapper, whose match objects cost as much as the search.
        while (groups := self._regex._regexp.Match(_UNANCHORED, data, offset, len(data)))[0][0] >= 0:
            start, end = max(groups[1:])
            if validated_end := self._validator(data, start, end) if self._validator else end:
                yield start, validated_end
            # A valid number can start inside a rejected candidate. Numbers are short, so a rescan is cheap.
            offset = validated_end or max(start + 1, end - _MAX_RESCAN_BYTES)


def generate_prefixes(
    group_pattern: re.Pattern[bytes], data: bytes, start: int, end: int
) -> Iterator[tuple[str, int]]:
    """Yield each prefix of `data[start:end]` that ends with a group, without separators, and its end offset.

    A group is what `group_pattern` captures: for `DIGIT_GROUP`, the prefixes of "12-34" are "12" and "1234".
    """
    prefix = ""
    for match in group_pattern.finditer(data, start, end):
        if match[1]:
            prefix += match[1].decode()
            yield prefix, match.end()
