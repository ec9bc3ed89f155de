"""A conversation's messages. Each is stored once, in the output of the turn that sent or got it."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, ModelRequestPart, ToolReturnPart

from perdure._context.context import Context
from perdure.agents._records import Message, Part


class Transcript(NamedTuple):
    messages: list[ModelMessage]
    # The latest prompt, and how many turns it has had.
    prompt: str | None
    turns: int


async def read(ctx: Context, conversation: str) -> Transcript:
    # A long one is fetched in pages, which would block the loop.
    return await asyncio.to_thread(_from_outputs, ctx, conversation)


def _from_outputs(ctx: Context, conversation: str) -> Transcript:
    messages, prompt, turns = [], None, 0
    for turn in ctx.outputs.values():
        if turn["conversation"] == conversation:
            messages += turn["messages"]
            prompt, turns = (prompt, turns + 1) if turn["prompt"] is None else (turn["prompt"], 1)
    return Transcript(ModelMessagesTypeAdapter.validate_python(messages), prompt, turns)


def dump(messages: list[ModelMessage]) -> list[Message]:
    dumped: list[Message] = ModelMessagesTypeAdapter.dump_python(messages, mode="json", by_alias=True)
    # The agent gives its instructions anew with each request.
    return [{key: value for key, value in message.items() if key != "instructions"} for message in dumped]


def dump_parts(parts: Sequence[ModelRequestPart]) -> list[Part]:
    dumped: list[Part] = dump([ModelRequest(parts)])[0]["parts"]
    for part, stored in zip(parts, dumped, strict=True):
        # JSON makes null of a NaN. Read back, that is no result at all, and the model would be told nothing.
        if isinstance(part, ToolReturnPart) and part.content is not None and stored["content"] is None:
            stored["content"] = "null"
    return dumped


def load_parts(parts: list[Part]) -> Sequence[ModelRequestPart]:
    """Providers want the results of all calls straight after them, before whatever else a tool had to add."""
    in_order = sorted(parts, key=lambda part: part.get("tool_call_id") is None)
    [request] = ModelMessagesTypeAdapter.validate_python([{"kind": "request", "parts": in_order}])
    assert isinstance(request, ModelRequest)
    return request.parts
