"""OpenAI's Responses."""

import secrets
import time
from base64 import b64encode
from collections.abc import Iterator
from itertools import count

from proxy.chat import Refusal, Reply
from proxy.dialects import Json, event, openai_error, read_body
from proxy.dialects.images import Images
from proxy.dialects.responses_input import Request
from trees.messages import ToolCall


class Responses:
    def __init__(self, body: bytes, sees: bool = True) -> None:
        request = read_body(body, Request)
        self.chat, self.stream, self._tools = request.chat(Images(sees)), bool(request.stream), request.flat_tools()
        self._sequence = count()
        self._head: Json = {
            "id": _id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model or "policy",
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": self.chat.parallel_tool_calls,
            "tool_choice": "auto",
            "tools": [],
        }

    def response(self, reply: Reply) -> Json:
        message, output = reply.message, list[Json]()
        if message.reasoning:  # harnesses drop reasoning that has no `encrypted_content`
            summary, kept = [{"type": "summary_text", "text": message.reasoning}], b64encode(message.reasoning.encode())
            output.append(
                {"type": "reasoning", "id": _id("rs"), "summary": summary, "encrypted_content": kept.decode()}
            )
        if message.content or not message.tool_calls:
            content = [{"type": "output_text", "text": message.content, "annotations": []}]
            output.append({"type": "message", "id": _id("msg"), "role": "assistant", "content": content})
        output += map(self._call, message.tool_calls)
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.output_tokens,
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = cut if reply.finish == "length" else {"status": "completed"}
        return self._head | {"output": [item | {"status": "completed"} for item in output], "usage": usage} | ending

    def opening(self, reply: Reply | None) -> bytes:
        return self._event("response.created", response=self._head)

    def keep_alive(self) -> bytes:
        return self._event("response.in_progress", response=self._head)

    def events(self, reply: Reply) -> Iterator[bytes]:
        response = self.response(reply)
        for index, item in enumerate(response["output"]):
            empty = {key: type(item[key])() for key in ("summary", "content", "arguments", "input") if key in item}
            yield self._event(
                "response.output_item.added", output_index=index, item=item | empty | {"status": "in_progress"}
            )
            for name, fields in _filling(item):
                yield self._event(f"response.{name}", item_id=item["id"], output_index=index, **fields)
            yield self._event("response.output_item.done", output_index=index, item=item)
        yield self._event(f"response.{response['status']}", response=response)

    def error_event(self, refusal: Refusal) -> bytes:
        error = self.error(refusal)["error"]
        failed = {"status": "failed", "error": {"code": error["code"] or "server_error", "message": error["message"]}}
        return self._event("response.failed", response=self._head | failed)

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return openai_error(refusal)

    def _call(self, call: ToolCall) -> Json:
        namespace, tool = self._tools.get(call.name, (None, None))
        item = {"call_id": call.id, "name": tool.name if tool else call.name} | (
            {"namespace": namespace} if namespace else {}
        )
        if tool and tool.type == "custom":
            text = (call.parsed_arguments() or {}).get("input")
            return {
                "type": "custom_tool_call",
                "id": _id("ctc"),
                "input": text if isinstance(text, str) else call.arguments,
            } | item
        return {"type": "function_call", "id": _id("fc"), "arguments": call.arguments} | item

    def _event(self, name: str, /, **fields: object) -> bytes:
        return event({"type": name, "sequence_number": next(self._sequence)} | fields, name)


def _filling(item: Json) -> Iterator[tuple[str, Json]]:
    """The events between an item's beginning and its end."""
    if item["type"] in ("function_call", "custom_tool_call"):
        field = "arguments" if item["type"] == "function_call" else "input"
        yield f"{item['type']}_{field}.delta", {"delta": item[field]}
        yield f"{item['type']}_{field}.done", {field: item[field], "name": item["name"]}
        return
    at: Json
    if item["type"] == "reasoning":
        whole, text, at, part = (
            "reasoning_summary_part",
            "reasoning_summary_text",
            {"summary_index": 0},
            item["summary"][0],
        )
    else:
        whole, text, at, part = "content_part", "output_text", {"content_index": 0, "logprobs": []}, item["content"][0]
    yield f"{whole}.added", at | {"part": part | {"text": ""}}
    yield f"{text}.delta", at | {"delta": part["text"]}
    yield f"{text}.done", at | {"text": part["text"]}
    yield f"{whole}.done", at | {"part": part}


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
