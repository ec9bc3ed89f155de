"""Checks of the data that a handler shares with its run: context, secrets, outputs, logs and progress."""

from lib.conformance.assertions import ended, eventually, expect, only_stage, result
from lib.conformance.harness import HarnessPool
from perdure import Pipeline, Retry, Stage

_ROUNDED_BY_A_DOUBLE = 2**64 + 1
_MIB = 1024 * 1024


def context(pool: HarnessPool) -> None:
    """A handler reads, sets and deletes values."""
    edit = {
        "read": ["kept", "absent"],
        "set": {"new": [1], "old": None, "__proto__": 1},
        "delete": ["gone", "absent"],
    }
    run = pool.shared.run("edit", edit, values={"kept": {"é": 1}, "old": 2, "gone": 3})

    expect(result(run), {"kept": {"é": 1}, "absent": None}, "what it read")
    expect(run.view().values, {"kept": {"é": 1}, "new": [1], "old": None, "__proto__": 1}, "the context")


def untouched_context(pool: HarnessPool) -> None:
    """A key that a handler only read is never written back, which could round it or undo another branch's write."""
    harness, hold = pool.shared, pool.shared.hold()
    values = {"big": _ROUNDED_BY_A_DOUBLE, "shared": {"by": "the start"}, "doomed": 1}
    run = harness.client.start(Pipeline("branches", values=values).stage("slow", "hold", hold.input()))
    hold.await_start()

    run.append(Stage("quick", "edit", {"set": {"shared": "quick"}, "delete": ["doomed"]}, depends_on=[]))
    eventually(lambda: run.view().stages["quick"].status == "COMPLETED", "the other branch")
    hold.release()
    expect(ended(run).values, {"big": _ROUNDED_BY_A_DOUBLE, "shared": "quick", "held_by": 1}, "the context")


def secrets(pool: HarnessPool) -> None:
    """A handler reads secrets in the clear, and one that it sets is masked everywhere."""
    pipeline = Pipeline("secrets", secrets={"old": "first-secret"})
    pipeline.stage("write", "edit", {"secrets": {"new": "second-secret"}}).stage(
        "read", "edit", {"read": ["old", "new"]}
    )
    run = pool.shared.client.start(pipeline)

    expect(result(run), {"old": "first-secret", "new": "second-secret"}, "what it read")
    expect(run.view().values, {"old": "[REDACTED]", "new": "[REDACTED]"}, "the context's view")
    expect(["[REDACTED]" in line.message for line in run.logs()], [True], "the line with the secret")


def outputs(pool: HarnessPool) -> None:
    """A stage reads the outputs of those before it, also when they take several pages."""
    sizes = {f"large-{number}": _MIB + number for number in range(12)} | {f"small-{n}": n for n in range(300)}
    stages = (Stage(name, "large", size, depends_on=[]) for name, size in sizes.items())
    pipeline = Pipeline("reduce").add(*stages).stage("measure", "measure", depends_on=list(sizes))
    expect(result(pool.shared.client.start(pipeline)), sizes, "the lengths")


def logs(pool: HarnessPool) -> None:
    """Logs and progress show while the handler runs, in order. A flood of lines breaks nothing."""
    harness, hold = pool.shared, pool.shared.hold()
    run = harness.run("note", hold.input(lines=3))
    expect(eventually(lambda: only_stage(run.view()).progress, "the progress"), {"by": 1}, "the progress")
    eventually(lambda: len(run.logs()) >= 4, "the lines")
    hold.release()

    expect(result(run), None, "the progress that it began with")
    wanted = [("INFO", "line 1"), ("INFO", "line 2"), ("INFO", "line 3"), ("WARNING", "careful")]
    expect([(line.level, line.message) for line in run.logs()], wanted, "the lines")

    flood = harness.run("note", hold.input(lines=30_000))
    ended(flood)
    lines = [line.message for line in flood.logs()]
    expect(
        lines[:10_000] == [f"line {n}" for n in range(1, 10_001)],
        True,
        "that the first 10,000 lines are kept",
    )
    expect(len(lines), 10_001, "the lines, with the server's marker")


def progress(pool: HarnessPool) -> None:
    """An attempt that stops saving progress is stopped, and the next attempt begins with the saved progress."""
    hold = pool.shared.hold()
    hold.release(2)
    run = pool.shared.run("note", hold.input(lines=0), progress_timeout=2, retry=Retry(1, interval=0.01))

    expect(result(run), {"by": 1}, "the progress that attempt 2 began with")
    expect(hold.await_reason(), "TIMEOUT", "the reason")
