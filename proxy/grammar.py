"""Constrained decoding, by llguidance: for `response_format`, and for a tool call that the client insists on."""

import json
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from proxy.chat import Chat, Refusal
from trees.errors import Failure
from trees.records import Allowed

if TYPE_CHECKING:
    from llguidance import LLMatcher

type Matcher = "LLMatcher"
# Unbounded space between tokens lets a weak model write nothing else.
SPACING: Any = {"whitespace_pattern": r"[ \n\t]{0,16}", "coerce_one_of": True}
# llguidance recurses along a schema's properties and references, and a stack that overflows ends the process.
MAX_VALUES, MAX_REFERENCE_LEVELS = 10_000, 800


def grammar_of(chat: Chat) -> str | None:
    if not chat.must_call and chat.schema is None:
        return None
    from llguidance import LLMatcher

    names = set(chat.must_call)
    functions = (tool["function"] for tool in chat.tools)
    calls = [_call_schema(i, function) for i, function in enumerate(functions) if function["name"] in names]
    schema = {"anyOf": calls} if calls else chat.schema or {}
    grammar = f"start: %json {json.dumps(schema | {'x-guidance': SPACING})}"  # Lark, which vLLM takes too
    if problem := _too_large(schema) or LLMatcher.validate_grammar(grammar):
        raise Refusal(f"{'tool_choice' if calls else 'response_format'}: the schema is not supported: {problem}")
    return grammar


def _too_large(schema: dict[str, Any]) -> str:
    """A chain of references is no deeper than the levels at which they stand, added up."""
    values: list[tuple[Any, int]] = [(schema, 1)]
    for value, level in values:
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        values += ((one, level + 1) for one in inner)
    if len(values) > MAX_VALUES:
        return f"it has over {MAX_VALUES:,} values"
    if sum(level for value, level in values if isinstance(value, dict) and "$ref" in value) > MAX_REFERENCE_LEVELS:
        return f"it has over {MAX_REFERENCE_LEVELS} levels above its references, in all"
    return ""


def _call_schema(index: int, function: dict[str, Any]) -> dict[str, Any]:
    # With an id of its own, the references inside a tool's schema still point into it.
    arguments = {"$id": f"urn:tool:{index}", "type": "object"} | (function.get("parameters") or {})
    fields = {"name": {"const": function["name"]}, "arguments": arguments}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


class Grammars:
    """Matchers for one tokenizer, whose index is built when the first is wanted."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._index: Callable[[tuple[int, ...]], Any] = cache(self._build_index)

    def matcher(self, grammar: str, end_ids: tuple[int, ...]) -> Matcher:
        from llguidance import LLMatcher

        return LLMatcher(self._index(end_ids), grammar, log_level=0)

    def replay(self, grammar: str, ids: list[int]) -> Allowed:
        """What vLLM's matcher, which knows only the tokenizer's own end token, allowed at each of these."""
        matcher, masks = self.matcher(grammar, ()), []
        for token in ids:
            masks.append(matcher.compute_bitmask())
            if not matcher.consume_token(token):
                raise Failure('vLLM left the grammar. It needs --structured-outputs-config {"backend": "guidance"}')
        return Allowed.of(masks)

    def _build_index(self, end_ids: tuple[int, ...]) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, eos_token=list(end_ids) or None)
