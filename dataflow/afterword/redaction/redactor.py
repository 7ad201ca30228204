"""Applies the redaction rules to a text or an id."""

import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Final

import re2

from afterword.redaction.contacts import EMAIL_RULE, INTERNATIONAL_PHONE_RULE, NATIONAL_PHONE_RULES
from afterword.redaction.custom_patterns import compile_custom_rules
from afterword.redaction.payments import CARD_RULE, GROUPED_CARD_RULE, IBAN_RULE
from afterword.redaction.replacement import replace_ranges
from afterword.redaction.rule import RedactionRule, build_re2_options
from afterword.redaction.secrets import SECRET_RULES

# This limit keeps the time linear. A text that needs more passes is replaced entirely.
_MAX_PASSES: Final = 8
_FULL_REDACTION_MARKER: Final = "[REDACTED]"
_MAX_MARKER_BYTES: Final = 260
_PSEUDONYM: Final = re.compile(r"anon-[0-9a-f]{32}")


class _RuleSet:
    """An ordered set of `rules`, with a prefilter that selects in one scan those that may match a text.

    For most texts it selects none. The constructor raises `ValueError` if RE2's memory limit is exceeded.
    """

    def __init__(self, *rules: RedactionRule) -> None:
        prefilters = re2.Set.SearchSet(build_re2_options())
        for rule in rules:
            prefilters.Add(rule.prefilter)
        try:
            prefilters.Compile()
        except re2.error:
            raise ValueError(
                "the patterns are too large to search for together: remove or simplify some"
            ) from None
        self.rules = rules
        self.select_rule_indexes: Callable[[bytes], list[int] | None] = prefilters.Match


class Redactor:
    """Replaces sensitive values in texts with markers, and sensitive ids with pseudonyms.

    `patterns` maps a name to an RE2 pattern to apply after the built-in rules. The constructor raises
    `ValueError` for an invalid one. Both operations are idempotent and thread-safe.
    """

    def __init__(self, patterns: Mapping[str, str] = {}) -> None:
        custom_rules = [
            rule for name, pattern in patterns.items() for rule in compile_custom_rules(name, pattern)
        ]
        self._text_rules = _RuleSet(
            *SECRET_RULES,
            EMAIL_RULE,
            IBAN_RULE,
            CARD_RULE,
            INTERNATIONAL_PHONE_RULE,
            *NATIONAL_PHONE_RULES,
            *custom_rules,
        )
        self._id_rules = _RuleSet(
            *SECRET_RULES, EMAIL_RULE, GROUPED_CARD_RULE, INTERNATIONAL_PHONE_RULE, *custom_rules
        )
        self._markers = {rule.marker for rule in self._text_rules.rules} | {_FULL_REDACTION_MARKER.encode()}

    def __call__(self, text: str) -> str:
        """Return `text` with a marker such as `[EMAIL]` for each sensitive value. JSON remains valid."""
        data = text.encode("utf-8", "surrogatepass")
        if not (rule_indexes := self._text_rules.select_rule_indexes(data)):
            return text
        # A replacement can create the boundary that an adjacent value needs, so iterate to a fixed point.
        for _ in range(_MAX_PASSES):
            previous_data = data
            for index in sorted(rule_indexes):
                rule = self._text_rules.rules[index]
                ranges = [
                    (start, end)
                    for start, end in rule.find_ranges(data)
                    if not self._is_inside_marker(data, start, end)
                ]
                if ranges:
                    data = replace_ranges(data, ranges, rule.marker)
                    # Its suffix also selected the national rules, which cost more than another prefilter.
                    if rule is INTERNATIONAL_PHONE_RULE:
                        break
            if data == previous_data or not (rule_indexes := self._text_rules.select_rule_indexes(data)):
                return data.decode("utf-8", "surrogatepass")
        return _FULL_REDACTION_MARKER

    def pseudonymize(self, identifier: str) -> str:
        """Return `anon-` and a hash of `identifier` if it contains a sensitive value, or else `identifier`.

        Unlike a marker, the hash keeps distinct ids distinct. It doesn't depend on which rule matched.
        """
        data = identifier.encode("utf-8", "surrogatepass")
        rule_indexes = self._id_rules.select_rule_indexes(data)
        if (
            rule_indexes
            and not _PSEUDONYM.fullmatch(identifier)
            and any(any(self._id_rules.rules[index].find_ranges(data)) for index in rule_indexes)
        ):
            return f"anon-{hashlib.sha256(data).hexdigest()[:32]}"
        return identifier

    def _is_inside_marker(self, data: bytes, start: int, end: int) -> bool:
        """Return True if `data[start:end]` lies within a marker, which must not be redacted again."""
        marker_start = data.rfind(b"[", max(0, start - _MAX_MARKER_BYTES), start + 1)
        return (
            marker_start >= 0
            and data[marker_start : data.find(b"]", end - 1, end + _MAX_MARKER_BYTES) + 1] in self._markers
        )
