"""A worker may run an entity's waiting calls ahead of their turn, which must change nothing but the speed."""

import asyncio
import json
import uuid

import pytest
from pydantic import BaseModel

from perdure import Failure, Policy, Rate, workflow
from perdure._shared import limits, run_requests
from perdure._worker.workflows import turns
from perdure.testing import replay
from perdure.v1 import worker_service_pb2 as wire

OFFER = {
    "name": "entity:Tally",
    "workflow": True,
    "workflow_rules": limits.WORKFLOW_RULES,
    "local_steps": True,
}


@pytest.mark.slow
def test_quick_calls_mixed_with_other_calls_take_effect_once_in_order_and_replay(timed, note, events):
    @timed.app.entity
    class Book(BaseModel):
        entries: list[int] = []

        async def hold(self) -> None:
            await asyncio.sleep(10)

        async def enter(self, number: int) -> list:
            self.entries.append(number)
            if number % 7 == 0:
                raise Failure("unlucky")
            if number % 20 == 0:
                await note(number)
            # A replay checks these values.
            workflow.values["drawn"] = [
                workflow.random(),
                workflow.now().isoformat(),
                workflow.run_id,
            ]
            return self.entries

    book = timed.client.entity(Book, "b")
    book.send(Book.hold)
    runs = {number: book.send(Book.enter, number) for number in range(1, 61)}
    runs.pop(33).cancel()
    runs[60].wait(30)

    kept = [number for number in runs if number % 7]
    assert (book.state().entries, events) == (kept, [20, 40, 60])
    assert [runs[number].result() for number in kept] == [kept[: index + 1] for index in range(len(kept))]
    assert len({runs[number].view().values["drawn"][0] for number in kept}) == len(kept)
    for run in runs.values():
        replay(timed.app, run.history())


def test_calls_that_end_together_each_mask_the_secrets_that_their_state_had(timed):
    @timed.app.entity
    class Vault(BaseModel):
        tokens: list[str] = []

        async def fill(self, tokens: list[str]) -> None:
            await asyncio.sleep(10)
            self.tokens = tokens

        async def take(self) -> str:
            return self.tokens.pop()

    @timed.app.workflow
    async def filler(names: list[str]):
        await workflow.entity(Vault, "v").send(Vault.fill, [workflow.values[name] for name in names])

    secrets = {f"name-{number}": f"token-{number}-hush" for number in range(30)}
    timed.start(filler, list(secrets), secrets=secrets)
    timed.advance()
    runs = [timed.client.entity(Vault, "v").send(Vault.take) for _ in range(12)]
    assert [run.result(10) for run in runs] == [*secrets.values()][:-13:-1]
    assert "hush" not in str([(run.view(), run.history()) for run in runs])


def test_a_waiting_call_that_is_slow_to_await_does_not_stall_the_call_ahead(timed, monkeypatch):
    monkeypatch.setattr(turns, "_GIVE_UP_SECONDS", 1)
    spins = [True]

    @timed.app.entity
    class Counter(BaseModel):
        count: int = 0

        async def hold(self) -> None:
            await asyncio.sleep(10)

        async def add(self, may_spin: bool) -> int:
            if may_spin and spins:
                spins.pop()
                while True:
                    pass
            self.count += 1
            return self.count

    counter = timed.client.entity(Counter, "c")
    counter.send(Counter.hold)
    runs = [counter.send(Counter.add, may_spin) for may_spin in (False, False, True)]
    assert [run.result(20) for run in runs] == [1, 2, 3]
    assert not spins
    assert [len(run.view().stages["Counter.add"].attempts) for run in runs] == [1, 1, 1]


class TestProtocol:
    """The test is the worker of an entity whose state is a number."""

    @pytest.fixture(autouse=True)
    def _calls(self, cluster):
        self.raw, self.entity = cluster.raw, cluster.client.entity("Tally", uuid.uuid4().hex)
        self.runs = [self.entity.send("add", number) for number in range(5)]

    def lease(self):
        (task,) = self.raw.work.Lease(
            wire.LeaseRequest(worker_id="w", handlers=[OFFER], wait_seconds=0.01)
        ).tasks
        return task

    def leader(self):
        """End the first call with state 1, and return the task of the second."""
        first = self.lease()
        assert not first.turn.waiting_calls
        lease = {"worker_id": "w", "handlers": [OFFER]}
        request = wire.ReportResultsRequest(results=[self.result(1, first.lease_token)], lease=lease)
        (task,) = self.raw.work.ReportResults(request).tasks
        return task

    def result(self, state, token=""):
        text = json.dumps(state)
        return wire.Result(
            lease_token=token, turn={"consumed": 1, "output_json": text, "entity": {"state_json": text}}
        )

    def report(self, task, *early):
        """End the task with state 2. Each of `early` is a call's index, its state before, and its state after."""
        result = self.result(2, task.lease_token)
        for index, before, after in early:
            digest = run_requests.state_digest(json.dumps(before), "")
            result.early_results.add(
                run_id=self.runs[index].id, state_digest=digest, result=self.result(after)
            )
        for _ in range(2):
            (answer,) = self.raw.work.ReportResults(wire.ReportResultsRequest(results=[result])).answers
            assert answer.verdict == wire.VERDICT_ACCEPTED

    def test_early_results_complete_their_calls_with_no_lease(self):
        task = self.leader()
        assert [(each.run_id, each.input_json) for each in task.turn.waiting_calls] == [
            (self.runs[2].id, "2"),
            (self.runs[3].id, "3"),
        ]
        self.report(task, (2, 2, 3), (3, 3, 4))
        assert [run.result(5) for run in self.runs[:4]] == [1, 2, 3, 4]
        assert (self.entity.state(), self.lease().run_id) == (4, self.runs[4].id)

    def test_a_result_that_rests_on_a_cancelled_call_is_dropped(self):
        task = self.leader()
        self.runs[2].cancel()
        self.report(task, (2, 2, 3), (3, 3, 4))
        assert (self.entity.state(), self.lease().run_id) == (2, self.runs[3].id)

    def test_a_result_does_not_jump_the_queue(self):
        self.report(self.leader(), (3, 2, 4))
        assert (self.entity.state(), self.lease().run_id) == (2, self.runs[2].id)

    def test_a_pause_holds(self):
        task = self.leader()
        self.runs[2].pause()
        self.report(task, (2, 2, 3))
        assert (self.entity.state(), self.runs[2].view().status) == (2, "PAUSED")

    def test_a_new_limit_holds(self, cluster):
        task = self.leader()
        cluster.client.policies.put(Policy("slow", handler="entity:Tally", rate=Rate(1, per=3600)))
        self.report(task, (2, 2, 3), (3, 3, 4))
        assert self.entity.state() == 2
        cluster.client.policies.delete("slow")
