"""What views cost in bytes read, in the database's work and in memory. Unlike times, these hardly vary."""

import asyncio
import hashlib
import tracemalloc
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pytest

from perdure import Context, Pipeline, Policy, Rate, Retry, Stage, workflow
from perdure.testing import replay
from perdure.v1.log_service_pb2 import ListLogsRequest
from perdure.v1.outline_service_pb2 import GetOutlineRequest
from perdure.v1.outline_service_pb2_grpc import OutlineServiceStub
from perdure_server.store.database import Database
from perdure_server.store.queries.live_workers import LocalWorkers
from perdure_server.views.fleet import backlog
from perdure_server.views.fleet.held_stages import held_queues
from perdure_server.views.histories import history_export
from perdure_server.views.reader import ViewReader
from perdure_server.views.runs import run_page

MB = 10**6
LONG_TEXT = "<html>" * 3000
ABOUT_TENFOLD = 15


@dataclass
class Cost:
    """The total cost of the views that a call read. `memory` is the most that Python held for any one view."""

    bytes: int = 0
    rows: int = 0
    work: int = 0
    memory: int = 0


@contextmanager
def _watching_sqlite(driver, cost, note):
    def note_work():
        cost.work += 1

    driver.row_factory = lambda _cursor, row: note(row)
    driver.set_progress_handler(note_work, 100)
    yield
    driver.row_factory = None
    driver.set_progress_handler(None, 0)


@contextmanager
def _watching_postgresql(driver, cost, note):
    rows_visited = "SELECT sum(seq_tup_read + idx_tup_fetch)::int FROM pg_stat_xact_user_tables"
    [before] = driver.execute(rows_visited).fetchone()
    usual, driver.row_factory = driver.row_factory, lambda _cursor: lambda row: note(tuple(row))
    yield
    driver.row_factory = usual
    cost.work += driver.execute(rows_visited).fetchone()[0] - before


@pytest.fixture
def cost_of(monkeypatch):
    """Gives a function that runs a call, and returns what that call's views cost a server in this process."""
    viewing = Database.viewing

    def measure(function):
        cost = Cost()

        def note(row):
            cost.rows += 1
            cost.bytes += sum(len(value) for value in row if isinstance(value, str | bytes))
            return row

        @contextmanager
        def watched(database):
            watching = _watching_postgresql if database.shared else _watching_sqlite
            with (
                viewing(database) as connection,
                watching(connection.connection.driver_connection, cost, note),
            ):
                tracemalloc.start()
                try:
                    yield connection
                    cost.memory = max(cost.memory, tracemalloc.get_traced_memory()[1])
                finally:
                    tracemalloc.stop()

        with monkeypatch.context() as patch:
            patch.setattr(Database, "viewing", watched)
            function()
        return cost

    return measure


@pytest.fixture
def dashboard_view(db):
    """Reads a view that only the dashboard and the metrics use."""

    def read(view, request=None):
        with closing(Database(db, exclusive=False)) as database, database.viewing() as connection:
            return view(ViewReader(connection, "default", 0, LocalWorkers("", [])), request)

    return read


def independent(count, handler, input=None):
    return Pipeline("p").add(*(Stage(f"s{number}", handler, input, depends_on=[]) for number in range(count)))


def failing(timed, retries):
    @timed.handler(retry=Retry(max_retries=retries, interval=0))
    async def fail():
        raise ConnectionError(LONG_TEXT)

    return fail


@pytest.mark.slow
def test_a_view_reads_each_failed_attempt_about_once(timed, cost_of):
    run = timed.start(independent(100, failing(timed, retries=9)))

    stages = run.view().stages.values()
    assert [len(stage.attempts) for stage in stages] == [10] * 100
    errors = [attempt.error for stage in stages for attempt in stage.attempts]
    cost = cost_of(run.view)

    assert cost.bytes < 2 * sum(len(error.message) + len(error.traceback) for error in errors)
    assert cost.memory < 8 * MB


@pytest.mark.slow
def test_no_view_holds_the_errors_of_all_the_stages(timed, cost_of, dashboard_view):
    run = timed.start(independent(1200, failing(timed, retries=0)))
    outlines = OutlineServiceStub(timed.raw.channel)
    views = {
        "view": run.view,
        "preview": run.preview_rerun,
        "history": run.history,
        "outline": lambda: outlines.GetOutline(GetOutlineRequest(run_id=run.id, every_stage=True)),
        "run page": lambda: dashboard_view(run_page.read_run_page, run_page.StageFilter(run.id)),
    }

    assert run.preview_rerun().reset_count == 1200
    assert [name for name, view in views.items() if cost_of(view).memory > 12 * MB] == []


@pytest.mark.slow
def test_a_page_of_long_log_lines_reads_little_more_than_it_returns(timed, cost_of):
    @timed.handler
    def chatter(ctx: Context):
        for number in range(700):
            ctx.log.info("%d %s", number, "x" * (16_000 if number % 10 else 1))

    run = timed.start(chatter)

    assert [(line.stage, line.message.split()[0]) for line in run.logs()] == [
        ("chatter", str(number)) for number in range(700)
    ]
    cost = cost_of(run.logs)
    assert cost.bytes < 1.5 * 630 * 16_000
    assert cost.memory < 6 * MB


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_page_of_log_lines_between_marks_does_not_scan_the_earlier_pages(timed, cost_of, newest_first):
    @timed.handler
    def chatter(ctx: Context):
        for _ in range(2000):
            ctx.log.info("hello")

    run = timed.start(chatter)
    mark = timed.raw.logs.ListLogs(ListLogsRequest(run_id=run.id, page_size=1)).mark
    request = ListLogsRequest(run_id=run.id, after_mark="after:", until_mark=mark, newest_first=newest_first)

    def work_of_next_ten():
        request.page_size = 10
        return cost_of(lambda: timed.raw.logs.ListLogs(request)).work

    first = work_of_next_ten()
    request.page_size = 1000
    request.page_token = timed.raw.logs.ListLogs(request).next_page_token

    assert work_of_next_ten() <= 2 * first


