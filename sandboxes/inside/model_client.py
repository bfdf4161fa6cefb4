"""How the built-in agents call the model."""

from __future__ import annotations

import json
import os
import socket
import sys


def complete(request: dict) -> dict:
    """The reply's message, in HTTP/1.0 by hand: importing `urllib` would double a short rollout's cost."""
    _, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
    host, port = address.split(":")
    body = json.dumps({"model": "policy", **request})
    with socket.socket() as connection:
        connection.connect((host.encode(), int(port)))
        connection.sendall(
            f"POST /{path}/chat/completions HTTP/1.0\r\nAuthorization: Bearer {os.environ['OPENAI_API_KEY']}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        reply = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    if "error" in reply:
        sys.exit(reply["error"]["message"])
    return reply["choices"][0]["message"]
