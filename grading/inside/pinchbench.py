"""A PinchBench task's `grade`, as a reward function: the mean of its values."""

import json
from pathlib import Path


def reward(task: dict, reply: str, transcript: list, workspace: Path) -> float:
    names: dict = {}
    exec(task["checks"], names)
    scores = names["grade"]([{"type": "message", "message": _event(m)} for m in transcript], str(workspace))
    values = [value for value in scores.values() if isinstance(value, (int, float))]
    return sum(values) / len(values) if values else 0.0


def _event(message: dict) -> dict:
    """A message as OpenClaw logs it, which is what the checks read."""
    content = [{"type": "text", "text": message["content"]}] if message["content"] else []
    for call in (call["function"] for call in message.get("tool_calls", ())):
        try:
            given = dict(json.loads(call["arguments"]))
        except (ValueError, TypeError):
            given = {}
        content.append({"type": "toolCall", "name": call["name"], "params": given, "arguments": given})
    return {"role": "toolResult" if message["role"] == "tool" else message["role"], "content": content}
