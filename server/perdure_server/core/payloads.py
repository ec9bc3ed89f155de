"""The kinds of payload. A payload is JSON text that is stored by itself, and that the core never reads."""

from enum import IntEnum


class Payload(IntEnum):
    INPUT = 1
    OUTPUT = 2
    PROGRESS = 3
    SIGNAL = 4
    # For a workflow: the context at its start, and the input that it had before it continued as new.
    CONTEXT = 5
    FIRST_INPUT = 6
    # The input with which it will continue as new, once its open steps have stopped.
    NEXT_INPUT = 7
    # A large context that workflows share, with the snapshot's number in place of a position.
    SNAPSHOT = 8
    # The whole error of a stage that keeps only a summary in memory.
    ERROR = 9


PayloadKey = tuple[str, int, int]
