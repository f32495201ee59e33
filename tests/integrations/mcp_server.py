"""An MCP server for tests, built on the SDK.

It notes what happens to it in FOLDER/log, and misbehaves as the files in FOLDER tell it to.
"""

import json
import multiprocessing
import os
import signal
import socket

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server import NotificationOptions, Server
from mcp.server.runner import serve_loop
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from starlette.responses import Response

ECHO = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 99}}, "required": ["text"]}
NAMES = ["echo", "reply", "refuse", "die", "hang", "meet", "grow", "big", "env", "pid", "a.b", "a_b"]
NAMES += ["x" * 70 + "1", "x" * 70 + "2"]


def start(folder, transport, era, listener):
    """Serve in a new process. It is forked from one that has already imported the SDK, which is slow to import."""
    processes = multiprocessing.get_context("forkserver")
    # A forked process runs the imports of the main script again, and that script is pytest.
    processes.set_forkserver_preload(["pytest", "mcp.server", "uvicorn", __name__])
    serve = serve_http if transport == "http" else serve_stdio
    process = processes.Process(target=serve, args=(folder, era, listener), daemon=True)
    process.start()
    return process


class Tools:
    def __init__(self, folder, era, process):
        self.folder, self.era = folder, era
        self.process = process
        """The "pid" and "env" of the process that the client talks to."""
        self.names, self.arrived, self.bus = list(NAMES), [], InMemorySubscriptionBus()
        self.server = Server(
            "test",
            instructions="Call echo first." + "!" * 50_000 * (folder / "wordy").exists(),
            on_list_tools=self.list_tools,
            on_call_tool=self.call_tool,
            on_subscriptions_listen=None if (folder / "quiet").exists() else ListenHandler(self.bus),
            get_tool_input_schema=lambda name: {"type": "object"},
        )

    def note(self, *words):
        with (self.folder / "log").open("a") as log:
            print(*words, file=log)

    async def list_tools(self, context, params):
        start = int((params and params.cursor) or 0)
        if not start:
            self.note("list")
        if (self.folder / "blab").exists():
            raise MCPError(1, f"Bad\n\x1b[31mkey {(self.folder / 'blab').read_text()}")
        hints = types.ToolAnnotations(idempotent_hint=True, read_only_hint=True)
        tools = [
            types.Tool(
                name=name,
                description=f"Does {name}.",
                input_schema=ECHO if name == "echo" else {"type": "object"},
                annotations=hints,
            )
            for name in self.names[start : start + 5]
        ]
        more = start + 5 < len(self.names) or (self.folder / "endless").exists()
        ttl = 60_000 * (start + 1) * (self.folder / "ttl").exists()
        return types.ListToolsResult(tools=tools, next_cursor=str(start + 5) if more else None, ttl_ms=ttl)

    async def call_tool(self, context, params):
        name, arguments = params.name, params.arguments
        self.note("call", name)
        text = name
        match name:
            case "echo":
                text = json.dumps(arguments)
            case "reply":
                return types.CallToolResult.model_validate(arguments)
            case "refuse":
                raise MCPError(types.INVALID_PARAMS, "No such city.")
            case "die":
                if arguments.get("for_good"):
                    (self.folder / "broken").touch()
                os._exit(1)
            case "hang":
                try:
                    await anyio.sleep_forever()
                finally:
                    self.note("cancelled")
            case "meet":
                self.arrived.append(text := arguments["who"])
                while len(self.arrived) < arguments["of"]:
                    await anyio.sleep(0.05)
            case "grow":
                self.names.append("grown")
                if self.era == "modern":
                    await self.bus.publish(ToolsListChanged())
                else:
                    await context.session.send_tool_list_changed()
            case "big":
                text = "x" * 3_000_000
            case "env":
                text = json.dumps(self.process["env"])
            case "pid":
                text = str(self.process["pid"])
        return types.CallToolResult(content=[types.TextContent(text=text)])


def serve_stdio(folder, era, listener):
    """Fork a server for each `mcp_stdio.py` that connects, with the connection as its stdin and stdout."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps them.
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    anyio.run(serve_connection, folder, era, connection)
                finally:
                    os._exit(0)


async def serve_connection(folder, era, connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stdin, stdout = (anyio.wrap_file(connection.makefile(mode, encoding="utf-8")) for mode in "rw")
    server = Tools(folder, era, json.loads(await stdin.readline())).server
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server(stdin, stdout) as streams:
        if era == "modern":
            await server.run(*streams, options)
        else:
            await serve_loop(server, *streams, lifespan_state={}, init_options=options)


def serve_http(folder, era, listener):
    tools = Tools(folder, era, {"pid": os.getpid(), "env": dict(os.environ)})
    tools.note("start", os.getpid())
    if (folder / "broken").exists():
        return
    app = tools.server.streamable_http_app()

    async def gate(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right-token":
            answer = Response(status_code=401)
        elif scope["type"] == "http" and (folder / "gateway").exists():
            answer = Response(status_code=504)
        elif scope["type"] == "http" and (folder / "limited").exists():
            answer = Response(status_code=429, headers={"retry-after": "7"})
        elif (status := headers.get(b"mcp-name", b"")).isdigit():
            answer = Response(status_code=int(status))
        elif era == "legacy" and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=400)
        await answer(scope, receive, send)

    uvicorn.Server(uvicorn.Config(gate, log_level="critical")).run([listener])
