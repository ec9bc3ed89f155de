"""A set of handlers, with the lifespan and middleware that surround them."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, Unpack

from perdure._app.decorators import HandlerDecorator, WorkflowDecorator
from perdure._app.redefinitions import DefinitionSite
from perdure._context.context import Context
from perdure._definitions.handler import Handler
from perdure._shared.errors import InvalidRequest
from perdure._util import callables

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent

    from perdure.agents import AgentOptions, DurableAgent


Out = TypeVar("Out")

Lifespan = AbstractAsyncContextManager[Any] | Callable[..., AbstractAsyncContextManager[Any]]
M = TypeVar("M", bound=Callable[[Context, Callable[[], Any]], Any])


class Middleware(NamedTuple):
    fn: Callable[[Context, Callable[[], Any]], Any]
    is_async: bool
    site: DefinitionSite


class App:
    """The handlers that a worker serves.

    `lifespan` is an async context manager, or a function that makes one from nothing or from the app. Each
    worker enters it once, and what it yields is `ctx.state`.
    """

    def __init__(self, *, lifespan: Lifespan | None = None) -> None:
        self._lifespan = lifespan
        self._handlers: dict[str, Handler[Any, Any]] = {}
        self._middleware: list[Middleware] = []
        self._included: list[App] = []
        self._sites: dict[str, DefinitionSite] = {}
        # There is one item for each worker that serves this app, or a copy of it.
        self._workers: list[None] = []

    @property
    def handler(self) -> HandlerDecorator:
        """The decorator that registers a function as a handler."""
        return HandlerDecorator(self._add, {})

    @property
    def workflow(self) -> WorkflowDecorator:
        """The decorator that registers an async function as a workflow."""
        return WorkflowDecorator(self._add, {})

    def agent(
        self, agent: "AbstractAgent[Any, Out]", **options: Unpack["AgentOptions"]
    ) -> "DurableAgent[Out]":
        """Register a Pydantic AI agent as a workflow, in which each model call and each tool call is a stage.

        It needs the `agents` extra.
        """
        from perdure.agents import DurableAgent

        durable = DurableAgent(agent, **options)
        for handler in (durable, durable._model, durable._tool):
            self._add(handler)
        return durable

    @property
    def handlers(self) -> dict[str, Handler[Any, Any]]:
        """Every handler and workflow by name, those of included apps too."""
        found: dict[str, Handler[Any, Any]] = {}
        for *_, app in self._inclusion_paths():
            for name, handler in app._handlers.items():
                if found.setdefault(name, handler) is not handler:
                    raise InvalidRequest(f"there is already a handler named {name!r}")
        return found

    def middleware(self, fn: M) -> M:
        """Wrap every attempt of a handler in `fn(ctx, call_next)`. The first one registered is the outermost.

        An async function runs on the worker's event loop, and returns `await call_next()`. A plain one runs
        on the attempt's thread, and returns `call_next()`, which blocks.
        """
        if not callable(fn):
            raise TypeError("middleware must be a function of (ctx, call_next)")

        added = Middleware(
            fn, any(map(inspect.iscoroutinefunction, callables.layers_of(fn))), DefinitionSite.of(fn)
        )
        # Lambdas, closures and objects can share a function's name without being the same middleware.
        has_own_name = inspect.isfunction(fn) and "<" not in fn.__qualname__
        for index, earlier in enumerate(self._middleware):
            if has_own_name and added.site.redefines(earlier.site):
                self._middleware[index] = added
                self._note_redefinition(f"middleware {added.site.function!r}")
                return fn
        self._middleware.append(added)
        return fn

    def include(self, other: "App") -> None:
        """Serve another app's handlers too, inside this app's middleware and then their own.

        They get their own app's state if it has a lifespan, and otherwise this app's.
        """
        if any(app is self for *_, app in other._inclusion_paths()):
            raise InvalidRequest("an app cannot include itself")

        mine = self.handlers
        for name, handler in other.handlers.items():
            if mine.get(name, handler) is not handler:
                raise InvalidRequest(f"there is already a handler named {name!r}")
        self._included.append(other)

    def _add(self, handler: Handler[Any, Any]) -> None:
        name, site = handler.name, DefinitionSite.of(handler.fn)
        if name in self._sites and site.redefines(self._sites[name]):
            self._note_redefinition(f"handler {name!r}")
        elif any(name in app._handlers for *_, app in self._inclusion_paths()):
            raise InvalidRequest(f"there is already a handler named {name!r}")
        self._handlers[name], self._sites[name] = handler, site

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
        """For this app and each that it includes: the chain of apps from here to there."""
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
