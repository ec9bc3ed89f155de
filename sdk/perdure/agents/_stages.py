"""An agent's two handlers. Each takes up the agent from its transcript, and lets it go exactly one step."""

import inspect
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai import (
    Agent,
    AgentRun,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RunContext,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.toolsets import ExternalToolset

from perdure import _limits as limits
from perdure._codec import PLAIN
from perdure._errors import Failure
from perdure._options import AwaitApproval, optional_seconds
from perdure._worker.context import Context
from perdure.agents import _transcripts as transcripts
from perdure.agents._errors import as_failures
from perdure.agents._options import AgentOptions
from perdure.agents._records import Answer, ModelInput, ModelOutput, Outcome, ToolInput, Usage
from perdure.agents._tools import Toolbox


class _NeedsApproval(Exception):
    pass


class Stages:
    def __init__(self, agent: AbstractAgent[Any, Any], options: AgentOptions) -> None:
        self._agent = agent
        self._toolbox = Toolbox(options.get("tools", ()), options.get("approve", ()))
        self._approval_timeout = optional_seconds(options.get("approval_timeout"), "approval_timeout")
        self._deps = options.get("deps") or (lambda ctx: ctx if agent.deps_type is Context else None)

    async def ask_model(self, news: ModelInput, ctx: Context) -> ModelOutput:
        history = await transcripts.read(ctx, news.conversation)
        if history:
            prompt = [] if news.prompt is None else [UserPromptPart(news.prompt)]
            history.append(ModelRequest([*transcripts.load_parts(news.parts), *prompt]))

        with as_failures(self._agent):
            async with self._resumed(ctx, history, prompt=None if history else news.prompt) as run:
                asking: Any = await run.next(run.next_node)  # type: ignore[arg-type]
                following = await run.next(asking)
                response = _last_response(run.all_messages())

                has_calls = Agent.is_call_tools_node(following) and response.tool_calls
                known = {
                    name: tool.tool_def for name, tool in (run.ctx.deps.tool_manager.tools or {}).items()
                }
                calls = [self._toolbox.call(part, known) for part in response.tool_calls] if has_calls else []
                outcome = None if has_calls else await _outcome(run, following)

        usage = Usage(
            input_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
            tool_calls=len(calls),
        )
        ctx.save_progress(usage)
        return ModelOutput(
            usage=usage,
            calls=calls,
            outcome=outcome,
            stops_at_answer=getattr(self._agent, "end_strategy", None) == "early",
            messages=transcripts.dump([asking.request, response]),
            conversation=news.conversation,
        )

    async def use_tool(self, asked: ToolInput, ctx: Context) -> Outcome | AwaitApproval:
        if asked.needs_approval:
            return self._approval(asked)

        def decide(_: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
            if requests.calls:
                raise Failure(
                    "the tool raised CallDeferred; give the work to a handler, as a tool", retryable=False
                )
            if not asked.is_approved:
                raise _NeedsApproval
            return requests.build_results(approve_all=True)

        # The agent is shown this one call, with the very arguments that the stage's input has.
        *history, response = await transcripts.read(ctx, asked.conversation)
        assert isinstance(response, ModelResponse)
        history.append(replace(response, parts=[ToolCallPart(asked.tool, asked.arguments, asked.call_id)]))

        try:
            with as_failures(self._agent):
                async with self._resumed(ctx, history, capabilities=[HandleDeferredToolCalls(decide)]) as run:
                    return await _outcome(run, await run.next(run.next_node))  # type: ignore[arg-type]
        except _NeedsApproval:
            return self._approval(asked)

    @asynccontextmanager
    async def _resumed(
        self, ctx: Context, history: list[ModelMessage], prompt: str | None = None, **options: Any
    ) -> AsyncIterator[AgentRun[Any, Any]]:
        deps = self._deps(ctx)
        async with self._agent.iter(
            prompt,
            message_history=history,
            deps=await deps if inspect.isawaitable(deps) else deps,
            toolsets=[ExternalToolset(self._toolbox.definitions)],
            # The server does the waiting, with no lease held, and shows it.
            model_settings={"max_retries": 0},
            infer_name=False,
            **options,
        ) as run:
            yield run

    def _approval(self, asked: ToolInput) -> AwaitApproval:
        message = f"Call {asked.tool} with {json.dumps(asked.arguments, ensure_ascii=False)}"
        if limits.size_of(message) > limits.COMMENT_BYTES:
            message = (
                f"Call {asked.tool} with arguments that are too long to show here: read this stage's input"
            )
        return AwaitApproval(message, timeout=self._approval_timeout)


async def _outcome(run: AgentRun[Any, Any], node: Any) -> Outcome:
    """Let the agent deal with the response, and stop it before it asks the model again."""
    if Agent.is_call_tools_node(node):
        node = await run.next(node)

    if Agent.is_model_request_node(node):
        parts = node.request.parts
        has_succeeded = any(getattr(part, "outcome", None) in ("success", "denied") for part in parts)
        return Outcome(parts=transcripts.dump_parts(parts), failed=not has_succeeded)

    last = run.all_messages()[-1]
    return Outcome(
        parts=transcripts.dump_parts(last.parts) if isinstance(last, ModelRequest) else [],
        answer=Answer(value=json.loads(PLAIN.encode(node.data.output, "the agent's answer"))),
    )


def _last_response(messages: list[ModelMessage]) -> ModelResponse:
    return next(message for message in reversed(messages) if isinstance(message, ModelResponse))
