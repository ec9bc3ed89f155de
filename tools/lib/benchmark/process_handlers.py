"""The app of the `processes` scenario. It is apart from the main one, whose worker should have no child process."""

from perdure import App

app = App()


@app.handler
def echo_on_a_thread(number: int) -> int:
    return number


@app.handler(process=True, slots=2)
def echo_in_a_process(number: int) -> int:
    return number


@app.handler
def compute_on_a_thread(count: int) -> int:
    return _compute(count)


@app.handler(process=True, slots=2)
def compute_in_a_process(count: int) -> int:
    return _compute(count)


def _compute(count: int) -> int:
    return sum(1 for _ in range(count))
