"""Tells apart different functions that two services, or two releases of one, give the same handler's name."""

import os
import sys
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from perdure._shared import limits, step_identity
from perdure._util import callables

_DIGEST_LENGTH = 8
_PLAIN = (str, int, float)
_LIBRARY = os.path.dirname(os.__file__)


class Origin:
    """Where a handler's function comes from. The copies that `Handler.options` makes share one instance."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._given, self._fn = fn, callables.innermost(fn)
        # Whether a worker in this process serves the function. If not, it may be a stub for another service's handler.
        self.is_served = False

    @cached_property
    def function(self) -> str:
        name = f"{getattr(self._fn, '__module__', '')}.{getattr(self._fn, '__qualname__', type(self._fn).__name__)}"
        return ascii(name)[1:-1][: limits.NAME_LENGTH]

    @cached_property
    def digest(self) -> str:
        """A digest of the function's name, followed by one of its code, its file and the values that it is bound to."""
        parts: list[object] = [_plain_values(layer) for layer in callables.layers_of(self._given)]
        if code := getattr(self._fn, "__code__", None):
            constants = [each for each in code.co_consts if isinstance(each, _PLAIN)]
            parts += [code.co_firstlineno, code.co_code, constants, _checksum(code.co_filename)]
        return _digest_of([self.function]) + _digest_of(parts)


def code_id(origins: Collection[Origin]) -> str:
    """Return a digest of these functions, and of the program's own modules that have been imported."""
    packages = {each.function.partition(".")[0] for each in origins}
    files = {
        file
        for name, module in sys.modules.copy().items()
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and (name.partition(".")[0] in packages or not (file.startswith(_LIBRARY) or "-packages" in file))
    }
    return _digest_of([*(each.digest for each in origins), *sorted(map(_checksum, files))])


def _plain_values(fn: Any) -> list[object]:
    """Return the strings and numbers in a function's closure, a partial's arguments or a method's instance."""
    values = list(getattr(getattr(fn, "__self__", fn), "__dict__", {}).values())
    if isinstance(fn, partial):
        values += [*fn.args, *fn.keywords.values()]
    for cell in getattr(fn, "__closure__", None) or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return [each for each in values if isinstance(each, _PLAIN)]


def _digest_of(parts: Iterable[object]) -> str:
    return step_identity.digest(ascii(list(parts)))[:_DIGEST_LENGTH]


@cache
def _checksum(path: str) -> int:
    try:
        return zlib.crc32(Path(path).read_bytes())
    except OSError:
        return 0
