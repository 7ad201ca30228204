"""The redaction rules for keys, tokens and passwords."""

import re
from typing import Final

from afterword.redaction.rule import LEFT_BOUNDARY, MatchValidator, RedactionRule

_API_KEY_FORMATS: Final = (
    r"sk-(?:ant|proj|svcacct|admin|or)-[\w-]{16,}|sk-[0-9A-Za-z]{20,}",
    r"(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"AIza[\w-]{30,}|ya29\.[\w.-]{19,}[\w-]|GOCSPX-[\w-]{20,}|1//0[\w-]{30,}",
    r"gh[pousr]_[0-9A-Za-z]{30,}|github_pat_\w{22,}",
    r"(?:xox[a-z]|xapp)-[0-9A-Za-z-]{10,}|hooks\.slack\.com/services/[\w/]{20,}",
    r"[sr]k_(?:live|test)_[0-9A-Za-z]{10,}|whsec_[0-9A-Za-z]{20,}",
)
_PEM_LABEL: Final = r"[A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
_PEM_BODY: Final = r"(?:[\w\s+/=:,.]|\\+[nr/]|-\w)*"
_SECRET_LABEL: Final = (
    r"(?i:pass(?:word|wd|phrase)|pwd|secret|(?:api|access|secret|private|account)[_ -]?key"
    r"|(?:access|refresh|auth|api|id|session|bot|github|slack)[_-]?token)"
)
_QUOTED_CHARACTER: Final = r'(?:[^"\\\n]|\\.)'
_UNQUOTED_VALUE: Final = r"""[^\s"'`\\<]*[^\s"'`\\<,;.)}]"""
# The asterisks are Markdown emphasis, as in **Password:** and **Password**:.
_ASSIGNMENT: Final = r"\*{0,2}(?:[ \t]*[:=]\*{0,2}| is:? )[ \t]*"
_ASSIGNED_VALUES: Final = (
    rf'"\s*:\s*(?:"({_QUOTED_CHARACTER}+)"|(\d+))',
    # A quote that precedes whitespace or JSON punctuation closes a string, and doesn't open a value.
    rf'{_ASSIGNMENT}"((?:[^"\\\s,:\]}}]|\\.){_QUOTED_CHARACTER}*)"',
    rf'(?:\\+")?{_ASSIGNMENT}\\+"((?:[^"\\\n]|\\+[^"\\])+)\\+"',
    rf"""'?{_ASSIGNMENT}'((?:[^'"\\\n]|\\.)+)'""",
    rf'`?{_ASSIGNMENT}`((?:[^`"\\\s,.]|\\.)(?:[^`"\\\n]|\\.)*)`',
    # An `&` ends a value only if another query parameter follows.
    r"""=([^\s"'`\\<&]*)&[\w.;%\[\]-]+=""",
    rf"=({_UNQUOTED_VALUE})",
)
_PLACEHOLDER_VALUE: Final = re.compile(rb"(?i)null|none|true|false|\**|=.*")
_LENGTH_REQUIREMENT: Final = re.compile(
    rb"\d\d?(?:(?:-|\xe2\x80\x93| to )\d{1,3}|\+)? (?:characters|chars|digits)\b"
)
_PROSE_WORD: Final = re.compile(rb"[(*]*[A-Za-z\x80-\xff][a-z\x80-\xff-]*[!?:*]*|https?://.*|[-*=]+|\d")


def _build_exclusion_validator(excluded_pattern: re.Pattern[bytes]) -> MatchValidator:
    """Return a validator that rejects a candidate if `excluded_pattern` matches all of it."""
    return lambda data, start, end: None if excluded_pattern.fullmatch(data, start, end) else end


def _validate_unquoted_secret(data: bytes, start: int, end: int) -> int | None:
    """Return `end` if the unquoted value `data[start:end]` after a label is a secret, or None if it is prose.

    An ordinary word is a secret only in a `label: value` field that it ends. It is not one in "your password:
    go to Settings" or "the password is wrong".
    """
    if _LENGTH_REQUIREMENT.match(data, start):
        return None
    is_field = data.endswith((b":", b": ", b":\t", b":** "), 0, start) and data[end : end + 1] in b'\r\n"\\'
    return None if (_PLACEHOLDER_VALUE if is_field else _PROSE_WORD).fullmatch(data, start, end) else end


SECRET_RULES: Final = (
    RedactionRule("SECRET", rf"(-----BEGIN {_PEM_LABEL}{_PEM_BODY}(?:-----END {_PEM_LABEL})?)"),
    RedactionRule("SECRET", rf"{LEFT_BOUNDARY}(eyJ[\w-]{{8,}}\.[\w-]{{2,}}\.[\w-]*(?:\.[\w-]+\.[\w-]+)?)"),
    RedactionRule("SECRET", rf"{LEFT_BOUNDARY}({'|'.join(_API_KEY_FORMATS)})"),
    RedactionRule("SECRET", r""":(?://|\\/\\/)([^\s:/?#@"\\]*:[^\s/?#"\\]+)@"""),
    RedactionRule(
        "SECRET", r"(?i:authorization)[\\\"' ]*[:=][\\\"' ]*(?i:bearer|basic|token) +([\w.~+/-]+=*)"
    ),
    RedactionRule(
        "SECRET",
        rf"{LEFT_BOUNDARY}(?:(?i:bearer) +([\w.~+/-]{{11,}}[\w+/-]=*)|Basic +([0-9A-Za-z+/]{{11,}}=*))",
        _build_exclusion_validator(re.compile(rb"[A-Z]?[a-z_-]+(?:/[A-Z]?[a-z]+)?")),
    ),
    RedactionRule(
        "SECRET",
        rf"{_SECRET_LABEL}(?:{'|'.join(_ASSIGNED_VALUES)})",
        _build_exclusion_validator(_PLACEHOLDER_VALUE),
    ),
    RedactionRule(
        "SECRET",
        rf"{_SECRET_LABEL}\*{{0,2}}(?:[ \t]*:\*{{0,2}}|[ \t]+=| is:? )[ \t]*({_UNQUOTED_VALUE})",
        _validate_unquoted_secret,
    ),
    RedactionRule(
        "SECRET", rf"{LEFT_BOUNDARY}(?i:token)[\\\"']* ?[:=] ?[\\\"']*([A-Za-z0-9][\w.~+/-]{{15,}}=*)"
    ),
)
