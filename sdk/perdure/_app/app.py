"""`App`: a set of handlers, with the lifespan and the middleware that surround them."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Unpack, overload

from perdure._app.decorators import HandlerDecorator, TransactionDecorator, WorkflowDecorator
from perdure._app.redefinitions import DefinitionSite
from perdure._context.context import Context
from perdure._database.outbox import AsyncOutbox, Outbox
from perdure._definitions.arguments import Duration
from perdure._definitions.entity import EntityDefinition
from perdure._definitions.handler import Handler
from perdure._definitions.stage_options import AttemptOptions
from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._util import callables

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

    from perdure._database.outbox_table import OutboxTable
    from perdure.agents import AgentOptions, DurableAgent


Out = TypeVar("Out")
E = TypeVar("E")

NameAndVersion = tuple[str, int]
Lifespan = AbstractAsyncContextManager[Any] | Callable[..., AbstractAsyncContextManager[Any]]
M = TypeVar("M", bound=Callable[[Context, Callable[[], Any]], Any])


class Middleware(NamedTuple):
    fn: Callable[[Context, Callable[[], Any]], Any]
    is_async: bool
    site: DefinitionSite


class App:
    """A collection of handlers, workflows and entities, which a `Worker` serves.

    `lifespan` sets up what the handlers share, such as a connection pool. It is an async context manager, or a
    function that returns one and takes either no argument or the app. Each worker enters the lifespan once, and
    handlers find the value that it yields in `ctx.state`.
    """

    def __init__(self, *, lifespan: Lifespan | None = None) -> None:
        self._lifespan = lifespan
        self._handlers: dict[NameAndVersion, Handler[Any, Any]] = {}
        self._middleware: list[Middleware] = []
        self._included: list[App] = []
        self._outboxes: dict[tuple[object, str], OutboxTable] = {}
        self._sites: dict[NameAndVersion, DefinitionSite] = {}
        # Has one item for each running worker that serves this app. It is a list so that copies of the app share it.
        self._workers: list[None] = []

    @property
    def handler(self) -> HandlerDecorator:
        """The decorator that registers a function as a handler."""
        return HandlerDecorator(self._add, {})

    @property
    def workflow(self) -> WorkflowDecorator:
        """The decorator that registers an async function as a workflow."""
        return WorkflowDecorator(self._add, {})

    def transaction(
        self,
        engine: "Engine | AsyncEngine",
        *,
        name: str | None = None,
        slots: int | None = None,
        process: bool = False,
        keep: Duration = timedelta(days=7),
        create_tables: bool = True,
        **options: Unpack[AttemptOptions],
    ) -> TransactionDecorator:
        """Return a decorator that registers a handler whose writes to `engine`'s database happen exactly once.

        The function takes a SQLAlchemy `Connection` or `Session`, or their async forms, beside what any handler takes.
        Its writes commit together with its output when it returns, and a later attempt returns that output.

        - `keep` is how long the stored output outlasts its stage. Make it longer than the age of any backup of
          Perdure's database that you might restore.
        - `create_tables=False` leaves Perdure's tables to your migrations. See `define_tables`.

        The other options are those of `handler`.
        """
        if callable(engine):
            raise TypeError("a transaction needs an engine: write @app.transaction(engine)")
        given = {
            "name": name,
            "slots": slots,
            "process": process,
            "keep": keep,
            "create_tables": create_tables,
        }
        return TransactionDecorator(self._add, engine, {**given, **options})

    @overload
    def outbox(self, engine: "Engine", *, name: str = ..., create_tables: bool = ...) -> Outbox: ...
    @overload
    def outbox(self, engine: "AsyncEngine", *, name: str = ..., create_tables: bool = ...) -> AsyncOutbox: ...
    def outbox(self, engine: Any, *, name: str = "default", create_tables: bool = True) -> Any:
        """Return an outbox in `engine`'s database, which starts and signals runs when a transaction commits.

        This app's workers relay its rows to their server.

        - `name` keeps the rows apart from those of another application or server that uses the same database.
        - `create_tables=False` leaves Perdure's tables to your migrations. See `define_tables`.
        """
        from perdure._database.outbox_table import OutboxTable

        validation.check_name(name, "name")
        validation.check_count(len(name), limits.APP_NAME_LENGTH, "the characters of name")
        if (engine, name) not in self._outboxes:
            self._outboxes[engine, name] = OutboxTable(engine, name, create_tables)
            if self._workers:
                message = f"outbox {name!r} was made after a worker started, so that worker will not relay it"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

        table = self._outboxes[engine, name]
        return AsyncOutbox(table) if table.database.async_engine else Outbox(table)

    @overload
    def entity(self, cls: type[E], /) -> type[E]: ...
    @overload
    def entity(
        self, *, name: str | None = None, idle_ttl: Duration | None = None, retired_fields: Iterable[str] = ()
    ) -> Callable[[type[E]], type[E]]: ...
    def entity(self, *classes: Any, **options: Any) -> Any:
        """Register a pydantic model or a dataclass as an entity: `@app.entity`, or `@app.entity(...)` with options.

        The class's fields are the state that each key has. Its public async methods are workflow code, and are called
        through `client.entity` or `workflow.entity`.

        - `name` is what callers call the entity. The default is the name of the class.
        - `idle_ttl` deletes a key's state once it has had no call for that long.
        - `retired_fields` lists the fields that were removed, so that no new field is taken for one of them renamed.
          A field of a nested record is named by its path, as in `"items.note"`.
        """
        if not classes:
            return lambda cls: self.entity(cls, **options)
        self._add(EntityDefinition(classes[0], **options))
        return classes[0]

    def agent(
        self, agent: "AbstractAgent[Any, Out]", **options: Unpack["AgentOptions"]
    ) -> "DurableAgent[Out]":
        """Register a Pydantic AI agent as a workflow, in which each model call and each tool call is a stage.

        This needs the `agents` extra. `AgentOptions` describes the options.
        """
        from perdure.agents import DurableAgent

        durable = DurableAgent(agent, **options)
        for handler in (durable, durable._model, durable._tool):
            self._add(handler)
        return durable

    @property
    def handlers(self) -> dict[str, Handler[Any, Any]]:
        """Every handler and workflow by name, including those of included apps. A workflow has its highest version."""
        found: dict[str, Handler[Any, Any]] = {}
        for (name, version), handler in self._every_version().items():
            if name not in found or version > found[name].version:
                found[name] = handler
        return found

    def middleware(self, fn: M) -> M:
        """Wrap every attempt of a handler in `fn(ctx, call_next)`. The first one registered is outermost.

        An async `fn` runs on the worker's event loop, and returns `await call_next()`. A plain `fn` runs on the
        attempt's thread, and returns `call_next()`, which blocks.
        """
        if not callable(fn):
            raise TypeError("middleware must be a function of (ctx, call_next)")

        added = Middleware(
            fn, any(map(inspect.iscoroutinefunction, callables.layers_of(fn))), DefinitionSite.of(fn)
        )
        # Two lambdas, closures or callable objects can have the same name and still be different middleware, so they
        # never replace an earlier definition.
        has_own_name = inspect.isfunction(fn) and "<" not in fn.__qualname__
        for index, earlier in enumerate(self._middleware):
            if has_own_name and added.site.redefines(earlier.site):
                self._middleware[index] = added
                self._note_redefinition(f"middleware {added.site.function!r}")
                return fn
        self._middleware.append(added)
        return fn

    def include(self, other: "App") -> None:
        """Serve the handlers of `other` too, inside this app's middleware and then inside their own.

        Their `ctx.state` comes from the lifespan of `other` if it has one, and otherwise from this app's.
        """
        if any(app is self for *_, app in other._inclusion_paths()):
            raise InvalidRequest("an app cannot include itself")

        _by_name_and_version([*self._every_version().values(), *other._every_version().values()])
        self._included.append(other)

    def _add(self, handler: Handler[Any, Any]) -> None:
        """Register a handler. A name may be used again by another version, or a new definition of the same function."""
        key, site = (handler.name, handler.version), DefinitionSite.of(handler.fn)
        if key in self._sites and site.redefines(self._sites[key]):
            self._note_redefinition(f"handler {handler.name!r}")
        else:
            for *_, app in self._inclusion_paths():
                for (name, _version), earlier in app._handlers.items():
                    if name == handler.name:
                        _refuse_clash(earlier, handler)
        self._handlers[key], self._sites[key] = handler, site

    def _every_version(self) -> dict[NameAndVersion, Handler[Any, Any]]:
        return _by_name_and_version(
            handler for *_, app in self._inclusion_paths() for handler in app._handlers.values()
        )

    def _every_outbox(self) -> list["OutboxTable"]:
        tables = {key: each for *_, app in self._inclusion_paths() for key, each in app._outboxes.items()}
        return list(tables.values())

    def _note_redefinition(self, what: str) -> None:
        if self._workers:
            message = f"{what} was defined again, but a running worker keeps the old one; restart the worker"
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    @contextmanager
    def _being_served(self) -> Iterator[None]:
        self._workers.append(None)
        try:
            yield
        finally:
            self._workers.pop()

    def _inclusion_paths(self) -> Iterator[tuple["App", ...]]:
        """Yield, for this app and each app that it includes at any depth, the chain of apps from this one to it."""
        yield (self,)
        for included in self._included:
            for path in included._inclusion_paths():
                yield (self, *path)

    def _open_lifespan(self) -> AbstractAsyncContextManager[Any] | None:
        lifespan = self._lifespan
        if lifespan is None or isinstance(lifespan, AbstractAsyncContextManager):
            return lifespan

        parameters = inspect.signature(lifespan).parameters.values()
        wants_app = any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        return lifespan(self) if wants_app else lifespan()


def _by_name_and_version(handlers: Iterable[Handler[Any, Any]]) -> dict[NameAndVersion, Handler[Any, Any]]:
    by_name: dict[str, list[Handler[Any, Any]]] = {}
    for handler in dict.fromkeys(handlers):
        for earlier in (namesakes := by_name.setdefault(handler.name, [])):
            _refuse_clash(earlier, handler)
        namesakes.append(handler)
    return {(name, each.version): each for name, namesakes in by_name.items() for each in namesakes}


def _refuse_clash(earlier: Handler[Any, Any], handler: Handler[Any, Any]) -> None:
    """Raise `InvalidRequest` unless two handlers with one name are different versions of a workflow."""
    message = f"there is already a handler named {handler.name!r}"
    if not (earlier._offer.workflow and handler._offer.workflow):
        raise InvalidRequest(message)
    if earlier.version == handler.version:
        raise InvalidRequest(f"{message} with version {handler.version}; give this workflow another version")
