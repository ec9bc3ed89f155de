"""The checkout's tests, on a virtual clock. Run them with `pytest examples`."""

from datetime import timedelta

import pytest

from examples.checkout import TIME_TO_PAY, Charge, Order, Payment, Receipt, Shop, app, charge, checkout
from perdure import ErrorCode, RunCancelled, RunFailed
from perdure.testing import Environment

ORDER = Order(id="order-1", cents=4_200, address="1 High Street")
PAYMENT = Payment(card="card-1")


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    fresh = Shop()
    monkeypatch.setattr("examples.checkout.shop", fresh)
    return fresh


@pytest.fixture
def env():
    with Environment(app) as env:
        yield env


def charge_and_lose_the_reply(request: Charge) -> int:
    charge.fn(request)
    raise ConnectionError("the provider's reply was lost")


def steps_of(run):
    return [stage.name for stage in run.view().stages.values() if not stage.is_workflow]


def failure_code_of(run):
    with pytest.raises(RunFailed) as failed:
        run.result(timeout=30)
    return failed.value.code


def test_an_order_paid_in_time_is_charged_and_shipped(env, shop):
    run = env.client.start(checkout, ORDER)
    env.advance(TIME_TO_PAY - timedelta(seconds=1))
    assert (shop.reserved, shop.charged) == ({ORDER.id}, {})

    run.signal("payment", PAYMENT)

    assert run.result(timeout=30) == Receipt(cents=4_200, tracking="parcel-order-1")
    assert (shop.reserved, shop.charged) == ({ORDER.id}, {ORDER.id: 4_200})


def test_an_order_that_cannot_be_shipped_is_undone_in_reverse(env, shop):
    run = env.client.start(checkout, Order(id="order-2", cents=900, address="PO Box 2"))
    run.signal("payment", PAYMENT)

    assert failure_code_of(run) == ErrorCode.BUSINESS_REJECTED
    assert steps_of(run) == ["reserve", "payment", "charge", "ship", "refund", "release"]
    assert (shop.reserved, shop.charged) == (set(), {})


def test_an_unpaid_order_is_released_when_its_time_is_up(env, shop):
    run = env.client.start(checkout, ORDER)
    ordered_at = env.now

    assert failure_code_of(run) == ErrorCode.TIMEOUT
    assert run.view().ended_at == ordered_at + TIME_TO_PAY
    assert steps_of(run) == ["reserve", "payment", "release"]
    assert shop.reserved == set()


def test_an_order_cancelled_before_payment_is_released(env, shop):
    run = env.client.start(checkout, ORDER)
    env.advance()
    assert shop.reserved == {ORDER.id}

    run.cancel()

    with pytest.raises(RunCancelled):
        run.result(timeout=30)
    assert shop.reserved == set()


def test_an_order_cancelled_while_its_charge_is_in_doubt_is_refunded(shop):
    with Environment(app, overrides={charge: charge_and_lose_the_reply}) as env:
        run = env.client.start(checkout, ORDER)
        run.signal("payment", PAYMENT)
        env.advance()
        assert shop.charged == {ORDER.id: 4_200}

        run.cancel()

        with pytest.raises(RunCancelled):
            run.result(timeout=30)
        assert steps_of(run) == ["reserve", "payment", "charge", "refund", "release"]
        assert (shop.reserved, shop.charged) == (set(), {})
