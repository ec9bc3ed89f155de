"""The Python worker with one rule of the protocol broken on purpose. The first argument names the rule."""

import sys

from perdure import Run
from perdure._context.cancellation import CancellationToken
from perdure._context.outbox import Outbox
from perdure._context.values import Values
from perdure._worker.attempt import Attempt
from perdure._worker.leases.renewer import Renewer
from perdure_server.cli import main


def do_nothing(*_, **__):
    pass


def finish_regardless(attempt, result):
    attempt.stopped = True
    attempt.outbox.close(result)


def finish_without_output(attempt, result, finish=Attempt.finish):
    if result.HasField("success"):
        result.success.output_json = "null"
    finish(attempt, result)


def call_without_id(run, name, payload, *, id, timeout, call=Run.call):
    return call(run, name, payload, timeout=timeout)


def emit_ahead_of_progress(outbox, *chunk, emit=Outbox.emit):
    emit(outbox, *chunk)
    outbox.save_progress("0")


FAULTS = {
    "misplaces-progress": [(Outbox, "emit", emit_ahead_of_progress)],
    "drops-outputs": [(Attempt, "finish", finish_without_output)],
    "skips-renewal": [(Renewer, "_send", do_nothing)],
    "ignores-cancel": [(Attempt, "interrupt", do_nothing)],
    "rewrites-context": [(Values, "_changed_in_place", lambda *_: True)],
    "forgets-call-ids": [(Run, "call", call_without_id)],
    "keeps-a-void-result": [
        (Attempt, "finish", finish_regardless),
        (CancellationToken, "_listen", do_nothing),
    ],
}

if __name__ == "__main__":
    for patch in FAULTS[sys.argv[1]]:
        setattr(*patch)
    sys.argv[1:] = ["worker", "lib.conformance.python_worker:app"]
    main()
