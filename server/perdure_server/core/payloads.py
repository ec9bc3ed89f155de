"""The kinds of payload. A payload is JSON text that has a row of its own, and that the core never reads back."""

from enum import IntEnum


class Payload(IntEnum):
    INPUT = 1
    OUTPUT = 2
    PROGRESS = 3
    SIGNAL = 4
    # A workflow's starting context: all of it if it is small, and otherwise only the keys that differ from its
    # SNAPSHOT.
    CONTEXT = 5
    # The input that a parent gave its child workflow, kept when the child's INPUT is replaced.
    FIRST_INPUT = 6
    # The input with which a workflow will continue as new, once its open steps have stopped.
    NEXT_INPUT = 7
    # A large context that several workflows share. Its key has the snapshot's number in place of a position.
    SNAPSHOT = 8
    # The whole error of a stage that keeps only a summary in memory.
    ERROR = 9


# A run's id, a stage's position (or the number of a signal or a snapshot), and a `Payload` value.
PayloadKey = tuple[str, int, int]
