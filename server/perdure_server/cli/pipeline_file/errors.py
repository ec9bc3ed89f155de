"""The error that describes a mistake in a pipeline file, and where the mistake is."""

from perdure._shared.truncation import quoted

# The keys and indexes that lead from the top of a document to one of its values.
ValuePath = tuple[str | int, ...]

_PATH_PARTS_SHOWN = 12


class ParseError(Exception):
    """A mistake in a file's syntax or content.

    `problem` must never quote a value. Any value may be a secret, since wrong indentation can move one out of
    `secrets`.

    `offset` is the index of the mistake in the file's text. If it is None, the index is looked up from `path`: it
    is that of the value at the path, or that of the value's key if `is_in_key` is set.
    """

    def __init__(
        self, problem: str, path: ValuePath = (), offset: int | None = None, *, is_in_key: bool = False
    ) -> None:
        subject = path[:-1] if is_in_key else path
        super().__init__(f"{_format_path(subject)}: {problem}" if subject else problem)
        self.path = path
        self.offset = offset
        self.is_in_key = is_in_key


def repeated_key(path: ValuePath, offset: int) -> ParseError:
    return ParseError(f"the key {quoted(str(path[-1]))} is given twice", path, offset, is_in_key=True)


def line_and_column(text: str, offset: int) -> tuple[int, int]:
    before = text[:offset].replace("\r\n", "\n").replace("\r", "\n")
    return before.count("\n") + 1, len(before) - before.rfind("\n")


def _format_path(path: ValuePath) -> str:
    parts = "".join(map(_format_part, path[:_PATH_PARTS_SHOWN])).removeprefix(".")
    return parts if len(path) <= _PATH_PARTS_SHOWN else f"{parts}..."


def _format_part(part: str | int) -> str:
    if isinstance(part, int):
        return f"[{part}]"
    return f".{part:.60}" if part.isidentifier() else f"[{quoted(part)}]"
