"""For random annotations and values, a typed reader gets the same value, or the value is refused."""

import dataclasses
import itertools
from collections import Counter, deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Annotated, Any, NamedTuple, Union
from uuid import UUID

import pydantic
import pytest

from perdure import InvalidRequest
from perdure._payloads.codec import PLAIN, Codec
from tests.support.payloads import MORNING, REPEATED_HOUR, Light, Size, Spot, Wine, picture

TIMES = [MORNING, REPEATED_HOUR, datetime(2030, 1, 1), datetime(2030, 1, 1, tzinfo=UTC)]
SCALARS = {
    int: [0, 1, -7, 2**70],
    float: [0.0, 1.0, 0.1 + 0.2],
    bool: [True, False],
    str: ["", "1", "1.5", "red", "2030-01-01", "é"],
    bytes: [b"", b"1"],
    Decimal: [Decimal(1), Decimal("1.50")],
    datetime: [*TIMES, datetime(2030, 1, 1, tzinfo=timezone(timedelta(hours=-3)))],
    date: [date(2030, 1, 1)],
    time: [time(9), time(2, 30, fold=1)],
    timedelta: [timedelta(0), timedelta(days=-400, microseconds=1)],
    UUID: [UUID(int=5)],
    Path: [Path("red")],
    Light: [Light.RED],
    Wine: [Wine.RED],
    Size: [Size(1, 2)],
    Spot: [Spot(1, 2)],
}
NUMBERS = itertools.count()


class Kind(NamedTuple):
    annotation: Any
    make: Any


class Generator:
    def __init__(self, seed):
        self.random = Random(seed)

    def kind(self, depth, *, in_class=False):
        makers = [self.scalar]
        if depth:
            makers += [
                self.sequence,
                self.mapping,
                self.a_set,
                self.union,
                self.union,
                self.record,
                self.twins,
            ]
        if in_class and self.random.random() < 0.15:
            return Kind(Any, self.kind(min(depth, 1)).make)
        return self.random.choice(makers)(depth - 1)

    def several(self, kind):
        return [kind.make() for _ in range(self.random.randrange(4))]

    def scalar(self, _depth, among=tuple(SCALARS)):
        annotation = self.random.choice(among)
        return Kind(annotation, lambda: self.random.choice(SCALARS[annotation]))

    def sequence(self, depth):
        item, container = self.kind(depth), self.random.choice([list, list, tuple, deque])
        annotation = tuple[item.annotation, ...] if container is tuple else container[item.annotation]
        return Kind(annotation, lambda: container(self.several(item)))

    def a_set(self, _depth):
        item, container = self.one_of([self.scalar(0), self.scalar(0)]), self.random.choice([set, frozenset])
        return Kind(container[item.annotation], lambda: container(self.several(item)))

    def mapping(self, depth):
        key = self.one_of([self.scalar(0, [str, str, int, datetime, Decimal, Light]) for _ in range(2)])
        item = self.kind(depth)
        return Kind(
            dict[key.annotation, item.annotation], lambda: {each: item.make() for each in self.several(key)}
        )

    def one_of(self, kinds):
        annotation = Union[tuple(kind.annotation for kind in kinds)]  # noqa: UP007
        return Kind(annotation, lambda: self.random.choice(kinds).make())

    def union(self, depth):
        none = [Kind(None, lambda: None)] * self.random.randrange(2)
        return self.one_of([self.kind(depth), self.kind(depth), *none])

    def twins(self, depth):
        fields = self.fields(depth)
        return self.one_of([self.record(depth, fields), self.record(depth, fields)])

    def fields(self, depth):
        return {name: self.kind(depth, in_class=True) for name in "abc"[: self.random.randint(1, 3)]}

    def record(self, depth, fields=None):
        fields, name = fields or self.fields(depth), f"Class{next(NUMBERS)}"
        has_code = self.random.random() < 0.4
        return (self.model if self.random.random() < 0.6 else self.dataclass)(name, fields, has_code)

    def model(self, name, fields, has_code):
        declared = {key: (kind.annotation, ...) for key, kind in fields.items()}
        count = Annotated[int, pydantic.AfterValidator(lambda n: n * 100)] if has_code else int
        cls = pydantic.create_model(name, **declared, count=(count, 0))
        if self.random.random() < 0.1:
            annotation, cls = cls, pydantic.create_model(f"Sub{name}", __base__=cls, more=(int, 0))
        else:
            annotation = cls

        def make():
            given = {key: kind.make() for key, kind in fields.items()}
            # Skip validation, which would convert some members of a union to other members.
            return cls.model_construct(**given, **self.random.choice([{}, {"count": 0}, {"count": 300}]))

        return Kind(annotation, make)

    def dataclass(self, name, fields, has_code):
        def add_fee(instance):
            instance.count += 50

        declared = [*((key, kind.annotation) for key, kind in fields.items()), ("count", int, 0)]
        cls = dataclasses.make_dataclass(
            name, declared, namespace={"__post_init__": add_fee} if has_code else {}
        )
        return Kind(cls, lambda: cls(**{key: kind.make() for key, kind in fields.items()}))


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 2000), marks=pytest.mark.slow)], ids=str
)
def test_a_value_arrives_the_same_or_is_refused(seeds):
    outcomes = Counter()
    for seed in seeds:
        kind = Generator(seed).kind(3)
        codec = Codec(kind.annotation)
        for value, pack in itertools.product(
            [kind.make(), kind.make()], [codec.pack, codec.pack_input, PLAIN.pack]
        ):
            try:
                packed = pack(value, "x")
                # PLAIN does not know the annotation, so for it alone the refusal may come from the reader.
                if pack == PLAIN.pack:
                    codec.decode(packed.json, "x", packed.hints)
            except InvalidRequest:
                outcomes["refused"] += 1
            else:
                assert picture(codec.decode(packed.json, "x", packed.hints)) == picture(value), (seed, packed)
                outcomes["same"] += 1
    assert outcomes["same"] > 5 * outcomes["refused"] > 0
