"""The redaction rules for email addresses and phone numbers."""

import re
from typing import Final

from afterword.redaction.rule import (
    DIGIT_GROUP,
    LEFT_BOUNDARY,
    SEPARATOR,
    SPACE,
    RedactionRule,
    generate_prefixes,
)

# Emails

# Scripts that are written without spaces are matched separately, or a match would include the whole sentence.
_SPACED_SCRIPTS: Final = r"A-Za-z\x{C0}-\x{DFF}\x{10A0}-\x{1FFF}"
_UNSPACED_SCRIPTS: Final = r"\x{E00}-\x{109F}\x{3040}-\x{9FFF}\x{AC00}-\x{D7AF}"
_LETTER: Final = (
    rf"(?:[{_SPACED_SCRIPTS}]|\\u(?:00[c-fC-F]|0[1-9a-fA-F][0-9a-fA-F]|1[0-9a-fA-F]{{2}})[0-9a-fA-F])"
)
_IDEOGRAPH: Final = rf"(?:[{_UNSPACED_SCRIPTS}]|\\u[3-9a-dA-D][0-9a-fA-F]{{3}})"
_AT_SIGN: Final = r"(?:@|%40|\\u0040|\x{FF20})"
_LOCAL_PART: Final = rf"(?:{_LETTER}|[0-9_])(?:'?(?:{_LETTER}|[0-9_.+-]|%2[bB]))*|{_IDEOGRAPH}+"
_DOMAIN: Final = (
    rf"(?:(?:(?:{_LETTER}|[0-9-])+|{_IDEOGRAPH}+)\.)+(?:xn--[a-z0-9-]+|{_LETTER}{{2,}}|{_IDEOGRAPH}{{2,}})"
)


def _validate_email(data: bytes, start: int, end: int) -> int | None:
    """Return `end`, or None if `data[start:end]` is the name of an image file, such as logo@2x.png."""
    return None if data.endswith((b"x.png", b"x.jpg", b"x.webp"), start, end) else end


EMAIL_RULE: Final = RedactionRule(
    "EMAIL",
    rf"(?:\\[nrtbf]|\\u(?:00[0-9abAB]|20[0-9a-fA-F])[0-9a-fA-F]|%[0-9A-F]{{2}})?((?:{_LOCAL_PART}){_AT_SIGN}{_DOMAIN})",
    _validate_email,
    prefilter=rf"\S{_AT_SIGN}\S+\.",
)

# Phone numbers

_DATE: Final = (
    rb"(?:19|20)\d\d[-./]\d\d?[-./]\d\d?\b|\d\d?[-./]\d\d?[-./](?:(?:19|20)\d\d|\d\d [0-2]\d[.:][0-5]\d)\b"
)
_DATE_OR_AMOUNT: Final = re.compile(_DATE + rb"|\+?\d{1,15}\.\d{1,2}\b(?!\.\d)|\d\d?[:/]\d\d\b")
_SIGNED_NUMBER: Final = re.compile(rb"\+\d{1,3}\.\d{1,8}|\+\d{1,3}(?:[ .]\d{3})*[ .]000")
_ID_PREFIX: Final = re.compile(
    rb"(?i)(?:\w-|\d[./]|(?:order|invoice|ticket|tracking|ref|reference|amount)s?"
    rb"(?: numbers?| no\.?| ids?)?(?: is| are)?[: #*`]*)\Z"
)
_ID_SUFFIX: Final = re.compile(rb"-\w|\.\d")


def _validate_phone(data: bytes, start: int, end: int, min_digits: int = 7) -> int | None:
    """Return the end of the longest phone number at the start of `data[start:end]`, or None if there is none.

    A number has `min_digits` to 15 digits, and excludes a date or an amount that follows it.
    """
    number_end = None
    if not _DATE_OR_AMOUNT.match(data, start):
        for digits, prefix_end in generate_prefixes(DIGIT_GROUP, data, start, end):
            if min_digits <= len(digits) <= 15:
                number_end = prefix_end
                # The numbering plans of country codes 1 and 7 have a fixed length.
                is_complete = digits[0] in "17" and len(digits) == 11
                if is_complete or (
                    data[prefix_end : prefix_end + 1] == b" " and _DATE_OR_AMOUNT.match(data, prefix_end + 1)
                ):
                    break
    return number_end


