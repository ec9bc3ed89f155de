"""`DurableAgent`, which runs a Pydantic AI agent as one workflow and two handlers."""

import json
from decimal import Decimal
from math import inf
from typing import Any, Generic, TypeVar, Unpack

from pydantic_ai.agent import AbstractAgent

from perdure._definitions.arguments import at_least_one, optional_seconds
from perdure._definitions.handler import Handler
from perdure._definitions.options import Retry
from perdure._payloads.blob import json_default
from perdure._payloads.codec import PLAIN, Codec
from perdure._shared import validation
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure, InvalidRequest
from perdure._workflow.api import workflow
from perdure.agents._answers import answer_type
from perdure.agents._conversation import Conversation, Limits
from perdure.agents._errors import TRANSIENT_CODES
from perdure.agents._handlers import AgentHandlers
from perdure.agents._options import AgentOptions

Output = TypeVar("Output")

_MODEL_RETRY = Retry(10, interval=1, max_interval=60, on=TRANSIENT_CODES)
_MODEL_TIMEOUT = 900


class DurableAgent(Handler[str, Output], Generic[Output]):
    """What `app.agent` returns: a workflow whose input is a prompt, and whose output is the agent's answer.

    Start it as a run, await it in another workflow, or give it to another agent as a tool.
    """

    def __init__(self, agent: AbstractAgent[Any, Output], **options: Unpack[AgentOptions]) -> None:
        if unknown := sorted(options.keys() - AgentOptions.__optional_keys__):
            raise TypeError(f"app.agent() takes no {unknown[0]}=")
        if not (name := options.get("name") or agent.name):
            raise InvalidRequest("the agent needs a name: give name= to it, or to app.agent()")

        self._limits = _limits(options)
        self._signal = options.get("signal")
        self._idle_timeout = optional_seconds(options.get("idle_timeout"), "idle_timeout")
        if self._signal is not None:
            validation.check_name(self._signal, "signal")

        answers = answer_type(agent.output_type)
        handlers = AgentHandlers(agent, options, Codec(answers))
        self._model: Handler[Any, Any] = Handler(
            handlers.ask_model,
            name=f"{name}.model",
            retry=options.get("model_retry", _MODEL_RETRY),
            timeout=options.get("model_timeout", _MODEL_TIMEOUT),
        )
        self._tool: Handler[Any, Any] = Handler(
            handlers.use_tool,
            name=f"{name}.tool",
            retry=options.get("tool_retry"),
            timeout=options.get("tool_timeout"),
        )

        async def run(prompt: str) -> Any:
            return await self._converse(prompt)

        run.__annotations__["return"], run.__doc__ = answers, agent.description
        super().__init__(run, name=name, is_workflow=True)

    def conversation(self) -> Conversation[Output]:
        """Begin a conversation inside your own workflow.

        Each `await conversation.say(prompt)` adds to its transcript.
        """
        return Conversation(self._model.name, self._tool.name, self._limits, self._signature.output)

    async def _converse(self, prompt: str) -> Output:
        conversation = self.conversation()
        answer, count = await conversation.say(prompt), 1

        while self._signal is not None:
            workflow.values.update(answer=json.loads(PLAIN.encode(answer, "the answer")), answers=count)
            if (message := await self._next_message(self._signal)) is None:
                break
            answer, count = await conversation.say(message), count + 1
        return answer

    async def _next_message(self, signal: str) -> str | None:
        try:
            payload = await workflow.wait_for_signal(signal, timeout=self._idle_timeout)
        except Failure as failure:
            if failure.code != ErrorCode.TIMEOUT:
                raise
            return None
        if payload is None or isinstance(payload, str):
            return payload
        return json.dumps(payload, ensure_ascii=False, default=json_default)


def _limits(options: AgentOptions) -> Limits:
    turns = at_least_one(options.get("max_turns", 50), "max_turns")
    if (tokens := options.get("max_tokens")) is not None:
        at_least_one(tokens, "max_tokens")
    failures = at_least_one(options.get("max_failures", 5), "max_failures")

    cost, prices = options.get("max_cost"), options.get("prices")
    if cost is not None and not (_is_amount(cost) and cost > 0):
        raise InvalidRequest(f"max_cost must be a number of dollars above 0, not {cost!r}")
    if prices is not None and not (
        isinstance(prices, tuple | list) and len(prices) == 2 and all(map(_is_amount, prices))
    ):
        raise InvalidRequest(
            f"prices must be two numbers, for a million input and output tokens, not {prices!r}"
        )
    return Limits(turns, tokens, failures, cost and float(cost))


def _is_amount(value: object) -> bool:
    return (
        isinstance(value, int | float | Decimal) and not isinstance(value, bool) and 0 <= float(value) < inf
    )
