"""`TransactionHandler`: a handler whose writes and output commit together in the application's database."""

from collections.abc import Callable
from functools import partial
from typing import Any

from perdure._database import parameter
from perdure._definitions.arguments import Duration, seconds
from perdure._definitions.handler import Handler
from perdure._shared import validation
from perdure._util import callables


class TransactionHandler(Handler[Any, Any]):
    """Its signature is that of its function without the database's parameter, so callers see a plain handler."""

    def __init__(
        self,
        fn: Callable[..., Any],
        engine: Any,
        *,
        name: str | None,
        keep: Duration,
        create_tables: bool,
        **options: Any,
    ) -> None:
        from perdure._database import tables
        from perdure._database.database import Database

        self.database = Database(engine, [tables.markers, tables.fences], create_tables)
        self.keep_seconds = seconds(keep, "keep")
        validation.check_seconds(self.keep_seconds, "keep")

        name = getattr(fn, "__name__", None) if name is None else name
        self.parameter = self._only_parameter(fn, name)
        without_database = fn if callables.needs_an_instance(fn) else self._without_database(fn)
        super().__init__(without_database, name=name, **options)
        self.fn, self.__doc__ = fn, fn.__doc__

    def _with_function(self, fn: Callable[..., Any]) -> Handler[Any, Any]:
        """A replacement that takes no connection or session is a plain handler, and never touches the database."""
        if not parameter.find(fn):
            plain = Handler[Any, Any].__new__(Handler)
            vars(plain).update(vars(self))
            return plain._with_function(fn)

        found = self._only_parameter(fn, self.name)
        changed = super()._with_function(partial(fn, **{found.name: None}))
        vars(changed).update(fn=fn, parameter=found)
        return changed

    def _without_database(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return partial(fn, **{self.parameter.name: None})

    def _only_parameter(self, fn: Callable[..., Any], name: str | None) -> parameter.DatabaseParameter:
        is_async = self.database.async_engine is not None
        engine, kind, classes = (
            ("an async", "an async def", "AsyncConnection or AsyncSession")
            if is_async
            else ("a sync", "a plain def", "Connection or Session")
        )
        found = parameter.find(fn)
        if len(found) != 1 or found[0].is_async != is_async or callables.is_async(fn) != is_async:
            raise TypeError(
                f"transaction {name!r} has {engine} engine, so it must be {kind} "
                f"with one parameter that is annotated as SQLAlchemy's {classes}"
            )
        return found[0]
