"""The records of runs that wait for their turn, and of their queues. See `coordination/admission.py`."""

from dataclasses import dataclass, field

# Neither a name nor a key can contain a control character.
_SEPARATOR = "\n"
# Queries of ranges rely on the alphabetical order of these prefixes.
_OF_DELAYED, OF_KEY, _OF_POLICY = f"delayed{_SEPARATOR}", f"key{_SEPARATOR}", f"policy{_SEPARATOR}"

# An application, and the name of one of its admission queues.
QueueKey = tuple[str, str]


def queue_of_key(run_name: str, key: str) -> str:
    return f"{OF_KEY}{run_name}{_SEPARATOR}{key}"


def queue_of_delayed(key_queue: str) -> str:
    """Return the name of the queue of the runs that will join this queue of a key once they are due. It has no slot."""
    return _OF_DELAYED + key_queue


def is_of_delayed(queue_name: str) -> bool:
    return queue_name.startswith(_OF_DELAYED)


def queue_of_limiter(limiter: str) -> str:
    """Return the name of a policy's queue, given the policy's name and its label's value as a limiter's name."""
    return _OF_POLICY + limiter


def limiter_of(queue_name: str) -> str | None:
    """Undo `queue_of_limiter`. Return None for any other queue."""
    return queue_name.removeprefix(_OF_POLICY) if queue_name.startswith(_OF_POLICY) else None


@dataclass(slots=True)
class AdmissionQueue:
    """The slots of one key or of one `open_runs` limit, and the runs that wait. It has a row only while it has runs.

    The row does not list the runs. Each waiting run's own row names the queue, and has a ticket that gives its order.
    """

    app: str
    name: str
    # How many runs have a slot, and how many wait for one.
    held: int = 0
    waiting: int = 0
    last_ticket: int = 0
    # The queue may have runs to admit or to cancel, and the last transaction that changed it could not do so.
    is_due: bool = False

    # The remaining fields are used only for a key. `holder` is the id of the run that has the slot.
    holder: str | None = None
    holder_ticket: int = 0
    # The id of the run of the latest debounce window.
    window: str | None = None
    # The runs with tickets up to `replaced_to` are to be cancelled. Those up to `cancelled_to` have been told so.
    replaced_to: int = 0
    cancelled_to: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.held or self.waiting)


@dataclass(slots=True)
class Admission:
    """The extra record of a run that has a key, or that has ever come under an `open_runs` limit."""

    # The names of the queues in which the run has a slot.
    slots: list[str] = field(default_factory=list)
    # A start has replaced the run, which is yet to be cancelled.
    is_replaced: bool = False

    # The rest is about the signals that are sent with starts. See `coordination/successors.py`. `has_definition` says
    # that the run's pipeline is stored, as its DEFINITION payload.
    has_definition: bool = False
    # How many of the run's first signals start no successor if they all stay unread. They are those that a successor
    # began with, or the one that is a webhook's delivery and also the run's input.
    inherited_signals: int = 0
    needs_successor: bool = False
    successor: str | None = None
    # The webhooks that have sent the run signals, by the name of the signal.
    webhooks: dict[str, str] | None = None


@dataclass(slots=True)
class Window:
    """The starts that a debounced run has collected. The run has this record until it begins or ends."""

    keeps_all: bool
    start_count: int = 0
    is_full: bool = False

    # With `keeps_all`, the inputs are stored in segments, as SEGMENT payloads. The sizes are in bytes: of the last
    # segment, and of the JSON and the hints that the whole list will have.
    segment_count: int = 0
    segment_size: int = 0
    json_size: int = 1
    hints_size: int = 0
