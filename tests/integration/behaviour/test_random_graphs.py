"""Random graphs, finished in random order, against a model that applies the rules naively."""

from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cluster import statuses
from tests.support.raw import outputs, stage

sometimes = st.sampled_from([False, False, False, True])


@dataclass
class Node:
    name: str
    parent: "Node | None"
    fails: bool
    run_if_failed: bool
    continue_on_failure: bool
    # `named` is the stage's depends_on. `awaited` lists the stages that it really waits for, also without a
    # depends_on.
    named: list | None = None
    awaited: list = field(default_factory=list)
    appends: list = field(default_factory=list)
    status: str = "PENDING"

    @property
    def children(self):
        return self.appends if self.status == "COMPLETED" else []

    def subtree(self):
        return [self, *(node for child in self.children for node in child.subtree())]

    def is_bad(self):
        failed = self.status == "UPSTREAM_FAILED" or (
            self.status == "FAILED" and not self.continue_on_failure
        )
        return failed or any(child.is_bad() for child in self.children)

    def is_over(self):
        ended = self.status not in ("PENDING", "RUNNING")
        return ended and all(node.is_over() for node in (*self.awaited, *self.children))

    def expected_outputs(self):
        if self.named is None and not self.awaited:
            return {self.parent.name: self.parent.name} if self.parent else {}
        branch_ends = [
            each for each in self.awaited if not any(each in other.awaited for other in self.awaited)
        ]
        direct = branch_ends if self.named is None else self.named
        return {
            node.name: node.name for each in direct for node in each.subtree() if node.status == "COMPLETED"
        }

    def definition(self):
        depends_on = {} if self.named is None else {"depends_on": [node.name for node in self.named]}
        flags = {"run_if_failed": self.run_if_failed, "continue_on_failure": self.continue_on_failure}
        return stage(self.name, **flags, **depends_on)


@st.composite
def siblings(draw, parent=None, depth=0):
    prefix = f"{parent.name}." if parent else ""
    count = draw(st.integers(1, 7 - 2 * depth))
    nodes = [
        Node(f"{prefix}{n}", parent, draw(sometimes), draw(sometimes), draw(sometimes)) for n in range(count)
    ]

    for index, node in enumerate(nodes):
        node.awaited = nodes[:index]
        if draw(st.booleans()):
            node.awaited = node.named = [earlier for earlier in nodes[:index] if draw(sometimes)]
        if depth < 2 and draw(sometimes):
            node.appends = draw(siblings(node, depth + 1))

    # Swap some adjacent stages that both have a depends_on, so that some stages depend on a later stage.
    for index in range(count - 1):
        pair = nodes[index : index + 2]
        followed_in_sequence = index + 2 < count and nodes[index + 2].named is None
        if all(node.named is not None for node in pair) and not followed_in_sequence and draw(st.booleans()):
            nodes[index : index + 2] = reversed(pair)
    return nodes


def advance_model(roots):
    """Return the stages that can now begin."""
    nodes = [node for root in roots for node in root.subtree()]
    for _ in nodes:
        for node in nodes:
            if (
                node.status == "PENDING"
                and not node.run_if_failed
                and any(each.is_bad() for each in node.awaited)
            ):
                node.status = "UPSTREAM_FAILED"
    return [
        node for node in nodes if node.status == "PENDING" and all(each.is_over() for each in node.awaited)
    ]


@settings(max_examples=120)
@given(roots=siblings(), order=st.randoms(use_true_random=False))
@pytest.mark.slow
def test_random_graphs_with_failures_and_appends_follow_the_rules(cluster, roots, order):
    raw = cluster.raw
    cluster.cancel_open_runs()
    run = cluster.client.get_run(raw.start(*(root.definition() for root in roots)).run_id)
    running = []

    while True:
        begun, tasks = advance_model(roots), raw.ready()
        assert tasks.keys() == {node.name for node in begun}
        for node in begun:
            assert outputs(tasks[node.name]) == node.expected_outputs()
            node.status = "RUNNING"
            running.append((node, tasks[node.name]))

        view = run.view()
        assert statuses(view) == {node.name: node.status for root in roots for node in root.subtree()}
        assert all(bool(each.waiting_on) != each.status.is_terminal for each in view.stages.values())
        if not running:
            break

        node, task = running.pop(order.randrange(len(running)))
        node.status = "FAILED" if node.fails else "COMPLETED"
        appends = [child.definition() for child in node.appends]
        assert (raw.fail(task) if node.fails else raw.succeed(task, node.name, appends)) == "ACCEPTED"

    assert view.status == ("FAILED" if "FAILED" in statuses(view).values() else "COMPLETED")
