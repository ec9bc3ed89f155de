"""The handler `client` of docs/reference/conformance.md in Python, through which the suite drives the Python client."""

import contextvars
import hashlib
from dataclasses import asdict
from typing import Any, Literal

from pydantic import BaseModel

from perdure import Blob, Client, Conflict, Debounce, Failure, InvalidRequest, Run, RunFailed


class StartSignal(BaseModel):
    name: str
    payload: Any = None


class Order(BaseModel):
    do: str
    name: str = ""
    key: str = ""
    run_id: str = ""
    method: str = ""
    input: Any = None
    id: str | None = None
    if_open: Literal["fail", "use", "queue", "replace"] | None = None
    signal: StartSignal | None = None
    debounce: dict[str, Any] | None = None
    prefix: str = ""
    path: str = ""
    after: int | None = None
    delay: float | None = None
    timeout: float | None = None


def use_client(order: Order) -> dict[str, Any]:
    try:
        with Client() as client:
            return {"value": _carry_out(client, order)}
    except RunFailed as failed:
        return {"error": "RUN_FAILED", "code": failed.code}
    except Failure as failure:
        return {
            "error": "REFUSED",
            "code": failure.code,
            "message": failure.message,
            "details": failure.details,
        }
    except TimeoutError:
        return {"error": "TIMEOUT"}
    except InvalidRequest:
        return {"error": "INVALID_REQUEST"}
    except Conflict:
        return {"error": "CONFLICT"}


def _carry_out(client: Client, order: Order) -> Any:
    match order.do:
        case "start":
            return _describe(_start(client, order))
        case "start_with_blob":
            # In this handler's context, the blob would be uploaded at once, and held by the handler's run.
            return _describe(contextvars.Context().run(lambda: client.start(order.name, Blob.of(order.path))))
        case "read_blob":
            with client.get_run(order.run_id).result().open() as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        case "current_run":
            return run.id if (run := client.current_run(order.name, order.key)) else None
        case "call":
            return client.get_run(order.run_id).call(
                order.name, order.input, id=order.id, timeout=order.timeout
            )
        case "read_stream":
            chunks = client.get_run(order.run_id).stream(order.name, after=order.after, timeout=order.timeout)
            return [asdict(chunk) for chunk in chunks]
        case "entity_keys":
            return client.entities(order.name, prefix=order.prefix)

    entity = client.entity(order.name, order.key)
    match order.do:
        case "call_entity":
            return entity.call(order.method, order.input, id=order.id, timeout=order.timeout)
        case "send_to_entity":
            return _describe(entity.send(order.method, order.input, id=order.id, delay=order.delay))
        case "entity_state":
            return entity.state() or None
        case "delete_entity":
            return entity.delete(id=order.id)
    raise ValueError(f"there is no order named {order.do!r}")


def _start(client: Client, order: Order) -> Run[Any]:
    return client.start(
        order.name,
        order.input,
        key=order.key or None,
        if_open=order.if_open,
        signal=(order.signal.name, order.signal.payload) if order.signal else None,
        debounce=Debounce(**order.debounce) if order.debounce else None,
    )


def _describe(run: Run[Any]) -> dict[str, Any]:
    return {"run_id": run.id, "existed": run.existed}
