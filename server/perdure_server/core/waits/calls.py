"""Records the answers to calls. A call is a signal whose sender awaits an answer, and it gets exactly one."""

import json

from google.protobuf import json_format

from perdure._shared.errors import Conflict, InvalidRequest
from perdure.v1.run_pb2 import Error
from perdure.v1.worker_service_pb2 import CallAnswer
from perdure_server.core import hints
from perdure_server.core.attempts import failures
from perdure_server.core.costs import LINE_COST
from perdure_server.core.decision import DecisionContext
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState, Signal
from perdure_server.core.payloads import Payload, PayloadKey

WITH_PAYLOAD = (CallState.REPLIED, CallState.REFUSED, CallState.INVALID)


def answer_key(run_id: str, number: int) -> PayloadKey:
    return (run_id, number, Payload.ANSWER.value)


def answer(run: Run, number: int | None, state: CallState, text: str, ctx: DecisionContext) -> None:
    """Give the call with this number its answer, unless it has one or is a plain signal. `text` is the payload."""
    if number is None or number not in run.open_calls:
        return
    run.open_calls.remove(number)
    run.open_call_count -= 1
    if run.unread.take(number):
        run.unread_count -= 1

    # The name and the size are needed only for a new row, and then the signal is among the changes already.
    signal = ctx.changes.signals.setdefault((run.id, number), Signal(number, "", 0))
    signal.call, signal.unread = state.value, False
    if text:
        ctx.store(answer_key(run.id, number), text)
    ctx.changes.answered.append((run.id, number))
    ctx.touch(run)
    ctx.spend(LINE_COST)

    if run.is_watched and not run.status.is_terminal:
        run.unrelayed_calls = [*run.unrelayed_calls, number]
        ctx.follow_up(run)


def check(given: CallAnswer) -> None:
    if not given.HasField("refusal"):
        hints.check(hints.attach(given.reply_json, given.reply_hints) or "null", "a reply")


def apply(run: Run, number: int | None, given: CallAnswer, ctx: DecisionContext) -> None:
    """Record an answer that workflow code has given, and that has passed `check`."""
    if given.HasField("refusal"):
        text = json_format.MessageToJson(failures.describe(given.refusal), indent=None)
        answer(run, number, CallState.REFUSED, text, ctx)
    else:
        answer(
            run, number, CallState.REPLIED, hints.attach(given.reply_json, given.reply_hints) or "null", ctx
        )


def read(run_id: str, state: CallState, text: str) -> str | Error:
    """Return an answered call's reply or refusal, given its ANSWER payload. Raise the error for any other answer."""
    match state:
        case CallState.REPLIED:
            return text
        case CallState.REFUSED:
            return failures.from_payload(text)
        case CallState.INVALID:
            raise InvalidRequest(json.loads(text))
        case CallState.CONTINUED:
            raise Conflict(
                f"the workflow of run {run_id} took the call, but continued as new without answering it"
            )
    raise Conflict(f"run {run_id} ended without answering the call; its result says how it ended")
