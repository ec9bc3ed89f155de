"""Checks of what a handler returns or raises."""

import json

from lib.conformance.assertions import ended, error_of, eventually, expect, only_stage, outcomes, result
from lib.conformance.harness import WORKER_ID, HarnessPool
from perdure import Pipeline, Retry, Stage

_MIB = 1024 * 1024
_AT_ONCE = Retry(3, interval=0.01)


def results(pool: HarnessPool) -> None:
    """Inputs reach handlers, and outputs come back."""
    harness = pool.shared
    expect(result(harness.run("add", {"a": 40, "b": 2})), 42, "40 + 2")
    expect(result(harness.run("echo")), None, "the echo of no input")

    chain = Pipeline("chain").add(*(Stage(f"step-{number}", "count") for number in range(20)))
    expect([result(run) for run in harness.client.start_many([chain] * 20)], [20] * 20, "20 counts to 20")


def odd_values(pool: HarnessPool) -> None:
    """Any JSON comes back equal: NUL, emoji, integers past 64 bits, odd keys."""
    values = [
        *("", 'nul \0 é 漢 🙂 \u2028 <&> \\ "', False, 0, -1, 0.1, 1.5e300, 5e-324, [], {}, [None]),
        *(2**53 + 1, -(2**63) - 1, 10**40 + 1, {"nested": [2**64 + 1]}),
        {"": 1, "__proto__": {"a": 1}, "constructor": 2, "A": 3, "a": 4},
        json.loads("[" * 90 + "]" * 90),
    ]
    for value, run in [(value, pool.shared.run("echo", value)) for value in values]:
        echoed = result(run)
        expect((echoed, isinstance(echoed, bool)), (value, isinstance(value, bool)), "the echo")


def bad_input(pool: HarnessPool) -> None:
    """An input that doesn't decode, or an output that can't be encoded, is VALIDATION_ERROR."""
    for handler, given in (("add", {"a": "one", "b": 2}), ("add", [1, 2]), ("unsendable", None)):
        view = ended(pool.shared.run(handler, given, retry=_AT_ONCE))
        expect(
            (error_of(view).code, outcomes(view)), ("VALIDATION_ERROR", ["FAILED"]), f"{handler} of {given}"
        )


def crash(pool: HarnessPool) -> None:
    """A panic or a thrown error fails that attempt alone, with its stack, and changes no context."""
    neighbour, hold = pool.shared.holding()
    view = ended(pool.shared.run("crash"))
    error = error_of(view)

    expect((error.code, error.disposition), ("UNHANDLED_EXCEPTION", "RETRYABLE"), "the failure")
    expect("boom" in error.message, True, f"that the message {error.message!r} has 'boom'")
    expect("explode" in (error.traceback or ""), True, "that the traceback names the function 'explode'")
    expect(view.values, {}, "the context")
    hold.release()
    expect(result(neighbour), 1, "the attempt that was running beside it")


def failures(pool: HarnessPool) -> None:
    """A failure keeps its code, message, details and advice on retrying."""
    harness = pool.shared
    final = {"code": "CARD_STOLEN", "message": "no: é\n🙂", "retryable": False, "details": {"n": [1]}}
    view = ended(harness.run("fail", final, retry=_AT_ONCE))
    error = error_of(view)
    expect(
        (error.code, error.message, error.details), ("CARD_STOLEN", "no: é\n🙂", {"n": [1]}), "the failure"
    )
    expect(
        (outcomes(view), view.values),
        (["FAILED"], {"failed": True}),
        "a final failure's attempts and context",
    )

    view = ended(harness.run("fail", {"code": "BUSY", "message": "x" * 100_000}, retry=_AT_ONCE))
    expect((error_of(view).code, outcomes(view)), ("BUSY", ["FAILED"] * 4), "a failure that may be retried")

    run = harness.run("fail", {"code": "BUSY", "message": "later", "retry_after": 3600}, retry=_AT_ONCE)
    retry_at = eventually(lambda: only_stage(run.view()).next_retry_at, "the retry to be scheduled")
    expect(
        round((retry_at - run.view().created_at).total_seconds() / 3600, 1), 1, "the hours until the retry"
    )


def identity(pool: HarnessPool) -> None:
    """A handler knows its run, stage and attempt, and one idempotency key for all its attempts."""
    run = pool.shared.run("describe", 3, retry=_AT_ONCE)
    told, last = result(run), only_stage(run.view()).attempts[-1]
    expect(type(told), dict, "the type of the description")
    key = told.pop("idempotency_key", None)

    wanted = {"run_id": run.id, "stage": "describe", "attempt": 3, "execution_id": last.execution_id}
    expect((told, last.worker), (wanted, WORKER_ID), "the description, and the worker's id")
    expect([line.message for line in run.logs()], [key] * 3, "the key that each attempt logged")
    expect(
        bool(key) and key != result(pool.shared.run("describe", 1))["idempotency_key"],
        True,
        "that keys differ",
    )


def approval(pool: HarnessPool) -> None:
    """A handler can hand its stage to a person, and is not run again."""
    run = pool.shared.run("ask", "Refund 40 €?")
    expect(
        eventually(lambda: only_stage(run.view()).approval_message, "the question"),
        "Refund 40 €?",
        "the question",
    )

    run.approve("ask")
    expect(outcomes(ended(run)), ["SUCCEEDED"], "the attempts")


def large_payloads(pool: HarnessPool) -> None:
    """Many large outputs at once all arrive. One over the limit fails alone, and is not retried."""
    harness = pool.shared
    expect(result(harness.run("echo", "é" * (_MIB - 10))) == "é" * (_MIB - 10), True, "the echo of 2 MiB")

    sizes = [*[_MIB] * 40, 3 * _MIB, 40 * _MIB]
    stages = (
        Stage(f"large-{n}", "large", size, depends_on=[], retry=_AT_ONCE) for n, size in enumerate(sizes)
    )
    view = ended(harness.client.start(Pipeline("large").add(*stages)))

    found = [
        (stage.error.code if stage.error else _length(stage.output), len(stage.attempts))
        for stage in view.stages.values()
    ]
    expect(found[:40], [(_MIB, 1)] * 40, "the length and attempts of each output of 1 MiB")
    expect(found[40:], [("PAYLOAD_TOO_LARGE", 1)] * 2, "the code and attempts of outputs of 3 and 40 MiB")


def _length(output: object) -> object:
    """Return the length of a string. Any other output is returned as it is, so that the failed check shows it."""
    return len(output) if isinstance(output, str) else output
