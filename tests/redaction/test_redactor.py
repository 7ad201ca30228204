import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afterword.redaction import Redactor

default_redactor = Redactor()
custom_redactor = Redactor({"employee": r"\bEMP-\d{4}\b", "code": r"[A-Z]{5}", "pin": r"\d{3}9"})

FAKE_KEY = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"
SENSITIVE_VALUES_BY_MARKER = {
    "[EMAIL]": [
        "user@example.com",
        "first.o'last+tag@mail.example.co.uk",
        "zoë@bücher.example",
        "почта@пример.рф",
        "用户@例子.中国",
        "user%40example.com",
    ],
    "[CARD]": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "5555-5555-5555-4444",
        "4111\xa01111\xa01111\xa01111",
        "3782 822463 10005",
        "378282246310005",
        "2223003122003222",
        "6011111111111117",
        "3056 930902 5904",
        "6205 5000 0000 0000 004",
    ],
    "[PHONE]": [
        "+14155550132",
        "+1 (415) 555-0132",
        "+44 (0)20 7946 0958",
        "+33 1 99 00 12 34",
        "+49 30/23125123",
        "0044 20 7946 0958",
        "(415) 555-0132",
        "415-555-0132",
        "415.555.0132",
        "1-800-555-0132",
        "020 7946 0958",
        "07700 900123",
        "01 99 00 12 34",
    ],
    "[IBAN]": [
        "DE89370400440532013000",
        "GB82 WEST 1234 5698 7654 32",
        "gb82 west 1234 5698 7654 32",
        "BE68 5390 0754 7034",
        "NO9386011117947",
        "FR14 2004 1010 0505 0001 3M02 606",
    ],
    "[SECRET]": [
        "sk-" + "ant-api03-" + FAKE_KEY,
        "sk-" + "proj-" + FAKE_KEY,
        "sk-" + FAKE_KEY,
        "AK" + "IA" + FAKE_KEY[:16].upper(),
        "AI" + "za" + FAKE_KEY[:35],
        "ya29" + "." + FAKE_KEY,
        "gh" + "p_" + FAKE_KEY,
        "github" + "_pat_" + FAKE_KEY,
        "xox" + "b-1234-" + FAKE_KEY,
        "sk_" + "live_" + FAKE_KEY,
        "ey" + "JhbGciOiJIUzI1NiJ9.ey" + "JzdWIiOiIxIn0." + FAKE_KEY,
        "-----BEGIN RSA PRIV" + f"ATE KEY-----\n{FAKE_KEY}\n{FAKE_KEY}==\n-----END RSA PRIV" + "ATE KEY-----",
    ],
}
VALUES_WITH_MARKERS = [
    (value, marker) for marker, values in SENSITIVE_VALUES_BY_MARKER.items() for value in values
]
NON_SENSITIVE_TEXTS = [
    "order 112-1234567-1234567",
    "order #4155550132",
    "order number 415-555-0132",
    "ORD-415-555-0132",
    "order number is **123-456-7890**",
    "Orders 123-456-7890",
    "01.02.27 10.30",
    "Amounts: 100 250 1000",
    "password is 8-20 characters",
    "**Password:** open Settings",
    "set `password=` and `user=`",
    "?password=&n=1",
    "mobile-20270105",
    "iPhone 15 128 256",
    "4111111111111112",
    "1234567812345670",
    "DE89370400440532013001",
    "2026-01-05 09:21:46",
    "2026-01-05T09:21:46.460+01:00",
    "05.01.2026 10:30",
    "call me on 2026-01-05",
    "$1,234,567.89",
    "+12345678.90",
    "+100 000 000",
    "+37.7749295",
    "0.4111111111111111",
    "1767604906460",
    "1767604906460000000",
    "41111111-1111-4111-8111-111111111111",
    "de12ab34cd56ef78de12ab34cd56ef78",
    "1c044fb5-ad28-c4e9-6af5-afc0bb20b719",
    "be4033cacfad5f1e",
    "v1.0.0+20130313144700",
    "react@18.2.0",
    "logo@2x.png",
    "192.168.100.1",
    "flight BA12 from gate 4",
    "02134-1234",
    "https://example.com:8080/a?b=c",
    "Basic Economy/Business",
    "the bearer responsibilities",
    "Reset your password: open Settings",
    "the password is wrong",
    '{"password": null, "max_tokens": 1024}',
    '{"prompt": "Your password: ", "next": "x"}',
    "task-management-and-planning-system",
]


