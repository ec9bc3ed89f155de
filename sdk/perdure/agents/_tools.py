"""Handlers as an agent's tools, and how each call that the model asks for is to be served."""

import inspect
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from pydantic_ai import ToolCallPart, ToolDefinition

from perdure._definitions.handler import Handler
from perdure._definitions.stage import handler_name
from perdure._payloads.codec import PLAIN
from perdure._shared.errors import InvalidRequest
from perdure.agents._records import Call

# A model's arguments are an object, so an input of any other type goes under this key.
_LONE_ARGUMENT = "input"


class Toolbox:
    def __init__(
        self, tools: Iterable[Handler[Any, Any] | ToolDefinition], approve: Iterable[Handler[Any, Any] | str]
    ) -> None:
        self._tools = list(tools)
        self._approve = set(map(handler_name, [approve] if isinstance(approve, str) else approve))

        for tool in self._tools:
            if not isinstance(tool, Handler | ToolDefinition):
                raise InvalidRequest(
                    f"tools takes handlers, and a ToolDefinition for one in another language, not {tool!r}; "
                    "give plain functions to the agent itself"
                )
        # A misspelt name would let the tool run without approval.
        if unknown := sorted(self._approve - {tool.name for tool in self._tools}):
            raise InvalidRequest(
                f"approve names {unknown[0]!r}, which is not in tools; "
                "for a tool of the agent's own, give it requires_approval=True"
            )

    @cached_property
    def definitions(self) -> list[ToolDefinition]:
        """The tools' definitions for the model.

        They are made on first use, since an annotation may be a forward reference.
        """
        return [_definition(tool) if isinstance(tool, Handler) else tool for tool in self._tools]

    def call(self, part: ToolCallPart, known: Mapping[str, ToolDefinition]) -> Call:
        """Decide how to serve one tool call of the model. `known` has the definitions of all the tools, by name."""
        call = Call(id=part.tool_call_id, tool=part.tool_name)
        if (definition := known.get(part.tool_name)) is None:
            call.problem = (
                f"Unknown tool name: {part.tool_name!r}. The tools are: {', '.join(sorted(known))}."
            )
            return call

        try:
            call.arguments = _arguments(part)
        except (ValueError, RecursionError) as error:
            call.problem = f"The arguments are not a valid JSON object: {error}"

        call.gives_answer, call.runs_alone = definition.kind == "output", definition.sequential
        if (tool := next((tool for tool in self._tools if tool.name == call.tool), None)) is not None:
            key = definition.outer_typed_dict_key
            call.handler, call.input = call.tool, call.arguments.get(key) if key else call.arguments
            call.needs_approval = call.tool in self._approve
            # Validate the input now, so that nobody is asked to approve a call that the handler would refuse.
            if call.needs_approval and isinstance(tool, Handler) and not call.problem:
                call.problem = _input_error(tool, call.input)
        return call


def _input_error(handler: Handler[Any, Any], input: Any) -> str | None:
    """Return why the handler would refuse this input, or None if it would accept it."""
    try:
        handler._signature.bind("" if input is None else json.dumps(input), None)
    except InvalidRequest as error:
        return str(error)
    return None


def _arguments(part: ToolCallPart) -> dict[str, Any]:
    arguments = json.loads(part.args or "{}") if isinstance(part.args, str) else part.args or {}
    if not isinstance(arguments, dict):
        raise ValueError(f"they are a {type(arguments).__name__}")
    PLAIN.encode(arguments, "arguments")
    return arguments


def _definition(handler: Handler[Any, Any]) -> ToolDefinition:
    description, signature = inspect.cleandoc(handler.__doc__ or "") or None, handler._signature
    if not signature.takes_input:
        return ToolDefinition(name=handler.name, description=description)

    schema = signature.input.json_schema()
    if schema.get("type") == "object":
        return ToolDefinition(name=handler.name, description=description, parameters_json_schema=schema)

    definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    outer = {
        "type": "object",
        "properties": {_LONE_ARGUMENT: schema},
        "required": [_LONE_ARGUMENT],
        **definitions,
    }
    return ToolDefinition(
        name=handler.name,
        description=description,
        parameters_json_schema=outer,
        outer_typed_dict_key=_LONE_ARGUMENT,
    )
