"""Prints the faults, the work and the violations of an experiment."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lib.chaos.bank.records import outcome_of
from lib.chaos.checks import late_starts, peak_concurrency
from lib.chaos.evidence import Evidence, lease_tag
from lib.chaos.experiment import Experiment
from lib.chaos.injector import FaultInjector
from lib.chaos.ledger import Event
from lib.chaos.workload import CONCURRENCY
from perdure import RunView

_EXAMPLES = 3
_WHAT_A_HIT_IS = """\
A fault is a hit if, once it was in force, the ledger showed a handler begun and not ended on a worker
that depended on the target: that worker itself, or one whose requests the proxies had just carried to it.
A cut must also have broken a connection (to PostgreSQL, at a COMMIT), and a full disk have failed a write."""


def show(experiment: Experiment, violations: Mapping[str, Sequence[str]]) -> None:
    _show_faults(experiment.injector)
    _show_work(experiment.evidence)
    print(
        f"Faults went on for {experiment.fault_seconds:.0f} s. "
        f"Callers then waited {experiment.recovery_seconds:.1f} s more."
    )

    print()
    for promise, found in violations.items():
        print(
            f"{'FAILED' if found else 'ok':<8}{promise}" + (f": {len(found):,} violations" if found else "")
        )
        for sentence in found[:_EXAMPLES]:
            print(f"{'':<10}{sentence}")


def _show_faults(injector: FaultInjector) -> None:
    print(f"\n{'fault':<36}{'injections':>10}{'hits':>6}{'handlers in flight':>20}")
    for kind in injector.kinds:
        hits = injector.hits(kind)
        handlers = sum(injection.handlers_hit for injection in hits)
        print(f"{kind.name:<36}{len(injector.injections[kind.name]):>10}{len(hits):>6}{handlers:>20,}")

    injections = [injection for injections in injector.injections.values() for injection in injections]
    overlapping = sum(
        any(other.began_at < each.began_at < other.ended_at for other in injections) for each in injections
    )
    print(f"\n{_WHAT_A_HIT_IS}\n{overlapping} of {len(injections)} faults began while another was in force.")


def _show_work(evidence: Evidence) -> None:
    stages = [stage for _, stage in evidence.stages()]
    outcomes = Counter(attempt.outcome or "open" for stage in stages for attempt in stage.attempts)
    returned = Counter((entry.run, entry.stage) for entry in evidence.entries(Event.RETURNED))
    started = evidence.entries(Event.STARTED)
    bank, transfers = evidence.bank, Counter(map(outcome_of, evidence.bank.transfers()))

    figures = {
        "runs under faults": evidence.offered,
        "runs alone, after the faults": sum(each.detail >= evidence.offered for each in started),
        "signals acknowledged": len(evidence.entries(Event.SIGNALLED)),
        "stages": len(stages),
        "steps that were local": sum(map(_count_local_steps, evidence.runs.values())),
        "handlers begun": len(evidence.entries(Event.BEGAN)),
        **{f"attempts {outcome}": count for outcome, count in outcomes.most_common()},
        "results of superseded attempts": returned.total() - len(returned),
        "tasks held up until after their stage's end": len(list(late_starts(evidence))),
        f"most at once under a limit of {CONCURRENCY}": peak_concurrency(evidence),
        "transfers among entities": len(bank.orders),
        "repeats of a transfer's id": len(evidence.entries(Event.ORDERED)) - len(bank.orders),
        **{f"transfers that ended as {outcome}": count for outcome, count in transfers.most_common()},
        "calls of entities": sum(len(bank.calls_of(key)) for key in bank.accounts),
    }
    if evidence.losses:
        figures |= {
            "runs lost with the data": len(evidence.lost_entries(Event.STARTED)),
            "attempts lost with the data": len(evidence.lost_entries(Event.BEGAN)),
            "signals lost with the data": len(evidence.lost_entries(Event.SIGNALLED)),
            "results lost with the data": len(evidence.lost_entries(Event.ANSWERED)),
        }
    print()
    for name, figure in figures.items():
        print(f"{name:<44}{figure:>8,}")
    print(f"\nThe slowest run after the faults took {max(evidence.lone_run_seconds.values()):.1f} s.")


def _count_local_steps(run: RunView) -> int:
    tags = Counter(lease_tag(each) for stage in run.stages.values() for each in stage.attempts)
    return tags.total() - len(tags)
