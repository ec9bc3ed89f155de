"""An insurance claim, from filing to payout, on a virtual clock. Run it with `python examples/claim.py`.

documents (a signal) ── review (an approval) ── pay ── settlement (a poll)

Each night, a schedule reports the payments that have not settled. The tests are in test_claim.py.
"""

from datetime import datetime, timedelta

from pydantic import BaseModel

from perdure import App, Client, Context, Pipeline, Poll, Retry
from perdure.testing import Environment

app = App()


class Claim(BaseModel):
    id: str
    cents: int


class Payment(BaseModel):
    key: str
    claim: Claim
    state: str = "pending"


class Provider:
    """Stands in for a payment provider. It pays whenever it is told to, even twice under one key."""

    def __init__(self) -> None:
        self.payments: list[Payment] = []
        self.replies_to_lose = 0

    def pay(self, key: str, claim: Claim) -> Payment:
        payment = Payment(key=key, claim=claim)
        self.payments.append(payment)

        if self.replies_to_lose:
            self.replies_to_lose -= 1
            raise ConnectionError("the provider's reply was lost")
        return payment

    def find(self, key: str) -> Payment | None:
        return next((payment for payment in self.payments if payment.key == key), None)

    def settle(self) -> None:
        for payment in self.payments:
            payment.state = "settled"


provider = Provider()


@app.handler(retry=Retry(max_retries=3, interval=timedelta(minutes=1)))
def pay(claim: Claim, ctx: Context) -> Payment:
    # An attempt that failed may still have paid. Every attempt has the same key, so ask before paying.
    if payment := provider.find(ctx.idempotency_key):
        ctx.log.info("found the payment at the provider")
        return payment

    ctx.log.info("paying %d cents", claim.cents)
    return provider.pay(ctx.idempotency_key, claim)


@app.handler(poll=Poll("state", equals="settled", interval=timedelta(hours=6), timeout=timedelta(days=10)))
def fetch_payment(ctx: Context) -> Payment | None:
    return provider.find(ctx.outputs["pay"]["key"])


@app.handler
def report_unsettled() -> list[str]:
    return [payment.claim.id for payment in provider.payments if payment.state != "settled"]


def claim_pipeline(claim: Claim) -> Pipeline:
    return (
        Pipeline("claim")
        .wait_for_signal("documents", timeout=timedelta(days=14))
        .approval("review", f"Pay {claim.cents} cents on {claim.id}?", timeout=timedelta(days=5))
        .stage("pay", pay, claim)
        .stage("settlement", fetch_payment)
    )


def schedule_report(client: Client) -> None:
    client.schedules.put("unsettled", report_unsettled, cron="30 2 * * *", timezone="Europe/Berlin")


def main() -> None:
    claim = Claim(id="claim-7", cents=84_000)
    provider.replies_to_lose = 1

    with Environment(app, start=datetime(2030, 1, 1, 9)) as env:
        schedule_report(env.client)
        run = env.client.start(claim_pipeline(claim), idempotency_key=claim.id)

        def pass_a_day() -> None:
            env.advance(timedelta(days=1))
            view = run.view()
            print(f"{env.now:%d %b}: {view.waiting_on or view.status}")

        pass_a_day()
        run.signal("documents", ["photo.jpg", "invoice.pdf"], id="upload-1")
        pass_a_day()
        run.approve("review", by="an adjuster")
        pass_a_day()
        provider.settle()
        pass_a_day()

        for line in run.logs():
            print(f"{line.stage}, attempt {line.attempt}: {line.message}")
        for report in reversed(env.client.runs(schedule="unsettled")):
            print(f"unsettled on {report.scheduled_for:%d %b}: {env.client.get_run(report.id).result()}")
        print(f"payments made: {len(provider.payments)}")


if __name__ == "__main__":
    main()
