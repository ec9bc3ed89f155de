"""Each run that the first release stored: how it got there, what finishes it, and how it must end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure import Pipeline, Stage
from tests.compat import agents
from tests.compat import app as code
from tests.compat.app import CARD, DAY, HOUR, SESSION, effect, fragile, outputs, patient

# The result is drawn by chance, so it must be the one that the release gave when it finished the same run.
AS_RELEASED = object()


@dataclass
class Case:
    """The actions are listed in the order in which they happen. Each takes the session and the run."""

    work: Any
    input: Any = None
    options: dict = field(default_factory=dict)
    starts_in_second_deploy: bool = False

    first_deploy: Sequence = ()
    between_deploys: Sequence = ()
    second_deploy: Sequence = ()
    # With no worker up, just before the upgrade and just after it.
    last: Sequence = ()
    first: Sequence = ()
    after: Sequence = ()

    status: str = "COMPLETED"
    # The run's result, or the code of its error.
    result: Any = None
    # The effects that were done before the upgrade, and are rightly done again.
    repeats: Sequence = ()


def do(method, *args, **options):
    return lambda session, run: getattr(run, method)(*args, **options)


def signals(*names):
    return [do("signal", name, name) for name in names]


def lease(handler, **offer):
    return lambda session, run: session.lease(handler, **offer)


def finish_lease(handler):
    return lambda session, run: session.finish_lease(handler)


def steps(name, *handlers, **options):
    """A pipeline whose stages are named a, b, c and so on, each with its name as its input."""
    pipeline = Pipeline(name, **options)
    for stage, handler in zip("abcdef", handlers, strict=False):
        pipeline.stage(stage, handler, stage)
    return pipeline


def gated(work, result, **fields):
    return Case(work, after=[OPEN_GATE], result=result, **fields)


OPEN_GATE, CANCEL, RERUN, NEXT = (
    do("approve", "gate", by="ada"),
    do("cancel"),
    do("rerun"),
    do("signal", "next"),
)
CONTEXT = {"values": {"guest": True, "items": []}, "secrets": {"card": CARD}}
SHIPPED = ["reserved", "charged", "shipped"]

PIPELINES = {
    "completed": Case(
        steps("completed", effect, effect, labels={"team": "shop"}).event("e", outputs), result={"b": "b"}
    ),
    "completed, rerun by name": Case(
        steps("again", effect, effect, effect), after=[do("rerun", "b")], result="c", repeats=["b", "c"]
    ),
    "failed": Case(
        Pipeline("failed")
        .stage("a", code.declined)
        .stage("b", effect, "b")
        .stage("c", effect, "c", run_if_failed=True),
        status="FAILED",
        result="DECLINED",
    ),
    "failed, rerun": Case(steps("rerun", effect, fragile, effect), after=[RERUN], result="c"),
    "failed, rerun by name": Case(
        steps("named", effect, fragile, effect), after=[do("rerun", "b")], result="c"
    ),
    "failed twice": Case(steps("twice", effect, fragile), first_deploy=[RERUN], after=[RERUN], result="b"),
    "failed, skipped": Case(steps("skip", fragile, effect), after=[do("skip", "a")], result="b"),
    "skipped": Case(steps("skipped", fragile, patient, effect), first_deploy=[do("skip", "a")], result="c"),
    "cancelled": Case(steps("cancelled", effect, patient), first_deploy=[CANCEL], status="CANCELLED"),
    "cancelled, rerun": Case(
        steps("revived", effect, patient, effect), first_deploy=[CANCEL], after=[RERUN], result="c"
    ),
    "paused": Case(
        steps("paused", patient, effect), first_deploy=[do("pause")], after=[do("resume")], result="b"
    ),
    "delayed": Case(steps("delayed", effect, effect), options={"delay": HOUR}, result="b"),
    "ready": Case(steps("ready", effect, "remote", effect), result="c"),
    "retry scheduled": Case(steps("retry", effect, patient, effect), result="c"),
    "lost lease": Case(
        steps("lost", "remote-lost", effect), between_deploys=[lease("remote-lost")], result="b"
    ),
    "live lease, reported": Case(
        steps("live", "remote-live", effect),
        last=[lease("remote-live")],
        first=[finish_lease("remote-live")],
        result="b",
    ),
    "live lease, abandoned": Case(
        steps("abandoned", "remote-gone", effect), last=[lease("remote-gone")], result="b"
    ),
    "poll": Case(steps("poll", code.track), result={"state": "delivered"}),
    "progress": Case(steps("progress", code.copy_rows), result={"row": 700}),
    "sleep": Case(
        Pipeline("sleep").sleep("past", 10).sleep("pending", DAY).stage("a", effect, "a"), result="a"
    ),
    "approvals": gated(
        Pipeline("approvals")
        .approval("past")
        .approval("gate", "Ship it?", timeout=DAY)
        .stage("a", effect, "a"),
        "a",
        first_deploy=[do("approve", "past", by="bob", comment="Fine.")],
    ),
    "approval that times out": Case(
        Pipeline("late").approval("gate", timeout=HOUR), status="FAILED", result="TIMEOUT"
    ),
    "rejected, rerun": Case(
        Pipeline("rejected").approval("gate").stage("a", effect, "a"),
        first_deploy=[do("reject", "gate", "Too dear.", by="bob")],
        after=[RERUN, OPEN_GATE],
        result="a",
    ),
    "signals": Case(
        Pipeline("signals")
        .wait_for_signal("taken", signal="paid")
        .wait_for_signal("awaited", timeout=DAY)
        .wait_for_signal("first unread", signal="paid")
        .wait_for_signal("second unread", signal="paid")
        .wait_for_signal("new", signal="paid")
        .stage("all", outputs, depends_on=["taken", "awaited", "first unread", "second unread", "new"]),
        first_deploy=[
            do("signal", "paid", 1, id="one"),
            do("signal", "paid", 2, id="two"),
            do("signal", "paid", 3),
        ],
        after=[
            do("signal", "paid", "a duplicate", id="one"),
            do("signal", "paid", "a duplicate", id="two"),
            do("signal", "paid", 4, id="four"),
            do("signal", "awaited", {"late": True}),
        ],
        result={"taken": 1, "awaited": {"late": True}, "first unread": 2, "second unread": 3, "new": 4},
    ),
    "graph": Case(
        Pipeline("graph")
        .stage("a", effect, "a")
        .stage("b", patient, "b", depends_on=[], priority=5, labels={"side": "right"}, timeout=60)
        .stage("join", outputs, depends_on=["a", "b"]),
        result={"a": "a", "b": "b"},
    ),
    "appended": Case(
        steps("appended", code.plan).stage("all", outputs),
        after=[RERUN],
        result={"a": "a", "part": "part", "last part": "last part"},
    ),
    "appended, appender rerun": Case(
        steps("replan", code.plan), after=[do("rerun", "a")], result="a", repeats=["a"]
    ),
    "appended, removed by a rerun": Case(
        steps("removed", code.plan), last=[do("rerun", "a")], result="a", repeats=["a"]
    ),
    "appended behind an approval": Case(
        steps("proposal", code.propose, effect), after=[do("approve", "a")], result="b"
    ),
    "appended by a client": Case(
        steps("extended", patient), first_deploy=[do("append", Stage("extra", effect, "extra"))], result="a"
    ),
    "spawned": Case(
        steps("spawned", code.spawn).stage("all", outputs),
        result={"a": "a", "quick": "quick", "slow": "slow"},
    ),
    "secrets": gated(
        Pipeline("secrets", **CONTEXT)
        .stage("sign in", code.sign_in)
        .approval("gate")
        .stage("values", code.values),
        {"card": CARD, "session": SESSION, "user": "ada", "items": []},
    ),
    "held by concurrency": Case(
        Pipeline("one at a time")
        .stage("a", "remote-held", "a")
        .stage("b", "remote-held", "b", depends_on=[]),
        last=[lease("remote-held")],
        first=[finish_lease("remote-held")],
        result="b",
    ),
    "held by a rate": Case(steps("hourly", effect, effect, effect, labels={"customer": "ada"}), result="c"),
    "held by a breaker": Case(steps("broken", fragile, effect), result="b"),
}

WORKFLOWS = {
    "sequence": gated(
        code.sequence,
        [
            "a 1",
            "a 2",
            "a 3",
            "a 4",
            "ada",
            {"effect": "a 1", "effect#2": "a 2", "named": "a 3", "effect#3": "a 4"},
        ],
        input="a",
    ),
    "workflow that has not begun": Case(
        Pipeline("unbegun").approval("gate").stage("child", code.child, "ada"),
        last=[OPEN_GATE],
        result="ada charged",
    ),
    "workflow completed": Case(code.turning, first_deploy=[OPEN_GATE], result="second"),
    "outcome not yet seen": Case(code.turning, last=[OPEN_GATE], result="second"),
    "gather": Case(code.gathering, after=signals("c"), result=["a", "b", "c", {"state": "delivered"}]),
    "task group": Case(code.grouping, after=signals("c"), result=["a", "b", "c"]),
    "wait": Case(
        code.waiting, first_deploy=signals(*"jcahbdigfey"), after=signals(*"zx"), result=AS_RELEASED
    ),
    "as_completed": Case(
        code.completing,
        first_deploy=signals(*"ca"),
        after=signals(*"db"),
        result=[f"saw {each}" for each in "cadb"],
    ),
    "as_completed over a set": Case(
        code.completing_a_set,
        first_deploy=[do("approve", "finance", by="fay")],
        after=[do("approve", "legal", by="lee")],
        result=["saw a", "saw b", "saw c", "saw fay", "saw lee"],
    ),
    "timeouts": Case(code.timing_out, result=["past", "pending", "in time"]),
    "timers": Case(code.sleeping, result=10 + DAY),
    "races": Case(
        code.racing, first_deploy=signals("right"), after=signals("left"), result=["right", "left"]
    ),
    "shield": Case(code.shielding, result="payment"),
    "background task": Case(
        code.listening,
        first_deploy=[do("signal", "add", "a", id="a")],
        last=[do("signal", "add", "b"), do("signal", "add", "c", id="c")],
        after=[do("signal", "add", "a duplicate", id="a"), do("signal", "add", "d")],
        result=["a", "b", "c", "d"],
    ),
    "semaphore": Case(code.limiting, result=["a", "b", "c", "d"]),
    "children": Case(code.parent, result=["ada charged", "bob charged", "cy charged"]),
    "continued": Case(code.counting, 0, first_deploy=[NEXT, NEXT], last=[NEXT, NEXT], after=[NEXT], result=4),
    "continued, with an open step": Case(code.billing, 0, result="month 3"),
    "continued in a child": Case(code.subscribing, result=["before the child", "month 3", "after the child"]),
    "patched, on the old path": gated(code.patching, ["old", "later"]),
    "patched, on the new path": gated(code.patching, ["new", "later"], starts_in_second_deploy=True),
    "patched, with two answers": gated(
        code.patching_twice, ["first False", "second True"], second_deploy=signals("go")
    ),
    "patched, and no longer asked": gated(code.patch_removed, "end"),
    "values": gated(
        Pipeline("values", **CONTEXT).stage("publishing", code.publishing),
        {"card": CARD, "items": ["lamp"], "state": "shipped"},
    ),
    "start": gated(code.starting, True),
    "uuid and random": gated(code.drawing, AS_RELEASED),
    "caught failures": gated(
        code.catching,
        ["DECLINED {'bank': 51}", "BUSINESS_REJECTED None", "TIMEOUT None"],
        first_deploy=[do("reject", "refused", "No.")],
    ),
    "compensating": Case(code.compensating, "gate", first_deploy=[CANCEL], status="CANCELLED"),
    "compensating in a child": Case(code.compensating_parent, first_deploy=[CANCEL], status="CANCELLED"),
    "cancel not yet seen": Case(code.compensating, "gate", last=[CANCEL], status="CANCELLED"),
    "cancel that waits for a step to stop": Case(
        code.compensating, "remote-stopping", last=[lease("remote-stopping"), CANCEL], status="CANCELLED"
    ),
    "cancelled after the upgrade": Case(code.compensating_parent, after=[CANCEL], status="CANCELLED"),
    "cancelled by force": Case(
        code.compensating, "gate", first_deploy=[do("cancel", force=True)], status="CANCELLED"
    ),
    "stalled": Case(code.stalling, second_deploy=[OPEN_GATE], result="second"),
    "turn whose worker is gone": Case(
        code.racing,
        last=[*signals("left"), lease("racing", workflow=True)],
        after=signals("right"),
        result=["left", "right"],
    ),
    "workflow timeout, met": gated(code.limited_in_time, "second"),
    "workflow timeout, missed": Case(code.limited_in_time, status="FAILED", result="TIMEOUT"),
    "workflow retry": Case(
        code.retrying, "ada", first_deploy=signals("order"), result=["order", "ada charged"]
    ),
    # The release removed the finished step when it scheduled the retry, so its output is gone.
    "workflow retry after a finished step": Case(
        code.retrying_after_a_step, result=SHIPPED, repeats=["reserved"]
    ),
    "workflow retry beside a sibling": gated(
        code.retrying_parent, [["order", "ada charged"], "bob charged"], first_deploy=signals("order")
    ),
    "workflow failed": Case(code.failing, status="FAILED", result="TRANSPORT_UNAVAILABLE"),
    "workflow failed, rerun": Case(code.failing, after=[RERUN], result=SHIPPED),
    "workflow failed twice": Case(code.failing, first_deploy=[RERUN], after=[RERUN], result=SHIPPED),
    "workflow rerun, not yet resumed": Case(code.failing, last=[RERUN], result=SHIPPED),
    "workflow failed, rerun from the step": Case(
        code.failing, after=[do("rerun", "fragile")], result=SHIPPED
    ),
    "workflow failed, rerun from an earlier step": Case(
        code.failing, after=[do("rerun", "effect", force=True)], result=SHIPPED, repeats=["reserved"]
    ),
    "workflow failed, rerun afresh": Case(
        code.failing, after=[do("rerun", "failing")], result=SHIPPED, repeats=["reserved"]
    ),
    "workflow failed, its step removed by a rerun": gated(
        code.failing_after_the_gate,
        "charged",
        first_deploy=[OPEN_GATE, do("rerun", "failing_after_the_gate")],
    ),
    "workflow failed and compensated, rerun": Case(
        code.failing_and_compensating, after=[do("rerun", force=True)], result="charged"
    ),
    "child failed, rerun": Case(code.failing_parent, after=[RERUN], result=["parent began", *SHIPPED]),
    "child failed, parent rerun afresh": Case(
        code.failing_parent,
        after=[do("rerun", "failing_parent")],
        result=["parent began", *SHIPPED],
        repeats=["parent began", "reserved"],
    ),
    "child failed, removed by a rerun": Case(
        code.failing_parent,
        last=[do("rerun", "failing_parent")],
        result=["parent began", *SHIPPED],
        repeats=["parent began", "reserved"],
    ),
}

# A new run of these workflows would go another way. A stored one must keep its past.
FIRST_RULES = {
    "caught a bad signal": Case(
        code.caught_a_bad_signal,
        first_deploy=[do("signal", "amount", "a lot")],
        after=[do("signal", "amount", 5)],
        result=["VALIDATION_ERROR", 5],
    ),
    "caught an unfit output": gated(code.caught_an_unfit_output, "VALIDATION_ERROR"),
    "forgot an await": gated(code.forgot_an_await, "end"),
    "lost a task": gated(code.lost_a_task, "end"),
    "continued in a task": gated(code.continued_in_a_task, "end"),
    "read the clock": gated(code.read_the_clock, "end"),
    "missed a timeout": gated(code.missed_a_timeout, "as Failure"),
    "missed a subclass": gated(code.missed_a_subclass, "as Failure"),
    "mistook a twin": gated(code.mistook_a_twin, "Approved"),
    "read signals by name": gated(
        code.read_signals_by_name, ["left", "right"], first_deploy=signals("right", "left", "go")
    ),
    "shield cut by a cancel": Case(code.shield_cut_by_cancel, first_deploy=[CANCEL], status="CANCELLED"),
    "agent told of an exception": Case(
        agents.support, "fragile refund", after=[do("approve", "refund")], result="called fragile, refund"
    ),
}

AGENTS = {
    "agent completed": Case(agents.support, "effect", result="called effect"),
    "agent in its tools": Case(
        agents.support, "effect patient look_up", result="called effect, patient, look_up"
    ),
    "agent in its own tool": Case(agents.support, "look_up effect", result="called look_up, effect"),
    "agent at an approval": Case(
        agents.support, "effect refund", after=[do("approve", "refund")], result="called effect, refund"
    ),
    "agent in a conversation": Case(
        agents.chat,
        "effect",
        first_deploy=[do("signal", "message", "effect")],
        after=[do("signal", "message", "effect"), do("signal", "message")],
        result="called effect, effect, effect",
    ),
}

CASES = PIPELINES | WORKFLOWS | FIRST_RULES | AGENTS
