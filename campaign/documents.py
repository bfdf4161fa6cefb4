"""YAML and JSON that users write, with the line of each value kept for errors."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from campaign.inputs import Slip, at, describe, misspelt, parse_json, read_text
from trees.errors import BadInput

Key = tuple[str | int, ...]
COMMAND_LINE = "the command line"
MAX_VALUES, MAX_DEPTH, MAX_MB = 1_000_000, 32, 64  # aliases are counted each time
DATA_KEYS = ("arguments", "params", "reply", "tools", "variables", "evidence", "extra_info")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d\d?)?")


@dataclass(frozen=True)
class Style:
    """What a format makes of the mapping at each key."""

    has_names: Callable[[Key], bool] = lambda _: False  # its keys are the user's own, and keep their case
    is_data: Callable[[Key], bool] = lambda key: any(part in DATA_KEYS for part in key)  # with JSON's types


@dataclass(frozen=True)
class Document:
    value: Any = None
    places: dict[Key, str] = field(default_factory=lambda: {(): ""})  # with none, its errors name only the key

    def place(self, key: Key) -> str:
        return next(self.places[key[:length]] for length in range(len(key), -1, -1) if key[:length] in self.places)

    def error(self, key: Key, cause: str) -> BadInput:
        return BadInput(": ".join(filter(None, [self.place(key), ".".join(map(str, key)), cause])))

    def read[T](self, shape: type[T], value: Any, key: Key) -> T:
        try:
            return _adapter(shape).validate_python(value)  # type: ignore[arg-type]
        except ValidationError as error:
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            place = problem["loc"][: -2 if problem["loc"][-1:] == ("[key]",) else None]
            cause = "unknown key" if problem["type"] == "extra_forbidden" else describe(problem)
            if isinstance(slip := problem.get("ctx", {}).get("error"), Slip):
                place, cause = (*place, slip.key), f"unknown key. Did you mean {slip.meant}?"
            elif problem["type"] == "missing" and isinstance(problem["input"], dict):
                cause += misspelt(problem["input"], [str(place[-1])])
            raise self.error(key + place, cause) from error


def read_document(path: Path, style: Style = Style()) -> Document:
    text, places = read_text(path, MAX_MB), dict[Key, str]({(): str(path)})
    if path.suffix.lower() != ".json":
        return Document(parse(text, (), str(path), places, style), places)
    with at(path):
        return Document(parse_json(text), places)


def parse(text: str, root: Key, source: str, places: dict[Key, str], style: Style) -> Any:
    """YAML with its scalars left as text, for the settings to read: so a command `true` is a command.

    Keys are made lower case, a repeated one is an error, and an empty value means the default. In data, keys and empty
    values stay, and only what JSON would take for a number or a truth is one: not `NO`, `007` or a date.
    """
    count = 0

    def place(mark: Any) -> str:
        return source if source == COMMAND_LINE or mark is None else f"{source}:{mark.line + 1}"

    def read(node: yaml.Node, key: Key) -> Any:
        nonlocal count
        _check_size(count := count + 1, len(key), node.start_mark)
        places.setdefault(key, place(node.start_mark))
        is_data = style.is_data(key)
        if isinstance(node, yaml.SequenceNode):
            return [read(item, (*key, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            if is_data and not node.style and _LITERAL.fullmatch(node.value.lower()):
                return json.loads(node.value.lower())
            return None if node.tag.endswith(":null") else node.value
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value in node.value:
            if not isinstance(name := name_node.value, str):
                raise BadInput(f"{place(name_node.start_mark)}: a key should be text. Put quotes around any {{braces}}")
            if (name := name if is_data or style.has_names(key) else name.lower()) == "<<":
                for inner in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                    if not isinstance(base := read(inner, key), dict):
                        raise BadInput(f"{place(inner.start_mark)}: << takes a mapping")
                    merged |= base
                continue
            if name in mapping:
                raise BadInput(f"{place(name_node.start_mark)}: {name} is given twice")
            places[*key, name] = place(name_node.start_mark)
            mapping[name] = read(value, (*key, name))
        if key[2:] == ("config",) and not is_data:  # a harness's own, so its values have YAML's types
            return yaml.SafeLoader("").construct_document(node)
        if key[2:] in (("files",), ("env",)):
            return {name: value or "" for name, value in (merged | mapping).items()}
        return {name: value for name, value in (merged | mapping).items() if is_data or value is not None}

    try:
        node = _composed(text)
        return None if node is None else read(node, root)
    except yaml.MarkedYAMLError as error:
        at_the_end = error.problem_mark and error.problem_mark.index >= len(text.rstrip())  # something was left open
        mark = (at_the_end and error.context_mark) or error.problem_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise BadInput(f"{place(mark)}: this is not valid YAML: {cause}{_pasted(text)}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{source}: this is not valid YAML: {str(error).splitlines()[0]}") from error


def _pasted(text: str) -> str:
    """What comes with text from a web page or a chat, and is hard to see."""
    if not (found := re.search(r"^ *(\t|```)|(\xa0)", text, re.MULTILINE)):
        return ""
    name = {"\t": "a tab", "```": "a code fence", "\xa0": "a no-break space"}[found[1] or found[2]]
    line = text.count("\n", 0, found.start()) + 1
    return f". Line {line} has {name}"


def _composed(text: str) -> yaml.Node | None:
    """A first pass holds nothing, and stops what would overflow the stack of libyaml's composer."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _LOADER)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_size(count // 3, depth - 1, event.start_mark)  # a value has a key, a start and an end at most
        if tag := getattr(event, "tag", None):  # or `! grep x` would be read as `grep x`
            raise _refusal(f"it takes {tag} for a tag. Put quotes around text that begins with !", event.start_mark)
    return yaml.compose(text, _LOADER)


def _check_size(count: int, depth: int, mark: Any) -> None:
    if count > MAX_VALUES or depth > MAX_DEPTH:
        raise _refusal("it has too many values" if count > MAX_VALUES else "it is nested too deeply", mark)


def _refusal(cause: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)


@cache
def _adapter[T](shape: type[T]) -> TypeAdapter[T]:
    return TypeAdapter(shape)
