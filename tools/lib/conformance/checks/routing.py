"""Checks of which stages a worker takes."""

import re

from lib.conformance.assertions import CheckFailed, ended, expect, outcomes, result
from lib.conformance.harness import LISTED_QUEUES, WORKER_ID, HarnessPool


def queues(pool: HarnessPool) -> None:
    """The worker takes the stages of the queues that it lists and of its own queue, and of no other."""
    harness = pool.shared
    # These are queued first, so a worker that could take them would have them before the later stages end.
    untaken = {
        "a stage on another queue": harness.run("echo", queue="unlisted"),
        "a stage whose handler's default is another queue": harness.run("elsewhere"),
    }

    for queue in LISTED_QUEUES:
        expect(result(harness.run("echo", queue, queue=queue)), queue, "the stage on a listed queue")

    # The worker can get the stages that `pin` adds only if they name a queue, since their handler is `elsewhere`.
    stages = ended(harness.run("pin")).stages
    own = stages["pin"].output
    if not re.fullmatch(f"worker:{WORKER_ID}/[0-9a-f]+", str(own)):
        raise CheckFailed(f"the worker's own queue: expected worker:{WORKER_ID}/HEX, but found {own!r}")
    expect(
        {name: stage.status for name, stage in stages.items()},
        dict.fromkeys(("pin", "spawned", "appended"), "COMPLETED"),
        "the stages on the worker's own queue",
    )
    expect(result(harness.run("echo", 1, queue=own)), 1, "a later run on the worker's own queue")

    for what, run in untaken.items():
        expect(outcomes(run.view()), [], f"the attempts of {what}")
        run.cancel()
