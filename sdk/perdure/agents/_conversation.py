"""The agent's loop, as workflow code.

The loop runs none of the agent's own code, which runs only in handlers. So no change to the agent's prompts, tools
or model can stall an open run.
"""

import asyncio
import json
from collections import Counter
from typing import Any, Generic, NamedTuple, TypeVar

from perdure._payloads.blob import json_default
from perdure._payloads.codec import Codec
from perdure._shared import limits, truncation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure, InvalidRequest, UnfitInput, type_name
from perdure._util import running_workflow
from perdure._workflow.api import workflow
from perdure.agents._errors import TRANSIENT_CODES
from perdure.agents._records import (
    AgentErrorCode,
    Answer,
    Call,
    ModelInput,
    ModelOutput,
    Outcome,
    Part,
    ToolInput,
)

Output = TypeVar("Output")

# The largest total size of the tool results that answer one model call. The next model call's output contains
# them beside the model's response, and must fit in a payload.
_RESULTS_BYTES = limits.PAYLOAD_BYTES * 3 // 4
# The messages of these failures are an exception's text, which was not written for a model's provider to see.
_CODES_WITH_PRIVATE_MESSAGES = (
    ErrorCode.UNHANDLED_EXCEPTION,
    ErrorCode.TRANSPORT_UNAVAILABLE,
    ErrorCode.TIMEOUT,
    ErrorCode.LEASE_LOST,
)
# After a failure with one of these codes, nobody knows whether the tool had its effect. A model that was told of it
# would call the tool again, under a new idempotency key, so the agent fails instead.
_UNEXPECTED = (*_CODES_WITH_PRIVATE_MESSAGES, *TRANSIENT_CODES, *AgentErrorCode, ErrorCode.PAYLOAD_TOO_LARGE)
_UNSTORABLE = (ErrorCode.PAYLOAD_TOO_LARGE, ErrorCode.VALIDATION_ERROR)


class _ApprovalTimedOut(Exception):
    """Nobody decided on a tool call before its approval's timeout, so the tool has not run."""


class Limits(NamedTuple):
    turns: int
    tokens: int | None
    failures: int
    cost: float | None


