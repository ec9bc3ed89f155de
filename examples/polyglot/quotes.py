"""The workflow, and the carrier whose handler is in Python. See README.md."""

import asyncio

from pydantic import BaseModel

from perdure import App, Context, workflow

app = App()


class Parcel(BaseModel):
    kilos: int
    # How long each carrier pretends to think.
    seconds: float


class Quote(BaseModel):
    carrier: str
    cents: int


@app.handler
async def quote_by_post(parcel: Parcel, ctx: Context) -> Quote:
    ctx.log.info("asking the post")
    try:
        await asyncio.sleep(parcel.seconds)
    except asyncio.CancelledError:
        print(f"the post stopped: {ctx.cancellation.reason}", flush=True)
        raise
    return Quote(carrier="post", cents=500 + 200 * parcel.kilos)


@app.workflow
async def best_quote(parcel: Parcel) -> Quote:
    quotes = await asyncio.gather(
        quote_by_post(parcel),
        workflow.call("quote_by_rail", parcel, returns=Quote),
        workflow.call("quote_by_air", parcel, returns=Quote),
    )
    return min(quotes, key=lambda quote: quote.cents)
