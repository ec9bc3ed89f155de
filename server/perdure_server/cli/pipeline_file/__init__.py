"""Reads pipelines, and lists of stages, from YAML or JSON files whose keys are the Python API's names.

A file goes through three phases: `json_parser` or `yaml_parser` turns its text into plain values, `schema_check`
checks those against the models in `schema`, and `building` makes the SDK's objects. Each phase raises `ParseError`,
which this module reports with a line and a column.

The YAML library, pydantic and the engine's core are imported only where they are used, so that the commands that
read no file start without them.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, TypeVar

from perdure import InvalidRequest, Pipeline, Stage
from perdure._definitions.pipeline import pipeline_message
from perdure._shared import limits, truncation, validation
from perdure_server.cli.pipeline_file import json_parser
from perdure_server.cli.pipeline_file.errors import ParseError, line_and_column
from perdure_server.cli.pipeline_file.json_parser import parse_json

__all__ = ["check_pipeline", "parse_json", "read_pipeline", "read_stages"]

T = TypeVar("T")

# Indentation can make a JSON file several times as large as the request that is built from it.
_MAX_FILE_BYTES = 4 * limits.REQUEST_BYTES
_CODE_FENCE = re.compile(r"\s*+(```)")


def read_pipeline(file: Path) -> Pipeline:
    from perdure_server.cli.pipeline_file.building import build_pipeline

    return _read(file, build_pipeline)


def read_stages(file: Path) -> list[Stage]:
    from perdure_server.cli.pipeline_file.building import build_stages

    return _read(file, build_stages)


def check_pipeline(pipeline: Pipeline) -> None:
    """Raise `InvalidRequest` if a server would refuse the pipeline.

    This starts a run in memory with the server's own code, and then discards the run.
    """
    from perdure_server.core.decision import DecisionContext
    from perdure_server.core.ids import Ids
    from perdure_server.core.policies.rules import Policies
    from perdure_server.core.runs import starting

    message = pipeline_message(pipeline)
    validation.check_size(message.ByteSize(), limits.REQUEST_BYTES, "the request")

    random = Random()
    starting.start(
        "",
        message,
        DecisionContext(0, random, Ids(random), lease_seconds=30, awake_since=0, policies=Policies()),
    )


def _read(file: Path, build: Callable[[Any], T]) -> T:
    text = _read_text(file)
    if not text or text.isspace():
        raise InvalidRequest(f"{file} is empty")

    locate = json_parser.locate
    try:
        if fence := _CODE_FENCE.match(text):
            raise ParseError("this is a Markdown code fence; remove both ``` lines", offset=fence.start(1))
        try:
            document = json_parser.parse(text)
        except json_parser.NotJson:
            if file.suffix.lower() == ".json":
                raise

            from perdure_server.cli.pipeline_file import yaml_parser

            validation.check_size(truncation.size_of(text), limits.REQUEST_BYTES, str(file))
            document, locate = yaml_parser.parse(text), yaml_parser.locate
        return build(document)
    except ParseError as error:
        offset = locate(text, error.path, error.is_in_key) if error.offset is None else error.offset
        line, column = line_and_column(text, offset)
        raise InvalidRequest(f"{file}:{line}:{column}: {error}") from None


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        is_bare_name = isinstance(error, FileNotFoundError) and str(file).isidentifier()
        pipeline = f"{{name: {file}, stages: [{{name: {file}, handler: {file}}}]}}"
        hint = f"; to start a handler or a workflow of that name, give a YAML file that has {pipeline}"
        raise InvalidRequest(f"cannot read {file}: {error.strerror}{hint if is_bare_name else ''}") from None

    if len(data) > _MAX_FILE_BYTES:
        raise InvalidRequest(
            f"{file} is more than {_MAX_FILE_BYTES // limits.MIB} MiB, "
            f"far over a request's limit of {limits.REQUEST_BYTES // limits.MIB} MiB"
        )

    try:
        # This is how `json.loads` decodes bytes: as UTF-8, UTF-16 or UTF-32. YAML allows the same encodings.
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{file}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
