"""A typed reader gets what was sent, or the value is refused by its path."""

import json
import re
import sys
import threading
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import pydantic
import pydantic_core
import pytest
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, PrivateAttr, SecretStr

from perdure import InvalidRequest
from perdure._payloads.codec import PLAIN, Codec
from perdure.testing import make_context
from tests.support import payloads
from tests.support.payloads import (
    MORNING,
    Account,
    Approved,
    BankAccount,
    Bill,
    Cents,
    Change,
    Declined,
    Holder,
    Loose,
    Money,
    Sealed,
    picture,
)

CASES = payloads.ROWS | payloads.RELATIVES


def read(annotation, packed, **options):
    return Codec(annotation).decode(packed.json, "x", packed.hints, **options)


def as_input(annotation, value):
    return read(annotation, Codec(annotation).pack_input(value, "x"))


def as_output(annotation, value):
    return read(annotation, Codec(annotation).pack(value, "x"))


def by_name(annotation, value):
    return read(annotation, PLAIN.pack(value, "x"))


@pytest.mark.parametrize("name", CASES)
def test_a_typed_reader_gets_the_same_value(name):
    annotation, value = CASES[name]
    for send in (as_input, as_output, by_name):
        assert picture(send(annotation, value)) == picture(value), send.__name__


@pytest.mark.parametrize(
    "name", sorted(CASES.keys() - {"base64 in a dataclass", "Any field", "set of twins"})
)
def test_the_json_is_what_pydantic_writes(name):
    annotation, value = CASES[name]
    assert PLAIN.pack(value, "x").json == pydantic_core.to_json(value).decode()
    written = pydantic.TypeAdapter(annotation).dump_json(value, by_alias=True)
    assert Codec(annotation).pack(value, "x").json == written.decode()


class Summer(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1 + (3 < moment.month < 11))

    def dst(self, moment):
        return None


class Hidden(BaseModel):
    id: UUID = Field(default_factory=uuid4, exclude=True)


class Rounded(BaseModel):
    value: Annotated[float, PlainSerializer(lambda value: round(value, 1))]


