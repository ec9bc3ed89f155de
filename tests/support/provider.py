"""An OpenAI-compatible server on loopback, which answers by a script and keeps the requests."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

KEY = "sk-test-0123456789"
TOKENS_IN, TOKENS_OUT = 100, 7


class Refusal(NamedTuple):
    status: int
    message: str = "no"
    retry_after: int | None = None
    code: str | None = None


class CutOff(list):
    """A reply of tool calls that was cut off because the model ran out of tokens."""


class CutOffText(str):
    """A text that was cut off because the model ran out of tokens."""


class Broken(str):
    """A text after which the provider drops the connection, before its stream has ended."""


class Call(NamedTuple):
    tool: str
    # A string is sent unchanged, even if it is not JSON. Any other value is sent as JSON.
    arguments: Any = "{}"


def model_at(url):
    return OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=url, api_key=KEY))


class Provider(ThreadingHTTPServer):
    """Each reply of `script` is text, a call, a list of calls or a refusal. The last is repeated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Completions)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = []
        self.requests = []
        self.model_name = "scripted"
        # What to do with a request to stream: "stream", "ignore" or "refuse".
        self.streaming = "stream"
        # Called with each word of a streamed text, before the word is sent.
        self.before_word = lambda _: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def model(self):
        return model_at(self.url)

    def told(self, index=-1):
        """Return the tool results at the end of one of the recorded requests."""
        messages = self.requests[index]["messages"]
        last_response = max(at for at, each in enumerate(messages) if each["role"] == "assistant")
        return [each["content"] for each in messages[last_response + 1 :]]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        number = len(self.server.requests)
        reply = _fault_in(request["messages"]) or self.server.script[min(number, len(self.server.script)) - 1]

        if isinstance(reply, Refusal):
            headers = {"Retry-After": reply.retry_after} if reply.retry_after else {}
            self._send(reply.status, {"error": {"message": reply.message, "code": reply.code}}, headers)
        elif request.get("stream") and self.server.streaming == "refuse":
            self._send(400, {"error": {"message": "this model cannot stream"}}, {})
        elif request.get("stream") and self.server.streaming == "stream":
            self._stream(
                _completion(reply, number, self.server.model_name), is_broken=isinstance(reply, Broken)
            )
        else:
            self._send(200, _completion(reply, number, self.server.model_name), {})

    def _stream(self, completion, *, is_broken):
        (choice,), usage = completion.pop("choices"), completion.pop("usage")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

        def send(delta, finish_reason=None, **fields):
            choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
            event = completion | {"object": "chat.completion.chunk", "choices": choices, **fields}
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

        with suppress(ConnectionError):
            send({"role": "assistant"})
            for word in re.findall(r"\s*\S+|\s+", choice["message"]["content"] or ""):
                self.server.before_word(word)
                send({"content": word})
            for index, call in enumerate(choice["message"].get("tool_calls", ())):
                send({"tool_calls": [{"index": index, **call}]})
            if not is_broken:
                send({}, choice["finish_reason"], usage=usage)
                self.wfile.write(b"data: [DONE]\n\n")

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def _fault_in(messages):
    """As a real provider does, refuse a transcript in which a call is not followed by its result."""
    unanswered = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool" and message["tool_call_id"] in unanswered:
            unanswered.remove(message["tool_call_id"])
        elif unanswered or message["role"] == "tool":
            return Refusal(400, f"calls and results do not match at {message}")
        else:
            unanswered = {call["id"] for call in message.get("tool_calls") or ()}
    return None


def _completion(reply, number, model_name):
    message = {"role": "assistant", "content": reply if isinstance(reply, str) else None}
    if not isinstance(reply, str):
        message["tool_calls"] = [
            {
                "id": f"call-{number}-{index}",
                "type": "function",
                "function": {
                    "name": tool,
                    "arguments": given if isinstance(given, str) else json.dumps(given),
                },
            }
            for index, (tool, given) in enumerate([reply] if isinstance(reply, Call) else reply)
        ]

    return {
        "id": f"completion-{number}",
        "object": "chat.completion",
        "created": 1_900_000_000,
        "model": model_name,
        "choices": [
            {
                "index": 0,
                "message": message,
                "finish_reason": "length" if isinstance(reply, CutOff | CutOffText) else "stop",
            }
        ],
        "usage": {
            "prompt_tokens": TOKENS_IN,
            "completion_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        },
    }
