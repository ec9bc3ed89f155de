"""The options of `app.agent`."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic_ai import ToolDefinition
from typing_extensions import TypedDict

from perdure._context.context import Context
from perdure._definitions.arguments import Duration
from perdure._definitions.handler import Handler
from perdure._definitions.options import Retry


class AgentOptions(TypedDict, total=False):
    """The keyword arguments of `app.agent`.

    - `name` is the workflow's name. The default is the agent's name.
    - `tools` are handlers that the model may call, and `approve` lists those whose calls wait for a person, for up
      to `approval_timeout`.
    - `deps` makes the agent's dependencies from a stage's `Context`.
    - `signal` names the signal that carries further prompts, and `idle_timeout` is how long to wait for one.
    - `max_turns` (50) limits the model calls for one prompt, and `max_tokens` the tokens of the whole conversation.
    - `max_cost` limits the conversation's cost in US dollars. `prices` are the dollars for a million input tokens and
      for a million output tokens, for a model whose prices Pydantic AI does not know.
    - `stream` ("output") names the stream that gets the model's text and tool calls. With None, nothing is emitted.
    - `max_failures` (5) limits the model calls in a row whose tool calls all failed.
    - `model_retry` and `model_timeout` apply to each model call. `tool_retry` and `tool_timeout` apply to each call
      of one of the agent's own tools.
    """

    name: str
    tools: Iterable[Handler[Any, Any] | ToolDefinition]
    approve: Iterable[Handler[Any, Any] | str]
    approval_timeout: Duration | None
    deps: Callable[[Context], Any]
    signal: str
    idle_timeout: Duration | None
    max_turns: int
    max_tokens: int | None
    max_cost: float | None
    prices: tuple[float, float] | None
    stream: str | None
    max_failures: int
    model_retry: Retry
    model_timeout: Duration | None
    tool_retry: Retry | None
    tool_timeout: Duration | None
