"""The handlers of docs/reference/conformance.md."""

import hashlib
import io
import json
import math
import time
from pathlib import Path
from typing import Any

from lib.conformance.http_worker import blobs
from lib.conformance.http_worker.context import Context, Failure
from lib.conformance.http_worker.rpc import Json, Refused
from lib.conformance.http_worker.worker import Handler


def add(terms: Any, _: Context) -> Any:
    if not (isinstance(terms, dict) and all(type(terms.get(name)) is int for name in "ab")):
        raise Failure("VALIDATION_ERROR", "the input must have the integers a and b")
    return terms["a"] + terms["b"]


def describe(succeeding_attempt: int, ctx: Context) -> Json:
    task = ctx.task
    ctx.log(task["idempotencyKey"])
    if ctx.attempt < succeeding_attempt:
        raise Failure("AGAIN", "not yet")
    return {
        "run_id": task["runId"],
        "stage": task["stage"],
        "attempt": ctx.attempt,
        "execution_id": task["executionId"],
        "idempotency_key": task["idempotencyKey"],
    }


def fail(how: Json, ctx: Context) -> None:
    ctx.set("failed", True)
    raise Failure(
        how.get("code", ""),
        how.get("message", ""),
        retryable=how.get("retryable"),
        retryAfterSeconds=how.get("retry_after"),
        detailsJson=json.dumps(how["details"]) if "details" in how else "",
    )


def crash(_: None, ctx: Context) -> None:
    ctx.set("crashed", True)
    explode()


def explode() -> None:
    raise RuntimeError("boom")


def edit(changes: Json, ctx: Context) -> Json:
    for key, value in changes.get("set", {}).items():
        ctx.set(key, value)
    for key, secret in changes.get("secrets", {}).items():
        ctx.set_secret(key, secret)
        ctx.log(secret)
    for key in changes.get("delete", []):
        ctx.delete(key)
    return {key: ctx.values.get(key) for key in changes.get("read", [])}


def hold(holding: Json, ctx: Context) -> int:
    _hold(holding, ctx)
    ctx.set("held_by", ctx.attempt)
    return ctx.attempt


def trip(holding: Json, ctx: Context) -> None:
    _hold(holding, ctx)
    if "code" in holding:
        raise Failure(holding["code"], "tripped")
    explode()


def note(holding: Json, ctx: Context) -> Any:
    for number in range(1, holding["lines"] + 1):
        ctx.log(f"line {number}")
    ctx.log("careful", "WARNING")
    ctx.save_progress({"by": ctx.attempt})
    _hold(holding, ctx)
    return ctx.progress


def grow(plan: Json, ctx: Context) -> None:
    ctx.spawn(plan.get("spawn", []))
    if "folder" in plan:
        _hold(plan, ctx)
    ctx.append(plan.get("append", []))


def pin(_: None, ctx: Context) -> str:
    ctx.spawn([{"name": "spawned", "handler": "elsewhere", "queue": ctx.worker_queue}])
    ctx.append([{"name": "appended", "handler": "elsewhere", "queue": ctx.worker_queue}])
    return ctx.worker_queue


def emit(attempts: list[list[Json]], ctx: Context) -> None:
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
                _hold(step, ctx)
            case "fail":
                raise Failure("AGAIN", "the step says to fail")


def upload(content: Json, ctx: Context) -> Json:
    with open(content["path"], "rb") as file:
        if content["from"] == "stream":
            return {"blobs": [blobs.upload_stream(ctx, file)]}
        return {"blobs": [blobs.upload(ctx, io.BytesIO(file.read()) if content["from"] == "bytes" else file)]}


def download(wanted: Json, ctx: Context) -> str:
    reference = wanted.get("blob") or {"$blob": wanted["digest"], "size": wanted["size"]}
    hashed = hashlib.sha256()
    try:
        for part in blobs.read(ctx, reference["$blob"], reference["size"]):
            hashed.update(part)
    except Refused as refusal:
        if refusal.code not in ("not_found", "data_loss"):
            raise
        return refusal.code.upper()
    return hashed.hexdigest()


def _hold(holding: Json, ctx: Context) -> None:
    def file(name: str) -> Path:
        return Path(holding["folder"], f"{name}-{ctx.attempt}")

    file("started").touch()
    while not file("go").exists():
        if (reason := ctx.lease.stop_reason()) and not file("stopped").exists():
            file("stopped").write_text(reason)
            if not holding.get("deaf"):
                return
        time.sleep(0.01)
    file("finished").touch()


HANDLERS: dict[str, Handler] = {
    "echo": lambda value, _: value,
    "elsewhere": lambda value, _: value,
    "large": lambda length, _: "x" * length,
    "count": lambda _, ctx: 1 + sum(output for _, output in ctx.outputs()),
    "measure": lambda _, ctx: {stage: len(output) for stage, output in ctx.outputs()},
    "unsendable": lambda *_: math.nan,
    "ask": lambda message, ctx: ctx.ask_for_approval(message),
    "add": add,
    "describe": describe,
    "fail": fail,
    "crash": crash,
    "edit": edit,
    "hold": hold,
    "hurried": hold,
    "trip": trip,
    "note": note,
    "grow": grow,
    "pin": pin,
    "emit": emit,
    "upload": upload,
    "download": download,
}
DEFAULT_OPTIONS: dict[str, Json] = {
    "hurried": {"timeoutSeconds": 0.5, "retry": {"maxRetries": 1, "intervalSeconds": 0.01}},
    "elsewhere": {"queue": "unlisted"},
}