@pytest.mark.slow
def test_a_runs_former_secrets_are_prepared_once_for_all_its_views(timed, cost_of):
    @timed.handler
    def renew(ctx: Context):
        ctx.log.info("the token was %s", token(0))

    def token(number):
        return hashlib.sha256(f"{timed.client.address} {number}".encode()).hexdigest()

    secrets = {f"token-{number}": token(number) for number in range(2000)}
    run = timed.start(Pipeline("p", secrets=secrets).stage("renew", renew))

    first, second = cost_of(run.logs), cost_of(run.logs)

    assert second.memory < first.memory / 3
    assert [line.message for line in run.logs()] == ["the token was [REDACTED]"]


@pytest.mark.slow
def test_a_text_with_a_secret_at_every_character_is_masked_in_little_memory(timed, cost_of):
    run = timed.start(Pipeline("p", secrets={"pin": "aaaa"}).stage("s", "h", input="a" * 100_000))

    assert cost_of(run.view).memory < 3 * MB
    assert run.view().stages["s"].input == "[REDACTED]"


@pytest.mark.slow
def test_a_view_of_ten_times_the_suspended_workflows_is_ten_times_the_work(timed, cost_of):
    @timed.app.workflow
    async def child():
        await workflow.wait_for_signal("never")

    small, large = (timed.start(independent(count, child)) for count in (200, 2000))

    assert cost_of(large.view).work < ABOUT_TENFOLD * cost_of(small.view).work


@pytest.mark.slow
def test_the_pages_of_a_view_do_not_each_scan_the_run(timed, cost_of, monkeypatch):
    small, large = (timed.start(independent(count, "unserved")) for count in (1000, 10_000))
    monkeypatch.setattr("perdure._shared.limits.REPLY_BYTES", 20_000)

    assert cost_of(large.view).work < ABOUT_TENFOLD * cost_of(small.view).work
    assert large.view().waiting_on == "stage 's0': no worker serves handler 'unserved'"


@pytest.fixture
def gather(timed):
    @timed.handler
    async def echo_number(number: int):
        return number

    @timed.app.workflow
    async def gather(count: int):
        return sum(await asyncio.gather(*map(echo_number, range(count))))

    return gather


@pytest.mark.slow
def test_the_pages_of_a_history_do_not_each_read_the_run(timed, gather, cost_of, monkeypatch):
    small, large = (timed.start(gather, count) for count in (300, 3000))
    in_one_page = large.history()
    monkeypatch.setattr("perdure._shared.limits.REPLY_BYTES", 10_000)

    assert cost_of(large.history).rows < ABOUT_TENFOLD * cost_of(small.history).rows
    assert large.history() == in_one_page
    replay(timed.app, in_one_page)


@pytest.mark.slow
def test_a_history_is_the_same_when_another_server_gives_each_page(timed, gather, monkeypatch):
    run = timed.start(independent(3, gather, 60))
    in_one_page = run.history()

    monkeypatch.setattr("perdure._shared.limits.REPLY_BYTES", 3_000)
    monkeypatch.setattr(history_export, "_WORKFLOWS_PER_PAGE", 1)
    monkeypatch.setattr(history_export.history_records, "_MOST_CACHED", 0)

    assert run.history() == in_one_page


def test_a_history_gives_the_failure_among_the_stages_that_a_step_appended(timed):
    fail = failing(timed, retries=0)

    @timed.handler
    def append(depth: int, ctx: Context):
        below = Stage(f"level-{depth}", append, depth - 1) if depth else Stage("last", fail)
        ctx.append(Stage(f"fine-{depth}", "echo"), below)

    @timed.app.workflow
    async def parent():
        await append(2)

    [history] = timed.start(parent).history()["workflows"]

    assert history["records"][-1]["entry"]["step_ended"]["error"]["message"].endswith(" [cut]")


def test_the_backlog_sums_the_queues_that_it_leaves_out(timed, cost_of, dashboard_view):
    handlers = [f"h{number}" for number in range(backlog.MOST_UNSERVED + 500)] + ["h1499"]
    timed.start(Pipeline("p").add(*(Stage(f"s{n}", each, depends_on=[]) for n, each in enumerate(handlers))))

    found = dashboard_view(backlog.backlog)

    assert (found.queues[0].handler, found.queues[0].depth) == ("h1499", 2)
    assert (sum(queue.depth for queue in found.queues), found.others.depth) == (1001, 500)
    assert cost_of(lambda: dashboard_view(backlog.backlog)).rows < backlog.MOST_UNSERVED + 10


@pytest.mark.slow
def test_the_held_queues_of_a_policy_are_read_without_a_row_for_each_label(timed, cost_of, dashboard_view):
    timed.client.policies.put(Policy("each", rate=Rate(1, per=3600), per_label="tenant"))
    stages = (Stage(f"s{n}", "echo", depends_on=[], labels={"tenant": str(n // 2)}) for n in range(300))
    timed.start(Pipeline("p").add(*stages))

    assert len(dashboard_view(held_queues)["each"].queues) == 5
    assert cost_of(lambda: dashboard_view(held_queues)).rows < 50
