"""An agent whose worker is killed as each stage begins for the first time."""

import os
import signal

from pydantic_ai import Agent

from perdure import App
from tests.support.provider import model_at

app = App()
agent = Agent(model_at(os.environ["PROVIDER"]), name="desk")


def effect(name):
    with open(os.environ["EFFECTS"], "a") as effects:
        print(name, file=effects)


@app.middleware
async def die_once(ctx, call_next):
    if ctx.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return await call_next()


@app.handler
def handled():
    effect("handled")


agent.tool_plain(name="own")(lambda: effect("own"))
agent.tool_plain(name="guarded", requires_approval=True)(lambda: effect("guarded"))
app.agent(agent, tools=[handled])
