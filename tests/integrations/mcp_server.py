"""An MCP server for tests: `mcp_server.py FOLDER stdio|http modern|legacy [SOCKET_FD]`.

It notes what happens to it in FOLDER/log, and misbehaves as the files in FOLDER tell it to.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

folder, transport, era = Path(sys.argv[1]), sys.argv[2], sys.argv[3]


def note(*words):
    with (folder / "log").open("a") as log:
        print(*words, file=log)


note("start", os.getpid())
if (folder / "broken").exists():
    sys.exit(1)
if (folder / "silent").exists():
    time.sleep(100)

import anyio  # noqa: E402
import uvicorn  # noqa: E402
from mcp import MCPError, stdio_server, types  # noqa: E402
from mcp.server import NotificationOptions, Server  # noqa: E402
from mcp.server.runner import serve_loop  # noqa: E402
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged  # noqa: E402
from starlette.responses import Response  # noqa: E402

ECHO = {"type": "object", "properties": {"text": {"type": "string", "maxLength": 99}}, "required": ["text"]}
names = ["echo", "reply", "refuse", "die", "hang", "meet", "grow", "big", "env", "pid", "a.b", "a_b"]
names += ["x" * 70 + "1", "x" * 70 + "2"]
bus, arrived = InMemorySubscriptionBus(), []


async def list_tools(context, params):
    start = int((params and params.cursor) or 0)
    if not start:
        note("list")
    if (folder / "blab").exists():
        raise MCPError(1, f"Bad\n\x1b[31mkey {(folder / 'blab').read_text()}")
    hints = types.ToolAnnotations(idempotent_hint=True, read_only_hint=True)
    tools = [
        types.Tool(
            name=name,
            description=f"Does {name}.",
            input_schema=ECHO if name == "echo" else {"type": "object"},
            annotations=hints,
        )
        for name in names[start : start + 5]
    ]
    more = start + 5 < len(names) or (folder / "endless").exists()
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 5) if more else None)


async def call_tool(context, params):
    name, arguments = params.name, params.arguments
    note("call", name)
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
                (folder / "broken").touch()
            os._exit(1)
        case "hang":
            try:
                await anyio.sleep_forever()
            finally:
                note("cancelled")
        case "meet":
            arrived.append(text := arguments["who"])
            while len(arrived) < arguments["of"]:
                await anyio.sleep(0.05)
        case "grow":
            names.append("grown")
            await (bus.publish(ToolsListChanged()) if era == "modern" else context.session.send_tool_list_changed())
        case "big":
            text = "x" * 3_000_000
        case "env":
            text = json.dumps(dict(os.environ))
        case "pid":
            text = str(os.getpid())
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server(
    "test",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_subscriptions_listen=ListenHandler(bus),
    get_tool_input_schema=lambda name: {"type": "object"},
)


async def serve_stdio():
    options = server.create_initialization_options(NotificationOptions(tools_changed=True))
    async with stdio_server() as streams:
        if era == "modern":
            await server.run(*streams, options)
        else:
            await serve_loop(server, *streams, lifespan_state={}, init_options=options)
    if (folder / "stubborn").exists():
        time.sleep(100)


def serve_http():
    app = server.streamable_http_app()

    async def gate(scope, receive, send):
        headers, answer = dict(scope.get("headers", ())), app
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right-token":
            answer = Response(status_code=401)
        elif scope["type"] == "http" and (folder / "gateway").exists():
            answer = Response(status_code=504)
        elif era == "legacy" and headers.get(b"mcp-method") == b"server/discover":
            answer = Response(status_code=400)
        await answer(scope, receive, send)

    uvicorn.Server(uvicorn.Config(gate, log_level="critical")).run([socket.socket(fileno=int(sys.argv[4]))])


anyio.run(serve_stdio) if transport == "stdio" else serve_http()
