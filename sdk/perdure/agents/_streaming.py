"""Emits what a model writes: its text as strings, piece by piece, and each of its tool calls as an object."""

import json
import time
from collections.abc import AsyncIterable, Iterable
from typing import Any

from pydantic_ai import ModelResponse, PartDeltaEvent, PartStartEvent, RunContext, TextPart, TextPartDelta
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import ModelEmptyResponseError, ModelHTTPError
from pydantic_ai.models import Model

from perdure._context.context import Context
from perdure._shared import limits, truncation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure
from perdure.agents._records import Call

# No character takes more than six bytes in JSON.
_LONGEST_PIECE = limits.CHUNK_BYTES // 8
_PAUSE_SECONDS, _MOST_UNFINISHED = 600, 3


class Emitter:
    """Emits the output of one model call."""

    def __init__(self, ctx: Context, stream: str) -> None:
        self._ctx, self._stream = ctx, stream
        self.has_had_events = self._has_text = False

    async def on_events(self, _: RunContext[Any], events: AsyncIterable[Any]) -> None:
        async for event in events:
            self.has_had_events = True
            if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                self._emit_text(event.part.content)
            elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                self._emit_text(event.delta.content_delta)

    def finish(self, response: ModelResponse, calls: Iterable[Call]) -> None:
        """Emit the tool calls, after the whole text if the model did not stream it."""
        if not self._has_text:
            self._emit_text(response.text or "")
        for call in calls:
            if not call.gives_answer:
                fits = truncation.size_of(json.dumps(call.arguments)) < limits.CHUNK_BYTES // 2
                chunk = {"tool": call.tool, "id": call.id, "arguments": call.arguments if fits else None}
                self._ctx.emit(chunk, self._stream)

    def _emit_text(self, text: str) -> None:
        for start in range(0, len(text), _LONGEST_PIECE):
            self._has_text = True
            self._ctx.emit(
                text[start : start + _LONGEST_PIECE].encode(errors="replace").decode(), self._stream
            )


class StreamingPolicy:
    """Decides whether to ask one agent's model to stream. Not every model and provider can."""

    def __init__(self, agent: AbstractAgent[Any, Any]) -> None:
        self._agent = agent
        self._unfinished_in_a_row = 0
        # A provider's failure to stream may have been chance, so it is asked again after this monotonic time.
        self._paused_until = 0.0

    @property
    def should_stream(self) -> bool:
        return time.monotonic() >= self._paused_until and _can_stream(self._agent.model)

    def pause(self) -> None:
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def require_finished(self, response: ModelResponse) -> None:
        """Raise a retryable `Failure` if the stream stopped with neither a reason nor its usage.

        Pydantic AI would take such a response for a whole one. If this keeps happening, the provider just sends
        neither, and only a request that is not streamed can show that a response is whole.
        """
        details = response.provider_details
        if not response.usage.unmeasured_requests or details is None or "finish_reason" in details:
            self._unfinished_in_a_row = 0
            return
        self._unfinished_in_a_row += 1
        if self._unfinished_in_a_row >= _MOST_UNFINISHED:
            self.pause()
        raise Failure(f"the stream of model {response.model_name!r} broke off", ErrorCode.UPSTREAM_ERROR)


def _can_stream(model: Any) -> bool:
    """Return False for a model whose class is known not to stream, such as a `FunctionModel` with only a function."""
    if not isinstance(model, Model):
        return True
    inner = [*filter(None, [getattr(model, "wrapped", None)]), *getattr(model, "models", ())]
    return (
        type(model).request_stream is not Model.request_stream
        and getattr(model, "stream_function", True) is not None
        and all(map(_can_stream, inner))
    )


def refuses_to_stream(error: Exception) -> bool:
    """Return whether the error looks like that of a provider which has ignored or refused the request to stream."""
    if isinstance(error, ExceptionGroup):
        return any(map(refuses_to_stream, error.exceptions))
    if isinstance(error, ModelHTTPError):
        return error.status_code in (400, 422, 501) and "stream" in str(error.body).lower()
    return isinstance(error, ModelEmptyResponseError)
