"""`Blob`: bytes that are too many for a payload, which a payload refers to by their digest."""

import dataclasses
import io
import os
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import IO, Any, Literal, NamedTuple, NoReturn, Self, final

from perdure._payloads import blob_sources
from perdure._payloads.blob_reader import BlobReader
from perdure._payloads.blob_sources import Source
from perdure._shared import blob_format
from perdure._shared.errors import Conflict, InvalidRequest
from perdure._util.running_workflow import refuse_in_workflow


class BlobServer(NamedTuple):
    """The server of the blobs that are decoded or made by the code that is running."""

    # Given a digest and an index, this returns a part.
    read_part: Callable[[str, int], bytes]
    # A handler uploads a blob as soon as it is made. A client has None here, and uploads it with the request.
    upload: Callable[[Source], None] | None = None


current_server: ContextVar[BlobServer | None] = ContextVar("perdure_blob_server", default=None)


class _Serializer:
    """Lets pydantic write a blob where no annotation names its type. It imports pydantic only when that happens."""

    def __get__(self, blob: object, owner: type) -> Any:
        return _serializer()


@final
class Blob:
    """Up to 5 GiB of bytes, which can be anywhere in an input, an output, a signal or an entity's state.

    Make one with `Blob.of`. The server stores its content once, and deletes it with the last run or entity that refers
    to it. Two blobs are equal if their contents are.

    - `size` is the number of bytes.
    - `digest` is "sha256:" and the content's SHA-256 in hex.
    """

    __slots__ = ("_digest", "_server", "_size", "_source")
    __pydantic_serializer__ = _Serializer()

    def __init__(self, digest: str, size: int | None = None) -> None:
        """Refer to a blob that is already stored. `Blob.of` makes a new one."""
        if size is None:
            raise TypeError("to make a blob of a file or of bytes, call Blob.of(content)")
        blob_format.check_digest(digest)
        self._digest, self._size = digest, size
        self._server = current_server.get()
        self._source: Source | None = None

    @classmethod
    def of(cls, content: str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]) -> Self:
        """Make a blob of the file at a path, of bytes, or of the rest of an open binary file. This blocks.

        In a handler, the content is uploaded at once. Elsewhere it is uploaded when a client first sends the blob, so
        a file that is given by its path must stay as it is until then.
        """
        refuse_in_workflow("Blob.of")
        if isinstance(content, cls):
            return content
        source = blob_sources.of(content)
        blob = cls(digest=source.digest, size=source.size)
        blob._source = source
        blob._upload_in_handler()
        return blob

    @property
    def size(self) -> int:
        return self._size

    @property
    def digest(self) -> str:
        return self._digest

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        """Return a binary file that can seek, and that keeps only a few MiB in memory. Its reads block."""
        refuse_in_workflow("the content of a Blob")
        if mode != "rb":
            raise InvalidRequest(
                f"a Blob opens only as 'rb', not {mode!r}; for text, wrap it in io.TextIOWrapper"
            )
        return io.BufferedReader(BlobReader(self._digest, self._size, self._part_reader()))

    def read(self) -> bytes:
        """Return the whole content. This blocks."""
        with self.open() as file:
            return file.read()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blob) and (self._digest, self._size) == (other._digest, other._size)

    def __hash__(self) -> int:
        return int(self._digest[-15:], 16)

    def __repr__(self) -> str:
        return f"Blob(digest={self._digest!r}, size={self._size})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return from_reference, (reference_to(self),)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return dict(_schema())

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        fields = {
            blob_format.KEY: {"type": "string", "pattern": f"^{blob_format.DIGEST_PATTERN}$"},
            "size": {"type": "integer"},
        }
        return {"title": "Blob", "type": "object", "properties": fields, "required": list(fields)}

    def _upload_in_handler(self) -> None:
        """Upload a blob that a handler has made, or is putting in a payload although it was made elsewhere."""
        if self._source is not None:
            refuse_in_workflow("a Blob that Blob.of has made in this process")
        if (
            self._source is not None
            and (server := current_server.get()) is not None
            and server.upload is not None
        ):
            server.upload(self._source)

    def _part_reader(self) -> Callable[[int], bytes]:
        if self._server is None and (source := self._source or blob_sources.find(self._digest)):
            return source.read_part
        if (server := self._server or current_server.get()) is None:
            raise Conflict(
                f"{self!r} did not come from a client or a handler's input, so it has no server to read from; "
                "get it with client.blobs.get(digest)"
            )
        return partial(server.read_part, self._digest)


def reference_to(blob: Blob) -> dict[str, Any]:
    return {blob_format.KEY: blob.digest, "size": blob.size}


def json_default(value: object) -> dict[str, Any]:
    """The `default` that lets `json.dumps` write a decoded payload, in which each reference has become a `Blob`."""
    if not isinstance(value, Blob):
        raise TypeError(f"{type(value).__name__!r} objects have no JSON form")
    return reference_to(value)


def without_uploads(reason: str) -> BlobServer:
    """Return a value for `current_server` under which a blob that has yet to be uploaded can't be encoded."""

    def refuse(*_: object) -> NoReturn:
        raise InvalidRequest(reason)

    return BlobServer(refuse, refuse)


def from_reference(value: Any) -> Any:
    """Return the blob that a decoded JSON value refers to. Return any other value as it is."""
    return (
        Blob(digest=value[blob_format.KEY], size=value["size"]) if blob_format.is_reference(value) else value
    )


def with_blobs(value: Any) -> Any:
    """Return a decoded value with a `Blob` wherever an annotation of `Any` has left a reference."""
    if blob_format.is_reference(value):
        return from_reference(value)
    if type(value) is tuple:
        return tuple(map(with_blobs, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(with_blobs, value))
    if isinstance(value, list | deque | dict):
        # Items are assigned one by one, because a `Counter`'s `update` would add to its counts.
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := with_blobs(item)) is not item:
                value[key] = new
    elif hasattr(type(value), "__pydantic_fields__") or hasattr(type(value), "__dataclass_fields__"):
        _put_blobs_in_record(value)
    return value


def _put_blobs_in_record(record: Any) -> None:
    if dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
    else:
        names = list(type(record).__pydantic_fields__)
        with_blobs(record.__pydantic_extra__)
    for name in names:
        item = getattr(record, name, None)
        if (new := with_blobs(item)) is not item:
            object.__setattr__(record, name, new)


def _validate(value: Any) -> Blob:
    if isinstance(blob := from_reference(value), Blob):
        return blob
    raise ValueError(f"a Blob is needed here, not {type(value).__name__}; make one with Blob.of")


def _write(blob: Blob) -> dict[str, Any]:
    if not isinstance(blob, Blob):
        from pydantic_core import PydanticSerializationUnexpectedValue

        raise PydanticSerializationUnexpectedValue(
            f"a Blob is needed here, not {type(blob).__name__}; make one with Blob.of"
        )
    return reference_to(blob)


@cache
def _schema() -> Any:
    from pydantic_core import core_schema

    writer = core_schema.plain_serializer_function_ser_schema(_write, when_used="json")
    return core_schema.no_info_plain_validator_function(_validate, serialization=writer)


@cache
def _serializer() -> Any:
    from pydantic_core import SchemaSerializer

    return SchemaSerializer(_schema())
