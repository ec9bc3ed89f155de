"""A secret is masked however a library or a size limit has encoded or cut it. Ordinary text is left alone."""

import html
import json
import pprint
import reprlib
import textwrap
from base64 import b64encode, urlsafe_b64encode
from itertools import product
from random import Random
from urllib.parse import quote, quote_plus

import pytest

from perdure_server.masking.masker import Masker, secrets_in
from tests.support.secrets import LONG, ODD, PEM

ESCAPES = [
    quote,
    quote_plus,
    lambda text: quote(text, safe="!'()*"),
    lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    html.escape,
    lambda text: html.escape(text).replace("&#x27;", "&#39;").encode("ascii", "xmlcharrefreplace").decode(),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("<", "\\u003C"),
    lambda text: ascii(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
]


def masked(text, *secrets):
    return Masker(list(map(json.dumps, secrets))).text(text)


def test_any_secret_is_masked_under_any_two_escapes():
    random = Random(0)
    for _ in range(2000):
        secret = "s" + "".join(random.choices("ab41n %+&;#/\\'\"<é😀\n=", k=random.randint(3, 12))) + "t"
        text = secret
        for escape in random.choices(ESCAPES, k=random.randint(0, 2)):
            text = escape(text)
        assert masked(f"key=({text}) refused", secret) == "key=([REDACTED]) refused", (secret, text)


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_base64_is_masked_wherever_the_secret_begins_in_it(user):
    assert masked(f"'Basic {b64encode(f'{user}:pw42'.encode()).decode()}'", "pw42") == "'[REDACTED]'"
    for encode in (b64encode, urlsafe_b64encode):
        shown = masked(encode(f"{user}:{ODD}".encode()).decode(), ODD)
        assert len(shown.replace("[REDACTED]", "")) <= 9


@pytest.mark.parametrize("secret", [4821, 48213, 482139, 12.75, "p?>~", "pw42x"])
def test_a_short_secret_is_masked_inside_base64_and_a_near_miss_is_left(secret):
    for encode, before, after in product(
        (b64encode, urlsafe_b64encode), ["", "a", "a:", "pin"], ["", "&", "&b=1"]
    ):
        shown = masked(encode(f"{before}{secret}{after}".encode()).decode(), secret)
        assert shown.count("[REDACTED]") == 1
        assert len(shown.replace("[REDACTED]", "").rstrip("=")) <= (len(before + after) * 4 + 4) // 3

        other = str(secret)[:-1] + chr(ord(str(secret)[-1]) ^ 1)
        text = encode(f"{before}{other}{after}".encode()).decode()
        assert masked(text, secret) == text


@pytest.mark.parametrize(
    "reshape",
    [lambda text: " ".join(text.split()), textwrap.fill, lambda text: textwrap.indent(text, "  | ")],
)
def test_a_secret_is_masked_when_its_lines_are_joined_or_indented(reshape):
    assert masked(reshape(PEM), PEM).strip(" |\n") == "[REDACTED]"


def test_what_other_libraries_leave_of_a_secret_is_masked():
    assert masked(reprlib.repr(LONG), LONG) == "'[REDACTED]...[REDACTED]'"
    assert "MIIE" not in masked(pprint.pformat(PEM, width=40), PEM)


def test_a_secret_is_masked_wherever_a_cut_falls_in_its_escaped_form():
    secret = "hunter2" + ODD
    for escape in ESCAPES[:3] + ESCAPES[4:]:
        text = escape(secret)
        for length in range(4, len(text)):
            assert masked(f"a {text[:length]} [cut] b", secret) == "a [REDACTED] [cut] b"


@pytest.mark.parametrize(
    "text",
    [
        "true, 42, 0.001 and null",
        "148213975, 482139750, 0.48213975 and 48213975.5",
        "on 2031-01-02, in run 9f2031ab",
        "Running test... done",
        "}\n  port: 80\n",
        "Basic information, 100% &amp; more",
    ],
)
def test_ordinary_text_is_left_alone(text):
    secret = [True, 42, 0.001, None, 48213975, 2031, "test-key-123", "config {\n  port: 80\n}\nmore"]
    assert masked(text, secret) == text


def test_secrets_in_finds_the_secrets_that_a_view_would_mask():
    present, absent = json.dumps('hush"wörd-1'), json.dumps("another-secret")
    text = present
    for _ in range(3):
        text = json.dumps(text)
    assert Masker([present]).json(text) != text
    assert secrets_in([absent, present], ['a "\\q" name', text]) == {present}
