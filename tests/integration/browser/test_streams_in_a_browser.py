"""Pages of other origins against the HTTP API: the reader that docs/guide/http.md gives, and the chat example."""

import json
import re
import signal
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from lib.environment import ROOT
from lib.processes import Process, Server, Worker, free_port
from perdure import Client, Context
from tests.support.provider import KEY, Broken, Provider, Refusal

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)> &amp;"

# Each attempt writes its own number. It then waits, before each further word, for a file with that word's name.
STORY_APP = """
import os

from lib.processes import wait_until
from perdure import App, Context

app = App()

@app.handler
def tell(ctx: Context) -> None:
    ctx.emit(f"Attempt {ctx.attempt} begins,")
    for word in ("continues,", "ends."):
        wait_until(lambda: os.path.exists(word))
        ctx.emit(f" {word}")
"""

# Makes a request, and gives its status if the page may read the response, or else the name of the error.
FETCH = "([url, options]) => fetch(url, options).then((response) => response.status, (error) => error.name)"


class _BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<p></p>")

    def log_message(self, *_):
        pass


@pytest.fixture
def tab(browser):
    """A page with no dashboard behind it. An uncaught error or a dialog fails the test."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        yield page
    assert errors == []


@pytest.fixture
def other_port():
    with ThreadingHTTPServer(("127.0.0.1", 0), _BlankPage) as elsewhere:
        threading.Thread(target=elsewhere.serve_forever, args=[0.01], daemon=True).start()
        yield elsewhere.server_port
        elsewhere.shutdown()


def follow(page, url):
    """Run the JavaScript of docs/guide/http.md in the page, and return its `EventSource`."""
    [script] = re.findall(r"```js\n(.*?)```", (ROOT / "docs" / "guide" / "http.md").read_text(), re.DOTALL)
    element = page.query_selector("p")
    return page.evaluate_handle(f"([url, element]) => {{\n{script}\nreturn source;\n}}", [url, element])


def wait_for_state(page, source, state):
    page.wait_for_function(f"(source) => source.readyState === EventSource.{state}", arg=source, polling=10)


def test_the_documented_reader_outlasts_a_killed_worker_and_a_killed_server(tab, other_port, tmp_path):
    (tmp_path / "story.py").write_text(STORY_APP)
    flags = "--http", f"127.0.0.1:{free_port()}", "--lease-seconds", 1
    with (
        Server(f"sqlite:///{tmp_path}/perdure.db", *flags) as server,
        Worker("story:app", server.address, cwd=tmp_path, env={"PYTHONPATH": str(ROOT / "tools")}) as worker,
        Client(server.address) as client,
    ):
        run, text = client.start("tell"), tab.locator("p")
        tab.goto(f"http://localhost:{other_port}/")
        source = follow(tab, run.url(stream="output"))
        expect(text).to_have_text(re.compile(r"^Attempt \d+ begins,$"))

        worker.kill()
        (tmp_path / "continues,").touch()
        worker.start()
        expect(text).to_have_text(re.compile(r"^Attempt \d+ begins, continues,$"))

        server.kill()
        wait_for_state(tab, source, "CONNECTING")
        server.start()
        (tmp_path / "ends.").touch()
        wait_for_state(tab, source, "CLOSED")

        # Whether the server's outage costs another attempt depends on how long it took to start.
        run.result(60)
        last = run.view().stages["tell"].attempts[-1].number
        assert last > 1
        assert text.text_content() == f"Attempt {last} begins, continues, ends."
        assert "Traceback" not in server.output


def test_a_page_of_another_origin_needs_a_signed_address(site, tab, other_port):
    @site.handler
    def greet(ctx: Context):
        ctx.emit("private")

    run, api = site.start(greet), site.server.url
    run.result(60)
    stream = f"{api}/api/runs/{run.id}/streams/output"
    start = {"pipeline": {"name": "greet", "stages": [{"name": "greet", "handler": "greet"}]}}
    post = {"method": "POST", "body": json.dumps(start)}
    as_json = post | {"headers": {"Content-Type": "application/json"}}

    for host in ("127.0.0.1", "localhost"):
        tab.goto(f"http://{host}:{other_port}/")
        for url, options in [
            (stream, {}),
            (f"{api}/api/runs/{run.id}", {}),
            (f"{api}/api/run/greet", {"method": "POST"}),
            (f"{api}/perdure.v1.RunService/StartRun", post),
        ]:
            assert tab.evaluate(FETCH, [url, options]) == "TypeError"
            # A browser sends this kind of request without asking the server first, so the server must refuse it.
            with tab.expect_response(lambda response: response.request.method != "OPTIONS") as sent:
                tab.evaluate(FETCH, [url, options | {"mode": "no-cors"}])
            assert sent.value.status == 403
        assert tab.evaluate(FETCH, [f"{api}/perdure.v1.RunService/StartRun", as_json]) == "TypeError"

        wait_for_state(tab, follow(tab, stream), "CLOSED")
        assert tab.text_content("p") == ""
        wait_for_state(tab, follow(tab, run.url(stream="output")), "CLOSED")
        assert tab.text_content("p") == "private"

    assert [each.id for each in site.client.runs()] == [run.id]
    # The request that the pages could not make is one that a program can.
    url = f"{api}/perdure.v1.RunService/StartRun"
    assert httpx.post(url, json=start, trust_env=False).status_code == 200


@contextmanager
def chat_example(page, **variables):
    with Process(sys.executable, ROOT / "examples" / "chat.py", env={"MODEL": "", **variables}) as example:
        example.wait_for_output("until Ctrl-C")
        page.goto(re.search(r"Chat at (\S+)", example.output)[1])
        yield example


def say(page, message):
    page.get_by_label("Message").fill(message)
    page.get_by_role("button", name="Send").click()


def test_the_chat_example_needs_no_key_and_shows_markup_as_text(tab):
    lines = tab.get_by_role("log").locator("p")
    with chat_example(tab) as example:
        say(tab, "Hello")
        say(tab, MARKUP)
        whole = ["Hello", "Message 1 was: Hello", MARKUP, f"Message 2 was: {MARKUP}"]
        expect(lines).to_have_text(whole)
        tab.reload()
        expect(lines).to_have_text(whole)

        example.send(signal.SIGINT)
        assert example.wait() == 0
        assert "Traceback" not in example.output


def test_the_chat_example_withdraws_what_a_provider_broke_off(tab):
    lines, seen = tab.get_by_role("log").locator("p"), threading.Event()
    with Provider() as provider:
        provider.script = ["Hi.", Broken("It is raining and"), "It is sunny.", Refusal(400)]
        provider.before_word = lambda word: word == " and" and seen.wait(60)
        with chat_example(
            tab, MODEL="openai-chat:scripted", OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=KEY
        ):
            say(tab, "Hello")
            expect(lines).to_have_text(["Hello", "Hi."])
            say(tab, "Weather?")
            expect(lines).to_have_text(["Hello", "Hi.", "Weather?", "It is raining"])
            seen.set()
            expect(lines).to_have_text(["Hello", "Hi.", "Weather?", "It is sunny."])

            say(tab, "Thanks")
            expect(tab.get_by_role("status")).to_contain_text("This chat has failed.")
            expect(tab.get_by_label("Message")).to_be_disabled()
            tab.get_by_role("link", name="New chat").click()
            expect(tab.get_by_label("Message")).to_be_enabled()
            expect(lines).to_have_count(0)
