"""A monthly subscription that lives for years. Run it with `python examples/subscription.py`.

Each month it bills, takes changes until the renewal, and continues as new, so its history never grows.
Anyone can read its state in the run's values. Here and in test_subscription.py, the clock is virtual.
"""

from calendar import monthrange
from datetime import date, datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel

from perdure import App, Context, Retry, workflow
from perdure.testing import Environment

app = App()

Plan = Literal["basic", "pro"]
Change = Plan | Literal["cancel"]

CENTS: dict[Plan, int] = {"basic": 900, "pro": 2_900}


class Subscription(BaseModel):
    customer: str
    plan: Plan
    since: AwareDatetime
    months_paid: int = 0

    @property
    def paid_until(self) -> datetime:
        """The end of the last paid month.

        It is counted from `since`, so that a short month does not move the billing day of later months.
        """
        year, month = divmod(self.since.year * 12 + self.since.month - 1 + self.months_paid, 12)
        _, days = monthrange(year, month + 1)
        return self.since.replace(year=year, month=month + 1, day=min(self.since.day, days))


class Invoice(BaseModel):
    customer: str
    day: date
    cents: int


# Stands in for a payment provider, which takes one payment for each key.
paid: dict[str, Invoice] = {}


@app.handler(retry=Retry(max_retries=3, interval=timedelta(days=1)))
def bill(invoice: Invoice, ctx: Context) -> None:
    paid.setdefault(ctx.idempotency_key, invoice)


@app.workflow
async def subscribe(subscription: Subscription) -> Subscription:
    cents = CENTS[subscription.plan]
    await bill(Invoice(customer=subscription.customer, day=workflow.now().date(), cents=cents))
    subscription.months_paid += 1
    workflow.values.update(plan=subscription.plan, paid_until=subscription.paid_until.date().isoformat())

    while (change := await next_change(until=subscription.paid_until)) != "cancel":
        if change is None:
            workflow.continue_as_new(subscription)
        workflow.values["plan"] = subscription.plan = change

    workflow.values["plan"] = None
    return subscription


async def next_change(until: datetime) -> Change | None:
    # Even an overdue renewal waits a moment, so that a cancellation already sent comes before the bill.
    timeout = max(until - workflow.now(), timedelta(seconds=1))
    try:
        change: Change = await workflow.wait_for_signal("change", Change, timeout=timeout)
    except TimeoutError:
        return None
    return change


def main() -> None:
    with Environment(app, start=datetime(2030, 1, 31, 9)) as env:
        run = env.client.start(subscribe, Subscription(customer="customer-1", plan="basic", since=env.now))

        def pass_a_year() -> None:
            env.advance(timedelta(days=364))
            view = run.view()
            print(f"{env.now:%d %b %Y}: {view.values}, in {view.stage_count} stages")

        pass_a_year()
        run.signal("change", "pro")
        pass_a_year()
        pass_a_year()
        run.signal("change", "cancel")

        months = run.result().months_paid
        print(f"cancelled after {months} months and {sum(invoice.cents for invoice in paid.values())} cents")


if __name__ == "__main__":
    main()
