"""An entity's calls run one at a time, and its state commits with each call's result."""

import asyncio
import json
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    Field,
    create_model,
    model_serializer,
    model_validator,
)

from perdure import (
    App,
    Conflict,
    Failure,
    HistoryMismatch,
    InvalidRequest,
    Policy,
    RunCancelled,
    RunFailed,
    workflow,
)
from perdure.testing import replay
from perdure.v1.entity_service_pb2 import GetEntityRequest
from perdure_server.store.queries import masks
from tests.support.timed import DAY, HOUR


class Overdrawn(Failure):
    pass


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def Account(timed, events, broken):
    @timed.handler
    def book(entry: str):
        if entry in broken:
            raise Failure(f"{entry} is broken")
        events.append(entry)

    @timed.app.entity
    class Account(BaseModel):
        balance: Decimal = Decimal(0)
        notes: list[str] = []

        async def add(self, amount: Decimal) -> Decimal:
            self.balance += amount
            if self.balance < 0:
                raise Overdrawn("not enough money", retryable=False)
            return self.balance

        async def note(self, text: str) -> list[str]:
            self.notes.append(text)
            await book(text)
            await asyncio.sleep(10)
            return self.notes

        async def pay(self, to: str) -> str:
            await asyncio.sleep(1)
            await self.add(Decimal(-1))
            await workflow.entity(Account, to).call(Account.add, Decimal(1))
            return workflow.key

        async def relay(self, keys: list[str]) -> None:
            await workflow.entity(Account, keys[0]).call(Account.relay, keys[1:]) if keys else None

        async def renew(self) -> None:
            workflow.continue_as_new()

        def helper(self):
            pass

    return Account


def test_a_call_gives_its_result_and_commits_the_state(timed, Account):
    account = timed.client.entity(Account, "a")
    assert (account.state(), timed.client.entities(Account)) == (Account(), [])
    assert account.call(Account.add, Decimal("1.50")) == Decimal("1.50")
    assert account.call(Account.note, "first") == ["first"]
    assert account.state() == Account(balance=Decimal("1.50"), notes=["first"])

    summary = timed.client.runs(key="a")[0]
    assert (summary.name, summary.key, summary.method) == ("Account", "a", "note")
    replay(timed.app, timed.client.get_run(summary.id).history())


def test_entities_and_methods_can_be_named_by_string(timed, Account):
    account = timed.client.entity("Account", "a")
    assert (account.state(), account.call("add", 2), account.call("add", 1, returns=Decimal)) == ({}, "2", 3)
    assert account.state() == {"balance": "3", "notes": []}


def test_a_dataclass_works_too(timed):
    @timed.app.entity(name="tally")
    @dataclass
    class Tally:
        seen: set[int] = field(default_factory=set)

        async def see(self, number: int = 0) -> int:
            self.seen.add(number)
            return len(self.seen)

    tally = timed.client.entity(Tally, "t")
    assert [tally.call(Tally.see, 1), tally.call(Tally.see), tally.call("see", 1)] == [1, 2, 2]
    assert (tally.state(), timed.client.entities("tally")) == (Tally({0, 1}), ["t"])


def test_calls_on_one_key_go_in_order_and_keys_run_in_parallel(timed, Account, events):
    a, b = (timed.client.entity(Account, key) for key in "ab")
    delayed = a.send(Account.note, "delayed", delay=15)
    runs = [a.send(Account.note, f"a{number}") for number in range(3)]
    b.send(Account.note, "b0")
    timed.advance(16)
    assert (sorted(events), runs[2].view().waiting_behind) == (["a0", "a1", "b0"], runs[1].id)
    assert a.state().notes == ["a0"]
    a.send(Account.note, "last")
    assert delayed.result(10) == ["a0", "a1", "a2", "delayed"]


def test_a_failed_or_cancelled_call_changes_no_state_and_leaves_the_entity_in_service(timed, Account):
    account = timed.client.entity(Account, "a")
    with pytest.raises(RunFailed, match="not enough money"):
        account.call(Account.add, Decimal(-1))
    assert timed.client.entities(Account) == []

    run = account.send(Account.note, "cancelled")
    timed.advance()
    run.cancel()
    with pytest.raises(RunCancelled):
        run.result(10)
    assert account.call(Account.add, Decimal(1)) == 1
    assert account.state().notes == []


