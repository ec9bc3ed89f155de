"""A chat page over a streaming agent. Run it with `python examples/chat.py`, and open the address that it prints.

It needs no key: a few lines stand in for the model. For a real one, set MODEL, as in MODEL=openai:gpt-5. For any
OpenAI-compatible server, set MODEL=openai-chat:NAME, OPENAI_BASE_URL and OPENAI_API_KEY.

The web server here only serves chat.html and opens chats. The page then talks to Perdure, at two signed addresses.
"""

import asyncio
import json
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pydantic_ai import Agent, ModelMessage, UserPromptPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

import perdure
from perdure import App, Client, workflow

app = App()


async def pretend(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[str]:
    said = [part.content for each in messages for part in each.parts if isinstance(part, UserPromptPart)]
    for word in f"Message {len(said)} was: {said[-1]}".split():
        await asyncio.sleep(0.05)
        yield f"{word} "


model = os.environ.get("MODEL") or FunctionModel(stream_function=pretend)
assistant = app.agent(Agent(model, name="assistant", instructions="Answer briefly."), max_tokens=200_000)


@app.workflow
async def chat() -> None:
    """Answer each message, until none has come for an hour."""
    talk = assistant.conversation()
    while True:
        try:
            message = await workflow.wait_for_signal("message", str, timeout=3600)
        except TimeoutError:
            return
        # The agent emits its answers. With the messages in the stream too, a reloaded page shows the whole chat.
        workflow.emit({"said": message})
        await talk.say(message)


def web_server(client: Client) -> ThreadingHTTPServer:
    class Site(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.reply("text/html; charset=utf-8", Path(__file__).with_name("chat.html").read_bytes())

        def do_POST(self) -> None:
            # A real site checks its user first, since whoever has these addresses can read and write in this chat.
            run = client.start(chat)
            addresses = {"read": run.url(stream="output"), "write": run.url(signal="message")}
            self.reply("application/json", json.dumps(addresses).encode())

        def reply(self, content_type: str, body: bytes) -> None:
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", 0), Site)


def main() -> None:
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory() as folder,
        perdure.embedded(app, f"sqlite:///{folder}/db", http="127.0.0.1:0") as client,
        web_server(client) as site,
    ):
        print(f"Chat at http://127.0.0.1:{site.server_port}/ until Ctrl-C.", flush=True)
        site.serve_forever()


if __name__ == "__main__":
    main()
