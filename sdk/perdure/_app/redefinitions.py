"""Tells a definition that is run again, as in a notebook's cell, from a different function with the same name."""

import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from perdure._util import callables


class DefinitionSite(NamedTuple):
    """A function's qualified name, and the top-level code that was running when the function was registered."""

    function: str
    module: str | None = None
    # A module keeps one code object while it runs, whereas each run of a notebook's cell has a new one.
    code: CodeType | None = None

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> "DefinitionSite":
        called = callables.innermost(fn)
        function = f"{getattr(called, '__module__', '')}.{getattr(called, '__qualname__', '')}"
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "<module>":
                return cls(function, frame.f_globals.get("__name__"), frame.f_code)
        return cls(function)

    def redefines(self, earlier: "DefinitionSite") -> bool:
        """Return whether this is the same function as `earlier`, defined by a later run of top-level code."""
        is_same_place = (self.function, self.module) == (earlier.function, earlier.module)
        return is_same_place and self.code is not earlier.code