def test_a_cancelled_call_that_returns_anyway_changes_no_state(timed):
    @timed.app.entity
    class Stubborn(BaseModel):
        count: int = 0

        async def work(self) -> None:
            self.count += 1
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(HOUR)

    stubborn = timed.client.entity(Stubborn, "s")
    run = stubborn.send(Stubborn.work)
    timed.advance()
    run.cancel()
    assert (run.wait(10).status, stubborn.state().count) == ("CANCELLED", 0)


def test_the_same_id_is_the_same_call_of_that_entity(timed, Account):
    a, b = (timed.client.entity(Account, key) for key in "ab")
    assert [each.call(Account.add, Decimal(1), id="1") for each in (a, a, b)] == [1, 1, 1]
    assert a.send(Account.add, Decimal(1), id="1").existed
    with pytest.raises(Conflict, match="the call's id belongs to run"):
        a.call(Account.add, Decimal(2), id="1")


def test_a_timeout_of_the_caller_cancels_nothing(timed, Account):
    account = timed.client.entity(Account, "a")
    holder = account.send(Account.note, "holds the key")
    holder.pause()
    with pytest.raises(TimeoutError, match=f"run {holder.id}, which is paused, has key 'a'"):
        account.call(Account.add, Decimal(1), timeout=0)
    holder.resume()
    assert account.call(Account.add, Decimal(1)) == 2


def test_a_failed_call_can_be_rerun_only_until_a_later_one_has_begun(timed, Account, broken):
    account = timed.client.entity(Account, "a")
    broken.update(["first", "second"])
    first = account.send(Account.note, "first")
    first.wait(10)
    broken.remove("first")
    first.rerun()
    behind = account.send(Account.note, "second")
    assert (first.result(10), behind.wait(10).status) == (["first"], "FAILED")
    with pytest.raises(Conflict, match="has completed"):
        first.rerun("Account.note")

    later = account.send(Account.add, Decimal(-1))
    later.wait(10)
    for attempt in (behind.preview_rerun, behind.rerun):
        with pytest.raises(Conflict, match=f"later call {later.id} has begun"):
            attempt()
    assert account.state().notes == ["first"]


def test_an_open_call_cannot_be_skipped_and_a_failed_one_can(timed, Account):
    account = timed.client.entity(Account, "a")
    with pytest.raises(Conflict, match="would take a skip for success; cancel it"):
        account.send(Account.note, "open").skip("Account.note")
    failed = account.send(Account.add, Decimal(-1))
    failed.wait(10)
    failed.skip("Account.add")
    assert (failed.wait(10).status, account.state()) == ("COMPLETED", Account(notes=["open"]))


def test_delete_takes_its_turn_and_a_later_call_starts_afresh(timed, Account):
    account = timed.client.entity(Account, "a")
    account.send(Account.note, "before")
    account.delete()
    assert (account.state(), timed.client.entities(Account)) == (Account(), [])
    assert account.call(Account.note, "after") == ["after"]
    timed.client.entity(Account, "never used").delete()


def test_the_keys_are_listed_in_pages(timed, Account):
    keys = [f"{letter}{number}" for letter in "ab" for number in range(3)]
    for key in reversed(keys):
        timed.client.entity(Account, key).call(Account.add, Decimal(1))
    timed.client.entity(Account, "a1").delete()
    assert timed.client.entities(Account, limit=4) == ["a0", "a2", "b0", "b1"]
    assert timed.client.entities(Account, prefix="b") == keys[3:]


def test_an_idle_entity_expires_but_not_during_a_call(timed):
    @timed.app.entity(idle_ttl=DAY)
    class Session(BaseModel):
        visits: int = 0

        async def visit(self, seconds: float) -> int:
            self.visits += 1
            await asyncio.sleep(seconds)
            return self.visits

    session = timed.client.entity(Session, "s")
    session.call(Session.visit, 0)
    timed.advance(DAY - 1)
    assert session.call(Session.visit, 2 * DAY) == 2
    timed.advance(DAY - 1)
    assert session.state().visits == 2
    timed.advance(1)
    assert (session.state().visits, timed.client.entities(Session), session.call(Session.visit, 0)) == (
        0,
        [],
        1,
    )


