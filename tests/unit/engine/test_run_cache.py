from perdure_server.core.model.run import Run
from perdure_server.engine.run_cache import RunCache


def runs_of(count, stages):
    return [Run(str(n), "app", "p", {}, 0, None, None, 0, 0.0, 0.0, stage_count=stages) for n in range(count)]


def test_sizeable_runs_that_alternate_do_not_evict_each_other():
    cache, runs = RunCache(), runs_of(40, stages=2_000)
    cache.put_back(runs, now=100)

    for turn, run in enumerate(runs * 3):
        assert cache.take(run.id) is run
        cache.put_back([run], now=100 + turn * 0.1)


def test_idle_runs_are_kept_only_up_to_its_capacity():
    cache, runs = RunCache(), runs_of(40, stages=2_000)
    cache.put_back(runs, now=100)
    cache.put_back([], now=200)

    assert [cache.take(run.id) is not None for run in runs] == [False] * 15 + [True] * 25
