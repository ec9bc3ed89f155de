"""Describes to a child process the handlers that it serves, with their middleware and lifespans."""

import pickle
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from perdure._app.app import App, Middleware
from perdure._database.handler import TransactionHandler
from perdure._definitions.handler import Handler
from perdure._shared.errors import InvalidRequest
from perdure._worker.processes.references import Unreachable, reference_to
from perdure._worker.served_app import ServedHandler


class _MiddlewarePlan(NamedTuple):
    """`reference` leads either to the middleware itself, or to the app that has it at `position`."""

    reference: bytes
    position: int
    name: str


class _HandlerPlan(NamedTuple):
    fn: bytes
    middleware: list[_MiddlewarePlan]
    # The position in `Plan.lifespans` of the lifespan that gives the handler its state.
    lifespan: int | None


class LoadedPlan(NamedTuple):
    handlers: dict[str, tuple[ServedHandler, int | None]]
    apps: list[App]

    async def open(self, stack: AsyncExitStack) -> dict[str, ServedHandler]:
        """Enter each lifespan once, outermost first, and return the handlers by name."""
        states: dict[int | None, Any] = {}
        for position, app in enumerate(self.apps):
            if (lifespan := app._open_lifespan()) is not None:
                states[position] = await stack.enter_async_context(lifespan)
        return {name: replace(served, state=states.get(at)) for name, (served, at) in self.handlers.items()}


class Plan(NamedTuple):
    handlers: dict[str, _HandlerPlan]
    # Each leads either to a lifespan, or to the app that has it.
    lifespans: list[bytes]

    @classmethod
    def of(cls, app: App) -> "Plan":
        """Raise `InvalidRequest` if a child process could not reach something that it needs."""
        plan, positions = cls({}, []), dict[App, int]()
        for path in app._inclusion_paths():
            for (name, _), handler in path[-1]._handlers.items():
                if handler.process and name not in plan.handlers:
                    plan.handlers[name] = plan._describe(handler, path, positions)
        return plan

    def load(self) -> "LoadedPlan":
        """In the child, import everything that the plan refers to."""
        handlers = {}
        for name, each in self.handlers.items():
            loaded = pickle.loads(each.fn)
            handler = (
                loaded if isinstance(loaded, TransactionHandler) else Handler[Any, Any](loaded, name=name)
            )
            handler._read_annotations()
            served = ServedHandler(handler, list(map(_load_middleware, each.middleware)), None)
            handlers[name] = served, each.lifespan
        found = map(pickle.loads, self.lifespans)
        return LoadedPlan(handlers, [each if isinstance(each, App) else App(lifespan=each) for each in found])

    def _describe(
        self, handler: Handler[Any, Any], path: Sequence[App], positions: dict[App, int]
    ) -> _HandlerPlan:
        what = "its function"
        try:
            # An engine can't be pickled, so the child uses the one that its own import gives the handler.
            fn = reference_to(handler if isinstance(handler, TransactionHandler) else handler.fn)
            middleware, lifespan = [], None
            for owner in path:
                what = "its middleware"
                for position, each in enumerate(owner._middleware):
                    middleware.append(
                        _MiddlewarePlan(_first_reachable(each.fn, owner), position, _name_of(each))
                    )

                what = "its app's lifespan"
                if owner._lifespan is not None:
                    if owner not in positions:
                        positions[owner] = len(self.lifespans)
                        self.lifespans.append(_first_reachable(owner, owner._lifespan))
                    lifespan = positions[owner]
        except Unreachable as reason:
            raise InvalidRequest(
                f"handler {handler.name!r} has process=True, but a child process can't reach {what}: {reason}. "
                "Define it at the top level of a module or a script"
            ) from None
        return _HandlerPlan(fn, middleware, lifespan)


def _first_reachable(first: object, second: object) -> bytes:
    """Refer to one of a function and its app. If neither can be reached, the error is about the function."""
    for value in (first, second):
        with suppress(Unreachable):
            return reference_to(value)
    return reference_to(second if isinstance(first, App) else first)


def _name_of(middleware: Middleware) -> str:
    return str(getattr(middleware.fn, "__qualname__", type(middleware.fn).__qualname__))


def _load_middleware(part: _MiddlewarePlan) -> Middleware:
    found = pickle.loads(part.reference)
    if not isinstance(found, App):
        holder = App()
        holder.middleware(found)
        return holder._middleware[0]
    if part.position >= len(found._middleware) or _name_of(found._middleware[part.position]) != part.name:
        raise Unreachable(
            f"importing the app does not add its middleware {part.name!r}; define it at the top level"
        )
    return found._middleware[part.position]
