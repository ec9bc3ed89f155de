"""Reads and writes a conversation's messages.

Each message is stored once, in the output of the model call that it belongs to.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, ModelRequestPart, ToolReturnPart

from perdure._context.context import Context
from perdure.agents._records import Message, Part


class Transcript(NamedTuple):
    messages: list[ModelMessage]
    # The latest prompt, and how many model calls have been made for it.
    prompt: str | None
    turns: int


async def read(ctx: Context, conversation: str) -> Transcript:
    # A long transcript is fetched in pages, which would block the event loop.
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
    # The instructions are not stored, since the agent sends them again with each request.
    return [{key: value for key, value in message.items() if key != "instructions"} for message in dumped]


def dump_parts(parts: Sequence[ModelRequestPart]) -> list[Part]:
    dumped: list[Part] = dump([ModelRequest(parts)])[0]["parts"]
    for part, stored in zip(parts, dumped, strict=True):
        # JSON turns NaN into null, which would be read back as no result at all. So the model is sent the text
        # "null".
        if isinstance(part, ToolReturnPart) and part.content is not None and stored["content"] is None:
            stored["content"] = "null"
    return dumped


def load_parts(parts: list[Part]) -> Sequence[ModelRequestPart]:
    """Read stored parts, with the tool results first. Providers need those straight after the calls."""
    in_order = sorted(parts, key=lambda part: part.get("tool_call_id") is None)
    [request] = ModelMessagesTypeAdapter.validate_python([{"kind": "request", "parts": in_order}])
    assert isinstance(request, ModelRequest)
    return request.parts