def test_deleting_the_calls_leaves_the_state_and_its_secrets_masked(timed, Account):
    @timed.app.workflow
    async def teller():
        await workflow.entity(Account, "a").call(Account.note, workflow.values["pin"])

    timed.start(teller, secrets={"pin": "hush-hush"}).result(10)
    for each in timed.client.runs():
        timed.client.get_run(each.id).delete()
    timed.restart(after=1)

    account = timed.client.entity(Account, "a")
    run = account.send(Account.note, "later")
    assert run.result(10) == account.state().notes == ["hush-hush", "later"]
    viewed = timed.raw.entities.GetEntity(GetEntityRequest(entity={"name": "Account", "key": "a"}))
    assert "hush-hush" not in f"{viewed}{run.view()}{run.history()}"
    assert "[REDACTED]" in viewed.state_json


def test_workflow_code_calls_sends_reads_and_deletes(timed, Account):
    @timed.app.workflow
    async def teller():
        account = workflow.entity(Account, "a")
        new = await account.state()
        await workflow.get_run(await account.send(Account.add, Decimal(2))).result()
        for caught in (Overdrawn, RunFailed):
            with suppress(caught):
                await account.call(Account.add, Decimal(-5))
        payer = await account.call(Account.pay, "b")
        left = await account.state()
        await account.delete()
        return [str(new.balance), payer, str(left.balance)]

    run = timed.start(teller)
    assert re.search(
        "waiting for call 'pay' of Account 'a', which is run [0-9a-f]{26}$", run.view().waiting_on
    )
    assert (run.result(10), timed.client.entities(Account)) == (["0", "a", "1"], ["b"])
    replay(timed.app, run.history())


@pytest.mark.parametrize("keys", ["a", "bca"])
def test_a_chain_of_calls_that_returns_to_its_entity_fails_at_once(timed, Account, keys):
    cycle = " -> ".join(f"Account '{key}'" for key in (("a" + keys)[-2], *("a" + keys)[:-1]))
    with pytest.raises(RunFailed, match=f"deadlock, since each of these waits for the next: {cycle}$"):
        timed.client.entity(Account, "a").call(Account.relay, list(keys))
    assert timed.client.runs(status="RUNNING") == []


def test_of_two_calls_that_would_wait_for_each_other_one_fails_and_the_other_goes_on(timed, Account):
    a, b = (timed.client.entity(Account, key) for key in "ab")
    for each in (a, b):
        each.call(Account.add, Decimal(5))
    views = [run.wait(10) for run in (a.send(Account.pay, "b"), b.send(Account.pay, "a"))]
    assert sorted(view.status for view in views) == ["COMPLETED", "FAILED"]
    assert {a.state().balance, b.state().balance} == {4, 6}
    assert "deadlock" in "".join(view.error.message for view in views if view.error)


