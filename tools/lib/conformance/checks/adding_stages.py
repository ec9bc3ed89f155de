"""Checks of the stages that a handler appends or spawns."""

from lib.conformance.assertions import ended, error_of, eventually, expect, result
from lib.conformance.harness import HarnessPool
from perdure import Pipeline


def append(pool: HarnessPool) -> None:
    """Appended stages run in sequence, or side by side with an empty depends_on."""
    stages = [
        {"name": "first", "handler": "ask", "input": "go on?"},
        {"name": "second", "handler": "echo", "input": {"n": 2}},
        {"name": "beside", "handler": "echo", "input": 3, "depends_on": []},
    ]
    run = pool.shared.run("grow", {"append": stages})

    def status(name: str) -> str | None:
        stage = run.view().stages.get(name)
        return stage.status if stage else None

    eventually(
        lambda: (status("first"), status("beside")) == ("WAITING_FOR_APPROVAL", "COMPLETED"), "the two roots"
    )
    expect(status("second"), "PENDING", "the stage in sequence")
    run.approve("first")
    expect(ended(run).stages["second"].output, {"n": 2}, "its output")


def spawn(pool: HarnessPool) -> None:
    """Spawned stages run while their handler still does."""
    harness, hold = pool.shared, pool.shared.hold()
    stages = [{"name": f"part-{n}", "handler": "large", "input": n, "depends_on": []} for n in range(3)]
    pipeline = Pipeline("spawn").stage("grow", "grow", hold.input(spawn=stages))
    run = harness.client.start(pipeline)

    eventually(
        lambda: [stage.output for stage in run.view().stages.values()] == [None, "", "x", "xx"], "the parts"
    )
    expect(run.view().stages["grow"].status, "RUNNING", "their handler")
    hold.release()
    expect(result(run), None, "its output")


def bad_stages(pool: HarnessPool) -> None:
    """An append or a spawn that the server refuses fails the stage with VALIDATION_ERROR."""
    for how in ("append", "spawn"):
        stage = {"name": "orphan", "handler": "echo", "depends_on": ["nobody"]}
        view = ended(pool.shared.run("grow", {how: [stage]}))
        expect((error_of(view).code, list(view.stages)), ("VALIDATION_ERROR", ["grow"]), f"the bad {how}")
