"""An agent's two handlers, which call the model and the tools.

Each handler rebuilds the Pydantic AI run from the transcript, and executes exactly one node of its graph.
"""

import inspect
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_ai import (
    Agent,
    AgentRun,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    UserPromptPart,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import HandleDeferredToolCalls, ProcessEventStream
from pydantic_ai.toolsets import ExternalToolset

from perdure._context.context import Context
from perdure._definitions.arguments import optional_seconds
from perdure._definitions.options import AwaitApproval
from perdure._payloads.blob import json_default
from perdure._payloads.codec import Codec
from perdure._shared import limits, truncation, validation
from perdure._shared.errors import Failure
from perdure.agents import _streaming
from perdure.agents import _transcripts as transcripts
from perdure.agents._answers import storable
from perdure.agents._costs import cost_of
from perdure.agents._errors import as_failures
from perdure.agents._options import AgentOptions
from perdure.agents._records import AgentErrorCode, ModelInput, ModelOutput, Outcome, ToolInput, Usage
from perdure.agents._tools import Toolbox
from perdure.agents._transcripts import Transcript


class _Exchange(NamedTuple):
    """A request to the model and its response, with the agent's next node and the tools that it offered."""

    request: ModelRequest
    response: ModelResponse
    following: Any
    tools: dict[str, ToolDefinition]


class _NeedsApproval(Exception):
    pass


class AgentHandlers:
    def __init__(self, agent: AbstractAgent[Any, Any], options: AgentOptions, answers: Codec) -> None:
        self._agent = agent
        self._answers = answers
        self._toolbox = Toolbox(options.get("tools", ()), options.get("approve", ()))
        self._approval_timeout = optional_seconds(options.get("approval_timeout"), "approval_timeout")
        self._deps = options.get("deps") or (lambda ctx: ctx if agent.deps_type is Context else None)
        self._prices = options.get("prices")
        self._limits_cost = options.get("max_cost") is not None
        self._stream = options.get("stream", limits.DEFAULT_STREAM)
        if self._stream is not None:
            validation.check_name(self._stream, "stream")
        self._streaming = _streaming.StreamingPolicy(agent)

    async def ask_model(self, model_input: ModelInput, ctx: Context) -> ModelOutput:
        """Make one model call.

        The response is not processed here, so that little can fail once it has been paid for.
        """
        messages, prompt, turns = await transcripts.read(ctx, model_input.conversation)
        if model_input.prompt is not None:
            prompt, turns = model_input.prompt, 0
        if messages:
            prompt_parts = [] if model_input.prompt is None else [UserPromptPart(model_input.prompt)]
            messages.append(ModelRequest([*transcripts.load_parts(model_input.parts), *prompt_parts]))

        emitter = None if self._stream is None else _streaming.Emitter(ctx, self._stream)
        with as_failures(self._agent):
            request, response, following, known = await self._streamed(
                ctx, Transcript(messages, prompt, turns), emitter
            )

        # One of the agent's hooks may have rejected the response, and asked the model to try again.
        retry_parts = Agent.is_model_request_node(following) and following.request.parts
        calls = [] if retry_parts else [self._toolbox.call(part, known) for part in response.tool_calls]
        if response.finish_reason == "length":
            if any(call.problem for call in calls):
                message = "the response was cut off in a tool call; raise the model's max_tokens"
                raise Failure(message, AgentErrorCode.MODEL_MISBEHAVED, retryable=False)
            ctx.log.warning("the response was cut off at the model's max_tokens")

        used = response.usage
        usage = Usage(input_tokens=used.input_tokens, output_tokens=used.output_tokens, tool_calls=len(calls))
        if self._limits_cost or (self._prices is not None and not used.unmeasured_requests):
            usage.cost = cost_of(response, self._prices)
        if emitter is not None:
            emitter.finish(response, calls)
        ctx._progress_of_success = usage.model_dump_json()
        return ModelOutput(
            usage=usage,
            calls=calls,
            outcome=Outcome(parts=transcripts.dump_parts(retry_parts), failed=True) if retry_parts else None,
            stops_at_answer=getattr(self._agent, "end_strategy", None) == "early",
            prompt=model_input.prompt,
            messages=transcripts.dump([request, response]),
            conversation=model_input.conversation,
        )

    async def _streamed(
        self, ctx: Context, transcript: Transcript, emitter: _streaming.Emitter | None
    ) -> _Exchange:
        """Ask the model to stream its response, unless the model or its provider cannot."""
        if emitter is None or not self._streaming.should_stream:
            return await self._exchange(ctx, transcript)
        try:
            exchange = await self._exchange(
                ctx, transcript, capabilities=[ProcessEventStream(emitter.on_events)]
            )
        except Exception as error:
            if emitter.has_had_events or not _streaming.refuses_to_stream(error):
                raise
        else:
            self._streaming.require_finished(exchange.response)
            return exchange

        exchange = await self._exchange(ctx, transcript)
        self._streaming.pause()
        return exchange

    async def _exchange(self, ctx: Context, transcript: Transcript, **options: Any) -> _Exchange:
        async with self._resumed(ctx, transcript, **options) as (run, request_node):
            following = await run.next(request_node)
            response = _with_distinct_ids(_last_response(run.all_messages()))
            known = {name: tool.tool_def for name, tool in (run.ctx.deps.tool_manager.tools or {}).items()}
        return _Exchange(request_node.request, response, following, known)

    async def use_tool(self, request: ToolInput, ctx: Context) -> Outcome | AwaitApproval:
        """Run one of the agent's own tools. If the request names no tool, take the model's response as the answer."""
        if request.needs_approval:
            return self._approval(request)

        def decide(_: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
            if requests.calls:
                raise Failure(
                    "a call can't be deferred; give its work to a handler, in tools=", retryable=False
                )
            if not request.is_approved:
                raise _NeedsApproval
            return requests.build_results(approve_all=True)

        (*earlier, response), prompt, turns = await transcripts.read(ctx, request.conversation)
        assert isinstance(response, ModelResponse)
        if request.tool:
            # The agent is shown this one call, with the very arguments that the stage's input has.
            response = replace(
                response, parts=[ToolCallPart(request.tool, request.arguments, request.call_id)]
            )

        before = Transcript([*earlier, response], prompt, turns - 1)
        capabilities = [HandleDeferredToolCalls(decide)]
        try:
            # The provider's message is not quoted, since a tool may run another agent, whose key can't be masked
            # here.
            with as_failures(self._agent, may_quote=False):
                async with self._resumed(ctx, before, capabilities=capabilities) as (run, _):
                    run.ctx.state.run_step = turns
                    _restore_retries(run, request)
                    following = await run.next(CallToolsNode(response))
        except _NeedsApproval:
            return self._approval(request)
        return self._outcome(run, following)

    @asynccontextmanager
    async def _resumed(
        self, ctx: Context, transcript: Transcript, **options: Any
    ) -> AsyncIterator[tuple[AgentRun[Any, Any], Any]]:
        """Resume the agent from a transcript, and yield its run and the next node to execute."""
        deps = self._deps(ctx)
        async with self._agent.iter(
            None if transcript.messages else transcript.prompt,
            message_history=transcript.messages,
            deps=await deps if inspect.isawaitable(deps) else deps,
            toolsets=[ExternalToolset(self._toolbox.definitions)],
            # The server retries instead of the model's client, so that the wait holds no lease and shows in views.
            model_settings={"max_retries": 0},
            infer_name=False,
            **options,
        ) as run:
            run.ctx.deps.prompt, run.ctx.state.run_step = transcript.prompt, transcript.turns
            first: Any = run.next_node
            following = await run.next(first)
            # Set the prompt again, because Pydantic AI's first node overwrites it with any user part of the
            # last request, even a part that a tool added.
            run.ctx.deps.prompt = transcript.prompt
            yield run, following

    def _outcome(self, run: AgentRun[Any, Any], following: Any) -> Outcome:
        """Build a tool call's outcome.

        Call this after the `_resumed` block has exited, when the agent's hooks have processed the answer.
        """
        if run.result is not None:
            last = run.all_messages()[-1]
            parts = transcripts.dump_parts(last.parts) if isinstance(last, ModelRequest) else []
            return Outcome(parts=parts, answer=storable(run.result.output, self._answers))

        parts = following.request.parts
        has_succeeded = any(getattr(part, "outcome", None) in ("success", "denied") for part in parts)
        enqueued = (each for pending in run.pending_messages for each in pending.messages)
        added = [part for message in enqueued if isinstance(message, ModelRequest) for part in message.parts]
        return Outcome(parts=transcripts.dump_parts([*parts, *added]), failed=not has_succeeded)

    def _approval(self, request: ToolInput) -> AwaitApproval:
        arguments = json.dumps(request.arguments, ensure_ascii=False, default=json_default)
        message = f"Call {request.tool} with {arguments}"
        if truncation.size_of(message) > limits.COMMENT_BYTES:
            message = (
                f"Call {request.tool} with arguments that are too long to show here: read this stage's input"
            )
        return AwaitApproval(message, timeout=self._approval_timeout)


def _restore_retries(run: AgentRun[Any, Any], request: ToolInput) -> None:
    """Tell Pydantic AI how many retries earlier stages have used, so that it enforces the tool's limit itself."""
    if request.retries_used:
        context = run.ctx.deps.tool_manager.ctx
        assert context is not None
        context.retries[request.tool] = request.retries_used


def _last_response(messages: list[ModelMessage]) -> ModelResponse:
    return next(message for message in reversed(messages) if isinstance(message, ModelResponse))


def _with_distinct_ids(response: ModelResponse) -> ModelResponse:
    """Make the response's tool call ids unique. A provider refuses a repeated id, even one that it wrote itself."""
    parts, taken = list(response.parts), set[str]()
    for index, part in enumerate(parts):
        if isinstance(part, ToolCallPart):
            if part.tool_call_id in taken:
                parts[index] = replace(part, tool_call_id=f"{part.tool_call_id[:30]}-{index}")
            taken.add(part.tool_call_id)
    return replace(response, parts=parts)
