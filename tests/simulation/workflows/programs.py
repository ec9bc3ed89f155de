"""Makes random workflow programs. `interpreter.py` runs them, and has a method for each kind of node."""

from dataclasses import dataclass, field, replace
from itertools import count

SHARED_SIGNALS = ["a", "b"]

_LEAVES = {
    "effect": 10,
    "sleep": 2,
    "signal": 3,
    "pick": 3,
    "cart": 2,
    "approval": 0.5,
    "start": 1,
    "publish": 0.5,
    "bug": 0.4,
    "continue_as_new": 3,
}
_BRANCHES = {
    "sequence": 2,
    "gather": 3,
    "group": 2,
    "race": 2,
    "timeout": 2,
    "background": 2,
    "hold": 4,
    "saga": 3,
    "cleanup": 1.5,
    "catch": 1.5,
    "shield": 1.5,
    "child": 7,
}
_PART_COUNTS = {"sequence": [2, 3], "gather": [2, 2, 3], "group": [2], "race": [2]}
_DEPTH = 3


@dataclass
class Node:
    kind: str
    label: int
    options: dict = field(default_factory=dict)
    parts: list = field(default_factory=list)
    # Whether the workflow's own code may cancel this node, as `asyncio.timeout` does. Then only a shield protects
    # the node's clean-up.
    is_exposed: bool = False

    @property
    def waits_for_outside(self):
        return any(each.kind in ("signal", "pick", "cart", "approval") for each in self.walk())

    def walk(self):
        yield self
        for part in self.parts:
            yield from part.walk()

    def lines(self, indent=""):
        options = " ".join(f"{name}={value}" for name, value in self.options.items() if value)
        yield f"{indent}{self.label}: {self.kind} {options}".rstrip()
        for part in self.parts:
            yield from part.lines(indent + "    ")


@dataclass(frozen=True)
class _Place:
    depth: int
    is_exposed: bool = False
    # Whether this is clean-up or shielded code, which a cancel waits for. Each wait for an approval or a signal
    # here has a timeout, so that the run can end.
    is_protected: bool = False
    may_continue: bool = False


def generate(random):
    """Return the node of the top workflow."""
    return _Generator(random).node(_Place(_DEPTH + 1), "child")


def signal_names(program):
    carts = [node.label for node in program.walk() if node.kind == "cart"]
    shared = SHARED_SIGNALS if any(node.kind in ("signal", "pick") for node in program.walk()) else []
    return [*shared, *(f"{name}{label}" for label in carts for name in ("add", "add", "remove", "close"))]


class _Generator:
    """Generates one program.

    Each seed makes some kinds of node rare, so that the other kinds are combined more often.
    """

    def __init__(self, random):
        self._random = random
        self._labels = count()
        self._weights = {
            kind: weight * random.choice([0.05, 1, 1, 2]) for kind, weight in (_LEAVES | _BRANCHES).items()
        }

    def node(self, place, kind=None):
        kind = kind or self._kind(place)
        node = Node(kind, next(self._labels), is_exposed=place.is_exposed)
        node.options = self._options(kind, place)
        inner = replace(place, depth=place.depth - 1)
        node.parts = [self.node(each) for each in self._places_of_parts(node, inner)]
        return node

    def _kind(self, place):
        is_leaf = place.depth <= 0 or self._chance(0.75 - 0.22 * place.depth)
        kinds = [
            kind
            for kind in (_LEAVES if is_leaf else _BRANCHES)
            if kind != "continue_as_new" or place.may_continue
        ]
        return self._random.choices(kinds, [self._weights[kind] for kind in kinds])[0]

    def _options(self, kind, place):
        choice, chance = self._random.choice, self._chance
        timeout = choice([5, 20]) if place.is_protected or chance(0.3) else None
        match kind:
            case "effect":
                return {"retries": choice([0, 0, 0, 1])}
            case "sleep":
                return {"seconds": choice([3, 5, 10])}
            case "timeout":
                return {"seconds": choice([3, 5, 10]), "wait_for": chance(0.3)}
            case "gather":
                return {"as_completed": chance(0.2)}
            case "approval":
                return {"timeout": timeout}
            case "signal":
                return {"name": choice(SHARED_SIGNALS), "timeout": timeout, "into_step": chance(0.3)}
            case "pick":
                ways = [choice(["wait", "task", "child", "child"]) for _ in range(choice([1, 2]))]
                waits = [(way, choice(SHARED_SIGNALS)) for way in ways]
                return {"waits": waits, "rival": choice(["sleep", "effect"])}
            case "cart":
                return {"closed_by": "effect" if place.is_protected else choice(["signal", "effect"])}
            case "hold" | "saga":
                return {"shielded": place.is_exposed or chance(0.2)}
            case "background":
                return {"then": choice(["await", "cancel", "leave", "leave"])}
            case "child":
                continues = choice([None, None, None, None, "at_the_end", "inside"])
                return {
                    "retries": choice([0, 1, 2]),
                    "timeout": choice([None, None, None, 8, 25]),
                    "continues": continues,
                    "times": continues and choice([1, 1, 2]),
                    "holds_throughout": continues != "inside" and chance(0.6 if continues else 0.1),
                    "outlasts_cancel": chance(0.1),
                }
        return {}

    def _places_of_parts(self, node, place):
        choice = self._random.choice
        exposed, protected = replace(place, is_exposed=True), replace(place, is_protected=True)
        match node.kind:
            case "sequence" | "gather":
                return [place] * choice(_PART_COUNTS[node.kind])
            case "group" | "race":
                return [exposed] * choice(_PART_COUNTS[node.kind])
            case "timeout":
                return [exposed]
            case "background":
                return [exposed if node.options["then"] == "cancel" else place, place]
            case "hold" | "saga":
                return [place]
            case "cleanup" | "catch":
                return [place, replace(protected, depth=place.depth - 1)]
            case "shield":
                return [replace(protected, is_exposed=False)]
            case "child":
                inside = replace(place, is_exposed=False, may_continue=node.options["continues"] == "inside")
                return [inside] * choice([1, 1, 2])
        return []

    def _chance(self, probability):
        return self._random.random() < probability
