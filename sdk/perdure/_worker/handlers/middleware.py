"""Calls a handler inside its middleware. Async functions run on the event loop, and plain ones on one thread."""

import inspect
from functools import partial
from typing import Any

from perdure._context.context import Context
from perdure._database.handler import TransactionHandler
from perdure._worker.handlers.thread_bridge import RunOnLoop, ThreadBridge
from perdure._worker.served_app import ServedHandler


class MiddlewareChain:
    """One call of a handler through its middleware.

    Layer 0 is the outermost middleware, and the last is the handler.
    """

    def __init__(self, served: ServedHandler, context: Context, bridge: ThreadBridge) -> None:
        self._handler = served.handler
        self._middleware = served.middleware
        self._context = context
        self._bridge = bridge

    async def from_loop(self, layer: int = 0) -> Any:
        if not self._is_async(layer):
            return await self._bridge.run_on_thread(partial(self._from_thread, layer))
        if layer < len(self._middleware):
            return await self._middleware[layer].fn(self._context, partial(self.from_loop, layer + 1))

        # Fetch the pages of `ctx.outputs` now, on a thread. Fetching them inside the handler would block the loop.
        if self._handler._signature.takes_context and self._context._task.next_page_token:
            await self._bridge.run_on_thread(lambda _: self._context._dependency_outputs().prefetch())
        return await self._call_handler()

    def _from_thread(self, layer: int, run_on_loop: RunOnLoop) -> Any:
        if self._is_async(layer):
            return run_on_loop(partial(self.from_loop, layer))
        if layer < len(self._middleware):
            return self._middleware[layer].fn(
                self._context, partial(self._from_thread, layer + 1, run_on_loop)
            )

        output = self._call_handler()
        # A decorator can make an async function look like a plain one.
        return run_on_loop(lambda: output) if inspect.iscoroutine(output) else output

    def _is_async(self, layer: int) -> bool:
        if layer < len(self._middleware):
            return self._middleware[layer].is_async
        return self._handler._signature.is_async

    def _call_handler(self) -> Any:
        if isinstance(self._handler, TransactionHandler):
            from perdure._worker.database import transaction

            return transaction.call(self._handler, self._context)

        task = self._context._task
        args, kwargs = self._handler._signature.bind(task.input_json, self._context, task.input_hints)
        return self._handler.fn(*args, **kwargs)
