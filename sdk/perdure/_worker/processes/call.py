"""Runs one attempt in a child process, and serves that child's use of the `Context` meanwhile."""

import threading
from typing import Any

from perdure._context.context import Context
from perdure._rpc.transport import Connection
from perdure._util import tracing
from perdure._worker.outcomes import DescribedError
from perdure._worker.processes.channel import Answer, Call, Cancel, Ended, Note, Question
from perdure._worker.processes.kept_process import describe_exit
from perdure._worker.processes.pool import ProcessDied, ProcessPool
from perdure.v1.pipeline_pb2 import Stage
from perdure.v1.web_service_pb2 import SignUrlRequest
from perdure.v1.worker_service_pb2 import Result

# Once the token has fired, the handler has this long to clean up before its process is killed.
_GRACE_SECONDS = 0.5
# These public attributes of a `Context` are not sent to the child, which makes its own.
_OWN_ATTRIBUTES = ("cancellation", "state", "log")


def call_in_process(pool: ProcessPool, connection: Connection, context: Context) -> Result:
    """Return the result of a handler that returned. Raise `DescribedError` or `ProcessDied` for any other end."""
    return _ProcessCall(pool, connection, context).run()


class _ProcessCall:
    """One call of a handler. `context` is the worker's own, which no handler sees. Every method blocks."""

    def __init__(self, pool: ProcessPool, connection: Connection, context: Context) -> None:
        self._pool = pool
        self._connection = connection
        self._context = context
        self._token = context.cancellation
        self._child = pool.take(self._token)
        self._lock = threading.Lock()
        self._is_over = False

    def run(self) -> Result:
        child = self._child
        if self._token.cancelled:
            self._pool.give_back(child)
            self._token.raise_if_cancelled()

        try:
            self._token._listen(self._on_cancel)
            child.channel.send(self._call())
            ended = self._serve()
        except BaseException:
            self._pool.discard(child)
            raise

        with self._lock:
            self._is_over, is_cancelled = True, self._token.cancelled
        if ended is None:
            raise ProcessDied(f"the handler's process {describe_exit(self._pool.discard(child, kill=False))}")
        if is_cancelled:
            self._pool.discard(child)
        else:
            self._pool.give_back(child)

        result = Result.FromString(ended.result)
        if ended.error is not None:
            raise DescribedError(result, *ended.error)
        return result

    def _call(self) -> Call:
        context = self._context
        task, source = context._task, context._context_source
        return Call(
            task.SerializeToString(),
            None if source is task else source.SerializeToString(),
            {
                name: value
                for name, value in vars(context).items()
                if name[0] != "_" and name not in _OWN_ATTRIBUTES
            },
            self._token.remaining,
            tracing.current_trace(),
            context._owner,
        )

    def _serve(self) -> Ended | None:
        """Act on the child's messages until the last one. Return None if the child died first."""
        while True:
            message = self._child.channel.receive()
            if isinstance(message, Note):
                self._add_to_outbox(*message)
            elif isinstance(message, Question):
                self._child.channel.send(self._answer(*message))
            else:
                return message if isinstance(message, Ended) else None

    def _add_to_outbox(self, method: str, arguments: tuple[Any, ...]) -> None:
        outbox = self._context._outbox
        if method == "spawn":
            outbox.spawn(map(Stage.FromString, arguments))
        elif method == "emit":
            stream, value_json, size = arguments
            outbox.emit(stream, value_json, size, self._token.raise_if_cancelled)
        else:
            getattr(outbox, method)(*arguments)

    def _answer(self, method: str, argument: Any) -> Answer:
        try:
            if method == "call":
                return Answer(self._connection.call(*argument))
            if method == "sign_url":
                return Answer(self._context._sign_url(SignUrlRequest.FromString(argument)))
            return Answer(self._context._read_outputs(argument).SerializeToString())
        except BaseException as error:
            return Answer(None, error)

    def _on_cancel(self) -> None:
        with self._lock:
            if self._is_over:
                return
        # Each has a thread, because a send blocks if the child holds the GIL and its socket is full.
        for thread in (
            threading.Thread(target=self._child.channel.send, args=[Cancel(self._token.reason or "")]),
            threading.Timer(_GRACE_SECONDS, self._child.kill),
        ):
            thread.daemon = True
            thread.start()