class Conversation(Generic[Output]):
    """One conversation with an agent.

    `turns` counts its model calls, and `tokens` their input and output tokens. `cost` is their cost in US dollars, if
    the agent has `max_cost` or `prices`.
    """

    def __init__(self, model_handler: str, tool_handler: str, limits: Limits, answers: Codec) -> None:
        self.turns = self.tokens = 0
        self.cost = 0.0
        self._id = workflow.uuid().hex[:12]
        self._model_handler, self._tool_handler = model_handler, tool_handler
        self._limits = limits
        self._answers = answers
        # The tool results to send with the next model call.
        self._unsent_parts: list[Part] = []
        self._say_lock = asyncio.Lock()
        self._retries_used: Counter[str] = Counter()
        # If true, an unexpected failure of a tool fails the agent, and tools' retries are counted. It is
        # false for a run that began in the first release (workflow rules version 1), which sends every
        # failure back to the model.
        self._is_strict = running_workflow.require("a conversation").rules >= 2

    async def say(self, prompt: str) -> Output:
        """Give the agent a prompt, and return its answer.

        Raise `Failure` at a limit, or if the model fails for good.
        """
        async with self._say_lock:
            answer = await self._work_on(prompt)
        text = json.dumps(answer.value, default=json_default)
        output: Output = self._answers.decode(text, "the agent's answer", answer.hints, rules=1)
        return output

    async def _work_on(self, prompt: str) -> Answer:
        first_turn, failures = self.turns, 0
        self._retries_used.clear()
        while True:
            self._check_limits(self.turns - first_turn)
            reply = await self._ask_model(prompt if self.turns == first_turn else None)
            if reply.calls and not any(call.gives_answer for call in reply.calls):
                # Tools have effects, so none is run if the limits leave no model call in which to report its result.
                self._check_limits(self.turns - first_turn)

            outcomes = (
                await self._serve_all(reply) if reply.calls else [reply.outcome or await self._take_answer()]
            )
            self._unsent_parts = [part for outcome in outcomes for part in outcome.parts]
            if answer := next((outcome.answer for outcome in outcomes if outcome.answer), None):
                return answer

            failures = failures + 1 if all(outcome.failed for outcome in outcomes) else 0
            if failures == self._limits.failures:
                message = (
                    f"all that the model asked for failed in {failures} turns in a row, which is max_failures"
                )
                raise Failure(message, AgentErrorCode.AGENT_FAILURE_LIMIT, retryable=False)

    def _check_limits(self, turns: int) -> None:
        if turns >= self._limits.turns:
            message = f"the agent had no answer after {turns} turns, which is max_turns"
            raise Failure(message, AgentErrorCode.AGENT_TURN_LIMIT, retryable=False)
        if self._limits.tokens is not None and self.tokens >= self._limits.tokens:
            message = f"the agent has used {self.tokens} tokens, and max_tokens is {self._limits.tokens}"
            raise Failure(message, AgentErrorCode.AGENT_TOKEN_LIMIT, retryable=False)
        if self._limits.cost is not None and self.cost >= self._limits.cost:
            message = f"the agent has cost ${self.cost:g}, and max_cost is {self._limits.cost:g}"
            raise Failure(message, AgentErrorCode.AGENT_COST_LIMIT, retryable=False)

    async def _ask_model(self, prompt: str | None) -> ModelOutput:
        request = ModelInput(prompt=prompt, parts=self._unsent_parts, conversation=self._id)
        handler = self._model_handler
        reply = await workflow.call(handler, request, returns=ModelOutput, name="model", reads=handler)

        self.turns += 1
        self.tokens += reply.usage.input_tokens + reply.usage.output_tokens
        self.cost += reply.usage.cost or 0
        # Providers need a result for every tool call. Start with "Interrupted" placeholders, which are sent
        # with the next prompt if this one fails or is cancelled before the real results arrive.
        self._unsent_parts = [part for call in reply.calls for part in _interrupted(call).parts]
        return reply

    async def _take_answer(self) -> Outcome:
        request = ToolInput(conversation=self._id)
        return await workflow.call(
            self._tool_handler, request, returns=Outcome, name="answer", reads=self._model_handler
        )

    async def _serve_all(self, reply: ModelOutput) -> list[Outcome]:
        calls, outcomes = dict(enumerate(reply.calls)), dict[int, Outcome]()

        def is_answered() -> bool:
            return any(outcome.answer for outcome in outcomes.values())

        async def serve(index: int) -> None:
            call = calls[index]
            if is_answered() and (call.gives_answer or reply.stops_at_answer):
                outcomes[index] = _tool_result(call, "Not run, since there was an answer already.", "skipped")
            else:
                outcomes[index] = await self._serve(call)

        tasks: list[asyncio.Task[None]] = []
        try:
            for batch in _batches(calls, answers_first=reply.stops_at_answer):
                tasks = [asyncio.create_task(serve(index)) for index in batch]
                await asyncio.gather(*tasks)
        except Failure:
            if self._is_strict:
                for task in tasks:
                    task.cancel()
            raise
        finally:
            if self._is_strict and len(outcomes) < len(calls):
                # If the workflow goes on to another prompt, the model must learn which calls did finish.
                known = [outcomes.get(index) or _interrupted(call) for index, call in calls.items()]
                self._unsent_parts = [
                    part for outcome in _within_size_limit(reply.calls, known) for part in outcome.parts
                ]

        served = [outcomes[index] for index in calls]
        if self._is_strict:
            self._count_retries(reply.calls, served)
        return _within_size_limit(reply.calls, served)

    def _count_retries(self, calls: list[Call], outcomes: list[Outcome]) -> None:
        """Count retries as Pydantic AI does: one model call uses at most one of a tool's retries, and a success
        resets them.
        """
        tools = [
            (call.tool, each) for call, each in zip(calls, outcomes, strict=True) if not call.gives_answer
        ]
        retried = {tool for tool, outcome in tools if outcome.reports("retried")}
        for tool, outcome in tools:
            if tool not in retried and outcome.reports("success"):
                del self._retries_used[tool]
        self._retries_used.update(retried)

    async def _serve(self, call: Call) -> Outcome:
        """Run one tool call.

        Turn the failures that the model can act on into results for the model, and raise the rest.
        """
        if call.problem is not None:
            return _tool_result(call, call.problem, "retried")
        if call.gives_answer:
            # Let any failure propagate. If the model's answer is invalid, the handler returns that as an
            # outcome, so a failure is a bug in the program, and asking the model again would not help.
            return await self._use_tool(call)

        try:
            return await self._use_tool(call)
        except InvalidRequest as error:
            return _tool_result(call, str(error), "retried")
        except _ApprovalTimedOut as timed_out:
            return _tool_result(call, f"The tool failed with {timed_out}", "failed")
        except Failure as failure:
            if failure.code == ErrorCode.BUSINESS_REJECTED:
                return _tool_result(call, f"This call was rejected: {failure.message}", "denied")
            if failure.code in _UNSTORABLE and failure.message.startswith(("output", "the output")):
                return _tool_result(
                    call, f"The tool ran, but its result could not be kept: {failure.message}", "failed"
                )
            if self._is_strict and _is_unexpected(failure):
                raise
            detail = "" if failure.code in _CODES_WITH_PRIVATE_MESSAGES else f": {failure.message}"
            return _tool_result(call, f"The tool failed with {failure.code}{detail}", "failed")

    async def _use_tool(self, call: Call) -> Outcome:
        name, labels = call.tool, {"tool": call.tool}
        request = ToolInput(
            tool=call.tool,
            arguments=call.arguments,
            call_id=call.id,
            needs_approval=call.needs_approval,
            retries_used=self._retries_used[call.tool],
            conversation=self._id,
        )

        if call.handler is None or call.needs_approval:
            try:
                done = await workflow.call(
                    self._tool_handler, request, name=name, labels=labels, reads=self._model_handler
                )
            except Failure as failure:
                if failure.code == ErrorCode.TIMEOUT and failure.details == {"waited_for": "approval"}:
                    raise _ApprovalTimedOut(failure.code) from None
                raise
            # A stage that has waited for approval has the decision as its output.
            if "approved" not in done:
                return Outcome.model_validate(done)
            name, request.is_approved = f"{name} (approved)", True

        if call.handler is not None:
            return _tool_result(
                call, await workflow.call(call.handler, call.input, name=name, labels=labels), "success"
            )
        return await workflow.call(
            self._tool_handler, request, returns=Outcome, name=name, labels=labels, reads=self._model_handler
        )


