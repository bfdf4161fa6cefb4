"""A trained agent, offered to chat gateways as an MCP server."""
