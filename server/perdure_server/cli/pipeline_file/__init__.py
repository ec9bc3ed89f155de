"""Reads pipelines, and lists of stages, from YAML or JSON files that use the Python names."""

import json
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from perdure import InvalidRequest, Pipeline, Stage
from perdure._definitions.pipeline import pipeline_message
from perdure._shared import limits, truncation, validation
from perdure_server.cli.pipeline_file import building, json_parser
from perdure_server.cli.pipeline_file.errors import ParseError, line_and_column
from perdure_server.cli.pipeline_file.json_parser import parse_json

__all__ = ["check_pipeline", "parse_json", "read_pipeline", "read_stages"]

T = TypeVar("T")

# Indented JSON can be several times the size of the request that it makes.
_LARGEST_FILE = 4 * limits.REQUEST_BYTES


def read_pipeline(path: Path) -> Pipeline:
    return _read(path, building.pipeline)


def read_stages(path: Path) -> list[Stage]:
    return _read(path, building.stages)


def check_pipeline(pipeline: Pipeline) -> None:
    """Raise `InvalidRequest` for whatever a server would refuse, by starting a run that is then dropped."""
    # Imported here, so that the other commands start without the engine's rules.
    from perdure_server.core.decision import DecisionContext
    from perdure_server.core.ids import Ids
    from perdure_server.core.runs import starting

    message = pipeline_message(pipeline)
    validation.check_size(message.ByteSize(), limits.REQUEST_BYTES, "the request")

    random = Random()
    starting.start("", message, "", DecisionContext(0, random, Ids(random), lease_seconds=30, awake_since=0))


def _read(path: Path, build: Callable[[Any], T]) -> T:
    text = _text_of(path)
    if not text or text.isspace():
        raise InvalidRequest(f"{path} is empty")

    locate = json_parser.locate
    try:
        try:
            document = json_parser.parse(text)
        except json_parser.NotJson:
            if path.suffix.lower() == ".json":
                raise

            # Imported here, so that the other commands start without the YAML library.
            from perdure_server.cli.pipeline_file import yaml_parser

            validation.check_size(truncation.size_of(text), limits.REQUEST_BYTES, str(path))
            document, locate = yaml_parser.parse(text), yaml_parser.locate
        return build(document)
    except ParseError as flaw:
        offset = locate(text, flaw.trail, flaw.is_in_key) if flaw.offset is None else flaw.offset
        line, column = line_and_column(text, offset)
        raise InvalidRequest(f"{path}:{line}:{column}: {flaw}") from None


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None

    if len(data) > _LARGEST_FILE:
        raise InvalidRequest(
            f"{path} is more than {_LARGEST_FILE // limits.MIB} MiB, "
            f"far over a request's limit of {limits.REQUEST_BYTES // limits.MIB} MiB"
        )

    try:
        # As `json.loads` reads bytes. YAML allows the same encodings.
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
