"""The tools of an MCP server, over stdio or streamable HTTP."""

from agent_fsm.integrations.mcp.server import MCPOptions, MCPServer

__all__ = ["MCPOptions", "MCPServer"]
