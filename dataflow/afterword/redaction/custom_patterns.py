"""Validates user-defined patterns, and compiles them to redaction rules."""

import re
from collections.abc import Iterator
from typing import Final, override

import re2

from afterword.redaction.rule import JSON_ESCAPE, ByteRange, RedactionRule, build_re2_options

# Each search for a pattern such as `a.*b|a` scans to the end of the text. This limit keeps the time linear.
_MAX_MATCHES: Final = 1000


class _CustomRule(RedactionRule):
    """A rule for a user-defined `pattern`. The value is capture group `group`, where 0 is the full match."""

    def __init__(self, name: str, pattern: str, group: int = 0) -> None:
        super().__init__(name, pattern)
        self._group = group

    @override
    def find_ranges(self, data: bytes) -> Iterator[ByteRange]:
        """Yield the range of each match in `data`. After `_MAX_MATCHES`, one range covers the remainder."""
        for index, match in enumerate(self._regex.finditer(data)):
            start, end = match.span(self._group)
            if index == _MAX_MATCHES:
                yield start, len(data)
                return
            if start < end:
                yield start, end


def compile_custom_rules(name: str, pattern: str) -> list[RedactionRule]:
    """Return the rules that replace matches of the RE2 `pattern` with the marker `[NAME]`.

    Raise `ValueError` if `name` or `pattern` is invalid.
    """
    if not re.fullmatch(r"\w[\w -]{0,63}", name):
        raise ValueError(f"the pattern name {name!r} must be up to 64 letters, digits, `_`, `-` or spaces")
    try:
        regex = re2.compile(pattern, build_re2_options())
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"the pattern {name!r} is not valid RE2: {reason}") from None
    if any(not match.group() for probe in ("", "a 1 A.") for match in regex.finditer(probe)):
        raise ValueError(f"the pattern {name!r} matches the empty string: require at least one character")
    if r"\C" in pattern.replace(r"\\", ""):
        raise ValueError(rf"the pattern {name!r} has \C, which can split a character: use `.` instead")
    rules: list[RedactionRule] = [_CustomRule(name.upper(), pattern)]
    # RE2 finds no word boundary after a JSON escape such as `\n`, so a leading `\b` needs a second rule.
    if boundary_match := re.fullmatch(r"(\(\?[a-zA-Z]+\))?\\b([^*+?{].*)", pattern, re.DOTALL):
        flags, body = boundary_match.groups("")
        rules.append(_CustomRule(name.upper(), f"(?:{JSON_ESCAPE})({flags}{body})", group=1))
    return rules
