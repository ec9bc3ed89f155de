"""Durable Pydantic AI agents. `app.agent(agent)` makes one; these are the types that go with it."""

from importlib.util import find_spec

from perdure._shared.extras import missing_extra

if find_spec("pydantic_ai") is None:
    raise ModuleNotFoundError(missing_extra("agents", needed_by="An agent"))

from perdure.agents._agent import DurableAgent
from perdure.agents._conversation import Conversation
from perdure.agents._options import AgentOptions
from perdure.agents._records import AgentErrorCode

__all__ = ["AgentErrorCode", "AgentOptions", "Conversation", "DurableAgent"]
