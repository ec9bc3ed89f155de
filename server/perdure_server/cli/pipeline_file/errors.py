"""What is wrong with a file, and where."""

from perdure._shared.truncation import quoted

# The keys and indexes that lead from the top of a document to one of its values.
ValuePath = tuple[str | int, ...]

_STEPS_SHOWN = 12


class ParseError(Exception):
    """`problem` never quotes a value, since any may be a secret, even one that has strayed from `secrets`.

    Without an `offset` into the text, the place is looked up by the trail: that of the value, or of its key.
    """

    def __init__(
        self, problem: str, trail: ValuePath = (), offset: int | None = None, *, is_in_key: bool = False
    ) -> None:
        subject = trail[:-1] if is_in_key else trail
        super().__init__(f"{_spelled(subject)}: {problem}" if subject else problem)
        self.trail = trail
        self.offset = offset
        self.is_in_key = is_in_key


def repeated_key(trail: ValuePath, offset: int) -> ParseError:
    return ParseError(f"the key {quoted(str(trail[-1]))} is given twice", trail, offset, is_in_key=True)


def line_and_column(text: str, offset: int) -> tuple[int, int]:
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)


def _spelled(trail: ValuePath) -> str:
    steps = "".join(map(_step, trail[:_STEPS_SHOWN])).removeprefix(".")
    return steps if len(trail) <= _STEPS_SHOWN else f"{steps}..."


def _step(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return f".{step:.60}" if step.isidentifier() else f"[{quoted(step)}]"
