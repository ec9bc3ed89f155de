import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, computed_field

from perdure import InvalidRequest
from perdure._payloads.codec import PLAIN, Codec
from perdure._shared.validation import check_json


class Colour(Enum):
    RED = "red"


class Aliases(BaseModel):
    both: int = Field(0, alias="Both")
    read: int = Field(0, validation_alias="Read")


class WrittenOnly(BaseModel, extra="forbid"):
    written: int = Field(0, serialization_alias="Written")
    inner: Aliases

    @computed_field
    def doubled(self) -> int:
        return self.written * 2


class Tagged(BaseModel):
    tags: set[str] = Field(set(), alias="Tags")
    hidden: int = Field(0, exclude=True)


class Login(BaseModel):
    password: SecretStr


@dataclass
class Reading:
    at: datetime
    value: float
    colour: Colour = Colour.RED


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(json_values)
def test_plain_values_come_back_equal_and_pass_the_servers_check(value):
    text = PLAIN.encode(value, "input")
    check_json(text, "input")
    assert repr(PLAIN.decode(text, "input")) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Aliases, Aliases(Both=1, Read=2)),
        (WrittenOnly, WrittenOnly(written=3, inner=Aliases(Both=1, Read=2))),
        (list[Reading], [Reading(datetime(2030, 1, 2, tzinfo=UTC), 1.5)]),
        (dict[int, Decimal], {1: Decimal("0.10")}),
        (tuple[UUID, set[int], bytes], (UUID(int=5), {1, 2}, b"text")),
        (int, 10**100),
        (dict[str, Any], {"n": [10**100]}),
    ],
)
def test_typed_values_come_back_equal_whether_or_not_the_sender_knows_the_annotation(annotation, value):
    codec = Codec(annotation)
    assert codec.decode(codec.encode(value, "x"), "x") == value
    assert codec.decode(PLAIN.encode(value, "x"), "x") == value


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [1, float("nan")]}, "input.a[1]: JSON has no NaN"),
        (Reading(datetime.now(UTC), float("inf")), "input.value: JSON has no infinity"),
        ([Login(password="x")], "input[0].password: a SecretStr would be stored as stars"),
        ({"text": "\ud800"}, "input.text: the string holds a lone surrogate"),
        ({"\ud800": 1}, "input: the string holds a lone surrogate"),
        ({"file": object()}, "input.file: 'object' objects have no JSON form"),
        ({"blob": b"\xff"}, "input.blob: the bytes are not UTF-8"),
        ({"m": {1: "a", "1": "b"}}, "input.m: two keys would become the same"),
        ({"m": {None: 1}}, "input.m: a key of type NoneType would come back as a string"),
        ([Tagged(hidden=1)], "input[0]: its field 'hidden' is set, but would be lost"),
        ({"rows": iter([1])}, "input.rows: an iterator would be used up"),
        ({"n": 10**5000}, "input.n: the integer has more than"),
        (containing_itself(), "nested deeper than the limit of 100, or contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_would_not_come_back_equal_is_refused_by_its_path(value, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        PLAIN.encode(value, "input")


def test_errors_do_not_quote_values_which_may_be_secret():
    secret = "hunter2" * 20
    for attempt in (lambda: Codec(int).encode(secret, "x"), lambda: Codec(int).decode(f'"{secret}"', "x")):
        with pytest.raises(InvalidRequest) as caught:
            attempt()
        assert "hunter2" not in str(caught.value)


def test_sets_are_written_in_one_order_whatever_the_hash_seed():
    letters = list("abcdefghij")
    text = PLAIN.encode({"model": Tagged(Tags=set(letters)), "nested": [{frozenset(letters)}]}, "x")
    assert PLAIN.decode(text, "x") == {"model": {"Tags": letters}, "nested": [[letters]]}


class Row(BaseModel):
    number: float = 0
    extra: Any = None


@pytest.mark.parametrize("odd", [Row(number=2, extra=1), Row(number=2), Row(number=2, extra=(1, Decimal(2)))])
def test_each_model_in_a_list_comes_back_as_it_was_sent(odd):
    codec, rows = Codec(list[Row]), [Row(number=1, extra="a"), Row(number=1, extra="b"), odd]
    packed = codec.pack(rows, "output")
    read = codec.decode(packed.json, "output", packed.hints)

    assert read == rows
    assert [each.model_fields_set for each in read] == [each.model_fields_set for each in rows]


def test_a_loss_in_a_later_model_of_a_list_is_refused_with_its_index():
    with pytest.raises(InvalidRequest, match=re.escape("output[1].number")):
        Codec(list[Row]).pack([Row(number=1, extra=1), Row(number=float("nan"), extra=1)], "output")
