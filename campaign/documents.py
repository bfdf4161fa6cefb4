"""YAML and JSON that users write, with the line of each value kept for errors."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from campaign.inputs import Slip, describe, parse_json, read_text
from trees.errors import BadInput

T = TypeVar("T")
Key = tuple[str | int, ...]
COMMAND_LINE = "the command line"
MAX_VALUES, MAX_DEPTH, MAX_MB = 100_000, 32, 64  # aliases are counted each time
DATA_KEYS = ("arguments", "params", "reply", "tools", "variables", "evidence", "extra_info")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d\d?)?")


@dataclass(frozen=True)
class Style:
    """What a format makes of the mapping at each key."""

    has_names: Callable[[Key], bool] = lambda _: False  # its keys are the user's own, and keep their case
    is_data: Callable[[Key], bool] = lambda key: any(part in DATA_KEYS for part in key)  # with JSON's types


@dataclass(frozen=True)
class Document:
    value: Any
    places: dict[Key, str]

    def place(self, key: Key) -> str:
        return next(self.places[key[:length]] for length in range(len(key), -1, -1) if key[:length] in self.places)

    def error(self, key: Key, cause: str) -> BadInput:
        return BadInput(": ".join(filter(None, [self.place(key), ".".join(map(str, key)), cause])))

    def read(self, shape: type[T], value: Any, key: Key) -> T:
        try:
            return _adapter(shape).validate_python(value)  # type: ignore[arg-type]
        except ValidationError as error:
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            if isinstance(slip := problem.get("ctx", {}).get("error"), Slip):
                raise self.error(
                    (*key, *problem["loc"], slip.key), f"unknown key. Did you mean {slip.meant}?"
                ) from error
            cause = "unknown key" if problem["type"] == "extra_forbidden" else describe(problem)
            raise self.error(key + problem["loc"], cause) from error


def read_document(path: Path, style: Style = Style()) -> Document:
    text, places = read_text(path, MAX_MB), dict[Key, str]({(): str(path)})
    if path.suffix.lower() != ".json":
        return Document(parse(text, (), str(path), places, style), places)
    try:
        return Document(parse_json(text), places)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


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
        if len(key) > MAX_DEPTH or (count := count + 1) > MAX_VALUES:
            raise BadInput(f"{place(node.start_mark)}: too many values, or nested too deeply")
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
        if key[-1:] == ("config",) and not is_data:  # a harness's own, so its values have YAML's types
            return yaml.SafeLoader("").construct_document(node)
        if key[2:] in (("files",), ("env",)):
            return {name: value or "" for name, value in (merged | mapping).items()}
        return {name: value for name, value in (merged | mapping).items() if is_data or value is not None}

    try:
        node = yaml.compose(text, yaml.SafeLoader)
        return None if node is None else read(node, root)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise BadInput(f"{place(getattr(error, 'problem_mark', None))}: this is not valid YAML: {cause}") from error


@cache
def _adapter(shape: type[T]) -> TypeAdapter[T]:
    return TypeAdapter(shape)
