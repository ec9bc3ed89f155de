"""Works out the type of an agent's answers, so that an answer can be stored as JSON and read back."""

import json
import typing
from collections.abc import Iterator, Sequence
from functools import reduce
from inspect import isroutine
from operator import or_
from typing import Any

from pydantic_ai import DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, ToolOutput

from perdure._payloads.codec import Codec
from perdure.agents._records import Answer


def answer_type(output_type: Any) -> Any:
    members = list(_members(output_type))
    return Any if Any in members else reduce(or_, members)


def storable(output: Any, codec: Codec) -> Answer:
    """Encode an answer. Raise `InvalidRequest` if it would be read back as something else."""
    text, hints = codec.pack(output, "the answer")
    codec.decode(text, "the answer", hints)
    return Answer(value=json.loads(text), hints=hints)


def _members(spec: Any) -> Iterator[Any]:
    if isinstance(spec, Sequence):
        for each in spec:
            yield from _members(each)
    elif isinstance(spec, NativeOutput | PromptedOutput):
        yield from _members(spec.outputs)
    elif isinstance(spec, ToolOutput):
        yield from _members(spec.output)
    elif isinstance(spec, TextOutput):
        yield from _members(spec.output_function)
    elif isroutine(spec):
        yield typing.get_type_hints(spec).get("return", Any)
    elif spec is not DeferredToolRequests:
        yield type(None) if spec is None else spec
