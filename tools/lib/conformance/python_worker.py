"""The handlers of docs/reference/conformance.md in Python.

From tools/: `perdure worker lib.conformance.python_worker:app`.
"""

import hashlib
import math
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from lib.conformance.python_client import use_client
from perdure import App, AwaitApproval, Blob, Context, DataLoss, Failure, NotFound, Retry, Stage

app = App()
app.handler(name="client")(use_client)


class Terms(BaseModel):
    a: int
    b: int


class Holding(BaseModel):
    folder: Path
    deaf: bool = False
    lines: int = 0
    code: str | None = None


class Content(BaseModel):
    path: Path
    form: Literal["file", "bytes", "stream"] = Field(alias="from")


class Wanted(BaseModel):
    blob: Blob | None = None
    digest: str = ""
    size: int = 0


@app.handler
def echo(value: Any = None) -> Any:
    return value


@app.handler
def add(terms: Terms) -> int:
    return terms.a + terms.b


@app.handler
def large(length: int) -> str:
    return "x" * length


@app.handler
async def count(ctx: Context) -> int:
    return 1 + int(sum(ctx.outputs.values()))


@app.handler
def measure(ctx: Context) -> dict[str, int]:
    return {stage: len(output) for stage, output in ctx.outputs.items()}


@app.handler
def describe(succeeding_attempt: int, ctx: Context) -> dict[str, Any]:
    ctx.log.info(ctx.idempotency_key)
    if ctx.attempt < succeeding_attempt:
        raise Failure("not yet", code="AGAIN")
    return {
        name: getattr(ctx, name) for name in ("run_id", "stage", "attempt", "execution_id", "idempotency_key")
    }


@app.handler
def fail(how: dict[str, Any], ctx: Context) -> None:
    ctx.values["failed"] = True
    raise Failure(**how)


@app.handler
def crash(ctx: Context) -> None:
    ctx.values["crashed"] = True
    explode()


def explode() -> None:
    raise RuntimeError("boom")


@app.handler
def unsendable() -> float:
    return math.nan


@app.handler
def ask(message: str) -> AwaitApproval:
    return AwaitApproval(message)


@app.handler
def edit(changes: dict[str, Any], ctx: Context) -> dict[str, Any]:
    read = {key: ctx.values.get(key) for key in changes.get("read", [])}
    ctx.values.update(changes.get("set", {}))
    for key, secret in changes.get("secrets", {}).items():
        ctx.set_secret(key, secret)
        ctx.log.info(secret)
    for key in changes.get("delete", []):
        ctx.values.pop(key, None)
    return read


@app.handler
def hold(holding: Holding, ctx: Context) -> int:
    list(ctx.values.values())
    _hold(holding, ctx)
    ctx.values["held_by"] = ctx.attempt
    return ctx.attempt


app.handler(name="hurried", timeout=0.5, retry=Retry(1, interval=0.01))(hold.fn)


@app.handler
def trip(holding: Holding, ctx: Context) -> None:
    _hold(holding, ctx)
    if holding.code:
        raise Failure("tripped", code=holding.code)
    explode()


@app.handler
def note(holding: Holding, ctx: Context) -> Any:
    began_with = ctx.progress
    for number in range(1, holding.lines + 1):
        ctx.log.info("line %d", number)
    ctx.log.warning("careful")
    ctx.save_progress({"by": ctx.attempt})
    _hold(holding, ctx)
    return began_with


@app.handler
def grow(plan: dict[str, Any], ctx: Context) -> None:
    ctx.spawn(Stage(**each) for each in plan.get("spawn", []))
    if "folder" in plan:
        _hold(Holding(folder=plan["folder"]), ctx)
    ctx.append(Stage(**each) for each in plan.get("append", []))


app.handler(name="elsewhere", queue="unlisted")(echo.fn)


@app.handler
def pin(ctx: Context) -> str:
    ctx.spawn([Stage("spawned", "elsewhere", queue=ctx.worker_queue)])
    ctx.append([Stage("appended", "elsewhere", queue=ctx.worker_queue)])
    return ctx.worker_queue


@app.handler
def emit(attempts: list[list[dict[str, Any]]], ctx: Context) -> None:
    for step in attempts[ctx.attempt - 1]:
        match step["do"]:
            case "emit":
                ctx.emit(step["value"], step.get("stream", "output"))
            case "flood":
                for number in range(step["count"]):
                    ctx.emit(str(number).zfill(step["width"]))
            case "save":
                ctx.save_progress(step["value"])
            case "secret":
                ctx.set_secret("secret", step["value"])
            case "hold":
                _hold(Holding(folder=step["folder"]), ctx)
            case "fail":
                raise Failure("the step says to fail", code="AGAIN")


@app.handler
def upload(content: Content) -> dict[str, list[Blob]]:
    if content.form == "stream":
        with content.path.open("rb") as stream:
            return {"blobs": [Blob.of(stream)]}
    return {"blobs": [Blob.of(content.path if content.form == "file" else content.path.read_bytes())]}


@app.handler
def download(wanted: Wanted) -> str:
    try:
        with (wanted.blob or Blob(digest=wanted.digest, size=wanted.size)).open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except NotFound:
        return "NOT_FOUND"
    except DataLoss:
        return "DATA_LOSS"


def _hold(holding: Holding, ctx: Context) -> None:
    def file(name: str) -> Path:
        return holding.folder / f"{name}-{ctx.attempt}"

    file("started").touch()
    while not file("go").exists():
        if ctx.cancellation.cancelled and not file("stopped").exists():
            file("stopped").write_text(str(ctx.cancellation.reason))
            if not holding.deaf:
                return
        time.sleep(0.01)
    file("finished").touch()
