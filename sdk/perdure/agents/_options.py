"""What `app.agent` takes."""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic_ai import ToolDefinition
from typing_extensions import TypedDict

from perdure._context.context import Context
from perdure._definitions.arguments import Duration
from perdure._definitions.handler import Handler
from perdure._definitions.options import Retry


class AgentOptions(TypedDict, total=False):
    """The keyword arguments of `app.agent`. docs/agents.md has their meanings and defaults."""

    name: str
    tools: Iterable[Handler[Any, Any] | ToolDefinition]
    approve: Iterable[Handler[Any, Any] | str]
    approval_timeout: Duration | None
    deps: Callable[[Context], Any]
    signal: str
    idle_timeout: Duration | None
    max_turns: int
    max_tokens: int | None
    max_failures: int
    model_retry: Retry
    model_timeout: Duration | None
    tool_retry: Retry | None
    tool_timeout: Duration | None