def _is_unexpected(failure: Failure) -> bool:
    """Return whether a tool's failure must fail the agent.

    An `InvalidRequest` is the model's mistake only if it is about the input, so that the tool was never called.
    """
    classes = failure._exception_types or ()
    is_from_the_tool = type_name(InvalidRequest) in classes and type_name(UnfitInput) not in classes
    return is_from_the_tool or failure.code in _UNEXPECTED


def _batches(calls: dict[int, Call], *, answers_first: bool) -> list[list[int]]:
    """Group calls into batches that each run concurrently. An answer, or a sequential tool, has a batch of its own."""
    answers = [[index] for index, call in calls.items() if call.gives_answer]
    others = [index for index, call in calls.items() if not call.gives_answer]

    tools = [[index] for index in others] if any(calls[index].runs_alone for index in others) else [others]
    return answers + tools if answers_first else tools + answers


def _within_size_limit(calls: list[Call], outcomes: list[Outcome]) -> list[Outcome]:
    """Replace tool results with a short note, the largest first, until together they are small enough to store."""
    sizes = {
        index: truncation.size_of(outcome.model_dump_json(include={"parts"}))
        for index, outcome in enumerate(outcomes)
    }
    while sum(sizes.values()) > _RESULTS_BYTES:
        index = max(sizes, key=sizes.__getitem__)
        text = f"The tool ran, but its result of {sizes.pop(index)} bytes is too large to pass on."
        outcomes[index] = _tool_result(calls[index], text, "failed")
    return outcomes


def _interrupted(call: Call) -> Outcome:
    return _tool_result(call, "Interrupted.", "interrupted")


def _tool_result(call: Call, content: Any, outcome: str) -> Outcome:
    part = {"part_kind": "tool-return", "tool_name": call.tool, "tool_call_id": call.id}
    return Outcome(
        parts=[{**part, "content": content, "outcome": outcome}], failed=outcome in ("retried", "failed")
    )
