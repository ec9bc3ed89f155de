"""A support agent that looks up an order, and refunds it once a person agrees. Run it with `python examples/agent.py`.

It needs no key: a few lines stand in for the model. For a real one, set MODEL, as in MODEL=openai:gpt-5.
"""

import os
import tempfile

from pydantic import BaseModel
from pydantic_ai import Agent, ModelMessage, ModelResponse, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import perdure
from perdure import App, Context, StageStatus

app = App()


class Refund(BaseModel):
    order_id: str
    cents: int


class Reply(BaseModel):
    text: str
    refunded_cents: int


def pretend(messages: list[ModelMessage], _: AgentInfo) -> ModelResponse:
    calls = [
        ToolCallPart("look_up", {"order_id": "order-42"}),
        ToolCallPart("refund", {"order_id": "order-42", "cents": 4_900}),
        ToolCallPart("final_result", {"text": "We have refunded the kettle.", "refunded_cents": 4_900}),
    ]
    return ModelResponse([calls[len(messages) // 2]])


agent = Agent(
    os.environ.get("MODEL") or FunctionModel(pretend),
    name="support",
    output_type=Reply,
    instructions="You answer for a shop. Look the order up, and refund what arrived broken.",
)


@agent.tool_plain
def look_up(order_id: str) -> dict[str, int]:
    """The items of an order, with their prices in cents."""
    return {"kettle": 4_900, "teapot": 8_000}


@app.handler
def refund(wanted: Refund, ctx: Context) -> str:
    """Pay money back to the customer."""
    # A bank that is given this key pays once, even if a crash repeats the call.
    return f"paid {wanted.cents} cents under the key {ctx.idempotency_key}"


support = app.agent(agent, tools=[refund], approve=[refund], max_turns=10)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, perdure.embedded(app, f"sqlite:///{folder}/db") as client:
        run = client.start(support, "The kettle in order-42 arrived broken.")

        for view in run.watch():
            for stage in view.stages.values():
                if stage.status is StageStatus.WAITING_FOR_APPROVAL:
                    print(f"Approving: {stage.approval_message}")
                    run.approve(stage.name, by="the example")

        print("Stages:", ", ".join(run.view().stages))
        print(repr(run.result()))


if __name__ == "__main__":
    main()
