"""Packs and reads payloads. A typed reader gets the value that was sent, or an error that names the part at fault."""

import json
import sys
from typing import Any

import pydantic
import pydantic_core

from perdure._payloads import shapes
from perdure._payloads.annotations import Annotation, annotation_of
from perdure._payloads.blob import from_reference, with_blobs
from perdure._payloads.decode import restoring
from perdure._payloads.decode.restoring import Restoration
from perdure._payloads.encode import writing
from perdure._payloads.encode.describing import SECRETS, Description, PossibleLoss, is_plain_scalar
from perdure._payloads.encode.round_trip import RoundTrip
from perdure._payloads.errors import PayloadError, path
from perdure._payloads.hint_tracking import HintTracker
from perdure._shared import blob_format, validation
from perdure._shared.errors import InvalidRequest

_ERRORS_SHOWN = 5


def pack(
    value: Any, annotation: Annotation | None, field: str, *, is_input: bool = False, with_hints: bool = True
) -> tuple[str, str]:
    """Return the JSON and the hints. An input need not have the annotation's type, since the reader converts it."""
    if annotation is not None and type(value) is annotation.scalar_type and is_plain_scalar(value):
        return pydantic_core.to_json(value).decode(), ""

    for writer in _writers(value, annotation, is_input):
        try:
            return _pack_by(writer, value, annotation or writer, is_input, with_hints)
        except PayloadError as error:
            refusal = error.as_invalid_request(field)
            if not isinstance(error, PossibleLoss):
                break
        except writing.SerializationError as error:
            refusal = InvalidRequest(f"{field} cannot be encoded: {error}")
    raise refusal


def _pack_by(
    writer: Annotation | None, value: Any, annotation: Annotation | None, is_input: bool, with_hints: bool
) -> tuple[str, str]:
    """Pack a value. `writer` is the annotation that writes the JSON, and `annotation` the one that will read it."""
    description = Description(value, has_serializers=writer is not None and writer.runs_code)
    possible_loss = description.possible_loss
    try:
        text = description.write(value, writer)
        if possible_loss is not None:
            # A model's configuration may write NaN as a bare word, which is not valid JSON.
            validation.check_json(text, "", sys.maxsize)
    except (writing.SerializationError, InvalidRequest) as error:
        raise possible_loss or error from None

    if possible_loss is None and not with_hints:
        return text, ""
    if (
        possible_loss is None
        and description.is_plain
        and not (annotation and annotation.may_change_plain_values)
    ):
        # Even empty hints tell a reader of `Decimal | str`, for example, that a string was sent as a string.
        return text, shapes.PLAIN_HINTS if annotation is None and ('"' in text or "[" in text) else ""

    table = RoundTrip(value, text, description, annotation, writer, is_input=is_input).run()
    needs_hints = len(table) > 1 or (annotation and annotation.root.has_unions)
    return text, shapes.to_hints(table) if needs_hints else ""


def _writers(value: Any, annotation: Annotation | None, is_input: bool) -> tuple[Annotation | None, ...]:
    """Return the annotations with which to try to write a value, in order. None writes the value by its own type."""
    if annotation is not None and not is_input:
        return (annotation,)
    if annotation is not None:
        return (annotation, None) if annotation.has_serializers else (None, annotation)

    # A plain dataclass has no serializer of its own, so its fields' serializers apply only through an annotation.
    cls: type = type(value)
    own = annotation_of(cls) if hasattr(value, "__dataclass_fields__") else None
    return (None, own) if own and own.has_serializers else (None,)


def read(text: str, annotation: Annotation | None, field: str, hints: str | None) -> Any:
    """Read a payload. If `hints` is None, nothing is restored, and the value is whatever pydantic makes of the JSON."""
    value = _validated(text, annotation, field)
    if annotation is None or hints is None or not (hints or annotation.root.has_unions):
        return value

    try:
        table = _table_to_restore(hints, annotation)
        return value if table is None else Restoration(table).restore(value, text, annotation)
    except PayloadError as error:
        raise error.as_invalid_request(field) from None


@shapes.cached_if_short
def _table_to_restore(hints: str, annotation: Annotation) -> shapes.Table | None:
    table = shapes.from_hints(hints)
    return table if restoring.is_needed(table, annotation) else None


def pack_entry(value: Any, field: str, tracker: HintTracker | None) -> tuple[str, str]:
    """Pack a context value. It gets hints only if its JSON alone does not describe it fully."""
    text, hints = pack(value, None, field)
    if tracker is not None:
        return text, tracker.hints_for(value, hints)
    return text, "" if hints == shapes.PLAIN_HINTS else hints


def convert(text: str, hints: str, annotation: Annotation, field: str) -> Any:
    """Read a context value. Return None if it does not fit the annotation."""
    try:
        converted = _validated(text, annotation, field)
    except InvalidRequest:
        return None

    try:
        table = shapes.from_hints(hints)
        return Restoration(table, hints_dropped=len(table) == 1).restore(converted, text, annotation)
    except PayloadError as error:
        raise error.as_invalid_request(field) from None


def revealed(secret: Any) -> Any:
    return secret.get_secret_value() if isinstance(secret, SECRETS) else secret


def _validated(text: str, annotation: Annotation | None, field: str) -> Any:
    try:
        if annotation is None:
            return json.loads(text, object_hook=from_reference if blob_format.KEY in text else None)
        value = annotation.adapter.validate_json(text, by_alias=True, by_name=True)
        return with_blobs(value) if blob_format.KEY in text else value
    except pydantic.ValidationError as error:
        problems = [f"{path(field, each['loc'])}: {each['msg']}" for each in error.errors()[:_ERRORS_SHOWN]]
        raise InvalidRequest("; ".join(problems)) from None
    except ValueError as error:
        raise InvalidRequest(f"{field} cannot be decoded: {error}") from None
