"""A replay never takes a new field's default in place of a value that is stored under the field's old name."""

import dataclasses
from typing import NotRequired

import pytest
from pydantic import BaseModel, Field, RootModel, computed_field, create_model, model_validator
from typing_extensions import TypedDict

from perdure import App, HistoryMismatch, workflow
from perdure.testing import Environment, replay
from tests.integration.workflows.test_deploys import deploy


def model(**fields):
    return create_model("Order", cents=int, **fields)


def dataclass(**fields):
    return dataclasses.make_dataclass(
        "Order", [("cents", int), *((name, *each) for name, each in fields.items())]
    )


def typed_dict(**fields):
    return TypedDict("Order", {"cents": int} | {name: NotRequired[each[0]] for name, each in fields.items()})


TEXT = (str, "")
OLD, RENAMED = model(coupon=TEXT), model(code=TEXT)
ALIASED = model(code=(str, Field("", validation_alias="coupon")))
ORDER = {"cents": 5, "coupon": "SPRING"}


def version(kind, source="signal"):
    """An app whose workflow reads a value of this kind, waits for an approval, and returns the value."""
    app = App()

    @app.workflow
    async def main(given: kind if source == "input" else None):
        if source == "signal":
            given = await workflow.wait_for_signal("order", kind)
        elif source == "output":
            given = await workflow.call("fetch", returns=kind)
        await workflow.approval("review")
        return given

    app.handler(name="fetch")(lambda: ORDER)
    return app


def history_of(kind, payload):
    with Environment(version(kind)) as env:
        run = env.client.start("main")
        run.signal("order", payload)
        env.advance()
        return run.history()


@pytest.mark.parametrize("source", ["input", "signal", "output"])
def test_a_rename_stalls_naming_the_field_and_an_alias_mends_it(timed, source):
    timed.app = version(OLD, source)
    run = timed.start("main", ORDER if source == "input" else None)
    run.signal("order", ORDER)
    timed.advance()

    run = deploy(timed, version(RENAMED, source), run)
    run.approve("review")
    timed.advance()
    view = run.view()
    assert view.stages["main"].status == "STALLED"
    assert "no field reads the stored 'coupon', while the default is used for 'code'" in view.waiting_on

    assert deploy(timed, version(ALIASED, source), run).result(10) == {"cents": 5, "code": "SPRING"}


def test_a_payload_with_keys_of_its_own_replays_through_an_addition_and_a_later_removal(timed):
    timed.app = version(model(coupon=TEXT, note=TEXT))
    run = timed.start("main")
    run.signal("order", {**ORDER, "sent_by": "a webhook"})
    timed.advance()

    history = run.history()
    for fields in (["coupon", "note"], ["coupon", "note", "gift"], ["note"]):
        replay(version(model(**dict.fromkeys(fields, TEXT))), history)
    with pytest.raises(HistoryMismatch, match="stored 'coupon', while the default is used for 'code'"):
        replay(version(model(code=TEXT, note=TEXT)), history)

    run = deploy(timed, version(model(coupon=TEXT, note=TEXT, gift=TEXT)), run)
    run.approve("review")
    assert run.result(10) == {**ORDER, "note": "", "gift": ""}


@pytest.mark.parametrize("record", [model, dataclass, typed_dict])
def test_a_rename_is_found_at_any_depth_in_any_kind_of_record(record):
    def cart(order):
        return create_model("Cart", orders=RootModel[dict[str, list[order | int | None]]])

    history = history_of(cart(record(coupon=TEXT)), {"orders": {"ann": [1, {**ORDER, "coupon": ""}, ORDER]}})
    replay(version(cart(record())), history)
    replay(version(cart(record(coupon=TEXT, note=TEXT))), history)
    with pytest.raises(HistoryMismatch, match=r"stored 'orders\.coupon'"):
        replay(version(cart(record(code=TEXT))), history)


def test_a_rename_that_loses_nothing_is_no_mismatch():
    class Migrated(BaseModel):
        cents: int
        code: str = ""

        @model_validator(mode="before")
        @classmethod
        def from_coupon(cls, data):
            return {"code": data.get("coupon", "").lower(), **data}

    history = history_of(OLD, ORDER)
    for kind in (Migrated, model(code=(str, "SPRING"))):
        replay(version(kind), history)


def test_what_the_old_class_wrote_stalls_the_new_one_at_its_first_reading(timed):
    timed.app = version(RENAMED)
    run = timed.start("main")
    run.signal("order", OLD(**ORDER))
    timed.advance()
    assert "no field reads the stored 'coupon'" in run.view().waiting_on


def test_a_computed_field_is_not_taken_for_an_old_one(timed):
    class Priced(BaseModel):
        @computed_field
        def currency(self) -> str:
            return "EUR"

    timed.app = version(model(__base__=Priced, note=TEXT))
    run = timed.start("main")
    run.signal("order", model(__base__=Priced)(cents=5))
    timed.advance()
    assert run.view().stages["review"].status == "WAITING_FOR_APPROVAL"


MANY_KEYS = {f"key{n}": n for n in range(5000)}


@pytest.mark.parametrize("record", [model, dataclass, typed_dict])
def test_a_rename_and_nothing_else_is_found_among_more_unknown_keys_than_are_kept(record):
    history = history_of(record(coupon=TEXT, note=TEXT), MANY_KEYS | ORDER)
    for fields in (["coupon", "note"], ["coupon", "note", "gift"], ["note"]):
        replay(version(record(**dict.fromkeys(fields, TEXT))), history)
    with pytest.raises(HistoryMismatch, match="stored 'coupon', while the default is used for 'code'"):
        replay(version(record(code=TEXT, note=TEXT)), history)


def test_a_rename_is_found_in_a_record_that_follows_many_unknown_keys():
    def cart(order):
        return create_model("Cart", order=order)

    history = history_of(cart(OLD), {"order": ORDER} | MANY_KEYS)
    with pytest.raises(HistoryMismatch, match=r"stored 'order\.coupon'"):
        replay(version(cart(RENAMED)), history)


def test_a_workflow_with_many_unknown_keys_goes_on_through_a_removal_and_a_later_addition(timed):
    timed.app = version(model(coupon=TEXT, note=TEXT))
    run = timed.start("main")
    run.signal("order", MANY_KEYS | ORDER)
    timed.advance()

    run = deploy(timed, version(model(note=TEXT)), run)
    run.approve("review")
    assert run.result(10) == {"cents": 5, "note": ""}
    replay(version(model(note=TEXT, gift=TEXT)), run.history())


def test_a_rename_is_found_in_a_model_that_was_sent_with_unset_fields():
    old = model(coupon=TEXT, note=TEXT)
    history = history_of(old, old(**ORDER))
    replay(version(model(coupon=TEXT, note=TEXT, gift=TEXT)), history)
    replay(version(model(note=TEXT)), history)
    with pytest.raises(HistoryMismatch, match="stored 'coupon'"):
        replay(version(model(code=TEXT, note=TEXT)), history)
