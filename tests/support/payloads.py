"""Values that plain JSON would change, and `picture`, which makes every such change visible to a comparison."""

import dataclasses
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
)
from typing_extensions import TypedDict

BERLIN = ZoneInfo("Europe/Berlin")
MORNING = datetime(2030, 3, 30, 9, tzinfo=BERLIN)
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, tzinfo=BERLIN, fold=1)

T = TypeVar("T")
Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]
Sealed = Annotated[
    str,
    BeforeValidator(lambda text: text[4:][::-1] if text.startswith("enc:") else text),
    PlainSerializer(lambda text: "enc:" + text[::-1], when_used="json"),
]


def picture(value):
    """Describe a value so that two descriptions are equal only if the values' types, set fields, private attributes,
    time zones and folds are equal too.
    """
    if isinstance(value, BaseModel):
        parts = {**vars(value), **(value.model_extra or {}), **(value.__pydantic_private__ or {})}
        return type(value), picture(parts), sorted(value.model_fields_set)
    if dataclasses.is_dataclass(value):
        return type(value), picture(vars(value))
    if isinstance(value, dict):
        return dict, sorted(((picture(key), picture(item)) for key, item in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(picture, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return type(value), [picture(each) for each in value]
    if isinstance(value, datetime | time):
        return value.isoformat(), getattr(value.tzinfo, "key", None), value.fold
    return type(value), repr(value)


@dataclass(frozen=True)
class Approved:
    by: str


@dataclass(frozen=True)
class Declined:
    by: str


class Review(BaseModel):
    decisions: dict[str, list[Approved | Declined]]


class Change(BaseModel):
    name: str | None = None
    email: str | None = None
    at: datetime | None = Field(None, alias="At")


class Money(BaseModel):
    cents: Cents


@dataclass
class Bill:
    cents: int

    def __post_init__(self):
        self.cents += 50


@dataclass
class Counted:
    id: int
    total: int = field(default=0, init=False)


class Invoice(BaseModel):
    bills: list[Bill]
    number: Sealed
    folder: Path

    @pydantic.model_validator(mode="after")
    def file_it(self):
        self.folder /= "filed"
        self.bills.reverse()
        return self


class Account(BaseModel):
    id: int


class BankAccount(Account):
    iban: str = ""


class OwnAccount(Account):
    pass


class Holder(BaseModel):
    account: Account


class OpenHolder(BaseModel):
    account: pydantic.SerializeAsAny[Account]


class Session(BaseModel):
    id: int
    _token: str = PrivateAttr("")


def session_with_token():
    session = Session(id=1)
    session._token = "hunter2"
    return session


class Sparse(BaseModel):
    count: int = Field(5, exclude_if=lambda count: count == 0)
    note: str | None = Field(None, exclude_if=lambda note: note is None)


class Loose(BaseModel, extra="allow"):
    meta: Any = None


class Picture(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    data: bytes


@dataclass
class Attachment:
    data: pydantic.Base64Bytes


class Ratio(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")
    value: float


class Limit(BaseModel):
    value: Decimal = Field(allow_inf_nan=True)


class Point:
    """A class with no JSON form and no `__eq__`."""

    def __init__(self, x):
        self.x = x

    def __repr__(self):
        return f"Point({self.x})"


class Drawing(BaseModel, arbitrary_types_allowed=True):
    point: Annotated[
        Point,
        pydantic.PlainValidator(lambda given: given if isinstance(given, Point) else Point(given)),
        PlainSerializer(lambda point: point.x),
    ]


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Box(Generic[T]):
    content: T


class Times(pydantic.RootModel[list[datetime]]):
    pass


class Tree(BaseModel):
    children: "list[Tree | Twig]" = []


class Twig(BaseModel):
    children: "list[Tree | Twig]" = []


class Strict(BaseModel, strict=True):
    when: tuple[date, Decimal] | list[str]


class Light(StrEnum):
    RED = "red"


class Wine(Enum):
    RED = "red"


class Size(NamedTuple):
    a: int
    b: int


class Spot(NamedTuple):
    a: int
    b: int


class Slot(TypedDict):
    at: datetime
    decision: Approved | Declined


def counted():
    value = Counted(1)
    value.total = 9
    return value


# Values that a careless codec would change without an error, by name. Each is an annotation, and a value that must
# arrive unchanged.
ROWS = {
    "twin": (Approved | Declined, Declined("risk")),
    "nested twins": (Review, Review(decisions={"a": [Declined("x"), Approved("y")]})),
    "unset fields": (Change, Change(name="Ada", At=MORNING)),
    "zone": (datetime, MORNING),
    "fold": (list[datetime], [REPEATED_HOUR, MORNING.astimezone(UTC), datetime(2030, 1, 1, fold=1)]),
    "validator": (Money, Money(cents=5)),
    "post_init": (Bill, Bill(100)),
    "init=False": (Counted, counted()),
    "subclass": (Account, OwnAccount(id=1)),
    "exclude_if": (Sparse, Sparse(note=None)),
    "Decimal or str": (list[Decimal | str], [Decimal("1.50"), "1.50"]),
    "Any field": (Loose, Loose(meta={"d": Decimal("1.10"), 3: (date(2030, 1, 1), {MORNING})}, more=b"x")),
    "base64": (Picture, Picture(data=b"\x89PNG\xff\x00")),
    "base64 in a dataclass": (Attachment, Attachment(b"\xff\x00")),
    "serializer": (Sealed, "123-45"),
}

RELATIVES = {
    "model validator": (Invoice, Invoice(bills=[Bill(1), Bill(2)], number="7", folder="a")),
    "subclass that is written whole": (OpenHolder, OpenHolder(account=BankAccount(id=1, iban="DE"))),
    "base or subclass": (list[Account | BankAccount], [BankAccount(id=1), Account(id=2)]),
    "default private attribute": (Session, Session(id=1)),
    "infinity as a string": (Ratio, Ratio(value=float("inf"))),
    "infinite Decimal": (Limit, Limit(value=Decimal("inf"))),
    "class with no JSON form": (Drawing, Drawing(point=Point(3))),
    "generic model": (Page[Approved] | Page[Declined], Page[Declined](items=[Declined("x")])),
    "generic model with no parameter": (Page, Page[Bill](items=[Bill(1)])),
    "generic dataclass": (Box[Approved] | Box[Declined], Box(Declined("x"))),
    "root model": (Times, Times([MORNING])),
    "recursive twins": (Tree, Tree(children=[Twig(children=[Tree(), Twig()])])),
    "strict model": (Strict, Strict(when=(date(2030, 1, 1), Decimal(1)))),
    "enums": (list[str | Light | Wine], [Wine.RED, Light.RED, "red"]),
    "enum in a literal": (Literal[Light.RED] | str, Light.RED),
    "named tuples": (Size | Spot, Spot(1, 2)),
    "TypedDict": (Slot, {"decision": Declined("x"), "at": MORNING}),
    "lists of twins": (list[Approved] | list[Declined], [Declined("x")]),
    "set of twins": (
        frozenset[Approved | Declined],
        frozenset({Approved("x"), Declined("x"), Declined("a")}),
    ),
    "sets of plain values": (set[int | UUID] | set[bool | datetime], {False}),
    "containers": (list[list[int] | tuple[int, ...] | set[int]], [{1}, (1,), [1]]),
    "keys": (dict[str | int | datetime, int], {1: 1, "2": 2, MORNING: 3}),
    "types that are strings in JSON": (
        list[str | Path | UUID],
        [Path("a"), UUID(int=5), "a"],
    ),
    "date or datetime": (list[date | datetime], [datetime(2030, 1, 1), date(2030, 1, 1)]),
}
