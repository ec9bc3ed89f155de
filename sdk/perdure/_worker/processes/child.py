"""The program of a child process. It loads the worker's plan, and then runs one attempt at a time.

As in a worker, the main thread runs the event loop, for lifespans and async middleware, and the handler gets a thread.
"""

import asyncio
import faulthandler
import io
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from perdure._context.cancellation import CancellationToken
from perdure._context.context import Context
from perdure._rpc.blob_transfers import BlobTransfers
from perdure._shared.enums import CancelReason
from perdure._shared.errors import InvalidRequest
from perdure._util import tracing
from perdure._util.stop_signals import on_stop_signal
from perdure._worker import outcomes
from perdure._worker.attempt import Attempt
from perdure._worker.handlers.blobs import serve_blobs
from perdure._worker.handlers.middleware import MiddlewareChain
from perdure._worker.handlers.thread_bridge import ThreadBridge
from perdure._worker.processes.channel import Answer, Call, Cancel, Channel, Ended, Loaded
from perdure._worker.processes.plan import LoadedPlan
from perdure._worker.processes.references import Unreachable
from perdure._worker.processes.worker_proxy import WorkerProxy
from perdure._worker.served_app import ServedHandler
from perdure._worker.thread_pool import ThreadPool
from perdure.v1.worker_service_pb2 import Task


class _Job(NamedTuple):
    call: Call
    worker: WorkerProxy
    token: CancellationToken


def main(link: socket.socket) -> None:
    # A service manager may signal every process of a service. It is for the worker to say when this one stops.
    on_stop_signal(lambda: None)
    os.register_at_fork(after_in_child=link.close)
    if sys.stderr is not None:
        faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)

    channel = Channel(link)
    if (plan := channel.receive()) is None:
        return
    try:
        # The modules are imported before there is an event loop, as they were in the worker.
        loaded = plan.load()
    except BaseException as error:
        channel.send(Loaded(_describe_problem(error)))
    else:
        asyncio.run(_serve(loaded, channel))


async def _serve(plan: LoadedPlan, channel: Channel) -> None:
    async with AsyncExitStack() as stack:
        try:
            served = await plan.open(stack)
        except Exception as error:
            channel.send(Loaded(f"the app's lifespan failed: {_describe_problem(error)}"))
            return

        loop, threads = asyncio.get_running_loop(), ThreadPool()
        jobs: asyncio.Queue[_Job | None] = asyncio.Queue()
        threading.Thread(
            target=_listen, args=[channel, loop, jobs], name="perdure-listener", daemon=True
        ).start()
        channel.send(Loaded())
        while job := await jobs.get():
            job.worker.end(await loop.create_task(_run(job, served, threads)))
            del job


def _listen(channel: Channel, loop: asyncio.AbstractEventLoop, jobs: asyncio.Queue[_Job | None]) -> None:
    worker, token = WorkerProxy(channel), CancellationToken()
    while (message := channel.receive()) is not None:
        if isinstance(message, Call):
            left = message.seconds_left
            worker = WorkerProxy(channel)
            token = CancellationToken(None if left is None else time.monotonic() + left)
            loop.call_soon_threadsafe(jobs.put_nowait, _Job(message, worker, token))
        elif isinstance(message, Cancel):
            token._fire(CancelReason(message.reason))
        elif isinstance(message, Answer):
            worker.answers.put(message)
    loop.call_soon_threadsafe(jobs.put_nowait, None)


async def _run(job: _Job, handlers: Mapping[str, ServedHandler], threads: ThreadPool) -> Ended:
    call, worker, token = job
    task, loop = Task.FromString(call.task), asyncio.get_running_loop()
    served = handlers[task.handler]
    source = None if call.context_source is None else Task.FromString(call.context_source)
    context = Context(task, worker, token, served.state, worker.read_outputs, worker.sign_url, source)
    vars(context).update(call.attributes, _owner=call.marker_owner)
    serve_blobs(BlobTransfers(worker.call), task.run_id, token)
    bridge = ThreadBridge(Attempt(task, lambda _: None), threads, loop)
    if this_task := asyncio.current_task():
        token._listen(partial(loop.call_soon_threadsafe, this_task.cancel))

    try:
        tracing.continue_trace(call.trace)
        output = await MiddlewareChain(served, context, bridge).from_loop()
        return Ended(outcomes.success(output, served.handler._signature.output, context).SerializeToString())
    except BaseException as error:
        facts = (
            type(error).__name__,
            outcomes.is_unexpected(error),
            outcomes.is_subprocess_stopped_by_signal(error),
        )
        return Ended(outcomes.failure(error, context).SerializeToString(), facts)
    finally:
        context._mask_secrets()


def _describe_problem(error: BaseException) -> str:
    if isinstance(error, Unreachable | InvalidRequest):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