@pytest.mark.parametrize("send", [as_input, as_output, by_name])
@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (Holder, Holder(account=BankAccount(id=1)), "x.account: this BankAccount would arrive as"),
        (
            list[payloads.Session],
            [payloads.session_with_token()],
            "x[0]._token: a private attribute of Session",
        ),
        (payloads.Sparse, payloads.Sparse(count=0), "x.count: Sparse would not read it back"),
        (Hidden, Hidden(), "x.id: Hidden would not read it back"),
        (Rounded, Rounded(value=1.26), "x.value: Rounded would not read it back"),
        (Loose, Loose(meta=[Declined("x")]), "x.meta[0]: this Declined would arrive as plain JSON"),
        (dict[str, datetime], {"at": datetime(2030, 1, 1, tzinfo=Summer())}, "x.at: its time zone would"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_kept_is_refused_by_its_path(send, annotation, value, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        send(annotation, value)
    if send is not by_name:
        with pytest.raises(InvalidRequest, match=re.escape(message)):
            (Codec(annotation).pack if send is as_output else Codec(annotation).pack_input)(value, "x")
    # A reader with no annotation expects plain JSON, so for that reader the same value is not refused.
    assert by_name(Any, value) == pydantic_core.to_jsonable_python(value)


def test_a_subclass_keeps_its_fields_as_an_input_and_does_not_leak_them_as_an_output():
    account = BankAccount(id=1, iban="DE")
    assert picture(as_input(Account, account)) == picture(account)
    assert picture(by_name(Account | Money, account)) == picture(account)
    with pytest.raises(InvalidRequest, match="without its field 'iban'; name BankAccount in the annotation"):
        Codec(Account).pack(account, "x")
    with pytest.raises(InvalidRequest, match="BankAccount"):
        Codec(BaseModel).pack(account, "x")


@pytest.mark.parametrize("send", [as_input, as_output])
def test_an_annotation_that_changes_a_bare_value_at_each_hop_is_refused(send):
    with pytest.raises(InvalidRequest, match=r"x\[0\]: the annotation's validator"):
        send(list[Cents], [5])


class Guarded(BaseModel):
    id: int
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


@dataclass(eq=False)
class Measure:
    value: float
    days: list[date] = field(default_factory=list)

    def __post_init__(self):
        assert self.value > 0


class Form(BaseModel):
    cents: int


class InUtc(BaseModel):
    at: Annotated[datetime, AfterValidator(lambda at: at.astimezone(UTC))]


@pytest.mark.parametrize("send", [as_input, by_name])
def test_conversions_that_an_annotation_asks_for_are_made_once(send):
    assert picture(send(float, 1)) == picture(1.0)
    assert send(Money, {"cents": 5}).cents == 500
    assert send(Money, Form(cents=5)).cents == 500
    assert send(Bill, {"cents": 100}).cents == 150
    assert send(Annotated[str, AfterValidator(str.lower)], "ADA") == "ada"
    assert send(list[int], (1, 2)) == [1, 2]
    assert send(Guarded, Guarded(id=1)).id == 1
    assert vars(send(Measure, Measure(1, ("2030-01-01",)))) == {"value": 1.0, "days": [date(2030, 1, 1)]}
    assert send(InUtc, {"at": MORNING}).at.tzinfo is UTC
    assert picture(send(Change, {"At": MORNING})) == picture(Change(At=MORNING))
    assert send(pydantic.create_model("Cart", bill=Bill), {"bill": Bill(1)}).bill == Bill(1)
    assert send(Approved | Money, {"by": "x"}) == Approved("x")


@pytest.mark.parametrize("send", [as_input, as_output, by_name])
@pytest.mark.parametrize("annotation", [Any, dict, dict[str, Any]])
def test_a_reader_that_names_no_types_gets_plain_json(send, annotation):
    value = {"at": MORNING, "pair": (1, 2), "bill": Bill(1)}
    assert send(annotation, value) == {
        "at": "2030-03-30T09:00:00+01:00",
        "pair": [1, 2],
        "bill": {"cents": 51},
    }


def test_an_output_keeps_its_types_for_a_reader_with_another_annotation():
    assert read(Approved | Declined, Codec(Declined).pack(Declined("x"), "x")) == Declined("x")
    assert read(dict[str, Bill], Codec(dict).pack({"a": Bill(1)}, "x")) == {"a": Bill(1)}


def test_a_dict_that_is_returned_stays_a_dict():
    assert as_output(Approved | dict[str, str], {"by": "x"}) == {"by": "x"}


def test_hints_do_not_follow_items_that_a_validator_moves():
    in_order, later = Annotated[list[datetime], AfterValidator(sorted)], datetime(2031, 1, 1, tzinfo=UTC)
    assert picture(by_name(in_order, [MORNING, later])) == picture([MORNING, later])
    with pytest.raises(InvalidRequest, match="a validator rearranges"):
        by_name(in_order, [later, MORNING])


def test_a_validator_is_never_misled_about_an_instance_in_a_dict():
    class Verdict(BaseModel):
        decision: Approved | Declined
        pays: bool = False

        def model_post_init(self, _context):
            self.pays = isinstance(self.decision, Approved)

    assert by_name(Verdict, {"decision": Approved("x")}).pays
    assert not by_name(Verdict, Verdict(decision=Declined("x"))).pays
    with pytest.raises(InvalidRequest, match=r"x\.decision: a validator around it would take it for another"):
        by_name(Verdict, {"decision": Declined("x")})
    with pytest.raises(
        InvalidRequest, match=r"x\.bills\[0\]: a validator around it would see its field 'cents'"
    ):
        by_name(payloads.Invoice, {"bills": [Bill(1)], "number": "7", "folder": "a"})


@pytest.mark.parametrize("send", [as_input, as_output, by_name])
def test_a_string_stays_a_string(send):
    assert send(Decimal | str, "007") == "007"
    assert send(dict[str, Decimal | str], {"a": "007"}) == {"a": "007"}


def test_a_serializer_is_used_for_inputs_as_for_outputs():
    @dataclass
    class Person:
        number: Sealed

    assert Codec(Sealed).pack_input("123", "x").json == '"enc:321"'
    assert Codec(Person).pack_input(Person("123"), "x").json == '{"number":"enc:321"}'
    assert as_input(Person, {"number": "123"}) == Person("123")
    assert as_input(pydantic.Base64Bytes, b"\xff") == b"\xff"


class Login(BaseModel):
    name: Annotated[str, AfterValidator(str.lower)]
    password: SecretStr | None = None
    score: float | None = None


@pytest.mark.parametrize("send", [as_input, as_output, by_name])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Login(name="a", password="hunter2"), "x.password: a SecretStr would be stored as stars"),
        (Login(name="a", score=float("nan")), "x.score: JSON has no NaN"),
        ({"name": "a", "password": SecretStr("hunter2")}, "x.password: a SecretStr would be stored as stars"),
    ],
)
def test_a_validator_elsewhere_excuses_nothing(send, value, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        send(Login, value)


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("annotation", "text", "path"),
    [
        (Approved | Declined, '{"by": "x"}', "x"),
        (payloads.Review, '{"decisions": {"a": [{"by": "x"}]}}', "x.decisions.a[0]"),
        (list[Approved] | list[Declined], '[{"by": "x"}]', "x"),
    ],
)
def test_json_that_fits_twins_equally_is_refused_except_in_a_history_of_the_first_release(
    annotation, text, path
):
    with pytest.raises(InvalidRequest, match=re.escape(f"{path}: it fits both Approved and Declined")):
        Codec(annotation).decode(text, "x")
    assert "Approved(by='x')" in repr(Codec(annotation).decode(text, "x", rules=1))


