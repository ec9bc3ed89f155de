"""The inputs and outputs of an agent's stages. They are stored, so keep their names, and give new fields defaults."""

from enum import StrEnum
from typing import Any

from pydantic import BaseModel, Field

# A part of a request to the model, or a whole message, in Pydantic AI's own JSON.
Part = dict[str, Any]
Message = dict[str, Any]


class AgentErrorCode(StrEnum):
    """The codes with which an agent can fail, besides those of `ErrorCode`. None of them is retried."""

    AGENT_TURN_LIMIT = "AGENT_TURN_LIMIT"
    AGENT_TOKEN_LIMIT = "AGENT_TOKEN_LIMIT"
    AGENT_COST_LIMIT = "AGENT_COST_LIMIT"
    AGENT_COST_UNKNOWN = "AGENT_COST_UNKNOWN"
    AGENT_FAILURE_LIMIT = "AGENT_FAILURE_LIMIT"
    MODEL_UNAUTHORIZED = "MODEL_UNAUTHORIZED"
    MODEL_REJECTED = "MODEL_REJECTED"
    MODEL_MISBEHAVED = "MODEL_MISBEHAVED"


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int
    tool_calls: int
    # In US dollars. It is worked out only for an agent that has `max_cost` or `prices`.
    cost: float | None = Field(default=None, exclude_if=lambda cost: cost is None)


class Answer(BaseModel):
    value: Any
    hints: str = ""


class Call(BaseModel):
    """A tool call that the model asks for, and how it is to be served."""

    id: str
    tool: str
    arguments: dict[str, Any] = {}
    # If the call is invalid: the message for the model.
    problem: str | None = None
    # The handler that serves the call, and its input. The handler is None for one of the agent's own tools.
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
    """What is new since the last model call. The rest of the transcript is in the outputs of the earlier calls."""

    prompt: str | None = None
    parts: list[Part] = []
    conversation: str


class ModelOutput(BaseModel):
    usage: Usage
    calls: list[Call] = []
    # Set if one of the agent's hooks has rejected the response, and asked the model to try again.
    outcome: Outcome | None = None
    stops_at_answer: bool = False
    prompt: str | None = None
    # The request and the response of this model call.
    messages: list[Message]
    conversation: str


class ToolInput(BaseModel):
    """A tool call. With no `tool`, it asks for the response's text to be taken as the answer."""

    tool: str = ""
    arguments: dict[str, Any] = {}
    call_id: str = ""
    needs_approval: bool = False
    is_approved: bool = False
    # How many of the tool's `retries` have been used. Zero is left out of the JSON, so that the input still
    # matches histories that were recorded without this field.
    retries_used: int = Field(default=0, exclude_if=lambda count: count == 0)
    conversation: str
