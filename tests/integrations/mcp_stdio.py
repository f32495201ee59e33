"""The command that the tests give to `MCPServer.stdio`: `mcp_stdio.py FOLDER PORT`.

It joins its stdin and stdout to a new server from `mcp_server.py`, and exits when that server does. So the client has
a real process to start and stop, which does not spend most of a second importing the SDK.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path


def pass_on_stdin(server):
    with suppress(ConnectionError):
        while data := os.read(0, 2**16):
            server.sendall(data)
        server.shutdown(socket.SHUT_WR)


def main(folder, port):
    with (folder / "log").open("a") as log:
        log.write(f"start {os.getpid()}\n")
    if (folder / "broken").exists():
        sys.exit(1)
    while (folder / "silent").exists():
        time.sleep(0.01)

    introduction = json.dumps({"pid": os.getpid(), "env": dict(os.environ)})
    with socket.socket() as server, suppress(ConnectionError):
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.connect(("127.0.0.1", port))
        server.sendall(f"{introduction}\n".encode())
        threading.Thread(target=pass_on_stdin, args=[server], daemon=True).start()
        while data := server.recv(2**16):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    if (folder / "stubborn").exists():
        time.sleep(100)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