def test_json_that_fits_one_member_best_needs_no_hints():
    assert Codec(Cat | Dog).decode('{"kind": "dog"}', "x") == Dog(kind="dog")
    assert Codec(Account | BankAccount).decode('{"id": 1, "iban": "DE"}', "x") == BankAccount(id=1, iban="DE")
    in_order = Annotated[Approved | Declined, Field(union_mode="left_to_right")]
    assert Codec(in_order).decode('{"by": "x"}', "x") == Approved("x")


def test_twins_of_one_name_are_told_apart_by_their_modules():
    old, new = (pydantic.create_model("Event", __module__=module, id=int) for module in ("v1", "v2"))
    assert type(by_name(old | new, new(id=1))) is new


def test_the_order_of_a_union_counts_whichever_order_was_used_before():
    ctx = make_context(values={"count": "1"})
    assert [type(ctx.get("count", each)) for each in (float | int, int | float)] == [float, int]


def test_get_gives_no_wrong_member_of_a_union():
    ctx = make_context(values={"decision": {"by": "x"}, "amount": "1.5", "day": "soon"})
    with pytest.raises(InvalidRequest, match=r"values\['decision'\]: it fits both Approved and Declined"):
        ctx.get("decision", Approved | Declined)
    with pytest.raises(InvalidRequest, match="it fits both Decimal and str"):
        ctx.get("amount", Decimal | str)
    assert (ctx.get("decision", Declined | Money), ctx.get("day", date | str)) == (Declined("x"), "soon")

    ctx.values["decision"] = Declined("y")
    assert ctx.get("decision", Approved | Declined) == Declined("y")


@pytest.mark.parametrize("name", CASES)
def test_get_gives_the_value_that_was_written_also_after_it_was_copied_as_plain_json(name):
    annotation, value = CASES[name]
    ctx = make_context(values={"key": value})
    ctx.values["copy"] = {"inner": ctx.values["key"]}
    assert picture(ctx.get("key", annotation)) == picture(value)
    assert picture(ctx.get("copy", dict[str, annotation])["inner"]) == picture(value)


def test_the_rest_of_a_context_value_keeps_its_hints_when_a_part_is_edited():
    ctx = make_context(values={"paid": [Money(cents=1), Money(cents=2)], "change": Change(At=MORNING)})
    ctx.values["paid"].reverse()
    ctx.values["paid"] = [{"cents": 4}, *ctx.values["paid"], Money(cents=3)]
    assert [each.cents for each in ctx.get("paid", list[Money])] == [400, 200, 100, 300]

    ctx.values["change"]["name"] = "Ada"
    assert picture(ctx.get("change", Change)) == picture(Change(name="Ada", At=MORNING))


def test_hints_hold_no_values_and_no_keys():
    value = Loose(meta={"hunter2": (payloads.Wine.RED, Decimal("77.7"))}, hunter3=date(2031, 1, 1))
    assert not re.search("hunter|red|77|2031", PLAIN.pack([value, payloads.session_with_token()], "x").hints)


def test_plain_values_have_no_hints_and_many_like_values_have_few():
    assert Codec(dict[str, list[int | str]]).pack({"a": [1, "b"]}, "x").hints == ""
    few, many = (len(PLAIN.pack([Change(At=MORNING)] * count, "x").hints) for count in (10, 1000))
    assert many == few + 2


def test_hints_build_no_class_that_the_annotation_does_not_allow():
    text, hints = PLAIN.pack(Declined("x"), "x")
    foreign = hints.replace("tests.support.payloads.Declined", "this.Declined")
    assert Codec(Approved).decode(text, "x", foreign) == Approved("x")
    assert "this" not in sys.modules

    text, hints = PLAIN.pack(BankAccount(id=1), "x")
    with pytest.raises(InvalidRequest, match="since the reader lacks that class"):
        Codec(Account).decode(text, "x", hints.replace("BankAccount", "Holder"))


@pytest.mark.parametrize(
    "shapes",
    [
        [{"kind": "list", "items": [[1, 1]]}],
        [{"kind": "list", "items": [[0, -1]]}],
        [{"kind": 3}],
        [{"kind": "datetime", "zone": "../Nowhere"}],
    ],
)
def test_damaged_hints_are_refused_and_those_of_another_sdk_are_ignored(shapes):
    codec, text = Codec(datetime), '"2030-01-01T00:00:00Z"'
    with pytest.raises(InvalidRequest, match="x: "):
        codec.decode(text, "x", "py1" + json.dumps(shapes))
    assert codec.decode(text, "x", "go1" + json.dumps(shapes)) == datetime(2030, 1, 1, tzinfo=UTC)


def test_only_a_factory_that_may_vary_counts_as_a_default_factory():
    @dataclass
    class Ticket:
        id: UUID = field(default_factory=uuid4)

    assert [Codec(each).has_default_factories for each in (list[Ticket | None], Hidden, Guarded)] == [
        True
    ] * 3
    assert [Codec(each).has_default_factories for each in (Any, int, Measure, Change)] == [False] * 4
