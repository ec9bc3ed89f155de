"""A user's program. It is copied out of the checkout, and run by an installed Perdure."""

import perdure

app = perdure.App()


@app.handler
def charge(cents: int) -> str:
    return f"paid {cents}"


@app.workflow
async def order(prices: list[int]) -> list[str]:
    return [await charge(price) for price in prices]


if __name__ == "__main__":
    with perdure.embedded(app) as client:
        print(client.start(order, [1999, 500]).result(timeout=60))  # noqa: T201
