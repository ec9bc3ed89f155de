"""Tells whether a run has failed because of the input that it was started with, rather than through its own code."""

import re

from perdure._shared.enums import ErrorCode
from perdure._shared.errors import UnfitInput, type_name
from perdure.v1.run_pb2 import Error
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader

# Workers that name no exception classes, such as those of Go and Node, begin a message with what it is about.
_ABOUT_THE_INPUT = re.compile(r"(the )?input\b")


def has_failed_run(reader: ViewReader, run_id: str) -> bool:
    run = reader.run(run_id)
    if run.failed_position != 0:
        return False

    stage = stage_rows.at_position(reader, run, 0)
    error = Error.FromString(stage.error or b"")
    if error.code != ErrorCode.VALIDATION_ERROR:
        return False
    if error.exception_types or stage.is_workflow:
        return type_name(UnfitInput) in error.exception_types
    return _ABOUT_THE_INPUT.match(error.message) is not None
