"""Prepares an app for a worker: enters its lifespans, and pairs each handler with its middleware and state."""

import copy
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from perdure._app.app import App, Middleware
from perdure._definitions.handler import Handler
from perdure._workflow.self_check import check_this_python
from perdure.v1 import worker_service_pb2 as wire


@dataclass(frozen=True)
class ServedHandler:
    """A handler, with the middleware and `ctx.state` that it gets from its own app and from the enclosing apps."""

    handler: Handler[Any, Any]
    middleware: Sequence[Middleware]
    state: Any

    @property
    def offer(self) -> wire.HandlerOffer:
        offer = copy.copy(self.handler._offer)
        offer.function, offer.origin = self.handler._origin.function, self.handler._origin.digest
        offer.input_only = not self.middleware and not self.handler._signature.takes_context
        return offer


async def open_app(app: App, stack: AsyncExitStack) -> dict[str, ServedHandler]:
    """Enter each app's lifespan once, outermost first, and return the handlers by name, in their highest versions."""
    highest = app.handlers
    for handler in app._every_version().values():
        handler._origin.is_served = True
        # An annotation that can't be used should stop the worker now, not fail a stage later.
        handler._read_annotations()
    if any(handler._offer.workflow for handler in highest.values()):
        check_this_python()

    states: dict[App, Any] = {}
    served: dict[str, ServedHandler] = {}
    for path in app._inclusion_paths():
        member = path[-1]
        if member not in states:
            lifespan = member._open_lifespan()
            inherited = states[path[-2]] if len(path) > 1 else None
            states[member] = inherited if lifespan is None else await stack.enter_async_context(lifespan)
            stack.enter_context(member._being_served())

        middleware = [each for owner in path for each in owner._middleware]
        for handler in member._handlers.values():
            if handler is highest[handler.name]:
                served.setdefault(handler.name, ServedHandler(handler, middleware, states[member]))
    return served