@pytest.mark.parametrize(("value", "marker"), VALUES_WITH_MARKERS, ids=range(len(VALUES_WITH_MARKERS)))
def test_value_is_replaced_and_surrounding_text_is_preserved(value, marker):
    for template in ["{}", "It is {}.", "({}) and", "a,{}, b", "1.\n{}\n2."]:
        assert default_redactor(template.format(value)) == template.format(marker)


@pytest.mark.parametrize(("value", "marker"), VALUES_WITH_MARKERS, ids=range(len(VALUES_WITH_MARKERS)))
@pytest.mark.parametrize("prefix", ["\n", "\t", "\xa0", "“", '"', "\\ "])
def test_value_is_detected_after_a_json_escape(value, marker, prefix):
    assert json.loads(default_redactor(json.dumps({"a": f"x{prefix}{value}\n"}))) == {
        "a": f"x{prefix}{marker}\n"
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4111 1111 1111 1111 12/27 123", "[CARD] 12/27 123"),
        ("4111 1111 1111 1111 123", "[CARD] 123"),
        ("4000 4111 1111 1111 1111", "4000 [CARD]"),
        ("4111111111111111 5555555555554444", "[CARD] [CARD]"),
        ("BE68 5390 0754 7034 from here", "[IBAN] from here"),
        ("+33 1 99 00 12 34 2026-01-05", "[PHONE] 2026-01-05"),
        ("+1 415 555 0132 24 hours", "[PHONE] 24 hours"),
        ("+14155550132+14155550133", "[PHONE][PHONE]"),
        ("my phone number is 4155550132", "my phone number is [PHONE]"),
        ("请联系user@example.com谢谢", "请联系[EMAIL]谢谢"),
        ("?to=user%40example.com&n=1", "?to=[EMAIL]&n=1"),
        ("Authorization: Basic " + "dTpw", "Authorization: Basic [SECRET]"),
        ("with Bearer " + FAKE_KEY + ".", "with Bearer [SECRET]."),
        ("postgres://app:" + "p@ss@db.example.com/x", "postgres://[SECRET]@db.example.com/x"),
        ("?password=" + "swordfish&n=1", "?password=[SECRET]&n=1"),
        ("password: " + "swordfish\nn: 1", "password: [SECRET]\nn: 1"),
        ("my password is " + "hunter2.", "my password is [SECRET]."),
        ('my password is "Tr0ub4dor"', 'my password is "[SECRET]"'),
        (r'["my password is \"Tr0ub4dor\""]', r'["my password is \"[SECRET]\""]'),
        ("my password is 'Tr0ub4dor'", "my password is '[SECRET]'"),
        ("**Password:** hunter2!x", "**Password:** [SECRET]"),
        ("**Password**: swordfish", "**Password**: [SECRET]"),
        ("password: `hunter2!x`", "password: `[SECRET]`"),
        ("**API key:** `a8f3k2j9`", "**API key:** `[SECRET]`"),
        ("Password: Abc123&xyz789", "Password: [SECRET]"),
        ("password=Abc&123", "password=[SECRET]"),
        ("**Phone:** 4155550132", "**Phone:** [PHONE]"),
        ('{"mobilePhone":"4155550132"}', '{"mobilePhone":"[PHONE]"}'),
        ("Phone-415-555-0132", "Phone-[PHONE]"),
        ("AWS_SECRET_ACCESS_KEY = " + FAKE_KEY, "AWS_SECRET_ACCESS_KEY = [SECRET]"),
        ("{'client_secret': 'a b'}", "{'client_secret': '[SECRET]'}"),
        (r'{"api_key": "a \" b", "n": 1}', '{"api_key": "[SECRET]", "n": 1}'),
        (r'"{\"apiKey\": \"a b\"}"', r'"{\"apiKey\": \"[SECRET]\"}"'),
        ('{"token": "' + FAKE_KEY + '"}', '{"token": "[SECRET]"}'),
        ('{"card": 4111111111111111, "password": 12}', '{"card": "[CARD]", "password": "[SECRET]"}'),
        ('["a: 4111111111111111, b", -4111111111111111.0]', '["a: [CARD], b", "[CARD]"]'),
        ("\ud800 user@example.com \udfff", "\ud800 [EMAIL] \udfff"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_value_boundaries_depend_on_context(text, expected):
    assert default_redactor(text) == expected


@pytest.mark.parametrize("text", NON_SENSITIVE_TEXTS)
def test_ids_dates_and_amounts_are_preserved(text):
    assert default_redactor(text) == text


def test_custom_patterns_apply_after_built_in_rules_and_preserve_markers():
    assert (
        custom_redactor(r"EMP-1234, user@example.com, ABCDE\nEMP-1234")
        == r"[EMPLOYEE], [EMAIL], [CODE]\n[EMPLOYEE]"
    )


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "(?=a)", "a*", "", r"\b", r"a\C"])
def test_invalid_pattern_error_names_the_pattern(pattern):
    with pytest.raises(ValueError, match="'badge'"):
        Redactor({"badge": pattern})


