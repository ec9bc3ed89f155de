"""Tells apart different functions that two services, or two releases of one, give the same handler's name."""

import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType
from typing import Any

from perdure._shared import limits, step_identity
from perdure._util import callables

_DIGEST_LENGTH = 8


class Origin:
    """Where a handler's function comes from. The copies that `Handler.options` makes share one instance."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = callables.innermost(fn)
        # Whether a worker in this process serves the function. If none does, it may only stand for another service's.
        self.is_served = False

    @cached_property
    def function(self) -> str:
        name = f"{getattr(self._fn, '__module__', '')}.{getattr(self._fn, '__qualname__', type(self._fn).__name__)}"
        return ascii(name)[1:-1][: limits.NAME_LENGTH]

    @cached_property
    def digest(self) -> str:
        """A digest of the function's code, of the rest of its file, and of the plain values in its closure."""
        code: CodeType | None = getattr(self._fn, "__code__", None)
        if code is None:
            return digest_of([self.function])

        values = list(code.co_consts)
        for cell in getattr(self._fn, "__closure__", None) or ():
            with suppress(ValueError):
                values.append(cell.cell_contents)
        plain = [each for each in values if isinstance(each, str | float | bool)]
        return digest_of(
            [code.co_qualname, code.co_firstlineno, code.co_code, plain, _checksum(code.co_filename)]
        )


def digest_of(parts: Iterable[object]) -> str:
    return step_identity.digest(ascii(list(parts)))[:_DIGEST_LENGTH]


@cache
def _checksum(path: str) -> int:
    try:
        return zlib.crc32(Path(path).read_bytes())
    except OSError:
        return 0