def _validate_international_phone(data: bytes, start: int, end: int) -> int | None:
    """Return the end of the phone number at `start`, or None if it is too short or a signed quantity."""
    if _SIGNED_NUMBER.fullmatch(data, start, end):
        return None
    return _validate_phone(data, start, end, min_digits=9)


def _validate_national_phone(data: bytes, start: int, end: int) -> int | None:
    """Return the end of the phone number at `start`, or None if it is too short or part of an id."""
    if _ID_PREFIX.search(data, max(0, start - 32), start) or _ID_SUFFIX.match(data, end):
        return None
    return _validate_phone(data, start, end, min_digits=10)


_NEXT_DIGIT: Final = rf"(?:(?:{SEPARATOR}|/|{SPACE}?\(|\){SEPARATOR}?)?\d)"
_NATIONAL_FORMATS: Final = (
    rf"(?:1{SEPARATOR}?)?\(\d{{3}}\){SEPARATOR}?\d{{3}}{SEPARATOR}?\d{{4}}",  # (415) 555-0132
    rf"(?:1{SEPARATOR})?\d{{3}}{SEPARATOR}\d{{3}}{SEPARATOR}\d{{4}}",  # 415-555-0132
    rf"(?:0[1-9]\d{{0,3}}(?:{SEPARATOR}|/)|\(0[1-9]\d{{0,3}}\){SEPARATOR}?)"
    rf"\d{{3,4}}{SEPARATOR}?\d{{3,4}}",  # 020 7946 0958
    rf"0[1-9](?:{SEPARATOR}\d\d){{4}}",  # 01 99 00 12 34
    rf"\(\d\d\){SEPARATOR}?\d{{4,5}}{SEPARATOR}\d{{4}}",  # (11) 91234-5678
    rf"00[1-9]\d{{0,2}}{SPACE}\d{_NEXT_DIGIT}{{7,11}}",  # 0044 20 7946 0958
)
_PHONE_LABEL: Final = (
    rf"(?:{LEFT_BOUNDARY}(?i:(?:tele|cell)?phone|tel|mobile|cell|fax|whatsapp)|[a-z]{{2}}(?:Phone|Mobile|Fax))"
    r"(?i:(?:[ _]?(?:number|no))?(?: is)?)"
)
_PHONE_CONTEXT: Final = (
    rf"(?:{_PHONE_LABEL}|{LEFT_BOUNDARY}(?i:(?:call|text|reach) (?:me|us) (?:at|on)))[\\\"':=.# *`]{{1,8}}"
    # After the other labels, a hyphen is more often part of a name, such as mobile-20270105.
    rf"|{LEFT_BOUNDARY}(?i:(?:tele)?phone) ?- ?"
)
INTERNATIONAL_PHONE_RULE: Final = RedactionRule(
    "PHONE",
    rf"{LEFT_BOUNDARY}((?:(?:\+|%2B)[1-9]|\(\+[1-9]\d{{0,2}}\){SEPARATOR}?\d){_NEXT_DIGIT}{{6,18}})(?:\b|_|x)",
    _validate_international_phone,
)
NATIONAL_PHONE_RULES: Final = (
    RedactionRule(
        "PHONE", rf"{LEFT_BOUNDARY}({'|'.join(_NATIONAL_FORMATS)})(?:\b|x)", _validate_national_phone
    ),
    RedactionRule("PHONE", rf"(?:{_PHONE_CONTEXT})(\(?\d{_NEXT_DIGIT}{{6,18}})\b", _validate_phone),
)