def test_bad_calls_are_refused_by_name_and_harm_nothing(timed, Account):
    typed, named = timed.client.entity(Account, "a"), timed.client.entity("Account", "a")
    for method, input, message in (
        (
            "withdraw",
            1,
            "has no method 'withdraw' that can be called; its public async methods are add, note",
        ),
        ("helper", None, "has no method 'helper'"),
        ("model_dump", None, "has no method 'model_dump'"),
        ("add", "much", "input: Input should be a valid decimal"),
        ("add", None, "input: "),
        ("renew", 1, "takes no input"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            typed.call(method, input)
        with pytest.raises(RunFailed, match=f"VALIDATION_ERROR: .*{message}"):
            named.call(method, input)

    with pytest.raises(RunFailed, match="cannot continue as new"):
        typed.call(Account.renew)
    with pytest.raises(InvalidRequest, match="is not an entity"):
        timed.client.entity(Overdrawn, "a")
    with pytest.raises(InvalidRequest, match="the entity's key must be a string"):
        timed.client.entity(Account, 7)
    with pytest.raises(InvalidRequest, match=r"call an entity with client\.entity"):
        timed.client.start(Account)
    assert typed.call(Account.add, Decimal(1)) == 1


def test_a_class_that_cannot_be_an_entity_is_refused_when_it_is_defined():
    class Plain:
        async def work(self): ...

    class Required(BaseModel):
        owner: str

        async def work(self): ...

    class Blocking(BaseModel):
        def work(self): ...

    class Selfless(BaseModel):
        async def work(): ...

    class Greedy(BaseModel):
        async def work(self, one, two): ...

    @dataclass
    class Unannotated:
        items = []  # noqa: RUF012

        async def work(self): ...

    for cls, message in (
        ("Cart", "by keyword"),
        (Selfless, "Selfless.work needs self"),
        (Greedy, "Greedy.work may take only one input"),
        (Unannotated, "Unannotated.items has no annotation"),
        (Plain, "model or a dataclass"),
        (Required, "'owner'.*default"),
        (Blocking, "async def"),
    ):
        with pytest.raises(TypeError, match=message):
            App().entity(cls)


def test_a_generated_default_is_the_same_on_replay_and_is_kept(timed):
    @timed.app.entity
    class Device(BaseModel):
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

        async def ping(self) -> list[uuid.UUID]:
            workflow.values["id"] = str(self.id)
            await asyncio.sleep(10)
            return [self.id]

    run = timed.client.entity(Device, "d").send(Device.ping)
    timed.advance()
    shown = run.view().values["id"]
    timed.restart(after=1)
    device = timed.client.entity(Device, "d")
    assert str(device.call(Device.ping)[0]) == str(device.state().id) == shown


def deploy(timed, retired_fields=(), **fields):
    """Restart with an entity `Counter` that has these integer fields, and whose method adds 1 to each."""

    async def bump(self) -> dict:
        for name in fields:
            setattr(self, name, getattr(self, name) + 1)
        return self.model_dump()

    timed.app = App()
    timed.app.entity(retired_fields=retired_fields)(
        type("Counter", (BaseModel,), {"__annotations__": dict.fromkeys(fields, int), "bump": bump} | fields)
    )
    timed.restart(after=1)
    return timed.client.entity("Counter", "c")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"count": Field(0, le=0)}, "cannot read its state: state.count"),
        ({"total": 0}, "would lose part of its state"),
    ],
)
def test_state_that_does_not_fit_stalls_the_call_until_a_deploy_mends_that(timed, fields, reason):
    deploy(timed, count=0).call("bump")
    run = deploy(timed, **fields).send("bump")
    timed.advance()
    assert "stalled until matching code is deployed" in run.view().waiting_on
    assert reason in run.view().waiting_on
    with pytest.raises(HistoryMismatch, match=reason):
        replay(timed.app, run.history())
    with pytest.raises(InvalidRequest, match=f"entity Counter 'c' {reason}"):
        timed.client.entity(timed.app.handlers["entity:Counter"].cls, "c").state()

    deploy(timed, count=0, added=10)
    assert timed.client.get_run(run.id).result(10) == {"count": 2, "added": 11}


def test_a_renamed_field_stalls_the_call_even_if_the_last_call_ran_on_code_without_it(timed):
    deploy(timed, count=0, added=10).call("bump")
    deploy(timed, count=0).call("bump")
    run = deploy(timed, count=0, renamed=0).send("bump")
    timed.advance()
    assert "no field reads the stored 'added'" in run.view().waiting_on
    assert "retired_fields" in run.view().waiting_on

    deploy(timed, count=0, renamed=Field(0, validation_alias=AliasChoices("renamed", "added")))
    assert timed.client.get_run(run.id).result(10) == {"count": 3, "renamed": 12}


def test_a_retired_field_of_a_nested_record_is_named_by_its_path(timed):
    class Sized(BaseModel):
        name: str
        size: int = 0

    class Later(BaseModel):
        dollars: int = 0
        items: list[Sized] = []

        async def add(self) -> None: ...

    deploy_class(timed, Priced).call("add")
    deploy_class(timed, Later, retired_fields=["note"])
    with pytest.raises(InvalidRequest, match=r"no field reads the stored 'items\.note'"):
        timed.client.entity(Later, "s").state()
    deploy_class(timed, Later, retired_fields=["items.note"]).call("add")
    assert [each.size for each in timed.client.entity(Later, "s").state().items] == [0, 0]


