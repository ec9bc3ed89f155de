"""A thousand open runs go through every kind of deploy, with real worker processes and new runs all the while."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from lib.processes import Server, Worker, wait_until
from perdure import AsyncClient, AsyncRun
from tests.support.cluster import Cluster, execute

OPEN_RUNS = 1000
PROGRAM = """
import os
from perdure import App, Context, workflow

app = App()
ledger = os.open("ledger", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@app.handler
async def work(name: str, ctx: Context) -> None:
    os.write(ledger, f"{ctx.run_id} {name}\\n".encode())
"""
WORKFLOW = """
@app.workflow(name="order", version={version}, on_error="stall")
async def order_{version}() -> None:
    await work({first_step!r})
    while (step := await workflow.wait_for_signal("go", str)) != "end":
        await work({step})
"""


def release(*first_steps, step="step"):
    """Return a program with a version of the workflow for each first step. Another first step breaks a replay."""
    versions = (
        WORKFLOW.format(version=n, first_step=each, step=step) for n, each in enumerate(first_steps, 1)
    )
    return PROGRAM + "".join(versions)


class Fleet:
    def __init__(self, cluster, db):
        self._cluster, self._db = cluster, db
        self.run_ids = []

    def deploy(self, name, program):
        cluster = self._cluster
        (cluster.folder / f"{name}.py").write_text(program)
        flags = ("--worker-id", name)
        worker = cluster.enter_context(Worker(f"{name}:app", cluster.address, *flags, cwd=cluster.folder))
        wait_until(lambda: name in [each.id for each in cluster.client.workers()], "the worker to connect")
        return worker

    def for_each(self, items, call):
        async def run():
            async with AsyncClient(self._cluster.address) as client:
                return await asyncio.gather(*(call(client, each) for each in items))

        return asyncio.run(run())

    def start(self, count):
        self.run_ids += [
            run.id for run in self.for_each(range(count), lambda client, _: client.start("order"))
        ]
        wait_until(lambda: self.count("SUSPENDED") == len(self.run_ids), "the runs to begin", seconds=120)

    def signal(self, step, run_ids=None):
        self.for_each(run_ids or self.run_ids, lambda client, each: AsyncRun(client, each).signal("go", step))

    def await_step(self, step, count):
        """Wait until so many runs have done the step and await their next signal. None may stall meanwhile."""
        signal_waits = "SELECT count(*) FROM perdure_stages WHERE status = 'WAITING_FOR_SIGNAL'"

        def is_done():
            assert self.count("STALLED") == 0
            return self.done(step) == count and execute(self._db, signal_waits) == [(count,)]

        wait_until(is_done, f"{count} runs to do step {step}", seconds=120)

    def count(self, status):
        query = f"SELECT count(*) FROM perdure_stages WHERE position = 0 AND name = 'order' AND status = '{status}'"
        return execute(self._db, query)[0][0]

    def done(self, step):
        return sum(line.endswith(f" {step}") for line in self.ledger())

    def ledger(self):
        return (self._cluster.folder / "ledger").read_text().splitlines()


def test_no_run_fails_or_repeats_a_step_through_a_new_version_a_breaking_change_a_rollback_and_a_typo(
    stack, tmp_path
):
    db = f"sqlite:///{tmp_path}/deploys.db"
    cluster = stack.enter_context(Cluster(stack.enter_context(Server(db)), tmp_path))
    fleet, stopped = Fleet(cluster, db), Event()
    first = fleet.deploy("first", release("a"))

    def keep_busy():
        while not stopped.is_set():
            cluster.client.start("work", "load").result(120)

    load = stack.enter_context(ThreadPoolExecutor(1)).submit(keep_busy)
    stack.callback(stopped.set)
    fleet.start(OPEN_RUNS - 200)

    # A breaking change with a new version. The old worker drains while the runs are at work.
    second = fleet.deploy("second", release("a", "b"))
    fleet.signal("one")
    first.stop()
    fleet.await_step("one", OPEN_RUNS - 200)
    fleet.start(200)
    assert [(each.version, each.open_runs) for each in cluster.client.versions()] == [(1, 800), (2, 200)]

    # A breaking change with no new version, while the old worker is still there.
    third = fleet.deploy("third", release("changed", "changed"))
    fleet.signal("two")
    fleet.await_step("two", OPEN_RUNS)

    # The old worker drains, so that nothing fits, and then the change is rolled back.
    second.stop()
    fleet.signal("three", fleet.run_ids[::4])
    wait_until(lambda: fleet.count("STALLED") == OPEN_RUNS // 4, "the runs to stall", seconds=120)
    rolled_back = fleet.deploy("rolled_back", release("a", "b"))
    wait_until(lambda: fleet.done("three") == OPEN_RUNS // 4, "the stalled runs to go on", seconds=120)
    third.stop()

    # A typo, which the runs meet only in their next step, and its fix.
    typo = fleet.deploy("typo", release("a", "b", step="stpe if step == 'four' else step"))
    rolled_back.stop()
    fleet.signal("four", fleet.run_ids[::4])
    wait_until(lambda: fleet.count("STALLED") == OPEN_RUNS // 4, "the runs to stall", seconds=120)
    assert "NameError: name 'stpe'" in wait_until(
        lambda: "stalled" in (text := cluster.client.get_run(fleet.run_ids[0]).view().waiting_on) and text
    )
    fleet.signal("end")
    fleet.deploy("fixed", release("a", "b"))
    wait_until(lambda: fleet.count("COMPLETED") == OPEN_RUNS, "the runs to complete", seconds=120)
    typo.stop()

    stopped.set()
    load.result()
    assert max(Counter(fleet.ledger()).values()) == 1
    assert [fleet.done(step) for step in ("a", "b", "changed", "three", "four")] == [800, 200, 0, 250, 250]
    assert "Traceback" not in cluster.server.output