ADJACENT_FRAGMENTS = [
    *" \n\"'`*&\\:=,.-+@[]{}19én\ud800",
    "password",
    "Bearer ",
    "phone ",
    "://",
    "EMP-1234",
    "\\u",
    "[EMAIL]",
]
text_strategy = st.lists(
    st.sampled_from(ADJACENT_FRAGMENTS)
    | st.sampled_from([value for value, _ in VALUES_WITH_MARKERS] + NON_SENSITIVE_TEXTS),
    max_size=8,
).map("".join)
json_strategy = st.recursive(
    text_strategy | st.sampled_from([4111111111111111, -4111111111111111.0, 1239, 1e-19, None, True]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(text_strategy, children, max_size=3),
    max_leaves=5,
)


@settings(max_examples=500)
@given(text_strategy, st.sampled_from([default_redactor, custom_redactor]))
def test_redaction_is_idempotent(text, redactor):
    redacted_text = redactor(text)
    assert redactor(redacted_text) == redacted_text


@settings(max_examples=300)
@given(json_strategy, st.booleans(), st.sampled_from([default_redactor, custom_redactor]))
def test_valid_json_remains_valid(document, ensure_ascii, redactor):
    json.loads(redactor(json.dumps([document], ensure_ascii=ensure_ascii)))


@pytest.mark.parametrize(
    "repeated_fragment",
    [
        *["4", "4111 ", "@", "a@", "a@a.", "a.", "+1 ", "DE89 ", "eyJ-", "\\", "[", "://a:", "password="],
        *['password="', "password==", "password: a", "-----BEGIN PRIV" + "ATE KEY-----", "+14155550132"],
        *["4111111111111111,", "password=a&", "password=&", "password: `", "password is 8 chars&"],
    ],
)
def test_adversarial_text_is_redacted_in_linear_time(repeated_fragment):
    """At this size, a quadratic search would exceed the test timeout."""
    redacted_text = default_redactor(
        repeated_fragment * (300_000 // len(repeated_fragment)) + " user@example.com"
    )
    assert "user@" not in redacted_text


@pytest.mark.parametrize("pattern", ["(a+)+b", "a.*b|a"])
def test_backtracking_custom_pattern_runs_in_linear_time(pattern):
    assert Redactor({"x": pattern})("a" * 500_000 + "\nab").endswith("[X]")


def test_redactor_is_thread_safe():
    with ThreadPoolExecutor(4) as executor:
        assert (
            list(executor.map(default_redactor, [value for value, _ in VALUES_WITH_MARKERS] * 20))
            == [marker for _, marker in VALUES_WITH_MARKERS] * 20
        )


@pytest.mark.parametrize(
    "identifier", ["t-c770becca55a3516", "4111111111111111", "415-555-0132", "", "\ud800"]
)
def test_non_sensitive_id_is_not_pseudonymized(identifier):
    assert default_redactor.pseudonymize(identifier) == identifier


def test_sensitive_ids_get_distinct_stable_pseudonyms():
    ids = [
        "a@example.com",
        "b@example.com",
        "chat:+14155550132",
        "sk-" + FAKE_KEY,
        "EMP-1234/7",
        "4111-1111-1111-1111",
    ]
    pseudonyms = [custom_redactor.pseudonymize(identifier) for identifier in ids]
    assert len(set(pseudonyms) - set(ids)) == len(ids)
    assert [custom_redactor.pseudonymize(identifier) for identifier in pseudonyms] == pseudonyms
    assert default_redactor.pseudonymize(ids[0]) == pseudonyms[0]


def test_only_emails_are_redacted_from_recorded_conversations():
    path = Path(__file__).parents[3] / "shared" / "data" / "airline" / "turns.jsonl"
    if not path.is_file():
        pytest.skip("the recorded airline data is not beside this checkout")
    for line in path.read_text().splitlines():
        assert json.loads(default_redactor(line)) == json.loads(re.sub(r"[\w.]+@\w+\.com", "[EMAIL]", line))