def test_a_retired_field_keeps_its_value_and_is_not_taken_for_a_renamed_one(timed):
    assert deploy(timed, count=0, added=10).call("bump") == {"count": 1, "added": 11}
    assert deploy(timed, count=0).call("bump") == {"count": 2}
    assert deploy(timed, ["added"], count=0, third=20).call("bump") == {"count": 3, "third": 21}
    assert deploy(timed, count=0, added=0, third=0).call("bump") == {"count": 4, "added": 12, "third": 22}


def deploy_cart(timed, item_type):
    timed.app = App()

    @timed.app.entity
    class Cart(BaseModel):
        items: list[item_type] = []
        favourites: set[item_type] = set()

        async def add(self, item: item_type) -> None:
            self.items.insert(0, item)

        async def drop(self, name: str) -> None:
            self.items = [each for each in self.items if each.name != name]

        async def like(self) -> None:
            self.favourites.add(self.items[0])

    timed.restart(after=1)
    return timed.client.entity(Cart, "c")


OldItem = create_model("Item", name=str, __config__={"frozen": True})
NewItem = create_model("Item", name=str, note=(Any, None), __config__={"frozen": True})


def test_old_code_keeps_the_new_fields_of_the_records_that_it_moves(timed):
    noon = datetime(2030, 1, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))
    cart = deploy_cart(timed, NewItem)
    for name, note in [("a", noon), ("b", "dropped"), ("c", (1, Decimal("2.50")))]:
        cart.call("add", NewItem(name=name, note=note))

    cart = deploy_cart(timed, OldItem)
    cart.call("drop", "b")
    cart.call("add", OldItem(name="d"))
    items = deploy_cart(timed, NewItem).state().items
    assert [(each.name, each.note) for each in items] == [
        ("d", None),
        ("c", (1, Decimal("2.50"))),
        ("a", noon),
    ]
    assert items[2].note.tzinfo == noon.tzinfo


def test_old_code_stalls_if_it_cannot_keep_a_new_field(timed):
    cart = deploy_cart(timed, NewItem)
    cart.call("add", NewItem(name="a", note="kept"))
    cart.call("like")
    run = deploy_cart(timed, OldItem).send("like")
    timed.advance()
    assert (
        "no field reads state.favourites.note, which is stored in an item of a set" in run.view().waiting_on
    )


def deploy_class(timed, cls, **options):
    timed.app = App()
    timed.app.entity(name="Shelf", **options)(cls)
    timed.restart(after=1)
    return timed.client.entity("Shelf", "s")


class Priced(BaseModel):
    dollars: int = 5
    items: list[NewItem] = [NewItem(name="zebra", note=1000), NewItem(name="apple", note=1)]

    async def add(self) -> None: ...


@pytest.mark.parametrize("sets_the_time", [False, True])
def test_a_field_that_a_validator_has_moved_is_not_kept_but_other_unknown_fields_are(timed, sets_the_time):
    class InCents(BaseModel):
        cents: int = 0
        read_at: int = 0

        @model_validator(mode="before")
        @classmethod
        def migrate(cls, data):
            data = data | {"read_at": time.time_ns() * sets_the_time}
            return data | {"cents": data["dollars"] * 100} if "dollars" in data else data

        async def add(self) -> int:
            self.cents += 1
            return self.cents

    deploy_class(timed, Priced).call("add")
    shelf = deploy_class(timed, InCents)
    assert [shelf.call("add") for _ in range(3)] == [501, 502, 503]
    assert shelf.state().keys() == {"cents", "read_at", "items"}


def test_a_class_with_its_own_serializer_keeps_unknown_fields(timed):
    class Serialized(BaseModel):
        dollars: int = 0

        @model_serializer(mode="wrap")
        def serialize(self, handler):
            return handler(self)

        async def add(self) -> None:
            self.dollars += 1

    deploy_class(timed, Priced).call("add")
    deploy_class(timed, Serialized).call("add")
    assert timed.client.entity("Shelf", "s").state() == Priced(dollars=6).model_dump()


