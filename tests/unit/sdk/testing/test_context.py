import asyncio
from datetime import date

import pytest
from pydantic import SecretStr

from perdure import App, Context, Stage
from perdure.testing import make_context

app = App()


@app.handler
def plan(count: int, ctx: Context) -> str:
    ctx.cancellation.raise_if_cancelled()
    ctx.log.info("from row %d", ctx.progress)
    ctx.save_progress(count)
    ctx.values["planned"] = ctx.outputs["load"]
    ctx.append(Stage("pack", "pack", {"count": count}))
    ctx.spawn([Stage("notify", "notify")])
    return f"{ctx.state} {ctx.attempt} {ctx.values['day']} {ctx.values['token']}"


def test_a_handlers_function_can_be_called_and_what_it_did_looked_at():
    ctx = make_context(
        values={"day": date(2030, 1, 2)},
        secrets={"token": "t"},
        outputs={"load": 5},
        state="pool",
        attempt=2,
        progress=3,
    )

    assert plan.fn(9, ctx) == "pool 2 2030-01-02 t"
    assert (ctx.values["planned"], ctx.progress, ctx.logged) == (5, 9, ["from row 3"])
    assert [(stage.name, stage.input) for stage in (*ctx.appended, *ctx.spawned)] == [
        ("pack", {"count": 9}),
        ("notify", None),
    ]


def test_its_token_can_be_fired():
    ctx = make_context()
    ctx.cancel()
    with pytest.raises(asyncio.CancelledError):
        plan.fn(1, ctx)


def test_it_takes_a_pydantic_secret_as_a_start_does():
    assert make_context(secrets={"token": SecretStr("t")}).values["token"] == "t"
