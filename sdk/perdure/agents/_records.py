"""What passes between an agent's workflow and its stages. These are stored, so add fields only with defaults."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field

# A part of a request to the model, or a whole message, in Pydantic AI's own JSON.
Part = dict[str, Any]
Message = dict[str, Any]


class AgentErrorCode(StrEnum):
    """The codes with which an agent can end, besides those of `ErrorCode`. None is retried."""

    AGENT_TURN_LIMIT = "AGENT_TURN_LIMIT"
    AGENT_TOKEN_LIMIT = "AGENT_TOKEN_LIMIT"
    AGENT_FAILURE_LIMIT = "AGENT_FAILURE_LIMIT"
    MODEL_UNAUTHORIZED = "MODEL_UNAUTHORIZED"
    MODEL_REJECTED = "MODEL_REJECTED"
    MODEL_MISBEHAVED = "MODEL_MISBEHAVED"


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int
    tool_calls: int


class Answer(BaseModel):
    value: Any
    hints: str = ""


class Call(BaseModel):
    """A tool call that the model asks for, and how it is to be served."""

    id: str
    tool: str
    arguments: dict[str, Any] = {}
    # Why it can't be served at all.
    problem: str | None = None
    # The handler that serves it, with its input. None for one of the agent's own tools.
    handler: str | None = None
    input: Any = None
    needs_approval: bool = False
    gives_answer: bool = False
    runs_alone: bool = False


class Outcome(BaseModel):
    """What the model is to be told next and, if there is one, the agent's answer."""

    parts: list[Part] = []
    answer: Answer | None = None
    failed: bool = False

    def reports(self, outcome: str) -> bool:
        """Whether a part has this outcome, in Pydantic AI's words, such as "success" or "retried"."""
        return any(part.get("outcome") == outcome for part in self.parts)


class ModelInput(BaseModel):
    """Only what is new. The rest of the transcript is in the outputs of the earlier turns."""

    prompt: str | None = None
    parts: list[Part] = []
    conversation: str


class ModelOutput(BaseModel):
    usage: Usage
    calls: list[Call] = []
    # If a hook has already sent the response back.
    outcome: Outcome | None = None
    stops_at_answer: bool = False
    prompt: str | None = None
    # This turn's request and response.
    messages: list[Message]
    conversation: str


class ToolInput(BaseModel):
    """A call, or with no tool, the request to take the response's text as the answer."""

    tool: str = ""
    arguments: dict[str, Any] = {}
    call_id: str = ""
    needs_approval: bool = False
    is_approved: bool = False
    # How many of the tool's `retries` are used. Zero is left out, since replay compares this input with the stored one.
    retries_used: int = Field(default=0, exclude_if=lambda count: count == 0)
    conversation: str
