"""The protocols of chat front ends: the AI SDK's UI message stream, and AG-UI.

A request becomes an `Intent`, which `actions` carries out. `changes` then compares the conversation
with what the client has, until the answer ends, and a protocol encodes each difference. So a first
answer, a retry and a reconnection all take one path.
"""

from agent_fsm.server.chat.routes import serve_ag_ui, serve_ai_sdk

__all__ = ["serve_ag_ui", "serve_ai_sdk"]
