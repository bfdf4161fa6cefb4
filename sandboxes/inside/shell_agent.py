"""The built-in `shell` harness: the model writes a command, sees its output, and goes on until it is done.

It is a program like any other harness: the task on standard input, the model at OPENAI_BASE_URL.
Commands are fenced text and not tool calls, so that models with no training in tools can start.
"""

from __future__ import annotations

import json
import os
import re
import socket
import subprocess
import sys

from .workspace import nameless_file

SYSTEM = "You work in a Linux shell. Reply with one bash command to run. When the task is finished, reply Done."
EXAMPLE = [
    ("user", "Task: Print the file that index.txt names."),
    ("assistant", "```bash\ncat index.txt\n```"),
    ("user", "Output:\nhello.txt"),
    ("assistant", "```bash\ncat hello.txt\n```"),
    ("user", "Output:\nHello!"),
    ("assistant", "Done."),
]
COMMAND = re.compile(r"```(?:bash|sh|shell)?[ \t]*\n(.*?)```", re.DOTALL)
COMMAND_SECONDS = 120
OUTPUT_BYTES = 4000


def ask(messages: list[tuple[str, str]]) -> str:
    """One chat completion, in HTTP/1.0 by hand: importing `urllib` would double a short rollout's cost."""
    _, _, address, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
    host, port = address.split(":")
    body = json.dumps({"model": "policy", "messages": [{"role": r, "content": c} for r, c in messages]})
    with socket.socket() as connection:
        connection.connect((host.encode(), int(port)))
        connection.sendall(
            f"POST /{path}/chat/completions HTTP/1.0\r\nAuthorization: Bearer {os.environ['OPENAI_API_KEY']}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        reply = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    if "error" in reply:
        sys.exit(reply["error"]["message"])
    return reply["choices"][0]["message"]["content"] or ""


def run(command: str) -> str:
    # A file and not a pipe, which a background process would hold open.
    with open(nameless_file(), "w+b") as output:
        argv = ["timeout", "-k", "1", str(COMMAND_SECONDS), "bash", "-c", command.replace("\0", "")]
        status = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        cut = output.seek(0, os.SEEK_END) > OUTPUT_BYTES
        output.seek(0)
        text = output.read(OUTPUT_BYTES).decode(errors="replace").rstrip()
    return "\n".join(filter(None, [text, "(cut)" * cut, f"(exit status {status})" * bool(status)])) or "(none)"


def main() -> None:
    messages = [("system", SYSTEM), *EXAMPLE, ("user", "Task: " + sys.stdin.read())]
    for _ in range(int(sys.argv[1])):
        reply = ask(messages)
        print(reply, flush=True)
        command = COMMAND.search(reply)
        if not command:
            return
        messages += [("assistant", reply), ("user", "Output:\n" + run(command[1]))]
