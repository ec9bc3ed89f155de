from itertools import combinations
from random import Random

import pytest
from playwright.sync_api import expect

from perdure import Pipeline, Stage

pytestmark = pytest.mark.slow

_BOXES = """nodes => nodes.map(node => [node.querySelector("rect:last-of-type"), ...node.querySelectorAll("text")]
    .map(each => each.getBoundingClientRect().toJSON()))"""


def tangle():
    random = Random(7)
    names = [
        f"{random.choice(['LOAD', 'align', '倉庫の在庫を確かめる']) * random.randint(1, 5)}.{n}"
        for n in range(300)
    ]
    return [
        Stage(name, "h", depends_on=random.sample(names[:index], min(index, random.randint(0, 3))))
        for index, name in enumerate(names)
    ]


def test_no_box_covers_another_and_each_holds_its_text(site, page):
    page.goto(f"/runs/{site.start(Pipeline('p').add(*tangle())).id}")
    nodes = page.eval_on_selector_all(".node", _BOXES)

    assert len(nodes) > 20
    for box, *texts in nodes:
        assert all(text["right"] <= box["right"] and text["bottom"] <= box["bottom"] for text in texts)
    for (one, *_), (other, *_) in combinations(nodes, 2):
        assert one["left"] != other["left"] or one["bottom"] < other["top"] or other["bottom"] < one["top"]


def test_the_largest_run_is_folded_paged_and_searchable(site, page):
    rows = [Stage(f"row-{number}", "h", depends_on=[]) for number in range(99_999)]
    page.goto(f"/runs/{site.start(Pipeline('import').add(*rows).stage('sum', 'h')).id}")
    expect(page.locator(".node text")).to_have_text(["row", "2,000 ready"])
    assert page.locator("*").count() < 3_000

    page.get_by_role("link", name="Last", exact=True).click()
    expect(page.locator(".node text")).to_have_text(["row", "1,999 ready", "sum", "Pending"])
    page.get_by_label("Find a stage").fill("ROW-54321")
    page.keyboard.press("Enter")
    expect(page.locator(".timeline a")).to_have_text(["row-54321"])
