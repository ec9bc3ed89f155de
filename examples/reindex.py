"""A search index that is updated in batches. Run it with `python examples/reindex.py`.

Every edit starts a run, and a debounce merges each tenant's burst of edits into one. No edit is dropped, and two runs
of one tenant never overlap. Here the clock is virtual.
"""

from perdure import App, Client, Debounce, workflow
from perdure.testing import Environment

app = App()

IN_BATCHES = Debounce(quiet=10, longest=60, keep="all")


@app.handler
def write_index(line: str) -> None:
    print(line)


@app.workflow
async def reindex(documents: list[int]) -> None:
    await write_index(f"{workflow.key}: documents {sorted(set(documents))}, from {len(documents)} edits")


def on_edit(client: Client, tenant: str, document: int) -> None:
    client.start(reindex, document, key=tenant, debounce=IN_BATCHES)


def main() -> None:
    with Environment(app) as env:
        on_edit(env.client, "quiet-tenant", 7)
        for edit in range(10):
            on_edit(env.client, "busy-tenant", edit % 3)
            env.advance(8)
        env.advance(10)


if __name__ == "__main__":
    main()
