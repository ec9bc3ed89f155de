"""The app's agents. Their model calls the tools that the prompt lists, one in each turn."""

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from perdure import Context
from tests.compat.app import HOURLY, app, effect, fragile, patient, world


async def follow_the_prompt(messages, _info):
    parts = [part for message in messages for part in message.parts]
    prompts = [part.content for part in parts if isinstance(part, UserPromptPart)]
    wanted = " ".join(prompts).split()
    made = sum(isinstance(part, ToolCallPart) for part in parts)

    if made == len(wanted):
        return ModelResponse([TextPart(f"called {', '.join(wanted)}")])
    return ModelResponse([ToolCallPart(wanted[made], {"input": f"call {made + 1}"}, f"call-{made + 1}")])


agent = Agent(FunctionModel(follow_the_prompt), deps_type=Context)


@agent.tool
async def look_up(ctx: RunContext[Context], input: str) -> str:
    return world.call_partner(ctx.deps, input)


@agent.tool(requires_approval=True)
async def refund(ctx: RunContext[Context], input: str) -> str:
    world.note(ctx.deps, input)
    return input


support = app.agent(agent, name="support", tools=[effect, fragile, patient], tool_retry=HOURLY)
chat = app.agent(agent, name="chat", tools=[effect], signal="message")
