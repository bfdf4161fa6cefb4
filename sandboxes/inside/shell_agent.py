"""The built-in `shell` harness: the model writes a command, sees its output, and goes on until it is done.

It is a program like any other harness: the task on standard input, the model at OPENAI_BASE_URL.
Commands are fenced text and not tool calls, so that models with no training in tools can start.
"""

from __future__ import annotations

import re
import subprocess
import sys

from .model_client import complete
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
OUTPUT = "Output:\n"
COMMAND_SECONDS = 120
OUTPUT_BYTES = 4000


def run(command: str) -> str:
    # A file and not a pipe, which a background process would hold open.
    with open(nameless_file(), "w+b") as output:
        argv = ["timeout", "-k", "1", str(COMMAND_SECONDS), "bash", "-c", command.replace("\0", "")]
        status = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return result_text(output.read(OUTPUT_BYTES + 1), status)


def result_text(output: bytes, status: int) -> str:
    text, cut = output[:OUTPUT_BYTES].decode(errors="replace").rstrip(), len(output) > OUTPUT_BYTES
    return "\n".join(filter(None, [text, "(cut)" * cut, f"(exit status {status})" * bool(status)])) or "(none)"


def main() -> None:
    messages = [("system", SYSTEM), *EXAMPLE, ("user", "Task: " + sys.stdin.read())]
    for _ in range(int(sys.argv[1])):
        reply = complete({"messages": [{"role": r, "content": c} for r, c in messages]})["content"] or ""
        print(reply, flush=True)
        command = COMMAND.search(reply)
        if not command:
            return
        messages += [("assistant", reply), ("user", OUTPUT + run(command[1]))]
