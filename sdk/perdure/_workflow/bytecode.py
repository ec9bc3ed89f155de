"""Caches the analysis of a function's bytecode, which would otherwise be repeated at every step."""

from collections.abc import Callable
from types import CodeType
from typing import TypeVar

T = TypeVar("T")

_MAX_CACHED = 10_000


def cached_for_code(analyse: Callable[[CodeType], T]) -> Callable[[CodeType], T]:
    """Cache `analyse` by the id of the code object, since hashing a code object is slow.

    The cache keeps a reference to each code object, so that its id is not reused.
    """
    cache: dict[int, tuple[CodeType, T]] = {}

    def cached(code: CodeType) -> T:
        if (known := cache.get(id(code))) is None:
            if len(cache) >= _MAX_CACHED:
                cache.clear()
            known = cache[id(code)] = (code, analyse(code))
        return known[1]

    return cached
