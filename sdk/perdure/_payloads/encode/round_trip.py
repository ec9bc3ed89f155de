"""If a reader might not get the same value, the sender first reads its own payload back and compares the two."""

from collections.abc import Callable
from typing import Any

from perdure._payloads import comparing, shapes
from perdure._payloads.annotations import Annotation, annotation_of
from perdure._payloads.comparing import Comparison, Difference
from perdure._payloads.decode import restoring
from perdure._payloads.decode.restoring import Restoration
from perdure._payloads.encode import writing
from perdure._payloads.encode.describing import Description
from perdure._payloads.errors import PayloadError


class _Unreadable(Exception):
    """The payload fails validation. That is left for the real reader to report, since its annotation may differ."""


class RoundTrip:
    """Checks one payload by reading it back and comparing the result with `value`.

    `annotation` is the reader's, if it is known, and `writer` is the one that wrote `text`.
    """

    def __init__(
        self,
        value: Any,
        text: str,
        description: Description,
        annotation: Annotation | None,
        writer: Annotation | None,
        *,
        is_input: bool,
    ) -> None:
        self._value, self._text, self._description = value, text, description
        self._possible_loss = description.possible_loss
        self._annotation, self._writer, self._is_input = annotation, writer, is_input
        self._kept: dict[str, set[str]] = {}
        self._lost: dict[str, set[str]] = {}

    def run(self) -> shapes.Table:
        """Return the shapes to send, with their `kept` and `lost` fields filled in.

        Raise `PayloadError` if the reader would not get the value that was sent.
        """
        annotation = self._annotation
        if annotation is not None and self._needs_round_trip(annotation):
            try:
                self._try_with(annotation)
            except PayloadError as error:
                raise self._possible_loss or error from None
            except _Unreadable:
                if self._possible_loss is not None:
                    raise self._possible_loss from None
                if self._is_input and self._writer is not None:
                    raise writing.SerializationError("the annotation does not read what it writes") from None

        for cls, instances in self._description.with_code.items():
            is_unknown = annotation is None or (not self._is_input and cls not in annotation.classes)
            if is_unknown or (self._possible_loss is not None and self._writer is None):
                self._try_class(cls, instances)
        return self._table(self._description)

    def _table(self, description: Description) -> shapes.Table:
        table = description.table(self._kept, self._lost)
        if not self._is_input and self._annotation is not None and self._annotation.root.has_unions:
            return shapes.marked_exact(table)
        return table

    def _needs_round_trip(self, annotation: Annotation) -> bool:
        if annotation.runs_code_outside_classes or self._possible_loss is not None:
            return True
        if self._description.is_plain:
            return False
        table = self._description.table()
        # If an input gives a dict for a model, the model's validators must run only once, in the reader.
        if self._is_input and not any(shape.name or shape.zone == shapes.UNKNOWN_ZONE for shape in table):
            return False
        return restoring.may_refuse(table, annotation)

    def _try_with(self, annotation: Annotation) -> None:
        """Raise `PayloadError` unless a reader with this annotation gets the value that was sent."""
        possible_loss, text = self._possible_loss, self._text

        def read_back() -> Any:
            return Restoration(self._table(self._description)).restore(
                _validate_as_reader(text, annotation), text, annotation
            )

        if not (annotation.runs_code or self._description.with_code or possible_loss):
            read_back()
            return

        strict = possible_loss is not None and self._writer is not None
        if not (differences := self._differences(self._value, read_back, strict=strict)):
            return
        keys, owner, attribute = differences[0]
        if owner is not None:
            raise PayloadError(comparing.why_lost(owner.__name__, attribute), keys)
        if possible_loss is not None or not self._is_only_normalized(read_back(), annotation):
            raise PayloadError(
                "the annotation's validator or serializer would change it each time that it is sent; "
                "make the two undo each other, or make the value a field of a model",
                keys,
            )

    def _is_only_normalized(self, got: Any, annotation: Annotation) -> bool:
        """Return whether a validator only normalized the value, so that a second round trip would change nothing."""
        description = Description(got, has_serializers=True)
        try:
            if self._writer is not None and self._description.write(self._value, None) != self._text:
                return False
            text = description.write(got, self._writer)
        except writing.SerializationError:
            return False
        again = Restoration(self._table(description)).restore(
            _validate_as_reader(text, annotation), text, annotation
        )
        return not Comparison().differences(got, again)

    def _try_class(self, cls: type, instances: list[Any]) -> None:
        """Round-trip the instances of one class, when the reader's annotation is unknown.

        A field that the class would lose is marked as `lost` in the hints instead of being refused here,
        because the reader may want only plain JSON.
        """
        annotation, possible_loss = annotation_of(list[cls]), self._possible_loss  # type: ignore[valid-type]
        assert annotation is not None
        description = Description(instances)
        text = description.write(instances, None)

        def read_back() -> Any:
            restoration = Restoration(description.table(self._kept), lenient=True)
            return restoration.restore(_validate_as_reader(text, annotation), text, annotation)

        try:
            differences = self._differences(
                instances, read_back, strict=description.possible_loss is not None
            )
        except _Unreadable:
            differences = [Difference((), None, "")]
        if differences and possible_loss is not None and description.possible_loss is not None:
            raise possible_loss
        for difference in differences:
            if difference.owner is not None:
                self._lost.setdefault(shapes.shape_of_type(difference.owner).place, set()).add(
                    difference.attribute
                )

    def _differences(self, sent: Any, read_back: Callable[[], Any], *, strict: bool) -> list[Difference]:
        """Return the differences that remain once the reader keeps every changed field as it was sent.

        Each field that reading changes is added to `_kept`, and the payload is read again until no more are
        found.
        """
        comparison = Comparison(strict=strict)
        while True:
            differences = comparison.differences(sent, read_back())
            marks = {
                (shapes.shape_of_type(each.owner).place, each.attribute) for each in differences if each.owner
            }
            if all(attribute in self._kept.get(place, ()) for place, attribute in marks):
                return sorted(differences, key=lambda each: each.owner is None)
            for place, attribute in marks:
                self._kept.setdefault(place, set()).add(attribute)


def _validate_as_reader(text: str, annotation: Annotation) -> Any:
    try:
        return annotation.adapter.validate_json(text, by_alias=True, by_name=True)
    except Exception as error:
        raise _Unreadable from error