def test_unknown_fields_are_never_given_to_other_items_of_a_list_that_a_validator_sorts(timed):
    class Sorted(BaseModel):
        dollars: int = 0
        items: Annotated[list[OldItem], AfterValidator(lambda items: sorted(items, key=repr))] = []

        async def add(self) -> None: ...

    deploy_class(timed, Priced).call("add")
    shelf = deploy_class(timed, Sorted)
    run = shelf.send("add")
    timed.advance(0)
    assert "no field reads state.items.note" in run.view().waiting_on
    assert shelf.state() == Priced().model_dump()


def test_a_call_of_a_method_that_a_worker_lacks_waits_for_a_deploy_if_the_caller_had_the_class(
    timed, Account
):
    account = timed.client.entity(Account, "a")
    run_id, new_app = account.send(Account.add, Decimal(5), delay=60).id, timed.app
    timed.app = App()

    @timed.app.entity(name="Account")
    class OldAccount(BaseModel):
        async def close(self) -> None: ...

    timed.restart(after=60)
    assert (
        "has no method 'add', which the caller's class has" in timed.client.get_run(run_id).view().waiting_on
    )
    timed.app = new_app
    timed.restart(after=1)
    assert timed.client.get_run(run_id).result(100) == "5"


def test_a_run_that_calls_back_an_entity_which_awaits_its_answer_is_a_deadlock(timed):
    @timed.app.entity
    class Desk(BaseModel):
        async def ask(self, run_id: str) -> str:
            return await workflow.get_run(run_id).call("ask", returns=str)

        async def ping(self) -> str:
            return "pong"

    @timed.app.workflow
    async def clerk(when: str) -> str:
        message = await workflow.receive("ask")
        ping = workflow.entity(Desk, when).call(Desk.ping)
        if when == "after replying":
            message.reply("early")
        elif when == "beside a sleep":
            ping = asyncio.create_task(ping)
            await asyncio.sleep(1)
            message.reply("late")
        try:
            return await ping
        except Conflict as conflict:
            message.reply(str(conflict))
            return "refused"

    def ask(when):
        run = timed.start(clerk, when)
        return timed.client.entity(Desk, when).call(Desk.ask, run.id).replace(run.id, "R"), run.result(10)

    assert ask("after replying") == ("early", "pong")
    assert ask("beside a sleep") == ("late", "pong")
    answer, result = ask("first")
    assert (answer.rpartition(": ")[2], result) == ("run R -> Desk 'first' -> run R", "refused")


def test_a_call_of_a_run_that_only_waits_for_the_caller_is_a_deadlock(timed):
    @timed.app.workflow
    async def waiter(run_id: str) -> None:
        await workflow.get_run(run_id).result()

    @timed.app.workflow
    async def caller() -> None:
        await workflow.get_run(await workflow.wait_for_signal("whom", str)).call("hello")

    run = timed.start(caller)
    run.signal("whom", (other := timed.start(waiter, run.id)).id)
    with pytest.raises(RunFailed, match=f"deadlock.*run {run.id} -> run {other.id} -> run {run.id}"):
        run.result(10)


def test_a_call_fails_if_the_next_call_could_not_read_what_it_left(timed):
    @timed.app.entity
    @dataclass
    class Wallet:
        cents: Annotated[int, Field(ge=0)] = 0

        @cached_property
        def euros(self):
            return self.cents / 100

        async def add(self, cents: int) -> float:
            self.cents += cents
            return self.euros

        async def misspell(self) -> None:
            self.cent = 1

    wallet = timed.client.entity(Wallet, "w")
    assert wallet.call(Wallet.add, 50) == 0.5
    with pytest.raises(
        RunFailed, match=r"does not fit its class: state.cents: .* greater than or equal to 0"
    ):
        wallet.call(Wallet.add, -51)
    with pytest.raises(RunFailed, match=r"set self.cent, which would be lost"):
        wallet.call(Wallet.misspell)
    assert (wallet.state(), wallet.call(Wallet.add, -50)) == (Wallet(50), 0)


