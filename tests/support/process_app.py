"""Handlers that run in child processes, and a way to wait for the end of those processes."""

import contextvars
import ctypes
import os
import resource
import signal
import subprocess
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lib.processes import wait_until
from perdure import App, AwaitApproval, Context, Failure, Retry, Stage

caller = contextvars.ContextVar("caller")


@asynccontextmanager
async def lifespan():
    state = {"pid": os.getpid(), "calls": 0}
    yield state
    if "farewell" in state:
        Path(state["farewell"]).touch()


app = App(lifespan=lifespan)


@app.middleware
async def count_calls(ctx, call_next):
    ctx.state["calls"] += 1
    return await call_next()


def naming(name):
    def middleware(ctx, call_next):
        caller.set(name)
        return call_next()

    return middleware


app.middleware(naming("middleware"))


@dataclass
class Whereabouts:
    pid: int
    state: dict
    caller: str


class Declined(Failure):
    pass


@app.handler(process=True)
def locate(ctx: Context) -> Whereabouts:
    return Whereabouts(os.getpid(), ctx.state, caller.get())


@app.handler(process=True)
def leave_note(path: str, ctx: Context) -> int:
    ctx.state["farewell"] = path
    return os.getpid()


@app.handler(process=True)
def double(number: int) -> int:
    return number * 2


@app.handler(process=True)
def pad(size: int) -> str:
    return "x" * size


@app.handler(process=True)
def measure(ctx: Context) -> int:
    return sum(map(len, ctx.outputs.values()))


@app.handler(process=True)
def use_context(ctx: Context) -> dict:
    ctx.values["total"] = ctx.get("total", int) + ctx.outputs["first"]
    del ctx.values["spare"]
    ctx.set_secret("token", "hunter2-hunter2")
    ctx.log.info("the token is %s", ctx.values["token"])
    ctx.emit("chunk")
    ctx.save_progress({"done": 1})
    ctx.spawn(Stage("spawned", double, 2))
    ctx.append(Stage("appended", double, 3))
    return {
        "identity": [ctx.run_id, ctx.stage, ctx.handler, ctx.attempt, ctx.execution_id],
        "url": ctx.url(signal="go"),
        "has_deadline": 0 < ctx.cancellation.remaining <= 600,
    }


@app.handler(process=True)
def ask() -> AwaitApproval:
    return AwaitApproval("May I?")


@app.handler(process=True, retry=Retry(0))
def fail(on_purpose: bool, ctx: Context) -> None:
    ctx.values["seen"] = True
    raise Declined("No funds.", code="DECLINED", details=[1]) if on_purpose else KeyError("lost")


@app.handler(process=True, retry=Retry(1, interval=0.01))
def die_once(how: str, ctx: Context) -> bool:
    if ctx.attempt == 1:
        ctx.save_progress(ctx.idempotency_key)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if how == "SIGSEGV":
            ctypes.string_at(0)
        elif how == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(3)
    return ctx.progress == ctx.idempotency_key


@app.handler(process=True, retry=Retry(0))
def hang(ctx: Context) -> None:
    """Start two processes, one of which leaves the process group, and then hold the GIL for ever."""
    started = [subprocess.Popen(["sleep", "600"], start_new_session=leaves) for leaves in (False, True)]
    ctx.save_progress([os.getpid(), *(each.pid for each in started)])
    while True:
        ctypes.PyDLL(None).sleep(600)


@app.handler(process=True)
def tidy_up(path: str, ctx: Context) -> None:
    ctx.save_progress([os.getpid()])
    ctx.cancellation.wait()
    Path(path).write_text(ctx.cancellation.reason)


@app.handler(process=True, slots=2)
def wait_for_file(path: str, ctx: Context) -> int:
    ctx.save_progress([os.getpid()])
    while not os.path.exists(path):
        time.sleep(0.01)
    return os.getpid()


@app.workflow
async def pay(number: int) -> int:
    with suppress(Declined):
        await fail(True)
    return await double(await double(number))


def processes_of(run):
    """Wait until the run's only stage has saved process ids as its progress, and return those processes."""
    pids = wait_until(lambda: next(iter(run.view().stages.values())).progress, "the handler to begin")
    return [psutil.Process(pid) for pid in pids]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(processes):
    assert processes
    wait_until(lambda: all(map(is_gone, processes)), f"the end of {processes}")


@app.handler(process=True)
def emit_through_the_last_context(ctx: Context) -> str:
    last, ctx.state["context"] = ctx.state.pop("context", None), ctx
    if last is None:
        return "kept"
    del ctx.state["context"]
    last.emit("late")
    return "emitted"
