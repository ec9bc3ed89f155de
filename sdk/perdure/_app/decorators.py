"""The decorators of handlers, transactions and workflows. Their overloads carry a function's types to its callers."""

from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from perdure._context.context import Context
from perdure._database.handler import TransactionHandler
from perdure._definitions.handler import Handler
from perdure._definitions.stage_options import AttemptOptions, TimeoutAndRetry

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session

Db = TypeVar("Db", bound="Connection | Session")

AsyncDb = TypeVar("AsyncDb", bound="AsyncConnection | AsyncSession")

In = TypeVar("In")

Out = TypeVar("Out")

Async = Coroutine[Any, Any, Out]

# Adds a handler to the app.
Register = Callable[[Handler[Any, Any]], None]


class HandlerDecorator:
    """Registers a function as a handler: `@app.handler`, or `@app.handler(...)` with options.

    The function may be async, or plain, in which case it runs on a thread. It takes an input, a `Context`, both or
    neither.

    - `name` is what stages call the handler. The default is the function's name.
    - `timeout`, `progress_timeout`, `retry`, `poll` and `queue` are the defaults for its stages. See `Stage`.
    - `slots` is the most attempts of this handler that one worker runs at once.
    - `process=True` runs a plain function in a child process. `slots` is then the number of CPUs by default.
    """

    def __init__(self, register: Register, options: dict[str, Any]) -> None:
        self._register = register
        self._options = options

    @overload
    def __call__(
        self, fn: Callable[[], Async[Out]] | Callable[[Context], Async[Out]], /
    ) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, Context], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, In], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[], Out] | Callable[[Context], Out], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, Context], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, In], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(
        self,
        *,
        name: str | None = None,
        slots: int | None = None,
        process: bool = False,
        **options: Unpack[AttemptOptions],
    ) -> "HandlerDecorator": ...
    def __call__(self, *functions: Any, **options: Any) -> Any:
        if not functions:
            return HandlerDecorator(self._register, self._options | options)

        handler: Handler[Any, Any] = Handler(functions[0], **self._options, **options)
        self._register(handler)
        return handler


class TransactionDecorator:
    """Registers a function as a transaction handler. `App.transaction` returns one."""

    def __init__(self, register: Register, engine: object, options: dict[str, Any]) -> None:
        self._register = register
        self._engine = engine
        self._options = options

    @overload
    def __call__(self, fn: Callable[[AsyncDb], Async[Out]], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[AsyncDb, Context], Async[Out]], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, AsyncDb], Async[Out]], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, AsyncDb], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[AsyncDb, In], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, AsyncDb, Context], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, Context, AsyncDb], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, In, AsyncDb], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[AsyncDb, In, Context], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[AsyncDb, Context, In], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, AsyncDb, In], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Db], Out], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Db, Context], Out], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, Db], Out], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, Db], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Db, In], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, Db, Context], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[In, Context, Db], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, In, Db], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Db, In, Context], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Db, Context, In], Out], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Context, Db, In], Out], /) -> Handler[In, Out]: ...
    def __call__(self, fn: Any, /) -> Any:
        handler = TransactionHandler(fn, self._engine, **self._options)
        self._register(handler)
        return handler


class WorkflowDecorator:
    """Registers an async function as a workflow: `@app.workflow`, or `@app.workflow(...)` with options.

    A workflow's code is replayed after a crash, so it must do all its I/O through the handlers that it awaits.

    - `name` is what stages call the workflow. The default is the function's name.
    - `version` lets several workflows have one name. A new run takes the highest, and an open run stays on its own.
    - `on_error="stall"` makes an exception that is not a `Failure` stall the workflow until a fix is deployed.
    - `timeout` limits the whole workflow. When it passes, the code is cancelled and the workflow then fails.
    - `retry` makes a failed workflow go on from the failure, or start afresh if it has compensated.
    - `retired_patches` lists the ids of `workflow.patched` calls that were removed from the code, because their new
      path has become the only one.
    """

    def __init__(self, register: Register, options: dict[str, Any]) -> None:
        self._register = register
        self._options = options

    @overload
    def __call__(self, fn: Callable[[In], Async[Out]], /) -> Handler[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[], Async[Out]], /) -> Handler[Any, Out]: ...
    @overload
    def __call__(
        self,
        *,
        name: str | None = None,
        version: int = 1,
        on_error: Literal["fail", "stall"] = "fail",
        retired_patches: Iterable[str] = (),
        **options: Unpack[TimeoutAndRetry],
    ) -> "WorkflowDecorator": ...
    def __call__(self, *functions: Any, **options: Any) -> Any:
        if not functions:
            return WorkflowDecorator(self._register, self._options | options)
        return HandlerDecorator(self._register, {**self._options, **options, "is_workflow": True})(*functions)
