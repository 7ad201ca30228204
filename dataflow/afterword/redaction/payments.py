"""The redaction rules for IBANs and payment card numbers."""

import re
from typing import Final

from afterword.redaction.rule import DIGIT_GROUP, LEFT_BOUNDARY, SEPARATOR, RedactionRule, generate_prefixes

# IBANs (ISO 13616)

_IBAN_COUNTRIES_BY_LENGTH: Final = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN_LENGTH_BY_COUNTRY: Final = {
    code: length for length, codes in _IBAN_COUNTRIES_BY_LENGTH.items() for code in codes.split()
}
# Countries whose codes are valid hex, such as BE and DE, have numeric accounts, so this matches no IBAN.
_HEX_ID: Final = re.compile(r"(?i)[a-f]{2}\d+[a-f][0-9a-f]*")
_ALPHANUMERIC_GROUP: Final = re.compile(rb"\\u....|([0-9A-Za-z]+)")


def _has_iban_checksum(iban: str) -> bool:
    """Return True if `iban`, without separators, passes the mod-97 check."""
    return int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97 == 1


def _validate_iban(data: bytes, start: int, end: int) -> int | None:
    """Return the end of the IBAN at `start`, or None if no prefix has a valid length and checksum."""
    expected_length = _IBAN_LENGTH_BY_COUNTRY.get(data[start : start + 2].decode().upper())
    for iban, prefix_end in generate_prefixes(_ALPHANUMERIC_GROUP, data, start, end):
        if len(iban) == expected_length and _has_iban_checksum(iban):
            return None if _HEX_ID.fullmatch(iban) else prefix_end
    return None


_IBAN_COUNTRY_CODE: Final = "|".join(
    "".join(f"[{letter}{letter.lower()}]" for letter in code) for code in _IBAN_LENGTH_BY_COUNTRY
)
IBAN_RULE: Final = RedactionRule(
    "IBAN",
    rf"{LEFT_BOUNDARY}((?:{_IBAN_COUNTRY_CODE})"
    rf"\d\d(?:{SEPARATOR}?[0-9A-Za-z]{{4}}){{2}}(?:{SEPARATOR}?[0-9A-Za-z]){{3,21}})\b",
    _validate_iban,
)

# Cards

_ISSUED_CARD_NUMBER: Final = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    r"|3[47]\d{13}"  # American Express
    r"|3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?"  # Diners Club
    r"|(?:35|5[06-8]|6\d|81|82)\d{14,17}|220[0-4]\d{12,15}"  # JCB, Maestro, Discover, UnionPay, RuPay, Mir
)
_LUHN_DOUBLING: Final = str.maketrans("0123456789", "0246813579")


def _has_luhn_checksum(digits: str) -> bool:
    """Return True if `digits` passes the Luhn check."""
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_LUHN_DOUBLING))) % 10 == 0


def _validate_card(data: bytes, start: int, end: int) -> int | None:
    """Return the end of the card number at `start`, or None if its issuer or checksum is invalid."""
    if (
        data[start:end].isdigit()
        and data[start - 1 : start] == b"."
        and data[start - 2 : start - 1].isdigit()
    ):
        return None  # The fractional part of a decimal number.
    for digits, prefix_end in generate_prefixes(DIGIT_GROUP, data, start, end):
        if _ISSUED_CARD_NUMBER.fullmatch(digits) and _has_luhn_checksum(digits):
            return prefix_end
    return None


_CARD_SEPARATOR: Final = rf"{SEPARATOR}{{1,3}}"
_ISSUER_PREFIX: Final = r"(?:2[2-7]|[3-6]\d|8[12])\d\d"
_GROUPED_DIGITS: Final = (
    rf"{_CARD_SEPARATOR}\d{{6}}{_CARD_SEPARATOR}\d{{4,5}}"
    rf"|(?:{_CARD_SEPARATOR}\d{{4}}){{2}}{_CARD_SEPARATOR}\d{{1,4}}(?:{_CARD_SEPARATOR}\d{{3}})?"
    r"|\d{4} \d{8}"
)
CARD_RULE: Final = RedactionRule(
    "CARD", rf"{LEFT_BOUNDARY}({_ISSUER_PREFIX}(?:\d{{9,15}}|{_GROUPED_DIGITS}))(?:\b|_)", _validate_card
)
GROUPED_CARD_RULE: Final = RedactionRule(
    "CARD", rf"{LEFT_BOUNDARY}({_ISSUER_PREFIX}(?:{_GROUPED_DIGITS}))(?:\b|_)", _validate_card
)
"""The rule for ids, in which digits without separators are rarely a card number."""
