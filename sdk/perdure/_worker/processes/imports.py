"""Imports, in a child process, the modules that the worker has, including its main script."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from perdure._shared.errors import InvalidRequest

# The script runs under this name, so that its `if __name__ == "__main__":` block is skipped. `multiprocessing` uses
# the same name, so a handler can start processes of its own with it.
_SCRIPT = "__mp_main__"

_being_imported: list[str] = []


class Source(NamedTuple):
    """Where a module comes from."""

    name: str
    file: str
    package: str | None

    @classmethod
    def of(cls, name: str) -> "Source | None":
        """Return the source of a loaded module, or None if it has no file, as in a notebook."""
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        if not isinstance(file, str) or (name == "__main__" and not os.path.isfile(file)):
            return None
        return cls(name, os.path.abspath(file), getattr(module, "__package__", None))

    def load(self) -> ModuleType:
        with _importing(self.file):
            if self.name == "__main__":
                return self._load_script()
            try:
                return importlib.import_module(self.name)
            except ModuleNotFoundError as error:
                if not f"{self.name}.".startswith(f"{error.name}."):
                    raise
            # The worker loaded this module by its path, as pytest may.
            return self._run_file(self.name)

    def _load_script(self) -> ModuleType:
        if getattr(sys.modules["__main__"], "__file__", None) != self.file:
            _move_to_main(vars(self._run_file(_SCRIPT, "__main__")))
        return sys.modules["__main__"]

    def _run_file(self, name: str, *aliases: str) -> ModuleType:
        loader, module = SourceFileLoader(name, self.file), ModuleType(name)
        module.__file__, module.__package__ = self.file, self.package
        sys.modules.update(dict.fromkeys([name, *aliases], module))
        exec(loader.source_to_code(loader.get_data(self.file), self.file), vars(module))
        return module


def refuse_to_serve_during_import() -> None:
    """Raise `InvalidRequest` if a child process is importing a module. A worker there would start children forever."""
    if _being_imported:
        raise InvalidRequest(
            f"{_being_imported[-1]} starts a worker when it is imported; "
            'put that code under `if __name__ == "__main__":`'
        )


@contextmanager
def _importing(file: str) -> Iterator[None]:
    _being_imported.append(file)
    try:
        yield
    finally:
        _being_imported.pop()


def _move_to_main(names: Any) -> None:
    """Give the script's classes the module that they have in the worker, since errors are matched by that name."""
    for value in list(names.values()):
        if isinstance(value, type) and value.__module__ == _SCRIPT:
            value.__module__ = "__main__"
            _move_to_main(vars(value))
