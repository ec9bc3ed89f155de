"""The kinds of payload. A payload is JSON text that has a row of its own, and that no run keeps in memory."""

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
    # A pipeline that is to be started later: by a step, or at position 0 as the run's successor.
    DEFINITION = 10
    # An entity's state, and the copy of it with which a call began. Both are at position 0.
    STATE = 11
    # The state that a call's method has left, until the call's run ends.
    NEW_STATE = 12
    # The answer to a call, under the call's number as a signal.
    ANSWER = 13
    # Some of the inputs that a debounce window has collected, under the segment's number.
    SEGMENT = 14


# A run's id, a stage's position (or the number of a signal or a snapshot), and a `Payload` value.
PayloadKey = tuple[str, int, int]
