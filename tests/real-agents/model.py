"""A model that does as it is told, behind the four web interfaces that the agent programs use."""

import itertools
import json
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Object = dict[str, Any]
NUMBERS = itertools.count()
# What each answer claims to have used.
TOKENS_IN, TOKENS_OUT = 1000, 10


@dataclass
class Refusal:
    """An HTTP error, with which the model answers every request."""

    status: int
    body: Object
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class Move:
    """A shell command to run. With none, the model ends its turn."""

    command: str | None = None
    more_arguments: Object = field(default_factory=dict)


def anthropic(move: Move) -> Iterator[Object]:
    start = {"id": f"msg_{next(NUMBERS)}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    yield {"type": "message_start", "message": start | {"usage": {"input_tokens": TOKENS_IN, "output_tokens": 0}}}
    if move.command:
        opening = {"type": "tool_use", "id": f"toolu_{next(NUMBERS)}", "name": "Bash", "input": {}}
        piece = {"type": "input_json_delta", "partial_json": json.dumps({"command": move.command})}
    else:
        opening, piece = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Finished."}
    yield {"type": "content_block_start", "index": 0, "content_block": opening}
    yield {"type": "content_block_delta", "index": 0, "delta": piece}
    yield {"type": "content_block_stop", "index": 0}
    why = "tool_use" if move.command else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": why}, "usage": {"output_tokens": TOKENS_OUT}}
    yield {"type": "message_stop"}


def responses(move: Move) -> Iterator[Object]:
    name = f"resp_{next(NUMBERS)}"
    yield {"type": "response.created", "response": {"id": name}}
    if move.command:
        arguments = json.dumps({"cmd": move.command} | move.more_arguments)
        item = {"type": "function_call", "name": "exec_command", "call_id": f"call_{name}", "arguments": arguments}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Finished."}]}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item | {"id": f"item_{name}"}}
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
    yield {"type": "response.completed", "response": {"id": name, "usage": usage}}


def chat(move: Move) -> Iterator[Object]:
    said: Object = {"role": "assistant", "content": "Finished."}
    if move.command:
        call = {"name": "bash", "arguments": json.dumps({"command": move.command, "description": "A step"})}
        calls = [{"index": 0, "type": "function", "id": f"call_{next(NUMBERS)}", "function": call}]
        said = {"role": "assistant", "content": None, "tool_calls": calls}
    ending = "tool_calls" if move.command else "stop"
    choices = [{"index": 0, "delta": said, "finish_reason": ending}]
    usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
    yield {"id": f"chat_{next(NUMBERS)}", "created": 0, "model": "scripted", "choices": choices, "usage": usage}


def gemini(move: Move) -> Iterator[Object]:
    call = {"functionCall": {"name": "run_shell_command", "args": {"command": move.command}}}
    content = {"role": "model", "parts": [call if move.command else {"text": "Finished."}]}
    usage = {"promptTokenCount": TOKENS_IN, "candidatesTokenCount": TOKENS_OUT, "totalTokenCount": TOKENS_IN + TOKENS_OUT}
    yield {"candidates": [{"index": 0, "content": content, "finishReason": "STOP"}], "usageMetadata": usage}


# By a part of the path: the interface, and the name of its shell tool.
INTERFACES = {
    "/messages": (anthropic, "Bash"),
    "/responses": (responses, "exec_command"),
    "/chat/completions": (chat, "bash"),
    "enerateContent": (gemini, "run_shell_command"),
}


class Model:
    """Each request of an agent's own conversation takes the next move, and is kept in `heard`."""

    def __init__(self) -> None:
        self.moves: queue.SimpleQueue[Move] = queue.SimpleQueue()
        self.heard: list[str] = []
        self.refusal: Refusal | None = None
        model = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                model.answer(self)

            def log_message(self, *_: Any) -> None:
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def will(self, *moves: Move) -> None:
        for move in moves:
            self.moves.put(move)

    def last_words(self) -> str:
        """The end of the conversation, to explain a failure."""
        request = json.loads(self.heard[-1]) if self.heard else {}
        turns = request.get("messages") or request.get("input") or request.get("contents") or []
        return "".join(f"{json.dumps(turn)[:400]}\n" for turn in turns[-6:])

    def next_move(self, request: str) -> Move:
        self.heard.append(request)
        return Move() if self.moves.empty() else self.moves.get()

    def refusal_for(self, shell_tool: str) -> Refusal | None:
        return self.refusal

    def answer(self, call: BaseHTTPRequestHandler) -> None:
        text = call.rfile.read(int(call.headers["Content-Length"] or 0)).decode()
        known = [interface for part, interface in INTERFACES.items() if part in call.path]
        if not known or "count_tokens" in call.path:
            return call.send_error(404)
        (speak, shell_tool), request = known[0], json.loads(text)
        if refusal := self.refusal_for(shell_tool):
            return reply(call, refusal.status, json.dumps(refusal.body), {"Content-Type": "application/json"} | refusal.headers)
        # The programs also ask for titles and the like, with no tools.
        move = self.next_move(text) if f'"name": "{shell_tool}"' in json.dumps(request.get("tools")) else Move()
        events = list(speak(move))
        is_stream = request.get("stream") or "stream" in call.path
        if speak is chat and not is_stream:
            events[0]["choices"][0]["message"] = events[0]["choices"][0].pop("delta")
        labels = [f"event: {event['type']}\n" if "type" in event else "" for event in events]
        stream = "".join(f"{label}data: {json.dumps(event)}\n\n" for label, event in zip(labels, events))
        body = stream + "data: [DONE]\n\n" * (speak is chat) if is_stream else json.dumps(events[0])
        reply(call, 200, body, {"Content-Type": "text/event-stream" if is_stream else "application/json"})


def reply(call: BaseHTTPRequestHandler, status: int, text: str, headers: dict[str, str]) -> None:
    body = text.encode()
    call.send_response(status)
    for name, value in (headers | {"Content-Length": str(len(body))}).items():
        call.send_header(name, value)
    call.end_headers()
    call.wfile.write(body)
