"""Stages that a handler adds."""

from lib.conformance.assertions import ended, error_of, expect, result, soon
from lib.conformance.harness import Rigs
from perdure import Pipeline


def append(rigs: Rigs) -> None:
    """Appended stages run in sequence, or side by side with an empty depends_on."""
    stages = [
        {"name": "first", "handler": "ask", "input": "go on?"},
        {"name": "second", "handler": "echo", "input": {"n": 2}},
        {"name": "beside", "handler": "echo", "input": 3, "depends_on": []},
    ]
    run = rigs.usual.run("grow", {"append": stages})

    def status(name: str) -> str | None:
        stage = run.view().stages.get(name)
        return stage.status if stage else None

    soon(
        lambda: (status("first"), status("beside")) == ("WAITING_FOR_APPROVAL", "COMPLETED"), "the two roots"
    )
    expect(status("second"), "PENDING", "the stage in sequence")
    run.approve("first")
    expect(ended(run).stages["second"].output, {"n": 2}, "its output")


def spawn(rigs: Rigs) -> None:
    """Spawned stages run while their handler still does."""
    rig, hold = rigs.usual, rigs.usual.hold()
    stages = [{"name": f"part-{n}", "handler": "large", "input": n, "depends_on": []} for n in range(3)]
    pipeline = Pipeline("spawn").stage("grow", "grow", hold.input(spawn=stages))
    run = rig.client.start(pipeline)

    soon(lambda: [stage.output for stage in run.view().stages.values()] == [None, "", "x", "xx"], "the parts")
    expect(run.view().stages["grow"].status, "RUNNING", "their handler")
    hold.release()
    expect(result(run), None, "its output")


def bad_stages(rigs: Rigs) -> None:
    """An append or a spawn that the server refuses fails the stage with VALIDATION_ERROR."""
    for how in ("append", "spawn"):
        stage = {"name": "orphan", "handler": "echo", "depends_on": ["nobody"]}
        view = ended(rigs.usual.run("grow", {how: [stage]}))
        expect((error_of(view).code, list(view.stages)), ("VALIDATION_ERROR", ["grow"]), f"the bad {how}")
