"""The subscription's tests. Years pass in them, on a virtual clock. Run them with `pytest examples`."""

from datetime import date, datetime, timedelta

import pytest

from examples.subscription import Subscription, app, subscribe
from perdure import RunStatus
from perdure.testing import Environment

DAY = timedelta(days=1)


@pytest.fixture(autouse=True)
def paid(monkeypatch):
    fresh = {}
    monkeypatch.setattr("examples.subscription.paid", fresh)
    return fresh.values()


@pytest.fixture
def env():
    with Environment(app, start=datetime(2030, 1, 31, 9)) as env:
        yield env


@pytest.fixture
def run(env):
    return env.client.start(subscribe, Subscription(customer="customer-1", plan="basic", since=env.now))


def test_five_years_are_billed_month_by_month_in_a_run_that_does_not_grow(env, run, paid):
    env.advance(DAY)
    stages_at_first = run.view().stage_count

    env.advance(5 * 365 * DAY - DAY)

    month_starts = [date(year, month, 1) for year in range(2030, 2036) for month in range(1, 13)]
    assert [invoice.day + DAY for invoice in paid] == month_starts[1:61]
    view = run.view()
    assert view.status is RunStatus.RUNNING
    assert view.values == {"plan": "basic", "paid_until": "2035-01-31"}
    assert view.stage_count == stages_at_first


def test_a_new_plan_shows_at_once_and_is_billed_from_the_next_renewal(env, run, paid):
    env.advance(10 * DAY)
    run.signal("change", "pro")
    env.advance()
    assert run.view().values == {"plan": "pro", "paid_until": "2030-02-28"}

    env.advance(50 * DAY)

    assert [(invoice.day, invoice.cents) for invoice in paid] == [
        (date(2030, 1, 31), 900),
        (date(2030, 2, 28), 2_900),
        (date(2030, 3, 31), 2_900),
    ]


def test_a_subscription_cancelled_after_two_years_is_billed_no_more(env, run, paid):
    env.advance(720 * DAY)
    run.signal("change", "cancel")
    env.advance(365 * DAY)

    assert run.result(timeout=30).months_paid == len(paid) == 24
    assert run.view().values == {"plan": None, "paid_until": "2032-01-31"}


def test_a_cancellation_sent_while_a_renewal_is_overdue_comes_before_the_bill(env, paid):
    overdue = Subscription(customer="customer-2", plan="basic", since=env.now - 90 * DAY)
    run = env.client.start(subscribe, overdue)
    run.signal("change", "cancel")

    assert run.result(timeout=30).months_paid == len(paid) == 1


def test_an_unknown_plan_is_logged_and_changes_nothing(env, run, paid):
    run.signal("change", "platinum")
    env.advance(DAY)
    [warning] = run.logs(level="WARNING")
    assert warning.message.startswith("a signal 'change' was set aside")

    env.advance(30 * DAY)

    assert [invoice.cents for invoice in paid] == [900, 900]
