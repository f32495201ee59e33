"""A scripted model server on loopback.

    with WireServer(tool_calls(("add", '{"a": 1}')), answer("Two.")) as server:
        model = OpenAIChat("m", base_url=server.url)

It serves its replies in order and repeats the last. A reply may also be a function of the request. It runs in
threads, so it serves any event loop, blocking code and subprocesses alike.
"""

import json
import select
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = "data: [DONE]\n\n"
CUT = object()
"""As a part: drop the connection."""
HANG = object()
"""As a part: send nothing more until the client leaves."""


@dataclass
class Reply:
    """Each part is a dict (sent as an event), raw text or bytes, seconds to pause, a function to call, CUT or HANG."""

    parts: object
    status: int | None = 200
    """None sends no head, so that the parts are all there is."""
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})


@dataclass
class Received:
    path: str
    headers: dict
    """With names in lower case."""
    json: dict


def encode(part):
    text = f"data: {json.dumps(part)}\n\n" if isinstance(part, dict) else part
    return text.encode() if isinstance(text, str) else text


def chunk(content=None, *, finish=None, **delta):
    """A Chat Completions event."""
    delta = delta if content is None else {"content": content, **delta}
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def usage(input_tokens, output_tokens):
    return {"choices": [], "usage": {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}}


def stream(*parts):
    return Reply(parts)


def answer(*pieces):
    return stream(*map(chunk, pieces), chunk(finish="stop"), usage(10, 5), DONE)


def tool_calls(*calls):
    """Each call is a name and its arguments as JSON text."""
    fragments = [
        {"index": index, "id": f"call_{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return stream(chunk(tool_calls=fragments), chunk(finish="tool_calls"), usage(10, 5), DONE)


def claude(*blocks, stop=None, **usage):
    """A Messages stream, with each block in pieces as the API sends it. A block may be given as its text."""
    start = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-dated", "content": []}
    events = [{"type": "message_start", "message": start | {"usage": {"input_tokens": 10, "output_tokens": 1} | usage}}]
    for index, given in enumerate(blocks):
        block = {"type": "text", "text": given} if isinstance(given, str) else dict(given)
        deltas = [{"type": "citations_delta", "citation": each} for each in block.pop("citations", ())]
        for key in ("text", "thinking", "signature"):
            if key in block:
                pieces = [block[key]] if key == "signature" else [block[key][:2], block[key][2:]]
                deltas += [{"type": f"{key}_delta", key: piece} for piece in pieces]
                block[key] = ""
        if "input" in block:
            text, block["input"] = json.dumps(block["input"]), {}
            deltas += [{"type": "input_json_delta", "partial_json": piece} for piece in ("", text[:3], text[3:])]
            stop = stop or ("tool_use" if block["type"] == "tool_use" else None)
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"delta": {"stop_reason": stop or "end_turn"}, "usage": {"output_tokens": 5}}
    events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
    return stream(*(f"event: {event['type']}\n{encode(event).decode()}" for event in events))


def plain(status, body, headers=None):
    """A reply that is not a stream. A body that is not text is sent as JSON."""
    text = body if isinstance(body, str | bytes) else json.dumps(body)
    return Reply([text], status, {"content-type": "application/json", **(headers or {})})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
            self.server.open.add(self.connection)
        with suppress(OSError):
            super().handle()
        self.server.open.discard(self.connection)

    def do_POST(self):
        reply = self._receive(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        if reply.status:
            self.send_response(reply.status)
            for name, value in {**reply.headers, "transfer-encoding": "chunked"}.items():
                self.send_header(name, value)
            self.end_headers()
        for part in reply.parts:
            if part is CUT or part is HANG:
                self.close_connection = True
                return self.rfile.read() if part is HANG else time.sleep(0.05)
            if isinstance(part, int | float):
                time.sleep(part)
            elif callable(part):
                part()
            elif data := encode(part):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if reply.status else data)
        return self.wfile.write(b"0\r\n\r\n")

    def do_CONNECT(self):
        """Act as a proxy, with a tunnel to a port on loopback whatever the host."""
        self._receive({})
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)

    def _receive(self, body):
        request = Received(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        with self.server.lock:
            replies = self.server.replies or [None]
            reply = replies[min(len(self.server.requests), len(replies) - 1)]
            self.server.requests.append(request)
        return reply(request) if callable(reply) else reply

    def log_message(self, *_):
        pass


class WireServer(ThreadingHTTPServer):
    """`requests` has what it received, `connections` counts connections, and `open` holds those still open."""

    request_queue_size = 4096

    def __init__(self, *replies, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.replies = list(replies)
        self.requests = []
        self.connections = 0
        self.open = set()
        self.lock = threading.Lock()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.drop_connections()
        self.server_close()

    def drop_connections(self):
        for connection in list(self.open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