def test_large_state_is_kept_and_too_large_state_fails_only_its_call(timed):
    @timed.app.entity
    class Document(BaseModel):
        text: str = ""

        async def extend(self, more: str) -> int:
            self.text += more
            return len(self.text)

    document = timed.client.entity(Document, "d")
    assert document.call(Document.extend, "x" * 2_000_000, id="large") == 2_000_000
    for size, what in ((200_000, "the entity's state is"), (1_500_000, "with the call's input")):
        with pytest.raises(RunFailed, match=f"PAYLOAD_TOO_LARGE: .*{what}"):
            document.call(Document.extend, "y" * size)
    assert document.call(Document.extend, "z") == len(document.state().text) == 2_000_001


def test_a_limit_on_open_runs_applies_to_calls(timed, Account, events):
    timed.client.policies.put(Policy("one", pipeline="Account", open_runs=1))
    runs = [timed.client.entity(Account, key).send(Account.note, key) for key in "ab"]
    timed.advance()
    assert events == ["a"]
    assert runs[1].result(10) == ["b"]


def test_callers_with_different_labels_can_repeat_one_request(timed, Account):
    @timed.app.workflow
    async def payer() -> list:
        balance = await workflow.entity(Account, "a").call(Account.add, Decimal(1), id="pay-1")
        return [int(balance), await workflow.start("echo", idempotency_key="once")]

    first, second = (timed.start(payer, labels={"request": each}).result(10) for each in "12")
    assert first == second == [1, timed.start("echo", idempotency_key="once").id]
    assert timed.client.get_run(first[1]).view().labels == {"request": "1"}


def test_the_name_of_a_cycle_masks_the_secrets_of_its_runs(timed):
    @timed.app.workflow
    async def awaiter():
        other = await workflow.wait_for_signal("await", str)
        await workflow.get_run(other).result()

    secretive = timed.start(awaiter, key="hush-hush", secrets={"key": "hush-hush"})
    closer = timed.start(awaiter)
    secretive.signal("await", closer.id)
    timed.advance()
    closer.signal("await", secretive.id)
    shown = repr(closer.wait(10)) + repr(closer.view())
    assert "-> awaiter" in shown
    assert "hush" not in shown


@pytest.mark.slow
def test_an_entity_and_a_called_run_keep_only_the_secrets_that_they_were_given(timed, monkeypatch):
    monkeypatch.setattr(masks, "_MAX_ROWS", 30)

    @timed.app.entity
    class Session(BaseModel):
        first: str = ""
        latest: str = ""

        async def refresh(self, token: str) -> None:
            self.first, self.latest = self.first or token, token

    @timed.app.workflow
    async def desk():
        while message := await workflow.receive("note", str):
            if message.payload:
                workflow.values["noted"] = message.payload
            message.reply()

    @timed.app.workflow
    async def caller(number: int) -> str:
        await workflow.entity(Session, "s").call(Session.refresh, workflow.values["token"])
        await workflow.get_run(desk_run.id).call("note", workflow.values["token"] if number == 30 else "")
        return "plain text"

    desk_run = timed.start(desk)
    for number in range(40):
        run = timed.start(caller, number, secrets={"token": f"token-{number}-hush"})
        run.result(10)

    assert run.view().stages["caller"].output == "plain text"
    assert desk_run.view().values == {"noted": "[REDACTED]"}
    shown = timed.raw.entities.GetEntity(GetEntityRequest(entity={"name": "Session", "key": "s"}))
    assert json.loads(shown.state_json) == {"first": "[REDACTED]", "latest": "[REDACTED]"}
    for call in timed.client.runs(name="Session"):
        assert "hush" not in str(timed.client.get_run(call.id).history())


def test_a_caller_whose_code_stops_waiting_logs_that_its_call_goes_on_and_compensates_behind_it(timed):
    @timed.app.entity
    class Stock(BaseModel):
        events: list[str] = []

        async def note(self, event: str) -> None:
            await asyncio.sleep(10 if event == "hold" else 0)
            self.events.append(event)

    @timed.app.workflow
    async def order() -> None:
        try:
            await asyncio.wait_for(workflow.entity(Stock, "lamp").call(Stock.note, "hold"), 1)
        except TimeoutError:
            await workflow.entity(Stock, "lamp").call(Stock.note, "release")

    run = timed.start(order)
    timed.advance(60)
    assert timed.client.entity(Stock, "lamp").state().events == ["hold", "release"]
    [warning] = run.logs()
    assert "its call may still take effect" in warning.message
